"""`heads` against GPT-2's known heads, and `refined_coefficient` against devinterp."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import trace_analysis
import trace_jax
from calibration.page import Table
from trace_data import Split, Task
from trace_data.task import target_labels
from trace_data.token_ids import induction_task, next_token_split

_KNOWN = {"L5H5": 0.93, "L6H9": 0.92, "L7H10": 0.91, "L5H1": 0.91, "L7H2": 0.83, "L4H11": 0.99}
_GPT2_START = 50256
_RESTRICTIONS = {"L0H1": "l0h1", "L1H1": "l1h1"}
_N_BETA, _LOCALISATION, _STEP_SIZE, _STEPS, _CHAINS, _EXAMPLES = 30.0, 300.0, 2e-4, 600, 8, 256


def _measured(source: Any, task: Task, out: Path, signal: str, **settings: Any) -> Any:
    """Indexed by metric and label."""
    model = trace_jax.from_pretrained(source)
    assert model.init is not None
    variables = model.init(jax.random.key(0))
    trajectory = trace_jax.Trajectory([0], lambda step: variables)
    named = {f"{signal}.{name}": value for name, value in settings.items()}
    trace_analysis.analyse(model, task, trajectory, out, signals=[signal], settings=named)
    return trace_analysis.open_run(out).metrics.set_index(["metric", "label"]).sort_index()


def _cell(value: float, error: float) -> str:
    return f"{value:.3g} ± {error:.1g}"


def _gpt2(work: Path) -> Table:
    block = np.random.default_rng(0).integers(_GPT2_START, size=(16, 50))
    split = next_token_split(np.hstack([np.full((16, 1), _GPT2_START), block, block, block[:, :1]]))
    task, how = (
        Task({"train": split, "val": split}),
        {"examples": 16, "repeats": 16, "ablate": False},
    )
    found, rows = _measured("openai-community/gpt2", task, work / "gpt2", "heads", **how), []
    for head, known in _KNOWN.items():
        metric = "previous_token" if head == "L4H11" else "induction"
        own, rank = found.loc[metric, head], found.loc[metric].value.rank(ascending=False)[head]
        rows.append([head, f"`{metric}`", f"{known}", _cell(own.value, own.stderr), f"{rank:.0f}"])
    return Table("gpt2", ["Head", "Score", "Known", "Ours", "Rank of 144"], rows)


def _sequences(split: Split) -> np.ndarray:
    return np.hstack([split.inputs, split.targets[:, -1:]]).astype(np.int64)


def _trained_neox(task: Task, folder: Path) -> Any:
    import torch
    import transformers

    if not folder.exists():
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": task.vocabulary}
        config = transformers.GPTNeoXConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
        network = transformers.GPTNeoXForCausalLM(config)
        adam = torch.optim.Adam(network.parameters(), 3e-3)
        ids = torch.tensor(_sequences(task.splits["train"])).split(32)
        for step, batch in enumerate(ids * 3):
            adam.param_groups[0]["lr"] = 3e-3 * min(1, 3 - step / len(ids))
            network(batch, labels=batch).loss.backward()
            adam.step()
            adam.zero_grad()
        network.save_pretrained(folder)
    return transformers.GPTNeoXForCausalLM.from_pretrained(folder).eval()


def _one_devinterp_chain(network: Any, task: Task, chain: int) -> dict[tuple[str, str], float]:
    """On examples of its own, as each of ours is."""
    import datasets
    from devinterp.slt import llc, sampling, susceptibilities, weight_restrictions

    split, rows = task.splits["train"], chain * _EXAMPLES + np.arange(_EXAMPLES)
    ids = _sequences(split)[rows]
    data = datasets.Dataset.from_dict({"input_ids": ids}).with_format("torch")
    how = {"lr": _STEP_SIZE, "n_beta": _N_BETA, "localization": _LOCALISATION, "init_seed": chain}
    how |= {"batch_size": 16, "num_chains": 1, "num_burnin_steps": _STEPS // 2}
    how |= {"num_draws": 25, "num_steps_bw_draws": _STEPS // 50}
    how |= dict.fromkeys(("batches_per_draw", "num_init_loss_batches"), _EXAMPLES // 16)
    samples = {
        name: sampling.sample(
            network,
            data,
            {"data": data},
            param_masks=weight_restrictions.create_param_masks(network, restriction),
            **how,
        )
        for name, restriction in {"full": "full", **_RESTRICTIONS}.items()
    }
    each = susceptibilities.compute_susceptibilities(samples, "data", include_sampling_task=True)
    read = next_token_split(each["context"]["input_ids"].values.reshape(ids.shape))
    kinds, names = target_labels(task, read, np.arange(len(ids)))["repetition"]
    found = {}
    for head in _RESTRICTIONS:
        # Its own mean includes the burn-in, so the coefficient is read from its draws.
        start = float(llc.compute_llc(samples[head]).init_loss)
        found["llc", head] = _N_BETA * (float(samples[head]["loss_data"].mean()) - start)
        values = each["susceptibilities"]["sus"].sel(wr=head).values.reshape(kinds.shape)
        for kind, name in enumerate(names):
            found["susceptibility", f"{head}, {name}"] = float(values[kinds == kind].mean())
    return found


def _devinterp(work: Path) -> Table:
    task = induction_task(25_000, 0)
    network = _trained_neox(task, work / "neox")
    how = {"n_beta": _N_BETA, "localisation": _LOCALISATION, "step_size": _STEP_SIZE, "by": "head"}
    how |= {"steps": _STEPS, "chains": _CHAINS, "examples": _CHAINS * _EXAMPLES, "parts": "L?H1"}
    ours = _measured(work / "neox", task, work / "refined", "refined_coefficient", **how)
    chains, rows = [_one_devinterp_chain(network, task, chain) for chain in range(_CHAINS)], []
    for metric, label in chains[0]:
        own, theirs = ours.loc[metric, label], np.array([c[metric, label] for c in chains])
        mean, error = theirs.mean(), theirs.std(ddof=1) / _CHAINS**0.5
        apart = abs(own.value - mean) / np.hypot(own.stderr, error)
        cells = _cell(own.value, own.stderr), _cell(mean, error), f"{apart:.1f}"
        rows.append([f"`{metric}`", label, *cells])
    return Table("devinterp", ["Metric", "Of", "Ours", "devinterp", "Errors apart"], rows)


def tables(work: Path) -> Iterator[Table]:
    yield _gpt2(work)
    yield _devinterp(work)
