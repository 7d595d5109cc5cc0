"""Programs written against a release keep working. At a release, record what was added:

python tests/test_interface.py
"""

import inspect
import json
from pathlib import Path

import numpy as np
import pytest

import trace_analysis
import trace_data
import trace_experiments
import trace_jax
from trace_analysis.signals import registry as signals
from trace_data.storage import task_digest
from trace_launch.config import PRESETS
from trace_launch.flags import COMMANDS

RELEASED = Path(__file__).parent / "fixtures" / "interface.json"
PACKAGES = (trace_jax, trace_data, trace_analysis, trace_experiments)


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return {
        "positional": [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD],
        "keyword": [p.name for p in parameters if p.kind is p.KEYWORD_ONLY],
        "required": [p.name for p in parameters if p.default is p.empty],
    }


def interface():
    exported = {f"{p.__name__}.{name}": getattr(p, name) for p in PACKAGES for name in p.__all__}
    calls = {}
    for name, value in exported.items():
        if callable(value) and not (inspect.isclass(value) and issubclass(value, Exception)):
            calls[name] = arguments(value)
            methods = (
                inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else ()
            )
            calls |= {
                f"{name}.{method}": arguments(function)
                for method, function in methods
                if function.__qualname__ == f"{value.__name__}.{method}" and method[0] != "_"
            }
    names = {
        "exported": list(exported),
        "presets": list(PRESETS),
        **{f"trace-jax {name}": [f.name for f in c.flags] for name, c in COMMANDS.items()},
        **{
            f"--set={name}": list(vars(signals.default_settings(name))) for name in signals.BUILT_IN
        },
    }
    return {"names": names, "calls": calls}


def breaks(old, new):
    for group, names in old["names"].items():
        yield from (f"{group}: {n}" for n in names if n not in new["names"].get(group, ()))
    for name, was in old["calls"].items():
        now = new["calls"].get(name)
        if (
            now is None
            or now["positional"][: len(was["positional"])] != was["positional"]
            or not set(was["keyword"]) <= {*now["positional"], *now["keyword"]}
            or not set(now["required"]) <= set(was["required"])
        ):
            yield name


def test_every_released_name_argument_and_flag_is_still_there():
    assert list(breaks(json.loads(RELEASED.read_text()), interface())) == []


@pytest.mark.parametrize(
    "changed", [lambda b, a=1, *, c=2: 0, lambda a, b=1: 0, lambda a, b=1, *, c=2, d: 0]
)
def test_a_moved_removed_or_newly_required_argument_is_a_break(changed):
    old, grown, new = (
        {"names": {}, "calls": {"f": arguments(f)}}
        for f in (lambda a, b=1, *, c=2: 0, lambda a, b=1, c=2, *, d=3: 0, changed)
    )
    assert list(breaks(old, grown)) == []
    assert list(breaks(old, new)) == ["f"]


def test_a_task_with_events_keeps_the_hash_that_released_run_folders_hold():
    targets = np.arange(4)
    split = trace_data.Split(targets[:, None], targets, candidates={"A": [[0, 1, 2, 3]] * 4})
    task = trace_data.Task({"train": split, "val": split}, events=trace_data.nested_events("A"))
    assert task_digest(task) == "281825d3b58041c3b8a602e41456d53d"


def test_every_exported_name_is_in_the_docs():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
    assert [name for p in PACKAGES for name in p.__all__ if f"`{name}" not in page] == []


if __name__ == "__main__":
    lines = {
        part: ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items())
        for part, entries in interface().items()
    }
    parts = ",\n".join(f' "{part}": {{\n{text}\n }}' for part, text in lines.items())
    RELEASED.write_text(f"{{\n{parts}\n}}\n")
