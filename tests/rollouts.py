"""Prompts, fixed answers and small runs for the tests of GRPO and RLOO."""

import numpy as np
import torch

import prefnb
from prefnb.testing import tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
END = TOKENIZER.eos_token_id
ROWS = [{"prompt": f"{n}. What is the sky{' like' * n}?", "level": n} for n in range(8)]
SGD = {"optim": "sgd", "learning_rate": 0.3, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}


def model(kind="llama", **config):
    return tiny_model(kind, initializer_range=0.1, **config)


def weights(model):
    return torch.cat([weight.detach().flatten().float().cpu() for weight in model.parameters()])


def assert_same_update(ours, theirs, start, share=1e-3):
    moved = (theirs - start).norm()
    assert moved > 1e-5 and (ours - theirs).norm() <= share * moved


def fixed_answers(prompts, step):
    """Short answers that depend on the prompt, its number among equal ones and the step. Some are cut off."""
    answers = []
    for at, prompt in enumerate(prompts):
        draw = np.random.default_rng([step, prompts[:at].count(prompt), *prompt.encode()])
        answers.append(draw.integers(10, 300, draw.integers(1, 7)).tolist() + [END] * (draw.random() < 0.7))
    return answers


def fixed_rollouts(prompts, trainer):
    answers = fixed_answers(prompts, trainer.state.global_step)
    return {"prompt_ids": TOKENIZER(prompts)["input_ids"], "completion_ids": answers, "logprobs": None}


def by_ids(completion_ids, level, **kwargs):
    """Every answer to each fourth prompt ties."""
    return [0.3 if n % 4 == 1 else sum(ids) % 11 / 5 for ids, n in zip(completion_ids, level, strict=True)]


def sometimes(completion_ids, **kwargs):
    return [None if ids[0] % 3 == 0 else len(ids) / 4 for ids in completion_ids]


def trainer(folder, rewards=by_ids, *, method="GRPO", policy=None, rows=ROWS, options=(), **settings):
    usual = {"global_batch_size": 2, "num_generations": 4, "max_completion_length": 8, "max_steps": 2, **SGD}
    usual |= {"output_dir": str(folder), "bf16": False, "logging_steps": 1, "disable_tqdm": True, "save_steps": None}
    args = getattr(prefnb, f"{method}Config")(**usual | settings)
    options = {"processing_class": TOKENIZER, **dict(options)}
    return getattr(prefnb, f"{method}Trainer")(policy or model(), rewards, args, rows, **options)


def trained(folder, *given, **settings):
    result = trainer(folder, *given, **settings)
    result.train()
    return result


def on_one_rank(folder, **settings):
    result = trained(folder, [by_ids, sometimes], **settings)
    return weights(result.model), result.history.reward.dropna().tolist()


def _fails_on_level_3(level, **kwargs):
    return [1 / (n - 3) + at for at, n in enumerate(level)]


def failure_on_one_rank(folder):
    try:
        trained(folder, _fails_on_level_3, shuffle=False)
    except prefnb.RewardError as error:
        return str(error)
