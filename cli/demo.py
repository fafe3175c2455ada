"""`fp8sync demo`: a tiny model learns one sentence. Run as a module, this file is its rollout process."""

from collections.abc import Mapping
from typing import Annotated

import torch
import typer
from torch.nn import functional

from fp8sync.adapters.tensors import CallbackSink, TensorSource
from fp8sync.bridge import Bridge, Receiver, Remote, VerificationError
from fp8sync.bridge.formats.fp8_block import dequantize, quantize
from fp8sync.cli.child import answer, child

TEXT = b"the engine serves the very bytes that the trainer has."
CONTEXT = 16
SHAPES = {"embed": (128, 16), "up_proj": (512, 256), "down_proj": (256, 512), "head": (128, 256)}
Weights = Mapping[str, torch.Tensor]


def _logits(weights: Weights, windows: torch.Tensor) -> torch.Tensor:
    """The scores of the next byte after each window of `CONTEXT` bytes."""
    state = weights["embed"][windows].flatten(1)
    hidden = functional.linear(state, weights["up_proj"]).relu()
    state = state + functional.linear(hidden, weights["down_proj"])
    return functional.linear(state, weights["head"])


def _loss(weights: Weights) -> torch.Tensor:
    tokens = torch.tensor([*bytes(CONTEXT), *TEXT])  # zeros fill the first window
    windows = tokens.unfold(0, CONTEXT, 1)[:-1]
    return functional.cross_entropy(_logits(weights, windows), tokens[CONTEXT:])


def _encode(masters: Weights) -> dict[str, torch.Tensor]:
    """Projections in blockwise FP8 and the rest in BF16, under a checkpoint's names."""
    tensors = {}
    for name, master in masters.items():
        if name.endswith("_proj"):
            tensors[f"{name}.weight"], tensors[f"{name}.weight_scale_inv"] = quantize(master.detach())
        else:
            tensors[f"{name}.weight"] = master.detach().bfloat16()
    return tensors


def _decode(tensors: Weights) -> dict[str, torch.Tensor]:
    """The FP32 values of what `_encode` made."""
    weights = {}
    for name in SHAPES:
        stored = tensors[f"{name}.weight"]
        if name.endswith("_proj"):
            weights[name] = dequantize(stored, tensors[f"{name}.weight_scale_inv"])
        else:
            weights[name] = stored.float()
    return weights


def _train_step(masters: Weights, tensors: dict[str, torch.Tensor], optimizer: torch.optim.Optimizer) -> None:
    """Update the FP32 `masters`, and encode them into `tensors` again."""
    optimizer.zero_grad()
    # The term that is added is zero. So the forward pass sees the encoded values, and the masters get their gradients.
    weights = {name: value + (masters[name] - masters[name].detach()) for name, value in _decode(tensors).items()}
    _loss(weights).backward()
    optimizer.step()
    tensors.update(_encode(masters))


def demo(steps: Annotated[int, typer.Option(min=1, help="How many steps to train.")] = 12) -> None:
    """Train a small FP8 model here, and sync it to a rollout process after each step. Needs no GPU."""
    torch.manual_seed(0)
    torch.set_num_threads(1)  # in both processes, so that they also add in the same order
    masters = {name: (torch.randn(shape) / shape[1] ** 0.5).requires_grad_() for name, shape in SHAPES.items()}
    optimizer = torch.optim.Adam(masters.values(), lr=4e-3)
    tensors = _encode(masters)
    with child("fp8sync.cli.demo") as ask, Bridge(TensorSource(tensors), [Remote(ask("address"))]) as bridge:
        print("version  sync ms  trainer loss  rollout loss  the rollout writes")
        for _ in range(steps):
            _train_step(masters, tensors, optimizer)
            report = bridge.sync()
            own = _loss(_decode(tensors)).item()
            theirs, text = ask("evaluate")
            print(f"{report.version:7}  {report.seconds * 1e3:7.1f}  {own:12.8f}  {theirs:12.8f}  {text}", flush=True)
            if own != theirs:
                raise VerificationError("the rollout's loss is not the trainer's")
    print(f"Each sync moved {report.bytes_sent:,} bytes, exact and verified by reading them back.")


def _serve() -> None:
    torch.set_num_threads(1)
    weights: dict[str, torch.Tensor] = {}

    def evaluate() -> tuple[float, str]:
        """The loss on the weights last received, and the text that they write."""
        tokens = [*bytes(CONTEXT)]
        for _ in TEXT:
            window = torch.tensor([tokens[-CONTEXT:]])
            tokens.append(int(_logits(weights, window).argmax()))
        characters = map(chr, tokens[CONTEXT:])
        return _loss(weights).item(), "".join(each if each.isprintable() else "?" for each in characters)

    with Receiver(CallbackSink(lambda _, tensors: weights.update(_decode(tensors)))) as receiver:
        answer(address=lambda: receiver.address, evaluate=evaluate)


if __name__ == "__main__":
    _serve()
