"""A colocated run's life: the trainer's memory is freed and allocated anew between every two syncs."""

import torch

from fp8sync.adapters.tensors import TensorSource
from fp8sync.adapters.vllm import VllmServer
from fp8sync.bridge import Bridge
from fp8sync.transport import cuda_ipc
from tests.support.stack.engines import CUTLASS, Server, assert_same_ranks, cold_loads
from tests.support.stack.processes import GPU
from tests.support.stack.versions import config_for, tensors_of, two_versions

DEVICE = torch.device("cuda:0" if GPU else "cpu")
ROUNDS = 10 if GPU else 2
SYNCS_A_ROUND = 100 if GPU else 4
VOCABULARY = 16384  # the embedding and the head then each have an allocation that nothing else can pin
# The driver's figure has the staging slots and the mappings, which torch does not count. It hands out 2 MiB at a time,
# so one allocation lost in every 50 syncs is too much.
ALLOWED_RISE = {"trainer": 4 << 20, "engine": 4 << 20, "driver": 32 << 20}


def offload(weights):
    """Give the memory back to the driver, as Megatron's and FSDP's offloads do."""
    frees = cuda_ipc.frees(DEVICE) if GPU else None
    for tensor in weights.values():
        tensor.untyped_storage().resize_(0)
    torch.cuda.empty_cache()
    assert not GPU or cuda_ipc.frees(DEVICE) > frees, "the offload freed nothing"


def load_back(weights, version):
    for name, tensor in version.items():
        weights[name].untyped_storage().resize_(tensor.nbytes)
        weights[name].copy_(tensor)


def gpu_memory(server):
    """What torch holds on each side, and what the driver has given to both. On a CPU, all are zero."""
    free, total = torch.cuda.mem_get_info() if GPU else (0, 0)
    (engine,) = server.inspect("resources")
    return {"trainer": torch.cuda.memory_allocated(), "engine": engine["gpu"], "driver": total - free}


def test_syncs_with_an_offload_between_them_leave_memory_flat_and_the_engine_on_the_trainers_bytes(tmp_path):
    """Each round also has a sleep. No other program may allocate on the GPU meanwhile."""
    folders = two_versions(tmp_path, "qwen3_moe", vocab_size=VOCABULARY)
    versions = [tensors_of(folder) for folder in folders]
    torch.cuda.empty_cache()
    weights = {name: tensor.to(DEVICE, copy=True) for name, tensor in versions[0].items()}
    samples = []
    with Server(tmp_path / "bf16", config_for(folders[0]), enable_sleep_mode=GPU or None, **CUTLASS) as server:
        colds = cold_loads(folders, **CUTLASS)
        with Bridge(TensorSource(weights), [VllmServer(server.ready().url)]) as bridge:
            for step in range(ROUNDS * SYNCS_A_ROUND):
                sleeps = step % SYNCS_A_ROUND == 1
                cold_bits, cold_output = colds[step % 2]
                if sleeps:
                    server.post("/sleep?level=2")
                if step % 4 < 2:  # some callers say that they will free the memory, and some do not
                    bridge.release()
                offload(weights)
                load_back(weights, versions[step % 2])
                if sleeps:
                    server.post("/wake_up?tags=weights")
                report = bridge.sync()
                if sleeps:
                    server.post("/wake_up?tags=kv_cache")
                assert report.exact and report.verified
                assert_same_ranks(server.inspect("bits"), cold_bits)
                if (step + 1) % SYNCS_A_ROUND == 0:
                    assert server.generate() == cold_output
                    samples.append(gpu_memory(server))
    print("MEASURED bytes after each", SYNCS_A_ROUND, "syncs:", samples, report.phases)
    assert report.engines[0].links == ("cuda_ipc" if GPU else "shm",)
    for holder, allowed in ALLOWED_RISE.items():
        assert max(sample[holder] for sample in samples) <= samples[0][holder] + allowed, holder
