import doctest
import inspect
import re
import shlex
import shutil

import pytest

import trace_analysis
import trace_data
import trace_experiments
import trace_jax
from helpers import ROOT, dense_model, dense_task
from trace_analysis.signals import registry as signals
from trace_launch import flags

PAGES = {path.name: path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}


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
    assert len(blocks("experiments.md", "python")[0].splitlines()) < 30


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
        folder = ROOT if (ROOT / page).exists() else ROOT / "docs"
        for target in re.findall(r"\]\((?!https://|#)([^)#]+)", text):
            assert (folder / target).exists(), f"{page}: {target}"
    assert set(re.findall(r"^### `(\w+)`", PAGES["signals.md"], re.MULTILINE)) == set(
        signals.BUILT_IN
    )
