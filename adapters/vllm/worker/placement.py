"""Deciding where a trainer's tensors go in one worker's models."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fp8sync.adapters.rectangles import NotInPlace
from fp8sync.adapters.serving import accounting
from fp8sync.adapters.serving.binding import Binding
from fp8sync.adapters.serving.layers.catalog import Layers
from fp8sync.adapters.serving.layers.fillers import Direct
from fp8sync.adapters.serving.layers.survey import packings_for
from fp8sync.adapters.serving.trace import Trace
from fp8sync.adapters.serving.twins import Target
from fp8sync.adapters.vllm.worker import reload
from fp8sync.adapters.vllm.worker.ignored import require_ignored_unquantized
from fp8sync.adapters.vllm.worker.kv_scales import KvScales, is_kv_scale, is_kv_zero_point
from fp8sync.adapters.vllm.worker.model import VllmModel
from fp8sync.adapters.vllm.worker.post_load import Derived
from fp8sync.bridge.errors import RefusedError, some
from fp8sync.bridge.formats import TensorSpec
from fp8sync.bridge.interfaces import Pulse
from fp8sync.bridge.layout import Layout
from fp8sync.bridge.protocol import messages as m

_OR_RELOAD = "In blockwise FP8, reload=True takes vLLM's own reload instead"
_OTHER_KERNELS = (
    f"Start the engine with another kernel, such as --linear-backend marlin --moe-backend marlin. {_OR_RELOAD}"
)


@dataclass
class Models:
    """A worker's target model and, with speculative decoding, its draft."""

    target: Any
    draft: Any
    config: Any  # vLLM's
    device: torch.device
    layers: Layers = field(init=False)

    def __post_init__(self) -> None:
        dtype = self.config.model_config.dtype
        self.layers = Layers(self.device, _OTHER_KERNELS)
        self.served = VllmModel(self.target, dtype)
        self.layers.add(self.served, self.start_on_dummy_weights)
        self.served_draft = None if self.draft is None else VllmModel(self.draft, dtype)
        if self.served_draft:
            self.layers.add(self.served_draft, self.draft_starts_on_dummy_weights)

    @property
    def draft_starts_on_dummy_weights(self) -> bool:
        load_config = getattr(self.config.speculative_config, "draft_load_config", None) or self.config.load_config
        return bool(load_config.load_format == "dummy")

    def trace(self, model: VllmModel, offered: Sequence[TensorSpec], pulse: Pulse) -> Trace:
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


class Demand(NamedTuple):
    """All that a placement depends on, besides the models."""

    offered: Sequence[TensorSpec]
    always_reload: bool


class InPlace(NamedTuple):
    """The live memory that is written, and what must be computed from it afterwards."""

    binding: Binding
    kv_scales: KvScales
    derived: Derived


@dataclass
class Placement:
    layout: Layout
    in_place: InPlace | None  # None on the reload path
    claims: m.Claims
    unverified: list[str]
    untrained: list[torch.Tensor]  # the parameters that stay as they were loaded


def place(models: Models, request: Demand, pulse: Pulse) -> Placement:
    """Learn the layout from vLLM's own loaders, or raise RefusedError. Changes no weight."""
    _require_supported(models.config)
    if request.always_reload:
        reload.require_blockwise(models.served)
    else:
        models.layers.require_writable(models.served)
    trace = models.trace(models.served, request.offered, pulse)
    updates_draft = not request.always_reload and _trace_draft(models, trace, request.offered, pulse)
    ties = accounting.take_ties(trace, request.offered)
    claims = m.Claims(accounting.partial_reads(trace, request.offered), ties)
    if request.always_reload:
        placement = _for_reload(models, trace, request.offered, claims, pulse)
    else:
        written = models.both() if updates_draft else models.target
        placement = _in_place(models, written, trace, request.offered, claims, pulse)
    if not updates_draft and models.draft_parameters():
        _require_loaded_draft(models)
        placement.untrained += models.draft_parameters().values()
        note = "its draft model is left out: it keeps the weights that it does not share with the target"
        placement.layout.notes.append(note)
    return placement


def _account(
    models: Models, trace: Trace, offered: Sequence[TensorSpec], followers: Iterable[Target], pulse: Pulse
) -> list[Target]:
    """Refuse unless the trainer and the engine fit together. Returns the targets that stay as they were loaded."""
    exempt = {*followers, *filter(is_kv_scale, trace.targets), *filter(is_kv_zero_point, trace.targets)}
    kept = accounting.require_complete(trace, models.start_on_dummy_weights, exempt)
    accounting.require_no_strays(trace, offered, pulse)
    require_ignored_unquantized(trace.targets, models.config.model_config)
    return kept


def _for_reload(
    models: Models, trace: Trace, offered: Sequence[TensorSpec], claims: m.Claims, pulse: Pulse
) -> Placement:
    kept = _account(models, trace, offered, reload.scales_in(trace), pulse)
    layout = reload.reload_layout(trace, offered, kept, models.device, pulse)
    layout.notes.append(
        "syncs go through vLLM's own reload, which is slow and may re-encode values, and verification stops before it"
    )
    unverified = sorted(held.spec.name for held in layout.held)
    return Placement(layout, None, claims, unverified, [target.live for target in kept])


def _in_place(
    models: Models, written: Any, trace: Trace, offered: Sequence[TensorSpec], claims: m.Claims, pulse: Pulse
) -> Placement:
    kv_scales = KvScales(trace.targets, models.device)
    try:
        binding = Binding(trace, offered, models.layers, kv_scales, models.device, pulse)
    except NotInPlace as obstacle:
        raise RefusedError(f"the engine cannot be written in place: {obstacle}. {_OR_RELOAD}") from None
    layers, notes = binding.layers, binding.layout.notes
    kept = _account(models, trace, offered, layers.followers, pulse)
    if lacking := [target.name for target in kept if target in layers.by_target]:
        raise RefusedError(f"the trainer lacks {some(lacking)}, and has the rest of the same layer")
    binding.check_scales(pulse)
    if by_loader := sorted(binding.by_loader.names):
        notes.append(f"vLLM's loader computes on {some(by_loader, 3)}, and verification stops before it")
    notes += layers.notes()
    if kept:
        notes.append(f"the trainer has nothing for {some([target.name for target in kept], 3)}, which stay as loaded")
    read_as_loaded = [each.layer.module for each in layers.layers if isinstance(each.filler, Direct)]
    in_place = InPlace(binding, kv_scales, Derived(written, models.served.dtype, read_as_loaded))
    unverified = sorted({*by_loader, *layers.unverified})
    return Placement(binding.layout, in_place, claims, unverified, [target.live for target in kept])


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


def _trace_draft(models: Models, trace: Trace, offered: Sequence[TensorSpec], pulse: Pulse) -> bool:
    """Add a multi-token-prediction draft to `trace`, if the trainer has its layers. Returns whether it did."""
    if models.served_draft is None or models.config.speculative_config.method != "mtp":
        return False
    # The target takes all there is. Experts that it does not read may be another rank's.
    if all(spec.name in trace.reads or "experts" in spec.name for spec in offered):
        return False
    shared = {id(target.live) for target in trace.targets}
    models.layers.require_writable(models.served_draft)
    draft = models.trace(models.served_draft, offered, pulse)
    own = [target for target in draft.targets if id(target.live) not in shared]
    if not any(target.writes for target in own):
        return False
    trace.include_draft(draft, own)
    return True


def _require_loaded_draft(models: Models) -> None:
    if models.draft_starts_on_dummy_weights:
        raise RefusedError(
            "the engine's draft model started on dummy weights, and this sync would not fill it: "
            "start the engine from a checkpoint, or give the draft a draft_load_config that loads one"
        )
