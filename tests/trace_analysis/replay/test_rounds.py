"""A pretrained model's replay: what comes first, what the time leaves out, and what is said."""

import collections
import dataclasses
import time
import types

import numpy as np
import pytest

import trace_jax
from helpers import curve, task_of
from torch_models import tiny
from trace_analysis import Cost, Signal, analyse, analysing, heartbeat
from trace_analysis.replay import clock, rounds
from trace_analysis.replay.plan import Job
from trace_analysis.signals.checking import checked_study
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.stored_run import StoredRun
from trace_data import Skill, Split
from trace_jax.checkpoints.trajectory import SavedTrajectory
from trace_jax.estimators.hessian import ProductCheck

pytestmark = [pytest.mark.usefixtures("undrawn"), pytest.mark.filterwarnings("ignore:Skipped")]
IDS = np.random.default_rng(0).integers(61, size=(400, 9))
STEPS = [1, 2, 3, 4]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    network = tiny("gpt_neox", hidden_size=8, num_attention_heads=2, num_hidden_layers=1)
    for step in STEPS:
        network.get_input_embeddings().weight.data += 0.1 * step
        network.get_output_embeddings().weight.data *= 1.5
        network.save_pretrained(folder / f"checkpoint-{step}")
    np.save(folder / "ids.npy", IDS)
    return folder


@pytest.fixture
def given(saved):
    task = task_of(IDS[:8, :-1], IDS[:8, 1:])
    return trace_jax.from_pretrained(saved), task, saved


def shown(folder):
    run = StoredRun(RunFolder(folder))
    return {name: len(run.records(name)) for name in run.keys}


@pytest.fixture
def reports(monkeypatch):
    """For each report that `analyse` or an early one writes: the results in it, and its page."""
    written, write = [], analysing.write_report

    def noting(folder):
        path = write(folder)
        written.append((shown(folder.path), path.read_text()))
        return path

    monkeypatch.setattr(analysing, "write_report", noting)
    return written


def test_a_skill_gets_a_first_look_and_then_all_its_examples_whatever_the_time(
    given, tmp_path, reports, monkeypatch
):
    model, task, saved = given
    task = dataclasses.replace(task, skills=[Skill("habit", Split(IDS[:40, :-1], IDS[:40, 1:]))])
    monkeypatch.setattr(rounds, "_LOOK_BUDGET", 1)
    monkeypatch.setattr(ProductCheck, "rounding", lambda *_: pytest.fail("it is not needed"))
    with pytest.warns(UserWarning, match=r'Skipped curvature: it would.*signals=\["curvature"\]'):
        analyse(model, task, saved, tmp_path, minutes=0)
    assert [results for results, _ in reports] == [{"skills": 4}] * 2
    assert ["skills has read only 8 examples" in page for _, page in reports] == [1, 0]
    run = StoredRun(RunFolder(tmp_path))
    assert run.array("skills", "example_loss/habit", 4).value.shape == (40,)
    assert run.index.skipped.keys() == {
        *("performance", "tokens", "heads", "weights", "dimension", "probes", "curvature")
    }
    assert "Skipped heads: it would take roughly" in reports[-1][1]


def test_a_stopped_command_keeps_its_first_look_and_goes_on_in_full(
    saved, cli, tmp_path, monkeypatch
):
    command = "run", f"--checkpoints={saved}", f"--corpus={saved}/ids.npy", f"--out={tmp_path}"
    monkeypatch.setattr(rounds, "_LOOK_BUDGET", 1)
    enqueue = Job.enqueue

    def stopping(job, step, *rest):
        if job.signal.settings.examples > 8 and step == 4:
            raise trace_jax.TraceError("stopped")
        return enqueue(job, step, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Job, "enqueue", stopping)
        assert cli(*command)[:2] == (2, f"{tmp_path}/report.html\n")
    look = curve(tmp_path)
    assert shown(tmp_path) == {"performance": 4, "tokens": 4}
    assert "first look" in StoredRun(RunFolder(tmp_path)).warnings[0]

    status, printed, said = cli("run", f"--out={tmp_path}", "--minutes=0")
    assert (status, printed, "warning" in said) == (0, f"{tmp_path}/report.html\n", False)
    assert f"`trace-jax run --out={tmp_path} --signals=weights` measures it" in said
    run = StoredRun(RunFolder(tmp_path))
    assert len(run.array("tokens", "loss", 4).value) == len(run.task.splits["val"]) > 8
    assert (list(curve(tmp_path)), curve(tmp_path) == look) == (STEPS, False)

    assert cli("run", f"--out={tmp_path}", "--signals=weights", "--minutes=0")[0] == 0
    assert shown(tmp_path)["weights"] == 4
    assert "weights" not in StoredRun(RunFolder(tmp_path)).index.skipped
    assert cli(*command, "--minutes=-1")[0] == 2


def counting(name, passes, calls, each=lambda: None, **options):
    def measure(model, variables, batch, context, key):
        calls.append(name)
        each()
        return {"one": 1}

    return Signal(name, measure, jit=False, cost=Cost(passes=passes), **options)


def test_named_signals_come_cheap_first_and_the_products_are_checked_before_their_use(
    given, tmp_path, reports, monkeypatch
):
    calls = []
    monkeypatch.setattr(ProductCheck, "rounding", lambda *_: calls.append("check") or 0.5)
    signals = [
        counting("bend", 900, calls, needs_hessian=True),
        counting("ablate", 30, calls),
        counting("cheap", 1, calls),
    ]
    with pytest.warns(UserWarning, match="away from the same in float64"):
        analyse(*given, tmp_path, signals=signals, minutes=0)
    assert list(dict.fromkeys(calls)) == ["cheap", "ablate", "check", "bend"]
    assert [len(results) for results, _ in reports] == [1, 2, 3]


def test_a_signal_is_begun_only_if_it_fits_and_is_stopped_when_the_time_is_up(
    given, tmp_path, monkeypatch
):
    now, calls, (model, task, saved) = [0.0], [], given

    def a_minute():
        now[0] += 60

    # Each of these takes a minute at a checkpoint. They declare 7 s and 2 hours.
    signals = [counting("slow", 5, calls, a_minute), counting("huge", 5000, calls, a_minute)]
    monkeypatch.setattr(analysing, "with_those_of", lambda *_: signals)
    monkeypatch.setattr(clock, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(clock, "_timed_speed", lambda *_: clock._Speed(0, 0.01))
    monkeypatch.setattr(clock, "_WORTH_TIMING", 0)
    analyse(model, task, saved, tmp_path, minutes=0.9)
    skipped = StoredRun(RunFolder(tmp_path)).index.skipped
    assert set(calls) == {"slow"}
    assert f"ran out with {4 - len(calls)} of its checkpoints to go" in skipped["slow"]
    assert "roughly 8 hours, and none of the 0.9 min" in skipped["huge"]
    analyse(model, task, saved, tmp_path, minutes=10)
    assert shown(tmp_path) == {"slow": 4}
    assert list(StoredRun(RunFolder(tmp_path)).index.skipped) == ["huge"]


@pytest.mark.parametrize("has_room", [True, False])
def test_a_revision_is_not_fetched_again_for_each_round(given, tmp_path, monkeypatch, has_room):
    (model, task, saved), fetched = given, collections.Counter()
    on_disk = trace_jax.open_checkpoints(saved, model=model)

    def fetch(step):
        fetched[step] += 1
        return on_disk.load(step)

    def total(model, variables, batch, context, key):
        return {"total": sum(x.sum() for x in trace_jax.trees.named_leaves(variables).values())}

    monkeypatch.setattr(rounds, "has_room_to_keep", lambda *_: has_room)
    hub = SavedTrajectory(STEPS, fetch, stamp=str, folder="hf://org/name", subtree="")
    signals = [Signal(f"x{n}", total, jit=False, cost=Cost(passes=n)) for n in (1, 10, 100)]
    analyse(model, task, hub, tmp_path, signals=signals)
    assert [fetched[step] for step in STEPS[:-1]] == [1, 1, 1]
    seen = [curve(tmp_path, signal=signal.name) for signal in signals]
    assert seen[0] == seen[1] == seen[2]
    assert len(set(seen[0].values())) == 4


def test_a_skills_options_are_each_checked_for_length_by_themselves(tmp_path):
    tiny("gpt2").save_pretrained(tmp_path)  # for 32 tokens
    model, ids = trace_jax.from_pretrained(tmp_path), np.ones((1, 44), int)

    def check(trunk):
        branches = np.repeat([[0, 1, 2]], [trunk, (44 - trunk) // 2, (44 - trunk) // 2], axis=1)
        skills = [Skill("pair", Split(ids, ids, branches=branches))]
        task = dataclasses.replace(task_of(IDS[:, :-1], IDS[:, 1:]), skills=skills)
        return checked_study(model, task, model.state_dict.like, [])[1]

    assert check(20) == []
    with pytest.raises(trace_jax.TraceError, match="up to 33 tokens"):
        check(22)


def test_a_forward_pass_is_timed(given):
    model, task, saved = given
    study = analysing.Study(model, task, model.state_dict.like)
    speed = clock._timed_speed(study, trace_jax.open_checkpoints(saved, model=model))
    assert 0 < speed.token < speed.checkpoint


def test_the_innermost_work_gives_signs_of_life_until_it_ends(capsys, monkeypatch):
    for name in ("_FIRST_SECONDS", "_SECONDS"):
        monkeypatch.setattr(heartbeat, name, 0.01)
    beats = []
    with heartbeat.beating(), heartbeat.doing("Waiting"):
        with heartbeat.beating(), heartbeat.showing(lambda: beats.append(1)):
            while len(beats) < 2:
                time.sleep(0.01)
        while "Waiting (" not in capsys.readouterr().err:
            time.sleep(0.01)
