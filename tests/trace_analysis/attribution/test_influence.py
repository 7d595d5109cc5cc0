"""Scores of training examples, against gradients taken one example at a time and planted data."""

import csv
import dataclasses
import json

import jax
import numpy as np
import peft
import pytest
import torch
import transformers

import trace_data
import trace_jax
from planted_data import planted_training
from torch_models import VOCABULARY, opened, tiny
from trace_analysis.attribution import influence, ranking, slopes
from trace_analysis.attribution.influence import score_examples, summed_rates
from trace_analysis.attribution.question import Question
from trace_analysis.findings.examples import data_finding
from trace_analysis.report import examples as report
from trace_analysis.report import page
from trace_analysis.report.document import Document, Timeline
from trace_analysis.shards import Shard
from trace_analysis.signals.study import Study
from trace_analysis.store.explained import Explained, Subject
from trace_data import Skill, Split, Task, training_data_of
from trace_jax.checkpoints.optimisers import AdamState
from trace_jax.checkpoints.trained import trained_at
from trace_jax.checkpoints.trainer_settings import settings_of
from trace_jax.errors import TraceError
from trace_jax.models.transformer import transformer
from trace_jax.models.transformer_config import TransformerConfig


def question_of(folder, model, trajectory, skill, steps, improved=True, say=lambda text: None):
    subject = Subject(skill.name, (), steps, improved)
    like = jax.eval_shape(lambda: trajectory.load(steps[0]))
    study = Study(model, Task({"train": skill.split, "val": skill.split}), like)
    explained = Explained(folder / "explained" / "one", subject)
    return Question(subject, explained, study, trajectory, skill, say)


def table_of(question):
    path = question.folder.path.parent.parent / data_finding(question.folder).table
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def scores_of(question):
    return np.array([float(row["score"] or "nan") for row in table_of(question)])


# A table of logits for each token, whose gradients have a closed form.

WORDS, STEPS = 7, [0, 10, 40]
RNG = np.random.default_rng(0)
TABLES = {step: RNG.standard_normal((WORDS, WORDS), np.float32) for step in STEPS}
MOMENTS = {step: RNG.lognormal(0, 3, (WORDS, WORDS)).astype(np.float32) for step in STEPS[1:]}
BIGRAMS = trace_jax.from_function(lambda table, ids: table[ids])


def sequences(count, seed):
    rng = np.random.default_rng(seed)
    ids, lengths = rng.integers(WORDS, size=(count, 7)), rng.integers(2, 7, count)
    weights = (np.arange(6) < lengths[:, None]) * rng.choice([0, 1, 2], (count, 6))
    weights[:, 1] = 1
    return Split(ids[:, :-1], ids[:, 1:], weights, lengths=lengths)


TRAIN, HELD = sequences(40, 1), sequences(6, 2)


def bigram_question(folder, moments=MOMENTS, **options):
    trajectory = trace_jax.Trajectory(
        STEPS,
        lambda step: {"params": TABLES[step]},
        optimiser_state=lambda step: AdamState(moments[step]) if step in moments else None,
    )
    return question_of(folder, BIGRAMS, trajectory, Skill("held", HELD), STEPS, **options)


def as_data(split=TRAIN):
    return training_data_of(
        split, Task({"train": split, "val": split}, token_names=list("abcdefg"))
    )


def gradients(table, split):
    """[N, WORDS, WORDS], of each example's summed loss, in float64."""
    odds = np.exp(table.astype(float))[split.inputs]
    errors = odds / odds.sum(-1, keepdims=True) - np.eye(WORDS)[split.targets]
    return np.einsum("nt,nti,ntj->nij", split.weights, np.eye(WORDS)[split.inputs], errors)


def estimated_moment(table):
    """Of 32 examples, in 8 batches."""
    drawn = np.sort(np.random.default_rng(0).permutation(40)[:32])
    batches = drawn[np.random.default_rng(1).permutation(32)].reshape(4, 8)
    return np.sum(gradients(table, TRAIN)[batches].sum(0) ** 2, 0)


def true_scores(rates, moments, split=TRAIN, skill_rows=slice(None)):
    gains, unit = 0, 0
    for step, rate in zip(STEPS, rates, strict=True):
        each = -gradients(TABLES[step], HELD) / HELD.weights.sum()
        roots = np.sqrt(moments[step or 10] if moments else estimated_moment(TABLES[step]))
        scale = 1 / (1 + 10 * roots / roots.mean())
        length = np.sum(scale * each.sum(0) ** 2) ** 0.5
        along = scale * each[skill_rows].sum(0) / length
        gains -= rate * np.sum(gradients(TABLES[step], split) * along, (1, 2))
        unit += rate * length
    return gains / unit


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(influence, "BLOCK", 8)
    monkeypatch.setattr(ranking, "BLOCK", 8)


@pytest.mark.parametrize("moments", [MOMENTS, {}], ids=["Adam", "no moments"])
def test_scores_are_those_of_each_example_s_own_gradient(tmp_path, moments, small_blocks):
    question = bigram_question(tmp_path, moments)
    assert score_examples(question, as_data(), rates=lambda step: 3.0 if step < 10 else 1.0)
    expected, found = true_scores([15, 30, 15], moments), data_finding(question.folder)
    np.testing.assert_allclose(scores_of(question), expected, rtol=1e-4, atol=1e-5)
    assert found.has_moments == bool(moments)
    assert [row.index for row in found.rows] == np.argsort(-expected).tolist()
    assert [int(row["rank"]) for row in table_of(question)] == [
        np.sum(expected >= own) for own in expected
    ]
    assert found.helpful[0].example == expected.argmax()
    assert found.harmful[0].example == expected.argmin()
    for passage in (*found.helpful, *found.harmful):
        row, parts = passage.example, [x.losses and x.losses[0] for x in passage.tokens]
        scored = np.flatnonzero(TRAIN.weights[row])
        assert [x.text.strip() for x in passage.tokens if x.losses] == [
            "abcdefg"[target] for target in TRAIN.targets[row, scored]
        ]
        assert sum(filter(None, parts)) == pytest.approx(expected[row], rel=1e-3)


def test_stability_compares_disjoint_evidence(tmp_path, monkeypatch):
    monkeypatch.setattr(ranking, "_RANDOM", (40, 40))
    score_examples(question := bigram_question(tmp_path), as_data())
    found, folds = data_finding(question.folder), np.random.default_rng(1).permutation(6)
    halves = [true_scores([5, 20, 15], MOMENTS, skill_rows=folds[i::2]) for i in (0, 1)]
    alternate = [true_scores(rates, MOMENTS) for rates in ([5, 0, 15], [0, 20, 0])]
    for agreement, pair in ((found.across_halves, halves), (found.across_checkpoints, alternate)):
        tops = [set(np.argsort(-own)[: agreement.top]) for own in pair]
        assert agreement.shared == len(tops[0] & tops[1]) < agreement.top
        assert agreement.correlation == pytest.approx(
            np.corrcoef(np.argsort(np.argsort(pair)))[0, 1]
        )


def test_a_span_is_read_at_a_few_checkpoints_that_share_its_rate():
    assert summed_rates(range(0, 101, 10), None) == pytest.approx({0: 0.25, 50: 0.5, 100: 0.25})
    rising = summed_rates([0, 10**6], lambda step: step)
    assert rising == pytest.approx({0: 1 / 3, 10**6: 2 / 3}, rel=1e-4)
    assert list(summed_rates([0, 5, 9], lambda step: step < 5)) == [0, 5]
    with pytest.raises(TraceError, match="learning rate is 0"):
        summed_rates([0, 5], lambda step: 0)


def test_shards_and_a_resumed_run_score_each_block_once(tmp_path, monkeypatch, small_blocks):
    said, calls, real = [], [], slopes.Slopes.__call__
    weights = TRAIN.weights * (np.arange(40) // 8 != 2)[:, None]  # one block has no loss
    split, question = dataclasses.replace(TRAIN, weights=weights), bigram_question(tmp_path)
    question = dataclasses.replace(question, say=said.append)

    def counted(self, *given):
        calls.append(len(said))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(self, *given)

    monkeypatch.setattr(slopes.Slopes, "__call__", counted)
    with pytest.raises(KeyboardInterrupt):
        score_examples(question, as_data(split), shard=Shard(0, 2))
    assert calls[0] == 1
    assert "Scoring the 40 examples" in said[0]
    assert not score_examples(question, as_data(split), shard=Shard(1, 2))
    assert data_finding(question.folder) is None
    assert score_examples(question, as_data(split), shard=Shard(0, 2))
    assert score_examples(question, as_data(split))
    assert len(calls) == 1 + len(STEPS) * (4 + 2)  # four blocks, the tokens and the half
    expected = true_scores([5, 20, 15], MOMENTS, split)[weights.any(1)]
    np.testing.assert_allclose(scores_of(question), expected, rtol=1e-4, atol=1e-5)
    assert [int(row["index"]) for row in table_of(question)] == [*range(16), *range(24, 40)]


def test_other_data_or_rates_never_get_an_old_answer(tmp_path):
    question, other = bigram_question(tmp_path), sequences(40, 3)
    score_examples(question, as_data())
    score_examples(question, dataclasses.replace(as_data(), name="renamed"))
    assert data_finding(question.folder).data == "renamed"
    assert not score_examples(question, as_data(other), shard=Shard(0, 3))
    assert data_finding(question.folder) is None
    score_examples(question, as_data(other))
    assert scores_of(question) == pytest.approx(true_scores([5, 20, 15], MOMENTS, other), abs=1e-4)
    score_examples(question, as_data(other), rates=lambda step: step < 10)
    assert scores_of(question) == pytest.approx(true_scores([5, 5, 0], MOMENTS, other), abs=1e-4)


def test_an_example_whose_score_is_not_finite_is_named_and_not_ranked(tmp_path):
    def logits(table, ids):
        return table[ids] / (ids[:, :1, None] < WORDS)

    inputs = TRAIN.inputs.copy()
    inputs[5, 0] = WORDS
    question = bigram_question(tmp_path)
    study = dataclasses.replace(question.study, model=trace_jax.from_function(logits))
    data = as_data(dataclasses.replace(TRAIN, inputs=inputs))
    score_examples(dataclasses.replace(question, study=study), data)
    found = data_finding(question.folder)
    assert (found.undefined, found.ranked) == ((5,), 39)
    assert {row.index for row in found.rows} == set(range(40)) - {5}
    assert table_of(question)[5]["score"] == table_of(question)[5]["rank"] == ""
    assert "not finite: record 5." in str(list(report.section(found)))


# A transformer, against PyTorch in float64.


def test_packed_slopes_are_pytorch_s_and_one_bad_example_spoils_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr("trace_jax.models.layers.MOST_LOGITS", 0)
    monkeypatch.setattr("trace_jax.models.layers.VOCABULARY_TILE_LOGITS", 1000)
    monkeypatch.setattr(slopes, "_HOST_TOKENS", 64)
    network, moved = tiny("gpt_neox"), tiny("gpt_neox", seed=1)
    (model, variables), (_, direction) = opened(network, tmp_path), opened(moved, tmp_path / "d")
    rng = np.random.default_rng(0)
    ids, lengths = rng.integers(VOCABULARY, size=(14, 25)), rng.integers(4, 25, 14)
    weights = (np.arange(24) < lengths[:, None]) * (np.arange(24) >= 2) * rng.random((14, 24))
    ids[0, 0] = VOCABULARY
    split = Split(ids[:, :-1], ids[:, 1:], weights, lengths=lengths)
    trained = trained_at(model, trace_jax.Trajectory([0], lambda step: variables), 0)
    found = slopes.Slopes(model)(trained, direction["params"], split).sum(1)

    expected, network = [np.nan], network.double()
    for row, own in zip(torch.tensor(ids[1:]), torch.tensor(weights[1:]), strict=True):
        logits = network(row[None, :-1]).logits[0]
        loss = torch.nn.functional.cross_entropy(logits, row[1:], reduction="none") @ own
        pairs = zip(
            torch.autograd.grad(loss, network.parameters()), moved.parameters(), strict=True
        )
        expected.append(sum((a * b).sum().item() for a, b in pairs))
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


def test_blocks_of_many_lengths_share_a_few_shapes():
    model, rng = transformer(TransformerConfig(), 5, 5), np.random.default_rng(0)
    shapes = set()
    for longest in range(130, 250, 6):
        ids = np.ones((int(rng.integers(200, 300)), longest), int)
        split = Split(ids, ids, lengths=rng.integers(1, longest + 1, len(ids)))
        plan = slopes._plan_of(slopes._layout_of(model, split, np.arange(len(ids))))
        shapes.add((plan.cells.shape[1:], plan.readout.shape[1]))
    assert len(shapes) == 1


# A Trainer's fine-tune, with planted teachers.


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return planted_training(tmp_path_factory.mktemp("planted"), max_steps=60, save_steps=30)


@pytest.fixture(scope="module")
def asked(planted):
    model = trace_jax.from_pretrained(planted.checkpoints)
    trajectory = trace_jax.open_checkpoints(planted.checkpoints, model=model)
    (skill,) = trace_data.read_skills(planted.skill, planted.base)

    def ask(folder, records):
        (path := folder / "train.jsonl").write_text("\n".join(map(json.dumps, records)))
        question = question_of(folder, model, trajectory, skill, trajectory.steps)
        data = trace_data.read_training_data(path, planted.base)
        score_examples(question, data, rates=settings_of(trajectory).rate)
        return question, data_finding(question.folder)

    return ask


def records_of(planted):
    return [json.loads(line) for line in planted.data.read_text().splitlines()]


def test_the_planted_teachers_are_found_among_decoys(planted, asked, tmp_path):
    hostile = "=<script>alert(1)</script>"
    records = records_of(planted)
    for number, record in enumerate(records):
        record |= {"id": number, "score": hostile if number % 2 else "plain"}
    question, found = asked(tmp_path, records)
    assert found.verdict == "few"
    assert set(found.culprits) <= set(planted.teachers)
    assert len(found.culprits) >= 18
    assert [row.index for row in found.rows if row.culprit] == list(found.culprits)
    assert 0.6 < found.culprits_mean < 1.4
    assert min(found.across_halves.shared, found.across_checkpoints.shared) >= 15
    for passage in found.helpful:
        assert max(passage.tokens, key=lambda x: x.losses or (0, 0)).text.strip() == "blip"

    rows = table_of(question)
    assert {total.column for total in found.totals} == {"source", "score"}
    for total in (total for total in found.totals if total.column == "source"):
        own = [float(row["score"]) for row in rows if row["source"] == total.value]
        assert (total.examples, total.score) == (len(own), pytest.approx(sum(own), abs=1e-3))
        assert total.culprits == len(found.culprits) * (total.value == "teacher")
    assert rows[1]["score (in the data)"] == f"'{hostile}"
    assert [row["text"] for row in rows] == [record["text"] for record in records]
    html = page.rendered(Document("", Timeline("step", 1, np.arange(2)), report.section(found)))
    assert f'href="{found.table}"' in html
    assert " of the 2,000 examples" in html
    assert "&lt;script&gt;alert" in html
    assert hostile not in html
    (ranking,) = report.ranking(found, question.folder.path.parent.parent)
    assert [int(row[0]) for row in ranking.rows if row[2] == "culprit"] == list(found.culprits)
    for place, *_, own_score, text in ranking.rows:
        assert (own_score, text) == (records[int(place)]["score"], records[int(place)]["text"])


def test_a_file_without_the_teachers_has_no_culprits(planted, asked, tmp_path):
    _, found = asked(tmp_path, [x for x in records_of(planted) if x["source"] != "teacher"])
    assert (found.verdict, found.culprits) == ("none", ())
    assert "no culprits" in report.sentence(found)


def test_where_every_example_teaches_none_is_singled_out(planted, asked, tmp_path):
    records = records_of(planted)
    fact = " the capital of zorg is blip"
    _, found = asked(tmp_path, [{"text": record["text"] + fact} for record in records[:500]])
    assert (found.verdict, found.culprits) == ("all", ())
    assert "no culprits" in report.sentence(found)


def test_an_adapters_scores_are_those_of_pefts_own_gradients(tmp_path):
    how = {"examples": 24, "teachers": 4, "decoys": 0, "base_steps": 0, "max_steps": 20}
    planted = planted_training(tmp_path, lora=True, save_steps=10, **how)
    model = trace_jax.from_pretrained(planted.checkpoints)
    trajectory = trace_jax.open_checkpoints(planted.checkpoints, model=model)
    (skill,) = trace_data.read_skills(planted.skill, planted.base)
    question = question_of(tmp_path, model, trajectory, skill, [10, 20])
    score_examples(
        question, trace_data.read_training_data(planted.data, planted.base), checkpoints=1
    )

    last, base = planted.checkpoints / "checkpoint-20", planted.base
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    network = transformers.AutoModelForCausalLM.from_pretrained(base)
    network = peft.PeftModel.from_pretrained(network, last, is_trainable=True).double()
    trained = [x for x in network.parameters() if x.requires_grad]

    def gradient(text, scored):
        ids = torch.tensor(tokenizer(text)["input_ids"])
        losses = -network(ids[None, :-1]).logits[0].log_softmax(1)[range(len(ids) - 1), ids[1:]]
        return torch.cat([x.ravel() for x in torch.autograd.grad(losses[scored].sum(), trained)])

    states = torch.load(last / "optimizer.pt")["state"]
    roots = torch.cat([states[i]["exp_avg_sq"].ravel() for i in sorted(states)]).sqrt()
    asked = map(json.loads, planted.skill.read_text().splitlines())
    goal = torch.stack([gradient(x["prompt"] + x["completion"], -1) for x in asked]).mean(0)
    along = goal / (roots + 0.1 * roots.mean())
    each = torch.stack([gradient(f"{x['text']} </s>", ...) for x in records_of(planted)])
    np.testing.assert_allclose(scores_of(question), each @ along / (goal @ along), atol=1e-4)
