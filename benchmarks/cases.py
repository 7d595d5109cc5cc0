"""What is compared. A contender is `module:function`, called with the case's arguments.

It returns a function that does the work once and returns its answer, a list of numbers. The first
contender is ours.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

STEPS = 20  # in one call of a training contender
VOCABULARY = 6450
RESIDUAL = 1e-3


class Case(NamedTuple):
    contenders: Mapping[str, str]
    arguments: Mapping[str, Any]
    tolerance: float  # on the answers, relative to the largest
    rounds: int = 5
    per_call: int = 1
    inexact: tuple[str, ...] = ()  # contenders whose answers may disagree


def _steps(size: str) -> Case:
    contenders = {
        "ours": "ours:steps",
        "recipe": "pytorch:recipe_steps",
        "tuned PyTorch": "pytorch:tuned_steps",
    }
    return Case(contenders, {"size": size}, 1e-4, per_call=STEPS)


def _eigenvalues(size: str) -> Case:
    contenders = {
        "ours": "ours:eigenvalues",
        "recipe": "pytorch:recipe_eigenvalues",
        "curvlinops": "pytorch:curvlinops_eigenvalues",
        "matfree": "ours:matfree_eigenvalues",
    }
    return Case(contenders, {"size": size}, 2 * RESIDUAL, rounds=1)


def _two_nn(count: int) -> Case:
    contenders = {
        "ours": "ours:two_nn",
        "scikit-dimension": "peers:skdim_two_nn",
        "DADApy": "peers:dadapy_two_nn",
    }
    # scikit-dimension fits a line to 90% of the ratios, which is not quite the same estimator.
    return Case(contenders, {"count": count}, 0.05, rounds=5 if count < 10_000 else 3)


def _evaluation(kind: str) -> Case:
    return Case(
        {"ours": "ours:shared_support", "a sequence a query": "ours:separate_queries"},
        {"kind": kind},
        1e-3,
        rounds=3,
    )


CASES = {
    "step-small": _steps("small"),
    "step-large": _steps("large"),
    "eigenvalues-small": _eigenvalues("small"),
    "eigenvalues-large": _eigenvalues("large"),
    # The peers' float32 products are wrong on Pythia, so only ours is held to the answer.
    "pythia-14m": Case(
        {
            "ours": "ours:pythia_eigenvalues",
            "curvlinops": "pythia:curvlinops_eigenvalues",
            "hessian-eigenthings": "pythia:eigenthings_eigenvalues",
            "PyTorch in float64": "pythia:exact_eigenvalues",
        },
        {},
        0.005,
        rounds=1,
        inexact=("curvlinops", "hessian-eigenthings"),
    ),
    "two-nn-2500": _two_nn(2500),
    "two-nn-20000": _two_nn(20_000),
    "gride": Case(
        {"ours": "ours:gride", "DADApy": "peers:dadapy_gride"}, {"count": 2500}, 2e-3, rounds=3
    ),
    "probes": Case(
        {"ours": "ours:probes", "scikit-learn": "peers:sklearn_probes"}, {}, 0.01, rounds=3
    ),
    "alchemy-withheld": _evaluation("withheld"),
    "alchemy-composition": _evaluation("composition"),
    "tracked-small": Case(
        {"ours": "ours:tracked", "recipe": "pytorch:recipe_tracked"},
        {"size": "small"},
        0.1,
        rounds=1,
    ),
}
