"""Syncs in the middle of a streaming request. The oracle is a checksum of the live weights at each forward pass."""

import json

import requests

from fp8sync.adapters.tensors import TensorSource
from fp8sync.adapters.vllm import VllmServer
from fp8sync.bridge import Bridge
from tests.support.stack.engines import PROMPT
from tests.support.stack.gpu_weights import Weights

TOKENS = 100
IN_FLIGHT = ["keep", "continue", "wait", "abort"]


def _stream(server):
    """Yields each event's one choice."""
    body = {"prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "stream": True}
    body |= {"return_token_ids": True, "return_weight_versions": True}
    answer = requests.post(f"{server.url}/v1/completions", json=body, stream=True, timeout=120)
    lines = (line for line in answer.iter_lines(None) if line.startswith(b"data: {"))
    return (json.loads(line.removeprefix(b"data: "))["choices"][0] for line in lines)


def assert_spans_match_the_weights(server, folder, in_flight, pause="bridge"):
    """With `pause="caller"`, nobody pauses the engine at all."""
    weights = Weights(folder)
    labels = {}  # by checksum
    with Bridge(TensorSource(weights), [VllmServer(server.url)], in_flight=in_flight, pause=pause) as bridge:
        for name, step in ("b", 41), ("a", 40):
            weights.become(name)
            assert bridge.sync(step=step).weight_version == step
            assert requests.get(f"{server.url}/weight_info", timeout=60).json() == {"weight_version": str(step)}
            labels[server.inspect("checksum")[0][0]] = str(step)
        server.inspect("record_slowly", "0.04")
        stream, choices = _stream(server), []
        for name, step in ("b", 41), ("a", 40):
            choices += [choice for _, choice in zip(range(5), stream, strict=False)]
            weights.become(name)
            bridge.sync(step=step)
        choices += stream
    (passes,) = server.inspect("passes")

    tokens = sum(len(choice["token_ids"] or ()) for choice in choices)
    spans = choices[-1]["weight_versions"]
    labelled = [span["version"] for span in spans for _ in range(span["start"], span["end"])]
    made_by = [labels[checksum] for _, checksum, _ in passes]
    print("MEASURED", in_flight, pause, spans, len(passes), "passes")
    assert (tokens < TOKENS) == (in_flight == "abort") and len(labelled) == tokens
    assert [span["version"] for span in spans] == (["40"] if in_flight in ("wait", "abort") else ["40", "41", "40"])
    # Each pass makes one token, also one that computes the history again. An abort may drop the last.
    assert labelled == made_by[:tokens] and (in_flight == "abort" or len(made_by) == tokens)
