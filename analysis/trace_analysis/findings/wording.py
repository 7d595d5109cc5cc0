"""What a report calls the splits `train` and `val`.

Of a model that was trained elsewhere, only the user knows what it saw: a file's name or a `split`
field is about the corpus. Unless the user says, the splits are two samples of that corpus.
"""

import dataclasses
import re

from trace_analysis.store.index import LIVE
from trace_analysis.store.stored_run import StoredRun
from trace_data.corpus import SPLIT_NAMES
from trace_data.windows import NOT_ITS_SPLITS

_SAMPLES = {"val": "sample A", "train": "sample B"}
_MEASURE = re.compile(r"\b(validation|training) (loss|accuracy|curvature score|performance)", re.I)
# "Training" is also the process, as in "training diverged".
_DATA = re.compile(
    r"\b(validation(?= [a-z])|training(?= (examples|tokens|text|lines|against|and [\d,]+ )))", re.I
)
_WHAT_SAMPLES_ARE = (
    "Samples A and B are parts of one corpus, stored as the splits val and train. The model "
    "was trained elsewhere, and may have seen both or neither."
)


def _sample(found: re.Match[str]) -> str:
    return _SAMPLES[SPLIT_NAMES.get(found[1].lower(), "train")]


def _cased(text: str, found: re.Match[str]) -> str:
    return text[0].upper() + text[1:] if found[0][0].isupper() else text


@dataclasses.dataclass(frozen=True)
class Wording:
    of_samples: bool = False

    def split(self, name: str) -> str:
        """For a legend or a table."""
        return _SAMPLES.get(name, name) if self.of_samples else name

    def of(self, text: str) -> str:
        """Our own text, never a user's: "Training loss" becomes "Corpus loss (sample B)"."""
        if not self.of_samples:
            return text
        text = _MEASURE.sub(lambda x: _cased(f"corpus {x[2]} ({_sample(x)})", x), text)
        return _DATA.sub(lambda x: _cased(_sample(x), x), text)

    @property
    def explanation(self) -> str:
        return _WHAT_SAMPLES_ARE if self.of_samples else ""


def _names_training_data(corpus: str) -> bool:
    """Of `--corpus`, as in `train=a.txt,val=b.txt`."""
    return any(item.strip().startswith("train=") for item in corpus.split(","))


def wording_of(run: StoredRun) -> Wording:
    manifest = run.manifest
    if manifest.trained_here or LIVE in run.index.stamps.values():
        return Wording()
    if corpus := manifest.config.get("corpus"):
        return Wording(not _names_training_data(corpus))
    return Wording(NOT_ITS_SPLITS in manifest.notes)
