"""Reading which module a `quantization_config` puts in which format, in each producer's spelling."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from fp8sync.adapters.models.ignore import IgnoreList
from fp8sync.adapters.schemes import unsupported
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import FP8, FP8_CHANNEL, FP8_TENSOR, MXFP4, MXFP8, NVFP4, Format

MODELOPT_ALGORITHMS = {
    "W4A16_NVFP4": NVFP4,
    "NVFP4": NVFP4,
    "MXFP8": MXFP8,
    "FP8": FP8_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8_CHANNEL,
    "FP8_PB_WO": FP8,
    "FP8_BLOCK_SCALES": FP8,
}
MIXED = "MIXED_PRECISION"
NVFP4_INVERTED = replace(NVFP4, tensor_scale="divisor")  # as compressed-tensors stores it
IGNORE_KEYS = ("ignored_layers", "modules_to_not_convert", "ignore", "exclude_modules", "exclude")

Settings = Mapping[str, Any]


class _Formats(NamedTuple):
    default: Format | None
    by_name: tuple[tuple[IgnoreList, Format | None], ...] = ()  # the first list that has the module counts
    experts: Format | None = None  # if routed experts have another default


class Declared(NamedTuple):
    """A model's own `quantization_config`, and what it says."""

    raw: Settings
    formats: _Formats
    ignored: IgnoreList

    def format_of(self, module: str, *, is_expert: bool) -> Format | None:
        """None for a module that is unquantized."""
        if module in self.ignored:
            return None
        default = (is_expert and self.formats.experts) or self.formats.default
        return next((format for names, format in self.formats.by_name if module in names), default)

    @property
    def is_blockwise(self) -> bool:
        """Whether it has no format but blockwise FP8."""
        default, by_name, experts = self.formats
        return {default, experts, *(format for _, format in by_name)} <= {FP8, None}


class _Foreign(Exception):
    """Names a scheme that is none of the formats."""


def lacks_its_layers(quantization: Settings) -> bool:
    """Whether vLLM would turn to `hf_quant_config.json`."""
    is_mixed = str(quantization.get("quant_algo")).upper() == MIXED
    return not quantization or (is_mixed and "quantized_layers" not in quantization)


def declared_by(quantization: Settings, where: str, expert_dtype: object, *, may_be_foreign: bool) -> Declared | None:
    """What a config says. A scheme that is none of the formats raises, or gives None if it `may_be_foreign`.

    DeepSeek-V4 has an `expert_dtype` beside its `quantization_config`.
    """
    method = str(quantization.get("quant_method") or "").lower().replace("_", "-")
    if method.startswith("modelopt") or (not method and {"quant_algo", "quantization"} & quantization.keys()):
        method = "modelopt"
        quantization = {**quantization, "quant_method": method}
    try:
        if method not in _READERS:
            raise _Foreign(method or "an unnamed quant_method")
        if "fp4" in str(quantization.get("expert_dtype") or expert_dtype).lower():
            raise _Foreign("MXFP4 in DeepSeek-V4's spelling")
        formats = _READERS[method](quantization)
        entries = [name for key in IGNORE_KEYS for name in _names(settings_of(quantization), key)]
    except _Foreign as foreign:
        if may_be_foreign:
            return None
        raise unsupported(f"the model of {where}", str(foreign)) from None
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    return Declared(quantization, formats, IgnoreList(dict.fromkeys(entries)))


def settings_of(quantization: Settings) -> dict[str, Any]:
    """The object that has the settings. `hf_quant_config.json` nests them."""
    return _object(quantization.get("quantization", quantization), "quantization")


def _object(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{what} must be an object, not {str(value)[:60]}")
    return value


def _names(settings: Settings, key: str) -> list[str]:
    names = settings.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{key} must be a list of module names")
    return names


def _with_block(block: object, *candidates: Format, element: str = "FP8") -> Format:
    """The candidate with blocks of this shape, whose sides may be written as 32, 32.0 or "32"."""
    sides = "x".join(str(side).removesuffix(".0") for side in block) if isinstance(block, list) else str(block)
    for format in candidates:
        if sides == "x".join(map(str, format.unit)):
            return format
    raise _Foreign(f"{element} in {sides} blocks")


def _fp8(settings: Settings) -> _Formats:
    if "e5m2" in str(settings.get("fmt")).lower():
        raise _Foreign("E5M2")
    block = settings.get("weight_block_size")
    experts = MXFP4 if "fp4" in str(settings.get("store_dtype")).lower() else None
    return _Formats(FP8_TENSOR if block is None else _with_block(block, FP8, MXFP8), experts=experts)


def _mxfp8(settings: Settings) -> _Formats:
    """MiniMax's spelling, whose experts may be in compressed-tensors' NVFP4."""
    experts = settings.get("moe_quant_algo")
    if experts and str(experts).upper() != "NVFP4":
        raise _Foreign(str(experts))
    return _Formats(MXFP8, experts=NVFP4_INVERTED if experts else None)


def _modelopt(quantization: Settings) -> _Formats:
    settings = settings_of(quantization)
    if str(settings.get("quant_algo")).upper() != MIXED:
        return _Formats(_modelopt_format(settings))
    modules: dict[Format, list[str]] = defaultdict(list)
    for module, recipe in _object(settings.get("quantized_layers"), "quantized_layers").items():
        modules[_modelopt_format(_object(recipe, module))].append(module)
    return _Formats(None, tuple((IgnoreList(names), format) for format, names in modules.items()))


def _modelopt_format(recipe: Settings) -> Format:
    algorithm = str(recipe.get("quant_algo") or "ModelOpt's with no quant_algo")
    if algorithm.upper() not in MODELOPT_ALGORITHMS:
        raise _Foreign(algorithm)
    if encoding := recipe.get("weight_scale_encoding"):
        raise _Foreign(f"{algorithm} with its scales encoded as {encoding}")
    format = MODELOPT_ALGORITHMS[algorithm.upper()]
    if format in (NVFP4, MXFP8) and recipe.get("group_size") is not None:
        return _with_block([1, recipe["group_size"]], format, element=algorithm)
    return format


def _compressed_tensors(settings: Settings) -> _Formats:
    groups = settings.get("config_groups")
    if not groups:
        raise _Foreign("compressed-tensors with no config_groups")
    if _object(settings.get("sparsity_config") or {}, "sparsity_config").get("format", "dense") != "dense":
        raise _Foreign("a sparse format")
    default = None
    by_name = []
    for name, group in _object(groups, "config_groups").items():
        format = _compressed_format(_object(group, name).get("weights"))
        targets = _names(group, "targets")
        if not targets or "linear" in map(str.lower, targets):  # the name of a class, not of a module
            default = default or format
        by_name.append((IgnoreList(targets), format))
    return _Formats(default, tuple(by_name))


def _compressed_format(weights: object) -> Format:
    if not isinstance(weights, dict):
        raise _Foreign("compressed-tensors with no weight scheme")
    element = f"{weights.get('type')}{weights.get('num_bits')}".lower().removesuffix(".0")
    strategy = str(weights.get("strategy") or "tensor").lower()
    size = weights.get("group_size")
    if element == "float4":
        return _with_block([1, size], NVFP4_INVERTED, MXFP4, element="FP4")
    if element != "float8":
        raise _Foreign(element)
    if strategy == "channel":
        return FP8_CHANNEL
    block = [1, size] if size else weights.get("block_structure")
    return FP8_TENSOR if strategy == "tensor" and not block else _with_block(block, FP8, MXFP8)


def _quark(settings: Settings) -> _Formats:
    layers = _object(settings.get("layer_quant_config") or {}, "layer_quant_config")
    by_name = tuple((IgnoreList([pattern]), _quark_format(recipe, pattern)) for pattern, recipe in layers.items())
    return _Formats(_quark_format(settings.get("global_quant_config"), "global_quant_config"), by_name)


def _quark_format(recipe: object, what: str) -> Format | None:
    stages = _object(recipe, what).get("weight")
    if not stages:
        return None
    # A second stage quantizes the first one's scales, as in NVFP4, or its values, as in W4A8.
    first, *later = [_object(stage, "weight") for stage in (stages if isinstance(stages, list) else [stages])]
    element = " and then ".join(str(stage.get("dtype")) for stage in (first, *later))
    scheme = first.get("qscheme")
    block = first.get("block_size") if scheme == "per_block" else [1, first.get("group_size")]
    if element in ("fp4", "fp4 and then fp8_e4m3"):
        return _with_block(block, NVFP4 if later else MXFP4, element="FP4")
    if element != "fp8_e4m3":
        raise _Foreign(element)
    if scheme in ("per_tensor", "per_channel"):
        return FP8_TENSOR if scheme == "per_tensor" else FP8_CHANNEL
    return _with_block(block, FP8, MXFP8)


def _gpt_oss(_: Settings) -> _Formats:
    return _Formats(None, experts=MXFP4)


_READERS: dict[str, Callable[[Settings], _Formats]] = {
    "fp8": _fp8,
    "mxfp8": _mxfp8,
    "mxfp4": _gpt_oss,
    "gpt-oss-mxfp4": _gpt_oss,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
}
