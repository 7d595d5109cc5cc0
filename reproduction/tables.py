"""The tables of docs/reproduction.md, from the runs of `run.sh`. Needs the pandas extra.

python -m reproduction.tables RUNS docs/results
"""

import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from trace_analysis import load_metrics

Rows = list[dict[str, Any]]
_MAX_DELAY = 40  # epochs, as the study `early` gives it
_PLATEAU_FROM = 5  # epochs; A and C|AB are complete by then


def read(run: Path, name: str) -> Any:
    return json.loads((run / name).read_text())


def series(frame: pd.DataFrame, **wanted: str) -> pd.Series:
    """By step; the mean where several layers or labels match."""
    rows = frame[(frame[list(wanted)] == pd.Series(wanted)).all(axis=1)]
    return rows.groupby("step").value.mean()


def language(run: Path) -> Rows:
    frame, crossing = load_metrics(run), read(run, "findings.json")["crossing"]
    row: dict[str, Any] = {}
    for metric in ("perplexity", "floor_perplexity", "token_accuracy", "exact_match", "bleu"):
        row[metric] = next(iter(series(frame, metric=metric, split="val")[::-1]), None)
    dimension = series(frame, metric="two_nn", layer="mean")
    for name, values in (
        ("score", series(frame, signal="curvature", metric="score")),
        ("trace", series(frame, signal="curvature", metric="trace")),
        ("dimension", dimension),
    ):
        row |= {
            f"{name}_first": values.iloc[0],
            f"{name}_peak": values.max(),
            f"{name}_peak_step": values.idxmax(),
            f"{name}_last": values.iloc[-1],
        }
    row |= {"dimension_low": dimension.min(), "dimension_low_step": dimension.idxmin()}
    return [row | {"crossing_step": crossing["step"], "crossings": crossing["crossings"]}]


def landmarks(run: Path) -> Rows:
    columns = ("kind", "before", "after", "from", "to", "p_value")
    return [
        {"series": found["title"]} | {name: mark[name] for name in columns}
        for found in read(run, "findings.json")["transitions"]
        for mark in found["landmarks"]
        if not found["label"]
    ]


def probes(run: Path) -> Rows:
    frame, rows = load_metrics(run), []
    layer = f"layer_{read(run, 'run.json')['config']['layers'] - 1}"
    for name in ("pos", "roles"):
        row: dict[str, Any] = {"annotation": name}
        for column, signal, metric, at in (
            ("linear_first", "probes", "accuracy", 0),
            ("linear_last", "probes", "accuracy", -1),
            ("paper_f1_untrained", "paper_probes", "control_f1", 0),
            ("paper_f1_last", "paper_probes", "f1", -1),
        ):
            row[column] = series(frame, signal=signal, metric=f"{name}/{metric}", layer=layer).iloc[
                at
            ]
        for baseline in ("majority_class", "always_yes_f1"):
            row[baseline] = series(frame, metric=f"{name}/{baseline}").iloc[0]
        rows.append(row | {"fitted_tokens": series(frame, metric="fitted_tokens").iloc[0]})
    return rows


def information(run: Path) -> Rows:
    frame = load_metrics(run)
    return [
        {"pair": pair, "first": rows.value.iloc[0], "last": rows.value.iloc[-1]}
        | {"mean_stderr": rows.stderr.mean(), "share_at_ceiling": (rows.note != "").mean()}
        for pair, rows in frame[frame.metric == "adjacent"].groupby("layer")
    ]


def stages(run: Path) -> Rows:
    unit = read(run, "run.json")["epoch_steps"] or 1
    row = {
        name: step and step / unit for name, step in read(run, "findings.json")["stages"].items()
    }
    if unit > 1:
        row["lowest_B|A"] = series(load_metrics(run), metric="B|A").loc[unit:].min()
    return [row]


def onset(values: pd.Series, end: float) -> float | None:
    """When a series last left its plateau, if it is still above it at `end`.

    The plateau is the middle third of the time up to `end`. To leave it is to pass its median by 3
    standard deviations, which are read from the median deviation so that spikes do not count.
    """
    plateau = values.loc[end / 3 : 2 * end / 3]
    spread = 1.4826 * (plateau - plateau.median()).abs().median()
    above = values.loc[:end] > plateau.median() + 3 * spread
    return above[::-1].cummin()[::-1].idxmax() if above.iloc[-1] else None


def leading_series(run: Path) -> pd.DataFrame:
    """By epoch, at the checkpoints. Each is signed so that it rises as the plateau ends."""
    frame, manifest = load_metrics(run), read(run, "run.json")
    last = f"layer_{manifest['config']['layers'] - 1}"
    watched = pd.DataFrame(
        {
            "B|A": series(frame, metric="B|A"),
            "loss": -series(frame, metric="loss", split="val"),
            "dimension_last_layer": series(frame, metric="two_nn", layer=last),
            "dimension_mean": series(frame, metric="two_nn", layer="mean"),
            "score": series(frame, metric="score"),
            "trace": series(frame, metric="trace"),
        }
    )
    watched = watched.dropna(axis=1, how="all").dropna()
    return watched.set_axis(watched.index / manifest["epoch_steps"])


def onsets(run: Path) -> Rows:
    """The plateau ends when B|A is back above chance."""
    watched = leading_series(run).loc[_PLATEAU_FROM:]
    end = watched.index[watched["B|A"] > 0.5][0]
    return [{"above_chance": end} | {name: onset(watched[name], end) for name in watched}]


def delays(run: Path) -> Rows:
    unit, study = read(run, "run.json")["epoch_steps"], read(run, "findings.json")["plasticity"]
    return [
        {"layer": found["layer"], "epoch": found["step"] / unit, "stage": found["stage"]}
        | {name: found[name] and found[name] / unit for name in ("delay", "low", "high")}
        | {name: found[name] for name in ("replicates", "censored", "verdict")}
        for found in (study["effects"] if study else ())
        if found["stage"] != study["anchor"]
    ]


def _last_stage(run: Path) -> float:
    """The step at which B|A is complete; infinite if it was given up."""
    held = (series(load_metrics(run), metric="B|A") >= 0.95).rolling(3).sum().shift(-2) == 3
    return held.idxmax() if held.any() else math.inf


def pairs(run: Path) -> Rows:
    """For each replicate, the epoch of its twin's B|A, and each part's delay up to the limit.

    Against a twin that never got there, a delay is minus infinity. It is empty if neither did, or
    if that part was not frozen.
    """
    unit, rows = read(run, "run.json")["epoch_steps"], dict[int, dict[str, Any]]()
    for fork in sorted(run.glob("forks/*@*")):
        manifest = read(fork, "run.json")
        twin, replicate = _last_stage(run / "forks/twins" / manifest["twin"]), manifest["replicate"]
        row = rows.setdefault(replicate, {"replicate": replicate, "twin": twin / unit})
        row[manifest["intervention"]["name"]] = min((_last_stage(fork) - twin) / unit, _MAX_DELAY)
    return list(rows.values())


def leaders(run: Path) -> Rows:
    """For each stage or transition, the clear changes in parts that lead or are needed."""
    unit, rows = read(run, "run.json")["epoch_steps"] or 1, []
    for found in read(run, "findings.json")["explanations"]:
        moment = found["moment"]
        when = {
            "of": moment["title"],
            "from": moment["before"] / unit,
            "to": moment["after"] / unit,
        }
        rows += [
            when
            | {"part": part["part"]}
            | {name: shift[name] for name in ("metric", "start", "end")}
            for part in (*found["heads"], *found["blocks"])
            for shift in part["shifts"]
            if shift["clear"]
            if part["needed" if shift["metric"].endswith("ablation") else "leads"]
        ] or [when]
    return rows


TABLES: dict[str, list[Callable[[Path], Rows]]] = {
    "grid": [language, information],
    "probes": [landmarks, probes],
    "objectives": [language],
    "long": [language],
    "flat": [language],
    "leak": [language],
    "withheld": [stages, onsets],
    "new_seeds": [stages, onsets, delays],
    "early": [pairs],
    "heads": [leaders],
    "composition": [stages],
    "decomposition": [stages],
}


def main(folder: Path, out: Path) -> None:
    """A study that has not been run keeps the tables that it has."""
    out.mkdir(parents=True, exist_ok=True)
    for study, tables in TABLES.items():
        runs = sorted(page.parent for page in (folder / study).glob("*/report.html"))
        for table in tables:
            if rows := [{"run": run.name, **row} for run in runs for row in table(run)]:
                path = out / f"{study}-{table.__name__}.csv"
                pd.DataFrame(rows).to_csv(path, index=False, float_format="%.5g")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
