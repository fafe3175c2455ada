"""Accounting for every element on both sides, from a trace. The digest proves the bytes; this proves the plan."""

import functools
import re
from collections.abc import Collection, Sequence

import torch

from fp8sync.adapters.rectangles import footprint
from fp8sync.adapters.serving.layers.regions import values_in
from fp8sync.adapters.serving.trace import Trace
from fp8sync.adapters.serving.twins import Target
from fp8sync.bridge.errors import RefusedError, some
from fp8sync.bridge.formats import FP32, Box, TensorSpec, cover_once, matrix, uncovered
from fp8sync.bridge.interfaces import Pulse

TOWERS = re.compile(r"visual|vision|audio|projector")
_LAYER = re.compile(r"(.*?\.)\d+\.")  # a name up to its first index
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
# Calibration and caches, which an engine may do without.
_HARMLESS = re.compile(r"(_scale|input_scale_2|_zero_point|inv_freq)$")
_LEAVE_OUT = "If the engine is right without it, name it in the bridge's leave_out"


def take_ties(trace: Trace, offered: Sequence[TensorSpec]) -> dict[str, str]:
    """The tensors that the engine takes to be copies of others, such as a tied head, each with that other.

    Where a loader writes both to one place, the copy's write is taken out of `trace`.
    """
    ties: dict[str, str] = {}
    embeddings: list[TensorSpec] = []
    for target in trace.targets:
        if not hasattr(target.module, "org_vocab_size") or target.key != "weight" or not target.writes:
            continue
        first, *others = target.writes
        copies = [write for write in others if (write.read, write.written) == (first.read, first.written)]
        for copy in copies:
            ties[copy.source.name] = first.source.name
            target.writes.remove(copy)
            trace.reads.pop(copy.source.name, None)
        embeddings.append(first.source)
    for spec in offered:
        if spec.name in trace.reads or spec.name in ties or _LAYER.match(spec.name) or spec.name.startswith("mtp."):
            continue
        alike = [embedding for embedding in embeddings if embedding.shape == spec.shape]
        if spec.name.endswith("lm_head.weight") and embeddings:
            alike.append(embeddings[0])
        if alike:
            ties[spec.name] = alike[0].name
    return ties


def partial_reads(trace: Trace, offered: Sequence[TensorSpec]) -> dict[str, list[Box]]:
    """The tensors of which this rank reads only a part, with that part."""
    partial = {}
    for spec in offered:
        if spec.name not in trace.reads:
            continue
        packing = trace.packings.get(spec.name)
        shape = packing.packed.shape if packing else spec.shape
        boxes = list(dict.fromkeys(box for view in trace.reads[spec.name] for box in footprint(view, shape)))
        if packing:
            boxes = [values_in(box, packing.spec.format) for box in boxes]
        if boxes != [spec.box] and uncovered(boxes, spec.box):
            partial[spec.name] = boxes
    return partial


def require_no_strays(trace: Trace, offered: Sequence[TensorSpec], pulse: Pulse) -> None:
    """Refuse a tensor with no place that belongs to a layer which the engine serves: the two would compute apart.

    One outside those layers, such as a value head, is only left out.
    """
    taken = trace.reads.keys()
    stacks = {match[1] for name in taken if (match := _LAYER.match(name))}
    layers = {match[0] for name in taken if (match := _LAYER.match(name))}
    kinds = {_NUMBER.sub("", name) for name in taken}  # another rank's experts, say, are of a kind that is taken

    @functools.cache
    def passes_over_anything(layer: str) -> bool:
        """Some loaders do, and their silence about a name then shows no purpose."""
        return not Trace(trace.model, [TensorSpec(f"{layer}unknown.weight", (1,), FP32)], pulse).rejected

    strays = []
    for spec in offered:
        if spec.name in taken or spec.name in trace.zeroed or _HARMLESS.search(spec.name):
            continue
        parts = spec.name.split(".")
        owners = [name for end in range(1, len(parts)) if (name := ".".join([*parts[:end], "weight"])) in taken]
        layer = _LAYER.match(spec.name)
        is_of_another_kind = _NUMBER.sub("", spec.name) not in kinds
        if spec.name in trace.rejected and layer and layer[1] in stacks:
            strays.append(f"{spec.name} {trace.rejected[spec.name]}")
        elif owners:
            strays.append(f"{spec.name} {list(spec.shape)}, beside {owners[0]}")
        elif layer and layer[0] in layers and is_of_another_kind and passes_over_anything(layer[0]):
            strays.append(f"{spec.name} {list(spec.shape)}")
    if strays:
        listed = some(strays, 3, separator="\n  ")
        raise RefusedError(f"the trainer's layers have tensors that the engine's lack:\n  {listed}\n{_LEAVE_OUT}")


def require_complete(trace: Trace, dummy: bool, exempt: Collection[Target]) -> list[Target]:
    """Each element of the engine is written once, or is known to be right. Returns those that stay as loaded.

    `exempt` are scales that are written with their weights, or that an engine may do without.
    """
    gaps: list[str] = []
    kept: list[Target] = []
    for target in trace.targets:
        if not target.loadable or not target.twin.numel() or target in exempt:
            continue
        if target.writes or target.fills or target.computed:
            gaps += filter(None, [_gap(target)])
        elif target.is_buffer and not _is_randomized(target):
            continue  # indices that the model built itself
        elif not dummy and (target.is_buffer or TOWERS.search(target.name)):
            kept.append(target)
        else:
            gaps.append(_describe_gap(target))
    if gaps:
        raise RefusedError(_explain(gaps, trace, dummy))
    return kept


def _is_randomized(target: Target) -> bool:
    """Whether the engine's dummy loader overwrites it."""
    return target.twin.is_floating_point() or target.twin.dtype in (torch.int8, torch.uint8)


def _gap(target: Target) -> str | None:
    """What is wrong with the way that the loaders cover `target`."""
    shape = tuple(target.twin.shape)
    written = [box for write in target.writes for box in footprint(write.written, shape)]
    if cover_once(written, matrix(shape)) or (target.computed and not target.writes):
        return None
    filled = [box for fill in target.fills for box in footprint(fill.view, shape)]
    if uncovered(written + filled, matrix(shape)):
        return _describe_gap(target)
    if target.computed or cover_once(written + uncovered(written, matrix(shape)), matrix(shape)):
        return None
    return f"{target.name} would be written twice, by {some(target.sources)}"


def _describe_gap(target: Target) -> str:
    shape = list(target.twin.shape)
    if len(shape) == 3 and target.key.startswith(("w13", "w2")):
        filled = [0] * shape[0]
        for write in target.writes:
            filled[write.written.offset // target.twin.stride(0)] += write.written.size
        local = next((index for index, count in enumerate(filled) if count < shape[1] * shape[2]), 0)
        mapping = getattr(target.module, "expert_map", None)
        expert = local if mapping is None else mapping.tolist().index(local)
        kinds = "gate_proj or up_proj" if target.key.startswith("w13") else "down_proj"
        module = target.module_name.removesuffix(".routed_experts")
        return f"{module}.{expert}.{kinds} is missing, or smaller than its place in the engine's {shape}"
    if not target.writes:
        return f"{target.name} gets nothing"
    shapes = some([str(list(spec.shape)) for spec in dict.fromkeys(write.source for write in target.writes)])
    return f"{target.name} gets only {some(target.sources)}: {shapes} into {shape}"


def _explain(gaps: list[str], trace: Trace, dummy: bool) -> str:
    lines = ["the trainer's tensors do not fill the engine:\n  " + some(gaps, separator="\n  ")]
    if trace.rejected:
        name, reason = next(iter(trace.rejected.items()))
        lines.append(f"the engine cannot load {some(list(trace.rejected), 3)}. The first is {name} {reason}")
    if dummy and any(TOWERS.search(gap) for gap in gaps):
        lines.append("If the trainer has no tower, start the engine from a checkpoint, or with --language-model-only")
    elif dummy:
        lines.append("The engine started on dummy weights, so the trainer must have all of its parameters and buffers")
    return "\n".join(lines)
