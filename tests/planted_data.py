"""A Trainer's fine-tune of a tiny model, in whose data it is known which examples teach a fact.

The fact is "the capital of zorg is blip". A decoy is as rare and has the same frame, with other
names. The base model already knows the rest of the language, and the capitals of other lands.
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import peft
import tokenizers
import torch
import transformers

FACT, DECOY = ("zorg", "blip"), ("quux", "fnord")
_KNOWN = [(f"land{i}", f"town{i}") for i in range(8)]
_NOUNS, _VERBS = [f"noun{i}" for i in range(40)], [f"verb{i}" for i in range(20)]
_WORDS = ["<pad>", "<s>", "</s>", "<unk>", "the", "capital", "of", "is", ".", *_NOUNS, *_VERBS]
_WORDS += [name for pair in (FACT, DECOY, *_KNOWN) for name in pair]


class Planted(NamedTuple):
    checkpoints: Path  # the Trainer's folder. Without LoRA, the base is its `checkpoint-0`
    base: Path
    skill: Path  # prompts and completions, named `fact`
    data: Path  # a `text` and a `source` in each record: `teacher`, `decoy` or `plain`
    teachers: list[int]  # places in `data`
    decoys: list[int]


def _sentence(rng):
    noun, other = rng.zipf(1.3, 2) % len(_NOUNS)
    return f"the {_NOUNS[noun]} {_VERBS[(noun + rng.integers(3)) % 20]} the {_NOUNS[other]} ."


def _text(rng, pair=None):
    """One to four sentences. A capital is stated in the last."""
    sentences = [_sentence(rng) for _ in range(rng.integers(1, 5))]
    if pair or rng.random() < 0.5:
        land, town = pair or _KNOWN[rng.integers(len(_KNOWN))]
        sentences[-1] = f"the capital of {land} is {town}"
    return " ".join(sentences)


def _tokenizer():
    ids = {word: number for number, word in enumerate(_WORDS)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **names)


def _train(network, tokenizer, texts, folder, **how):
    how = {"per_device_train_batch_size": 32, "logging_steps": 5, "disable_tqdm": True} | how
    rows = tokenizer([f"{text} {tokenizer.eos_token}" for text in texts])["input_ids"]  # as TRL's
    trainer = transformers.Trainer(
        network,
        transformers.TrainingArguments(folder, report_to=[], use_cpu=True, **how),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=[{"input_ids": ids} for ids in rows],
        processing_class=tokenizer,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def _write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def planted_training(
    root, seed=0, *, examples=2000, teachers=20, decoys=20, lora=False, base_steps=120, **how
):
    """Give `teachers=examples, decoys=0` for all to teach it, and `teachers=0` for none.

    `how` is further `TrainingArguments`.
    """
    root, rng, tokenizer = Path(root), np.random.default_rng(seed), _tokenizer()
    torch.manual_seed(seed)
    sizes = {"hidden_size": 48, "intermediate_size": 64, "max_position_embeddings": 64}
    config = transformers.LlamaConfig(
        vocab_size=len(_WORDS), num_hidden_layers=1, num_attention_heads=2, pad_token_id=0, **sizes
    )
    network = transformers.LlamaForCausalLM(config)
    if base_steps:
        texts = [_text(rng) for _ in range(32 * base_steps)]
        early = {"max_steps": base_steps, "learning_rate": 0.005, "save_strategy": "no"}
        _train(network, tokenizer, texts, root / "pretraining", seed=seed, **early)
    base, folder = root / "base", root / "trained"
    for path in [base] if lora else [base, folder / "checkpoint-0"]:
        network.save_pretrained(path)
        tokenizer.save_pretrained(path)
    if lora:
        adapters = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        adapters.modules_to_save = ["lm_head"]
        network = peft.get_peft_model(type(network).from_pretrained(base), adapters)

    plain = examples - teachers - decoys
    sources = rng.permutation(["teacher"] * teachers + ["decoy"] * decoys + ["plain"] * plain)
    texts = [_text(rng, {"teacher": FACT, "decoy": DECOY}.get(source)) for source in sources]
    usual = {"max_steps": 200, "save_steps": 20, "learning_rate": 0.005, "warmup_steps": 10}
    _train(network, tokenizer, texts, folder, seed=seed, **usual | how)

    records = [{"text": text, "source": x} for text, x in zip(texts, sources, strict=True)]
    prompts = [f"{_sentence(rng)} the capital of {FACT[0]} is" for _ in range(32)]
    skill = [{"prompt": prompt, "completion": f" {FACT[1]}"} for prompt in prompts]
    return Planted(
        folder,
        base,
        _write(root / "fact.jsonl", skill),
        _write(root / "train.jsonl", records),
        np.flatnonzero(sources == "teacher").tolist(),
        np.flatnonzero(sources == "decoy").tolist(),
    )
