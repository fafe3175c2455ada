"""A stand-in for the GPU operator that repacks weights for Marlin, so that vLLM's post-processing runs on a CPU.

The order of the values comes from the Python reference that vLLM tests its operator against.
"""

import functools

import torch


def install():
    from vllm import _custom_ops

    _custom_ops.gptq_marlin_repack = repack


def repack(b_q_weight, size_k, size_n, num_bits, perm=(), is_a_8bit=False):
    """`b_q_weight` is int32 [size_k / values in a word, size_n], with the first value in the lowest bits."""
    from vllm.model_executor.layers.quantization.utils.marlin_utils_test import marlin_weights

    assert not len(perm) and not is_a_8bit  # vLLM 0.24 passes these
    assert b_q_weight.dtype == torch.int32
    assert b_q_weight.shape == (size_k * num_bits // 32, size_n)
    assert size_k % 16 == 0 and size_n % 64 == 0, "the operator takes only whole tiles"
    values = _values(b_q_weight.T, num_bits).T
    return marlin_weights(values, size_k, size_n, num_bits, _order(num_bits))


def values_of(repacked, num_bits):
    """The codes in one repacked matrix, as uint8 [size_n, size_k]: for stand-ins that compute with live weights."""
    from vllm.model_executor.layers.quantization.utils.marlin_utils_test import marlin_permute_weights

    shuffled = _values(repacked, num_bits)
    size_k, size_n = shuffled.shape[0] * 16, shuffled.shape[1] // 16
    places = torch.arange(size_k * size_n).view(size_k, size_n)
    origins = marlin_permute_weights(places, size_k, size_n, _order(num_bits))
    values = torch.empty(size_k * size_n, dtype=torch.uint8)
    values[origins.flatten()] = shuffled.flatten()
    return values.view(size_k, size_n).T


def _values(words, num_bits):
    packed = words.contiguous().view(torch.uint8)
    return packed if num_bits == 8 else torch.stack([packed & 15, packed >> 4], -1).flatten(1)


@functools.cache
def _order(num_bits):
    from vllm.model_executor.layers.quantization.utils.marlin_utils_test import get_weight_perm

    return get_weight_perm(num_bits)
