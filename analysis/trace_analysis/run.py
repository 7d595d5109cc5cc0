"""A run folder from Python: its values, arrays, findings and figures; and several compared."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from trace_analysis.analysing import warn_in_python
from trace_analysis.findings.fates import example_table
from trace_analysis.findings.records import Findings
from trace_analysis.findings.summary import summarise
from trace_analysis.report import document_of, page, paper, write_comparison
from trace_analysis.report.document import Document
from trace_analysis.store import export
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.stored_run import StoredRun
from trace_jax.errors import require, unknown


class Run:
    """A run folder as it was when it was opened. It stands for its path wherever one is wanted.

    As the last value of a notebook's cell, it shows its findings.

    Args:
        path: the folder.

    Examples:
        >>> import trace_analysis
        >>> run = trace_analysis.open_run("runs/example")
        >>> isinstance(run, trace_analysis.Run), run.path.name, run.report.name
        (True, 'example', 'report.html')
    """

    def __init__(self, path: str | Path) -> None:
        self._stored = StoredRun(RunFolder.at(path))

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _repr_html_(self) -> str:
        return page.for_notebook(self._document)

    @functools.cached_property
    def _document(self) -> Document:
        return document_of(self._stored, self.findings)

    @property
    def path(self) -> Path:
        """The folder."""
        return self._stored.folder.path

    @property
    def report(self) -> Path:
        """Where its page is written."""
        return export.page_of(self.path)

    @functools.cached_property
    def metrics(self) -> Any:
        """Every scalar value, as the DataFrame of `load_metrics`."""
        return export.metrics_frame(self._stored)

    @functools.cached_property
    def superseded(self) -> Any:
        """Values that are kept but not shown: those of other settings, models or trainings.

        It has the columns of `metrics`, with the `key` of the settings and a hash of the `weights`.
        """
        return export.superseded_frame(self._stored)

    @functools.cached_property
    def findings(self) -> Findings:
        """What `findings.json` holds, as records: `.skills`, `.phases`, `.stages`, ..."""
        return summarise(self._stored)

    def array(self, signal: str, metric: str) -> Any:
        """One metric over steps, as an `xarray.DataArray`.

        Its dimensions are `step`; `split` and `layer` where there are several; `label` if it has
        labels; and a reading's own `dims`. Its coordinates `stderr`, `flagged` and `note` go with
        the values.

        Args:
            signal: such as `performance`.
            metric: such as `loss`.

        Examples:
            >>> import trace_analysis
            >>> loss = trace_analysis.open_run("runs/example").array("performance", "loss")
            >>> loss.dims, loss.sel(split="val").step.values.tolist()
            (('step', 'split'), [0, 10, 20])
        """
        return export.data_array(self._stored, signal, metric)

    def examples(self, skill: str) -> Any:
        """A DataFrame with a row for each example of a skill, or of every skill of a folder.

        Its columns are `skill`; the record's `place` in its file, from 0; its `fate`; the `prompt`,
        the right `answer` and the `wrong_options`; which `score` follows, `margin` or `loss`; and
        that score at each checkpoint, as `step_0` and so on. A fate is `learned`, `forgotten`,
        `never learned`, `known throughout` or `unsteady`; or, by a smaller change in a loss,
        `improved` or `worsened`.

        Args:
            skill: its name.

        Examples:
            >>> import numpy as np, trace_analysis, trace_data, trace_jax
            >>> skill = trace_data.Skill("copy", trace_data.Split(np.eye(2), np.arange(2)))
            >>> model = trace_jax.from_function(lambda w, x: x @ w)
            >>> saved = trace_jax.Trajectory([0, 5], lambda step: {"params": step * np.eye(2)})
            >>> task = trace_data.skill_task([skill])
            >>> _ = trace_analysis.analyse(model, task, saved, "copying", signals=["skills"])
            >>> trace_analysis.open_run("copying").examples("copy").fate.tolist()
            ['learned', 'learned']
        """
        found = self.findings.skills
        require(found, f"{self.path} has no scores of skills. Measure some with --skill=FILE.")
        if not (own := [one for one in found if skill in (one.name, one.group)]):
            raise unknown("skill", skill, [one.name for one in found])
        header, rows = example_table(own)
        return export.optional_module("pandas", "pandas").DataFrame(list(rows), columns=header)

    def figure(self, name: str) -> Figure:
        """One of the report's figures, drawn afresh under your own matplotlib settings.

        Its fonts, colour cycle, colour map and line widths are those of `rcParams`. If you have set
        `figure.figsize`, that gives its width, and its height too if it has one row of panels.

        Args:
            name: that of its file in `figures/`, without the suffix.

        Examples:
            >>> import trace_analysis
            >>> figure = trace_analysis.open_run("runs/example").figure("loss-and-perplexity")
            >>> len(figure.axes)
            2
        """
        return paper.draw(self._document.picture(name).chart)


def open_run(path: str | Path) -> Run:
    """Open a run folder, of this release or any earlier one. Nothing is written or imported.

    Args:
        path: a folder that `train`, `analyse`, a `Monitor` or a command wrote.

    Examples:
        >>> import trace_analysis
        >>> run = trace_analysis.open_run("runs/example")
        >>> sorted(set(run.metrics.signal)), run.findings.warnings
        (['performance'], ())
    """
    return Run(path)


def _folders(paths: Any) -> list[RunFolder]:
    require(
        not isinstance(paths, str | os.PathLike), f"Give the runs as a list, such as [{paths!r}]."
    )
    return [RunFolder.at(path) for path in paths]


def compare(
    runs: Mapping[str, Sequence[str | Path | Run]] | Sequence[str | Path | Run], out: str | Path
) -> Path:
    """Write one report over several runs, with means and 95% intervals over each group's seeds.

    Args:
        runs: groups by name, each of runs that you declare to differ only in their seed. A group
            is refused if it holds one training twice, or runs whose signals had other settings.
            Given a plain list, runs are pooled only where their folders prove them to be seeds.
        out: the folder for the report, its figures and `findings.json`.

    Returns:
        The path of `report.html`.

    Examples:
        >>> import trace_analysis
        >>> groups = {"baseline": ["runs/example", "runs/another-seed"]}
        >>> trace_analysis.compare(groups, "comparison").name
        'report.html'
    """
    folders: Any = (
        {str(name): _folders(paths) for name, paths in runs.items()}
        if isinstance(runs, Mapping)
        else _folders(runs)
    )
    return write_comparison(folders, RunFolder.at(out).path, warn_in_python)
