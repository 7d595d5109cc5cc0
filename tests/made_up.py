"""Run folders whose curves are made up, and what their reports hold."""

import csv
import html
import re
import warnings
from pathlib import Path

import numpy as np
import scipy.special

from helpers import task_of
from trace_analysis import Reading, Signal, Watch, analyse, compare
from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.summary import summarise
from trace_analysis.logs.log import Log
from trace_analysis.report import troubles
from trace_analysis.report.document import Timeline
from trace_analysis.store import logs
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.results import Series
from trace_analysis.store.schemas import Manifest
from trace_analysis.store.stored_run import StoredRun
from trace_jax import Trajectory, from_function

STEPS = np.arange(0, 810, 10)
_MODEL = from_function(lambda weights, x: x * weights / 800)


def rise(at, size=1.0):
    return size * scipy.special.expit((STEPS - at) / 1.5)


def made_up(folder, seed, curves, steps=STEPS, noise=1e-4, plots=(), metrics=()):
    """`curves` are by metric, or by `metric:label`. With no `metrics`, each is watched by name."""
    rng = np.random.default_rng(seed)
    noisy = {name: x + rng.normal(0, noise, len(steps)) for name, x in curves.items()}

    def measure(model, variables, batch, context, key):
        at = int(variables["params"][0])
        for name, values in noisy.items():
            metric, _, label = name.partition(":")
            value, labels = (values[[at]], (label,)) if label else (values[at], ())
            yield Reading(metric, value, 0 * value + noise / 3, labels=labels)

    names = dict.fromkeys(name.partition(":")[0] for name in curves)
    watch = [] if metrics else [Watch(name.capitalize(), name) for name in names]
    shown = {"watch": watch, "plots": plots, "metrics": metrics}
    signal = Signal("mine", lambda *x: list(measure(*x)), jit=False, **shown)
    places = {int(step): at for at, step in enumerate(steps)}
    saved = Trajectory(list(places), lambda step: {"params": np.float32([places[step], seed])})
    analyse(_MODEL, task_of(np.eye(2), np.arange(2)), saved, folder, signals=[signal])
    return folder


def compared(folder, runs):
    """The path of the page, for runs that are declared to be seeds."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The runs of seeds are pooled as declared")
        return compare({"seeds": runs}, folder / "out")


def text_of(page):
    """What a reader sees before the charts are drawn."""
    markup = re.sub(r"(?s)<(script|style).*?</\1>", "", Path(page).read_text())
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def table(folder, start):
    """The rows of the one CSV file whose name starts so."""
    (path,) = Path(folder).glob(f"tables/{start}*.csv")
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert rows, f"{path} is empty"
    return rows


def loss_curve(points, seed=0):
    """Of a healthy run."""
    noise = np.random.default_rng(seed).normal(0, 0.01, points)
    return 2 + np.exp(-3 * np.linspace(0, 1, points)) + noise


def logged(folder, *runs, resumes=(), error=np.nan):
    """The findings of logs with these curves from step 1, and by heading what leads the report."""

    def series(values):
        return Series(np.arange(len(values)) + 1, values, np.full(len(values), error), {})

    kept = [
        Log(f"run {index}", "", {name: series(x) for name, x in curves.items()}, resumes)
        for index, curves in enumerate(runs)
    ]
    made = RunFolder.at(folder / "logged")
    made.create(Manifest.of_logs())
    logs.save(made.logs, logs.KeptLogs(kept))
    found = summarise(run := StoredRun(made))
    said = troubles.opening(Glossary(run), found, Timeline("step", 1, STEPS))
    return found, {heading: [claim.text for claim in claims] for heading, claims in said.items()}
