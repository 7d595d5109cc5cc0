"""A large run, and how soon a browser can use its page.

The run has 2,000 steps and 48 layers of 16 heads. Its values are made up, with noise, and are laid
out as the built-in signals lay theirs out.
"""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from playwright.sync_api import sync_playwright

import trace_analysis
import trace_data
import trace_jax
from benchmarks.inputs import Done, Work
from trace_analysis import Plot, Reading, Signal, Watch

STEPS, LAYERS = 2000, [f"layer_{index}" for index in range(48)]
HEADS = tuple(f"L{layer}H{head}" for layer in range(len(LAYERS)) for head in range(16))
LABELS = tuple(f"label {index}" for index in range(15))
PROBES, SCORES = ("accuracy", "unseen_words", "control_task"), ("induction", "previous", "entropy")
_IDLE = """async () => {
  do await new Promise((resume) => requestAnimationFrame(() => setTimeout(resume)));
  while (document.body.ariaBusy === "true");
}"""


def _readings(step: int) -> Iterator[Reading]:
    noise, times = np.random.default_rng(step), np.random.default_rng(0)

    def reading(metric: str, labels: tuple[str, ...] = (), **where: Any) -> Reading:
        count = len(labels) or 1
        risen = 1 / (1 + np.exp(np.clip((times.uniform(0, STEPS, count) - step) / 40, -50, 50)))
        value = risen + 0.02 * noise.standard_normal(count)
        return Reading(metric, value, noise.uniform(0.01, 0.03, count), labels=labels, **where)

    for layer in LAYERS:
        yield from (reading(metric, layer=layer) for metric in ("dimension", *PROBES))
        yield reading("f1", LABELS, layer=layer)
    yield reading("norm_by_layer", tuple(LAYERS))
    yield from (reading(score, HEADS) for score in SCORES)


def write(folder: Path) -> None:
    plots = [
        Plot("Dimension", ["dimension"]),
        Plot("Probes", PROBES, y_label="Accuracy", panels=["layer"]),
        Plot("Probes by label", ["f1"], y_label="F1", panels=["layer"]),
        Plot("Weights", ["norm_by_layer"]),
        Plot("Heads", SCORES, panels=["metric"]),
    ]
    signal = Signal(
        "large",
        lambda model, variables, *_: list(_readings(int(variables["params"][0, 0]))),
        jit=False,
        plots=plots,
        watch=[Watch(metric, metric) for metric in ("dimension", "accuracy", "norm_by_layer")],
    )
    split = trace_data.Split(np.eye(2), np.arange(2))
    task = trace_data.Task({"train": split, "val": split})
    saved = trace_jax.Trajectory(range(STEPS), lambda step: {"params": step * np.eye(2)})
    model = trace_jax.from_function(lambda w, x: x @ w / STEPS)
    trace_analysis.analyse(model, task, saved, folder / "run", signals=["performance", signal])


def _timings(report: Path) -> Iterator[tuple[str, float]]:
    """Each is the seconds until every chart on the screen is drawn."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1366, "height": 800})
        actions = {
            "open": lambda: (
                page.goto(report.resolve().as_uri()),
                page.wait_for_selector("#no-charts", state="detached"),
            ),
            "go to the heads": lambda: page.evaluate("location.hash = 'figure-heads'"),
            "switch the axis": lambda: page.click("#linear"),
            "pick a head": lambda: page.select_option("#figure-heads select", "L20H3"),
        }
        for name, act in actions.items():
            start = time.perf_counter()
            act()
            page.evaluate(_IDLE)
            yield name, time.perf_counter() - start


def opening(folder: Path) -> Work:
    def work() -> Done:
        times = dict(_timings(folder / "run" / "report.html"))
        opened = times.pop("open")
        return Done(seconds=opened, note=f"then up to {max(times.values()):.1f} s for an action")

    return work
