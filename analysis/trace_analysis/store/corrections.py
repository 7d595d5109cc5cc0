"""Built-in signals whose results were corrected, and which stored results predate that.

A correction raises the signal's version and keeps its key. A replay therefore replaces each older
result whose checkpoint is at hand. The others cannot be made again, so they stay, with a caution.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from trace_analysis.store.results import Record, Row
from trace_analysis.store.schemas import Declaration, ModelRecord

PADDING_IN_DOUBT = "padding in doubt"  # in `ModelRecord.exposes`


class Stored(NamedTuple):
    """An older result, and what it was measured with."""

    step: int
    rows: Sequence[Row]
    declaration: Declaration
    model: ModelRecord | None


Sign = Callable[[Stored], bool]


class Correction(NamedTuple):
    signals: Sequence[str]
    version: int  # the first that is right. The oldest results count as version 0
    fault: str
    shows: Sign = lambda stored: True  # whether a result may have the fault
    only_if_shown: bool = False  # the sign misses none, so other results are not measured again


def _noted(*phrases: str) -> Sign:
    return lambda stored: any(x in row.note for row in stored.rows for x in phrases)


def _has_exact_proportion(stored: Stored) -> bool:
    return any(row.value in (0, 1) and row.stderr == 0 for row in stored.rows)


def _is_its_own_start(stored: Stored) -> bool:
    return stored.step > 0 and any(x.metric == "distance" and x.value == 0 for x in stored.rows)


def _is_of_a_users_model(stored: Stored) -> bool:
    return stored.model is None or "identity" not in stored.model.computation.hashes


_SPECTRA = ("curvature", "curvature_detail")
CORRECTIONS = (
    Correction(
        (*_SPECTRA, "density", "sharpness"),
        1,
        "its errors are too small: they are the solver's, and leave out the choice of examples",
    ),
    Correction(
        ("dimension", "scales"),
        1,
        "its errors are too small: they take the points to be evenly spread",
    ),
    Correction(
        ("probes",),
        1,
        "its errors are too small: they take the tokens of a sentence to be independent",
    ),
    Correction(
        ("performance", "events"),
        2,
        "an accuracy of 0 or 1 has an error of 0, which is too small",
        _has_exact_proportion,
    ),
    Correction(
        ("performance",),
        2,
        "its accuracies are those of the highest output, which the criterion does not favour",
        _noted("favours the lowest output"),
    ),
    Correction(
        ("probes", "paper_probes"),
        2,
        "the errors of its controls and confidences, and of scores near 0 or 1, are too small",
    ),
    Correction(("density",), 2, "its errors are too small: they leave out its bias"),
    Correction(("tokens",), 2, "it lacks the losses by annotation", lambda stored: False),
    Correction(
        ("weights",),
        2,
        "the stable rank of any kernel with over two axes may be wrong",
        _is_of_a_users_model,
    ),
    Correction(
        ("weights",),
        2,
        "its distance is 0 only because that is the first checkpoint",
        _is_its_own_start,
    ),
    Correction(
        ("sharpness",),
        2,
        "it may be of another optimiser than Adam, or inflated by weights that had no gradient",
        _noted("assumes Adam", "never had a gradient"),
    ),
    Correction(
        _SPECTRA,
        2,
        "an eigenvalue that occurs twice may be counted once",
        lambda stored: bool(stored.declaration.settings.get("few_vectors")),
        only_if_shown=True,
    ),
    Correction(
        (*_SPECTRA, "sharpness"),
        2,
        "an eigenvalue that lies close to the next ones may have been missed",
    ),
    Correction(
        _SPECTRA,
        2,
        "its values at a loss under 1e-6 are rounding errors",
        lambda stored: any(
            "so near 0" in row.note and not math.isnan(row.value) for row in stored.rows
        ),
        only_if_shown=True,
    ),
    Correction(
        (*_SPECTRA, "density", "sharpness", "learning_coefficient", "refined_coefficient"),
        2,
        "it leaves out the embedding of the pad token, which may have been trained",
        lambda stored: stored.model is not None and PADDING_IN_DOUBT in stored.model.exposes,
        only_if_shown=True,
    ),
)


def since(signal: str, version: int) -> list[Correction]:
    """Those that a result of this version lacks."""
    return [one for one in CORRECTIONS if signal in one.signals and one.version > version]


def faults_in(record: Record, declared: Declaration, model: ModelRecord | None) -> list[Correction]:
    """Those that it lacks, and whose fault it may have."""
    if not declared.built_in or not (lacking := since(declared.name, record.version)):
        return []
    stored = Stored(record.step, record.rows(), declared, model)
    return [one for one in lacking if one.shows(stored)]


def version_number(version: str) -> int:
    """A built-in signal's version is a number, which a hash of its own data may follow."""
    return int(version.partition(" ")[0])


def keyed_version(signal: str, version: str) -> str:
    """The version that last changed what the signal measures, and did not only correct it."""
    number, corrected = version_number(version), {one.version for one in since(signal, 1)}
    while number in corrected:
        number -= 1
    return re.sub(r"^\d+", str(number), version)
