"""Saving one set of weights for a user, in the form that the model's own library loads."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from trace_jax.checkpoints import huggingface
from trace_jax.checkpoints.read import CONFIG
from trace_jax.checkpoints.write import StepWriter
from trace_jax.errors import require
from trace_jax.models.model import Model, PyTorchModel, Variables

_BESIDE_WEIGHTS = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "generation_config.json"),
)


def files_beside(
    config: Mapping[str, Any], source: huggingface.Source, revision: str, base: str | Path
) -> dict[str, bytes]:
    """By name, what transformers needs besides a model's weights in float32."""
    paths = {x: huggingface.beside_weights(source, x, revision, base) for x in _BESIDE_WEIGHTS}
    # It would else round the weights to the type that they first came in.
    config = {**config, "dtype": "float32", "torch_dtype": "float32"}
    files = {name: path.read_bytes() for name, path in paths.items() if path}
    return files | {CONFIG: json.dumps(config, indent=2).encode()}


def require_free(out: Path) -> None:
    require(
        not out.exists() or (out.is_dir() and not any(out.iterdir())),
        f"{out} is already there, and is never written over. Give a new or an empty folder.",
    )


def export_checkpoint(model: Model, variables: Variables, step: int, out: Path) -> None:
    """A folder that appears whole or not at all, and that `open_checkpoints` reads.

    For a model of `from_pretrained` it is one that transformers loads, and for one of `from_torch`
    it holds a state dict.
    """
    require_free(out := out.resolve())
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".draft-") as room:
        (draft := Path(room, "model")).mkdir()
        if isinstance(model, PyTorchModel):
            _write_tensors(model, jax.device_get(variables), step, draft)
        else:
            StepWriter(draft).save(step, variables)
        draft.rename(out)


def _write_tensors(model: PyTorchModel, variables: Variables, step: int, folder: Path) -> None:
    spec = model.state_dict.exported or model.state_dict
    tensors = {name: np.asarray(x, order="C") for name, x in spec.take_apart(variables).items()}
    name = "model" if model.files_beside else f"step_{step}"
    safetensors.numpy.save_file(tensors, folder / f"{name}.safetensors", {"format": "pt"})
    for name, content in (model.files_beside() if model.files_beside else {}).items():
        (folder / name).write_bytes(content)
