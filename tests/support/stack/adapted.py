"""Models with PEFT's adapters, and PEFT's own merge of them."""

import copy

import torch

from tests.support.stack.modules import save


def adapt(model, seed=0, **settings):
    """With factors of a few bits, so that their product is the same in any order of summation."""
    from peft import LoraConfig, get_peft_model

    adapted = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 8} | settings))
    generator = torch.Generator().manual_seed(seed)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = (torch.randint(-3, 4, parameter.shape, generator=generator) / 32).to(parameter.dtype)
    return adapted


def merged_by_peft(adapted, folder):
    return save(copy.deepcopy(adapted).merge_and_unload(), folder)
