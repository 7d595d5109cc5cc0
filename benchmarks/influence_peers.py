"""kronfluence and bergson on `planted_habit`'s folder, at its last checkpoint.

The query is the loss of the chosen answers less that of the rejected.
"""

import functools
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.inputs import Done, Work, planted_found

BATCH, IGNORED = 4, -100


def last_checkpoint(folder: Path) -> Path:
    saved = (folder / "trainer").glob("checkpoint-*")
    return max(saved, key=lambda path: int(path.name.removeprefix("checkpoint-")))


def _ranked(folder: Path, scores: np.ndarray) -> Done:
    """From each training example's score, which is higher if it helps."""
    return Done(note=planted_found(folder, np.argsort(-scores, kind="stable").tolist()))


def _records(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _kronfluence(strategy: str, folder: Path) -> Work:
    """As its examples of language models are written, with batches of like lengths."""
    import torch
    import transformers
    from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model
    from kronfluence.utils.dataset import DataLoaderKwargs

    model = transformers.AutoModelForCausalLM.from_pretrained(last_checkpoint(folder))
    tracked = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings()
    ]

    def padded(records: list[dict[str, Any]]) -> dict[str, Any]:
        pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
        return {
            "input_ids": pad([torch.tensor(x["input_ids"]) for x in records]),
            "labels": pad([torch.tensor(x["labels"]) for x in records], padding_value=IGNORED),
            "attention_mask": pad([torch.ones(len(x["labels"]), dtype=int) for x in records]),
            "sign": torch.tensor([x.get("sign", 1) for x in records]),
        }

    class Language(Task):
        def compute_train_loss(self, batch: Any, model: Any, sample: bool = False) -> Any:
            logits = model(batch["input_ids"]).logits.flatten(0, 1)
            labels = torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
            if sample:
                drawn = torch.multinomial(logits.detach().softmax(-1), 1).view_as(labels)
                labels = drawn.masked_fill(labels == IGNORED, IGNORED)
            losses = torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="none")
            return (losses.view_as(labels) * batch["sign"][:, None]).sum()

        def compute_measurement(self, batch: Any, model: Any) -> Any:
            return self.compute_train_loss(batch, model)

        def get_influence_tracked_modules(self) -> list[str]:
            return tracked

        def get_attention_mask(self, batch: Any) -> Any:
            return batch["attention_mask"]

    def work() -> Done:
        torch.manual_seed(0)
        train, task = _records(folder / "train-tokens.jsonl"), Language()
        order = np.argsort([len(x["labels"]) for x in train])
        train = [train[place] for place in order]
        query = _records(folder / "chosen-tokens.jsonl")
        query += [x | {"sign": -1} for x in _records(folder / "rejected-tokens.jsonl")]
        query.sort(key=lambda x: len(x["labels"]))
        analyzer = Analyzer(
            "habit", prepare_model(model, task), task, cpu=True, output_dir=tempfile.mkdtemp()
        )
        analyzer.set_dataloader_kwargs(DataLoaderKwargs(collate_fn=padded))
        analyzer.fit_all_factors("f", train, BATCH, factor_args=FactorArguments(strategy=strategy))
        analyzer.compute_pairwise_scores(
            "s",
            "f",
            query,
            train,
            per_device_query_batch_size=BATCH,
            per_device_train_batch_size=BATCH,
            score_args=ScoreArguments(aggregate_query_gradients=True),
        )
        scores = analyzer.load_pairwise_scores("s")["all_modules"][0].numpy()
        return _ranked(folder, scores[np.argsort(order)])

    return work


def _bergson(folder: Path, *, ekfac: bool) -> Work:
    """What its commands `build` and `score`, or `ekfac`, call."""
    from bergson.build import build_query
    from bergson.cli.commands import Ekfac, Score
    from bergson.config import config
    from bergson.data import load_scores

    out, checkpoint = Path(tempfile.mkdtemp(), "out"), str(last_checkpoint(folder))

    def index(name: str) -> Any:
        train = config.DataConfig(dataset=str(folder / "train-tokens.jsonl"))
        return config.IndexConfig(str(out / name), model=checkpoint, data=train)

    def work() -> Done:
        query = config.QuerySetConfig(
            dataset=str(folder / "chosen-tokens.jsonl"),
            contrast=config.DataConfig(dataset=str(folder / "rejected-tokens.jsonl")),
            aggregation="mean",
        )
        if ekfac:
            Ekfac(
                index(""),
                config.HessianConfig("kfac", ev_correction=True),
                config.ScoreConfig(),
                config.PreprocessConfig(),
                config.HessianPipelineConfig(query),
            ).execute()
        else:
            path = build_query(index("query"), query, config.PreprocessConfig())
            how = config.PreprocessConfig()
            Score(config.ScoreConfig(query_path=path), index("scores"), how).execute()
        return _ranked(folder, load_scores(out / "scores")[:][:, 0])

    return work


kronfluence_ekfac = functools.partial(_kronfluence, "ekfac")
kronfluence_dot = functools.partial(_kronfluence, "identity")
bergson_ekfac = functools.partial(_bergson, ekfac=True)
bergson_dot = functools.partial(_bergson, ekfac=False)
