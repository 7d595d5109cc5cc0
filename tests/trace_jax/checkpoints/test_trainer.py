import dataclasses
import json

import pytest

import trace_jax
from torch_models import tiny
from trace_jax.checkpoints.trainer import with_base


def test_a_named_base_is_checked_again_only_when_its_files_or_the_first_steps_change(tmp_path):
    base, folder, network = tmp_path / "base", tmp_path / "run", tiny("llama")
    network.save_pretrained(base)
    for step in (1, 2):
        for weight in network.parameters():
            weight.data += 0.1 * weight.data.flip(0)
        network.save_pretrained(folder / f"checkpoint-{step}")
        state = json.dumps({"global_step": step})
        (folder / f"checkpoint-{step}" / "trainer_state.json").write_text(state)
    (folder / "README.md").write_text(f"base_model: {base}\n")
    model = trace_jax.from_pretrained(folder)
    saved = trace_jax.open_checkpoints(folder, model=model)
    joined = with_base(saved, model, "", pytest.fail)
    measured = {step: joined.stamp(step) for step in joined.steps}
    unloadable = dataclasses.replace(saved, load=lambda step: pytest.fail(f"{step} was loaded"))
    assert with_base(unloadable, model, "", pytest.fail, measured).steps == [0, 1, 2]
    for replaced in (folder / "checkpoint-1", base):
        measured, warnings = {step: joined.stamp(step) for step in joined.steps}, []
        tiny("llama", seed=len(replaced.name)).save_pretrained(replaced)
        assert with_base(saved, model, "", warnings.append, measured).steps == [1, 2]
        assert "unlike theirs" in warnings[0]
