"""Deciding where a trainer's tensors go in one worker's models."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from fp8sync.adapters.rectangles import NotInPlace
from fp8sync.adapters.serving import accounting
from fp8sync.adapters.serving.binding import Binding, SideBuffer
from fp8sync.adapters.serving.ignored import require_ignored_unquantized
from fp8sync.adapters.serving.models import Models
from fp8sync.adapters.serving.twins import Target
from fp8sync.bridge.errors import RefusedError, some
from fp8sync.bridge.formats import TensorSpec
from fp8sync.bridge.interfaces import Pulse
from fp8sync.bridge.layout import Layout
from fp8sync.bridge.protocol import messages as m


class Placement(NamedTuple):
    layout: Layout
    binding: Binding | None  # None unless the layout is the live memory
    claims: m.Claims
    unverified: list[str]
    untrained: list[torch.Tensor]  # the parameters that stay as they were loaded


class Placing:
    """Learns from the engine's loaders where the `offered` tensors go, or raises RefusedError. Changes no weight."""

    def __init__(self, models: Models, offered: Sequence[TensorSpec], pulse: Pulse, *, with_draft: bool = True) -> None:
        self._models = models
        self._offered = offered
        self._pulse = pulse
        self.trace = models.trace(models.target.model, offered, pulse)
        self.updates_draft = with_draft and self._trace_draft()
        ties = accounting.take_ties(self.trace, offered)
        self._claims = m.Claims(accounting.partial_reads(self.trace, offered), ties)

    @property
    def written(self) -> torch.nn.Module:
        """The models that a sync writes to."""
        return self._models.both if self.updates_draft else self._models.target.model.root

    def in_place(self, side: SideBuffer, exempt: Iterable[Target], way_out: str = "") -> Placement:
        """The live memory. `exempt` is as for `account`, and `way_out` ends a refusal."""
        models = self._models
        try:
            binding = Binding(self.trace, self._offered, models.layers, side, models.device, self._pulse)
        except NotInPlace as obstacle:
            raise RefusedError(f"the engine cannot be written in place: {obstacle}{way_out}") from None
        layers, notes = binding.layers, binding.layout.notes
        kept = self.account([*exempt, *layers.followers])
        if lacking := [target.name for target in kept if target in layers.by_target]:
            raise RefusedError(f"the trainer lacks {some(lacking)}, and has the rest of the same layer")
        binding.check_scales(self._pulse)
        if by_loader := sorted(binding.by_loader.names):
            notes.append(f"the engine's loader computes on {some(by_loader, 3)}, and verification stops before it")
        notes += layers.notes()
        if kept:
            notes.append(f"the trainer has nothing for {some([each.name for each in kept], 3)}, which stay as loaded")
        return self.placement(binding.layout, binding, {*by_loader, *layers.unverified}, kept)

    def account(self, exempt: Iterable[Target]) -> list[Target]:
        """Refuse unless the trainer and the engine fit together. Returns the targets that stay as they were loaded.

        `exempt` are scales that are written with their weights, or that the engine may do without.
        """
        kept = accounting.require_complete(self.trace, self._models.target.on_dummy_weights, set(exempt))
        accounting.require_no_strays(self.trace, self._offered, self._pulse)
        require_ignored_unquantized(self.trace.targets, self._models.quantization)
        return kept

    def placement(
        self, layout: Layout, binding: Binding | None, unverified: Iterable[str], kept: Iterable[Target]
    ) -> Placement:
        untrained = [target.live for target in kept]
        draft = self._models.draft
        if draft and not self.updates_draft and (own := self._models.draft_parameters()):
            if draft.on_dummy_weights:
                raise RefusedError(
                    "the engine's draft model started on dummy weights, and this sync would not fill it: start the "
                    "engine from a checkpoint, or have the draft load one (in vLLM by draft_load_config, and in "
                    "SGLang by --speculative-draft-load-format)"
                )
            untrained += own.values()
            layout.notes.append(
                "its draft model is left out: it keeps the weights that it does not share with the target"
            )
        return Placement(layout, binding, self._claims, sorted(unverified), untrained)

    def _trace_draft(self) -> bool:
        """Add a multi-token-prediction draft to the trace, if the trainer has its layers. Returns whether it did."""
        models = self._models
        if models.draft is None or not models.draft_is_mtp:
            return False
        # The target takes all there is. Experts that it does not read may be another rank's.
        if all(spec.name in self.trace.reads or "experts" in spec.name for spec in self._offered):
            return False
        shared = {id(target.live) for target in self.trace.targets}
        models.layers.require_writable(models.draft.model)
        draft = models.trace(models.draft.model, self._offered, self._pulse)
        own = [target for target in draft.targets if id(target.live) not in shared]
        if not any(target.writes for target in own):
            return False
        self.trace.include_draft(draft, own)
        return True
