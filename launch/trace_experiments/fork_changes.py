"""What forks are asked to change: a spec's values as interventions, and the examples they name."""

import csv
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trace_analysis.report.words import plural, some_of
from trace_experiments.forkable import Forkable
from trace_experiments.spec import Forking, Freezing
from trace_jax.errors import TraceError, local_path, require, unknown
from trace_jax.settings import JOINED
from trace_jax.training.interventions import Clamp, Freeze, Intervention, Reweight, ScaleRate

_PLACES = re.compile(r"([0-9]+)(?::([0-9]+))?")
_BATCH = re.compile(r"batch:([0-9]+)")
_MOST_NAMED = 4


def _is_file(item: str) -> bool:
    """A column's value may be longer than a file's name can be."""
    return max(map(len, item.encode().split(b"/"))) < 256 and local_path(item).is_file()


def _in_file(path: Path) -> list[int]:
    """One to a line, or the column `index` of a CSV file."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        try:
            rows = [[cell.strip() for cell in row] for row in csv.reader(file) if row]
        except csv.Error as error:
            raise TraceError(f"{path} is not a list of places ({error}).") from error
    if rows and "index" in rows[0]:
        column = rows[0].index("index")
        rows = [row[column : column + 1] for row in rows[1:]]
    for row in rows:
        require(
            re.fullmatch("[0-9]+", ",".join(row)),
            f"{path} holds {','.join(row)!r:.60}. Give one place to a line, from 0, or a CSV file "
            "with the column `index`.",
        )
    return [int(place) for (place,) in rows]


def _with_value(source: Forkable, column: str, value: str) -> list[int]:
    records = source.records
    if column not in records.columns:
        raise unknown("column", column, records.columns)
    if value not in (values := records.columns[column]):
        raise unknown(f"value of {column}", value, sorted(set(values))[:1000])
    return [int(place) for place, own in zip(records.places, values, strict=True) if own == value]


def _places(source: Forkable, item: str) -> Sequence[int]:
    places: Sequence[int]
    if ends := _PLACES.fullmatch(item):
        places = range(int(ends[1]), int(ends[2] or ends[1]) + 1)
        largest = places.stop - 1
    else:
        if _is_file(item):
            places = _in_file(local_path(item))
        else:
            require(
                "=" in item,
                f"--without holds {item!r}, which is no file. Give places from 0, a range such as "
                "10:19, a file of places, COLUMN=VALUE or batch:STEP.",
            )
            places = _with_value(source, *item.split("=", 1))
        largest = max(places, default=0)
    require(
        largest <= (last := len(source.data) - 1),
        f"--without names the example {largest:,}, and the last is {last:,}. Count from 0.",
    )
    require(places, f"--without holds {item!r}, which names no example.")
    return places


def _batch(source: Forkable, step: int) -> list[int]:
    require(
        source.is_ours,
        "A Trainer does not record its batches, so batch:STEP needs a run that trace-jax trained. "
        "Give the places of the examples.",
    )
    last = source.origin.last
    require(step < last, f"There is no batch:{step}. The run's are 0 to {last - 1}.")
    return source.trainer.rows_at(source.origin.seed, step)


def _reweighting(source: Forkable, items: Sequence[str], weight: float) -> tuple[Reweight, str]:
    """With words for it. Its name becomes a folder's, so that holds none of the user's text."""
    batches = {item: int(found[1]) for item in items if (found := _BATCH.fullmatch(item))}
    places = sorted({x for item in items if item not in batches for x in _places(source, item)})
    rows = set(source.rows_of(places) if places else ())
    rows.update(*(_batch(source, step) for step in batches.values()))
    require(rows, "None of the examples in --without was trained on. Name others.")
    digest = hashlib.sha256(np.array(sorted(rows)).tobytes()).hexdigest()[:6]
    name = f"weight-{weight:.15g}" if weight else "without"
    named = [f"the batch of step {step:,}" for step in batches.values()]
    if places:
        asked = [Path(item).name if _is_file(item) else item for item in items]
        which = some_of([item for item in asked if item not in batches], _MOST_NAMED)
        named.insert(0, f"{len(places):,} {plural('example', len(places))} ({which})")
    change = f"weighted × {weight:.15g}" if weight else "left out"
    return Reweight(f"{name}-{digest}", sorted(rows), weight), f"{' and '.join(named)} {change}"


def described(source: Forkable, change: Intervention) -> dict[str, Any]:
    """Raises if it cannot be applied."""
    origin = source.origin
    shapes = source.experiment.shapes if source.is_ours else {"params": origin.updater.params}
    description = change.description(origin.model, shapes["params"], origin.updater)
    source.trainer.arrays(change, shapes)
    return description


def changes_asked(source: Forkable, spec: Freezing) -> dict[Intervention, dict[str, Any]]:
    """Each with its description."""
    reasons = source.origin.unfreezable
    for part in (part for parts in spec.frozen for part in parts.split(JOINED)):
        require(part not in reasons, reasons.get(part, ""))
    asked: list[Intervention] = [*map(Freeze, spec.frozen)]
    if isinstance(spec, Forking):
        asked += [*map(ScaleRate, spec.rate), *map(Clamp, spec.clamp)]
    changes = {change: described(source, change) for change in asked}
    if isinstance(spec, Forking) and spec.without:
        change, words = _reweighting(source, spec.without, spec.weight)
        changes[change] = described(source, change) | {"words": words}
    require(changes, "Say what the forks are to change: --frozen or --rate, --without or --clamp.")
    return changes
