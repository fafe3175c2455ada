"""What is measured in each scene of `benchmarks.scenes`. All of it runs in the trainer's process."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks import load
from benchmarks.common import Around, median_phases, summary, timed
from benchmarks.memory import DriverPeak, PeakMemory
from benchmarks.offload import colocated_step
from benchmarks.rows import Row
from fp8sync.bridge import Bridge, Source, SyncReport
from tests.support.stack.engines import Server
from tests.support.stack.processes import GPU

PROMPT = [1, 2, 3]
SLOW_REPEATS = 5  # of a sync that needs seconds of work around it
PEER_REPEATS = 2
TOO_SLOW_TO_REPEAT_SECONDS = 2  # as when vLLM has to post-process the layers


@dataclass
class Stage:
    """A trainer and a server. `auto_bridge` is Megatron's, and then `model` is a list of chunks."""

    server: Server
    source: Source
    model: Any
    auto_bridge: Any
    repeats: int
    replicas: Sequence[Server] = ()  # further servers that get the same syncs
    peers_output: object = None  # what the engine generated after the first of the other routes

    def bridge(self, **options: Any) -> Bridge:
        engines = [server.handle() for server in (self.server, *self.replicas)]
        return Bridge(self.source, engines, timeout=120, **options)


def _facts(stage: Stage, reports: list[SyncReport]) -> Row:
    engine = reports[-1].engines[0]
    return {
        "phases": median_phases(reports),
        "bytes": reports[-1].bytes_sent,
        "verified": all(report.verified for report in reports),
        "converted": len(engine.converted),
        "links": engine.links,
        "notes": engine.notes,
        "kernels": stage.server.inspect("kernels")[0],
    }


def check_output(output: object, expected: object) -> Row:
    """A row that fails here keeps its figures, but has no ratios."""
    return {} if output == expected else {"failed": f"the engine generated {output}, not {expected}"}


def time_syncs(stage: Stage, bridge: Bridge, repeats: int, around: Around = contextlib.nullcontext) -> Row:
    """The first is given apart. The engine must generate after the last as it did after a plain sync."""
    plain = bridge.sync()
    expected = stage.server.generate(PROMPT)
    if plain.seconds > TOO_SLOW_TO_REPEAT_SECONDS and bridge.sync().seconds > TOO_SLOW_TO_REPEAT_SECONDS:
        repeats = 1
    reports: list[SyncReport] = []
    times = timed(lambda: reports.append(bridge.sync()), repeats + 1, around)
    return summary(times) | _facts(stage, reports[1:]) | check_output(stage.server.generate(PROMPT), expected)


def first_sync(stage: Stage) -> Row:
    """One sample: only a new trainer and a new engine have a first sync."""
    reports: list[SyncReport] = []
    began = time.perf_counter()
    with stage.bridge() as bridge:
        connect_seconds = time.perf_counter() - began
        (seconds,) = timed(lambda: reports.append(bridge.sync()), 1)
    return {"median_seconds": seconds, "syncs": 1, "connect_seconds": connect_seconds} | _facts(stage, reports)


def idle(stage: Stage) -> Row:
    with stage.bridge() as bridge:
        return time_syncs(stage, bridge, stage.repeats)


def expandable(stage: Stage) -> Row:
    assert not GPU or any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot()), "no segment expands"
    return idle(stage)


def after_offload(stage: Stage) -> Row:
    """The bridge lets go of the trainer's memory before each offload, as it does in verl. That is timed apart."""
    release_times: list[float] = []

    @contextlib.contextmanager
    def step() -> Iterator[None]:
        release_times.extend(timed(bridge.release, 1))
        with colocated_step(stage.server, stage.model):
            yield

    with stage.bridge() as bridge:
        row = time_syncs(stage, bridge, min(stage.repeats, SLOW_REPEATS), step)
    return row | {"release_seconds": statistics.median(release_times[1:])}


def under_load(stage: Stage, in_flight: str) -> Row:
    """The longest gap between two tokens of a request, with no sync and across each of three."""
    reports: list[SyncReport] = []
    gaps = []
    with stage.bridge(in_flight=in_flight) as bridge:
        bridge.sync()
        with load.Clients(stage.server) as clients:
            clients.wait_for_tokens(30)  # so that no prompt is still being computed
            began = time.perf_counter()
            clients.wait_for_tokens(30)
            usual_gap = clients.longest_gap(began)
            for _ in range(3):
                began = time.perf_counter()
                reports.append(bridge.sync())
                clients.wait_for_tokens(10)
                gaps.append(clients.longest_gap(began))
    return {
        "longest_gap_seconds": statistics.median(gaps),
        "longest_gap_of_each_sync": gaps,
        "longest_gap_without_a_sync": usual_gap,
        "requests": load.REQUESTS,
        "prompt_tokens": load.PROMPT_TOKENS,
        "median_seconds": statistics.median(report.seconds for report in reports),
        "syncs": len(reports),
    } | _facts(stage, reports)


def with_memory(stage: Stage, staging_bytes: int | None) -> Row:
    """Idle syncs, and then the memory that a new bridge takes to connect and to make three more."""
    with stage.bridge(staging_bytes=staging_bytes) as bridge:
        row = time_syncs(stage, bridge, stage.repeats) | {"staging_bytes": staging_bytes}
    del bridge
    if not GPU:
        return row
    torch.cuda.empty_cache()
    by_torch = PeakMemory(stage.server)
    with DriverPeak() as by_driver, stage.bridge(staging_bytes=staging_bytes) as bridge:
        for _ in range(3):
            bridge.sync()
    return row | by_torch.read() | {"both_sides_driver_peak_bytes": by_driver.rise}


def _time_peer(
    stage: Stage,
    send: Callable[[], object],
    offload: bool,
    prepare: Callable[[], object] = lambda: None,
    *,
    is_exact: bool = True,
) -> Row:
    """It starts from poisoned weights. If it is exact, it must end with the same output as the other such routes."""
    server = stage.server

    def paused_for_send() -> None:
        server.post("/pause?mode=keep")
        try:
            send()
        finally:
            server.post("/resume")

    @contextlib.contextmanager
    def step() -> Iterator[None]:
        with colocated_step(server, stage.model) if offload else contextlib.nullcontext():
            prepare()
            yield

    server.inspect("poison")
    memory = PeakMemory(server)
    times = timed(send if offload else paused_for_send, PEER_REPEATS + 1, step)  # sleep has paused the engine
    output = server.generate(PROMPT)
    assert all(-1000 < logprob <= 0 for logprob in output[1]), f"some weights are still poisoned: {output}"
    if not is_exact:
        return summary(times) | memory.read()
    stage.peers_output = stage.peers_output or output
    return summary(times) | memory.read() | check_output(output, stage.peers_output)


def stock_fp8(stage: Stage, offload: bool, packed: bool | None = None) -> Row:
    from benchmarks import stock

    export = stock.fp8_export(stage.auto_bridge, stage.model)
    known = stock.describe(export)
    packed = _has_experts(known) if packed is None else packed
    send = stock.connect(stage.server.url, stock.Exported(export, known), packed)
    return _time_peer(stage, send, offload) | {"packed": packed}


def _has_experts(known: Any) -> bool:
    """Packing is the faster way for many small tensors."""
    return any(".experts." in each.name for each in known)


def stock_bf16(stage: Stage) -> Row:
    from benchmarks import stock

    known = stock.describe(stock.fp8_export(stage.auto_bridge, stage.model))
    source = stock.Exported(stock.bf16_export(stage.auto_bridge, stage.model), known)
    return _time_peer(stage, stock.connect(stage.server.url, source, _has_experts(known)), False, is_exact=False)


def export_into_stock(stage: Stage) -> Row:
    from benchmarks import stock
    from fp8sync.adapters.vllm.weight_source import Fp8WeightSource

    source = Fp8WeightSource(stage.source)
    return _time_peer(stage, stock.connect(stage.server.url, source, _has_experts(source.metadata)), False)


def checkpoint_engine(stage: Stage) -> Row:
    """It is handed tensors that were exported beforehand. Its copy to host memory is timed, but not in the pause."""
    from benchmarks import peers
    from fp8sync.adapters.vllm.weight_source import Fp8WeightSource

    register, update = peers.checkpoint_engine(stage.server, dict(Fp8WeightSource(stage.source).iter_full()))
    copies: list[float] = []
    row = _time_peer(stage, update, False, lambda: copies.extend(timed(register, 1)))
    paused = row["median_seconds"]
    return row | {"paused_seconds": paused, "median_seconds": paused + statistics.median(copies[1:])}


def verl_transfer(stage: Stage, offload: bool) -> Row:
    """It is handed tensors that were exported beforehand, outside the timing."""
    from benchmarks import peers
    from fp8sync.adapters.vllm.weight_source import Fp8WeightSource

    tensors: peers.Tensors = {}

    def export() -> None:
        tensors.clear()
        tensors.update(Fp8WeightSource(stage.source).iter_full())

    return _time_peer(stage, peers.verl(stage.server, tensors), offload, export)


def sglangs_own(stage: Stage) -> Row:
    """It is handed tensors that were exported beforehand, and must end with the output that a sync gives."""
    from benchmarks import flattened_buckets
    from fp8sync.adapters.tensors import named_tensors

    with stage.bridge() as bridge:
        bridge.sync()
    expected = stage.server.generate(PROMPT)
    tensors = [(name, tensor.contiguous()) for name, tensor in named_tensors(stage.source.layout())]
    stage.server.inspect("poison_weights")
    times = timed(lambda: flattened_buckets.update(stage.server, tensors), PEER_REPEATS + 1)
    return summary(times) | check_output(stage.server.generate(PROMPT), expected)
