"""Reading an export's values with the tests' own arithmetic."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support import oracle, oracle_formats


def _format_of(data, scales):
    if data.dtype == torch.uint8:
        return "mxfp4" if scales.dtype == torch.uint8 else "nvfp4"
    if scales.dtype == torch.uint8:
        return "mxfp8"
    return {1: "fp8-tensor", len(data): "fp8-channel"}.get(scales.numel(), "fp8-block")


def _decoded(tensors, name):
    """The weight that the original checkpoint has under `name`, and its format."""
    if f"{name}_blocks" in tensors:
        pairs = zip(tensors[f"{name}_blocks"].flatten(2), tensors[f"{name}_scales"], strict=True)
        return torch.stack([oracle_formats.dequantize("mxfp4", pair).T for pair in pairs]), "mxfp4"
    data = tensors.get(name, tensors.get(f"{name}_packed"))
    scales = tensors.get(f"{name}_scale", tensors.get(f"{name}_scale_inv"))
    if scales is None:
        return data, None
    format = _format_of(data, scales)
    if format == "fp8-block":
        return oracle.dequantize(data, scales.reshape(len(scales), -1)), format
    planes = [data, scales.reshape(len(data) if scales.numel() > 1 else 1, -1), tensors.get(f"{name}_scale_2")]
    return oracle_formats.dequantize(format, [plane for plane in planes if plane is not None]), format


def _restacked(tensors, name, stack):
    experts, _, kind = name.rpartition(".")
    parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
    matrices = [[_decoded(tensors, f"{experts}.{n}.{part}.weight") for part in parts] for n in range(len(stack))]
    result = torch.stack([torch.cat([weight for weight, _ in each]) for each in matrices])
    return result if result.shape == stack.shape else result.mT, matrices[0][0][1]


def write_decoded(original, exported, dtype=None):
    """Returns an unquantized checkpoint of the export's values, and the formats that were found."""
    stored = load_file(exported / "model.safetensors")
    tensors, formats = {}, set()
    for name, tensor in load_file(original / "model.safetensors").items():
        is_unstacked = tensor.dim() == 3 and not any(key.startswith(name) for key in stored)
        weight, format = _restacked(stored, name, tensor) if is_unstacked else _decoded(stored, name)
        tensors[name] = weight.to(dtype or tensor.dtype).contiguous()
        formats.add(format)
    folder = exported.with_name(f"{exported.name}-decoded")
    folder.mkdir()
    shutil.copy(original / "config.json", folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder, formats - {None}
