"""A run that is stopped, damaged or starved gives the result of one that is not, or says why it cannot."""

import json
import logging
import math
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
from jobs import TIMINGS, StopAfter, assert_same, make, outcome, rows, run, save_tiny
from safetensors import SafetensorError

import prefnb
from prefnb import Callback, ConfigError, Interrupted
from prefnb.testing import tiny_model
from prefnb.training import checkpoints
from prefnb.training.output import locked

# Ramp-up, a second epoch, rows that span steps, and evaluations: all that a resume could get wrong.
HARD = {"max_steps": 6, "global_batch_size": 4, "rampup_batch_size": [2, 1, 4], "logging_steps": 2, "eval_steps": 3}
KINDS = {
    "dpo": ("DPO", "llama", {}),
    "dpo-live": ("DPO", "llama", {"sync_ref_model": True, "ref_model_sync_steps": 2}),
    "dpo-prompt": ("DPO", "llama", {"adapter": "prompt"}),
    "kto-lora": ("KTO", "llama", {"adapter": "lora"}),
    "sft-dropout": ("SFT", "gpt2", {"disable_dropout": False, "packed_sequence_size": 32, "optim": "sgd"}),
    "choice-fish": ("Choice", "t5", {"adapter": "fish", "optim": "adafactor"}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {kind: save_tiny(folder / kind, kind) for kind in ("llama", "gpt2", "t5")}


@pytest.fixture(scope="module")
def llama(models):
    return models["llama"]


@pytest.fixture(scope="module")
def unbroken(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, run("DPO", llama, folder, save_steps=1)


def logged(folder):
    lines = (Path(folder) / "logging.jsonl").read_text().splitlines()
    return [{name: value for name, value in json.loads(line).items() if name not in TIMINGS} for line in lines]


def steps_kept(folder):
    return sorted(checkpoints.checkpoints_in(folder).values())


@pytest.mark.parametrize("kind", KINDS)
def test_stopping_after_every_step_changes_no_bit(models, kind, tmp_path):
    job, model, settings = KINDS[kind]
    settings = {**HARD, **settings, "cache_dir": str(tmp_path / "cache")}
    whole = run(job, models[model], tmp_path / "whole", **settings)
    for step in range(1, 7):
        shutil.rmtree(tmp_path / "cache")
        with pytest.raises(Interrupted):
            run(job, models[model], tmp_path / "broken", callbacks=[StopAfter(step)], **settings)
    assert_same(run(job, models[model], tmp_path / "broken", **settings), whole, tolerance=0)
    assert logged(tmp_path / "broken") == logged(tmp_path / "whole")


@pytest.mark.parametrize("hook", ["on_step_begin", "on_pre_optimizer_step", "on_eval_step", "on_save"])
@pytest.mark.parametrize("how", ["signal", "exception"])
def test_train_goes_on_in_the_same_kernel(llama, unbroken, hook, how, tmp_path):
    def press_stop(self, run, *rest):
        if run.step >= 2 and not pressed:
            pressed.append(run.step)
            if how == "exception":
                raise KeyboardInterrupt
            signal.raise_signal(signal.SIGINT)

    pressed, handler = [], signal.getsignal(signal.SIGINT)
    trainer = make("DPO", llama, tmp_path, save_steps=2, callbacks=[type("Stop", (Callback,), {hook: press_stop})()])
    with pytest.raises(Interrupted):
        trainer.train()
    assert steps_kept(tmp_path)[-1] >= pressed[0] and signal.getsignal(signal.SIGINT) is handler
    trainer.train()
    assert_same(outcome(trainer), unbroken[1], tolerance=0)


def test_a_second_interrupt_drops_the_step(llama, unbroken, tmp_path):
    trainer = make("DPO", llama, tmp_path)

    def press_twice(*_):
        if trainer.run.step == 2 and not trainer.signals.caught:
            for _ in range(2):
                signal.raise_signal(signal.SIGINT)

    with trainer.model.model.norm.register_forward_hook(press_twice):
        trainer.evaluate()
        with pytest.raises(Interrupted, match="after step 2"):
            trainer.train()
    trainer.train()
    log, weights = outcome(trainer)
    assert_same((log[1:], weights), unbroken[1], tolerance=0)


def test_the_object_that_was_being_trained_resumes_with_its_true_reference(tmp_path):
    whole, model = run("DPO", tiny_model(), tmp_path / "whole", cache_dir=str(tmp_path / "own")), tiny_model()
    with pytest.raises(Interrupted):
        run("DPO", model, tmp_path, callbacks=[StopAfter(1)], cache_dir=str(tmp_path / "one"))
    assert_same(run("DPO", model, tmp_path, cache_dir=str(tmp_path / "other")), whole, tolerance=0)


@pytest.mark.parametrize("name", ["weights-00000.safetensors", "state.json", "manifest.json", "reference.sqlite"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_a_damaged_checkpoint_is_reported_and_passed_over(llama, unbroken, name, damage, tmp_path, caplog):
    folder = shutil.copytree(unbroken[0], tmp_path / "run")
    damage(folder / "checkpoint-4" / name)
    assert_same(run("DPO", llama, folder), unbroken[1], tolerance=0)
    assert f"checkpoint-4 is damaged: {name}" in caplog.text and "checkpoint-3" in caplog.text


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"beta": 0.2}, r"beta \(0.1 then, 0.2 now\)"),
        ({"max_steps": 9}, "max_steps"),
        ({"train_rows": 8}, "the training data"),
        ({"adapter": "lora"}, "adapter"),
        ({"ref_model": tiny_model(seed=1)}, "the reference model"),
    ],
)
def test_another_run_is_refused_and_nothing_is_touched(llama, unbroken, change, named):
    before = {path: path.stat().st_mtime_ns for path in unbroken[0].rglob("*") if path.suffix}
    trainer = make("DPO", llama, unbroken[0], **change)
    trainer.evaluate()
    with pytest.raises(ConfigError, match=named):
        trainer.train(resume_from_checkpoint=True)
    assert before == {path: path.stat().st_mtime_ns for path in unbroken[0].rglob("*") if path.suffix}


def test_another_starting_model_is_refused(unbroken, tmp_path):
    with pytest.raises(ConfigError, match="the starting model"):
        run("DPO", save_tiny(tmp_path, seed=3), unbroken[0])


def test_a_constant_rate_can_be_extended(llama, tmp_path):
    whole = run("DPO", llama, tmp_path / "whole", lr_scheduler_type="constant", eval_steps=2)
    run("DPO", llama, tmp_path / "two", lr_scheduler_type="constant", eval_steps=2, max_steps=2)
    assert_same(run("DPO", llama, tmp_path / "two", lr_scheduler_type="constant", eval_steps=2), whole, tolerance=0)


def test_a_finished_run_is_left_alone(llama, tmp_path):
    def command():
        trainer = make("DPO", llama, tmp_path)
        trainer.evaluate()
        trainer.train(resume_from_checkpoint=True)
        trainer.evaluate()
        return trainer

    command().evaluate(rows("DPO", 2, seed=9))
    log, stamp = (tmp_path / "logging.jsonl").read_bytes(), (tmp_path / "checkpoint-4").stat().st_mtime_ns
    with mock.patch.object(prefnb.Trainer, "step", side_effect=AssertionError):
        command()
    assert ((tmp_path / "logging.jsonl").read_bytes(), (tmp_path / "checkpoint-4").stat().st_mtime_ns) == (log, stamp)


def test_a_new_run_sets_the_old_one_aside(llama, unbroken, tmp_path):
    folder = shutil.copytree(unbroken[0], tmp_path / "run")
    make("DPO", llama, folder, beta=0.3, max_steps=2).train()
    assert steps_kept(folder) == [2] and steps_kept(folder / "previous-1") == [1, 2, 3, 4]
    assert logged(folder / "previous-1") == logged(unbroken[0])


def test_one_writer_at_a_time(llama, tmp_path):
    with locked(tmp_path), pytest.raises(ConfigError, match="Another run"):
        run("SFT", llama, tmp_path)


def test_the_best_is_kept_and_early_stopping_lasts(llama, tmp_path):
    settings = {"max_steps": 30, "learning_rate": 0.3, "eval_steps": 1, "save_steps": 1, "save_total_limit": 1}
    settings |= {"early_stopping_patience": 2, "load_best_model_at_end": True}
    (trainer := make("SFT", llama, tmp_path, **settings)).train()
    losses = trainer.history.dropna(subset="eval_loss").set_index("step")["eval_loss"]
    assert steps_kept(tmp_path) == [losses.idxmin(), losses.idxmin() + 2] == [losses.idxmin(), losses.index[-1]]
    assert trainer.best_checkpoint.name == f"checkpoint-{losses.idxmin()}"
    assert trainer.evaluate()["eval_loss"] == losses.min()
    (again := make("SFT", llama, tmp_path, **settings)).train(resume_from_checkpoint=True)
    assert again.history["step"].max() == losses.index[-1] and again.evaluate()["eval_loss"] == losses.min()


def test_a_full_disk_keeps_the_last_checkpoint(llama, unbroken, tmp_path):
    def save_file(tensors, path):
        true_save(tensors, path)
        if "checkpoint-3" in str(path):
            raise SafetensorError("I/O error: No space left on device (os error 28)")

    true_save = checkpoints.save_file
    with mock.patch.object(checkpoints, "save_file", save_file), pytest.raises(OSError, match="No space left"):
        run("DPO", llama, tmp_path, save_steps=1, save_total_limit=1)
    assert steps_kept(tmp_path) == [2] and not list(tmp_path.glob(".*.draft-*"))
    assert_same(run("DPO", llama, tmp_path), unbroken[1], tolerance=0)


@pytest.mark.parametrize(
    ("loss", "what"),
    [(lambda pairs: pairs.margin + math.inf, "the loss"), (lambda pairs: (pairs.margin * 0).sqrt(), "the gradient")],
)
def test_nothing_infinite_reaches_the_weights(loss, what, tmp_path):
    model = tiny_model()
    with pytest.raises(FloatingPointError, match=rf"step 1, {what} is not finite.*Rank 0: .*row"):
        run("DPO", model, tmp_path, loss_type=loss)
    torch.testing.assert_close(model.state_dict(), tiny_model().state_dict(), atol=0, rtol=0)


def test_out_of_memory_changes_no_result(llama, unbroken, tmp_path, caplog):
    def refuse(module, inputs):
        if inputs[0].shape[1] > 50 and torch.is_grad_enabled():
            raise torch.OutOfMemoryError

    trainer = make("DPO", llama, tmp_path, micro_batch_tokens=4096)
    trainer.model.model.norm.register_forward_pre_hook(refuse)
    with caplog.at_level(logging.WARNING):
        trainer.train()
    assert "out of memory; going on with micro_batch_tokens=" in caplog.text
    assert_same(outcome(trainer), unbroken[1])


def test_a_checkpoint_from_the_future_is_not_taken_for_damage(llama, unbroken, tmp_path):
    folder = shutil.copytree(unbroken[0], tmp_path / "run")
    (folder / "checkpoint-4" / "manifest.json").write_text('{"format": 99, "files": {}}')
    with pytest.raises(prefnb.ConfigError, match="newer prefnb"):
        run("DPO", llama, folder)
