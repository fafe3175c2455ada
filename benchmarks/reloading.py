"""A vLLM worker extension that times vLLM's own reload of a checkpoint which is already on the worker's device."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from benchmarks.common import timed
from tests.stack import cpu_formats
from tests.stack.inspection import Inspector

if not torch.cuda.is_available():  # a worker imports its extension before it builds the model
    cpu_formats.install()


class Reloader(Inspector):
    def inspect_kernels(self) -> list[str]:
        """With those of ModelOpt's methods, which serve MXFP8 and NVFP4."""
        methods = [getattr(module, "quant_method", None) for module in self.get_model().modules()]
        linear = {type(method.kernel) for method in methods if hasattr(method, "kernel")}
        experts = {method.experts_cls for method in methods if getattr(method, "experts_cls", None)}
        return sorted({*super().inspect_kernels(), *(kind.__name__ for kind in linear | experts)})

    def inspect_reload(self, folder: str, repeats: str) -> dict[str, Any]:
        """The seconds of each reload. Reading the files, moving tensors and pausing the engine are left out."""
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader import reload
        from vllm.model_executor.model_loader.reload.lifecycle import reloads_directly

        model = self.get_model()
        tensors = {}
        for path in sorted(Path(folder).glob("*.safetensors")):
            tensors |= load_file(path, str(self.device))

        def run() -> None:
            reload.start_reload(model)
            model.load_weights(tensors.items())
            reload.finish_reload(model, self.model_config, self.device)

        with torch.no_grad(), set_current_vllm_config(self.vllm_config), self.device:
            for parameter in model.parameters():  # so that a reload which does nothing cannot pass
                parameter.data.zero_()
            if self.device.type == "cuda":
                self.inspect_peak()
            result = {"times": timed(run, int(repeats)), "mode": "direct" if reloads_directly(model) else "layerwise"}
        if self.device.type == "cuda":
            result["engine_peak_bytes"] = self.inspect_peak()[0]
        return result
