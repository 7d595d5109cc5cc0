"""Format 1, read as today's records. Its files stay as they are.

It had no journals. The index was `results/index.json`, and each signal's results were in
`results/SIGNAL.jsonl`. They count as written before anything else in the folder. It kept no record
of the model or of a user's signal, so its declarations have None for those.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trace_analysis.store.files import read_json, scan
from trace_analysis.store.schemas import ALWAYS_KEYED, LIVE

# These read other checkpoints. Format 1 did not list which, so they are tied to all.
_ANCHORED = ("learning_coefficient", "paper_probes", "similarity")


def _index(run: Path) -> dict[str, Any]:
    return read_json(run / "results" / "index.json", "Restore it from a copy.")


def results(run: Path, signal: str) -> Iterator[tuple[Path, int, dict[str, Any]]]:
    """Each one's log, offset and entry. Their version is 0, so every correction is later."""
    if (log := run / "results" / f"{signal}.jsonl").exists():
        for offset, entry in scan(log):
            yield log, offset, entry | {"order": 0, "version": 0}


def events(run: Path) -> Iterator[dict[str, Any]]:
    """What a journal would have said. Nothing, if the folder was not begun in format 1."""
    if not (index := _index(run)):
        return
    digests = {step: facts["weights"] for step, facts in index["checkpoints"].items()}
    live = []
    for name, fields in index["signals"].items():
        built_in = name in ALWAYS_KEYED
        declaration = fields | {
            "name": name,
            "built_in": built_in,
            "version": "1" if built_in else None,
            "model": None,
            "anchors": digests if name in _ANCHORED else {},
        }
        yield {"kind": "declaration", "declaration": declaration}
        live += [(x["step"], x["weights"]) for *_, x in results(run, name) if x["live"]]
    known = {step: {"weights": weights, "stamp": LIVE} for step, weights in live}
    known |= {int(step): facts for step, facts in index["checkpoints"].items()}
    for step, facts in known.items():
        yield {"kind": "weights", "step": step, **facts}
    for step, message in index["damaged"].items():
        yield {"kind": "damaged", "step": int(step), "message": message}
    for name, reason in index["skipped"].items():
        yield {"kind": "skipped", "name": name, "reason": reason}
    yield {"kind": "caveats", "topic": "model", "texts": index["caveats"]}
    if twice := [step for step, weights in live if weights != known[step]["weights"]]:
        caution = (
            f"Step {min(twice):,} was measured with two sets of weights, so this folder may hold "
            "parts of two trainings."
        )
        yield {"kind": "caveats", "topic": "training", "texts": [caution]}


def design(content: dict[str, Any], forks: Path) -> dict[str, Any]:
    """With the keys of its signals, which were left to the forks. The first finished one tells."""
    if "keys" in content:
        return content
    for path in sorted(forks.glob("*/progress.json")):
        if read_json(path)["status"] != "training":
            signals = _index(path.parent).get("signals", {})
            return content | {"keys": {name: fields["key"] for name, fields in signals.items()}}
    return content


def state(leaves: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had only AdamW, with its moments beside the variables and no count of its own."""
    moments = ("first_moment", "second_moment")
    if not any(name.startswith(moments) for name in leaves):
        return leaves
    moved = {
        f"optimiser_state/{name}" if name.startswith(moments) else name: leaf
        for name, leaf in leaves.items()
    }
    return moved | {"optimiser_state/count": leaves["step"]}
