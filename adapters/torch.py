"""A plain torch, transformers or FSDP2 model as a source."""

import bisect
import itertools
import math
import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from fp8sync.adapters.checkpoint.reader import side_files
from fp8sync.adapters.moves import Move
from fp8sync.adapters.state import check_readable, first_holders, local_part, read_state
from fp8sync.adapters.tensors import is_rowwise, place_of
from fp8sync.adapters.transformers import config_json, describe, saved_keys
from fp8sync.adapters.wrappers import body_of, compute_dtype_of, unwrap
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import ALIGNED, BLOCK, Box, TensorSpec, matrix
from fp8sync.bridge.interfaces import Source, recipe_of
from fp8sync.bridge.layout import Held, Layout, Place


class ModuleSource(Source):
    """The parameters and persistent buffers of `model`, read from live memory.

    A transformers model goes under the names and layouts of its checkpoints, any other under its `state_dict` names.
    Wrappers leave no trace in the names, and tied weights go once. With FSDP2 or tensor parallelism each rank sends
    its own DTensor shards. `group` defaults to all ranks if the model has DTensors; pass it for DDP.
    `compute_dtype` defaults to what FSDP2, DeepSpeed or accelerate was told.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        group: "dist.ProcessGroup | None" = None,
        power_of_two: bool = True,
        compute_dtype: torch.dtype | None = None,
    ) -> None:
        self.model = unwrap(model)
        self.power_of_two = power_of_two
        state = read_state(model)
        self._wrapped = model
        self._offer = _Offer(model, state)
        is_sharded = any(isinstance(tensor, DTensor) for tensor in state.values())
        self.group = dist.group.WORLD if group is None and is_sharded else group
        self.compute_dtype = compute_dtype_of(model) if compute_dtype is None else compute_dtype
        recipe_of(self)  # refuses a type that is none to compute in
        self._side_files: dict[str, bytes] = {}
        self._side_stamp: object = None

    def layout(self) -> Layout:
        state = read_state(self._wrapped)
        if _forms(state) != self._offer.forms:
            self._offer = _Offer(self._wrapped, state)
        return self._offer.layout

    def files(self) -> Mapping[str, bytes]:
        config = config_json(self.model)
        if config is None:
            return {}
        folder = getattr(body_of(self.model).config, "name_or_path", None)
        stamp = _stamp(folder)
        if stamp != self._side_stamp:  # a tokenizer is megabytes long
            self._side_files = side_files(folder)
            self._side_stamp = stamp
        return {**self._side_files, "config.json": config}


def _stamp(folder: str | None) -> object:
    """Something that changes when a file in `folder` does."""
    if not folder or not os.path.isdir(folder):
        return None
    with os.scandir(folder) as entries:
        files = {entry.path: entry.stat() for entry in entries if entry.is_file()}
    return {path: (status.st_size, status.st_mtime_ns) for path, status in files.items()}


def _forms(state: Mapping[str, torch.Tensor]) -> list[tuple[object, ...]]:
    """All that a layout depends on: everything about the tensors but their values and addresses."""
    forms: list[tuple[object, ...]] = []
    for (key, tensor), holder in zip(state.items(), first_holders(state), strict=True):
        local = local_part(key, tensor)
        sharding = (tensor.shape, tensor.placements) if isinstance(tensor, DTensor) else None
        forms.append((key, holder, sharding, local.shape, local.stride(), local.dtype, local.device))
    return forms


class _Patch(NamedTuple):
    """A rectangle of one of the model's tensors that this rank holds."""

    box: Box
    place: Place


class _Offer:
    """A layout of the model, good for as long as its `forms` hold. It keeps no tensor, so the trainer can free any."""

    def __init__(self, model: torch.nn.Module, state: Mapping[str, torch.Tensor]) -> None:
        self._model = model
        self._keys = saved_keys(model, state)
        tensors = {name: state[key] for name, key in self._keys.items()}
        check_readable(model, tensors)
        if not tensors:
            raise InputError("the model has no parameters")
        self.forms = _forms(state)
        self._saved = describe(model, tensors)
        self._computed = [spec for spec in self._saved.specs if spec.name not in self._saved.moves]
        self._refuse_shards(tensors)
        device = next(iter(tensors.values())).device
        self.layout = Layout(list(self._held(tensors)), self._buffers, device)

    def _refuse_shards(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name in self._saved.operands:
            if _is_cut(tensors[name]):
                raise InputError(
                    f"{name} is sharded, and transformers rearranges it in a way that needs all of it when it saves: "
                    "leave it unsharded"
                )
        for name, spec in self._saved.own_specs.items():
            if spec.format.block and (_is_cut(tensors[name]) or _is_cut(tensors[name + spec.scale_suffix])):
                raise InputError(f"{name} is FP8 and sharded: only unquantized DTensors are supported")

    def _held(self, tensors: Mapping[str, torch.Tensor]) -> Iterator[Held]:
        """The buffers are the model's tensors in order, and then the computed ones."""
        patches = {name: _patches(name, tensor, buffer) for buffer, (name, tensor) in enumerate(tensors.items())}
        computed_buffers = itertools.count(len(tensors))
        for spec in self._saved.specs:
            if spec.name not in self._saved.moves:
                yield Held(spec, spec.box, Place(next(computed_buffers), 0, spec.box.cols * spec.format.itemsize))
            for move in self._saved.moves.get(spec.name, ()):
                source = self._saved.own_specs[move.source]
                scale = patches[move.source + source.scale_suffix][0].place if source.format.block else None
                for patch in _touching(patches[move.source], move.box):
                    if held := _moved(Held(source, patch.box, patch.place, scale), move, spec):
                        yield held

    def _buffers(self) -> list[torch.Tensor]:
        state = read_state(self._model)
        for now, planned in itertools.zip_longest(_forms(state), self.forms):
            if now != planned:
                key = (planned or now)[0]
                raise InputError(f"{key} has changed its shape, strides, type, device or ties since the plan was made")
        local = {name: local_part(key, state[key]).detach() for name, key in self._keys.items()}
        buffers = [tensor if is_rowwise(tensor) else _copied(name, tensor) for name, tensor in local.items()]
        if self._computed:
            converted = self._saved.convert({name: _copied(name, local[name]) for name in self._saved.operands})
            buffers += [_as_planned(converted.get(spec.name), spec) for spec in self._computed]
        return buffers


def _copied(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, made contiguous. torch would crash on reading storage that is gone."""
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise InputError(f"the storage of {name} has been freed: load the weights back before syncing")
    return tensor.contiguous()


def _as_planned(tensor: torch.Tensor | None, spec: TensorSpec) -> torch.Tensor:
    if tensor is None or tuple(tensor.shape) != spec.shape:
        raise InputError(f"transformers did not compute {spec.name} as {list(spec.shape)}, as it did for the plan")
    return tensor.contiguous()


def _is_cut(tensor: torch.Tensor) -> bool:
    """Whether any rank holds less than all of `tensor`, so that every rank gives the same answer."""
    if not isinstance(tensor, DTensor):
        return False
    return any(each.is_shard() and tensor.device_mesh.size(axis) > 1 for axis, each in enumerate(tensor.placements))


def _patches(name: str, tensor: torch.Tensor, buffer: int) -> list[_Patch]:
    """What this rank holds of `tensor`, from the top down."""
    local = local_part(name, tensor)
    place = place_of(local, buffer)
    if not _is_cut(tensor):
        return [_Patch(matrix(tuple(local.shape)), place)]
    if not local.numel():
        return []
    (chunk,) = tensor.__create_chunk_list__()  # type: ignore[attr-defined]
    if tuple(chunk.sizes) != tuple(local.shape):
        raise InputError(f"this rank's shard of {name} is {list(local.shape)}, where {list(chunk.sizes)} is due")
    # Leaving the columns aside: the rows are adjacent from the last dimension that is cut onwards.
    whole = (1, *tensor.shape[:-1])
    sizes = (1, *local.shape[:-1])
    starts = (0, *chunk.offsets[:-1])
    last_cut = max((axis for axis in range(len(whole)) if sizes[axis] != whole[axis]), default=0)
    rows = math.prod(sizes[last_cut:])
    strides = [math.prod(whole[axis + 1 :]) for axis in range(len(whole))]
    first = sum(start * stride for start, stride in zip(starts, strides, strict=True))
    left = chunk.offsets[-1]
    patches = []
    for number, index in enumerate(itertools.product(*map(range, sizes[:last_cut]))):
        top = first + sum(step * stride for step, stride in zip(index, strides, strict=False))
        box = Box(top, left, top + rows, left + local.shape[-1])
        patches.append(_Patch(box, place._replace(offset=number * rows * place.stride)))
    return patches


def _touching(patches: list[_Patch], box: Box) -> list[_Patch]:
    """Those of `patches` that may share rows with `box`."""
    start = bisect.bisect_left(patches, box.top, key=lambda patch: patch.box.bottom)
    stop = bisect.bisect_right(patches, box.bottom, key=lambda patch: patch.box.top)
    return patches[start:stop]


def _moved(own: Held, move: Move, spec: TensorSpec) -> Held | None:
    """The part of `own` that `move` takes, as a region of the saved tensor `spec` in the same memory."""
    if not math.prod(spec.shape):
        return Held(spec, spec.box, own.data, own.scale)
    box = own.box.overlap(move.box)
    if box is None:
        return None
    part = own.part(box)
    landing = move.landing(box)
    grid = ALIGNED
    if spec.format.block:  # the blocks' boundaries move along with the data
        origin = box.transposed() if move.transposed else box
        grid = (landing.top - origin.top) % BLOCK, (landing.left - origin.left) % BLOCK
    return Held(spec, landing, part.data, part.scale, grid, move.transposed)
