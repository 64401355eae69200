"""The encoder-decoder scorer against each model's own forward pass."""

import logging

import numpy as np
import peft
import pytest
import torch

from prefnb.data.examples import Tokenized
from prefnb.errors import DataError
from prefnb.scoring.rewards import make_scorer
from prefnb.testing import tiny_model

NO_DROPOUT = {"t5": {"dropout_rate": 0.0}, "bart": {"dropout": 0.0, "init_std": 0.2}}


def ragged(seed=0, lengths=(3, 200, 7, 5)):
    """Prompts of unlike length, one of them twice, with one to four answers and some tokens unscored."""
    random = np.random.default_rng(seed)
    prompts = [random.integers(3, 380, length) for length in lengths]
    examples = [
        Tokenized.of(prompt, *([*random.integers(3, 380, random.integers(1, 5)), 1] for _ in range(1 + number % 4)))
        for number, prompt in enumerate([*prompts, prompts[0]])
    ]
    examples[1].scored[0][0] = False
    return examples


def own_logps(model, examples):
    found = []
    for example in examples:
        for answer, scored in zip(example.answers, example.scored, strict=True):
            ids, labels = torch.tensor(example.prompt).long()[None], torch.tensor(answer).long()[None]
            logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=labels, use_cache=False).logits
            found.append(logits.log_softmax(-1).gather(2, labels[..., None]).flatten()[torch.tensor(scored)])
    return torch.cat(found)


def with_gradient(model, logps):
    model.zero_grad()
    (logps * torch.linspace(0.5, 1.5, len(logps))).sum().backward()
    return logps.detach(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_same(ours, own):
    for a, b in zip(ours, own, strict=True):
        assert b.norm() > 0 and (a - b).norm() < 1e-5 * b.norm()


def checkpointed(model, reentrant=False):
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})
    return model.train()


@pytest.mark.parametrize("kind", ["t5", "umt5", "bart", "mbart", "marian", "pegasus", "m2m_100"])
def test_any_model_gives_its_own_numbers(kind, caplog):
    sizes = {"decoder_vocab_size": 384} if kind == "marian" else {}
    model, examples = tiny_model(kind, **sizes), ragged()
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_(generator=torch.Generator().manual_seed(0))
    scorer = make_scorer(model, micro_batch_tokens=12)
    with caplog.at_level(logging.WARNING, "prefnb"):
        ours = with_gradient(model, scorer(examples)[:, 0])
    assert_same(ours, with_gradient(model, own_logps(model, examples)))
    assert scorer.level == "tree" and scorer.head.known and "prefnb:" not in caplog.text
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def adapted(kind, method):
    task, (k, v, ff) = {"task_type": "SEQ_2_SEQ_LM"}, ("k", "v", "wo") if kind == "t5" else ("k_proj", "v_proj", "fc2")
    config = {
        "lora": peft.LoraConfig(target_modules=[k, v], **task),
        "ia3": peft.IA3Config(target_modules=[k, v, ff], feedforward_modules=[ff], **task),
        "prompt": peft.PromptTuningConfig(num_virtual_tokens=3, num_transformer_submodules=1, **task),
        "prefix": peft.PrefixTuningConfig(num_virtual_tokens=3, **task),
    }[method]
    torch.manual_seed(0)
    model = peft.get_peft_model(tiny_model(kind, **NO_DROPOUT[kind]), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("kind", ["t5", "bart"])
@pytest.mark.parametrize("method", ["lora", "ia3", "prompt", "prefix"])
def test_adapters_with_and_without_checkpointing(kind, method):
    model, examples = adapted(kind, method), ragged(lengths=(3, 9, 7))
    own, scorer = with_gradient(model, own_logps(model, examples)), make_scorer(model, micro_batch_tokens=30)
    assert_same(with_gradient(model, scorer(examples)[:, 0]), own)
    assert scorer.level == "tree"
    checkpointed(model.get_base_model())
    assert_same(with_gradient(model, scorer(examples)[:, 0]), own)
    with model.disable_adapter(), torch.no_grad():
        torch.testing.assert_close(scorer(examples)[:, 0], own_logps(tiny_model(kind, **NO_DROPOUT[kind]), examples))


def test_reentrant_checkpointing_reaches_the_encoder():
    model, examples = tiny_model("t5", dropout_rate=0.0), ragged(lengths=(3, 9))
    own = with_gradient(model, own_logps(model, examples))
    assert_same(with_gradient(model, make_scorer(checkpointed(model, reentrant=True))(examples)[:, 0]), own)


def test_a_prompt_is_encoded_once_and_its_keys_are_made_once():
    model, seen = tiny_model("t5"), {"encoder": 0, "keys": 0}
    scorer = make_scorer(model)
    scorer.check()

    def count(name):
        return lambda module, args: seen.update({name: seen[name] + args[0].shape[:2].numel()})

    model.encoder.block[0].layer[0].SelfAttention.k.register_forward_pre_hook(count("encoder"))
    model.decoder.block[0].layer[1].EncDecAttention.k.register_forward_pre_hook(count("keys"))
    example = Tokenized.of(range(3, 43), *([3 + n, 1] for n in range(77)))
    scorer([example, example])
    assert seen == {"encoder": 40, "keys": 40}

    scorer.micro_batch_tokens, seen["encoder"] = 16, 0
    for batch in scorer.plan([example])[0]:
        scorer(batch.examples)
    assert seen["encoder"] == 40


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_plan_puts_every_score_in_its_place(ranks):
    model, examples = tiny_model("t5"), ragged(1, lengths=(3, 20, 7, 5))
    scorer = make_scorer(model, micro_batch_tokens=25)
    with torch.no_grad():
        own, batches = own_logps(model, examples), [batch for share in scorer.plan(examples, ranks) for batch in share]
        board = torch.zeros_like(own)
        for batch in batches:
            board[batch.slots] += scorer(batch.examples)[:, 0]
    torch.testing.assert_close(board, own)


def test_a_sharded_model_makes_the_same_calls_whatever_it_is_given():
    model, calls = tiny_model("t5"), []
    scorer = make_scorer(model, micro_batch_tokens=12)
    scorer.check()
    for parameter in model.parameters():
        parameter.ds_id = 0  # the mark of ZeRO-3
    for module in model.modules():
        module.register_forward_pre_hook(lambda module, args: calls[-1].append(module))
    for examples in (ragged(), ragged()[:1], []):
        calls.append([])
        model.zero_grad()
        scorer(examples)[:, 0].sum().backward()
    assert calls[0] == calls[1] == calls[2]
    assert all(parameter.grad is not None and not parameter.grad.any() for parameter in model.parameters())


def test_a_model_that_reads_its_padding_is_given_none(caplog):
    model, examples = tiny_model("t5"), ragged(lengths=(3, 9))
    model.encoder.final_layer_norm.register_forward_hook(lambda module, args, out: out + out.mean(1, keepdim=True))
    scorer = make_scorer(model)
    assert_same(with_gradient(model, scorer(examples)[:, 0]), with_gradient(model, own_logps(model, examples)))
    assert scorer.level == "single" and "one answer at a time" in caplog.text and scorer([]).shape == (0, 3)


def test_positions_are_counted_for_prompt_and_answer_apart():
    scorer = make_scorer(tiny_model("bart", max_position_embeddings=16))
    assert len(scorer.plan([Tokenized.of([5] * 16, [6] * 16)])[0]) == 1
    with pytest.raises(DataError, match="line 3: 17 tokens"):
        scorer.plan([Tokenized.of([5] * 17, [6], origin="line 3")])
