"""ABSynth's language: a lexicon, frames, and the templates of three complexities that they make."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trace_data.corpus import normalised
from trace_data.errors import DataError, require
from trace_data.files import read_document

TIERS = {"low": (0.5, 1.5), "medium": (1.5, 3.0), "high": (3.0, 4.5)}  # bits
COMPLEXITIES = {"simple": 0.55, "medium": 0.35, "complex": 0.10}
MAX_FRAME_SLOTS = 8
MAX_FRAMES = 64
SIZES = {"full": 9000, "compact": 600}
ZIPF_EXPONENT = 1.05
# Equation 5 adds this noise, which would swamp all but the first ranks. Here it multiplies.
ZIPF_NOISE = 0.05
CLUSTERS = 8
WITHIN_CLUSTER, ACROSS_CLUSTERS = (0.4, 0.7), (0.05, 0.2)

# Name stem and share. The shares are Table 1's counts. The paper uses CHANGE_VERB and REL without
# listing them, so they get the count of its other small verb classes and of its determiners.
CATEGORIES = {
    "NOUN": ("noun", 2780),
    "TRANSITIVE_VERB": ("transitive_verb", 694),
    "INTRANSITIVE_VERB": ("intransitive_verb", 694),
    "COMMUNICATION_VERB": ("communication_verb", 347),
    "MOTION_VERB": ("motion_verb", 347),
    "CHANGE_VERB": ("change_verb", 347),
    "ADJ": ("adjective", 1388),
    "ADV": ("adverb", 555),
    "LOCATION": ("location", 694),
    "TEMP": ("temporal", 694),
    "PREP": ("preposition", 416),
    "DET": ("determiner", 111),
    "CONJ": ("conjunction", 277),
    "RESULT": ("result", 277),
    "REL": ("rel", 111),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Lexicon:
    """Arrays [V], by category and then by rank."""

    words: np.ndarray
    pos: np.ndarray
    rank: np.ndarray  # from 1, over the whole lexicon
    frequency: np.ndarray
    cluster: np.ndarray

    def collocation(
        self, before: np.ndarray, after: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw equation 6's strengths [len(before), len(after)]."""
        within = self.cluster[before, None] == self.cluster[after]
        draws = rng.random(within.shape, np.float32)
        (low, high), (other_low, other_high) = WITHIN_CLUSTER, ACROSS_CLUSTERS
        return np.where(
            within, low + (high - low) * draws, other_low + (other_high - other_low) * draws
        )


def make_lexicon(size: int, rng: np.random.Generator) -> Lexicon:
    shares = np.array([share for _, share in CATEGORIES.values()])
    counts = np.diff(np.round(np.cumsum(shares) * size / shares.sum()).astype(int), prepend=0)
    numbers = np.concatenate([np.arange(1, count + 1) for count in counts])
    pos = np.repeat(list(CATEGORIES), counts)
    stems = {category: stem for category, (stem, _) in CATEGORIES.items()}
    words = np.array([f"{stems[p]}{n}" for p, n in zip(pos, numbers, strict=True)])
    # Ranks are dealt to categories in proportion to size, so each category is Zipfian in itself.
    rank = 1 + np.argsort(np.argsort(numbers / np.repeat(counts, counts), kind="stable"))
    frequency = rank**-ZIPF_EXPONENT * np.exp(rng.normal(0, ZIPF_NOISE, size))
    return Lexicon(words, pos, rank, frequency / frequency.sum(), rng.integers(CLUSTERS, size=size))


class Slot(NamedTuple):
    pos: str
    role: str
    tier: str
    frame: str = ""  # for a verb, the frame whose share of the category it is drawn from


def _slots(text: str) -> tuple[Slot, ...]:
    slots = []
    for item in text.split():
        pos, role, tier = item.split(":") if item.count(":") == 2 else ("", "", "")
        require(
            pos in CATEGORIES and role and tier in TIERS,
            f"the slot {item!r} must read POS:ROLE:tier, with a tier from {list(TIERS)} "
            f"and a POS from {list(CATEGORIES)}.",
        )
        slots.append(Slot(pos, role, tier))
    return tuple(slots)


@dataclasses.dataclass(frozen=True)
class Frame:
    """A kind of event that ABSynth writes sentences about, such as motion or transfer.

    A bare sentence is a subject noun, a verb, then the slots of `core`. A slot is a place for one
    word, written `POS:ROLE:tier`: a category of the lexicon, the role that the word is labelled
    with, and how hard the word is to predict from the one before it. The tiers are `low` (0.5 to
    1.5 bits of entropy), `medium` (1.5 to 3) and `high` (3 to 4.5).

    Attributes:
        name: What the frame is called. The frames of one corpus need distinct names.
        verb: The verb's category, such as `MOTION_VERB`. Frames with the same category divide its
            words among them, so a verb always tells its frame, and more frames leave each fewer.
        subject: The role of the subject noun, such as `AGENT`.
        core: The slots that always follow the verb, with spaces between.
        extension: More slots, which follow the core in some sentences of medium complexity. The
            core and the extension may have 8 slots between them.
        weight: How often the frame is chosen, relative to the others. Steering towards the
            `tier_profile` of `generate_corpus` shifts the shares.

    Raises:
        DataError: If a slot is malformed, a category is unknown or the weight is not positive.

    Examples:
        >>> from trace_data import FRAMES, Frame, generate_corpus
        >>> seeing = Frame("seeing", "COMMUNICATION_VERB", "EXPERIENCER", "NOUN:STIMULUS:high")
        >>> corpus = generate_corpus(200, lexicon="compact", frames=[*FRAMES, seeing])
        >>> any("STIMULUS" in sentence.labels["roles"] for sentence in corpus)
        True
    """

    name: str
    verb: str
    subject: str
    core: str = ""
    extension: str = ""
    weight: float = 1.0

    def __post_init__(self) -> None:
        required = (self.name, self.verb, self.subject)
        texts = (*required, self.core, self.extension)
        require(
            all(isinstance(text, str) and text.isprintable() for text in texts) and all(required),
            "name, verb, subject, core and extension must be text, and the first three not empty.",
        )
        require(
            self.verb in CATEGORIES, f"the verb {self.verb!r} must be one of {list(CATEGORIES)}."
        )
        require(
            isinstance(self.weight, int | float) and 0 < self.weight < 1e9,
            f"the weight {self.weight!r} must be a positive number.",
        )
        require(
            len(_slots(self.core) + _slots(self.extension)) <= MAX_FRAME_SLOTS,
            f"core and extension may have {MAX_FRAME_SLOTS} slots between them.",
        )


_TO = "PREP:RELATION:low"
FRAMES = (
    Frame(
        "transitive",
        "TRANSITIVE_VERB",
        "AGENT",
        "NOUN:PATIENT:high",
        f"{_TO} LOCATION:LOCATION:medium",
        2,
    ),
    Frame("intransitive", "INTRANSITIVE_VERB", "AGENT", "", f"{_TO} LOCATION:LOCATION:medium"),
    Frame(
        "communication",
        "COMMUNICATION_VERB",
        "AGENT",
        "NOUN:THEME:medium",
        f"{_TO} NOUN:RECIPIENT:medium",
    ),
    Frame(
        "motion",
        "MOTION_VERB",
        "AGENT",
        f"{_TO} LOCATION:GOAL:medium",
        f"{_TO} LOCATION:SOURCE:medium",
    ),
    Frame(
        "change", "CHANGE_VERB", "PATIENT", "RESULT:RESULT:medium", f"{_TO} NOUN:INSTRUMENT:medium"
    ),
    Frame(
        "transfer", "TRANSITIVE_VERB", "AGENT", "NOUN:THEME:medium", f"{_TO} NOUN:RECIPIENT:medium"
    ),
    Frame(
        "creation", "TRANSITIVE_VERB", "AGENT", "NOUN:THEME:medium", f"{_TO} NOUN:PURPOSE:medium"
    ),
)


def read_frames(path: str | Path) -> tuple[Frame, ...]:
    """The built-in frames with those of a JSON list added. One with a known name replaces it."""
    document = read_document(path)
    records = document.parse_json(normalised(document.text))
    if not isinstance(records, list) or len(records) > MAX_FRAMES:
        raise document.error(1, f"expected a list of up to {MAX_FRAMES} frames.")
    frames = {frame.name: frame for frame in FRAMES}
    fields = dataclasses.fields(Frame)
    required = [field.name for field in fields if field.default is dataclasses.MISSING]
    optional = [field.name for field in fields if field.name not in required]
    for index, record in enumerate(records, 1):
        try:
            require(
                isinstance(record, dict) and set(required) <= set(record) <= {*required, *optional},
                f"give an object with {required}, and optionally {optional}.",
            )
            frame = Frame(**record)
        except DataError as error:
            name = str(record.get("name")) if isinstance(record, dict) else ""
            raise document.error(document.line_of(name), f"frame {index}: {error}") from None
        frames[frame.name] = frame
    return tuple(frames.values())


_DETERMINER, _ADJECTIVE = _slots("DET:OTHER:low"), _slots("ADJ:MODIFIER:high")
_ADVERB, _TIME = _slots("ADV:MODIFIER:high"), _slots("TEMP:TIME:high")
_RELATIVE, _CONJUNCTION = _slots("REL:CONNECTOR:low"), _slots("CONJ:CONNECTOR:low")


class Template(NamedTuple):
    frame: str
    complexity: str
    slots: tuple[Slot, ...]
    weight: float


def templates(frames: Sequence[Frame]) -> list[Template]:
    """Simple: a bare clause. Medium: modifiers or the extension. Complex: a second clause."""
    names = [frame.name for frame in frames]
    require(len(set(names)) == len(names) > 0, f"Frames need distinct names; they have {names}.")
    found = []
    for frame, complexity in itertools.product(frames, COMPLEXITIES):
        forms = list(dict.fromkeys(_sentences(frame, complexity, frames)))
        found += [Template(frame.name, complexity, f, frame.weight / len(forms)) for f in forms]
    return found


def _sentences(
    frame: Frame, complexity: str, frames: Sequence[Frame]
) -> Iterator[tuple[Slot, ...]]:
    noun, predicate = (Slot("NOUN", frame.subject, "high"),), _predicate(frame)
    for first, second in itertools.product(((), _DETERMINER), repeat=2):
        subject, rest = first + noun, _before_noun(second, predicate)
        if complexity == "simple":
            yield subject + rest
        elif complexity == "medium":
            yield _before_noun(_ADJECTIVE, subject) + rest
            yield _before_noun(_ADJECTIVE, subject) + _before_noun(_ADJECTIVE, rest)
            for tail in filter(None, (_slots(frame.extension), _ADVERB, _TIME)):
                yield subject + rest + tail
        else:
            for other in frames:
                yield subject + _RELATIVE + _predicate(other) + rest
                clause = (Slot("NOUN", other.subject, "high"), *_predicate(other))
                yield subject + rest + _CONJUNCTION + clause


def _predicate(frame: Frame) -> tuple[Slot, ...]:
    return (Slot(frame.verb, "ACTION", "medium", frame.name), *_slots(frame.core))


def _before_noun(words: tuple[Slot, ...], slots: tuple[Slot, ...]) -> tuple[Slot, ...]:
    """`words` put before the first noun of `slots`, if there is one."""
    at = next((index for index, slot in enumerate(slots) if slot.pos == "NOUN"), None)
    return slots if at is None else slots[:at] + words + slots[at:]
