"""SGLang with CUDA graphs, overlapped scheduling and its own kernels. Run it once for each release."""

import pytest

from fp8sync import Bridge, MegatronSource
from tests.support import oracle
from tests.support.stack import tiny
from tests.support.stack.engines import served_tensors
from tests.support.stack.format_syncs import Versions
from tests.support.stack.processes import alone
from tests.support.stack.sglang_engines import (
    ADMIN,
    FOR_MLA,
    MTP,
    Server,
    a_b_a,
    cold_loads,
    equals_cold_loads,
    release,
)
from tests.support.stack.sglang_requests import sync_during_a_request
from tests.support.stack.versions import two_versions

pytestmark = pytest.mark.sglang


def _sleep(server):
    server.post("/release_memory_occupation")
    server.post("/resume_memory_occupation")
    assert "sleep discarded" in server.get("/ready").json()["reason"]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "deepseek_v3"])
def test_a_b_a_equals_cold_loads_also_after_a_sleep(tmp_path, family):
    two_versions(tmp_path, family, **FOR_MLA if family == "deepseek_v3" else {})
    with cold_loads(tmp_path, generate=True) as results:
        with Server(tmp_path / "bf16", enable_memory_saver=True, **ADMIN) as server:
            colds = results()
            report = a_b_a(server, tmp_path, colds)
            print("MEASURED", report, report.engines[0].links, report.engines[0].notes)
            assert report.verified
            a_b_a(server, tmp_path, colds, lambda: _sleep(server))
            for in_flight in ("keep", "continue", "wait", "abort") if family == "qwen3" else ():
                sync_during_a_request(server, tmp_path, in_flight)


def test_an_mtp_draft_equals_a_cold_load(tmp_path):
    changes = FOR_MLA | {"num_nextn_predict_layers": 1, "hidden_size": 512}  # its kernel needs a multiple of 256
    two_versions(tmp_path, "deepseek_v3", lambda name: "eh_proj" in name, **changes)
    assert equals_cold_loads(tmp_path, generate=False, **MTP).verified


@pytest.mark.parametrize("format", ["fp8-tensor", "fp8-channel"])
def test_the_other_scalings_equal_a_cold_load(tmp_path, format):
    Versions.of(tmp_path, format, mlp_only_layers=[], attention_bias=False)
    report = equals_cold_loads(tmp_path, generate=True, serve={"format": format})
    print("MEASURED", report, report.engines[0].notes)


@pytest.mark.parametrize(("format", "family"), [("nvfp4", "qwen3_moe"), ("mxfp4", "qwen3")])
def test_fp4_in_marlins_layout_equals_a_cold_load(tmp_path, format, family):
    """It generates nothing, because SGLang takes many minutes to compile Marlin's multiplications."""
    if release().startswith("0."):
        pytest.skip("SGLang serves it on Hopper from 1.0 on")
    changes = {"mlp_only_layers": [], "attention_bias": False} if family == "qwen3_moe" else {}
    Versions.of(tmp_path, {"nvfp4": "nvfp4 compressed"}.get(format, format), family, **changes)
    report = equals_cold_loads(tmp_path, generate=False, serve={"format": format}, disable_decode_cuda_graph=True)
    assert (report.verified, report.engines[0].notes) == (True, ())


def _train_and_sync(folder, server):
    from tests.support.stack.trainer import Trainer

    trainer = Trainer(folder)
    outputs = set()
    with Bridge(MegatronSource(trainer.model, trainer.bridge), [server.ready().handle()], timeout=120) as bridge:
        for _ in range(3):
            trainer.step()
            report = bridge.sync()
            assert report.exact and report.verified
            oracle.assert_same(served_tensors(server, folder), trainer.export())
            outputs.add(str(server.generate()))
    assert len(outputs) == 3


def test_megatrons_fp8_parameters_arrive_exactly_through_three_steps(tmp_path):
    tiny.write(tmp_path, "qwen3_moe")
    server = Server(tmp_path)
    try:
        alone(_train_and_sync, tmp_path, server)
    finally:
        server.__exit__()
