"""The models of one worker of an engine."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fp8sync.adapters.serving import accounting
from fp8sync.adapters.serving.layers.catalog import Layers
from fp8sync.adapters.serving.layers.survey import packings_for
from fp8sync.adapters.serving.model import EngineModel
from fp8sync.adapters.serving.trace import Trace
from fp8sync.bridge.formats import TensorSpec
from fp8sync.bridge.interfaces import Pulse


class Started(NamedTuple):
    """A model, and how the engine has loaded it."""

    model: EngineModel
    on_dummy_weights: bool


class Models:
    """A target model and, with speculative decoding, its draft. Their layers are tried out when this is made.

    `quantization` is the engine's `quantization_config`, and `advice` ends the refusal of a kernel.
    """

    def __init__(
        self,
        target: Started,
        draft: Started | None,
        device: torch.device,
        *,
        draft_is_mtp: bool,
        quantization: object,
        advice: str,
    ) -> None:
        self.target = target
        self.draft = draft
        self.device = device
        self.draft_is_mtp = draft_is_mtp
        self.quantization = quantization
        self.layers = Layers(device, advice)
        self.both = torch.nn.ModuleList()
        for started in filter(None, (target, draft)):
            self.layers.add(*started)
            self.both.append(started.model.root)

    def trace(self, model: EngineModel, offered: Sequence[TensorSpec], pulse: Pulse) -> Trace:
        return Trace(model, offered, pulse, packings_for(model, self.layers, offered, pulse))

    def draft_parameters(self) -> dict[str, torch.Tensor]:
        """The draft's own parameters, without those that it shares with its target."""
        if self.draft is None:
            return {}
        shared = set(map(id, self.target.model.root.parameters()))
        named = self.draft.model.root.named_parameters()
        return {f"draft.{name}": tensor for name, tensor in named if id(tensor) not in shared}

    def optional_parameters(self) -> dict[str, torch.Tensor]:
        """The parameters that may stay as they were loaded, if the trainer lacks them."""
        if self.target.on_dummy_weights:
            return self.draft_parameters()
        named = self.target.model.root.named_parameters()
        return {name: tensor for name, tensor in named if accounting.TOWERS.search(name)} | self.draft_parameters()
