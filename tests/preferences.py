"""Rows, models and one-step runs that the tests of the objectives share."""

import functools

import torch

from prefnb import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer, SFTConfig, SFTTrainer
from prefnb.testing import tiny_model, tiny_tokenizer

PAIRS = [
    {"prompt": "The sky is", "chosen": " blue.", "rejected": " green, not blue."},
    {"prompt": "What is two and two?", "chosen": " It is four. Thank you for asking.", "rejected": " Go away."},
    {"prompt": "The capital of France is", "chosen": " Paris.", "rejected": " London."},
    {"prompt": "What colour is the grass?", "chosen": " The grass is green.", "rejected": " No"},
    {"prompt": "The sky is not", "chosen": " green", "rejected": " the capital of France."},
]
LABELLED = [
    {"prompt": row["prompt"], "completion": row["chosen" if good else "rejected"], "label": good}
    for row, good in zip(PAIRS, [True, False, True, True, False], strict=True)
]
JOBS = {"dpo": (DPOTrainer, DPOConfig), "kto": (KTOTrainer, KTOConfig), "sft": (SFTTrainer, SFTConfig)}
tokenizer = functools.cache(tiny_tokenizer)


def policy():
    """Large enough weights that tokens differ in how likely they are."""
    return tiny_model(initializer_range=0.2)


def reference():
    """Near the policy, and on average below it, so that no clamp at zero sits on its kink or hides a term."""
    model, generator = policy(), torch.Generator().manual_seed(1)
    for weight in model.parameters():
        weight.data += 0.03 * torch.randn(weight.shape, generator=generator)
    model.lm_head.weight.data *= 1.15
    return model


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def make_trainer(folder, rows=PAIRS, *, job="dpo", model=None, ref_model=None, eval_rows=None, **settings):
    trainer, config = JOBS[job]
    usual = {"disable_tqdm": True, "bf16": False, "logging_steps": 1, "save_steps": None, "shuffle": False}
    args = config(output_dir=folder, **{**usual, **settings})
    return trainer(policy() if model is None else model, args, rows, eval_rows, tokenizer(), ref_model)


def one_step(folder, rows=PAIRS, **settings):
    """The logged row and the gradient of a first step, which plain SGD at a rate of 1 subtracts from the weights."""
    trainer = make_trainer(folder, rows, optim="sgd", learning_rate=1.0, max_grad_norm=0, max_steps=1, **settings)
    before = flat(trainer.model.parameters())
    trainer.train()
    return trainer.history.iloc[0].to_dict(), before - flat(trainer.model.parameters())


def gap(ours, theirs):
    """The distance between two vectors, relative to the second."""
    assert theirs.norm() > 0
    return float((ours - theirs).norm() / theirs.norm())
