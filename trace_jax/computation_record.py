"""The record that `computation` makes of a function, and how two differ. It needs no JAX."""

import dataclasses
from collections.abc import Sequence

import numpy as np

_TOLERANCE = 1e-4  # of a part's root mean square: above rounding, and below any real change
MOST_LISTED = 4


@dataclasses.dataclass(frozen=True)
class Computation:
    """`toolchain` stands for the libraries that traced it. `samples` may be left for later."""

    hashes: dict[str, str]
    operations: dict[str, int] = dataclasses.field(default_factory=dict)
    constants: list[str] = dataclasses.field(default_factory=list)
    toolchain: str = ""
    samples: dict[str, list[float | None]] = dataclasses.field(default_factory=dict)


def declared(identity: str) -> Computation:
    """For a function that names itself, and is taken at its word."""
    return Computation({"identity": identity})


def _samples_agree(old: Computation, new: Computation, part: str) -> bool:
    before, after = (np.array(c.samples.get(part, [None]), float) for c in (old, new))
    return bool(np.all(np.abs(before - after) <= _TOLERANCE * before[0]))


def changed_parts(old: Computation, new: Computation) -> list[str]:
    """Of the parts that both have. Equal samples excuse other operations only after an upgrade.

    A sample may not reach what an edit changed, such as a rare class or a late step of a schedule.
    """
    shared = [part for part in old.hashes if part in new.hashes]
    excusable = old.toolchain != new.toolchain
    if not shared:
        return ["identity"]
    return [
        part
        for part in shared
        if old.hashes[part] != new.hashes[part]
        and not (excusable and _samples_agree(old, new, part))
    ]


def describe_change(old: Computation, new: Computation, parts: Sequence[str]) -> str:
    """Such as `its update differs (constant -0.1 is gone; constant -0.2 is new)`."""
    if "identity" in parts:
        before, after = (c.hashes.get("identity", "not given") for c in (old, new))
        return f"its identity was {before!r} and is {after!r}"
    details = []
    for kind, first, second in (
        ("operation", old.operations.keys(), new.operations.keys()),
        ("constant", set(old.constants), set(new.constants)),
    ):
        for verdict, names in (("gone", first - second), ("new", second - first)):
            if names and old.toolchain == new.toolchain:
                details.append(f"{kind}s {verdict}: {', '.join(sorted(names)[:MOST_LISTED])}")
    difference = f"it differs in its {', '.join(parts)}"
    return f"{difference} ({'; '.join(details)})" if details else difference
