"""Real Megatron modules, Megatron-Bridge mappings and Transformer Engine tensors, at real parallel layouts."""

import importlib.metadata
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fp8sync.adapters.megatron import MegatronSource
from fp8sync.adapters.models import families, parallel
from fp8sync.adapters.models.config import ModelConfig
from fp8sync.bridge import Bridge, InputError, RefusedError, Remote
from fp8sync.bridge.formats import cover_once
from tests.support import oracle
from tests.support.regions import assert_same_regions
from tests.support.rigs import Collector
from tests.support.stack import tiny
from tests.support.stack.processes import Ranks, alone
from tests.support.stack.trainer import Trainer, blockwise_tensor


def sync_two_versions(folder, settings, address):
    trainer = Trainer(folder / "a", **settings)
    source = MegatronSource(trainer.model, trainer.bridge)
    kind = type(blockwise_tensor(torch.ones(128, 128)))
    with Bridge(source, [Remote(address)]) as bridge:
        with mock.patch.object(kind, "dequantize", side_effect=AssertionError("dequantized")):
            bridge.sync()
        trainer.load(folder / "b")
        report = bridge.sync()
    return report, [held.region for held in source.layout().held]


LAYOUTS = [
    ("qwen3", 1, {}, {}),
    ("llama", 2, {"tp": 2}, {}),
    ("qwen3", 4, {"tp": 4}, {"num_key_value_heads": 2}),
    ("qwen3", 2, {"pp": 2}, {"tie_word_embeddings": True}),
    ("qwen3", 2, {"pp": 2, "vpp": 2}, {"num_hidden_layers": 4}),
    ("qwen3", 4, {"cp": 2}, {}),
    ("qwen3_moe", 2, {"tp": 2, "ep": 2, "etp": 1}, {}),
    ("qwen3_moe", 2, {"tp": 2}, {"moe_intermediate_size": 768}),
    ("qwen3_moe", 8, {"pp": 2, "ep": 4}, {"num_experts": 8, "num_hidden_layers": 4}),
    ("qwen3_moe", 4, {"pp": 2, "ep": 2, "moe_grouped_gemm": False}, {}),
    ("glm4_moe", 2, {"tp": 2, "ep": 2, "etp": 1}, {}),
    ("deepseek_v3", 4, {"tp": 2, "pp": 2, "ep": 2, "etp": 1}, {}),
    ("deepseek_v3", 2, {"pp": 2}, {"num_nextn_predict_layers": 1}),
    ("qwen3_next", 2, {"tp": 2}, {}),
]


# With the oldest versions too: one layout that has tensor, pipeline and expert parallelism.
@pytest.mark.parametrize(
    ("family", "ranks", "settings", "changes"),
    [pytest.param(*each, marks=[pytest.mark.oldest_versions] * (len(each[2]) == 4)) for each in LAYOUTS],
    ids=str,
)
def test_every_layout_gives_the_checkpoint_back(tmp_path, family, ranks, settings, changes):
    """Each element arrives once, with its block's scale and without the scales' padding, whichever rank holds it.

    The router's FP32 bias keeps its bits. The second version has other scales in the same storage.
    """
    versions = [tiny.write(tmp_path / name, family, seed, **changes) for seed, name in enumerate("ab")]
    in_bf16 = "in_proj"  # its few b and a rows share blocks
    settings = settings | {"fp8": _all_but_in_proj}
    with Collector() as collector:
        results = Ranks(ranks, sync_two_versions, tmp_path, settings, collector.address).results()
    for number, tensors in enumerate(versions, 1):
        oracle.assert_same(collector.versions[number], oracle.quantize_all(tensors, lambda name: in_bf16 in name))
    report = results[0][0]
    assert report.exact and sum(report.bytes_by_rank) == sum(t.nbytes for t in collector.latest.values())
    if "vpp" not in settings and "num_nextn_predict_layers" not in changes:
        _assert_predicted(tmp_path / "a", ranks, settings, [regions for _, regions in results])


def _all_but_in_proj(name):
    return "in_proj" not in name


def _assert_predicted(folder, ranks, settings, learned):
    """The layouts that `fp8sync check` works from."""
    sizes = {key: value for key, value in settings.items() if key in ("tp", "pp", "ep", "etp")}
    sizes = parallel.TrainerSizes(**sizes, dp=ranks // sizes.get("tp", 1) // sizes.get("pp", 1))
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128], "ignored_layers": ["*in_proj*"]}
    model = families.describe(ModelConfig(ModelConfig.read(folder).raw | {"quantization_config": quantization}))
    for predicted, regions in zip(parallel.layouts(model, sizes), learned, strict=True):
        assert_same_regions(predicted, regions)


def _pairs_and_tasks(folder):
    trainer = Trainer(folder)
    source = MegatronSource(trainer.model, trainer.bridge)
    oracle.assert_same(dict(source), trainer.export())
    tasks = [task for task in source.tasks if task.name == "model.layers.0.mlp.experts.1.up_proj.weight"]
    assert cover_once([task.box for task in tasks], tasks[0].held.spec.box)
    data, scales = tasks[0].tensors()
    before = scales.clone()
    trainer.step()
    oracle.assert_same(dict(source), trainer.export())
    assert (data.dtype, scales.shape) == (oracle.E4M3, (2, 3)) and torch.equal(scales, before / 2)


@pytest.mark.newest_megatron
def test_pairs_equal_megatron_bridges_export_and_tasks_stay_live(tmp_path):
    tiny.write(tmp_path, "qwen3_moe")
    alone(_pairs_and_tasks, tmp_path)


def _padded_vocabulary(folder, tensors):
    trainer = Trainer(folder)
    embedding, head = trainer.model[0].module.embedding.word_embeddings, trainer.model[0].module.output_layer
    for module in (embedding, head):
        module.weight = torch.nn.Parameter(torch.cat([module.weight, torch.full((128, 128), torch.nan).bfloat16()]))
    exported = dict(MegatronSource(trainer.model, trainer.bridge))
    assert all(
        oracle.same_bits(exported[name], tensors[name]) for name in ("model.embed_tokens.weight", "lm_head.weight")
    )
    head.weight = torch.nn.Parameter(head.weight[:151_900])
    with pytest.raises(InputError, match=r"lm_head.weight has 151,900 rows .* 151,936"):
        MegatronSource(trainer.model, trainer.bridge)


def test_vocabulary_padding_is_trimmed_and_too_few_rows_are_an_error(tmp_path):
    alone(_padded_vocabulary, tmp_path, tiny.write(tmp_path, "qwen3", vocab_size=151_936, hidden_size=128))


def _bad_setups(folder):
    import transformer_engine_torch as tex
    from megatron.core.distributed import DistributedDataParallelConfig
    from transformer_engine.pytorch import tensor as te

    trainer = Trainer(folder)
    with pytest.raises(InputError, match="empty"):
        MegatronSource([], trainer.bridge)
    frozen = DistributedDataParallelConfig(use_distributed_optimizer=True, fp8_param_gather=False)
    with mock.patch.object(trainer.model[0], "ddp_config", frozen, create=True):
        with pytest.raises(InputError, match="fp8_param_gather=True"):
            MegatronSource(trainer.model, trainer.bridge)

    layer = trainer.model[0].module.decoder.layers[1].mlp.linear_fc2
    good, weight = layer.weight, torch.ones(384, 512)
    per_tensor = te.Float8Quantizer(torch.ones(1), torch.ones(1), tex.DType.kFloat8E5M2)
    storages = {"E5M2;": per_tensor.make_empty(weight.shape, dtype=torch.bfloat16, device="cpu")}
    storages["1x128"] = blockwise_tensor(weight, block_scaling_dim=1)
    storages["E5M2"] = blockwise_tensor(weight, fp8_dtype=tex.DType.kFloat8E5M2)
    for scheme, storage in storages.items():
        layer._parameters["weight"] = storage
        with pytest.raises(InputError, match=rf"layers.1.mlp.linear_fc2.weight is stored as .*{scheme}"):
            MegatronSource(trainer.model, trainer.bridge)

    layer._parameters["weight"] = good
    source = MegatronSource(trainer.model, trainer.bridge)
    good._rowwise_data = None
    with pytest.raises(InputError, match=r"linear_fc2.weight has no rowwise"):
        dict(source)


def _with_untested_libraries(folder):
    trainer = Trainer(folder)
    installed = importlib.metadata.version
    with mock.patch("fp8sync.adapters.versions.log") as log:
        MegatronSource(trainer.model, trainer.bridge)
        assert not log.warning.called
        for library in ("transformer-engine", "megatron-core"):
            doubt = rf"fp8sync is tested with {library} [\d. to]+, and 9\.0\.0 is installed"
            with mock.patch("importlib.metadata.version", lambda n, k=library: "9.0.0" if n == k else installed(n)):
                MegatronSource(trainer.model, trainer.bridge)
                assert re.fullmatch(doubt, log.warning.call_args.args[1])
                with mock.patch("fp8sync.adapters.megatron.source.format_of", side_effect=AttributeError("_data")):
                    with pytest.raises(RefusedError, match=f"{doubt}, which does not work: _data"):
                        MegatronSource(trainer.model, trainer.bridge)


@pytest.mark.newest_megatron
def test_an_untested_library_is_named_in_a_warning_and_blamed_for_a_missing_name(tmp_path):
    tiny.write(tmp_path, "qwen3")
    alone(_with_untested_libraries, tmp_path)


def test_unsupported_storage_and_frozen_weights_are_named(tmp_path):
    tiny.write(tmp_path, "qwen3")
    alone(_bad_setups, tmp_path)


def _refused(folder, settings, address):
    trainer = Trainer(folder, **settings)
    with pytest.raises(RefusedError) as error, Bridge(MegatronSource(trainer.model, trainer.bridge), [Remote(address)]):
        pass
    return str(error.value)


@pytest.mark.parametrize(
    ("family", "ranks", "settings", "changes", "tensor"),
    [
        ("qwen3", 1, {}, tiny.HEAD_64, "layers.0.self_attn.k_proj.weight"),
        (
            "qwen3_moe",
            4,
            {"tp": 4},
            {"moe_intermediate_size": 768, "num_key_value_heads": 4},
            "mlp.experts.0.gate_proj",
        ),
    ],
)
def test_straddling_blocks_are_refused_on_every_rank(tmp_path, family, ranks, settings, changes, tensor):
    """Heads of 64 put key and value in one block. Experts of 768 on four ranks are cut inside a block."""
    tiny.write(tmp_path, family, **changes)
    with Collector() as collector:
        messages = Ranks(ranks, _refused, tmp_path, settings, collector.address).results()
    assert len(set(messages)) == 1 and tensor in messages[0] and "q_proj" not in messages[0]
    assert not collector.versions


def _overlapped(folder):
    trainer = Trainer(folder)
    config = SimpleNamespace(
        overlap_param_gather=True, use_distributed_optimizer=False, reuse_grad_buf_for_mxfp8_param_ag=False
    )
    trainer.model[0].ddp_config, trainer.model[0].start_param_sync = config, lambda force_sync: trainer.step()
    exported = dict(MegatronSource(trainer.model, trainer.bridge))
    oracle.assert_same(exported, trainer.export())


@pytest.mark.newest_megatron
def test_a_pending_gather_is_finished_before_reading(tmp_path):
    tiny.write(tmp_path, "qwen3")
    alone(_overlapped, tmp_path)
