"""Which layers vLLM should hold in FP8, as the `quantization_config` to start it with."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from fp8sync.adapters.models.config import IgnoreList
from fp8sync.adapters.models.fusion import FUSED, Group, fused_groups, groups_by_name, require_agreement
from fp8sync.adapters.models.obstacles import ROUTER, TOWER, obstacle, obstacles
from fp8sync.bridge.formats import BLOCK, FLOATS, TensorSpec
from fp8sync.bridge.interfaces import Source
from fp8sync.bridge.sender.assembly import gather_specs

__all__ = ["ROUTER", "fused_groups", "obstacle", "quantization_config", "require_agreement"]

# vLLM looks a layer up by its own name for it. Mostly it translates the list; these it does not.
_VLLM_SPELLINGS = (
    (re.compile(r"\.block_sparse_moe\.experts$"), ".mlp.experts"),  # MiniMax-M2
    (re.compile(r"\.mamba\."), ".mixer."),  # Granite's hybrids
    (re.compile(r"vision_tower\.(encoder|head)\."), r"vision_tower.vision_model.\1."),  # SigLIP and CLIP
    (re.compile(r"^h\."), "transformer.h."),  # the published GPT-2 and BLOOM
)


def quantization_config(
    source: Source | Sequence[TensorSpec], ignore: Iterable[str] = (), *, as_stored: bool = False
) -> dict[str, Any]:
    """For a live source (on all its ranks at once), or for a list of tensors.

    Layers that are FP8 stay so, and so do those that are not; if none is FP8, all are quantized. Layers that
    match `ignore` or that vLLM cannot run in FP8 are left out, with all that is fused to them. `as_stored`
    describes the tensors as they are, whatever vLLM can run.
    """
    specs = gather_specs(source) if isinstance(source, Source) else source
    groups = groups_by_name(specs)
    asked = IgnoreList(ignore)
    unfit = obstacles(specs, groups)
    follows_storage = as_stored or any(spec.format.block for spec in specs)
    names: list[str] = []
    for name, group in groups.items():
        require_agreement(group)
        format = next(iter(group.values())).format
        quantized = format.block is not None if follows_storage else format.dtype in FLOATS
        if not as_stored and (name in unfit or any(module in asked for module in group)):
            quantized = False
        if not quantized:
            names += _names_on_the_list(name, group)
    ignored = list(dict.fromkeys([*names, "lm_head"]))
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "ignored_layers": ignored,  # vLLM's spelling
        "modules_to_not_convert": ignored,  # transformers'
    }


def _names_on_the_list(fused: str, group: Group) -> list[str]:
    """The group's modules, and the other names under which vLLM may look for them."""
    names = list(group)
    last = fused.rpartition(".")[2]
    is_complete = last in ("qkv_proj", "gate_up_proj") and len(group) == len(FUSED[last])
    # vLLM finds a language model's two commonest fused layers by their parts, and others only by their own names.
    if not is_complete or TOWER.search(fused):
        names.append(fused)
    return names + [ours.sub(theirs, name) for ours, theirs in _VLLM_SPELLINGS for name in names if ours.search(name)]
