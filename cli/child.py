"""The rollout process of the demo and the benchmark, asked over its standard streams in JSON lines."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

from fp8sync.bridge import SyncError


@contextlib.contextmanager
def child(module: str, *arguments: str) -> Iterator[Callable[[str], Any]]:
    """Runs `module`, which calls `answer`. Gives the function that asks it."""
    command = [sys.executable, "-m", module, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(question: str) -> Any:
            assert process.stdin and process.stdout
            print(question, file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                raise SyncError(f"the rollout process has ended with status {process.wait()}")
            return json.loads(line)

        try:
            yield ask
        except BaseException:
            process.kill()
            raise


def answer(**questions: Callable[[], object]) -> None:
    """In the child: answer each question by the function of that name, until the parent closes the stream."""
    with contextlib.suppress(KeyboardInterrupt):
        for line in sys.stdin:
            print(json.dumps(questions[line.strip()]()), flush=True)
