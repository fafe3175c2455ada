"""Whether the trainer's config and the engine's describe one model. Shapes alone do not tell."""

import copy
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from fp8sync.bridge.errors import RefusedError, some

# Keys that do not change what the served model computes. Any other key counts, so that a new one is not missed.
_IRRELEVANT = re.compile(
    r"^_|^(architectures|auto_map|transformers_version|(torch_)?dtype|(quantization|compression)_config|use_cache"
    r"|return_dict|output_\w+|id2label|label2id|problem_type|num_labels|tokenizer_class|task_specific_params"
    r"|tie_word_embeddings"  # the tensors themselves are compared
    r"|(bos|eos|pad|sep|unk|decoder_start)_token_id|\w*(dropout|pdrop|layerdrop|jitter)\w*|\w*init\w*_(range|std)"
    r"|\w*(aux|z)_loss\w*|seq_aux|gradient_checkpointing|pretraining_tp|ep_size|chunk_size_feed_forward"
    r"|num_nextn_predict_layers|\w*mtp\w*|attn_implementation|name_or_path|transformers_weights|unsloth\w*)$"
)
# Engines often run with a longer or shorter context than the trainer.
_CONTEXT = re.compile(r"(^|\.)(\w*max_position_embeddings|n_positions|(max_)?seq\w*_len(gth)?|model_max_length)$")
_ROPE_SCALING = re.compile(r"(^|\.)rope_(scaling|parameters)\.(?!.*(theta|partial_rotary_factor|mrope))")
_MISSING = object()


def compare(trainer_json: bytes, engine: Any, accepted: Collection[str]) -> list[str]:
    """Raises RefusedError if the configs differ in a key that matters and is not `accepted`. Returns notes."""
    trainer, engine = _comparable(json.loads(trainer_json, object_hook=_special_float), engine)
    refused, noted = [], []
    for key, ours, theirs in _differences(trainer, engine.to_dict(), ""):
        last = key.rpartition(".")[2]
        line = f"{key} is {_show(ours)} in the trainer and {_show(theirs)} in the engine"
        if key in accepted or last in accepted or _CONTEXT.search(key) or _ROPE_SCALING.search(key):
            noted.append(line)
        else:
            refused.append(line)
    if refused:
        raise RefusedError(
            "the two configs describe different models:\n  " + some(refused, separator="\n  ") + "\n"
            "Start the engine from the trainer's config.json, or name those keys in the bridge's accept_config"
        )
    return [f"the configs differ: {some(noted, separator='; ')}"] if noted else []


def _special_float(value: dict[str, Any]) -> Any:
    """transformers writes infinity as an object."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _comparable(raw: dict[str, Any], engine: Any) -> tuple[Mapping[str, Any], Any]:
    """The trainer's config with the defaults and spellings of the engine's class, and the part to compare it with.

    Either side may be just the text half of a vision-language model.
    """
    if "text_config" not in raw:
        engine = engine.get_text_config()
    elif engine.get_text_config() is engine:
        raw = raw["text_config"]
    if raw.get("model_type", engine.model_type) != engine.model_type:
        return raw, engine
    try:
        return type(engine).from_dict(copy.deepcopy(raw)).to_dict(), engine
    except Exception as error:
        raise RefusedError(f"the engine cannot read the trainer's config: {error}") from None


def _differences(trainer: Mapping[str, Any], engine: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any, Any]]:
    """A key that one side lacks is not its class's, and is passed over. Rope settings are compared in full."""
    for key in dict.fromkeys([*trainer, *engine]):
        ours, theirs = trainer.get(key, _MISSING), engine.get(key, _MISSING)
        if _IRRELEVANT.search(str(key)) or (_MISSING in (ours, theirs) and "rope" not in prefix):
            continue
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from _differences(ours, theirs, f"{prefix}{key}.")
        elif _show(ours) != _show(theirs) and ours != theirs:
            yield f"{prefix}{key}", ours, theirs


def _show(value: Any) -> str:
    return "null" if value is _MISSING else json.dumps(value, default=str)
