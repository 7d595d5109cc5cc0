"""A skill's rows hold the tokens that TRL trains on and that lm-evaluation-harness scores."""

import json
from pathlib import Path

import datasets
import numpy as np
import pytest
import transformers
import trl

from chat_tokenizers import save_chat_tokenizer
from trace_data import DataError, skill_reading
from trace_data.skill_reading import read_skills

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
SPECIAL = """</s> <s> <|im_start|> <|im_end|> <start_of_turn> <end_of_turn> <|start_header_id|>
<|end_header_id|> <|eot_id|> <|system|> <|user|> <|assistant|> <|end|> <|start|> <|message|>
<|channel|> <|return|> <|call|> <|im_sep|>""".split()  # noqa: SIM905
TEXT = "The dogs bark.\n\nThe dog barks. Yes, hello there! No.  Question: Answer: user assistant\n"


def save_tokenizer(folder, template=None, starts=False):
    return save_chat_tokenizer(folder, TEXT, SPECIAL, template, starts)


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def skill_of(folder, records, **options):
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    (skill,) = read_skills(folder / "a.jsonl", folder, **options)
    return skill


def labelled_ids(skill, row, option=None):
    """What the model reads for an option, and its labels as PyTorch has them."""
    split = skill.split
    cells = np.isin(split.branches[row], [0] if option is None else [0, option + 1])
    inputs, targets = split.inputs[row, cells].tolist(), split.targets[row, cells].tolist()
    assert inputs[1:] == targets[:-1]
    labels = np.where(split.weights[row, cells] > 0, targets, -100)
    return [*inputs, targets[-1]], [-100, *labels.tolist()]


def scored_text(peer, skill, row=0, option=None):
    return peer.decode([x for x in labelled_ids(skill, row, option)[1] if x >= 0])


def assert_as_trl(folder, peer, records, **settings):
    sizes = {"n_embd": 4, "n_head": 1, "n_layer": 1, "n_positions": 8}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(peer), **sizes))
    config = trl.SFTConfig(folder / "out", use_cpu=True, bf16=False, max_length=None, **settings)
    data = datasets.Dataset.from_list(records)
    trained = trl.SFTTrainer(model, config, train_dataset=data, processing_class=peer).train_dataset
    skill = skill_of(folder, records, end_token=True)
    assert len(skill) == len(trained)
    for row, theirs in enumerate(trained):
        assert labelled_ids(skill, row) == (theirs["input_ids"], theirs["labels"])


def turns(*texts, system=""):
    roles = ["user", "assistant"] * len(texts)
    said = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return [{"role": "system", "content": system}] * bool(system) + said


@pytest.mark.parametrize(
    "name",
    """smollm2 smollm2_training qwen2_5 qwen3 gemma gemma3 llama3 llama3_1 llama3_1_v2 mistral
    mistral_v3 phi3 phi4 olmo3_think gptoss""".split(),  # noqa: SIM905
)
def test_conversations_have_trl_s_ids_and_mask(tmp_path, name, monkeypatch):
    from transformers.utils import chat_template_utils

    from trace_data.chat import TODAY

    clock = type("Clock", (), {"now": lambda: TODAY})
    monkeypatch.setattr(chat_template_utils, "datetime", clock)
    peer = save_tokenizer(tmp_path, template(name), starts=True)
    chats = [turns("hello", "Yes, hello there!"), turns("Yes ", "\nYes ")]
    if name not in ("gemma", "mistral_v3"):  # these refuse a system turn
        chats.append(turns("hello", " The dog barks.", system="No."))
    if name != "qwen3":  # TRL trains on another template, with a think block in every turn
        chats.append(turns("Yes", "Yes", "assistant", " No. ", "hello", "The dogs bark."))
    if name == "llama3_1_v2":  # and here on one that does not end by asking for another turn
        skill = skill_of(tmp_path, [{"messages": chats[-1]}])
        assert scored_text(peer, skill) == "Yes<|eot_id|>No.<|eot_id|>The dogs bark.<|eot_id|>"
    else:
        assert_as_trl(tmp_path, peer, [{"messages": x} for x in chats], assistant_only_loss=True)


def test_tool_calls_have_trl_s_ids_and_mask(tmp_path):
    call = {"type": "function", "function": {"name": "add", "arguments": {"x": "<é>"}}}
    messages = [
        *turns("hello"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "7"},
        {"role": "assistant", "content": "Yes"},
    ]
    tools = json.dumps([{"type": "function", "function": {"name": "add", "description": "<é>"}}])
    peer = save_tokenizer(tmp_path, template("qwen2_5"))
    records = [{"messages": messages, "tools": tools}]
    assert_as_trl(tmp_path, peer, records, assistant_only_loss=True)


@pytest.mark.parametrize("starts", [False, True])
def test_completions_have_trl_s_ids_and_mask(tmp_path, starts):
    peer = save_tokenizer(tmp_path, template("smollm2"), starts)
    pairs = [("The dog", " barks."), ("The dog ", "barks"), ("The do", "gs"), ("No.", "Yes</s>")]
    assert_as_trl(tmp_path, peer, [{"prompt": x, "completion": y} for x, y in pairs])
    *prompt, answer = turns("hello", "No.", "Yes", "The dog barks.")
    assert_as_trl(tmp_path, peer, [{"prompt": prompt, "completion": [answer]}])


def test_a_template_that_rewrites_earlier_turns(tmp_path):
    peer = save_tokenizer(tmp_path, template("qwen3"))
    messages = turns("a", "<think>\nhm\n</think>\n\nYes", "Yes", "No.", "c", "Bye")
    messages[3]["tool_calls"] = [{"name": "f", "arguments": "{}"}]
    skill = skill_of(tmp_path, [{"messages": messages}])
    assert labelled_ids(skill, 0)[0] == peer.apply_chat_template(messages)["input_ids"]
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    expected = f"Yes<|im_end|>\nNo.\n{call}<|im_end|>\n<think>\n\n</think>\n\nBye<|im_end|>\n"
    assert scored_text(peer, skill) == expected


@pytest.mark.parametrize("name", ["smollm2", "smollm2_training"])
def test_a_turn_of_weight_0_is_not_scored(tmp_path, name):
    peer, messages = save_tokenizer(tmp_path, template(name)), turns(*"abcdef")
    messages[3]["weight"] = 0
    skill = skill_of(tmp_path, [{"messages": messages}, {"messages": messages[1:]}])
    assert scored_text(peer, skill) == scored_text(peer, skill, 1) == "b<|im_end|>\nf<|im_end|>\n"


def test_a_system_turn_that_the_template_refuses_opens_the_user_s(tmp_path):
    peer = save_tokenizer(tmp_path, template("gemma"))
    records = [{"messages": turns("a", "b", system="c")}, {"messages": turns(*"abcd")[1:]}]
    skill = skill_of(tmp_path, records)
    merged = peer.apply_chat_template(turns("c\n\na", "b"))
    assert (len(skill), labelled_ids(skill, 0)[0]) == (1, merged["input_ids"])
    assert "refuses a system turn" in str(skill.notes) and "must alternate" in skill.notes[-1]


def test_where_a_template_is_found_and_the_plain_one(tmp_path):
    peer, records = save_tokenizer(tmp_path, starts=True), [{"messages": turns(*"abcd")}]
    skill = skill_of(tmp_path, records)
    plain = "<s>User: a\n\nAssistant: b</s>\n\nUser: c\n\nAssistant: d</s>"
    assert peer.decode(labelled_ids(skill, 0)[0]) == plain and "no chat template" in skill.notes[1]
    assert scored_text(peer, skill) == " b</s> d</s>"

    def first_word(**extra):
        skill = skill_of(tmp_path, [records[0] | extra])
        return peer.decode(labelled_ids(skill, 0)[0]).split()[0]

    body = " {% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "legacy" + body}))
    assert first_word() == "legacy"
    named = [{"name": name, "template": name + body} for name in ("tool_use", "default")]
    config = json.loads((file := tmp_path / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(config | {"chat_template": named}))
    assert (first_word(), first_word(tools=[{"name": "f"}])) == ("default", "tool_use")
    (tmp_path / "chat_template.jinja").write_text("{{ strftime_now('%Y') }}" + body)
    assert first_word() == "2024"
    (tmp_path / "chat_template.jinja").write_text("{% for")
    with pytest.raises(DataError, match=r"chat template in .* cannot be read"):
        first_word()


@pytest.mark.parametrize("starts", [False, True])
def test_each_option_is_scored_on_its_own_tokens_after_one_context(tmp_path, starts):
    peer = save_tokenizer(tmp_path, starts=starts)
    options = ["dog", "dog barks", "dog barks", "dogs", "☃"]
    records = [{"prompt": x, "choices": options, "answer": "B"} for x in ("No. The", "No. The ")]
    skill, context = skill_of(tmp_path, records), len(peer("No. The").input_ids)
    for option, text in enumerate(options):
        ids = peer(f"No. The {text}").input_ids
        expected = (ids, [-100] * context + ids[context:])
        assert labelled_ids(skill, 0, option) == labelled_ids(skill, 1, option) == expected
    assert np.count_nonzero(skill.split.branches[0] == 0) == context - 1
    assert (skill.chance, skill.rights.tolist()) == (pytest.approx(0.2), [1, 1])
    assert "In 2 examples a wrong option is the same" in skill.notes[-1]


def test_a_pair_s_sentences_are_scored_whole_after_the_start_token_and_a_space(tmp_path):
    peer = save_tokenizer(tmp_path)
    pairs = [("The dogs bark.", "The dogs barks."), ("Yes", "No."), ("The dog", "The dog barks")]
    skill = skill_of(tmp_path, [{"sentence_good": x, "sentence_bad": y} for x, y in pairs])
    for row, option in np.ndindex(3, 2):
        ids = peer(f" {pairs[row][option]}").input_ids
        assert labelled_ids(skill, row, option) == ([peer.bos_token_id, *ids], [-100, *ids])


def test_only_what_follows_a_gap_is_scored(tmp_path):
    peer, options = save_tokenizer(tmp_path), {"option1": "The dog", "option2": "Yes", "answer": 2}
    skill = skill_of(tmp_path, [{"sentence": x, **options} for x in ("_ barks.", "No. _ barks.")])
    assert {scored_text(peer, skill, *place) for place in np.ndindex(2, 2)} == {" barks."}
    assert peer.decode(labelled_ids(skill, 1, 0)[0]) == "No. The dog barks."


def test_preferences_in_conversation_share_their_context(tmp_path):
    peer = save_tokenizer(tmp_path, template("smollm2"))
    chosen, rejected = turns("a", "b", "c", "Yes"), turns("a", "b", "c", "No.")
    skill = skill_of(tmp_path, [{"chosen": chosen, "rejected": rejected}])
    assert labelled_ids(skill, 0, 1)[0] == peer.apply_chat_template(rejected)["input_ids"]
    assert [scored_text(peer, skill, 0, n) for n in (0, 1)] == [
        "Yes<|im_end|>\n",
        "No.<|im_end|>\n",
    ]


@pytest.mark.parametrize("starts", [False, True])
def test_every_token_of_a_document_is_scored_once(tmp_path, starts):
    peer, texts = save_tokenizer(tmp_path, starts=starts), [TEXT, "Yes", TEXT * 2]
    skill = skill_of(tmp_path, [{"text": text} for text in texts], window=5)
    owners, scored = skill.predictions()[0], skill.split.targets[skill.split.weights > 0]
    assert [peer.decode(scored[owners == n]) for n in range(3)] == texts
    assert skill.split.inputs.shape[1] == 5
    assert np.all(skill.split.inputs[:, 0] == peer.bos_token_id) == starts


def test_a_completion_is_scored_without_an_end_token_unless_it_has_one(tmp_path):
    peer, answers = save_tokenizer(tmp_path), [" barks.", " barks.</s>"]
    skill = skill_of(tmp_path, [{"prompt": "The dog", "completion": x} for x in answers])
    assert [scored_text(peer, skill, row) for row in (0, 1)] == answers


def test_long_examples_are_left_out_and_never_cut(tmp_path, monkeypatch):
    save_tokenizer(tmp_path)
    records = [{"prompt": "The", "completion": " dog" * count} for count in (5, 6, 5, 400)]
    skill = skill_of(tmp_path, records, window=5)
    assert [example.place for example in skill.examples] == [0, 2]
    assert "2 of 4 records are longer than the model's 5 tokens (counting from 0: 1, 3)" in str(
        skill.notes
    )
    with pytest.raises(DataError, match="3 of 3 records are longer"):
        skill_of(tmp_path, records[:3], window=4)
    monkeypatch.setattr(skill_reading, "_CELLS", 1000)
    skill = skill_of(tmp_path, records[:1] * 20 + records[3:])
    assert skill.split.inputs.shape == (20, 5) and "counting from 0: 20" in skill.notes[-1]


def test_a_folder_is_a_skill_for_each_data_file(tmp_path):
    save_tokenizer(tmp_path)
    (folder := tmp_path / "grammar" / "more").mkdir(parents=True)
    for name in ("b.1.txt", "a.txt", "README.txt", ".hidden.txt", "more/a.txt", "plot.png"):
        (folder.parent / name).write_text("The dog barks.")
    skills = read_skills(folder.parent, tmp_path / "tokenizer.json")
    assert [(x.name, x.group) for x in skills] == [(x, "grammar") for x in ("a", "b.1", "more/a")]
    assert read_skills(folder, tmp_path, name="mine")[0].group == "mine"
    (one,) = read_skills(folder / "a.txt", tmp_path, name="mine")
    assert (one.name, one.group) == ("mine", "")


def test_an_encoder_s_skill_keeps_the_notes_on_its_file(tmp_path):
    save_tokenizer(tmp_path)
    records = [{"text": "The dog", "label": label} for label in ("b", -1, "a")]
    skill = skill_of(tmp_path, records, objective="classes", classes=("a", "b"))
    assert (skill.kind, skill.split.targets.tolist()) == ("labels", [1, 0])
    assert "1 of 3 records have no answer" in skill.notes[-1]


def test_a_masked_model_is_given_no_conversation(tmp_path):
    save_tokenizer(tmp_path)
    with pytest.raises(DataError, match="holds conversations"):
        skill_of(tmp_path, [{"messages": turns("a", "b")}], objective="masked")


def test_columns_apply_to_the_files_of_a_folder_that_have_them(tmp_path):
    save_tokenizer(tmp_path)
    (folder := tmp_path / "both").mkdir()
    (folder / "a.csv").write_text("Q,R\nThe,dog")
    (folder / "b.txt").write_text("The dog barks.")
    skills = read_skills(folder, tmp_path, columns={"prompt": "Q", "completion": "R"})
    assert [skill.kind for skill in skills] == ["completions", "text"]
    with pytest.raises(DataError, match="names body"):
        read_skills(folder / "b.txt", tmp_path, columns={"text": "body"})
