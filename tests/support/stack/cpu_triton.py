"""Triton's kernels without a GPU: run in its interpreter, or compiled for Hopper and not run.

Triton chooses between the two when it is imported, so each has a process of its own.
"""

import contextlib
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from fp8sync.bridge import kernels

_TORCH_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
compiled = []  # in the compiler's process: the kernel of each launch


@contextlib.contextmanager
def process(set_up):
    """Gives a function that calls another in a process where `set_up` has run."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), set_up) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def on_triton():
    """In this context, host memory is given to the GPU's kernels."""
    return mock.patch.object(kernels, "uses_triton", lambda device: True)


def _cast_as_hopper(values, source, target, rounding):
    """To the nearest even, and saturating for E4M3. The interpreter's own casts truncate, or round ties up."""
    source, target = _TORCH_TYPES[source.name], _TORCH_TYPES[target.name]
    floats = torch.from_numpy(np.array(values).view(np.uint8)).view(source).float()
    if target == torch.float8_e4m3fn:
        floats = floats.clamp(-448, 448)
    return floats.to(target).view(_INTEGERS[target.itemsize]).numpy()


def _dot_as_hopper(builder, left, right, total, *_):
    """One fused multiply-add for each step along the rank. The interpreter's own adds whole products."""
    sums = total.data
    for column, row in zip(left.data.T.astype(np.float64), right.data, strict=True):
        sums = (np.outer(column, row) + sums).astype(np.float32)
    return type(total)(sums, total.dtype.scalar)


def interpret():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    torch.set_num_threads(1)
    interpreter._convert_float = _cast_as_hopper
    interpreter.InterpreterBuilder.create_dot = _dot_as_hopper
    launch, lock = interpreter.GridExecutor.__call__, threading.Lock()

    def one_at_a_time(*arguments, **options):
        """The interpreter's state is global, and a receiver has a thread of its own."""
        with lock, np.errstate(all="ignore"):
            return launch(*arguments, **options)

    interpreter.GridExecutor.__call__ = one_at_a_time


def compile_for_hopper():
    """Each launch goes through the compiler and `ptxas`, with its real arguments, and ends there."""
    import triton
    from triton.backends.compiler import GPUTarget

    hopper = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(hopper)
    run = triton.JITFunction.run
    triton.JITFunction.run = lambda *arguments, warmup, **options: compiled.append(
        run(*arguments, warmup=True, **options)
    )
