"""The names under which vLLM looks for a layer on a config's lists, where they are not the checkpoint's."""

import re
from collections.abc import Callable, Collection

_Rule = tuple[str, str | Callable[[re.Match[str]], str]]  # a pattern, and its replacement

# Mostly vLLM translates the lists into its own names; these it does not.
_IN_ANY_MODEL: list[_Rule] = [
    (r"\.block_sparse_moe\.experts$", ".mlp.experts"),  # MiniMax-M2
    (r"\.mamba\.", ".mixer."),  # Granite's hybrids
    (r"\.linear_attn\.(?=[ab]_proj$)", ".linear_attn.in_proj_ba."),  # Olmo-Hybrid
    (r"\.linear_attn\.o_proj$", ".linear_attn.out_proj"),
    (r"vision_tower\.(encoder|head)\.", r"vision_tower.vision_model.\1."),  # SigLIP and CLIP
    (r"^h\.", "transformer.h."),  # the published GPT-2 and BLOOM
    (r"^model\.(?=language_model\.model\.)", ""),  # ShieldGemma 2
    (r"(visual\.blocks\.\d+\.attn)\.q$", r"\1.qkv"),  # Qwen2.5-Omni
]


class Aliases:
    """For one model, which is known by the names of its `layers`."""

    def __init__(self, layers: Collection[str]) -> None:
        rules = [*_IN_ANY_MODEL, *_rules_of_family(layers)]
        self._rules = [(re.compile(pattern), replacement) for pattern, replacement in rules]

    def of(self, name: str) -> list[str]:
        return [pattern.sub(replacement, name) for pattern, replacement in self._rules if pattern.search(name)]


def _rules_of_family(layers: Collection[str]) -> list[_Rule]:
    """The rules that would be wrong or idle in other families."""
    if "model.layers.0.mamba.out_proj" in layers and "model.layers.0.self_attn.o_proj" in layers:  # Falcon-H1
        depth = sum(name.endswith(".mamba.out_proj") for name in layers)
        return [
            (r"\.self_attn\.", "."),
            (r"^model\.layers\.(\d+)\.mamba\.", lambda match: f"model.{depth + int(match[1])}.mixer."),
        ]
    if hybrids := sum(name.endswith(".mamba_decoder.mamba.out_proj") for name in layers):  # Zamba2
        return [
            (r"^model\.layers\.(\d+)\.(mamba_decoder\.)?mamba\.", lambda match: f"{hybrids + int(match[1])}.mixer."),
            (r"^model\.layers\.(\d+)\.(?=linear$)", lambda match: f"{hybrids + int(match[1])}."),
            (r"\.layers\.\d+\.shared_transformer(\.self_attn)?", ""),
        ]
    if "multi_modal_projector.linear" in layers:  # PaliGemma
        return [(r"^language_model\.(?=model\.)", "")]
    if "language_projection" in layers:  # BLIP-2
        return [(r"^vision_model(?=\.)", "")]
    if "model.visual.downsample" in layers:  # GLM-OCR
        return [(r"\.attn\.qkv$", ".attn.qkv_proj")]
    if any(name.endswith(".altup_projections.0") for name in layers):  # Gemma 3n
        return [(r"\.(?=per_layer_model_projection|altup_projections)", ".self_decoder.")]
    return []
