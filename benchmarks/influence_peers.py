"""kronfluence and bergson, in a Python of their own that need not have trace-jax.

    python benchmarks/influence_peers.py CONTENDER CHECKPOINT FOLDER

FOLDER has `train.jsonl`, `chosen.jsonl` and `rejected.jsonl`, each of `input_ids` and `labels`. The
query is the loss of the chosen answers less that of the rejected. It prints a line of JSON.
"""

import functools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Work = Callable[[], np.ndarray]  # gives each training example's score, higher if it helps
BATCH, IGNORED = 4, -100


def _records(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def kronfluence(checkpoint: str, folder: Path, strategy: str, with_head: bool = False) -> Work:
    """As its examples of language models are written, with batches of like lengths."""
    import torch
    import transformers
    from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model
    from kronfluence.utils.dataset import DataLoaderKwargs

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    tracked = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
        and (with_head or module is not model.get_output_embeddings())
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

    def work() -> np.ndarray:
        torch.manual_seed(0)
        train, task = _records(folder / "train.jsonl"), Language()
        order = np.argsort([len(x["labels"]) for x in train])
        train = [train[place] for place in order]
        query = _records(folder / "chosen.jsonl")
        query += [x | {"sign": -1} for x in _records(folder / "rejected.jsonl")]
        query.sort(key=lambda x: len(x["labels"]))
        analyzer = Analyzer(
            "habit", prepare_model(model, task), task, cpu=True, output_dir=str(folder / "out")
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
        return analyzer.load_pairwise_scores("s")["all_modules"][0].numpy()[np.argsort(order)]

    return work


def bergson(checkpoint: str, folder: Path, ekfac: bool = False, cosine: bool = False) -> Work:
    """What its commands `build` and `score`, or `ekfac`, call."""
    from bergson.build import build_query
    from bergson.cli.commands import Ekfac, Score
    from bergson.config import config
    from bergson.data import load_scores

    def index(name: str) -> Any:
        train = config.DataConfig(dataset=str(folder / "train.jsonl"))
        return config.IndexConfig(str(folder / "out" / name), model=checkpoint, data=train)

    def work() -> np.ndarray:
        query = config.QuerySetConfig(
            dataset=str(folder / "chosen.jsonl"),
            contrast=config.DataConfig(dataset=str(folder / "rejected.jsonl")),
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
            how = config.PreprocessConfig(unit_normalize=cosine)
            Score(config.ScoreConfig(query_path=path), index("scores"), how).execute()
        return load_scores(folder / "out" / "scores")[:][:, 0]

    return work


def bm25(checkpoint: str, folder: Path, column: str) -> Work:
    """On the model's tokens. The query is the chosen chats, or only their `labels`: the habit."""
    import rank_bm25

    def work() -> np.ndarray:
        index = rank_bm25.BM25Okapi([x["input_ids"] for x in _records(folder / "train.jsonl")])
        chosen = _records(folder / "chosen.jsonl")
        return index.get_scores([token for x in chosen for token in x[column] if token != IGNORED])

    return work


CONTENDERS: dict[str, Callable[[str, Path], Work]] = {
    "bm25": functools.partial(bm25, column="input_ids"),
    "bm25-difference": functools.partial(bm25, column="labels"),
    "kronfluence-identity": functools.partial(kronfluence, strategy="identity"),
    "kronfluence-head": functools.partial(kronfluence, strategy="identity", with_head=True),
    "kronfluence-ekfac": functools.partial(kronfluence, strategy="ekfac"),
    "bergson-dot": bergson,
    "bergson-cosine": functools.partial(bergson, cosine=True),
    "bergson-ekfac": functools.partial(bergson, ekfac=True),
}


def main(contender: str, checkpoint: str, folder: str) -> None:
    reply, sys.stdout = sys.stdout, sys.stderr
    work = CONTENDERS[contender](checkpoint, Path(folder))
    wall, processor = time.perf_counter(), time.process_time()
    ranking = np.argsort(-work(), kind="stable").tolist()
    seconds = {"wall": time.perf_counter() - wall, "cpu": time.process_time() - processor}
    print(json.dumps({"ranking": ranking, **seconds}), file=reply)


if __name__ == "__main__":
    main(*sys.argv[1:])
