"""One vLLM worker's model as a sink: it takes each update from `begin` to `commit`, and tells the guard."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import vllm
from vllm.config import set_current_vllm_config
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from fp8sync.adapters.serving.configs import EngineConfig
from fp8sync.adapters.serving.guard_flags import Marker
from fp8sync.adapters.serving.placement import Placement
from fp8sync.adapters.serving.sink import EngineSink
from fp8sync.adapters.versions import VLLM
from fp8sync.adapters.views import indexed_device
from fp8sync.adapters.vllm.guard_socket import ask_to_lift_pause, fetch_flags, name_for
from fp8sync.adapters.vllm.worker import kv_scales, placement, sleep, sleep_backup
from fp8sync.adapters.vllm.worker.reload import run_reload
from fp8sync.bridge import kernels
from fp8sync.bridge.errors import RefusedError
from fp8sync.bridge.formats import TensorSpec, dtype_name
from fp8sync.bridge.interfaces import Pulse

log = logging.getLogger("fp8sync")


def _draft_of(runner: Any) -> torch.nn.Module | None:
    """The model that speculates, if there is one. vLLM 0.24's two runners have no method for it."""
    if hasattr(runner, "get_draft_model"):
        draft = runner.get_draft_model()
    else:
        draft = getattr(getattr(runner, "drafter", None) or getattr(runner, "speculator", None), "model", None)
    return draft if isinstance(draft, torch.nn.Module) else None


def config_of(model_config: Any) -> EngineConfig:
    """Call it when the engine starts, since it reads the engine's config.json."""
    raw = get_hf_file_to_dict("config.json", model_config.hf_config_path or model_config.model, model_config.revision)
    return EngineConfig(model_config.hf_config, raw, model_config.hf_overrides)


class VllmSink(EngineSink):
    """Make it right after the model is loaded: before any sleep, and before CUDA graphs are captured."""

    def __init__(self, model: Any, vllm_config: Any, device: torch.device, runner: Any) -> None:
        self.continues = False  # whether running requests are to keep their KV cache; set with each loan
        self.is_paused_by_sleep = False  # whether the trainer's pause is a sleep at level 0; set with each roll call
        parallel, config = vllm_config.parallel_config, vllm_config.model_config
        self.is_first_worker = parallel.rank % parallel.world_size == 0  # an external launcher counts over all engines
        with set_current_vllm_config(vllm_config):
            models = placement.models_of(model, _draft_of(runner), vllm_config, indexed_device(device))
            kv_scales.keep_in_buffers(models.both)
            if models.target.on_dummy_weights:
                kv_scales.reset(models.both)
            about = {"engine": f"vLLM {vllm.__version__}", "model": f"{config.model} in {dtype_name(config.dtype)}"}
            super().__init__(models, config_of(config), about)
        self._config = vllm_config
        self._runner = runner
        can_sleep = config.enable_sleep_mode and self.device.type == "cuda"
        self._are_weights_asleep = sleep.watch(can_sleep)
        if can_sleep:
            # The next sync writes the parameters, or refuses if it lacks a lost one. vLLM saves the target's buffers.
            sleep_backup.install(lambda: [*models.both.parameters(), *model.buffers()], self._are_weights_asleep)
        self._marker: Marker | None = None
        self._guard_name = name_for(vllm_config)  # now: vLLM draws another instance id once it has started
        self._reloads = False
        self._after_write: placement.AfterWrite | None = None  # None on the reload path
        attention = kv_scales.layers_of(models.both)
        self._scaled_layers = [layer for layer in attention if getattr(layer, "kv_cache_dtype", None) != "auto"]
        self._scales_of_kept_cache: list[float] | None = None  # from a write that keeps the cache until a commit

    def choose_way(self, reload: bool) -> None:
        """Whether the next trainer's syncs go through vLLM's own reload."""
        if reload != self._reloads:
            self._reloads, self._planned_for = reload, None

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
    def _place(self, offered: Sequence[TensorSpec], pulse: Pulse) -> Placement:
        placement.require_supported(self._config)
        with set_current_vllm_config(self._config):
            if self._reloads:
                found, self._after_write = placement.for_reload(self._models, offered, pulse), None
            else:
                found, self._after_write = placement.in_place(self._models, offered, pulse)
        return found

    @VLLM.blamed()
    def begin(self, files: Mapping[str, bytes], pulse: Pulse) -> None:
        if self._are_weights_asleep():
            raise RefusedError('the engine\'s weights are asleep: call wake_up(tags=["weights"]) before syncing')
        super().begin(files, pulse)
        if self._after_write:
            self._after_write.derived.require_attached()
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
    def finish(self, pulse: Pulse) -> None:
        with set_current_vllm_config(self._config):
            super().finish(pulse)
            if hasattr(self._runner, "on_target_weights_replaced"):  # what a draft derives from the target
                self._runner.on_target_weights_replaced()
        kept_scales = self._scales_of_kept_cache
        if self._marker and kept_scales is not None and kept_scales != self._cache_scales():
            log.warning("fp8sync: the KV-cache scales have changed, so running requests compute their cache again")
            self._marker.demand_clearing()
        if self._marker and self._config.model_config.is_multimodal_model:
            self._runner.reset_encoder_cache()  # the scheduler forgets these embeddings before its next step

    def _refresh(self, pulse: Pulse) -> None:
        if not (self._binding and self._after_write):
            kernels.synchronize(self.device)
            run_reload(self._models.target.model.root, self._config.model_config, self._layout, pulse)
            return
        with torch.inference_mode():
            self._binding.complete(pulse)
            self._binding.layers.fill(pulse)
            self._after_write.kv_scales.apply(uses_graphs=bool(self._config.compilation_config.cudagraph_mode.value))
            self._after_write.derived.refresh()

    def commit(self, version: int) -> None:
        if self._marker:
            self._marker.commit(version, self.weight_version)
        self._scales_of_kept_cache = None
        super().commit(version)
