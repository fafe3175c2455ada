"""Writing a list of unquantized modules so that vLLM finds each of its layers on it, and no other."""

import re
from collections.abc import Iterable, Mapping

from fp8sync.adapters.models.aliases import Aliases
from fp8sync.adapters.models.fusion import FUSED, Group, holds_experts, lacks_a_gate
from fp8sync.adapters.models.obstacles import TOWER


def exclusion_list(
    method: str, plain: Mapping[str, Group], quantized: Mapping[str, Group], more: Iterable[str] = ()
) -> list[str]:
    """The list for the `plain` groups and `more` modules, as vLLM's class for this `quant_method` matches it."""
    # Some models with experts, such as Qwen3-MoE, tell vLLM too late or never what their fused layers are made of.
    by_parts = method == "fp8" and not any(map(holds_experts, [*plain.values(), *quantized.values()]))
    aliases = Aliases({*plain, *quantized})
    names = [each for name, group in plain.items() for each in _names_of(name, group, aliases, by_parts=by_parts)]
    if "lm_head" not in quantized:
        names.append("lm_head")  # a tied head has no tensor
    names = list(dict.fromkeys([*names, *more]))
    if method == "compressed-tensors":
        # vLLM 0.24 asks for a gate that such experts do not have, and translates no pattern into its own names.
        names += [
            f"{name}.0.gate_proj" for name, group in plain.items() if holds_experts(group) and lacks_a_gate(group)
        ]
        return names + [below(name) for name in names if name.endswith(".experts")]
    if method in ("modelopt", "mxfp8"):
        # These match any part of a name, so `mlp.gate` would exclude `mlp.gate_up_proj`. A glob must match it all.
        layers = "\n".join(each for name, group in quantized.items() for each in (name, next(iter(group))))
        return [f"{name[:-1]}[{name[-1]}]" if name and name in layers else name for name in names]
    return names


def below(experts: str) -> str:
    """compressed-tensors looks experts up by names that vLLM makes up for the first one's projections."""
    return f"re:^{re.escape(experts)}\\."


def _names_of(fused: str, group: Group, aliases: Aliases, *, by_parts: bool) -> list[str]:
    """The group's modules, and the other names under which vLLM may look for them."""
    names = list(group)
    last = fused.rpartition(".")[2]
    is_complete = last in ("qkv_proj", "gate_up_proj") and len(group) == len(FUSED[last])
    # vLLM finds a dense language model's two commonest fused layers by their parts, and others only by their own names.
    if not (by_parts and is_complete) or TOWER.search(fused):
        names.append(fused)
    return names + [alias for name in names for alias in aliases.of(name)]
