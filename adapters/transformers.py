"""The tensors of a transformers model, under the names that its checkpoint has."""

from torch.nn import Module

from fp8sync.adapters.module.saving import describe, saved_keys
from fp8sync.adapters.module.state import read_state
from fp8sync.bridge.formats import TensorSpec


def saved_specs(model: Module) -> list[TensorSpec]:
    """The tensors that `save_pretrained` would write, tied weights once. The model may be on the meta device."""
    state = read_state(model)
    return describe(model, {name: state[key] for name, key in saved_keys(model, state).items()}).specs
