"""A Megatron trainer whose memory is offloaded between syncs, and one whose DDP wrapper the source cannot see."""

import os
from unittest import mock

import pytest
from torch.multiprocessing.reductions import StorageWeakRef

from fp8sync.adapters.megatron import MegatronSource
from fp8sync.bridge import Bridge, InputError, Remote
from tests.support import oracle
from tests.support.rigs import Collector
from tests.support.stack import tiny
from tests.support.stack.processes import Ranks, alone
from tests.support.stack.trainer import Trainer


def _wrap_in_ddp(trainer):
    """Megatron's own wrapper, which moves the parameters into one flat buffer."""
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    config = DistributedDataParallelConfig(use_distributed_optimizer=True, overlap_param_gather=True)
    with mock.patch("torch.cuda.current_stream"), mock.patch("torch.cuda.stream"):
        return DistributedDataParallel(trainer.model[0].config, config, trainer.model[0])


def _tell_a_step_from_the_gather(bridge, wrapped):
    """Both write the flat buffer, and torch counts neither for any parameter."""
    flip_signs = wrapped.buffers[0].param_data.data.neg_
    with mock.patch.object(wrapped, "start_param_sync", lambda force_sync: flip_signs()):
        bridge.connect()
        bridge.sync()
    layout = bridge.source.layout()
    exchange = layout.exchange
    with mock.patch.object(layout, "exchange", lambda: (exchange(), flip_signs())):
        with pytest.raises(InputError, match="changed during the sync"):
            bridge.sync()
    flip_signs()


def _sync_while_offloaded(folder, address):
    trainer = Trainer(folder, fp8=False)
    wrapped = _wrap_in_ddp(trainer)
    wrapped.start_param_sync = mock.Mock()
    storage = wrapped.buffers[0].param_data.untyped_storage()
    with Bridge(MegatronSource(wrapped, trainer.bridge), [Remote(address)]) as bridge:
        saved = storage.clone()
        storage.resize_(0)
        wrapped.start_param_sync.reset_mock()
        with pytest.raises(InputError, match="has been freed: load the weights back"):
            bridge.sync()
        wrapped.start_param_sync.assert_not_called()

        storage.resize_(saved.nbytes()).copy_(saved)
        bridge.sync()
        wrapped.start_param_sync.assert_called_with(force_sync=True)
        _tell_a_step_from_the_gather(bridge, wrapped)

        for parameter in wrapped.parameters():  # another kind of offload: the parameters leave the buffer first
            parameter.data = parameter.data.clone()
        storage.resize_(0)
        with pytest.raises(InputError, match="parameter buffer has been freed"):
            bridge.sync()


def test_a_sync_after_an_offload_is_refused_before_the_gather_and_works_after_loading_back(tmp_path):
    tensors = tiny.write(tmp_path, "qwen3")
    with Collector() as collector:
        alone(_sync_while_offloaded, tmp_path, collector.address)
    oracle.assert_same(collector.latest, tensors)


def _offload_on_one_rank(folder, address):
    """Exporting this norm is a collective of the tensor-parallel ranks."""
    trainer = Trainer(folder, fp8=False, tp=2)
    storage = trainer.model[0].module.decoder.layers[0].self_attention.out_norm.weight.untyped_storage()
    saved = storage.clone()
    if os.environ["RANK"] == "1":
        storage.resize_(0)
    bridge = Bridge(MegatronSource(trainer.model, trainer.bridge), [Remote(address)])
    for call in (bridge.connect, bridge.sync):
        with pytest.raises(InputError, match=r"rank 1.*out_norm.weight has been freed"):
            call()
    storage.resize_(saved.nbytes()).copy_(saved)
    with bridge:
        bridge.sync()


def test_all_ranks_raise_when_one_has_offloaded_and_then_go_on(tmp_path):
    tensors = tiny.write(tmp_path, "qwen3_next")
    with Collector() as collector:
        Ranks(2, _offload_on_one_rank, tmp_path, collector.address).results()
    oracle.assert_same(collector.latest, tensors)


def _unwrapped(folder):
    trainer = Trainer(folder, fp8=False)
    made_before = MegatronSource(trainer.model, trainer.bridge)
    wrapped = _wrap_in_ddp(trainer)
    with pytest.raises(InputError, match="from the wrapped chunks"):
        MegatronSource(wrapped.module, trainer.bridge)
    with pytest.raises(InputError, match="from the wrapped chunks"):
        made_before.layout()


def test_a_model_taken_out_of_its_ddp_wrapper_is_refused(tmp_path):
    tiny.write(tmp_path, "qwen3")
    alone(_unwrapped, tmp_path)


def _replace_all_storage(model):
    """Moves each parameter to new memory, and returns weak references to the old."""
    old = []
    for parameter in model.parameters():
        is_fp8 = hasattr(parameter, "_rowwise_data")
        for attribute in ("_rowwise_data", "_rowwise_scale_inv") if is_fp8 else ("data",):
            old.append(StorageWeakRef(getattr(parameter, attribute).untyped_storage()))
            setattr(parameter, attribute, getattr(parameter, attribute).clone())
    return old


def _offload_by_replacing(folder, address):
    trainer = Trainer(folder, fp8=lambda name: "in_proj" not in name)
    with Bridge(MegatronSource(trainer.model, trainer.bridge), [Remote(address)]) as bridge:
        for _ in ("after connecting", "after a sync"):
            assert all(storage.expired() for storage in _replace_all_storage(trainer.model[0]))
            bridge.sync()
        norm = trainer.model[0].module.decoder.layers[0].self_attention.out_norm  # it is exported on each sync
        norm.weight.untyped_storage().resize_(0)
        with pytest.raises(InputError, match=r"out_norm.weight has been freed"):
            bridge.sync()


def test_the_source_keeps_no_storage_alive_and_reads_none_that_is_freed(tmp_path):
    tensors = tiny.write(tmp_path, "qwen3_next")
    with Collector() as collector:
        alone(_offload_by_replacing, tmp_path, collector.address)
    oracle.assert_same(collector.latest, oracle.quantize_all(tensors, lambda name: "in_proj" in name))
