"""How a Hugging Face Trainer trained: its optimiser, schedule, batches and loss."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from trace_jax.checkpoints import read
from trace_jax.checkpoints.discover import is_trainers
from trace_jax.checkpoints.schedules import checked_rates, stated_rates
from trace_jax.checkpoints.torch import CLASS
from trace_jax.checkpoints.trajectory import Trajectory, paths_of

Record = Mapping[str, Any]
# The Trainer's own, which stand in where its arguments were not saved.
_DEFAULTS: dict[str, Any] = {
    "optim": "adamw_torch",
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "weight_decay": 0.0,
    "max_grad_norm": 1.0,
    "label_smoothing_factor": 0.0,
    "gradient_accumulation_steps": 1,
    "seed": 42,
}
_ALL_TOKENS = "average_tokens_across_devices"
_OTHER_LOSSES = r"DPO|GRPO|KTO|ORPO|CPO|PPO|RLOO|BCO|XPO|GKD|NashMD|Reward|Distillation"


@dataclasses.dataclass(frozen=True)
class TorchOptimiser:
    kind: Literal["adamw", "adam", "sgd"]
    weight_decay: float  # of the tensors that have any
    betas: tuple[float, float]
    epsilon: float
    momentum: float = 0.0
    nesterov: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TrainerSettings:
    """None stands for what the checkpoints do not say."""

    rates: np.ndarray  # of the update that takes each step to the next
    last: int  # the last checkpoint's step
    optimiser: TorchOptimiser
    batch_size: int  # over all devices and accumulated batches
    is_batch_known: bool  # in examples. Packed rows hold several, and arguments may be missing
    steps_per_epoch: float | None  # to within one step
    clip_norm: float  # 0 is none
    label_smoothing: float
    max_length: int | None
    scored: Literal["all", "answers"] | None  # the tokens that had a loss
    packing: bool
    seed: int
    losses: Mapping[int, float]  # the mean training loss since the entry before, by step
    refusal: str  # why no fork can go on with this training, if none can
    assumed: tuple[str, ...]  # in sentences

    def rate(self, step: int) -> float:
        """Of the update that takes `step` to `step + 1`."""
        return float(self.rates[min(step, len(self.rates) - 1)])


def settings_of(trajectory: Trajectory) -> TrainerSettings | None:
    """None if no Trainer saved these checkpoints."""
    paths = {step: path for step, path in paths_of(trajectory).items() if is_trainers(path)}
    if not paths:
        return None
    last = max(paths)
    state = read.read_json(paths[last] / read.TRAINER_STATE)
    log = [entry for entry in state.get("log_history") or () if "step" in entry]
    given = read.read_trainers(paths[last] / read.TRAINER_ARGUMENTS)
    arguments, saved = _DEFAULTS | given, read.read_trainers(paths[last] / read.TRAINER_OPTIMISER)
    groups = [group for group in saved.get("param_groups", ()) if group["params"]]
    total = max(last, state.get("max_steps") or 0)
    peak = groups[0].get("initial_lr") if groups else None
    stated = (
        stated_rates(given | ({"learning_rate": peak} if peak else {}), total) if given else None
    )
    following = {last: float(groups[0]["lr"])} if groups and groups[0].get("lr") is not None else {}
    rates = checked_rates(stated, _logged(log, "learning_rate"), following, total)
    is_streamed = (state.get("num_train_epochs") or 0) > 2**62
    refusals = _refusals(arguments, groups, log, has_rates=rates is not None)
    return TrainerSettings(
        rates=np.ones(1) if rates is None else rates,
        last=last,
        optimiser=_optimiser(arguments, groups),
        batch_size=_batch_size(arguments, state),
        is_batch_known=bool(given) and not given.get("packing"),
        steps_per_epoch=last / state["epoch"] if state.get("epoch") and not is_streamed else None,
        clip_norm=arguments["max_grad_norm"] or 0.0,
        label_smoothing=arguments["label_smoothing_factor"],
        max_length=given.get("max_length") or given.get("max_seq_length"),
        scored=_scored(given),
        packing=bool(given.get("packing")),
        seed=arguments["seed"],
        losses=_logged(log, "loss"),
        refusal=next(refusals, ""),
        assumed=tuple(_assumed(given, paths[last], is_interpolated=rates is not stated)),
    )


def _logged(log: Sequence[Record], name: str) -> dict[int, float]:
    return {x["step"]: x[name] for x in log if isinstance(x.get(name), int | float)}


def _optimiser(arguments: Record, groups: Sequence[Record]) -> TorchOptimiser:
    """A saved one has the last word, since a script may have given the Trainer its own."""
    if not groups:
        stated = dict(re.findall(r"(\w+)=([^,\s]+)", arguments.get("optim_args") or ""))
        betas = arguments["adam_beta1"], arguments["adam_beta2"]
        return TorchOptimiser(
            "sgd" if arguments["optim"].lower() == "sgd" else "adamw",
            arguments["weight_decay"],
            betas,
            arguments["adam_epsilon"],
            float(stated.get("momentum", 0)),
            stated.get("nesterov", "").lower() in ("true", "1", "yes"),
        )
    group = groups[0]
    is_adamw = group.get("decoupled_weight_decay", True)
    return TorchOptimiser(
        "sgd" if "nesterov" in group else "adamw" if is_adamw else "adam",
        max(x.get("weight_decay", 0.0) for x in groups),
        tuple(group.get("betas", (0, 0))),
        group.get("eps", 0),
        group.get("momentum", 0),
        group.get("nesterov", False),
    )


def _batch_size(arguments: Record, state: Record) -> int:
    """The state has that of one process, after any search for a size that fits in memory."""
    own = state.get("train_batch_size") or arguments.get("per_device_train_batch_size", 8)
    processes = (arguments.get("distributed_state") or {}).get("num_processes", 1)
    if (arguments.get("accelerator_config") or {}).get("split_batches"):
        processes = 1
    # Processes that each hold a part of the model, or of a sequence, read the same examples.
    for axis in ("tp_size", "cp_size", "sp_size"):
        processes //= (arguments.get("parallelism_config") or {}).get(axis) or 1
    return own * arguments["gradient_accumulation_steps"] * max(1, processes)


def _scored(arguments: Record) -> Literal["all", "answers"] | None:
    """Left to itself, TRL goes by the data's columns. A plain Trainer is given the labels."""
    if arguments.get("assistant_only_loss") or arguments.get("completion_only_loss"):
        return "answers"
    return "all" if arguments.get("completion_only_loss") is False else None


def _refusals(
    arguments: Record, groups: Sequence[Record], log: Sequence[Record], has_rates: bool
) -> Iterator[str]:
    loss = "Forks train by the cross-entropy of the examples, and this training"
    if method := re.search(_OTHER_LOSSES, arguments.get(CLASS, "").rpartition(".")[2]):
        yield f"{loss} was by {method[0]}."
    if any(name.startswith("reward") for entry in log for name in entry):
        yield f"{loss} logged rewards."
    if not str(kind := arguments.get("loss_type") or "nll").endswith("nll"):
        yield f"{loss} had loss_type={kind!r}."
    optimiser, name = "Forks train with AdamW, Adam or SGD, and this training", arguments["optim"]
    if not re.fullmatch(r"(paged_)?adamw(_\w+)?|sgd", name.lower()):
        yield f"{optimiser} had optim={name!r}."
    for group in groups:
        is_known = "nesterov" in group or "amsgrad" in group or "torch" not in name.lower()
        if not is_known or any(map(group.get, ("amsgrad", "maximize", "dampening", "ns_steps"))):
            yield f"{optimiser} was given another optimiser, or a variant such as AMSGrad."
    constants = {str([x.get(k) for k in ("lr", "initial_lr", "betas", "eps")]) for x in groups}
    if len(constants) > 1 or len({x.get("weight_decay") or 0 for x in groups} - {0}) > 1:
        yield "Forks train at one rate and one decay, and this training had several, as LoRA+ has."
    if not has_rates:
        yield "Nothing in the checkpoints says what the learning rate was."


def _assumed(arguments: Record, checkpoint: Path, is_interpolated: bool) -> Iterator[str]:
    if not arguments:
        yield (
            "There is no training_args.bin, so the Trainer's defaults are assumed for whatever "
            "optimizer.pt does not hold: AdamW, with the gradient clipped at 1."
        )
    if is_interpolated:
        yield (
            "The rate is drawn in straight lines between those that were logged, since no schedule "
            "in the Trainer's arguments gives them."
        )
    files = (checkpoint / name for name in (read.CONFIG, read.ADAPTER_CONFIG))
    config = next(map(read.read_json, filter(Path.exists, files)), {})
    if (kept := config.get("dtype") or config.get("torch_dtype")) in ("bfloat16", "float16"):
        yield f"The training rounded its weights to {kept} at each step, and forks keep float32."
    elif half := next((name for name in ("bf16", "fp16") if arguments.get(name)), ""):
        yield f"The training computed in {half}, and forks compute in float32."
    if rate := config.get("lora_dropout"):
        yield f"The training had a lora_dropout of {rate:g}, and forks have none."
    # The option came with the version that first counted tokens across accumulated batches.
    if arguments.get("gradient_accumulation_steps", 1) > 1 and _ALL_TOKENS not in arguments:
        yield "The training gave each accumulated batch one weight, and forks give each token one."
    order = arguments.get("train_sampling_strategy", "random")
    if arguments.get("group_by_length"):  # its name before transformers 5
        order = "group_by_length"
    if order != "random":
        yield f"The training took its examples in the order {order!r}, and forks shuffle them."
    if arguments.get("neftune_noise_alpha"):
        yield "The training added NEFTune's noise to the embeddings, and forks do not."
