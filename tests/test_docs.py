import re
import shlex

import pytest

from helpers import ROOT
from trace_analysis.signals import registry as signals
from trace_launch import flags

PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "python")))
def test_a_pages_python_runs_in_order_and_its_assertions_hold(
    page, tmp_path, monkeypatch, unrendered
):
    monkeypatch.chdir(tmp_path)
    source = "\n".join(blocks(page, "python"))
    assert "assert " in source
    exec(compile(source, page, "exec"), {"__name__": "snippet"})


def test_every_command_in_the_docs_parses():
    script = "\n".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    commands = [
        shlex.split(line, comments=True)
        for line in re.findall("^trace-jax [a-z].*", script, re.MULTILINE)
    ]
    assert len(commands) > 10
    for _, name, *words in commands:
        flags.parse(name, words)


def test_every_link_has_a_target_and_every_signal_a_section():
    for page, text in PAGES.items():
        folder = ROOT if page == "README.md" else ROOT / "docs"
        for target in re.findall(r"\]\((?!https://|#)([^)#]+)", text):
            assert (folder / target).exists(), f"{page}: {target}"
    assert set(re.findall(r"^### `(\w+)`", PAGES["signals.md"], re.MULTILINE)) == set(
        signals.BUILT_IN
    )
