"""Generated chats, and a check that a chat template's turns are scored where and as the model would write them."""

import functools
import importlib.util
import random
import re
from pathlib import Path

import prefnb
from prefnb.data.config import DataConfig
from prefnb.data.tokenizing import ExampleTokenizer
from prefnb.testing import tiny_tokenizer

OTHERS, OWN = "SYSTEM|USER|RESULT", "THOUGHT|REMARK|REPLY"
REFUSALS = "refuses a system prompt|no place for a second tool call|no place for text beside|switches reasoning off"


@functools.cache
def stock_templates():
    """The text of every chat template that the installed TRL ships, by name."""
    trl = importlib.util.find_spec("trl")
    paths = sorted(Path(trl.origin).parent.glob("chat_templates/*.jinja")) if trl else []
    return {path.stem: path.read_text("utf-8") for path in paths}


@functools.cache
def marker_tokenizer():
    """One that has a special token for each turn marker of the stock templates."""
    tokenizer, sources = tiny_tokenizer(), "".join(stock_templates().values())
    markers = re.findall(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]", sources)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_tokens(sorted(set(markers)), special_tokens=True)
    return tokenizer


def generated_chat(draw, *, reasoning=0.4, tools=0.5):
    """Each part is one word that says what it is: SYSTEM0, USER1, THOUGHT2, REMARK2, CALL2, RESULT3, REPLY4."""
    chat = [{"role": "system", "content": "SYSTEM0"}] * draw.randrange(2)

    def answer(content, **parts):
        if draw.random() < reasoning and content and draw.random() < 0.5:
            content = f"<think>\nTHOUGHT{len(chat)}\n</think>\n\n{content}"
        elif draw.random() < reasoning:
            parts[draw.choice(["reasoning_content", "thinking"])] = f"THOUGHT{len(chat)}"
        chat.append({"role": "assistant", "content": content, **parts})

    for _ in range(draw.randint(1, 3)):
        chat.append({"role": "user", "content": f"USER{len(chat)}"})
        if draw.random() < tools:
            names = [f"CALL{len(chat)}{number}" for number in range(draw.choice([1, 1, 2]))]
            calls = [{"type": "function", "function": {"name": name, "arguments": {"city": "Oslo"}}} for name in names]
            answer(draw.choice(["", "", f"REMARK{len(chat)}"]), tool_calls=calls)
            chat += [{"role": "tool", "content": f"RESULT{len(chat)}{number}"} for number in range(len(calls))]
        answer(f"REPLY{len(chat)}")
    return chat


def parts_in(text, kinds):
    return sorted(re.findall(rf"(?:{kinds})\d+", str(text)))


def _turns(tokens):
    """For each scored stretch: the ids before it, and its own."""
    for ids, scored in zip(tokens.answers, tokens.scored, strict=True):
        for stretch in re.finditer(b"\x01+", scored.tobytes()):
            yield [*tokens.prompt.tolist(), *ids[: stretch.start()].tolist()], ids[slice(*stretch.span())].tolist()


def check_chat(tokenize, tokenizer, chat):
    """Assert the invariant for one chat, against `apply_chat_template` itself where prefnb had to reword nothing."""
    tokens = tokenize(prefnb.load_examples([{"messages": chat}])[0])
    reworded = any(tokenize.findings[name] for name in ("calls_as_text", "said_by_user", "thinking_on"))
    places = [at for at, message in enumerate(chat) if message["role"] == "assistant"]
    takes_text = "USER" in tokenizer.apply_chat_template([{"role": "user", "content": "USER"}], tokenize=False)
    for at, (seen, written) in zip(places, _turns(tokens), strict=True):
        read, text = tokenizer.decode(seen), tokenizer.decode(written)
        assert parts_in(text, f"{OTHERS}|{OWN}") == parts_in(chat[at], OWN), text
        assert set(parts_in(text, "CALL")) == set(parts_in(chat[at], "CALL")), text
        assert set(parts_in(read, OTHERS)) == set(parts_in(chat[:at], OTHERS)), read
        assert set(written[-3:]) & tokenizer.added_tokens_decoder.keys() or tokenize.findings["unended"], text
        if takes_text and not reworded and "tool_calls" not in str(chat[:at]):
            assert read == tokenizer.apply_chat_template(chat[:at], add_generation_prompt=True, tokenize=False)
    answers = {"chosen": chat[places[0] :], "rejected": "No"}
    pair = tokenize(prefnb.load_examples([{"prompt": chat[: places[0]], **answers}])[0])
    assert not parts_in([tokenizer.decode(written) for _, written in _turns(pair)], OTHERS)


def check_template(name, chats=4):
    """Assert the invariant under TRL's template `name`, on a plain chat and on others with reasoning and tools.

    Those others may be refused for a part that the template has no place for.
    """
    tokenizer, draw = marker_tokenizer(), random.Random(name)
    tokenizer.chat_template = stock_templates()[name]
    tokenize = ExampleTokenizer(tokenizer, DataConfig(max_length=None))
    check_chat(tokenize, tokenizer, [m for m in generated_chat(draw, reasoning=0, tools=0) if m["role"] != "system"])
    for _ in range(chats - 1):
        try:
            check_chat(tokenize, tokenizer, generated_chat(draw))
        except prefnb.DataError as error:
            assert re.search(REFUSALS, str(error)), error
