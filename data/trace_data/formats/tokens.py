"""Characters as tokens, and the text that needs them."""

import re
from collections.abc import Sequence

from trace_data.corpus import Sentence

SPACE = "▁"
_SAMPLE = 1000  # sentences
_HAN_OR_HIRAGANA = "\u3040-\u309f\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
_THAI_TO_KHMER = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"
# More letters than a word of those scripts has.
_UNSPACED = re.compile(f"(?:[{_HAN_OR_HIRAGANA}].*?){{5}}|[{_THAI_TO_KHMER}]{{14}}")


def as_characters(sentence: Sentence) -> Sentence:
    """Each character has its word's labels. The space between words is a token with none."""
    words = sentence.tokens
    owners = [owner for index, word in enumerate(words) for owner in [None, *[index] * len(word)]]
    labels = {
        name: [None if owner is None else values[owner] for owner in owners[1:]]
        for name, values in sentence.labels.items()
    }
    return Sentence(list(SPACE.join(words)), labels, sentence.split, text=sentence.text)


def is_unspaced(sentences: Sequence[Sentence]) -> bool:
    """Whether most of the text is in scripts that put no space between words, and is not split."""
    words = [word for sentence in sentences[:_SAMPLE] for word in sentence.tokens]
    return 2 * sum(len(word) for word in words if _UNSPACED.search(word[:100])) > sum(
        map(len, words)
    )
