"""Reports: one HTML page, with each figure also as PNG and PDF and each table as CSV.

`single` and `comparison` turn findings into a `Document`, which `page` and `paper` render.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from trace_analysis.findings.fates import example_table
from trace_analysis.findings.records import Findings
from trace_analysis.findings.summary import summarise
from trace_analysis.report import comparison, logs, page, single, skills
from trace_analysis.report.document import Document, Picture, Table
from trace_analysis.report.drawing import drawn_meanwhile
from trace_analysis.report.words import in_columns
from trace_analysis.store.export import Outputs, write_csv
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.stored_run import StoredRun
from trace_jax.errors import require


def write_report(folder: RunFolder, tell: Callable[[str], None] = lambda text: None) -> Path:
    """Write `metrics.csv`, `findings.json`, the figures and the page from the stored results.

    `tell` is given each line of the page's opening.
    """
    with folder.exporting():
        run, outputs = StoredRun(folder), Outputs(folder.path)
        findings = summarise(run)
        outputs.findings(findings.as_json())
        if findings.skills:
            outputs.table(skills.EXAMPLES_TABLE, *example_table(findings.skills))
        document = document_of(run, findings)
        for line in document.opening_lines():
            tell(line)
        return _write(document, outputs, meanwhile=lambda: write_csv(run))


def document_of(run: StoredRun, findings: Findings) -> Document:
    return (logs if run.manifest.only_logs else single).document_of(run, findings)


def write_comparison(
    folders: comparison.Folders,
    out: Path,
    warn: Callable[[str], None],
    cautions: Sequence[str] = (),
) -> Path:
    """Of groups that the user declares by name, or of runs whose groups are found.

    `cautions` head the page, such as one for each run that had to be left out.
    """
    require(not RunFolder(out).exists, f"{out} is a run folder. Give the comparison another --out.")
    for folder in itertools.chain(*folders.values()) if isinstance(folders, Mapping) else folders:
        require(
            not folder.manifest().only_logs,
            f"{folder.path} holds logs alone, and those are not compared with other folders. Give "
            "all the logs to one `trace-jax logs`, which sets them side by side.",
        )
    entries, outputs = comparison.entries_of(folders, warn), Outputs(out)
    outputs.findings({"groups": {e.name: dataclasses.asdict(e.pooled.seeds) for e in entries}})
    return _write(comparison.document_of(entries, folders, cautions, out), outputs)


def _write(
    document: Document, outputs: Outputs, meanwhile: Callable[[], None] = lambda: None
) -> Path:
    with drawn_meanwhile(
        [block for block in document.walk() if isinstance(block, Picture)], outputs
    ):
        meanwhile()
        for block in document.walk():
            if isinstance(block, Table) and block.saved:
                header, *rows = in_columns(block.header, block.rows)
                outputs.table(block.name, header, rows)
        text = page.rendered(document)
    return outputs.page(text)
