"""Fine-tune DistilGPT-2 on a treebank, then replay dimension, probes and curvature.

    pip install ".[gpt2]"
    python examples/gpt2.py en_ewt-ud-dev.conllu runs/gpt2

With `--check` in place of the arguments it compares its logits with those of the PyTorch model,
which needs torch and transformers.
"""

import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import trace_analysis
import trace_data
import trace_jax

REPOSITORY, LAYERS, HEADS, END = "distilbert/distilgpt2", 6, 12, 50256
LENGTH, BATCH, SAVED_STEPS = 32, 8, (0, 4, 16, 32)
Params = dict[str, Any]


def pretrained() -> Params:
    weights = safetensors.numpy.load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    return {
        name.removeprefix("transformer.").replace(".", "/"): array
        for name, array in weights.items()
        if not name.endswith(
            (".attn.bias", ".attn.masked_bias", "lm_head.weight")
        )  # masks, and a tied copy
    }


def forward(params: Params, tokens: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Token ids [B, T] to logits [B, T, V] and each block's output [B, T, D]."""

    def dense(x: jax.Array, name: str) -> jax.Array:
        return x @ params[f"{name}/weight"] + params[f"{name}/bias"]

    def norm(x: jax.Array, name: str) -> jax.Array:
        x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * params[f"{name}/weight"] + params[f"{name}/bias"]

    length = tokens.shape[1]
    x = jnp.asarray(params["wte/weight"])[tokens] + params["wpe/weight"][:length]
    hidden = {"embedding": x}
    for block in (f"h/{layer}" for layer in range(LAYERS)):
        qkv = dense(norm(x, f"{block}/ln_1"), f"{block}/attn/c_attn")
        q, k, v = jnp.moveaxis(qkv.reshape(*tokens.shape, 3, HEADS, -1), 2, 0)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
        shares = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -1e30))
        x += dense(
            jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(x.shape), f"{block}/attn/c_proj"
        )
        inner = jax.nn.gelu(dense(norm(x, f"{block}/ln_2"), f"{block}/mlp/c_fc"))
        hidden[block] = x = x + dense(inner, f"{block}/mlp/c_proj")
    return norm(x, "ln_f") @ params["wte/weight"].T, hidden


def encode(
    sentences: Sequence[trace_data.Sentence], labels: dict[str, list[str]]
) -> trace_data.Split:
    """A word's label goes on its last subword, where the model has read all of it."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    ids, lengths = np.full((len(sentences), LENGTH + 1), END), np.zeros(len(sentences), int)
    annotations = {name: np.full((len(sentences), LENGTH), -1) for name in labels}
    for row, sentence in enumerate(sentences):
        end = 1
        for index, word in enumerate(sentence.tokens):
            pieces = tokenizer.encode(" " * bool(index) + word).ids
            if end + len(pieces) > LENGTH:
                break
            ids[row, end : end + len(pieces)], end = pieces, end + len(pieces)
            for name, names in labels.items():
                if (label := sentence.labels[name][index]) is not None:
                    annotations[name][row, end - 1] = names.index(label)
        lengths[row] = end
    return trace_data.Split(ids[:, :-1], ids[:, 1:], annotations=annotations, lengths=lengths)


def treebank(path: str) -> trace_data.Task:
    sentences = trace_data.read_corpus(path)
    labels = {
        name: sorted({label for s in sentences for label in s.labels[name] if label})
        for name in ("upos", "deprel")
    }
    splits = {"train": [s for i, s in enumerate(sentences) if i % 5], "val": sentences[::5]}
    return trace_data.Task(
        {name: encode(group, labels) for name, group in splits.items()},
        name=f"DistilGPT-2 on {Path(path).name}",
        labels=labels,
        notes=[f"Sentences are cut after the last word that fits in {LENGTH} subwords."],
    )


def fine_tune(data: trace_data.Split, folder: Path) -> None:
    params, optimiser = jax.device_put(pretrained()), optax.adam(5e-5)
    moments = optimiser.init(params)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Params, moments: Any, inputs: Any, targets: Any, weights: Any) -> Any:
        def loss(params: Params) -> jax.Array:
            losses = optax.softmax_cross_entropy_with_integer_labels(
                forward(params, inputs)[0], targets
            )
            return jnp.sum(losses * weights) / weights.sum()

        change, moments = optimiser.update(jax.grad(loss)(params), moments)
        return optax.apply_updates(params, change), moments

    folder.mkdir(parents=True, exist_ok=True)
    for number in range(SAVED_STEPS[-1] + 1):
        if number:
            rows = np.random.default_rng(number).choice(len(data), BATCH, replace=False)
            params, moments = step(
                params, moments, data.inputs[rows], data.targets[rows], data.weights[rows]
            )
        if number in SAVED_STEPS:
            safetensors.numpy.save_file(
                jax.device_get(params), folder / f"step_{number}.safetensors"
            )


def check() -> None:
    import torch
    import transformers

    tokens = np.random.default_rng(0).integers(END, size=(2, LENGTH))
    theirs = (
        transformers.GPT2LMHeadModel.from_pretrained(REPOSITORY).eval()(torch.tensor(tokens)).logits
    )
    ours = np.asarray(forward(pretrained(), jnp.asarray(tokens))[0])
    np.testing.assert_allclose(ours, theirs.detach().numpy(), atol=2e-3)
    print(
        f"Largest difference {abs(ours - theirs.detach().numpy()).max():.1e}, in logits up "
        f"to {abs(ours).max():.0f}."
    )


def main(corpus: str, out: str) -> None:
    task, folder = treebank(corpus), Path(out) / "checkpoints"
    if not (folder / f"step_{SAVED_STEPS[-1]}.safetensors").exists():
        fine_tune(task.splits["train"], folder)
    shapes = jax.eval_shape(lambda params: params, pretrained())
    # A Lanczos vector is as large as the model, 330 MB, so few are kept.
    settings = {
        "curvature.k": 1,
        "curvature.basis_size": 5,
        "curvature.examples": 4,
        "curvature.trace_samples": 4,
        "performance.examples": 64,
        "dimension.examples": 192,
        "probes.fit_tokens": 1024,
        "probes.test_tokens": 1024,
        "probes.ridge": 0.05,
    }
    trajectory = trace_jax.open_checkpoints(folder, like={"params": shapes})
    print(
        trace_analysis.analyse(
            trace_jax.from_function(forward),
            task,
            trajectory,
            Path(out) / "analysis",
            settings=settings,
        )
    )


if __name__ == "__main__":
    if sys.argv[1:] == ["--check"]:
        check()
    elif len(sys.argv) == 3:
        main(*sys.argv[1:])
    else:
        sys.exit(__doc__)
