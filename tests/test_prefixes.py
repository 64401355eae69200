"""A prefix that several micro-batches share is computed once, and changes no score and no gradient."""

import numpy as np
import peft
import pytest
import ranks
import torch
from families import hybrid
from own_numbers import checkpointed, plain, remembering, shaken
from second_device import on_second_device, state

from prefnb.data.examples import Tokenized
from prefnb.distributed.devices import DeviceConfig
from prefnb.distributed.select import start_engine
from prefnb.losses.objective import Objective
from prefnb.scoring.scorer import Scorer
from prefnb.testing import tiny_model


def samples(seed=0):
    """Behind one system prompt: two prompts with an example for each answer, and a ranked list. Then a text apart."""
    random = np.random.default_rng(seed)

    def ids(count):
        return random.integers(3, 384, count).tolist()

    system = ids(20)
    first, second = system + ids(25), system + ids(18)
    return [
        *(Tokenized.of(first, ids(size)) for size in (30, 25, 3, 28)),
        Tokenized.of(system + ids(2), *(ids(25) for _ in range(5))),
        *(Tokenized.of(second, ids(size)) for size in (20, 24)),
        Tokenized.of(ids(4), ids(5)),
    ]


SAMPLES = samples()


def in_micro_batches(scorer, examples, weights, count=1):
    """The scores, with a backward pass for each micro-batch of each of `count` ranks, and the tokens embedded."""
    scores, embedded = torch.zeros(len(weights)), []
    hands = scorer.plan(examples, count)
    embedding = scorer.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, args: embedded.append(args[0].numel())):
        for batch in (batch for hand in hands for batch in hand):
            logps = scorer(batch.examples, batch.inputs)[:, 0]
            scores[batch.slots] = logps.detach()
            if logps.requires_grad:
                (logps @ weights[batch.slots]).backward()
    return scores, sum(embedded)


def assert_plain_result(model, scorer, examples=SAMPLES, count=1):
    expected = plain(model, examples)[:, 0]
    weights, trained = torch.linspace(-1, 2, len(expected)), [p for p in model.parameters() if p.requires_grad]
    gradients = torch.autograd.grad(expected @ weights, trained, materialize_grads=True)
    model.zero_grad()
    scores, embedded = in_micro_batches(scorer, examples, weights, count)
    torch.testing.assert_close(scores, expected)
    largest = max(gradient.norm() for gradient in gradients)
    for weight, gradient in zip(trained, gradients, strict=True):
        found = 0 if weight.grad is None else weight.grad
        assert (found - gradient).norm() <= 1e-4 * max(gradient.norm(), 0.01 * largest)
    return embedded


MODELS = {
    "llama": tiny_model,
    "gpt2": lambda: tiny_model("gpt2", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0),
    "gpt_oss": lambda: tiny_model("gpt_oss", sliding_window=8),
    **{name: lambda name=name: hybrid(name) for name in ("qwen3_5_text", "lfm2", "zamba2")},
}


@pytest.mark.parametrize("lean", [False, True], ids=["full", "lora and checkpointing"])
@pytest.mark.parametrize("name", MODELS)
def test_nested_prefixes_give_the_plain_scores_and_gradients(name, lean):
    model = remembering(MODELS[name]())
    scorer = Scorer(model, micro_batch_tokens=64)
    if lean:
        targets = ["c_attn"] if name == "gpt2" else ["in_proj", "in_proj_qkv", "v_proj"]
        config = peft.LoraConfig(target_modules=targets, fan_in_fan_out=name == "gpt2")
        model = shaken(peft.get_peft_model(model, config)).train()
        scorer = Scorer(model, micro_batch_tokens=64)
        scorer.patches.checkpointing = True
    distinct = 20 + 25 + 18 + 2 + 4 + sum(len(answer) - 1 for example in SAMPLES for answer in example.answers)
    assert distinct <= assert_plain_result(model, scorer) <= 1.1 * distinct


@pytest.mark.parametrize("seed", range(8))
def test_on_any_budget_and_ranks(seed):
    random, model = np.random.default_rng(seed), shaken(tiny_model(num_hidden_layers=1))
    stretches = [random.integers(3, 384, size).tolist() for size in (17, 30, 1)]
    prompts = [
        [t for i in random.integers(0, 2 + seed % 2, random.integers(1, 4)) for t in stretches[i]] for _ in range(4)
    ]
    examples = [
        Tokenized.of(
            prompts[i], *(random.integers(3, 384, random.integers(0, 25)) for _ in range(random.integers(1, 4)))
        )
        for i in random.integers(0, 4, 9)
    ]
    assert_plain_result(model, Scorer(model, micro_batch_tokens=int(random.integers(10, 90))), examples, 1 + seed % 3)


@pytest.mark.parametrize("one_example", [False, True])
def test_a_long_prompt_with_eight_answers_costs_its_distinct_tokens(one_example):
    prompt, answers = [5] * 1131, [[10 + n] * 386 for n in range(8)]
    examples = [Tokenized.of(prompt, *answers)] if one_example else [Tokenized.of(prompt, each) for each in answers]
    scorer = Scorer(tiny_model(num_hidden_layers=1))
    with torch.no_grad():
        _, embedded = in_micro_batches(scorer, examples, torch.ones(8 * 386))
    assert embedded == 1131 + 8 * 385 + 3  # each further micro-batch reads the prompt's last token again


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text", "zamba2"])
def test_gradients_arrive_in_one_order_in_every_micro_batch_as_zero2_needs(name):
    model, orders = MODELS[name](), []
    scorer = Scorer(model, micro_batch_tokens=64)
    for key, weight in model.named_parameters():
        weight.register_post_accumulate_grad_hook(lambda _, key=key: orders[-1].append(key))
    for batch in scorer.plan(SAMPLES, 2)[0] + scorer.plan([SAMPLES[-1]])[0]:
        orders.append([])
        with torch.autocast("cpu", torch.bfloat16):
            values = scorer(batch.examples, batch.inputs)
        values[:, 0].sum().backward()
    assert len(orders) > 3 and all(order == orders[-1] for order in orders)


def test_a_pass_that_was_cut_short_leaves_nothing_behind_and_the_order_is_enforced():
    model = checkpointed(shaken(tiny_model()))
    scorer = Scorer(model, micro_batch_tokens=64)
    batches = [batch for batch in scorer.plan(SAMPLES)[0] if batch.inputs]
    with pytest.raises(RuntimeError, match="in the order of their plan"):
        scorer(batches[1].examples, batches[1].inputs)
    scorer(batches[0].examples, batches[0].inputs)[:, 0].sum().backward()
    assert_plain_result(model, scorer)


def update(tokens, scope, **settings):
    """The weights after one step of SGD, and how often the host waited, where that is counted."""
    args = DeviceConfig(micro_batch_tokens=tokens, max_grad_norm=0, bf16=False, **settings)
    engine = start_engine(shaken(tiny_model()), args, lambda model: torch.optim.SGD(model.parameters(), 0.1))
    objective = Objective(lambda step: step.policy.mean.square().sum() / 50, scope=scope)
    batch = engine.plan(SAMPLES, objective)
    assert any(part.inputs and part.inputs.prefixes for part in batch.micro_batches(0)[1:]) or tokens > 64
    state.waits = []
    engine.train_step(batch, objective, lr=0.1)
    waits = len(state.waits)
    weights = {name: weight.cpu().clone() for name, weight in engine.weights()}
    engine.close()
    return weights, waits


def test_an_accelerator_gives_the_same_update_with_one_wait():
    found, waits = on_second_device(update, 64, "example")
    torch.testing.assert_close(found, update(1000, "example")[0])
    assert waits == 1


def updates_on_ranks(strategies):
    return [update(64, scope, strategy=strategy)[0] for strategy in strategies for scope in ("example", "step")]


def test_ddp_and_zero_give_the_update_of_one_micro_batch():
    pytest.importorskip("deepspeed")
    expected, _ = update(1000, "step")
    for found in ranks.on_ranks(2, updates_on_ranks, ["ddp", "zero1", "zero2"])[0]:
        torch.testing.assert_close(found, expected)
