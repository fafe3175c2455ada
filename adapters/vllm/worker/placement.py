"""Deciding where a trainer's tensors go in one worker's model, and whether in place or through vLLM's reload."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fp8sync.adapters.vllm.worker import accounting
from fp8sync.adapters.vllm.worker.binding import Binding, bind
from fp8sync.adapters.vllm.worker.computed import Computed
from fp8sync.adapters.vllm.worker.ignored import require_ignored_unquantized
from fp8sync.adapters.vllm.worker.kernel_layouts import SAFE_FLAGS
from fp8sync.adapters.vllm.worker.layers.catalog import Layers
from fp8sync.adapters.vllm.worker.layers.survey import packings_for
from fp8sync.adapters.vllm.worker.layers.written import WrittenLayers
from fp8sync.adapters.vllm.worker.post_load import Derived
from fp8sync.adapters.vllm.worker.rectangles import NotInPlace
from fp8sync.adapters.vllm.worker.reload import reload_layout, require_reloadable, require_scales_loaded
from fp8sync.adapters.vllm.worker.trace import Trace
from fp8sync.bridge.errors import RefusedError, some
from fp8sync.bridge.formats import TensorSpec
from fp8sync.bridge.interfaces import Pulse
from fp8sync.bridge.layout import Layout
from fp8sync.bridge.protocol import messages as m


@dataclass
class Models:
    """A worker's target model and, with speculative decoding, its draft."""

    target: Any
    draft: Any
    config: Any  # vLLM's
    device: torch.device
    layers: Layers = field(init=False)

    def __post_init__(self) -> None:
        self.layers = Layers(self.device)
        self.layers.add(self.target, self.start_on_dummy_weights)
        if self.draft is not None:
            self.layers.add(self.draft, self.draft_starts_on_dummy_weights)

    @property
    def draft_starts_on_dummy_weights(self) -> bool:
        load_config = getattr(self.config.speculative_config, "draft_load_config", None) or self.config.load_config
        return bool(load_config.load_format == "dummy")

    def trace(self, model: Any, offered: Sequence[TensorSpec], pulse: Pulse) -> Trace:
        return Trace(model, offered, pulse, packings_for(model, self.layers, offered, pulse))

    @property
    def start_on_dummy_weights(self) -> bool:
        return bool(self.config.load_config.load_format == "dummy")

    def both(self) -> torch.nn.Module:
        return torch.nn.ModuleList([self.target] if self.draft is None else [self.target, self.draft])

    def refilled_after_sleep(self) -> list[torch.Tensor]:
        """The tensors that need no backup through sleep level 2.

        The next sync writes the parameters, or refuses if it lacks a lost one.
        vLLM saves the target's buffers itself.
        """
        return [*self.both().parameters(), *self.target.buffers()]

    def draft_parameters(self) -> dict[str, torch.Tensor]:
        """The draft's own parameters, without those that it shares with its target."""
        if self.draft is None:
            return {}
        shared = set(map(id, self.target.parameters()))
        return {f"draft.{name}": tensor for name, tensor in self.draft.named_parameters() if id(tensor) not in shared}

    def optional_parameters(self) -> dict[str, torch.Tensor]:
        """The parameters that may stay as they were loaded, if the trainer lacks them."""
        if self.start_on_dummy_weights:
            return self.draft_parameters()
        towers = {name: tensor for name, tensor in self.target.named_parameters() if accounting.TOWERS.search(name)}
        return towers | self.draft_parameters()


class Request(NamedTuple):
    """All that a placement depends on, besides the models."""

    offered: Sequence[TensorSpec]
    always_reload: bool


class InPlace(NamedTuple):
    """The live memory that is written, and what must be computed from it afterwards."""

    binding: Binding
    derived: Derived


@dataclass
class Placement:
    layout: Layout
    in_place: InPlace | None  # None on the reload path
    claims: m.Claims
    unverified: list[str]
    untrained: list[torch.Tensor]  # the parameters that stay as they were loaded


def place(models: Models, request: Request, pulse: Pulse) -> Placement:
    """Learn the layout from vLLM's own loaders, or raise RefusedError. Changes no weight."""
    _require_supported(models.config)
    offered = request.offered
    trace = models.trace(models.target, offered, pulse)
    updates_draft = _trace_draft(models, trace, request, pulse)
    ties = accounting.take_ties(trace, offered)
    binding, reason = _try_to_bind(models, trace, request, pulse)
    if binding is None and (example := models.layers.example()):
        raise RefusedError(f"{example}, so it can be written only in place, and not through vLLM's reload: {reason}")
    kept = accounting.require_complete(
        trace, models.start_on_dummy_weights, binding.layers.followers if binding else ()
    )
    accounting.require_no_strays(models.target, trace, offered, pulse)
    require_ignored_unquantized(trace.targets, models.config.model_config)
    claims = m.Claims(accounting.partial_reads(trace, offered), ties)

    notes = []
    if binding is None:
        require_reloadable(trace, kept)
        in_place = None
        layout = reload_layout(trace, offered, models.device)
        require_scales_loaded(models.target, layout, pulse)
        unverified = sorted({held.spec.name for held in layout.held})
        notes.append(
            "syncs go through vLLM's own reload, which is slow and may re-encode values, "
            f"and verification stops before it: {reason}"
        )
    else:
        written = models.both() if updates_draft else models.target
        in_place = InPlace(binding, Derived(written, models.config.model_config.dtype))
        layout = binding.layout
        unverified = sorted(binding.computed.names)
        if unverified:
            notes.append(f"vLLM's loader computes on {some(unverified, 3)}, and verification stops before it")
        if lacking := [target.name for target in kept if target in binding.layers.targets]:
            raise RefusedError(f"the trainer lacks {some(lacking)}, and has the rest of the same layer")
        binding.layers.check_scales(pulse)
        unverified += sorted(binding.layers.unverified)
        notes += binding.layers.notes()

    untrained = [target.live for target in kept]
    if kept:
        notes.append(f"the trainer has nothing for {some([target.name for target in kept], 3)}, which stay as loaded")
    if not (updates_draft and in_place) and models.draft_parameters():
        _require_loaded_draft(models)
        untrained += models.draft_parameters().values()
        notes.append("its draft model is left out: it keeps the weights that it does not share with the target")
    layout.notes += notes
    return Placement(layout, in_place, claims, unverified, untrained)


def _require_supported(config: Any) -> None:
    """Refuse the engines whose weights do not stay in one place of their own."""
    offloads = config.offload_config.uva.cpu_offload_gb or config.offload_config.prefetch.offload_group_size
    for flag, is_used in (
        ("--enable-lora", config.lora_config is not None),
        ("--enable-eplb", config.parallel_config.enable_eplb),
        ("--cpu-offload-gb or --offload-group-size", offloads),
    ):
        if is_used:
            raise RefusedError(f"the engine moves its weights about: start it without {flag}")
    if config.load_config.load_format == "ipc_cache":
        raise RefusedError(
            "the engine shares its weights with others, and a sync would change theirs too: "
            "start it without --load-format ipc_cache"
        )


def _trace_draft(models: Models, trace: Trace, request: Request, pulse: Pulse) -> bool:
    """Add a multi-token-prediction draft to `trace`, if the trainer has its layers. Returns whether it did."""
    if models.draft is None or models.config.speculative_config.method != "mtp" or request.always_reload:
        return False
    # The target takes all there is. Experts that it does not read may be another rank's.
    if all(spec.name in trace.reads or "experts" in spec.name for spec in request.offered):
        return False
    shared = {id(target.live) for target in trace.targets}
    draft = models.trace(models.draft, request.offered, pulse)
    own = [target for target in draft.targets if id(target.live) not in shared]
    if not any(target.writes for target in own):
        return False
    trace.include_draft(draft, own)
    return True


def _try_to_bind(models: Models, trace: Trace, request: Request, pulse: Pulse) -> tuple[Binding | None, str]:
    """The model's live memory or, if it is not to be written in place, the reason."""
    dtype = models.config.model_config.dtype
    find_computed = functools.partial(Computed, models.target, trace, request.offered, dtype, pulse)
    try:
        layers = WrittenLayers(models.layers, trace, models.device, pulse)
        binding = bind(trace, layers, models.device, find_computed)
    except NotInPlace as obstacle:
        return None, f"{obstacle} ({SAFE_FLAGS} are written in place)"
    if request.always_reload:
        return None, "it was asked for"
    return binding, ""


def _require_loaded_draft(models: Models) -> None:
    if models.draft_starts_on_dummy_weights:
        raise RefusedError(
            "the engine's draft model started on dummy weights, and this sync would not fill it: "
            "start the engine from a checkpoint, or give the draft a draft_load_config that loads one"
        )
