"""verl's real workers, on the versions that it pins. After each update, every engine is held against verl's export."""

import json
import re

import pytest

from tests.support.stack import rl
from tests.support.stack.format_syncs import rarely
from tests.support.stack.verl_environment import ON_A_CPU, with_verl


def run(folder, ranks, modes, *overrides, converted="quantized", family="qwen3", **environment):
    rl.write_model(folder, family)
    output = with_verl(
        "-m", "tests.support.stack.verl_run", folder, ranks, modes, *overrides, **ON_A_CPU, **environment
    )
    results = json.loads((folder / "results.json").read_text())
    assert list(results) == modes.split(",")
    for mode, updates in results.items():
        assert len({update["bytes"] for update in updates}) == 3, "the weights did not change"
        for update in updates:
            assert update["verified"]
            assert update["engines"] == (ranks if mode == "colocated" else 1)
            assert set(update["converted"]) - {"cast"} == {converted}
            assert mode == "colocated" or update["metrics"]["fp8sync/step"] == update["step"]
    assert "Attempted to load weight" not in output


def test_fsdp2_colocated_and_separate_into_engines_that_loaded_the_checkpoint(tmp_path):
    settings = "timeout:300,format:fp8-block,ignore:[lm_head],accept_config:[use_cache]"
    options = f"rollout.checkpoint_engine.engine_kwargs.fp8sync={{{settings}}}"
    overrides = "actor.strategy=fsdp2", "actor.fsdp_config.param_offload=True", "rollout.load_format=auto"
    run(tmp_path, 1, "colocated,separate", *overrides, options)
    assert (tmp_path / "host").read_text() == "127.0.0.1", "a run with no secret left loopback"


MEGATRON = ("actor.strategy=megatron", "actor.megatron.forward_only=True")


@pytest.mark.parametrize("modes", ["colocated", rarely("colocated,separate")])
def test_megatron_with_a_secret_and_as_the_older_trainer_does(tmp_path, modes):
    environment = {"AS_THE_OLDER_TRAINER": "1", "FP8SYNC_SECRET": "the secret of this test"}
    run(tmp_path, 1, modes, *MEGATRON, **environment)
    assert (tmp_path / "host").read_text() == "127.0.0.2", "the bridge does not listen on the address of Ray's node"


def test_a_servers_settings_follow_the_load_format_and_leave_room_for_lora_on_a_quantized_base(tmp_path):
    rl.write_model(tmp_path / "bf16")
    rl.write_quantized_model(tmp_path / "fp8")
    rl.write_model(tmp_path / "moe", "qwen3_moe")
    with_verl("-m", "tests.support.stack.verl_settings", tmp_path, **ON_A_CPU)


@pytest.mark.exhaustive
def test_two_fsdp1_ranks_with_a_replica_on_each(tmp_path):
    run(tmp_path, 2, "colocated", "actor.strategy=fsdp")


@pytest.mark.exhaustive
def test_two_fsdp2_ranks_with_lora_into_a_separate_replica(tmp_path):
    run(tmp_path, 2, "separate", "actor.strategy=fsdp2", "model.lora_rank=4", "model.lora_alpha=8", converted="merged")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "options", "pattern", "spelling"),
    [
        ("qwen3_moe", "format:nvfp4,only:experts", "experts", "nvfp4 compressed"),
        ("qwen3", "format:mxfp8", "proj", "mxfp8 compressed"),
        ("qwen3_moe", "format:mxfp4", "proj", "mxfp4"),
        ("qwen3_moe", "format:fp8-tensor", "proj", "fp8-tensor"),
        ("qwen3_moe", "format:fp8-channel", "proj", "fp8-channel"),
    ],
)
def test_another_format_equals_a_cold_load_after_each_update(tmp_path, family, options, pattern, spelling):
    overrides = "actor.strategy=fsdp2", f"rollout.checkpoint_engine.engine_kwargs.fp8sync={{{options}}}"
    run(tmp_path, 1, "colocated,separate", *overrides, family=family, ALL_FORMATS="1")
    with_verl("-m", "tests.support.stack.verl_cold_loads", tmp_path, pattern, spelling)


def test_another_version_of_verl_is_refused_only_by_those_who_choose_fp8sync():
    program = """
import importlib.metadata, pytest
real = importlib.metadata.version
importlib.metadata.version = lambda name: "0.10.0" if name == "verl" else real(name)
from verl.checkpoint_engine import CheckpointEngineRegistry
from fp8sync.bridge import InputError
CheckpointEngineRegistry.new("naive", bucket_size=1)
with pytest.raises(InputError, match="tested with verl 0.9.1, and 0.10.0 is installed"):
    CheckpointEngineRegistry.new("fp8sync", bucket_size=1)
"""
    with_verl("-c", program)


@pytest.mark.exhaustive
@pytest.mark.parametrize("overrides", [[], ["trainer.use_v1=False", "actor_rollout_ref.rollout.load_format=auto"]])
def test_the_example_trains_through_verls_own_main(tmp_path, overrides):
    rl.write_model(tmp_path)
    output = with_verl("-m", "tests.support.stack.verl_example", tmp_path, *overrides, **ON_A_CPU)
    gaps = [float(gap) for gap in re.findall(r"rollout_corr/k3_kl:(?:np\.\w+\()?([-\d.e]+)", output)]
    print("MEASURED KL between trainer and rollout by step:", gaps)
    assert len(gaps) == 3 and max(gaps) < 0.02  # an engine that had missed a step would be far off
