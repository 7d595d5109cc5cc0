"""Named starting points. Any flag changes a part of one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from trace_data.absynth.published import PAPERS_TOKENS
from trace_jax.errors import unknown
from trace_launch.config import SIZES


class Preset(NamedTuple):
    description: str
    config: Mapping[str, Any]
    signals: tuple[str, ...]
    signal_settings: Mapping[str, Any] = {}
    on_accelerator: Mapping[str, Any] = {}  # further settings, which a CPU has no time for


_TRACE_SIGNALS = (
    "performance",
    "curvature",
    "dimension",
    "probes",
    "paper_probes",
    "information",
    "weights",
)
_ALCHEMY_SIGNALS = ("events", "performance", "curvature", "dimension", "probes", "weights")
_ALCHEMY = {
    "time_unit": "epoch",
    "measure_every": 1,
    "checkpoint_every": 10,
    "warmup_steps": 0,
    "clip_norm": 1.0,
    "weight_decay": 0.01,
    "heads": 4,
}


def _trace(size: str) -> Preset:
    config = {"size": size, **SIZES[size], "epochs": 500}
    description = f"TRACE's {size} model for 500 epochs of ABSynth."
    fit = {"paper_probes.fit_tokens": PAPERS_TOKENS}
    return Preset(description, config, _TRACE_SIGNALS, on_accelerator=fit)


def _alchemy_settings(curvature_examples: int) -> dict[str, int]:
    """An example is a whole chemistry with all its queries, so few are needed."""
    curvatures = ("curvature", "curvature_detail", "density", "sharpness")
    return {f"{name}.examples": curvature_examples for name in curvatures} | {
        "performance.examples": 154
    }


def _alchemy(task: str, weight_decay: float, curvature_examples: int) -> Preset:
    config = _ALCHEMY | {
        "task": task,
        "epochs": 1000,
        "layers": 4,
        "width": 256,
        "ffn": 512,
        "embedding_scale": 16.0,
        "identical_layers": True,
        "batch_size": 32,
        "learning_rate": 1e-4,
        "schedule": "cosine",
        "final_learning_rate": 7e-5,
        "weight_decay": weight_decay,
    }
    settings = _alchemy_settings(curvature_examples)
    return Preset(
        f"The Alchemy study's {task} task at full size; needs a GPU.",
        config,
        _ALCHEMY_SIGNALS,
        settings,
    )


PRESETS = {
    "quick": Preset(
        "The small model learns to write frames, in minutes on a CPU.",
        {
            "size": "small",
            **SIZES["small"],
            "lexicon": "compact",
            "objective": "frame",
            "steps": 3000,
            "checkpoint_every": 150,
            "early_checkpoints": 3,
            "state_every": 1,
        },
        _TRACE_SIGNALS,
        {"paper_probes.fit_tokens": 2048, "curvature.tolerance": 0.01},
    ),
    "induction": Preset(
        "Two layers form an induction circuit, in minutes on a CPU.",
        {
            "task": "induction",
            "layers": 2,
            "heads": 4,
            "ffn": 64,
            "dropout": 0.0,
            "batch_size": 32,
            "learning_rate": 3e-3,
            "warmup_steps": 20,
            "steps": 800,
            "checkpoint_every": 10,
            "early_checkpoints": 0,
            "state_every": 1,
        },
        ("performance", "heads", "tokens", "weights"),
        {"performance.examples": 256},
    ),
    **{f"trace-{size}": _trace(size) for size in SIZES},
    "alchemy-quick": Preset(
        "The three stages of the withheld task, in minutes on a CPU.",
        _ALCHEMY
        | {
            "task": "withheld",
            "encoding": "stones",
            "support_order": "reshuffled",
            "share_support": True,
            "batch_size": 4,
            "layers": 3,
            "dropout": 0.0,
            "epochs": 200,
            "stop_early": True,
            "checkpoint_every": 5,
            "early_checkpoints": 4,
            "state_every": 1,
        },
        _ALCHEMY_SIGNALS,
        _alchemy_settings(8),
    ),
    "alchemy-withheld": _alchemy("withheld", 0.01, 16),
    "alchemy-composition": _alchemy("composition", 0.01, 4),
    "alchemy-decomposition": _alchemy("decomposition", 0.1, 2),
}


def preset(name: str) -> Preset:
    if name not in PRESETS:
        raise unknown("preset", name, PRESETS)
    return PRESETS[name]
