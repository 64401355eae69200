"""The seam, special tokens, turns and truncation, on a byte-level BPE and on SentencePiece."""

import io
import os
import random
import re
import tracemalloc
from dataclasses import replace
from datetime import datetime

import pytest
from chats import check_template, marker_tokenizer, stock_templates
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, LlamaTokenizer

from prefnb.data.config import DataConfig, SupervisedDataConfig
from prefnb.data.encoding import ChunkedEncoder, decoded_stretches
from prefnb.data.examples import Example
from prefnb.data.preparing import has_fingerprint, prepare
from prefnb.data.tokenizing import ExampleTokenizer
from prefnb.errors import ConfigError, DataError
from prefnb.testing import tiny_tokenizer

WORDS = ["the", "sky", "is", "blue", "green", "Paris", "four", "two", "help", "gr", "een", "7", "蓝", "é", "😀"]
GAPS = ["", " ", " ", " ", "  ", "\n", "\n\n", ". ", "?"]
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
    "{% else %}[{{ m.role }}] {{ m.content }} [/]{% endif %}{% endfor %}"
)
WITH_TOOLS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.last %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}CALL {{ c.function.name }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def sentencepiece_folder(tmp_path_factory):
    sentencepiece = pytest.importorskip("sentencepiece")
    draw, model = random.Random(0), io.BytesIO()
    lines = (" ".join(draw.choices(WORDS[:9], k=8)) for _ in range(200))
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, vocab_size=320, **options)
    folder = tmp_path_factory.mktemp("sentencepiece")
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return folder


@pytest.fixture(params=["byte-level", "sentencepiece"], scope="module")
def tokenizer(request):
    if request.param == "byte-level":
        return tiny_tokenizer()
    folder = request.getfixturevalue("sentencepiece_folder")
    return LlamaTokenizer.from_pretrained(folder, add_bos_token=True, chat_template=INSTRUCT)


def text(draw, most=6):
    return "".join(draw.choice(GAPS) + draw.choice(WORDS) for _ in range(draw.randint(1, most))) + draw.choice(GAPS)


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def pair(prompt, *answers):
    return Example(kind="preference", prompt=prompt, answers=answers, pairs=((0, 1),))


def scored_text(tokenizer, tokens):
    return [tokenizer.decode(ids[mask]) for ids, mask in zip(tokens.answers, tokens.scored, strict=True)]


def show(tokenizer, tokens):
    return "".join(f"⟦{text}⟧" if on else text for text, on in decoded_stretches(tokenizer, tokens.sequence()))


def agreeing(*sequences):
    return next((at for at, ids in enumerate(zip(*sequences, strict=False)) if len(set(ids)) > 1), len(sequences[0]))


def test_prompt_and_answer_equal_the_joint_encoding(tokenizer):
    draw, tokenize, spanning = random.Random(1), ExampleTokenizer(tokenizer, DataConfig()), 0
    for _ in range(300):
        prompt = "the sky " + text(draw) + draw.choice(["", " ", " gr"])
        example = pair(prompt, draw.choice(["", "een", "blue"]) + text(draw), text(draw))
        tokens, alone = tokenize(example), tokenizer.encode(example.prompt)
        joint = [tokenizer.encode(example.prompt + answer + tokenizer.eos_token) for answer in example.answers]
        assert [[*tokens.prompt, *answer] for answer in tokens.answers] == joint
        assert len(tokens.prompt) == agreeing(alone, *joint)  # which is also where TRL splits
        assert all(mask.all() for mask in tokens.scored)
        spanning += len(tokens.prompt) < len(alone)
    assert spanning > 20


def test_messages_equal_the_chat_template(tokenizer):
    draw, tokenize = random.Random(2), ExampleTokenizer(tokenizer, DataConfig())
    for _ in range(100):
        asked = [says(role, text(draw)) for role in (["user", "assistant"] * 3)[: draw.choice([1, 3, 5])]]
        example = pair(asked, *([says("assistant", text(draw))] for _ in range(2)))
        tokens = tokenize(example)
        alone = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
        joint = [tokenizer.apply_chat_template(asked + answer, return_dict=False) for answer in example.answers]
        assert [[*tokens.prompt, *answer] for answer in tokens.answers] == joint
        assert len(tokens.prompt) == agreeing(alone, *joint) and all(mask.all() for mask in tokens.scored)


@pytest.mark.parametrize("adds_eos", [False, True])
def test_one_bos_and_one_end_token(sentencepiece_folder, adds_eos):
    options = {"add_bos_token": True, "add_eos_token": adds_eos, "chat_template": INSTRUCT}
    tokenizer = LlamaTokenizer.from_pretrained(sentencepiece_folder, **options)
    for example in [
        pair("the sky is", " blue", " green</s>"),
        pair("<s>the sky is", " blue</s></s>", " green</s>\n"),
        pair("", "blue", ""),
        pair([says("user", "the sky")], [says("assistant", "blue")], [says("assistant", "green</s>")]),
    ]:
        tokens = ExampleTokenizer(tokenizer, DataConfig())(example)
        for answer, scored in zip(tokens.answers, tokens.scored, strict=True):
            ids = [*tokens.prompt, *answer]
            assert ids[0] == tokenizer.bos_token_id and ids.count(tokenizer.bos_token_id) == 1
            assert ids[-1] == tokenizer.eos_token_id and ids.count(tokenizer.eos_token_id) == 1 and scored[-1]


def test_the_pad_token_changes_nothing():
    rows, fingerprints = [{"prompt": "The sky is", "completion": " blue."}], set()
    for pad in ["<|pad|>", "<|im_end|>", None]:
        tokenizer = tiny_tokenizer()
        tokenizer.pad_token = pad
        fingerprints.add(prepare(rows, tokenizer, DataConfig(), job="sft").fingerprint)
        assert show(tokenizer, ExampleTokenizer(tokenizer, DataConfig())(pair("A", " b", " c"))) == "A⟦ b<|im_end|>⟧"
    assert len(fingerprints) == 1


def test_answers_with_no_prompt_in_common_are_scored_whole():
    tokenizer = tiny_tokenizer()
    tokens = ExampleTokenizer(tokenizer, DataConfig())(pair("", "Paris ", "London"))
    assert len(tokens.prompt) == 1 and scored_text(tokenizer, tokens) == ["Paris <|im_end|>", "London<|im_end|>"]


def test_plain_text_is_scored_from_its_second_token(tokenizer):
    tokens = ExampleTokenizer(tokenizer, DataConfig())(Example(kind="text", prompt="", answers=("the sky is blue",)))
    assert [*tokens.prompt, *tokens.answers[0]] == tokenizer.encode("the sky is blue" + tokenizer.eos_token)
    assert len(tokens.prompt) == 1 and tokens.scored[0].all()


CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
AGENT = [
    says("user", "two and two?"),
    says("assistant", "", tool_calls=[CALL], reasoning_content="use it"),
    says("tool", "RESULT"),
    says("assistant", "four", reasoning_content="easy"),
    says("user", "thanks"),
    says("assistant", "unwanted", weight=0),
    says("user", "bye"),
    says("assistant", "bye"),
]


def test_each_turn_follows_what_it_would_see_at_inference():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = WITH_TOOLS
    chat = Example(kind="conversation", prompt=AGENT[:1], answers=(AGENT[1:],), tools=TOOLS)
    tokens = ExampleTokenizer(tokenizer, DataConfig())(chat)
    turns = ["(use it)CALL add<|im_end|>\n", "(easy)four<|im_end|>\n", "bye<|im_end|>\n"]
    assert scored_text(tokenizer, tokens) == turns
    for at, answer, scored in zip([1, 3, 7], tokens.answers, tokens.scored, strict=True):
        seen = tokenizer.apply_chat_template(AGENT[:at], tools=TOOLS, add_generation_prompt=True, return_dict=False)
        assert [*tokens.prompt, *answer[: scored.argmax()]] == seen

    everything = ExampleTokenizer(tokenizer, SupervisedDataConfig(completion_only_loss=False))(chat)
    assert "".join(scored_text(tokenizer, everything)).count("two and two?") == 1

    as_answer = ExampleTokenizer(tokenizer, DataConfig())(pair(AGENT[:1], AGENT[1:4], AGENT[7:]))
    assert scored_text(tokenizer, as_answer) == ["CALL add<|im_end|>\n" + turns[1], turns[2]]


def test_tool_calls_are_scored_under_a_template_that_knows_none(caplog):
    tokenizer = tiny_tokenizer()
    chat = [{key: value for key, value in message.items() if key != "reasoning_content"} for message in AGENT]
    [tokens] = prepare([{"messages": chat, "tools": TOOLS}], tokenizer, DataConfig(), job="sft")
    [scored] = scored_text(tokenizer, tokens)
    assert scored == '{"name": "add", "arguments": {"a": 2}}<|im_end|>\nfour<|im_end|>\nbye<|im_end|>\n'
    assert "tool calls that the chat template cannot write" in caplog.text and "tool definitions" in caplog.text


def test_only_the_completion_is_scored_and_the_assistant_may_speak_first():
    tokenizer, chat = tiny_tokenizer(), [says("assistant", "Hello"), says("user", "Hi"), says("assistant", "Yes")]
    rows = {"Yes<|im_end|>\n": {"prompt": chat[:2], "completion": chat[2:]}}
    rows["Hello<|im_end|>\nYes<|im_end|>\n"] = {"messages": chat}
    for scored, row in rows.items():
        assert scored_text(tokenizer, prepare([row], tokenizer, DataConfig(), job="sft")[0]) == [scored]


def test_messages_without_a_chat_template_get_a_way_forward():
    tokenizer, rows = tiny_tokenizer(), [{"messages": [says("user", "Hi"), says("assistant", "Yes")]}]
    tokenizer.chat_template = None
    with pytest.raises(ConfigError, match="chat_template='plain'"):
        prepare(rows, tokenizer, DataConfig(on_bad_row="skip"), job="sft")
    [tokens] = prepare(rows, tokenizer, DataConfig(chat_template="plain"), job="sft")
    assert show(tokenizer, tokens) == "User: Hi\n\nAssistant:⟦ Yes<|im_end|>⟧" and tokenizer.chat_template is None


def test_truncation_keeps_the_frame_the_question_and_a_token_of_each_answer(tokenizer):
    draw, whole, cut = random.Random(3), ExampleTokenizer(tokenizer, DataConfig(max_length=None)), 0
    limits = {limit: ExampleTokenizer(tokenizer, DataConfig(max_length=limit)) for limit in (2, 3, 9, 30, 72, 100, 200)}
    for _ in range(250):
        limit, prompt, answers = draw.choice(list(limits)), text(draw, 60) + " four", [text(draw, 40), text(draw, 9)]
        if is_chat := draw.random() < 0.6:
            prompt = [says("system", "help"), says("user", prompt)]
            answers = [[says("assistant", answer)] for answer in answers]
        full, tokens = whole(pair(prompt, *answers)), limits[limit](pair(prompt, *answers))
        longest = len(full.prompt) + max(map(len, full.answers))
        assert len(tokens.prompt) + max(map(len, tokens.answers)) == min(limit, longest)
        assert limits[limit].findings["cut"] == (longest > limit)
        if limits[limit].findings["cut_start"]:
            assert tokens.answers[0].tolist() != tokens.answers[1].tolist()
            continue
        for answer, scored, uncut in zip(tokens.answers, tokens.scored, full.answers, strict=True):
            assert scored.any() and answer.tolist() == uncut[: len(answer)].tolist()
            assert len(answer) >= len(uncut) - is_chat or tokenizer.eos_token_id not in answer
        if limit >= 72:
            assert tokens.prompt[-8:].tolist() == full.prompt[-8:].tolist()
            assert not is_chat or "help" in tokenizer.decode(tokens.prompt[:20])
            assert (tokens.prompt[0] == tokenizer.bos_token_id) == (full.prompt[0] == tokenizer.bos_token_id)
            cut += len(tokens.prompt) < len(full.prompt)
    assert cut > 30


def test_a_long_conversation_loses_its_last_turns():
    tokenizer = tiny_tokenizer()
    chat = [says("user", "What colour is the sky?"), says("assistant", "It is blue.")] * 10
    example = Example(kind="conversation", prompt=chat[:1], answers=(chat[1:],))
    tokens = ExampleTokenizer(tokenizer, DataConfig(max_length=60))(example)
    assert tokenizer.decode([*tokens.prompt, *tokens.answers[0]]) == tokenizer.apply_chat_template(
        chat[:4], tokenize=False
    )


@pytest.mark.parametrize(
    ("field", "side", "expected"),
    [
        ("context", "right", "Yes: two and two and two the sky?⟦ It is four, not blue.<|im_end|>⟧"),
        ("context", "left", "Yes: is the grass is green the sky?⟦ It is four, not blue.<|im_end|>⟧"),
        ("reply", None, "Yes: two and two and two is the grass is green the sky?⟦ It is four⟧"),
    ],
)
def test_the_named_field_is_cut_on_the_named_side(field, side, expected):
    tokenizer = tiny_tokenizer()
    row = {"context": " two and two and two is the grass is green", "q": "the sky?", "reply": "It is four, not blue."}
    length = len(tokenizer.encode(expected.replace("⟦", "").replace("⟧", "")))
    config = SupervisedDataConfig(
        prompt_template="Yes:{context} {q} {reply}", max_length=length, truncation_field=field, truncation_side=side
    )
    assert show(tokenizer, prepare([row], tokenizer, config, job="sft")[0]) == expected


def test_encoder_decoder_prompts_and_choices():
    tokenizer = tiny_tokenizer(encoder_decoder=True)
    row = {"prompt": "What colour is the sky?", "choices": ["blue", "green, not blue"], "label": 1}
    [tokens] = prepare([row], tokenizer, DataConfig(), job="choice", encoder_decoder=True)
    assert tokens.prompt.tolist() == tokenizer.encode(row["prompt"]) and tokens.label == 1
    assert [answer.tolist() for answer in tokens.answers] == tokenizer(text_target=row["choices"])["input_ids"]
    with pytest.raises(ConfigError, match="causal"):
        ExampleTokenizer(tokenizer, SupervisedDataConfig(completion_only_loss=False), encoder_decoder=True)


def test_a_row_that_cannot_be_tokenised_is_named_or_counted():
    tokenizer = tiny_tokenizer()
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    config = DataConfig(chat_template=strict + tokenizer.chat_template)
    chat = [says("system", "Go"), says("user", "Hi"), says("assistant", "Yes")]
    rows = [{"messages": chat}, {"messages": chat[1:]}]
    with pytest.raises(DataError, match=r"row 1: .*no system role"):
        prepare(rows, tokenizer, config, job="sft")
    store = prepare(rows, tokenizer, replace(config, on_bad_row="skip"), job="sft")
    assert [tokens.row for tokens in store] == [1] and store.report.counts["unusable"] == 1


def test_messages_for_an_encoder_end_with_its_end_token_even_when_cut():
    tokenizer, chat = (
        tiny_tokenizer(encoder_decoder=True),
        [says("user", "The sky is blue. " * 9), says("assistant", "Yes")],
    )
    config = DataConfig(chat_template="plain", max_length=24)
    [tokens] = prepare([{"messages": chat}], tokenizer, config, job="sft", encoder_decoder=True)
    assert len(tokens.prompt) == 24 and tokenizer.decode(tokens.prompt).endswith("\n\nAssistant:<|im_end|>")
    assert scored_text(tokenizer, tokens) == ["Yes<|im_end|>"]


@pytest.mark.parametrize("name", stock_templates())
def test_under_any_template_the_assistant_is_scored_after_what_it_would_see(name):
    check_template(name, chats=2 if name.endswith("_training") else 4)


@pytest.mark.parametrize("name", ["gptoss", "glm5_3", "llama3_1", "mistral_large_4", "gemma4", "qwen3"])
def test_no_typed_marker_of_a_stock_template_becomes_a_token(name):
    tokenizer = marker_tokenizer()
    tokenizer.chat_template = stock_templates().get(name) or pytest.skip("TRL is not installed")
    markers = [token for token in tokenizer.get_added_vocab() if token in tokenizer.chat_template]
    markers = [token for token in markers if not re.search("(?i)think|channel[>|]>?$", token)] + ["<|endoftext|>"]
    counts = []
    for typed in ("a", " a ".join(markers) + " a"):
        row = {"messages": [says("user", typed), says("assistant", typed)]}
        [tokens] = prepare([row], tokenizer, DataConfig(max_length=None), job="sft")
        counts.append([id for id in [*tokens.prompt, *tokens.answers[0]] if id in tokenizer.added_tokens_decoder])
    assert counts[0] == counts[1] and scored_text(tokenizer, tokens)[0].count(typed) == 1


def test_reasoning_that_a_template_drops_is_written_in_its_own_tags():
    tokenizer, row = tiny_tokenizer(), {"messages": [says("user", "Hi"), says("assistant", "It is 4", reasoning="4")]}
    for knows, written in [("", "<think>\n4\n</think>\n\nIt is 4"), ("{# [/THINK] #}", "[THINK]4[/THINK]It is 4")]:
        [tokens] = prepare([row], tokenizer, DataConfig(chat_template=knows + CHATML), job="sft")
        assert scored_text(tokenizer, tokens) == [written + "<|im_end|>\n"]


@pytest.mark.parametrize("field", ["prompt", "instruction"])
def test_many_answers_to_a_huge_prompt_cost_a_small_multiple_of_the_row(field):
    tokenizer, prompt = tiny_tokenizer(), "the sky is blue " * 6200
    row = {field: prompt, "answers": [f" {number}" for number in range(40)], "scores": list(range(40))}
    prepare([{"text": "imports are not counted"}], tokenizer, DataConfig(), job="sft")
    tracemalloc.start()
    [tokens] = prepare([row], tokenizer, DataConfig(), job="dpo")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(tokens.answers) == 40 and peak < (4 << 20) + 10 * len(prompt)  # the former for checksums


CHATML = tiny_tokenizer().chat_template
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TURNS + "<|im_end|>{% endfor %}<|im_start|>assistant", "<|im_start|>assistant⟦ Yes<|im_end|>⟧"),
        (TURNS + "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{% endif %}", "⟦ Yes<|im_start|>⟧"),
        (CHATML.replace("assistant\n", "assistant\n<think>\n"), "<think>\n⟦\n</think>\n\nYes<|im_end|>\n⟧"),
        (CHATML.replace("assistant\n", "assistant\n<think></think>"), "<think></think>⟦Yes<|im_end|>\n⟧"),
    ],
)
def test_a_turn_follows_the_generation_prompt_and_stops(template, expected):
    tokenizer, rows = tiny_tokenizer(), [{"messages": [says("user", "Hi"), says("assistant", "Yes")]}]
    [tokens] = prepare(rows, tokenizer, DataConfig(chat_template=template), job="sft")
    assert show(tokenizer, tokens).endswith(expected)


@pytest.mark.parametrize(
    "flag", [{"loss": False}, {"loss_mask": 0}, {"train": False}, {"weight": "0"}, {"masked": True}]
)
def test_a_loss_flag_leaves_its_turn_out(flag):
    tokenizer = tiny_tokenizer()
    chat = [says("user", "Two?"), says("assistant", "Five", **flag), says("user", "Two!"), says("assistant", "Four")]
    assert scored_text(tokenizer, prepare([{"messages": chat}], tokenizer, DataConfig(), job="sft")[0]) == [
        "Four<|im_end|>\n"
    ]


def test_a_remark_and_its_calls_are_one_turn_or_refused():
    tokenizer, calling = tiny_tokenizer(), says("assistant", "", tool_calls=[CALL])
    rows = [{"messages": [says("user", "Add"), says("assistant", "Wait."), calling, calling]}]
    [tokens] = prepare(rows, tokenizer, DataConfig(chat_template=WITH_TOOLS), job="sft")
    assert scored_text(tokenizer, tokens) == ["Wait.CALL addCALL add<|im_end|>\n"]
    for part, template in {
        "second tool call": WITH_TOOLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
        "text beside": WITH_TOOLS.replace("m.content }}", "m.content if not m.tool_calls }}"),
    }.items():
        with pytest.raises(DataError, match=f"row 1: .*{part}"):
            prepare(rows, tokenizer, DataConfig(chat_template=template), job="sft")


def test_a_typed_turn_marker_stays_text_and_a_row_has_its_own_variables(tokenizer):
    typed, template = (
        f"the {tokenizer.eos_token} sky",
        "{{ tools | tojson }}{{ documents }}{{ mood }}" + tokenizer.chat_template,
    )
    chat = [says("user", typed), says("assistant", typed)]
    given = {
        "tools": [{"name": "f", "description": typed}],
        "documents": [typed],
        "chat_template_kwargs": {"mood": "calm"},
    }
    [tokens] = prepare([{"messages": chat, **given}], tokenizer, DataConfig(chat_template=template), job="sft")
    ids = tokens.sequence().ids.tolist()
    assert ids.count(tokenizer.eos_token_id) == tokenizer.apply_chat_template(AGENT[-2:], return_dict=False).count(
        tokenizer.eos_token_id
    )
    assert tokenizer.decode(ids).count(typed) == 4 and "calm" in tokenizer.decode(ids)


def test_a_chat_is_rendered_in_time_linear_in_its_turns(tokenizer, monkeypatch):
    draw, sizes, render = random.Random(4), [], type(tokenizer).apply_chat_template
    chat = [says(role, text(draw).strip()) for role in ["user", "assistant"] * 200]
    expected = tokenizer.apply_chat_template(chat, return_dict=False)

    def counting(self, messages, **options):
        sizes.append(len(messages))
        return render(self, messages, **options)

    monkeypatch.setattr(type(tokenizer), "apply_chat_template", counting)
    tokens = ExampleTokenizer(tokenizer, DataConfig(max_length=None))(
        Example(kind="conversation", prompt=chat[:1], answers=(chat[1:],))
    )
    assert [*tokens.prompt, *tokens.answers[0]] == expected and sum(sizes) < 20 * len(chat)
    assert (tokens.answers[0][tokens.scored[0]] == tokenizer.eos_token_id).sum() == 200


def test_a_huge_text_is_encoded_in_chunks_with_the_same_result(tokenizer):
    draw = random.Random(5)
    for long in ("".join(text(draw) for _ in range(8000)), "蓝é😀" * 34_000):
        assert ChunkedEncoder(tokenizer)(long).tolist() == tokenizer.encode(long, add_special_tokens=False)


def test_the_tokenizer_never_gets_a_huge_row_whole(monkeypatch):
    tokenizer, sizes = tiny_tokenizer(), []
    encode = type(tokenizer).__call__

    def counting(self, text=None, **options):
        sizes.append(len(text or ""))
        return encode(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", counting)
    [tokens] = prepare(
        [{"prompt": "the sky is blue " * 20_000, "completion": "Yes"}], tokenizer, DataConfig(), job="sft"
    )
    assert tokens.size == 1024 and max(sizes) < 70_000


@pytest.mark.parametrize("job", ["dpo", "kto"])
def test_a_cut_keeps_the_place_where_two_answers_differ(job):
    tokenizer, proof = tiny_tokenizer(), " two and two is" * 30
    rows = [{"prompt": "What is it?", "chosen": proof + " four.", "rejected": proof + " blue."}]
    store = prepare(rows, tokenizer, DataConfig(max_length=32), job=job)
    assert [text for tokens in store for text in scored_text(tokenizer, tokens)] == [
        " four.<|im_end|>",
        " blue.<|im_end|>",
    ]
    assert store.sequences.length.max() <= 32


def test_the_date_in_a_template_is_no_change_of_data(tmp_path):
    tokenizer, rows = tiny_tokenizer(), [{"messages": AGENT[-2:]}]
    config = DataConfig(chat_template="{{ strftime_now('%d %b %Y') }}" + CHATML, cache_dir=tmp_path)
    today, then = (prepare(rows, tokenizer, config, job="sft", day=day) for day in (None, datetime(2001, 2, 3)))
    assert "03 Feb 2001" in show(tokenizer, then[0]) and today.fingerprint == then.fingerprint
    assert prepare([{"messages": AGENT[4:]}], tokenizer, config, job="sft").fingerprint != today.fingerprint
    os.utime(then.folder / "manifest.json", (datetime(2001, 2, 3, 12).timestamp(),) * 2)
    assert has_fingerprint(today, then.token_digest) and not has_fingerprint(today, "0" * 64)


def test_token_ids_are_trained_on_as_they_are():
    row = {
        "input_ids": [5, 60, 70, 80, 90, 0],
        "labels": [-100, -100, 70, -100, 90, 0],
        "attention_mask": [1] * 5 + [0],
    }
    [tokens] = prepare([row], tiny_tokenizer(), DataConfig(), job="sft")
    assert (tokens.prompt.tolist(), tokens.answers[0].tolist()) == ([5, 60], [70, 80, 90])
    assert tokens.scored[0].tolist() == [True, False, True]
    with pytest.raises(DataError, match="beyond the tokenizer"):
        prepare([{"input_ids": [5, 99_999]}], tiny_tokenizer(), DataConfig(), job="sft")


def test_the_context_of_the_model_is_a_limit():
    rows, config = [{"text": "the sky is blue " * 50}], DataConfig(max_length=None)
    assert prepare(rows, tiny_tokenizer(), config, job="sft", context=32)[0].size == 32
    with pytest.raises(DataError, match="32, the model's context length"):
        prepare(rows, tiny_tokenizer(), replace(config, on_long_row="error"), job="sft", context=32)


def test_characters_that_the_tokenizer_loses_are_reported():
    rows = [{"prompt": "Which colour?", "completion": answer} for answer in ("blue", "蓝色")]
    tokenizer = AutoTokenizer.from_pretrained("google/flan-t5-small")
    report = prepare(rows, tokenizer, DataConfig(), job="sft", encoder_decoder=True).report
    assert report.counts == {"unknown": 1} and report.first["unknown"].endswith("row 2")


def test_template_variables_are_passed_on_or_refused():
    tokenizer = tiny_tokenizer()
    config = DataConfig(chat_template="{{ mood }}" + tokenizer.chat_template, chat_template_kwargs={"mood": "glad"})
    assert tokenizer.decode(ExampleTokenizer(tokenizer, config).prompt([says("user", "Hi")])).startswith("glad")
    with pytest.raises(ConfigError, match="never reads"):
        ExampleTokenizer(tokenizer, replace(config, chat_template_kwargs={"moood": "glad"}))


@pytest.mark.parametrize("completion_only", [True, None, False])
@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
def test_rows_are_sliced_and_scored_as_trl_does(mode, completion_only):
    tokenizer, draw, limit = tiny_tokenizer(), random.Random(6), 40
    kept = slice(limit) if mode == "keep_start" else slice(-limit, None)
    chats = [[says("user", text(draw, 16)), says("assistant", text(draw, 16))] for _ in range(40)]
    config = SupervisedDataConfig(max_length=limit, on_long_row=mode, completion_only_loss=completion_only)
    for as_messages in (True, False):
        rows = [{"messages": chat} if as_messages else {"prompt": chat[:1], "completion": chat[1:]} for chat in chats]
        everything = completion_only is False or (completion_only is None and as_messages)
        expected, lengths = [], []
        for chat in chats:
            ids = tokenizer.apply_chat_template(chat, return_dict=False)
            asked = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False)
            marks = [everything or at >= len(asked) for at in range(len(ids))][kept]
            expected += [(ids[kept], [False, *marks[1:]])] if any(marks) else []
            lengths.append(len(ids))
        store = prepare(rows, tokenizer, config, job="sft", quiet=True)
        assert [(each.sequence().ids.tolist(), each.sequence().scored.tolist()) for each in store] == expected
        assert store.report.longest == max(lengths) and store.report.counts.get("too_long", 0) == 40 - len(expected)
        assert store.report.counts["cut"] == sum(length > limit for length in lengths) - (40 - len(expected))


def test_a_sliced_pair_keeps_one_prompt():
    tokenizer, example = tiny_tokenizer(), pair("the sky is " * 3 + "the", " blue" * 6, " green")
    whole = ExampleTokenizer(tokenizer, DataConfig())(example)
    limit = len(whole.prompt) + 3
    start, end = (
        ExampleTokenizer(tokenizer, DataConfig(max_length=limit, on_long_row=mode))(example)
        for mode in ("keep_start", "keep_end")
    )
    assert all(start.sequence(at).ids.tolist() == whole.sequence(at).ids[:limit].tolist() for at in (0, 1))
    assert end.sequence(0).ids.tolist() == whole.sequence(0).ids[-limit:].tolist()
    assert end.answers[1].tolist() == whole.answers[1].tolist()


@pytest.mark.parametrize(
    "template",
    [
        CHATML.replace("in messages", "in messages if m.role != 'system'"),
        "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}"
        + CHATML.replace("in messages", "in messages if m.role != 'system'"),
    ],
    ids=["drops all", "keeps the last"],
)
def test_no_system_prompt_is_lost(template):
    tokenizer, exchange = tiny_tokenizer(), [says("user", "Hi"), says("assistant", "Yes")]
    rows = [{"messages": [says("system", "FIRST"), *exchange, says("system", "SECOND"), *exchange]}]
    [tokens] = prepare(rows, tokenizer, DataConfig(chat_template=template), job="sft")
    assert re.findall("FIRST|SECOND", show(tokenizer, tokens)) == ["FIRST", "SECOND"]
    assert scored_text(tokenizer, tokens) == ["Yes<|im_end|>\n" * 2]


def test_a_message_that_the_template_leaves_out_stops_its_row():
    template = CHATML.replace("in messages", "in messages if 'secret' not in m.content")
    rows = [{"messages": [says("user", "Hi"), says("user", "a secret"), says("assistant", "Yes")]}]
    with pytest.raises(DataError, match="row 1: the chat template leaves out message 2, of the role user"):
        prepare(rows, tiny_tokenizer(), DataConfig(chat_template=template), job="sft")


@pytest.mark.parametrize("name", ["gemma3", "cohere2", "mistral_v2", "muse_spark"])
def test_sharegpt_tool_chats_work_with_or_without_a_tool_role(name):
    tokenizer = marker_tokenizer()
    tokenizer.chat_template = stock_templates().get(name) or pytest.skip("TRL is not installed")
    said = {"human": "USER0", "function_call": '{"name": "CALL1"}', "observation": "RESULT2", "gpt": "REPLY3"}
    rows = [{"conversations": [{"from": role, "value": value} for role, value in said.items()]}]
    [tokens] = prepare(rows, tokenizer, DataConfig(max_length=None), job="sft")
    assert set(re.findall(r"[A-Z]{4,}\d", "".join(scored_text(tokenizer, tokens)))) == {"CALL1", "REPLY3"}
    assert "RESULT2" in tokenizer.decode(tokens.answers[-1])


@pytest.mark.parametrize("style", ["causal", "bert", "chat"])
def test_a_reward_model_reads_what_transformers_would_give_it(style, caplog):
    tokenizer = tiny_tokenizer()
    if style == "bert":
        tokenizer.add_special_tokens({"cls_token": "[CLS]", "sep_token": "[SEP]"})
        ids = [("[CLS]", tokenizer.cls_token_id), ("[SEP]", tokenizer.sep_token_id)]
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing("[CLS] $A [SEP]", special_tokens=ids)
        tokenizer.eos_token = None
    tokenizer.chat_template = CHATML.replace("assistant\n", "assistant\n<think>")
    prompt, answers = "The sky is ", ["blue. " * 20, "green."]
    if style == "chat":
        prompt, answers = [says("user", prompt)], [[says("assistant", answer)] for answer in answers]
        expected = [tokenizer.apply_chat_template(prompt + answer, return_dict=False) for answer in answers]
    else:
        expected = [tokenizer.encode(prompt + answer + (tokenizer.eos_token or "")) for answer in answers]
    rows = [{"prompt": prompt, "chosen": answers[0], "rejected": answers[1], "margin": 2}]
    [tokens] = prepare(rows, tokenizer, DataConfig(), job="reward")
    assert [tokens.sequence(at).ids.tolist() for at in (0, 1)] == expected
    assert tokens.column("margin") == 2 and not caplog.messages
    whole = {"messages": prompt + answers[0]} if style == "chat" else {"text": prompt + answers[0]}
    assert prepare([whole], tokenizer, DataConfig(), job="rate")[0].sequence().ids.tolist() == expected[0]

    [cut] = prepare(rows, tokenizer, DataConfig(max_length=40), job="reward")
    closing = 2 if style == "chat" else 1
    assert cut.sequence(0).ids.tolist() == expected[0][: 40 - closing] + expected[0][-closing:]
    assert cut.sequence(1).ids.tolist() == expected[1] and "cut to 40" in caplog.text
