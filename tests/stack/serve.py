"""`vllm serve`, with the CPU stand-ins if there is no GPU."""

import torch

if not torch.cuda.is_available():
    from tests.stack import cpu_vllm

    cpu_vllm.install()

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
