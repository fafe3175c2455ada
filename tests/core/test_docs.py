"""The docs' snippets run, their links lead somewhere, and their tables match the code. tests/stack runs the README."""

import dataclasses
import json
import re
import shlex
import subprocess
import typing

from fp8sync.adapters.models.shapes import SHAPES
from fp8sync.bridge import EngineReport, Options
from fp8sync.bridge.protocol import messages
from fp8sync.bridge.receiver.steps import RULES
from tests.support import oracle
from tests.support.commands import COMMAND, free_address, read_checkpoint, write_checkpoint
from tests.support.snippets import ROOT, snippets


def _text(page):
    return (ROOT / "docs" / page).read_text()


def _run(page):
    """Run a page's Python snippets as one program, and return its variables."""
    names = {}
    for snippet in snippets(f"docs/{page}", "python"):
        exec(snippet, names)
    return names


def _rows(page, header):
    """The cells of the table whose first line starts with `header`."""
    table = header + _text(page).split(f"\n{header}")[1].split("\n\n")[0]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()[2:]]


def _quoted(text):
    return re.findall(r"`([^`]+)`", text)


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_api_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = _run("api.md")
    assert names["report"].converted == {"mlp.down_proj.weight": "quantized"}
    assert "mlp.down_proj.weight_scale_inv" in read_checkpoint(tmp_path / "exported")


def test_the_extending_pages_sink_ends_with_the_quantized_halves_of_its_source():
    names = _run("extending.md")
    sink, model, report = names["sink"], names["model"], names["report"]
    for name, half in zip(names["NAMES"], names["fused"].chunk(2), strict=True):
        data, scales = oracle.quantize(half)
        assert oracle.same_bits(sink.data[name], data)
        assert oracle.same_bits(sink.scales[name], scales)
    assert (report.version, report.step, report.verified) == (2, 1, True)
    assert not model.paused
    assert not model.cache


def test_the_command_page(tmp_path):
    for step in (1, 2):
        write_checkpoint(tmp_path / f"step-{step}", oracle.small_model(step))
    (tmp_path / "Qwen3-30B-A3B").mkdir()
    (tmp_path / "Qwen3-30B-A3B/config.json").write_text(json.dumps(SHAPES["qwen3-30b-a3b"] | {"num_hidden_layers": 2}))
    script = "\n".join(snippets("docs/command.md", "sh")).replace("tcp://127.0.0.1:5555", free_address())
    prelude = f'set -e; fp8sync() {{ {shlex.join(COMMAND)} "$@"; }}\n'
    subprocess.run(["bash", "-c", f"{prelude}{script}\nwait"], cwd=tmp_path, check=True, timeout=200)
    oracle.assert_same(read_checkpoint(tmp_path / "served/current"), oracle.small_model(2))


def test_links_lead_to_files_and_headings():
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            assert not anchor or anchor in _anchors(target), (page, path, anchor)


def test_the_api_page_has_every_option_and_every_field_of_an_engines_report():
    for kind, header in ((Options, "| Option |"), (EngineReport, "| In each of `engines` |")):
        listed = {name for row in _rows("api.md", header) for name in _quoted(row[0])}
        assert listed == {field.name for field in dataclasses.fields(kind)}


def test_the_protocol_page_has_every_message():
    kinds = typing.get_args(messages.Request) + typing.get_args(messages.Reply)
    assert [kind.__name__ for kind in kinds if f"`{kind.__name__}`" not in _text("contributing/protocol.md")] == []


def test_the_protocol_page_has_the_receivers_rules():
    documented = {
        message: (sender, set(_quoted(steps)))
        for names, sender, steps in _rows("contributing/protocol.md", "| Messages | Sender |")
        for message in _quoted(names)
    }
    actual = {kind.__name__: (rule.sender.value, {step.name for step in rule.during}) for kind, rule in RULES.items()}
    assert documented == actual


def test_the_architecture_page_names_only_modules_that_exist():
    """Within a row, a module with no folder of its own lies in that of the first."""
    for top in re.findall(r"^\| In `([^`]+)`", _text("contributing/architecture.md"), re.M):
        for row in _rows("contributing/architecture.md", f"| In `{top}`"):
            first, *others = _quoted(row[0])
            path = ROOT / top / first
            for module in (path, *(path.parent / other for other in others)):
                assert module.is_dir() or module.with_suffix(".py").exists(), module
