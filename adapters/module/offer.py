"""A torch model as a layout: which of its tensors go as they lie, and which are put together or merged first."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from fp8sync.adapters import lora
from fp8sync.adapters.module import flat
from fp8sync.adapters.module.adapted import Adapted, Packing, Stored
from fp8sync.adapters.module.exchange import CutBands, gather
from fp8sync.adapters.module.flat import FlatShard
from fp8sync.adapters.module.patches import LocalPart, is_cut, moved, patch_of_run, patches_of, touching
from fp8sync.adapters.module.recalled import Recalled
from fp8sync.adapters.module.saving import describe, saved_keys
from fp8sync.adapters.module.state import Weight, check_readable, first_holders, local_part, read_state, stored_of
from fp8sync.adapters.views import AbsentError, is_rowwise
from fp8sync.adapters.watch import Watch, spread
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import Format, Recipe, TensorSpec, dtype_name, matrix
from fp8sync.bridge.layout import Feed, Held, Layout, Place, Plane


def forms_of(state: Mapping[str, Weight]) -> list[tuple[object, ...]]:
    """All that a layout depends on: everything about the tensors but their values and addresses."""
    forms: list[tuple[object, ...]] = []
    for (key, weight), holder in zip(state.items(), first_holders(state), strict=True):
        local = local_part(key, weight)
        sharding = getattr(stored_of(weight), "placements", None)
        is_adapted = isinstance(weight, Adapted), _has_adapters(weight)
        on_this_rank = local.shape, local.stride(), local.dtype, local.device
        forms.append((key, holder, weight.shape, sharding, is_adapted, on_this_rank))
    return forms


class ModuleLayout:
    """A layout of the model, good for as long as its `forms` hold. It keeps no weight, so the trainer can free any.

    Its buffers are the model's tensors in order, those of the cut bands, the computed tensors, and then the fed ones.
    """

    def __init__(self, model: torch.nn.Module, state: Mapping[str, Weight], device: torch.device | None) -> None:
        self._model = model
        self._keys = saved_keys(model, state)
        weights = {name: state[key] for name, key in self._keys.items()}
        check_readable(model, weights)
        if not weights:
            raise InputError("the model has no parameters")
        self.forms = forms_of(state)
        self._device = device or _working_device(weights)
        self._saved = describe(model, weights)
        self._computed = [spec for spec in self._saved.specs if spec.name not in self._saved.moves]
        self._refuse_shards(weights)
        self._adapted = {name for name, weight in weights.items() if isinstance(weight, Adapted)}
        self._updates: dict[str, list[lora.Update]] = {}
        self._packings: dict[str, Packing] = {}
        self._bands: list[CutBands] = []
        patches = self._find_patches(weights)
        first_computed = len(weights) + len(self._bands)
        self._fed: dict[int, tuple[str, LocalPart]] = {}  # by buffer: a tensor, and where a rectangle of it really lies
        self._feed_some(weights, patches, itertools.count(first_computed + len(self._computed)))
        # Merging again is cheap. Fetching a shard from the host again, for each receiver, is not.
        is_all_here = all(_is_on(self._device, local_part(name, weight)) for name, weight in weights.items())
        self._is_collective = bool(self._adapted) or any(bands.is_needed for bands in self._bands)
        self._sampled = spread(_trained(state))
        stored = (each for weight in weights.values() for each in _with_factors(weight))
        self._watch = Watch(each for each in stored if isinstance(each, torch.Tensor) and not isinstance(each, DTensor))
        number = {key: number for number, key in enumerate(state)}
        self._numbers = [number[key] for key in self._keys.values()]  # in the state, as are the next
        self._sampled_numbers = [number[key] for key in self._sampled]
        self._is_rowwise = all(is_rowwise(local_part(name, weight)) for name, weight in weights.items())
        self._recalled: Recalled | None = None
        self.layout = Layout(
            list(self._held(patches, itertools.count(first_computed))),
            self._buffers,
            self._device,
            feed=Feed(self._fed.keys(), self._make, can_repeat=is_all_here),
            exchange=self._exchange,
            converted=self._conversions(weights),
            untrained=self._from_buffers(weights),
            revision=self._watch.revision,
            check_quantizing=self._require_updates_to_arrive,
        )

    def get_ready_if_unchanged(self) -> bool:
        """Before each call, in place of `get_ready`. Returns False if the model's state must be read first."""
        local = None if self._is_collective or self._recalled is None else self._recalled.local_parts()
        if local is not None:
            self._watch.follow(local[number] for number in self._sampled_numbers)
        return local is not None

    def get_ready(self, state: Mapping[str, Weight]) -> None:
        """Before each call, with the model's present `state`. Raises what would else be raised between collectives."""
        if self._recalled is None or self._recalled.is_possible:
            self._recalled = Recalled(self._model, state)
        if self._is_collective:
            for name, key in self._keys.items():
                for stored in _with_factors(state[key]):
                    _present(name, local_part(name, stored))
        self._watch.follow(local_part(key, _with_factors(state[key])[-1]) for key in self._sampled)

    def _from_buffers(self, weights: Mapping[str, Weight]) -> set[str]:
        """The saved tensors that hold no parameter."""
        buffers = set(map(id, self._model.buffers()))
        moves = self._saved.moves
        return {name for name in moves if all(id(weights[move.source]) in buffers for move in moves[name])}

    def _refuse_shards(self, weights: Mapping[str, Weight]) -> None:
        for name in self._saved.operands:
            if is_cut(weights[name]) or isinstance(weights[name], Adapted):
                raise InputError(
                    f"{name} is sharded or has adapters, and transformers rearranges it in a way that needs all of it "
                    "when it saves: leave it as it was loaded"
                )
        for name, spec in self._saved.own_specs.items():
            if spec.format.block and (is_cut(weights[name]) or is_cut(weights[spec.scale_name])):
                raise InputError(f"{name} is FP8 and sharded: only unquantized weights may be")

    def _conversions(self, weights: Mapping[str, Weight]) -> dict[str, str]:
        return {
            name: lora.MERGED if weight.adapters else "dequantized"
            for name, moves in self._saved.moves.items()
            for move in moves
            if isinstance(weight := weights[move.source], Adapted)
        }

    def _find_patches(self, weights: Mapping[str, Weight]) -> dict[str, list[LocalPart]]:
        """What this rank sends of each tensor, from the top down."""
        patches: dict[str, list[LocalPart]] = {}
        buffers = {name: index for index, name in enumerate(weights)}
        banded: dict[tuple[dist.ProcessGroup, torch.dtype], dict[str, FlatShard]] = defaultdict(dict)
        for name, weight in weights.items():
            stored = stored_of(weight)
            shard = _as_flat(stored)
            if isinstance(weight, Adapted) and weight.packing:
                patches[name] = [LocalPart(matrix(tuple(weight.shape)), Place(buffers[name], 0, 0))]
            elif shard is None:
                assert isinstance(stored, torch.Tensor)
                patches[name] = patches_of(name, stored, buffers[name])
            elif shard.local.numel() != len(shard.span) or not local_part(name, weight).is_contiguous():
                raise InputError(f"this rank's shard of {name} is not the {len(shard.span):,} elements that are due")
            elif len(shard.shape) < 2:
                patches[name] = [patch_of_run(shard, shard.span, buffers[name], 0)] if shard.span else []
            else:
                banded[shard.group, shard.dtype][name] = shard
        for shards in banded.values():
            bands = CutBands(shards, self._device)
            for name, inner in bands.inner.items():
                start = inner.start - shards[name].span.start
                patches[name] = [patch_of_run(shards[name], inner, buffers[name], start)] if inner else []
            start = 0
            for name, span in bands.edges:
                patches[name].append(patch_of_run(shards[name], span, len(weights) + len(self._bands), start))
                patches[name].sort()
                start += len(span)
            self._bands.append(bands)
        return patches

    def _feed_some(
        self, weights: Mapping[str, Weight], patches: dict[str, list[LocalPart]], indices: Iterator[int]
    ) -> None:
        """Give a fed buffer to each patch that must be merged, or brought from another device."""
        for name, weight in weights.items():
            if name not in self._adapted and _is_on(self._device, local_part(name, weight)):
                continue
            for number, patch in enumerate(patches[name]):
                index = next(indices)
                self._fed[index] = name, patch
                patches[name][number] = LocalPart(patch.box, Place(index, 0, patch.box.cols * weight.dtype.itemsize))

    def _held(self, patches: Mapping[str, list[LocalPart]], computed_buffers: Iterator[int]) -> Iterator[Held]:
        for spec in self._saved.specs:
            if spec.name not in self._saved.moves:
                yield Held(spec, spec.box, Place(next(computed_buffers), 0, spec.box.cols * spec.format.itemsize))
            for move in self._saved.moves.get(spec.name, ()):
                source = self._saved.own_specs[move.source]
                scale = patches[source.scale_name][0].place if source.format.block else None
                for patch in touching(patches[move.source], move.box):
                    if held := moved(Held(source, patch.box, patch.place, scale), move, spec):
                        yield held

    def _weights(self) -> dict[str, Weight]:
        """The model's tensors as they are now."""
        state = read_state(self._model)
        for now, planned in itertools.zip_longest(forms_of(state), self.forms):
            if now != planned:
                key = (planned or now)[0]
                raise InputError(f"{key} has changed its shape, strides, type, device or ties since the plan was made")
        return {name: state[key] for name, key in self._keys.items()}

    def _buffers(self) -> list[torch.Tensor]:
        if self._recalled and (recalled := self._recalled.local_parts()):
            buffers = list(map(torch.Tensor.detach, map(recalled.__getitem__, self._numbers)))
        else:
            buffers = [local_part(name, weight).detach() for name, weight in self._weights().items()]
        if not self._is_rowwise:
            named = zip(self._keys, buffers, strict=True)
            buffers = [each if is_rowwise(each) else _present(name, each).contiguous() for name, each in named]
        buffers += [bands.buffer for bands in self._bands]
        if self._computed:
            local = dict(zip(self._keys, buffers, strict=False))
            operands = {name: _present(name, local[name]).contiguous() for name in self._saved.operands}
            converted = self._saved.convert(operands)
            buffers += [_as_planned(converted.get(spec.name), spec).to(self._device) for spec in self._computed]
        return buffers

    def _exchange(self) -> None:
        """Collective, if the model is sharded: put the cut bands together, and gather the adapters' factors."""
        if not self._is_collective:
            return
        weights = self._weights()
        for bands in self._bands:
            bands.run({name: _flat_and_present(name, weights[name]) for name in bands.inner})
        adapters = [(name, each) for name, weight in weights.items() for each in getattr(weight, "adapters", ())]
        self._updates = {name: [] for name in self._adapted}
        self._packings = _packings_of(weights)
        wholes = self._whole([(name, factor) for name, each in adapters for factor in each.trained])
        for name, adapter in adapters:
            self._updates[name].append(adapter.update(*itertools.islice(wholes, len(adapter.trained))))

    def _whole(self, factors: list[tuple[str, Stored]]) -> Iterator[torch.Tensor]:
        for name, factor in factors:
            _present(name, local_part(name, factor))
        shards = [_as_flat(factor) for _, factor in factors]
        gathered = iter(gather([shard for shard in shards if shard], self._device))
        for (_, factor), shard in zip(factors, shards, strict=True):
            if shard:
                yield next(gathered)
            else:
                assert isinstance(factor, torch.Tensor)
                on_device = factor.detach().to(self._device)
                yield on_device.full_tensor() if isinstance(on_device, DTensor) else on_device

    def _make(self, wanted: Collection[int], buffers: Sequence[torch.Tensor]) -> Iterator[tuple[int, torch.Tensor]]:
        for index in sorted(wanted):
            name, patch = self._fed[index]
            box = patch.box
            if name in self._adapted and name not in self._updates:
                raise InputError(f"the adapters of {name} have not been read: call the layout's exchange() first")
            values = _values_of(name, patch, buffers, self._packings).to(self._device)
            updates = self._updates.get(name)
            yield index, lora.merge(values, box, updates) if updates else values.contiguous()

    def _require_updates_to_arrive(self, formats: Mapping[str, Format], recipe: Recipe) -> None:
        if not self._adapted:
            return
        weights, buffers = self._weights(), self._buffers()
        packings = _packings_of(weights)
        smallest_first = sorted(self._fed.values(), key=lambda fed: fed[1].box.rows * fed[1].box.cols)
        patches = {name: patch for name, patch in smallest_first if _has_adapters(weights[name])}

        @functools.cache
        def is_lost(name: str, transposed: bool, format: Format) -> bool:
            first_matrix = _values_of(name, patches[name], buffers, packings)[: self._saved.own_specs[name].shape[-2]]
            return lora.lies_on_grid(first_matrix.T if transposed else first_matrix, format, recipe.power_of_two)

        lora.refuse_rounded_away(
            {
                name: format
                for name, format in formats.items()
                for move in self._saved.moves.get(name, ())
                if move.source in patches and is_lost(move.source, move.transposed, format)
            }
        )


def _has_adapters(weight: Weight) -> bool:
    return isinstance(weight, Adapted) and bool(weight.adapters)


def _packings_of(weights: Mapping[str, Weight]) -> dict[str, Packing]:
    return {name: each.packing for name, each in weights.items() if isinstance(each, Adapted) and each.packing}


def _values_of(
    name: str, patch: LocalPart, buffers: Sequence[torch.Tensor], packings: Mapping[str, Packing]
) -> torch.Tensor:
    """A rectangle of the tensor `name`, without its adapters. It is a view, unless the tensor is packed."""
    box, place = patch
    stored = _present(name, buffers[place.buffer])
    if name in packings:
        return packings[name].unpack(stored).reshape(box.rows, box.cols)
    return Plane(place, box.rows, box.cols, dtype_name(stored.dtype)).view(buffers)


def _with_factors(weight: Weight) -> list[Stored]:
    """What is stored of a weight: itself, and then the factors of its adapters."""
    if not isinstance(weight, Adapted):
        return [weight]
    return [weight.base, *(factor for adapter in weight.adapters for factor in adapter.trained)]


def _trained(state: Mapping[str, Weight]) -> list[str]:
    """The keys of the weights that a step is likeliest to change on this rank. A norm's values are too large to."""
    here = {
        key: stored for key, weight in state.items() if local_part(key, stored := _with_factors(weight)[-1]).numel()
    }
    matrices = [key for key, stored in here.items() if len(stored.shape) > 1]
    adapted = [key for key in matrices if _has_adapters(state[key])]
    return adapted or [key for key in matrices if getattr(here[key], "requires_grad", True)] or list(here)


def _working_device(weights: Mapping[str, Weight]) -> torch.device:
    """Where the weights are computed with, even while they are offloaded."""
    devices = [local_part(name, weight).device for name, weight in weights.items()]
    if gpu := next((device for device in devices if device.type != "cpu"), None):
        return gpu
    for stored in map(stored_of, weights.values()):
        is_gpu_mesh = isinstance(stored, DTensor) and stored.device_mesh.device_type == "cuda"
        if is_gpu_mesh or (isinstance(stored, FlatShard) and "nccl" in dist.get_backend(stored.group)):
            return torch.device("cuda", torch.cuda.current_device())
    return devices[0]


def _is_on(device: torch.device, tensor: torch.Tensor) -> bool:
    return tensor.device == device


def _as_flat(stored: Stored) -> FlatShard | None:
    if not stored.shape.numel():
        return None
    return stored if isinstance(stored, FlatShard) else flat.of_rows(stored)


def _flat_and_present(name: str, weight: Weight) -> FlatShard:
    _present(name, local_part(name, weight))
    shard = _as_flat(stored_of(weight))
    assert shard is not None
    return shard


def _present(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, unless its storage is gone: torch would crash on reading that."""
    if flat.has_no_storage(tensor):
        raise AbsentError(f"the storage of {name} has been freed: load the weights back before syncing")
    return tensor


def _as_planned(tensor: torch.Tensor | None, spec: TensorSpec) -> torch.Tensor:
    if tensor is None or tuple(tensor.shape) != spec.shape:
        raise InputError(f"transformers did not compute {spec.name} as {list(spec.shape)}, as it did for the plan")
    return tensor.contiguous()
