import torch, pytest
from tests.stack.test_vllm import *
from tests.stack import cpu_vllm


def go(folder):
    cpu_vllm.skip_forward_passes()
    e = InProcess(folder / "b", {})

    def add(w):
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.models.deepseek_mtp import DeepSeekMTP
        from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
        from vllm.utils.torch_utils import set_default_torch_dtype
        from types import SimpleNamespace as N
        import copy

        c = w.vllm_config
        s = w.weight_transfer_engine._sink
        assert s._runner is w.model_runner
        c.speculative_config = N(
            method="mtp",
            draft_model_config=c.model_config,
            num_speculative_tokens=1,
            parallel_drafting=False,
            draft_lm_head_quantization=None,
        )
        with set_current_vllm_config(c), set_default_torch_dtype(torch.bfloat16):
            d = initialize_model(c, model_class=DeepSeekMTP)
            process_weights_after_loading(d, c.model_config, torch.device("cpu"))
        d.model.embed_tokens = w.get_model().model.embed_tokens
        for l in d.model.layers.values():
            l.shared_head.head = w.get_model().lm_head
        w.model_runner.get_draft_model = lambda: d

    e.llm.collective_rpc(add)
    with Bridge(CheckpointSource(folder / "b"), [VllmLLM(e.llm)]) as b:
        r = b.sync()
    assert not r.left_out and not r.engines[0].notes, r


@pytest.mark.stack
def test_d(tmp_path):
    two_versions(tmp_path, "deepseek_v3", num_nextn_predict_layers=1)
    alone(go, tmp_path)
