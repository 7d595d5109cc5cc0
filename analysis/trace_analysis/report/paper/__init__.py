"""A document's figures in matplotlib, for papers."""

import io

from matplotlib.figure import Figure

from trace_analysis.report.charts import Chart, Delays
from trace_analysis.report.document import Picture
from trace_analysis.report.paper import curves, delays, style
from trace_analysis.store.outputs import Outputs

_DPI = 170


def draw(chart: Chart | Delays) -> Figure:
    """Under the caller's `rcParams`."""
    with style.literal_text():
        return delays.figure_of(chart) if isinstance(chart, Delays) else curves.figure_of(chart)


def save(picture: Picture, outputs: Outputs) -> None:
    """As PNG and PDF, in the report's own style."""
    png, pdf = io.BytesIO(), io.BytesIO()
    with style.styled():
        figure = draw(picture.chart)
        figure.savefig(png, format="png", dpi=_DPI)
        figure.set_layout_engine("none")  # the layout is settled, and working it out again is slow
        figure.savefig(pdf, format="pdf", dpi=_DPI, metadata={"CreationDate": None})
    outputs.figure(picture.name, "png", png.getvalue())
    outputs.figure(picture.name, "pdf", pdf.getvalue())
