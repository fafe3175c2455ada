"""What transformers would save of a model: its tensors' names and layouts, by its own rules, and its config.

Any other model is saved as it is, and transformers need not be installed.
"""

import copy
import functools
import importlib.util
import json
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from fp8sync.adapters.module.moves import Conversion, Learned, RectangleMove, learn
from fp8sync.adapters.module.published import WayBack, are_published, published_shapes
from fp8sync.adapters.module.state import Weight, keys_by_name
from fp8sync.adapters.module.wrappers import body_of, lineage, own_class, own_name, unwrap
from fp8sync.adapters.schemes import Stored, pair
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import FP8, Format, TensorSpec, dtype_name

_READABLE_QUANTIZERS = ("fp8", "compressed-tensors")  # `pair` then checks each tensor's format


class Saved(NamedTuple):
    """A model's tensors as a checkpoint has them. Moves and operands name tensors as the model does."""

    specs: list[TensorSpec]
    moves: dict[str, list[RectangleMove]]  # a spec that is not here must be computed, by `convert` from `operands`
    operands: list[str]
    convert: Conversion
    own_specs: dict[str, TensorSpec]


def saved_keys(model: Module, state: Mapping[str, Weight]) -> dict[str, str]:
    """The `state_dict` key of each tensor that is saved, by the model's own name for it."""
    body = body_of(model)
    keys = keys_by_name(model, state, copies=getattr(body, "all_tied_weights_keys", None) or ())
    unsaved = getattr(body, "_keys_to_ignore_on_save", None) or ()
    return {name: key for name, key in keys.items() if name not in unsaved}


def describe(model: Module, tensors: Mapping[str, Weight]) -> Saved:
    """How `tensors`, which are the model's under its own names, are saved. Their values are not read."""
    _refuse_quantizer(body_of(model))
    stored = {name: Stored(tuple(tensor.shape), dtype_name(tensor.dtype)) for name, tensor in tensors.items()}
    own_specs = {spec.name: spec for spec in pair(stored)}
    for spec in own_specs.values():
        if spec.format.block and (spec.format.scheme is not FP8.scheme or spec.spelling):
            stored_as = f"{spec.format}, with scales of the shape {list(spec.scale_shape)}"
            raise InputError(f"{spec.name} is stored as {stored_as}: sync its checkpoint, or use a TensorSource")
    # Scales stay out of it: their places follow from those of the data.
    convert, learned = _conversion(model, {name: tensors[name] for name in own_specs})
    for name in learned.operands:
        if own_specs[name].format.block:
            raise InputError(f"{name} is FP8, and transformers rearranges it across its blocks when it saves")
    specs = []
    moves = {}
    for name, result in learned.results.items():
        if result.moves is not None:
            moves[name] = result.moves
        if not result.moves:
            specs.append(TensorSpec(name, result.shape, Format(dtype_name(result.dtype))))
            continue
        first, *others = (own_specs[move.source] for move in result.moves)
        if any(other.format != first.format for other in others):
            raise InputError(f"{name} is joined from tensors of different formats")
        specs.append(first.reshaped(name, result.shape))
    return Saved(specs, moves, learned.operands, convert, own_specs)


def config_json(model: Module) -> bytes | None:
    """The model's config as it is now, with every key. None if it has none."""
    body = body_of(model)
    config: Any = getattr(body, "config", None)
    if not hasattr(config, "to_json_string"):
        return None
    if not _is_pretrained(body):
        return config.to_json_string().encode()
    settings = json.loads(config.to_json_string(use_diff=False), object_hook=_without_origin)
    if _is_in_four_bits(body):  # it goes dequantized
        settings.pop("quantization_config", None)
    if not settings.get("architectures"):
        settings["architectures"] = [own_class(body).__name__]
    return json.dumps(settings, indent=2).encode()


def _without_origin(settings: dict[str, Any]) -> dict[str, Any]:
    settings.pop("_name_or_path", None)
    return settings


def _is_pretrained(model: Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")  # which such a model has imported
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def _is_in_four_bits(model: Module) -> bool:
    return bool(getattr(model, "is_loaded_in_4bit", False))


def _refuse_quantizer(model: Module) -> None:
    quantizer: Any = getattr(model, "hf_quantizer", None)
    if quantizer is None:
        return
    method = quantizer.quantization_config.quant_method
    method = getattr(method, "value", method)
    if method not in _READABLE_QUANTIZERS and not _is_in_four_bits(model):
        raise InputError(f"the model is quantized with {method}, whose storage fp8sync cannot read")


def _conversion(model: Module, tensors: Mapping[str, Weight]) -> tuple[Conversion, Learned]:
    """The function from the model's `tensors` to a checkpoint's, and what it does. A value head's pass through it.

    It is the one that `save_pretrained` applies, unless that does not give back the tensors that were loaded.
    """
    body: Any = body_of(model)
    # Before version 5, transformers has no conversions, and holds its tensors as checkpoints do.
    if not _is_pretrained(body) or importlib.util.find_spec("transformers.core_model_loading") is None:
        return dict, learn(dict, tensors)
    from transformers.core_model_loading import revert_weight_conversion

    config, prefix, kind = body.config, body.base_model_prefix, own_class(body).__name__
    heads = set() if unwrap(model) is body else unwrap(model)._modules.keys() - body._modules.keys()

    def revert(rules: list[Any], own: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        try:
            return revert_weight_conversion(SimpleNamespace(config=config, _weight_conversions=rules), own)
        except Exception as error:
            raise InputError(f"transformers cannot convert {kind} to a checkpoint's layout: {error!r}") from error

    def is_head(name: str) -> bool:
        return name.partition(".")[0] in heads

    def learned_from(way_back: Conversion) -> tuple[Conversion, Learned]:
        def convert(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            passed = {name: tensor for name, tensor in tensors.items() if is_head(name)}
            return way_back({name: tensor for name, tensor in tensors.items() if name not in passed}) | passed

        return convert, learn(convert, tensors)

    rules = _loading_rules(body)
    convert, learned = learned_from(functools.partial(revert, rules))
    published = published_shapes(body) if rules else {}
    saved = {name: result.shape for name, result in learned.results.items() if not is_head(name)}
    if not published or are_published(saved, published, prefix):
        return convert, learned
    return learned_from(WayBack(published, rules, prefix, revert))


def _loading_rules(model: Module) -> list[Any]:
    """The rules that lead from a checkpoint to `model`: those that loaded it, or else its architecture's."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules: Any = getattr(model, "_weight_conversions", None)
    # Undoing a quantizer's rules would quantize the weights anew, by another recipe.
    if rules is None or any(map(_is_quantizers, rules)):
        # Whether a checkpoint has a prefix is known only from loading it.
        prefixes = [rule for rule in rules or () if _changes_prefix(rule)]
        usual = get_model_conversion_mapping(_as_built(model), add_legacy=False)
        rules = prefixes + [rule for rule in usual if not _changes_prefix(rule)]
    return [_pinned(rule) for rule in rules]


def _as_built(model: Module) -> Any:
    """A stand-in that lists the models inside `model` as they were before any was wrapped or sharded.

    transformers finds its rules by their paths and classes, and FSDP2 gives each module that it shards a new class.
    """
    parts = []
    for path, module in model.named_modules():
        if _is_pretrained(module):
            part: Any = object.__new__(own_class(module))
            vars(part).update(vars(module))
            parts.append((own_name(model, path), part))
    return SimpleNamespace(
        named_modules=lambda: parts,
        modules=model.modules,
        config=model.config,
        base_model_prefix=model.base_model_prefix,
    )


def _changes_prefix(rule: Any) -> bool:
    return "PrefixChange" in lineage(type(rule))


def _is_quantizers(rule: Any) -> bool:
    operations = getattr(rule, "operations", ())
    return rule.quantization_operation is not None or any(hasattr(each, "hf_quantizer") for each in operations)


def _pinned(rule: Any) -> Any:
    """A copy of `rule` that does the same whatever the shapes."""
    rule = copy.deepcopy(rule)
    for operation in getattr(rule, "operations", ()):
        # With this set, a transpose is skipped if the shape already is the model's, as it always is when saving.
        # Published checkpoints have the transpose, and vLLM takes it for granted.
        if getattr(operation, "check_dims", False):
            operation.check_dims = False
    return rule
