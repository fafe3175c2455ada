"""fp8sync's export as a vLLM `WeightSource`, for vLLM 0.35's own transfer back ends. This imports vLLM."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property

import torch
from vllm.distributed.weight_transfer import ParamMeta, WeightSource

from fp8sync.adapters.tensors import named_tensors
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import TensorSpec
from fp8sync.bridge.interfaces import Source


class Fp8WeightSource(WeightSource):
    """The tensors of `source`, as they are stored. Those back ends take whole tensors, so the rank must hold them."""

    def __init__(self, source: Source) -> None:
        self._source = source

    @cached_property
    def metadata(self) -> list[ParamMeta]:
        """The name, type and shape of each tensor that `iter_full` gives, in its order."""
        held_elements: Counter[TensorSpec] = Counter()
        for held in self._source.layout().held:
            held_elements[held.spec] += held.box.rows * held.box.cols
        described = []
        for spec, elements in held_elements.items():
            if elements != spec.box.rows * spec.box.cols:
                raise InputError(f"this rank holds only a shard of {spec.name}: use a Bridge, which needs no gather")
            described += [ParamMeta(each.name, each.torch_dtype, each.shape) for each in spec.file_tensors]
        return described

    def iter_full(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, tensor.contiguous()) for name, tensor in named_tensors(self._source.layout()))
