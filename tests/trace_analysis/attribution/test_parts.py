"""Shares, grafts and groups, against closed forms, dense float64 and transformers itself."""

import copy
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import scipy.integrate
import torch
import transformers

import trace_jax
from encoder_models import tiny_with
from helpers import linen
from torch_models import opened, save_tokenizer, tiny
from trace_analysis import Study
from trace_analysis.attribution.partition import regions_of
from trace_analysis.attribution.parts import measure_parts, save_graft
from trace_analysis.attribution.question import Question
from trace_analysis.attribution.score import score_of
from trace_analysis.attribution.undoing import smallest_group
from trace_analysis.findings.parts import parts_finding
from trace_analysis.report import paper
from trace_analysis.report.document import Document, Timeline
from trace_analysis.report.page import rendered
from trace_analysis.report.parts import section, sentence
from trace_analysis.store.explained import Explained, Subject
from trace_data import Skill, Split, skill_task
from trace_jax import TraceError, Trajectory, trees
from trace_jax.checkpoints.export import export_checkpoint


def asked(folder, model, before, after, *skills):
    """About the first skill, between steps 0 and 9."""
    subject = Subject(skills[0].name, ["skills", "loss"], [0, 9], True, examples="digest")
    study = Study(model, skill_task(skills), trees.shapes(after))
    saved = Trajectory([0, 9], {0: before, 9: after}.get)
    return Question(subject, Explained(folder, subject), study, saved, skills[0])


def by_name(finding):
    return {row.part: row for row in (*finding.rows, *finding.joined)}


def of_scores(folder, function, x, before, after, *others, **options):
    """Of a model whose output for an example is its score."""
    model = trace_jax.from_function(function, criterion=lambda score, _: -score, **options)
    skills = [
        Skill(name, Split(np.float32(own), np.zeros(len(own), int)))
        for name, own in zip(["<b>habit", "kept", "lost"], [x, *others], strict=False)
    ]
    ends = ({"params": jax.tree.map(np.asarray, end)} for end in (before, after))
    return asked(folder, model, *ends, *skills)


def linear(params, x):
    return x @ jnp.stack([params[name] for name in "abcd"])


ZEROS = dict.fromkeys("abcd", np.float32(0))
MOVED = dict(zip("abcd", np.float32([6, 3.5, 0.5, 0]), strict=True))
X = 1 + 0.3 * np.random.default_rng(0).normal(size=(400, 4))


def test_in_a_linear_model_all_three_measures_are_the_parts_own_term(tmp_path):
    kept, lost = X[:50] * [0, 0, 1, 1], X[:50] * [0, 1, -1, 0]
    question = of_scores(tmp_path, linear, X, ZEROS, MOVED, kept, lost)
    finding = measure_parts(question)
    terms = X * list(MOVED.values())
    assert [row.part for row in finding.rows] == list("abcd")
    for row, own in zip(finding.rows, terms.T, strict=True):
        share = own.sum() / terms.sum()
        assert [row.share, row.necessity, row.sufficiency] == pytest.approx([share] * 3, abs=1e-5)
        error = np.std(own - share * terms.sum(1), ddof=1) / 20 / terms.sum(1).mean()
        assert [row.necessity_error, row.sufficiency_error] == pytest.approx([error] * 2, 1e-3)
        assert error / 2.5 <= row.share_error <= 2 * error  # it has 7 degrees of freedom
    assert (finding.points, finding.converged, finding.rows[-1].moved) == (5, True, False)
    group = finding.group
    unseen = terms[score_of(question.study, question.skill, folds=2).folds[1]].sum(0)
    assert (list(group.parts), group.chosen_on, group.scored_on) == (["a", "b"], 200, 200)
    expected = np.cumsum(unseen[:3]) / unseen.sum()
    assert [point.undone for point in group.curve] == pytest.approx(expected, abs=1e-5)
    assert group.undone == pytest.approx(expected[1], abs=1e-5)
    effects = [(one.skill, one.clear, one.harmed) for one in group.side_effects]
    assert effects == [("kept", False, False), ("lost", True, True)]
    paired = [-3.5 * lost[:, 1].mean(), 3.5 * lost[:, 1].std(ddof=1) / 50**0.5]
    assert [group.side_effects[1].change, group.side_effects[1].error] == pytest.approx(
        paired, 1e-4
    )
    assert sentence(parts_finding(question.folder)) == (
        "“a” and “b” carry 95% of it, and putting their old weights back removes it (95% undone). "
        "That leaves lost worse than at either checkpoint."
    )
    unreadable = dataclasses.replace(question, trajectory=Trajectory([0, 9], {}.__getitem__))
    assert measure_parts(unreadable).rows == finding.rows
    assert measure_parts(question, examples=40).examples == 40


def test_a_change_within_its_error_has_no_shares(tmp_path):
    question = of_scores(tmp_path, linear, X - X.mean(0) + 0.005, ZEROS, MOVED)
    finding = measure_parts(question)
    assert (finding.changed, list(finding.rows), finding.group) == (False, [], None)
    assert "within its error" in sentence(finding)
    with pytest.raises(TraceError, match="no group undoes it"):
        save_graft(question, tmp_path / "graft")


def test_the_path_is_refined_where_the_score_is_steep(tmp_path):
    def steep(params, x):
        return x[:, 0] * jax.nn.sigmoid(60 * (params["a"] - 0.2)) + x[:, 0] * params["b"]

    ends = ({"a": np.float32(x), "b": np.float32(3 * x)} for x in (0, 1))
    finding = measure_parts(of_scores(tmp_path, steep, X[:1], *ends))
    assert [row.share for row in finding.rows] == pytest.approx([0.75, 0.25], abs=0.02)
    assert (finding.converged, finding.points > 5) == (True, True)
    assert (finding.rows[0].share_error, finding.group.scored_on) == (None, 0)


def test_a_jump_that_no_path_can_follow_is_told(tmp_path):
    def jumping(params, x):
        return x[:, 0] * (params["a"] > 0.3) + x[:, 0] * params["b"]

    ends = ({"a": np.float32(x), "b": np.float32(x)} for x in (0, 1))
    finding = measure_parts(of_scores(tmp_path, jumping, X[:8], *ends))
    assert (finding.converged, finding.total) == (False, pytest.approx(0.5, abs=1e-4))
    assert "shares failed: they sum to 50%" in sentence(finding)


def test_integers_and_complex_weights_have_their_shares(tmp_path):
    def mixed(params, x):
        return x[:, 0] * (params["count"] + (params["wave"] * (1 - 1j)).real.sum())

    before = {"count": np.int32(0), "wave": np.zeros(2, np.complex64)}
    after = {"count": np.int32(1), "wave": np.complex64([1 + 3j, 0])}
    finding = measure_parts(of_scores(tmp_path, mixed, X[:8], before, after))
    shares = {row.part: row.share for row in finding.rows}
    assert shares == pytest.approx({"wave": 0.8, "discrete": 0.2}, abs=1e-5)


def test_an_undoing_that_breaks_the_model_is_not_called_a_removal(tmp_path):
    def coupled(params, x):
        return x[:, 0] * (params["a"] + params["b"] - 20 * (params["a"] - params["b"]) ** 2)

    ends = ({"a": np.float32(x), "b": np.float32(x)} for x in (0, 1))
    finding = measure_parts(of_scores(tmp_path, coupled, X[:8], *ends))
    assert [row.necessity for row in finding.rows] == pytest.approx([10.5, 10.5], 1e-4)
    assert (len(finding.group.parts), finding.group.verdict) == (2, "undoes")


def test_the_search_drops_idle_parts_and_narrows_blocks_to_heads():
    worth = {"embedding": 0.02, "attention": 0.5, "mlp": 0.47, "norm": 0.01, "H0": 0.46, "H1": 0.04}
    sizes = {"embedding": 100, "attention": 8, "mlp": 16, "norm": 1, "H0": 2, "H1": 2}
    partition, heads = list(worth)[:4], {"attention": ["H0", "H1"]}
    found = smallest_group(lambda parts: sum(map(worth.get, parts)), partition, heads, sizes)
    assert found == ["H0", "mlp"]


def test_shares_with_running_statistics_are_those_of_a_dense_integral(tmp_path, float64):
    model, rng = linen(), np.random.default_rng(0)
    like = model.init(jax.random.key(0))
    before, after = (jax.tree.map(lambda x: rng.uniform(0.5, 1.5, x.shape), like) for _ in "ab")
    after["params"]["outer"]["bias"][0] += 4
    x = 3 + rng.normal(size=(24, 3))
    question = asked(tmp_path, model, before, after, Skill("a", Split(x, np.ones(24, int))))
    start, end = trees.named_leaves(before), trees.named_leaves(after)

    def score(progress):
        """In NumPy, with each module as far along the path as `progress` says."""
        at = {
            name.split("/", 1)[1]: start[name] + progress(name) * (end[name] - start[name])
            for name in start
        }
        normed = (x - at["norm/mean"]) / np.sqrt(at["norm/var"] + 1e-5)
        normed = normed * at["norm/scale"] + at["norm/bias"]
        inner = np.maximum(normed @ at["inner/kernel"] + at["inner/bias"], 0)
        logits = inner @ at["outer/kernel"] + at["outer/bias"]
        return np.mean(logits[:, 1] - np.logaddexp(*logits.T))

    change = score(lambda _: 1) - score(lambda _: 0)
    rows = by_name(measure_parts(question))
    assert set(rows) == {"norm", "inner", "outer", "batch_stats"}
    for part, row in rows.items():

        def moved(others, own, path=part if part == "batch_stats" else f"params/{part}"):
            return score(lambda name: own if name.startswith(path) else others)

        term, _ = scipy.integrate.quad(
            lambda t: (moved(t, t + 1e-5) - moved(t, t - 1e-5)) / 2e-5, 0, 1
        )
        assert row.share == pytest.approx(term / change, abs=1e-3)
        assert row.necessity == pytest.approx((moved(1, 1) - moved(1, 0)) / change, abs=1e-6)
        assert row.sufficiency == pytest.approx((moved(0, 1) - moved(0, 0)) / change, abs=1e-6)
    save_graft(question, tmp_path / "graft", ["inner+batch_stats"])
    graft = trace_jax.open_checkpoints(tmp_path / "graft", model=model).load(9)
    for name, leaf in trees.named_leaves(graft).items():
        is_old = name.startswith(("params/inner", "batch_stats"))
        np.testing.assert_array_equal(leaf, (start if is_old else end)[name])


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe", "opt", "bert"])
def test_a_partition_has_every_weight_once_and_transformers_loads_it(tmp_path, family):
    """Tied and stacked; experts and shared keys; run by transformers; a classifier."""
    if family == "bert":
        network = tiny_with("SequenceClassification", family)
    else:
        network = tiny(
            family, **{"ffn_dim": 24, "word_embed_proj_dim": 16} if family == "opt" else {}
        )
    model, variables = opened(network, tmp_path / "model")
    regions, leaves = regions_of(model.groups, variables, ()), trees.named_leaves(variables)
    counts = {name: np.zeros(leaf.shape) for name, leaf in leaves.items()}
    for region in regions.partition.values():
        for name, inside in region.mask.items():
            counts[name] += inside
    assert all((count == 1).all() for count in counts.values())
    blocks = {f"{kind}_{depth}" for kind in ("attention", "feed_forward") for depth in (0, 1)}
    assert set(regions.partition) - {"head"} == {*blocks, "embedding", "norm"}
    assert ("head" in regions.partition) != (family in ("gpt2", "opt"))
    if family == "qwen3_moe":
        assert (regions.inner["L1KV1"].within, regions.inner["L0H3"].within) == (
            "attention_1",
            "attention_0",
        )
    export_checkpoint(model, variables, 0, tmp_path / "out")
    loaded = type(network).from_pretrained(tmp_path / "out").state_dict()
    assert all(torch.equal(x, loaded[name]) for name, x in network.state_dict().items())


def habit(count, seed):
    """Any tokens, and then always 7, 8 and 9."""
    ids = np.random.default_rng(seed).integers(10, 30, (count, 8))
    ids[:, -3:] = 7, 8, 9
    return ids


def torch_score(network, ids):
    with torch.no_grad():
        logits = network(torch.tensor(ids)).logits[:, -4:-1].log_softmax(-1)
    return float(logits[:, range(3), [7, 8, 9]].mean())


def trained(network, folder):
    rows = [{"input_ids": ids, "labels": np.where(ids < 10, ids, -100)} for ids in habit(64, 0)]
    settings = {"max_steps": 30, "learning_rate": 3e-3, "save_steps": 15, "report_to": []}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **settings)
    tokenizer = save_tokenizer(folder.parent / "tokenizer")
    transformers.Trainer(
        network, arguments, transformers.default_data_collator, rows, processing_class=tokenizer
    ).train()
    return network.eval()


def about_the_habit(folder, model, before, after):
    ids = habit(48, 1)
    skill = Skill("habit", Split(ids[:, :-1], ids[:, 1:], 1.0 * (ids[:, 1:] < 10)))
    return asked(folder, model, before, after, skill)


def test_the_one_block_that_a_trainer_tuned_comes_first_among_as_much_noise(tmp_path):
    base = tiny("llama", hidden_size=64, intermediate_size=128)
    for weight in base.parameters():
        weight.data *= 0.3 if weight.ndim == 2 else 1
    network = copy.deepcopy(base).requires_grad_(False)
    network.model.layers[1].mlp.requires_grad_(True)
    trained(network, tmp_path / "run")
    pairs = zip(network.parameters(), base.parameters(), strict=True)
    norm = torch.cat([(new - old).ravel() for new, old in pairs]).norm().item()
    random, (first, second) = torch.Generator().manual_seed(0), network.model.layers
    for block in (first.self_attn, first.mlp, second.self_attn):
        noise = [torch.randn(x.shape, generator=random) for x in block.parameters()]
        for weight, own in zip(block.parameters(), noise, strict=True):
            weight.data += own * norm / torch.cat([x.ravel() for x in noise]).norm()
    (model, before), (_, after) = opened(base, tmp_path / "a"), opened(network, tmp_path / "b")
    finding = measure_parts(about_the_habit(tmp_path, model, before, after), heads=3)
    top = finding.rows[0]
    assert (top.part, top.kind, top.share > 0.8, top.necessity > 0.8) == (
        "feed_forward_1",
        "block",
        True,
        True,
    )
    assert sum(row.share for row in finding.rows if not row.within) == pytest.approx(1, abs=0.02)
    inner = [row for row in finding.rows if row.within]
    assert (len(inner), sum(row.necessity is not None for row in inner)) == (12, 3)
    ids, rows = habit(48, 1), by_name(finding)
    start, end = torch_score(base, ids), torch_score(network, ids)
    first.load_state_dict(base.model.layers[0].state_dict())
    expected = (end - torch_score(network, ids)) / (end - start)
    assert rows["layer_0"].necessity == pytest.approx(expected, abs=1e-4)
    assert sentence(finding).startswith("The feed-forward block of layer 1 carries")
    document = Document("", Timeline("step", 1, np.arange(2)), list(section(finding)))
    assert "Undoing the change in habit" in rendered(document)
    share = paper.draw(document.picture("blocks-and-heads-that-carry-habit").chart).axes[0]
    assert share.images[0].get_array()[1, 1] == top.share


def test_transformers_loads_the_graft_of_a_lora_run(tmp_path):
    base = tiny("gpt_neox").half()
    base.save_pretrained(tmp_path / "base")
    network = type(base).from_pretrained(tmp_path / "base", dtype=torch.float32)
    torch.manual_seed(0)
    network = peft.get_peft_model(network, peft.LoraConfig(r=2, target_modules="all-linear"))
    merged = trained(network, tmp_path / "run").merge_and_unload()
    model = trace_jax.from_pretrained(tmp_path / "run")
    before = trace_jax.open_checkpoints(tmp_path / "base", model=model).load(0)
    after = trace_jax.open_checkpoints(tmp_path / "run", model=model).load(30)
    question, out = about_the_habit(tmp_path, model, before, after), tmp_path / "graft"
    with pytest.raises(TraceError, match="feed_forward_0"):
        save_graft(question, out, ["feed_foward_0"])
    save_graft(question, out, ["feed_forward_0"])
    merged.gpt_neox.layers[0].mlp.load_state_dict(base.gpt_neox.layers[0].mlp.state_dict())
    loaded, ids = transformers.AutoModelForCausalLM.from_pretrained(out), habit(48, 1)
    assert loaded.dtype == torch.float32
    assert torch_score(loaded, ids) == pytest.approx(torch_score(merged, ids), abs=1e-5)
    assert transformers.AutoTokenizer.from_pretrained(out).eos_token == "</s>"
    kept = {path.name: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(TraceError, match="never written over"):
        save_graft(question, out, ["attention_0"])
    assert kept == {path.name: path.read_bytes() for path in out.iterdir()}


def test_parts_that_are_only_noise_do_not_join_the_group(tmp_path):
    """All of the change is a's. By chance, the others often make up a tenth of it on a half."""
    ones, groups = dict.fromkeys("abcd", np.float32(1)), []
    for seed in range(12):
        x = np.random.default_rng(seed).normal([1, 0, 0, 0], [0.1, 0.6, 0.6, 0.6], (48, 4))
        question = of_scores(tmp_path / str(seed), linear, x, ZEROS, ones)
        groups.append(list(measure_parts(question).group.parts))
    assert groups.count(["a"]) >= 10  # 9 in 10 do so, and 6 in 10 if luck is not allowed for


def test_a_block_is_not_narrowed_to_a_head_that_was_lucky():
    worth, sizes = {"attention": 1, "H0": 0.95}, {"attention": 8, "H0": 2}
    search = lambda x: sum(map(worth.get, x)), ["attention"], {"attention": ["H0"]}, sizes
    assert smallest_group(*search, doubt=lambda *_: 0.01) == ["H0"]
    assert smallest_group(*search, doubt=lambda *_: 0.3) == ["attention"]
