"""Experts that a checkpoint stacks in one tensor. Megatron keeps them apart, and Bridge's mappings export one."""

import re
from typing import Any

import torch

from fp8sync.adapters.megatron.probe import MappedPart
from fp8sync.bridge.errors import InputError

_GATE_UP_OR_DOWN = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(\.weight)?")
_EXPERT_NUMBER = re.compile(r"(?:weight|bias)(\d+)$|local_experts\.(\d+)")
_PLAIN_MAPPINGS = ("FusedExpertMapping", "FusedGatedExpertMapping")


class Expert:
    """One expert's part of stacked tensors.

    A plain stack is offered as its single experts, which engines take too. Any other keeps the checkpoint's name and
    layout, because only the model's own loader knows how to read it.
    """

    def __init__(self, parameter: str, mapping: Any, count: int) -> None:
        number = _EXPERT_NUMBER.search(parameter)
        if number is None:
            raise InputError(f"{parameter} goes into a stack of experts, but its name does not say which one it is")
        self._number = int(number[1] or number[2])
        self._count = count
        self._transposed = getattr(mapping, "transpose_on_export", False)
        self.single_names: list[str] = []  # the expert's own tensors, if the stack is plain
        is_plain = type(mapping).__name__ in _PLAIN_MAPPINGS and not (self._transposed or mapping.permute_dims)
        if is_plain and (stack := _GATE_UP_OR_DOWN.fullmatch(mapping.hf_param)):
            self.single_names = [f"{stack[1]}.{self._number}.{kind}_proj.weight" for kind in stack[2].split("_")]

    def finish_export(self, exported: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """What the mapping gave, as single tensors or as this expert's slice of each stack."""
        if self.single_names:
            (tensor,) = exported.values()
            return dict(zip(self.single_names, tensor.chunk(len(self.single_names)), strict=True))
        if self._transposed:
            return {name: tensor.transpose(-1, -2) for name, tensor in exported.items()}
        return exported

    def place(self, patch: MappedPart) -> MappedPart:
        """A patch of this expert's slice, as a patch of the stack."""
        if self.single_names:
            return patch
        above = self._number * (patch.shape[0] if len(patch.shape) == 2 else 1)
        box = patch.box._replace(top=patch.box.top + above, bottom=patch.box.bottom + above)
        return patch._replace(shape=(self._count, *patch.shape), box=box)
