"""Checkpoints in their makers' layout. transformers loads those, but saves a new model in one that vLLM cannot load."""

import re

import torch
from safetensors.torch import load_file, save_file

# By model type, what leads from the names that transformers saves to the published ones.
_RENAMINGS = {
    "deepseek_v4": {
        r"^model\.": "",
        "^embed_tokens": "embed",
        r"^hc_head\.hc": "hc_head",
        r"\.attn\.norm\.": ".attn.kv_norm.",
    },
    "gemma3": {r"vision_tower\.": "vision_tower.vision_model."},
    "hy_v4": {
        r"hc_pre\.(?=hc_head\.)": "",
        r"hc_pre\.(hc_attn_layer|hc_mlp_layer)": r"\1.hc_pre",
        r"(?<!self_attn\.)linear_gate": "gate_proj",
    },
    "kimi_linear": {r"(?<=layers\.0\.)block_sparse_moe": "mlp"},
    "nemotron_h": {r"\.embedding\.": ".embeddings."},  # transformers 5.9 saves the singular
    "olmo_hybrid": {
        r"(?<=\.)attention_layer_norm": "input_layernorm",
        "feedforward_layer_norm": "post_attention_layernorm",
    },
}


def _transpose_experts(tensors, config):
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        tensors[name] = tensors[name].transpose(1, 2)


def _cut_convolutions_by_their_heads(tensors, config):
    """transformers saves three equal parts."""
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    names = [f"model.layers.0.linear_attn.{part}_conv1d.weight" for part in "qkv"]
    parts = torch.cat([tensors[name] for name in names]).tensor_split([keys, 2 * keys])
    tensors.update(zip(names, parts, strict=True))


_RESHAPINGS = {"qwen3_vl_moe": _transpose_experts, "olmo_hybrid": _cut_convolutions_by_their_heads}


def rewrite(path, config):
    """Bring the file that transformers has saved for this model into the published layout."""
    if config.model_type not in _RENAMINGS | _RESHAPINGS:
        return
    tensors = {}
    for name, tensor in load_file(path).items():
        for pattern, replacement in _RENAMINGS.get(config.model_type, {}).items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    if reshape := _RESHAPINGS.get(config.model_type):
        reshape(tensors, config)
    path.unlink()  # the tensors are mapped from it
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, {"format": "pt"})
