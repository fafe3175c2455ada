"""A tiny transformers model of any architecture, with random weights: its default config, shrunk."""

import copy
from pathlib import Path

import torch

from tests.support import oracle
from tests.support.stack import published

LAYERS = 2

# Each size, and the names that configs have for it. No expert's matrix is square, so a missed transpose shows.
TEXT_SIZES = {
    LAYERS: ["num_hidden_layers", "num_layers", "n_layer"],
    256: [
        "hidden_size", "n_embd", "d_model", "word_embed_proj_dim", "q_lora_rank", "shared_intermediate_size",
        "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size",
    ],
    640: ["intermediate_size", "intermediate_size_mlp", "n_inner", "ffn_dim", "ffn_hidden_size"],
    384: ["moe_intermediate_size", "expert_ffn_hidden_size"],
    1024: ["vocab_size", "vocab_size_per_layer_input"],
    512: ["max_position_embeddings"],
    64: ["head_dim"],
    4: [
        "num_attention_heads", "n_head", "linear_num_value_heads", "linear_num_heads", "index_n_heads",
        "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts",
    ],
}  # fmt: skip
TEXT_COUNTS = {
    "num_key_value_heads": 2,
    "linear_num_key_heads": 2,
    "num_experts_per_tok": 2,
    "experts_per_token": 2,
    "top_k_experts": 2,
    "moe_k": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "moe_layer_end_index": 1,
    "num_nextn_predict_layers": 0,
    "mtp_num_hidden_layers": 0,
    "num_kv_shared_layers": 0,
}
TEXT = {key: size for size, keys in TEXT_SIZES.items() for key in keys} | TEXT_COUNTS
TOWER = {
    "depth": 2,
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 192,
    "projection_intermediate_size": 384,
    "out_hidden_size": TEXT["hidden_size"],
    "num_heads": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "position_embedding_size": 64,
}

_BIASED_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_ONE_CONVOLUTION = {"layer_types": ["conv", "full_attention"]}
_SECTIONED_ROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_interleaved": True}
_QWEN3_5 = {
    "head_dim": 128,
    "rope_parameters": _SECTIONED_ROPE | {"partial_rotary_factor": 0.25, "mrope_section": [6, 5, 5]},
}
_QWEN3_VL = {
    "head_dim": 128,
    "rope_parameters": _SECTIONED_ROPE | {"mrope_section": [24, 20, 20]},
    "vision_config": {"deepstack_visual_indexes": [0]},
}
_QWEN4 = _QWEN3_5 | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
_QWEN4 |= {"indexer_budget": 2048, "indexer_compress_ratio": 4, "output_gate_type": "sigmoid"}
_INKLING_TOWER = {"text_hidden_size": 256, "decoder_dmodel": 256}
_INKLING_VISION = {"patch_size": 4, "n_layers": 2, "n_channels": 3, "use_vision_norm": True}
_INKLING_VISION |= {"vision_encoder_type": "hmlp"}
_GEMMA4 = {"per_layer_config": {"1": {"head_dim": 128}}, "hidden_size_per_layer_input": 128}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 384}

# What vLLM reads from published configs and the defaults lack, and sizes that must agree with the shrunk ones.
ADDITIONS = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "mup_enabled": False, "n_group": 1, "topk_group": 1},
    "deepseek_v3": _BIASED_ROUTER,
    "deepseek_v32": _BIASED_ROUTER,
    "deepseek_v4": {
        "topk_method": "noaux_tc",
        "head_dim": 512,
        "num_key_value_heads": 1,
        "o_groups": 2,
        "o_lora_rank": 128,
    },
    "falcon": {"ffn_hidden_size": 4 * TEXT["hidden_size"]},
    "gemma3n_text": {"intermediate_size": 640},
    "gemma4": _GEMMA4 | _GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0, "vision_config": {"standardize": True}},
    "gemma4_text": _GEMMA4,
    "glm4_moe": {"head_dim": 128},
    "glm4_moe_lite": _BIASED_ROUTER | {"first_k_dense_replace": 1},
    "glm5_next": _BIASED_ROUTER | {"mhc": True, "mla_use_nope": True, "indexer_rope_interleave": True},
    "glm_moe_dsa": _BIASED_ROUTER,
    "granitemoehybrid": {"mamba_n_heads": 8, "mamba_d_head": 64, "layer_types": ["mamba", "attention"]},
    "hunyuan_v1_dense": {"head_dim": 64},
    "hunyuan_v1_moe": {"head_dim": 64},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 384, "route_norm": True, "qk_norm": True},
    "inkling_mm_model": {
        **dict.fromkeys(("use_embed_norm", "use_gate_bias", "use_global_scale", "norm_after_topk"), True),
        "q_bias": False,
        "o_bias": False,
        "gate_activation": "sigmoid",
        "final_logit_softcapping": None,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 2,
        "head_dim": 128,
        "local_layer_ids": [0],
        "mlp_layer_types": ["dense", "sparse"],
        "vision_config": _INKLING_TOWER | _INKLING_VISION,
        "audio_config": _INKLING_TOWER | {"audio_mode": "dmel", "use_audio_norm": True, "mel_vocab_size": 16},
    },
    "kimi_linear": {
        "linear_attn_config": {
            "kda_layers": [1],
            "full_attn_layers": [2],
            "head_dim": 128,
            "num_heads": 4,
            "short_conv_kernel_size": 4,
        },
        "mla_use_nope": True,
        "first_k_dense_replace": 1,
        "num_experts_per_token": 2,
    },
    "laguna": {"num_attention_heads_per_layer": [4, 4]},
    "lfm2": _ONE_CONVOLUTION | {"block_dim": 256, "conv_dim": 256},
    "lfm2_moe": _ONE_CONVOLUTION | {"num_dense_layers": 1},
    "longcat_flash": {
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
        "zero_expert_type": "identity",
        "zero_expert_num": 4,
        "moe_topk": 2,
        "moe_intermediate_size": 384,
    },
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "mimo_v2_flash": {
        **_BIASED_ROUTER,
        "hybrid_layer_pattern": [0, 1],
        "moe_layer_freq": [0, 1],
        "layernorm_epsilon": 1e-5,
        "head_dim": 192,
        "swa_head_dim": 192,
        "swa_v_head_dim": 128,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "sliding_window_size": 128,
        "add_swa_attention_sink_bias": True,
        "partial_rotary_factor": 0.334,
    },
    # vLLM reads `rotary_dim`, and transformers only the factor.
    "minimax_m2": {
        "rotary_dim": 32,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5},
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
    },
    "nemotron": {"num_key_value_heads": 2},
    "olmo_hybrid": {"num_key_value_heads": 4, "linear_num_key_heads": 4, "linear_allow_neg_eigval": False},
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL | {"norm_topk_prob": True},
    "qwen4_exp": _QWEN4 | {"vision_config": {"deepstack_visual_indexes": []}},
    "qwen4_exp_text": _QWEN4,
    "zamba2": {
        "attention_hidden_size": 512,
        "attention_head_dim": 128,
        "kv_channels": 64,
        "num_query_groups": 4,
        "num_key_value_heads": 4,
        "mamba_headdim": 64,
        "hybrid_layer_ids": [1],
        "use_shared_attention_adapter": True,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type, **changes):
    """The contents of a config.json. `changes` go to the text model; `vision_config={...}` updates the tower's."""
    from transformers import AutoConfig

    changes = copy.deepcopy(ADDITIONS.get(model_type, {}) | changes)
    layers = changes.get("num_hidden_layers", LAYERS)
    default = AutoConfig.for_model(model_type)
    config = _public(default.to_dict())
    text = config.get("text_config") or config
    _shorten_lists(text, getattr(default.get_text_config(), "num_hidden_layers", None), layers)
    _shrink(text, TEXT)
    if "kv_lora_rank" in text:  # latent attention has no grouped heads
        text["num_key_value_heads"] = text["num_attention_heads"]
    for key in ("vision_config", "audio_config"):
        if key in changes and not config.get(key):  # a tower that the default leaves out
            config[key] = _public(default.sub_configs[key]().to_dict())
        if config.get(key):
            _shrink(config[key], TOWER)
            config[key].update(changes.pop(key, {}))
    _renumber_tokens(config)
    _renumber_tokens(text)
    text.update(changes)
    if "tie_word_embeddings" in changes:
        config["tie_word_embeddings"] = changes["tie_word_embeddings"]
    return config | {"model_type": model_type, "architectures": [class_name(model_type)]}


def class_name(model_type):
    """The class that generates text: the whole vision-language model, where the type has a text config inside."""
    from transformers import CONFIG_MAPPING
    from transformers.models.auto import modeling_auto

    multimodal = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if model_type in multimodal and "text_config" in CONFIG_MAPPING[model_type].sub_configs:
        return multimodal[model_type]
    return modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]


def build(config):
    """A BF16 model from the contents of a config.json, on the default device."""
    import transformers

    settings = copy.deepcopy(config)
    parsed = transformers.AutoConfig.for_model(settings.pop("model_type"), **settings)
    return getattr(transformers, config["architectures"][0])._from_config(parsed, dtype=torch.bfloat16)


def write(folder, model_type, seed=0, **changes):
    """Saves a tiny model with random weights in `folder`, and returns the model."""
    model = build(tiny_config(model_type, **changes))
    randomize(model, seed)
    model.save_pretrained(folder)
    published.rewrite(Path(folder, "model.safetensors"), model.config)
    return model


def load(folder):
    """The model in `folder`, as a trainer gets it from `from_pretrained`."""
    import transformers

    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model, loading = getattr(transformers, name).from_pretrained(folder, dtype=torch.bfloat16, output_loading_info=True)
    assert not loading["missing_keys"], loading
    return model


def randomize(model, seed):
    """New values in every floating-point parameter and persistent buffer, with another magnitude in each block."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if tensor.dim() >= 2:
            columns = tensor.shape[-1]
            tensor.copy_(oracle.blocky(tensor.numel() // columns, columns, generator).view(tensor.shape))
        else:  # multiples of 1/64 stay exact when a zero-centred norm loses or gains 1
            tensor.copy_(1 + torch.randint(-8, 9, tensor.shape, generator=generator) / 64)
        if name.endswith("balancing_biases"):  # transformers sets ZAYA's last one whenever it loads the model
            tensor[-1] = -1


def _public(config):
    return {key: value for key, value in config.items() if not key.startswith("_")}


def _shrink(config, sizes):
    """Sets those of `sizes` that the config has. One that is off or zero stays so."""
    for key, size in sizes.items():
        if type(config.get(key)) is int and config[key] > 0:
            config[key] = size


def _shorten_lists(config, depth, layers):
    """Cuts each list that has an entry for every layer, so that its first two kinds of layer take turns."""
    for key, entries in config.items():
        if isinstance(entries, list) and entries and len(entries) == depth:
            other = next((entry for entry in entries if entry != entries[0]), entries[0])
            config[key] = [other if layer % 2 else entries[0] for layer in range(layers)]


def _renumber_tokens(config):
    """Gives each special token a number of its own inside the tiny vocabulary."""
    keys = [key for key in sorted(config) if key.endswith(("_token_id", "_token_index")) and config[key] is not None]
    for number, key in enumerate(keys, start=1):
        config[key] = 0 if key == "pad_token_id" else number
