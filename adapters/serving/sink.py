"""What the sinks in all engines' workers share."""

import abc
from collections.abc import Mapping, Sequence

import torch

from fp8sync.adapters.serving.binding import Binding
from fp8sync.adapters.serving.configs import EngineConfig
from fp8sync.adapters.serving.memory import LayerNeeds
from fp8sync.adapters.serving.models import Models
from fp8sync.adapters.serving.placement import Placement
from fp8sync.adapters.serving.untrained import Untrained
from fp8sync.bridge.formats import TensorSpec
from fp8sync.bridge.interfaces import Pulse, Sink
from fp8sync.bridge.layout import Layout
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.receiver.out_of_memory import refused_without_memory


class EngineSink(Sink):
    """One worker's models. Make it once they are loaded, and before any sleep. `about` is what a probe shows."""

    checks_config = True

    def __init__(self, models: Models, config: EngineConfig, about: Mapping[str, str]) -> None:
        self.device = models.device
        self.starts_on_dummy_weights = models.target.on_dummy_weights
        self.layer_needs = LayerNeeds.of(models.layers, self.device)
        self._models = models
        self._own_config = config
        self._about = about
        self._untrained = Untrained(models.optional_parameters(), self.device)
        self._parameters = list(models.both.parameters())
        self._binding: Binding | None = None
        self._claims = m.Claims()
        self._planned_for: Sequence[TensorSpec] | None = None

    @abc.abstractmethod
    def _place(self, offered: Sequence[TensorSpec], pulse: Pulse) -> Placement:
        """Where these tensors go. Changes no weight."""

    @abc.abstractmethod
    def _refresh(self, pulse: Pulse) -> None:
        """Bring up to date all that the engine would have made from the weights while loading them."""

    def meet(self, trainer: m.TrainerInfo) -> list[str]:
        if trainer.config is None:
            return []
        return self._own_config.compare(trainer.config, trainer.accept_config)

    def layout(self, offered: Sequence[TensorSpec], pulse: Pulse) -> Layout:
        if offered != self._planned_for:  # a restarted trainer offers the same again
            self._planned_for = None
            with refused_without_memory("the buffers of a sync"):
                self._layout, binding, self._claims, self.unverified, untrained = self._place(offered, pulse)
            self._binding = binding
            self.may_rewrite = binding is not None and binding.layers.may_rewrite
            self.rearranged = binding.layers.rearranged if binding else ()
            self._untrained.watch(untrained)
            self._planned_for = offered
        return self._layout

    def describe(self) -> dict[str, str]:
        return {**self._about, **self._models.layers.describe()}

    def claims(self) -> m.Claims:
        return self._claims

    def begin(self, files: Mapping[str, bytes], pulse: Pulse) -> None:
        self._untrained.require_unchanged()
        if self._binding:
            self.layer_needs.require_room(self.device)

    def recall(self, pulse: Pulse) -> None:
        if self._binding:
            with torch.inference_mode():
                self._binding.layers.recall(pulse)

    def finish(self, pulse: Pulse) -> None:
        self._refresh(pulse)
        # Some layers cache what they compute from a parameter until its version changes.
        torch.autograd.graph.increment_version(self._parameters)
