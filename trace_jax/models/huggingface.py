"""A `Model` from a Hugging Face folder or hub model: one that is built in, or else a fallback."""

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

from trace_jax.batches.layout import Batch, Packed, one_to_a_row
from trace_jax.checkpoints.discover import TRAINER_STATE
from trace_jax.checkpoints.export import files_beside
from trace_jax.checkpoints.huggingface import configs_in, located, required_config
from trace_jax.checkpoints.trajectory import last_sound, open_checkpoints
from trace_jax.errors import require
from trace_jax.models.decoder import Decoder
from trace_jax.models.encoder import Encoder
from trace_jax.models.fallback import Fallback, fallback_model, fallback_of
from trace_jax.models.families import FAMILIES, NotBuiltIn, architecture_of
from trace_jax.models.layers import token_losses
from trace_jax.models.model import Model, PackedModel, PyTorchModel, Variables
from trace_jax.models.profile import (
    CLASSES,
    MASKED,
    NEXT_TOKEN,
    Profile,
    about_config,
    introduction,
    require_same,
    saved_class,
    stated_objective,
    token_arrays,
)
from trace_jax.models.pytorch_names import fresh_variables, state_dict_of

# Stored results are keyed by an identity, so never change how one is written. These settings come
# first, and then the others by name, less any that has its usual value.
_SIZES = ("vocabulary", "layers", "width", "heads", "key_heads", "head_width", "ffn", "context")
_FIRST = ("family", *_SIZES, "activation", "epsilon", "tied", "initial_deviation")
_DROPOUTS = ("embedding_dropout", "attention_dropout", "update_dropout", "head_dropout")
_USUAL = {"biased": ("qkv", "out", "ffn"), **dict.fromkeys(_DROPOUTS, 0)}  # for the rest, None
# They describe the training alone, so checkpoints may differ in them.
_OF_TRAINING = ("initial_deviation", "padding", *_DROPOUTS)
_TRAINERS_FILES = (TRAINER_STATE, "training_args.bin")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedModel(PackedModel, PyTorchModel):
    architecture: Decoder

    def check_tokens(self, ids: np.ndarray, longest: int) -> list[str]:
        """Refuse ids or lengths that it cannot read. Returns any caveat."""
        arch = self.architecture
        require(
            ids.dtype.kind in "iu" and ids.min() >= 0 and ids.max() < arch.vocabulary,
            f"The data has token ids from {ids.min()} to {ids.max()}, and the model reads 0 to "
            f"{arch.vocabulary - 1}. Use the tokenizer that it was trained with.",
        )
        fact = f"Sequences have up to {longest:,} tokens, and the model is for {arch.context:,}."
        require(
            longest <= arch.context or arch.attention.rotary, f"{fact} Shorten them (--window)."
        )
        return [fact] if longest > arch.context else []


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedClassifier(PyTorchModel):
    architecture: Encoder


def from_pretrained(
    source: str | Path,
    *,
    revision: str = "",
    fresh: bool = False,
    ignore_options: Sequence[str] = (),
    base: str | Path = "",
) -> Model:
    """A Hugging Face language model, masked language model or classifier, from its `config.json`.

    Families such as Pythia, Llama and BERT are our own code in JAX, and need no PyTorch. Any other
    model of transformers is run by `from_torch`, which cannot train it or see its attention heads.
    `model.profile` says which it is, and what the model predicts.

    `apply(variables, ids, None)` takes token ids [B, T] or a tokenizer's dict. It gives logits
    [B, T, V], or a classifier's [B, classes], with the hidden states `embedding`, `layer_0` and so
    on. `open_checkpoints(folder, model=model)` loads its variables.

    Args:
        source: a model's folder, a folder of checkpoints such as a Trainer's, or a hub model as
            `ORG/NAME` or `hf://ORG/NAME`. It may hold LoRA adapters.
        revision: of a hub model. By default `main`.
        fresh: whether `init` draws new weights, to train from scratch. By default it gives those
            of `source`, or of the last checkpoint there.
        ignore_options: names in the config that are not implemented, and that you know to have no
            bearing on the logits.
        base: the model that LoRA adapters are merged into, as a folder or `hf://ORG/NAME`. By
            default the one that they name.

    Examples:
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
    source = located(source)
    config, where = required_config(source, revision, base)
    arch = _architecture(config, tuple(ignore_options), where)
    if isinstance(arch, Fallback):
        require(
            not fresh,
            f"The model of {where} cannot be trained here, since {arch.reason}. Train it in "
            "PyTorch, and replay its checkpoints.",
        )
        padding = config.get("pad_token_id")
        model = fallback_model(arch, _is_padding_in_doubt(source, padding))
    else:
        in_doubt = _is_padding_in_doubt(source, arch.padding)
        arch = dataclasses.replace(arch, padding_in_doubt=in_doubt)
        model = model_of(arch, tuple(ignore_options))
    files = functools.partial(files_beside, config, source, revision, base)
    model = dataclasses.replace(model, files_beside=files)
    if fresh:
        return model

    def saved(key: jax.Array) -> Variables:
        revisions = [f"{revision}=0"] if revision else []
        return last_sound(open_checkpoints(source, model=model, revisions=revisions, base=base))

    return dataclasses.replace(model, init=saved, starts_saved=True)


def reads(
    source: str | Path,
    revision: str = "",
    ignore_options: Sequence[str] = (),
    base: str | Path = "",
) -> Profile:
    """The `profile` of the model that `from_pretrained` would give, without building it."""
    config, where = required_config(located(source), revision, base)
    arch = _architecture(config, tuple(ignore_options), where)
    return arch.profile if isinstance(arch, Fallback) else _profile(arch)


def _architecture(
    config: Mapping[str, Any], ignored: Sequence[str], where: str
) -> Decoder | Fallback:
    with about_config(where):
        objective = stated_objective(config)
    try:
        arch = architecture_of(config, ignored, where)
    except NotBuiltIn as error:
        # It goes into reports, which must not change when a folder moves.
        reason = error.cause.removeprefix(f"The config.json of {where}: ").rstrip(".")
        if config.get("model_type") not in FAMILIES:
            reason = f"{config.get('model_type')} is not one of our families"
    else:
        if objective in (None, _profile(arch).objective):
            return arch
        reason = f"{saved_class(config)} is not implemented"
    with about_config(where):
        return fallback_of(config, ignored, reason)


def _profile(arch: Decoder) -> Profile:
    objective, classes = NEXT_TOKEN, tuple[str, ...]()
    if isinstance(arch, Encoder):
        objective, classes = CLASSES if arch.classes else MASKED, arch.classes
    layers = "1 layer" if arch.layers == 1 else f"{arch.layers} layers"
    sizes = f"{layers} of width {arch.width:,} and {arch.heads} heads"
    description = f"{introduction(arch.family, objective, classes)}, with {sizes}."
    return Profile(objective, arch.context, description, classes)


def _is_padding_in_doubt(folder: Path | str, padding: int | None) -> bool:
    """Whether the module that was trained may have had another `padding_idx` than the config has.

    A module takes it from its config when it is built. A Trainer then writes the tokenizer's pad
    token into that config, and a tokenizer that has none is usually given its end or start token.
    """
    if isinstance(folder, str) or padding is None or not (configs := configs_in(folder)):
        return False
    (first, config), (_, last) = configs[0], configs[-1]
    if config.get("pad_token_id") != last.get("pad_token_id"):
        return True
    borrowed = [x for end in ("bos", "eos") for x in np.ravel(config.get(f"{end}_token_id", []))]
    return padding in borrowed and any((first / name).exists() for name in _TRAINERS_FILES)


def model_of(arch: Decoder, ignored: Sequence[str] = ()) -> PyTorchModel:
    """With weights that are drawn afresh. A classifier reads one example to a row."""
    common: dict[str, Any] = {
        "init": functools.partial(fresh_variables, arch),
        "causal": not isinstance(arch, Encoder),
        "identity": _identity(arch),
        "groups": arch.groups(),
        "state_dict": state_dict_of(arch, functools.partial(_check_same, arch, ignored)),
        "profile": _profile(arch),
    }
    if isinstance(arch, Encoder) and arch.classes:
        return PretrainedClassifier(
            functools.partial(_classified, arch), architecture=arch, **common
        )
    scorer = functools.partial(_loss_sum, arch)
    return PretrainedModel(
        functools.partial(_apply, arch), scorer=scorer, architecture=arch, **common
    )


def token_ids(inputs: Any) -> Any:
    """Of an array of them, or of a tokenizer's dict."""
    return token_arrays(inputs)[0]


def _packed(arch: Decoder, inputs: Any) -> Packed:
    ids, real, types = token_arrays(inputs.tokens if isinstance(inputs, Packed) else inputs)
    if isinstance(arch, Encoder):
        ids = jnp.stack([ids, jnp.zeros_like(ids) if types is None else types], -1)
    else:
        require(
            types is None,
            "The inputs hold token_type_ids. This model reads only input_ids and attention_mask.",
        )
    if isinstance(inputs, Packed):
        return inputs._replace(tokens=ids)
    packed = one_to_a_row(jnp.asarray(ids))
    if real is None:
        return packed
    real = jnp.asarray(real) > 0
    return packed._replace(positions=(real.cumsum(1) - 1).clip(0), segments=jnp.where(real, 0, -1))


def _head(arch: Decoder, variables: Variables) -> jax.Array:
    params = variables["params"]
    if isinstance(arch, Encoder):
        return arch.head(params)
    return params["head"] if "head" in params else params["embedding"]["tokens"]


def _outputs(arch: Decoder, variables: Variables, packed: Packed, key: Any) -> Any:
    read_SD, embedded, states = arch(variables["params"], packed, key)
    hidden = OrderedDict(embedding=embedded, **{f"layer_{i}": x for i, x in enumerate(states)})
    return arch.logits(read_SD, _head(arch, variables)), hidden


def _apply(arch: Decoder, variables: Variables, inputs: Any, key: Any = None) -> Any:
    packed = _packed(arch, inputs)
    result = _outputs(arch, variables, packed, key)
    if isinstance(inputs, Packed):
        return result
    return jax.tree.map(lambda x: x.reshape(*packed.positions.shape, -1), result)


def _classified(arch: Encoder, variables: Variables, inputs: Any, key: Any = None) -> Any:
    """Logits [B, classes], from each text's first token."""
    packed = _packed(arch, inputs)
    rows, length = packed.positions.shape
    require(
        length <= arch.context,
        f"Sequences have up to {length:,} tokens, and the model is for {arch.context:,}. Shorten "
        "them (--window).",
    )
    first = length * jnp.arange(rows) + packed.segments.argmax(1)
    logits, hidden = _outputs(arch, variables, packed._replace(readout=first), key)
    return logits, jax.tree.map(lambda x: x.reshape(rows, length, -1), hidden)


def _loss_sum(arch: Decoder, variables: Variables, batch: Batch, key: Any) -> jax.Array:
    read_SD, *_ = arch(variables["params"], _packed(arch, batch.inputs), key)
    targets, weights = batch.targets.reshape(-1), batch.weights.reshape(-1)
    targets = jnp.where(weights > 0, targets, 0)
    losses = token_losses(read_SD, _head(arch, variables), targets, arch.capped)
    return jnp.sum(losses * weights)


def _identity(arch: Decoder) -> str:
    settings = arch.identity()
    rest = sorted(n for n, value in settings.items() if n not in _FIRST and value != _USUAL.get(n))
    written = {name: settings[name] for name in (*_FIRST, *rest)}
    return f"pretrained {written}"


def measured_alike(identity: str, other: str) -> bool:
    """Whether two identities differ only in what describes a training, as after a resume."""
    of_training = rf"(, )?'({'|'.join(_OF_TRAINING)})': [^,}}]*"
    return re.sub(of_training, "", identity) == re.sub(of_training, "", other)


def _check_same(arch: Decoder, ignored: Sequence[str], config: Any, where: str) -> None:
    own, other = arch.identity(), architecture_of(config, ignored, where).identity()
    unread = (*_OF_TRAINING, "context") if arch.attention.rotary else _OF_TRAINING
    require_same(own, other, where, unread)
