"""A model's fed buffers: the parts of weights that are fetched from the host, unpacked, or merged with adapters."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch

from fp8sync.adapters import lora
from fp8sync.adapters.module.adapted import Adapted, Adapter, Packing, without_values
from fp8sync.adapters.module.fetching import Fetcher
from fp8sync.adapters.module.flat import present
from fp8sync.adapters.module.patches import LocalPart
from fp8sync.adapters.module.state import Weight
from fp8sync.bridge.formats import FLOATS, dtype_name
from fp8sync.bridge.layout import Feed, Merge, Plane


class Merger:
    """Makes the patches that were added to it. A layout's buffers start with `weights`, and then their factors."""

    def __init__(self, weights: Mapping[str, Weight], device: torch.device) -> None:
        self.fetcher = Fetcher(device)
        self._dtypes = {name: dtype_name(weight.dtype) for name, weight in weights.items()}
        numbers = itertools.count(len(weights))
        self._adapters: dict[str, list[tuple[Adapter, list[int]]]] = {  # each with the buffers of its factors
            name: [(without_values(each), [next(numbers) for _ in each.trained]) for each in weight.adapters]
            for name, weight in weights.items()
            if isinstance(weight, Adapted) and weight.adapters
        }
        self._patches: dict[int, tuple[str, LocalPart]] = {}  # by fed buffer: a weight, and where a part of it lies
        self._merges: dict[int, Merge] = {}
        self.take_packings(weights)

    @property
    def feed(self) -> Feed:
        return Feed(self._patches.keys(), self._make, can_repeat=True, merges=self._merges)

    def take_packings(self, weights: Mapping[str, Weight]) -> None:
        """Their scales are as the model has them now."""
        adapted = ((name, each) for name, each in weights.items() if isinstance(each, Adapted))
        self._packings: dict[str, Packing] = {name: each.packing for name, each in adapted if each.packing}

    def add(self, index: int, name: str, patch: LocalPart, *, is_here: bool) -> None:
        """Feed `patch` as the buffer `index`. The kernels merge one LoRA adapter into a weight on their own device."""
        self._patches[index] = name, patch
        adapters = self._adapters.get(name, [])
        if len(adapters) != 1 or not is_here or name in self._packings or self._dtypes[name] not in FLOATS:
            return
        ((adapter, numbers),) = adapters
        with torch.inference_mode(False):  # in inference mode, a view does not know its base
            factors = [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in adapter.trained]
            update = adapter.update(*factors)
            if isinstance(update, lora.LowRankUpdate) and (
                placed := update.placed(dict(zip(numbers, factors, strict=True)))
            ):
                base = Plane(patch.place, patch.box.rows, patch.box.cols, self._dtypes[name])
                self._merges[index] = Merge(base, placed, patch.box, update.left.shape[1])

    def largest_adapted_patches(self) -> dict[str, LocalPart]:
        smallest_first = sorted(self._patches.values(), key=lambda fed: fed[1].box.rows * fed[1].box.cols)
        return {name: patch for name, patch in smallest_first if name in self._adapters}

    def base_of(self, name: str, patch: LocalPart, buffers: Sequence[torch.Tensor]) -> torch.Tensor:
        """A rectangle of the weight `name`, without its adapters. It is a view, unless the weight is packed."""
        box, place = patch
        stored = present(name, buffers[place.buffer])
        if name in self._packings:
            return self._packings[name].unpack(stored).reshape(box.rows, box.cols)
        return Plane(place, box.rows, box.cols, dtype_name(stored.dtype)).view(buffers)

    def _make(self, wanted: Collection[int], buffers: Sequence[torch.Tensor]) -> Iterator[tuple[int, torch.Tensor]]:
        for index in sorted(wanted):
            name, patch = self._patches[index]
            values = self.fetcher.fetch(self.base_of(name, patch, buffers))
            updates = [
                adapter.update(*(present(name, buffers[number]) for number in numbers))
                for adapter, numbers in self._adapters.get(name, ())
            ]
            yield index, lora.merge(values, patch.box, updates) if updates else values.contiguous()
