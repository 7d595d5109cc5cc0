"""Forks of a Trainer's fine-tune in whose data it is known which examples teach a fact."""

import dataclasses
import functools
import shutil
import types

import pytest

from planted_data import planted_training
from trace_analysis.attribution.question import Question
from trace_analysis.findings.confirmation import confirmation_of
from trace_analysis.findings.summary import summarise
from trace_analysis.report import confirmation as words
from trace_analysis.store.explained import Subject, begin
from trace_analysis.store.folder import RunFolder
from trace_analysis.store.stored_run import StoredRun
from trace_analysis.store.trials import TrialFolder
from trace_data import read_training_data
from trace_experiments import confirmation, training
from trace_experiments.forks import run_forks
from trace_experiments.spec import Explaining, Forking
from trace_jax import TraceError
from trace_launch.planning import Request, plan

pytestmark = pytest.mark.usefixtures("undrawn")
SMALL_LORA = {"lora": True, "examples": 200, "max_steps": 32, "save_steps": 4}
SMALL_LORA |= {"per_device_train_batch_size": 16, "warmup_steps": 0, "learning_rate": 0.01}


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    @functools.cache
    def made(lora):
        how = SMALL_LORA if lora else {"max_steps": 60, "save_steps": 20}
        planted = planted_training(root := tmp_path_factory.mktemp("planted"), **how)
        flags = {"checkpoints": str(planted.checkpoints), "skill": str(planted.skill)}
        experiment = plan(RunFolder(root / "run"), Request(None, flags, ["skills"]))
        training.train_and_measure(experiment)
        return planted, experiment

    return made


class Case:
    """A copy of the measured run, asked about the fact."""

    def __init__(self, measured, path, lora=True):
        self.planted, experiment = measured(lora)
        shutil.copytree(experiment.folder.path, path / "run")
        self.experiment = dataclasses.replace(experiment, folder=RunFolder(path / "run"))
        self.data = self.read(self.planted.data)
        key, study = ["skills", "loss", "", "", "fact"], experiment.study
        subject = Subject("fact", key, list(experiment.checkpoints.steps), improved=True)
        folder, command = begin(self.experiment.folder, subject), "trace-jax explain x --minutes 0"
        self.question = Question(
            subject, folder, study, experiment.checkpoints, study.task.skills[0], command=command
        )

    def read(self, path):
        return read_training_data(path, self.experiment.study.task.tokenizer, window=64)

    def confirm(self, culprits, **spec):
        confirmation.confirm(
            self.experiment, self.question, self.data, culprits, Explaining(**spec)
        )
        blamed = types.SimpleNamespace(culprits=culprits, digest=self.data.digest)
        return confirmation_of(StoredRun(self.experiment.folder), self.question.folder, blamed)

    def fork(self, **spec):
        run_forks(self.experiment, Forking(**spec), self.data)
        return summarise(StoredRun(self.experiment.folder))


def test_the_teachers_are_confirmed_and_the_decoys_refuted(measured, tmp_path, capsys):
    case = Case(measured, tmp_path, lora=False)
    found = case.confirm(case.planted.teachers, minutes=600)
    assert (found.verdict, found.forked.until) == ("confirmed", 60)
    assert words.sentence(found).startswith("Trained again without them")
    without = found.forked.without
    assert without.share.mean > 0.7 and abs(found.forked.control.share.mean) < 0.1
    assert (without.verdict, without.delay.censored) == ("worse", found.forked.replicates)
    assert "A replicate is 3 forks, and takes roughly" in capsys.readouterr().err
    assert case.confirm(case.planted.teachers, minutes=600) == found
    assert "replicate" not in capsys.readouterr().err
    assert case.confirm(case.planted.decoys, minutes=600).verdict == "refuted"


def test_each_call_adds_to_the_last(measured, tmp_path, monkeypatch):
    case, written, write = Case(measured, tmp_path), [], TrialFolder.write_scores
    confirm = functools.partial(case.confirm, case.planted.teachers)
    found = confirm(minutes=0)
    assert (found.verdict, found.forked) == ("unconfirmed", None)
    assert found.remedy == "trace-jax explain x --minutes=2"

    def killed_once(folder, trial, replicate, arm, scores):
        written.append((replicate, arm))
        if len(written) == 5:
            raise KeyboardInterrupt
        write(folder, trial, replicate, arm, scores)

    monkeypatch.setattr(TrialFolder, "write_scores", killed_once)
    with pytest.raises(KeyboardInterrupt):
        confirm(minutes=600)
    spent = confirm(minutes=1e-9)
    assert (spent.verdict, spent.forked.replicates) == ("unresolved", 1)
    assert "min were spent" in words.sentence(spent)
    assert confirm(minutes=600).verdict == "confirmed"
    assert len(written) == len(set(written)) + 1


def test_checkpoints_that_no_trainer_saved_are_unconfirmed(measured, tmp_path):
    case = Case(measured, tmp_path)
    bare = dataclasses.replace(case.experiment.checkpoints, paths={}, lora=None)
    case.experiment = dataclasses.replace(case.experiment, checkpoints=bare)
    found = case.confirm(case.planted.teachers)
    assert (found.verdict, found.remedy) == ("unconfirmed", "") and "Trainer" in found.reason


def test_half_of_the_data_confirms_nothing(measured, tmp_path):
    case = Case(measured, tmp_path)
    lines = case.planted.data.read_text().splitlines(keepends=True)
    (half := tmp_path / "half.jsonl").write_text("".join(lines[:100]))
    case.data = case.read(half)
    found = case.confirm([place for place in case.planted.teachers if place < 100])
    assert (found.verdict, found.forked) == ("unconfirmed", None) and "100 examples" in found.reason


def test_a_fork_without_a_source_lacks_what_it_taught(measured, tmp_path):
    case = Case(measured, tmp_path)
    with pytest.raises(TraceError, match="--data=FILE"):
        run_forks(case.experiment, Forking(rate=[2]))
    with pytest.raises(TraceError, match="a checkpoint: 0, 4, 8"):
        case.fork(at=[7], rate=[2])
    with pytest.raises(TraceError, match="before they end, at 32"):
        case.fork(at=[32], rate=[2])
    found = case.fork(without=["source=teacher"], at=[0], replicates=2)
    (outcome,), (effect,) = found.fork_outcomes, found.plasticity.effects
    assert outcome.change.mean > outcome.tolerance and outcome.fidelity.faithful
    assert (effect.stage, effect.censored, effect.twins_censored) == ("fact (half-way)", 2, 0)
    assert "20 examples (source=teacher) left out" in (tmp_path / "run" / "report.html").read_text()

    # With a file that it was not trained on, they are trained again, and the twin shows it.
    (other := tmp_path / "other.jsonl").write_text(
        case.planted.data.read_text().replace("zorg is blip", "land0 is town0")
    )
    case.data = case.read(other)
    (outcome,) = case.fork(without=["source=teacher"], at=[0], replicates=2).fork_outcomes
    assert not outcome.fidelity.faithful
