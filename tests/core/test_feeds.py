"""Sources whose buffers are made anew in each sync, as merged weights are, and that are larger than a bucket."""

import pytest
import torch

from fp8sync.adapters.checkpoint import export_checkpoint
from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge, InputError, Remote, Source, kernels
from fp8sync.bridge.formats import BF16, TensorSpec
from fp8sync.bridge.layout import Feed, Held, Layout, Place
from fp8sync.transport import site
from tests.support import oracle
from tests.support.bucketed import (
    REAL_SITE,
    SMALL_BUCKET,
    Rollout,
    assert_refused_until_mended,
    assert_two_engines_follow,
    weights,
)
from tests.support.commands import read_checkpoint
from tests.support.feeds import Making
from tests.support.rigs import Collector, on_ranks

pytestmark = pytest.mark.usefixtures("a_gpu_and_a_machine_each", "small_buckets")


@pytest.mark.parametrize("can_repeat", [True, False])
@pytest.mark.parametrize("method", ["sync", "start_sync"])
@pytest.mark.parametrize("options", [{"link": "tcp"}, {"link": "nccl"}, {"link": "tcp", "delta": True}], ids=str)
def test_two_engines_get_the_oracles_bytes(options, method, can_repeat):
    tensors = weights(0)
    assert_two_engines_follow(Making(tensors, can_repeat), tensors, method, options)


def test_a_feed_that_can_repeat_needs_one_buffer_and_makes_each_buffer_twice(arenas):
    source = Making(weights(0))
    with Rollout() as rollout:
        Bridge(source, [Remote(rollout.address)], link="tcp").sync()
    oracle.assert_same(rollout.tensors, oracle.quantize_all(weights(0)))
    assert 0 < sum(size for size, _ in arenas) <= SMALL_BUCKET
    assert source.made == dict.fromkeys(source.tensors, 2)
    assert source.most_alive == 1


def test_any_other_feed_is_read_once_and_its_shadow_is_freed_after_the_sync(arenas):
    source = Making(weights(0), can_repeat=False)
    with Rollout() as rollout, Bridge(source, [Remote(rollout.address)], link="tcp") as bridge:
        bridge.sync()
        (shadow,) = [storage for size, storage in arenas if size > SMALL_BUCKET]
        assert shadow.expired()
    assert source.made == dict.fromkeys(source.tensors, 1)


def test_a_feed_that_fits_the_buffer_is_read_once():
    source = Making({"embed.weight": weights(0)["embed.weight"]})
    with Collector() as collector:
        Bridge(source, [collector.engine], link="tcp").sync()
    oracle.assert_same(collector.latest, source.tensors)
    assert source.made == {"embed.weight": 1}


class Switching(Source):
    """Stands for `source`, which a test replaces between syncs."""

    def __init__(self, source):
        self.source = source

    def layout(self):
        return self.source.layout()


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("later", [TensorSource, Making], ids=["loaded back", "merged"])
def test_engines_that_shared_a_shadow_do_not_share_a_window(monkeypatch, later, verify):
    """In this process each engine reads on a thread of its own, and would push the other's band out."""
    monkeypatch.setattr(site, "here", REAL_SITE)
    tensors = weights(0)
    source = Switching(Making(tensors, can_repeat=False))
    with Rollout() as one, Rollout() as other:
        with Bridge(source, [Remote(one.address), Remote(other.address)], link="local", verify=verify) as bridge:
            bridge.sync()
            source.source = later(tensors)
            for seed in range(1, 6):
                tensors.update(weights(seed))
                assert not bridge.sync().failed
                oracle.assert_same(one.tensors, oracle.quantize_all(tensors))
                oracle.assert_same(other.tensors, oracle.quantize_all(tensors))


@pytest.mark.parametrize("verify", [True, False])
def test_engines_do_not_share_a_window_once_their_tensors_are_stored_transposed(monkeypatch, verify):
    monkeypatch.setattr(site, "here", REAL_SITE)
    stored = {f"{number}.weight": torch.empty(256, 256) for number in range(16)}
    source = Switching(TensorSource(stored))
    upright = source.layout()
    transposed = Layout([held._replace(transposed=True) for held in upright.held], stored.values, upright.device)
    with Collector() as one, Collector() as other:
        with Bridge(source, [one.engine, other.engine], link="local", verify=verify) as bridge:
            stored.update({name: tensor.normal_() for name, tensor in stored.items()})
            bridge.sync()
            source.layout = lambda: transposed
            for _ in range(5):
                expected = {name: tensor.normal_().T for name, tensor in stored.items()}
                assert not bridge.sync().failed
                oracle.assert_same(one.latest, expected)
                oracle.assert_same(other.latest, expected)


def test_one_rank_alone_may_change_how_it_holds_its_weights():
    names = list(weights(0))

    def rank(group):
        own = names[group.rank() :: 2]
        tensors = {name: weights(0)[name] for name in own}
        source = Switching(Making(tensors, can_repeat=False))
        source.group = group
        with Bridge(source, [Remote(rollout.address)], link="tcp") as bridge:
            bridge.sync()
            if group.rank() == 1:
                source.source = TensorSource(tensors)
            tensors.update({name: weights(1)[name] for name in own})
            return bridge.sync().version

    with Rollout() as rollout:
        assert on_ranks(2, rank) == [2, 2]
    oracle.assert_same(rollout.tensors, oracle.quantize_all(weights(1)))


class Experts(Source):
    """Two stacks, whose matrices are offered in turns, as an MoE layer's are."""

    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        self.stacks = [torch.randn(8 * 128, 256, generator=generator).bfloat16() for _ in range(2)]
        self.made = []
        self.tensors, held = {}, []
        for expert in range(8):
            for index, stack in enumerate(self.stacks):
                spec = TensorSpec(f"{expert}.{index}.weight", (128, 256), BF16)
                self.tensors[spec.name] = stack[expert * 128 :][:128]
                place = Place(buffer=index, offset=expert * self.tensors[spec.name].nbytes, stride=stack[0].nbytes)
                held.append(Held(spec, spec.box, place))
        self._layout = Layout(held, list, torch.device("cpu"), feed=Feed(range(2), self._make, can_repeat=True))

    def layout(self):
        return self._layout

    def _make(self, wanted, _):
        for index in wanted:
            self.made.append(index)
            yield index, self.stacks[index].clone()


def test_buffers_that_take_turns_over_many_buckets_are_made_once_for_all_of_them():
    source = Experts()
    with Collector() as collector:
        Bridge(source, [collector.engine], link="tcp").sync()
    oracle.assert_same(collector.latest, source.tensors)
    assert sorted(source.made) == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("name", "dtype", "bad"),
    [
        ("b.down_proj.weight", torch.bfloat16, torch.nan),
        ("b.down_proj.weight", torch.bfloat16, torch.inf),
        ("b.down_proj.weight", torch.float32, 2.0**128 - 2.0**119),  # BF16 rounds it to infinity
        ("embed.weight", torch.bfloat16, torch.nan),
    ],
    ids=str,
)
def test_a_value_that_cannot_be_served_leaves_the_engine_untouched(name, dtype, bad):
    tensors = weights(0, dtype)
    assert_refused_until_mended(Making(tensors), tensors, name, bad, good=0)


def test_a_feed_that_fails_while_it_is_sent_commits_nothing_and_the_next_sync_mends_the_engine():
    tensors = weights(0)
    losses = ["embed.weight"]

    def lose_a_tensor(*_):
        if losses:
            del tensors[losses.pop()]

    with Rollout() as rollout:
        options = {"link": "tcp", "staging_bytes": 1 << 20, "progress": lose_a_tensor}
        with Bridge(Making(tensors), [Remote(rollout.address)], **options) as bridge:
            with pytest.raises(InputError, match=r"did not give embed\.weight"):
                bridge.sync()
            assert rollout.status.version == 0
            tensors.update(weights(1))
            bridge.sync()
    oracle.assert_same(rollout.tensors, oracle.quantize_all(weights(1)))


def test_where_kernels_compile_connecting_makes_the_buckets_and_writes_nothing(monkeypatch):
    monkeypatch.setattr(kernels, "compiles", lambda device: True)
    source = Making(weights(0))
    with Rollout() as rollout, Bridge(source, [Remote(rollout.address)], link="tcp") as bridge:
        assert source.made == dict.fromkeys(source.tensors, 1)
        oracle.assert_same(rollout.tensors, oracle.quantize_all(weights(99)))
        source.tensors.update(weights(1))
        bridge.sync()
    oracle.assert_same(rollout.tensors, oracle.quantize_all(weights(1)))


@pytest.mark.parametrize("format", ["fp8-block", "nvfp4"])
def test_an_export_takes_one_buffer_and_equals_that_of_the_plain_tensors(tmp_path, arenas, format):
    tensors = {name: tensor[:, :384].contiguous() for name, tensor in weights(0).items()}
    export_checkpoint(Making(tensors), tmp_path / "fed", format=format)
    assert 0 < max(size for size, _ in arenas) <= SMALL_BUCKET
    export_checkpoint(TensorSource(tensors), tmp_path / "plain", format=format)
    oracle.assert_same(read_checkpoint(tmp_path / "fed"), read_checkpoint(tmp_path / "plain"))
