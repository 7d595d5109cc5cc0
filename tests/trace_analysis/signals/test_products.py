"""The checks of Hessian-vector products that come before, and with, the curvature signals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import trace_jax
from helpers import dense_task, task_of, weights
from torch_models import IDS, tiny
from trace_analysis.replay.meter import Meter
from trace_analysis.selection import select
from trace_analysis.signals.checking import checked_study
from trace_jax.models import decoder


def checked(model, task, variables, *signals):
    return checked_study(model, task, variables, select(task, signals, {}).signals)


def test_only_a_signal_that_takes_a_second_derivative_needs_one():
    def own(model, variables, batch, context, key):
        return {"one": 1}

    cube = jax.custom_vjp(lambda w: w**3)
    cube.defvjp(lambda w: (w**3, w), lambda w, g: (g * jax.lax.stop_gradient(3 * w**2),))
    given = trace_jax.from_function(lambda w, x: x @ cube(w)), dense_task()
    given += ({"params": weights(0)["params"]["layer_0"]},)
    assert checked(*given, "performance", "dimension")[1] == []
    assert "second derivative is wrong" in checked(*given, own)[1][0]
    with pytest.raises(trace_jax.TraceError, match="second derivative is wrong"):
        checked(*given, "performance", "density")


def test_keys_with_a_large_offset_spoil_float32_unless_they_are_centred(tmp_path, monkeypatch):
    network = tiny("gpt_neox")
    for layer in network.gpt_neox.layers:  # on features that do not rotate, as in Pythia
        layer.attention.query_key_value.bias.data.view(4, 3, 4)[:, 1, 2:] = 3e3
    network.save_pretrained(tmp_path)
    model = trace_jax.from_pretrained(tmp_path)
    given = model, task_of(IDS[:, :-1], IDS[:, 1:]), model.init(None), "curvature"
    centred, caveats = checked(*given)
    assert (caveats, centred.rounding(given[2]) < 0.01) == ([], True)
    monkeypatch.setattr(decoder, "_centred", lambda keys, _: keys)
    assert "away from the same in float64" in checked(*given)[1][0]


def test_rounding_flags_the_checkpoints_that_it_spoils_and_the_estimators_warn():
    def at(offset):
        return {"params": {"kernel": weights(0)["params"]["layer_0"], "offset": np.float32(offset)}}

    task, settings = dense_task(), {"density.iterations": 2}
    model = trace_jax.from_function(lambda w, x: jnp.tanh(x @ w["kernel"]) + w["offset"])
    (signal,) = select(task, ["density"], settings).signals
    study, _ = checked_study(model, task, at(0), [signal])
    meter = Meter(signal, study, at(0), chunk=1)
    sound, spoilt = ({row.note for row in meter.results([at(x)])[0].rows} for x in (0, 3e7))
    assert (sound, ["float32 rounding" in note for note in spoilt]) == ({""}, [True])
    batch = study.batch("train", 48)
    with pytest.warns(UserWarning, match="away from the same in float64"):
        trace_jax.hvp(
            lambda kernel: model.loss({"params": at(3e7)["params"] | {"kernel": kernel}}, batch)[0],
            *[at(0)["params"]["kernel"]] * 2,
        )
