"""One vLLM worker's model as a sink."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from vllm.config import set_current_vllm_config

from fp8sync.adapters.vllm import SCHEDULER
from fp8sync.adapters.vllm.binding import NotInPlace, bind, require_complete
from fp8sync.adapters.vllm.derived import Derived
from fp8sync.adapters.vllm.kernels import SAFE_FLAGS
from fp8sync.adapters.vllm.marker import Marker, path_for
from fp8sync.adapters.vllm.reloading import reload_layout, run_reload
from fp8sync.adapters.vllm.trace import Trace
from fp8sync.bridge import kernels
from fp8sync.bridge.errors import RefusedError
from fp8sync.bridge.formats import TensorSpec
from fp8sync.bridge.interfaces import Pulse, Sink
from fp8sync.bridge.layout import Layout


class VllmSink(Sink):
    def __init__(self, model: Any, vllm_config: Any, device: torch.device, runner: Any) -> None:
        self.device, self.always_reload = torch.empty(0, device=device).device, False
        self._model, self._config, self._runner = model, vllm_config, runner
        self._marker: Marker | None = None
        self._marker_path = path_for(vllm_config)  # now: vLLM draws another instance id once it has started
        self._derived: Derived | None = None  # None on the reload path
        self._planned_for: object = None

    @property
    def guarded(self) -> bool:
        """Whether this worker shares a marker with a GuardedScheduler."""
        with contextlib.suppress(FileNotFoundError):
            self._marker = self._marker or Marker(self._marker_path, create=False)
        return self._marker is not None

    def is_idle(self) -> bool:
        return self._marker is not None and self._marker.idle

    def hold_idle(self) -> None:
        assert self._marker is not None
        self._marker.hold()

    def layout(self, offered: Sequence[TensorSpec], pulse: Pulse) -> Layout:
        if self._planned_for != (offered, self.always_reload):  # a restarted trainer offers the same again
            self._planned_for = None
            self._require_supported()
            with set_current_vllm_config(self._config):
                self._layout = self._plan(offered, pulse)
            self._planned_for = offered, self.always_reload
        return self._layout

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

    def _plan(self, offered: Sequence[TensorSpec], pulse: Pulse) -> Layout:
        trace = Trace(self._model, offered, pulse)
        draft = self._trace_draft(trace, offered, pulse)
        try:
            layout, reason = bind(trace, self.device), "it was asked for" if self.always_reload else None
        except NotInPlace as obstacle:
            reason = f"{obstacle} ({SAFE_FLAGS} are written in place)"
        notes = require_complete(trace, dummy=self._config.load_config.load_format == "dummy")
        if reason is None:
            self._derived = Derived(torch.nn.ModuleList([self._model, *draft]), trace, self._config.model_config.dtype)
        else:
            layout, self._derived = reload_layout(trace, offered, self.device), None
            notes.append(f"syncs go through vLLM's own reload, which is slow and may re-encode values: {reason}")
        if not self.guarded and self._config.parallel_config.rank == 0:
            notes.append(f"without --scheduler-cls {SCHEDULER}, a resume can make it serve a partly written model")
        if getattr(self._config.speculative_config, "draft_model_config", None) is not None and (reason or not draft):
            notes.append("its draft model is left out: it keeps the weights that it does not share with the target")
        if self._config.load_config.load_format == "dummy" and "fp8" in self._config.cache_config.cache_dtype:
            notes.append("its KV-cache scales are left as the dummy loader made them: start it from a checkpoint")
        layout.notes += notes
        return layout

    def _trace_draft(self, trace: Trace, offered: Sequence[TensorSpec], pulse: Pulse) -> list[Any]:
        """Adds a multi-token-prediction draft to `trace`, if the trainer has its layers. Returns it, or nothing."""
        if getattr(self._config.speculative_config, "method", None) != "mtp" or self._runner is None:
            return []
        taken = {spec.name for target in trace.targets for spec, _, _ in target.writes}
        if all(spec.name in taken or "experts" in spec.name for spec in offered) or self.always_reload:
            return []
        draft, shared = self._runner.get_draft_model(), {id(target.live) for target in trace.targets}
        if draft is None:  # on an earlier pipeline stage
            return []
        own = [target for target in Trace(draft, offered, pulse).targets if id(target.live) not in shared]
        if not any(target.writes for target in own):
            return []
        trace.targets += own
        return [draft]

    def begin(self, files: Mapping[str, bytes], pulse: Pulse) -> None:
        if self._asleep():
            raise RefusedError('the engine\'s weights are asleep: call wake_up(tags=["weights"]) before syncing')
        if self._derived:
            self._derived.require_attached()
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
            if self._derived:
                with torch.inference_mode():
                    self._derived.refresh()
            else:
                kernels.synchronize(self.device)
                run_reload(self._model, self._config.model_config, self._layout, pulse)
            if hasattr(self._runner, "on_target_weights_replaced"):  # what a draft derives from the target
                self._runner.on_target_weights_replaced()

    def commit(self, version: int) -> None:
        if self._marker:
            self._marker.clear()
        super().commit(version)
