"""Judging by what a real model computes, with no quantizer as the oracle."""

import copy

import torch

from fp8sync.adapters.tensors import ShardSink, shards_of
from fp8sync.adapters.torch import ModuleSource
from fp8sync.bridge import Bridge, Receiver, Remote
from tests.support import oracle
from tests.support.stack.processes import alone

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINED_ON = ["A river carries silt down to the sea, where it", "To sort a list in place, pick a pivot and then move"]
HELD_OUT = (
    "The lighthouse keeper climbed the stairs each evening to trim the lamp. Ships that passed in the night never "
    "knew his name, but they steered by his work. When the storm came in March, he stayed awake for three days, and "
    "in the morning he wrote in the log that nothing had happened. Explain why a prime number has only two divisors."
)


def _empty_engine(model):
    """Room for the projections in FP8, and for the rest in BF16."""
    served = {}
    for name, weight in model.named_parameters():
        served[name] = torch.zeros(weight.shape, dtype=oracle.E4M3 if "proj" in name else torch.bfloat16)
        if "proj" in name:
            served[name + "_scale_inv"] = torch.ones([-(-size // 128) for size in weight.shape])
    return served


def _divergences(steps):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    held_out = tokenizer(HELD_OUT, return_tensors="pt").input_ids
    rollout, served = copy.deepcopy(model), _empty_engine(model)
    optimizer = torch.optim.Adam(model.parameters(), 1e-6)

    @torch.no_grad()
    def divergence():
        for name, weight in rollout.named_parameters():
            scales = served.get(name + "_scale_inv")
            weight.copy_(served[name] if scales is None else oracle.dequantize(served[name], scales))
        theirs = rollout(held_out).logits.log_softmax(-1)
        with torch.autocast("cpu", torch.bfloat16):
            ours = model(held_out).logits.float().log_softmax(-1)
        return (theirs.exp() * (theirs - ours)).sum(-1).mean().item()

    found = []
    with Receiver(ShardSink(shards_of(served))) as receiver:
        with Bridge(ModuleSource(model), [Remote(receiver.address)]) as bridge:
            for step in range(steps + 1):
                if step:
                    optimizer.zero_grad()
                    for advantage, text in zip((1, -1), TRAINED_ON, strict=True):
                        tokens = tokenizer(text, return_tensors="pt").input_ids
                        (advantage * model(tokens, labels=tokens).loss).backward()
                    optimizer.step()
                bridge.sync()
                found.append(divergence())
    return found


def test_the_rollout_stays_as_close_to_a_trainer_with_fp32_masters_as_it_began():
    before, *after = alone(_divergences, 5)
    print(f"MEASURED KL before the first step {before:.4f}, then", [round(value, 4) for value in after])
    assert max(after) <= 1.2 * before
