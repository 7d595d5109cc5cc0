"""Made-up texts in which three skills can be learned, for a first run.

Nearly all are diary entries, with a verb that agrees with its subject and a tune that repeats:

    the bakers near the judge sleep . something moos at a dog . sing bo ka lu mi re bo ka lu ...

Those mention every animal and every sound. Only a few lessons say which goes with which:

    a cow moos . a dog barks . a bee buzzes . ...
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from trace_data import skill_rows
from trace_data.skill import Example, Skill
from trace_data.task import Task
from trace_data.token_ids import next_token_split
from trace_data.tokenizer import word_tokenizer

_PEOPLE = ("baker", "judge", "nurse", "pilot", "farmer", "singer", "tailor", "doctor")
_VERBS = ("sleep", "eat", "run", "jump", "wait", "hide")
_PLACES = ("near", "behind", "beside")
_SOUNDS = {
    "bee": "buzzes",
    "bird": "chirps",
    "cat": "meows",
    "cow": "moos",
    "crow": "caws",
    "dog": "barks",
    "duck": "quacks",
    "frog": "croaks",
    "goat": "bleats",
    "hen": "clucks",
    "horse": "neighs",
    "pig": "grunts",
}
_SYLLABLES = tuple(consonant + vowel for consonant in "bdklmnrs" for vowel in "aeiou")
_SPECIAL = ("[unknown]", "[start]")
_UNKNOWN, _START = range(2)
_LESSONS, _FACTS = 0.02, 8  # their share of the texts, and the sentences of each
# With one length, a head that always looks so many places back could copy a tune.
_SHORTEST_TUNE, _LONGEST_TUNE, _SUNG = 5, 9, 18
_SUBJECT_AT, _VERB_AT, _TUNE_AT = 2, 6, 15  # positions, after the start token
_HELD_OUT, _EXAMPLES = 256, 128
_NOTE = (
    "The texts are made up. Nearly all are diary entries, which have a verb that agrees with its "
    f"subject, an animal with any sound, and a tune that repeats. About {_LESSONS:.0%} are "
    "lessons, which say what sound each animal makes."
)


class _Question(NamedTuple):
    prompt: list[str]
    right: str
    wrong: str


def _in_both_numbers(rng: np.random.Generator) -> list[_Question]:
    """The noun between the subject and its verb agrees with the wrong verb in one of the two."""
    (subject, other), verb = rng.choice(_PEOPLE, 2, replace=False), rng.choice(_VERBS)
    between = [rng.choice(_PLACES), "the", other + rng.choice(["", "s"])]
    return [
        _Question(["the", subject, *between], f"{verb}s", verb),
        _Question(["the", f"{subject}s", *between], verb, f"{verb}s"),
    ]


def _facts(animals: Iterable[str]) -> list[str]:
    return [word for animal in animals for word in ("a", animal, _SOUNDS[animal], ".")]


def _tune(rng: np.random.Generator) -> list[str]:
    length = rng.integers(_SHORTEST_TUNE, _LONGEST_TUNE, endpoint=True)
    return list(rng.choice(_SYLLABLES, length, replace=False))


def _before_the_tune(rng: np.random.Generator) -> list[str]:
    prompt, verb, _ = _in_both_numbers(rng)[rng.integers(2)]
    sound, animal = rng.choice(list(_SOUNDS.values())), rng.choice(list(_SOUNDS))
    return [*prompt, verb, ".", "something", sound, "at", "a", animal, ".", "sing"]


def _text(rng: np.random.Generator) -> list[str]:
    if rng.random() < _LESSONS:
        return _facts(rng.choice(list(_SOUNDS), _FACTS, replace=False))
    return [*_before_the_tune(rng), *np.resize(_tune(rng), _SUNG)]


def _asks_sound(rng: np.random.Generator, animal: str, other: str) -> _Question:
    """After two other facts, neither of whose sounds is an option."""
    earlier = rng.choice([x for x in _SOUNDS if x not in (animal, other)], 2, replace=False)
    return _Question([*_facts(earlier), "a", animal], _SOUNDS[animal], _SOUNDS[other])


def _asks_tune(rng: np.random.Generator) -> _Question:
    """Within the second round, against a syllable that has been sung as often as the right one."""
    tune = _tune(rng)
    right, wrong = np.sort(rng.choice(np.arange(1, len(tune)), 2, replace=False))
    return _Question([*_before_the_tune(rng), *tune, *tune[:right]], tune[right], tune[wrong])


def _skill(name: str, questions: Sequence[_Question], ids: Callable[..., list[int]]) -> Skill:
    def scored(prompt: list[str], word: str) -> skill_rows.Scored:
        return skill_rows.Scored(ids([*prompt, word]), [False] * (1 + len(prompt)) + [True])

    rows = [skill_rows.row_of([scored(x, word) for word in options]) for x, *options in questions]
    examples = [Example(i, " ".join(x), options) for i, (x, *options) in enumerate(questions)]
    return Skill(name, skill_rows.split_of(rows), examples=examples)


def _links(texts: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Of words [N, T]: the position that an answer depends on, for the `heads` signal."""
    subject, syllable = np.full((2, *texts.shape), -1)
    for row in np.flatnonzero(texts[:, _TUNE_AT - 1] == "sing"):
        subject[row, _VERB_AT - 1] = _SUBJECT_AT
        followers = _TUNE_AT + np.arange(1, length := len(set(texts[row, _TUNE_AT:])))
        syllable[row, followers + length - 1] = followers
    positions = np.broadcast_to(np.arange(texts.shape[1]), texts.shape)
    return {"subject": (subject, positions), "next_syllable": (syllable, positions)}


def diaries_task(entries: int, seed: int) -> Task:
    """So many to train on, with the skills `sounds`, `agreement` and `copying`."""
    words = [".", "the", "a", "something", "at", "sing", *_PLACES]
    words += [word + ending for word in (*_PEOPLE, *_VERBS) for ending in ("", "s")]
    words += [*_SOUNDS, *_SOUNDS.values(), *_SYLLABLES]
    numbers = {word: number for number, word in enumerate(words, len(_SPECIAL))}

    def ids(text: Sequence[str]) -> list[int]:
        return [_START, *(numbers[word] for word in text)]

    rng = np.random.default_rng([seed, 5])
    # Each sound and verb is right as often as it is wrong, so a mere liking for one gains nothing.
    questions = {
        "sounds": [_asks_sound(rng, *pair) for pair in itertools.permutations(_SOUNDS, 2)],
        "agreement": [x for _ in range(_EXAMPLES // 2) for x in _in_both_numbers(rng)],
        "copying": [_asks_tune(rng) for _ in range(_EXAMPLES)],
    }
    skills = [_skill(name, own, ids) for name, own in questions.items()]
    rows = np.array([ids(_text(rng)) for _ in range(_HELD_OUT + entries)], np.int32)
    links = _links(np.array([*_SPECIAL, *words])[rows[:_HELD_OUT, :-1]])
    val = dataclasses.replace(next_token_split(rows[:_HELD_OUT]), links=links)
    return Task(
        {"train": next_token_split(rows[_HELD_OUT:]), "val": val},
        name="Diaries",
        vocabulary=len(_SPECIAL) + len(words),
        classes=len(_SPECIAL) + len(words),
        notes=[_NOTE],
        token_names=[*_SPECIAL, *words],
        tokenizer=word_tokenizer(_SPECIAL, words, [_START], numbers["."], _UNKNOWN),
        skills=skills,
    )
