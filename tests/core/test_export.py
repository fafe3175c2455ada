"""Exports in every format, against the oracle's bytes."""

import json
import os
import shutil
from unittest import mock

import pytest
import torch

from fp8sync.adapters.checkpoint import CheckpointSource, export_checkpoint
from fp8sync.adapters.tensors import Shard, ShardSource, TensorSource
from fp8sync.bridge import InputError, SyncError
from fp8sync.bridge.errors import DivergedError, RefusedError
from fp8sync.bridge.formats import BF16, FP32, NVFP4, Box, Region, TensorSpec
from fp8sync.transport.files import lock
from tests.support import oracle, oracle_formats
from tests.support.commands import fp8sync, read_checkpoint, write_checkpoint
from tests.support.oracle_formats import NAMES
from tests.support.rigs import on_ranks

LAYER = "model.layers.0."
FUSED = [
    {"self_attn.q_proj": (256, 256), "self_attn.k_proj": (128, 256), "self_attn.v_proj": (128, 256)},
    {"self_attn.q_a_proj": (128, 256), "self_attn.kv_a_proj_with_mqa": (192, 256)},
    {"self_attn.o_proj": (256, 256)},
    *({f"mlp.experts.{n}.gate_proj": (128, 256), f"mlp.experts.{n}.up_proj": (128, 256)} for n in range(2)),
    *({f"mlp.experts.{n}.down_proj": (256, 128)} for n in range(2)),
]


def model(seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = {module: shape for group in FUSED for module, shape in group.items()} | {"mlp.gate": (2, 256)}
    tensors = {f"{LAYER}{module}.weight": oracle_formats.varied(*shape, generator) for module, shape in shapes.items()}
    return tensors | {
        f"{LAYER}mlp.gate.e_score_correction_bias": torch.tensor([1.0001, 1.0002]),
        "lm_head.weight": oracle_formats.varied(64, 256, generator),
    }


def expected(format, tensors, part=""):
    """`tensors`, with the modules that have `part` in their names as a checkpoint in `format` has them."""
    result = dict(tensors)
    for group in FUSED:
        weights = {name: tensors[name] for module in group if part in module for name in [f"{LAYER}{module}.weight"]}
        amax = max((weight.abs().max() for weight in weights.values()), default=None)
        for name, weight in weights.items():
            data, scales, *overall = oracle_formats.quantize(format, weight, amax)
            result |= {name: data, f"{name}_scale": scales.reshape(()) if format == "fp8-tensor" else scales}
            result |= {f"{name}_scale_2": each.reshape(()) for each in overall}
    return result


def decoded(format, tensors):
    result = {name: tensor for name, tensor in tensors.items() if "weight_scale" not in name}
    for name in result:
        if f"{name}_scale" in tensors:
            planes = [tensors[each] for each in (name, f"{name}_scale", f"{name}_scale_2") if each in tensors]
            result[name] = oracle_formats.dequantize(format, list(map(torch.atleast_2d, planes))).bfloat16()
    return result


def config_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("format", NAMES)
def test_bytes_are_the_oracles_and_stay_so_in_a_second_export(tmp_path, format):
    export_checkpoint(TensorSource(model()), tmp_path / "first", format=format, shard_bytes=100_000)
    oracle.assert_same(read_checkpoint(tmp_path / "first"), expected(format, model()))
    for name, source in (
        ("copy", CheckpointSource(tmp_path / "first")),
        ("held", TensorSource(expected(format, model()))),
    ):
        export_checkpoint(source, tmp_path / name)
        oracle.assert_same(read_checkpoint(tmp_path / name), expected(format, model()))
        assert CheckpointSource(tmp_path / name).specs == CheckpointSource(tmp_path / "first").specs
    assert config_of(tmp_path / "copy") == config_of(tmp_path / "first")


@pytest.mark.parametrize(("old", "new"), [("mxfp8", "nvfp4"), ("nvfp4", "fp8-channel")])
def test_another_format_is_requantized_and_what_is_left_out_is_decoded(tmp_path, old, new):
    stored = expected(old, model())
    export_checkpoint(TensorSource(stored), tmp_path / "out", format=new, only="experts")
    oracle.assert_same(read_checkpoint(tmp_path / "out"), expected(new, decoded(old, stored), "experts"))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("format", NAMES)
def test_stacked_experts_are_stored_one_by_one(tmp_path, format, transposed):
    tensors = model()
    stacked = {name: tensor for name, tensor in tensors.items() if "experts" not in name}
    for stack, parts in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
        matrices = [torch.cat([tensors[f"{LAYER}mlp.experts.{n}.{part}.weight"] for part in parts]) for n in range(2)]
        stacked[f"{LAYER}mlp.experts.{stack}"] = torch.stack([each.T if transposed else each for each in matrices])
    base = write_checkpoint(tmp_path / "base", model(1))  # its experts are stale twins
    export_checkpoint(TensorSource(stacked), tmp_path / "out", format=format, base=base)
    oracle.assert_same(read_checkpoint(tmp_path / "out"), expected(format, tensors))


def test_what_the_trainer_lacks_comes_from_the_base_unquantized(tmp_path):
    weight = oracle_formats.varied(128, 128, torch.Generator().manual_seed(0))
    data, scales = oracle_formats.quantize("mxfp8", weight)
    tower = {"model.visual.blocks.0.attn.qkv.weight": weight, "mtp.layers.0.self_attn.o_proj.weight": weight.clone()}
    draft = {"mtp.layers.0.mlp.down_proj.weight": data, "mtp.layers.0.mlp.down_proj.weight_scale": scales}
    calibrated = {f"{LAYER}self_attn.o_proj.input_scale": torch.tensor(0.5)}
    base = write_checkpoint(tmp_path / "base", expected("mxfp8", model(1)) | tower | draft | calibrated)
    (base / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "MXFP8"}}')
    export_checkpoint(TensorSource(model()), tmp_path / "out", format="nvfp4", base=base)
    lacking = tower | decoded("mxfp8", draft)
    oracle.assert_same(read_checkpoint(tmp_path / "out"), expected("nvfp4", model()) | lacking)
    assert {name.removesuffix(".weight") for name in lacking} <= set(config_of(tmp_path / "out")["ignore"])
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "model.safetensors", "tokenizer.json"]


def test_blockwise_fp8_stays_as_it_is_by_default(tmp_path):
    export_checkpoint(TensorSource(oracle.small_model(0)), tmp_path / "out")
    oracle.assert_same(read_checkpoint(tmp_path / "out"), oracle.small_model(0))


def test_fused_parts_with_different_scales_are_refused_or_requantized(tmp_path):
    stored = expected("nvfp4", model())
    stored[f"{LAYER}self_attn.kv_a_proj_with_mqa.weight_scale_2"] *= 2
    with pytest.raises(RefusedError, match=r"kv_a_proj_with_mqa.weight has .*q_a_proj.weight"):
        export_checkpoint(TensorSource(stored), tmp_path / "out")
    assert not os.listdir(tmp_path)
    export_checkpoint(TensorSource(stored), tmp_path / "out", regrid=True)
    name = f"{LAYER}self_attn.q_a_proj.weight_scale_2"
    assert read_checkpoint(tmp_path / "out")[name] == expected("nvfp4", decoded("nvfp4", stored))[name]


def _shards(tensors, group):
    """q, k and v are cut by rows, and outputs by columns. Other fused parts lie on different ranks."""
    rank = group.rank()
    shards = []
    for name, tensor in tensors.items():
        spec = TensorSpec(name, tuple(tensor.shape), BF16 if tensor.dtype == torch.bfloat16 else FP32)
        rows, cols = spec.box.rows, spec.box.cols
        box = spec.box
        if "o_proj" in name or "down_proj" in name:
            box = Box(0, rank * cols // 2, rows, (rank + 1) * cols // 2)
        elif any(f".{part}_proj" in name for part in "qkv"):
            box = Box(rank * rows // 2, 0, (rank + 1) * rows // 2, cols)
        elif rank != ("up_proj" in name or "kv_a" in name):
            continue
        shards.append(Shard(Region(spec, box), tensor.view(rows, cols)[box.top : box.bottom, box.left : box.right]))
    return ShardSource(shards, group=group)


def _quantized_half(group, *, own_scale):
    rank = group.rank()
    weight = model()[f"{LAYER}self_attn.o_proj.weight"]
    half = weight.chunk(2, dim=1)[rank]
    planes = oracle_formats.quantize("nvfp4", half, None if own_scale else weight.abs().max())
    region = Region(TensorSpec("o_proj.weight", (256, 256), NVFP4), Box(0, rank * 128, 256, (rank + 1) * 128))
    return ShardSource([Shard(region, *planes)], group=group)


def _export_on_two_ranks(group, folder):
    for format in NAMES:
        export_checkpoint(_shards(model(), group), folder / format, format=format, base=folder / "base")
    broken = model()
    broken[f"{LAYER}self_attn.o_proj.weight"][0, -1] = torch.nan  # on the second rank
    with pytest.raises(DivergedError, match="o_proj"):
        export_checkpoint(_shards(broken, group), folder / "broken", format="nvfp4")
    with pytest.raises(RefusedError, match=r"(?s)one scale where .*o_proj"):
        export_checkpoint(_quantized_half(group, own_scale=True), folder / "broken")
    export_checkpoint(_quantized_half(group, own_scale=False), folder / "held")
    export_checkpoint(_quantized_half(group, own_scale=False), folder / "converted", format="fp8-channel")


def test_ranks_agree_on_scales_that_span_them(tmp_path):
    folder = tmp_path / "exports"
    lacking = {"mtp.fc.weight": torch.ones(32, 64).bfloat16()}
    write_checkpoint(folder / "base", lacking)
    assert on_ranks(2, lambda group: _export_on_two_ranks(group, folder)) == [None, None]
    for format in NAMES:
        oracle.assert_same(read_checkpoint(folder / format), expected(format, model()) | lacking)
    nvfp4 = expected("nvfp4", model())
    for name, tensors in (("held", nvfp4), ("converted", expected("fp8-channel", decoded("nvfp4", nvfp4)))):
        outputs = {key.removeprefix(f"{LAYER}self_attn."): each for key, each in tensors.items() if "o_proj" in key}
        oracle.assert_same(read_checkpoint(folder / name), outputs)
    assert sorted(os.listdir(folder)) == sorted([*NAMES, "base", "held", "converted"])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("format", NAMES)
def test_values_that_cannot_be_quantized_leave_nothing_behind(tmp_path, format, value):
    tensors = model()
    tensors[f"{LAYER}self_attn.o_proj.weight"][5, 7] = value
    with pytest.raises(DivergedError, match="o_proj"):
        export_checkpoint(TensorSource(tensors), tmp_path / "out", format=format)
    assert not os.listdir(tmp_path)


def test_bad_input_is_named_and_loses_nothing(tmp_path):
    folder = write_checkpoint(tmp_path / "model", model())
    (tmp_path / "link").symlink_to(folder)
    source = CheckpointSource(folder)
    out = tmp_path / "out"
    for target, options, match in (
        (out, {"format": "int4"}, "one of fp8-block, .*not 'int4'"),
        (out, {"only": "attention"}, "'experts', not 'attention'"),
        (out, {"format": "nvfp4", "ignore": ["model"]}, "no layer of this model"),
        (tmp_path / "link", {}, "is the checkpoint that is being read"),
        (tmp_path, {}, "not an empty folder"),
        (folder / "config.json", {}, "not an empty folder"),
        (folder / "config.json" / "out", {}, "cannot write in"),
    ):
        with pytest.raises(InputError, match=match):
            export_checkpoint(source, target, **options)
    full = OSError(28, "No space left on device")
    with mock.patch("shutil.disk_usage", lambda _: mock.Mock(free=10)), pytest.raises(SyncError, match="no space"):
        export_checkpoint(source, out, format="mxfp4")
    with mock.patch("os.pwrite", side_effect=full), pytest.raises(SyncError, match="No space"):
        export_checkpoint(source, out, format="mxfp4")
    assert sorted(os.listdir(tmp_path)) == ["link", "model"]
    oracle.assert_same(read_checkpoint(folder), model())


def test_a_running_export_is_left_alone_and_a_killed_one_is_cleared(tmp_path):
    partial = shutil.copytree(write_checkpoint(tmp_path / "old", model(1), shards=2), tmp_path / ".out.fp8sync-partial")
    with lock(partial / ".fp8sync-lock"), pytest.raises(InputError, match="another export"):
        export_checkpoint(TensorSource(model()), tmp_path / "out")
    oracle.assert_same(read_checkpoint(partial), model(1))
    export_checkpoint(TensorSource(model()), tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "model.safetensors"]


def test_the_command(tmp_path):
    folder = write_checkpoint(tmp_path / "model", model())
    fp8sync("export", folder, "--out", tmp_path / "out", "--format=nvfp4", "--only=experts")
    oracle.assert_same(read_checkpoint(tmp_path / "out"), expected("nvfp4", model(), "experts"))
    assert config_of(tmp_path / "out")["quant_algo"] == "W4A16_NVFP4"
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()
