"""A trainer's weights on the GPU, which take turns being one of two versions."""

from tests.support.stack.processes import GPU
from tests.support.stack.versions import tensors_of

DEVICE = "cuda" if GPU else "cpu"


class Weights(dict):
    def __init__(self, folder):
        self._versions = {name: {k: t.to(DEVICE) for k, t in tensors_of(folder / name).items()} for name in "ab"}
        super().__init__({name: tensor.clone() for name, tensor in self._versions["a"].items()})

    def become(self, version):
        for name, tensor in self._versions[version].items():
            self[name].copy_(tensor)
