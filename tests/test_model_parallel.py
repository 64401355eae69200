"""Cutting the model or the text changes nothing: each axis on real ranks against one process."""

import math
from unittest import mock

import pytest
import torch
from jobs import StopAfter, assert_same, make, outcome, rows, run, save_tiny
from ranks import close_ranks, on_ranks
from transformers import AutoModelForCausalLM

import prefnb
from prefnb import ConfigError, Interrupted
from prefnb.data.examples import Tokenized
from prefnb.distributed.devices import DeviceConfig
from prefnb.distributed.select import start_engine
from prefnb.losses.supervised import supervised_objective
from prefnb.scoring.head import Head
from prefnb.scoring.scorer import Scorer
from prefnb.testing import tiny_model

pytestmark = pytest.mark.xdist_group("engines")  # the same worker, and so the same ranks
AXES = ["tensor", "context", "pipeline"]
WINDOW = {"sliding_window": 5}
MODELS = {
    "tied": ("llama", {"tie_word_embeddings": True}),
    # Nothing here divides by two: the vocabulary, the feed-forward, the key-value heads, the layers.
    "untied": (
        "qwen2",
        {"vocab_size": 385, "intermediate_size": 33, "hidden_size": 36, "num_hidden_layers": 3}
        | {"num_attention_heads": 6, "num_key_value_heads": 3},
    ),
    "qwen3": ("qwen3", {"tie_word_embeddings": True, "attention_bias": True}),
    "deep": ("llama", {"tie_word_embeddings": True, "num_hidden_layers": 4}),
    "other": ("mistral", {"seed": 1, **WINDOW}),
}
CASES = {
    "dpo-tied": ("DPO", "tied", {}),
    "sft-untied": ("SFT", "untied", {"gradient_checkpointing": True}),
    "dpo-untied": ("DPO", "untied", {"loss_type": "kto_pair", "ref_model": "other"}),  # a loss that couples examples
    "sft-tied": ("SFT", "qwen3", {}),
    "sft-lora": ("SFT", "tied", {"adapter": "lora"}),
    "lora": ("DPO", "qwen3", {"adapter": "lora", "gradient_checkpointing": True}),
    "ia3": ("KTO", "untied", {"adapter": "ia3"}),
    "live": ("DPO", "tied", {"sync_ref_model": True, "ref_model_sync_steps": 2}),
    "last-layer": ("DPO", "tied", {"train_regex": r".*layers\.1\..*"}),
    "deep": ("SFT", "deep", {"micro_batch_tokens": 16, "global_batch_size": 7}),
}


def sizes(*axes):
    return {f"{axis}_parallel_size": 2 for axis in axes}


@pytest.fixture(scope="module", autouse=True)
def ranks_end_with_the_module():
    yield
    close_ranks()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: save_tiny(folder / name, kind, **config) for name, (kind, config) in MODELS.items()}


@pytest.fixture(scope="module")
def case(models, tmp_path_factory):
    """For a case's name: its job, model and settings, and the outcome in one process."""
    known = {}

    def find(name, folder):
        job, model, settings = CASES[name]
        settings = {key: models[value] if key == "ref_model" else value for key, value in settings.items()}
        settings |= {"max_steps": 3, "max_grad_norm": 1e-3}
        if name not in known:
            known[name] = run(job, models[model], tmp_path_factory.mktemp("alone"), **settings)
            assert all(row["grad_norm"] > 1e-3 for row in known[name][0] if "grad_norm" in row), "nothing is clipped"
        return job, models[model], settings | {"cache_dir": str(folder / "cache")}, known[name]

    return find


def compare(case, name, count, folder, **layout):
    job, model, settings, alone = case(name, folder)
    for ours in on_ranks(count, run, job, model, folder, **settings, **layout):
        assert_same(ours, alone)


@pytest.mark.parametrize(
    ("axis", "name"), [*((axis, "sft-untied") for axis in AXES), ("tensor", "lora"), ("context", "dpo-tied")]
)
def test_two_ranks_equal_one_process(case, axis, name, tmp_path):
    compare(case, name, 2, tmp_path, **sizes(axis))


@pytest.mark.parametrize("axis", AXES)
def test_four_ranks_with_data_parallelism_equal_one_process(case, axis, tmp_path):
    compare(case, "dpo-untied", 4, tmp_path, **sizes(axis))


@pytest.mark.parametrize(
    ("name", "count", "axes", "more"),
    [
        ("sft-tied", 4, ["tensor", "context"], {}),
        ("dpo-tied", 4, ["tensor", "pipeline"], {}),
        ("lora", 4, ["context", "pipeline"], {}),
        ("ia3", 2, ["tensor"], {}),
        ("last-layer", 2, ["pipeline"], {}),
        ("deep", 4, [], {"pipeline_parallel_size": 4}),
        ("lora", 4, ["tensor"], {"offload": True}),
        ("sft-tied", 2, ["context"], {"strategy": "zero3"}),
    ],
    ids=str,
)
def test_combinations_equal_one_process(case, name, count, axes, more, tmp_path):
    compare(case, name, count, tmp_path, **sizes(*axes), **more)


def interrupted(job, model, folder, step, **settings):
    with pytest.raises(Interrupted, match=f"after step {step}"):
        make(job, model, folder, callbacks=[StopAfter(step)], **settings).train(resume_from_checkpoint=True)


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("live", [(2, sizes("pipeline")), (2, sizes("tensor")), (2, sizes("context"))]),
        (
            "sft-tied",
            [
                (2, sizes("context") | {"strategy": "zero2"}),
                (4, sizes("pipeline") | {"strategy": "zero1"}),
                (4, sizes("tensor") | {"strategy": "zero3"}),
            ],
        ),
        ("sft-untied", [(4, sizes("tensor") | {"strategy": "zero2"}), (2, sizes("pipeline")), (1, {})]),
    ],
    ids=["plain", "zero", "to-one"],
)
def test_a_run_resumes_under_another_layout_at_every_step(case, name, layouts, tmp_path):
    job, model, settings, alone = case(name, tmp_path)
    *earlier, (count, last) = layouts
    for step, (ranks, layout) in enumerate(earlier, 1):
        on_ranks(ranks, interrupted, job, model, tmp_path, step, **settings, **layout)
    if count == 1:
        assert_same(run(job, model, tmp_path, **settings), alone)
    else:
        compare(case, name, count, tmp_path, **last)


def shares(model, folder, **layout):
    """What one rank holds and sees in a step, and what its trainer can do afterwards."""
    trainer = make("DPO", model, folder, max_steps=1, cache_dir=str(folder / "cache"), **layout)
    layers, tokens = list(trainer.model.model.layers), []

    def count_tokens(layer, args):
        tokens.append(args[0].shape[1])

    trainer.start()
    engine = trainer.engine
    for layer in layers:
        layer.register_forward_pre_hook(count_tokens)
    [[batch]] = engine.scorer.plan([Tokenized.of(range(3, 14), [20, 21, 1], [22, 23, 24, 1])])
    engine.score([batch])
    seen = list(tokens)
    trainer.train()
    weights = {name: weight.untyped_storage().nbytes() // 4 for name, weight in trainer.model.named_parameters()}
    moments = sum(engine.optimizer.state[weight]["exp_avg"].numel() for weight in trainer.model.parameters())
    return weights, moments, seen, trainer.generate(["the sky"], max_new_tokens=3), outcome(trainer)[0]


@pytest.mark.parametrize("axis", AXES)
def test_the_work_is_really_divided(models, axis, tmp_path):
    whole, _, tokens, said, _ = shares(models["tied"], tmp_path / "alone")
    assert tokens == [16, 16]
    for rank, (weights, moments, seen, text, _) in enumerate(
        on_ranks(2, shares, models["tied"], tmp_path, **sizes(axis))
    ):
        if axis == "tensor":
            expected = {name: size if "norm" in name else size // 2 for name, size in whole.items()}
        elif axis == "pipeline":
            own = ("embed_tokens", f"layers.{rank}.", *["model.norm"] * rank)
            expected = {name: size for name, size in whole.items() if any(part in name for part in own)}
        else:
            expected = whole
        assert weights == expected and moments == sum(expected.values())
        assert seen == {"tensor": [16, 16], "context": [8, 8], "pipeline": [16]}[axis]
        assert text == said
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").num_parameters() == sum(whole.values())


WORDS = 11
EVERY_WORD = [Tokenized.of([3, 10, 6], [*range(WORDS)], [*reversed(range(WORDS))]), Tokenized.of([5], [6, 5, 0])]


def sharp_model(kind, config):
    """A model of eleven words whose scores depend visibly on every weight."""
    model = tiny_model(kind, vocab_size=WORDS, **config)
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    return model


def scores_and_update(kind, config, **layout):
    args = DeviceConfig(bf16=False, max_grad_norm=None, **layout)
    engine = start_engine(sharp_model(kind, config), args, lambda model: torch.optim.SGD(model.parameters()))
    engine.scorer.needs = ["log_sum_p2"]
    [batches] = engine.scorer.plan(EVERY_WORD)
    values = engine.score(batches)
    objective = supervised_objective()
    norm = engine.train_step(engine.plan(EVERY_WORD, objective), objective, lr=1.0).grad_norm
    return values, norm, {name: weight.clone() for name, weight in engine.weights()}


@pytest.mark.parametrize(
    ("kind", "config", "axes"),
    [
        ("mistral", WINDOW, AXES),
        ("gemma2", WINDOW | {"final_logit_softcapping": 2.0}, ["tensor", "context"]),
        ("phi3", {}, ["tensor"]),  # fused matrices
        ("phi", {}, ["tensor"]),  # a head with a bias
        ("gpt2", {}, ["context"]),  # learned positions
        ("gpt_oss", WINDOW, ["context"]),  # experts, and a sink for each head
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_word_is_scored_as_the_plain_model_does(kind, config, axes):
    model, expected = sharp_model(kind, config), []
    for example in EVERY_WORD:
        for answer in example.answers:
            logits = model(torch.tensor([[*example.prompt, *answer]])).logits[0, len(example.prompt) - 1 : -1]
            logps, targets = logits.log_softmax(1), torch.tensor(answer).long()
            picked = logps.gather(1, targets[:, None])[:, 0]
            expected.append(torch.stack([picked, logps.argmax(1) == targets, (2 * logps).logsumexp(1)], 1))
    (-torch.cat(expected)[:, 0].mean()).backward()
    whole_norm = float(torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()]))
    moved = {name: weight.data - weight.grad for name, weight in model.named_parameters()}
    for axis in axes:
        values, norm, weights = on_ranks(2, scores_and_update, kind, config, **sizes(axis))[-1]
        [batch] = Scorer(model).plan(EVERY_WORD)[0]
        torch.testing.assert_close(values, [torch.cat(expected)[batch.slots].detach()], atol=1e-5, rtol=1e-5)
        assert norm == pytest.approx(whole_norm, rel=1e-5)
        torch.testing.assert_close(weights, moved, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "count", "layout"),
    [
        ("sft-tied", 4, sizes("tensor", "pipeline") | {"fp16": True}),
        ("sft-tied", 4, sizes("tensor", "context") | {"bf16": True}),
        ("sft-lora", 2, sizes("pipeline") | {"bf16": True}),  # its frozen weights, and so its hidden states, are bf16
    ],
    ids=["fp16", "bf16", "bf16-lora"],
)
def test_mixed_precision_is_close(case, name, count, layout, tmp_path):
    job, model, settings, (logged, _) = case(name, tmp_path)
    ours = on_ranks(count, run, job, model, tmp_path, **settings, **layout)[0][0]
    for name in ("loss", "grad_norm"):
        mixed, exact = ([row[name] for row in log if name in row] for log in (ours, logged))
        assert mixed == pytest.approx(exact, rel=0.03) and mixed != exact


def misuse(model, folder, rank, **layout):
    """A gradient that goes bad on one rank alone, and then the divided model in other hands."""
    trainer = make("SFT", model, folder, **layout)
    trainer.start()
    engine = trainer.engine
    before = engine.checksum()
    if torch.distributed.get_rank() == rank:
        next(w for name, w in engine.trained().items() if "up_proj" in name).register_hook(lambda g: g * math.inf)
    with pytest.raises(FloatingPointError, match="step 1, the gradient"):
        trainer.train()
    assert engine.checksum() == before
    tokenizer = trainer.processing_class
    for use in (
        lambda: trainer.model.save_pretrained(folder / "part"),
        lambda: prefnb.score(trainer.model, rows("SFT", 1), tokenizer),
        lambda: make("DPO", trainer.model, folder / "next", **layout),
    ):
        with pytest.raises(ConfigError, match="divided among the ranks"):
            use()


@pytest.mark.parametrize("layout", [sizes("tensor"), sizes("pipeline") | {"strategy": "zero1"}], ids=str)
def test_a_bad_step_stops_all_ranks_and_a_part_is_not_a_model(models, layout, tmp_path):
    on_ranks(2, misuse, models["untied"], tmp_path, 0, **layout)


def wrongly_divided():
    whole = Head.__call__
    with mock.patch("prefnb.distributed.tensor.VocabularyHead.__call__", whole), pytest.raises(ConfigError) as refusal:
        scores_and_update("llama", {}, **sizes("tensor"))
    return str(refusal.value)


def test_a_model_that_divides_wrongly_is_refused():
    assert all("other scores once it is divided" in message for message in on_ranks(2, wrongly_divided))


@pytest.mark.parametrize(
    ("kind", "config", "settings", "message"),
    [
        ("llama", {}, {"context_parallel_size": 3}, "size=3 .*must divide .* has 4.*works is context_parallel_size=2"),
        ("llama", {}, {"tensor_parallel_size": 4}, "key-value head.*works is tensor_parallel_size=2"),
        ("llama", {}, {"pipeline_parallel_size": 3}, "needs a layer.*works is pipeline_parallel_size=2"),
        ("llama", {}, sizes("tensor", "pipeline"), "needs 4 ranks.*--nproc 4"),
        ("gpt2", {}, sizes("pipeline"), "this model is gpt2.*works is context_parallel_size=2"),
        ("gpt2", {}, sizes("tensor"), "gpt2 has no tensor-parallel plan"),
        ("bloom", {}, sizes("context"), "bloom mixes its tokens.*zero3"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, sizes("context"), "lfm2 mixes its tokens"),
        ("t5", {}, sizes("context"), "encoder-decoder.*zero3"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, sizes("context"), "on the length"),
        ("llama", {}, sizes("pipeline") | {"strategy": "zero2"}, "size=2 .*'zero2'.*works is strategy='zero1'"),
        ("llama", {}, sizes("pipeline") | {"offload": True}, "offload"),
        ("llama", {}, sizes("tensor") | {"optim": "adafactor"}, "adafactor.*works is pipeline_parallel_size=2"),
        ("llama", {}, sizes("tensor") | {"adapter": "fish"}, "fish.*works is context_parallel_size=2"),
        ("llama", {}, sizes("tensor") | {"peft_config": {"use_dora": True}}, "LORA with use_dora"),
        ("llama", {}, sizes("context") | {"adapter": "prefix"}, "learned tokens"),
    ],
)
def test_what_is_not_supported_is_refused_before_any_weights_are_read(kind, config, settings, message, tmp_path):
    tiny_model(kind, **config).config.save_pretrained(tmp_path / "no-weights")
    with pytest.raises(ConfigError, match=message):
        make("DPO", str(tmp_path / "no-weights"), tmp_path / "run", **settings)
