"""Callbacks under a real trainer."""

import json

import pytest
import torch

from prefnb import Callback, ConfigError, DPOConfig, DPOTrainer, SampleGenerations
from prefnb.testing import tiny_model, tiny_tokenizer

ROWS = [{"prompt": f"Question {n // 2}?", "chosen": f" Yes {n}.", "rejected": " Go away."} for n in range(8)]


def trainer(folder, *callbacks, held_out=ROWS[:4], **settings):
    usual = {"max_steps": 4, "global_batch_size": 2, "learning_rate": 3e-3, "logging_steps": 1, "disable_tqdm": True}
    args = DPOConfig(output_dir=folder, bf16=False, **usual | settings)
    return DPOTrainer(tiny_model(), args, ROWS, held_out, tiny_tokenizer(), callbacks=callbacks)


def lines(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]


class Crash(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, run):
        if run.step == self.step:
            raise RuntimeError("crash")


def test_events_come_in_the_documented_order(tmp_path):
    heard = []

    def hook(name):
        return lambda self, run, *rest: heard.append((name, run.step))

    listener = type("Listener", (Callback,), {name: hook(name) for name in vars(Callback) if name.startswith("on_")})
    trainer(tmp_path, listener(), max_steps=1, eval_steps=1, save_steps=1).train()
    before = ["train_begin", "step_begin", "pre_optimizer_step"]
    after = ["step_end", "log", "eval_begin", "eval_step", "eval_end", "log", "save", "train_end"]
    assert heard == [(f"on_{name}", 0) for name in before] + [(f"on_{name}", 1) for name in after]


def test_gradients_are_there_and_weights_unmoved_before_the_optimizer_step(tmp_path):
    seen = []

    class Look(Callback):
        def on_pre_optimizer_step(self, run):
            head = run.trainer.model.lm_head.weight
            seen.append(bool(head.grad.abs().sum() > 0) and torch.equal(head, tiny_model().lm_head.weight))

    trainer(tmp_path, Look(), max_steps=1).train()
    assert seen == [True]


def test_a_callback_can_ask_for_a_log_an_evaluation_a_save_and_a_stop(tmp_path):
    class Ask(Callback):
        def on_step_end(self, run):
            setattr(run, ["should_log", "should_evaluate", "should_save", "should_stop"][run.step - 1], True)

    trainer(tmp_path, Ask(), max_steps=50, logging_steps=100, save_steps=100).train()
    rows = lines(tmp_path / "logging.jsonl")
    assert [row["step"] for row in rows if "loss" in row] == [1, 4]
    assert next(row["step"] for row in rows if "eval_loss" in row) == 2
    assert (tmp_path / "checkpoint-3").is_dir()


def test_the_log_is_exact_and_has_each_step_once_after_a_crash(tmp_path, capsys):
    class Meddle(Callback):
        def on_log(self, run, row):
            row.clear()

    settings = {"save_steps": 2, "learning_rate": 4e-9, "lr_scheduler_type": "constant", "disable_tqdm": False}
    with pytest.raises(RuntimeError, match="crash"):
        trainer(tmp_path, Crash(3), **settings).train()
    assert "Train 3/4" in (said := capsys.readouterr().err) and "stopped" in said

    resumed = trainer(tmp_path, Meddle(), **settings)
    resumed.train(resume_from_checkpoint=True)
    rows = [row for row in lines(tmp_path / "logging.jsonl") if "loss" in row]
    assert [row["iteration"] for row in rows] == ["1/4", "2/4", "3/4", "4/4"]
    assert [row["loss"] for row in rows] == resumed.history["loss"].dropna().tolist()
    assert {row["learning_rate"] for row in rows} == {4e-9}

    out, err = capsys.readouterr()
    assert "Train 2/4" in err and "Train 4/4" in err and "Train 0/4" not in err
    assert "learning_rate=4e-09" in err and "\r" not in err and not out


def test_early_stopping_ends_at_the_same_step_however_the_run_is_cut(tmp_path):
    opposite = [{**row, "chosen": row["rejected"], "rejected": row["chosen"]} for row in ROWS[:4]]
    settings = {"held_out": opposite, "max_steps": 20, "eval_steps": 1, "save_steps": 1, "early_stopping_patience": 2}
    with pytest.raises(RuntimeError, match="crash"):
        trainer(tmp_path, Crash(2), **settings).train()
    for _ in range(2):  # the second time, the run has already stopped
        resumed = trainer(tmp_path, **settings)
        resumed.train(resume_from_checkpoint=True)
        assert resumed.history.dropna(subset="eval_loss").step.tolist() == [1, 2, 3]


def test_samples_are_kept_once_and_change_nothing(tmp_path):
    settings = {"eval_steps": 1, "save_steps": 2}
    with pytest.raises(RuntimeError, match="crash"):
        trainer(tmp_path / "a", SampleGenerations(2, max_new_tokens=3), Crash(3), **settings).train()
    sampled, plain = (
        trainer(tmp_path / "a", SampleGenerations(2, max_new_tokens=3), **settings),
        trainer(tmp_path / "b"),
    )
    sampled.train(resume_from_checkpoint=True)
    plain.train()

    rows = lines(tmp_path / "a" / "samples.jsonl")
    assert [row["step"] for row in rows] == [1, 2, 3, 4]
    assert rows[-1]["prompts"] == ["Question 0?", "Question 1?"]
    assert rows[-1]["answers"] == plain.generate(rows[-1]["prompts"], max_new_tokens=3)
    torch.testing.assert_close(sampled.model.state_dict(), plain.model.state_dict(), atol=0, rtol=0)


def test_what_cannot_work_is_refused_before_the_first_step(tmp_path):
    with pytest.raises(ConfigError, match="must subclass"):
        trainer(tmp_path, object())
    with pytest.raises(ConfigError, match="eval_dataset"):
        trainer(tmp_path, Crash(0), held_out=None, sample_generations=2).train()
