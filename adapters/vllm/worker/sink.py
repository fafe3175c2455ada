"""One vLLM worker's model as a sink."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from vllm.config import set_current_vllm_config

from fp8sync.adapters.vllm import SCHEDULER
from fp8sync.adapters.vllm.guard_flags import Marker, path_for
from fp8sync.adapters.vllm.worker import accounting, configs, kv_scales
from fp8sync.adapters.vllm.worker.binding import Binding, bind
from fp8sync.adapters.vllm.worker.computed import Computed
from fp8sync.adapters.vllm.worker.kernel_layouts import SAFE_FLAGS
from fp8sync.adapters.vllm.worker.post_load import Derived
from fp8sync.adapters.vllm.worker.rectangles import NotInPlace
from fp8sync.adapters.vllm.worker.reload import reload_layout, require_reloadable, require_scales_loaded, run_reload
from fp8sync.adapters.vllm.worker.trace import Trace
from fp8sync.adapters.vllm.worker.untrained import Untrained
from fp8sync.bridge import kernels
from fp8sync.bridge.errors import RefusedError, some
from fp8sync.bridge.formats import TensorSpec
from fp8sync.bridge.interfaces import Pulse, Sink
from fp8sync.bridge.layout import Layout
from fp8sync.bridge.protocol import messages as m


class VllmSink(Sink):
    """Make it right after the model is loaded: before any sleep, and before CUDA graphs are captured."""

    checks_config = True

    def __init__(self, model: Any, vllm_config: Any, device: torch.device, runner: Any) -> None:
        self.device = torch.empty(0, device=device).device
        self.always_reload = False
        self.starts_on_dummy_weights = vllm_config.load_config.load_format == "dummy"
        self._model = model
        self._config = vllm_config
        self._runner = runner
        self._draft = runner.get_draft_model() if hasattr(runner, "get_draft_model") else None
        self._marker: Marker | None = None
        self._marker_path = path_for(vllm_config)  # now: vLLM draws another instance id once it has started
        self._in_place: tuple[Binding, Derived] | None = None  # None on the reload path
        self._may_transpose = True
        self._claims = m.Claims()
        self._own_config = configs.EngineConfig(vllm_config.model_config)
        self._planned_for: object = None
        if self.starts_on_dummy_weights:
            kv_scales.reset(self._both_models())
        self._parameters = list(self._both_models().parameters())
        self._untrained = Untrained(self._optional_parameters(), self.device)

    def _both_models(self) -> torch.nn.Module:
        return torch.nn.ModuleList([self._model] if self._draft is None else [self._model, self._draft])

    def _optional_parameters(self) -> dict[str, torch.Tensor]:
        """Those that may stay as they were loaded, if the trainer lacks them."""
        towers = {name: tensor for name, tensor in self._model.named_parameters() if accounting.TOWERS.search(name)}
        return ({} if self.starts_on_dummy_weights else towers) | self._draft_parameters()

    def _draft_parameters(self) -> dict[str, torch.Tensor]:
        """Without those that the draft shares with its target."""
        if self._draft is None:
            return {}
        shared = set(map(id, self._model.parameters()))
        return {f"draft.{name}": tensor for name, tensor in self._draft.named_parameters() if id(tensor) not in shared}

    @property
    def guarded(self) -> bool:
        """Whether this worker shares a marker with a GuardedScheduler."""
        with contextlib.suppress(FileNotFoundError):
            self._marker = self._marker or Marker(self._marker_path, create=False)
        return self._marker is not None

    def is_idle(self) -> bool:
        return self._marker is not None and self._marker.idle

    def steps(self) -> int | None:
        return self._marker.steps if self._marker else None

    def hold_idle(self) -> None:
        assert self._marker is not None
        self._marker.hold()

    def meet(self, trainer: m.TrainerInfo) -> list[str]:
        self._may_transpose = m.TRANSPOSES in trainer.features
        notes = []
        if trainer.config is not None:
            notes += self._own_config.compare(trainer.config, trainer.accept_config)
        if m.CHECKS_CLAIMS not in trainer.features:
            notes.append("the trainer's fp8sync is older, and does not check that the engine takes its tensors whole")
        return notes

    def layout(self, offered: Sequence[TensorSpec], pulse: Pulse) -> Layout:
        wanted = offered, self.always_reload, self._may_transpose
        if self._planned_for != wanted:  # a restarted trainer offers the same again
            self._planned_for = None
            self._require_supported()
            with set_current_vllm_config(self._config):
                self._layout = self._plan(offered, pulse)
            self._planned_for = wanted
        return self._layout

    def claims(self) -> m.Claims:
        return self._claims

    def _require_supported(self) -> None:
        config, offload = self._config, self._config.offload_config
        for flag, used in (
            ("--enable-lora", config.lora_config is not None),
            ("--enable-eplb", config.parallel_config.enable_eplb),
            (
                "--cpu-offload-gb or --offload-group-size",
                offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            ),
        ):
            if used:
                raise RefusedError(f"the engine moves its weights about: start it without {flag}")
        if config.load_config.load_format == "ipc_cache":
            raise RefusedError(
                "the engine shares its weights with others, and a sync would change theirs too: "
                "start it without --load-format ipc_cache"
            )

    def _plan(self, offered: Sequence[TensorSpec], pulse: Pulse) -> Layout:
        trace = Trace(self._model, offered, pulse)
        updates_draft = self._trace_draft(trace, offered, pulse)
        ties = accounting.take_ties(trace, offered)
        binding, reason = self._try_to_bind(trace, offered, pulse)
        kept = accounting.require_complete(trace, self.starts_on_dummy_weights)
        accounting.require_no_strays(trace, offered)
        self._claims = m.Claims(accounting.partial_reads(trace, offered), ties)

        notes = []
        if binding is None:
            require_reloadable(trace, kept)
            self._in_place = None
            layout = reload_layout(trace, offered, self.device)
            require_scales_loaded(self._model, layout, pulse)
            notes.append(
                "syncs go through vLLM's own reload, which is slow and may re-encode values, "
                f"and verification stops before it: {reason}"
            )
        else:
            written = self._both_models() if updates_draft else self._model
            self._in_place = binding, Derived(written, self._config.model_config.dtype)
            layout = binding.layout
            if binding.computed.names:
                names = some(sorted(binding.computed.names), 3)
                notes.append(f"vLLM's loader computes on {names}, and verification stops before it")
        self.unverified = sorted(binding.computed.names if binding else {held.spec.name for held in layout.held})
        self.may_rewrite = self._in_place is not None and self._in_place[1].may_rewrite

        untrained = [target.live for target in kept]
        if kept:
            notes.append(f"the trainer has nothing for {some([t.name for t in kept], 3)}, which stay as loaded")
        if not (updates_draft and binding) and self._draft_parameters():
            self._require_loaded_draft()
            untrained += self._draft_parameters().values()
            notes.append("its draft model is left out: it keeps the weights that it does not share with the target")
        self._untrained.watch(untrained)
        if not self.guarded and self._config.parallel_config.rank % self._config.parallel_config.world_size == 0:
            notes.append(f"without --scheduler-cls {SCHEDULER}, a resume can make it serve a partly written model")
        layout.notes += notes
        return layout

    def _try_to_bind(self, trace: Trace, offered: Sequence[TensorSpec], pulse: Pulse) -> tuple[Binding | None, str]:
        """The model's live memory or, if it cannot be written in place, the reason."""
        find_computed = functools.partial(Computed, self._model, trace, offered, self._config.model_config.dtype, pulse)
        try:
            binding = bind(trace, self.device, find_computed, may_transpose=self._may_transpose)
        except NotInPlace as obstacle:
            return None, f"{obstacle} ({SAFE_FLAGS} are written in place)"
        return (None, "it was asked for") if self.always_reload else (binding, "")

    def _require_loaded_draft(self) -> None:
        own = getattr(self._config.speculative_config, "draft_load_config", None)
        if (own or self._config.load_config).load_format == "dummy":
            raise RefusedError(
                "the engine's draft model started on dummy weights, and this sync would not fill it: "
                "start the engine from a checkpoint, or give the draft a draft_load_config that loads one"
            )

    def _trace_draft(self, trace: Trace, offered: Sequence[TensorSpec], pulse: Pulse) -> bool:
        """Adds a multi-token-prediction draft to `trace`, if the trainer has its layers."""
        if self._draft is None or self._config.speculative_config.method != "mtp" or self.always_reload:
            return False
        if all(spec.name in trace.reads or "experts" in spec.name for spec in offered):
            return False
        shared = {id(target.live) for target in trace.targets}
        draft = Trace(self._draft, offered, pulse)
        own = [target for target in draft.targets if id(target.live) not in shared]
        if not any(target.writes for target in own):
            return False
        trace.include_draft(draft, own)
        return True

    def begin(self, files: Mapping[str, bytes], pulse: Pulse) -> None:
        if self._asleep():
            raise RefusedError('the engine\'s weights are asleep: call wake_up(tags=["weights"]) before syncing')
        self._untrained.require_unchanged()
        if self._in_place:
            self._in_place[1].require_attached()
        if self._marker:
            self._marker.mark()

    def _asleep(self) -> bool:
        """A sleeping engine keeps its addresses but has no memory behind them; a write would kill it."""
        if self.device.type != "cuda" or not self._config.model_config.enable_sleep_mode:
            return False
        from vllm.device_allocator.cumem import CuMemAllocator

        allocations = CuMemAllocator.get_instance().pointer_to_data.values()
        return any(allocation.is_asleep and allocation.tag == "weights" for allocation in allocations)

    def finish(self, pulse: Pulse) -> None:
        with set_current_vllm_config(self._config):
            if self._in_place:
                self._refresh(*self._in_place)
            else:
                kernels.synchronize(self.device)
                run_reload(self._model, self._config.model_config, self._layout, pulse)
            # Some layers cache what they compute from a parameter until its version changes.
            torch.autograd.graph.increment_version(self._parameters)
            if hasattr(self._runner, "on_target_weights_replaced"):  # what a draft derives from the target
                self._runner.on_target_weights_replaced()
        if self._marker and self._config.model_config.is_multimodal_model:
            self._runner.reset_encoder_cache()  # the scheduler forgets these embeddings before its next step

    def _refresh(self, binding: Binding, derived: Derived) -> None:
        with torch.inference_mode():
            binding.computed.load()
            binding.padding.write(binding.layout.addresses)
            binding.kv_scales.apply(uses_graphs=bool(self._config.compilation_config.cudagraph_mode.value))
            derived.refresh()

    def commit(self, version: int) -> None:
        if self._marker:
            self._marker.clear()
        super().commit(version)
