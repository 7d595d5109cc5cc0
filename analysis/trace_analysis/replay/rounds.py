"""The order of a long replay. A round takes some signals through all the checkpoints.

What answers the user's question comes first, and a report can follow each round. Where even the
answer would take long, a first look at fewer examples goes before it.
"""

import contextlib
import dataclasses
import functools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import jax
import numpy as np

from trace_analysis.signals.display import is_performance, named
from trace_analysis.signals.registry import is_ours
from trace_analysis.signals.signal import Signal, cost_of, setting_of, with_settings
from trace_analysis.signals.study import Study
from trace_analysis.store.journal import Index
from trace_analysis.store.schemas import Declaration
from trace_data.split import real_positions
from trace_jax import Model, Trajectory, devices, trees
from trace_jax.checkpoints.trajectory import SavedTrajectory
from trace_jax.models.model import Variables

SKILLS = "skills"
_MOST_CHEAP_PASSES = 4
_LOOK_BUDGET = 1e12  # parameters times tokens at all checkpoints: 15 to 25 s on two cores
_FEWEST_IN_A_LOOK = 8
_LOOK = "This is a first look: "  # opens the caution that marks such a declaration


class Round(NamedTuple):
    signals: Sequence[Signal]
    is_look: bool = False


def is_costly(signal: Signal, model: Model) -> bool:
    return cost_of(signal, model).passes > _MOST_CHEAP_PASSES


def _watches_performance(signal: Signal) -> bool:
    of_performance = [metric for metric in signal.metrics if is_performance(metric)]
    return any(named(metric, one.metric) for metric in of_performance for one in signal.watch)


def answering(signals: Sequence[Signal]) -> list[Signal]:
    """The skills are the user's question. Without any, it is how well the model does."""
    skills = [signal for signal in signals if signal.name == SKILLS]
    return skills or [signal for signal in signals if _watches_performance(signal)]


def by_cost(signals: Sequence[Signal], model: Model) -> list[Round]:
    """The cheap ones together, with performance first, and then each costly one by itself."""
    cheap = [signal for signal in signals if not is_costly(signal, model)]
    cheap.sort(key=lambda signal: not _watches_performance(signal))
    costly = [signal for signal in signals if is_costly(signal, model)]
    costly.sort(key=lambda signal: cost_of(signal, model).passes)
    return [Round(own) for own in (cheap, *([signal] for signal in costly)) if own]


def _tokens_read(signal: Signal, study: Study, examples: int) -> float:
    """At one checkpoint, from so many examples of each skill or split; 0 is all."""
    sources = [(study.task.splits["val"], len(study.task.splits["val"]))]
    if signal.name == SKILLS:
        sources = [(skill.split, len(skill)) for skill in study.task.skills]
    shares = (real_positions(x).sum() * min(1, (examples or size) / size) for x, size in sources)
    return float(cost_of(signal, study.model).passes * sum(shares))


def first_look(signals: Sequence[Signal], study: Study, index: Index, count: int) -> list[Round]:
    """One round, or none if `count` checkpoints would not take much longer in full.

    Its size comes from no timing, so that a command which is repeated finds its results. It never
    takes the place of a proper measurement.
    """
    is_measured = any(not is_look(index.latest[s.name]) for s in signals if s.name in index.latest)
    if is_measured or not signals or not all(map(is_ours, signals)):
        return []
    speed, parameters = devices.current_hardware().speed, trees.count(study.like["params"])
    for_each_example = sum(_tokens_read(signal, study, 1) for signal in signals)
    affordable = _LOOK_BUDGET * speed / (parameters * count * for_each_example)
    examples = max(_FEWEST_IN_A_LOOK, int(affordable))
    in_full = sum(_tokens_read(s, study, setting_of(s, "examples")) for s in signals)
    if in_full < 2 * examples * for_each_example:
        return []
    fewer = [
        with_settings(s, {"examples": min(examples, setting_of(s, "examples") or examples)})
        for s in signals
    ]
    return [Round(fewer, is_look=True)]


def is_look(declaration: Declaration) -> bool:
    """Its settings are nobody's choice, so they are not remembered."""
    return declaration.caution.startswith(_LOOK)


def marked(declaration: Declaration, as_look: bool) -> Declaration:
    """With or without the caution of a first look, which a report shows while that stands."""
    if not as_look:
        return dataclasses.replace(declaration, caution="") if is_look(declaration) else declaration
    name, examples = declaration.name, declaration.settings["examples"]
    caution = (
        f"{_LOOK}{name} has read only {examples:,} examples{' of each' if name == SKILLS else ''}. "
        "The report is written again once it has read more. If the command was stopped, repeat it."
    )
    return dataclasses.replace(declaration, caution=caution)


def is_downloaded(trajectory: Trajectory) -> bool:
    is_hub = isinstance(trajectory, SavedTrajectory) and isinstance(trajectory.folder, str)
    return is_hub and len(trajectory.steps) > 1


def has_room_to_keep(trajectory: Trajectory, like: Variables) -> bool:
    needed = len(trajectory.steps) * trees.size_in_bytes(like)
    return needed < shutil.disk_usage(tempfile.gettempdir()).free / 2


@contextlib.contextmanager
def keeping(trajectory: Trajectory) -> Iterator[Trajectory]:
    """It fetches each step once. The files have no names, so not even a kill leaves them behind."""
    with contextlib.ExitStack() as files:
        kept: dict[int, tuple[IO[bytes], Any]] = {}

        def load(step: int) -> Variables:
            if step in kept:
                file, structure = kept[step]
                file.seek(0)
                return structure.unflatten([np.load(file) for _ in range(structure.num_leaves)])
            leaves, structure = jax.tree.flatten(variables := trajectory.load(step))
            file = files.enter_context(tempfile.TemporaryFile())
            for leaf in leaves:
                np.save(file, leaf)
            kept[step] = file, structure
            return variables

        stamp = trajectory.stamp and functools.cache(trajectory.stamp)
        yield dataclasses.replace(trajectory, load=load, stamp=stamp)
