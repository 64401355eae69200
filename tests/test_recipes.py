"""The shipped recipes, on a tiny model: as `prefnb run` processes that get killed, under papermill, and by hand."""

import json
import math
import random
import shutil
import signal
import time

import nbformat
import pytest
import torch
from processes import Command, flags, logged, prefnb, save_tiny_model
from transformers import AutoModelForCausalLM

from prefnb import ConfigError, load_runs, views
from prefnb.cli import main
from prefnb.running.recipe import copy_recipe, shipped, shipped_recipes


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


def by_hand(name, *, times=1, **parameters):
    """Run each of a recipe's cells `times` in this process, with parameters added. Returns its variables."""
    variables = {"In": []}
    for cell in nbformat.read(shipped_recipes()[name], 4).cells:
        if cell.cell_type == "code":
            edits = parameters.items() if "parameters" in cell.metadata.get("tags", []) else ()
            variables["In"].append(cell.source + "".join(f"\n{key} = {value!r}" for key, value in edits))
            for _ in range(times):
                exec(variables["In"][-1], variables)
    return variables


def some_rows(name, count, path):
    with open(shipped(name), encoding="utf-8") as file:
        path.write_text("".join(file.readlines()[:count]), encoding="utf-8")
    return str(path)


def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(tmp_path, model):
    settings = {
        "model": str(model),
        "train_data": some_rows("dpo-train.jsonl", 24, tmp_path / "pairs.jsonl"),
        "hold_out": 4,
        "learning_rate": 1e-3,
        "max_steps": 60,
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

    folder, chance = tmp_path / "runs/dpo", random.Random(0)
    command = ["run", copy_recipe("dpo", tmp_path / "mine.ipynb"), *flags(**settings)]
    moments = [
        ("the reference pass", lambda run: "Reference" in run.output, signal.SIGKILL),
        ("the ramp-up", lambda run: "step 4/" in run.output, signal.SIGKILL),
        ("a later epoch", lambda run: "step 14/" in run.output, signal.SIGTERM),
        ("a save", lambda run: "step " in run.output and any(folder.glob(".unfinished-checkpoint-*")), signal.SIGKILL),
    ]
    for name, has_come, number in moments:
        with Command(*command, cwd=tmp_path) as run:
            run.until_it_says("## Training")
            _, kernel = sorted(run.family(), key=lambda process: process.pid != run.process.pid)
            run.until(lambda run=run, has_come=has_come: has_come(run), name)
            time.sleep(chance.uniform(0, 0.003))
            if number == signal.SIGKILL:
                kernel.kill()
            run.process.send_signal(number)
            said = run.ends_with(-number if number == signal.SIGKILL else 128 + number)
        assert not (folder / "model").exists(), "the signal came too late to test anything"
        if number == signal.SIGTERM:
            step = int(said.split("Stopped after step ")[1].split(",")[0])
            assert step >= 14 and (folder / f"checkpoint-{step}").is_dir()
            shutil.rmtree(cache)

    said = prefnb(*command, cwd=tmp_path)
    weights = (folder / "model/model.safetensors").read_bytes()
    assert weights == (unbroken / "model/model.safetensors").read_bytes() != (model / "model.safetensors").read_bytes()
    assert logged(folder, "loss") == logged(unbroken, "loss")
    assert logged(folder, "eval_loss") == logged(unbroken, "eval_loss")
    assert [step for step, _ in logged(folder, "loss")] == list(range(1, 61))
    assert logged(folder, "loss")[0][1] == pytest.approx(math.log(2)) and logged(folder, "eval_loss")[-1][0] == 60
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
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    finished = contents()
    assert "nothing was trained" in prefnb(*command, cwd=tmp_path)
    assert contents() == finished

    with pytest.raises(ConfigError, match="beta"):
        by_hand("dpo", **settings, output_dir=str(folder), beta=0.5)
    assert contents() == finished


def test_plain_papermill_gives_any_setting_and_refuses_a_slip(tmp_path, model):
    given = flags(model=model, max_steps=2, bf16="false", weight_decay="1e-2", rampup_batch_size="[4, 4, 4]", samples=1)
    prefnb(shipped_recipes()["sft"], "out.ipynb", *given, module="papermill", cwd=tmp_path)
    config = json.loads((tmp_path / "runs/sft/config.json").read_text())
    assert (config["bf16"], config["weight_decay"], config["rampup_batch_size"]) == (False, 0.01, [4, 4, 4])
    assert logged(tmp_path / "runs/sft", "eval_loss")[-1][0] == 2

    said = prefnb(
        shipped_recipes()["sft"], "out.ipynb", *flags(lerning_rate=1), module="papermill", cwd=tmp_path, status=1
    )
    assert "no parameter 'lerning_rate'. Did you mean 'learning_rate'?" in said


@pytest.mark.parametrize(
    ("name", "data", "parameters"),
    [
        ("kto", None, {"max_eval_samples": 4, "adapter": "lora"}),
        ("sft", "sft-train.jsonl", {"use_peft": "true", "lora_r": 2, "dtype": "bfloat16"}),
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
        assert main(["export", str(folder), str(tmp_path / "merged"), "--merge"]) == 0
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged")


@pytest.mark.parametrize("name", ["sft", "dpo", "kto"])
def test_samples_0_quotes_no_row_and_cells_can_run_twice(tmp_path, model, monkeypatch, capsys, name):
    shown = []
    monkeypatch.setattr("IPython.display.display", lambda *views, **_: shown.extend(views))
    monkeypatch.setattr(f"prefnb.{name.upper()}Trainer.generate", None)
    rows = [{"prompt": f"Private {n}?", "chosen": " Private yes.", "rejected": " Private no."} for n in range(12)]
    sets = {"near": rows[6:9], "far": rows[9:]}
    common = {"model": str(model), "train_data": rows[:6], "eval_data": sets, "max_steps": 2, "samples": 0}
    by_hand(name, **common, output_dir=str(tmp_path / "once"))
    variables = by_hand(name, times=2, **common, output_dir=str(tmp_path / "twice"))

    assert logged(tmp_path / "once", "eval_far_loss") == logged(tmp_path / "twice", "eval_far_loss") != []
    shown.append(views.show_data(variables["trainer"].train_data))
    text = "".join([*capsys.readouterr(), *(view.html + view.text for view in shown)])
    assert "Private" not in text and "95% interval" in text and "far" in text


def test_a_recipe_refuses_to_start_from_where_it_saves(tmp_path):
    with pytest.raises(ConfigError, match="would save its own model"):
        by_hand("sft", model=str(tmp_path / "model"), output_dir=str(tmp_path))
