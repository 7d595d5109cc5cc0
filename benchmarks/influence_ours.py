"""`trace-jax explain`, with a clock on its scoring of examples, and nothing done after that.

    python -m benchmarks.influence_ours RUN FLAG...

It prints a line of JSON.
"""

import json
import sys
import time
from typing import Any
from unittest import mock

from benchmarks.worker import peak_megabytes
from trace_launch import cli
from trace_launch.process import configure_process


def main() -> None:
    configure_process()
    import jax

    from trace_analysis.attribution import influence
    from trace_analysis.findings.examples import data_finding
    from trace_experiments import explaining

    def timed(question: Any, *arguments: Any, **keywords: Any) -> None:
        events: list[tuple[str, float]] = []
        jax.monitoring.register_event_duration_secs_listener(lambda *x, **_: events.append(x))
        wall, processor = time.perf_counter(), time.process_time()
        seconds, finding_of = {}, influence.finding_of

        def once_ranked(*given: Any) -> Any:
            seconds["ranked"] = time.perf_counter() - wall
            return finding_of(*given)

        with mock.patch.object(influence, "finding_of", once_ranked):
            influence.score_examples(question, *arguments, **keywords)
        seconds |= {"wall": time.perf_counter() - wall, "cpu": time.process_time() - processor}
        seconds["checking"] = seconds["wall"] - seconds.pop("ranked")
        # Tracing is not counted, since the events of nested functions overlap.
        parts = ("jaxpr_to_mlir_module_duration", "backend_compile_duration")
        compiling = sum(duration for name, duration in events if name.endswith(parts))
        found = data_finding(question.folder)
        assert found is not None
        ranking = [row.index for row in found.rows]
        figures = {"compiling": compiling, "megabytes": peak_megabytes(), **seconds}
        print(json.dumps({"ranking": ranking, **figures}), file=reply)
        raise SystemExit

    reply, sys.stdout = sys.stdout, sys.stderr
    with mock.patch.multiple(explaining, score_examples=timed, measure_parts=mock.DEFAULT):
        sys.exit(cli.execute(["explain", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
