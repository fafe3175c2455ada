"""The settings with which vLLM starts an engine that takes syncs."""

from collections.abc import Sequence
from typing import Any

from fp8sync.adapters.serving.settings import KEY, Model, overrides_for
from fp8sync.adapters.versions import OLD_VLLM
from fp8sync.bridge.errors import InputError

BACKEND = "fp8sync"
SCHEDULER = "fp8sync.adapters.vllm.scheduler.GuardedScheduler"


def engine_settings(
    model: Model,
    format: str | None = None,
    *,
    only: str | None = None,
    ignore: Sequence[str] = (),
) -> dict[str, Any]:
    """The keywords to add to `LLM(model)`, for an engine that starts on dummy weights.

    `model` is a folder, a hub id, or a source; with a source, call it on all its ranks. With no `format`, a
    quantized model keeps its own, and others get `fp8-block`; `bf16` quantizes nothing.
    `only="experts"` leaves the rest unquantized, and
    `ignore` names more modules to keep so. The config is spelled for the vLLM that is installed here, if any is.
    """
    is_old = OLD_VLLM.is_installed()
    return settings_with(overrides_for(model, ignore, format=format, only=only, for_old_vllm=is_old))


def settings_with(overrides: dict[str, Any]) -> dict[str, Any]:
    """For an engine with these changes to its model's config."""
    settings = {
        "load_format": "dummy",
        "hf_overrides": overrides,
        "weight_transfer_config": {"backend": BACKEND},
        "scheduler_cls": SCHEDULER,
    }
    return settings if overrides[KEY] else settings | {"dtype": "bfloat16"}


def with_own(settings: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """`settings` with the user's `own`, which come first. Overrides of the model's config are kept from both."""
    overrides = own.get("hf_overrides") or {}
    if not isinstance(overrides, dict):
        raise InputError(f"hf_overrides must be a dict, to be joined with fp8sync's, not {overrides!r}")
    joined = settings["hf_overrides"] | overrides
    if isinstance(nested := overrides.get("text_config"), dict):
        joined["text_config"] = settings["hf_overrides"].get("text_config", {}) | nested
    return settings | own | {"hf_overrides": joined}
