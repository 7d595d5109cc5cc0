"""Time ours and the peers on the same work, and check that their answers agree.

python -m benchmarks [CASE ...] [--work=FOLDER] [--page=PAGE.md] [--dadapy=PYTHON]
"""

import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from absl import app, flags, logging

from benchmarks import table
from benchmarks.cases import CASES, Case
from benchmarks.measure import Figures, measure, with_inputs
from calibration import page

_WORK = flags.DEFINE_string(
    "work", None, "Keeps inputs and figures. Only the cases named, or else missing, are measured."
)
_PAGE = flags.DEFINE_string("page", None, "Gets the table, once every case has its figures.")
_DADAPY = flags.DEFINE_string(
    "dadapy", None, "A Python that has DADApy, which pins an old JAX. Else it is left out."
)
_CONTENDERS = flags.DEFINE_list("contenders", [], "Those to run beside ours; by default all.")


def _pythons(case: Case) -> dict[str, str]:
    """Of the contenders that are to run."""
    chosen = ("ours", *(_CONTENDERS.value or case.contenders))
    every = {x: _DADAPY.value if x == "DADApy" else sys.executable for x in case.contenders}
    return {name: python for name, python in every.items() if python and name in chosen}


def _kept(work: Path) -> dict[str, Mapping[str, Figures]]:
    files = {name: work / f"{name}.json" for name in CASES}
    return {
        name: {who: Figures(*values) for who, values in json.loads(file.read_text()).items()}
        for name, file in files.items()
        if file.exists()
    }


def _run(names: Sequence[str], work: Path) -> int:
    known = _kept(work)
    for name in names or [name for name in CASES if name not in known]:
        case = with_inputs(CASES[name], work)
        found = measure(case, _pythons(case))
        (work / f"{name}.json").write_text(json.dumps(found))
        print(*(" | ".join(row) for row in table.rows(case, found)), sep="\n", flush=True)
    kept = _kept(work)
    if wrong := [name for name, found in kept.items() if table.disagreeing(CASES[name], found)]:
        print(f"The answers disagree in {', '.join(wrong)}.", file=sys.stderr)
        return 1
    if _PAGE.value and kept.keys() == CASES.keys():
        page.write(table.whole(kept), Path(_PAGE.value))
    return 0


def main(arguments: Sequence[str]) -> int:
    logging.set_verbosity(logging.WARNING)
    if mistyped := set(arguments[1:]) - set(CASES):
        raise app.UsageError(f"Unknown cases {sorted(mistyped)}. Choose from: {', '.join(CASES)}.")
    print(*table.HEADER, sep=" | ", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        (work := Path(_WORK.value or scratch).resolve()).mkdir(parents=True, exist_ok=True)
        return _run(arguments[1:], work)


if __name__ == "__main__":
    app.run(main)
