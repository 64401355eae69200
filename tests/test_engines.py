"""Ranks change nothing: every engine on two real ranks against one process."""

import json
import math
from pathlib import Path
from unittest import mock

import pytest
import torch
from jobs import StopAfter, assert_same, make, outcome, rows, run, save_tiny
from ranks import on_ranks
from transformers import AutoModelForCausalLM

from prefnb import Interrupted
from prefnb.scoring.scorer import Scorer
from prefnb.testing import tiny_model
from prefnb.training import steps

STRATEGIES = ["ddp", "zero1", "zero2", "zero3"]
CASES = {
    "dpo": ("DPO", "tied", {}),
    "dpo-lora": ("DPO", "untied", {"adapter": "lora", "gradient_checkpointing": True}),
    "coupled": ("DPO", "untied", {"loss_type": "kto_pair", "ref_model": "other"}),
    "kto": ("KTO", "untied", {"ref_model": "other"}),
    "kto-ia3": ("KTO", "tied", {"adapter": "ia3", "ref_model": "other"}),
    "sft": ("SFT", "untied", {"gradient_checkpointing": True}),
    "sft-lora": ("SFT", "tied", {"peft_config": {"r": 2, "target_modules": ["q_proj", "v_proj"]}}),
    "choice": ("Choice", "t5", {}),
    "choice-ia3": ("Choice", "t5", {"adapter": "ia3"}),
    "live": ("DPO", "tied", {"sync_ref_model": True, "ref_model_sync_steps": 2}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {
        "tied": save_tiny(folder / "tied", tie_word_embeddings=True),
        "untied": save_tiny(folder / "untied", intermediate_size=33, hidden_size=36),  # does not divide by two ranks
        "other": save_tiny(folder / "other", seed=1),
        "t5": save_tiny(folder / "t5", "t5"),
    }


@pytest.fixture(scope="module")
def case(models, tmp_path_factory):
    """For a case's name: its job, model and settings, and the outcome in one process."""
    known = {}

    def find(name):
        job, model, settings = CASES[name]
        settings = {key: models[value] if key == "ref_model" else value for key, value in settings.items()}
        if name not in known:
            known[name] = run(job, models[model], tmp_path_factory.mktemp("alone"), **settings)
        return job, models[model], settings, known[name]

    return find


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_ranks_equal_one_process(case, name, strategy, tmp_path):
    job, model, settings, alone = case(name)
    for ours in on_ranks(
        2, run, job, model, tmp_path, strategy=strategy, cache_dir=str(tmp_path / "cache"), **settings
    ):
        assert_same(ours, alone)


def run_with_doubled_gradient(*arguments, **settings):
    true_loss = steps._Attempt.__call__
    with mock.patch.object(steps._Attempt, "__call__", lambda *given: 2 * true_loss(*given)):
        return run(*arguments, **settings)


def test_a_wrongly_scaled_gradient_would_be_noticed(case, tmp_path):
    job, model, _, alone = case("dpo")
    with pytest.raises(AssertionError, match=r"^grad_norm"):
        assert_same(on_ranks(2, run_with_doubled_gradient, job, model, tmp_path, strategy="zero2")[0], alone)


@pytest.mark.parametrize("strategy", ["zero2", "zero3"])
def test_offload(case, strategy, tmp_path):
    job, model, _, alone = case("dpo")
    assert_same(on_ranks(2, run, job, model, tmp_path, strategy=strategy, offload=True)[0], alone)


def sharding(model, folder, **settings):
    trainer = make("DPO", model, folder, **settings)
    at_load = sum(weight.numel() for weight in trainer.model.parameters())
    before = trainer.generate(["the sky"], max_new_tokens=3)
    trainer.train()
    engine = trainer._loop.engine
    held = sum(weight.numel() for weight in engine.local_weights())
    return at_load, held, engine.scorer.level, before, trainer.evaluate(rows("DPO", 3, seed=5)), outcome(trainer)


def test_own_json_with_every_weight_sharded(case, tmp_path):
    _, model, _, alone = case("dpo")
    own = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}, "train_batch_size": "auto"}
    (tmp_path / "ds.json").write_text(json.dumps(own))
    whole, _, _, said, later, _ = sharding(model, tmp_path / "alone")
    for at_load, held, level, *rest in on_ranks(2, sharding, model, tmp_path, deepspeed=str(tmp_path / "ds.json")):
        assert (at_load, held, level, rest[0]) == (0, whole // 2, "tree", said)
        assert rest[1] == pytest.approx(later, abs=1e-5)
        assert_same((rest[2][0][:-1], rest[2][1]), alone)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").num_parameters() == whole


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "ddp", "fp16": True},
        {"strategy": "zero2", "fp16": True},
        {"strategy": "zero3", "bf16": True},
        {"deepspeed": {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}, "bf16": True},
    ],
    ids=str,
)
def test_mixed_precision_is_close(case, settings, tmp_path):
    job, model, _, (logged, weights) = case("sft")
    ours = on_ranks(2, run, job, model, tmp_path, gradient_checkpointing=True, **settings)[0]
    for name in ("loss", "grad_norm"):
        mixed, exact = ([row[name] for row in log if name in row] for log in (ours[0], logged))
        assert mixed == pytest.approx(exact, rel=0.03) and mixed != exact
    torch.testing.assert_close(ours[1], weights, rtol=0, atol=5e-3)


def interrupted(job, model, folder, step, **settings):
    with pytest.raises(Interrupted, match=f"after step {step}"):
        make(job, model, folder, callbacks=[StopAfter(step)], **settings).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("name", ["coupled", "live"])
def test_a_run_resumes_on_other_ranks_and_strategies(case, name, tmp_path):
    job, model, settings, alone = case(name)
    on_ranks(2, interrupted, job, model, tmp_path, 1, strategy="zero1", **settings)
    on_ranks(2, interrupted, job, model, tmp_path, 2, strategy="zero3", **settings)
    on_ranks(1, interrupted, job, model, tmp_path, 3, strategy="zero2", **settings)
    assert_same(run(job, model, tmp_path, **settings), alone)


def test_a_run_of_one_process_resumes_under_zero(case, tmp_path):
    job, model, settings, alone = case("dpo-lora")
    on_ranks(1, interrupted, job, model, tmp_path, 2, **settings)
    assert_same(on_ranks(2, run, job, model, tmp_path, strategy="zero2", **settings)[0], alone)


def poisoned(model, folder, strategy):
    trainer = make("SFT", model, folder, strategy=strategy, shuffle=False)
    true_forward = Scorer.forward

    def forward(self, examples, inputs=None):
        return true_forward(self, examples, inputs) * (math.inf if any(example.row == 4 for example in examples) else 1)

    with mock.patch.object(Scorer, "forward", forward), pytest.raises(FloatingPointError) as refusal:
        trainer.train()
    return str(refusal.value), all(weight.isfinite().all() for weight in trainer._loop.engine.local_weights())


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_bad_step_stops_all_ranks_together(models, strategy, tmp_path):
    one, other = on_ranks(2, poisoned, models["tied"], tmp_path, strategy)
    assert one == other and one[1]
    assert "step 2" in one[0] and "Rank " in one[0] and "row 5" in one[0]


def count_scored(model, folder):
    trainer = make("DPO", model, folder, cache_dir=str(folder / "cache"))
    seen, true_forward = [], Scorer.forward

    def forward(self, examples, inputs=None):
        seen.extend(example.prompt.tobytes() for example in examples)
        return true_forward(self, examples, inputs)

    with mock.patch.object(Scorer, "forward", forward):
        trainer._reference_pass()
    return seen


def test_the_reference_pass_is_shared_out(models, tmp_path):
    one, other = on_ranks(2, count_scored, models["tied"], tmp_path)
    assert one and other and len(one + other) == len(set(one + other)) == 12
    assert len(list(Path(tmp_path, "cache").rglob("*.sqlite"))) == 1


def sft_then_dpo(folder, strategy):
    model = tiny_model("mixtral" if strategy == "ddp" else "llama")
    make("SFT", model, folder / "sft", strategy=strategy).train()
    (trainer := make("DPO", model, folder / "dpo", strategy=strategy)).train()
    return outcome(trainer)


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3"])
def test_one_model_passes_from_trainer_to_trainer(strategy, tmp_path):
    ours = on_ranks(2, sft_then_dpo, tmp_path / "ranks", strategy)[0]
    assert ours[0][0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    if strategy != "ddp":
        assert_same(ours, sft_then_dpo(tmp_path / "alone", "auto"))
