"""The released build, taken from git, for tests that pair it with this one. Run as a script, it is a peer."""

import contextlib
import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

COMMIT = "ae32842"
ROOT = Path(__file__).parents[1]


def unpack(folder):
    """Returns the environment in which Python imports that build as `fp8sync`."""
    command = ["git", "archive", "--prefix=fp8sync/", COMMIT, "transport", "bridge", "adapters", "cli"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    (folder / "fp8sync/__init__.py").touch()  # a namespace package would be merged with the installed one
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT), os.environ.get("PYTHONPATH", "")])}


@contextlib.contextmanager
def peer(environment):
    """Gives a function that runs Python statements in a process of that build, and returns what they print."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "tests.released"], env=environment, **pipes) as process:

        def run(statements):
            print(statements, file=process.stdin, flush=True)
            answer = process.stdout.readline()
            assert answer, f"the released build failed in: {statements}"
            return answer.strip()

        try:
            yield run
        finally:
            process.kill()


if __name__ == "__main__":
    import fp8sync.bridge

    assert not hasattr(fp8sync.bridge, "Layout"), "this is not the released build"
    names = {}
    for line in sys.stdin:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(line, names)
        print(printed.getvalue().strip(), flush=True)
