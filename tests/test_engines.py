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

import prefnb
from prefnb import ConfigError, Interrupted
from prefnb.data.examples import Tokenized
from prefnb.distributed import devices, ranks
from prefnb.distributed.devices import DeviceConfig
from prefnb.distributed.select import start_engine
from prefnb.distributed.zero import ZeroEngine
from prefnb.losses.objective import Objective, Outcome
from prefnb.scoring.scorer import Scorer
from prefnb.testing import tiny_model

OWN_BF16 = {"deepspeed": {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}, "bf16": True}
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


# zero3 differs inside the forward pass, so every kind of model and adapter meets it. The others differ only after it.
UNDER = {
    "ddp": ["dpo-lora", "coupled", "kto", "sft", "choice", "live"],
    "zero1": ["dpo", "kto-ia3", "sft-lora"],
    "zero2": ["dpo-lora", "coupled", "choice-ia3", "live"],
    "zero3": ["dpo-lora", "kto-ia3", "sft", "sft-lora", "choice"],
}


@pytest.mark.parametrize(("strategy", "name"), [(strategy, name) for strategy in UNDER for name in UNDER[strategy]])
def test_two_ranks_equal_one_process(case, name, strategy, tmp_path):
    job, model, settings, alone = case(name)
    for ours in on_ranks(
        2, run, job, model, tmp_path, strategy=strategy, cache_dir=str(tmp_path / "cache"), **settings
    ):
        assert_same(ours, alone)


def with_doubled_gradient(job, model, folder):
    true_backward = ZeroEngine.backward

    def backward(self, batches, loss):
        true_backward(self, batches, lambda *given: 2 * loss(*given))

    with mock.patch.object(ZeroEngine, "backward", backward):
        return run(job, model, folder, strategy="zero2")


def test_a_wrongly_scaled_gradient_would_be_noticed(case, tmp_path):
    job, model, _, alone = case("dpo")
    with pytest.raises(AssertionError, match=r"^grad_norm"):
        assert_same(on_ranks(2, with_doubled_gradient, job, model, tmp_path)[0], alone)


EXAMPLES = [Tokenized.of([5, 6, k], [8, k, 1], [k, 9, 9, 1], row=k) for k in range(10, 13)]


def with_entropy_bonus(step):
    return Outcome(-(step.policy.logps.sum() + 30 * step.policy.entropy.sum()) / 21)


def dropped_then_trained(settings):
    """A step that is dropped although its gradient is finite, one whose gradient is not, and then a good one."""
    args = DeviceConfig(**{"bf16": False, "max_grad_norm": None, "micro_batch_tokens": 12} | settings)
    engine = start_engine(sharp_model(), args, lambda model: torch.optim.SGD(model.parameters(), 1.0, momentum=0.9))
    engine.scorer.needs = ("entropy",)
    objective, before = Objective(with_entropy_bonus, needs=("entropy",)), engine.checksum()
    batch = engine.plan(EXAMPLES, objective)
    for factor, norm in ((1.0, math.nan), (math.nan, None)):
        engine.backward(batch.micro_batches(engine.data_rank), lambda _, values, k=factor: k * values[:, 0].sum())
        assert not math.isfinite(engine.update(norm or float(engine.gradient_norm()), lambda: None))
        engine.zero_grad()
        assert engine.checksum() == before
    norm = engine.train_step(batch, objective, lr=0.1).grad_norm
    return norm, {name: weight.clone() for name, weight in engine.weights()}


def sharp_model():
    return tiny_model(initializer_range=0.2)  # or the entropy would be at its maximum, where it has no gradient


@pytest.mark.parametrize(
    "settings",
    [
        *({"strategy": strategy} for strategy in ("ddp", "zero1", "zero2", "zero3")),
        *({"strategy": strategy, "offload": True} for strategy in ("zero2", "zero3")),
        *({f"{axis}_parallel_size": 2} for axis in ("tensor", "context", "pipeline")),
        {"pipeline_parallel_size": 2, "strategy": "zero1"},
        OWN_BF16,
    ],
    ids=lambda settings: "-".join(f"{value if name == 'strategy' else name}" for name, value in settings.items()),
)
def test_dropped_steps_leave_no_trace_and_an_entropy_bonus_gives_the_update_of_plain_pytorch(settings):
    model, loss = sharp_model(), 0
    for example in EXAMPLES:
        for answer in example.answers:
            logits = model(torch.tensor([[*example.prompt, *answer]])).logits[0, len(example.prompt) - 1 : -1]
            predicted = torch.distributions.Categorical(logits=logits)
            loss -= (predicted.log_prob(torch.tensor(answer)).sum() + 30 * predicted.entropy().sum()) / 21
    loss.backward()
    expected_norm = float(torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()]))
    norm, weights = on_ranks(2, dropped_then_trained, settings)[0]
    gap = torch.nn.utils.get_total_norm([weights[n] - (w - 0.1 * w.grad) for n, w in model.named_parameters()])
    allowed = 0.1 if settings.get("bf16") else 1e-5
    assert norm == pytest.approx(expected_norm, rel=allowed) and gap < allowed * 0.1 * expected_norm


def sharding(model, folder, **settings):
    trainer = make("DPO", model, folder, **settings)
    at_load = sum(weight.numel() for weight in trainer.model.parameters())
    before = trainer.generate(["the sky"], max_new_tokens=3)
    with mock.patch.object(ZeroEngine, "whole_model", side_effect=AssertionError("nobody asked for a whole model")):
        trainer.train()  # which also evaluates, and writes a checkpoint
    engine = trainer.engine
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
        OWN_BF16,
    ],
    ids=str,
)
def test_mixed_precision_is_close(case, settings, tmp_path):
    job, model, _, (logged, weights) = case("sft")
    ours = on_ranks(2, run, job, model, tmp_path, gradient_checkpointing=True, **settings)[0]
    for name in ("loss", "grad_norm"):
        mixed, exact = ([row[name] for row in log if name in row] for log in (ours[0], logged))
        assert mixed == pytest.approx(exact, rel=0.03) and mixed != exact
    torch.testing.assert_close(ours[1], weights, rtol=0, atol=5e-3, check_dtype=False)
    assert {weight.dtype for weight in ours[1].values()} == {torch.float16 if "fp16" in settings else torch.bfloat16}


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
    return str(refusal.value), all(weight.isfinite().all() for weight in trainer.engine.local_weights())


@pytest.mark.parametrize("strategy", ["ddp", "zero2"])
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
        trainer.reference_pass()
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


def linear_inside_and_after(model, folder):
    trainer, inside = make("DPO", model, folder, strategy="zero3", gradient_checkpointing=True), set()
    norm = trainer.model.model.layers[0].input_layernorm
    norm.register_forward_pre_hook(lambda *_: inside.add(torch.nn.functional.linear.__name__))
    trainer.train()
    return inside, torch.nn.functional.linear.__name__


@pytest.mark.parametrize("by_name", [True, False])
def test_zero3_replaces_torchs_linear_for_its_own_passes_alone(by_name, models, tmp_path):
    model = models["tied"] if by_name else tiny_model()
    assert on_ranks(2, linear_inside_and_after, model, tmp_path) == [({"zero3_linear_wrap"}, "linear")] * 2


def budget_with_free_memory(by_rank, folder):
    with mock.patch.object(devices, "free_memory", return_value=by_rank[ranks.rank()]):
        trainer = make("SFT", tiny_model(), folder, micro_batch_tokens=None, max_steps=1, save_steps=None)
        trainer.train()
    engine = trainer.engine
    return engine.scorer.micro_batch_tokens, engine.checkpoint_above, engine.checkpointed_tokens


def test_all_ranks_take_the_budget_of_the_one_with_least_memory(tmp_path):
    tight, roomy = 1.13 * 2**30, 2**36
    least = budget_with_free_memory([tight], tmp_path / "tight")
    assert 256 < least[0] < budget_with_free_memory([roomy], tmp_path / "roomy")[0] / 4
    assert on_ranks(2, budget_with_free_memory, [roomy, tight], tmp_path / "ranks") == [least, least]


def old_driver():
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).\nMore advice.")


@pytest.mark.parametrize(
    ("listing", "is_built", "cause"),
    [
        ("GPU 0: NVIDIA A100 (UUID: GPU-0)", False, "is a build for CPUs"),
        (
            "GPU 0: NVIDIA A100 (UUID: GPU-0)",
            True,
            r"driver on your system is too old \(found version 12020\)\. Update",
        ),
        ("Failed to initialize NVML: Driver/library version mismatch", True, "cannot use it"),
        ("No devices were found", True, None),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_the_run_unless_the_cpu_was_asked_for(
    listing, is_built, cause, tmp_path, monkeypatch
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("PREFNB_DEVICE", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    for module in (torch.cuda, torch.mps):
        monkeypatch.setattr(module, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "init", old_driver)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)
    if cause:
        with pytest.raises(ConfigError, match=f"{cause}.*PREFNB_DEVICE=cpu"):
            make("SFT", tiny_model(), tmp_path / "run")
        make("SFT", tiny_model(), tmp_path / "run", use_cpu=True, max_steps=1, save_steps=None).train()
    for name, value in [("PREFNB_DEVICE", "cpu"), ("CUDA_VISIBLE_DEVICES", "")] if cause else [("PREFNB_DEVICE", "")]:
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert devices.pick_device().type == "cpu"


def tf32_switches():
    """torch raises here if its old and new switches disagree, and its compiler reads the old ones."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    assert (torch.get_float32_matmul_precision() != "highest") == matmul.allow_tf32
    return matmul.allow_tf32, cudnn.allow_tf32, matmul.fp32_precision, cudnn.conv.fp32_precision


@pytest.mark.parametrize("wanted", [True, False, None])
def test_tf32_holds_in_every_pass_and_is_put_back(wanted, tmp_path, monkeypatch):
    model, seen, before = tiny_model(num_hidden_layers=1), set(), tf32_switches()
    model.model.norm.register_forward_hook(lambda *_: seen.add(tf32_switches()[:2]))
    model.model.norm.weight.register_hook(lambda _: seen.add(tf32_switches()[:2]))
    monkeypatch.setattr(devices, "has_tf32", lambda device: True)
    make("DPO", model, tmp_path, tf32=wanted, max_steps=1, save_steps=None).train()
    assert seen == {before[:2] if wanted is None else (wanted, wanted)} and tf32_switches() == before


def test_tf32_is_refused_where_it_would_do_nothing(tmp_path):
    with pytest.raises(ConfigError, match="tf32 needs an NVIDIA GPU"):
        prefnb.SFTTrainer(tiny_model(), prefnb.SFTConfig(output_dir=str(tmp_path), tf32=True), rows("SFT", 2))


def test_attention_never_goes_to_cudnn_which_plans_anew_for_each_length(tmp_path):
    seen, attend = [], torch.nn.functional.scaled_dot_product_attention

    def watched(*arguments, **options):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    trainer = make("DPO", tiny_model(), tmp_path, gradient_checkpointing=True, max_steps=1, save_steps=None)
    trainer.start()
    with mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", watched):
        trainer.train()
    assert seen and not any(seen) and torch.backends.cuda.cudnn_sdp_enabled()
