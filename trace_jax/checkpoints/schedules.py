"""The learning rate at each step of a Hugging Face Trainer, from its arguments and its log."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Shape = Callable[[np.ndarray], np.ndarray]
# From 1 down to 0, as the argument goes from 0 to 1.
_FALLS: dict[str, Shape] = {
    "linear": lambda x: 1 - x,
    "cosine": lambda x: (1 + np.cos(np.pi * x)) / 2,
    "1-sqrt": lambda x: 1 - np.sqrt(x),
}


def stated_rates(arguments: Mapping[str, Any], total: int) -> np.ndarray | None:
    """[total + 1]. None for a schedule that is not a function of the step."""
    peak, kind = arguments["learning_rate"], str(arguments.get("lr_scheduler_type")).lower()
    given = {k: v for k, v in (arguments.get("lr_scheduler_kwargs") or {}).items() if v is not None}
    warm = arguments.get("warmup_steps") or arguments.get("warmup_ratio") or 0
    warm = int(warm) if warm >= 1 else math.ceil(total * warm)
    steps = np.arange(total + 1)
    rising, done = steps / max(1, warm), (steps - warm).clip(0) / max(1, total - warm)
    floor = given.get("min_lr_rate", given.get("min_lr", 0) / (peak or 1))
    turns = 2 * given.get("num_cycles", 0.5)
    match kind:
        case "constant" | "constant_with_warmup":
            later = np.ones(total + 1)
            rising = later if kind == "constant" else rising
        case "linear":
            later = 1 - done
        case "cosine" | "cosine_with_min_lr":
            later = _FALLS["cosine"](turns * done)
        case "cosine_warmup_with_min_lr":
            start = given.get("warmup_lr_rate", 1 / max(1, warm))
            rising = start + (1 - start) * steps / max(1, warm - 1)
            later = _FALLS["cosine"](turns * (done + 1 / max(1, total - warm)))
        case "cosine_with_restarts":
            later = _FALLS["cosine"](given.get("num_cycles", 1) * done % 1) * (done < 1)
        case "polynomial":
            later, floor = (1 - done) ** given.get("power", 1), given.get("lr_end", 1e-7) / peak
        case "inverse_sqrt":
            later = (1 + (steps - warm).clip(0) / given.get("timescale", warm or 10_000)) ** -0.5
        case "warmup_stable_decay":
            falling, floor = given["num_decay_steps"], given.get("min_lr_ratio", 0)
            stable = given.get("num_stable_steps", total - warm - falling)
            done = ((steps - warm - stable) / max(1, falling)).clip(0, 1)
            fall = given.get("decay_type", "cosine")
            later = _FALLS[fall](done * (turns if fall == "cosine" else 1)) * (done < 1)
            rising = _FALLS[given.get("warmup_type", "linear")]((1 - rising).clip(0))
            rising = floor + (1 - floor) * rising
        case _:
            return None
    return peak * np.where(steps < warm, rising, floor + (1 - floor) * later)


def checked_rates(
    stated: np.ndarray | None, logged: Mapping[int, float], saved: Mapping[int, float], total: int
) -> np.ndarray | None:
    """`stated` itself if the records bear it out, and else lines between the records, if any.

    An optimiser that was `saved` at a step holds the next update's rate. So does the log of an
    older Trainer, where a newer one's has the rate of the update that led to the step.
    """
    readings = [{step - lag: rate for step, rate in logged.items()} | dict(saved) for lag in (1, 0)]
    for known in readings:
        steps, rates = np.array(list(known), int).clip(0, total), list(known.values())
        if stated is not None and np.allclose(stated[steps], rates, 1e-4, 1e-6 * stated.max()):
            return stated
    is_older = all(logged.get(step) == rate for step, rate in saved.items()) and bool(saved)
    if not (known := readings[is_older]):
        return None
    if stated is not None and not stated[0]:  # a warm-up starts from 0, before the log does
        known = {0: 0.0} | known
    return np.interp(np.arange(total + 1), sorted(known), [known[step] for step in sorted(known)])
