"""`vllm serve`, with the CPU stand-ins if there is no GPU."""

import os

import torch

if not torch.cuda.is_available():
    from tests.support.stack import cpu_formats, cpu_vllm

    cpu_vllm.install()
    if os.environ.get("ALL_FORMATS"):
        cpu_formats.install()

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
