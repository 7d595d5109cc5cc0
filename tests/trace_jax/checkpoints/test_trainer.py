import copy
import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
import transformers

import trace_jax
from torch_models import edit, tiny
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


def fine_tuned(network, folder):
    """Its checkpoint has the weights that it began with."""
    network.save_pretrained(folder / "checkpoint-1")
    (folder / "checkpoint-1" / "trainer_state.json").write_text('{"global_step": 1}')
    model = trace_jax.from_pretrained(folder)
    return model, trace_jax.open_checkpoints(folder, model=model)


@pytest.mark.parametrize(("tokens", "tied"), [(70, True), (70, False), (50, False)])
def test_a_base_is_step_0_though_the_training_resized_and_untied_it(tmp_path, tokens, tied):
    tiny("llama", tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    network = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    network.resize_token_embeddings(tokens)
    if not tied:
        network.config.tie_word_embeddings = False
        network.lm_head.weight = copy.deepcopy(network.lm_head.weight)
    model, saved = fine_tuned(network, tmp_path / "run")
    joined = with_base(saved, model, tmp_path / "base", pytest.fail)
    alike = functools.partial(np.testing.assert_allclose, atol=1e-4)
    jax.tree.map(alike, joined.load(0), joined.load(1))
    edit(tmp_path / "base", rms_norm_eps=0.5)
    with pytest.raises(trace_jax.TraceError, match="another model: epsilon"):
        joined.load(0)


def test_a_classifier_is_not_asked_for_a_base_that_lacks_its_head(tmp_path):
    sizes = {"vocab_size": 9, "hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 4}
    transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).save_pretrained(
        tmp_path / "base"
    )
    network = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base")
    model, saved = fine_tuned(network, tmp_path / "run")
    assert with_base(saved, model, "", pytest.fail).steps == [1]
    with pytest.raises(trace_jax.TraceError, match=r"lacks .*classifier.* no step 0"):
        with_base(saved, model, tmp_path / "base", pytest.fail).load(0)


def test_a_lone_model_follows_its_base_which_is_rounded_as_it_was(tmp_path):
    network, said = tiny("llama"), []
    network.save_pretrained(tmp_path / "base")
    network.bfloat16().save_pretrained(tmp_path / "final")
    model = trace_jax.from_pretrained(tmp_path / "final")
    saved = trace_jax.open_checkpoints(tmp_path / "final", model=model)
    joined = with_base(saved, model, tmp_path / "base", said.append)
    assert joined.steps == [0, 1] and "shown as step 1" in said[0]
    jax.tree.map(np.testing.assert_array_equal, joined.load(0), joined.load(1))
