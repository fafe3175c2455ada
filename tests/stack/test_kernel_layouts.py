"""Each kernel layout against vLLM's own post-processing, on vLLM's own layers."""

import contextlib
import copy
import itertools
import os
import tempfile
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fp8sync.bridge.formats import FP8, Format
from tests.support.stack import cpu_marlin, cpu_triton, tiny
from tests.support.stack.marlin_shuffle import _launches, triton_equals_torch
from tests.support.stack.processes import alone

_NUMBERS = itertools.count()


def _modelopt(algorithm):
    return {"quant_method": "modelopt_mxfp8" if algorithm == "MXFP8" else "modelopt_fp4", "quant_algo": algorithm}


def _compressed(format, bits, size, activations=False):
    weights = {"num_bits": bits, "type": "float", "symmetric": True, "group_size": size}
    weights |= {"strategy": "tensor_group"} if size == 16 else {"strategy": "group", "scale_dtype": "torch.uint8"}
    inputs = weights | {"dynamic": "local" if size == 16 else True} if activations else None
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"0": group}, "ignore": []}


def _quark(dtype, size):
    weight = {"dtype": dtype, "qscheme": "per_group", "group_size": size, "is_dynamic": False, "scale_format": "e8m0"}
    inputs = weight | {"is_dynamic": True}
    scheme = {"weight": weight, "input_tensors": None if dtype == "fp4" else inputs}
    if size == 16:
        second = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
        scheme = {"weight": [weight, second], "input_tensors": [inputs, second]}
    config = {"global_quant_config": scheme, "layer_quant_config": {}, "layer_type_quant_config": {}, "exclude": []}
    return config | {"quant_method": "quark", "export": {"kv_cache_group": [], "pack_method": "reorder"}}


# Each name starts with its format.
SPELLINGS = {
    "mxfp8 ModelOpt": _modelopt("MXFP8"),
    "mxfp8 compressed-tensors": _compressed("mxfp8-quantized", 8, 32, activations=True),
    "mxfp8 Quark": _quark("fp8_e4m3", 32),
    "nvfp4 ModelOpt": _modelopt("NVFP4"),
    "nvfp4 ModelOpt W4A16": _modelopt("W4A16_NVFP4"),
    "nvfp4 compressed-tensors": _compressed("nvfp4-pack-quantized", 4, 16, activations=True),
    "nvfp4 compressed-tensors W4A16": _compressed("nvfp4-pack-quantized", 4, 16),
    "nvfp4 Quark": _quark("fp4", 16),
    "mxfp4 compressed-tensors": _compressed("mxfp4-pack-quantized", 4, 32),
    "mxfp4 Quark": _quark("fp4", 32),
}
FOR_EXPERTS = SPELLINGS | {"mxfp4 vLLM": {"quant_method": "mxfp4"}, "mxfp4 GPT-OSS": {"quant_method": "gpt_oss_mxfp4"}}
MARLIN = {"mxfp8": "MarlinMxfp8LinearKernel", "nvfp4": "MarlinNvFp4LinearKernel", "mxfp4": "MarlinMxFp4LinearKernel"}
BLACKWELL = {
    "mxfp8": ["FlashInferCutlassMxfp8LinearKernel", "FlashInferCutedslMxfp8LinearKernel"],
    "nvfp4": [
        "CutlassNvFp4LinearKernel",
        *(f"FlashInfer{name}NvFp4LinearKernel" for name in ("Cutlass", "CuteDsl", "Cudnn", "B12x")),
    ],
    "mxfp4": ["FlashInferMxFp4LinearKernel"],
}


@contextlib.contextmanager
def _vllm():
    """vLLM's layers can be made in this context, with Marlin for experts."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExpertsBase
    from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig

    cpu_marlin.install()
    MarlinExpertsBase._supports_current_device = staticmethod(lambda: True)
    QuarkConfig._check_scheme_supported = lambda *_, **__: True
    torch.Tensor.cuda = lambda tensor: tensor  # vLLM's swizzle ends with this
    torch.set_default_dtype(torch.bfloat16)
    with tempfile.TemporaryDirectory() as folder:
        from transformers import AutoConfig

        AutoConfig.for_model("qwen3", architectures=["Qwen3ForCausalLM"], **tiny.BASE).save_pretrained(folder)
        config = EngineArgs(folder, skip_tokenizer_init=True, enforce_eager=True, moe_backend="marlin")
        with set_current_vllm_config(config.create_engine_config()), torch.no_grad():
            distributed.init_distributed_environment(1, 0, os.environ["RENDEZVOUS"], 0, "gloo")
            distributed.initialize_model_parallel()
            yield


def _quantization(spelling):
    from vllm.model_executor.layers.quantization import get_quantization_config

    config = copy.deepcopy(FOR_EXPERTS[spelling])
    return get_quantization_config(config["quant_method"]).from_config(config)


def _linear(spelling, kernel, parts, cols, bias=True, dtype=torch.bfloat16):
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.linear import MergedColumnParallelLinear

    kind = getattr(linear, kernel)
    with (
        mock.patch.object(linear, "_first_usable_kernel", lambda *_: (kind, [])),
        mock.patch.object(linear, "prefers_humming", lambda *_: True),  # else W4A16 does not ask for a kernel
        mock.patch.object(kind, "is_supported", lambda *_: (True, None)),
        mock.patch.object(kind, "can_implement", lambda *_: (True, None)),
    ):
        settings = {"quant_config": _quantization(spelling), "params_dtype": dtype, "prefix": "layer"}
        return MergedColumnParallelLinear(cols, parts, bias=bias, **settings)


def _experts(spelling, hidden, width, **settings):
    from vllm.model_executor.layers.fused_moe import config
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    settings |= {"quant_config": _quantization(spelling), "prefix": f"layers.{next(_NUMBERS)}.experts"}
    platform = mock.Mock(wraps=config.current_platform, is_cuda_alike=lambda: True)  # for experts with no gate
    with mock.patch.object(config, "current_platform", platform):
        return FusedMoEFactory(3, 2, hidden, width, **settings).routed_experts


def _raw(tensor):
    """Its bytes, in the order of memory."""
    tensor = tensor.data
    return tensor.permute(sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))).view(-1).view(torch.uint8)


def _random(layer, seed, largest=0x7E):
    """A loaded form. NVFP4's scales are all bytes up to `largest`, so some are zero or too small for Marlin."""
    torch.manual_seed(seed)
    loaded = {key: torch.empty_like(parameter.data) for key, parameter in layer.named_parameters()}
    for key, tensor in loaded.items():
        if "bias" in key:
            tensor.normal_()
        elif tensor.dtype == torch.float32:  # fused parts share their scale, and experts do not
            tensor.copy_(torch.rand(len(tensor) if key[1].isdigit() else 1, *[1] * (tensor.dim() - 1)).float() + 0.1)
        else:
            _raw(tensor).random_(largest + 1 if "scale" in key and tensor.dtype != torch.uint8 else 0xFF)
    return loaded


def _cold_load(layer, loaded):
    for key, tensor in loaded.items():
        getattr(layer, key).data.copy_(tensor)
    layer.quant_method.process_weights_after_loading(layer)
    return dict(layer.named_parameters(remove_duplicate=False))


def _layouts(layer, format):
    from fp8sync.adapters.vllm.worker.kernels import kernel_of

    layout = kernel_of("layer", layer).layouts.get(format.scheme.name)
    return [layout] if layout else []


def _differing(one, other):
    def is_same(mine, theirs):
        return (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype) and torch.equal(_raw(mine), _raw(theirs))

    assert one.keys() == other.keys()
    return [key for key in one if not is_same(one[key], other[key])]


def _misread(layout, loaded):
    """The keys in which a sync's read-back differs from `loaded`. It must cover every key."""
    parts = list(layout.read_back(loaded))
    assert {part.key for part in parts} == loaded.keys()
    return [part.key for part in parts if part.differs]


def _start(build, spelling):
    """A layer that holds other weights, and its layout."""
    layer, format = build(), Format.named(spelling.split()[0])
    first = _random(layer, 0)
    live = _cold_load(layer, first)
    (kind,) = _layouts(layer, format)
    return live, kind(layer, format, {key: tensor.to("meta") for key, tensor in first.items()})


class _NoWaiting(TorchDispatchMode):
    """Fails on an operation for which the host would wait for a GPU."""

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags), operation
        return operation(*arguments, **keywords or {})


def _check(build, spelling):
    live, layout = _start(build, spelling)
    addresses = {key: tensor.data_ptr() for key, tensor in live.items()}
    for largest in (0x7E, 0x63):
        cold = build()
        loaded = _random(cold, largest, largest)
        untouched = copy.deepcopy(loaded)
        for tensor in live.values():
            _raw(tensor).fill_(0xA5)
        layout.pack(loaded)
        assert not _differing(live, _cold_load(cold, loaded))
        assert not _differing(layout.unpack(), untouched)
        assert not _differing(loaded, untouched)
    assert {
        key: tensor.data_ptr() for key, tensor in layout.module.named_parameters(remove_duplicate=False)
    } == addresses

    with _NoWaiting():
        layout.pack(loaded)
        list(layout.read_back(loaded))
    layout.pack(loaded)
    assert not _misread(layout, loaded)

    # The last byte is padding, if there is any.
    for key, tensor in live.items():
        for place in (0, tensor.nbytes // 2, tensor.nbytes - 1, int(torch.randint(tensor.nbytes, ()))):
            layout.pack(loaded)
            _raw(tensor)[place] ^= 1 << int(torch.randint(8, ()))
            assert _misread(layout, loaded), f"a flipped bit in byte {place} of {key} went unnoticed"


def _check_all(cases):
    # A portion is then one or two of the three experts.
    with _vllm(), mock.patch("fp8sync.adapters.serving.kernel_layouts.planewise.PORTION_BYTES", 1 << 15):
        for build, spelling, *arguments, settings in cases:
            try:
                _check(lambda: build(spelling, *arguments, **settings), spelling)  # noqa: B023
            except Exception as error:
                raise AssertionError(f"{spelling} {arguments} {settings}") from error


def test_marlins_linear_layers_get_the_bytes_of_a_cold_load_and_are_read_back():
    # Whole tiles; padded rows and columns, in each of Marlin's two ways.
    shapes = [([64, 64], 384, False), ([40, 8], 96, True), ([72, 32, 16], 160, True)]
    cases = [(_linear, name, MARLIN[name[:5]], *shape, {}) for name in SPELLINGS for shape in shapes]
    alone(_check_all, cases)


@pytest.mark.newest_vllm
def test_marlins_experts_get_the_bytes_of_a_cold_load_and_are_read_back():
    cases = [(_experts, name, 256, 128, {}) for name in FOR_EXPERTS]
    cases += [(_experts, name, 128, 96, {}) for name in FOR_EXPERTS if name != "mxfp4 compressed-tensors"]
    cases += [(_experts, name, 256, 128, {"has_bias": True}) for name in ("mxfp4 vLLM", "mxfp4 GPT-OSS", "mxfp4 Quark")]
    cases += [(_experts, "nvfp4 ModelOpt", 192, 48, {"activation": "relu2_no_mul", "ckpt_names": ("up", "down", None)})]
    alone(_check_all, cases)


def test_blackwells_linear_layers_get_the_bytes_of_a_cold_load_and_are_read_back():
    cases = [
        (_linear, name, kernel, *shape, {})
        for name in SPELLINGS
        for kernel in BLACKWELL[name[:5]]
        for shape in [([128, 128], 256), ([136, 4], 96)]
        if "W4A16" not in name
    ]
    alone(_check_all, cases)


def _every_largest_scale():
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4 as theirs

    from fp8sync.adapters.serving.kernel_layouts.marlin_nvfp4 import Encoding

    for largest in range(0x7F):
        scales = torch.arange(128, dtype=torch.uint8).clamp(max=largest)
        values = scales.view(torch.float8_e4m3fn).bfloat16().repeat_interleave(4)[None]  # vLLM reorders each four
        codes, factor = theirs.nvfp4_marlin_process_scales(values, a_dtype=torch.bfloat16)
        codes = codes.view(torch.uint8)[0, ::4]
        encoding = Encoding.stretched(scales)
        assert torch.equal(encoding.encode[scales.int()], codes)
        assert encoding.gain == theirs.nvfp4_marlin_process_global_scale(torch.ones(1), torch.bfloat16) / factor
        # Of all that the kernel could hold, only vLLM's code reads back as the given scale.
        given = scales[:, None].expand(128, 256)
        read = encoding.with_dropped(encoding.decode.repeat(128, 1), given)
        assert torch.equal(read == given, torch.arange(256) == codes[:, None])


def _what_is_not_served():
    _every_largest_scale()
    with _vllm():
        name, nvfp4 = "nvfp4 ModelOpt W4A16", Format.named("nvfp4")
        _, layout = _start(lambda: _linear(name, MARLIN["nvfp4"], [64, 64], 128), name)
        assert set(layout.unpack()) == {"weight", "bias"}, "the scales cannot be read back without a pack"
        # A later read-back, such as for a delta, has all but the scales that Marlin drops.
        loaded = _random(_linear(name, MARLIN["nvfp4"], [64, 64], 128), 1)
        layout.pack(loaded)
        layout.unpack()
        scales = _raw(loaded["weight_scale"])
        assert _differing(layout.unpack(), loaded) == ["weight_scale"]
        scales[scales < 8] = 0  # E4M3's subnormals
        assert not _differing(layout.unpack(), loaded)

        # Fused parts that disagree, and a scale that overflows in Marlin's form.
        for scales in ([0.5, 0.25], [1024.0, 1024.0]):
            loaded["weight_scale_2"] = torch.tensor(scales, dtype=torch.float32)
            layout.pack(loaded)
            assert _differing(layout.unpack(), loaded) == ["weight_scale_2"]

        assert not _layouts(layout.module, FP8)
        assert not _layouts(_linear(name, MARLIN["nvfp4"], [64], 128, dtype=torch.float16), nvfp4)
        for kernel in ("HummingNvFp4LinearKernel", "FlashInferTrtllmNvFp4LinearKernel", "EmulationNvFp4LinearKernel"):
            assert not _layouts(_linear("nvfp4 ModelOpt", kernel, [64], 128), nvfp4)
        layout.module._retain_weight_for_gather = True
        assert not _layouts(layout.module, nvfp4)


def test_only_what_vllm_itself_drops_is_excused_and_other_kernels_are_left_to_vllm():
    alone(_what_is_not_served)


def test_the_triton_kernel_equals_torch_in_the_interpreter():
    with cpu_triton.process(cpu_triton.interpret) as interpreted:
        interpreted(triton_equals_torch, "cpu")


def _compile():
    from fp8sync.adapters.serving.kernel_layouts import marlin_gpu

    cpu_triton.compile_for_hopper()
    for plain, tiled, tiling, table, undo in _launches():
        marlin_gpu.move(plain, tiled, tiling, table, undo)
        if undo:
            marlin_gpu.differs(plain, tiled, tiling, table)
    return [len(kernel.asm["cubin"]) for kernel in cpu_triton.compiled]


def test_the_triton_kernel_compiles_for_hopper():
    sizes = alone(_compile)
    assert len(sizes) == 24 and all(sizes)
