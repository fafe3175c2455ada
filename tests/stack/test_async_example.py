"""examples/async_grpo.py, with real servers that follow a store."""

import os

from tests.support.commands import fp8sync
from tests.support.stack import engines, tiny
from tests.support.stack.processes import alone


def _run(folder):
    from examples import async_grpo

    os.environ.update(PYTHONPATH=engines.path_with_stand_ins(folder / "site"), OMP_NUM_THREADS="1")
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="1")
    return async_grpo.train(folder, 12, engines.as_flags(engines.settings(max_num_seqs=8)))


def test_two_replicas_follow_the_store_and_one_is_restarted(tmp_path):
    history = alone(_run, tmp_path)
    print("MEASURED", history)
    assert {"first", "restarted"} <= {row["replica"] for row in history}
    for row in history:
        assert row["step"] - 4 <= min(row["versions"]) and max(row["versions"]) <= row["step"]
        assert row["off_policy"] < 1e-5 or row["versions"] != [row["step"]]
    assert any(row["off_policy"] > 1e-3 for row in history)


def test_a_step_that_the_store_lacks_is_named_before_the_server_starts(tmp_path):
    tiny.write(tmp_path, "qwen3")
    assert "has no step 3" in fp8sync("serve", tmp_path, "--follow", tmp_path / "store", "--step", 3, status=2).err
    assert "needs --follow" in fp8sync("serve", tmp_path, "--step", 3, status=2).err
