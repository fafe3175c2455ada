"""Whether a folder's config may tie the head to the embedding. Where it does, vLLM ignores the stored head."""

import json
from pathlib import Path

from fp8sync.adapters.checkpoint.description import TIED, Settings, embedding_of, head_of, set_everywhere, stated
from fp8sync.adapters.checkpoint.folder import CONFIG
from fp8sync.adapters.checkpoint.writer import Blueprint
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import TensorSpec
from fp8sync.bridge.heartbeat import Pulse

# vLLM computes their logits with the embedding, whatever the config says.
_ALWAYS_TIED = {
    "cohere", "cohere2", "cohere2_moe", "cohere_compass", "gemma", "gemma2", "gemma3n", "gemma3n_text", "mpt", "zamba2"
}  # fmt: skip
_CHUNK_BYTES = 32 << 20


def settle_tie(folder: Path, blueprint: Blueprint, pulse: Pulse) -> None:
    """Once the tensors are written: untie a head that differs from the embedding, or refuse it if vLLM cannot."""
    embedding = embedding_of(blueprint.specs)
    head = head_of(blueprint.specs)
    if embedding is None or head is None:
        return
    config: Settings = json.loads((folder / CONFIG).read_bytes())
    always_tied = _ALWAYS_TIED.intersection(map(str, stated(config, "model_type")))
    ties = stated(config, TIED)
    if ties and not any(ties) and not always_tied:
        return
    if not _are_equal(folder, blueprint, embedding, head, pulse):
        if always_tied:
            raise InputError(
                f"{head.name} differs from {embedding.name}, and vLLM always ties the two in {min(always_tied)}: "
                "tie them in the trainer"
            )
        set_everywhere(config, TIED, False)
    elif always_tied:
        set_everywhere(config, TIED, True)
    (folder / CONFIG).write_text(json.dumps(config, indent=2))


def _are_equal(folder: Path, blueprint: Blueprint, one: TensorSpec, other: TensorSpec, pulse: Pulse) -> bool:
    if (one.shape, one.format) != (other.shape, other.format):
        return False
    with blueprint.open_at(folder, one.name) as first, blueprint.open_at(folder, other.name) as second:
        size = one.file_tensors[0].nbytes
        for start in range(0, size, _CHUNK_BYTES):
            count = min(_CHUNK_BYTES, size - start)
            if first.read(count) != second.read(count):
                return False
            pulse()
    return True
