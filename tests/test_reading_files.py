"""Files and sources: however rows were saved, the same rows come back, or an error says where and why."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import os
import random
import tracemalloc

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from xopen import xopen

from prefnb.data import files
from prefnb.data.config import DataConfig
from prefnb.data.loading import convert, iter_examples, load_examples, read_rows, splits_of
from prefnb.data.preparing import prepare
from prefnb.data.sources import reusable
from prefnb.errors import ConfigError, DataError
from prefnb.testing import tiny_tokenizer

PAIRS = [
    {"prompt": "Which café, then?", "chosen": " “Le Procope”; it is old.", "rejected": 'Any "café",\nreally.'},
    {"prompt": "Which agent?", "chosen": "007", "rejected": "7.0"},
    {"prompt": "Sodium?", "chosen": "NA", "rejected": "null"},
]
WESTERN = ["a", "word ", " ", ",", ";", "\t", "|", '"', "'", "\n", "\\", "007", "NA", "{", "]", "#", "//", "é ", "€ "]
WORLD = [*WESTERN, "天空", "да", "👩‍🔬", "\u2028", "\x85", "\x0c", "\ufeff"]


def jsonl(rows, **options):
    return "".join(json.dumps(row, ensure_ascii=False, **options) + "\n" for row in rows)


def table(rows, separator=",", **options):
    writer = csv.DictWriter(out := io.StringIO(), rows[0], delimiter=separator, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def texts(examples):
    return [{"prompt": each.prompt, "chosen": each.answers[0], "rejected": each.answers[1]} for each in examples]


def cache_key(source):
    return prepare(source, tiny_tokenizer(), DataConfig(), job="score", quiet=True).key


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


WRITERS = {
    "rows.jsonl": jsonl,
    "lines.json": jsonl,
    "escaped.jsonl": lambda rows: "\n\n".join(map(json.dumps, rows)),
    "indented.jsonl": lambda rows: jsonl(rows, indent=2),
    "array.jsonl": lambda rows: json.dumps(rows, ensure_ascii=False),
    "array.json": lambda rows: json.dumps(rows, ensure_ascii=False, indent=1),
    "rows.csv": table,
    "quoted.CSV": lambda rows: table(rows, quoting=csv.QUOTE_ALL),
    "semicolons.csv": lambda rows: "Survey, week 3;;\n;;\n" + table(rows, ";") + ";;\n",
    "told.csv": lambda rows: "sep=|\n" + table(rows, "|"),
    "rows.tsv": lambda rows: table(rows, "\t"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_any_rows_survive_any_way_of_saving(name, save):
    rng = random.Random(name)
    for _ in range(25):
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
        pieces = WESTERN if encoding == "cp1252" else WORLD
        rows = [
            {key: "".join(rng.choices(pieces, k=rng.randrange(6))) + "x" for key in PAIRS[0]}
            for _ in range(rng.randrange(1, 30))
        ]
        spell = rng.choice([str, str.upper, lambda key: f"{key.title()} "])
        text = WRITERS[name]([{spell(key): value for key, value in row.items()} for row in rows])
        content = text.replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(encoding)
        path = save(name, rng.choice([bytes, bytes, gzip.compress, bz2.compress])(content))
        named = None if encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32") else encoding  # no guess on such noise
        assert texts(load_examples(path, encoding=named)) == rows, (encoding, text)


@pytest.mark.parametrize("name", WRITERS)
def test_damaged_files_raise_nothing_but_data_errors(name, save):
    rng, clean, refused = random.Random(name), WRITERS[name](PAIRS).encode(), 0
    for _ in range(100):
        content = bytearray(gzip.compress(clean, mtime=0) if rng.random() < 0.1 else clean)
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(content) + 1)
            content[at : at + rng.choice([0, 1, 5, 999])] = rng.choices(b'"[]{},;\n\0\xff\\', k=rng.randrange(3))
        try:
            load_examples(path := save(name, bytes(content)), on_bad_row=rng.choice(["error", "skip"]))
        except DataError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > 20


def test_skipping_keeps_every_good_line_and_counts_every_bad_one(save, caplog):
    bad = ['{"prompt": "cut', "[1, 2]", "garbage", '{"prompt": "a"}', '{"prompt": "a", "chosen": 1, "rejected": "b"}']
    rng = random.Random(0)
    for _ in range(100):
        lines = [json.dumps(row) for row in PAIRS * 2] + rng.choices(bad, k=(broken := rng.randrange(1, 5)))
        rng.shuffle(lines)
        examples = load_examples(path := save("rows.jsonl", "\n".join(lines)), on_bad_row="skip")
        good = [(f"{path}, line {n}", json.loads(line)) for n, line in enumerate(lines, 1) if line not in bad]
        assert list(zip([each.origin for each in examples], texts(examples), strict=True)) == good
        assert examples.skipped == len(examples.problems) == broken
        assert f"skipped {broken} of {len(lines)} rows" in caplog.messages[-1]


TORN = [PAIRS[0], PAIRS[1] | {"rejected": None}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "\n" + jsonl(TORN), "line 3: field 'rejected' is missing or null"),
        ("a.json", json.dumps(TORN, indent=1), "line 7: field 'rejected'"),
        ("a.json", json.dumps(PAIRS, indent=1).replace('"007"', "007"), "line 9: not valid JSON"),
        ("a.json", json.dumps(PAIRS)[:-1], "cut short"),
        ("a.jsonl", '{"text": "\\ud83d"}', "field 'text' has half of a character"),
        ("a.jsonl", jsonl(PAIRS).encode() + b'{"text": "caf\xe9"}', "line 4: the row has bytes that are not valid"),
        ("a.jsonl", '{"text": "привет, мир"}'.encode("cp1251"), "Save the file as UTF-8"),
        ("a.jsonl", '{"text": "今天天气很好"}'.encode("gbk"), "UTF-8"),
        ("a.csv", table(PAIRS) + "Short,row\n", "line 6: field 'rejected' is missing"),
        ("a.csv", table(PAIRS) + "One, two,three,four\n", "line 6: the row has 4 cells"),
        ("a.csv", table(PAIRS) + 'Open,"quote,x\nlost,row,here\n', "line 6: a quoted cell is not closed"),
        ("a.csv", table(PAIRS) + "Total,,\n", "line 6: field 'chosen' is empty"),
        ("a.csv", "Question,Answer\nSky?,Blue\n,Grey\n", "line 3: field 'Question' is empty"),
        ("a.csv", "Frage,response_a,response_b,winner\nSky?,Blue,Grey,A\n", "field 'question' is missing"),
        ("a.csv", "text,text\na,b\n", "the column 'text' twice"),
        ("a.csv", "Text,TEXT\na,b\n", "have the same name"),
        ("a.csv", "Frage;Antwort\na;b\n", r"\['Frage', 'Antwort'\].*Say which column is which"),
        ("a.csv", table(PAIRS) + "Short,row\n", "sheet row 5, line 6"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "line 1: .*'text' is given twice"),
        ("a.jsonl.xz", lzma.compress(jsonl(PAIRS).encode(), preset=0)[:-30], "cut short"),
        ("a.csv", "prompt,completion\n", "is empty"),
        ("a.jsonl", "", "is empty"),
        ("a.json", " [ ]\n", "is empty"),
        ("a.jsonl.gz", gzip.compress(jsonl(PAIRS).encode(), mtime=0)[:-12], "cut short"),
        ("a.xlsx", b"PK\x03\x04", "Excel"),
        ("a.jsonl", "<!DOCTYPE html>", "web page"),
        ("a.yml", "- prompt: Hi, you\n  completion: One, two\n", "is YAML"),
        ("a.parquet", b"PAR1 and no more", "damaged or cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_an_error_names_the_file_and_the_cause(name, content, message, save):
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        load_examples(save(name, content))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'prompt, completion\nHi, "One, two"\n'),
        ("a.csv", ',prompt,completion\n0,Hi,"One, two"\n'),
        ("a.csv", 'Exported by,Ada\nRows,1\n\nprompt,completion,\nHi,"One, two",\n'),
        ("a.csv", '```csv\nprompt,completion\nHi,"One, two"\n```\n'),
        ("a.csv", 'prompt,completion\nprompt,completion\nHi,"One, two"\n'),
        ("a.tsv", "prompt;completion\nHi;One, two\n"),
        ("a.txt", '// saved by hand\n{"prompt": "Hi", "completion": "One, two"},\n'),
        ("a.json", '{"version": 2, "data": [{"prompt": "Hi", "completion": "One, two"}]}'),
        ("a.json", '{"prompt": "Hi", "completion": "One, two", "examples": [{"text": "not a row"}]}'),
    ],
)
def test_habits_of_people_and_programs(name, content, save):
    assert [(each.prompt, each.answers) for each in load_examples(save(name, content))] == [("Hi", ("One, two",))]


def test_a_tsv_without_quoting_keeps_its_quotation_marks(save):
    path = save("a.tsv", 'prompt\tcompletion\n"Go," she said.\t"No."\nAnd then?\t"Never\n')
    assert [(each.prompt, *each.answers) for each in load_examples(path)] == [
        ('"Go," she said.', '"No."'),
        ("And then?", '"Never'),
    ]


@pytest.mark.parametrize("answers", [["Ich weiß…"], ["Für dich", "Ich weiß…"], ["plain"] * 500 + ["café"]])
def test_western_encodings_are_recognised(answers, save, caplog):
    rows = [{"prompt": "Und du?", "chosen": answer, "rejected": "Nein"} for answer in answers]
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "cp1252"):
        assert texts(load_examples(save("a.csv", table(rows).encode(encoding)))) == rows
        assert ("Windows-1252" in caplog.text) == (encoding == "cp1252")


def test_any_other_encoding_can_be_named(save):
    path = save("a.csv", "text\nŚnieg jest biały.\n".encode("cp1250"))
    assert load_examples(path, encoding="cp1250")[0].answers == ("Śnieg jest biały.",)
    with pytest.raises(ConfigError, match="encoding cannot be 'polish'"):
        load_examples(path, encoding="polish")


@pytest.mark.parametrize(
    "header", ["\ufeffprompt,rejected,chosen", '\ufeff"Prompt","Rejected","Chosen"', "prompt,rejected,chosen,note"]
)
def test_joined_tables_follow_each_header(header, save):
    path = save("a.csv", f"prompt,chosen,rejected\nSky?,good,bad\n{header}\nSnow?,bad,good\n")
    assert [each.answers for each in load_examples(path)] == [("good", "bad")] * 2


def test_a_late_quotation_mark_in_a_tsv_joins_no_rows(save, monkeypatch):
    path = save("a.tsv", "prompt\tcompletion\n" + "q\ta\n" * 300 + 'q\t"Hi\nq\ta\nq\tit is 5"\n')
    assert len(load_examples(path)) == 303
    monkeypatch.setattr(files, "SAMPLE_BYTES", 1000)
    with pytest.raises(DataError, match="line 302: these are 3 rows"):
        load_examples(path)


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records", "list"])
def test_every_json_that_pandas_writes(orient, save):
    for rows in (PAIRS, [tool_row("city"), tool_row("ticker")]):
        frame = pd.DataFrame(rows)
        text = json.dumps(frame.to_dict("list")) if orient == "list" else frame.to_json(orient=orient)
        assert load_examples(save("a.json", text)) == load_examples(rows)


@pytest.mark.parametrize("form", ["{}", '{{"version": 1, "data": {}}}'])
def test_json_larger_than_a_row_may_be_is_streamed(form, save, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_BYTES", 1000)
    monkeypatch.setattr(files, "SAMPLE_BYTES", 200)
    for indent in (None, 1):
        text = form.format(json.dumps(PAIRS * 20, indent=indent))
        assert texts(load_examples(save("a.json", text))) == PAIRS * 20
        with pytest.raises(DataError, match="row 60: not valid JSON, or cut short"):
            load_examples(save("a.json", text[:-20]))


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for cells in rows:
            sheet.append(cells)
    book.save(path)
    return path


def test_a_workbook_gives_its_cells_as_shown_and_names_its_rows(tmp_path, caplog):
    cells = [7, 0.1 + 0.2, True, datetime.date(2030, 1, 31), "two_x000D_\nlines", "#N/A"]
    rows = [["Quiz"], [], ["Question", "Answer"], *(["Which?", cell] for cell in cells)]
    path = workbook(tmp_path / "a.xlsx", Notes=[["Ask Ada"]], May=rows, June=[["answer", "question"], ["It", "What?"]])
    examples = load_examples(path, on_bad_row="skip")
    assert [each.answers[0][0]["content"] for each in examples] == [
        "7",
        "0.3",
        "TRUE",
        "2030-01-31",
        "two\nlines",
        "It",
    ]
    assert "sheet 'May', row 9: field 'Answer'" in examples.problems[0] and "['Notes'] were not read" in caplog.text
    path = workbook(tmp_path / "b.xlsx", Test=[["text"], ["held"]], Train=[["text"], ["taught"]])
    assert [load_examples(path, split=split)[0].answers for split in (None, "test")] == [("taught",), ("held",)]


def test_plain_text_is_read_by_paragraph_or_by_line(save):
    for content, rows in {
        "Dark, cold.\nRain.\n\nThe end.\n": ["Dark, cold.\nRain.", "The end."],
        "A, b\nC, d": ["A, b", "C, d"],
    }.items():
        assert [each.answers[0] for each in load_examples(save("book.txt", content))] == rows


def test_no_file_of_a_folder_is_passed_over_in_silence(tmp_path, save, caplog):
    for number, suffix in enumerate(["", ".xz", ".zst", ".bz2"]):
        with xopen(save(f"elsewhere/train-{number}.jsonl{suffix}", ""), "w", threads=0) as file:
            file.write(jsonl(PAIRS))
    for name in ("sample.jsonl", "train-4.jsonl.lz4", "README.md", "test.jsonl"):
        save(f"data/{name}", jsonl(PAIRS[:1]))
    (tmp_path / "data" / "shards").symlink_to(tmp_path / "elsewhere")
    assert texts(load_examples(tmp_path / "data")) == PAIRS * 4
    assert "no known format: sample.jsonl, train-4.jsonl.lz4." in caplog.text
    before = cache_key(tmp_path / "data")
    save("elsewhere/train-0.jsonl", jsonl(PAIRS[::-1]))
    assert cache_key(tmp_path / "data") != before


def test_a_glob_keeps_its_order_and_its_splits(tmp_path, save):
    for name in ("train-10", "train-2", "test"):
        save(f"{name}.jsonl", jsonl([{"text": name}]))
    for source in (
        f"{tmp_path}/train-*.jsonl",
        f"{tmp_path}/*.jsonl",
        [f"{tmp_path}/train-?.jsonl", tmp_path / "train-10.jsonl"],
    ):
        assert [each.answers[0] for each in load_examples(source)] == ["train-2", "train-10"]
    with pytest.raises(DataError, match="no file matches"):
        load_examples(f"{tmp_path}/*.csv")


def test_a_class_label_means_what_its_name_says(tmp_path):
    liked = [{"prompt": "p", "completion": "a", "label": label} for label in ("desirable", "undesirable")]
    quiz = [{"prompt": "p", "choices": ["yes", "no"], "label": label} for label in ("yes", "no")]
    for rows in (liked, quiz):
        encoded = datasets.Dataset.from_list(rows).class_encode_column("label")
        encoded.to_parquet(tmp_path / "a.parquet")
        for source in (encoded, encoded.to_iterable_dataset(), tmp_path / "a.parquet"):
            assert load_examples(source) == load_examples(rows)
    assert cache_key(encoded) != cache_key(encoded.cast_column("label", datasets.Value("int64")))


@pytest.mark.parametrize("start", [b'{"text": "a"}\n{"text": "', b'[{"text": "a"},\n{"text": "', b"text\n"])
def test_a_huge_row_is_refused_before_it_is_unpacked(start, save, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_BYTES", 8 << 20)
    # Ten gigabytes, and then damage: reading to the end would give another error.
    bomb = gzip.compress(start) + gzip.compress(b"x" * (1 << 22)) * 2500 + b"not a gzip"
    with pytest.raises(DataError, match=r"(line|row) 2: the row is over 64 MiB"):
        load_examples(save("bomb.gz", bomb))


def test_a_huge_line_can_be_skipped(save):
    content = gzip.compress(b'{"text": "') + gzip.compress(b"x" * (1 << 20)) * 65 + gzip.compress(b'"}\n{"text": "a"}')
    examples = load_examples(save("big.jsonl.gz", content), on_bad_row="skip")
    assert (examples.skipped, [each.origin[-6:] for each in examples]) == (1, ["line 2"])


def test_nesting_is_limited_in_every_source(save):
    def row(depth):
        return '{"text": "a", "extra": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert len(load_examples(save("a.jsonl", row(100)))) == 1
    assert len(load_examples(save("a.jsonl", json.dumps({"text": "[" * 500})))) == 1
    cycle = {"text": "a"}
    cycle["self"] = [cycle, cycle]
    deep = [save("a.jsonl", row(101)), save("b.jsonl", row(200_000)), save("c.json", f"[{row(200_000)}]")]
    for source in [*deep, [json.loads(row(101))], [cycle], [{"messages": "[" * 5000 + "]" * 5000}]]:
        with pytest.raises(DataError, match="100 deep"):
            load_examples(source)


@pytest.mark.parametrize("name", ["rows.jsonl", "array.jsonl", "rows.csv"])
def test_reading_streams(name, save, monkeypatch):
    monkeypatch.setattr(files, "SAMPLE_BYTES", 1 << 14)
    monkeypatch.setattr(files, "MAX_ROW_BYTES", 1 << 16)
    load_examples(save(name, WRITERS[name](PAIRS * 500)))  # imports are not counted
    path = save(name, WRITERS[name]([{"text": f"{number} " + "word " * 400} for number in range(2500)]))
    tracemalloc.start()
    try:
        assert sum(1 for _ in iter_examples(path)) == 2500
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


def tool_row(parameter):
    schema = {"name": "look_up", "parameters": {"type": "object", "properties": {parameter: {"type": "string"}}}}
    call = {"type": "function", "function": {"name": "look_up", "arguments": {parameter: "x"}}}
    turns = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    return {"messages": turns, "tools": [{"type": "function", "function": schema}]}


@pytest.mark.parametrize("rows", [PAIRS, [tool_row("city"), tool_row("ticker")]], ids=["pairs", "tools"])
def test_columnar_sources_give_the_rows_that_went_in(rows, tmp_path, save):
    arrow, dataset = pa.Table.from_pylist(rows), datasets.Dataset.from_list(rows)
    pyarrow.parquet.write_table(arrow, tmp_path / "rows.parquet")
    for name, open_writer in [("file.arrow", pa.ipc.new_file), ("stream.arrow", pa.ipc.new_stream)]:
        with open_writer(tmp_path / name, arrow.schema) as writer:
            writer.write_table(arrow)
    save("rows.parquet.gz", gzip.compress((tmp_path / "rows.parquet").read_bytes()))
    dataset.save_to_disk(tmp_path / "saved")
    frames = [pd.DataFrame(rows), arrow.to_pandas(), dataset.to_pandas()]
    for source in [*tmp_path.iterdir(), arrow, dataset, dataset.to_iterable_dataset(), *frames, rows, iter(rows)]:
        assert load_examples(source) == load_examples(rows), source
    assert load_examples(dataset.select([1, 0])) == load_examples([rows[1], rows[0]])


def test_real_nulls_in_a_tool_schema_are_kept(save):
    row = tool_row("city")
    row["tools"][0]["function"]["parameters"]["properties"]["city"]["default"] = None
    as_json = pa.table({key: pa.array([json.dumps(value)], pa.json_()) for key, value in row.items()})
    for source in [save("a.jsonl", jsonl([row])), [row], as_json]:
        assert load_examples(source)[0].tools == row["tools"]


def test_messages_survive_a_csv_written_by_pandas_or_as_json(tmp_path):
    rows = [tool_row("city"), tool_row("ticker")]
    for frame in [pd.DataFrame(rows), pd.DataFrame(rows).map(json.dumps), pa.Table.from_pylist(rows).to_pandas()]:
        frame.to_csv(tmp_path / "a.csv")
        assert load_examples(tmp_path / "a.csv") == load_examples(rows)


def test_a_dataframe_that_lost_its_text_is_refused(save):
    path = save("a.csv", "prompt,completion\nWhich agent?,007\n")
    with pytest.raises(DataError, match=r"row 1: field 'completion' must be text.*dtype=str"):
        load_examples(pd.read_csv(path))
    with pytest.raises(DataError, match="row 2: field 'completion' is missing"):
        load_examples(pd.read_csv(save("b.csv", "prompt,completion\nHi,Ho\nSodium?,NA\n")))


def test_a_folder_of_splits(tmp_path, save):
    save("training.jsonl", jsonl([{"input": "a", "output": "1"}]))
    save("validation.csv", "input,output\nb,2\n")
    save("test.jsonl", jsonl([{"input": "c", "output": "3"}, {"input": "d"}]))
    save(".ipynb_checkpoints/training-checkpoint.jsonl", "stale")
    save("README.md", "# Sums")
    assert splits_of(tmp_path) == ("train", "validation", "test")
    assert [load_examples(tmp_path, split=split)[0].prompt for split in (None, "train", "validation")] == list("aab")
    for test in [load_examples(tmp_path, split="test"), load_examples(tmp_path / "test.jsonl")]:
        assert [(each.kind, each.prompt) for each in test] == [("completion", "c"), ("prompt", "d")]
    save("train_old.jsonl", "")
    with pytest.raises(DataError, match=r"several candidates .*train_old\.jsonl, training\.jsonl"):
        load_examples(tmp_path)


def test_a_missing_split_is_never_replaced_by_another(tmp_path):
    splits = datasets.DatasetDict(train=datasets.Dataset.from_list(PAIRS), test=datasets.Dataset.from_list(PAIRS[:1]))
    splits.save_to_disk(tmp_path, num_shards={"train": 3, "test": 1})
    for source in (splits, tmp_path):
        assert texts(load_examples(source)) == PAIRS and texts(load_examples(source, split="test")) == PAIRS[:1]
        with pytest.raises(DataError, match="no validation split"):
            load_examples(source, split="validation")


def test_hub_names(monkeypatch, tmp_path):
    asked = []

    def load_dataset(*names, **options):
        asked.append((*names, *options.items()))
        if options:
            return datasets.Dataset.from_list(PAIRS)
        if names[0] != "owner/pairs":
            raise FileNotFoundError("not on the Hub")
        parts = {"train_prefs": PAIRS, "test_prefs": PAIRS[:1]}
        return datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in parts.items()})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.chdir(tmp_path)
    assert texts(load_examples("owner/pairs")) == PAIRS
    assert texts(load_examples("owner/pairs/english:test_prefs", split="validation")) == PAIRS[:1]
    with pytest.raises(DataError, match=r"owner/other: no such file or folder.*not on the Hub"):
        load_examples("owner/other")
    with pytest.raises(DataError, match=r"owner/pairs\.jsonl: no such file"):
        load_examples("owner/pairs.jsonl")
    assert asked == [("owner/pairs",), ("owner/pairs", "english"), ("owner/other",)]
    asked.clear()
    source = reusable("owner/pairs/english@refs/pr/1:train[:10%]")
    assert texts(load_examples(source)) == texts(load_examples(source)) == PAIRS and splits_of(source) == ()
    assert asked == [("owner/pairs", "english", ("revision", "refs/pr/1"), ("split", "train[:10%]"))]


def test_a_password_in_a_source_reaches_no_error():
    address = "https://ada:made-up-password@example.invalid/rows.jsonl?token=made-up-token"
    for source in (address, [address], {"train": address}):
        with pytest.raises(DataError) as refusal:
            load_examples(source)
        assert "made-up" not in str(refusal.value) and refusal.value.__cause__ is None


@pytest.mark.parametrize("source", [None, 7, "", [], ["not a row"], [["a", "b"]], {"prompt": ["a"]}, pd.DataFrame()])
def test_what_is_no_source_is_refused(source):
    with pytest.raises(DataError):
        load_examples(source)


def test_cache_keys_follow_content_alone(save):
    changed, names = [*PAIRS[:2], PAIRS[2] | {"chosen": "Na"}], iter("abc")
    in_memory = [list, iter, pd.DataFrame, datasets.Dataset.from_list, load_examples]
    for make in [lambda rows: save(f"{next(names)}.jsonl", jsonl(rows)), *in_memory]:
        assert cache_key(make(PAIRS)) == cache_key(make(PAIRS)) != cache_key(make(changed))


def test_raw_rows_need_no_layout(save):
    path = save("a.jsonl", '{"premise": "a", "idx": 3}\nbroken\n')
    assert [row.fields for row in read_rows(path, on_bad_row="skip")] == [{"premise": "a", "idx": 3}]
    with pytest.raises(DataError, match="line 2"):
        list(read_rows(path))


def test_convert_writes_whole_files_or_nothing(tmp_path, save, capsys):
    source, out = save("rows.txt", table(PAIRS, ";").replace("prompt", "Question")), tmp_path / "rows.jsonl"
    assert convert(source, out, {"prompt": "question"}) == 3 and out.read_text("utf-8") == jsonl(PAIRS)
    assert convert(out, "-") == 3 and capsys.readouterr().out == jsonl(PAIRS)
    convert(out, tmp_path / "new" / "rows.jsonl.gz")
    assert gzip.decompress((tmp_path / "new" / "rows.jsonl.gz").read_bytes()) == out.read_bytes()
    with pytest.raises(DataError, match="row 302"):
        convert(PAIRS * 100 + TORN, out)
    with pytest.raises(ConfigError, match="JSONL"):
        convert(out, tmp_path / "rows.csv")
    if os.path.exists("/dev/full"):
        with pytest.raises(OSError, match="could not be written: No space"):
            convert(source, "/dev/full")
    assert out.read_text("utf-8") == jsonl(PAIRS)
    assert sorted(each.name for each in tmp_path.iterdir()) == [".rows.jsonl.prefnb", "new", "rows.jsonl", "rows.txt"]


def test_convert_destroys_nothing(tmp_path, save):
    source, other = save("data/train.jsonl", jsonl(PAIRS)), save("data/test.jsonl", jsonl(PAIRS))
    (tmp_path / "link.jsonl").symlink_to(source)
    for read, out in [
        (source, source),
        (source, tmp_path / "link.jsonl"),
        (source.parent, other),
        ([other, source], source),
    ]:
        with pytest.raises(ConfigError, match="never replaces"):
            convert(read, out)
    out = save("out.jsonl", "my notes")
    convert(source, out)
    source.write_text(jsonl(PAIRS[:1]), "utf-8")
    convert(source, out)
    assert out.read_text("utf-8") == jsonl(PAIRS[:1])
    assert [path.read_text() for path in tmp_path.glob("previous-*/*")] == ["my notes"]
