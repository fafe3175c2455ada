"""The result file of one table. It lists runs, each of which gains its rows over as many commands as it takes."""

import argparse
import contextlib
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch

Row = dict[str, Any]
Rows = dict[str, Row]
DRY_RUN = "none: a dry run on the CPU, whose figures mean nothing"
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


class ResultFile:
    """Writes the run that `about` describes, on this GPU. `compare` makes ratios of the rows that have not failed.

    Several processes may write to the file, one after another. A row replaces an earlier one of its name.
    """

    def __init__(self, path: Path, about: dict[str, Any], compare: Callable[[Rows], Rows]) -> None:
        self.path = path
        self._compare = compare
        self._about = about | {"gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else DRY_RUN}
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write(self.rows)

    def _runs(self) -> list[dict[str, Any]]:
        return json.loads(self.path.read_text()) if self.path.exists() else []

    def _is_this_run(self, run: dict[str, Any]) -> bool:
        return {key: value for key, value in run.items() if key not in ("rows", "ratios")} == self._about

    @property
    def rows(self) -> Rows:
        return next((run["rows"] for run in self._runs() if self._is_this_run(run)), {})

    def record(self, name: str, row: Row) -> None:
        print("ROW", name, json.dumps(row), flush=True)
        self._write(self.rows | {name: row})

    def fail(self, name: str) -> None:
        """Record the error that is being handled."""
        traceback.print_exc()
        self.record(name, {"failed": traceback.format_exc()[-3000:]})

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """An error in the block becomes that row, and the benchmark goes on."""
        try:
            yield
        except Exception:
            self.fail(name)

    def finish(self, names: Collection[str]) -> None:
        """Print the ratios, and exit with an error if any of those rows has failed."""
        (run,) = filter(self._is_this_run, self._runs())
        print(json.dumps(run["ratios"], indent=2))
        if failed := [name for name in names if "failed" in run["rows"][name]]:
            sys.exit(f"failed: {', '.join(failed)}; the errors are in {self.path}")

    def _write(self, rows: Rows) -> None:
        ratios = self._compare({name: row for name, row in rows.items() if "failed" not in row})
        partial = self.path.with_name(self.path.name + ".partial")
        others = [run for run in self._runs() if not self._is_this_run(run)]
        partial.write_text(json.dumps([*others, self._about | {"rows": rows, "ratios": ratios}], indent=2) + "\n")
        partial.replace(self.path)


def prepare_process() -> None:
    """Keep the libraries on loopback. Let a time limit's SIGTERM stop the servers, which would hold on to the GPU."""
    os.environ.update(OFFLINE)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))


def at_least(minimum: int) -> Callable[[str], int]:
    """The type of an argument."""

    def count(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return count
