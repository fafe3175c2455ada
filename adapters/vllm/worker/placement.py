"""The two ways of a sync into a vLLM worker, in place and by its reload, and the engines that take neither."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fp8sync.adapters.serving.layers.fillers import Direct
from fp8sync.adapters.serving.models import Models, Started
from fp8sync.adapters.serving.placement import Placement, Placing
from fp8sync.adapters.serving.trace import Trace
from fp8sync.adapters.serving.twins import Target
from fp8sync.adapters.vllm.worker import reload
from fp8sync.adapters.vllm.worker.kv_scales import KvScales, is_kv_scale, is_kv_zero_point
from fp8sync.adapters.vllm.worker.model import VllmModel
from fp8sync.adapters.vllm.worker.post_load import Derived
from fp8sync.bridge.errors import RefusedError
from fp8sync.bridge.formats import TensorSpec
from fp8sync.bridge.interfaces import Pulse

_OR_RELOAD = "In blockwise FP8, reload=True takes vLLM's own reload instead"
_OTHER_KERNELS = (
    f"Start the engine with another kernel, such as --linear-backend marlin --moe-backend marlin. {_OR_RELOAD}"
)


class AfterWrite(NamedTuple):
    """What must be computed from the live memory once it is written."""

    kv_scales: KvScales
    derived: Derived


def models_of(target: Any, draft: Any, config: Any, device: torch.device) -> Models:
    def started(model: Any, load_config: Any) -> Started:
        return Started(VllmModel(model, config.model_config.dtype), load_config.load_format == "dummy")

    speculative = config.speculative_config
    draft_load_config = getattr(speculative, "draft_load_config", None) or config.load_config
    return Models(
        started(target, config.load_config),
        None if draft is None else started(draft, draft_load_config),
        device,
        draft_is_mtp=draft is not None and speculative.method == "mtp",
        quantization=getattr(config.model_config.hf_config, "quantization_config", None),
        advice=_OTHER_KERNELS,
    )


def in_place(models: Models, offered: Sequence[TensorSpec], pulse: Pulse) -> tuple[Placement, AfterWrite]:
    models.layers.require_writable(models.target.model)
    placing = Placing(models, offered, pulse)
    kv_scales = KvScales(placing.trace.targets, models.device)
    placement = placing.in_place(kv_scales, _of_kv_cache(placing.trace), f". {_OR_RELOAD}")
    assert placement.binding
    read_as_loaded = [each.layer.module for each in placement.binding.layers.layers if isinstance(each.filler, Direct)]
    return placement, AfterWrite(kv_scales, Derived(placing.written, models.target.model.dtype, read_as_loaded))


def for_reload(models: Models, offered: Sequence[TensorSpec], pulse: Pulse) -> Placement:
    reload.require_blockwise(models.target.model)
    placing = Placing(models, offered, pulse, with_draft=False)
    kept = placing.account([*reload.scales_in(placing.trace), *_of_kv_cache(placing.trace)])
    layout = reload.reload_layout(placing.trace, offered, kept, models.device, pulse)
    layout.notes.append(
        "syncs go through vLLM's own reload, which is slow and may re-encode values, and verification stops before it"
    )
    return placing.placement(layout, None, [held.spec.name for held in layout.held], kept)


def _of_kv_cache(trace: Trace) -> list[Target]:
    return [target for target in trace.targets if is_kv_scale(target) or is_kv_zero_point(target)]


def require_supported(config: Any) -> None:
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
