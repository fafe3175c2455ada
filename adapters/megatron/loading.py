"""Starting FP8-parameter training from a Hugging Face checkpoint."""

from collections.abc import Sequence
from typing import Any

import torch

from fp8sync.adapters.megatron.naming import stored_tensors
from fp8sync.adapters.megatron.rearranged import gate_then_up
from fp8sync.bridge.errors import InputError


def load_hf_weights(auto_bridge: Any, model: Sequence[torch.nn.Module], optimizer: Any) -> None:
    """Load the bridge's checkpoint into `model`, and its unquantized values into the optimizer's masters.

    Call it on every rank, after building the optimizer. Loading alone leaves the masters at the values that the
    model was constructed with, and the first step would put those back.
    """
    if not model:
        raise InputError("the model list is empty: pass the model chunks of this rank")
    if not optimizer.config.use_distributed_optimizer:
        raise InputError("only the distributed optimizer takes unquantized masters: set use_distributed_optimizer=True")
    before = auto_bridge.export_weight_dtype
    auto_bridge.export_weight_dtype = "fp8"  # makes the bridge keep what it loads
    try:
        auto_bridge.load_hf_weights(list(model))
        state = auto_bridge.unquantized_state_dict
        for chunk, values in zip(model, state.values(), strict=True):
            _interleave(chunk, values)
            for name, parameter in chunk.named_parameters():
                if name.endswith("output_layer.weight"):  # a tied head is broadcast to the last stage, not loaded
                    values.setdefault(name.replace("module.", ""), parameter.detach())
        optimizer.reload_model_params(state_dict=state)
    finally:
        auto_bridge.export_weight_dtype = before
        auto_bridge.unquantized_state_dict = None


def _interleave(chunk: torch.nn.Module, values: dict[str, torch.Tensor]) -> None:
    """Megatron-Bridge loads all gate rows and then all up rows, even where the forward pass reads them in bands."""
    from megatron.core.utils import unwrap_model

    for name, store, key, _, parent, _ in stored_tensors(unwrap_model(chunk)):
        rows = gate_then_up(name, store[key], parent)
        if rows is not None:
            values[name] = values[name][rows.argsort().to(values[name].device)]
            with torch.no_grad():
                store[key].copy_(values[name])
