"""What people do out of habit with other trainers either works here, or is refused in so many words."""

import copy
import dataclasses
import json
import math
import shutil

import pytest
import torch
from jobs import StopAfter, assert_same, make, outcome, rows, run, save_tiny
from transformers import AutoModelForCausalLM

import prefnb
from prefnb import ConfigError, DataError, Interrupted
from prefnb.testing import tiny_model, tiny_tokenizer


def test_a_model_in_bf16_that_trains_in_full_learns_as_in_fp32(tmp_path):
    half, settings = tiny_model().bfloat16(), {"learning_rate": 1e-5, "max_steps": 2}
    wide = run("DPO", copy.deepcopy(half).float(), tmp_path / "wide", **settings)
    assert_same(run("DPO", half, tmp_path / "half", ref_model=copy.deepcopy(half), **settings), wide, tolerance=1e-6)


def test_norms_that_train_in_a_bf16_model_take_steps_that_bf16_would_round_away(tmp_path):
    half, settings = tiny_model().bfloat16(), {"adapter": "layernorm", "learning_rate": 1e-5, "max_steps": 2}
    _, wide = run("SFT", copy.deepcopy(half).float(), tmp_path / "wide", **settings)
    _, narrow = run("SFT", half, tmp_path / "half", **settings)
    moved = [torch.cat([weight.flatten() - 1 for weight in weights.values()]) for weights in (narrow, wide)]
    assert 0 < moved[0].abs().max() < 1e-4 and torch.cosine_similarity(*moved, dim=0) > 0.99


def test_a_frozen_model_under_an_adapter_stays_in_bf16(tmp_path):
    trainer = make("SFT", tiny_model().bfloat16(), tmp_path, peft_config={"r": 2, "target_modules": ["q_proj"]})
    assert trainer.model.get_input_embeddings().weight.dtype == torch.bfloat16


def test_gradients_left_on_the_model_do_not_enter_the_first_step(tmp_path):
    model, ids = tiny_model(), torch.tensor([[3, 4, 5]])
    model(ids, labels=ids).loss.backward()
    clean = run("SFT", tiny_model(), tmp_path / "clean", max_steps=1)
    assert_same(run("SFT", model, tmp_path / "used", max_steps=1), clean, tolerance=0)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_an_unmoved_policy_ties_whichever_micro_batches_made_the_table(kind, tmp_path):
    for tokens in (4096, 8):
        settings = {"micro_batch_tokens": tokens, "cache_dir": tmp_path / "cache", "warmup_steps": 1, "max_steps": 3}
        trainer = make("DPO", tiny_model(kind), tmp_path / str(tokens), **settings)
        assert not trainer.predict()["margin"].any()
        trainer.train()
        assert (trainer.history["rewards/margins"][:3] == 0).tolist() == [True, True, False]  # the first rate is 0


def test_a_steep_loss_of_ones_own_does_not_overflow_on_stand_ins(tmp_path):
    def exponential(pairs):
        return (pairs.rejected.log_ratio - pairs.chosen.log_ratio).exp()

    data = [{"prompt": f"{number}.", "chosen": " blue", "rejected": " the sky" * 40} for number in range(3)]
    args = prefnb.DPOConfig(output_dir=tmp_path, loss_type=exponential, micro_batch_tokens=90, max_steps=1)
    (trainer := prefnb.DPOTrainer(tiny_model(), args, data, processing_class=tiny_tokenizer())).train()
    assert trainer.history["loss"][0] == 1


def test_a_model_saved_into_output_dir_survives_another_run(tmp_path):
    (trainer := make("SFT", tiny_model(), tmp_path, max_steps=1)).train()
    trainer.save_model(tmp_path)
    for resume in (True, False):
        make("SFT", tiny_model(), tmp_path, max_steps=1).train(resume)
        assert AutoModelForCausalLM.from_pretrained(tmp_path).config.model_type == "llama"
    assert json.loads((tmp_path / "settings.json").read_text())["max_steps"] == 1


@pytest.mark.parametrize("role", ["object", "run folder", "reference"])
def test_a_model_that_the_run_reads_is_not_moved_away(role, tmp_path):
    folder = save_tiny(tmp_path / "model")
    models = {"object": AutoModelForCausalLM.from_pretrained(folder), "run folder": str(tmp_path)}
    ref_model = folder if role == "reference" else None
    make("DPO", models.get(role) or tiny_model(), tmp_path, ref_model=ref_model, max_steps=1).train()
    assert (tmp_path / "model" / "config.json").exists()


def test_a_callbacks_infinity_comes_back(tmp_path):
    class Best(StopAfter):
        def state_dict(self):
            return {"best": math.inf, "mean": torch.tensor(0.5)}

        def load_state_dict(self, state):
            self.loaded = state

    with pytest.raises(Interrupted):
        run("SFT", tiny_model(), tmp_path, callbacks=[Best(1)], max_steps=2)
    run("SFT", tiny_model(), tmp_path, callbacks=[best := Best(9)], max_steps=2)
    assert best.loaded == {"best": math.inf, "mean": 0.5}


def test_the_best_checkpoint_across_a_resume(tmp_path, caplog):
    settings = {"learning_rate": 1.0, "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    (first := make("SFT", tiny_model(), tmp_path / "a", **settings)).train()
    assert first.best_checkpoint.name != "checkpoint-4"
    other = make("SFT", tiny_model(), tmp_path / "a", metric_for_best_model="mean_token_accuracy", **settings)
    with pytest.raises(ConfigError, match="metric_for_best_model"):
        other.train(True)

    (branch := make("SFT", tiny_model(), tmp_path / "b", **settings)).train(tmp_path / "a" / "checkpoint-3")
    assert branch.best_checkpoint.is_dir() and "only later steps compete" in caplog.text

    shutil.copy(tmp_path / "a" / "checkpoint-4" / "weights-00000.safetensors", first.best_checkpoint)
    with pytest.raises(DataError, match="damaged"):
        make("SFT", tiny_model(), tmp_path / "a", **settings).train(True)


def test_training_twice_says_that_nothing_is_left(tmp_path, caplog):
    (trainer := make("SFT", tiny_model(), tmp_path, max_steps=1)).train()
    done = outcome(trainer)
    trainer.train()
    assert_same(outcome(trainer), done, tolerance=0)
    assert "step 1 was the last" in caplog.text
    with pytest.raises(ConfigError, match="Make another"):
        trainer.args = dataclasses.replace(trainer.args, max_steps=2)


def test_an_adapter_from_a_file_is_checked_against_zero3(tmp_path):
    make("SFT", tiny_model(), tmp_path / "a", adapter="intrinsic").save_model()
    with pytest.raises(ConfigError, match="zero2"):
        make("SFT", tiny_model(), tmp_path / "b", adapter_file=tmp_path / "a" / "model", strategy="zero3").train()


def test_a_model_without_a_head_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="AutoModelForCausalLM"):
        make("SFT", tiny_model().model, tmp_path)


def test_half_a_character_in_an_example_made_by_hand():
    with pytest.raises(DataError, match=r"row 0.*surrogate"):
        prefnb.score(
            tiny_model(), [prefnb.Example(kind="completion", prompt="a\ud800", answers=("b",))], tiny_tokenizer()
        )


def test_a_notice_says_which_data_it_is_about(tmp_path, caplog):
    make("SFT", tiny_model(), tmp_path, max_length=8).evaluate(rows("SFT", 2))
    assert ["validation data" in line for line in caplog.messages if "cut to 8" in line] == [False, True, True]


def test_a_step_dropped_under_fp16_can_be_taken_again_even_with_gradients_switched_off(tmp_path):
    class PressOnce(prefnb.Callback):
        pressed = False

        def on_pre_optimizer_step(self, run):
            if not self.pressed:
                self.pressed = True
                raise KeyboardInterrupt

    trainer = make("SFT", tiny_model(), tmp_path, callbacks=PressOnce(), fp16=True, max_steps=1)
    with pytest.raises(Interrupted):
        trainer.train()
    with torch.no_grad():
        trainer.train()
    assert trainer.history["grad_norm"][0] > 0
