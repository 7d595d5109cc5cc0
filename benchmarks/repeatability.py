"""Whether two processes train to the same bits, in the usual mode and in the repeatable one.

python -m benchmarks.repeatability SIZE STEPS

It fails unless the repeatable mode does. Each process compiles for itself.
"""

import concurrent.futures
import multiprocessing
import os
import sys
import time

_MODES = {"usual": False, "repeatable": True}


def _trained(size: str, steps: int) -> dict[str, tuple[str, float]]:
    """By mode, the state's digest and the seconds of a step."""
    from benchmarks.ours import trainer_of
    from trace_jax import trees
    from trace_jax.training.loop import Lane

    found = {}
    for mode, repeatable in _MODES.items():
        trainer, state = trainer_of(size, repeatable)
        next(trainer.train([Lane(state, 0)], [1]))
        start = time.perf_counter()
        (reached,) = next(trainer.train([Lane(state, 0)], [steps]))
        seconds = time.perf_counter() - start
        found[mode] = trees.digest(reached.state), seconds / steps
    return found


def main(size: str, steps: str) -> int:
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        first, second = pool.map(_trained, [size] * 2, [int(steps)] * 2)
    repeats = {mode: first[mode][0] == second[mode][0] for mode in _MODES}
    for mode, (_, seconds) in second.items():
        verdict = "the same bits" if repeats[mode] else "other bits"
        print(f"{mode:12}{1000 * seconds:8.2f} ms a step, {verdict} after {steps} steps")
    return int(not repeats["repeatable"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
