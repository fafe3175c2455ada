"""Whether the trainer's config and the engine's describe one model. Shapes alone do not tell."""

import copy
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from fp8sync.bridge.errors import RefusedError, some

# Keys that do not change what the served model computes. Any other key counts, so that a new one is not missed.
_IRRELEVANT = re.compile(
    r"^_|^(architectures|auto_map|transformers_version|(torch_|head_)?dtype|(quantization|compression)_config|use_cache"
    r"|return_dict|id2label|label2id|problem_type|num_labels|tokenizer_class|task_specific_params"
    r"|output_(attentions|hidden_states|router_logits|past|scores)|ignore_keys\w*"
    r"|tie_word_embeddings|expert_dtype"  # the tensors themselves are compared
    r"|(bos|eos|pad|sep|unk|decoder_start)_token_id|\w*(dropout|pdrop|layerdrop|jitter)\w*|\w*init\w*_(range|std)"
    r"|\w*(aux|z)_loss\w*|seq_aux|gradient_checkpointing|pretraining_tp|ep_size|chunk_size_feed_forward"
    r"|num_nextn_predict_layers|\w*mtp\w*|attn_implementation|name_or_path|transformers_weights|unsloth\w*)$"
)
# Engines often run with a longer or shorter context than the trainer.
_CONTEXT_LENGTH = re.compile(r"(^|\.)(max_position_embeddings|n_positions|(max_)?seq\w*_len(gth)?|model_max_length)$")
# Models read these even if their config's class does not declare them.
_READ_IF_PRESENT = re.compile(
    r"(\b|_)m?rope|rotary|original_max_position|sliding_window|attention_chunk|chunk_attention|is_causal|softcap"
    r"|multiplier|(logit|emb\w*|attention)_scale|scaling_factor|norm_topk_prob|swiglu_limit"
)
_MISSING = object()


class EngineConfig:
    """`live` is the engine's config object, which it made from the config.json `raw` and the user's `overrides`."""

    def __init__(self, live: Any, raw: Mapping[str, Any] | None, overrides: object) -> None:
        self._live = live
        self._as_started = _as_started(raw, overrides or {})
        self._overridden = set(_keys(overrides)) if isinstance(overrides, dict) else set()

    def compare(self, trainer_json: bytes, accepted: Collection[str]) -> list[str]:
        """Raises RefusedError if the configs differ in a key that matters and is not `accepted`. Returns notes."""
        raw = json.loads(trainer_json, object_hook=_special_float)
        # Either side may be just the text half of a vision-language model.
        live = self._live if "text_config" in raw else self._live.get_text_config()
        trainer = _read_as(live, raw)
        engine = live.to_dict()
        differences = [found for found in _differences(trainer, engine) if self._counts(*found)]
        if differences and self._as_started:  # an engine edits some keys, as it would in the trainer's config
            keys = {key for key, _, _ in _differences(trainer, _read_as(live, self._as_started))}
            differences = [found for found in differences if any(found[0].startswith(key) for key in keys)]
        length_is_free = not (_rotates_by_length(trainer) or _rotates_by_length(engine))
        refused, noted = [], []
        for key, ours, theirs in differences:
            line = f"{key} is {_show(ours)} in the trainer and {_show(theirs)} in the engine"
            if _is_accepted(key, accepted) or (length_is_free and _CONTEXT_LENGTH.search(key)):
                noted.append(line)
            else:
                refused.append(line)
        if refused:
            raise RefusedError(
                "the two configs describe different models:\n  " + some(refused, separator="\n  ") + "\n"
                "Start the engine from the trainer's config.json, or name those keys in the bridge's accept_config"
            )
        return [f"the configs differ: {some(noted, separator='; ')}"] if noted else []

    def _counts(self, key: str, ours: Any, theirs: Any) -> bool:
        """A key that one side lacks is unknown to the class. It counts if models read it, or the user set it."""
        is_on_both_sides = ours is not _MISSING and theirs is not _MISSING
        return is_on_both_sides or bool(_READ_IF_PRESENT.search(key)) or key.rpartition(".")[2] in self._overridden


def _keys(settings: Mapping[str, Any]) -> Iterator[str]:
    """The keys of a config and of its nested configs."""
    for key, value in settings.items():
        if not isinstance(value, dict):
            yield key
        elif not _IRRELEVANT.search(key):
            yield from _keys(value)


def _is_accepted(key: str, accepted: Collection[str]) -> bool:
    """Whether the key or a part of its path is named. `rope_scaling` is the older name of `rope_parameters`."""
    parts = key.split(".")
    if "rope_parameters" in parts and not re.search("theta|partial_rotary_factor", parts[-1]):
        parts.append("rope_scaling")
    return key in accepted or any(part in accepted for part in parts)


def _rotates_by_length(settings: Mapping[str, Any]) -> bool:
    """Whether the config has a kind of rope scaling that derives its angles from the context length."""
    kind = settings.get("rope_type")
    if kind in ("dynamic", "longrope") or (kind == "yarn" and not settings.get("factor")):
        return True
    return any(_rotates_by_length(value) for value in settings.values() if isinstance(value, dict))


def _as_started(raw: Mapping[str, Any] | None, overrides: object) -> dict[str, Any] | None:
    """The engine's config.json with its overrides. None if those are a function, or there is no such file."""
    if raw is None or not isinstance(overrides, Mapping):
        return None
    return _merged(json.loads(json.dumps(raw), object_hook=_special_float), overrides)


def _merged(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An override of a nested config replaces only the keys that it names."""
    merged = config | dict(overrides)
    for key, value in overrides.items():
        if key.endswith("_config") and isinstance(value, dict) and isinstance(config.get(key), dict):
            merged[key] = _merged(config[key], value)
    return merged


def _special_float(value: dict[str, Any]) -> Any:
    """transformers writes infinity as an object."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _read_as(engine: Any, raw: dict[str, Any]) -> Mapping[str, Any]:
    """A config.json with the defaults and spellings of the class of `engine`, if it is of that kind."""
    if engine.get_text_config() is engine:
        raw = raw.get("text_config", raw)
    if raw.get("model_type", engine.model_type) != engine.model_type:
        return raw
    try:
        return dict(type(engine).from_dict(copy.deepcopy(raw)).to_dict())
    except Exception as error:
        raise RefusedError(f"the engine cannot read the trainer's config: {error}") from None


def _differences(
    trainer: Mapping[str, Any], engine: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    """Each relevant key whose values differ, with the two. A missing value equals null."""
    for key in dict.fromkeys([*trainer, *engine]):
        ours, theirs = trainer.get(key, _MISSING), engine.get(key, _MISSING)
        repeats_rope_type = key == "type" and "rope_type" in trainer and "rope_type" in engine
        if _IRRELEVANT.search(str(key)) or repeats_rope_type:
            continue
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from _differences(ours, theirs, f"{prefix}{key}.")
        elif _show(ours) != _show(theirs) and ours != theirs:
            yield f"{prefix}{key}", ours, theirs


def _show(value: Any) -> str:
    return "null" if value is _MISSING else json.dumps(value, default=str)
