"""`fp8sync doctor`: what each engine is, and how fast this machine reaches it."""

import contextlib
import dataclasses
from typing import Annotated

import torch
import typer

from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge
from fp8sync.cli import common


def doctor(
    addresses: Annotated[list[str], typer.Argument(help=common.ADDRESS_HELP, metavar="ADDRESS...")],
    timeout: common.Timeout = 10.0,
    api_key: common.ApiKey = None,
    insecure: common.Insecure = False,
    as_json: common.AsJson = False,
) -> None:
    """Show each engine's build, format and kernels, and the link to it with its rate. Changes no weight."""
    network = common.network(insecure)
    engines = [common.engine_at(address, network, api_key=api_key) for address in addresses]
    device = "cuda" if torch.cuda.is_available() else "cpu"  # where a trainer here would have its weights
    source = TensorSource({"nothing": torch.zeros(1, device=device)})
    with contextlib.closing(Bridge(source, engines, network=network, timeout=timeout)) as bridge:
        probes = bridge.probe()
    if as_json:
        common.print_json({"engines": [dataclasses.asdict(probe) for probe in probes]}, indent=2)
    else:
        print(*probes, sep="\n")
    raise typer.Exit(1 if any(probe.error for probe in probes) else 0)
