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
_KINDS: dict[Kind, re.Pattern[str]] = {
    "clock": _words(
        r"(run|wall)?time(stamp)?s?|wall|timing|timers?|elapsed|duration|eta|ms|dt|secs?|seconds?|"
        r"^s$|per s|speed|throughput|t?flop?s|mfu|[ftuw]ps|mem|memory|system|percentage|progress|"
        r"(num|total|global|current|consumed|n) (input )?(steps?|tokens|samples|examples|updates)|"
        r"(tokens|samples) seen|^(steps?|iters?|iterations?|tokens|samples|episodes?|batch idx)$"
    ),
    "setting": _words(
        r"(loss|grad) scaler?|batch size|bsz|momentum|weight decay|^wd$|^temperature$|"
        r"grad(ient)? acc(um|umulation)?"
    ),
    "rate": _words(r"lr\d*( adam| adam w| sgd)?|learning rate"),
    "epoch": _words(r"^(current )?epochs?$"),
    "gradient_norm": _words(r"grad(ient)?s? (l2 |2 0 )?norm|gnorm|gradnorm"),
    "perplexity": _words(r"ppl|perplexity"),
    "error": _words(
        r"bpb|bpc|bits per (byte|char|character)|wer|cer|r?mse|mae|fid|"
        r"(?<!no )(?<!zero )(?<!without )error(?! (free|detection|correction|recovery|reduction))"
    ),
    "loss": _words(r"loss(es)?|nll|xent|cross ?entropy( loss)?|^ce$"),
    "accuracy": _words(r"acc\d*|accuracy|accuracies|exact match|em|len norm"),
    "score": _words(
        r"f1|bleu\d*|sacrebleu|rouge\w*|meteor|chrf|precision|recall|auc|auroc|mcc|matthews|"
        r"pearsonr?|spearmanr?|m?iou|mrr|ndcg|psnr|ssim|pass (at )?\d+|^mc[12]$|success rate|"
        r"rewards margins|m ap\d*"
    ),
    "reward": _words(r"rewards?|rew|episod(e|ic) return"),
}
# These make it another quantity than the measure that it names, such as that one's spread.
_DERIVED = _words(
    r"std|stdev|stddev|stderr|err|se|sem|var|variance|diff|difference|delta|gap|change|drop|"
    r"increase|decrease|ratio|count|num|frac|fraction|weight|coef|coeff|threshold|penalty|mask|"
    r"nan|spikes?|neg|negative|chosen|rejected|ref|non score|discriminator"
)
# Terms of an objective, and objectives whose target moves. They need not fall as a model learns.
_NO_MEASURE_OF_FIT = _words(
    r"z|aux|auxiliary|router|balance|balancing|lb|kl|kld|reg|l2|commit|commitment|vq|"
    r"(?<!cross )entropy|ent|policy|pg|ppo|actor|critic|value|vf|q|qf\d*|td|alpha|"
    r"adv|adversarial|gan|generator|discriminator|disc|gen|d|g|forget"
)
_PLAIN = re.compile(
    r"(epoch |batch )?(loss|acc|accuracy|ppl|perplexity|reward|grad norm|lr|learning rate)"
    r"( step| epoch)?"
)


def _text(name: str) -> str:
    """Its words in lower case, less those for a split."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return " ".join(word for word in words if word not in _SPLITS)


def _kind_in(text: str) -> Kind:
    """What is named last counts: `time_qa_loss` is a loss, and `loss_time` a time."""
    ends = {kind: x.end() for kind, words in _KINDS.items() for x in words.finditer(text)}
    return max(ends, key=ends.__getitem__, default="unknown")


def _telling_part(name: str) -> str:
    """Of a path, the last part; or from a folder that is just a kind, as in `rewards/format`.

    Other folders are tasks and data sets, whose names may hold any word.
    """
    parts = [text for text in map(_text, name.split("/")) if text] or [""]
    if _kind_in(parts[-1]) == "unknown":
        for place, part in enumerate(parts):
            if any(words.fullmatch(part) for words in _KINDS.values()):
                return " ".join(parts[place:])
    return parts[-1]


@functools.cache
def meaning_of(name: str) -> Meaning:
    text, part = _text(name), _telling_part(name)
    splits = [_SPLITS[word] for word in re.findall(r"[a-z]+", name.lower()) if word in _SPLITS]
    found = Meaning(_kind_in(part), splits[-1] if splits else "", bool(_PLAIN.fullmatch(text)))
    is_derived = (found.better or found.kind == "gradient_norm") and _DERIVED.search(part)
    if is_derived or (found.kind == "loss" and _NO_MEASURE_OF_FIT.search(text)):
        return Meaning("unknown", found.split)
    if found.kind == "loss" and found.is_plain and not found.split:  # a trainer's, on its batches
        return dataclasses.replace(found, split="train")
    return found
