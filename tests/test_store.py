"""The token store: what it reports, when it is reused, and that it is never half there."""

import json
import multiprocessing
import os
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import prefnb
from prefnb.data.config import DataConfig, PreferenceDataConfig, SupervisedDataConfig
from prefnb.data.inspecting import inspect
from prefnb.data.preparing import prepare, report_overlap
from prefnb.data.store import TokenStore
from prefnb.errors import ConfigError, DataError
from prefnb.running.recipe_data import choose_data
from prefnb.testing import tiny_model, tiny_tokenizer

VERSION_1 = Path(__file__).parent / "formats" / "v1" / "token_store"
SKY = {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."}
forks = pytest.mark.skipif(sys.platform != "linux", reason="forks")


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture
def config(tmp_path):
    return SupervisedDataConfig(cache_dir=tmp_path / "cache")


def builds(cache):
    """When each store in the cache was written."""
    return [path.stat().st_mtime_ns for path in Path(cache).rglob("manifest.json")]


def jsonl(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def sums(count):
    return [{"input": f"{number} and two is", "output": str(number + 2)} for number in range(count)]


def test_version_1_opens():
    store = TokenStore(VERSION_1)
    assert [tokens.prompt.tolist() for tokens in store] == [[5, 6, 7], [3], [4, 4]]
    assert [ids.tolist() for ids in store[0].answers] == [[8, 1], [9, 4, 1]]
    assert (store[0].pairs, store[0].scores, store[0].origin) == (((1, 0),), (0.5, 2.0), "rows.jsonl, line 1")
    assert store[1].label is False and store[1].row == 2 and store[2].scored[0].tolist() == [True, False, True]
    assert store.lengths.tolist() == [8, 2, 5] and store.report.counts == {"duplicate": 1}


def test_a_later_version_is_refused(tmp_path):
    manifest = shutil.copytree(VERSION_1, tmp_path / "store") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(DataError, match="version 2"):
        TokenStore(manifest.parent)


def test_every_finding_is_reported_again_from_the_cache(tmp_path, tokenizer, caplog):
    rows = [SKY, SKY, "{broken", SKY | {"rejected": " blue."}, SKY | {"prompt": "<|im_start|>"}]
    path = jsonl(tmp_path / "pairs.jsonl", [*rows, SKY | {"chosen": " blue" * 30}])
    config = DataConfig(max_length=16, on_bad_row="skip", cache_dir=tmp_path)
    heard = []
    for _ in range(2):
        caplog.clear()
        assert len(prepare(path, tokenizer, config, job="dpo")) == 5
        heard.append((caplog.messages, builds(tmp_path)))
    assert heard[0] == heard[1] and len(caplog.messages) == 6
    for words, line in [
        ("without the chat template", 1),
        ("earlier row", 2),
        ("skipped 1", 3),
        ("same token for token", 4),
        ("special", 5),
        ("cut to", 6),
    ]:
        assert any(words in message and f"pairs.jsonl, line {line}" in message for message in caplog.messages)

    skipping = prepare(path, tokenizer, replace(config, on_long_row="skip"), job="dpo")
    assert len(skipping) == 4 and skipping.report.counts["too_long"] == 1
    with pytest.raises(DataError, match="line 6: it has"):
        prepare(path, tokenizer, replace(config, on_long_row="error"), job="dpo")
    with pytest.raises(DataError, match=r"leaves no example .* longer than 2 tokens"):
        prepare(path, tokenizer, replace(config, on_long_row="skip", max_length=2), job="dpo")


def test_the_key_is_content(tmp_path, tokenizer, config):
    path = jsonl(tmp_path / "a.jsonl", sums(3))
    first = prepare(path, tokenizer, config, job="sft")
    copy = shutil.copy(path, tmp_path / "b.jsonl")
    moved = prepare(copy, tiny_tokenizer(), replace(config, seed=1, dataset_num_proc=2), job="sft", split="train")
    assert moved.folder == first.folder and moved[2].origin == f"{copy}, line 3"

    times = path.stat()
    path.write_text(path.read_text().replace("two", "six"))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    larger = tiny_tokenizer()
    larger.add_tokens(["and two"])
    changes = [{"prompt_template": "{input}: {output}"}, {"add_eos": False}, {"completion_only_loss": False}]
    others = [
        prepare(copy, tokenizer, replace(config, **change), job="sft") for change in [*changes, {"max_length": 4}]
    ]
    others += [prepare(path, tokenizer, config, job="sft"), prepare(copy, larger, config, job="sft")]
    assert len({store.fingerprint for store in [first, *others]}) == 7


@pytest.mark.parametrize("name", ["tokens.bin", "examples.bin", "manifest.json"])
def test_a_damaged_store_is_built_again(tokenizer, config, name, caplog):
    store = prepare(sums(3), tokenizer, config, job="sft")
    expected, file = store[2].answers[0].tolist(), store.folder / name
    del store
    file.write_bytes(file.read_bytes()[:-8])
    assert prepare(sums(3), tokenizer, config, job="sft")[2].answers[0].tolist() == expected
    assert "built again" in caplog.text


def test_a_named_folder_is_refreshed_but_never_taken_over(tmp_path, tokenizer, config):
    for count in (2, 3):
        assert len(prepare(sums(count), tokenizer, config, job="sft", folder=tmp_path / "mine")) == count
    (tmp_path / "mine" / "thesis.tex").write_text("keep")
    with pytest.raises(ConfigError, match="other things"):
        prepare(sums(4), tokenizer, config, job="sft", folder=tmp_path / "mine")
    assert len(TokenStore(tmp_path / "mine")) == 3


@pytest.mark.skipif(os.name != "posix", reason="permissions")
def test_only_its_owner_can_enter_a_store(tmp_path, tokenizer, config):
    (tmp_path / "cache" / "tokens").mkdir(mode=0o755, parents=True)  # as an earlier release left it
    cached, named = (
        prepare(sums(2), tokenizer, config, job="sft", folder=folder) for folder in (None, tmp_path / "mine")
    )
    assert [folder.stat().st_mode & 0o077 for folder in (cached.folder, cached.folder.parent, named.folder)] == [0] * 3


def test_evaluation_rows_that_are_trained_on_are_counted(tokenizer, config, caplog):
    train, fair, leaky = (
        prepare(sums(12)[part], tokenizer, config, job="sft", quiet=True)
        for part in (slice(8), slice(8, 12), slice(5, 12))
    )
    report_overlap(train, fair)
    assert not caplog.messages
    report_overlap(train, leaky)
    assert "3 of 7 evaluation rows" in caplog.text


def test_workers_give_the_same_store_and_the_same_errors(tmp_path, tokenizer, config):
    parallel = replace(config, dataset_num_proc=2, cache_dir=tmp_path / "other")
    one, many = (prepare(sums(700), tokenizer, each, job="sft") for each in (config, parallel))
    assert one.folder != many.folder and one.fingerprint == many.fingerprint and many[699].row == 699
    with pytest.raises(DataError, match="row 1: dpo needs"):
        prepare(sums(700), tokenizer, parallel, job="dpo")
    assert not list(Path(parallel.cache_dir).rglob("*.draft-*"))


@forks
def test_processes_that_ask_at_once_build_once(tokenizer, config):
    context = multiprocessing.get_context("fork")
    start, seen = context.Barrier(3), context.SimpleQueue()

    def ask():
        start.wait()
        assert len(prepare(sums(300), tokenizer, config, job="sft")) == 300
        seen.put(builds(config.cache_dir))

    processes = [context.Process(target=ask) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert [seen.get() for _ in processes] == [builds(config.cache_dir)] * 3


@forks
def test_a_killed_build_blocks_nobody_and_leaves_nothing_stale(tokenizer, config):
    config = replace(config, dataset_num_proc=2)

    class Fatal(list):
        def __iter__(self):
            for number, row in enumerate(super().__iter__()):
                if number == 290 and list(Path(config.cache_dir).rglob("tokens.bin")):
                    os.kill(os.getpid(), signal.SIGKILL)
                yield row

    def die_halfway():
        prepare(Fatal(sums(300)), tokenizer, config, job="sft")

    process = multiprocessing.get_context("fork").Process(target=die_halfway)
    process.start()
    process.join(120)
    assert process.exitcode == -signal.SIGKILL and list(Path(config.cache_dir).rglob("*.draft-*"))
    assert len(prepare(sums(300), tokenizer, config, job="sft")) == 300
    assert not list(Path(config.cache_dir).rglob("*.draft-*"))


def test_six_votes_on_four_answers_cost_one_prompt_and_four_answers(tokenizer):
    answers, votes = [" blue.", " green.", " four.", " Paris."], [(0, 1), (0, 2), (3, 0), (1, 2), (3, 1), (0, 1)]
    rows = [SKY | {"chosen": answers[won], "rejected": answers[lost]} for won, lost in votes]
    rows.insert(2, SKY | {"prompt": "The grass is"})
    sky, grass = prepare(rows, tokenizer, PreferenceDataConfig(group_by_prompt=True), job="dpo")
    assert [tokenizer.decode(ids[:-1]) for ids in sky.answers] == answers and list(sky.pairs) == votes
    assert (grass.row, grass.pairs) == (2, ((0, 1),))


def test_jobs_reshape_rows_and_say_so(tokenizer, caplog):
    good, bad = prepare([SKY], tokenizer, DataConfig(), job="kto")
    assert (good.label, bad.label) == (True, False) and tokenizer.decode(bad.answers[0][:-1]) == " green."
    labelled = [{"prompt": "The sky is", "completion": end, "label": end == " blue."} for end in (" green.", " blue.")]
    for rows in ([SKY], labelled):
        [only] = prepare(rows, tokenizer, DataConfig(), job="sft")
        assert [tokenizer.decode(ids[:-1]) for ids in only.answers] == [" blue."]
    assert all(words in caplog.text for words in ("a good and a bad", "best answer only", "labelled bad"))


def test_inspect_shows_what_the_trainer_gets(tmp_path, tokenizer):
    path = jsonl(tmp_path / "pairs.jsonl", [SKY | {"note": "x"}, SKY | {"prompt": "The grass is\x1b[2J"}])
    page = str(inspect(path, tokenizer, row=1, cache_dir=tmp_path))
    assert "2 rows" in page and "Columns not used: note" in page and "\x1b" not in page
    assert "--- chosen\nThe grass is\\x1b[2J⟦ blue.<|im_end|>⟧" in page
    prepare(path, tokenizer, PreferenceDataConfig(cache_dir=tmp_path), job="dpo", split="train")
    assert len(builds(tmp_path)) == 1
    assert "lower bound 1" in str(inspect(sums(3), tokenizer, packed_sequence_size=64))
    for wrong in [{"job": "dop"}, {"row": 2}, {"packed_sequence_size": 64}, {"max_lenght": 5}]:
        with pytest.raises(ConfigError):
            inspect(path, tokenizer, **wrong)


WEIGHTED = "prompt,chosen,rejected,weight,code\nSky?, blue, green,0.5,007\nSky?, blue, red,2,8\nSnow?, white, red,,9\n"


@pytest.mark.parametrize(("job", "workers"), [("dpo", None), ("kto", 2), ("sft", None)])
def test_other_columns_reach_the_tokens(tmp_path, job, workers):
    (tmp_path / "rows.csv").write_text(WEIGHTED)
    config = DataConfig(max_length=4, dataset_num_proc=workers)
    store = prepare(tmp_path / "rows.csv", tiny_tokenizer(), config, job=job)
    expected = [{"weight": 0.5, "code": "007"}, {"weight": 2, "code": "8"}, {"weight": None, "code": "9"}]
    assert [each.columns for each in store] == [expected[each.row] for each in store]
    for name, cause in [("weight", "line 4: .* is empty"), ("wieght", "mean 'weight'"), ("prompt", "tokens")]:
        with pytest.raises(DataError, match=cause):
            store[-1].column(name)


def test_grouped_pairs_keep_their_own_columns(tmp_path):
    (tmp_path / "rows.csv").write_text(WEIGHTED)
    grouped = prefnb.inspect(tmp_path / "rows.csv", tiny_tokenizer(), group_by_prompt=True).example
    assert grouped.pair_column("weight") == [0.5, 2]
    with pytest.raises(DataError, match="by pair"):
        grouped.column("weight")


def test_columns_have_a_fingerprint_of_their_own_and_survive_convert(tmp_path, caplog):
    stores = []
    for weight in (1, 2):
        rows = [{"prompt": "Sky?", "chosen": " blue", "rejected": " red", "output": {"weight": [weight]}}]
        prefnb.convert(rows, tmp_path / f"{weight}.jsonl", keep_columns=True)
        examples = prefnb.load_examples(tmp_path / f"{weight}.jsonl")
        caplog.clear()
        stores.append(prepare(examples, tiny_tokenizer(), DataConfig(), job="dpo"))
        assert prepare(rows, tiny_tokenizer(), DataConfig(), job="dpo", reads_columns=True)[0].column("output")
        assert stores[-1][0].columns == {"output": {"weight": [weight]}} and "not used" not in caplog.text
    assert stores[0].fingerprint == stores[1].fingerprint
    assert stores[0].columns_fingerprint != stores[1].columns_fingerprint


def test_a_trainer_reports_what_would_flatter_or_overrun_its_model(tmp_path, tokenizer, caplog):
    rows = [SKY | {"prompt": "the sky is blue " * 50, "helpfulness": 0}, SKY]
    args = prefnb.DPOConfig(output_dir=str(tmp_path), max_length=None)
    trainer = prefnb.DPOTrainer(tiny_model(max_position_embeddings=64), args, rows, rows[1:], tokenizer)
    assert trainer.train_data.sequences.length.max() == 64
    assert all(words in caplog.text for words in ("cut to 64", "1 of 1 evaluation rows", "not used: helpfulness"))


def test_a_recipe_loads_a_hub_data_set_once(tmp_path, tokenizer, monkeypatch):
    datasets, calls = pytest.importorskip("datasets"), []
    rows = datasets.Dataset.from_list([SKY | {"prompt": f"Question {number}?"} for number in range(20)])
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: calls.append(name) or datasets.DatasetDict(train=rows))
    args = prefnb.DPOConfig(output_dir=str(tmp_path))
    data = choose_data("owner/pairs", None, args, default="dpo", hold_out=4)
    assert len(prefnb.DPOTrainer(tiny_model(), args, data.train, data.eval, tokenizer).train_data) == 16
    assert calls == [("owner/pairs",)]
