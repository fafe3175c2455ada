"""A sink that changes bytes after they were verified is found out, and the report says so."""

from fp8sync.adapters.tensors import ShardSink, TensorSource, shards_of
from fp8sync.bridge import Bridge, Receiver, Remote
from tests.support import oracle


def test_bytes_that_change_after_the_read_back_are_not_called_exact():
    served = oracle.small_model(0)

    class Doubling(ShardSink):
        def finish(self, pulse):
            served["norm.weight"].mul_(2)

    with Receiver(Doubling(shards_of(served))) as receiver:
        with Bridge(TensorSource(oracle.small_model(1)), [Remote(receiver.address)]) as bridge:
            reports = [bridge.sync(), bridge.sync()]
    for report in reports:
        assert report.converted == {"norm.weight": "post-processed"} and not report.exact and not report.verified
