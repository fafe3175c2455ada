"""The manual's snippets that need a real model or a real library, run as they are written."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys

import torch
from typer.testing import CliRunner

from fp8sync.adapters.store import Follower
from fp8sync.bridge.formats import SCHEMES
from fp8sync.cli.main import app
from tests.support import oracle
from tests.support.commands import COMMAND, free_port
from tests.support.rigs import Collector
from tests.support.snippets import ROOT, commands, snippets
from tests.support.stack import architectures, engines, rl
from tests.support.stack.processes import alone

# On a CPU, the server gets the stand-ins, and the settings that these need.
_SITE = """import sys
if "vllm.entrypoints.cli.main" in sys.orig_argv:
    import tests.support.stack.serve
    from tests.support.stack import cpu_formats
    cpu_formats.install()
    sys.argv += {flags!r}
"""


def test_the_tutorial(tmp_path):
    """It downloads SmolLM2-135M-Instruct."""
    small = engines.settings(skip_tokenizer_init=None, gpu_memory_utilization=0.05, worker_extension_cls=None)
    (tmp_path / "sitecustomize.py").write_text(_SITE.format(flags=engines.as_flags(small)))
    port = str(free_port())
    (tmp_path / "program.py").write_text("".join(snippets("docs/tutorial.md", "python")).replace("8000", port))
    serve, status = (each.replace("8000", port) for each in snippets("docs/tutorial.md", "sh"))
    script = f'set -e; fp8sync() {{ {shlex.join(COMMAND)} "$@"; }}\n{serve}{sys.executable} program.py >out\n'
    path = os.pathsep.join([str(tmp_path), str(ROOT), os.environ["PYTHONPATH"]])
    shell = subprocess.Popen(
        ["bash", "-c", f"{script}{status.strip()} >>out"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        start_new_session=True,
    )
    try:
        assert shell.wait(550) == 0
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    _, before, after, facts, state = (tmp_path / "out").read_text().splitlines()
    assert (before.split()[-1], after.split()[-1], state) == ("Paris", "Rome", "version 6 (step 5), whole")
    assert facts.startswith("verified: True, quantization error: 2.")
    config = json.loads((tmp_path / "trained/config.json").read_text())
    assert config["quantization_config"]["quant_method"] == "compressed-tensors"


def _run(folder, *pages):
    os.chdir(folder)
    model = architectures.load(folder)
    names = {"model": model, "data": [0, 1], "train_step": lambda _: model.model.norm.weight.data.mul_(2)}
    for page in pages:
        for snippet in snippets(f"docs/{page}", "python"):
            exec(snippet, names)
    return names["cost"].kl, model.model.norm.weight.detach()


def test_the_pages_on_choosing_a_format_the_store_and_trl(tmp_path):
    rl.write_model(tmp_path)
    kl, norm = alone(_run, tmp_path, "choosing.md", "store.md", "trl.md")
    assert 0 < kl < torch.inf
    with Collector() as collector, contextlib.closing(Follower(str(tmp_path / "run"), [collector.engine])) as follower:
        assert follower.sync().step == 1
    assert oracle.same_bits(collector.latest["model.norm.weight"], norm)


def test_the_command_for_choosing_a_format(tmp_path):
    rl.write_model(tmp_path)
    (words,) = commands("docs/choosing.md", {"HuggingFaceTB/SmolLM2-135M-Instruct": tmp_path})
    table = CliRunner().invoke(app, words[1:])
    assert table.exit_code == 0 and all(format in table.output for format in SCHEMES)
