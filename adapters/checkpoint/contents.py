"""What an exported checkpoint holds: each tensor's format and spelling, and the config that describes them."""

import copy
import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fp8sync.adapters.checkpoint import description
from fp8sync.adapters.checkpoint.description import Settings
from fp8sync.adapters.checkpoint.stacks import loads_as_layers, loads_whole, unstack
from fp8sync.adapters.checkpoint.writer import Blueprint
from fp8sync.adapters.models.choice import Choice
from fp8sync.adapters.models.declared import Declared
from fp8sync.adapters.models.fusion import module_of
from fp8sync.adapters.models.ignore import IgnoreList
from fp8sync.adapters.models.quantization import is_master, served_layers, stored_layers
from fp8sync.adapters.models.spellings import ServedLayers, spelled
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import BF16, FP8, Box, Format, Region, TensorSpec
from fp8sync.bridge.layout import Held

# These were calibrated for a config that the export replaces.
_ACTIVATION_SCALE = re.compile(r"\.(input_scale(_2)?|input_global_scale|(prob_)?output_scale)$")
_DEFAULTS = (Choice(), Choice(FP8))  # these leave blockwise FP8 as it is
_OF_VOCABULARY = re.compile(r"\.(embed_tokens|head|lm_head)\.weight$")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+\.")


class ExportedTensor(NamedTuple):
    """A source's tensor in the format that it is written in, and the stored tensors that take its rectangles."""

    spec: TensorSpec
    parts: list[tuple[TensorSpec, Box]] | None = None  # None if it is stored whole, as `spec`
    transposed: bool = False

    @property
    def stored(self) -> list[TensorSpec]:
        return [self.spec] if self.parts is None else [spec for spec, _ in self.parts]

    def places(self, blueprint: Blueprint) -> list[Held]:
        held = blueprint.hold(self.stored)
        if self.parts is None:
            return held
        regions = [Region(self.spec, box) for _, box in self.parts]
        return [Held.at(region, part.places, self.transposed) for region, part in zip(regions, held, strict=True)]


class Contents(NamedTuple):
    own: list[ExportedTensor]
    extra: list[ExportedTensor]  # from the base checkpoint
    config: Settings
    keeps_quantization_config: bool  # that of the checkpoint which is exported


def contents_of(
    specs: Sequence[TensorSpec],
    base: Sequence[TensorSpec],
    config: Settings,
    ignore: Sequence[str],
    choice: Choice,
    declared: Declared | None,
) -> Contents:
    """The export of `specs`. `declared` is the config of a checkpoint that they come from, if it has one."""
    config = copy.deepcopy(config)
    description.normalize_types(config)
    is_quantized = any(spec.format.block for spec in specs)
    kept_config = declared if is_quantized and declared and not declared.is_blockwise and not choice.format else None
    layers = served_layers(specs, ignore, choice, trusts_storage=kept_config is not None)
    formats = {**_blockwise_as_it_is(specs, ignore, choice), **layers.formats}
    activation_scales = _activation_scales([*specs, *base])
    lacking = [spec for spec in _lacking(base, specs, config) if spec.name not in activation_scales]
    # What the base has in one of the export's own formats can stay in it.
    formats |= {name: format for name, format in stored_layers(lacking).formats.items() if format in formats.values()}
    layers = stored_layers([*specs, *lacking])._replace(formats=formats)

    description.fit(config, [*specs, *lacking])
    description.require_fit(config, [*specs, *lacking])
    config["quantization_config"] = layers.added_to(kept_config) if kept_config else layers.config()
    if choice.is_unquantized:
        del config["quantization_config"]
        description.set_dtype(config, BF16.dtype)
    config.pop("compression_config", None)
    if isinstance(config.get("text_config"), dict):
        config["text_config"].pop("quantization_config", None)

    quantized = _quantized_targets(layers, keeps_spelling=kept_config is not None)
    if kept_config or (choice in _DEFAULTS and layers.method == "fp8"):
        # What is quantized and no linear layer, such as an embedding, stays as it is.
        linear = {spec.name for group in layers.groups.values() for spec in group.values()}
        quantized |= {
            spec.name: ExportedTensor(spec) for spec in specs if spec.format.block and spec.name not in linear
        }
    stale = {name for name in activation_scales if _is_stale(name, quantized if kept_config else ())}
    own = [spec for spec in specs if spec.name not in stale]
    targets = [quantized.get(spec.name) or _plain(spec, choice) for spec in (*own, *lacking)]
    return Contents(targets[: len(own)], targets[len(own) :], config, kept_config is not None)


def _blockwise_as_it_is(specs: Sequence[TensorSpec], ignore: Sequence[str], choice: Choice) -> dict[str, Format]:
    """Layers that are in blockwise FP8 stay so unless the user asks otherwise, whatever vLLM can run."""
    if choice not in _DEFAULTS:
        return {}
    layers = stored_layers(specs)
    asked = IgnoreList(ignore)
    return {
        name: format
        for name, format in layers.formats.items()
        if format.scheme is FP8.scheme and not any(module in asked for module in layers.groups[name])
    }


def _activation_scales(specs: Sequence[TensorSpec]) -> set[str]:
    """The names of the calibrated activation scales. A vector that is named so, beside no matrix, is a parameter."""
    matrices = {module_of(spec) for spec in specs if len(spec.shape) > 1}
    named = (spec for spec in specs if _ACTIVATION_SCALE.search(spec.name))
    return {spec.name for spec in named if math.prod(spec.shape) == 1 or spec.name.rpartition(".")[0] in matrices}


def _is_stale(activation_scale: str, calibrated: Collection[str]) -> bool:
    """Whether its layer's weight is not among the `calibrated`."""
    module, _, kind = activation_scale.rpartition(".")
    return not calibrated or (kind.startswith("input") and f"{module}.weight" not in calibrated)


def _plain(spec: TensorSpec, choice: Choice) -> ExportedTensor:
    is_cast = spec.format.block or (choice.is_unquantized and is_master(spec))
    return ExportedTensor(TensorSpec(spec.name, spec.shape, BF16) if is_cast else spec)


def _quantized_targets(layers: ServedLayers, *, keeps_spelling: bool) -> dict[str, ExportedTensor]:
    method = layers.method
    stacks_are_layers = loads_as_layers(layers.groups)
    targets: dict[str, ExportedTensor] = {}
    for name, format in layers.formats.items():
        group = layers.groups[name]
        is_stacked = any(len(spec.shape) > 2 for spec in group.values())
        if keeps_spelling:
            targets |= {spec.name: ExportedTensor(spec) for spec in group.values()}
        elif is_stacked and stacks_are_layers:
            targets |= {spec.name: _as_a_layer(spec, format, method) for spec in group.values()}
        elif is_stacked and not loads_whole(name, group, method, format):
            projections, transposed = unstack(name, group)
            by_rows = format.transposed() if format.columnwise else format
            for spec in group.values():
                parts = [(spelled(each, shape, by_rows, method), box) for each, shape, box in projections[spec.name]]
                stored = parts[0][0].format
                whole = TensorSpec(spec.name, spec.shape, stored.transposed() if transposed else stored)
                targets[spec.name] = ExportedTensor(whole, parts, transposed)
        else:
            targets |= {
                spec.name: ExportedTensor(spelled(spec.name, spec.shape, format, method)) for spec in group.values()
            }
    return targets


def _as_a_layer(stack: TensorSpec, format: Format, method: str) -> ExportedTensor:
    """A stack of experts that is stored whole, under the names that a linear layer's tensors have."""
    if format.planes[-1].spans_a_matrix:
        raise InputError(f"vLLM cannot load {stack.name} with one scale for each expert: use fp8-block")
    layer = spelled(f"{module_of(stack)}.weight", stack.shape, format, method)
    return ExportedTensor(TensorSpec(stack.name, stack.shape, layer.format), [(layer, stack.box)])


def _lacking(theirs: Sequence[TensorSpec], own: Sequence[TensorSpec], config: Settings) -> list[TensorSpec]:
    """The tensors of the base checkpoint that the trainer lacks.

    A tied head does not count, nor do experts that only one side stacks: they would be stale twins.
    """
    known = {spec.name for spec in own}
    if any(description.stated(config, description.TIED)) and (head := description.head_of(theirs)):
        known.add(head.name)
    stacked = {spec.name.partition(".experts.")[0] + ".experts" for spec in own if len(spec.shape) > 2}
    layers_with_experts = {spec.name.partition(".experts.")[0] for spec in own if ".experts." in spec.name}
    for layer in layers_with_experts:
        for stack in (f"{layer}.experts.gate_up_proj", f"{layer}.experts.down_proj"):
            known |= {stack, f"{stack}.weight"}
    known |= {spec.name for spec in theirs if (match := _ONE_EXPERT.match(spec.name)) and match[1] in stacked}
    lacking = [spec for spec in theirs if spec.name not in known]
    return _in_the_trainers_vocabulary(lacking, description.embedding_of(theirs), description.embedding_of(own))


def _in_the_trainers_vocabulary(
    lacking: list[TensorSpec], old: TensorSpec | None, new: TensorSpec | None
) -> list[TensorSpec]:
    """After tokens were added, an MTP layer's copies of the embedding and head do not load. vLLM uses the model's."""
    if old is None or new is None or old.shape[0] == new.shape[0]:
        return lacking
    if head := description.head_of(lacking):
        raise InputError(
            f"the trainer has {new.shape[0]:,} tokens and no head, and the base's {head.name} has {head.shape[0]:,}"
        )
    return [spec for spec in lacking if not (spec.shape == old.shape and _OF_VOCABULARY.search(spec.name))]
