"""Measuring stored results again, to see whether a signal still gives them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from trace_analysis.replay.checkpoints import Compared, Past
from trace_analysis.replay.meter import Meter, adam_at, snapshot_for
from trace_analysis.signals.display import evenly_spread
from trace_analysis.signals.registry import is_ours
from trace_analysis.signals.signal import Signal
from trace_analysis.signals.study import Unavailable
from trace_analysis.store import corrections
from trace_analysis.store.journal import Journal
from trace_analysis.store.results import Key, Record, Result
from trace_analysis.store.schemas import earlier_read_by
from trace_jax import Trajectory, trees
from trace_jax.checkpoints.trajectory import load_sound
from trace_jax.errors import DamagedCheckpoint
from trace_jax.models.model import Variables

_SPOT_CHECKS = 3
_ROUNDING = 1e-4  # relative
_ROUNDING_NEAR_0 = 2e-6  # absolute, where no edit is known of
MeterFor = Callable[[Variables], Meter]  # given a checkpoint, for its shapes


class _Case(NamedTuple):
    record: Record
    snapshot: Variables
    gone: set[str]  # which of "start" and "previous" is no longer the one that it was compared with


class _Entry(NamedTuple):
    """A row or an array."""

    value: Any
    stderr: Any
    flags: Any


def steps_under(journal: Journal, signal: str, key: str) -> set[int]:
    """Those of the folder's training that have a result."""
    results, known = journal.results(signal), journal.index.weights
    return {step for step, weights in known.items() if results.find(key, step, weights)}


def reproduces(
    journal: Journal,
    key: str,
    signal: Signal,
    meter_for: MeterFor,
    trajectory: Trajectory,
    *,
    thorough: bool = False,
    may_be_noise: bool = False,
) -> bool | None:
    """Whether the first, middle and last results under `key` come out the same again, or all do.

    None if nothing that they were measured on is at hand. With `may_be_noise`, a value counts for
    nothing if the weights' last bit moves it, as it does one that is unseeded or is all rounding.
    """
    steps = sorted(steps_under(journal, signal.name, key).intersection(trajectory.steps))
    if steps and not thorough:
        steps = evenly_spread(steps, _SPOT_CHECKS)
    cases, verdict, twin = _cases(journal, key, signal, trajectory, steps), None, None
    for first in cases:
        meter = meter_for(first.snapshot)
        chunk = [first, *itertools.islice(cases, meter.chunk - 1)]
        for case, fresh in zip(chunk, meter.results([c.snapshot for c in chunk]), strict=True):
            stored = case.record.result()
            names = _comparable(case, stored, fresh, signal)
            slack = _ROUNDING_NEAR_0 if may_be_noise or is_ours(signal) else 0
            differing = _differing(stored, fresh, signal, slack) & names
            if differing and may_be_noise:
                twin = twin or meter.afresh(case.snapshot)
                for direction in (-np.inf, np.inf):
                    (again,) = twin.results([_nudged(case.snapshot, direction)])
                    differing -= _differing(fresh, again, signal, slack=0)
            if differing:
                return False
            if names:
                verdict = True
    return verdict


def _nudged(snapshot: Variables, direction: float) -> Variables:
    """With each weight moved to the next float. A weight of 0 may be a mask, so it stays."""

    def nudged(leaf: Any) -> Any:
        if np.asarray(leaf).dtype.kind != "f":
            return leaf
        return np.where(leaf == 0, leaf, np.nextafter(leaf, np.full_like(leaf, direction)))

    return {**snapshot, "params": jax.tree.map(nudged, snapshot["params"])}


def _cases(
    journal: Journal, key: str, signal: Signal, trajectory: Trajectory, steps: Sequence[int]
) -> Iterator[_Case]:
    """For those of `steps` whose weights, and Adam's state if it was read, are still the same."""

    def load(step: int) -> Variables | None:
        try:
            return load_sound(trajectory, step)
        except DamagedCheckpoint:
            return None  # replay names it

    results, past = journal.results(signal.name), None
    measured = steps_under(journal, signal.name, key)
    at_hand = set(trajectory.steps) - journal.index.damaged.keys()
    for step in steps:
        variables = load(step)
        if not (variables and (record := results.find(key, step, trees.digest(variables)))):
            continue
        try:
            adam = adam_at(signal, trajectory, step, variables)
        except Unavailable:
            continue  # replay says why, if it has anything to measure
        if record.adam is not None and record.adam != trees.digest(adam):
            continue
        snapshot, gone = snapshot_for(signal, variables, step, adam), set()
        if signal.needs_earlier:
            past = past or Past(journal, signal, variables, at_hand.__contains__, load)
            earlier, now = past.of(step, variables, measured.__contains__)
            snapshot = {**snapshot, "earlier": earlier}
            then = Compared(*record.compared.split(":")) if record.compared else now
            gone = {x for x in Compared._fields if getattr(then, x) != getattr(now, x)}
        yield _Case(record, snapshot, gone)


def _entries(result: Result) -> dict[Key, _Entry]:
    entries = {row.key(""): _Entry(row.value, row.stderr, row.note) for row in result.rows}
    for array in result.arrays:
        stderr = np.nan if array.stderr is None else array.stderr
        flagged = [] if array.flagged is None else np.flatnonzero(array.flagged).tolist()
        name = Key("array", array.metric, array.split, array.layer)
        entries[name] = _Entry(array.value, stderr, (array.note, flagged))
    return entries


def _comparable(case: _Case, stored: Result, fresh: Result, signal: Signal) -> set[Key]:
    """The series that should come out the same."""
    old, new = _entries(stored), _entries(fresh)
    names = old.keys() | new.keys()
    if is_ours(signal) and case.record.version < corrections.version_number(signal.version):
        names = set(old)  # it may have gained metrics since
        if signal.needs_hessian:
            # An older solver did other work, and may have missed a value. An estimate that still
            # agrees, such as the gradient's norm, shows that it measured this model.
            agreeing = names - _differing(stored, fresh, signal, slack=0)
            names = {name for name in agreeing if np.all(new[name].stderr > 0)} or names
    if not case.gone:
        return names
    # A metric may read both earlier checkpoints, and so be undefined without either.
    return {
        name
        for name in old.keys() & new.keys()
        if earlier_read_by(name.metric, signal.needs_earlier) not in case.gone
        and np.isfinite(new[name].value).all()
    }


def _differing(first: Result, second: Result, signal: Signal, slack: float) -> set[Key]:
    """A built-in signal's errors and flags are left to `corrections`."""
    old, new, built_in = _entries(first), _entries(second), is_ours(signal)

    def is_close(one: Any, other: Any) -> bool:
        return np.shape(one) == np.shape(other) and np.allclose(
            one, other, rtol=_ROUNDING, atol=slack, equal_nan=True
        )

    def agree(one: _Entry, other: _Entry) -> bool:
        same_doubts = is_close(one.stderr, other.stderr) and one.flags == other.flags
        return is_close(one.value, other.value) and (built_in or same_doubts)

    same = {name for name in old.keys() & new.keys() if agree(old[name], new[name])}
    return (old.keys() | new.keys()) - same
