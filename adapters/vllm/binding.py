"""Turning traced copies into regions of live memory, and checking that they fill the model."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence

import torch

from fp8sync.adapters.vllm.kernels import Arrangement, arrangement, kernel_name
from fp8sync.adapters.vllm.trace import Target, Trace, View
from fp8sync.bridge.errors import RefusedError, some
from fp8sync.bridge.formats import BLOCK, FP8, Box, Format, TensorSpec, blocks, dtype_name, matrix
from fp8sync.bridge.layout import Held, Layout, Place

SCALES = "_scale_inv"
KV_SCALES = ("k_scale", "v_scale", "q_scale", "prob_scale")
_TOWERS = re.compile(r"visual|vision|audio|projector")


class NotInPlace(Exception):
    """Says why only vLLM's own reload can fill this model."""


def format_of(target: Target) -> Format:
    return FP8 if target.twin.dtype == torch.float8_e4m3fn else Format(dtype_name(target.twin.dtype))


def require_complete(trace: Trace, dummy: bool) -> list[str]:
    """Each element of each parameter is written once. Returns notes on the towers that keep what they loaded."""
    gaps, kept = [], []
    for target in trace.targets:
        if not target.required or target.key.endswith((SCALES, "input_scale", *KV_SCALES)):
            continue
        views = [written for _, _, written in target.writes] + [view for view, _ in target.fills]
        count, due = sum(math.prod(view.shape) for view in views), target.twin.numel()
        if not views and due and not dummy and _TOWERS.search(target.module_name):
            kept.append(target.name)
        elif count < due or (count > due and not target.fills and not trace.computed):
            gaps.append(_describe_gap(target, count, due))
    if gaps:
        raise RefusedError("the trainer's tensors do not fill the engine:\n  " + some(gaps, separator="\n  "))
    return [f"the trainer has nothing for {some(kept, 3)}, which stay as loaded"] * bool(kept)


def _describe_gap(target: Target, count: int, due: int) -> str:
    if count > due:
        return f"{target.name} would be written twice, by {some([spec.name for spec, _, _ in target.writes])}"
    if target.twin.dim() != 3 or not target.key.startswith("w"):
        names = list(dict.fromkeys(spec.name for spec, _, _ in target.writes))
        return f"{target.name} gets " + (f"only {some(names)}" if names else "nothing")
    filled = [0] * len(target.twin)
    for _, _, written in target.writes:
        filled[written.offset // target.twin.stride(0)] += math.prod(written.shape)
    local = next(index for index, elements in enumerate(filled) if elements < due // len(filled))
    mapping = getattr(target.module, "expert_map", None)
    expert = local if mapping is None else mapping.tolist().index(local)
    kinds = "gate_proj or up_proj" if target.key.startswith("w13") else "down_proj"
    return f"{target.module_name.removesuffix('.routed_experts')}.{expert}.{kinds} is missing"


def bind(trace: Trace, device: torch.device) -> Layout:
    """Raises NotInPlace where the live memory is not what the loaders write, or a known permutation of it."""
    by_key = {(target.module, target.key): target for target in trace.targets}
    targets: list[Target] = []
    held, obstacles = list[Held](), [f"its loader computes on {name}" for name in trace.computed]
    for target in (target for target in trace.targets if target.writes):
        scales = by_key.get((target.module, target.key + SCALES))
        parts = [target] if scales is None else [target, scales]
        kinds = {arrangement(part) for part in parts}
        if Arrangement.OPAQUE in kinds or target.key in KV_SCALES:
            obstacles.append(f"{kernel_name(target.module)} rearranges {target.name}")
        try:
            held += _held(target, scales, len(targets), Arrangement.SWAPPED in kinds)
        except NotInPlace as error:
            obstacles.append(str(error))
        targets += parts
    if obstacles:
        raise NotInPlace(obstacles[0])
    return Layout(held, lambda: [getattr(target.module, target.key) for target in targets], device)


def _held(target: Target, scales: Target | None, buffer: int, swapped: bool) -> Iterator[Held]:
    format, shape = format_of(target), tuple(target.twin.shape)
    whole, specs = matrix(shape), dict[str, TensorSpec]()
    data = Place(buffer, 0, whole.cols * format.itemsize)
    scale = Place(buffer + 1, 0, blocks(whole.cols) * format.scale_size) if format.block else None
    for source, read, written in target.writes:
        spec = specs.setdefault(source.name, TensorSpec(source.name, source.shape, format))
        for box, local in _rectangles(source, read, written, whole.cols):
            if swapped:
                shift = shape[1] // 2 if local.top % shape[1] < shape[1] // 2 else -shape[1] // 2
                local = local._replace(top=local.top + shift, bottom=local.bottom + shift)
            if format.block:
                _require_aligned(target, scales, spec, box, local)
            part = Held(spec, whole, data, scale).part(local)
            yield Held(spec, box, part.data, part.scale)


def _require_aligned(target: Target, scales: Target | None, spec: TensorSpec, box: Box, local: Box) -> None:
    shape = tuple(target.twin.shape)
    grid = (*shape[:-2], *map(blocks, shape[-2:]))
    if scales is None or scales.twin.dtype != torch.float32:
        raise NotInPlace(f"{target.name} has no FP32 {SCALES}")
    starts = box.top, box.left, local.top, local.left, shape[-2] * (len(shape) > 2)
    if tuple(scales.twin.shape) != grid or any(start % BLOCK for start in starts):
        length = spec.box.cols if box.cols < spec.box.cols else spec.box.rows
        sizes = [str(tp) for tp in range(1, 65) if length % (tp * BLOCK) == 0]
        advice = f"tensor-parallel size {' or '.join(sizes)}" if sizes else "this layer in ignored_layers"
        raise RefusedError(
            f"the engine cuts {spec.name} at {box}, inside a {BLOCK}x{BLOCK} block. "
            f"It would work with {advice}" + ", or with --enable-expert-parallel" * (len(shape) > 2)
        )


def _rectangles(source: TensorSpec, read: View, written: View, width: int) -> Iterator[tuple[Box, Box]]:
    """A strided copy as rectangles of the tensor, each with its place in a parameter that is `width` wide."""
    if not math.prod(read.shape):
        return
    dims = list(zip(read.shape, read.stride, written.stride, strict=True)) if read.shape == written.shape else None
    length = source.box.cols
    cols = dims.pop()[0] if dims and dims[-1][1:] == (1, 1) and length > 1 else 1
    rows = 1
    while dims and dims[-1][1:] == (rows * length, rows * width):
        rows *= dims.pop()[0]
    if dims is None or math.prod(size for size, _, _ in dims) > 4096 or any(step % length for _, step, _ in dims):
        raise NotInPlace(f"its loader transposes {source.name}")
    for index in itertools.product(*(range(size) for size, _, _ in dims)):
        top, left = divmod(read.offset + _dot(index, [step for _, step, _ in dims]), length)
        row, col = divmod(written.offset + _dot(index, [step for _, _, step in dims]), width)
        if left + cols > length or col + cols > width:
            raise NotInPlace(f"its loader reshapes {source.name}")
        yield Box(top, left, top + rows, left + cols), Box(row, col, row + rows, col + cols)


def _dot(index: Sequence[int], strides: Sequence[int]) -> int:
    return sum(i * stride for i, stride in zip(index, strides, strict=True))
