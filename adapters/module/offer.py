"""A torch model as a layout: which of its tensors go as they lie, and which are put together or merged first."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from fp8sync.adapters import lora
from fp8sync.adapters.module import fetching, flat
from fp8sync.adapters.module.adapted import Adapted, Stored, all_stored, settings_of
from fp8sync.adapters.module.exchange import CutBands
from fp8sync.adapters.module.factors import Factors
from fp8sync.adapters.module.flat import FlatShard, present
from fp8sync.adapters.module.merging import Merger
from fp8sync.adapters.module.patches import LocalPart, is_cut, moved, patch_of_run, patches_of, touching
from fp8sync.adapters.module.recalled import Recalled
from fp8sync.adapters.module.saving import describe, saved_keys
from fp8sync.adapters.module.state import Weight, check_readable, first_holders, local_part, read_state, stored_of
from fp8sync.adapters.views import is_rowwise
from fp8sync.adapters.watch import Watch, have_equal_samples, spread
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import SAFE_CUT, Format, Recipe, TensorSpec, matrix
from fp8sync.bridge.layout import Held, Layout, Place


class Form(NamedTuple):
    """All that a layout depends on: everything about a weight but its values and addresses."""

    key: str
    holder: object  # the same for tied weights
    shape: tuple[int, ...]
    adapters: object
    storage: list[tuple[object, ...]]

    def without_storage(self) -> "Form":
        """What an offload leaves as it is."""
        return self._replace(storage=[])


def forms_of(state: Mapping[str, Weight]) -> list[Form]:
    forms = []
    for (key, weight), holder in zip(state.items(), first_holders(state), strict=True):
        adapters = list(map(settings_of, weight.adapters)) if isinstance(weight, Adapted) else None
        storage = [_form_of(key, each) for each in all_stored(weight)]
        forms.append(Form(key, holder, weight.shape, adapters, storage))
    return forms


def _form_of(key: str, stored: Stored) -> tuple[object, ...]:
    local = local_part(key, stored)
    return getattr(stored, "placements", None), local.shape, local.stride(), local.dtype, local.device


class ModuleLayout:
    """A layout of the model, good for as long as its `forms` hold. It keeps no weight, so the trainer can free any.

    Its buffers are the model's tensors in order, the adapters' factors, those of the cut bands, the computed tensors,
    and then the fed ones.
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

        named = _stored_of(weights)
        self._names = [name for name, _ in named]  # of the weight that each stored tensor belongs to
        stored = [each for _, each in named]
        self._factors = Factors(stored[len(weights) :], self._device)
        self._merger = Merger(weights, self._device)
        self._bands: list[CutBands] = []
        patches = self._find_patches(weights)
        first_computed = len(stored) + len(self._bands)
        self._feed_some(weights, patches, itertools.count(first_computed + len(self._computed)))

        self._is_collective = not self._factors.are_in_place or any(bands.is_needed for bands in self._bands)
        self._sampled = spread(_trained(stored, len(weights)))
        self._watch = Watch(each for each in stored if isinstance(each, torch.Tensor) and not isinstance(each, DTensor))
        self._is_rowwise = all(is_rowwise(local_part(name, weight)) for name, weight in weights.items())
        self._recalled: Recalled | None = None
        self._kept: list[torch.Tensor] | None = None
        self.layout = Layout(
            list(self._held(patches, itertools.count(first_computed))),
            self._buffers,
            self._device,
            feed=self._merger.feed,
            exchange=self._exchange,
            converted=self._conversions(weights),
            untrained=self._from_buffers(weights),
            revision=self._watch.revision,
            check_quantizing=self._require_updates_to_arrive,
        )

    def get_ready_if_unchanged(self) -> bool:
        """Before each call, in place of `get_ready`. Returns False if the model's state must be read first."""
        if self._kept is None and not (self._recalled and self._recalled.is_unchanged()):
            return False
        self._get_ready(self._local_parts())
        return True

    def get_ready(self, state: Mapping[str, Weight]) -> None:
        """Before each call, with the model's present `state`. Raises what would else be raised between collectives."""
        weights = {name: state[key] for name, key in self._keys.items()}
        named = _stored_of(weights)
        if self._recalled is None or self._recalled.is_possible:
            copies = (each for key in state.keys() - self._keys.values() for each in all_stored(state[key]))
            self._recalled = Recalled(self._model, [*(each for _, each in named), *copies])
        self._merger.take_packings(weights)
        self._get_ready(list(itertools.starmap(local_part, named)))

    def _get_ready(self, local: list[torch.Tensor]) -> None:
        if self._is_collective and not all(map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, local))):
            for name, tensor in zip(self._names, local, strict=True):
                present(name, tensor)
        self._watch.follow(map(local.__getitem__, self._sampled))

    def keep(self) -> None:
        """From now on, read the tensors that the model has at this moment, wherever it moves its own."""
        self._kept = self._local_parts()

    def let_go(self) -> None:
        self._kept = None

    def let_go_if_outdated(self) -> None:
        """Stop reading the kept tensors if a sample shows that the model's have changed since."""
        if self._kept is None:
            return
        state = read_state(self._model)
        if [form.without_storage() for form in forms_of(state)] != [form.without_storage() for form in self.forms]:
            return self.let_go()
        named = _stored_of({name: state[key] for name, key in self._keys.items()})
        if not have_equal_samples((self._kept[number], local_part(*named[number])) for number in self._sampled):
            self.let_go()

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
            shard = flat.as_flat(stored)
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
                patches[name].append(patch_of_run(shards[name], span, len(self._names) + len(self._bands), start))
                patches[name].sort()
                start += len(span)
            self._bands.append(bands)
        return patches

    def _feed_some(
        self, weights: Mapping[str, Weight], patches: dict[str, list[LocalPart]], indices: Iterator[int]
    ) -> None:
        """Give a fed buffer to each patch that must be merged, or brought from another device."""
        moves = self._saved.moves.values()
        regrouped = {move.source for each in moves for move in each if move.box[:2] != (move.top, move.left)}
        regrouped |= {move.source for each in moves for move in each if move.transposed}
        for name, weight in weights.items():
            is_here = _is_on(self._device, local_part(name, weight))
            if is_here and not isinstance(weight, Adapted):
                continue
            if not (is_here or getattr(weight, "packing", None) or self._saved.own_specs[name].format.block):
                spec = self._saved.own_specs[name]
                patches[name] = [band for patch in patches[name] for band in _bands(patch, spec, name in regrouped)]
            for number, patch in enumerate(patches[name]):
                index = next(indices)
                self._merger.add(index, name, patch, is_here=is_here)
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

    def _local_parts(self) -> list[torch.Tensor]:
        """What this rank holds now of each stored tensor."""
        local = self._kept or (self._recalled and self._recalled.local_parts())
        if not local:
            state = read_state(self._model)
            for now, planned in itertools.zip_longest(forms_of(state), self.forms):
                if now != planned:
                    key = (planned or now).key
                    raise InputError(
                        f"{key} has changed its shape, strides, type, device or ties since the plan was made"
                    )
            weights = {name: state[key] for name, key in self._keys.items()}
            self._merger.take_packings(weights)
            local = list(itertools.starmap(local_part, _stored_of(weights)))
        return list(map(torch.Tensor.detach, local[: len(self._names)]))

    def _buffers(self) -> list[torch.Tensor]:
        self._merger.fetcher.start()
        local = self._local_parts()
        buffers = local[: len(self._keys)]
        if not self._is_rowwise:
            named = zip(self._keys, buffers, strict=True)
            buffers = [each if is_rowwise(each) else present(name, each).contiguous() for name, each in named]
        buffers += self._factors.wholes(local[len(self._keys) :])
        buffers += [bands.buffer for bands in self._bands]
        if self._computed:
            by_name = dict(zip(self._keys, buffers, strict=False))
            operands = {name: present(name, by_name[name]).contiguous() for name in self._saved.operands}
            converted = self._saved.convert(operands)
            buffers += [_as_planned(converted.get(spec.name), spec).to(self._device) for spec in self._computed]
        return buffers

    def _exchange(self) -> None:
        """Collective, if the model is sharded: put the cut bands together, and gather the adapters' factors."""
        if not self._is_collective:
            return
        local = self._local_parts()
        self._get_ready(local)
        for bands in self._bands:
            bands.run(dict(zip(self._keys, local, strict=False)))
        self._factors.gather(local[len(self._keys) :])

    def _require_updates_to_arrive(self, formats: Mapping[str, Format], recipe: Recipe) -> None:
        patches = self._merger.largest_adapted_patches()
        if not patches:
            return
        buffers = self._buffers()

        @functools.cache
        def is_lost(name: str, transposed: bool, format: Format) -> bool:
            first_matrix = self._merger.base_of(name, patches[name], buffers)[: self._saved.own_specs[name].shape[-2]]
            return lora.lies_on_grid(first_matrix.T if transposed else first_matrix, format, recipe.power_of_two)

        lora.refuse_rounded_away(
            {
                name: format
                for name, format in formats.items()
                for move in self._saved.moves.get(name, ())
                if move.source in patches and is_lost(move.source, move.transposed, format)
            }
        )


def _stored_of(weights: Mapping[str, Weight]) -> list[tuple[str, Stored]]:
    """The weights without their adapters, and then all that those train. Each comes with its weight's name."""
    factors = [(name, factor) for name, weight in weights.items() for factor in all_stored(weight)[1:]]
    return [*((name, stored_of(weight)) for name, weight in weights.items()), *factors]


def _trained(stored: Sequence[Stored], first_factor: int) -> list[int]:
    """The numbers of the tensors that a step is likeliest to change on this rank. A norm's values are too large to."""
    here = [number for number, each in enumerate(stored) if local_part("", each).numel()]
    matrices = [number for number in here if len(stored[number].shape) > 1]
    factors = [number for number in matrices if number >= first_factor]
    return factors or [number for number in matrices if getattr(stored[number], "requires_grad", True)] or here


def _bands(patch: LocalPart, spec: TensorSpec, is_regrouped: bool) -> Iterator[LocalPart]:
    """`patch` in parts that are good to fetch. No cut goes through a block, wherever saving puts the rows."""
    box, place = patch
    height = spec.shape[-2] if len(spec.shape) > 1 else 1
    unit = SAFE_CUT if len(spec.shape) == 2 and not is_regrouped else height
    step = unit * max(1, fetching.BAND_BYTES // max(1, unit * box.cols * spec.format.itemsize))
    for top, bottom in itertools.pairwise(
        [box.top, *range((box.top // step + 1) * step, box.bottom, step), box.bottom]
    ):
        band = box._replace(top=top, bottom=bottom)
        yield LocalPart(band, place.at(band, box, spec.format.itemsize))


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


def _as_planned(tensor: torch.Tensor | None, spec: TensorSpec) -> torch.Tensor:
    if tensor is None or tuple(tensor.shape) != spec.shape:
        raise InputError(f"transformers did not compute {spec.name} as {list(spec.shape)}, as it did for the plan")
    return tensor.contiguous()
