"""The slow imports, done once in the process that the others fork from."""

import os

os.environ.update(OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1", NVTE_TORCH_COMPILE="0")

import megatron.bridge  # noqa: F401

from tests.stack import cpu_vllm

cpu_vllm.install()
