import gzip
import json
import subprocess
import sys

import numpy as np
import pytest
from tensorboard.summary import Writer
from tensorboardX import SummaryWriter
from transformers import TrainerState

from trace_analysis import read_logs
from trace_analysis.logs.reading import read
from trace_data import DataError


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def curves(log):
    return {
        name: dict(zip(own.steps.tolist(), own.values.tolist(), strict=True))
        for name, own in log.series.items()
    }


def by_run(*paths, **how):
    return {log.run: curves(log) for log in read(paths, **how)}


@pytest.fixture
def one(tmp_path):
    def log_of(text, name="a.csv", **how):
        (log,) = read([write(tmp_path / name, text)], **how)
        return log

    return log_of


PLAIN = {"loss": {10: 3.0, 20: 2.5, 30: 2.0}, "acc": {20: 0.5}}
SAME_LOG = {
    "sparse.csv": "step,loss,acc\n10,3,\n20,2.5,0.5\n30,2,N/A\n",
    "shared.csv": "acc,step,loss\n,10,3\n,20,2.5\n0.5,20,\n,30,2",
    "late.csv": "step,loss,acc\n10,3,\n20,2.5,\n30,2,\n20,,0.5\n",
    "pandas.csv": ",step,loss,acc\n0,10.0,3,\n1,20.0,2.5,0.5\n2,3e1,2,\n",
    "reversed.tsv": "Global Step\tloss\tacc\n30\t2\t\n20\t2.5\t0.5\n10\t3\t\n",
    "unordered.csv": "iter;loss;acc\n10;3;\n30;2;\n20;2.5;50%\n",
    "long.csv": "step,metric,value\n10,loss,3\n20,loss,2.5\n30,loss,2\n20,acc,0.5\n",
    "named.csv": "name,revision,loss,acc\na,step10,3,\nb,step20,2.5,0.5\nc,step30,2,\n",
    "wandb.csv": "_step,train/global_step,loss,acc\n0,10,3,\n1,20,2.5,\n2,20,,0.5\n3,30,2,\n",
    "footer.csv": "step,loss,acc\n10,3,\n20,2.5,0.5\n30,2,\n,2.5,0.5\n",
    "cut.csv": "step,loss,acc\n10,3,\n20,2.5,0.5\n30,2,\n40,1",
    "quoted.csv": '"step","loss","acc"\n"10","3",""\n"20","2.5","0.5"\n"30","2",""\n"40","1","0.',
    "strings.jsonl": lines(
        [
            {"steps": 30, "seed": 1},
            {"step": "10", "loss": "3.0", "acc": None, "done": False},
            {"step": 20, "loss": "tensor(2.5000, device='cuda:0')"},
            {"acc": [0.5]},
            {"step": 30, "loss": 2},
        ]
    )
    + '{"step": 40, "lo',
    "lines.json": lines({"iteration": x, "loss": y} for x, y in PLAIN["loss"].items())
    + lines([{"iteration": 20, "acc": 0.5}]),
    "lists.json": '{"step": [10, 20, 30], "loss": [3, 2.5, 2], "acc": [null, 0.5, null]}',
}


@pytest.mark.parametrize("name", SAME_LOG)
def test_one_log_in_many_forms_is_read_alike_and_as_no_resume(name, tmp_path):
    path = write(tmp_path / name, SAME_LOG[name])
    packed = tmp_path / "packed" / f"{name}.gz"
    packed.parent.mkdir()
    packed.write_bytes(gzip.compress(path.read_bytes()))
    for log in (*read([path]), *read([packed.parent])):
        assert (log.run, curves(log), log.resumes) == (path.stem, PLAIN, ())
        assert any("cut short" in x for x in log.notes) == (path.stem in "cut quoted strings")


def test_values_that_are_not_finite_stay_and_empty_cells_do_not(one):
    table = one("step,loss\n1,NaN\n2,\n3,inf\n4,-Infinity\n5,nan\n")
    records = '{"step":1,"loss":NaN}\n{"step":2}\n{"step":3,"loss":"inf"}\n'
    records += '{"step":4,"loss":-Infinity}\n{"step":5,"loss":"NaN"}\n'
    for log in (table, one(records, "a.jsonl")):
        assert log.series["loss"].steps.tolist() == [1, 3, 4, 5]
        np.testing.assert_array_equal(log.series["loss"].values, [np.nan, np.inf, -np.inf, np.nan])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,loss\n1,2\n", "'x,loss'.*--step_column"),
        ("step,iter,loss\n1,4,2\n2,8,1\n", "step or iter.*--step_column"),
        ("step;loss\n1;2,5\n2;2\n", "line 2: the comma in '2,5'.*decimal points"),
        ("step,loss\n1,2,5\n", "line 2: the row has 3 cells"),
        ("step,loss\n1,2\n2,oops\n3,1\n", "line 3: 'loss' holds numbers, but here 'oops'"),
        ("step,loss\n500,3\n1.500,2\n", "1.5, and a step is a whole number"),
        ("step,loss,loss\n1,2,3\n", "two columns are named loss"),
        ('{"step": 1, "loss": 2}\n{"step": 2, "lo\n{"step": 3, "loss": 1}\n', "line 2: not valid"),
        ('{"x": 1, "loss": 2}\n{"x": 2, "loss": 1}\n', "x, loss.*--step_column"),
        ("step,loss\n", "holds no values"),
        ("step,note\n1,hello\n", "holds no values"),
    ],
)
def test_what_is_ambiguous_or_damaged_is_refused_with_its_place(text, message, one):
    with pytest.raises(DataError, match=message):
        one(text)


def test_the_column_of_steps_can_be_named(one):
    assert curves(one("step,iter,loss\n1,4,2\n2,8,1\n", step="iter")) == {"loss": {4: 2, 8: 1}}
    assert curves(one("tokens,loss\n1e9,2\n3e9,1\n", step="tokens")) == {"loss": {1e9: 2, 3e9: 1}}


def test_a_metric_that_is_named_for_how_often_it_is_logged_is_no_step(one):
    log = one("step,loss/step,acc/epoch\n1,2,0.5\n2,1,0.75\n")
    assert curves(log) == {"loss/step": {1: 2, 2: 1}, "acc/epoch": {1: 0.5, 2: 0.75}}


def test_a_wandb_chart_gives_each_run_by_its_own_steps(tmp_path):
    names = [f"{run} - {x}" for run in ("a - 1", "b") for x in ("loss", "loss__MIN", "loss__MAX")]
    header = ",".join(["Step", *names, "b - iter"])
    logs = read([write(tmp_path / "x.csv", f"{header}\n0,3,1,9,4,1,9,50\n1,,,,2,1,9,100\n")])
    assert {x.run: curves(x) for x in logs} == {
        "a - 1": {"loss": {0: 3}},
        "b": {"loss": {50: 4, 100: 2}},
    }
    assert "wandb.log" in logs[1].notes[0]


@pytest.mark.parametrize(
    ("column", "labels", "runs"),
    [("run", "ab", "ab"), ("optimiser", "ab", "ab"), ("seed", "12", ["seed 1", "seed 2"])],
)
def test_a_long_table_gives_runs_splits_and_errors(column, labels, runs, tmp_path):
    rows = [
        f"{label},{step},{split},loss,{place + step + len(split)},{step / 8}\n"
        for place, label in enumerate(labels)
        for step in (1, 2)
        for split in ("train", "val")
    ]
    path = write(tmp_path / "x.csv", f"{column},step,split,metric,value,stderr\n" + "".join(rows))
    assert by_run(path) == {
        run: {"train/loss": {1: 6 + x, 2: 7 + x}, "val/loss": {1: 4 + x, 2: 5 + x}}
        for x, run in enumerate(runs)
    }
    frame = read_logs(str(path))
    assert list(frame) == ["run", "metric", "step", "value", "stderr"]
    assert (frame.stderr == frame.step / 8).all() and len(frame) == 8


def test_a_number_that_was_swept_tells_runs_apart_and_one_changed_at_a_resume_does_not(tmp_path):
    def table(second):
        rows = [f"0.1,{x},{x}\n" for x in range(1, 6)] + [f"0.01,{x},{-x}\n" for x in second]
        return write(tmp_path / "x.csv", "lr,step,loss\n" + "".join(rows))

    assert by_run(table(range(1, 4))) == {
        "lr 0.1": {"loss": {x: x for x in range(1, 6)}},
        "lr 0.01": {"loss": {1: -1, 2: -2, 3: -3}},
    }
    assert [log.resumes for log in read([table(range(2, 6))])] == [(2,)]
    rows = [f"{x // 4},{x},{x % 2}\n" for x in range(16)]
    assert list(by_run(write(tmp_path / "y.csv", "step,loss,right\n" + "".join(rows)))) == ["y"]


def test_a_column_of_splits_parts_a_metric_and_one_of_stages_does_not(one):
    rows = "step,event,phase,loss\n1,train,warm,4\n2,train,warm,3\n3,train,cool,2\n3,test,cool,9\n"
    assert curves(one(rows)) == {"train/loss": {1: 4, 2: 3, 3: 2}, "test/loss": {3: 9}}


@pytest.mark.parametrize("seed", range(20))
def test_random_resumes_leave_what_a_trainer_that_restores_its_history_would_hold(seed, one):
    random, logged, history, resumes, step = np.random.default_rng(seed), [], [], [], 0
    for _ in range(4):
        for _ in range(random.integers(8, 30)):
            step += 10
            new = [{"step": step, "loss": random.random(), "epoch": step / 70}]
            if step % 40 == 0:
                new.append({"step": step, "eval": {"loss": random.random()}, "epoch": step / 70})
            logged, history = logged + new, history + new
        last = history
        step -= 10 * int(random.integers(2, 12 if step > 120 else 7))
        history = [record for record in history if record["step"] <= step]
        resumes.append(step + 10)
    resumes = resumes[:-1]
    log = one(lines(logged), "a.jsonl")
    assert curves(log)["loss"] == {x["step"]: x["loss"] for x in last if "loss" in x}
    assert curves(log)["eval/loss"] == {x["step"]: x["eval"]["loss"] for x in last if "eval" in x}
    assert set(log.resumes) == {x for at, x in enumerate(resumes) if x == min(resumes[at:])}


def test_a_resume_drops_the_abandoned_stretch_from_metrics_that_never_got_back_there(one):
    log = one("step,loss,acc\n1,5,.1\n2,4,\n3,9,\n4,9,.2\n2,3,\n3,2,\n")
    assert curves(log) == {"loss": {1: 5, 2: 3, 3: 2}, "acc": {1: 0.1}}
    assert log.resumes == (2,) and "3 earlier" in log.notes[0]


def test_a_resume_in_a_table_that_is_sorted_by_metric_takes_nothing_from_another(one):
    rows = [f"{x},acc,{x}\n" for x in (1, 4)] + [f"{x},loss,1\n" for x in (1, 2, 3, 2, 3, 4)]
    assert curves(one("step,tag,value\n" + "".join(rows)))["acc"] == {1: 1, 4: 4}


@pytest.mark.parametrize(
    ("steps", "resumes"),
    [
        ([1, 2, 3, 3, 4, 5], (3,)),
        ([1, 2, 3, 4, 4], ()),
        ([x // 2 for x in range(20)], ()),
        ([*range(10, 500, 10), 15], ()),
        ([0, 1, 1000, 128, 16, 2, 2000, 256, 3000, 32, 4], ()),
    ],
)
def test_which_repeats_and_disorders_are_resumes(steps, resumes, one):
    log = one("step,loss\n" + "".join(f"{step},{x}\n" for x, step in enumerate(steps)))
    assert curves(log)["loss"] == {step: x for x, step in enumerate(steps)}
    assert log.resumes == resumes


def test_elapsed_time_that_goes_back_is_a_resume_and_the_time_of_each_step_is_not(one):
    clock = ["23:59:00", "1 day, 0:00:00", "1 day, 0:01:00", "0:01:00", "0:02:00", "0:03:00"]
    records = [{"current_steps": x, "loss": 1, "elapsed_time": y} for x, y in enumerate(clock)]
    for ordered in (records, records[::-1]):
        log = one(lines(ordered), "a.jsonl")
        assert (log.resumes, list(log.series)) == ((3,), ["loss"])
    assert one(lines({"step": x, "loss": 1, "elapsed": x % 3} for x in range(9))).resumes == ()


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("epoch,loss\n0,4\n1,3\n2,2\n3,1\n", [0, 1, 2, 3]),
        ("epoch,loss\n0.25,4\n0.5,3\n0.75,2\n1.0,1\n", [25, 50, 75, 100]),
        ("epoch,loss\n0,4\n0,3\n1,2\n1,1\n", [1, 2, 3, 4]),
        ("epoch,loss\n1,1\n1,2\n0,3\n0,4\n", [1, 2, 3, 4]),
        ("epoch,loss\n0.01,4\n0.01,3\n0.02,2\n0.03,1\n", [1, 2, 3, 4]),
        ("epoch,step,loss\n0,0,4\n0,50,3\n1,0,2\n1,50,1\n", [0, 50, 100, 150]),
        ("epoch,step,loss\n1,1,4\n1,2,3\n2,1,2\n2,2,1\n", [1, 2, 3, 4]),
    ],
)
def test_a_log_that_goes_by_epochs_loses_nothing(text, steps, one):
    log = one(text)
    assert curves(log)["loss"] == dict(zip(steps, [4, 3, 2, 1], strict=True))
    assert log.notes and not log.resumes


def save_state(folder, last, closing=()):
    history = [{"step": x, "loss": 1 / x} for x in range(10, last + 1, 10)]
    history += [{"step": x, "eval_a_loss": x, "eval_b_loss": -x} for x in (10, last)]
    history.sort(key=lambda record: record["step"])
    folder.mkdir(parents=True, exist_ok=True)
    state = TrainerState(global_step=last, log_history=[*history, *closing])
    state.save_to_json(folder / "trainer_state.json")


def board(folder, steps, suffix="", tag="loss", offset=0):
    with SummaryWriter(str(folder), filename_suffix=suffix) as writer:
        for step in steps:
            writer.add_scalar(tag, step + offset, step)
        writer.add_text("remark", "no scalar", 0)


def test_a_trainers_folder_is_one_run_that_goes_as_far_as_its_furthest_state(tmp_path):
    out = tmp_path / "tuned"
    for last in (20, 90, 100):
        save_state(out / f"checkpoint-{last}", last)
    write(out / "checkpoint-110/config.json", "{}")
    write(out / "trainer_log.jsonl", lines([{"current_steps": 10, "loss": 0.1}]))
    board(out / "runs/today", [10])
    save_state(out, 50)
    (log,) = read([tmp_path])
    assert (log.run, max(curves(log)["loss"]), len(log.notes)) == ("tuned", 100, 1)
    assert log.source == str(out)
    assert "tuned/trainer_log.jsonl, tuned/runs/today" in log.notes[0]
    assert max(by_run(out / "checkpoint-20")["tuned"]["loss"]) == 20
    summary = {"step": 120, "train_loss": 7, "train_runtime": 9, "total_flos": 1e9}
    save_state(out, 120, [summary, {"step": 120, "eval_a_loss": 10, "test_loss": 3}])
    assert by_run(out)["tuned"] == {
        "loss": {x: 1 / x for x in range(10, 121, 10)},
        "eval_a_loss": {10: 10, 120: 120},
        "eval_b_loss": {10: -10, 120: -120},
        "test_loss": {120: 3},
    }


def test_events_give_every_point_in_both_encodings_and_keras_splits_as_one_run(tmp_path):
    board(tmp_path / "keras/train", range(1200))
    writer = Writer(str(tmp_path / "keras/validation"))
    for step in (0, 600):
        writer.add_scalar("loss", step / 2, step)
    writer.close()
    board(tmp_path / "other", [1, 2])
    assert by_run(tmp_path) == {
        "keras": {"train/loss": {x: x for x in range(1200)}, "validation/loss": {0: 0, 600: 300}},
        "other": {"loss": {1: 1, 2: 2}},
    }


def test_event_files_join_in_order_of_time_and_a_cut_is_named(tmp_path):
    board(tmp_path, range(1, 7), ".z")
    board(tmp_path, range(4, 9), ".y", offset=100)
    board(tmp_path, range(9, 12), ".x", offset=200)
    board(tmp_path, [5, 11], ".w", tag="acc")
    (last,) = tmp_path.glob("*.x")
    last.write_bytes(last.read_bytes()[:-5])
    for (log,) in (read([tmp_path]), read(list(tmp_path.iterdir()))):
        assert curves(log)["loss"] == {x: x + 100 * (x > 3) + 100 * (x > 8) for x in range(1, 12)}
        assert log.resumes == (4, 9) and f"{last.name} is cut short" in log.notes[0]
    last.write_text("not events, but text")
    with pytest.raises(DataError, match="no event that can be read"):
        read([tmp_path])


def results(path, value, arguments="pretrained=org/m-7b", task="arc", shots=0):
    scores = {"alias": "7", "sample_len": 9, "acc,none": value, "acc_stderr,none": 0.25}
    scores |= {"em,strict": 1.0, "em_stderr,strict": "N/A"}
    content = {"results": {task: scores}, "n-shot": {task: shots}}
    write(path, json.dumps(content | {"config": {"model_args": arguments}}))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("160m_step{}.json", "pretrained=org/m-7b"),
        ("llama-2-7b_{}_5-shot.json", "pretrained=org/m-7b"),
        ("{}/org__m-7b/results_2025-01-02T03-04-0{}.123.json", "pretrained=org/m-7b"),
        ("r{}x.json", "pretrained=org/m-7b,revision=stage1-step{}-tokens{}B"),
        ("r{}x.json", "pretrained=base-step7,peft=/runs/m-7b/checkpoint-{}/"),
    ],
)
def test_harness_results_take_their_steps_from_names_or_arguments(name, arguments, tmp_path):
    for place, step in enumerate((0, 2, 1000)):
        results(tmp_path / name.format(step, place), step, arguments.format(step, place))
    (log,) = read([tmp_path])
    assert curves(log) == {
        "arc/acc": {0: 0, 2: 2, 1000: 1000},
        "arc/em,strict": {0: 1, 2: 1, 1000: 1},
    }
    assert (log.series["arc/acc"].errors == 0.25).all()
    assert np.isnan(log.series["arc/em,strict"].errors).all()
    assert [curves(x) for x in read(list(tmp_path.rglob("*.json")))] == [curves(log)]


def test_harness_results_join_by_task_and_part_by_model_shots_and_folder(tmp_path):
    for step in (1, 2):
        old = {"results": {"piqa": {"acc": step, "acc_stderr": 0.5}}}
        old["config"] = {"model_args": "pretrained=org/a"}
        write(tmp_path / f"piqa_step{step}.json", json.dumps(old))
        for shots in (0, 5):
            path = tmp_path / f"arc{shots}_step{step}.json"
            results(path, shots, {"pretrained": "org/a"}, shots=shots)
        results(tmp_path / f"b_step{step}.json", 7, "pretrained=org/b")
    results(tmp_path / "final.json", 9, "pretrained=org/b,revision=main")
    a, b = read([tmp_path])
    assert (a.run, b.run, curves(b)["arc/acc"]) == ("a", "b", {1: 7, 2: 7})
    assert curves(a)["piqa/acc"] == {1: 1, 2: 2} and a.series["piqa/acc"].errors[0] == 0.5
    assert curves(a)["arc (5-shot)/acc"] == {1: 5, 2: 5} and "final.json" in b.notes[0]
    for seed, step in np.ndindex(2, 2):
        results(tmp_path / f"seeds/seed{seed}/step{step}.json", seed)
    found = {run: own["arc/acc"] for run, own in by_run(tmp_path / "seeds").items()}
    assert found == {"m-7b seed0": {0: 0, 1: 0}, "m-7b seed1": {0: 1, 1: 1}}


@pytest.mark.parametrize(
    ("names", "message"),
    [(["e_1_50", "e_2_100"], "could be 1 or 50"), (["llama-2", "llama-3"], "no step is named")],
)
def test_harness_results_whose_step_is_unclear_are_refused(names, message, tmp_path):
    for name in names:
        results(tmp_path / f"{name}.json", 1, f"pretrained={name}")
    with pytest.raises(DataError, match=f"{message}.*results_step1000"):
        read([tmp_path])


def test_a_mixed_folder_gives_its_logs_distinct_names_and_names_what_it_passed_over(tmp_path):
    for name in ("a/version_0/metrics", "b/version_0/metrics", "b/version_1/metrics", "c/x"):
        write(tmp_path / f"{name}.csv", SAME_LOG["sparse.csv"])
    write(tmp_path / "c/x.jsonl", SAME_LOG["lines.json"])
    board(tmp_path / "a/version_0", [1])
    write(tmp_path / "c/empty.csv", "")
    # Read to its end, this would be refused.
    write(tmp_path / "c/data.jsonl", lines([{"steps": "think"}] * 20_000) + "\0")
    write(tmp_path / "c/vocabulary.json", '{"step": 7, "loss": 8}')
    write(tmp_path / "report/run.json", '{"format_version": 2}')
    write(tmp_path / "report/metrics.csv", SAME_LOG["sparse.csv"])
    (tmp_path / "c/loop").symlink_to(tmp_path)
    logs = read([tmp_path, tmp_path / "c/x.csv"])
    assert [x.run for x in logs] == ["a/version_0", "b/version_0", "version_1", "x.csv", "x.jsonl"]
    assert "c/data.jsonl, c/empty.csv, c/vocabulary.json" in logs[0].notes[0]
    write(tmp_path / "d/trainer_state.json", '{"log_history": [{"st')
    with pytest.raises(DataError, match=r"d/trainer_state\.json, line 1"):
        read([tmp_path])


def test_a_path_with_no_log_is_refused(tmp_path):
    for path, message in ((tmp_path, "holds no log"), (tmp_path / "x", "does not exist")):
        with pytest.raises(DataError, match=message):
            read([path])


def test_reading_imports_no_heavy_library():
    code = "import sys, trace_analysis.logs.reading; print({'jax', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_two_trainings_that_saved_to_one_folder_are_two_runs(tmp_path):
    for loss, steps in ((9, (80, 90)), (2, (10, 20))):
        for step in steps:
            history = [{"loss": loss, "step": x} for x in range(10, step + 1, 10)]
            state = write(tmp_path / f"checkpoint-{step}/trainer_state.json", "")
            TrainerState(global_step=step, log_history=history).save_to_json(state)
    write(tmp_path / "checkpoint-5/trainer_state.json", "")
    assert by_run(tmp_path) == {
        "checkpoint-90": {"loss": dict.fromkeys(range(10, 91, 10), 9)},
        "checkpoint-20": {"loss": {10: 2, 20: 2}},
    }


@pytest.mark.parametrize("step", [0, 30])
def test_lightnings_validation_of_the_best_checkpoint_is_no_point_of_the_curve(one, step):
    fit = "step,train_loss,val_loss,val_acc\n"
    fit += "9,3,,\n9,,2,0.5\n19,2,,\n19,,1,0.75\n29,1,,\n29,,4,0.25\n"
    log = one(fit + f"{step},,1,0.75\n")
    assert curves(log) == curves(one(fit)) and "after training" in log.notes[0]
    assert curves(one(fit + f"{step},,7,0.75\n"))["val_loss"][step] == 7


def test_a_label_that_holds_the_words_for_the_splits_keeps_their_losses_apart(one):
    records = [{"step": x, "event": "train_step", "loss": 1} for x in range(20)]
    log = one(lines([*records, {"step": 19, "event": "eval_end", "loss": 2}]), "a.jsonl")
    assert curves(log) == {"train_step/loss": dict.fromkeys(range(20), 1), "eval_end/loss": {19: 2}}


def test_a_loss_that_turns_to_null_while_training_goes_on_is_named(one):
    records = [{"step": x, "loss": 1 if x < 30 else None, "lr": 0.1} for x in range(90)]
    assert "loss has no value after step 29" in one(lines(records), "a.jsonl").notes[0]
    assert not one(lines(records[:31]), "a.jsonl").notes


def test_megatrons_copies_by_samples_are_not_taken_for_steps(tmp_path):
    with SummaryWriter(str(tmp_path)) as writer:
        for step in (1, 2):
            writer.add_scalar("lm loss", step, step)
            writer.add_scalar("lm loss vs samples", step, 512 * step)
    assert curves(*read([tmp_path])) == {"lm_loss": {1: 1, 2: 2}}


def test_the_folders_of_splits_and_of_add_scalars_are_one_run(tmp_path):
    with SummaryWriter(str(tmp_path / "torch")) as writer:
        writer.add_scalars("fit/Loss", {"train": 1, "val": 2}, 5)
    board(tmp_path / "torch2", [])
    for folder in (
        "flax/train",
        "flax/eval",
        "test",
        "loss_b",
        "torch2/fit_Loss_train",
        "torch2/fit_Loss_val",
    ):
        board(tmp_path / folder, [1], tag="fit/Loss" if "torch" in folder else "loss")
    assert {run: sorted(own) for run, own in by_run(tmp_path).items()} == {
        "flax": ["eval/loss", "train/loss"],
        "test": ["loss"],
        "loss_b": ["loss"],
        "torch": ["fit/Loss/train", "fit/Loss/val"],
        "torch2": ["fit/Loss/train", "fit/Loss/val"],
    }
