"""Which layers vLLM should hold in which format, as the `quantization_config` to start it with."""

from collections.abc import Iterable, Sequence
from typing import Any

from fp8sync.adapters.models.choice import Choice
from fp8sync.adapters.models.fusion import (
    experts_of,
    fused_groups,
    groups_by_name,
    holds_experts,
    module_of,
    require_agreement,
)
from fp8sync.adapters.models.ignore import IgnoreList
from fp8sync.adapters.models.obstacles import ROUTER, is_gpt_oss, misfit_on_old_vllm, obstacle, obstacles, oriented
from fp8sync.adapters.models.spellings import ServedLayers
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import BF16, FLOATS, FP8, FP32, TensorSpec
from fp8sync.bridge.interfaces import Source
from fp8sync.bridge.sender.assembly import gather_specs

__all__ = ["ROUTER", "fused_groups", "obstacle", "quantization_config", "require_agreement"]


def quantization_config(
    source: Source | Sequence[TensorSpec],
    ignore: Iterable[str] = (),
    *,
    format: str | None = None,
    only: str | None = None,
    as_stored: bool = False,
    for_old_vllm: bool = False,
) -> dict[str, Any]:
    """For a live source (on all its ranks at once), or for a list of tensors.

    Quantized layers stay so, in their own format or in `format`, and so do those that are not. If none is quantized,
    all are, by default to `fp8-block`. With `only="experts"` the rest is left out. So are layers that match `ignore`
    or that vLLM cannot run in the format, with all that is fused to them. `as_stored` describes the tensors as they
    are, whatever vLLM can run. `for_old_vllm` chooses spellings that vLLM 0.24 takes.
    With `format="bf16"` the config is empty.
    """
    choice = Choice.of(format, only)
    specs = gather_specs(source) if isinstance(source, Source) else source
    if choice.is_unquantized and not as_stored:
        return {}
    if as_stored:
        return stored_layers(specs)._replace(is_for_old_vllm=for_old_vllm).config()
    return served_layers(specs, ignore, choice, for_old_vllm=for_old_vllm).config()


def stored_layers(specs: Sequence[TensorSpec]) -> ServedLayers:
    groups = groups_by_name(specs)
    for group in groups.values():
        require_agreement(group)
    formats = {name: next(iter(group.values())).format for name, group in groups.items()}
    return ServedLayers(groups, {name: format for name, format in formats.items() if format.block}, is_gpt_oss(specs))


def served_layers(
    specs: Sequence[TensorSpec],
    ignore: Iterable[str],
    choice: Choice,
    *,
    trusts_storage: bool = False,
    for_old_vllm: bool = False,
) -> ServedLayers:
    """The layers as `quantization_config` describes them. `trusts_storage` keeps any format that a layer is in."""
    layers = stored_layers(specs)
    groups, stored = layers.groups, layers.formats
    own = stored
    if not any(spec.format.block for spec in specs):
        own = {name: FP8 for name, group in groups.items() if next(iter(group.values())).format.dtype in FLOATS}
    if choice.only_experts and not any(holds_experts(groups[name]) for name in own):
        raise InputError("only the experts are to be quantized, but this model has no routed experts that can be")
    asked = IgnoreList([ignore] if isinstance(ignore, str) else ignore)
    wanted = {}
    for name, format in own.items():
        chosen = choice.over(format, is_expert=holds_experts(groups[name]))
        if chosen and not any(module in asked for module in groups[name]):
            wanted[name] = chosen
    doubted = {name: format for name, format in wanted.items() if not (trusts_storage and format == stored.get(name))}
    unfit = obstacles(specs, groups, doubted)
    turned = {format: oriented(format, specs) for format in set(doubted.values())}
    for name, format in doubted.items() if for_old_vllm else ():
        if reason := misfit_on_old_vllm(groups[name], turned[format]):
            unfit.setdefault(name, reason)
    formats = {name: turned.get(format, format) for name, format in wanted.items() if name not in unfit}
    if not formats and choice not in (Choice(), Choice(FP8), Choice(BF16)):
        reason = next(iter(unfit.values()), "all are on the ignore list")
        raise InputError(f"no layer of this model can be quantized as asked: {reason}")
    return layers._replace(formats=formats, is_for_old_vllm=for_old_vllm)


def is_master(spec: TensorSpec) -> bool:
    """Whether this is an FP32 matrix that is rounded for use. Engines may compute with vectors and routers in FP32."""
    is_matrix = len(spec.shape) > 1 and (spec.name.endswith(".weight") or experts_of(spec) is not None)
    return spec.format == FP32 and is_matrix and not ROUTER.search(module_of(spec))


def require_matches(entries: Iterable[str], specs: Sequence[TensorSpec]) -> None:
    """Raise for an `--ignore` that matches nothing, which is most likely a typing error."""
    modules = ["lm_head", *map(module_of, specs)]  # a tied head has no tensor
    for entry in entries:
        pattern = IgnoreList([entry])
        if not any(module in pattern for module in modules):
            example = modules[len(modules) // 2]
            raise InputError(f"--ignore {entry!r} matches no module of this model; their names are like {example}")
