"""Each skill's loss, accuracy and margin, and the score of each of its examples.

Shapes: E examples of all the skills, K options, S skills, N rows of a grid of examples by skills.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trace_analysis.signals.built_in._options import (
    Pool,
    Scores,
    Terms,
    joined_terms,
    offered_in,
    pooled_losses,
    prepared,
    scores_of,
)
from trace_analysis.signals.display import CONSTANT_ANSWER, Metric, Plot, Watch
from trace_analysis.signals.signal import Cost, Reading, Signal
from trace_analysis.signals.study import Study, Unavailable
from trace_data import Skill, Task
from trace_data.skill import CHOSEN
from trace_data.storage import skills_digest
from trace_jax import Model
from trace_jax.estimators.sampling import Sampled, proportion, ratio
from trace_jax.models.model import Variables
from trace_jax.settings import Settings, setting

SIGNALS = ("skills",)
_NEARLY_ALWAYS = 0.9
_OFFERS = 4  # options' texts are answers that recur if each is offered so many times on average


@dataclasses.dataclass(frozen=True)
class SkillSettings(Settings):
    examples: int = setting(0, "The most examples of each skill to score; 0 is all.", least=0)


class _Named(NamedTuple):
    """What is known of one skill when the signal is compiled."""

    name: str
    group: str
    places: tuple[int, ...]
    terms: int
    chance: float | None
    has_answers: bool


class _Context(NamedTuple):
    skills: list[_Named]
    terms: Terms
    rights: np.ndarray  # [E]
    offered: np.ndarray  # [E, K], whether the example has that option
    answers: np.ndarray  # [E, K], a number that options share if they are the same answer
    answer_count: int
    grid: np.ndarray  # [N, S], an example or -1


def _differing_words(options: Sequence[str]) -> list[str]:
    """Each without the words that all of them open and close with: `herself` and `himself`."""
    words = [option.split() for option in options]
    for _ in ("opening", "closing"):
        shared = itertools.takewhile(lambda at: len(set(at)) == 1, zip(*words, strict=False))
        count = len(list(shared))
        words = [own[count:][::-1] for own in words]
    return [" ".join(own) for own in words]


def _answers(skill: Skill, width: int) -> np.ndarray | None:
    """[examples, width]. By their text where that recurs, as yes and no do, or else by their place.

    None if the right answer is always the same one, as in minimal pairs or those of a habit. To
    give it every time is then the skill itself.
    """
    numbers: dict[str, int] = {}
    texts = [_differing_words(example.options) for example in skill.examples]
    by_text = [[numbers.setdefault(text, len(numbers)) for text in own] for own in texts]
    answers = np.tile(np.arange(width), (len(skill), 1))
    if 1 < len(numbers) <= sum(map(len, texts)) / _OFFERS and skill.kind != "labels":
        answers = np.array([np.pad(own, (0, width - len(own))) for own in by_text])
    return answers if np.ptp(answers[np.arange(len(skill)), skill.rights]) else None


def _grid(skills: Sequence[Skill]) -> np.ndarray:
    """Shuffled and spread evenly down each column, since neighbouring rows make one part."""
    grid, first = np.full((max(map(len, skills)), len(skills)), -1), 0
    for column, count in enumerate(map(len, skills)):
        rows = np.ceil(np.arange(count) * len(grid) / count).astype(int)
        grid[rows, column] = first + np.random.default_rng(0).permutation(count)
        first += count
    return grid


def _prepare(study: Study, settings: SkillSettings) -> tuple[list[Pool], _Context]:
    skills = [skill.sample(settings.examples) for skill in study.task.skills]
    pools, terms = prepared(study, skills)
    offered = offered_in(skills)
    width = offered.shape[1]
    answers = [_answers(skill, width) if skill.kind in CHOSEN else None for skill in skills]
    named = [
        _Named(
            skill.name,
            skill.group,
            tuple(int(example.place) for example in skill.examples),
            len(own.outputs),
            skill.chance,
            known is not None,
        )
        for skill, own, known in zip(skills, terms, answers, strict=True)
    ]
    numbers = np.concatenate(
        [
            np.zeros((len(s), width), int) if x is None else x
            for s, x in zip(skills, answers, strict=True)
        ]
    )
    return pools, _Context(
        named,
        joined_terms(terms),
        np.concatenate([skill.rights for skill in skills]),
        offered,
        numbers,
        int(numbers.max()) + 1,
        _grid(skills),
    )


def _labelled(
    metric: str, found: Sampled, skills: Sequence[_Named], flags: dict[str, jax.Array]
) -> Reading:
    """With the mean of each group after its skills. It is flagged if all of them are."""
    groups = list(dict.fromkeys(skill.group for skill in skills if skill.group))
    members = [[i] for i in range(len(skills))]
    members += [[i for i, skill in enumerate(skills) if skill.group == name] for name in groups]
    labels, columns = np.array([(i, x) for i, own in enumerate(members) for x in own]).T
    sizes = np.bincount(labels)

    def summed(values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values[columns], labels, len(members))

    # A skill with fewer examples than there are parts has that many fewer degrees of freedom.
    most = found.parts.shape[-1]
    filled = np.clip([len(skill.places) for skill in skills], 2, max(2, most))
    parts = found.parts * np.sqrt(filled / (filled - 1) * (most - 1) / most)[:, None]
    return Reading(
        metric,
        summed(found.value) / sizes,
        jnp.sqrt(summed(found.stderr**2)) / sizes,
        summed(parts) / sizes[:, None],
        flags={note: summed(1 * raised) == sizes for note, raised in flags.items()},
        labels=(*(skill.name for skill in skills), *groups),
        undefined="the model's outputs are not finite",
    )


def _commonest(scores: Scores, context: _Context) -> tuple[jax.Array, jax.Array]:
    """[S]: the share of examples that get the commonest answer, and whether it is the only one.

    It is if the examples that have another right answer nearly always get it too.
    """
    examples, real = jnp.arange(len(context.rights)), context.grid >= 0
    given, due = (
        context.answers[examples, x][context.grid] for x in (scores.choice, context.rights)
    )
    columns = jnp.arange(real.shape[1])
    counts = jnp.zeros((context.answer_count, len(columns))).at[given, columns].add(1.0 * real)
    commonest, share = counts.argmax(0), counts.max(0) / real.sum(0)
    others = real & (due != commonest)
    wrongly = jnp.sum(others & (given == commonest), 0) / others.sum(0)
    return share, (share >= _NEARLY_ALWAYS) & (wrongly >= _NEARLY_ALWAYS)


def _means(scores: Scores, context: _Context) -> Iterator[Reading]:
    skills, real = context.skills, context.grid >= 0
    loss, weight, margin, hit, _ = (jnp.where(real, x[context.grid], 0) for x in scores)
    yield _labelled("loss", ratio(loss, weight), skills, {})
    if not (columns := [i for i, skill in enumerate(skills) if skill.chance is not None]):
        return
    chosen, ones = [skills[i] for i in columns], jnp.asarray(1.0 * real[:, columns])
    share, is_constant = _commonest(scores, context)
    has_answers = np.array([skill.has_answers for skill in skills])
    flags = {
        CONSTANT_ANSWER: (is_constant & has_answers & jnp.isfinite(hit).all(0))[np.array(columns)]
    }
    yield _labelled("accuracy", proportion(hit[:, columns], ones), chosen, flags)
    yield _labelled("margin", ratio(margin[:, columns], ones), chosen, {})
    chances = jnp.array([skill.chance for skill in chosen])
    exact = _labelled("chance", Sampled(chances, chances, chances[:, None]), chosen, {})
    yield dataclasses.replace(exact, stderr=None, parts=None)
    if has_answers.any():
        share = jnp.where(jnp.isfinite(hit).all(0), share, jnp.nan)[has_answers]
        names = tuple(skill.name for skill in skills if skill.has_answers)
        yield Reading("commonest_answer", share, labels=names)


def _arrays(losses_P: jax.Array, scores: Scores, skills: Sequence[_Named]) -> Iterator[Reading]:
    example, term, mean_losses = 0, 0, scores.loss / scores.weight
    for skill in skills:
        own = slice(example, example + len(skill.places))
        by_example = {"dims": ("example",), "coords": {"example": skill.places}}
        yield Reading(f"example_loss/{skill.name}", mean_losses[own], **by_example)  # type: ignore[arg-type]
        if skill.chance is None:
            tokens = losses_P[term : term + skill.terms]
            yield Reading(f"token_loss/{skill.name}", tokens, dims=("token",))
        else:
            yield Reading(f"example_margin/{skill.name}", scores.margin[own], **by_example)  # type: ignore[arg-type]
        example, term = own.stop, term + skill.terms


def _measure(
    model: Model, variables: Variables, pools: list[Pool], context: _Context, key: jax.Array
) -> list[Reading]:
    losses_P = pooled_losses(model, variables, pools)[context.terms.outputs]
    scores = scores_of(losses_P, context.terms, context.rights, context.offered)
    return [*_means(scores, context), *_arrays(losses_P, scores, context.skills)]


_METRICS = (
    Metric("loss", role="error", by="skill", meaning="the loss of a token of the right answers"),
    Metric(
        "accuracy",
        role="score",
        by="skill",
        meaning="the share of examples whose right option is the likeliest",
    ),
    Metric(
        "margin",
        role="score",
        by="skill",
        meaning="the right option's log-probability less that of the best wrong one",
    ),
    Metric("chance", role="baseline", of="accuracy", meaning="a uniform guess"),
    Metric("commonest_answer", by="skill", meaning="the share that get the commonest answer"),
    Metric("example_loss/*", role="example_losses"),
    Metric("example_margin/*", role="example_margins"),
    Metric("token_loss/*", role="skill_token_losses"),
)


def skills(task: Task) -> Signal:
    """Each skill's loss, accuracy and margin, and each example's score. One forward pass."""
    if not task.skills:
        raise Unavailable("the task has no skills; give some with --skill=FILE")
    titles = {"loss": "Skill loss", "accuracy": "Skill accuracy", "margin": "Skill margin"}
    chance = {"chance": "accuracy"}
    plots = [
        Plot(titles["loss"], ["loss"], y_label="Loss of a token", compare=True),
        Plot(titles["accuracy"], ["accuracy"], y_label="Accuracy", references=chance, compare=True),
        Plot(titles["margin"], ["margin"], y_label="Log-probability", compare=True),
    ]
    return Signal(
        "skills",
        _measure,
        settings=SkillSettings(),
        prepare=_prepare,
        cost=Cost(),
        plots=plots,
        watch=[Watch(title, metric) for metric, title in titles.items()],
        metrics=_METRICS,
        version=f"1 {skills_digest(task.skills)}",
    )
