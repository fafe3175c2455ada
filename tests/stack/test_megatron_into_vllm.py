"""Sparse attention and stacked experts, from Megatron into a dummy engine, against vLLM's own loader."""

import json

import pytest
import torch

from fp8sync.adapters.megatron import MegatronSource
from fp8sync.adapters.vllm import VllmLLM
from fp8sync.bridge import Bridge
from tests.stack import megatron_zoo, zoo
from tests.support.stack.processes import alone


def _save_reference(folder, path):
    zoo.allow_on_cpu()
    torch.save(zoo.load_reference(folder), path)


def _sync(folder, reference):
    from megatron.core import parallel_state

    zoo.allow_on_cpu()
    _, quantization, _ = zoo.run_config(folder)
    engine = zoo.start_engine(folder, json.loads(quantization))
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)  # in the engine's process group
    trainer = megatron_zoo.load(folder, fp8=lambda name: ".experts." in name)
    with Bridge(MegatronSource(trainer.model, trainer.bridge), [VllmLLM(engine.llm)]) as bridge:
        report = bridge.sync()
    return report, zoo.differences(zoo.model_of(engine), torch.load(reference))


@pytest.mark.newest_megatron
@pytest.mark.parametrize("model_type", ["glm_moe_dsa", "qwen3_vl_moe"])
def test_fp8_experts_and_bf16_weights_are_written_in_place(tmp_path, model_type):
    folder = tmp_path / "model"
    reference = tmp_path / "reference.pt"
    megatron_zoo.write(folder, model_type)
    alone(_save_reference, folder, reference)
    report, wrong = alone(_sync, folder, reference)
    assert wrong == []
    assert not report.left_out
    assert not any("reload" in note for note in report.engines[0].notes)
