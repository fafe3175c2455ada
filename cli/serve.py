"""`fp8sync serve`: become `vllm serve`, with the settings of an engine that takes syncs."""

import argparse
import importlib.util
import json
import os
import runpy
import sys
from typing import Annotated, Any

import typer

from fp8sync.adapters.versions import VLLM
from fp8sync.adapters.vllm.access import api_key_from_environment
from fp8sync.adapters.vllm.settings import settings_with, with_own
from fp8sync.bridge.errors import InputError
from fp8sync.cli import common, sidecar
from fp8sync.transport.address import LOOPBACK, Network, is_loopback

PASSES_FLAGS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}
_VLLM = "vllm.entrypoints.cli.main"
_DEV_MODE = {"VLLM_SERVER_DEV_MODE": "1"}
_LONGEST_ARGUMENT = 128 << 10  # that Linux passes to a new program


def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A model's folder, or a hub id.", metavar="MODEL")],
    format: common.FormatName = None,
    only: common.Only = None,
    ignore: common.Ignore = None,
    hf_overrides: Annotated[str, typer.Option("--hf-overrides", "--hf_overrides", help="As in vLLM.")] = "{}",
    follow: Annotated[str | None, typer.Option(help="A store whose newest version to serve.", metavar="URL")] = None,
    step: Annotated[int | None, typer.Option(help="With --follow: serve this step, and stay on it.")] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Listen beyond loopback with no API key and no FP8SYNC_SECRET.")
    ] = False,
) -> None:
    """Start vLLM, on dummy weights and on loopback, to take syncs. Other flags go to `vllm serve`."""
    if model.startswith("-"):
        raise InputError(f"MODEL comes before vLLM's flags, such as {model}")
    if step is not None and follow is None:
        raise InputError("--step needs --follow, with the store that has that step")
    listening = _listening_of(context.args)
    _require_protection(listening, common.network(insecure))
    try:
        overrides = json.loads(hf_overrides)
    except ValueError as error:
        raise InputError(f"--hf-overrides is not JSON: {error}") from None
    settings = with_own(settings_with(common.engine_config(model, format, only, ignore)), {"hf_overrides": overrides})
    flags = [*_flags(settings | {"host": LOOPBACK}, context.args), *context.args]
    if importlib.util.find_spec("vllm") is None:
        VLLM.require()
    environment = _DEV_MODE | ({"FP8SYNC_INSECURE": "1"} if insecure else {})  # the workers' receivers read that
    if follow is not None:
        _start_follower(follow, step, listening, environment)
    _become_vllm(["serve", model, *flags], environment)


def _listening_of(given: list[str]) -> argparse.Namespace:
    """Those of vLLM's flags that say how the server is reached."""
    parser = argparse.ArgumentParser(prog="fp8sync serve", add_help=False)
    parser.add_argument("--host", default=LOOPBACK)
    parser.add_argument("--port", default="8000")
    parser.add_argument("--api-key", "--api_key", nargs="+")
    parser.add_argument("--uds", "--ssl-certfile", "--ssl_certfile", dest="is_not_plain_http")
    flags, _ = parser.parse_known_args(given)
    return flags


def _start_follower(url: str, step: int | None, flags: argparse.Namespace, environment: dict[str, str]) -> None:
    if flags.is_not_plain_http or not flags.port.isdigit():
        raise InputError("--follow needs a server on a plain HTTP port: run `fp8sync follow` beside any other")
    host = {"0.0.0.0": LOOPBACK, "": LOOPBACK, "::": "::1"}.get(flags.host, flags.host)
    key = {"VLLM_API_KEY": flags.api_key[0]} if flags.api_key else {}
    sidecar.start(url, step, host, int(flags.port), environment | key)


def _require_protection(flags: argparse.Namespace, network: Network) -> None:
    """Raise if anyone on the network could call the workers and replace the weights."""
    has_key = any(flags.api_key or [api_key_from_environment()])
    if not (is_loopback(flags.host) or has_key or network.secret or network.insecure):
        raise InputError(
            f"--host {flags.host} is beyond loopback, where anyone could replace the weights: "
            "give --api-key, set VLLM_API_KEY or FP8SYNC_SECRET, or pass --insecure on a network that you trust"
        )


def _become_vllm(arguments: list[str], environment: dict[str, str]) -> None:
    if max(map(len, arguments)) < _LONGEST_ARGUMENT:
        os.execve(sys.executable, [sys.executable, "-m", _VLLM, *arguments], os.environ | environment)
    else:  # as with a config that lists a large model's experts
        os.environ.update(environment)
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
