"""A vLLM worker extension that times vLLM's own reload of a checkpoint which is already on the worker's device."""

import json
import re
from collections import Counter
from typing import Any

import torch

from benchmarks import full_size
from benchmarks.common import timed
from fp8sync.adapters.checkpoint.contents import contents_of
from fp8sync.adapters.models.choice import Choice
from fp8sync.adapters.models.fusion import sharing_a_scale
from fp8sync.adapters.tensors import ShardSink, allocate_as_in_files, shards_of
from fp8sync.bridge import Receiver
from tests.support.stack import cpu_formats
from tests.support.stack.inspection import Inspector

if not torch.cuda.is_available():  # a worker imports its extension before it builds the model
    cpu_formats.install()


class Reloader(Inspector):
    def inspect_kernels(self) -> list[str]:
        """With those of ModelOpt's methods, which serve MXFP8 and NVFP4."""
        methods = [getattr(module, "quant_method", None) for module in self.get_model().modules()]
        linear = {type(method.kernel) for method in methods if hasattr(method, "kernel")}
        experts = {method.experts_cls for method in methods if getattr(method, "experts_cls", None)}
        return sorted({*super().inspect_kernels(), *(kind.__name__ for kind in linear | experts)})

    def inspect_largest_layer(self) -> dict[str, int]:
        """The bytes of one decoder layer's parameters."""
        sizes: Counter[str] = Counter()
        for name, parameter in self.get_model().named_parameters():
            if layer := re.search(r"layers\.\d+", name):
                sizes[layer[0]] += parameter.nbytes
        return {"layer_bytes": max(sizes.values())}

    def inspect_receive_checkpoint(self, wanted: str) -> str:
        """Make room for the tensors of an exported checkpoint. Returns the address of a receiver that fills them.

        `wanted` is the JSON list of a shape, a format and its `only`.
        """
        shape, format, only = json.loads(wanted)
        contents = contents_of(full_size.specs_of(shape), [], {}, [], Choice.of(format, only), None)
        specs = [target.spec for target in contents.own]
        _, self._checkpoint = allocate_as_in_files(specs, self.device)
        fused = sharing_a_scale(spec for spec in specs if spec.format.tensor_scale)
        self._receiver = Receiver(ShardSink(shards_of(self._checkpoint), fused=fused)).start()
        return self._receiver.address

    def inspect_reload(self, repeats: str) -> dict[str, Any]:
        """The seconds of each reload of those tensors. Moving them and pausing the engine are left out."""
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader import reload
        from vllm.model_executor.model_loader.reload.lifecycle import reloads_directly

        model = self.get_model()
        self._receiver.close()

        def run() -> None:
            reload.start_reload(model)
            model.load_weights(self._checkpoint.items())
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
