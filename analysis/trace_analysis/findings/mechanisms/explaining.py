"""Each moment with the heads and tokens that moved with it, and the forks that tested one."""

from collections.abc import Sequence

import numpy as np

from trace_analysis.findings.mechanisms.candidates import HEADS, ranked_parts
from trace_analysis.findings.mechanisms.moments import around
from trace_analysis.findings.mechanisms.records import Explanation, Moment
from trace_analysis.findings.mechanisms.tokens import TOKENS, TokenLosses
from trace_analysis.findings.plasticity import plasticity
from trace_analysis.findings.records import ForkTest
from trace_analysis.store.stored_run import StoredRun


def is_measured(run: StoredRun, signal: str) -> bool:
    """A released program may have a signal of its own by this name."""
    return bool(run.records(signal)) and run.index.signals[signal].built_in


def token_losses(run: StoredRun) -> TokenLosses | None:
    return TokenLosses(run) if is_measured(run, TOKENS) else None


def explanations(
    run: StoredRun, moments: Sequence[Moment], tokens: TokenLosses | None
) -> tuple[Explanation, ...]:
    steps = np.array([record.step for record in run.records(HEADS)] * is_measured(run, HEADS))
    found = []
    for moment in moments:
        span, of_tokens = around(steps, moment), tokens and around(tokens.steps, moment)
        heads, blocks = ranked_parts(run, span) if span else ((), ())
        gain = tokens.gain(*of_tokens) if tokens and of_tokens else None
        found += [Explanation(moment, span, heads, blocks, gain)] * bool(span or gain)
    return tuple(found)


def fork_tests(run: StoredRun, explained: Sequence[Explanation]) -> tuple[ForkTest, ...]:
    """A head that was frozen as a control, but has a part in the finding, counts as a candidate."""
    tests = []
    for folder in run.folder.fork_tests():
        design, study = folder.design(), plasticity(StoredRun(folder))
        if design and study:
            before, after = design.span
            near = [x for x in explained if x.moment.before < after and before < x.moment.after]
            involved = set(design.candidates).union(*(one.involved for one in near))
            frozen = dict.fromkeys([*design.candidates, *design.controls])
            candidates = tuple(head for head in frozen if head in involved)
            controls = tuple(head for head in frozen if head not in involved)
            effects = tuple(study.effects)
            tests.append(ForkTest(before, after, candidates, controls, study.tolerance, effects))
    return tuple(sorted(tests, key=lambda test: test.after))
