"""`fp8sync serve`: become `vllm serve`, with the settings of an engine that takes syncs."""

import importlib.util
import json
import os
import runpy
import sys
from typing import Annotated, Any

import typer

from fp8sync.adapters.versions import VLLM
from fp8sync.adapters.vllm.settings import engine_settings, with_own
from fp8sync.bridge.errors import InputError
from fp8sync.cli import common

PASSES_FLAGS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}
_VLLM = "vllm.entrypoints.cli.main"
_DEV_MODE = {"VLLM_SERVER_DEV_MODE": "1"}
_LONGEST_ARGUMENT = 128 << 10  # that Linux passes to a new program
_LOOPBACK = "127.0.0.1"


def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A model's folder, or a hub id.", metavar="MODEL")],
    format: common.FormatName = None,
    only: common.Only = None,
    ignore: common.Ignore = None,
    hf_overrides: Annotated[str, typer.Option("--hf-overrides", "--hf_overrides", help="As in vLLM.")] = "{}",
) -> None:
    """Start a quantized vLLM, on dummy weights and on loopback, to take syncs. Other flags go to `vllm serve`."""
    if model.startswith("-"):
        raise InputError(f"MODEL comes before vLLM's flags, such as {model}")
    try:
        overrides = json.loads(hf_overrides)
    except ValueError as error:
        raise InputError(f"--hf-overrides is not JSON: {error}") from None
    settings = with_own(engine_settings(model, format, only=only, ignore=ignore or []), {"hf_overrides": overrides})
    flags = [*_flags(settings | {"host": _LOOPBACK}, context.args), *context.args]
    if importlib.util.find_spec("vllm") is None:
        VLLM.require()
    _become_vllm(["serve", model, *flags])


def _become_vllm(arguments: list[str]) -> None:
    if max(map(len, arguments)) < _LONGEST_ARGUMENT:
        os.execve(sys.executable, [sys.executable, "-m", _VLLM, *arguments], os.environ | _DEV_MODE)
    else:  # as with a config that lists a large model's experts
        os.environ.update(_DEV_MODE)
        sys.argv[1:] = arguments
        runpy.run_module(_VLLM, run_name="__main__", alter_sys=True)


def _flags(settings: dict[str, Any], given: list[str]) -> list[str]:
    """`settings` as vLLM's flags, but for those that the user has `given`."""
    names = {word.partition("=")[0].replace("_", "-") for word in given}
    if any(name.startswith("--hf-overrides.") for name in names):
        raise InputError("give --hf-overrides as one JSON object, so that it can be joined with fp8sync's")
    flags = []
    for key, value in settings.items():
        flag = "--" + key.replace("_", "-")
        if flag not in names:
            flags += [flag, json.dumps(value) if isinstance(value, dict) else value]
    return flags
