"""A colocated run on several machines, played on one GPU: each process claims the machine and GPU of its rank.

NCCL, CUDA IPC and the kernels are real. With no GPU, the same run goes over TCP.
"""

import contextlib
import os
import signal
from unittest import mock

import msgspec
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from fp8sync.adapters.tensors import CallbackSink, TensorSource
from fp8sync.bridge import Bridge, PeerError, Receiver, Remote
from fp8sync.bridge.links.forward_rounds import FlowRounds
from fp8sync.transport import site
from fp8sync.transport.errors import TransportError
from tests.support import oracle
from tests.support.commands import free_address
from tests.support.stack.processes import GPU, Ranks

DEVICE = "cuda" if GPU else "cpu"
MACHINES = 3  # so that a receiver maps the same slots for two senders
REAL_SITE = site.here


def claim(machine):
    def here(device):
        real = REAL_SITE(device)
        gpu = real.gpu and f"{real.gpu}-{machine}"
        host = real.host if os.environ.get("ONE_MACHINE") else f"{real.host}-{machine}"
        return msgspec.structs.replace(real, host=host, gpu=gpu, reach=(gpu,) if gpu else ())

    site.here = here


def shard(rank, seed):
    """What one trainer rank alone holds. Its table is several slots long."""
    table = torch.randn(1024 + 100 * rank, 1024, generator=torch.Generator().manual_seed(10 * seed + rank))
    tensors = oracle.small_model(10 * seed + rank, DEVICE) | {"table": table.to(DEVICE)}
    return {f"{rank}.{name}": tensor for name, tensor in tensors.items()}


def model(seed):
    return {name: tensor for rank in range(MACHINES) for name, tensor in shard(rank, seed).items()}


def receiver_at(address, path):
    def keep(_, tensors):
        save_file({name: tensor.cpu().clone() for name, tensor in tensors.items()}, path)

    return Receiver(CallbackSink(keep, device=DEVICE), address)


def serve(machine, address, path):
    claim(machine)
    receiver_at(address, path).serve()


@contextlib.contextmanager
def engine_on(machines, folder, **environment):
    """Gives the address, file and process id of each of its ranks."""
    folder.mkdir()
    places = [(machine, free_address(), folder / str(machine)) for machine in machines]
    servers = [Ranks(1, serve, *place, environment=environment | {"NCCL_HOSTID": place[1]}) for place in places]
    try:
        yield [(*place[1:], server.processes[0].pid) for place, server in zip(places, servers, strict=True)]
    finally:
        for server in servers:
            server.processes[0].kill()


class Trainer(Bridge):
    """This process as one rank of the trainer."""

    def __init__(self, engines):
        self.rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", os.environ["RENDEZVOUS"], rank=self.rank, world_size=MACHINES)
        claim(self.rank)
        self.tensors = shard(self.rank, 0)
        remotes = [Remote(*(address for address, *_ in engine)) for engine in engines]
        for remote in remotes:
            remote.networked = not (GPU and os.environ.get("ONE_MACHINE"))
        super().__init__(TensorSource(self.tensors, group=dist.group.WORLD), remotes, staging_bytes=4 << 20)

    def sync_and_check(self, seed, engines, near_link="cuda_ipc"):
        """Sync new weights, which each rank of `engines` must then hold."""
        dist.barrier()  # all have read the files of the last version
        for name, tensor in shard(self.rank, seed).items():
            self.tensors[name].copy_(tensor)
        report = self.sync()
        links = report.engines[0].links
        assert (links == (near_link, "nccl_forward")) if GPU else ("tcp" in links), report.engines[0]
        for _, path, *_ in (rank for engine in engines for rank in engine):
            oracle.assert_same(load_file(path), model(seed))
        return report


def _two_engines_and_faults(first, second):
    take_turn = FlowRounds.take_turn

    def during_the_exchange(rank, action):
        def disturbed(exchange, turns, number, *arguments):
            if trainer.rank == rank and number == 2:
                action()
            take_turn(exchange, turns, number, *arguments)

        return mock.patch.object(FlowRounds, "take_turn", disturbed)

    with Trainer([first, second]) as trainer:
        for seed in (1, 2):
            assert not trainer.sync_and_check(seed, [first, second]).failed
        if not GPU:
            return
        with during_the_exchange(1, mock.Mock(side_effect=TransportError("no luck"))), pytest.raises(PeerError):
            trainer.sync()
        assert not trainer.sync_and_check(3, [first, second]).failed
        ((_, _, pid),) = second
        with during_the_exchange(1, lambda: os.kill(pid, signal.SIGKILL)):
            assert len(trainer.sync_and_check(4, [first]).failed) == 1


def test_two_colocated_engines_get_far_bytes_and_outlive_a_failed_exchange_and_each_other(tmp_path):
    with engine_on(range(MACHINES), tmp_path / "first") as first, engine_on([1], tmp_path / "second") as second:
        Ranks(MACHINES, _two_engines_and_faults, first, second).results()


def _twice(engine):
    with Trainer([engine]) as trainer:
        for seed in (1, 2):
            trainer.sync_and_check(seed, [engine])


def test_on_one_machine_whose_processes_each_see_one_gpu_no_byte_passes_through_the_host(tmp_path):
    with engine_on(range(MACHINES), tmp_path / "engine", ONE_MACHINE="1") as engine:
        Ranks(MACHINES, _twice, engine, environment={"ONE_MACHINE": "1"}).results()


def _in_process(engine):
    with receiver_at(*engine[int(os.environ["RANK"])]), Trainer([engine]) as trainer:
        for seed in (1, 2):
            trainer.sync_and_check(seed, [engine], near_link="local")
        dist.barrier()


def test_an_engine_in_the_trainers_processes_gets_far_bytes_over_the_local_link(tmp_path):
    Ranks(MACHINES, _in_process, [(free_address(), tmp_path / str(rank)) for rank in range(MACHINES)]).results()
