"""TRL's real trainers with `install()`. After each sync, the engine is held against the weights that TRL would send."""

import contextlib
import functools
import itertools
import os
import shutil
import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

from fp8sync.adapters import trl as integration
from fp8sync.adapters.torch import ModuleSource
from fp8sync.adapters.vllm import VllmLLM, engine_settings
from fp8sync.bridge import Bridge, InputError, SyncError
from tests.support import oracle
from tests.support.commands import free_port
from tests.support.stack import cpu_formats, engines, rl
from tests.support.stack.processes import Ranks, alone

STEPS = 3
CPU_ENGINE = {
    key: value
    for key, value in engines.settings().items()
    if key in ("enforce_eager", "block_size", "kv_cache_memory_bytes", "compilation_config", "worker_extension_cls")
}
TRAINING = {
    "max_steps": STEPS,
    "per_device_train_batch_size": 4,
    "num_generations": 4,
    "max_completion_length": 6,
    "learning_rate": 1e-3,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
}
FSDP2 = {"wrapper": "FSDPModule", "fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}
FSDP1 = {
    "wrapper": "FullyShardedDataParallel",
    "fsdp": True,
    "fsdp_config": {"version": 1, "cpu_ram_efficient_loading": False, "sync_module_states": False},
}
ZERO3 = {
    "wrapper": "DeepSpeedEngine",
    "deepspeed": {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 1 << 20},
    },
}
LORA = {"r": 4, "lora_alpha": 64, "target_modules": "all-linear"}


def reward(completion_ids, **_):
    return [sum(tokens) / 1000 for tokens in completion_ids]


def _allow_on_the_cpu():
    """accelerate takes FSDP only on a GPU, and vLLM its sleep mode. On a CPU, that sleep discards nothing."""
    from accelerate.state import AcceleratorState, DistributedType, PartialState
    from torch.distributed.device_mesh import init_device_mesh
    from vllm.platforms.cpu import CpuPlatform

    start = AcceleratorState.__init__

    def with_fsdp(state, *arguments, fsdp_plugin=None, **keywords):
        start(state, *arguments, **keywords)
        if fsdp_plugin:
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            state.device = PartialState().device = torch.device("cpu")  # FSDP1 takes `cpu:0` for another device

    def mesh():
        return init_device_mesh("cpu", (dist.get_world_size(),))

    AcceleratorState.__init__ = with_fsdp
    mock.patch("torch.distributed.fsdp._fully_shard._fully_shard._init_default_mesh", mesh).start()
    CpuPlatform.is_sleep_mode_available = lambda _: True
    if deepspeed := sys.modules.get("deepspeed"):  # a fresh install has none
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first


def _attention_without_a_gpu(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """Stands in for the FlashAttention kernel of async GRPO. Tensors are [tokens, heads, size]."""
    outputs = []
    for asking, asked in zip(itertools.pairwise(cu_seqlens_q), itertools.pairwise(cu_seqlens_k), strict=True):
        heads_first = [each.movedim(0, 1) for each in (query[slice(*asking)], key[slice(*asked)], value[slice(*asked)])]
        seen = torch.arange(asked[0] - asked[1], 0) <= torch.arange(asking[0] - asking[1], 0)[:, None]
        attend = torch.nn.functional.scaled_dot_product_attention
        outputs.append(attend(*heads_first, seen, scale=softmax_scale, enable_gqa=True).movedim(0, 1))
    return torch.cat(outputs)


def _make_trainer(folder, kind, settings, lora, **more):
    import trl
    from datasets import Dataset
    from peft import LoraConfig

    prompts = [[{"role": "user", "content": f"w{10 + number} w{40 + number}"}] for number in range(16)]
    if kind == "AsyncGRPO":
        from trl.trainer import async_grpo_trainer

        async_grpo_trainer._flash_attn = lambda: types.SimpleNamespace(flash_attn_varlen_func=_attention_without_a_gpu)
        async_grpo_trainer.get_peak_flops_per_device = lambda *_: None
    else:
        settings = {"use_vllm": True, "vllm_max_model_length": 128, "vllm_gpu_memory_utilization": 0.05} | settings
    arguments = getattr(trl, f"{kind}Config")(str(folder / "out"), **TRAINING | settings)
    more |= {"peft_config": LoraConfig(**LORA if lora is True else LORA | lora)} if lora else {}
    dataset = Dataset.from_dict({"prompt": prompts})
    return getattr(trl, f"{kind}Trainer")(str(folder), reward, args=arguments, train_dataset=dataset, **more)


def _weights_by_trl(trainer):
    """Collective. TRL's own gather and merge."""
    if isinstance(trainer.model, FullyShardedDataParallel):  # TRL would miss the outermost wrapper's weights
        with FullyShardedDataParallel.summon_full_params(trainer.model):
            return {name: tensor.detach().clone() for name, tensor in trainer.model.named_parameters()}
    if hasattr(trainer, "vllm_generation"):
        return {name: tensor.detach().clone() for name, tensor in trainer.vllm_generation._iter_named_params()}
    return dict(integration._stock[type(trainer), "_streaming_iter"](trainer))


def _train(folder, kind, settings, lora, server, wrapper):
    """On each rank. Returns a fingerprint of the engine after each sync, and the log."""
    os.environ.update(HF_HUB_OFFLINE="1", VLLM_ENABLE_V1_MULTIPROCESSING="0", DS_ACCELERATOR="cpu")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size))
    dist.init_process_group("gloo", os.environ["RENDEZVOUS"], rank=rank, world_size=size)
    _allow_on_the_cpu()
    own = folder / f"rank-{rank}"
    own.mkdir()
    shutil.copy(folder / "config.json", own)
    integration.install(engine=CPU_ENGINE, timeout=120)
    trainer = _make_trainer(folder, kind, settings, lora)
    sync, bridges, seen = Bridge.sync, set(), []

    def sync_and_check(bridge, **keywords):
        report = sync(bridge, **keywords)
        bridges.add(bridge)
        assert bridge.options.in_flight == ("continue" if kind == "AsyncGRPO" else "keep")
        assert not any("acts as" in note for engine in report.engines for note in engine.notes)
        due = rl.due_from(_weights_by_trl(trainer))
        if server is None:
            _assert_holds(trainer.vllm_generation.llm, due, own, settings.get("vllm_tensor_parallel_size", 1))
        elif rank == 0:
            oracle.assert_same(engines.served_tensors(server, own), due)
        assert set(report.converted.values()) - {"cast"} == {"merged" if lora else "quantized"}
        sent_by_all = len(report.bytes_by_rank) == size and min(report.bytes_by_rank) > 0
        assert sent_by_all, report.bytes_by_rank
        seen.append(rl.fingerprint(due))
        return report

    with mock.patch.object(Bridge, "sync", sync_and_check):
        trainer.train()
    assert wrapper is None or wrapper in [kind.__name__ for kind in type(trainer.model_wrapped).__mro__]
    (bridge,) = bridges
    with pytest.raises(InputError, match="closed"):
        bridge.sync()
    return seen, trainer.state.log_history


def _assert_holds(llm, due, folder, tensor_parallel_size):
    if tensor_parallel_size == 1:
        return oracle.assert_same(rl.served(lambda path: llm.collective_rpc("inspect_save", args=(path,)), folder), due)
    llm.collective_rpc("inspect_save", args=(folder / "served.pt",))
    live = torch.load(folder / "served.pt")
    rank = dist.get_rank() % tensor_parallel_size
    for name in (name for name in due if "o_proj" in name or "down_proj" in name):
        assert oracle.same_bits(live[name], due[name].chunk(tensor_parallel_size, 1)[rank]), name
    for name in (name for name in live if "gate_up_proj" in name):
        halves = [due[name.replace("gate_up", half)].chunk(tensor_parallel_size)[rank] for half in ("gate", "up")]
        assert oracle.same_bits(live[name], torch.cat(halves)), name


def _rendezvous():
    """TRL would look for a free port on every interface."""
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}


def run(folder, kind="GRPO", ranks=1, *, with_server=False, lora=False, wrapper=None, **settings):
    rl.write_model(folder)
    with contextlib.ExitStack() as stack:
        server, environment = None, _rendezvous()
        if with_server:
            changes = {"skip_tokenizer_init": None, "logprobs_mode": "processed_logprobs", "max_num_seqs": 8}
            changes["api_key"] = environment["VLLM_API_KEY"] = "the key"
            server = stack.enter_context(engines.Server(folder, **engine_settings(folder) | changes)).ready()
            settings |= {"vllm_server_base_url": server.url} | ({} if kind == "AsyncGRPO" else {"vllm_mode": "server"})
        results = Ranks(ranks, _train, folder, kind, settings, lora, server, wrapper, environment=environment).results()
    for seen, log in results:
        assert len(set(seen)) >= STEPS, "the weights did not change from step to step"
        assert sum(entry.get("fp8sync/bytes_sent", 0) > 0 for entry in log) >= STEPS


def test_grpo_colocated_on_two_fsdp2_ranks(tmp_path):
    run(tmp_path, ranks=2, **FSDP2)


@pytest.mark.newest_trl
def test_grpo_with_a_server(tmp_path):
    run(tmp_path, with_server=True)


@pytest.mark.newest_trl
def test_grpo_with_lora_and_sleep(tmp_path):
    run(tmp_path, lora=True, vllm_enable_sleep_mode=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(
            {"ranks": 2, "vllm_tensor_parallel_size": 2, "wrapper": "DistributedDataParallel"},
            id="DDP into one engine across both ranks",
        ),
        pytest.param({"ranks": 2, **FSDP1}, id="FSDP1"),
        pytest.param({"ranks": 2, "lora": True, **FSDP2}, id="FSDP2 with LoRA"),
        pytest.param({"ranks": 2, **ZERO3}, id="ZeRO-3"),
        pytest.param({"kind": "RLOO"}, id="RLOO"),
        pytest.param({"kind": "RLOO", "ranks": 2, "with_server": True}, id="RLOO with DDP and a server"),
        pytest.param({"kind": "AsyncGRPO", "with_server": True}, id="async GRPO"),
    ],
)
def test_other_modes(tmp_path, settings):
    run(tmp_path, **settings)


def _be_the_only_rank():
    os.environ.update(HF_HUB_OFFLINE="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    dist.init_process_group("gloo", os.environ["RENDEZVOUS"], rank=0, world_size=1)


def _train_with_lora(folder, kind, url):
    _be_the_only_rank()
    integration.install()
    settings = {"vllm_server_base_url": url} | ({} if kind == "AsyncGRPO" else {"vllm_mode": "server"})
    _make_trainer(folder, kind, settings, lora=True).train()


def _refusal_of_lora(*arguments):
    with pytest.raises(SyncError) as refusal:
        _train_with_lora(*arguments)
    return str(refusal.value)


def _server_with_lora(folder, **settings):
    settings |= {"skip_tokenizer_init": None, "logprobs_mode": "processed_logprobs", "max_num_seqs": 8}
    environment = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    return engines.Server(folder, environment=environment, enable_lora=True, max_loras=8, **settings)


def test_no_adapter_is_sent_to_a_server_whose_base_is_dummy_weights(tmp_path):
    rl.write_model(tmp_path)
    with _server_with_lora(tmp_path, **engine_settings(tmp_path)) as server:
        for kind in ("AsyncGRPO", "GRPO"):
            assert "--enable-lora" in alone(
                _refusal_of_lora, tmp_path, kind, server.ready().url, environment=_rendezvous()
            )


def _choose_a_format_for_a_server(folder):
    _be_the_only_rank()
    integration.install(format="nvfp4")
    for kind, settings in ("GRPO", {"vllm_mode": "server"}), ("AsyncGRPO", {}):
        with pytest.raises(InputError, match="a server keeps the format"):
            _make_trainer(folder, kind, settings | {"vllm_server_base_url": f"http://127.0.0.1:{free_port()}"}, False)


def test_a_format_that_a_server_would_not_take_is_refused(tmp_path):
    rl.write_model(tmp_path)
    alone(_choose_a_format_for_a_server, tmp_path, environment=_rendezvous())


def _train_on_a_quantized_base(folder):
    _be_the_only_rank()
    integration.install(CPU_ENGINE)
    trainer = _make_trainer(folder, "GRPO", {}, lora={"target_modules": ["o_proj"]})
    trainer.train()
    generation = trainer.vllm_generation
    generation.sync_weights()
    generation.llm.collective_rpc("inspect_save", args=(folder / "served.pt",))
    name = "model.layers.1.self_attn.o_proj"
    layer = trainer.model.get_base_model().get_submodule(name)
    return layer.weight.detach(), layer.get_delta_weight("default").detach(), name


@pytest.mark.newest_trl
def test_lora_on_a_quantized_checkpoint_arrives_since_the_adapted_layers_stay_unquantized(tmp_path):
    rl.write_quantized_model(tmp_path)
    base, update, name = alone(_train_on_a_quantized_base, tmp_path, environment=_rendezvous())
    live = torch.load(tmp_path / "served.pt")
    assert not torch.equal(live[f"{name}.weight"], base.bfloat16())
    torch.testing.assert_close(live[f"{name}.weight"], (base + update).bfloat16())
    assert live["model.layers.1.mlp.down_proj.weight"].dtype == oracle.E4M3


def _train_in_nvfp4(folder):
    _be_the_only_rank()
    cpu_formats.install()
    integration.install(CPU_ENGINE, format="nvfp4", only="experts", ignore=["model.layers.0.mlp.gate"])
    trainer = _make_trainer(folder, "GRPO", {}, lora=False)
    trainer.train()
    generation = trainer.vllm_generation
    with Bridge(ModuleSource(trainer.model), [VllmLLM(generation.llm)]) as bridge:
        converted = bridge.sync().converted
    return generation.llm.llm_engine.model_config.quantization, converted, trainer.state.log_history


@pytest.mark.exhaustive
def test_a_colocated_engine_takes_the_format_that_is_asked_for(tmp_path):
    rl.write_model(tmp_path, "qwen3_moe")
    method, converted, log = alone(_train_in_nvfp4, tmp_path, environment=_rendezvous())
    assert method == "modelopt_fp4"
    assert {".experts." in name for name, way in converted.items() if way == "quantized"} == {True}
    assert sum(entry.get("fp8sync/bytes_sent", 0) > 0 for entry in log) >= STEPS


def _install_on_another_version():
    with mock.patch("importlib.metadata.version", return_value="1.22.0"):
        with pytest.raises(InputError, match=r"tested with trl 1\.20 to 1\.21, and 1\.22\.0 is installed"):
            integration.install()
    with pytest.raises(InputError, match="timeuot"):
        integration.install(timeuot=5)
    with pytest.raises(InputError, match="nvpf4"):
        integration.install(format="nvpf4")
    return integration._stock


def test_another_version_or_an_unknown_option_is_refused_before_anything_is_patched():
    assert alone(_install_on_another_version) == {}


def _the_example(folder):
    from examples import trl_grpo

    _be_the_only_rank()
    os.chdir(folder)
    small = TRAINING | {"vllm_gpu_memory_utilization": 0.05}
    del small["report_to"]
    return trl_grpo.train(str(folder), CPU_ENGINE, **small).state.log_history


@pytest.mark.newest_trl
def test_the_example(tmp_path):
    rl.write_model(tmp_path)
    log = alone(_the_example, tmp_path, environment=_rendezvous())
    assert [entry["fp8sync/version"] for entry in log[:STEPS]] == [1, 2, 3]


def _train_on_four_bits(folder):
    """TRL's own merge would round the sum to four bits again, so the oracle adds the update to the unpacked base."""
    from bitsandbytes.functional import dequantize_4bit
    from transformers import BitsAndBytesConfig

    os.environ.update(HF_HUB_OFFLINE="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    _allow_on_the_cpu()
    integration.install(engine=CPU_ENGINE, format="bf16")
    settings = {"model_init_kwargs": {"device_map": "cpu", "dtype": "bfloat16"}}
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    trainer = _make_trainer(folder, "GRPO", settings, lora=True, quantization_config=four_bits)
    trainer.train()
    generation = trainer.vllm_generation
    generation.sync_weights()
    served = rl.served(lambda path: generation.llm.collective_rpc("inspect_save", args=(path,)), folder)
    adapted = [pair for pair in trainer.model.get_base_model().named_modules() if hasattr(pair[1], "lora_A")]
    assert len(adapted) == 14
    for name, layer in adapted:
        base = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        update = layer.lora_B["default"].weight.float() @ layer.lora_A["default"].weight.float() * 16
        torch.testing.assert_close(served[f"{name}.weight"], (base + update).bfloat16())
        assert not torch.equal(served[f"{name}.weight"], base)


@pytest.mark.exhaustive
def test_qlora_into_a_bf16_engine(tmp_path):
    rl.write_model(tmp_path)
    alone(_train_on_four_bits, tmp_path, environment=_rendezvous())


def _train_in_bf16(folder):
    _be_the_only_rank()
    integration.install(CPU_ENGINE, format="bf16")
    trainer = _make_trainer(folder, "GRPO", {}, lora=False)
    trainer.train()
    trainer.vllm_generation.sync_weights()
    torch.save(trainer.model.state_dict(), folder / "trained.pt")
    return trainer.vllm_generation.llm.collective_rpc("inspect_bits")


def _send_as_trl_does(folder):
    from trl.generation import vllm_generation

    _be_the_only_rank()
    vllm_generation.LLM = functools.partial(vllm_generation.LLM, **CPU_ENGINE)
    trainer = _make_trainer(folder, "GRPO", {}, lora=False)
    untrained = trainer.vllm_generation.llm.collective_rpc("inspect_bits")
    trainer.model.load_state_dict(torch.load(folder / "trained.pt"))
    trainer.vllm_generation.sync_weights()
    return untrained, trainer.vllm_generation.llm.collective_rpc("inspect_bits")


def test_in_bf16_the_engine_gets_the_bits_that_trls_own_sync_gives(tmp_path):
    rl.write_model(tmp_path)
    ours = alone(_train_in_bf16, tmp_path, environment=_rendezvous())
    untrained, trls = alone(_send_as_trl_does, tmp_path, environment=_rendezvous())
    assert ours == trls != untrained
