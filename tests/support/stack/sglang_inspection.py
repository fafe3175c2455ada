"""An SGLang plug-in that shows tests the live tensors of each scheduler, through a socket in `$INSPECTION`."""

import hashlib
import os
import threading
import time
from multiprocessing.connection import Client, Listener
from pathlib import Path

import torch

from tests.support import oracle

_KV_SCALES = (".k_scale", ".v_scale")
_DERIVED = ("w_kc", "w_vc", "w_scale", "gemma_weight")


def write_entry_point(folder):
    """Make `folder` one that installs this plug-in when it is on the path."""
    info = folder / "inspection-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: inspection\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[sglang.srt.plugins]\ninspection = {__name__}:register\n")


def ask(folder, what, *arguments):
    """The answer of each scheduler."""
    answers = []
    for path in sorted(Path(folder).glob("*.socket")):
        with Client(str(path)) as scheduler:
            scheduler.send((what, arguments))
            answers.append(scheduler.recv())
    return answers


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    models = []
    HookRegistry.register(
        "sglang.srt.model_loader.loader._initialize_model", lambda model, *_, **__: models.append(model)
    )
    HookRegistry.register(
        "sglang.srt.managers.scheduler.Scheduler.__init__",
        lambda _, scheduler, *__, **___: Inspector(scheduler, models).start(),
        HookType.AFTER,
    )


def tensors_of(model):
    """The parameters, and what SGLang derives from them."""
    found = dict(model.named_parameters())
    for name, module in model.named_modules():
        found |= {f"{name}.{key}": each for key in _DERIVED if torch.is_tensor(each := getattr(module, key, None))}
    return {name: tensor.data for name, tensor in found.items() if tensor.numel()}


class Inspector:
    def __init__(self, scheduler, models):
        self._scheduler = scheduler
        self._model = torch.nn.ModuleList(models)
        self._passes = []

    def start(self):
        name = f"{self._scheduler.tp_group.rank_in_group}-{os.getpid()}.socket"
        listener = Listener(f"{os.environ['INSPECTION']}/{name}")
        threading.Thread(target=self._serve, args=(listener,), daemon=True).start()

    def _serve(self, listener):
        while True:
            with listener.accept() as test:
                what, arguments = test.recv()
                test.send(getattr(self, what)(*arguments))

    def bits(self):
        return {name: hashlib.sha1(oracle.raw(t).numpy()).hexdigest() for name, t in tensors_of(self._model).items()}

    def save(self, path):
        weights = {name: t.cpu() for name, t in tensors_of(self._model[0]).items() if not name.endswith(_KV_SCALES)}
        torch.save(weights, path)

    def kernels(self):
        methods = [getattr(module, "quant_method", None) for module in self._model.modules()]
        return sorted({type(method).__name__ for method in methods if method is not None})

    def addresses(self):
        return {name: tensor.data_ptr() for name, tensor in tensors_of(self._model).items()}

    def poison(self, spared=()):
        with torch.inference_mode():
            for name, tensor in tensors_of(self._model).items():
                if not name.endswith(spared):
                    tensor.fill_(120)
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    def poison_weights(self):
        self.poison(_KV_SCALES)

    def checksum(self):
        return float(self._model[0].lm_head.weight.sum(dtype=torch.float32))

    def record_slowly(self, seconds):
        """From now on, each forward pass takes that long, and is noted: whether it prefills, and on which weights."""
        run = type(self._scheduler).run_batch

        def slowly(batch, *arguments, **keywords):
            time.sleep(seconds)
            self._passes.append((batch.forward_mode.is_extend(), self.checksum()))
            return run(self._scheduler, batch, *arguments, **keywords)

        self._passes = []
        self._scheduler.run_batch = slowly

    def passes(self):
        """Ends the recording, and returns it."""
        del self._scheduler.run_batch
        return self._passes
