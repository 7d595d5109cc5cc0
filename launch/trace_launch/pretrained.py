"""From settings to a Hugging Face model, its tokenizer, and a corpus and skills on its tokens."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

from trace_data import Skill, Task, TrainingData, read_skills, read_training_data, skill_task
from trace_data.chat import FILE_PATTERNS
from trace_data.corpus import SPLITS
from trace_data.formats import files_with_splits
from trace_data.formats.skills import holds_records
from trace_data.formats.training_records import Corpus
from trace_data.language import language_task
from trace_data.skill_tasks import by_own_split, records_task
from trace_data.split import MAX_SEQUENCE
from trace_data.streaming import corpus_task
from trace_data.token_ids import WINDOW, holds_ids, ids_task
from trace_data.tokenizer import FILES, Tokenizer, load_tokenizer
from trace_data.training_file import read_own_corpus
from trace_experiments.spec import listed
from trace_jax import Model, from_pretrained
from trace_jax.checkpoints import huggingface
from trace_jax.errors import TraceError, require
from trace_jax.models.huggingface import reads
from trace_jax.models.profile import NEXT_TOKEN, Profile
from trace_launch.config import Config, DataConfig, RunConfig
from trace_launch.data import (
    build_sentences,
    corpus_files,
    corpus_name,
    is_of_records,
    skill_sources,
    source_of,
)

# Unless --window asks for more. Attention over a longer example takes gigabytes in a small model.
_LONGEST_EXAMPLE = 4096
_TEMPLATES = [name for name in FILE_PATTERNS if "*" not in name]


def _last_revision(run: RunConfig) -> str:
    return "".join(listed(run.revisions)[-1:]).partition("=")[0]


def is_pretrained(run: RunConfig) -> bool:
    """Whether the checkpoints say which model they are of, and no other was named."""
    if run.model or not run.checkpoints:
        return False
    source = huggingface.located(run.checkpoints)
    return isinstance(source, str) or huggingface.config_of(source, base=run.base) is not None


def pretrained_model(run: RunConfig) -> Model:
    ignored, last = listed(run.ignore_options), _last_revision(run)
    return from_pretrained(run.checkpoints, revision=last, ignore_options=ignored, base=run.base)


def _profile(run: RunConfig) -> Profile:
    if not is_pretrained(run):
        return Profile(NEXT_TOKEN, MAX_SEQUENCE, "")
    return reads(run.checkpoints, _last_revision(run), listed(run.ignore_options), run.base)


def _tokenizer_source(config: Config) -> huggingface.Source:
    return huggingface.located(config.data.tokenizer or config.run.checkpoints)


def _tokenizer_file(config: Config, *others: str) -> Path | None:
    """The one that was named, or else the checkpoints' own."""
    given = config.data.tokenizer
    if not (given or config.run.checkpoints):
        return None
    source = _tokenizer_source(config)
    if given and isinstance(source, Path) and source.is_file():
        return source
    revision, base = ("", "") if given else (_last_revision(config.run), config.run.base)
    # Asking for the others brings them to lie beside the first, where they are read.
    found, *_ = [huggingface.beside_weights(source, x, revision, base) for x in (*FILES, *others)]
    return found


def _required_tokenizer(config: Config, *others: str) -> Path:
    require(
        config.data.tokenizer or config.run.checkpoints,
        "This text needs a tokenizer. Give --tokenizer=FOLDER or --tokenizer=hf://ORG/NAME.",
    )
    if (file := _tokenizer_file(config, *others)) is None:
        ids = ", or token ids as --corpus=ids.npy" if config.data.corpus else ""
        raise TraceError(
            f"{_tokenizer_source(config)} has no tokenizer.json. Give the model's tokenizer, as "
            f"--tokenizer=FOLDER or --tokenizer=hf://ORG/NAME{ids}."
        )
    return file


def chat_tokenizer(config: Config) -> Tokenizer:
    """With its chat template at hand."""
    return load_tokenizer(_required_tokenizer(config, *_TEMPLATES))


def _start_tokens(config: Config) -> list[int]:
    """What the tokenizer, if there is one, puts before every text."""
    return load_tokenizer(file).start if (file := _tokenizer_file(config)) else []


def reads_words(config: Config) -> bool:
    """Whether text gets a vocabulary of its own, and not a tokenizer's or ready-made ids."""
    data = config.data
    if data.tokenizer or (data.corpus and holds_ids(corpus_files(data.corpus))):
        return False
    return not (is_pretrained(config.run) or _tokenizer_file(config))


def _reader(config: Config, tokenizer: Tokenizer) -> Callable[..., list[Skill]]:
    data, profile = config.data, _profile(config.run)
    return functools.partial(
        read_skills,
        tokenizer=tokenizer,
        objective=profile.objective,
        window=min(profile.context, max(data.window, _LONGEST_EXAMPLE)),
        classes=profile.classes,
        max_examples=data.max_examples,
        seed=data.data_seed,
    )


def build_skills(config: Config, tokenizer: Tokenizer) -> list[Skill]:
    read = _reader(config, tokenizer)
    return [
        skill
        for name, path, columns in skill_sources(config.data)
        for skill in read(path, name=name, columns=columns)
    ]


def words_task(data: DataConfig) -> Task:
    """Of a corpus that gets a vocabulary of its own."""
    return language_task(
        build_sentences(data),
        objective=data.objective,
        max_words=data.max_words,
        max_vocabulary=data.max_vocabulary,
        seed=data.data_seed,
        name=corpus_name(data) or "ABSynth",
    )


def run_tokenizer(config: Config, task: Task) -> Tokenizer:
    """What turns new text into the ids that the run's model reads."""
    if reads_words(config) and task.tokenizer:
        return task.tokenizer
    if reads_words(config) and source_of(config.data) == "language":
        return words_task(config.data).tokenizer  # type: ignore[return-value]  # no folder stores it
    return chat_tokenizer(config)


def training_data(
    config: Config,
    task: Task,
    path: str | Path,
    *,
    scored: str | None = None,
    window: int | None = None,
    columns: Mapping[str, str] | None = None,
) -> TrainingData:
    """The file of --data. The keywords say how another trainer read it; our own is known."""
    data, tokenizer = config.data, run_tokenizer(config, task)
    if config.run.checkpoints:
        profile = _profile(config.run)
        return read_training_data(
            path,
            tokenizer,
            objective=profile.objective,
            classes=profile.classes,
            window=min(profile.context, window or _LONGEST_EXAMPLE),
            scored=scored,
            columns=columns,
        )
    train, has_words = task.splits["train"], reads_words(config)
    if not has_words and holds_records(path) and not (data.text_column or data.corpus_format):
        return read_own_corpus(path, tokenizer, train, None, MAX_SEQUENCE)
    words = tokenizer.inner.get_vocab_size() if has_words else len(task.token_names)
    role_ids = {role: index for index, role in enumerate(task.token_names[words:], words)}
    corpus = Corpus(data.corpus_format, data.text_column, has_words, bool(task.labels), role_ids)
    width = data.max_words if has_words else data.window or WINDOW
    return read_own_corpus(path, tokenizer, train, corpus, width)


def _records_of(config: Config) -> Task:
    """Each record is an example by itself, and is scored on its answer and its end token."""
    data, tokenizer = config.data, chat_tokenizer(config)
    read, by_split = _reader(config, tokenizer), dict[str, list[Skill]]()
    columns = {"text": data.text_column} if data.text_column else {}
    for path, split in files_with_splits(corpus_files(data.corpus)):
        for skill in read(path, columns=columns, end_token=True):
            is_whole = split or path.expanduser().is_dir()
            for name, part in ({split: skill} if is_whole else by_own_split(skill, path)).items():
                by_split.setdefault(name, []).append(part)
    val_share = 0.5 if config.run.checkpoints else SPLITS["val"]
    return records_task(
        by_split, tokenizer, name=corpus_name(data), val_share=val_share, seed=data.data_seed
    )


def token_task(config: Config, streams: bool = True) -> Task:
    """Of the corpus, or with none of the skills."""
    data, profile = config.data, _profile(config.run)
    if not data.corpus:
        require(
            data.skill,
            "This model needs text to be measured on. Give --skill=FILE, --corpus=FILE, or your "
            "own --task.",
        )
        tokenizer = chat_tokenizer(config)
        return skill_task(build_skills(config, tokenizer), tokenizer, seed=data.data_seed)
    files, window = corpus_files(data.corpus), min(WINDOW, profile.context)
    if profile.objective != NEXT_TOKEN or is_of_records(data):
        return _records_of(config)
    if holds_ids(files):
        return ids_task(
            files,
            window=data.window,
            usual=window,
            start=functools.partial(_start_tokens, config),
            max_examples=data.max_examples,
            seed=data.data_seed,
            name=corpus_name(data),
            streams=streams,
        )
    return corpus_task(
        files,
        _required_tokenizer(config),
        format=data.corpus_format,
        text_column=data.text_column,
        window=data.window or window,
        seed=data.data_seed,
        name=corpus_name(data),
        max_examples=data.max_examples,
        streams=streams,
    )
