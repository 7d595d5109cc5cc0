"""Fine-tune DistilGPT-2 on a treebank, and follow its loss, dimension and probes.

    python examples/gpt2.py en_ewt-ud-dev.conllu runs/gpt2

With `--check` in place of the arguments it compares its logits with those of the PyTorch model,
which needs torch and transformers.
"""

import sys
from pathlib import Path

import jax
import numpy as np
import optax
from huggingface_hub import hf_hub_download

import trace_data
import trace_experiments
import trace_jax

REPOSITORY = "distilbert/distilgpt2"


def main(corpus: str, out: str) -> None:
    tokenizer = hf_hub_download(REPOSITORY, "tokenizer.json")
    task = trace_data.subword_task(
        trace_data.read_corpus(corpus), tokenizer, window=32, name=Path(corpus).name
    )
    trace_experiments.train(
        trace_jax.from_pretrained(REPOSITORY),
        task,
        out,
        steps=32,
        optimiser=optax.adam(5e-5),
        batch_size=8,
        checkpoint_every=16,
        signals=["performance", "dimension", "probes"],
    )
    print(Path(out) / "report.html")


def check() -> None:
    import torch
    import transformers

    tokens = np.random.default_rng(0).integers(50_257, size=(2, 32))
    network = transformers.GPT2LMHeadModel.from_pretrained(REPOSITORY).eval()
    theirs = network(torch.tensor(tokens)).logits.detach().numpy()
    model = trace_jax.from_pretrained(REPOSITORY)
    assert model.init is not None
    with jax.default_matmul_precision("highest"):
        ours, _ = model.apply(model.init(jax.random.key(0)), tokens, None)
    np.testing.assert_allclose(ours, theirs, atol=2e-3)
    print(
        f"Largest difference {abs(ours - theirs).max():.1e}, in logits up to {abs(ours).max():.0f}."
    )


if __name__ == "__main__":
    if sys.argv[1:] == ["--check"]:
        check()
    elif len(sys.argv) == 3:
        main(*sys.argv[1:])
    else:
        sys.exit(__doc__)
