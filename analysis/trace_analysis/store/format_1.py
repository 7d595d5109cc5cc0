"""Reading format 1. Its files stay as they are, and count as written before any journal.

It kept the index in `results/index.json` and each signal's records in `results/SIGNAL.jsonl`.
"""

from typing import Any

from trace_analysis.store.files import read_json
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.index import LIVE, Index
from trace_analysis.store.keys import ALWAYS_KEYED
from trace_analysis.store.results import format_1_logs, records_in
from trace_analysis.store.schemas import Declaration

# These read other checkpoints. Format 1 did not list which, so they are tied to all.
_ANCHORED = ("learning_coefficient", "paper_probes", "similarity")


def _declaration(name: str, entry: dict[str, Any], digests: dict[str, str]) -> Declaration:
    built_in = name in ALWAYS_KEYED
    return Declaration(
        name=name,
        built_in=built_in,
        version="1" if built_in else None,
        model=None,
        anchors=digests if name in _ANCHORED else {},
        **entry,
    )


def read_index(folder: RunFolder) -> Index:
    """An empty one if the folder was not begun in format 1."""
    stored = read_json(folder.results / "index.json", "Restore it from a copy.")
    if not stored:
        return Index()
    index = Index(
        damaged={int(step): message for step, message in stored["damaged"].items()},
        skips=stored["skipped"],
        caveats={"model": stored["caveats"]} if stored["caveats"] else {},
    )
    digests = {step: facts["weights"] for step, facts in stored["checkpoints"].items()}
    live = []
    for name, entry in stored["signals"].items():
        index.declarations[name] = [_declaration(name, entry, digests)]
        live += [record for record in records_in(format_1_logs(folder, name)) if record.live]
    for record in live:
        index.weights[record.step], index.stamps[record.step] = record.weights, LIVE
    for step, facts in stored["checkpoints"].items():
        index.weights[int(step)], index.stamps[int(step)] = facts["weights"], facts["stamp"]
    if twice := sorted({r.step for r in live if r.weights != index.weights[r.step]}):
        index.caveats["training"] = [
            f"Step {twice[0]:,} was measured with two sets of weights, so this folder may hold "
            "parts of two trainings."
        ]
    return index


def renamed_state(leaves: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had only AdamW, with its moments beside the variables and no count of its own."""
    moments = ("first_moment", "second_moment")
    if not any(name.startswith(moments) for name in leaves):
        return leaves
    moved = {
        f"optimiser_state/{name}" if name.startswith(moments) else name: leaf
        for name, leaf in leaves.items()
    }
    return moved | {"optimiser_state/count": leaves["step"]}
