"""What is timed. A contender is `module:function`, called with the case's arguments.

It prepares, and returns a function that does the work once. The first contender is ours.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

STEPS = 20  # in one call of a training contender
VOCABULARY = 6450
RESIDUAL = 1e-3
_HABIT, _LARGE_RUN = "planted_habit:for_the_benchmarks", "report:write"


class Case(NamedTuple):
    title: str
    contenders: Mapping[str, str]
    arguments: Mapping[str, Any] = {}
    tolerance: float = 0  # on the answers, relative to the largest
    rounds: int = 1
    per_call: int = 1
    inexact: tuple[str, ...] = ()  # contenders whose answers may disagree
    inputs: str = ""  # a `module:function` that fills the `folder` that each contender is given


def _steps(size: str) -> Case:
    contenders = {
        "ours": "ours:steps",
        "recipe": "pytorch:recipe_steps",
        "tuned PyTorch": "pytorch:tuned_steps",
        "floor": "ours:floor",
    }
    return Case(f"A training step, {size}", contenders, {"size": size}, 1e-4, 5, per_call=STEPS)


def _two_nn(count: int) -> Case:
    contenders = {
        "ours": "ours:two_nn",
        "scikit-dimension": "peers:skdim_two_nn",
        "DADApy": "peers:dadapy_two_nn",
    }
    # scikit-dimension fits a line to 90% of the ratios, which is not quite the same estimator.
    return Case(f"TwoNN, {count:,} points", contenders, {"count": count}, 0.05, rounds=3)


def _evaluation(kind: str) -> Case:
    contenders = {"ours": "ours:shared_support", "ours, unshared": "ours:separate_queries"}
    return Case(f"Alchemy's loss, {kind}", contenders, {"kind": kind}, 1e-3, rounds=3)


CASES = {
    "skills": Case(
        "1,000 minimal pairs on 12 checkpoints of pythia-70m",
        {"ours": "skills:ours", "lm-evaluation-harness": "skills:harness"},
        tolerance=1e-3,
        inputs="skills:write",
    ),
    "habit": Case(
        "`run` with one skill, on 11 checkpoints of pythia-14m",
        {"ours": "commands:habit"},
        inputs=_HABIT,
    ),
    "explain": Case(
        "`explain --data` of that run, with parts and forks",
        {"ours": "commands:explain"},
        inputs=_HABIT,
    ),
    "scoring": Case(
        "Scoring its 260 training chats",
        {
            "ours": "influence:scoring",
            "ours, one checkpoint": "influence:one_checkpoint",
            "kronfluence, EK-FAC": "influence_peers:kronfluence_ekfac",
            "kronfluence, dot products": "influence_peers:kronfluence_dot",
            "bergson, EK-FAC": "influence_peers:bergson_ekfac",
            "bergson, dot products": "influence_peers:bergson_dot",
        },
        inputs=_HABIT,
    ),
    "logs": Case("`logs` of 200,000 steps", {"ours": "commands:logs"}, inputs="commands:write_log"),
    "quick": Case("`run --preset=quick`", {"ours": "commands:quick"}),
    "report": Case(
        "`report` of 2,000 steps and 768 heads", {"ours": "commands:report"}, inputs=_LARGE_RUN
    ),
    "page": Case("Opening that page", {"ours": "report:opening"}, rounds=3, inputs=_LARGE_RUN),
    # The peers' float32 products are wrong on Pythia, so only ours is held to the answer.
    "pythia-14m": Case(
        "Top 10 eigenvalues of pythia-14m",
        {
            "ours": "ours:pretrained_eigenvalues",
            "curvlinops": "pretrained:curvlinops_eigenvalues",
            "hessian-eigenthings": "pretrained:eigenthings_eigenvalues",
            "curvlinops in float64": "pretrained:exact_eigenvalues",
        },
        {"name": "EleutherAI/pythia-14m", "k": 10},
        0.005,
        inexact=("curvlinops", "hessian-eigenthings"),
    ),
    "smollm2": Case(
        "Top eigenvalue of SmolLM2-135M",
        {
            "ours": "ours:without_a_basis",
            "curvlinops, 15 vectors": "pretrained:largest_basis",
            "curvlinops, 6 vectors": "pretrained:least_basis",
        },
        {"name": "HuggingFaceTB/SmolLM2-135M", "k": 1},
        0.005,
    ),
    "eigenvalues-large": Case(
        "Top 10 eigenvalues at 3 checkpoints, large",
        {
            "ours": "ours:eigenvalues",
            "recipe": "pytorch:recipe_eigenvalues",
            "curvlinops": "pytorch:curvlinops_eigenvalues",
            "matfree": "ours:matfree_eigenvalues",
        },
        tolerance=2 * RESIDUAL,
        inputs="ours:train_large",
    ),
    "step-small": _steps("small"),
    "step-large": _steps("large"),
    "tracked-small": Case(
        "500 tracked steps, small",
        {"ours": "ours:tracked", "recipe": "pytorch:recipe_tracked"},
        {"size": "small"},
        0.1,
    ),
    "two-nn-2500": _two_nn(2500),
    "two-nn-20000": _two_nn(20_000),
    "gride": Case(
        "GRIDE, 2,500 points",
        {"ours": "ours:gride", "DADApy": "peers:dadapy_gride"},
        {"count": 2500},
        2e-3,
        rounds=3,
    ),
    "probes": Case(
        "64 linear probes",
        {"ours": "ours:probes", "scikit-learn": "peers:sklearn_probes"},
        tolerance=0.01,
        rounds=3,
    ),
    "alchemy-withheld": _evaluation("withheld"),
    "alchemy-composition": _evaluation("composition"),
    "host-large": Case(
        "The host's share of `trace-large`", {"ours": "host:share"}, {"preset": "trace-large"}
    ),
    "host-alchemy": Case(
        "The host's share of `alchemy-withheld`, 320 epochs",
        {"ours": "host:share"},
        {"preset": "alchemy-withheld", "epochs": 320},
    ),
}
