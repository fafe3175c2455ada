"""A model in an SGLang scheduler, as `serving` needs to see it."""

import contextlib
import functools
import logging
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from sglang.srt.layers import parameter
from sglang.srt.model_loader.utils import set_default_torch_dtype

from fp8sync.adapters.replacing import replaced
from fp8sync.adapters.serving.model import Built, Kernel
from fp8sync.adapters.serving.twins import twin_of
from fp8sync.adapters.sglang import releases
from fp8sync.adapters.sglang.kernels import kernel_of

_CONSTANTS = {"normalizer"}  # buffers that follow from the config, and that no checkpoint has


class SglangModel:
    """An `EngineModel`. Make it when `root` is built, before it is loaded. `config` is SGLang's `ModelConfig`."""

    def __init__(self, root: Any, config: Any) -> None:
        self.root = root
        self.dtype = config.dtype
        self.scope = releases.draft_scope if config.is_draft_model else contextlib.nullcontext
        # The modules whose loaders end with `post_load_weights`, and its keywords.
        self.post_loads: dict[Any, dict[str, Any]] = {}
        self._names = {module: name for name, module in root.named_modules()}
        for module in self._names:  # else the dummy loader would make them random
            module._non_persistent_buffers_set.update(module._buffers.keys() & _CONSTANTS)
        self._built = {module: _record(module) for module in self._names}
        layers = [module for module in self._names if getattr(module, "quant_method", None) is not None]
        held = [item for module in layers for item in (vars(module) | module._buffers).items()]
        self.routing_keys: Collection[str] = {key for key, value in held if torch.is_tensor(value)}

    def as_built(self, module: Any) -> Built:
        return self._built.get(module) or _record(module)

    def load(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Leaves out `post_load_weights`, which needs all the weights, and writes to tensors that have no twins."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.scope())
            stack.enter_context(_without_warnings())
            stack.enter_context(replaced(parameter, copy_with_check=torch.Tensor.copy_))  # the plan converts types
            for module in self._names:
                if hasattr(module, "post_load_weights"):
                    stack.enter_context(replaced(module, post_load_weights=functools.partial(self._put_off, module)))
                    stack.callback(vars(module).pop, "_pending_weight_halves", None)  # of tensors that it joins
            self.root.load_weights(weights)

    def _put_off(self, module: Any, *_: Any, **keywords: Any) -> None:
        self.post_loads[module] = {key: value for key, value in keywords.items() if key != "weight_names"}

    def post_load(self) -> None:
        """Take the step that `load` has left out."""
        with self.scope():
            for module, keywords in self.post_loads.items():
                module.post_load_weights(**keywords)

    def post_process(self, module: Any) -> None:
        with self.scope(), set_default_torch_dtype(self.dtype):
            module.quant_method.process_weights_after_loading(module)

    def kernel_of(self, module: Any) -> Kernel | None:
        return kernel_of(self._names.get(module, ""), module)


def _record(module: Any) -> Built:
    stores = module._parameters, module._buffers
    built = Built(*({key: twin_of(each) for key, each in store.items() if each is not None} for store in stores))
    if hasattr(module, "gemma_weight"):  # its loader copies, and then derives that
        vars(built.parameters["weight"]).pop("weight_loader", None)
    return built


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """SGLang's loaders warn of each name that they pass over, and of each parameter that they were not given."""
    logger = logging.getLogger("sglang.srt.models")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
