import numpy as np
import pytest
import transformers

from encoder_models import save_word_pieces
from trace_data.encoder_skills import encoder_skill
from trace_data.errors import DataError
from trace_data.formats.skill_examples import SECOND_TEXT
from trace_data.skill import Example
from trace_data.skill_tasks import answers_of
from trace_data.tokenizer import load_tokenizer

CLASSES = ("no", "yes")


@pytest.fixture
def made(tmp_path):
    save_word_pieces(tmp_path)

    def skill(kind, *examples, **options):
        options = {"objective": "masked", "window": 12} | options
        examples = [Example(place, *example) for place, example in enumerate(examples)]
        return encoder_skill("s", kind, examples, load_tokenizer(tmp_path), **options)

    return skill


def rows(skill, folder):
    """Each row's example and option, what the model reads, and what it should fill in."""
    name, split = load_tokenizer(folder).inner.id_to_token, skill.split
    ids, real = split.inputs["input_ids"], split.inputs["attention_mask"]
    read = [" ".join(map(name, row[kept])) for row, kept in zip(ids, real, strict=True)]
    return list(
        zip(*skill.predictions(), read, map(name, split.targets[split.weights > 0]), strict=True)
    )


def test_each_token_of_an_option_is_masked_in_turn_and_the_prompt_never(made, tmp_path):
    skill = made("pairs", ("the dog", (" barks", " bark")), ("the [MASK] barks", (" dog", " a"), 1))
    assert rows(skill, tmp_path) == [
        (0, 0, "[CLS] the dog [MASK] ##s [SEP]", "bark"),
        (0, 0, "[CLS] the dog bark [MASK] [SEP]", "##s"),
        (0, 1, "[CLS] the dog [MASK] [SEP]", "bark"),
        (1, 0, "[CLS] the [MASK] bark ##s [SEP]", "dog"),
        (1, 1, "[CLS] the [MASK] bark ##s [SEP]", "a"),
    ]
    assert skill.rights.tolist() == [0, 1]
    spanning = made("completions", ("the do", ("g",)))
    assert rows(spanning, tmp_path) == [(0, 0, "[CLS] the [MASK] [SEP]", "dog")]


def test_an_example_that_cannot_be_scored_is_left_out_and_named(made):
    fine, long, empty = ("the", (" dog",)), ("the " * 10, ("dog",)), ("the", (" ",))
    skill = made("completions", fine, long, empty, fine)
    assert ([x.place for x in skill.examples], skill.owners.tolist()) == ([0, 3], [0, 1])
    assert "longer than 12 tokens (counting from 0: 1)" in skill.notes[1]
    assert "no token to score (counting from 0: 2)" in skill.notes[2]


def test_a_text_is_read_whole_with_a_fixed_share_masked(made, tmp_path):
    texts = ("", ("the dog barks " * 25,)), ("", ("dog",))
    skill = made("text", *texts)
    split, tokenizer = skill.split, load_tokenizer(tmp_path)
    is_masked = split.inputs["input_ids"] == tokenizer.inner.token_to_id("[MASK]")
    np.testing.assert_array_equal(is_masked, split.weights > 0)
    assert np.bincount(skill.predictions()[0]).tolist() == [15, 1]
    assert split.weights.shape[1] == 12
    assert not np.isin(split.targets[is_masked], [*tokenizer.start, *tokenizer.closing]).any()
    np.testing.assert_array_equal(made("text", *texts).split.weights, split.weights)
    assert not np.array_equal(made("text", *texts, seed=1).split.weights, split.weights)


def test_a_classifier_reads_what_transformers_would_give_it(made, tmp_path):
    texts = [("the dog", "a cat barks"), ("dog " * 20, "cat"), ("dog " * 9, "cat " * 7)]
    texts += [("dog " * 6, "cat " * 6), ("cat " * 20,)]
    examples = [(SECOND_TEXT.join(x), CLASSES, index % 2) for index, x in enumerate(texts)]
    skill = made("labels", *examples, objective="classes", classes=CLASSES)
    peer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for row, text in enumerate(texts):
        expected = peer(*text, truncation=True, max_length=12, padding="max_length")
        assert {name: x[row].tolist() for name, x in skill.split.inputs.items()} == dict(expected)
    assert (skill.split.targets.tolist(), skill.chance) == ([0, 1, 0, 1, 0], 0.5)
    assert skill.notes == ["4 of 5 texts are cut at their end, to 12 tokens."]


def test_single_texts_and_pairs_of_texts_pool_with_their_token_types(made):
    single, pair = (
        made("labels", (SECOND_TEXT.join(x), CLASSES, 0), objective="classes", classes=CLASSES)
        for x in (["dog"], ["dog", "cat"])
    )
    types = answers_of([single, pair])[0].inputs["token_type_ids"]
    assert types.tolist() == [[0, 0, 0, 0, 0], [0, 0, 0, 1, 1]]


def test_a_kind_that_the_model_cannot_score_is_refused(made):
    with pytest.raises(DataError, match="is a classifier"):
        made("text", ("", ("dog",)), objective="classes", classes=CLASSES)
    with pytest.raises(DataError, match="is no classifier"):
        made("labels", ("dog", CLASSES))
    with pytest.raises(DataError, match="or twice"):
        made("completions", ("[MASK] [MASK]", ("dog",)))
