"""All settings of a run, and presets of them. Each is a flag, and in `run.json`'s `config`."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from trace_analysis.findings.stages import parse_stages
from trace_data.absynth import PAPERS_TOKENS
from trace_data.absynth.grammar import SIZES as LEXICONS
from trace_data.alchemy import ENCODINGS, SUPPORT_ORDERS
from trace_data.alchemy.episodes import MAX_HOPS
from trace_data.formats import FORMATS, TOKENS
from trace_data.language import MAX_WORDS, OBJECTIVES
from trace_experiments.spec import Schedule, picked
from trace_jax.errors import require, unknown
from trace_jax.models.transformer_config import TransformerConfig
from trace_jax.settings import Settings, parse_like, setting
from trace_jax.training.recipe import OptimiserConfig

SIZES = {
    "small": {"layers": 1, "width": 64, "heads": 2, "ffn": 128},
    "medium": {"layers": 2, "width": 96, "heads": 3, "ffn": 384},
    "large": {"layers": 3, "width": 128, "heads": 4, "ffn": 512},
}
ABLATIONS: dict[str, dict[str, int]] = {
    "none": {},
    "no_ffn": {"ffn": 0},
    "single_head": {"heads": 1},
}
OF_SKILLS = ("skill", "skill_columns")


@dataclasses.dataclass(frozen=True)
class DataConfig(Settings):
    task: str = setting(
        "absynth",
        "absynth, diaries, induction, withheld, composition, decomposition, or your "
        "module:function.",
    )
    data_seed: int = setting(0, "Seed of the generated data and of the splits.", least=0)
    corpus: str = setting(
        "",
        "A file of text or conversations, or a .npy of token ids, in place of ABSynth. Repeat the "
        "flag for several. Their names may say train, dev or test, or you can, as in val=FILE.",
    )
    skill: str = setting(
        "",
        "A file of pairs, multiple choice, completions, conversations or text to score at each "
        "checkpoint, or a folder of such. NAME=FILE names it. Repeat the flag for several.",
    )
    skill_columns: str = setting(
        "",
        "The columns of a skill's file, where they have unusual names, as in prompt=Q,completion=A."
        " NAME.prompt=Q is for one skill.",
    )
    corpus_format: str = setting(
        "", "The corpus's format, where its name and opening do not tell.", choices=("", *FORMATS)
    )
    text_column: str = setting("", "The corpus's column or key that holds the text.")
    tokens: str = setting(
        "", "What a token of the corpus is; by default a word.", choices=("", *TOKENS)
    )
    tokenizer: str = setting(
        "",
        "A Hugging Face tokenizer for the corpus: a folder, or hf://ORG/NAME. By default the "
        "checkpoints' own.",
    )
    window: int = setting(
        0,
        "Tokens in an example, with a tokenizer or ids. 0 is 128, or a whole row of ids. Over "
        "4,096, it is also the longest example of a skill.",
        least=0,
    )
    max_examples: int = setting(
        0,
        "With a tokenizer or ids, a larger skill or a much larger split is a random sample of so "
        "many examples. 0 keeps all. With --checkpoints, the default is 2,500.",
        least=0,
    )
    objective: str = setting("next_token", "What a language model predicts.", choices=OBJECTIVES)
    sentences: int = setting(
        25_000, "Sentences, diary entries or sequences to generate.", least=10, below=10**7
    )
    lexicon: str = setting("full", "ABSynth's 9,000 words, or 600.", choices=LEXICONS)
    frames: str = setting("", "A JSON file of ABSynth frames to add.")
    max_words: int = setting(
        64, "Longer sentences are cut into pieces.", least=1, below=MAX_WORDS + 1
    )
    max_vocabulary: int = setting(10_000, "Rarer words become the unknown token.", least=1)
    episodes: str = setting(
        "", "TRAIN,VAL files of Alchemy episodes to use in place of generated ones."
    )
    hops: int = setting(
        2, "Potions in a composition query or a decomposition support.", least=2, below=MAX_HOPS + 1
    )
    encoding: str = setting(
        "features", "What one token is; the paper has features.", choices=ENCODINGS
    )
    support_order: str = setting(
        "fixed", "Whether a support is reordered at each use.", choices=SUPPORT_ORDERS
    )


@dataclasses.dataclass(frozen=True)
class RunConfig(Settings):
    epochs: int = setting(0, "The length in epochs, where steps is not given.", least=0)
    model: str = setting(
        "", "Your module:function from a task to a Model, in place of the transformer."
    )
    size: str = setting("", "One of TRACE's models.", choices=("", *SIZES))
    ablation: str = setting("none", "A part to take out of the transformer.", choices=ABLATIONS)
    stages: str = setting(
        "",
        "Thresholds to time, with commas, such as 'performance/token_accuracy>=0.9'. A split may "
        "follow the metric, as in token_accuracy/train.",
    )
    checkpoints: str = setting(
        "",
        "Your own checkpoints to replay, as a folder, gs://, s3:// or hf://ORG/NAME; nothing is "
        "trained. With a config.json they need no --model.",
    )
    base: str = setting(
        "",
        "The model that they were trained from, as step 0: a folder, a file or hf://ORG/NAME. "
        "LoRA adapters are merged into it.",
    )
    revisions: str = setting(
        "", "Of a hub model, one for each checkpoint, such as step0,step512,main=143000."
    )
    ignore_options: str = setting("", "Names in a config.json that have no bearing on the logits.")
    subtree: str = setting(
        "", "Where in those the parameters are, or which LoRA adapter, if that is ambiguous."
    )
    step_pattern: str = setting(
        "", r"Where in their names the step is, as the group of a regular expression: 'ckpt_(\d+)'."
    )


SECTIONS = {
    "data": DataConfig,
    "schedule": Schedule,
    "run": RunConfig,
    "transformer": TransformerConfig,
    "recipe": OptimiserConfig,
}
FIELDS = {
    field.name: field for section in SECTIONS.values() for field in dataclasses.fields(section)
}


@dataclasses.dataclass(frozen=True)
class Config:
    data: DataConfig
    schedule: Schedule
    run: RunConfig
    transformer: TransformerConfig
    recipe: OptimiserConfig

    def flat(self, sections: Iterable[str] = SECTIONS) -> dict[str, Any]:
        return {k: v for name in sections for k, v in vars(getattr(self, name)).items()}


def make_config(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Config:
    """`base` is a preset or a stored config. `changes` may still be text from the command line."""
    for name in changes.keys() - FIELDS.keys():
        raise unknown("setting", name, FIELDS)
    changes = {
        name: parse_like(FIELDS[name].default, name, value) for name, value in changes.items()
    }
    require(not {"steps", "epochs"} <= changes.keys(), "Give --steps or --epochs, not both.")
    length = {"steps": 0, "epochs": 0} if {"steps", "epochs"} & changes.keys() else {}
    flat = {**base, **SIZES.get(changes.get("size", ""), {}), **length, **changes}
    flat |= ABLATIONS.get(flat.get("ablation", ""), {})
    config = Config(*(picked(section, flat) for section in SECTIONS.values()))
    require(
        config.schedule.steps or config.run.epochs, "A run needs --steps or --epochs of at least 1."
    )
    parse_stages(config.run.stages)
    return config


class Preset(NamedTuple):
    """A named starting point. Any flag changes a part of it."""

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
    "tour": Preset(
        "Two layers learn three skills at three times, in under a minute on a CPU.",
        {
            "task": "diaries",
            "sentences": 3000,
            "layers": 2,
            "heads": 4,
            "ffn": 64,
            "dropout": 0.0,
            "batch_size": 32,
            "learning_rate": 4e-3,
            "warmup_steps": 20,
            "steps": 600,
            "checkpoint_every": 20,
            "early_checkpoints": 0,
            "state_every": 1,
        },
        ("performance", "heads", "weights"),
        {"performance.examples": 256, "heads.ablate": False},
    ),
    "quick": Preset(
        "The small model learns to write frames, in minutes on a CPU.",
        {
            "size": "small",
            **SIZES["small"],
            "lexicon": "compact",
            "objective": "frame",
            "steps": 3000,
            "checkpoint_every": 50,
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
