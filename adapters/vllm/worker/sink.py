"""One vLLM worker's model as a sink: it takes each update from `begin` to `commit`, and tells the guard."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import vllm
from vllm.config import set_current_vllm_config

from fp8sync.adapters.serving.guard_flags import Marker
from fp8sync.adapters.serving.untrained import Untrained
from fp8sync.adapters.versions import VLLM
from fp8sync.adapters.views import indexed_device
from fp8sync.adapters.vllm.guard_socket import ask_to_lift_pause, fetch_flags, name_for
from fp8sync.adapters.vllm.worker import configs, kv_scales, sleep, sleep_backup
from fp8sync.adapters.vllm.worker.memory import LayerNeeds
from fp8sync.adapters.vllm.worker.placement import Demand, InPlace, Models, place
from fp8sync.adapters.vllm.worker.reload import run_reload
from fp8sync.bridge import kernels
from fp8sync.bridge.errors import RefusedError
from fp8sync.bridge.formats import TensorSpec, dtype_name
from fp8sync.bridge.interfaces import Pulse, Sink
from fp8sync.bridge.layout import Layout
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.receiver.out_of_memory import refused_without_memory

log = logging.getLogger("fp8sync")


def _draft_of(runner: Any) -> torch.nn.Module | None:
    """The model that speculates, if there is one. vLLM 0.24's two runners have no method for it."""
    if hasattr(runner, "get_draft_model"):
        draft = runner.get_draft_model()
    else:
        draft = getattr(getattr(runner, "drafter", None) or getattr(runner, "speculator", None), "model", None)
    return draft if isinstance(draft, torch.nn.Module) else None


class VllmSink(Sink):
    """Make it right after the model is loaded: before any sleep, and before CUDA graphs are captured."""

    checks_config = True

    def __init__(self, model: Any, vllm_config: Any, device: torch.device, runner: Any) -> None:
        self.device = indexed_device(device)
        self.always_reload = False
        self.continues = False  # whether running requests are to keep their KV cache; set with each loan
        self.is_paused_by_sleep = False  # whether the trainer's pause is a sleep at level 0; set with each roll call
        parallel = vllm_config.parallel_config
        self.is_first_worker = parallel.rank % parallel.world_size == 0  # an external launcher counts over all engines
        draft = _draft_of(runner)
        with set_current_vllm_config(vllm_config):
            self._models = Models(model, draft, vllm_config, self.device)
            self.layer_needs = LayerNeeds.of(self._models.layers, self.device)
        self.starts_on_dummy_weights = self._models.start_on_dummy_weights
        self._config = vllm_config
        self._runner = runner
        can_sleep = vllm_config.model_config.enable_sleep_mode and self.device.type == "cuda"
        self._are_weights_asleep = sleep.watch(can_sleep)
        if can_sleep:
            sleep_backup.install(self._models.refilled_after_sleep, self._are_weights_asleep)
        self._marker: Marker | None = None
        self._guard_name = name_for(vllm_config)  # now: vLLM draws another instance id once it has started
        self._in_place: InPlace | None = None  # None on the reload path
        self._claims = m.Claims()
        self._own_config = configs.EngineConfig(vllm_config.model_config)
        self._planned_for: Demand | None = None
        kv_scales.keep_in_buffers(self._models.both())
        if self.starts_on_dummy_weights:
            kv_scales.reset(self._models.both())
        attention = kv_scales.layers_of(self._models.both())
        self._scaled_layers = [layer for layer in attention if getattr(layer, "kv_cache_dtype", None) != "auto"]
        self._scales_of_kept_cache: list[float] | None = None  # from a write that keeps the cache until a commit
        self._parameters = list(self._models.both().parameters())
        self._untrained = Untrained(self._models.optional_parameters(), self.device)

    @property
    def guarded(self) -> bool:
        """Whether this worker shares a marker with a GuardedScheduler."""
        with contextlib.suppress(ConnectionRefusedError):
            self._marker = self._marker or fetch_flags(self._guard_name)
        return self._marker is not None

    def is_idle(self) -> bool:
        return self._marker is not None and self._marker.idle

    def steps(self) -> int | None:
        return self._marker.steps if self._marker else None

    def hold_idle(self) -> None:
        assert self._marker is not None
        self._marker.hold()

    def set_unfilled(self, unfilled: bool) -> None:
        """Tell the guard that the weights were discarded, or loaded again, by other means than a sync."""
        if self.guarded and self._marker:
            self._marker.unfilled = unfilled

    def resume(self) -> bool:
        """The first worker speaks for all. Another would find the pause lifted, and lift an operator's next one."""
        if not (self.is_first_worker and self._marker):
            return True
        is_paused = self._marker.paused
        if is_paused:
            ask_to_lift_pause(self._guard_name, only_sleep=self.is_paused_by_sleep)
        return is_paused

    @VLLM.blamed()
    def meet(self, trainer: m.TrainerInfo) -> list[str]:
        if trainer.config is None:
            return []
        return self._own_config.compare(trainer.config, trainer.accept_config)

    @VLLM.blamed()
    def layout(self, offered: Sequence[TensorSpec], pulse: Pulse) -> Layout:
        request = Demand(offered, self.always_reload)
        if request != self._planned_for:  # a restarted trainer offers the same again
            self._planned_for = None
            with set_current_vllm_config(self._config), refused_without_memory("the buffers of a sync"):
                self._plan(request, pulse)
            self._planned_for = request
        return self._layout

    def _plan(self, request: Demand, pulse: Pulse) -> None:
        placement = place(self._models, request, pulse)
        self._layout = placement.layout
        self._in_place = placement.in_place
        self._claims = placement.claims
        self.unverified = placement.unverified
        self.may_rewrite = placement.in_place is not None and placement.in_place.binding.layers.may_rewrite
        self.rearranged = placement.in_place.binding.layers.rearranged if placement.in_place else ()
        self._untrained.watch(placement.untrained)

    def describe(self) -> dict[str, str]:
        model = self._config.model_config
        about = {"engine": f"vLLM {vllm.__version__}", "model": f"{model.model} in {dtype_name(model.dtype)}"}
        return about | self._models.layers.describe()

    def claims(self) -> m.Claims:
        return self._claims

    @VLLM.blamed()
    def begin(self, files: Mapping[str, bytes], pulse: Pulse) -> None:
        if self._are_weights_asleep():
            raise RefusedError('the engine\'s weights are asleep: call wake_up(tags=["weights"]) before syncing')
        self._untrained.require_unchanged()
        if self._in_place:
            self._in_place.derived.require_attached()
            self.layer_needs.require_room(self.device)
        if self._marker:
            self._mark(self._marker)

    def _mark(self, marker: Marker) -> None:
        """Stop the scheduler, and tell it whether running requests may keep their KV cache."""
        if self.continues and not marker.unfilled:
            if self.device.type == "cuda":  # if nobody has paused the engine, its last batch may still be running
                torch.cuda.synchronize(self.device)
            if self._scales_of_kept_cache is None:  # else a write has failed, and may have changed them
                self._scales_of_kept_cache = self._cache_scales()
        else:
            marker.demand_clearing()
        marker.mark()

    def _cache_scales(self) -> list[float]:
        """The scales with which a quantized KV cache is written and read."""
        scales = [scale.flatten() for layer in self._scaled_layers for scale in (layer._k_scale, layer._v_scale)]
        return torch.cat(scales).tolist() if scales else []

    @VLLM.blamed()
    def recall(self, pulse: Pulse) -> None:
        if self._in_place:
            with torch.inference_mode():
                self._in_place.binding.layers.recall(pulse)

    @VLLM.blamed()
    def finish(self, pulse: Pulse) -> None:
        with set_current_vllm_config(self._config):
            if self._in_place:
                self._refresh(self._in_place, pulse)
            else:
                kernels.synchronize(self.device)
                run_reload(self._models.target, self._config.model_config, self._layout, pulse)
            # Some layers cache what they compute from a parameter until its version changes.
            torch.autograd.graph.increment_version(self._parameters)
            if hasattr(self._runner, "on_target_weights_replaced"):  # what a draft derives from the target
                self._runner.on_target_weights_replaced()
        kept_scales = self._scales_of_kept_cache
        if self._marker and kept_scales is not None and kept_scales != self._cache_scales():
            log.warning("fp8sync: the KV-cache scales have changed, so running requests compute their cache again")
            self._marker.demand_clearing()
        if self._marker and self._config.model_config.is_multimodal_model:
            self._runner.reset_encoder_cache()  # the scheduler forgets these embeddings before its next step

    def _refresh(self, in_place: InPlace, pulse: Pulse) -> None:
        """Bring up to date all that vLLM would have made from the weights while loading them."""
        with torch.inference_mode():
            in_place.binding.finish(pulse)
            in_place.kv_scales.apply(uses_graphs=bool(self._config.compilation_config.cudagraph_mode.value))
            in_place.derived.refresh()

    def commit(self, version: int) -> None:
        if self._marker:
            self._marker.commit(version, self.weight_version)
        self._scales_of_kept_cache = None
        super().commit(version)
