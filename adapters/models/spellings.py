"""Writing a model's formats in a producer's spelling: its `quantization_config`, and the names of its tensors."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from fp8sync.adapters.models.aliases import Aliases
from fp8sync.adapters.models.declared import MIXED, NVFP4_INVERTED, Declared, settings_of
from fp8sync.adapters.models.exclusions import below, exclusion_list
from fp8sync.adapters.models.fusion import Group, hidden_size, holds_experts, lacks_a_gate
from fp8sync.adapters.models.obstacles import MXFP4_HIDDEN
from fp8sync.bridge.errors import InputError, some
from fp8sync.bridge.formats import FP8, FP8_CHANNEL, FP8_TENSOR, MXFP4, MXFP8, NVFP4, Format, Spelled, TensorSpec

_MODELOPT = {NVFP4: "W4A16_NVFP4", MXFP8: "MXFP8", FP8: "FP8_PB_WO", FP8_CHANNEL: "FP8_PER_CHANNEL_PER_TOKEN"}
_LIST_KEYS = {
    "fp8": ("ignored_layers", "modules_to_not_convert"),  # vLLM's spelling, and transformers'
    "mxfp8": ("ignored_layers",),
    "mxfp4": ("modules_to_not_convert",),
    "modelopt": ("ignore",),
    "compressed-tensors": ("ignore",),
    "quark": ("exclude",),
}


class ServedLayers(NamedTuple):
    """A model's linear layers, under the names that they are fused into, and the formats of the quantized ones."""

    groups: Mapping[str, Group]
    formats: Mapping[str, Format]
    is_gpt_oss: bool = False
    is_for_old_vllm: bool = False  # one before 0.35

    @property
    def method(self) -> str:
        """The `quant_method` in which vLLM takes these formats as they are."""
        kinds = {_kind(format) for format in self.formats.values()}
        experts = {name: _kind(format) for name, format in self.formats.items() if holds_experts(self.groups[name])}
        if self.is_for_old_vllm and any(lacks_a_gate(self.groups[name]) for name in experts):
            return "compressed-tensors"  # its `fp8` makes room for a gate regardless
        if kinds <= {FP8} or kinds == {FP8_TENSOR}:
            return "fp8"
        if self.is_gpt_oss and kinds == {MXFP4} and MXFP4.transposed() in self.formats.values():
            return "mxfp4"
        # vLLM 0.24 only emulates Quark's MXFP4. In ModelOpt's spelling it fails on MXFP8, and on many tied heads.
        if self.is_for_old_vllm:
            return "compressed-tensors"
        if kinds == {MXFP4} and all(hidden_size(self.groups[name]) % MXFP4_HIDDEN == 0 for name in experts):
            return "quark"
        if kinds == {MXFP8}:
            return "modelopt"
        # ModelOpt's per-tensor FP8 needs calibrated activations, and vLLM has no per-channel experts for it.
        if NVFP4 in kinds and kinds <= _MODELOPT.keys() and FP8_CHANNEL not in experts.values():
            return "modelopt"
        return "compressed-tensors"

    def config(self, more: Iterable[str] = ()) -> dict[str, Any]:
        """The `quantization_config`. No activation needs a calibrated scale. `more` are further modules to exclude."""
        method = self.method
        by_kind: dict[Format, list[str]] = defaultdict(list)
        for name, format in self.formats.items():
            by_kind[_kind(format)].append(name)
        settings: dict[str, Any] = {"quant_method": method}
        if method == "fp8":
            settings |= {"fmt": "e4m3", "activation_scheme": "dynamic"}
            settings |= {} if FP8_TENSOR in by_kind else {"weight_block_size": list(FP8.unit)}
        elif method == "modelopt":
            settings |= self._modelopt(by_kind)
        elif method == "compressed-tensors":
            settings |= self._compressed_tensors(by_kind)
        elif method == "quark":
            settings |= _quark()
        return settings | dict.fromkeys(_LIST_KEYS[method], self._excluded(method, more))

    def added_to(self, own: Declared) -> dict[str, Any]:
        """A model's own config, with each unquantized layer on its list by name. vLLM misses some of its patterns."""
        config = copy.deepcopy(dict(own.raw))
        settings = settings_of(config)
        method = str(config["quant_method"]).lower().replace("_", "-").removeprefix("gpt-oss-")
        keys = _LIST_KEYS[method] if settings is config else ("exclude_modules",)
        names = list(dict.fromkeys([*own.ignored.entries, *self._excluded(method)]))
        settings.update(dict.fromkeys(keys, names))
        return config

    def _excluded(self, method: str, more: Iterable[str] = ()) -> list[str]:
        plain = {name: group for name, group in self.groups.items() if name not in self.formats}
        if method == "mxfp4" and (experts := [name for name, group in plain.items() if holds_experts(group)]):
            raise InputError(f"vLLM holds all of this model's experts in mxfp4, so {some(experts)} cannot be left out")
        return exclusion_list(method, plain, {name: self.groups[name] for name in self.formats}, more)

    def _targets(self, names: Iterable[str]) -> list[str]:
        """These layers, under all the names by which vLLM may ask for them. Experts are not listed one by one."""
        targets = []
        for name in names:
            targets += [name] if holds_experts(self.groups[name]) else [*self.groups[name], name]
        aliases = Aliases(self.groups)
        return list(dict.fromkeys(each for target in targets for each in (target, *aliases.of(target))))

    def _modelopt(self, by_kind: Mapping[Format, list[str]]) -> dict[str, Any]:
        def recipe(kind: Format) -> dict[str, Any]:
            return {"quant_algo": _MODELOPT[kind]} | ({} if kind == FP8_CHANNEL else {"group_size": kind.unit[1]})

        if len(by_kind) == 1:
            return recipe(*by_kind)
        layers = {target: recipe(kind) for kind, names in by_kind.items() for target in self._targets(names)}
        return {"quant_algo": MIXED, "quantized_layers": layers}

    def _compressed_tensors(self, by_kind: Mapping[Format, list[str]]) -> dict[str, Any]:
        groups = []
        for kind, names in by_kind.items():
            targets = [below(name) if name.endswith(".experts") else name for name in self._targets(names)]
            groups.append({"targets": targets if len(by_kind) > 1 else ["Linear"], **_compressed_scheme(kind)})
        return {
            "format": groups[0]["format"] if len(groups) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        }


def _kind(format: Format) -> Format:
    """`format`, without the details that no config states."""
    return NVFP4_INVERTED if format.tensor_scale == "divisor" else Format.named(format.scheme.name)


def _compressed_scheme(kind: Format) -> dict[str, Any]:
    """One of compressed-tensors' `config_groups`, but for its targets."""
    _, size = kind.unit
    mx = {"strategy": "group", "group_size": size, "scale_dtype": "torch.uint8"}
    schemes: dict[str, tuple[str, dict[str, Any], dict[str, Any] | None]] = {
        "fp8-block": (
            "float-quantized",
            {"strategy": "block", "block_structure": list(kind.unit)},
            {"strategy": "group", "group_size": size},
        ),
        "fp8-tensor": ("float-quantized", {"strategy": "tensor"}, {"strategy": "tensor"}),
        "fp8-channel": ("float-quantized", {"strategy": "channel"}, {"strategy": "token"}),
        "mxfp8": ("mxfp8-quantized", mx, mx),
        "mxfp4": ("mxfp4-pack-quantized", mx, None),
        "nvfp4": ("nvfp4-pack-quantized", {"strategy": "tensor_group", "group_size": size}, None),
    }
    format, weights, activations = schemes[kind.scheme.name]
    element = {"num_bits": 4 if kind.dtype == MXFP4.dtype else 8, "type": "float", "symmetric": True}
    return {
        "format": format,
        "weights": {**element, **weights, "dynamic": False},
        "input_activations": activations and {**element, **activations, "dynamic": True},
    }


def _quark() -> dict[str, Any]:
    """MXFP4 weights, with activations as they are."""
    weight = {"dtype": "fp4", "qscheme": "per_group", "ch_axis": -1, "group_size": MXFP4.unit[1]}
    weight |= {"scale_format": "e8m0", "scale_type": "float", "round_method": "half_even", "is_dynamic": False}
    return {
        "global_quant_config": {"weight": weight, "input_tensors": None, "output_tensors": None, "bias": None},
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "export": {"kv_cache_group": [], "pack_method": "reorder", "weight_format": "real_quantized"},
    }


def spelled(name: str, shape: tuple[int, ...], format: Format, method: str) -> TensorSpec:
    """A quantized weight, with its planes named and shaped as a checkpoint of this `quant_method` has them."""
    if method == "compressed-tensors" and format.tensor_scale:
        format = NVFP4_INVERTED
    usual = TensorSpec(name, shape, format)
    planes = [Spelled(each.name.removeprefix(name), each.shape, each.dtype) for each in usual.file_tensors]
    data, scales, *overall = planes
    kind = _kind(format)
    if method == "mxfp4":
        data = Spelled("_blocks", (*scales.shape, MXFP4.unit[1] // 2), data.dtype)
        scales = Spelled("_scales", scales.shape, scales.dtype)
    elif method == "compressed-tensors":
        data = Spelled("_packed" if format.dtype == MXFP4.dtype else "", data.shape, data.dtype)
        scales = Spelled(
            "_scale", (*scales.shape, 1) if kind in (FP8_TENSOR, FP8_CHANNEL) else scales.shape, scales.dtype
        )
        overall = [Spelled(each.suffix, (*each.shape, 1), each.dtype) for each in overall]
    elif method == "modelopt" and kind == FP8 and ".experts." not in name:
        rows, cols = scales.shape
        scales = Spelled("_scale", (rows, 1, cols, 1), scales.dtype)
    spelling = (data, scales, *overall)
    return usual if list(spelling) == planes else TensorSpec(name, shape, format, spelling=spelling)
