"""What a Hugging Face model reads and predicts, whichever code runs it."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from trace_jax.errors import TraceError, require

NEXT_TOKEN, MASKED, CLASSES = "next_token", "masked", "classes"
_OBJECTIVES = {  # by how the name of a class of transformers ends
    "ForCausalLM": NEXT_TOKEN,
    "LMHeadModel": NEXT_TOKEN,
    "ForConditionalGeneration": NEXT_TOKEN,  # the text of a model that can also read images
    "ForMaskedLM": MASKED,
    "ForPreTraining": MASKED,
    "ForSequenceClassification": CLASSES,
}
_OWN_MODEL = (
    "Wrap the PyTorch model and its loss with trace_jax.from_torch, and give that (--model)."
)


@dataclasses.dataclass(frozen=True)
class Profile:
    """All that is needed to prepare a pretrained model's data, and to name it in a report.

    Attributes:
        objective: `next_token`; `masked`, where it fills in masked tokens; or `classes`, where it
            gives each text one of `classes`.
        context: the most tokens in one input, special tokens included.
        description: one sentence, which also says what cannot be measured.
        classes: a classifier's names for them, in the order of its logits.

    Examples:
        >>> import json, pathlib, trace_jax
        >>> config = dict(model_type="gpt2", vocab_size=50, n_embd=8, n_head=2, n_layer=2)
        >>> _ = pathlib.Path("config.json").write_text(json.dumps(config))
        >>> profile = trace_jax.from_pretrained(".").profile
        >>> profile.objective, profile.context
        ('next_token', 1024)
    """

    objective: str
    context: int
    description: str
    classes: tuple[str, ...] = ()


def token_arrays(inputs: Any) -> tuple[Any, Any, Any]:
    """The ids, the mask and the token types, of ids or a tokenizer's dict. Two may be None."""
    if not isinstance(inputs, Mapping):
        return inputs, None, None
    require(
        inputs.keys() - {"attention_mask", "token_type_ids"} == {"input_ids"},
        f"The inputs hold {', '.join(inputs)}. This model reads only input_ids and attention_mask, "
        "and an encoder token_type_ids too.",
    )
    return inputs["input_ids"], inputs.get("attention_mask"), inputs.get("token_type_ids")


@contextlib.contextmanager
def about_config(where: str) -> Iterator[None]:
    try:
        yield
    except TraceError as error:
        raise TraceError(f"The config.json of {where}: {error}") from None


def require_same(
    own: Mapping[str, Any], other: Mapping[str, Any], where: str, unread: Collection[str] = ()
) -> None:
    """Of the model's options, and those of the checkpoint at `where`."""
    changes = [
        f"{name} is {other.get(name, 'not set')} there and {own.get(name, 'not set')} in the model"
        for name in {**own, **other}
        if other.get(name) != own.get(name) and name not in unread
    ]
    require(
        not changes,
        f"The config.json of {where} is of another model: {'; '.join(changes)}. Replay each "
        "model's checkpoints into a folder of its own.",
    )


def saved_class(config: Mapping[str, Any]) -> str:
    """The name of the class that saved it, or nothing."""
    names = config.get("architectures") or [""]
    require(
        isinstance(names, list) and isinstance(names[0], str),
        f"architectures is {names!r}, where it needs a list of names. Mend it.",
    )
    return names[0]


def stated_objective(config: Mapping[str, Any]) -> str | None:
    """None if `architectures` names no head. A head whose loss we do not have is refused."""
    name = saved_class(config)
    found = next((kind for end, kind in _OBJECTIVES.items() if name.endswith(end)), None)
    require(
        found or not re.search("For[A-Z]", name),
        f"it is a {name}, and only language models, masked language models and sequence "
        f"classifiers are read. {_OWN_MODEL}",
    )
    return found


def class_names(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Of a classifier. One that was not trained on cross-entropy is refused."""
    unnamed = {index: f"LABEL_{index}" for index in range(config.get("num_labels") or 2)}
    names = {str(index): str(name) for index, name in (config.get("id2label") or unnamed).items()}
    indices = list(map(str, range(len(names))))
    require(names.keys() == set(indices), "id2label must number the classes from 0. Mend it.")
    problem = "regression" if len(names) == 1 else config.get("problem_type")
    require(
        problem in (None, "single_label_classification"),
        f"its head is for {problem}, and only one that picks one of several classes is read. "
        f"{_OWN_MODEL}",
    )
    return tuple(names[index] for index in indices)


def introduction(family: str, objective: str, classes: tuple[str, ...]) -> str:
    """How a description begins."""
    role = {MASKED: " as a masked language model", CLASSES: f" for {len(classes):,} classes"}
    return f"The model is {family}{role.get(objective, '')}"
