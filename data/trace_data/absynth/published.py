"""Labels of the corpora that ABSynth's authors publish, from word names and `semantics`."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trace_data.absynth.lexicon import CATEGORIES
from trace_data.errors import require

PAPERS_TOKENS = 279_984  # the positions that TRACE fits its probes on, by its table 4
_POS = {stem: pos for pos, (stem, _) in CATEGORIES.items()} | {"instrument": "INSTRUMENT"}
_NAME = re.compile(r"([a-z_]+)\d+(?:s|ed|ing)?")
_ARGUMENT = re.compile(r"\b(\w{1,40})\(\s*e\s*,\s*([^\s()]+)\s*\)")


@functools.lru_cache(maxsize=2**16)
def _pos(word: str) -> str | None:
    name = _NAME.fullmatch(word.lower())
    return _POS.get(name[1]) if name else None


def _arguments(record: Mapping[str, Any]) -> list[tuple[Any, Any, Any]]:
    """Role, word and, where the format gives it, position."""
    placed = record.get("semantic_roles")
    if isinstance(placed, dict) and all(isinstance(entry, dict) for entry in placed.values()):
        return [(e.get("role"), e.get("word"), e.get("position")) for e in placed.values()]
    semantics = record.get("semantics")
    found = _ARGUMENT.findall(semantics) if isinstance(semantics, str) else []
    return [(role, word, None) for role, word in found]


def labels_of(tokens: Sequence[str], record: Mapping[str, Any]) -> dict[str, Sequence[str | None]]:
    """A label that neither the name nor the semantics gives stays unknown."""
    roles: list[str | None] = [None] * len(tokens)
    places: dict[str, list[int]] = {}
    for index, token in reversed(list(enumerate(tokens))):
        places.setdefault(token, []).append(index)
    for role, word, position in _arguments(record):
        free = places.get(word, []) if isinstance(word, str) else []
        require(
            isinstance(role, str) and role.isprintable() and free and position in (None, *free),
            f"the semantics give {ascii(word)[:40]} the role {ascii(role)[:40]}, but the sentence "
            "does not have that word there. Mend one or the other.",
        )
        # A word that occurs twice takes its roles in order of appearance.
        index = free[-1] if position is None else int(position)
        roles[index] = role.upper()
        if len(free) > 1:
            free.remove(index)
    labels: dict[str, Sequence[str | None]] = {"pos": [_pos(t) for t in tokens], "roles": roles}
    return {name: values for name, values in labels.items() if any(values)}
