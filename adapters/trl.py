"""fp8sync inside TRL. TRL has no extension point for this, so `install` patches it, and all the patches are here."""

import functools
import logging
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from unittest import mock

import torch.distributed as dist

from fp8sync.adapters.models.choice import Choice
from fp8sync.adapters.torch import ModuleSource
from fp8sync.adapters.transformers import saved_specs
from fp8sync.adapters.versions import TRL
from fp8sync.adapters.vllm import VllmLLM, VllmServer, engine_settings
from fp8sync.adapters.vllm.settings import with_own
from fp8sync.bridge import Bridge, Engine, Options

log = logging.getLogger("fp8sync")
_stock: dict[tuple[type, str], Any] = {}  # the methods that are patched, as TRL has them
_syncers: "weakref.WeakKeyDictionary[Any, _Syncer]" = weakref.WeakKeyDictionary()  # by accelerator


def install(
    engine: Mapping[str, Any] | None = None,
    *,
    format: str | None = None,
    only: str | None = None,
    ignore: Sequence[str] = (),
    **options: Any,
) -> None:
    """Have TRL's trainers sync their vLLM engines through fp8sync. Call it before the trainer is made.

    `format`, `only` and `ignore` are as in `engine_settings`, for a colocated `LLM`, and `engine` holds more keywords
    for it. `options` are the bridge's. A later call replaces them all.
    """
    TRL.require()
    Choice.of(format, only)  # refuses a slip now, and not once the model has loaded
    options = {"require_all": True} | options  # TRL generates on every engine, updated or not
    Options.of({key: value for key, value in options.items() if key != "progress"})
    from trl.generation import vllm_generation
    from trl.generation.weight_transfer import WeightTransferClient
    from trl.trainer.async_grpo_trainer import AsyncGRPOTrainer
    from trl.trainer.base_trainer import _BaseTrainer

    def warn_of_unused_choices() -> None:
        if format or only or ignore:
            log.warning("a server keeps the format that it was started in: give --format and --only to `fp8sync serve`")

    @_patch(_BaseTrainer, "__init__")
    def remember_trainer(stock: Callable[..., None], trainer: Any, *arguments: Any, **keywords: Any) -> None:
        stock(trainer, *arguments, **keywords)
        _syncers[trainer.accelerator] = _Syncer(options, trainer)

    @_patch(vllm_generation.VLLMGeneration, "_init_vllm")
    def start_engine(stock: Callable[..., None], generation: Any) -> None:
        """TRL takes no keywords for its `LLM`, and opens a NCCL group with a server."""
        if generation.mode != "colocate":
            warn_of_unused_choices()
        specs = saved_specs(generation.model)  # it also refuses, before the engine starts, what cannot be synced
        make_llm = vllm_generation.LLM

        def llm(**keywords: Any) -> Any:
            settings = engine_settings(specs, format, only=only, ignore=ignore)
            return make_llm(**keywords | with_own(settings, dict(engine or {})))

        with (
            mock.patch.object(vllm_generation, "LLM", llm),
            mock.patch.object(vllm_generation.VLLMClient, "init_communicator"),
        ):
            stock(generation)

    @_patch(vllm_generation.VLLMGeneration, "sync_weights")
    def sync_weights(_: Callable[..., None], generation: Any) -> None:
        if generation.mode == "colocate" and generation.enable_sleep_mode:
            vllm_generation.empty_cache()
            generation.llm.wake_up(tags=["weights"])
            generation._llm_weights_sleeping = False
        syncer = _syncers.setdefault(generation.accelerator, _Syncer(options))
        syncer.sync(generation.model, _engines_of(generation))

    @_patch(WeightTransferClient, "init_weight_transfer")
    def open_no_group(_: Callable[..., None], client: Any) -> None:
        """With no NCCL group, the client sends nothing."""
        warn_of_unused_choices()
        client.vllm.wait_for_server_ready()

    @_patch(AsyncGRPOTrainer, "_streaming_iter")
    def sync_in_place_of_streaming(_: Callable[..., None], trainer: Any) -> Iterable[Any]:
        """Every rank asks for the stream of weights, between TRL's own pause and resume."""
        engines = [VllmServer(trainer.args.vllm_server_base_url)] if trainer.accelerator.is_main_process else []
        in_flight = options.get("in_flight") or "continue"  # TRL lets running requests keep their KV cache
        _syncers[trainer.accelerator].sync(trainer.model, engines, pause="caller", in_flight=in_flight)
        return ()


def _patch(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a method with a function that is given the stock one first."""
    stock = _stock.setdefault((owner, name), getattr(owner, name))

    def replace(function: Callable[..., Any]) -> None:
        @functools.wraps(stock)
        def method(*arguments: Any, **keywords: Any) -> Any:
            return function(stock, *arguments, **keywords)

        setattr(owner, name, method)

    return replace


def _engines_of(generation: Any) -> list[Engine]:
    if generation.mode == "colocate":
        return [VllmLLM(generation.llm)]
    return [VllmServer(generation.vllm_client.base_url)] if generation.accelerator.is_main_process else []


class _Syncer:
    """One trainer's bridge. It is made at the first sync, since accelerate wraps the model only as training starts."""

    def __init__(self, options: dict[str, Any], trainer: Any = None) -> None:
        self._options = options
        self._trainer = weakref.ref(trainer) if trainer else lambda: None
        self._bridge: Bridge | None = None
        self._model: Any = None
        self._closes_with_training = False

    def sync(self, model: Any, engines: Iterable[Engine], **options: Any) -> None:
        trainer = self._trainer()
        if trainer is not None:
            model = trainer.model_wrapped
            self._close_with_training(trainer)
        if self._bridge is None or model is not self._model:
            self.close()
            source = ModuleSource(model, group=dist.group.WORLD if dist.is_initialized() else None)
            self._bridge = Bridge(source, engines, **self._options | options)
            self._model = model
        report = self._bridge.sync(step=trainer.state.global_step if trainer else None)
        if hasattr(trainer, "_metrics"):  # each is averaged over the steps since the last log
            for key, value in report.metrics().items():
                trainer._metrics["train" if model.training else "eval"][key].append(value)  # type: ignore[union-attr]

    def _close_with_training(self, trainer: Any) -> None:
        if self._closes_with_training:
            return
        from transformers import TrainerCallback

        close = self.close

        class CloseBridge(TrainerCallback):
            def on_train_end(self, *_: Any, **__: Any) -> None:
                close()

        trainer.add_callback(CloseBridge())
        self._closes_with_training = True

    def close(self) -> None:
        """A later sync, as in an evaluation after training, makes a new bridge."""
        if self._bridge:
            self._bridge.close()
        self._bridge = None
        self._model = None
