"""Checks that each extra, and each install line of the docs, resolves to releases that the tests run on.

    python -m tests.stack.resolving STACK

STACK is the folder in which tests/stack/run and tests/stack/fresh have installed their libraries.
"""

import importlib.metadata
import re
import shlex
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.snippets import ROOT

JOINED = set("megatron-bridge megatron-core peft ray sglang torch transformers trl verl vllm".split())  # noqa: SIM905


def release(name, version):
    """A package with its major and minor version."""
    return name.lower().replace("_", "-"), ".".join(version.split(".")[:2])


def tested_releases(stack):
    folders = [*stack.iterdir(), *stack.glob("*/lib/python3.12/site-packages")]
    return {release(each.name, each.version) for each in importlib.metadata.distributions(path=list(map(str, folders)))}


def installs():
    """The arguments of each `pip install`."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    found = {(f".[{extra}]",) for extra in extras}
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *(ROOT / "examples").glob("*.py")]:
        found |= {tuple(shlex.split(line)) for line in re.findall(r"pip install ([^`&#\n]+)", page.read_text())}
    return sorted(found)


def problem_with(arguments, tested, stack):
    options = [each for each in arguments if each.startswith("--")]
    command = [stack / "venv/bin/uv", "pip", "compile", "-q", "--python", sys.executable, *options, "-"]
    wanted = "\n".join(each for each in arguments if each not in options)
    done = subprocess.run(command, input=wanted, cwd=ROOT, capture_output=True, text=True, timeout=300)
    if done.returncode:
        return done.stderr
    resolved = {release(*pin) for pin in re.findall(r"^([\w.-]+)==(\S+)", done.stdout, re.M)}
    untested = [" ".join(each) for each in sorted(resolved - tested) if each[0] in JOINED]
    return f"no test runs on {', '.join(untested)}" if untested else None


def main(stack):
    tested = tested_releases(stack)
    lines = installs()
    with ThreadPoolExecutor(4) as pool:
        problems = dict(zip(lines, pool.map(lambda each: problem_with(each, tested, stack), lines), strict=True))
    for arguments, problem in problems.items():
        print(f"pip install {shlex.join(arguments)}: {problem or 'resolves to tested releases'}")
    return any(problems.values())


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
