"""fp8sync in a training loop that already exists: three lines before it, and one inside.

    fp8sync receive --listen tcp://127.0.0.1:5555 --out /tmp/served &
    python examples/training_loop.py tcp://127.0.0.1:5555

For Megatron, the source is `MegatronSource(model, auto_bridge)`; for vLLM, the engine is `VllmServer(url)`.
"""

import sys

import torch

from fp8sync.adapters.torch import ModuleSource
from fp8sync.bridge import Bridge, Remote


def train(address: str, steps: int = 3) -> torch.nn.Module:
    model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 256))
    optimizer = torch.optim.Adam(model.parameters())
    source = ModuleSource(model)
    with Bridge(source, [Remote(address)]) as bridge:
        bridge.sync()  # an engine needs weights before its first rollout
        for batch in torch.randn(steps, 32, 256):
            optimizer.zero_grad()
            (model(batch) - batch).square().mean().backward()
            optimizer.step()
            print(bridge.sync())  # `.metrics()` of the report is a flat dict for W&B or TensorBoard
    return model


if __name__ == "__main__":
    train(sys.argv[1])
