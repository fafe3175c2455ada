"""fp8sync inside TRL. TRL has no extension point for this, so `install` patches it, here and in `trl_access`."""

import functools
import logging
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from fp8sync.adapters import trl_access
from fp8sync.adapters.checkpoint.grid import was_quantized
from fp8sync.adapters.models.choice import Choice
from fp8sync.adapters.models.fusion import module_of
from fp8sync.adapters.module.adapted import Adapted
from fp8sync.adapters.module.saving import describe, saved_keys
from fp8sync.adapters.module.state import read_state
from fp8sync.adapters.replacing import replaced
from fp8sync.adapters.torch import ModuleSource
from fp8sync.adapters.transformers import saved_specs
from fp8sync.adapters.versions import TRL
from fp8sync.adapters.vllm import VllmLLM, VllmServer, engine_settings
from fp8sync.adapters.vllm.settings import with_own
from fp8sync.bridge import Bridge, Engine, InputError, Options

log = logging.getLogger("fp8sync")
_stock: dict[tuple[object, str], Any] = {}  # the functions that are patched, as TRL has them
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
    from trl.trainer import async_grpo_trainer
    from trl.trainer.base_trainer import _BaseTrainer

    trl_access.install()

    def refuse_choices_for_a_server() -> None:
        if format or only or ignore:
            raise InputError(
                "a server keeps the format that it was started in: "
                "give --format, --only and --ignore to `fp8sync serve`, and not to install()"
            )

    @_patch(_BaseTrainer, "__init__")
    def remember_trainer(stock: Callable[..., None], trainer: Any, *arguments: Any, **keywords: Any) -> None:
        if isinstance(trainer, async_grpo_trainer.AsyncGRPOTrainer):
            refuse_choices_for_a_server()
        stock(trainer, *arguments, **keywords)
        _syncers[trainer.accelerator] = _Syncer(options, trainer)

    @_patch(vllm_generation.VLLMGeneration, "_init_vllm")
    def start_engine(stock: Callable[..., None], generation: Any) -> None:
        """TRL takes no keywords for its `LLM`, opens a NCCL group with a server, and refuses a quantized engine."""
        if generation.mode != "colocate":
            refuse_choices_for_a_server()
        specs = saved_specs(generation.model)  # it also refuses, before the engine starts, what cannot be synced
        make_llm = vllm_generation.LLM

        def llm(**keywords: Any) -> Any:
            adapted = [] if format or only else _adapted_on_a_quantized_base(generation.model)
            settings = engine_settings(specs, format, only=only, ignore=[*ignore, *adapted])
            return make_llm(**keywords | with_own(settings, dict(engine or {})))

        # TRL 1.20 has neither `AutoConfig` nor `_check_weight_transfer`.
        with (
            replaced(vllm_generation, LLM=llm, AutoConfig=_UnquantizedConfig),
            replaced(vllm_generation.VLLMClient, init_communicator=_nothing, _check_weight_transfer=_nothing),
        ):
            stock(generation)

    @_patch(vllm_generation.VLLMGeneration, "sync_weights")
    def sync_weights(stock: Callable[..., None], generation: Any) -> None:
        if getattr(generation, "lora_sync", False):
            return stock(generation)
        if generation.mode == "colocate" and generation.enable_sleep_mode:
            vllm_generation.empty_cache()
            generation.llm.wake_up(tags=["weights"])
            generation._llm_weights_sleeping = False
        syncer = _syncers.setdefault(generation.accelerator, _Syncer(options))
        syncer.sync(generation.model, _engines_of(generation))

    @_patch(WeightTransferClient, "init_weight_transfer")
    def open_no_group(_: Callable[..., None], client: Any) -> None:
        """With no NCCL group, the client sends nothing."""
        client.vllm.wait_for_server_ready()

    @_patch(async_grpo_trainer.AsyncGRPOTrainer, "_streaming_iter")
    def sync_in_place_of_streaming(_: Callable[..., None], trainer: Any) -> Iterable[Any]:
        """Every rank asks for the stream of weights, between TRL's own pause and resume."""
        engines = [VllmServer(trainer.args.vllm_server_base_url)] if trainer.accelerator.is_main_process else []
        in_flight = options.get("in_flight") or "continue"  # TRL lets running requests keep their KV cache
        _syncers[trainer.accelerator].sync(trainer.model, engines, pause="caller", in_flight=in_flight)
        return ()

    for module in (async_grpo_trainer, vllm_generation):
        if hasattr(module, "select_adapter_sync"):  # in TRL 1.20, only async GRPO can send an adapter
            _patch(module, "select_adapter_sync")(_sends_only_the_adapter)


def _sends_only_the_adapter(stock: Callable[..., bool], server: Any, *arguments: Any, **keywords: Any) -> bool:
    """TRL sends a server with `--enable-lora` nothing but the adapter, so that server must have loaded the base."""
    if server["lora_config"] is None:
        return False  # without TRL's advice to pass --enable-lora
    if server["load_config"]["load_format"] == "dummy":
        raise InputError(
            "the server has --enable-lora, so TRL would send it only the adapter, and its dummy weights would stay: "
            "start it without --enable-lora, and fp8sync merges the adapter on the way"
        )
    return stock(server, *arguments, **keywords)


def _adapted_on_a_quantized_base(model: Any) -> list[str]:
    """The modules with LoRA adapters, as a checkpoint names them, if the model's own checkpoint was quantized."""
    from transformers.utils import cached_file

    state = read_state(model)
    weights = {name: state[key] for name, key in saved_keys(model, state).items()}
    adapted = {name: each for name, each in weights.items() if isinstance(each, Adapted) and each.adapters}
    if not adapted or not was_quantized(Path(cached_file(model.name_or_path, "config.json")).parent):
        return []
    log.info("the checkpoint was quantized, so the engine holds the layers with LoRA adapters unquantized")
    return [module_of(spec) for spec in describe(model, adapted).specs]


def _patch(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a function of a class or module with one that is given the stock one first."""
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


class _UnquantizedConfig:
    """What TRL is shown of the model's config, so that it does not refuse a quantized engine."""

    @classmethod
    def from_pretrained(cls, *_: object, **__: object) -> "_UnquantizedConfig":
        return cls()

    def to_dict(self) -> dict[str, Any]:
        return {}


def _nothing(*_: object, **__: object) -> None:
    pass
