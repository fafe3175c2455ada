"""A source whose tensors are made anew in each sync."""

from collections import Counter

from torch.multiprocessing.reductions import StorageWeakRef

from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Source
from fp8sync.bridge.layout import Feed, Layout


class Making(Source):
    """Makes a copy of each of `tensors` on request. It counts those, and how many were alive at once."""

    def __init__(self, tensors, can_repeat=True):
        self.tensors = tensors
        self.made = Counter()
        self.most_alive = 0
        self._storages = []
        plain = TensorSource(tensors).layout()
        self._names = [held.spec.name for held in plain.held]
        held = [each._replace(data=each.data._replace(buffer=index)) for index, each in enumerate(plain.held)]
        self._layout = Layout(held, list, plain.device, feed=Feed(range(len(held)), self._make, can_repeat=can_repeat))

    def layout(self):
        return self._layout

    def _make(self, wanted, _):
        for index in wanted:
            name = self._names[index]
            if name not in self.tensors:
                continue
            tensor = self.tensors[name].clone()
            self.made[name] += 1
            self._storages.append(StorageWeakRef(tensor.untyped_storage()))
            self.most_alive = max(self.most_alive, sum(not storage.expired() for storage in self._storages))
            yield index, tensor
            del tensor
