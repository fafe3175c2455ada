"""A plain torch or transformers model as a source, however it is wrapped, sharded or adapted."""

from collections.abc import Mapping

import torch
import torch.distributed as dist

from fp8sync.adapters.checkpoint.model_files import ModelFiles
from fp8sync.adapters.module.offer import ModuleLayout, forms_of
from fp8sync.adapters.module.saving import config_json
from fp8sync.adapters.module.state import read_state
from fp8sync.adapters.module.wrappers import body_of, compute_dtype_of, group_of, unwrap
from fp8sync.adapters.views import indexed_device, unless_absent
from fp8sync.bridge.interfaces import Source, recipe_of
from fp8sync.bridge.layout import Layout


class ModuleSource(Source):
    """The parameters and persistent buffers of `model`, read from live memory.

    A transformers model goes under the names and layouts of its checkpoints, any other under its `state_dict` names.
    Wrappers leave no trace in the names, tied weights go once, and PEFT's LoRA adapters are merged on the way.
    With FSDP, ZeRO-3 or tensor parallelism each rank sends its own shards. `group` defaults to DDP's ranks, or to all
    under FSDP or DeepSpeed. `compute_dtype` defaults to what FSDP, DeepSpeed or accelerate was told.
    `device` is where shards that are offloaded to the host are quantized, by default the GPU that they are sharded for.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        group: "dist.ProcessGroup | None" = None,
        power_of_two: bool = True,
        compute_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.model = unwrap(model)
        self.power_of_two = power_of_two
        self._wrapped = model
        self._device = None if device is None else indexed_device(device)
        self.group = group_of(model) if group is None else group
        self._offer: ModuleLayout | None = None
        with unless_absent(self.group):
            self._offer = ModuleLayout(model, read_state(model), self._device)
        self.compute_dtype = compute_dtype_of(model) if compute_dtype is None else compute_dtype
        recipe_of(self)  # refuses a type that is none to compute in
        self._files = ModelFiles(body_of(self.model))
        self.origin = self._files.origin

    def keep_weights(self) -> None:
        """Call it right before an offload: syncs then read the tensors that are still on the GPU, until `let_go`.

        That takes no further memory, but the offload frees none. A model that is trained or loaded meanwhile is read
        from where it lies.
        """
        self.let_go()
        self.layout()
        assert self._offer is not None
        self._offer.keep()

    def let_go(self) -> None:
        if self._offer:
            self._offer.let_go()

    def layout(self) -> Layout:
        if self._offer:
            self._offer.let_go_if_outdated()
        if self._offer and self._offer.get_ready_if_unchanged():
            return self._offer.layout
        state = read_state(self._wrapped)
        if self._offer is None or forms_of(state) != self._offer.forms:
            self._offer = ModuleLayout(self._wrapped, state, self._device)
        self._offer.get_ready(state)
        return self._offer.layout

    def files(self) -> Mapping[str, bytes]:
        layout = self._offer.layout if self._offer else self.layout()
        return self._files.files(config_json(self.model), self.compute_dtype, layout)
