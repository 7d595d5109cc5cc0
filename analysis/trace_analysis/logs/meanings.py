"""What a logged metric is, as far as its name tells.

A wrong direction would turn learning into forgetting, so a name that leaves doubt is unknown.
"""

import dataclasses
import functools
import re
from typing import Literal

Kind = Literal[
    "loss",
    "perplexity",
    "error",  # any other measure in which lower is better
    "accuracy",
    "reward",
    "score",  # any other in which higher is better
    "gradient_norm",
    "rate",  # the learning rate
    "setting",  # any other value that the trainer sets, such as a loss scale
    "epoch",
    "clock",  # times, counters, throughput and the machine's load
    "unknown",
]
Direction = Literal["lower", "higher"]


@dataclasses.dataclass(frozen=True)
class Meaning:
    kind: Kind
    split: str = ""  # "train", "val", "test", or empty if the name does not say
    is_plain: bool = False  # the name says no more than its kind and its split, as `eval_loss`

    @property
    def better(self) -> Direction | None:
        if self.kind in ("loss", "perplexity", "error"):
            return "lower"
        return "higher" if self.kind in ("accuracy", "reward", "score") else None

    @property
    def logarithmic(self) -> bool | None:
        """None leaves it to the values."""
        if self.kind in ("perplexity", "gradient_norm"):
            return True
        return None if self.kind in ("loss", "error", "unknown") else False


def _words(pattern: str) -> re.Pattern[str]:
    """Finds whole words, in a name whose words are set apart by spaces."""
    return re.compile(rf"(?<![^ ])(?:{pattern})(?![^ ])")


_SPLITS = {"train": "train", "training": "train", "test": "test"}
_SPLITS |= dict.fromkeys(("eval", "evaluation", "val", "valid", "validation", "dev"), "val")
# The first that fits counts.
_KINDS: dict[Kind, re.Pattern[str]] = {
    "clock": _words(
        r"(run|wall)?time(stamp)?s?|timing|timers?|elapsed|duration|eta|ms|dt|secs?|seconds?|speed|"
        r"throughput|t?flop?s|mfu|tps|mem|memory|percentage|progress|seen|consumed|"
        r"(num|total|global|current|max|n) (input )?(steps?|tokens|samples|examples|updates)$|"
        r"^(steps?|iters?|iterations?|tokens|samples|examples|episodes?|batch( idx)?)$"
    ),
    "rate": _words(r"lr\d*|learning rate"),
    "epoch": _words(r"^(current )?epochs?$"),
    "setting": _words(r"(loss|grad) scaler?|batch size|momentum|weight decay|^wd$|^temperature$"),
    # Statistics of a measure and terms of an objective, which need not fall as a model learns.
    "unknown": _words(
        r"std|stdev|stddev|stderr|sem|var|variance|diff|difference|delta|gap|ratio|count|frac|"
        r"weight|coef|coeff|threshold|penalty|chosen|rejected|best|ref|"
        r"(z|aux|auxiliary|router|balance|balancing|kl|reg|l1|l2|commit|commitment|entropy) loss|"
        r"loss (z|aux|kl|reg|entropy)|policy|pg|ppo|actor|critic|value loss|loss value|vf|"
        r"adv|adversarial|gan|generator|discriminator|(d|g|gen|disc) loss|loss (d|g|gen|disc)"
    ),
    "gradient_norm": _words(r"(total |global )?(grad(ient)?s? (l2 |2 0 )?norm|gnorm|gradnorm)"),
    "perplexity": _words(r"ppl|perplexity"),
    "error": _words(r"bpb|bpc|bits per (byte|char|character)|wer|cer|mse|rmse|mae|err|error|fid"),
    "loss": _words(r"loss(es)?|nll|xent|^ce$"),
    "accuracy": _words(r"acc\d*|accuracy|accuracies|exact match|em|len norm"),
    "reward": _words(r"rewards?|rew"),
    "score": _words(
        r"f1|bleu\d*|sacrebleu|rouge\w*|meteor|chrf|precision|recall|auc|auroc|mcc|matthews|"
        r"pearsonr?|spearmanr?|m?iou|mrr|ndcg|psnr|ssim|pass (at )?\d+|mc[12]$"
    ),
}
_PLAIN = ("loss", "acc", "accuracy", "ppl", "perplexity", "grad norm", "lr", "learning rate")


def _split_up(name: str) -> list[str]:
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"[^\W_]+", apart.replace("cross entropy", "xent"))


@functools.cache
def meaning_of(name: str) -> Meaning:
    """The last part of a path decides if it can, so that `time_qa/acc` is an accuracy."""
    words = _split_up(name)
    split = next((_SPLITS[word] for word in words if word in _SPLITS), "")
    for part in (_split_up(name.rpartition("/")[2]), words):
        text = " ".join(word for word in part if word not in _SPLITS)
        text = re.sub(r"cross entropy", "xent", text)
        if kind := next((kind for kind, found in _KINDS.items() if found.search(text)), None):
            is_plain = " ".join(word for word in words if word not in _SPLITS) in _PLAIN
            is_of_batches = kind == "loss" and is_plain and not split
            return Meaning(kind, "train" if is_of_batches else split, is_plain)
    return Meaning("unknown", split)
