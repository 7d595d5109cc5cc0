"""The command that reports on logs alone. It needs no model, so JAX is never imported."""

from trace_analysis.logs import keeping
from trace_analysis.logs.reading import read
from trace_analysis.report import write_report
from trace_analysis.store.folder import RunFolder
from trace_jax.buckets import readable_path
from trace_launch.flags import Flags, out_of
from trace_launch.process import OK, say


def logs(flags: Flags, *paths: str) -> int:
    keeping.check_out(folder := RunFolder(out_of(flags)))
    found = read([readable_path(path) for path in paths], step=flags.get("step_column"))
    keeping.keep(folder, found, flags.get("metrics", ()))
    print(write_report(folder, tell=say))
    return OK
