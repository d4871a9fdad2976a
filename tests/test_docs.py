"""The manual's commands and links."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, tagray, toy_graph, write_folder
from typer.main import get_command

from tagray.cli import app

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# In this order, since the reports need a study.
WITH_QUICK_COMMANDS = ["own-method", "own-data", "studies", "reports", "store"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def commands(text):
    lines = re.findall(r"^ *((?:tagray|python sweeps/\S+) [^&\n]*)", text.replace("\\\n", ""), re.M)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_parse_and_links_lead_somewhere(page):
    text = page.read_text()
    indented = "\n".join(re.findall(r"^    .*", text, re.M))
    for program, name, *options in commands("\n".join([*blocks(page, "sh"), indented])):
        assert program == "tagray" or (ROOT / name).exists()
        name = name if program == "tagray" else "run"
        get_command(app).commands[name].make_context(name, options)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.slow
def test_the_quick_commands_run():
    write_folder(toy_graph(), Path("my-graph"))
    Path("smooth.py").write_text(blocks(ROOT / "docs/own-method.md", "python")[0])
    pages = [*(ROOT / f"docs/{name}.md" for name in WITH_QUICK_COMMANDS), ROOT / "README.md"]
    found = [
        c for page in pages for c in commands("\n".join(blocks(page, "sh"))) if c[0] == "tagray"
    ]
    for _, *arguments in found:
        tagray(*arguments)
    assert len(Path("labels.csv").read_text().splitlines()) == 91
    assert "\\toprule" in Path("table.tex").read_text()
    for program in blocks(ROOT / "docs/studies.md", "python"):
        done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "pruned" in done.stdout
