"""All settings of a run. Each field is a flag, and an entry of `config` in `run.json`."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from trace_analysis.findings.stages import parse_stages
from trace_data.absynth.lexicon import SIZES as LEXICONS
from trace_data.alchemy.encoding import ENCODINGS, SUPPORT_ORDERS
from trace_data.alchemy.episodes import MAX_HOPS
from trace_data.corpus_readers import FORMATS, TOKENS
from trace_data.language import MAX_WORDS, OBJECTIVES
from trace_experiments.schedule import Schedule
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


@dataclasses.dataclass(frozen=True)
class DataConfig(Settings):
    task: str = setting(
        "absynth",
        "absynth, induction, withheld, composition, decomposition, or your module:function.",
    )
    data_seed: int = setting(0, "Seed of the generated data and of the splits.", least=0)
    corpus: str = setting(
        "",
        "A file of text, or a .npy of token ids, to use in place of ABSynth. Repeat the flag for "
        "several. Their names may say train, dev or test, or you can, as in val=FILE.",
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
        "Tokens in an example, with a tokenizer or ids. 0 is 128, or a whole row of ids.",
        least=0,
    )
    max_examples: int = setting(
        0,
        "With a tokenizer or ids, a much larger split is a random sample of so many examples. 0 "
        "keeps all. With --checkpoints, the default is what the signals read: 2,500.",
        least=0,
    )
    objective: str = setting("next_token", "What a language model predicts.", choices=OBJECTIVES)
    sentences: int = setting(
        25_000, "ABSynth sentences, or induction sequences, to generate.", least=10, below=10**7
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
        "Your own checkpoints to replay, as a folder or hf://ORG/NAME; nothing is trained. With a "
        "config.json they need no --model.",
    )
    base: str = setting(
        "",
        "The model that they were trained from, as step 0: a folder, a file or hf://ORG/NAME.",
    )
    revisions: str = setting(
        "", "Of a hub model, one for each checkpoint, such as step0,step512,main=143000."
    )
    ignore_options: str = setting("", "Names in a config.json that have no bearing on the logits.")
    subtree: str = setting("", "Where in those the parameters are, if that is ambiguous.")
    step_pattern: str = setting(
        "", r"Where in their names the step is, as the group of a regular expression: 'ckpt_(\d+)'."
    )


def listed(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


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
    config = Config(
        *(
            section(**{f.name: flat[f.name] for f in dataclasses.fields(section) if f.name in flat})
            for section in SECTIONS.values()
        )
    )
    require(
        config.schedule.steps or config.run.epochs, "A run needs --steps or --epochs of at least 1."
    )
    parse_stages(config.run.stages)
    return config
