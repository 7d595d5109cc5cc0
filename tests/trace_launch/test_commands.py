import json
import re
import shutil

import numpy as np
import pytest

from helpers import TINY, digests, findings, read_rows, value
from trace_analysis.store.folder import RunFolder
from trace_jax import trees
from trace_jax.checkpoints.read import read_tree, stamp

STAGE = "performance/loss<=4"
RUN = ["run", *TINY, "--steps=60", "--signals=performance"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    from trace_launch.cli import execute

    folder = tmp_path_factory.mktemp("runs") / "mon été"
    assert execute([*RUN, f"--out={folder}"]) == 0
    return folder


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "moved")


def test_a_run_has_its_documented_files_and_learns(original):
    assert (
        (original / "metrics.csv")
        .read_text()
        .startswith("step,signal,metric,split,layer,label,value,stderr,note\n")
    )
    losses = [float(row["value"]) for row in read_rows(original, metric="loss", split="val")]
    assert len(losses) == 7
    assert losses[-1] < losses[0] / 1.5
    page = (original / "report.html").read_text()
    drawn = {path.stem for path in original.glob("figures/*.pdf")}
    assert set(re.findall('<figure id="figure-([^"]*)"', page)) == drawn > {"phases", "timeline"}


def test_a_repeated_run_computes_nothing_and_an_extended_one_equals_a_longer_one(
    cli, run, tmp_path
):
    before = stamp(run / "checkpoints"), stamp(run / "results")
    assert cli(*RUN, f"--out={run}")[0] == 0
    assert (
        stamp(run / "checkpoints"),
        stamp(run / "results"),
    ) == before
    assert cli("train", "--steps=80", f"--out={run}")[0] == 0
    assert cli("train", *TINY, "--steps=80", f"--out={tmp_path / 'long'}")[0] == 0
    assert digests(run / "checkpoints") == digests(tmp_path / "long" / "checkpoints")


def test_other_settings_are_refused_with_the_difference(cli, run):
    before = stamp(run)
    for flag, difference in (
        ("--seed=1", "seed is 0 there and 1 here"),
        ("--steps=50", "steps is 60 there and 50 here"),
    ):
        status, _, message = cli(*RUN, flag, f"--out={run}")
        assert (status, difference in message) == (2, True)
    assert stamp(run) == before


def test_a_cosine_is_not_stretched(cli, tmp_path):
    command = ["train", *TINY, "--schedule=cosine", f"--out={tmp_path}"]
    assert cli(*command, "--steps=15")[0] == 0
    assert "--decay_steps=10" in cli(*command, "--steps=20")[2]
    assert cli(*command, "--steps=20", "--decay_steps=10")[0] == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["rnu"], "Did you mean 'run'"),
        (["run", "--stesp=4"], "Did you mean '--steps'"),
        (["run", "--preset=quik"], "Did you mean 'quick'"),
        (["run", "--signals=curvture"], "Did you mean 'curvature'"),
        (["run", *TINY, "--set=curvature.k=0"], "k is 0"),
        (["run", *TINY, "--set=curvture.k=2"], "Did you mean 'curvature'"),
        (["run", "--steps=many"], "give a whole number"),
        (["run", "--steps=0"], "at least 1"),
        (["run", "--heads=5"], "multiple of heads"),
        (["run", "--learning_rate=nan"], "finite"),
        (["run", "--corpus=absent.txt"], "absent.txt: No such file"),
        (["run", "--task=absent:task"], "No module named 'absent'"),
        (["run", *TINY, "--stop_early"], "needs stages"),
        (["run", *TINY, "--stages=performance/los<=1"], "Did you mean 'performance/loss'"),
        (["run", "--stages=loss"], "must read signal/metric"),
        (["run", "--optimiser=adamm"], "Did you mean 'adam"),
        (["run", "--optimiser=sgd", "--beta_2=0.95"], "does not read beta_2"),
        (["run", *TINY, "--optimiser=optax:identity"], "would ignore --learning_rate"),
        (["run", *TINY, "--stages=performance/loss/tran<=1"], "'performance/loss/train'"),
        (["sweep", "--sizes=small,huge"], "Unknown size 'huge'"),
    ],
)
def test_mistakes_get_one_message_before_any_work(cli, tmp_path, words, message):
    status, output, errors = cli(*words, f"--out={tmp_path / 'new'}")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert message in errors
    assert not (tmp_path / "new").exists()


def test_help_gives_each_signals_cost_and_settings(cli):
    status, output, _ = cli("replay", "--help")
    assert status == 0
    assert re.search(r"^  density .* 384 Hessian", output, re.MULTILINE)
    assert re.search(r"^  paper_probes.epochs=30 +Passes", output, re.MULTILINE)


def test_a_folder_of_other_files_is_left_alone(cli, tmp_path):
    (tmp_path / "metrics.csv").write_text("mine")
    assert "is not empty" in cli(*RUN, f"--out={tmp_path}")[2]
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.csv"]


def test_a_second_writer_is_refused_and_readers_are_not(cli, run):
    with RunFolder(run).training():
        assert "Another process is writing" in cli(*RUN, f"--out={run}")[2]
        assert cli("replay", run, "--signals=performance")[0] == cli("report", run)[0] == 0


def test_damage_is_named_and_the_rest_is_replayed(cli, run):
    shutil.rmtree(run / "results")
    largest = max(
        (
            p
            for p in (run / "checkpoints" / "10").rglob("*")
            if p.is_file() and p.parent.name == "d"
        ),
        key=lambda p: p.stat().st_size,
    )
    largest.write_bytes(largest.read_bytes()[:100])
    shutil.rmtree(run / "checkpoints" / "30")
    shutil.rmtree(run / "checkpoints" / "20")
    shutil.copytree(run / "checkpoints" / "40", run / "checkpoints" / "20")
    status, _, messages = cli(*RUN, f"--out={run}")
    assert status == 3
    assert "Steps 20 and 40 hold the same weights" in messages
    assert [row["step"] for row in read_rows(run, metric="loss", split="val")] == [
        "0",
        "20",
        "40",
        "50",
        "60",
    ]
    for text in (messages, (run / "report.html").read_text()):
        assert "checkpoints/10 cannot be read" in text
        assert "checkpoints/30 cannot be read: it is missing" in text


def test_a_torn_result_is_measured_again(cli, run, original):
    (log,) = run.glob("results/performance/*.jsonl")
    log.write_bytes(log.read_bytes()[:-50])
    assert cli("replay", run, "--signals=performance")[0] == 0
    assert read_rows(run) == read_rows(original)


def test_divergence_names_the_step_and_keeps_the_last_good_state(cli, tmp_path):
    status, _, message = cli(
        "train", *TINY, "--steps=60", "--learning_rate=1", "--weight_decay=4", f"--out={tmp_path}"
    )
    step, kept = (
        int(re.search(r"finite at step (\d+)", message)[1]),
        max(digests(tmp_path / "states")),
    )
    assert status == 1
    assert 0 <= step - kept <= 10 <= kept
    leaves = trees.named_leaves(read_tree(tmp_path / "states" / str(kept))).values()
    assert np.isfinite(np.concatenate([np.ravel(leaf) for leaf in leaves])).all()


def test_a_newer_format_and_code_named_by_a_folder_are_refused(cli, run):
    manifest = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(manifest | {"format_version": 99}))
    assert "Upgrade trace-jax" in cli("report", run)[2]
    manifest["config"]["model"] = "this:s"
    (run / "run.json").write_text(json.dumps(manifest))
    assert "give that flag again" in cli("replay", run)[2]


def assert_changes_nothing(run, name):
    """The fork is its twin to the bit. The run had another program, so it may round otherwise."""
    fork = run / "forks" / name
    twin = run / "forks" / "twins" / json.loads((fork / "run.json").read_text())["twin"]
    assert digests(fork / "states") == digests(twin / "states")
    (state,) = (fork / "states").iterdir()
    ours, control = (trees.named_leaves(read_tree(x / "states" / state.name)) for x in (fork, run))
    assert ours.keys() >= {name for name in control if name.startswith("variables")}
    for name, leaf in ours.items():
        # A key's bias has no gradient but rounding, which these optimisers scale up to a full step.
        if not name.endswith("qkv/bias"):
            np.testing.assert_allclose(leaf, control[name], atol=2e-5, err_msg=name)


def test_freezing(cli, run, monkeypatch):
    for step in (10, 20):
        shutil.rmtree(run / "states" / str(step))
    command = ["freeze", run, f"--stages={STAGE}", "--at=0,10", "--frozen=none,head"]
    command += ["--replicates=1"]
    assert cli(*command)[0] == 0
    end = json.loads((run / "forks" / "none@10" / "progress.json").read_text())["step"]
    assert end < 60
    assert_changes_nothing(run, "none@10")
    stored = trees.named_leaves(read_tree(next((run / "forks" / "head@0" / "states").iterdir())))
    assert "variables/params/embedding" in stored
    assert not any("/head/" in name for name in stored)
    delays = {
        (f["layer"], f["step"]): f["stages"][STAGE] for f in findings(run)["plasticity"]["forks"]
    }
    assert delays["none", 0] == delays["none", 10] == {"delay": 0, "censored": False}
    assert delays["head", 0]["censored"]
    assert (run / "figures" / "plasticity-windows.pdf").exists()
    assert "Did you mean 'layer_0'" in cli(*command, "--frozen=layer0")[2]


def test_a_fork_resumes_to_the_same_end(cli, run, tmp_path):
    command = [f"--stages={STAGE}", "--at=0", "--frozen=head", "--replicates=1"]
    other = shutil.copytree(run, tmp_path / "other")
    assert cli("freeze", run, *command, "--max_delay=1")[0] == 0
    assert max(digests(run / "forks" / "head@0" / "states")) < 60
    assert cli("freeze", run, *command)[0] == cli("freeze", other, *command)[0] == 0
    assert digests(run / "forks" / "head@0" / "states") == digests(
        other / "forks" / "head@0" / "states"
    )


def test_a_sweep_goes_past_a_failure_skips_what_is_finished_and_compares(cli, tmp_path):
    (tmp_path / "no_ffn-seed1").mkdir()
    (tmp_path / "no_ffn-seed1" / "in the way").touch()
    command = [
        "sweep",
        *TINY,
        "--steps=10",
        "--ablations=no_ffn,none",
        "--seeds=0,1",
        "--together=2",
        "--signals=curvature,dimension",
        "--set=curvature.k=2,curvature.examples=4",
        f"--out={tmp_path}",
    ]
    status, _, messages = cli(*command)
    assert (status, "failed: no_ffn-seed1" in messages) == (1, True)
    assert {name: group["runs"] for name, group in findings(tmp_path)["groups"].items()} == {
        "ablation none": 2,
        "ablation no_ffn": 1,
    }
    assert read_rows(tmp_path / "none-seed0") != read_rows(tmp_path / "none-seed1")
    assert (tmp_path / "figures" / "curvature-and-dimension.pdf").exists()
    before = stamp(tmp_path / "none-seed0")
    assert "already finished" in cli(*command)[2]
    assert stamp(tmp_path / "none-seed0") == before


def test_generated_episodes_are_inspected_and_learned_in_stages(cli, tmp_path):
    assert cli("generate", "--preset=alchemy-withheld", f"--out={tmp_path}")[0] == 0
    facts = json.loads(cli("inspect", tmp_path / "val.json")[1])
    assert (
        facts.items()
        >= {"episodes": 154, "task": "withheld", "support_hops": 1, "query_hops": 1}.items()
    )
    assert (
        "holds other data"
        in cli("generate", "--preset=alchemy-withheld", "--seed=1", f"--out={tmp_path}")[2]
    )
    status, _, _ = cli(
        "run",
        "--preset=alchemy-quick",
        f"--episodes={tmp_path / 'train.json'},{tmp_path / 'val.json'}",
        "--encoding=transitions",
        "--layers=2",
        "--learning_rate=3e-3",
        "--early_checkpoints=0",
        "--signals=events,probes",
        f"--out={tmp_path / 'run'}",
        "--epochs=25",
    )
    stages = findings(tmp_path / "run")["stages"]
    assert (status, list(stages)) == (0, ["A", "B|A", "C|AB"])
    assert max(digests(tmp_path / "run" / "checkpoints")) == max(stages.values()) + 2 * 346
    probe = read_rows(tmp_path / "run", metric="answer_corner/accuracy", layer="layer_1")[-1]
    assert float(probe["value"]) > 1 / 8 + 4 * float(probe["stderr"])


def test_a_plain_corpus_skips_the_probes_with_a_reason(cli, tmp_path):
    assert cli("generate", "--sentences=50", f"--out={tmp_path}")[0] == 0
    records = [json.loads(line) for line in (tmp_path / "corpus.jsonl").read_text().splitlines()]
    assert set(records[0]) >= {
        "tokens",
        "pos",
        "roles",
        "tiers",
        "logprobs",
        "frame",
        "complexity",
        "split",
    }
    facts = json.loads(cli("inspect", tmp_path / "corpus.jsonl")[1])
    assert (
        facts["words"]
        == sum(len(r["tokens"]) for r in records)
        == sum(facts["labels"]["pos"].values())
    )
    (tmp_path / "plain.txt").write_text("\n".join(" ".join(r["tokens"]) for r in records))
    command = [
        "run",
        *TINY,
        "--steps=2",
        f"--corpus={tmp_path / 'plain.txt'}",
        "--signals=probes",
        f"--out={tmp_path / 'run'}",
    ]
    assert "--objective=next_token" in cli(*command)[2]
    status, _, messages = cli(*command, "--objective=next_token")
    assert (status, "Skipped probes: the data has no word labels" in messages) == (0, True)


def test_sharpness_uses_the_runs_own_betas(cli, tmp_path, undrawn):
    command = ["run", *TINY, "--steps=10", "--signals=sharpness", "--set=sharpness.examples=2"]
    assert cli(*command, "--beta_1=0.5", "--beta_2=0.95", f"--out={tmp_path}")[0] == 0
    assert value(tmp_path, step="10", metric="threshold") == pytest.approx(3 / (0.5 * 0.02))
    right = value(tmp_path, step="10", metric="preconditioned")
    assert cli("replay", tmp_path, "--set=sharpness.beta_2=0.999")[0] == 0
    corrections = (1 - 0.95**10) / (1 - 0.999**10)
    assert right / value(tmp_path, step="10", metric="preconditioned") == pytest.approx(
        corrections**0.5, rel=0.02
    )


@pytest.mark.parametrize("optimiser", ["muon", "optax:lion"])
def test_another_optimiser_resumes_and_freezes(cli, tmp_path, optimiser, undrawn):
    command = ["train", *TINY, f"--optimiser={optimiser}", "--stages=performance/loss<=5.3"]
    for out, steps in (("resumed", 20), ("resumed", 40), ("whole", 40)):
        assert cli(*command, f"--steps={steps}", f"--out={tmp_path / out}")[0] == 0
    run = tmp_path / "resumed"
    assert digests(run / "states") == digests(tmp_path / "whole" / "states")
    study = "--at=5", "--frozen=none", "--replicates=1"
    assert cli("freeze", run, f"--optimiser={optimiser}", *study)[0] == 0
    assert_changes_nothing(run, "none@5")
