"""Dull causes of landmarks: an epoch's start, the schedule, a resume, a batch, or one answer.

A landmark is put down to an occasion only if the coincidence is informative: a span that would
hold such an occasion wherever it lay shows nothing.
"""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

from trace_analysis.findings.description import readable_task
from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.landmarks.search import FALSE_ALARMS
from trace_analysis.findings.records import Change, Occasion, Watched
from trace_analysis.logs.log import SIGNAL as LOG
from trace_analysis.logs.log import Log
from trace_analysis.logs.meanings import meaning_of
from trace_analysis.store.results import Key, Series
from trace_analysis.store.stored_run import StoredRun

_BY_CHANCE = 0.2  # the largest share of a landmark's possible places that may hold an occasion
_LAG, _SHARP_LAG = 0.02, 2  # of the points, and in points: how late an effect may show
_SUDDEN = 5  # times as fast as the rate moved just before
_LARGE, _PAUSE = 0.02, 0.05  # of the highest rate, and of the run
_HELD = 3  # points in a row
_RARER_ANSWER = 0.2  # a test's rarer answer is right more often than this
_SUREST = ("resume", "schedule", "epoch")  # the first counts, where several fall together
_NEW_EPOCH, _WARMED_UP = "an epoch starts", "the warm-up ends"
_JUMPS_UP, _RISES = "the learning rate jumps up", "the learning rate starts to rise again"


def training_of(key: Key) -> str:
    """The run that a series is of, where a folder holds the logs of several; otherwise empty."""
    return key.label if key.signal == LOG else ""


def epoch_starts(epochs: Series) -> list[Occasion]:
    """From a log's epoch, which may be whole or a rounded fraction. The first is left out."""
    steps, values, *_ = epochs.where(np.isfinite(epochs.values))
    if not (values % 1).any():
        starts = steps[1:][np.diff(values) > 0]
    else:
        # A rounded value is truest in the middle of the steps that share it.
        firsts = np.flatnonzero(np.diff(values, prepend=np.nan))
        middles = (steps[firsts] + steps[np.append(firsts[1:], len(steps)) - 1]) / 2
        values, whole = values[firsts], np.floor(values[firsts])
        gaps = np.flatnonzero(np.diff(whole) > 0)
        shares = (whole[gaps + 1] - values[gaps]) / np.diff(values)[gaps]
        starts = np.round(middles[gaps] + shares * np.diff(middles)[gaps]) + 1
    return [Occasion("epoch", int(step), _NEW_EPOCH) for step in starts if step <= steps[-1]]


def kinks(rates: Series) -> list[Occasion]:
    """Where a logged learning rate jumps, stops rising, or sets out on a rise or a decay."""
    steps, values, *_ = rates.where(np.isfinite(rates.values))
    if len(steps) < 3:
        return []
    moves, large = np.diff(values), _LARGE * values.max()
    speeds = np.abs(moves) / np.diff(steps)
    around = np.pad(speeds, 1)
    # A third drop to a tenth is small beside the highest rate, but is no rounding.
    is_large = (np.abs(moves) > large) | ((values[1:] > 0) & (values[:-1] > 3 * values[1:]))
    is_jump = is_large & (speeds > _SUDDEN * np.maximum(around[:-2], around[2:]))
    found = [
        (steps[gap + 1], _JUMPS_UP if moves[gap] > 0 else "the learning rate drops")
        for gap in np.flatnonzero(is_jump)
    ]
    gaps = np.flatnonzero((moves != 0) & ~is_jump)
    turns = np.diff(np.sign(moves[gaps])) != 0
    pauses = steps[gaps[1:]] - steps[gaps[:-1] + 1] > _PAUSE * (steps[-1] - steps[0])
    steepens = speeds[gaps[1:]] > _SUDDEN * speeds[gaps[:-1]]
    tops = [0, *(np.flatnonzero(is_jump & (moves > 0)) + 1)]  # a decay from these is no new kink
    for leg in np.split(gaps, np.flatnonzero(turns | pauses | steepens) + 1):
        change = moves[leg].sum()
        if change < -large and not any(0 <= leg[0] - top <= _PAUSE * len(steps) for top in tops):
            found.append((steps[leg[0] + 1], "the learning rate starts to decay"))
        if change > large:
            tops.append(leg[-1] + 1)
            if values[: leg[0] + 1].max() > values[leg[0]] + large:
                found.append((steps[leg[0] + 1], _RISES))
            if tops[-1] < len(moves):
                found.append((steps[tops[-1]], _WARMED_UP))
    return [Occasion("schedule", int(step), what) for step, what in sorted(found)]


def _of_log(log: Log) -> Iterator[Occasion]:
    yield from (Occasion("resume", step, "training is resumed") for step in log.resumes)
    for name, series in log.series.items():
        if (kind := meaning_of(name).kind) in ("rate", "epoch"):
            yield from kinks(series) if kind == "rate" else epoch_starts(series)


def _of_settings(run: StoredRun) -> Iterator[Occasion]:
    """Of a run that was trained here. An optimiser of the user's has a schedule of its own."""
    config = run.manifest.config
    if not (run.manifest.trained_here and run.progress) or "optimiser" in run.manifest.trained_by:
        return
    if (warm_up := config.get("warmup_steps", 0)) > 1:
        yield Occasion("schedule", warm_up, _WARMED_UP)
    if config.get("schedule") == "cosine_restarts":
        cycle = config["decay_steps"]
        for step in range(warm_up + cycle + 1, run.progress.step, cycle):
            yield Occasion("schedule", step, _JUMPS_UP)


def own_epochs(run: StoredRun) -> list[Occasion]:
    """Of a run that was trained here and counts steps. They are drawn, and explain no landmark."""
    config = run.manifest.config
    if not (run.manifest.trained_here and run.progress) or run.unit != "step":
        return []
    # With a shared support, a batch counts groups of examples.
    if config.get("share_support") or not (task := readable_task(run)[0]):
        return []
    length = -(-len(task.splits["train"]) // config["batch_size"])
    return [Occasion("epoch", x, _NEW_EPOCH) for x in range(length + 1, run.progress.step, length)]


def occasions_of(run: StoredRun) -> dict[str, list[Occasion]]:
    """By training. A lone log is of the training that the checkpoints are of."""
    found = {log.run if run.logs[1:] else "": list(_of_log(log)) for log in run.logs}
    return found | {"": [*found.get("", []), *_of_settings(run)]}


class _Coincidence(NamedTuple):
    occasion: Occasion | None
    chance: float  # that a span of so many points holds one, wherever it lies


def _window(steps: np.ndarray, change: Change) -> tuple[int, int]:
    """The points after and by which its cause must have come, since none follows its effect."""
    first, last = np.searchsorted(steps, [change.before, change.after]).tolist()
    lag = round(_LAG * len(steps))
    if change.kind in ("peak", "trough", "onset"):
        lag = max(0, lag - (last - first) // 4)  # a wide span allows for that already
        return first - lag, last + lag
    start = min(first, int(np.searchsorted(steps, change.course[0].step)))
    return start - min(lag, _SHARP_LAG), (first + last + 1) // 2 + min(lag, 1)


def _coincidence(steps: np.ndarray, change: Change, occasions: Sequence[Occasion]) -> _Coincidence:
    first, last = _window(steps, change)
    points = np.searchsorted(steps, [occasion.step for occasion in occasions])  # that first show it
    counts = np.bincount(points, minlength=len(steps) + 1)[: len(steps)].cumsum()
    width = min(last - first, len(steps) - 1)
    chance = float(np.mean(counts[width:] > counts[: len(steps) - width]))
    held = np.flatnonzero((points > max(0, first)) & (points <= min(last, len(steps) - 1)))
    near = (occasions[index] for index in held.tolist())
    return _Coincidence(min(near, key=lambda x: abs(x.step - change.before), default=None), chance)


def coinciding(
    steps: np.ndarray, changes: Sequence[Change], occasions: Sequence[Occasion]
) -> list[Occasion | None]:
    """For each landmark of a series with these steps, the occasion that it falls on.

    The coincidence must be unlikely by itself, or else recur, as stairs at every epoch do.
    """
    found = [_coincidence(steps, change, occasions) for change in changes]
    if not (hits := [one.chance for one in found if one.occasion]):
        return [None] * len(found)
    recurs = scipy.special.bdtrc(len(hits) - 1, len(found), np.median(hits)) <= FALSE_ALARMS / 5
    return [one.occasion if recurs or one.chance <= _BY_CHANCE else None for one in found]


def flips(accuracy: Series) -> list[int]:
    """The steps at which an accuracy is exactly a value that it held, or else its complement.

    Empty unless it goes from the one to the other, as between always yes and always no.
    """
    steps, values, *_ = accuracy.where(np.isfinite(accuracy.values))
    if len(steps) <= _HELD:
        return []
    shares = values / 100 if values.max() > 1 else values
    windows = np.lib.stride_tricks.sliding_window_view(shares, _HELD)
    for held in np.unique(windows[np.ptp(windows, axis=1) == 0, 0]):
        this, other = shares == held, np.abs(shares + held - 1) < 1e-6
        goes_over = (this[1:] & other[:-1]).any() or (this[:-1] & other[1:]).any()
        if goes_over and _RARER_ANSWER < min(held, 1 - held) < 0.5:
            return [int(step) for step in steps[this | other]]
    return []


def constant_steps(glossary: Glossary, key: Key) -> list[int]:
    """Those at which the model gives only one answer, as was measured or as a log suggests."""
    if key.signal == LOG and glossary.metric(key).role == "accuracy":
        return flips(glossary.run.metrics[key])
    return glossary.constant_steps(key)


def _beats_guessing(glossary: Glossary, key: Key, step: int, constant: set[int]) -> bool:
    """By the accuracy of the series' skill, which is its measure that has a chance level."""
    chances = (x for x in glossary.with_role("baseline") if x.signal == key.signal)
    key = next((key._replace(metric=glossary.metric(x).of) for x in chances), key)
    if key not in glossary.run.metrics:
        return False
    steps, values, errors, _ = glossary.run.metrics[key]
    guesses = [x.value for x in glossary.baselines(key, step)]
    guesses += values[np.isin(steps, list(constant))].tolist()
    least = (values - 2 * np.nan_to_num(errors))[steps == step]
    return bool((least > max(guesses, default=np.inf)).any())


def _one_answer(glossary: Glossary, key: Key, change: Change, steps: set[int]) -> Occasion | None:
    """A rise from one answer to well above guessing is learning."""
    start, end = (point.step for point in change.course[:2])
    if end in steps or (start in steps and not _beats_guessing(glossary, key, end, steps)):
        step = end if end in steps else start
        return Occasion("constant_answer", step, "the model gives only one answer")
    return None


def shared_spikes(
    spikes: Mapping[str, Sequence[int]], steps: Mapping[str, np.ndarray]
) -> dict[str, dict[int, list[str]]]:
    """By run and step, the other runs that spike there too, and share more spikes than chance."""
    found: dict[str, dict[int, list[str]]] = {run: {} for run in spikes}
    spiking = [run for run in spikes if spikes[run]]
    for run in spiking:
        for other in (other for other in spiking if other != run):
            if shared := set(spikes[run]) & set(spikes[other]):
                common = np.intersect1d(steps[run], steps[other])
                ours, theirs = (int(np.isin(spikes[x], common).sum()) for x in (run, other))
                chance = scipy.special.bdtrc(len(shared) - 1, ours, theirs / len(common))
                for step in shared if chance * (len(spikes) - 1) <= FALSE_ALARMS / 5 else ():
                    found[run].setdefault(step, []).append(other)
    return found


def _batches(run: StoredRun, watched: Sequence[Watched]) -> dict[tuple[Key, int], Occasion]:
    """By series and the step of a spike's top. Only training data comes in batches."""
    alike = collections.defaultdict(list)
    for series in watched:
        if training_of(series.key) and series.key.split in ("train", ""):
            alike[series.key._replace(label="")].append(series)
    found = {}
    for key, runs in alike.items():
        tops = {x.key.label: [c.course[1].step for c in x.every if c.kind == "spike"] for x in runs}
        steps = {x.key.label: run.metrics[x.key].steps for x in runs}
        for label, shared in shared_spikes(tops, steps).items():
            for step, others in shared.items():
                more = f" and {len(others) - 1} more" if others[1:] else ""
                what = f"the same batch also spikes in {others[0]}{more}"
                found[key._replace(label=label), step] = Occasion("batch", step, what)
    return found


def _cannot_explain(glossary: Glossary, key: Key, change: Change) -> tuple[str, ...]:
    """A gain as the rate rises is learning. Seen data makes one only on the training batches."""
    better, is_logged = glossary.better(key), key.signal == LOG
    is_worse = better == ("lower" if change.size > 0 else "higher")
    if change.kind not in ("transition", "onset") or is_worse or (is_logged and not better):
        return ()
    rises = _WARMED_UP, _JUMPS_UP, _RISES
    return rises if is_logged and key.split == "train" else (*rises, _NEW_EPOCH)


def _caused(
    glossary: Glossary,
    series: Watched,
    occasions: Sequence[Occasion],
    batches: Mapping[tuple[Key, int], Occasion],
) -> Watched:
    key, changes = series.key, series.every
    values = glossary.run.metrics[key]
    steps, constant = values.steps[np.isfinite(values.values)], set(constant_steps(glossary, key))
    kinds = dict.fromkeys(x.what for x in sorted(occasions, key=lambda x: _SUREST.index(x.cause)))
    by_kind = [coinciding(steps, changes, [x for x in occasions if x.what == k]) for k in kinds]
    found = []
    for change, *timely in zip(changes, *by_kind, strict=True):
        timely = [x for x in timely if x and x.what not in _cannot_explain(glossary, key, change)]
        batch = batches.get((key, change.course[1].step)) if change.kind == "spike" else None
        known = _one_answer(glossary, key, change, constant), *timely, batch
        found.append(dataclasses.replace(change, occasion=next(filter(None, known), None)))
    confirmed = len(series.landmarks)
    return dataclasses.replace(
        series, landmarks=tuple(found[:confirmed]), candidates=tuple(found[confirmed:])
    )


def with_causes(glossary: Glossary, watched: Sequence[Watched]) -> tuple[Watched, ...]:
    """The series, with the `occasion` of each landmark that has a dull cause."""
    occasions, batches = occasions_of(glossary.run), _batches(glossary.run, watched)
    return tuple(
        _caused(glossary, one, occasions[training_of(one.key)], batches) if one.every else one
        for one in watched
    )
