"""`fp8sync bench --format`, on a model so small that a thread can be its rollout process."""

import contextlib
import json
import queue
import threading

import pytest

from fp8sync.adapters.models import shapes
from fp8sync.bridge import InputError
from fp8sync.bridge.threads import background
from fp8sync.cli import bench, bench_model

EXPERT_VALUES = 2 * 3 * 128 * 128
ATTENTION_VALUES = 4 * 128 * 128


@pytest.fixture(autouse=True)
def tiny_model(monkeypatch):
    tiny = shapes.shape("qwen3_moe", 128, (1, 1, 128), 128, 1, 128, **shapes.experts(128, 2, 1))
    monkeypatch.setitem(shapes.SHAPES, "tiny", tiny)

    @contextlib.contextmanager
    def child(module, *arguments):
        offered, done = queue.Queue(), threading.Event()
        monkeypatch.setattr(bench_model, "answer", lambda **questions: offered.put(questions) or done.wait())
        serving = background(bench_model._serve, *arguments)
        try:
            questions = offered.get(timeout=60)
            yield lambda question: questions[question]()
        finally:
            done.set()
            serving.result()

    monkeypatch.setattr(bench, "child", child)


@pytest.mark.parametrize(
    ("format", "only", "bits"),
    [
        ("fp8-tensor", None, 8),
        ("fp8-channel", None, 8.25),
        ("mxfp8", None, 8.25),
        ("nvfp4", "experts", 4.5),
        ("mxfp4", None, 4.25),
    ],
)
def test_each_format_is_timed_as_it_is_from_bf16_and_through_bf16(format, only, bits, capsys):
    bench.bench("tiny", "cpu", repeats=1, as_json=True, format=format, only=only)
    result = json.loads(capsys.readouterr().out)
    assert (result["format"], result["only"], result["verify"]) == (format, only, True)
    assert result["values"] == EXPERT_VALUES + (0 if only else ATTENTION_VALUES)
    saved = result["values"] * (16 - bits) / 8
    assert result["bf16_bytes"] - result["fp8_bytes"] == pytest.approx(saved, abs=40)  # but for tensors' scales
    assert result["at_source_bytes"] == result["fp8_bytes"]
    assert min(result[f"{route}_seconds"] for route in ("fp8", "at_source", "bf16", "floor")) > 0


def test_the_table_names_the_format(capsys):
    bench.bench("tiny", "cpu", repeats=1, format="nvfp4")
    out = capsys.readouterr().out
    assert "direct nvfp4" in out and "quantized at source" in out and "BF16 round trip" in out


def test_a_model_with_nothing_to_quantize_is_refused():
    with pytest.raises(InputError, match="small-dense has no layer that would be quantized"):
        bench.bench("small-dense", "cpu", only="experts")
