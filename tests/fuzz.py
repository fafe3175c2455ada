"""Replays a recorded session into receivers with one message mutated, under a memory cap. Prints what came of it."""

import json
import logging
import random
import resource
from collections import Counter
from unittest import mock

import msgspec
import numpy as np
import psutil
import torch

from fp8sync.adapters.tensors import CallbackSink, ShardSink, TensorSource, shards_of
from fp8sync.bridge import Bridge, PeerError, Receiver
from fp8sync.bridge.errors import Failure
from fp8sync.bridge.links.cuda_ipc import granted_table
from fp8sync.bridge.protocol import messages
from fp8sync.transport import channel
from fp8sync.transport.cuda_ipc import Allocation
from fp8sync.transport.errors import TransportError
from tests.support import oracle, tables
from tests.support.rigs import Collector

ODD = [0, 1, -1, 127, 129, 2**20, 2**31, 2**40, 2**63, -(2**63), "", "../x", "bfloat16", "nccl", "cuda_ipc", "shm"]
ODD += ["local", b"", b"\xff" * 64, None, True, 1e308, [], [0], [2**30, 2**10], {}, "x" * 5000]


def record():
    """A full sync and a delta."""
    sent, send, tensors = [], channel.Dialer.send, oracle.small_model(0)

    def spy(dialer, message, payload=None):
        sent.append((msgspec.msgpack.encode(message), None if payload is None else bytes(payload)))
        send(dialer, message, payload)

    with Collector() as collector, mock.patch.object(channel.Dialer, "send", spy):
        with Bridge(TensorSource(tensors), [collector.engine], link="tcp", delta=True) as bridge:
            bridge.sync()
            tensors["embed.weight"][::7, 5] = 1
            bridge.sync()
    return sent


def mutate(value, chance):
    if isinstance(value, list | dict) and value and chance.random() < 0.93:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutate(value[key], chance)
        return value
    return (
        value + chance.choice([-1, 1, 128]) if isinstance(value, int) and chance.random() < 0.4 else chance.choice(ODD)
    )


def spoil(body, payload, chance):
    kind = chance.random()
    if kind < 0.15:
        at = chance.randrange(len(body))
        return body[:at] + chance.randbytes(chance.randrange(3)) + body[at + chance.randrange(3) :], payload
    if kind < 0.5 and payload:
        return body, chance.choice([None, payload[: chance.randrange(len(payload))], chance.randbytes(8) + payload[8:]])
    return msgspec.msgpack.encode(mutate(msgspec.msgpack.decode(body), chance)), payload


def replay(receiver, session, decoder):
    replies, before = [], receiver.commits
    listener = mock.Mock(gone=lambda _: [], send=lambda _, reply: replies.append(reply))
    receiver._listener = receiver._syncs._listener = receiver._probes._listener = listener
    for body, payload in session:
        frames = [memoryview(part) for part in (channel.header(body), body, payload) if part is not None]
        try:
            listener.receive.return_value = channel.Envelope(b"peer", *channel.decode(decoder, frames))
        except TransportError as error:
            listener.receive.return_value = channel.Envelope(b"peer", error, None)
        receiver._turn()
        if receiver.commits == before + 2:
            return "committed"
        if failures := [reply for reply in replies if isinstance(reply, Failure)]:
            return failures[0].kind if failures[0].kind != "SyncError" else failures[0].message
    return "no error"


def fuzz_grants(chance):
    _, tiles, table, _ = tables.scatter(0, "cpu", aligned=True)
    base = int(table.array[0, 0])
    size = int(table.array[-1, 0] + table.array[-1, 1] * table.array[-1, 2]) - base
    for _ in range(500):
        rows = np.stack([np.zeros(len(table), np.int64), table.array[:, 0] - base, table.array[:, 1]], 1)
        rows[chance.randrange(len(rows)), chance.randrange(3)] = chance.choice(
            [-1, 1, size - 3, 2**43, 2**62, -(2**63)]
        )
        try:
            granted = granted_table(rows, [Allocation(base, size)], tiles).array.tolist()
        except PeerError:
            continue
        assert all(
            base <= at and at + (count - 1) * stride + width <= base + size for at, stride, count, width in granted
        )


def main():
    logging.disable()
    torch.set_num_threads(1)
    session, chance, outcomes = record(), random.Random(0), Counter()
    memory = oracle.small_model(1)
    fenced = torch.full((1003, 98), 7.0).bfloat16()
    memory["embed.weight"] = fenced[1:-1, 1:-1]
    receivers = [Receiver(ShardSink(shards_of(memory))), Receiver(CallbackSink(lambda *_: None))]
    for receiver in receivers:
        receiver.close()
    cap, decoder = psutil.Process().memory_info().vms + (1 << 30), msgspec.msgpack.Decoder(messages.Request)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for trial in range(5000):
        receiver, spoilt = receivers[trial % 2], list(session)
        at = 1 if trial % 5 < 2 else chance.randrange(len(session))  # the offer is by far the richest
        spoilt[at] = spoil(*spoilt[at], chance)
        receiver.sink.version = 0
        outcomes[replay(receiver, spoilt, decoder)] += 1
    fenced[1:-1, 1:-1] = 7
    assert (fenced == 7).all()
    fuzz_grants(chance)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
