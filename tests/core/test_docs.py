"""The docs' snippets run, and their links lead somewhere. tests/stack runs the README's."""

import dataclasses
import json
import re
import shlex
import subprocess
import typing

from fp8sync.adapters.models.shapes import SHAPES
from fp8sync.bridge import Options
from fp8sync.bridge.protocol import messages
from tests import oracle
from tests.commands import COMMAND, free_address, read_checkpoint, write_checkpoint
from tests.snippets import ROOT, snippets


def test_the_api_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for snippet in snippets("docs/api.md", "python"):
        exec(snippet, names)
    assert names["report"].converted == {"mlp.down_proj.weight": "quantized"}
    assert "mlp.down_proj.weight_scale_inv" in read_checkpoint(tmp_path / "exported")


def test_the_command_page(tmp_path):
    for step in (1, 2):
        write_checkpoint(tmp_path / f"step-{step}", oracle.small_model(step))
    (tmp_path / "Qwen3-30B-A3B").mkdir()
    (tmp_path / "Qwen3-30B-A3B/config.json").write_text(json.dumps(SHAPES["qwen3-30b-a3b"] | {"num_hidden_layers": 2}))
    script = "\n".join(snippets("docs/command.md", "sh")).replace("tcp://127.0.0.1:5555", free_address())
    prelude = f'set -e; fp8sync() {{ {shlex.join(COMMAND)} "$@"; }}\n'
    subprocess.run(["bash", "-c", f"{prelude}{script}\nwait"], cwd=tmp_path, check=True, timeout=200)
    oracle.assert_same(read_checkpoint(tmp_path / "served/current"), oracle.small_model(2))


def test_links_options_and_messages():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
    api, protocol = ((ROOT / "docs" / name).read_text() for name in ("api.md", "protocol.md"))
    assert [field.name for field in dataclasses.fields(Options) if f"`{field.name}`" not in api] == []
    kinds = typing.get_args(messages.Request) + typing.get_args(messages.Reply)
    assert [kind.__name__ for kind in kinds if f"`{kind.__name__}`" not in protocol] == []
