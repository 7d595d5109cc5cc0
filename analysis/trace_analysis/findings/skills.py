"""How each skill went: whether it changed beyond the error of its examples, and when.

Every checkpoint scores the same examples, so a change is tested on each example's own change.
Shapes: K steps, N examples.
"""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, get_args

import numpy as np
import scipy.special

from trace_analysis.findings import token_types
from trace_analysis.findings.description import readable_task
from trace_analysis.findings.fates import fates_by_loss, fates_of
from trace_analysis.findings.glossary import Glossary
from trace_analysis.findings.landmarks.search import FALSE_ALARMS
from trace_analysis.findings.records import (
    ExampleScores,
    Fate,
    Guessing,
    Move,
    Outcome,
    Passage,
    Point,
    SkillFinding,
    TokenTypes,
)
from trace_analysis.findings.timing import ROUNDING, Sample, paired, pulls_of, timing_of
from trace_analysis.signals.display import Role, evenly_spread
from trace_analysis.store.results import Key
from trace_data import DataError, Skill, Task
from trace_data.skill import SHARED
from trace_data.task import token_inputs
from trace_jax import TraceError

_LEAST_LEG = 0.25  # of the range. With many examples, every wobble of a curve is beyond its error
_CLEARLY = 2  # standard errors
_A_SAMPLE = 4  # examples. Fewer, such as the one that states a fact, stand only for themselves


class _Stored:
    """The results of the signal that scores skills, by their roles and the skills' names."""

    def __init__(self, glossary: Glossary, signal: str) -> None:
        self.glossary, records = glossary, glossary.run.records(signal)
        self.steps = np.array([record.step for record in records])
        self._places = {}
        for record in records:
            for labels in record.array_labels():
                role = glossary.metric(Key(signal, labels["metric"])).role
                self._places[role, labels["metric"].partition("/")[2], record.step] = record, labels
        self._arrays: dict[tuple[Role, str, int], np.ndarray] = {}
        self.keys: dict[tuple[str, str], Key] = {}  # by "loss", "accuracy" or "margin", and name
        for key in (key for key in glossary.with_role("error", "score") if key.signal == signal):
            kind = "loss" if glossary.metric(key).role == "error" else "margin"
            self.keys[
                "accuracy" if any(glossary.companions(key, "baseline")) else kind, key.label
            ] = key

    def array(self, role: Role, name: str, step: int) -> np.ndarray:
        if (role, name, step) not in self._arrays:
            record, labels = self._places[role, name, step]
            self._arrays[role, name, step] = record.array(labels).value
        return self._arrays[role, name, step]

    def scores(self, skill: Skill, steps: np.ndarray) -> np.ndarray:
        """[K, N]: margins, or losses where there are no options."""
        role: Role = "example_losses" if skill.chance is None else "example_margins"
        return np.stack([self.array(role, skill.name, step) for step in steps.tolist()])

    def steps_of(self, name: str) -> np.ndarray:
        """A skill that was added late has none of the checkpoints that were gone by then."""
        key = self.keys.get(("loss", name))
        return self.glossary.run.metrics[key].steps if key else self.steps[:0]


def _hits(skill: Skill, margins: np.ndarray) -> np.ndarray:
    """A tie is as good as a guess."""
    return np.where(margins == 0, skill.chance or 0, margins > 0)


def _sizes(skill: Skill) -> np.ndarray:
    """[N], the weight of each completion in the skill's loss."""
    owners, options = skill.predictions()
    weights = skill.split.weights[skill.split.weights > 0]
    return np.bincount(owners, weights * np.isin(options, (SHARED, 0)))


class _Sample(NamedTuple):
    scores: np.ndarray  # [K, N]
    weights: np.ndarray  # [N]


def _paired(samples: Sequence[_Sample], first: int, last: int) -> tuple[float | None, float]:
    """The error and the p-value of the change in the mean of the samples' means."""
    if not samples or min(len(sample.weights) for sample in samples) < 2:
        return None, 1.0
    means, variances, freedoms = [], [], []
    for scores, weights in samples:
        changes = scores[last].astype(float) - scores[first]
        means.append(np.average(changes, weights=weights))
        pulls = (changes - means[-1]) * weights / weights.sum()
        variances.append(np.var(pulls, ddof=1) * len(pulls))
        freedoms.append(len(pulls) - 1)
    change, error = abs(np.mean(means)), float(np.sqrt(np.sum(variances)) / len(samples))
    if len(samples) == 1 and np.isin(scores[[first, last]], (0, 1)).all():
        # McNemar's exact test, since a t-test is too bold where few examples change.
        ups, downs = int(np.sum(changes > 0)), int(np.sum(changes < 0))
        return error, min(1.0, 2 * float(scipy.special.bdtr(min(ups, downs), ups + downs, 0.5)))
    if not error:
        return error, float(not change)
    welch = np.sum(variances) ** 2 / np.sum(np.square(variances) / freedoms)
    return error, float(2 * scipy.special.stdtr(welch, -change / error))


class _Measure:
    """The loss, the accuracy or the margin of one skill, or its mean over a group's."""

    def __init__(
        self, stored: _Stored, kind: str, name: str, skills: Sequence[Skill], steps: np.ndarray
    ) -> None:
        self.key, self._sign = stored.keys[kind, name], -1 if kind == "loss" else 1
        series = stored.glossary.run.metrics[self.key]
        self.steps, self.values, self._errors, _ = series.where(np.isin(series.steps, steps))
        self.finite = np.flatnonzero(np.isfinite(self.values))
        self.samples = [
            _Sample(
                _hits(skill, scores) if kind == "accuracy" else scores,
                _sizes(skill) if kind == "loss" else np.ones(len(skill)),
            )
            for skill, scores in ((skill, stored.scores(skill, steps)) for skill in skills)
        ]
        constant = stored.glossary.constant_steps(self.key) if kind == "accuracy" else []
        self.is_constant = np.isin(self.steps, constant)
        self._skills, self._is_accuracy = skills, kind == "accuracy"
        is_mean = kind == "accuracy" and len(skills) > 1
        self._members = [_Measure(stored, kind, s.name, [s], steps) for s in skills if is_mean]

    @functools.cached_property
    def _chance(self) -> float:
        return float(np.mean([skill.chance or 0 for skill in self._skills]))

    @functools.cached_property
    def _one_answer(self) -> float | None:
        """Of always taking one place among the options, or of what the model was seen to do."""
        scores = self.values[self.is_constant].tolist()
        if all(np.ptp(skill.rights) for skill in self._skills):
            scores.append(np.mean([np.bincount(s.rights).max() / len(s) for s in self._skills]))
        return float(max(scores)) if scores else None

    def _beats_guessing(self, at: int) -> bool:
        """Of an accuracy."""
        least = self.values[at] - _CLEARLY * self._errors[at]
        return bool(least > max(self._chance, self._one_answer or 0) and not self.is_constant[at])

    def guessing(self) -> Guessing:
        steps = tuple(self.steps[self.is_constant].tolist())
        return Guessing(
            self._chance, self._one_answer, self._beats_guessing(self.finite[-1]), steps
        )

    def _is_of_one_answer(self, first: int, last: int) -> bool:
        """With one answer at either end, a change counts only if the better end beats guessing."""
        better = first if self.values[last] < self.values[first] else last
        return bool(self.is_constant[[first, last]].any()) and not self._beats_guessing(better)

    def _needs_one_answer(self, first: int, last: int, level: float) -> bool:
        """Whether a clear change in a mean is gone without the members that give one answer."""
        real = [member for member in self._members if not member._is_of_one_answer(first, last)]
        if len(real) == len(self._members):
            return False
        _, p_value = _paired([member.samples[0] for member in real], first, last)
        change = sum(member.values[last] - member.values[first] for member in real)
        return p_value > level or change * (self.values[last] - self.values[first]) <= 0

    def between(self, first: int, last: int) -> Sample:
        kept = self.finite[(first <= self.finite) & (self.finite <= last)]
        pulls = [pulls_of(scores[kept].astype(float), weights) for scores, weights in self.samples]
        return paired(self.steps[kept], self.values[kept], np.hstack(pulls) / len(pulls))

    @functools.cached_property
    def _jitter(self) -> float:
        return self.between(0, len(self.steps)).jitter if len(self.finite) > 1 else 0.0

    def _wobble(self, first: int, error: float | None, level: float) -> float:
        """The least change that neither rounding nor jitter between checkpoints would make."""
        noise = (error or 0) + np.sqrt(2) * self._jitter if self._jitter else 0
        return float(
            max(-scipy.special.ndtri(level / 2) * noise, ROUNDING * abs(self.values[first]))
        )

    def _all_of_a_few_moved(self, first: int, last: int) -> bool:
        """The same way. An accuracy does not count, since a guess can be right."""
        ways = np.concatenate([np.sign(x.scores[last] - x.scores[first]) for x in self.samples])
        return not self._is_accuracy and abs(ways.sum()) == len(ways) < _A_SAMPLE

    def move(self, first: int, last: int, level: float) -> Move:
        ends = [Point(int(self.steps[at]), float(self.values[at])) for at in (first, last)]
        (error, p_value), change = _paired(self.samples, first, last), ends[1].value - ends[0].value
        if self._all_of_a_few_moved(first, last):
            p_value = 0.0  # so only the jitter between checkpoints is left to explain it
        wobble = self._wobble(first, error, level)
        is_clear = bool(p_value <= level and abs(change) > wobble)
        verdict: Outcome = "gain" if self._sign * change > 0 else "loss"
        if self._is_of_one_answer(first, last) or (
            is_clear and self._needs_one_answer(first, last, level)
        ):
            verdict = "constant_answer"
        elif not is_clear:
            verdict = "unclear"
        timing = timing_of(self.between(first, last), False, verdict in ("gain", "loss"))
        return Move(self.key, ends[0], ends[1], error, p_value, wobble, verdict, timing)

    def overall(self, level: float) -> Move:
        return self.move(self.finite[0], self.finite[-1], level)

    def turn(self, level: float) -> tuple[Move, ...]:
        """To the best checkpoint and back, or to the worst. Its test allows for the search."""
        first, between, last = self.finite[0], self.finite[1:-1].tolist(), self.finite[-1]
        least = _LEAST_LEG * np.ptp(self.values[self.finite])
        for way in (self._sign, -self._sign) if between else ():
            top, strict = between[np.argmax(way * self.values[between])], level / len(between)
            legs = self.move(first, top, strict), self.move(top, last, strict)
            are_large = way * legs[0].change >= least and -way * legs[1].change >= least
            if are_large and {leg.verdict for leg in legs} == {"gain", "loss"}:
                return legs
        return ()


def _finding(
    stored: _Stored, name: str, skills: Sequence[Skill], level: float
) -> tuple[SkillFinding, _Measure] | None:
    """Without what is known of single examples. None if no value is finite."""
    chosen = [skill for skill in skills if skill.chance is not None]
    if not len(steps := stored.steps_of(name)):
        return None
    measure = _Measure(stored, "accuracy" if chosen else "loss", name, chosen or skills, steps)
    if not len(measure.finite):
        return None
    overall, margin = measure.overall(level), None
    if chosen and len((margins := _Measure(stored, "margin", name, chosen, steps)).finite):
        margin = margins.overall(level)
        if overall.verdict == "constant_answer":  # a bias towards one answer moves margins too
            untimed = timing_of(margins.between(0, len(steps)), False, changed=False)
            margin = dataclasses.replace(margin, verdict=overall.verdict, timing=untimed)
    found = SkillFinding(
        name=name,
        group="",
        members=(),
        kind=" and ".join(dict.fromkeys(skill.kind for skill in skills)),
        examples=sum(map(len, skills)),
        overall=overall,
        margin=margin,
        turn=measure.turn(level),
        guessing=measure.guessing() if chosen else None,
        undefined_at=tuple(np.delete(measure.steps, measure.finite).tolist()),
        fates={},
    )
    return found, measure


def _tokens(
    stored: _Stored, skill: Skill, steps: np.ndarray, task: Task | None
) -> tuple[TokenTypes | None, tuple[Passage, ...]]:
    rows, columns = np.nonzero(skill.split.weights.reshape(len(skill.split), -1) > 0)
    owners, places = skill.owners[rows], np.array([example.place for example in skill.examples])
    followed = token_types.Followed(skill.split, rows, columns, places[owners])
    losses = {
        step: stored.array("skill_token_losses", skill.name, step).astype(float)
        for step in evenly_spread(steps.tolist(), token_types.MOST_STEPS)
    }
    found = token_types.token_types(followed, losses, task.class_names if task else (), owners)
    if found is None or task is None or token_inputs(skill.split) is None:
        return found, ()
    chosen = {x.typical: f"chosen for “{x.text}”" for x in (*found.gained[:2], *found.lost[:1])}
    start, end = losses[found.steps[0]], losses[found.steps[-1]]
    return found, tuple(token_types.passages(task, followed, start, end, chosen))


def _of_skill(
    stored: _Stored, skill: Skill, level: float, task: Task | None
) -> SkillFinding | None:
    if (measured := _finding(stored, skill.name, [skill], level)) is None:
        return None
    found, measure = measured
    scores = stored.scores(skill, measure.steps)
    finite, is_written = measure.finite, skill.chance is None
    peaks = [leg.last.step for leg in found.turn[:1] if leg.verdict == "gain"]
    peak = int(np.searchsorted(measure.steps[finite], max(peaks, default=0)))
    if is_written:
        fates = fates_by_loss(scores[finite], peak)
    else:
        fates = fates_of((scores[finite] > 0) & ~measure.is_constant[finite, None], peak)
    if found.overall.verdict == "constant_answer" and not peaks:  # the rest were guesses
        fates[np.isin(fates, ("learned", "forgotten"))] = "unsteady"
    tokens, passages = (
        _tokens(stored, skill, measure.steps[finite], task) if is_written else (None, ())
    )
    return dataclasses.replace(
        found,
        group=skill.group,
        fates={fate: int(np.sum(fates == fate)) for fate in get_args(Fate)},
        tokens=tokens,
        passages=passages,
        scores=ExampleScores(
            skill, measure.steps, "loss" if is_written else "margin", scores, fates
        ),
    )


def _of_group(
    stored: _Stored, name: str, skills: Sequence[Skill], members: Mapping[str, SkillFinding]
) -> SkillFinding | None:
    if (measured := _finding(stored, name, skills, FALSE_ALARMS)) is None:
        return None
    fates = {fate: sum(x.fates[fate] for x in members.values()) for fate in get_args(Fate)}
    return dataclasses.replace(measured[0], members=tuple(members), fates=fates)


def _quoting(task: Task | None) -> Task | None:
    """Answers of one token do not show that the targets are tokens, so the classes are named."""
    if task is None or len(task.class_names):
        return task
    return dataclasses.replace(task, class_names=task.token_names)


def skill_findings(glossary: Glossary) -> tuple[tuple[SkillFinding, ...], list[str]]:
    """Each group's mean before its members, who share their false alarms. And cautions."""
    if not (keys := glossary.arrays("example_losses")):
        return (), []
    try:
        skills = glossary.run.skills()
    except (DataError, TraceError) as error:  # the means stand without the folder's copy of them
        return (), [f"The skills cannot be described: {error}"]
    stored, task = _Stored(glossary, keys[0].signal), _quoting(readable_task(glossary.run)[0])
    families = collections.defaultdict(list)
    for skill in skills:
        families[skill.group or skill.name].append(skill)
    found: list[SkillFinding | None] = []
    for name, own in families.items():
        each = [_of_skill(stored, skill, FALSE_ALARMS / len(own), task) for skill in own]
        members = {one.name: one for one in each if one}
        if own[0].group and len(members) == len(own):
            found.append(_of_group(stored, name, own, members))
        found += members.values()
    told = tuple(filter(None, found))
    broken = {step for one in told for step in one.undefined_at}
    for name in {skill.name for skill in skills} - {one.name for one in told}:
        broken |= set(stored.steps_of(name).tolist())
    cautions = [
        f"The skill {name} was scored at only {len(steps):,} of the {len(stored.steps):,} steps"
        f"{f', from step {steps[0]:,}' if len(steps) else ''}, since it is new or was changed. A "
        "replay scores it wherever the checkpoint is still there."
        for name in families
        if len(steps := stored.steps_of(name)) < len(stored.steps)
    ]
    if broken:
        cautions.append(
            f"A skill's scores are not finite at {len(broken):,} of the {len(stored.steps):,} "
            f"steps measured, first at step {min(broken):,}. Its findings leave those steps out."
        )
    return told, cautions
