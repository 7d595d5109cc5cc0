import subprocess
import sys

import psutil

from helpers import ROOT

_SCRIPT = """
import sys
from pathlib import Path
from benchmarks.gpu_check import Part, check
parts = {name: Part(f"{sys.argv[1]}/{name}.py", 3) for name in ("fails", "hangs", "works")}
sys.exit(not check(parts, Path(sys.argv[1], "results.txt"), 60))
"""


def test_a_part_that_fails_or_hangs_costs_only_itself(tmp_path):
    (tmp_path / "fails.py").write_text("print('first figure'); raise MemoryError('no room')")
    (tmp_path / "hangs.py").write_text(
        "import subprocess; c = subprocess.Popen(['sleep', '99']); print(c.pid); c.wait()"
    )
    (tmp_path / "works.py").write_text("print('last figure')")
    assert subprocess.run([sys.executable, "-c", _SCRIPT, tmp_path], cwd=ROOT).returncode == 1
    fails, hangs, works = (tmp_path / "results.txt").read_text().split("== ")[1:]
    assert fails.startswith("fails: FAILED") and "first figure" in fails and "no room" in fails
    assert works.startswith("works: passed") and "last figure" in works
    assert hangs.startswith("hangs: OUT OF TIME")
    child = int(hangs.splitlines()[1])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie"


def test_the_small_check_passes_on_a_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    command = [ROOT / "launch" / "gpu_check.sh", "results.txt", "--small"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0
    text = (tmp_path / "results.txt").read_text()
    assert (text.count(": passed"), "the same bits" in text, len(text) < 10_000) == (7, True, True)
