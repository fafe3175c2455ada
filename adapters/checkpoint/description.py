"""Making the config and the other files of a folder that is written describe the tensors in it."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from fp8sync.adapters.models import families
from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.deepseek_v4 import FP8_EXPERTS, has_expert_dtype
from fp8sync.bridge.errors import InputError, some
from fp8sync.bridge.formats import TensorSpec

Settings = dict[str, Any]
TIED = "tie_word_embeddings"
# The language model's own, and not those of an MTP layer or a tower.
_EMBEDDING = re.compile(
    r"((model|language_model|text_model|thinker|transformer|decoder|backbone|gpt_neox)\.)*"
    r"(embed_tokens|word_embeddings|tok_embeddings|embeddings?|embed_in|embed|wte)\.weight"
)
_HEAD = re.compile(r"((model|language_model|thinker)\.)*(lm_head|embed_out|head|output)\.weight")
_OF_MTP = re.compile(r"num_nextn_predict_layers|num_mtp_\w+|mtp_\w+")
_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim", "num_hidden_layers",
    "num_attention_heads", "num_key_value_heads", "num_experts", "n_routed_experts", "max_position_embeddings",
)  # fmt: skip
_HALF_TYPES = ("bfloat16", "float16")


def embedding_of(specs: Sequence[TensorSpec]) -> TensorSpec | None:
    return _only(_EMBEDDING, specs)


def head_of(specs: Sequence[TensorSpec]) -> TensorSpec | None:
    return _only(_HEAD, specs)


def _only(pattern: re.Pattern[str], specs: Sequence[TensorSpec]) -> TensorSpec | None:
    found = [spec for spec in specs if len(spec.shape) == 2 and pattern.fullmatch(spec.name)]
    return found[0] if len(found) == 1 else None


def levels(config: Settings) -> Iterator[Settings]:
    """The config, and its language model's if that is nested."""
    yield config
    if isinstance(config.get("text_config"), dict):
        yield config["text_config"]


def stated(config: Settings, key: str) -> list[Any]:
    """The values that the config's levels give `key`."""
    return [level[key] for level in levels(config) if level.get(key) is not None]


def set_everywhere(config: Settings, key: str, value: object) -> None:
    for level in levels(config):
        level[key] = value


def _correct(config: Settings, key: str, value: object) -> None:
    """Change `key` wherever the config states it."""
    for level in levels(config):
        if level.get(key) is not None:
            level[key] = value


def set_dtype(config: Settings, dtype: str) -> None:
    """Name the type that the trainer computes in, which vLLM then serves in. FP32 may be only that of its masters."""
    if dtype in _HALF_TYPES:
        for key in ("dtype", "torch_dtype"):
            _correct(config, key, dtype)


def normalize_types(config: Settings) -> None:
    """Write a size of 128.0 as 128, and refuse text for a size or for the tie, as transformers would on loading."""
    for level in levels(config):
        reader = ModelConfig({key: level.get(key) for key in (*_SIZES, TIED)}, "config.json")
        reader.flag(TIED)
        for key in _SIZES:
            if isinstance(level.get(key), str | float):
                level[key] = reader.count(key, least=0)


def joined(own: Settings, base: Settings) -> Settings:
    """The trainer's config, with the base's settings for the parts that come from the base: MTP layers and towers.

    No other key is taken over, as an old spelling such as `rope_scaling` could overrule the trainer's new one.
    """
    if "model_type" not in own:  # no config of its own, only corrections
        return base | own
    if isinstance(base.get("text_config"), dict) and "text_config" not in own:  # it trains the text half
        text = {key: value for key, value in own.items() if key != "architectures"}
        shared = {key: own[key] for key in (TIED, "dtype", "vocab_size") if key in own and key in base}
        return base | shared | {"text_config": joined(text, base["text_config"])}
    config = dict(own)
    for key, value in base.items():
        if key == "text_config" and isinstance(value, dict) and isinstance(own[key], dict):
            config[key] = joined(own[key], value)
        elif (_OF_MTP.fullmatch(key) or key in ("vision_config", "audio_config")) and not own.get(key):
            config[key] = value
    return config


def fit(config: Settings, specs: Sequence[TensorSpec]) -> None:
    """Correct what the tensors' names and shapes tell for certain."""
    config.pop("transformers_weights", None)  # it names a file of the folder that the weights came from
    if has_expert_dtype(config):
        config |= FP8_EXPERTS
    embedding = embedding_of(specs)
    head = head_of(specs)
    if embedding and (head is None or head.shape[0] == embedding.shape[0]):
        _correct(config, "vocab_size", embedding.shape[0])


def require_fit(config: Settings, specs: Sequence[TensorSpec]) -> None:
    """Refuse a config that contradicts the tensors. vLLM serves a quantized model even if some of its weights lack."""
    if problems := [*_missing_head(config, specs), *_other_sizes(config, specs)]:
        raise InputError(f"config.json does not describe the weights: {some(problems, separator='; ')}")


def _missing_head(config: Settings, specs: Sequence[TensorSpec]) -> Iterator[str]:
    embedding = embedding_of(specs)
    ties = stated(config, TIED)
    if embedding is None or not ties or any(ties) or "ForCausalLM" not in str(config.get("architectures")):
        return
    if not any(len(spec.shape) == 2 and spec.shape[0] == embedding.shape[0] for spec in specs if spec != embedding):
        yield f"{TIED} is false, and there is no head. Set it, or name a base that has the head"


def _other_sizes(config: Settings, specs: Sequence[TensorSpec]) -> Iterator[str]:
    """Compare with the table of families, if the config is whole and of one of them."""
    try:
        model = families.describe(ModelConfig({**config, "quantization_config": None}))
    except InputError:
        return
    due = {spec.name: spec.shape for spec in model.specs}
    for spec in specs:
        if due.get(spec.name, spec.shape) != spec.shape:
            yield f"{spec.name} has the shape {list(spec.shape)}, and the config gives {list(due[spec.name])}"
    layers = {int(match[1]) for spec in specs if (match := _LAYER.match(spec.name))}
    with_mtp = model.layers + ModelConfig(config).count("num_nextn_predict_layers", default=0, least=0)
    if layers and not set(range(model.layers)) <= layers <= set(range(with_mtp)):
        yield f"there are {len(layers)} layers, up to number {max(layers)}, and num_hidden_layers is {model.layers}"
