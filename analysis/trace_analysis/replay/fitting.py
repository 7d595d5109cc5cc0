"""Settings that fit the memory, chosen by the compiler's own plan for each."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence

from trace_analysis.progress import say_beside_progress
from trace_analysis.replay import memory
from trace_analysis.replay.checkpoints import Checkpoints
from trace_analysis.replay.job import Job
from trace_analysis.replay.meters import Meters
from trace_analysis.signals.registry import SECOND_ORDER, is_ours
from trace_analysis.signals.signal import Signal
from trace_analysis.signals.sizing import rough_seconds
from trace_analysis.signals.study import Study
from trace_analysis.store.keys import keyed_settings
from trace_jax import devices, trees
from trace_jax.estimators.lanczos import basis_rows
from trace_jax.models.state_dict import PyTorchModel

_SPARE_COPIES = 12  # of the parameters, beside the basis: the gradient, products and their errors


def _basis_bytes(signal: Signal, study: Study) -> int:
    """A restart holds the basis twice."""
    size = basis_rows(signal.settings.k, signal.settings.basis_size)
    return (2 * size + _SPARE_COPIES) * trees.size_in_bytes(study.like["params"])


def _changes(signal: Signal, free: Collection[str]) -> Iterator[dict[str, int]]:
    change: dict[str, int] = {}
    yield change
    if "few_vectors" in free:
        yield (change := {"few_vectors": 2})
    for factor in (4, 16) if "chunk_tokens" in free else ():
        yield (change := change | {"chunk_tokens": max(1, signal.settings.chunk_tokens // factor)})
    if "few_vectors" in free:
        yield change | {"few_vectors": 1}


def _candidates(signal: Signal, given: Collection[str]) -> list[Signal]:
    """The signal, and then ways to measure the same thing in less memory and more time.

    A setting among `given`, which are written as `signal.field`, is never changed.
    """
    if signal.name not in SECOND_ORDER:
        return [signal]
    free = [name for name in vars(signal.settings) if f"{signal.name}.{name}" not in given]
    return [
        dataclasses.replace(signal, settings=dataclasses.replace(signal.settings, **change))
        for change in _changes(signal, free)
    ]


def _worth_compiling(ways: list[Signal], study: Study) -> Sequence[int]:
    """Their places, less those whose basis would take half the memory if there is another way."""
    lean = [place for place, way in enumerate(ways) if getattr(way.settings, "few_vectors", 0)]
    is_large = lean and 2 * _basis_bytes(ways[0], study) > devices.free_memory()
    return lean if is_large else range(len(ways))


def _choice_notes(asked: Signal, chosen: Signal) -> list[str]:
    if chosen.settings == asked.settings:
        return []
    changes = [
        f"{asked.name}.{name}={value}"
        for name, value in vars(chosen.settings).items()
        if value != getattr(asked.settings, name)
    ]
    return [f"To fit in memory, {' and '.join(changes)} was chosen."]


def fitting_job(
    signal: Signal, given: Collection[str], study: Study, checkpoints: Checkpoints, meters: Meters
) -> Job:
    """With settings that the folder has results of, or else with the first that fit in memory."""
    ways, journal = _candidates(signal, given), checkpoints.journal
    used = [declared.settings for declared in journal.index.declarations.get(signal.name, ())]
    job_for = functools.cache(lambda place: Job(ways[place], study, checkpoints, meters))
    for place, way in enumerate(ways):
        is_known = len(ways) == 1 or keyed_settings(way.name, way.settings, built_in=True) in used
        if is_known and job_for(place).has_results:
            return job_for(place)
    *others, last = _worth_compiling(ways, study)
    for place in (*others, last):
        job = job_for(place)
        with job.attempt() if place == last else contextlib.suppress(memory.DoesNotFit):
            job.check_fits()
            break
    notes = _choice_notes(signal, job.signal)
    journal.note_caveats(f"memory {signal.name}", notes)
    return job


def announce(job: Job, study: Study, checkpoints: Checkpoints) -> None:
    """What a PyTorch model's signal will take, since that may be hours."""
    if not (job.meter and is_ours(job.signal) and isinstance(study.model, PyTorchModel)):
        return
    signal, meter = job.signal, job.meter
    tokens = meter.tokens() // (2 if signal.name in SECOND_ORDER else 1)  # its folds repeat them
    seconds = rough_seconds(signal.name, signal.settings, study, tokens)
    facts = [f"{tokens:,} tokens"]
    if few := getattr(signal.settings, "few_vectors", 0):
        facts.append(f"no basis (few_vectors={few})")
    if meter.planned_bytes:
        spread = f" on each of {meter.spread_over} devices" * (meter.spread_over > 1)
        facts.append(devices.in_words(meter.planned_bytes) + spread)
    minutes = max(1, round(seconds * len(checkpoints.share) / 60))
    say_beside_progress(f"{signal.name}: {', '.join(facts)}; roughly {minutes:,} min in all.")
