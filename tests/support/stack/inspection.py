"""A vLLM worker extension that shows tests the live parameters."""

import hashlib
import json
import re
from pathlib import Path

import torch

from tests.support import oracle

# Attention's own scales, and the activation scales of compressed-tensors' experts.
_READ_ONLY_WHILE_LOADING = re.compile(r"\.(q|k|v|prob)_(scale|zero_point)$|w(13|2)_input_global_scale$")
_MOSTLY_BUFFERS = re.compile(r"\._(q|k|v)_scale$")  # parameters only in vLLM 0.24's cold load of compressed-tensors
_NO_WEIGHTS = (".kv_cache", "input_scale")  # weight-only kernels leave the latter uninitialized
_DERIVED = ("W_UV", "W_UK_T", "hc_attn_fn_broadcast")


def _parameters(model):
    """Those that kernels read, with tensors that are derived from them, and the constants of experts' kernels."""
    found = {name: tensor for name, tensor in model.named_parameters() if not getattr(tensor, "retired", False)}
    found = {name: tensor for name, tensor in found.items() if not _READ_ONLY_WHILE_LOADING.search(name)}
    found = {name: tensor for name, tensor in found.items() if not _MOSTLY_BUFFERS.search(name)}
    for name, module in model.named_modules():
        found |= {f"{name}.{key}": getattr(module, key) for key in _DERIVED if getattr(module, key, None) is not None}
        found |= {f"{name}.{key}": value for key, value in vars(module).items() if key.startswith("_experts_")}
    return {name: tensor.data for name, tensor in found.items() if tensor.numel()}


def all_bits(model):
    """A hash of each tensor that the modules and their attention back ends hold, registered or not."""
    found = {}
    for name, module in model.named_modules():
        held = vars(getattr(module, "impl", module)) | vars(module) | module._buffers | module._parameters
        found |= {f"{name}.{key}": tensor for key, tensor in held.items() if torch.is_tensor(tensor)}
    return {
        name: hashlib.sha1(oracle.raw(tensor.data).numpy()).hexdigest()
        for name, tensor in found.items()
        if tensor.numel()
        and not (tensor.is_meta or name.endswith(_NO_WEIGHTS) or _READ_ONLY_WHILE_LOADING.search(name))
    }


def _checksum(model):
    """A tensor, so that a GPU computes it in turn with the forward passes, and nothing waits for it."""
    flat = (tensor.contiguous().view(-1).view(torch.uint8) for tensor in _parameters(model).values())
    return sum(tensor.sum() for tensor in flat)


class Inspector:
    def inspect_bits(self):
        return {
            name: hashlib.sha1(oracle.raw(t).numpy()).hexdigest() for name, t in _parameters(self.get_model()).items()
        }

    def inspect_draft_bits(self):
        parameters = _parameters(self.model_runner.get_draft_model())
        return {name: hashlib.sha1(oracle.raw(tensor).numpy()).hexdigest() for name, tensor in parameters.items()}

    def inspect_addresses(self):
        return {name: tensor.data_ptr() for name, tensor in _parameters(self.get_model()).items()}

    def inspect_save(self, path):
        torch.save({name: tensor.cpu() for name, tensor in _parameters(self.get_model()).items()}, path)

    def inspect_save_bits(self, path):
        Path(path).write_text(json.dumps(Inspector.inspect_bits(self)))

    def inspect_poison(self):
        with torch.inference_mode():
            for tensor in _parameters(self.get_model()).values():
                tensor.fill_(torch.nan if tensor.is_floating_point() else 0x7B)

    def inspect_kernels(self):
        methods = [getattr(module, "quant_method", None) for module in self.get_model().modules()]
        linear = {type(method.fp8_linear).__name__ for method in methods if hasattr(method, "fp8_linear")}
        return sorted(linear | {method.fp8_backend.name for method in methods if hasattr(method, "fp8_backend")})

    def inspect_checksum(self):
        return [int(_checksum(self.get_model()))]

    def inspect_record_passes(self):
        """From now on, note each forward pass: its tokens, and the weights' checksum before and after it."""
        execute = self.model_runner.execute_model
        self._passes = []

        def recording(batch, *arguments, **keywords):
            before = _checksum(self.get_model())
            output = execute(batch, *arguments, **keywords)
            if batch.total_num_scheduled_tokens:
                self._passes.append((batch.total_num_scheduled_tokens, before, _checksum(self.get_model())))
            return output

        self.model_runner.execute_model = recording

    def inspect_passes(self):
        """Ends the recording, and returns it."""
        del self.model_runner.execute_model
        return [[int(number) for number in recorded] for recorded in self._passes]

    def inspect_resources(self):
        import psutil

        process = psutil.Process()
        on_gpu = torch.cuda.memory_reserved() if torch.cuda.is_available() else 0
        return {"rss": process.memory_info().rss, "descriptors": process.num_fds(), "gpu": on_gpu}

    def inspect_peak(self):
        """The rise in allocated GPU memory since the last call."""
        rise = torch.cuda.max_memory_allocated() - getattr(self, "_inspected_level", 0)
        torch.cuda.reset_peak_memory_stats()
        self._inspected_level = torch.cuda.memory_allocated()
        return [rise]

    def inspect_mute_replica(self, index):
        """That replica's next call back to a trainer is lost."""
        from fp8sync.adapters.serving import worker_end

        if self.parallel_config.data_parallel_index == int(index):
            announce = worker_end.announce
            worker_end.announce = lambda *_: setattr(worker_end, "announce", announce)

    def inspect_save_by_replica(self, folder):
        """vLLM returns only the first data-parallel replica's results."""
        Path(folder, f"replica-{self.parallel_config.data_parallel_index}.json").write_text(
            json.dumps(self.inspect_bits())
        )
