"""A corpus that was cut up at random holds no known training data of a model from elsewhere."""

import dataclasses
import re

import numpy as np
import pytest
import tokenizers

from made_up import compared, table, text_of
from trace_analysis import analyse, open_run
from trace_data import Sentence, subword_task
from trace_jax import Trajectory, from_function
from trace_launch.config import FIELDS, DataConfig, RunConfig

NET = """
import numpy as np, trace_jax

def model(task):
    def repeat(params, ids):
        return params["sharpness"] * (ids[..., None] == np.arange(task.vocabulary))

    return trace_jax.from_function(repeat, lambda key: {"sharpness": np.float32(0)})
"""
CLAIMS = re.compile(r"(?i)validation|training (loss|accuracy|examples|targets|and)")


@pytest.fixture
def measured(cli, undrawn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET)
    (tmp_path / "saved").mkdir()
    for step in range(16):
        np.savez(f"saved/step_{step}.npz", sharpness=np.float32(3 * (step > 8) + step / 1000))
    ids = np.repeat(np.random.default_rng(0).integers(8, size=(60, 3)), 3, axis=1)
    for name, rows in (("ids", ids), ("train", ids[:40]), ("dev", ids[40:])):
        np.save(f"{name}.npy", rows)

    def call(corpus):
        flags = "--model=net.py:model", "--checkpoints=saved", "--signals=performance,tokens"
        assert cli("run", *flags, f"--corpus={corpus}", "--out=run")[0] == 0
        return open_run("run")

    return call


def words_of(figure):
    return [text.get_text() for text in figure.findobj(lambda x: hasattr(x, "get_text"))]


@pytest.mark.parametrize("corpus", ["ids.npy", "train.npy"])
def test_the_parts_of_a_corpus_are_called_samples_everywhere(measured, tmp_path, corpus):
    run = measured(corpus)
    compared(tmp_path, [run])
    pages = [text_of(folder / "report.html") for folder in (run.path, tmp_path / "out")]
    files = [run.path / "findings.json", *tmp_path.glob("*/tables/*.csv")]
    figures = [words_of(run.figure(name)) for name in ("timeline", "loss-and-perplexity")]
    texts = [*pages, *(f"{f.name} {f.read_text()}" for f in files), *map(" ".join, figures)]
    assert [found[0] for text in texts for found in CLAIMS.finditer(text)] == []
    assert "The corpus loss (sample A) drops" in pages[0]
    assert all("Corpus loss (sample B)" in page for page in pages)
    assert {"sample A", "sample B"} <= set(map(str.strip, figures[1]))
    assert [row["split"] for row in table(run.path, "performance")] == ["sample B", "sample A"]
    assert set(run.metrics.query("signal == 'performance'").split) == {"train", "val"}


@pytest.mark.parametrize("corpus", ["train.npy,dev.npy", "train=ids.npy,val=dev.npy"])
def test_only_the_users_word_makes_a_file_training_data(measured, corpus):
    titles = [series.title for series in measured(corpus).findings.transitions]
    assert ("Training loss" in titles) == ("Validation loss" in titles) == ("=" in corpus)


def test_no_setting_of_training_is_listed_for_a_model_from_elsewhere(measured):
    page = (measured("ids.npy").path / "report.html").read_text()
    listed = FIELDS.keys() & re.findall(r"<tr><td>(\w+)</td>", page)
    of_run = {field.name for x in (DataConfig, RunConfig) for field in dataclasses.fields(x)}
    assert listed == of_run - {"epochs", "size", "ablation"}


@pytest.mark.parametrize("splits", [("", ""), ("train", "val")])
def test_the_split_fields_of_a_corpus_say_nothing_of_the_model(tmp_path, undrawn, splits):
    words = [f"w{number}" for number in range(20)]
    pieces = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}))
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    pieces.save(str(tmp_path / "tokenizer.json"))
    corpus = [Sentence([word] * 4, split=splits[i % 2]) for i, word in enumerate(words)]
    model = from_function(lambda scale, ids: scale * (ids[..., None] == np.arange(20)))
    saved = Trajectory([0], lambda step: {"params": np.float32(1)})
    analyse(model, subword_task(corpus, tmp_path), saved, tmp_path / "run", signals=["performance"])
    assert open_run(tmp_path / "run").findings.loss.title == "Corpus loss (sample A)"
