"""Layouts: every toolkit's spelling of a row gives the same example, and a broken row is never read as another kind."""

import copy
import json
import random
import subprocess
import sys
from dataclasses import replace

import pytest

from prefnb.data.examples import Example, TokenIds
from prefnb.data.layouts import canonical
from prefnb.data.loading import convert, load_examples
from prefnb.data.questions import held_out_rows, question_groups
from prefnb.data.readers import split_texts
from prefnb.errors import ConfigError, DataError


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def sharegpt(speaker, value):
    return {"from": speaker, "value": value}


SYSTEM, ASK = said("system", "Be brief."), said("user", "Capital?")
GOOD, BAD = said("assistant", "Oslo."), said("assistant", "Bergen.")
EARLIER = [said("user", "Hi"), said("assistant", "Hello.")]
SCHEMA = {"name": "capital", "parameters": {"type": "object", "properties": {"of": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": SCHEMA}]
CALL = {"name": "capital", "arguments": {"of": "Norway"}}
CALLED = said("assistant", "", tool_calls=[{"type": "function", "function": CALL}])
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello.\n\nHuman: Capital?\n\nAssistant: "


def pair(prompt, chosen=(GOOD,), rejected=(BAD,), **more):
    answers = tuple(answer if isinstance(answer, str) else list(answer) for answer in (chosen, rejected))
    return Example(kind="preference", prompt=prompt, answers=answers, pairs=((0, 1),), **more)


def single(kind, prompt, answer, **more):
    return Example(kind=kind, prompt=prompt, answers=(answer,), **more)


def ranked(pairs, scores):
    return Example(kind="preference", prompt="p", answers=("a", "b", "c"), pairs=pairs, scores=scores)


def choice(label, choices=("no", "yes")):
    return Example(kind="choice", prompt="p", answers=choices, label=label)


ANSWERS = {"chosen": "Oslo.", "rejected": "Bergen."}
ABC = {"prompt": "p", "answers": ["a", "b", "c"]}
NO_YES = {"prompt": "p", "choices": ["no", "yes"]}
CASES = {
    "text pair": ({"prompt": "It is", "chosen": " a", "rejected": " b", "id": 4}, pair("It is", " a", " b")),
    "implicit text": ({"chosen": "It is blue", "rejected": "It is black"}, pair("It is", " blue", " black")),
    "nothing shared": ({"chosen": "Paris ", "rejected": "London"}, pair("", "Paris ", "London")),
    "message pair": ({"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]}, pair([ASK])),
    "implicit messages": ({"chosen": [*EARLIER, ASK, GOOD], "rejected": [*EARLIER, ASK, BAD]}, pair([*EARLIER, ASK])),
    "equal conversations": ({"chosen": [ASK, GOOD], "rejected": [ASK, GOOD]}, pair([ASK], [GOOD], [GOOD])),
    "UltraFeedback": (
        {
            "prompt": "Capital?",
            "chosen": [ASK, GOOD],
            "rejected": [ASK, BAD],
            "messages": [ASK, GOOD],
            "score_chosen": 8,
        },
        pair([ASK]),
    ),
    "prompt repeated": ({"prompt": [SYSTEM, ASK], "chosen": [ASK, GOOD], "rejected": [ASK, BAD]}, pair([SYSTEM, ASK])),
    "prompt continued": ({"prompt": EARLIER, "chosen": [ASK, GOOD], "rejected": [ASK, BAD]}, pair([*EARLIER, ASK])),
    "text answers": ({"prompt": [ASK], **ANSWERS}, pair([ASK])),
    "text prompt": ({"prompt": "Capital?", "chosen": GOOD, "rejected": [BAD]}, pair([ASK])),
    "messages with the answer": ({"messages": [ASK, GOOD], **ANSWERS}, pair([ASK])),
    "Orca": ({"system": "Be brief.", "question": "Capital?", **ANSWERS}, pair([SYSTEM, ASK])),
    "Orca without system": ({"system": "", "input": "Capital?", **ANSWERS}, pair([ASK])),
    "hh-rlhf": ({"chosen": TRANSCRIPT + "Oslo.", "rejected": TRANSCRIPT + "Bergen."}, pair([*EARLIER, ASK])),
    "hh-rlhf oddities": (
        {"chosen": TRANSCRIPT, "rejected": TRANSCRIPT + "Human: eh?\n\nAssistant: No."},
        pair([*EARLIER, ASK], [said("assistant", "")], [said("assistant", "Human: eh?\n\nAssistant: No.")]),
    ),
    "Alpaca pair": ({"instruction": "Capital?", "input": "", "output": "Unread.", **ANSWERS}, pair([ASK])),
    "ShareGPT pair": (
        {"conversations": [sharegpt("human", "Capital?")], **{k: sharegpt("gpt", v) for k, v in ANSWERS.items()}},
        pair([ASK]),
    ),
    "OpenAI pair": (
        {"input": {"messages": [ASK], "tools": TOOLS}, "preferred_output": [CALLED], "non_preferred_output": [BAD]},
        pair([ASK], [CALLED], tools=TOOLS),
    ),
    "NeMo pair": ({"prompt": "p", "chosen_response": "a", "Rejected Response": "b"}, pair("p", "a", "b")),
    "NeMo RL": (
        {"context": [ASK], "completions": [{"rank": 0, "completion": [GOOD]}, {"rank": 1, "completion": [BAD]}]},
        pair([ASK], scores=(1, 0)),
    ),
    "scores": (ABC | {"scores": [1, 3, 1]}, ranked(((1, 0), (1, 2)), (1, 3, 1))),
    "ranks": (ABC | {"ranks": [2, 3, 1]}, ranked(((0, 1), (2, 0), (2, 1)), (1, 0, 2))),
    "all tied": (ABC | {"scores": [2, 2, 2]}, ranked((), (2, 2, 2))),
    "votes": (ABC | {"pairs": [[2, 0], [0, 2]]}, ranked(((2, 0), (0, 2)), None)),
    "no votes": (ABC | {"pairs": []}, ranked((), None)),
    "index": (NO_YES | {"label": 0}, choice(0)),
    "class name": (NO_YES | {"label": "Yes"}, choice(1)),
    "boolean": ({"prompt": "p", "choices": ["Yes", "No"], "label": True}, choice(0, ("Yes", "No"))),
    "boolean as index": ({"prompt": "p", "choices": ["a", "b"], "label": True}, choice(1, ("a", "b"))),
    "letter": ({"question": "p", "options": ["no", "yes"], "answer": "B"}, choice(1)),
    "unlabelled": (NO_YES, choice(None)),
    "completion": ({"prompt": "p ", "completion": "007"}, single("completion", "p ", "007")),
    "message completion": ({"prompt": [ASK], "completion": [GOOD]}, single("completion", [ASK], [GOOD])),
    "thumbs down": ({"prompt": "p", "completion": "a", "label": False}, single("unpaired", "p", "a", label=False)),
    "thumbs up": (
        {"messages": [*EARLIER, ASK, GOOD], "label": 1},
        single("unpaired", [*EARLIER, ASK], [GOOD], label=True),
    ),
    "Alpaca": (
        {"instruction": "Capital?", "input": "Norway", "output": "Oslo.", "system": "Be brief.", "text": "Unread."}
        | {"history": [["Hi", "Hello."]]},
        single("completion", [SYSTEM, *EARLIER, said("user", "Capital?\nNorway")], [GOOD]),
    ),
    "Dolly": ({"instruction": "Capital?", "context": "", "response": "Oslo."}, single("completion", [ASK], [GOOD])),
    "NeMo": ({"input": "Capital?", "output": "Oslo."}, single("completion", "Capital?", " Oslo.")),
    "NeMo chat": (
        {"system": "Be brief.", "mask": "User", "type": "VALUE_TO_TEXT"}
        | {"conversations": [sharegpt("User", "Capital?") | {"label": None}, sharegpt("Assistant", "Oslo.")]},
        single("conversation", [SYSTEM, ASK], [GOOD]),
    ),
    "messages": (
        {"prompt": "Hi", "response": "Hello.", "messages": [*EARLIER, ASK, GOOD | {"weight": 0}], "tools": []},
        single("conversation", EARLIER[:1], [EARLIER[1], ASK, GOOD | {"weight": 0}]),
    ),
    "content parts": (
        {"messages": [said("USER", [{"type": "text", "text": "Capi"}, {"type": "text", "text": "tal?"}]), GOOD]},
        single("conversation", [ASK], [GOOD]),
    ),
    "ShareGPT tools": (
        {
            "conversations": [ASK, sharegpt("Function-Call", json.dumps(CALL)), sharegpt("observation", "Oslo"), GOOD],
            "tools": json.dumps([SCHEMA]),
        },
        single("conversation", [ASK], [CALLED, said("tool", "Oslo"), GOOD], tools=TOOLS),
    ),
    "OpenAI functions": (
        {
            "messages": [ASK, said("assistant", None, function_call=CALL | {"arguments": '{"of": "Norway"}'})],
            "functions": [SCHEMA],
        },
        single("conversation", [ASK], [CALLED], tools=TOOLS),
    ),
    "text": ({"text": "Once.", "url": "x"}, single("text", "", "Once.")),
    "question and answer": ({"Question": "Capital?", "Answer": "Oslo."}, single("completion", [ASK], [GOOD])),
    "roles as columns": (
        {"system": "Be brief.", "user": "Capital?", "assistant": "Oslo."},
        single("completion", [SYSTEM, ASK], [GOOD]),
    ),
    "judged answer": (
        {"query": "Capital?", "reply": "Oslo.", "label": "Thumbs up"},
        single("unpaired", [ASK], [GOOD], label=True),
    ),
    "user and pair": ({"user": "The capital?", **ANSWERS}, pair([said("user", "The capital?")])),
    "lettered options": ({"question": "p", "A": "no", "B": "yes", "answer": "B"}, choice(1)),
    "winner by letter": (
        {"question": "Capital?", "Answer A": "Bergen.", "Answer B": "Oslo.", "Winner": "b"},
        pair([ASK]),
    ),
    "winner from 0": (
        {"prompt": "Capital?", "response_0": "Bergen.", "response_1": "Oslo.", "better_response_id": 1},
        pair([ASK]),
    ),
    "winner from 1": (
        {"instruction": "Capital?", "output_1": "Oslo.", "output_2": "Bergen.", "preference": 1},
        pair([ASK]),
    ),
    "arena": ({"conversation_a": [ASK, BAD], "conversation_b": [ASK, GOOD], "winner": "model_b"}, pair([ASK])),
    "tie": (
        {"question": "Capital?", "A": "Oslo.", "B": "Bergen.", "winner": "tie (bothbad)"},
        replace(pair([ASK]), pairs=()),
    ),
    "ms-swift": ({"messages": [*EARLIER, ASK, GOOD], "rejected_response": "Bergen."}, pair([*EARLIER, ASK])),
    "Fireworks": (
        {"chosen": {"messages": [ASK, GOOD], "tools": TOOLS}, "rejected": {"messages": [ASK, BAD]}},
        pair([ASK], tools=TOOLS),
    ),
    "Bedrock": (
        {"system": [{"text": "Be brief."}], "messages": [ASK, GOOD]},
        single("conversation", [SYSTEM, ASK], [GOOD]),
    ),
    "Gemini": (
        {
            "systemInstruction": {"parts": [{"text": "Be brief."}]},
            "contents": [ASK, {"role": "model", "parts": [{"text": "Oslo."}]}],
        },
        single("conversation", [SYSTEM, ASK], [GOOD]),
    ),
    "Firefly": ({"conversation": [{"human": "Capital?", "assistant": "Oslo."}]}, single("conversation", [ASK], [GOOD])),
    "template variables": (
        {"messages": [ASK, GOOD], "chat_template_kwargs": {"terse": True}, "documents": ["Atlas"]},
        single("conversation", [ASK], [GOOD], variables={"terse": True, "documents": [{"text": "Atlas"}]}),
    ),
    "token ids": ({"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}, single("text", TokenIds(), "(5) (6) 7")),
    "pair of token ids": ({"prompt_ids": [5], "chosen_ids": [6, 1], "rejected_ids": [7]}, pair("5", "6 1", "7")),
    "prompt alone": ({"id": 1, "prompt": "p"}, Example(kind="prompt", prompt="p", answers=())),
}


@pytest.mark.parametrize(("row", "expected"), CASES.values(), ids=CASES)
def test_a_layout_is_recognised_and_converts_to_an_equal_example(row, expected, tmp_path):
    untouched = copy.deepcopy(row)
    (example,) = load_examples([row])
    assert example == expected and type(example.label) is type(expected.label) and row == untouched
    convert([row], tmp_path / "out.jsonl")
    assert list(load_examples(tmp_path / "out.jsonl")) == [expected]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": None, **ANSWERS}, "field 'prompt' is missing or null"),
        ({"prompt": "p", "chosen": "a"}, "unknown layout.*'rejected' is missing"),
        ({"prompt": "p", "reply": "a"}, r"unknown layout.*\['prompt', 'reply'\]"),
        ({"Prompt": "p", "Completion": 7.0}, "field 'Completion' must be text"),
        ({"prompt": "p", "completion": "a", "label": "maybe"}, "field 'label' must be true or false"),
        ({"prompt": [ASK], "chosen": [], "rejected": [BAD]}, "field 'chosen' has no turns"),
        ({"chosen": [ASK, GOOD], "rejected": [EARLIER[0], BAD]}, "field 'chosen' must have a prompt in common"),
        ({"chosen": "Human: a\n\nAssistant: b", "rejected": "Human: c\n\nAssistant: d"}, "no prompt in common"),
        ({"messages": [ASK]}, "field 'messages' has no assistant's turn"),
        ({"messages": [ASK, {"role": "assistant"}]}, r"field 'messages' \(turn 2\) has no content"),
        ({"messages": [said("narrator", "x"), GOOD]}, "unknown role 'narrator'"),
        ({"messages": [said("user", [{"type": "image_url"}]), GOOD]}, "only text can be trained on"),
        ({"messages": [ASK, GOOD], "tools": "[{"}, "field 'tools' must be valid JSON"),
        ({"messages": [SYSTEM, ASK, GOOD], "system": "Ramble."}, "field 'system' differs"),
        ({"conversations": [ASK, GOOD], "mask": "Assistant"}, "field 'mask'"),
        ({"input": {}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}, "field 'input.messages' is missing"),
        ({"instruction": "a", "output": "b", "history": [["only"]]}, "field 'history'"),
        (ABC, "'scores', 'ranks' or 'pairs'"),
        (ABC | {"scores": [1, 2]}, "2 values for 3 answers"),
        (ABC | {"scores": [1, 2, float("nan")]}, "finite"),
        (ABC | {"scores": [1, 2, 3], "ranks": [1, 2, 3]}, "contradicts"),
        (ABC | {"pairs": [[0, 3]]}, "index from 0 to 2"),
        (ABC | {"pairs": [[1, 1]]}, "two different"),
        (
            {"prompt": "p", "answers": ["a"] * 10_000, "scores": [*range(10_000)]},
            "10,000 answers, and the limit is 1,024",
        ),
        ({"question": "q", "response_a": "x", "response_b": "y", "winner": 1}, "field 'winner' must be A, B, tie"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "unshifted"),
        ({"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1]}, "several packed examples"),
        ({"messages": [ASK, GOOD], "images": ["cat.png"]}, "field 'images' is filled"),
        (NO_YES | {"label": 2}, "field 'label' must be an index from 0 to 1"),
        (NO_YES | {"label": "perhaps"}, "one of the choices"),
        ({"prompt": "p", "choices": ["only"]}, "two or more"),
    ],
)
def test_a_broken_row_is_named_with_its_field(row, message):
    with pytest.raises(DataError, match=f"the list, row 1: .*{message}"):
        load_examples([row])


@pytest.mark.parametrize(
    ("case", "key"),
    [
        *[("text pair", "prompt"), ("Alpaca pair", "rejected"), ("Alpaca", "instruction"), ("Alpaca", "output")],
        *[("thumbs down", "label"), ("completion", "completion"), ("ShareGPT pair", "chosen"), ("NeMo", "output")],
    ],
)
def test_a_row_that_lost_a_field_is_not_read_as_another_layout(case, key):
    whole = CASES[case][0]
    for torn in [{name: value for name, value in whole.items() if name != key}, whole | {key: None}]:
        for rows, number in [([torn, whole], 1), ([whole] * 150 + [torn], 151)]:
            with pytest.raises(DataError, match=f"row {number}: field '{key}' is missing"):
                load_examples(rows)


def test_only_nemo_files_called_test_may_lack_answers(tmp_path):
    (path := tmp_path / "test.jsonl").write_text('{"prompt": "p", "completion": "a"}\n{"prompt": "q"}')
    with pytest.raises(DataError, match="line 2: field 'completion'"):
        load_examples(path)
    examples = load_examples(path, split="test")
    convert(examples, tmp_path / "out.jsonl")
    assert [each.kind for each in examples] == ["completion", "prompt"]
    assert load_examples(tmp_path / "out.jsonl") == examples


def test_one_system_prompt_puts_the_whole_file_in_chat_format():
    row = {"prompt": "Capital?", **ANSWERS}
    assert list(load_examples([row, row | {"system": "Be brief."}, row])) == [
        pair([ASK]),
        pair([SYSTEM, ASK]),
        pair([ASK]),
    ]


def test_layouts_mix_only_within_one_kind_of_verdict():
    for names in [("completion", "text", "content parts"), ("text pair", "scores", "OpenAI pair")]:
        assert list(load_examples([CASES[name][0] for name in names])) == [CASES[name][1] for name in names]
    with pytest.raises(DataError, match=r"row 3: .*laid out as 'labelled completions'"):
        load_examples([CASES[name][0] for name in ("completion", "completion", "thumbs down")])


def test_any_damage_to_a_row_gives_a_data_error_or_an_example_that_converts():
    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    rng, refused = random.Random(0), 0
    values = [
        None,
        "",
        " ",
        "x",
        "[",
        0,
        -1,
        2.5,
        True,
        float("nan"),
        [],
        {},
        [[]],
        [None],
        ["x"],
        {"a": 1},
        ASK,
        [GOOD],
    ]
    for _ in range(1500):
        row = json.loads(json.dumps(rng.choice(list(CASES.values()))[0]))
        node, key = rng.choice(list(places(row)))
        node[key] = rng.choice(values)
        if rng.random() < 0.1:
            del node[key]
        try:
            examples = load_examples([row])
        except DataError as error:
            assert "row 1" in str(error)
            refused += 1
        else:
            written = json.loads(json.dumps(canonical(examples[0])))
            assert "NaN" in json.dumps(row) or load_examples([written]) == examples, row
    assert 600 < refused < 1300


def test_an_implicit_prompt_rebuilds_both_texts_and_cuts_no_word():
    rng, words = random.Random(0), ["a", "an", "and", " ", " ", "\n", ".", "é", "3.1"]
    for _ in range(3000):
        start, *ends = ("".join(rng.choices(words, k=rng.randrange(7))) for _ in range(3))
        texts = [start + end for end in ends]
        prompt, answers = split_texts(texts)
        assert [prompt + answer for answer in answers] == texts
        for text, answer in zip(texts, answers, strict=True):
            assert prompt.split() + answer.split() == text.split()
            assert answer.strip() or not text.strip()
        whole = [text.split()[:-1] for text in (start, *texts)]
        assert len(prompt.split()) >= min(map(len, whole))  # and no shared word is left out of it


def test_ranked_rows_give_exactly_the_strict_preferences():
    rng = random.Random(0)
    for _ in range(200):
        ranks = [rng.randrange(4) for _ in range(rng.randrange(2, 7))]
        row = {"prompt": "p", "answers": list("abcdef"[: len(ranks)])}
        by_rank, by_score = load_examples([row | {"ranks": ranks}, row | {"scores": [-rank for rank in ranks]}])
        expected = [(a, b) for a, high in enumerate(ranks) for b, low in enumerate(ranks) if high < low]
        assert sorted(by_rank.pairs) == sorted(by_score.pairs) == expected


def test_columns_map_gather_and_hide():
    row = {"Question": "p", "A": "no", "B": "yes", "C": "", "label": "geography", "right": 1}
    choices = load_examples([row], {"prompt": "question", "choices": ["A", "B", "C"], "label": "right"})
    assert list(choices) == [choice(1)] and choices.unused == ("label",)
    (completion,) = load_examples([row], {"prompt": "question", "completion": "B", "label": None})
    assert completion == single("completion", "p", "yes")
    (swapped,) = load_examples([{"prompt": "p", **ANSWERS}], {"chosen": "rejected", "rejected": "chosen"})
    assert swapped == pair("p", "Bergen.", "Oslo.")
    assert load_examples([{"prompt": "p", **ANSWERS}], {"text": "chosen"})[0].kind == "text"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"columns": {"promt": "q"}}, ConfigError, "Did you mean 'prompt'"),
        ({"columns": {"q": "prompt"}}, ConfigError, "prefnb's name comes first"),
        ({"columns": ["q"]}, ConfigError, "must be a dict"),
        ({"columns": {"prompt": "query"}}, DataError, r"'query', but the columns found are \['q', 'a'\]"),
        ({"columns": {"prompt": "q"}}, DataError, "unknown layout"),
        ({"on_bad_row": "ignore"}, ConfigError, "'error' or 'skip'"),
        ({"prompt_template": "{q} {answer}"}, DataError, "'answer', which is missing"),
        ({"prompt_template": "{q.__class__} {a}"}, DataError, "which is missing"),
        ({"prompt_template": "{q!r} {a}"}, ConfigError, "plainly"),
        ({"prompt_template": "{q {a}"}, ConfigError, "prompt_template"),
    ],
)
def test_wrong_options_are_explained(options, error, message):
    with pytest.raises(error, match=message):
        load_examples([{"q": "p", "a": "b"}], **options)


def test_a_prompt_template_names_any_field():
    rows = [{"Year": 1990, "q": "{a}?", "a": "b"}, {"Year": 1991, "q": "And?"}]
    options = {"prompt_template": "In {year}: {q}\nA: {a}."}
    answered, unanswered = load_examples(rows, split="test", **options)
    assert answered == single("completion", "In 1990: {a}?\nA:", " b.")
    assert unanswered == Example(kind="prompt", prompt="In 1991: And?\nA:", answers=())
    with pytest.raises(DataError, match="row 2: field 'a' is missing"):
        load_examples(rows, **options)


def test_odd_rows_are_kept_and_mentioned(caplog):
    rows = [{"problem": "Capital?", **ANSWERS}, {"problem": "Capital?", "chosen": "", "rejected": "Bergen."}]
    examples = load_examples(rows)
    assert len(examples) == 2 and examples.unused == ("problem",)
    assert "an empty prompt" in caplog.text and "an empty answer" in caplog.text


def test_a_column_that_holds_something_is_read_or_named(caplog):
    row = {"row_id": 1, "prompt": "Translate.", "response": "dog", "note": ""}
    load_examples([row])
    load_examples([row | {"input": "Hund"}], {"input": None})
    assert not caplog.messages
    assert load_examples([row] * 200 + [row | {"input": "Hund"}]).unused == ("row_id", "note", "input")
    assert "Columns not used: input (" in caplog.text


def test_advice_is_right_or_absent():
    ticket = {"Ticket": "T-7", "Date": "12/03/2026", "Agent reply": "It ships today.", "Customer": "Where is it?"}
    advice = []
    for row in (ticket, ticket | {"Stars": 1}, ticket | {"Draft": "We lost it."}, {"x": "It is so.", "y": "So it is."}):
        with pytest.raises(DataError) as refusal:
            load_examples([row])
        advice.append(str(refusal.value).partition("columns=")[2])
    assert advice[1:] == ["", "", ""]
    (example,) = load_examples([ticket], json.loads(advice[0].rstrip(".")))
    assert example == single("completion", [said("user", "Where is it?")], [said("assistant", "It ships today.")])


def test_one_message_to_a_row(tmp_path):
    chats = [[*EARLIER, ASK, GOOD], [SYSTEM, ASK, BAD]]
    rows = [{"Case": name, "turn": 5 * at, **turn} for name, chat in enumerate(chats) for at, turn in enumerate(chat)]
    shuffled = rows[:1] + random.Random(0).sample(rows[1:], 6)
    expected = load_examples([{"messages": chat} for chat in chats])
    assert load_examples(shuffled, {"conversation_id": "Case"}) == expected
    (path := tmp_path / "log.csv").write_text(
        "chat_id,speaker,text\n1,Human,Capital?\n,Bot,Oslo.\n2,Human,Hi\n2,Cat,Mew\n"
    )
    examples = load_examples(path, on_bad_row="skip")
    assert list(examples) == [single("conversation", [ASK], [GOOD])] and "line 5" in examples.problems[0]
    (path := tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    assert load_examples(path) == load_examples(chats) == expected


def test_held_out_rows_share_no_question_with_the_rest():
    rng = random.Random(0)

    def answer():
        return f" {rng.choice(['The', 'Sure. It', 'Well,'])} {rng.random()}"

    asked = [f"Be brief.\nWhat is number {number // 5}?" for number in range(500)]
    implicit = [{"chosen": question + answer(), "rejected": question + answer()} for question in asked]
    chats = [
        {"messages": [said("system", answer()), said("user", question), GOOD, said("user", answer()), BAD]}
        for question in asked
    ]
    for rows in (implicit, chats):
        marks = held_out_rows(question_groups(load_examples(rows)), 50)
        held, trained = (
            {question for question, mark in zip(asked, marks, strict=True) if mark == side} for side in (True, False)
        )
        assert len(held) == 10 and held.isdisjoint(trained)


def test_examples_are_a_sequence_and_a_source():
    examples = load_examples([CASES["text pair"][0], CASES["scores"][0]])
    assert list(examples[::-1]) == [examples[-1], examples[0]] and examples[1:].layout == "pairs"
    again = load_examples([replace(examples[0], origin="by hand")])
    assert again[0].origin == "by hand" and load_examples(examples) == examples


def test_reading_imports_nothing_heavy():
    script = "import sys; from prefnb.data.loading import load_examples; load_examples([{'text': 'a'}]);"
    script += "print({'torch', 'transformers', 'datasets', 'pandas', 'pyarrow'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"
