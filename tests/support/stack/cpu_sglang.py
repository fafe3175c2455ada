"""Importing this lets SGLang run on a CPU: stand-ins for its GPU kernels, and processes that fork instead of importing.

Its models, loaders, post-processing, scheduler and server are the real ones.
"""

import gc
import multiprocessing
import os

os.environ.update(OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1", SGLANG_HOST_IP="127.0.0.1")
os.environ.update(SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND="python", SGLANG_NCCL_SO_PATH=os.devnull)

import torch

from tests.support import oracle
from tests.support.stack import absent_kernels  # noqa: F401

# isort: split
import sglang.srt.entrypoints.http_server  # noqa: F401
from sglang.srt.layers.quantization import fp8, marlin_utils_fp4, utils
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
from sglang.srt.layers.rotary_embedding.base import RotaryEmbedding
from sglang.srt.models import registry  # noqa: F401
from sglang.srt.speculative.draft_utils import DraftBackendFactory
from sglang.test.test_marlin_utils import get_weight_perm, marlin_weights


def _blockwise_linear(method, layer, x, bias=None):
    weight = oracle.dequantize(layer.weight.data, layer.weight_scale_inv.data)
    return torch.nn.functional.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


def _quantize(values, scale, **_):
    return (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def _repack(b_q_weight, perm, size_k, size_n, num_bits):
    """By the Python reference that SGLang tests its operator against."""
    packed = b_q_weight.T.contiguous().view(torch.uint8)
    values = torch.stack([packed & 15, packed >> 4], -1).flatten(1).T
    return marlin_weights(values, size_k, size_n, num_bits, get_weight_perm(num_bits))


marlin_utils_fp4.gptq_marlin_repack = _repack
marlin_utils_fp4.marlin_make_workspace = lambda *_: torch.zeros(1, dtype=torch.int32)
fp8.scaled_fp8_quant = utils.scaled_fp8_quant = _quantize
CompressedTensorsConfig._check_scheme_supported = lambda _, least, *__, **___: least <= 90  # as on Hopper
Fp8LinearMethod.apply = _blockwise_linear
RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
DraftBackendFactory._create_backend = lambda *_, **__: None  # a draft is loaded, and never run
torch.cuda.synchronize = lambda *_: None
_tensor = torch.tensor
torch.tensor = lambda *arguments, pin_memory=False, **keywords: _tensor(*arguments, **keywords)
_set_start_method = multiprocessing.set_start_method
multiprocessing.set_start_method = lambda method, force=False: _set_start_method("fork", force)
gc.freeze()
