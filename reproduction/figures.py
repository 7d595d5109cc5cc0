"""The figures of docs/reproduction.md, from the runs of `run.sh`. Needs the pandas extra.

python -m reproduction.figures RUNS docs/figures
"""

import shutil
import sys
from pathlib import Path

from matplotlib.figure import Figure

from reproduction.tables import leading_series, onsets

FROM_REPORTS = {
    "objectives": "objectives/figures/every-signal.png",
    "grid": "grid/figures/curvature-and-dimension.png",
    "withheld-factors": "withheld/figures/factors-of-the-accuracy-alchemy-withheld.png",
    "plasticity-windows": "new_seeds/seed5/figures/plasticity-windows.png",
}
_ROWS = {
    "B|A": "P(B|A)",
    "dimension_last_layer": "Last layer's dimension",
    "loss": "Minus the validation loss",
}
_EPOCHS_SHOWN = 24


def leads(runs: list[Path]) -> Figure:
    """A column for each seed, around the end of its plateau."""
    figure = Figure(figsize=(10, 5), layout="constrained")
    grid = figure.subplots(len(_ROWS), len(runs), sharex="col", squeeze=False)
    for column, run in zip(grid.T, runs, strict=True):
        (found,), watched = onsets(run), leading_series(run)
        start = max(4, found["B|A"] - _EPOCHS_SHOWN)
        for axes, name in zip(column, _ROWS, strict=True):
            values = watched[name].loc[start : found["above_chance"] + 4]
            axes.plot(values.index, values, ".-", color="#0072B2")
            axes.axvline(found["B|A"], color="#666666", linestyle=":")
            if found[name] is not None:
                axes.plot(found[name], values[found[name]], "o", color="#D55E00")
            axes.spines[["top", "right"]].set_visible(False)
        column[0].set_title(run.name)
        column[-1].set_xlabel("Epoch")
    for axes, label in zip(grid[:, 0], _ROWS.values(), strict=True):
        axes.set_ylabel(label, fontsize=9)
    return figure


def main(folder: Path, out: Path) -> None:
    """A study that has not been run keeps the figure that it has."""
    out.mkdir(parents=True, exist_ok=True)
    for name, source in FROM_REPORTS.items():
        if (folder / source).exists():
            shutil.copyfile(folder / source, out / f"{name}.png")
    if runs := sorted(page.parent for page in folder.glob("new_seeds/*/report.html")):
        leads(runs).savefig(out / "leads.png", dpi=130)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
