import jax.numpy as jnp
import optax
import pytest

import trace_jax
from helpers import (
    POINTS,
    TINY,
    dense_model,
    dense_task,
    digests,
    two_layer_init,
    two_layers,
    weights,
)
from trace_analysis import Monitor, analyse
from trace_data import Split, Task
from trace_experiments import freeze, train
from trace_jax import TraceError, Trajectory
from trace_jax.checkpoints.read import stamp

pytestmark = pytest.mark.usefixtures("undrawn")
STAGE = "performance/loss<=0.68"
SCRIPT = """
import jax.numpy as jnp
import optax
import helpers
import trace_jax

task = helpers.dense_task

def model(task):
    def network(params, x):
        return jnp.tanh(x @ params["layer_0"]) @ params["head"]
    return trace_jax.from_function(network, helpers.two_layer_init)

def optimiser(rate):
    return optax.sgd(rate, momentum=0.5)
"""


def call(out, **changes):
    how = {"model": dense_model(), "task": dense_task(), "steps": 8, "optimiser": optax.sgd(0.5)}
    return train(
        **how | {"checkpoint_every": 2, "signals": [], "stages": [STAGE]} | changes, out=out
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return call(tmp_path_factory.mktemp("trained")).path


def contents(folder):
    return [stamp(folder / part) for part in ("run.json", "checkpoints", "states", "results")]


def shifted_task():
    task = dense_task()
    return Task(
        {**task.splits, "train": Split(POINTS[:48] + 1, task.splits["train"].targets)},
        labels=task.labels,
    )


def scaled_init(key):
    return {name: 2 * leaf for name, leaf in two_layer_init(key).items()}


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"optimiser": optax.sgd(0.25)}, "another optimiser.*gone: -0.5; constants new: -0.25"),
        (
            {"optimiser": optax.sgd(optax.piecewise_constant_schedule(0.5, {10**6: 0.1}))},
            "another optimiser",
        ),
        ({"optimiser": None}, "give `optimiser` again"),
        (
            {
                "model": dense_model(
                    criterion=lambda y, t: -jnp.take_along_axis(y, t[:, None], 1)[:, 0]
                )
            },
            "another model.*loss",
        ),
        (
            {"model": trace_jax.from_function(two_layers, scaled_init)},
            "another model.*initial weights",
        ),
        ({"task": shifted_task()}, "other data: the inputs of train differ"),
        ({"batch_size": 8}, "batch_size is 128 there and 8 here"),
    ],
)
def test_another_experiment_is_refused_with_the_difference(trained, change, difference):
    before = contents(trained)
    with pytest.raises(TraceError, match=difference):
        call(trained, steps=12, **change)
    assert contents(trained) == before


def test_a_trained_run_takes_no_other_weights_and_an_analysis_no_training(trained, tmp_path):
    before, foreign = contents(trained), Trajectory([0, 2], weights)
    with pytest.raises(TraceError, match="another optimiser"):
        freeze(dense_model(), dense_task(), trained, optimiser=optax.sgd(0.1))
    with pytest.raises(TraceError, match="step 0 of these checkpoints is not of that run"):
        analyse(dense_model(), dense_task(), foreign, trained, signals=[])
    with (
        pytest.raises(TraceError, match="a new folder"),
        Monitor(dense_model(), dense_task(), trained),
    ):
        pass
    assert contents(trained) == before
    analyse(dense_model(), dense_task(), foreign, tmp_path, signals=[])
    with pytest.raises(TraceError, match="trained elsewhere"):
        call(tmp_path)


def test_an_edited_file_is_refused_and_a_moved_or_reworded_one_is_not(cli, tmp_path):
    def command(script, text, steps):
        script.write_text(text)
        code = [f"--{part}={script}:{part}" for part in ("task", "model", "optimiser")]
        return cli("train", *code, f"--steps={steps}", f"--out={tmp_path / 'run'}")

    assert command(tmp_path / "net.py", SCRIPT, 2)[0] == 0
    for edit, difference in (
        (("tanh", "sin"), "tanh; operations new: cos, sin"),
        (("0.5", "0.9"), "another optimiser"),
    ):
        status, _, message = command(tmp_path / "net.py", SCRIPT.replace(*edit), 4)
        assert (status, difference in message) == (2, True)
    assert command(tmp_path / "moved.py", SCRIPT.replace("network", "forward"), 4)[0] == 0
    assert max(digests(tmp_path / "run" / "checkpoints")) == 4
    model = f"--model={tmp_path / 'moved.py'}:model"
    assert "give that flag again" in cli("train", model, f"--out={tmp_path / 'run'}")[2]
    assert cli("replay", tmp_path / "run", model, "--signals=performance")[0] == 0


def test_the_command_takes_up_a_run_from_python(cli, tmp_path):
    (script := tmp_path / "net.py").write_text(SCRIPT)
    call(tmp_path / "run", optimiser=None)
    assert "Give --model" in cli("train", f"--out={tmp_path / 'run'}")[2]
    assert (
        cli("train", f"--model={script}:model", "--steps=12", f"--out={tmp_path / 'run'}")[0] == 0
    )
    whole = call(tmp_path / "whole", optimiser=None, steps=12).path
    assert digests(tmp_path / "run" / "checkpoints") == digests(whole / "checkpoints")


def test_another_named_optimiser_or_beta_is_refused(cli, tmp_path):
    command = ["train", *TINY, "--steps=1", f"--out={tmp_path}"]
    assert cli(*command)[0] == 0
    assert "optimiser is 'adamw' there and 'sgd' here" in cli(*command, "--optimiser=sgd")[2]
    assert "beta_2 is 0.999 there and 0.95 here" in cli(*command, "--beta_2=0.95")[2]


def test_an_integer_setting_in_the_optimisers_state_counts(tmp_path):
    @optax.inject_hyperparams
    def divided(by):
        return optax.sgd(1 / by)

    call(tmp_path, optimiser=divided(2))
    with pytest.raises(TraceError, match="another optimiser"):
        call(tmp_path, steps=12, optimiser=divided(4))
