"""Real optimizer steps in Megatron, into `vllm serve` with CUDA graphs on."""

import json
import os

import pytest
import torch

from fp8sync.adapters.megatron import MegatronSource
from fp8sync.adapters.models.quantization import quantization_config
from fp8sync.adapters.vllm import VllmServer
from fp8sync.bridge import Bridge
from tests.support import oracle
from tests.support.commands import fp8sync
from tests.support.stack import quantized, tiny
from tests.support.stack.engines import CUTLASS, Server, assert_same_ranks, cold_loads, served_tensors
from tests.support.stack.processes import GPU, Ranks, alone
from tests.support.stack.trainer import Trainer

DEEPGEMM_TOLERANCE = 0.05  # in log-probability: its cold load may re-encode blocks


def decoded(tensors):
    """A checkpoint's tensors, with each FP8 weight dequantized and its scales gone."""
    scaled = {name for name in tensors if name + "_scale_inv" in tensors}
    values = {name: oracle.dequantize(tensors[name], tensors[name + "_scale_inv"]) for name in scaled}
    return values | {name: t for name, t in tensors.items() if name not in scaled and not name.endswith("_scale_inv")}


def train_and_sync(folder, servers, settings, options, steps=3, reference="export"):
    """Train and sync. After each step, compare each server's bytes with the trainer's export, and save that.

    Returns what each server held and said after each step, the last report, and the source's ignore list.
    """
    trainer = Trainer(folder / "bf16", **settings)
    source = MegatronSource(trainer.model, trainer.bridge)
    ignored = quantization_config(source)["ignored_layers"]
    first = os.environ["RANK"] == "0"
    seen = []
    addresses = [server.ready().inspect("addresses") for server in servers]
    with Bridge(source, [VllmServer(server.url) for server in servers], timeout=120, **options) as bridge:
        for step in range(steps):
            trainer.step()
            report = bridge.sync()
            exported = trainer.export() if reference == "export" else oracle.quantize_all(trainer.export("bf16"))
            if not first:
                continue
            assert not report.failed
            assert [server.inspect("addresses") for server in servers] == addresses
            view = decoded if reference == "values" else dict
            for server in servers:
                oracle.assert_same(view(served_tensors(server, folder / "bf16")), view(exported))
            tiny.save(folder / str(step), folder / "bf16", exported)
            seen.append([(server.inspect("bits"), server.generate()) for server in servers])
    return seen, report, ignored


def assert_equal_to_cold_loads(folder, seen, **changes):
    """After each step, the first server held and said what a cold load of that step does, and no two steps agree."""
    colds = cold_loads([folder / str(step) for step in range(len(seen))], **CUTLASS, **changes)
    for (bits, output), (cold_bits, cold_output) in zip((step[0] for step in seen), colds, strict=True):
        assert_same_ranks(bits, cold_bits)
        assert output == cold_output
    assert len({str(step[0]) for step in seen}) == len(seen)


def config_of(folder, *ignore):
    return fp8sync("config", folder / "bf16", *(f"--ignore={name}" for name in ignore)).json()


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_three_steps_equal_the_export_and_a_cold_load(tmp_path, family):
    """On CUTLASS and Triton, and on DeepGEMM.

    From a dummy start, each step's bytes arrive with that step's scales, less their padding, and no address changes.
    """
    tiny.write(tmp_path / "bf16", family)
    deep = {"moe_backend": "deep_gemm"} if family == "qwen3_moe" and GPU else {}
    config = config_of(tmp_path)
    with Server(tmp_path / "bf16", config, **CUTLASS) as plain, Server(tmp_path / "bf16", config, **deep) as default:
        seen, report, _ = alone(train_and_sync, tmp_path, [plain, default], {}, {})
        kernels = plain.inspect("kernels") + default.inspect("kernels")
    print("MEASURED", family, kernels, report, report.engines[0].links)
    assert report.exact
    assert not any(engine.notes for engine in report.engines)
    if GPU:
        assert "Cutlass" in str(kernels[0])
        assert "DeepGemm" in str(kernels[1])
        assert report.engines[0].links == ("cuda_ipc",)
    assert_equal_to_cold_loads(tmp_path, seen)
    colds = cold_loads([tmp_path / str(step) for step in range(3)], **deep)
    for (_, on_deepgemm), cold in zip(seen, colds, strict=True):
        _, (tokens, logprobs) = on_deepgemm
        _, (cold_tokens, cold_logprobs) = cold
        gap = max(abs(a - b) for a, b in zip(logprobs, cold_logprobs, strict=True))
        print("MEASURED DeepGEMM against its cold load:", family, gap)
        assert tokens == cold_tokens
        assert gap <= DEEPGEMM_TOLERANCE


@pytest.mark.parametrize(
    "settings",
    [{"tp": 2, "ep": 2, "etp": 1}, {"pp": 2}, {"ddp": {"overlap_param_gather": True, "overlap_grad_reduce": True}}],
    ids=["tp2-ep2", "pp2", "dp2-overlap"],
)
def test_two_trainer_ranks_over_nccl(tmp_path, settings):
    """`sync()` comes straight after `optimizer.step()`. With an overlapped gather, both halves must still be new."""
    tiny.write(tmp_path / "bf16", "qwen3_moe")
    options = {"link": "nccl" if GPU else "tcp", "staging_bytes": 1 << 20}
    with Server(tmp_path / "bf16", config_of(tmp_path), **CUTLASS) as server:
        seen, report, _ = Ranks(2, train_and_sync, tmp_path, [server], settings, options, 2).results()[0]
    print("MEASURED", settings, report, report.bytes_by_rank)
    assert report.exact
    assert report.engines[0].links == (options["link"],)
    assert max(report.bytes_by_rank) <= 1.2 * sum(report.bytes_by_rank) / 2
    assert_equal_to_cold_loads(tmp_path, seen)


def test_first_and_last_layers_in_bf16_arrive_exactly_beside_the_fp8_ones(tmp_path):
    tiny.write(tmp_path / "bf16", "qwen3_moe", num_hidden_layers=3)
    config = config_of(tmp_path, "model.layers.0", "model.layers.2")
    with Server(tmp_path / "bf16", config, **CUTLASS) as server:
        seen, report, ignored = alone(train_and_sync, tmp_path, [server], {"first_last_layers_bf16": True}, {}, 1)
    assert report.exact
    assert not report.engines[0].notes
    assert sorted(ignored) == sorted(config["ignored_layers"])
    assert_equal_to_cold_loads(tmp_path, seen)


def test_bf16_parameters_are_quantized_at_the_source(tmp_path):
    tensors = tiny.write(tmp_path / "bf16", "qwen3")
    with Server(tmp_path / "bf16", config_of(tmp_path), **CUTLASS) as server:
        seen, report, _ = alone(train_and_sync, tmp_path, [server], {"fp8": False}, {}, 1, "bytes")
    assert report.converted == {name: "quantized" for name in tensors if "_proj" in name}
    assert report.bytes_sent == sum(tensor.nbytes for tensor in oracle.quantize_all(tensors).values())
    assert_equal_to_cold_loads(tmp_path, seen)


def test_heads_of_64_are_regridded_on_request(tmp_path):
    """K and V share a block in the trainer.

    Megatron-Bridge cannot export this model in FP8, so the reference is its BF16 export, quantized.
    """
    tensors = tiny.write(tmp_path / "bf16", "qwen3", **tiny.HEAD_64)
    with Server(tmp_path / "bf16", config_of(tmp_path), **CUTLASS) as server:
        seen, report, _ = alone(train_and_sync, tmp_path, [server], {}, {"regrid": True}, 1, "values")
    print("MEASURED largest changes", json.dumps(report.engines[0].max_errors))
    assert report.converted == {name: "re-gridded" for name in tensors if "k_proj" in name or "v_proj" in name}
    assert seen[0][0][1] == cold_loads([tmp_path / "0"], **CUTLASS)[0][1]


def _train_per_tensor(folder, server, config):
    """After each step, save the trainer's bytes as a checkpoint. Returns what the server then held and said."""
    if GPU:
        trainer = Trainer(folder / "bf16", fp8_recipe="tensorwise")
    else:
        trainer = Trainer(folder / "bf16", fp8=False)
        trainer.store_as("fp8-tensor")
    source = MegatronSource(trainer.model, trainer.bridge)
    seen = []
    with Bridge(source, [VllmServer(server.ready().url)], timeout=120) as bridge:
        for step in range(3):
            trainer.step()
            report = bridge.sync()
            assert report.exact and report.verified
            tensors = {name: tensor.to("cpu", copy=True) for name, tensor in source}
            quantized.save(folder / str(step), folder / "bf16", tensors, config)
            for name in [name for name in tensors if name.endswith("_proj.weight")]:
                tensors[name] = (tensors[name].float() * tensors.pop(f"{name}_scale")).bfloat16()
            if GPU:  # for this export Transformer Engine dequantizes, in a kernel
                oracle.assert_same(tensors, trainer.export("bf16"))
            seen.append([(server.inspect("bits"), server.generate())])
    return seen


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_three_steps_with_per_tensor_parameters_equal_the_export_and_a_cold_load(tmp_path, family):
    tiny.write(tmp_path / "bf16", family)
    config = fp8sync("config", tmp_path / "bf16", "--format=fp8-tensor").json()
    with Server(tmp_path / "bf16", config, all_formats=True, **CUTLASS) as server:
        seen = alone(_train_per_tensor, tmp_path, server, config)
    assert_equal_to_cold_loads(tmp_path, seen, all_formats=True)


def _masters(folder, tensors):
    trainer = Trainer(folder, lr=0.0)
    master = trainer.model[0].module.module.decoder.layers[0].mlp.linear_fc2.weight.main_param
    assert torch.equal(master.cpu(), tensors["model.layers.0.mlp.down_proj.weight"].float().flatten())
    trainer.step()
    oracle.assert_same(dict(MegatronSource(trainer.model, trainer.bridge)), oracle.quantize_all(tensors))


def test_masters_start_from_the_unquantized_checkpoint(tmp_path):
    alone(_masters, tmp_path, tiny.write(tmp_path, "qwen3"))
