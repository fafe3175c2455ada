"""What the tests of TRL and verl share: a tiny model that can be prompted, and the check of an engine's bytes."""

import hashlib
import json
import types

import torch
from safetensors.torch import load_file, save_file

from tests.support import oracle
from tests.support.stack import tiny
from tests.support.stack.engines import served_tensors


def write_model(folder, family="qwen3"):
    """With a tokenizer whose words are w0, w1 and so on."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tiny.write(folder, family, eos_token_id=1, pad_token_id=0)
    vocabulary = {f"w{number}": number for number in range(tiny.BASE["vocab_size"] - 2)}
    splitter = Tokenizer(models.WordLevel(vocabulary, unk_token="w2"))
    splitter.add_special_tokens(["\n", "<|im_end|>"])  # verl looks for Qwen's
    splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{{ messages | map(attribute='content') | join(' ') }}"
    special = {"pad_token": "w0", "eos_token": "w1", "unk_token": "w2"}
    PreTrainedTokenizerFast(tokenizer_object=splitter, chat_template=template, **special).save_pretrained(folder)


def write_quantized_model(folder):
    """The same as a checkpoint in blockwise FP8."""
    write_model(folder)
    tensors = oracle.quantize_all(load_file(folder / "model.safetensors"))
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": tiny.quantization_of(tensors)}
    (folder / "config.json").write_text(json.dumps(config))


def served(save, folder):
    """An engine's live tensors. `save(path)` has its worker run `inspect_save`."""
    return served_tensors(types.SimpleNamespace(inspect=lambda _, path: save(path)), folder)


def due_from(weights):
    """What an engine must hold of a trainer's weights: their BF16 values, quantized by the tests' own code."""
    return oracle.quantize_all({name: tensor.detach().bfloat16() for name, tensor in weights.items()})


def fingerprint(tensors):
    """Of the FP8 bytes, to show that they change from sync to sync."""
    fp8 = [oracle.raw(tensor) for _, tensor in sorted(tensors.items()) if tensor.dtype == oracle.E4M3]
    return hashlib.sha1(torch.cat(fp8).numpy()).hexdigest()
