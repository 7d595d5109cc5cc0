import doctest
import html
import inspect
import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

import trace_analysis
import trace_data
import trace_experiments
import trace_jax
from helpers import ROOT, dense_model, dense_task
from trace_analysis.signals import registry as signals
from trace_launch import flags

PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "python")))
def test_a_pages_python_runs_in_order_and_its_assertions_hold(page, tmp_path, monkeypatch, undrawn):
    monkeypatch.chdir(tmp_path)
    source = "\n".join(blocks(page, "python"))
    assert "assert " in source
    exec(compile(source, page, "exec"), {"__name__": "snippet"})


def public_callables():
    for package in (trace_data, trace_jax, trace_analysis, trace_experiments):
        for name in package.__all__:
            value = getattr(package, name)
            if inspect.isfunction(inspect.unwrap(value)):
                yield name, value
            elif inspect.isclass(value) and not issubclass(value, Exception):
                yield name, value
                for member, method in inspect.getmembers(value, inspect.isfunction):
                    if method.__qualname__ == f"{name}.{member}" and member[0] != "_":
                        yield f"{name}.{member}", method


@pytest.fixture(scope="module")
def example_runs(tmp_path_factory):
    """The folders that the docstrings' examples read."""
    runs = tmp_path_factory.mktemp("runs")
    for seed, name in enumerate(("example", "another-seed")):
        how = {"steps": 20, "checkpoint_every": 10, "seed": seed, "signals": ["performance"]}
        trace_experiments.train(dense_model(), dense_task(), runs / name, **how)
    return runs


@pytest.mark.parametrize("name", dict(public_callables()))
def test_a_public_docstring_gives_each_argument_and_an_example_that_holds(
    name, example_runs, tmp_path, monkeypatch, undrawn
):
    value = dict(public_callables())[name]
    text = inspect.getdoc(value)
    arguments = set(inspect.signature(value).parameters) - {"self"}
    assert arguments - set(re.findall(r"^ {4}\**(\w+): ", text, re.MULTILINE)) == set()
    shutil.copytree(example_runs, tmp_path / "runs")
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(text, {"__name__": "example"}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)


def test_the_training_example_is_under_30_lines():
    assert len(blocks("docs/experiments.md", "python")[0].splitlines()) < 30


def test_every_command_in_the_docs_parses():
    script = "\n".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    commands = [
        shlex.split(line, comments=True)
        for line in re.findall("^trace-jax [a-z].*", script, re.MULTILINE)
    ]
    assert len(commands) > 10
    for _, name, *words in commands:
        flags.parse(name, words)


def test_every_signal_has_a_section():
    sections = re.findall(r"^### `(\w+)`", PAGES["docs/signals.md"], re.MULTILINE)
    assert set(sections) == set(signals.BUILT_IN)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The build is strict: it fails on a link to no page or heading, and on a page in no menu."""
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-d", folder], cwd=ROOT, check=True)
    return folder


def test_the_manuals_search_finds_every_flag_and_every_docstring(site):
    entries = json.loads((site / "search" / "search_index.json").read_text())["docs"]
    texts = {entry["location"]: html.unescape(entry["text"]) for entry in entries}
    for name, command in flags.COMMANDS.items():
        assert all(flag.name in texts[f"commands/#{name}"] for flag in command.flags)
    for package in (trace_data, trace_jax, trace_analysis, trace_experiments):
        for name in set(package.__all__) & dict(public_callables()).keys():
            assert ">>>" in texts[f"api/#{package.__name__}.{name}"], name


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md"])
def test_links_from_outside_the_manual_have_their_targets(page, site):
    for file, heading in re.findall(r"\]\((?!https://|#)([^)#]+)#?([^)]*)", PAGES[page]):
        assert (ROOT / file).exists(), file
        if heading:
            built = site / file.removeprefix("docs/").removesuffix(".md") / "index.html"
            assert f'id="{heading}"' in built.read_text(), f"{file}#{heading}"
