"""A `Model` from a Hugging Face folder or hub model."""

import dataclasses
import functools
import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trace_jax.batches.packing import Batch, Packed, one_to_a_row
from trace_jax.checkpoints import files, sources
from trace_jax.checkpoints.trajectory import last_sound, open_checkpoints
from trace_jax.errors import require
from trace_jax.models.model import Model, PackedModel, Variables
from trace_jax.models.pretrained import weights
from trace_jax.models.pretrained.architecture import Architecture, architecture_of
from trace_jax.models.pretrained.decoder import states_of
from trace_jax.models.pretrained.layers import token_losses
from trace_jax.models.state_dict import PyTorchModel
from trace_jax.settings import identifying

# They describe the training alone, so checkpoints may differ in them.
_OF_TRAINING = (
    "initial_deviation",
    "embedding_dropout",
    "attention_dropout",
    "update_dropout",
    "padding",
    "padding_in_doubt",
)
_TRAINERS_FILES = (files.TRAINER_STATE, "training_args.bin")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedModel(PackedModel, PyTorchModel):
    architecture: Architecture

    def check_tokens(self, ids: np.ndarray, longest: int) -> list[str]:
        """Refuse ids or lengths that it cannot read. Returns any caveat."""
        arch = self.architecture
        require(
            ids.dtype.kind in "iu" and ids.min() >= 0 and ids.max() < arch.vocabulary,
            f"The data has token ids from {ids.min()} to {ids.max()}, and the model reads 0 to "
            f"{arch.vocabulary - 1}. Use the tokenizer that it was trained with.",
        )
        fact = f"Sequences have up to {longest:,} tokens, and the model is for {arch.context:,}."
        require(longest <= arch.context or arch.rotary, f"{fact} Shorten them (--window).")
        return [fact] * (longest > arch.context)


def token_ids(inputs: Any) -> Any:
    """Of an array of them, or of a tokenizer's dict."""
    if not isinstance(inputs, Mapping):
        return inputs
    require(
        inputs.keys() - {"attention_mask"} == {"input_ids"},
        f"The inputs hold {', '.join(inputs)}. This model reads only input_ids and attention_mask.",
    )
    return inputs["input_ids"]


def _packed(inputs: Any) -> Packed:
    if isinstance(inputs, Packed):
        return inputs._replace(tokens=token_ids(inputs.tokens))
    packed = one_to_a_row(jnp.asarray(token_ids(inputs)))
    if not isinstance(inputs, Mapping) or "attention_mask" not in inputs:
        return packed
    real = jnp.asarray(inputs["attention_mask"]) > 0
    return packed._replace(positions=(real.cumsum(1) - 1).clip(0), segments=jnp.where(real, 0, -1))


def _head(variables: Variables) -> jax.Array:
    params = variables["params"]
    return params["head"] if "head" in params else params["embedding"]["tokens"]


def _apply(arch: Architecture, variables: Variables, inputs: Any, key: Any = None) -> Any:
    packed = _packed(inputs)
    read_SD, embedded, states = states_of(arch, variables["params"], packed, key)
    hidden = OrderedDict(embedding=embedded, **{f"layer_{i}": x for i, x in enumerate(states)})
    result = read_SD @ _head(variables).T, hidden
    if isinstance(inputs, Packed):
        return result
    return jax.tree.map(lambda x: x.reshape(*packed.positions.shape, -1), result)


def _loss_sum(arch: Architecture, variables: Variables, batch: Batch, key: Any) -> jax.Array:
    read_SD, *_ = states_of(arch, variables["params"], _packed(batch.inputs), key)
    targets, weights_ = batch.targets.reshape(-1), batch.weights.reshape(-1)
    losses = token_losses(read_SD, _head(variables), jnp.where(weights_ > 0, targets, 0))
    return jnp.sum(losses * weights_)


def _check_same(arch: Architecture, ignored: Sequence[str], config: Any, where: str) -> None:
    own, other = vars(arch), vars(architecture_of(config, ignored, where))
    unread = (*_OF_TRAINING, *["context"] * bool(arch.rotary))
    changes = [
        f"{name} is {other[name]} there and {own[name]} in the model"
        for name in own
        if other[name] != own[name] and name not in unread
    ]
    require(
        not changes,
        f"The config.json of {where} is of another model: {'; '.join(changes)}. Replay each "
        "model's checkpoints into a folder of its own.",
    )


def _is_padding_in_doubt(folder: Path, padding: int | None) -> bool:
    """Whether the module that was trained may have had another `padding_idx` than the config has.

    A module takes it from its config when it is built. A Trainer then writes the tokenizer's pad
    token into that config, and a tokenizer that has none is usually given its end or start token.
    """
    configs = sources.configs_in(folder)
    (first, config), (_, last) = configs[0], configs[-1]
    if config.get("pad_token_id") != last.get("pad_token_id"):
        return True
    borrowed = [x for end in ("bos", "eos") for x in np.ravel(config.get(f"{end}_token_id", []))]
    return padding in borrowed and any((first / name).exists() for name in _TRAINERS_FILES)


def model_of(arch: Architecture, ignored: Sequence[str] = ()) -> PretrainedModel:
    """With weights that are drawn afresh."""
    # These identify stored results, so a field that is added later must have a default.
    fields = [f.name for f in dataclasses.fields(arch) if f.default is dataclasses.MISSING]
    # The doubt changes no logit, and must not part a run from the losses that it has stored.
    named = dataclasses.replace(arch, padding_in_doubt=False)
    return PretrainedModel(
        functools.partial(_apply, arch),
        functools.partial(weights.fresh_variables, arch),
        causal=True,
        identity=f"pretrained {identifying(named, fields)}",
        groups=weights.groups_of(arch),
        scorer=functools.partial(_loss_sum, arch),
        state_dict=weights.state_dict_of(arch, functools.partial(_check_same, arch, ignored)),
        architecture=arch,
    )


def measured_alike(identity: str, other: str) -> bool:
    """Whether two identities differ only in what describes a training, as after a resume."""
    of_training = rf"(, )?'({'|'.join(_OF_TRAINING)})': [^,}}]*"
    return re.sub(of_training, "", identity) == re.sub(of_training, "", other)


def from_pretrained(
    source: str | Path,
    *,
    revision: str = "",
    fresh: bool = False,
    ignore_options: Sequence[str] = (),
) -> Model:
    """A GPT-2, GPT-NeoX (Pythia), Llama, Qwen2 or OLMo 2 model, from its `config.json`.

    It is our own decoder in JAX, and needs no PyTorch. `apply(variables, ids, None)` takes token
    ids [B, T], and gives logits [B, T, V] with the hidden states `embedding`, `layer_0` and so on.
    `open_checkpoints(folder, model=model)` loads its variables.

    Args:
        source: a model's folder, a folder of checkpoints such as a Trainer's, or a hub model as
            `ORG/NAME` or `hf://ORG/NAME`.
        revision: of a hub model. By default `main`.
        fresh: whether `init` draws new weights, to train from scratch. By default it gives those
            of `source`, or of the last checkpoint there.
        ignore_options: names in the config that are refused as not implemented, and that you know
            to have no bearing on the logits.

    Example:
        >>> import json, pathlib, jax, numpy as np, trace_jax
        >>> config = dict(model_type="gpt2", vocab_size=50, n_embd=8, n_head=2, n_layer=2)
        >>> _ = pathlib.Path("config.json").write_text(json.dumps(config))
        >>> model = trace_jax.from_pretrained(".", fresh=True)
        >>> variables = jax.eval_shape(model.init, jax.random.key(0))
        >>> logits, hidden = jax.eval_shape(model.apply, variables, np.ones((1, 3), int), None)
        >>> logits.shape, list(hidden)
        ((1, 3, 50), ['embedding', 'layer_0', 'layer_1'])
    """
    require(not isinstance(ignore_options, str), "Give ignore_options as a list of names.")
    source = sources.located(source)
    config, where = sources.required_config(source, revision)
    arch = architecture_of(config, ignore_options, where)
    if isinstance(source, Path) and arch.padding is not None:
        arch = dataclasses.replace(
            arch, padding_in_doubt=_is_padding_in_doubt(source, arch.padding)
        )
    model = model_of(arch, tuple(ignore_options))
    if fresh:
        return model

    def saved(key: jax.Array) -> Variables:
        revisions = [f"{revision}=0"] * bool(revision)
        return last_sound(open_checkpoints(source, model=model, revisions=revisions))

    return dataclasses.replace(model, init=saved, starts_saved=True)
