"""The shipped recipes, on a tiny model: as `prefnb run` processes that get killed, under papermill, and by hand."""

import ast
import json
import logging
import math
import re
import shutil
import signal

import matplotlib.pyplot as plt
import nbformat
import pytest
import torch
from matplotlib.text import Text
from processes import Command, flags, logged, prefnb, run_here, save_tiny_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from prefnb import ConfigError, DPOConfig, load_examples, load_runs
from prefnb.running.recipe import shipped, shipped_recipes
from prefnb.running.recipe_data import choose_data

LORA = {"lora_r": 2, "lora_alpha": 6, "lora_dropout": 0.1, "lora_target_modules": "[q_proj]", "model_revision": "main"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


def by_hand(name, *, times=1, **parameters):
    """Run each of a recipe's cells `times` in this process, with parameters added.

    Returns its variables. `shown` among them has the value that each cell ends with.
    """
    variables = {"In": [], "shown": []}
    for cell in nbformat.read(shipped_recipes()[name], 4).cells:
        if cell.cell_type == "code":
            edits = parameters.items() if "parameters" in cell.metadata.get("tags", []) else ()
            variables["In"].append(cell.source + "".join(f"\n{key} = {value!r}" for key, value in edits))
            statements = ast.parse(variables["In"][-1])
            if isinstance(statements.body[-1], ast.Expr):
                statements.body[-1] = ast.parse(f"shown.append({ast.unparse(statements.body[-1])})").body[0]
            for _ in range(times):
                exec(ast.unparse(statements), variables)
    return variables


def some_rows(name, count, path):
    with open(shipped(name), encoding="utf-8") as file:
        path.write_text("".join(file.readlines()[:count]), encoding="utf-8")
    return str(path)


def test_a_run_that_is_killed_and_stopped_ends_as_an_unbroken_one(tmp_path, model, monkeypatch):
    settings = {
        "model": str(model),
        "train_data": some_rows("dpo-train.jsonl", 24, tmp_path / "pairs.jsonl"),
        "hold_out": 4,
        "learning_rate": 1e-3,
        "max_steps": 40,
        "global_batch_size": 4,
        "rampup_batch_size": [1, 1, 24],
        "save_steps": 2,
        "max_new_tokens": 3,
        "cache_dir": str(cache := tmp_path / "cache"),
    }
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in the processes, since a sum depends on how it is shared out
    try:
        by_hand("dpo", **settings, output_dir=str(unbroken := tmp_path / "unbroken"))
    finally:
        torch.set_num_threads(threads)
    shutil.rmtree(cache)

    folder = tmp_path / "runs/dpo"
    run_here("new", "dpo", tmp_path / "mine.ipynb")
    command = ["run", "mine.ipynb", *flags(**settings)]
    with Command(*command, cwd=tmp_path) as run:
        run.until_it_says("step 4/")
        processes = run.family()
        run.until(lambda: any(folder.glob(".*checkpoint-*")), "a save")
        for process in processes:
            process.kill()
        run.ends_with(-signal.SIGKILL)
    shutil.rmtree(cache)
    with Command(*command, cwd=tmp_path) as run:
        run.until(lambda: re.search(r"step \d\d/", run.output), "a later epoch")
        run.process.terminate()
        step = re.search(r"Stopped after step (\d+)", run.ends_with(128 + signal.SIGTERM))[1]
    assert (folder / f"checkpoint-{step}").is_dir() and not (folder / "model").exists()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    said = run_here(*command)
    weights = (folder / "model/model.safetensors").read_bytes()
    assert weights == (unbroken / "model/model.safetensors").read_bytes() != (model / "model.safetensors").read_bytes()
    assert logged(folder, "loss") == logged(unbroken, "loss")
    assert logged(folder, "eval_loss") == logged(unbroken, "eval_loss")
    assert [step for step, _ in logged(folder, "loss")] == list(range(1, 41))
    assert logged(folder, "loss")[0][1] == pytest.approx(math.log(2)) and logged(folder, "eval_loss")[-1][0] == 40
    assert (
        all(words in said for words in ("4 of the 24 rows", "before", "after", "95% interval"))
        and "step 1/" not in said
    )
    assert "data:image/png" in (folder / "mine.html").read_text() and not list(folder.glob("*.unfinished.*"))
    AutoModelForCausalLM.from_pretrained(folder / "model")
    opening = nbformat.read(folder / "mine.ipynb", 4).cells[0].source
    assert all(words in opening for words in (str(model), "20 examples", "cpu (", "ranks", torch.__version__))
    [run] = load_runs(folder).to_dict("records")
    assert run["held_out_accuracy_low"] < run["held_out_accuracy"] == run["eval_rewards/accuracies"]

    def contents():
        return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}  # stamps hold times

    finished = contents()
    assert "nothing was trained" in run_here(*command)
    assert contents() == finished

    with pytest.raises(ConfigError, match="beta"):
        by_hand("dpo", **settings, output_dir=str(folder), beta=0.5)
    assert contents() == finished


def test_plain_papermill_gives_any_setting(tmp_path, model):
    given = flags(model=model, max_steps=2, bf16="false", weight_decay="1e-2", rampup_batch_size="[4, 4, 4]", samples=1)
    prefnb(shipped_recipes()["sft"], "out.ipynb", *given, module="papermill", cwd=tmp_path)
    config = json.loads((tmp_path / "runs/sft/config.json").read_text())
    assert (config["bf16"], config["weight_decay"], config["rampup_batch_size"]) == (False, 0.01, [4, 4, 4])
    assert logged(tmp_path / "runs/sft", "eval_loss")[-1][0] == 2


@pytest.mark.parametrize(
    ("name", "data", "parameters"),
    [
        ("kto", None, {"max_eval_samples": 4, "adapter": "lora"}),
        ("sft", "sft-train.jsonl", {"use_peft": "true", "dtype": "bfloat16", "tf32": "false", **LORA}),
        ("dpo", "dpo-train.jsonl", {"peft_config": {"r": 2}, "loss_type": "[sigmoid, ipo]", "disable_tqdm": True}),
        ("dpo", "dpo-train.jsonl", {"loss_type": "orpo", "hold_out": 2}),
        ("sft", "sft-train.jsonl", {"packed_sequence_size": 256, "hold_out": 2}),
        ("sft", [{"text": f"Line {n} of plain text."} for n in range(8)], {"hold_out": 2}),
        ("sft", [{"q": f"{n}?", "a": "Yes"} for n in range(8)], {"hold_out": 2, "prompt_template": "Q: {q} A: {a}"}),
    ],
)
def test_recipes_on_other_data_and_settings(tmp_path, model, name, data, parameters):
    data = some_rows(data, 8, tmp_path / "rows.jsonl") if isinstance(data, str) else data
    folder = tmp_path / "run"
    common = {"model": str(model), "train_data": data, "output_dir": str(folder), "max_steps": 2, "max_new_tokens": 2}
    variables = by_hand(name, **common, **parameters)

    assert [step for step, _ in logged(folder, "loss")] == [1, 2] and any((folder / "model").glob("*.safetensors"))
    assert bool(logged(folder, "eval_loss")) == (data is None or "hold_out" in parameters)
    assert len(variables["before"]) == len(variables["after"]) == len(variables["data"].prompts)
    if "use_peft" in parameters:
        assert json.loads((folder / "config.json").read_text())["learning_rate"] == 2e-4
        adapter = json.loads((folder / "model/adapter_config.json").read_text())
        assert [adapter[key] for key in ("r", "lora_alpha", "lora_dropout", "target_modules")] == [
            2,
            6,
            0.1,
            ["q_proj"],
        ]
        run_here("export", folder, tmp_path / "merged", "--merge")
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged")


def test_the_reward_recipe_learns_the_shipped_pairs(tmp_path, model):
    variables = by_hand("reward", model=str(model), output_dir=str(tmp_path), learning_rate=3e-3)
    [held_out] = variables["predictions"].values()
    assert len(held_out) == 32 and (held_out.margin > 0).mean() > 0.9
    assert AutoModelForSequenceClassification.from_pretrained(tmp_path / "model").num_labels == 1


@pytest.mark.parametrize("name", ["sft", "dpo", "kto", "reward", "fewshot"])
def test_samples_0_quotes_no_row_and_cells_can_run_twice(tmp_path, model, monkeypatch, capsys, caplog, name):
    shown = []
    monkeypatch.setattr(logging.getLogger("prefnb"), "filters", [])
    monkeypatch.setattr("IPython.display.display", lambda *views, **_: shown.extend(views))
    rows = [{"prompt": f"Private {n}?", "chosen": " Private yes.", "rejected": " Private no."} for n in range(12)]
    if name == "fewshot":
        rows = [
            {"prompt": f"Private {n}?", "choices": [f" Private {n}", " Private"], "label": n % 2} for n in range(12)
        ]
    long = rows[0] | {"prompt": "Private " * 99}
    broken = [{key: {"Private": "Private"} for key in rows[0]}, rows[0] | {"prompt": ["Private"], "label": "Private"}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, [*rows[:7], long, *broken])) + "\nPrivate\n")
    held_out = {"eval_data": rows[6:], "num_shot": 6} if name == "fewshot" else {"eval_data": {"far": rows[6:]}}
    common = {"model": str(model), "train_data": str(tmp_path / "rows.jsonl"), "on_bad_row": "skip", "max_length": 64}
    common |= {"max_steps": 2, "samples": 0, **held_out}
    by_hand(name, **common, output_dir=str(tmp_path / "once"))
    shown += by_hand(name, times=2, **common, output_dir=str(tmp_path / "twice"))["shown"]

    once, twice = (load_file(next((tmp_path / run / "model").glob("*.safetensors"))) for run in ("once", "twice"))
    torch.testing.assert_close(once, twice, rtol=0, atol=0)
    assert logged(tmp_path / "once", "step") == logged(tmp_path / "twice", "step")
    pages = [view.html + view.text for view in shown if hasattr(view, "html")]
    labels = [text.get_text() for number in plt.get_fignums() for text in plt.figure(number).findobj(Text)]
    plt.close("all")
    text = "\n".join([*capsys.readouterr(), caplog.text, *pages, *labels])
    assert "95% interval" in text and "rows.jsonl, line" in text
    assert re.findall(".*Private.*", text) == []


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("sft", {"model": "runs/sft/model"}, "would save its own model"),
        ("sft", {"lerning_rate": 1}, "no parameter 'lerning_rate'. Did you mean 'learning_rate'?"),
        ("dpo", {"train_data": ""}, "train_data is blank"),
        ("kto", {"eval_data": " "}, "eval_data is blank"),
        ("fewshot", {"train_data": []}, "train_data is blank"),
    ],
)
def test_a_slip_is_refused_before_any_work(tmp_path, monkeypatch, name, parameters, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=message):
        by_hand(name, **parameters)
    assert not any(tmp_path.iterdir())


def test_held_out_pairs_without_a_prompt_share_no_question_with_training():
    answers = [(f" {first} one.", f" {second} two.") for first in ("The", "It") for second in ("The", "It")]
    rows = [{"chosen": f"Question {n}?{a}", "rejected": f"Question {n}?{b}"} for n in range(30) for a, b in answers]
    data = choose_data(rows, None, DPOConfig(), default="dpo", hold_out=20)
    trained, held = ({row.prompt.partition("?")[0] for row in load_examples(part)} for part in (data.train, data.eval))
    assert (len(trained), len(held), len(trained & held)) == (25, 5, 0)


@pytest.mark.parametrize("own_data", [False, True])
def test_the_grpo_recipe(tmp_path, model, own_data):
    rows = [{"prompt": f"{n} + 1 =", "sum": n + 1} for n in range(4)]
    own = {"train_data": rows, "reward": "number", "answer_column": "sum"} if own_data else {"max_eval_samples": 2}
    variables = by_hand("grpo", model=str(model), output_dir=str(tmp_path), max_steps=2, max_completion_length=3, **own)
    assert [step for step, _ in logged(tmp_path, "reward")] == [1, 2] and (tmp_path / "model").is_dir()
    assert variables["trainer"].rewards.names == (["FinalNumber"] if own_data else ["ExactMatch", "mentions_briefly"])
