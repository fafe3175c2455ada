"""Checks of the requests that are under way in a real SGLang server while it is synced, for a CPU or a GPU."""

from itertools import groupby

from fp8sync import Bridge, CheckpointSource
from tests.support.stack.sglang_engines import PROMPT, release

TOKENS = 60


def sync(server, folder, step=None, **options):
    with Bridge(CheckpointSource(folder), [server.handle()], **options) as bridge:
        return bridge.sync(step=step)


def sync_during_a_request(server, folder, in_flight):
    """Version `a` is step 10, and `b` arrives as step 11 while a request runs."""
    sync(server, folder / "b")
    on_b = server.generate()
    sync(server, folder / "a", step=10)
    old = server.inspect("checksum")[0]
    with Bridge(CheckpointSource(folder / "b"), [server.handle()], in_flight=in_flight) as bridge:
        server.inspect("record_slowly", 0.05)
        events = server.stream(PROMPT, TOKENS)
        assert bridge.sync(step=11).engines[0].notes == ()
    *_, last = events
    passes = server.inspect("passes")[0]
    on_old = sum(checksum == old for _, checksum in passes)
    prefills = sum(is_prefill for is_prefill, _ in passes)
    assert len(list(groupby(checksum for _, checksum in passes))) == (1 if in_flight in ("wait", "abort") else 2)
    assert prefills == (2 if in_flight == "keep" else 1)
    if in_flight == "abort":
        assert last["finish_reason"]["type"] == "abort" and last["completion_tokens"] < TOKENS
    else:
        assert last["completion_tokens"] == TOKENS
    assert last["weight_version"] == ("10" if in_flight in ("wait", "abort") else "11")
    if in_flight in ("keep", "continue") and not release().startswith("0."):
        spans = [(span["version"], span["start"], span["end"]) for span in last["weight_versions"]]
        assert spans == [("10", 0, on_old), ("11", on_old, TOKENS)]
    # Only a request that was computed again on the new weights may leave a cache behind.
    output = server.generate()
    assert (server.about["cached_tokens"] > 0) == (in_flight == "keep")
    assert in_flight == "keep" or output == on_b
