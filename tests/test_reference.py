"""The reference is the right model, it is paid for once, and the cache never answers for another."""

import copy
import math
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from jobs import assert_same, make, outcome, rows, run, save_tiny
from peft import LoraConfig

import prefnb
from prefnb.models.presets import PRESETS
from prefnb.testing import tiny_model, tiny_tokenizer
from prefnb.training import reference


@contextmanager
def counting(fail_at=None):
    """The examples that the reference model is asked about."""
    asked, score_all = [], reference.score_all

    def spy(engine, examples):
        if len(asked) == fail_at:
            raise KeyboardInterrupt
        asked.extend(examples)
        return score_all(engine, examples)

    with mock.patch.object(reference, "score_all", spy):
        yield asked


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFNB_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("change", [{"beta": 0.5}, {"loss_type": "ipo"}, {"ld_alpha": 0.5}])
def test_another_loss_needs_no_pass_and_gives_the_uncached_result(change, tmp_path):
    uncached = run("DPO", tiny_model(), tmp_path / "a", cache_dir=str(tmp_path / "elsewhere"), **change)
    with counting() as asked:
        run("DPO", tiny_model(), tmp_path / "b")
        assert len(asked) == 7 + 5
        assert_same(run("DPO", tiny_model(), tmp_path / "c", **change), uncached, tolerance=0)
        assert len(asked) == 7 + 5


def one_bit_off():
    model = tiny_model()
    weight = model.model.layers[1].mlp.up_proj.weight.data
    weight[7, 3] = weight[7, 3].nextafter(torch.tensor(1.0))
    return model


@pytest.mark.parametrize(
    ("model", "change"),
    [(one_bit_off, {}), (lambda: tiny_model(rms_norm_eps=0.1), {}), (tiny_model, {"bf16": True})],
)
def test_another_model_or_precision_never_hits(model, change, tmp_path):
    run("DPO", tiny_model(), tmp_path / "a")
    with counting() as asked:
        run("DPO", model(), tmp_path / "b", **change)
    assert len(asked) == 7 + 5


def test_a_short_run_scores_only_its_rows(tmp_path):
    with counting() as asked:
        run("DPO", tiny_model(), tmp_path, train_rows=300, max_steps=2, max_eval_samples=1)
    assert len(asked) == 2 * 3 + 1


def test_an_interrupted_pass_goes_on(tmp_path):
    whole = run("DPO", tiny_model(), tmp_path / "a", cache_dir=str(tmp_path / "elsewhere"))
    with counting(fail_at=3), pytest.raises(prefnb.Interrupted, match="before the first step"):
        run("DPO", tiny_model(), tmp_path / "b")
    with counting() as asked:
        assert_same(run("DPO", tiny_model(), tmp_path / "b"), whole, tolerance=0)
    assert len(asked) == 4 + 5


def test_a_damaged_cache_is_reported_and_replaced(tmp_path, caplog):
    whole = run("DPO", tiny_model(), tmp_path / "a")
    [table] = (tmp_path / "cache").rglob("*.sqlite")
    table.write_bytes(b"not a database" * 999)
    assert_same(run("DPO", tiny_model(), tmp_path / "b"), whole, tolerance=0)
    assert "reference cache" in caplog.text and table.read_bytes().startswith(b"SQLite")


@pytest.mark.parametrize("first", [None, "lora"])
@pytest.mark.parametrize("second", [None, "lora", "ia3"])
def test_after_sft_the_reference_is_the_sft_model(first, second, tmp_path):
    (sft := make("SFT", save_tiny(tmp_path / "base"), tmp_path / "sft", adapter=first, learning_rate=0.05)).train()
    (dpo := make("DPO", sft.model, tmp_path / "dpo", adapter=second)).train()
    assert dpo.history["loss"][0] == pytest.approx(math.log(2), abs=1e-6)


def test_two_trainers_made_before_either_runs(tmp_path):
    model = tiny_model()
    sft, dpo = make("SFT", model, tmp_path / "sft", learning_rate=0.05), make("DPO", model, tmp_path / "dpo")
    sft.train()
    dpo.train()
    assert dpo.history["loss"][0] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize("adapter", [None, *PRESETS])
def test_new_rows_after_training_meet_the_true_reference(adapter, tmp_path):
    base, new = save_tiny(tmp_path / "base"), rows("DPO", 3, seed=7)
    (trainer := make("DPO", base, tmp_path / "run", adapter=adapter, learning_rate=0.03)).train()
    now, then = (prefnb.score(model, new, tiny_tokenizer()) for model in (trainer.model, tiny_model()))
    expected = 0.1 * (now["logp"] - then["logp"])[::2].mean()
    assert abs(expected) > 1e-5
    assert trainer.evaluate(new)["eval_rewards/chosen"] == pytest.approx(expected, abs=2e-6)


def test_a_model_trained_in_place_asks_for_its_original(tmp_path):
    (trainer := make("DPO", tiny_model(), tmp_path)).train()
    new = rows("DPO", 3, seed=7)
    with pytest.raises(prefnb.ConfigError, match=r"trainer\.ref_model"):
        trainer.evaluate(new)
    trainer.ref_model = tiny_model(seed=1)
    with pytest.raises(prefnb.ConfigError, match="other weights"):
        trainer.evaluate(new)
    trainer.ref_model = tiny_model()
    assert trainer.evaluate(new)["eval_rewards/chosen"] != 0


def test_a_live_reference_moves_as_the_formula_says(tmp_path):
    class Follow(prefnb.Callback):
        def on_step_end(self, run):
            if run.step % 2 == 0:
                for ours, theirs in zip(by_hand.parameters(), run.trainer.model.parameters(), strict=True):
                    ours.data = 0.75 * ours.data + 0.25 * theirs.data

    by_hand = tiny_model(seed=1)
    settings = {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.25, "max_steps": 5}
    trainer = make("DPO", tiny_model(), tmp_path, ref_model=copy.deepcopy(by_hand), callbacks=[Follow()], **settings)
    trainer.train()
    now, then = (prefnb.score(model, rows("DPO", 5, seed=1), tiny_tokenizer()) for model in (trainer.model, by_hand))
    expected = 0.1 * (now["logp"] - then["logp"])[::2].mean()
    assert outcome(trainer)[0][-1]["eval_rewards/chosen"] == pytest.approx(expected, abs=2e-6)


def test_the_router_loss_is_added_with_its_weight(tmp_path):
    plain, mixed = (
        run("SFT", tiny_model("mixtral"), tmp_path / str(weight), router_aux_loss_coef=weight, max_steps=1)[0][0]
        for weight in (0.0, 0.5)
    )
    assert mixed["aux_loss"] > 0.5 and mixed["grad_norm"] != plain["grad_norm"]
    assert mixed["loss"] == pytest.approx(plain["loss"] + 0.5 * mixed["aux_loss"])
    with pytest.raises(prefnb.ConfigError, match="router"):
        run("SFT", tiny_model(), tmp_path / "dense", router_aux_loss_coef=0.5)


def test_lora_on_wide_layers_is_its_own_reference_and_trains_as_peft_does(tmp_path):
    wide, data = {"hidden_size": 256, "intermediate_size": 512}, rows("DPO", 16)
    config = LoraConfig(target_modules="all-linear", lora_alpha=24)
    settings = {"peft_config": config, "train_rows": 16, "global_batch_size": 8, "max_steps": 2}
    with counting() as asked:
        (trainer := make("DPO", tiny_model(**wide), tmp_path / "a", micro_batch_tokens=999, **settings)).train()
    assert len(asked) == 8 + 5  # the second step, and the evaluation
    in_small_products = run("DPO", tiny_model(**wide), tmp_path / "b", micro_batch_tokens=16, **settings)
    assert_same(outcome(trainer), in_small_products, tolerance=1e-4)
    now, then = (prefnb.score(model, data, tiny_tokenizer()) for model in (trainer.model, tiny_model(**wide)))
    expected = 0.1 * (now["logp"] - then["logp"])[::2].mean()
    assert trainer.evaluate(data)["eval_rewards/chosen"] == pytest.approx(expected, abs=1e-5)
