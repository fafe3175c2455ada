import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def commands(page, replacements):
    """The words of each line in a page's shell snippets, with this text replaced."""
    text = "".join(snippets(page, "sh"))
    for old, new in replacements.items():
        text = text.replace(old, str(new))
    return [shlex.split(line, comments=True) for line in text.splitlines()]
