"""One SGLang scheduler's models as a sink."""

from collections.abc import Mapping, Sequence
from typing import Any

import sglang
import torch
from transformers import PretrainedConfig

from fp8sync.adapters.serving import checkpoint_start
from fp8sync.adapters.serving.configs import EngineConfig
from fp8sync.adapters.serving.models import Models, Started
from fp8sync.adapters.serving.placement import Placement, Placing
from fp8sync.adapters.serving.sink import EngineSink
from fp8sync.adapters.sglang import releases
from fp8sync.adapters.sglang.derived import Derived, KvScales
from fp8sync.adapters.sglang.loading import Loaded
from fp8sync.adapters.versions import SGLANG
from fp8sync.bridge.errors import InputError, RefusedError
from fp8sync.bridge.formats import TensorSpec, dtype_name
from fp8sync.bridge.interfaces import Pulse

_OTHER_KERNELS = "Start the engine with other kernels, such as --fp8-gemm-backend triton --moe-runner-backend triton"


class SglangSink(EngineSink):
    """The guard reads and sets its flags while no sync has the scheduler's thread."""

    def __init__(self, loaded: Sequence[Loaded]) -> None:
        target, *drafts = self.loaded = loaded
        config = target.config
        models = Models(
            Started(target.model, target.on_dummy_weights),
            Started(drafts[0].model, drafts[0].on_dummy_weights) if drafts else None,
            next(target.model.root.parameters()).device,
            draft_is_mtp=any(draft.config.model_path == config.model_path for draft in drafts),
            quantization=getattr(config.hf_config, "quantization_config", None),
            advice=_OTHER_KERNELS,
        )
        raw, _ = PretrainedConfig.get_config_dict(config.model_path, revision=config.revision)
        about = {
            "engine": f"SGLang {sglang.__version__}",
            "model": f"{config.model_path} in {dtype_name(config.dtype)}",
        }
        super().__init__(models, EngineConfig(config.hf_config, raw or None, config.model_override_args), about)
        self.is_unfilled = target.on_dummy_weights
        self.is_dirty = self.was_written = self.are_weights_asleep = False
        self.scheduler: Any = None

    def is_idle(self) -> bool:
        scheduler = self.scheduler
        if scheduler is None:
            return False
        batches = scheduler.running_batch, scheduler.last_batch
        return not (scheduler.waiting_queue or scheduler.chunked_req or any(each and each.reqs for each in batches))

    def steps(self) -> int | None:
        return self.scheduler and self.scheduler.forward_ct

    @SGLANG.blamed()
    def _place(self, offered: Sequence[TensorSpec], pulse: Pulse) -> Placement:
        self._require_no_stale_copies()
        self._models.layers.require_writable(self._models.target.model)
        placing = Placing(self._models, offered, pulse)
        kv_scales = KvScales(placing.trace, self.device)
        written = self.loaded if placing.updates_draft else self.loaded[:1]
        self._derived = Derived([each.model for each in written], kv_scales)
        return placing.in_place(kv_scales, kv_scales.targets)

    def _require_no_stale_copies(self) -> None:
        """From 0.5.17 on, SGLang knows which of its optimizations keep copies of weights that nothing refreshes."""
        if reason := releases.why_no_updates(self._models.both):
            raise RefusedError(f"SGLang takes no new weights as it was started: {reason}")

    def begin(self, files: Mapping[str, bytes], pulse: Pulse) -> None:
        if self.are_weights_asleep:
            raise RefusedError(
                'the engine\'s weights are asleep: call resume_memory_occupation(tags=["weights"]) before syncing'
            )
        super().begin(files, pulse)
        self.is_dirty = self.was_written = True

    @SGLANG.blamed()
    def _refresh(self, pulse: Pulse) -> None:
        assert self._binding
        with torch.inference_mode():
            self._binding.complete(pulse)
            self._derived.refresh(self._binding.layers)
            self._binding.layers.fill(pulse)

    def commit(self, version: int) -> None:
        self.is_dirty = self.is_unfilled = False
        super().commit(version)


class _StartingSink(checkpoint_start.Starting, SglangSink):
    """One scheduler alone, before it takes requests."""


def sink_for(loaded: Sequence[Loaded], rank: int) -> SglangSink:
    """Call it once the scheduler is made. It first fills models that are to start from a checkpoint."""
    if len(loaded) > 2:
        raise InputError("fp8sync fills one draft model at most: start SGLang without --enable-multi-layer-eagle")
    if folder := loaded[0].to_convert:
        as_started = [each._replace(on_dummy_weights=each.on_dummy_weights or bool(each.to_convert)) for each in loaded]
        checkpoint_start.fill(folder, _StartingSink(as_started), rank)
    sink = SglangSink(loaded)
    torch.cuda.empty_cache()  # of the trials
    return sink
