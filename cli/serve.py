"""`fp8sync serve`: become vLLM's or SGLang's server, with the settings of an engine that takes syncs."""

import argparse
import importlib.util
import json
import os
import runpy
import sys
from typing import Annotated, Any

import typer

from fp8sync.adapters.serving.access import api_key_from_environment
from fp8sync.adapters.serving.settings import overrides_with
from fp8sync.adapters.sglang import settings as sglang
from fp8sync.adapters.versions import SGLANG, VLLM
from fp8sync.adapters.vllm import settings as vllm
from fp8sync.bridge.errors import InputError
from fp8sync.cli import common, sidecar
from fp8sync.transport.address import LOOPBACK, Network, is_loopback

PASSES_FLAGS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}
_LONGEST_ARGUMENT = 128 << 10  # that Linux passes to a new program


def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A model's folder, or a hub id.", metavar="MODEL")],
    engine: common.EngineName = common.Engines.VLLM,
    format: common.FormatName = None,
    only: common.Only = None,
    ignore: common.Ignore = None,
    hf_overrides: Annotated[
        str, typer.Option("--hf-overrides", "--hf_overrides", help="Changes to its config.")
    ] = "{}",
    follow: Annotated[str | None, typer.Option(help="A store whose newest version to serve.", metavar="URL")] = None,
    step: Annotated[int | None, typer.Option(help="With --follow: serve this step, and stay on it.")] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Listen beyond loopback with no API key and no FP8SYNC_SECRET.")
    ] = False,
) -> None:
    """Start vLLM or SGLang, on dummy weights and on loopback, to take syncs. Other flags go to that server."""
    if model.startswith("-"):
        raise InputError(f"MODEL comes before the engine's flags, such as {model}")
    if step is not None and follow is None:
        raise InputError("--step needs --follow, with the store that has that step")
    is_sglang = engine is common.Engines.SGLANG
    listening = _listening_of(context.args, is_sglang)
    _require_protection(listening, common.network(insecure))
    try:
        overrides = json.loads(hf_overrides)
    except ValueError as error:
        raise InputError(f"--hf-overrides is not JSON: {error}") from None
    ours = overrides_with(model, common.engine_config(model, format, only, ignore, engine))
    environment = {"FP8SYNC_INSECURE": "1"} if insecure else {}  # the workers' receivers read that
    if is_sglang:
        command = ["sglang.launch_server", "--model-path", model, *_sglang_flags(ours, overrides, context.args)]
        if is_loopback(listening.host):  # else SGLang finds its address by aiming a socket at a public DNS server
            environment["SGLANG_HOST_IP"] = os.environ.get("SGLANG_HOST_IP", LOOPBACK)
    else:
        settings = vllm.with_own(vllm.settings_with(ours), {"hf_overrides": overrides})
        command = ["vllm.entrypoints.cli.main", "serve", model, *_flags(settings, context.args)]
        environment["VLLM_SERVER_DEV_MODE"] = "1"
    if importlib.util.find_spec(engine.value) is None:
        (SGLANG if is_sglang else VLLM).require()
    if follow is not None:
        _start_follower(follow, step, listening, environment)
    _become(command, environment)


def _listening_of(given: list[str], is_sglang: bool) -> argparse.Namespace:
    """Those of the engine's flags that say how the server is reached. `key` is what it asks of a trainer."""
    parser = argparse.ArgumentParser(prog="fp8sync serve", add_help=False)
    parser.add_argument("--host", default=LOOPBACK)
    parser.add_argument("--port", default="30000" if is_sglang else "8000")
    parser.add_argument(
        "--api-key", "--api_key", nargs="+", default=[None if is_sglang else api_key_from_environment()]
    )
    parser.add_argument("--admin-api-key")
    parser.add_argument("--uds", "--ssl-certfile", "--ssl_certfile", dest="is_not_plain_http")
    flags, _ = parser.parse_known_args(given)
    flags.key = flags.admin_api_key or next(filter(None, flags.api_key), None)
    return flags


def _sglang_flags(ours: dict[str, Any], overrides: Any, given: list[str]) -> list[str]:
    """The user's JSON objects are joined with fp8sync's."""
    parser = argparse.ArgumentParser(prog="fp8sync serve", add_help=False, allow_abbrev=False)
    parser.add_argument("--json-model-override-args")
    parser.add_argument("--model-loader-extra-config")
    own, others = parser.parse_known_args(given)
    settings = sglang.with_own(sglang.settings_with(ours), {sglang.OVERRIDES: overrides})
    return _flags(sglang.with_own(settings, vars(own)), others)


def _start_follower(url: str, step: int | None, flags: argparse.Namespace, environment: dict[str, str]) -> None:
    if flags.is_not_plain_http or not flags.port.isdigit():
        raise InputError("--follow needs a server on a plain HTTP port: run `fp8sync follow` beside any other")
    host = {"0.0.0.0": LOOPBACK, "": LOOPBACK, "::": "::1"}.get(flags.host, flags.host)
    key = {sidecar.KEY_VARIABLE: flags.key} if flags.key else {}
    sidecar.start(url, step, host, int(flags.port), environment | key)


def _require_protection(flags: argparse.Namespace, network: Network) -> None:
    """Raise if anyone on the network could call the workers and replace the weights."""
    if not (is_loopback(flags.host) or flags.key or network.secret or network.insecure):
        raise InputError(
            f"--host {flags.host} is beyond loopback, where anyone could replace the weights: "
            "give --api-key, set FP8SYNC_SECRET or, for vLLM, VLLM_API_KEY, or pass --insecure on a trusted network"
        )


def _become(command: list[str], environment: dict[str, str]) -> None:
    """`command` is a module with its arguments."""
    if max(map(len, command)) < _LONGEST_ARGUMENT:
        os.execve(sys.executable, [sys.executable, "-m", *command], os.environ | environment)
    else:  # as with a config that lists a large model's experts
        os.environ.update(environment)
        sys.argv[1:] = command[1:]
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)


def _flags(settings: dict[str, Any], given: list[str]) -> list[str]:
    """`settings` and the loopback address as flags, but for those that the user has `given`, which follow."""
    names = {word.partition("=")[0].replace("_", "-") for word in given}
    if any(name.startswith("--hf-overrides.") for name in names):
        raise InputError("give --hf-overrides as one JSON object, so that it can be joined with fp8sync's")
    flags: list[str] = []
    for key, value in (settings | {"host": LOOPBACK}).items():
        flag = "--" + key.replace("_", "-")
        if flag not in names:
            flags += [flag] if value is True else [flag, json.dumps(value) if isinstance(value, dict) else value]
    return [*flags, *given]
