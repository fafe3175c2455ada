"""The slow imports, done once in the process that the others fork from."""

import gc
import importlib.util
import os

os.environ.update(OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1", NVTE_TORCH_COMPILE="0")

from tests.support.stack import cpu_vllm

cpu_vllm.install()  # first, since some versions of Megatron-Bridge import vLLM

for trainer in ("deepspeed", "megatron.bridge"):
    if importlib.util.find_spec(trainer.partition(".")[0]):  # a fresh install for TRL has neither
        importlib.import_module(trainer)

import vllm.entrypoints.llm  # noqa: E402
import vllm.v1.worker.cpu_worker  # noqa: E402, F401

gc.freeze()  # vLLM collects often, and each pass over all of this takes a second
