"""The benchmarks' runner still runs, on a tiny shape. Its figures mean nothing here."""

import json
import subprocess
import sys

import pytest

from tests.support.snippets import ROOT


@pytest.mark.exhaustive
def test_the_scenes_run_and_verify_on_a_tiny_model(tmp_path):
    scenes, out = ["first", "idle", "offload", "lora", "masters-moved", "masters-pinned"], tmp_path / "scenes.json"
    command = ["benchmarks.scenes", "--shape=tiny-moe", "--repeats=2", f"--out={out}", "--scenes", *scenes]
    subprocess.run([sys.executable, "-m", *command], cwd=ROOT, check=True)
    (run,) = json.loads(out.read_text())
    assert all(run["rows"][scene]["verified"] for scene in scenes)
    assert run["ratios"].keys() == set(scenes)
