"""Checkpoints in the formats besides blockwise FP8, as their producers spell them. They are quantized by the oracle."""

import json
import re
from collections import defaultdict
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from tests.support import oracle, oracle_formats

_QUANTIZED = re.compile(r"(q|k|v|o|gate|up|down|q_a|q_b|kv_b|qkv|gate_up)_proj(_with_mqa)?\.weight$|kv_a_proj_with_mqa")
_FUSED = re.compile(r"\b(q|k|v)_proj|\b(gate|up)_proj|\b(q_a_proj|kv_a_proj_with_mqa)")
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_FP4 = _FP8 | {"num_bits": 4}
_BY_32 = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_BY_16 = {"strategy": "tensor_group", "group_size": 16}
_QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
_QUARK_MX = {"qscheme": "per_group", "group_size": 32, "is_dynamic": False, "scale_format": "e8m0"}
_QUARK_NVFP4 = _QUARK_MX | {"dtype": "fp4", "group_size": 16}


class Spelling(NamedTuple):
    format: str
    config: dict
    exclusions: str = "ignore"  # the config's key for them
    keys: tuple = ("weight", "weight_scale", "weight_scale_2")
    input_scale: str = ""  # the key of a calibrated activation scale, if the layers have one


def _fp8(activations, **more):
    config = {"quant_method": "fp8", "activation_scheme": activations}
    return Spelling("fp8-tensor", config, "ignored_layers", **more)


def _modelopt(format, algorithm, **more):
    return Spelling(format, {"quant_method": "modelopt", "quant_algo": algorithm}, **more)


def _compressed(format, name, weights, inputs=None, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": name, "config_groups": {"group_0": group}}
    keys = ("weight_packed" if "pack" in name else "weight", "weight_scale", "weight_global_scale")
    return Spelling(format, config, keys=keys, **more)


def _quark(format, weight, inputs=None, **more):
    config = {"quant_method": "quark", "global_quant_config": {"weight": weight, "input_tensors": inputs}}
    config |= {"layer_quant_config": {}, "layer_type_quant_config": {}}
    return Spelling(format, config | {"export": {"kv_cache_group": [], "pack_method": "reorder"}}, "exclude", **more)


_PER_TOKEN = _FP8 | {"strategy": "token", "dynamic": True}
_PER_CHANNEL = _QUARK_FP8 | {"qscheme": "per_channel"}
SPELLINGS = {
    "fp8-tensor": _fp8("dynamic"),
    "fp8-tensor static": _fp8("static", input_scale="input_scale"),
    "fp8-tensor ModelOpt": _modelopt("fp8-tensor", "FP8", input_scale="input_scale"),
    "fp8-channel": _compressed("fp8-channel", "float-quantized", _FP8 | {"strategy": "channel"}, _PER_TOKEN),
    "fp8-channel ModelOpt": _modelopt("fp8-channel", "FP8_PER_CHANNEL_PER_TOKEN"),
    "fp8-channel Quark": _quark("fp8-channel", _PER_CHANNEL, _PER_CHANNEL | {"is_dynamic": True}),
    "fp8-block ModelOpt": _modelopt("fp8-block", "FP8_PB_WO"),
    "mxfp8": _modelopt("mxfp8", "MXFP8"),
    "mxfp8 compressed": _compressed("mxfp8", "mxfp8-quantized", _FP8 | _BY_32, _FP8 | _BY_32 | {"dynamic": True}),
    "nvfp4": _modelopt("nvfp4", "W4A16_NVFP4"),
    "nvfp4 W4A4": _modelopt("nvfp4", "NVFP4", input_scale="input_scale"),
    "nvfp4 compressed": _compressed("nvfp4", "nvfp4-pack-quantized", _FP4 | _BY_16),
    "nvfp4 compressed W4A4": _compressed(
        "nvfp4", "nvfp4-pack-quantized", _FP4 | _BY_16, _FP4 | _BY_16 | {"dynamic": "local"},
        input_scale="input_global_scale",
    ),
    "nvfp4 Quark": _quark(
        "nvfp4", [_QUARK_NVFP4, _QUARK_FP8], [_QUARK_NVFP4 | {"is_dynamic": True}, _QUARK_FP8],
        input_scale="input_scale_2",
    ),
    "mxfp4": _compressed("mxfp4", "mxfp4-pack-quantized", _FP4 | _BY_32),
    "mxfp4 Quark": _quark("mxfp4", _QUARK_MX | {"dtype": "fp4"}),
}  # fmt: skip


def spelling_for(format, config):
    """The name of the first spelling of `format` that has this config's method."""
    wanted = format, config["quant_method"]
    return next(name for name, each in SPELLINGS.items() if (each.format, each.config["quant_method"]) == wanted)


def quantize(tensors, choice):
    """Returns the checkpoint's tensors and its quantization_config.

    `choice` names a spelling, or maps patterns of weights' names to one. The first match counts, and a weight that has
    none stays as it is. Several spellings must all be ModelOpt's.
    """
    choice = {"": choice} if isinstance(choice, str) else choice
    chosen = {}
    for name in filter(_QUANTIZED.search, tensors):
        spelling = next((spelling for pattern, spelling in choice.items() if re.search(pattern, name)), None)
        chosen |= {name: SPELLINGS[spelling]} if spelling else {}
    amaxes = defaultdict(float)
    for name in chosen:
        amaxes[_group(name)] = max(amaxes[_group(name)], tensors[name].abs().max().item())
    result = {name: tensor for name, tensor in tensors.items() if name not in chosen}
    for name, spelling in chosen.items():
        planes = _planes(spelling, name, tensors[name], amaxes[_group(name)])
        if spelling.input_scale:  # it differs by layer, expert and kind of module, and no training changes it
            numbers = sum(map(int, re.findall(r"\d+", name)))
            planes[spelling.input_scale] = torch.tensor(0.003 * (10 + 5 * ("down" in name) + numbers))
        result |= {name.removesuffix("weight") + key: plane for key, plane in planes.items()}
    plain = [name for name, tensor in tensors.items() if tensor.dim() == 2 and name not in chosen]
    return result, _config(chosen, [name.removesuffix(".weight") for name in plain])


def _group(name):
    """The same for the weights that vLLM fuses."""
    return _FUSED.sub(lambda match: f"fused{match.lastindex}", name)


def _planes(spelling, name, weight, amax):
    if spelling.format == "fp8-block":
        data, scale = oracle.quantize(weight)
        scales = {"weight_scale_inv": scale} if ".experts." in name else {"weight_scale": scale[:, None, :, None]}
        return {"weight": data} | scales
    planes = dict(zip(spelling.keys, oracle_formats.quantize(spelling.format, weight, amax), strict=False))
    is_compressed = spelling.config["quant_method"] == "compressed-tensors"
    if spelling.format in ("fp8-tensor", "fp8-channel") and not is_compressed:
        planes["weight_scale"] = planes["weight_scale"].squeeze()
    if "weight_scale_2" in planes:
        planes["weight_scale_2"] = planes["weight_scale_2"].squeeze()
    if "weight_global_scale" in planes:
        planes["weight_global_scale"] = torch.tensor([2688.0]) / torch.tensor([amax])
    return planes


def _config(chosen, excluded):
    first = next(iter(chosen.values()))
    if all(spelling == first for spelling in chosen.values()):
        return first.config | {first.exclusions: excluded}
    layers = {name.removesuffix(".weight"): {"quant_algo": each.config["quant_algo"]} for name, each in chosen.items()}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "ignore": []}


def quantize_gpt_oss(tensors):
    """The experts' stacks [experts, in, out] in MXFP4, as OpenAI's checkpoints have them."""
    result = {}
    for name, tensor in tensors.items():
        if tensor.dim() != 3:
            result[name] = tensor
            continue
        data, scales = map(torch.stack, zip(*(oracle_formats.quantize("mxfp4", m.T) for m in tensor), strict=True))
        result |= {f"{name}_blocks": data.unflatten(2, (-1, 16)), f"{name}_scales": scales}
    return result, {"quant_method": "mxfp4"}


def save(folder, like, tensors, quantization):
    """A checkpoint of `tensors`, with the config of the checkpoint `like`."""
    folder.mkdir(parents=True)
    config = json.loads((like / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder
