"""An encoder's skills, from their files to each signal's results."""

import json

import numpy as np
import pytest
import torch

from encoder_models import save_word_pieces, tiny_with
from helpers import measured
from torch_models import opened
from trace_data import Task
from trace_data.skill_reading import read_skills

PAIRS = [("the dog barks", "the dog bark"), ("a cat sleeps", "cat a sleeps and"), ("dogs", "a")]


def results(network, records, folder):
    model, variables = opened(network, folder)
    (folder / "s.jsonl").write_text("\n".join(map(json.dumps, records)))
    profile = model.profile
    (skill,) = read_skills(
        folder / "s.jsonl", folder, objective=profile.objective, classes=profile.classes
    )
    split, _ = skill.right_answers()
    task = Task({"train": split, "val": split}, skills=[skill])
    rows, caveats = measured(model, task, variables, "skills", "performance")
    assert not caveats
    return {name: row.value for name, row in rows.items()}


@torch.no_grad()
def test_a_masked_models_margin_is_of_pseudo_log_likelihoods(tmp_path):
    network, tokenizer = tiny_with("MaskedLM", "bert"), save_word_pieces(tmp_path)

    def scores(text):
        ids = torch.tensor(tokenizer(text).input_ids)
        for place in range(1, len(ids) - 1):
            masked = ids.index_fill(0, torch.tensor(place), tokenizer.mask_token_id)
            yield network(masked[None]).logits[0, place].log_softmax(0)[ids[place]].item()

    records = [{"sentence_good": good, "sentence_bad": bad} for good, bad in PAIRS]
    found = results(network, records, tmp_path)
    margins = [sum(scores(good)) - sum(scores(bad)) for good, bad in PAIRS]
    loss = -np.mean([score for good, _ in PAIRS for score in scores(good)])
    assert found["skills/margin/s"] == pytest.approx(np.mean(margins), abs=1e-4)
    assert found["performance/loss/val"] == pytest.approx(loss, abs=1e-4)


@torch.no_grad()
def test_a_classifiers_loss_is_that_of_transformers_on_pairs_of_texts(tmp_path):
    network = tiny_with("SequenceClassification", "bert", num_labels=3)
    inputs = save_word_pieces(tmp_path)(
        *map(list, zip(*PAIRS, strict=True)), padding=True, return_tensors="pt"
    )
    records = [{"premise": a, "hypothesis": b, "label": i} for i, (a, b) in enumerate(PAIRS)]
    found, loss = (
        results(network, records, tmp_path),
        network(**inputs, labels=torch.arange(3)).loss,
    )
    assert found["skills/loss/s"] == pytest.approx(loss.item(), abs=1e-4)
    assert found["performance/loss/val"] == pytest.approx(loss.item(), abs=1e-4)
