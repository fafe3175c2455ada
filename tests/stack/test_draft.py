"""An MTP draft, wherever the versions of vLLM's model runner keep it."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fp8sync.adapters.tensors import TensorSource
from fp8sync.adapters.vllm import VllmLLM, engine_settings
from fp8sync.bridge import Bridge
from tests.support.stack import cpu_vllm, tiny
from tests.support.stack.engines import InProcess
from tests.support.stack.processes import GPU, alone


def _load_draft(runner):
    from vllm.config import SpeculativeConfig, set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    config = runner.vllm_config
    config.speculative_config = SpeculativeConfig(
        method="mtp",
        num_speculative_tokens=1,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )
    with set_current_vllm_config(config):
        draft = get_model(vllm_config=config, model_config=config.speculative_config.draft_model_config)
    draft.model.embed_tokens = runner.model.model.embed_tokens
    draft.model.layers["2"].shared_head.head = runner.model.lm_head
    return draft


def _sync_with_a_draft(folder):
    """vLLM's runner for the CPU does not speculate, so the draft is added just before the plug-in starts."""
    from fp8sync.adapters.vllm.worker import plugin

    cpu_vllm.skip_forward_passes()
    tensors = tiny.write(folder, "glm4_moe", num_nextn_predict_layers=1)
    make_sink, drafts = plugin.VllmSink, []

    def sink_with_a_draft(model, config, device, runner):
        drafts.append(draft := _load_draft(runner))
        if cpu_vllm.is_024():
            runner.drafter = SimpleNamespace(model=draft)
        else:
            runner.get_draft_model = lambda: draft
        return make_sink(model, config, device, runner)

    with mock.patch.object(plugin, "VllmSink", sink_with_a_draft):
        engine = InProcess(folder, **engine_settings(folder))
    report = Bridge(TensorSource(tensors), [VllmLLM(engine.llm)]).sync()
    layer = drafts[0].model.layers["2"]
    for name in ("enorm", "hnorm"):
        assert torch.equal(getattr(layer, name).weight, tensors[f"model.layers.2.{name}.weight"])
    assert not report.left_out


@pytest.mark.oldest_versions
@pytest.mark.skipif(GPU, reason="it stands in for a runner that speculates")
def test_an_mtp_draft_gets_the_trainers_layer(tmp_path):
    alone(_sync_with_a_draft, tmp_path)
