"""Engines that live in the trainer's own ranks, as colocated frameworks start them."""

import os

import pytest
import torch.distributed as dist

from fp8sync.adapters.tensors import TensorSource
from fp8sync.adapters.vllm import VllmLLM
from fp8sync.bridge import Bridge, InputError
from tests.support.stack.engines import InProcess, cold_loads
from tests.support.stack.processes import Ranks
from tests.support.stack.versions import config_for, tensors_of, two_versions


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    two_versions(folder, "qwen3_moe")
    return folder


def _sync_twice(folder, sizes):
    """On each rank. Returns the engines' names, and what this rank's worker then holds and answers."""
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", os.environ["RENDEZVOUS"], rank=rank, world_size=2)
    engine = InProcess(
        folder / "bf16", config_for(folder / "a"), distributed_executor_backend="external_launcher", **sizes
    )
    engine.inspect("poison")
    # Each rank has half of the layers, so every worker needs both.
    names = [name for name in tensors_of(folder / "a") if ("layers.1." in name) == (rank == 1)]
    live = {name: tensors_of(folder / "a")[name] for name in names}
    source = TensorSource(live, group=dist.group.WORLD)
    handle = VllmLLM(engine.llm)
    if handle.parts > 1:
        with pytest.raises(InputError, match="has 2 ranks, but 1 were given"):
            Bridge(source, [handle] if rank == 0 else []).sync()
    with Bridge(source, [handle]) as bridge:
        bridge.sync()
        engine.generate()
        live.update({name: tensor for name, tensor in tensors_of(folder / "b").items() if name in names})
        report = bridge.sync()
    assert report.exact and not report.failed and report.version == 2
    output = engine.generate()
    assert engine.cached_tokens == 0
    (bits,) = engine.inspect("bits")
    return [each.name for each in report.engines], bits, output


def test_an_llm_on_each_of_two_ranks_equals_a_cold_load(folder):
    [([cold_bits], cold_output)] = cold_loads([folder / "b"])
    for names, bits, output in Ranks(2, _sync_twice, folder, {}).results():
        assert len(set(names)) == 2
        assert bits == cold_bits
        assert output == cold_output


def test_one_llm_across_two_ranks_equals_a_cold_load(folder):
    sizes = {"tensor_parallel_size": 2}
    [(cold_bits, cold_output)] = cold_loads([folder / "b"], **sizes)
    for rank, (names, bits, output) in enumerate(Ranks(2, _sync_twice, folder, sizes).results()):
        assert names == ["LLM on ranks 0 to 1"]
        assert bits == cold_bits[rank]
        assert output == cold_output
