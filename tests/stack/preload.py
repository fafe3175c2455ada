"""The slow imports, done once in the process that the others fork from."""

import gc
import os

os.environ.update(OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1", NVTE_TORCH_COMPILE="0")

from tests.stack import cpu_vllm

cpu_vllm.install()  # first, since some versions of Megatron-Bridge import vLLM

import deepspeed  # noqa: E402, F401
import megatron.bridge  # noqa: E402, F401
import vllm.entrypoints.llm  # noqa: E402
import vllm.v1.worker.cpu_worker  # noqa: E402, F401

gc.freeze()  # vLLM collects often, and each pass over all of this takes a second
