"""The shapes of well-known models, from their public configs, and small ones for quick runs."""

from typing import Any

from fp8sync.adapters.models.config import ModelConfig
from fp8sync.bridge.errors import InputError

_ARCHITECTURES = {
    "llama": "Llama",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "qwen3_next": "Qwen3Next",
    "glm4_moe": "Glm4Moe",
    "deepseek_v3": "DeepseekV3",
}


def shape(
    family: str, hidden: int, heads: tuple[int, int, int], mlp: int, layers: int, vocabulary: int, **more: Any
) -> dict[str, Any]:
    """A config. `heads` are the attention heads, the key-value heads and their size."""
    return {
        "architectures": [f"{_ARCHITECTURES[family]}ForCausalLM"],
        "model_type": family,
        "dtype": "bfloat16",
        "hidden_size": hidden,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
        "tie_word_embeddings": False,
        "max_position_embeddings": 4096,
        **more,
    }


def experts(width: int, count: int, active: int, key: str = "num_experts") -> dict[str, Any]:
    return {"moe_intermediate_size": width, key: count, "num_experts_per_tok": active, "norm_topk_prob": True}


_TIED: dict[str, Any] = {"tie_word_embeddings": True}
_SHARED: dict[str, Any] = {"n_shared_experts": 1, "first_k_dense_replace": 3}
SHAPES = {
    "small-dense": shape("qwen3", 1024, (8, 4, 128), 3072, 8, 4096),
    "small-moe": shape("qwen3_moe", 256, (4, 2, 128), 512, 16, 4096, **experts(128, 256, 8)),
    "smollm2-135m": shape("llama", 576, (9, 3, 64), 1536, 30, 49152, **_TIED),
    "qwen3-0.6b": shape("qwen3", 1024, (16, 8, 128), 3072, 28, 151936, **_TIED),
    "llama-3.2-1b": shape("llama", 2048, (32, 8, 64), 8192, 16, 128256, **_TIED),
    "qwen3-8b": shape("qwen3", 4096, (32, 8, 128), 12288, 36, 151936),
    "llama-3.1-8b": shape("llama", 4096, (32, 8, 128), 14336, 32, 128256),
    "qwen3-30b-a3b": shape("qwen3_moe", 2048, (32, 4, 128), 6144, 48, 151936, **experts(768, 128, 8)),
    "qwen3-next-80b": shape(
        "qwen3_next", 2048, (16, 2, 256), 5120, 48, 151936, **experts(512, 512, 10),
        shared_expert_intermediate_size=512, linear_num_key_heads=16, linear_num_value_heads=32,
        linear_key_head_dim=128, linear_value_head_dim=128, linear_conv_kernel_dim=4,
    ),
    "qwen3-235b-a22b": shape("qwen3_moe", 4096, (64, 4, 128), 12288, 94, 151936, **experts(1536, 128, 8)),
    "glm-4.7": shape(
        "glm4_moe", 5120, (96, 8, 128), 12288, 92, 151552, **experts(1536, 160, 8, "n_routed_experts"), **_SHARED,
        attention_bias=True, use_qk_norm=True,
    ),
    "deepseek-v3": shape(
        "deepseek_v3", 7168, (128, 128, 64), 18432, 61, 129280, **experts(2048, 256, 8, "n_routed_experts"), **_SHARED,
        q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
    ),
}  # fmt: skip


def named(name: str) -> ModelConfig:
    if name.lower() not in SHAPES:
        raise InputError(f"unknown shape {name!r}; the known ones are {', '.join(SHAPES)}")
    return ModelConfig(SHAPES[name.lower()], name)
