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


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    @functools.cache
    def made(lora):
        planted = planted_training(root := tmp_path_factory.mktemp("planted"), lora=lora)
        flags = {"checkpoints": str(planted.checkpoints), "skill": str(planted.skill)}
        experiment = plan(RunFolder(root / "run"), Request(None, flags, ["skills"]))
        training.train_and_measure(experiment)
        return planted, experiment

    return made


class Case:
    """A copy of the measured run, asked about the fact."""

    def __init__(self, measured, path, lora=False):
        self.planted, experiment = measured(lora)
        shutil.copytree(experiment.folder.path, path / "run")
        self.experiment = dataclasses.replace(experiment, folder=RunFolder(path / "run"))
        self.data = self.read(self.planted.data)
        key, study = ["skills", "loss", "", "", "fact"], experiment.study
        subject = Subject("fact", key, [0, 20, 40, 60, 80, 100], improved=True)
        folder, command = begin(self.experiment.folder, subject), "trace-jax explain x --minutes 2"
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


@pytest.mark.parametrize("lora", [False, True])
def test_the_teachers_are_confirmed(measured, tmp_path, lora, capsys):
    case = Case(measured, tmp_path, lora)
    found = case.confirm(case.planted.teachers, minutes=600)
    assert (found.verdict, found.forked.until) == ("confirmed", 200)
    assert "it does not appear; without 20 others it does." in words.sentence(found)
    assert (found.forked.without.verdict, found.forked.without.delay.verdict) == (
        "worse",
        "delayed",
    )
    assert "A replicate is 3 forks, and takes roughly" in capsys.readouterr().err
    assert case.confirm(case.planted.teachers, minutes=600) == found
    assert "replicate" not in capsys.readouterr().err


def test_decoys_are_refuted_by_calls_that_each_add_to_the_last(measured, tmp_path, monkeypatch):
    case, written, write = Case(measured, tmp_path), [], TrialFolder.write_scores
    decoys = case.planted.decoys
    for minutes in (0, 1e-4):
        found = case.confirm(decoys, minutes=minutes)
        assert (found.verdict, found.forked) == ("unconfirmed", None)
        assert found.remedy.startswith("trace-jax explain x --minutes=")

    def killed_once(folder, trial, replicate, arm, scores):
        written.append((replicate, arm))
        if len(written) == 5:
            raise KeyboardInterrupt
        write(folder, trial, replicate, arm, scores)

    monkeypatch.setattr(TrialFolder, "write_scores", killed_once)
    with pytest.raises(KeyboardInterrupt):
        case.confirm(decoys, minutes=600)
    spent = case.confirm(decoys, minutes=1e-9)
    assert (spent.verdict, spent.forked.replicates) == ("unresolved", 1)
    assert "min were spent" in words.sentence(spent)
    assert "--replicates=5" in case.confirm(decoys, minutes=600, replicates=2).remedy
    assert case.confirm(decoys, minutes=600).verdict == "refuted"
    assert len(written) == len(set(written)) + 1


def test_data_that_does_not_teach_it_confirms_nothing(measured, tmp_path):
    case = Case(measured, tmp_path)
    (tmp_path / "other.jsonl").write_text(case.planted.data.read_text().replace("zorg is blip", ""))
    case.data = case.read(tmp_path / "other.jsonl")
    found = case.confirm(case.planted.teachers, minutes=600, until=100)
    assert found.verdict == "unconfirmed" and "not like the run" in words.sentence(found)


def test_checkpoints_that_no_trainer_saved_are_unconfirmed(measured, tmp_path):
    case = Case(measured, tmp_path)
    bare = dataclasses.replace(case.experiment.checkpoints, paths={})
    case.experiment = dataclasses.replace(case.experiment, checkpoints=bare)
    found = case.confirm(case.planted.teachers)
    assert (found.verdict, found.remedy) == ("unconfirmed", "") and "Trainer" in found.reason


@pytest.mark.parametrize("lora", [False, True])
def test_a_fork_without_a_source_lacks_what_it_taught(measured, tmp_path, lora):
    case = Case(measured, tmp_path, lora)
    with pytest.raises(TraceError, match="--data=FILE"):
        run_forks(case.experiment, Forking(rate=[2]))
    with pytest.raises(TraceError, match="a checkpoint: 0, 20, 40"):
        case.fork(at=[7], rate=[2])
    found = case.fork(at=[0], without=["source=teacher"], replicates=3)
    (outcome,), (effect,) = found.fork_outcomes, found.plasticity.effects
    assert (outcome.verdict, outcome.fidelity.faithful, effect.verdict) == (
        "worse",
        True,
        "delayed",
    )
    assert "20 examples (source=teacher) left out" in (tmp_path / "run" / "report.html").read_text()


def test_forks_of_other_data_are_not_taken_for_done(measured, tmp_path):
    case = Case(measured, tmp_path)
    how = {"at": [0], "replicates": 1, "until": 100}
    assert case.fork(rate=[1, 0.5], **how).fork_outcomes[1].fidelity.faithful
    (tmp_path / "other.jsonl").write_text(case.planted.data.read_text().replace("zorg is blip", ""))
    case.data = case.read(tmp_path / "other.jsonl")
    found = case.fork(rate=[1], **how)
    assert [outcome.fidelity.faithful for outcome in found.fork_outcomes] == [False]
    assert "rate-0.5@0" in found.cautions[-1]
