"""vLLM's real layers in the formats besides blockwise FP8. The oracle is its cold load of a quantized checkpoint."""

import re
from unittest import mock

import pytest
import torch

from fp8sync.adapters.tensors import TensorSource
from fp8sync.adapters.vllm import VllmLLM
from fp8sync.bridge import Bridge, RefusedError, VerificationError
from tests.stack import zoo
from tests.support.stack import architectures, cpu_formats, quantized
from tests.support.stack.engines import InProcess, assert_same_ranks
from tests.support.stack.format_syncs import EP2, TP2, Versions, a_b_a, exhaustive, from_both, rarely
from tests.support.stack.processes import alone

SMALL = re.compile(r"gate\.weight|indexer\.k_norm")


def _assert_verified(reports):
    """Some models keep a few small tensors in FP32, so those are cast."""
    from_bf16, from_checkpoints = reports
    cast = from_checkpoints.converted
    assert all(how == "cast" and SMALL.search(name) for name, how in cast.items()), cast
    assert {how for name, how in from_bf16.converted.items() if name not in cast} == {"quantized"}
    for report in reports:
        assert (report.left_out, report.engines[0].notes, report.engines[0].unverified) == ([], (), ())


@pytest.mark.parametrize(
    "choice",
    [
        *("fp8-tensor", "fp8-channel", "mxfp8"),
        pytest.param("nvfp4", marks=[exhaustive, pytest.mark.oldest_versions]),
        *map(rarely, ("mxfp4", "fp8-channel Quark", "mxfp8 compressed", "nvfp4 compressed", "mxfp4 Quark")),
    ],
)
def test_each_sync_equals_a_cold_load(tmp_path, choice):
    """In bytes and output, for a dense layer with biases and a layer of experts."""
    versions = Versions.of(tmp_path, choice)
    _assert_verified(alone(from_both, versions, versions.cold_loads()))


@pytest.mark.parametrize(
    ("choice", "width", "sizes"),
    [
        ("nvfp4", 160, TP2),  # Marlin's post-processing pads 80 to 128
        ("nvfp4 compressed", 128, EP2),
        rarely("mxfp4 Quark", 320, TP2),  # the layer is made 256 wide for 160
        rarely("mxfp4", 128, EP2),
        rarely("mxfp8", 192, TP2),
        rarely("fp8-tensor", 128, TP2),
        rarely("fp8-channel", 128, TP2),
        rarely("fp8-channel", 128, EP2),
    ],
)
def test_each_rank_equals_a_cold_load(tmp_path, choice, width, sizes):
    versions = Versions.of(tmp_path, choice, moe_intermediate_size=width)
    _assert_verified(alone(from_both, versions, versions.cold_loads(**sizes), sizes))


@exhaustive
def test_a_model_that_mixes_formats(tmp_path):
    """The first layer's MLP stays in BF16."""
    choice = {
        "experts": "nvfp4",
        "0.self_attn.o": "fp8-channel ModelOpt",
        "0.self": "fp8-block ModelOpt",
        "attn": "mxfp8",
    }
    versions = Versions.of(tmp_path, choice)
    assert len({layer["quant_algo"] for layer in versions.config["quantized_layers"].values()}) == 4
    _assert_verified(alone(from_both, versions, versions.cold_loads()))


def _bits_of_cold_load(folder, changes):
    zoo.allow_on_cpu()
    engine = zoo.start_engine(folder, None, all_formats=True, **changes)
    return engine.inspect("bits"), None


def _only_loaded(versions, colds, changes):
    zoo.allow_on_cpu()
    engine = zoo.start_engine(versions.folder / "bf16", versions.config, all_formats=True, **changes)
    return [a_b_a(engine, version, colds)[-1] for version in (versions.plain, versions.quantized)]


def _sync_without_running(versions, **changes):
    """For models whose attention or routing has no stand-in."""
    colds = {name: alone(_bits_of_cold_load, versions.folder / name, changes) for name in "ab"}
    assert colds["a"] != colds["b"]
    return alone(_only_loaded, versions, colds, changes)


def test_glm_5_with_nvfp4_experts(tmp_path):
    """The router's bias has values that only FP32 holds."""
    architectures.write(tmp_path / "bf16", "glm_moe_dsa")
    versions = Versions.from_bf16(tmp_path, lambda tensors: quantized.quantize(tensors, {r"\.experts\.": "nvfp4"}))
    reports = _sync_without_running(versions)
    _assert_verified(reports)
    assert all(".experts." in name or SMALL.search(name) for name in reports[0].converted)


def test_glm_4_in_quarks_mxfp4_with_padded_experts_and_exclusions(tmp_path):
    """The list names q, k and v, and the first layer's gate and up, where the engine has one module for each group."""
    choice = {r"layers\.1\.mlp|o_proj": "mxfp4 Quark"}
    versions = Versions.of(tmp_path, choice, "glm4_moe", moe_intermediate_size=192)
    assert {"model.layers.1.self_attn.k_proj", "model.layers.0.mlp.up_proj"} <= set(versions.config["exclude"])
    reports = _sync_without_running(versions)
    _assert_verified(reports)
    assert all(re.search(next(iter(choice)), name) for name in reports[0].converted)


@exhaustive
@pytest.mark.parametrize(
    "sizes", [pytest.param({}, marks=pytest.mark.oldest_versions), TP2, EP2], ids=["alone", "TP", "EP"]
)
def test_gpt_oss(tmp_path, sizes):
    """Its stacks are transposed, its experts have biases, and Marlin pads both of their sides."""
    architectures.write(tmp_path / "bf16", "gpt_oss", hidden_size=320, intermediate_size=160)
    _assert_verified(_sync_without_running(Versions.from_bf16(tmp_path, quantized.quantize_gpt_oss), **sizes))


@exhaustive
def test_mla_absorbs_weights_that_marlin_holds(tmp_path):
    _assert_verified(_sync_without_running(Versions.of(tmp_path, "mxfp8", "deepseek_v3", num_key_value_heads=2)))


def _with_draft(versions, name):
    """vLLM's runner for the CPU does not speculate, so this loads the draft as that for the GPU does."""
    from vllm.config import SpeculativeConfig
    from vllm.model_executor.model_loader import get_model
    from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

    load = StandaloneCPUModelRunner.load_model

    def load_both(runner, *arguments, **keywords):
        load(runner, *arguments, **keywords)
        config = runner.vllm_config
        targets = {"target_model_config": config.model_config, "target_parallel_config": config.parallel_config}
        config.speculative_config = SpeculativeConfig(method="mtp", num_speculative_tokens=1, **targets)
        draft = get_model(vllm_config=config, model_config=config.speculative_config.draft_model_config)
        draft.model.embed_tokens = runner.model.model.embed_tokens
        draft.model.layers["2"].shared_head.head = runner.model.lm_head
        runner.get_draft_model = lambda: draft

    zoo.allow_on_cpu()
    StandaloneCPUModelRunner.load_model = load_both
    if name:
        engine = InProcess(versions.folder / name, all_formats=True)
    else:
        engine = InProcess(versions.folder / "a", {}, all_formats=True)
        report = Bridge(TensorSource(versions.plain("b")), [VllmLLM(engine.llm)]).sync()
        assert report.converted["model.layers.2.mlp.experts.0.up_proj.weight"] == "quantized"
        assert (report.left_out, report.engines[0].notes) == ([], ())
    return engine.inspect("bits"), engine.inspect("draft_bits")


@exhaustive
def test_mxfp8_experts_in_the_draft_of_an_nvfp4_model(tmp_path):
    choice = {r"layers\.2\.mlp\.experts": "mxfp8", r"\.experts": "nvfp4"}
    versions = Versions.of(tmp_path, choice, "glm4_moe", num_nextn_predict_layers=1)
    for synced, cold in zip(alone(_with_draft, versions, None), alone(_with_draft, versions, "b"), strict=True):
        assert_same_ranks(synced, cold)


def _stacked(tensors):
    """The experts as transformers holds them."""
    prefix = "model.layers.1.mlp.experts"

    def stack(*kinds):
        return torch.stack([torch.cat([tensors.pop(f"{prefix}.{e}.{k}_proj.weight") for k in kinds]) for e in range(4)])

    stacks = {f"{prefix}.gate_up_proj": stack("gate", "up"), f"{prefix}.down_proj": stack("down")}
    return tensors | stacks


def _from_stacks(versions, colds):
    return a_b_a(versions.dummy_engine(), lambda name: _stacked(versions.plain(name)), colds)[-1]


@exhaustive
@pytest.mark.parametrize("choice", ["nvfp4 compressed", "fp8-channel"])
def test_a_trainer_whose_experts_are_stacked(tmp_path, choice):
    versions = Versions.of(tmp_path, choice)
    assert alone(_from_stacks, versions, versions.cold_loads()).verified


def _without_a_layout(versions, colds, fault):
    from fp8sync.adapters.serving import kernel_layouts
    from fp8sync.adapters.vllm.worker import kernels

    if fault:
        pack = kernel_layouts.Marlin.pack

        def wrongly(layout, loaded):
            """It and `read_back` agree with each other, but not with vLLM."""
            pack(layout, loaded)
            layout.live(layout.matrices[0].scales).view(torch.uint8).view(-1)[3] ^= 1

        kernel_layouts.Marlin.pack, kernel_layouts.Marlin.read_back = wrongly, lambda *_: []
    else:
        kernels.LINEAR_LAYOUTS.clear(), kernels.MARLIN_EXPERTS.clear()
    return from_both(versions, colds)


@pytest.mark.parametrize(("choice", "fault"), [("nvfp4 compressed", False), rarely("mxfp4 Quark", True)])
def test_a_kernel_with_no_layout_or_a_wrong_one_goes_through_vllms_post_processing(tmp_path, choice, fault):
    versions = Versions.of(tmp_path, choice)
    from_bf16, from_checkpoints = alone(_without_a_layout, versions, versions.cold_loads(), fault)
    assert from_checkpoints.converted == {} and not from_checkpoints.verified
    assert set(from_bf16.converted) < set(from_checkpoints.engines[0].unverified)  # so are the biases
    (note,) = from_checkpoints.engines[0].notes
    assert "MarlinExperts" in note and "own post-processing" in note


def _shaped_by_its_scales(versions):
    """As Humming does in MXFP4. Only the second of the trial's random weights have this range of scales."""
    cpu_formats.install()
    from vllm.model_executor.kernels.linear import MarlinMxFp4LinearKernel

    post_process = MarlinMxFp4LinearKernel.process_weights_after_loading

    def with_a_second_scale(kernel, layer):
        spread = layer.weight_scale.view(torch.uint8).aminmax()
        post_process(kernel, layer)
        layer.second_scale = torch.ones(2 if (spread.min, spread.max) == (118, 126) else 1)

    MarlinMxFp4LinearKernel.process_weights_after_loading = with_a_second_scale
    engine = InProcess(versions.folder / "a", {}, load_format="auto")
    with pytest.raises(RefusedError, match="second_scale again in the same form"):
        Bridge(TensorSource(versions.plain("b")), [VllmLLM(engine.llm)]).connect()


@exhaustive
def test_a_kernel_that_chooses_its_shapes_by_the_weights_is_refused_on_connecting(tmp_path):
    alone(_shaped_by_its_scales, Versions.of(tmp_path, "mxfp4"))


def _on_flashinfer(versions, name):
    """FlashInfer's real post-processing swaps gate and up, and derives scales that only its kernel object holds."""
    from vllm.model_executor.layers.fused_moe.experts.flashinfer_cutlass_moe import FlashInferExperts
    from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend

    zoo.allow_on_cpu()
    cpu_formats.install()
    cpu_formats.select_experts("fp8", Fp8MoeBackend.FLASHINFER_CUTLASS, FlashInferExperts)
    engine = InProcess(versions.folder / name) if name else InProcess(versions.folder / "bf16", versions.config)
    method = zoo.model_of(engine).model.layers[1].mlp.experts.routed_experts.quant_method
    kernel = method.moe_kernel.fused_experts
    read = [kernel.g1_alphas, kernel.g2_alphas, kernel.a1_gscale, kernel.a2_gscale, kernel.a1_scale]
    if not name:
        Bridge(TensorSource(versions.quantized("b")), [VllmLLM(engine.llm)]).sync()
        assert method.moe_kernel.fused_experts is kernel
    return engine.inspect("bits"), [tensor.tolist() for tensor in read]


@exhaustive
def test_what_a_kernel_object_derives_is_refilled_where_it_is(tmp_path):
    versions = Versions.of(tmp_path, "fp8-tensor ModelOpt")
    assert alone(_on_flashinfer, versions, None) == alone(_on_flashinfer, versions, "b")


def _calibrated(versions, colds):
    """The engine's own scales are poisoned with the rest, as by sleep level 2."""
    engine = InProcess(versions.folder / "b", {}, all_formats=True, load_format="auto")
    return a_b_a(engine, versions.plain, colds)[-1]


def _uncalibrated(versions, colds, advice):
    engine = versions.dummy_engine()
    with pytest.raises(RefusedError, match=f"calibrated activation scale.*dummy weights.*{advice}"):
        Bridge(TensorSource(versions.plain("a")), [VllmLLM(engine.llm)]).sync()
    return a_b_a(engine, versions.quantized, colds)[-1]


@exhaustive
@pytest.mark.parametrize(
    ("choice", "advice"),
    [
        ("nvfp4 W4A4", "W4A16_NVFP4"),
        ("nvfp4 compressed W4A4", "W4A16_NVFP4"),
        ("nvfp4 Quark", "W4A16_NVFP4"),
        ("fp8-tensor static", "dynamic"),
    ],
)
def test_activation_scales_are_the_checkpoints_or_the_trainers(tmp_path, choice, advice):
    versions = Versions.of(tmp_path, choice)
    colds = versions.cold_loads()
    kept = alone(_calibrated, versions, colds)
    assert kept.verified and "stay as they were calibrated" in kept.engines[0].notes[0]
    given = alone(_uncalibrated, versions, colds, advice)
    assert (given.verified, given.left_out, given.engines[0].notes) == (True, [], ())


def _on_other_kernels(versions, name, linear_kernel, backend):
    """Loads the checkpoint `name`, or syncs the BF16 of "b" over "a". The post-processing is the kernels' own."""
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe.oracle import fp8, nvfp4
    from vllm.platforms import PlatformEnum

    zoo.allow_on_cpu()
    cpu_formats.install()
    torch.Tensor.cuda = lambda tensor: tensor  # vLLM's swizzle ends with this
    kernel = getattr(linear, linear_kernel)
    kernel.is_supported = classmethod(lambda *_: (True, None))
    linear._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = [kernel]
    format, member = backend.split()
    oracle, backends = (fp8, fp8.Fp8MoeBackend) if format == "fp8" else (nvfp4, nvfp4.NvFp4MoeBackend)
    cpu_formats.select_experts(format, backends[member], oracle.backend_to_kernel_cls(backends[member])[0])
    if name:
        return InProcess(versions.folder / name).inspect("bits"), None
    engine = InProcess(versions.folder / "a", {}, load_format="auto")
    addresses = engine.inspect("addresses")
    engine.inspect("poison")
    report = Bridge(TensorSource(versions.plain("b")), [VllmLLM(engine.llm)]).sync()
    assert engine.inspect("addresses") == addresses
    return engine.inspect("bits"), report


@exhaustive
@pytest.mark.parametrize(
    ("choice", "linear_kernel", "backend"),
    [
        ("nvfp4 compressed W4A4", "CutlassNvFp4LinearKernel", "nvfp4 VLLM_CUTLASS"),
        ("nvfp4 W4A4", "FlashInferCutlassNvFp4LinearKernel", "nvfp4 VLLM_CUTLASS"),
        ({"experts": "fp8-block ModelOpt", "": "nvfp4"}, "MarlinNvFp4LinearKernel", "fp8 MARLIN"),
    ],
)
def test_experts_with_no_layout_beside_layers_with_one(tmp_path, choice, linear_kernel, backend):
    """Blackwell's kernels multiply the activation scales that the engine loaded into the weights' scales."""
    versions = Versions.of(tmp_path, choice)
    (bits, report), (cold, _) = (
        alone(_on_other_kernels, versions, name, linear_kernel, backend) for name in (None, "b")
    )
    assert_same_ranks(bits, cold)
    assert set(report.engines[0].unverified) == {name for name in report.converted if ".experts." in name}


@exhaustive
def test_a_kernels_constants_come_back_after_they_are_lost(tmp_path):
    """CUTLASS reads experts as they are loaded, and keeps their strides in tensors."""
    versions = Versions.of(tmp_path, "fp8-channel")
    kernels = "MarlinNvFp4LinearKernel", "fp8 VLLM_CUTLASS"
    (bits, report), (cold, _) = (alone(_on_other_kernels, versions, name, *kernels) for name in (None, "b"))
    assert_same_ranks(bits, cold)
    assert report.verified and any("strides" in name for name in bits[0])


def _gpt_oss_on_triton(versions, name):
    """Returns the engine's bits, and those of the tensors that its kernel reads through wrappers."""
    from vllm.utils.import_utils import has_triton_kernels

    assert has_triton_kernels()
    from triton_kernels.tensor_details import layout
    from vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe import OAITritonExperts
    from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend

    zoo.allow_on_cpu()
    cpu_formats.install()
    cpu_formats.select_experts("mxfp4", Mxfp4MoeBackend.TRITON, OAITritonExperts)
    OAITritonExperts._supports_current_device = staticmethod(lambda: True)
    layout.make_default_matmul_mxfp4_w_layout = lambda **axis: (layout.HopperMXValueLayout, axis)
    layout.make_default_matmul_mxfp4_w_scale_layout = lambda **options: (layout.HopperMXScaleLayout, options)
    engine = zoo.start_engine(versions.folder / (name or "bf16"), None if name else versions.config)
    experts = zoo.model_of(engine).model.layers[1].mlp.experts.routed_experts
    config = experts.quant_method.moe_kernel.fused_experts.quant_config
    wrapped = [experts.w13_weight_triton, experts.w2_weight_triton, config.w1_precision.weight_scale]
    read = [wrapper.storage.data for wrapper in wrapped] + [config.w1_bias]
    for version in () if name else "ab":
        Bridge(TensorSource(versions.plain(version)), [VllmLLM(engine.llm)]).sync()
    return engine.inspect("bits"), [tensor.tolist() for tensor in read]


@exhaustive
def test_gpt_oss_on_the_kernel_that_hopper_gets(tmp_path):
    architectures.write(tmp_path / "bf16", "gpt_oss", intermediate_size=256)
    versions = Versions.from_bf16(tmp_path, quantized.quantize_gpt_oss)
    (bits, read), (cold_bits, cold_read) = (alone(_gpt_oss_on_triton, versions, name) for name in (None, "b"))
    assert_same_ranks(bits, cold_bits)
    assert (read == cold_read) is True


def _deltas_and_faults(versions, colds):
    from fp8sync.adapters.serving.kernel_layouts import Marlin

    engine = versions.dummy_engine()
    live = versions.quantized("a")
    pack = Marlin.pack

    def flipping(layout, loaded):
        pack(layout, loaded)
        layout.live(layout.matrices[-1].live_values).view(-1)[5] ^= 4

    with Bridge(TensorSource(live), [VllmLLM(engine.llm)], delta=True, link="shm") as bridge:
        sizes = [bridge.sync().bytes_sent, bridge.sync().bytes_sent]
        assert_same_ranks(engine.inspect("bits"), colds["a"][0])
        engine.inspect("poison")
        sizes.append(bridge.sync().bytes_sent)
        assert_same_ranks(engine.inspect("bits"), colds["a"][0])
        live.update(versions.quantized("b"))
        with mock.patch.object(Marlin, "pack", flipping), pytest.raises(VerificationError, match="kernel's layout"):
            bridge.sync()
        bridge.sync()
    assert_same_ranks(engine.inspect("bits"), colds["b"][0])
    assert engine.generate() == colds["b"][1]
    a_b_a(engine, versions.quantized, colds, staged=True)
    return sizes


@exhaustive
@pytest.mark.parametrize("choice", ["mxfp8", "nvfp4"])
def test_stages_deltas_and_a_failure_halfway(tmp_path, choice):
    """A delta builds on what the layout gives back, and only if that is the last version."""
    versions = Versions.of(tmp_path, choice)
    first, unchanged, after_loss = alone(_deltas_and_faults, versions, versions.cold_loads())
    assert after_loss == first
    assert unchanged < first / 10


def _refusals(versions):
    from vllm.model_executor.parameter import ModelWeightParameter

    engine = versions.dummy_engine()
    before = engine.inspect("bits")

    def refused(match, tensors, **handle):
        with pytest.raises(RefusedError, match=match):
            Bridge(TensorSource(tensors), [VllmLLM(engine.llm, **handle)]).sync()
        assert engine.inspect("bits") == before

    plain, tensors = versions.plain("a"), versions.quantized("a")
    refused("calibrated activation scale.*dummy weights.*W4A16_NVFP4", plain)
    refused("in nvfp4, so it can be written only in place", tensors, reload=True)
    key = "model.layers.0.self_attn.k_proj."
    refused("one scale where the trainer has several", tensors | {f"{key}weight_scale_2": torch.tensor(0.5)})
    refused("only some of the activation scales", {n: t for n, t in tensors.items() if n != f"{key}input_scale"})
    refused("experts.2.down_proj is missing", {n: t for n, t in tensors.items() if "2.down_proj.weight" not in n})
    load = ModelWeightParameter.load_row_parallel_weight

    def reversing(parameter, loaded_weight):
        load(parameter, loaded_weight.flip(0) if parameter.dtype == torch.float8_e4m3fn else loaded_weight)

    with mock.patch.object(ModelWeightParameter, "load_row_parallel_weight", reversing):
        refused("does not put .*proj.weight_scale where", dict(reversed(tensors.items())))


def test_refusals_change_nothing(tmp_path):
    alone(_refusals, Versions.of(tmp_path, "nvfp4 W4A4"))


def _refused(versions, config, match, change):
    zoo.allow_on_cpu()
    engine = InProcess(versions.folder / "bf16", config, all_formats=True)
    for tensors in change(versions.plain("a")):
        with pytest.raises(RefusedError, match=match):
            Bridge(TensorSource(tensors), [VllmLLM(engine.llm)]).sync()


def _as_it_is(tensors):
    return [tensors]


def _with_less_of_the_experts(tensors):
    yield {name: t for name, t in tensors.items() if "experts.3.up_proj" not in name}
    yield {name: t for name, t in tensors.items() if not re.search(r"experts\.\d\.up_proj", name)}
    narrow = {name: t[:, :160] if "down" in name else t[:160] for name, t in tensors.items() if ".experts." in name}
    yield tensors | narrow


@exhaustive
def test_padding_hides_no_missing_or_narrow_expert(tmp_path):
    versions = Versions.of(tmp_path, "mxfp4 Quark", moe_intermediate_size=192)
    alone(_refused, versions, versions.config, "is missing, or smaller than its place", _with_less_of_the_experts)


@exhaustive
def test_a_quantized_router_is_refused(tmp_path):
    versions = Versions.of(tmp_path, "mxfp8")
    alone(_refused, versions, versions.config | {"ignore": ["lm_head"]}, "router model.layers.1.mlp.gate", _as_it_is)
