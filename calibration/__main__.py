"""Make the tables of docs/calibration.md again. Runs that WORK already holds are reused.

python -m calibration WORK [PART]...

The parts are landmarks, timing, order, real, reports, errors, mechanisms and peers.
"""

import sys
from pathlib import Path

from calibration import errors, landmarks, mechanisms, order, page, peers, real, reports, timing

PARTS = {"landmarks": landmarks, "timing": timing, "order": order, "real": real}
PARTS |= {"reports": reports, "errors": errors, "mechanisms": mechanisms, "peers": peers}
PAGE = Path(__file__).parent.parent / "docs" / "calibration.md"


def main(words: list[str]) -> None:
    if not words or words[0].startswith("-") or not PARTS.keys() >= set(words[1:]):
        sys.exit(__doc__)
    for name in words[1:] or PARTS:
        for table in PARTS[name].tables(Path(words[0])):
            print(table.markdown(), flush=True)
            page.write(table, PAGE)


if __name__ == "__main__":
    main(sys.argv[1:])
