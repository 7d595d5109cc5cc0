"""A document's files: the page, each figure as PNG and PDF, and each table as CSV."""

from pathlib import Path

from trace_analysis.report import page, paper
from trace_analysis.report.cells import in_columns
from trace_analysis.report.document import Document, Picture, Table
from trace_analysis.store.outputs import Outputs


def write(document: Document, outputs: Outputs) -> Path:
    for block in document.walk():
        if isinstance(block, Picture):
            paper.save(block, outputs)
        elif isinstance(block, Table) and block.name:
            header, *rows = in_columns(block.header, block.rows)
            outputs.table(block.name, header, rows)
    return outputs.page(page.rendered(document))
