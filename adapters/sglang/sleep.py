"""The tensors that SGLang's memory saver discards with the weights, and that neither it nor a sync brings back."""

from typing import Any

import torch

_DERIVED = ("w_kc", "w_vc")  # large, and each sync makes them again


class Loose:
    """Those that a model's modules and quantization methods hold as plain attributes, right after loading.

    SGLang saves a target's buffers itself, but not a draft's.
    """

    def __init__(self, root: Any, *, with_buffers: bool) -> None:
        owners = [*root.modules(), *(getattr(each, "quant_method", None) for each in root.modules())]
        held = [
            value for owner in owners if owner is not None for key, value in vars(owner).items() if key not in _DERIVED
        ]
        weights = {_storage(parameter) for parameter in root.parameters()}
        tensors = [value for value in (*held, *(root.buffers() if with_buffers else ())) if torch.is_tensor(value)]
        self._tensors = list(
            {id(each): each for each in tensors if each.is_cuda and _storage(each) not in weights}.values()
        )
        self._saved: list[torch.Tensor] = []

    def save(self) -> None:
        self._saved = [tensor.detach().cpu() for tensor in self._tensors]

    def restore(self) -> None:
        with torch.inference_mode():
            for tensor, saved in zip(self._tensors, self._saved, strict=True):
                tensor.copy_(saved)
        self._saved = []


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
