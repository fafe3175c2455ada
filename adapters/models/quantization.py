"""Which layers vLLM should hold in FP8, as the `quantization_config` to start it with."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from fp8sync.adapters.models.config import FUSED_INTO, IgnoreList
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import BLOCK, FLOATS, TensorSpec
from fp8sync.bridge.interfaces import Source
from fp8sync.bridge.manifests import gather_specs

ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)$")
_NEVER = re.compile(
    r"lm_head$|shared_head\.head$|conv1d$|eh_proj$|^mtp\.fc$|in_proj_(ba|a|b)$|visual|vision|audio|projector"
)
_EMBEDDING = re.compile(r"embed|(^|\.)w[tp]e$")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+\.\w+|gate_up_proj|down_proj)")


def fused_groups(specs: Iterable[TensorSpec]) -> list[dict[str, TensorSpec]]:
    """The matrices of linear layers by module name, grouped as the two sides join them into single parameters."""
    groups: dict[str, dict[str, TensorSpec]] = defaultdict(dict)
    for spec in specs:
        module = spec.name.removesuffix(".weight")
        parent, _, last = module.rpartition(".")
        if expert := _EXPERT.fullmatch(module):
            groups[expert[1]][module] = spec
        elif len(spec.shape) > 1 and module != spec.name and not _EMBEDDING.search(module):
            groups[f"{parent}.{FUSED_INTO.get(last, last)}"][module] = spec
    return list(groups.values())


def require_agreement(group: dict[str, TensorSpec]) -> None:
    kinds = {spec.format.block is not None: module for module, spec in reversed(group.items())}
    if len(kinds) > 1:
        raise InputError(
            f"{kinds[True]} is FP8 and {kinds[False]} is not, but they are fused into one parameter: "
            "quantize both, or put both on the ignore list"
        )


def obstacle(group: dict[str, TensorSpec]) -> str | None:
    """Why vLLM cannot run these layers in block FP8 even on one rank."""
    for module, spec in group.items():
        rows, cols = spec.shape[-2:]
        ends_parameter = module.endswith(("v_proj", "up_proj", "kv_a_proj_with_mqa")) or len(group) == 1
        if ROUTER.search(module) or _NEVER.search(module):
            return "vLLM keeps this layer unquantized"
        if cols % BLOCK:
            return f"vLLM's block-FP8 kernels need inputs in multiples of {BLOCK}, and {module} has {cols}"
        if rows % BLOCK and (not ends_parameter or rows % 16 or _EXPERT.fullmatch(module)):
            return f"vLLM needs the {rows} rows of {module} to be a multiple of {BLOCK}"
    return None


def quantization_config(
    source: Source | Sequence[TensorSpec], ignore: Iterable[str] = (), *, as_stored: bool = False
) -> dict[str, Any]:
    """For a live source (on all its ranks at once), or for a list of tensors.

    Layers that are FP8 stay so, and so do those that are not; if none is FP8, all are quantized. Layers that
    match `ignore` or that vLLM cannot run in FP8 are left out, with all that is fused to them. `as_stored`
    describes the tensors as they are, whatever vLLM can run.
    """
    specs = gather_specs(source) if isinstance(source, Source) else source
    extra, ignored = IgnoreList(ignore), list[str]()
    any_fp8 = as_stored or any(spec.format.block for spec in specs)
    for group in fused_groups(specs):
        require_agreement(group)
        format = next(iter(group.values())).format
        wanted = format.block is not None if any_fp8 else format.dtype in FLOATS
        if not wanted or (not as_stored and (obstacle(group) or any(module in extra for module in group))):
            ignored += group
    ignored += ["lm_head"] * ("lm_head" not in ignored)
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "ignored_layers": ignored,  # vLLM's spelling
        "modules_to_not_convert": ignored,  # transformers'
    }
