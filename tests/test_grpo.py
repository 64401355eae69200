"""On-policy training with prefnb's own sampler: its cost, resuming, ranks, and the faults that others have shipped."""

import itertools
import json
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import rollouts
import torch
from ranks import on_ranks
from rollouts import END, ROWS, TOKENIZER, assert_same_update, by_ids, fixed_rollouts, trained, trainer, weights
from transformers import AutoModelForSequenceClassification

import prefnb
from prefnb import ConfigError, DataError, RewardError, views
from prefnb.testing import tiny_tokenizer

START = weights(rollouts.model())
FIXED = {"rollout_func": fixed_rollouts}
ADAM = {"optim": "adamw", "learning_rate": 1e-2}


def plain_logps(model, prompt, answer, temperature=1.0):
    logits = model(torch.tensor([[*prompt, *answer]]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(answer)), answer]


class Recorder:
    """A reward function that keeps what it was given."""

    def __init__(self, function=by_ids):
        self.function, self.calls = function, []

    def __call__(self, **given):
        self.calls.append(given | {"rewards": self.function(**given)})
        return self.calls[-1]["rewards"]


def by_hand(model, calls, *, temperature=1.0, beta=0.0, reference=None):
    """The weights after steps of dapo under SGD on the recorded answers, each through the plain forward pass."""
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    for call in calls:
        rewards = torch.tensor(call["rewards"], dtype=torch.float64).view(-1, 4)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        tokens = sum(map(len, call["completion_ids"]))
        for text, answer, advantage in zip(call["prompts"], call["completion_ids"], advantages.flatten(), strict=True):
            logps = plain_logps(model, TOKENIZER.encode(text), answer, temperature)
            ratio = (logps - logps.detach()).exp()
            gap = (
                plain_logps(reference, TOKENIZER.encode(text), answer, temperature).detach() - logps
                if beta
                else 0 * logps
            )
            ((beta * (gap.exp() - gap - 1) - advantage) * ratio).sum().div(tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def count_tokens(model):
    """A dict that counts the tokens which `model` reads, by whether gradients are on."""
    counts = {True: 0, False: 0}

    def count(module, inputs):
        counts[torch.is_grad_enabled()] += inputs[0].numel()

    model.get_input_embeddings().register_forward_pre_hook(count)
    return counts


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "beta": 0.5}),
        ("llama", {"gradient_checkpointing": True, "micro_batch_tokens": 12}),
        ("qwen3_5_text", {}),
    ],
)
def test_the_update_is_the_gradient_of_the_sampled_ids_at_the_temperature(tmp_path, kind, settings):
    """No filter, second tokenising, lost cache or recurrent state that leaks between answers comes into it."""
    seen = Recorder()
    result = trained(tmp_path, seen, policy=rollouts.model(kind), **settings)
    answers = [ids for call in seen.calls for ids in call["completion_ids"]]
    assert any(TOKENIZER.encode(TOKENIZER.decode(ids)) != ids for ids in answers)
    options = {name: settings[name] for name in ("temperature", "beta") if name in settings}
    theirs = by_hand(rollouts.model(kind), seen.calls, reference=rollouts.model(kind), **options)
    assert_same_update(weights(result.model), theirs, weights(rollouts.model(kind)))


def test_sampling_keeps_its_cache_under_gradient_checkpointing(tmp_path):
    run = trainer(tmp_path, gradient_checkpointing=True, max_steps=1, max_completion_length=30, rows=ROWS[:2])
    run.predict(ROWS[:1])  # the self-checks
    counts = count_tokens(run.model)
    run.train()
    assert counts[False] < 2 * 8 * 30


def test_each_step_of_a_generation_has_its_own_normaliser(tmp_path):
    seen = Recorder()
    settings = {"options": FIXED, "max_steps": 1, "shuffle": False}
    longer = trained(tmp_path / "two", seen, steps_per_generation=2, **settings)
    assert len(seen.calls[0]["prompts"]) == 16
    assert_same_update(weights(longer.model), weights(trained(tmp_path / "one", **settings).model), START, 1e-5)


def test_the_ids_of_several_turns_are_trained_on_as_given_whatever_the_template_would_make_of_them(tmp_path):
    def two_turns(prompts, trainer):  # reasoning, a result that is only read, and an answer
        turns = [[20 + number, 21, END, 30, 31, 40 + number % 3, END] for number in range(len(prompts))]
        masks = [[1, 1, 1, 0, 0, 1, 1]] * len(prompts)
        return {"prompt_ids": [[5, 6]] * len(prompts), "completion_ids": turns, "env_mask": masks}

    chats, read = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS], set()
    made = prefnb.GRPOTrainer(
        rollouts.model(),
        lambda completion_ids, **given: [float(ids[0]) for ids in completion_ids],
        prefnb.GRPOConfig(tmp_path, max_steps=1, global_batch_size=1, num_generations=4, disable_tqdm=True),
        chats,
        processing_class=TOKENIZER,
        rollout_func=two_turns,
    )
    made.start()
    made.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.update(ids[0].flatten().tolist()))
    made.train()
    assert read == {5, 6, 20, 21, 22, 23, END, 30, 31, 40, 41, 42}


def test_a_long_prompt_is_computed_once_for_answers_in_several_micro_batches(tmp_path):
    draw = np.random.default_rng(0)
    prompt, answers = draw.integers(10, 300, 1131).tolist(), draw.integers(10, 300, (8, 386)).tolist()
    run = trainer(
        tmp_path,
        lambda **kwargs: list(range(8)),
        policy=rollouts.model(max_position_embeddings=2048),
        options={"rollout_func": lambda *given: {"prompt_ids": [prompt] * 8, "completion_ids": answers}},
        **{"global_batch_size": 1, "num_generations": 8, "micro_batch_tokens": 1024, "max_steps": 1},
    )
    run.start()
    counts = count_tokens(run.model)
    run.train()
    assert counts[False] == 0 and 8 * 380 < counts[True] <= 1.1 * (1131 + 8 * 385)


def test_answers_without_an_advantage_cost_no_pass_and_the_optimiser_still_steps(tmp_path):
    def first_step_only(completion_ids, trainer_state, **kwargs):
        return [sum(ids) % 7 * (trainer_state.global_step == 0) for ids in completion_ids]

    class Count(prefnb.Callback):
        def on_step_begin(self, run):
            self.before, self.counts = weights(run.trainer.model), count_tokens(run.trainer.model)

    watcher = Count()
    run = trained(tmp_path, first_step_only, options={"callbacks": [watcher]}, **ADAM)
    assert watcher.counts[True] <= max(each.size for each in run.generation.rollouts)
    assert run.history.grad_norm.iloc[1] == 0 and not torch.equal(watcher.before, weights(run.model))  # by momentum
    assert run.history.entropy.iloc[1] > 3


def test_rewards_that_differ_by_rounding_give_no_gradient(tmp_path, caplog):
    def nearly(completions, **kwargs):
        return np.resize(np.float32([700.7, np.nextafter(np.float32(700.7), np.float32(800))]), len(completions))

    run = trained(tmp_path, nearly, max_steps=6, **ADAM)
    assert torch.equal(weights(run.model), START) and run.history.frac_reward_zero_std.eq(1).all()
    assert caplog.text.count("same reward, in each of the last 8 groups") == 1


@pytest.mark.parametrize("settings", [{}, {"loss_type": "grpo", "beta": 0.1, "entropy_coef": 0.1}, {"method": "RLOO"}])
def test_a_step_of_masked_answers_moves_nothing_and_says_so(tmp_path, caplog, settings):
    policy = rollouts.model()
    policy.lm_head.weight.data[END] = 0
    before = weights(policy)
    run = trained(
        tmp_path, policy=policy, top_k=5, mask_truncated_completions=True, num_iterations=2, max_steps=3, **settings
    )
    assert torch.equal(weights(run.model), before) and run.history.loss.eq(0).all()
    assert "cut off before it ended, so nothing is trained on" in caplog.text


def test_a_run_whose_answers_are_all_cut_off_says_so(tmp_path, caplog):
    policy = rollouts.model()
    policy.lm_head.weight.data[END] = 0
    trained(tmp_path, policy=policy, top_k=5, global_batch_size=8, max_steps=1)
    assert "was cut off before it ended" in caplog.text and "same reward" not in caplog.text


def test_an_answer_without_a_verdict_stays_out_of_the_baseline(tmp_path, caplog):
    run = trained(tmp_path, lambda **kwargs: [5, None, 3, 4] * 2, scale_rewards="none", max_steps=1)
    assert run.generation.table().advantage.tolist() == [1, 0, -1, 0] * 2 and run.history.reward[0] == 4
    assert "returned None for an answer to the list, row" in caplog.text


def test_the_generation_config_adds_stop_tokens_and_changes_nothing_else(tmp_path):
    policy = rollouts.model()
    policy.generation_config.update(do_sample=True, temperature=0.01, top_k=1, eos_token_id=[END, *range(100, 300)])
    table = trainer(tmp_path, policy=policy, num_generations=16).predict(ROWS[:1])
    assert table.completion.nunique() > 8 and table.finished.mean() > 0.9 and table.tokens.mean() < 4


@pytest.mark.parametrize("pad", [None, END])
def test_a_reward_model_is_read_where_it_was_trained(tmp_path, pad):
    """Without a pad token that is the end of the text. With the end token as its pad token, it is the token before."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    judge = AutoModelForSequenceClassification.from_config(rollouts.model(num_labels=1, pad_token_id=pad).config)
    rows = [{"prompt": [{"role": "user", "content": "Why?"}]}]
    table = trainer(tmp_path, judge, rows=rows, options={"reward_processing_classes": tokenizer}).predict(rows)
    for text, reward in zip(table.completion, table.reward, strict=True):
        ids = torch.tensor([[*tokenizer.encode("Why?"), END, *tokenizer.encode(text), END]])
        hidden = judge.model(ids).last_hidden_state[0, -1 if pad is None else -2]
        assert judge.score(hidden).item() == pytest.approx(reward, abs=1e-5)


def test_reward_functions_get_the_data_as_it_is_and_can_log(tmp_path):
    def logging(completions, prompts, log_metric, log_extra, **kwargs):
        log_metric("calls", 1.0)
        log_extra("shout", [answer[0]["content"].upper() for answer in completions])
        prompts[0][0]["content"] = completions[0][0]["content"] = "changed"
        return torch.arange(len(completions))

    rows = [
        {"prompt": [{"role": "user", "content": "<i>Why?"}], "tests": [1, {"a": None}], "chosen": 3, "completion": "x"}
    ]
    seen = Recorder(lambda completions, **kwargs: [0] * len(completions))
    run = trained(tmp_path, [logging, seen], rows=rows, log_completions=True)
    given = seen.calls[1]
    assert (
        given["prompts"] == [[{"role": "user", "content": "<i>Why?"}]] * 4 and given["tests"] == [[1, {"a": None}]] * 4
    )
    assert given["chosen"] == [3] * 4 and "completion" not in given and given["trainer_state"].global_step == 1
    lines = [json.loads(line) for line in (tmp_path / "completions.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [1] * 4 + [2] * 4 and run.history.calls.eq(1).all()
    assert all(line["shout"] == line["completion"].upper() for line in lines)
    assert views.show_groups(tmp_path).text == views.show_groups(run).text and "<i>" not in views.show_groups(run).html
    assert len(views.plot_rewards(run)) == 4


def raises(level):
    raise KeyError("broken")


async def raises_later(level):
    raise KeyError("broken")


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        (raises, "failed on the list, row 6, with KeyError"),
        (raises_later, "failed on the list, row 6, with KeyError"),
        (lambda level: [1.0], r"returned 1 rewards for 8 completions \(the list, row 5; the list, row 6\)"),
        (lambda level: [math.nan if n == 5 else 0 for n in level], "returned nan for the list, row 6"),
        (lambda level: [math.inf] * 8, "returned inf for the list, row 5"),
        (lambda level: ["1"] * 8, "returned '1' for the list, row 5"),
        (lambda level: None, "returned None for the list, row 5"),
    ],
)
def test_a_failing_reward_function_is_named_and_the_last_step_is_saved(tmp_path, wrong, said):
    def judge(level, **kwargs):
        return wrong(level) if 5 in level else by_ids(level=level, **kwargs)

    with pytest.raises(RewardError, match=f"judge {said}"):
        trained(tmp_path, judge, max_steps=4, shuffle=False, options=FIXED)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]


def test_a_mended_function_resumes_after_a_failure_and_a_changed_one_does_not_otherwise(tmp_path):
    def broken(level, **kwargs):
        return raises(level) if 5 in level else by_ids(level=level, **kwargs)

    settings = {"max_steps": 3, "shuffle": False, "save_steps": 1, **ADAM}
    with pytest.raises(RewardError):
        trained(tmp_path / "run", broken, **settings)
    mended = trainer(tmp_path / "run", **settings)
    mended.train(resume_from_checkpoint=True)
    assert torch.equal(weights(mended.model), weights(trained(tmp_path / "whole", **settings).model))
    for change in ({"rewards": rollouts.sometimes}, {"rows": [row | {"level": 0} for row in ROWS]}):
        with pytest.raises(ConfigError, match=r"reward_funcs: sometimes|the training data"):
            trainer(tmp_path / "run", **change, **settings).train(resume_from_checkpoint=True)


@pytest.mark.parametrize(
    "settings",
    [
        {
            "num_iterations": 2,
            "updates_per_generation": 2,
            "beta": 0.1,
            "use_adaptive_entropy": True,
            "entropy_target": 9,
        },
        {"method": "RLOO", "num_iterations": 2, "use_peft": True, "lora_dropout": 0.2},
    ],
)
def test_a_run_that_is_killed_after_any_step_resumes_to_the_same_weights(tmp_path, settings):
    settings = settings | {"max_steps": 5, "save_steps": 1, "log_completions": True, **ADAM}
    judge = Recorder()  # whose state is no part of the run's identity
    whole = trained(tmp_path / "whole", judge, **settings)
    for step in range(1, 5):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(step))
        for later in range(step + 1, 6):
            shutil.rmtree(folder / f"checkpoint-{later}")
        resumed = trainer(folder, judge, **settings)
        resumed.train(resume_from_checkpoint=True)
        assert torch.equal(weights(resumed.model), weights(whole.model))
        same = ["loss", "reward", "kl", "num_tokens", "epoch"]
        assert resumed.history[same].equals(whole.history[same])
        assert (folder / "completions.jsonl").read_text() == (tmp_path / "whole/completions.jsonl").read_text()


def test_an_evaluation_changes_no_weight_and_repeats(tmp_path):
    run = trained(tmp_path / "a", options={"eval_dataset": {"near": ROWS[:2]}}, eval_steps=1, num_generations_eval=1)
    assert torch.equal(weights(run.model), weights(trained(tmp_path / "b").model))
    assert (
        run.evaluate()["eval_near_reward"]
        == run.history.eval_near_reward.dropna().iloc[-1]
        == run.predict().reward.mean()
    )


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [
        ("ddp", {"global_batch_size": 3, "top_entropy_quantile": 0.5}),
        ("zero1", {"global_batch_size": 1, "method": "RLOO", "learning_rate": 0.02}),
        ("zero2", {"num_iterations": 2, "beta": 0.2, "max_steps": 3}),
    ],
)
def test_ranks_give_the_result_of_one_device(tmp_path, strategy, settings):
    if strategy != "ddp":
        pytest.importorskip("deepspeed")
    alone, rewards = rollouts.on_one_rank(tmp_path / "alone", **settings)
    for found, their_rewards in on_ranks(2, rollouts.on_one_rank, tmp_path / "two", strategy=strategy, **settings):
        assert their_rewards == pytest.approx(rewards)
        assert_same_update(found, alone, START)


def test_a_reward_that_fails_on_one_rank_stops_and_saves_on_all(tmp_path):
    assert all("row 4, with ZeroDivisionError" in said for said in on_ranks(2, rollouts.failure_on_one_rank, tmp_path))
    assert (tmp_path / "checkpoint-1").is_dir()


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"strategy": "zero3"}, "whole model"),
        ({"tensor_parallel_size": 2}, "whole model"),
        ({"pipeline_parallel_size": 2}, "whole model"),
        ({"context_parallel_size": 2}, "whole model"),
        ({"num_generations": 1}, "at least 2"),
        ({"temperature": 0}, "above 0"),
        ({"top_p": 1.5}, "at most 1"),
        ({"per_device_train_batch_size": 6}, "no multiple of num_generations"),
        ({"generation_batch_size": 12}, "multiple of 8"),
        ({"generation_kwargs": {"do_sample": False}}, "rollout_func"),
        ({"generation_kwargs": {"num_beams": 2}}, "rollout_func"),
        ({"reward_weights": [1, 2]}, "2 reward_weights for 1"),
        ({"max_length": 8}, "no prompt fits"),
        ({"rewards": None}, "needs reward_funcs"),
        ({"rewards": prefnb.ExactMatch}, "Give an instance"),
        ({"rewards": rollouts.model()}, "sequence classifier"),
        ({"options": {"tools": [print]}}, "rollout_func"),
        ({"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": "file:///x"}, "must start with http"),
    ],
)
def test_what_cannot_work_is_refused_at_once(tmp_path, given, said):
    with pytest.raises(ConfigError, match=said):
        trainer(tmp_path, **given)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"completion_ids": None}, "must return a dict"),
        ({"completion_ids": [[5]] * 2}, "2 completion_ids for 8 prompts"),
        ({"completion_ids": ["text"] * 8}, "not a flat list"),
        ({"completion_ids": [[-100]] * 8}, "negative"),
        ({"completion_ids": [[10**6]] * 8}, "not among the model's"),
        ({"prompt_ids": [[]] * 8}, "empty prompt_ids"),
        ({"env_mask": [[1] * 20] * 8}, "20 env_mask"),
    ],
)
def test_bad_rollouts_are_refused(tmp_path, change, said):
    with pytest.raises(DataError, match=said):
        trained(tmp_path, options={"rollout_func": lambda *given: fixed_rollouts(*given) | change})


def test_prompts_from_a_file_with_a_broken_row(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"q": "One?", "level": 0}\n{"q": [3], "level": 1}\n{"q": "Two?", "level": 2}\n')
    with pytest.raises(DataError, match="line 2"):
        trainer(tmp_path / "run", rows=path, columns={"prompt": "q"})
    seen = Recorder()
    trained(tmp_path / "run", seen, rows=path, columns={"prompt": "q"}, on_bad_row="skip", max_steps=1)
    assert set(zip(seen.calls[0]["prompts"], seen.calls[0]["level"], strict=True)) == {("One?", 0), ("Two?", 2)}


def test_the_shipped_reward_functions():
    chat = [[{"role": "assistant", "content": text}] for text in ("<think>7?</think>It is 1,200.", "<think>1200", "12")]
    assert prefnb.FinalNumber()(chat, answer=["so\n#### 1200", 1200, None]) == [1, 0, None]
    assert prefnb.FinalNumber()(["x = -0.50", r"\boxed{2}, not 3", "2 or 3"], answer=[-0.5, "2", 2]) == [1, 1, 0]
    assert prefnb.ExactMatch()(['"Yes."', "Yes or no", "", "-1"], answer=["yes", "yes", ".", 1]) == [1, 0, 0, 0]
    assert prefnb.MatchesFormat(r"<think>.*</think>.+")(chat) == [1, 0, 0]
    assert prefnb.LengthLimit(2, margin=2)([[1] * n for n in (2, 3, 9)]) == [0, -0.5, -1]
    with pytest.raises(DataError, match="Did you mean 'answers'"):
        prefnb.ExactMatch()(["a"], answers=["a"])


def test_a_reward_model_of_prefnbs_gives_its_own_scores_when_it_pads_with_the_end_token(tmp_path):
    judge = AutoModelForSequenceClassification.from_config(rollouts.model(num_labels=1, pad_token_id=END).config)
    args = prefnb.RewardConfig(str(tmp_path / "judge"), max_steps=1, bf16=False, disable_tqdm=True, save_steps=None)
    pairs = [{"prompt": "The sky is", "chosen": " blue.", "rejected": " green."}]
    taught = prefnb.RewardTrainer(judge, args, pairs, processing_class=TOKENIZER)
    taught.train()
    taught.save_model()
    table = trainer(tmp_path / "run", str(tmp_path / "judge/model")).predict(ROWS[:1])
    for text, reward in zip(table.completion, table.reward, strict=True):
        hidden = judge.model(torch.tensor([[*TOKENIZER.encode(ROWS[0]["prompt"] + text), END]])).last_hidden_state
        assert judge.score(hidden[0, -1]).item() == pytest.approx(reward, abs=1e-5)


def test_rloos_penalty_is_exactly_0_while_the_policy_is_the_reference(tmp_path):
    run = trained(tmp_path, lambda completions, **kwargs: [0] * len(completions), method="RLOO", max_steps=3, **ADAM)
    assert torch.equal(weights(run.model), START) and run.history.kl.eq(0).all()


def test_a_reward_function_that_changes_a_value_spoils_nothing(tmp_path):
    def popping(tests, **kwargs):
        return [len(each["cases"]) + 0 * each["cases"].pop() for each in tests]

    run = trained(tmp_path, [popping, popping], rows=[{"prompt": "Why?", "tests": {"cases": [1, 2]}}])
    assert run.history.reward.eq(4).all()


def test_the_users_random_numbers_repeat_in_a_run_and_stay_theirs_outside(tmp_path):
    def noisy(completions, **kwargs):
        return [random.random() + np.random.rand() + torch.rand(()) for _ in completions]

    before = random.getstate()
    first = trained(tmp_path / "a", noisy).history.reward
    assert random.getstate() == before and first[0] != first[1]
    noisy([0])
    assert trained(tmp_path / "b", noisy).history.reward.equals(first)


def test_a_rollout_func_can_use_the_sampler_as_the_manual_shows(tmp_path):
    manual = (Path(__file__).parents[1] / "docs" / "online.md").read_text("utf-8")
    names = {"prefnb": prefnb}
    exec(manual[manual.index("def rollout_func") :].partition("```")[0], names)
    options = {"rollout_func": names["rollout_func"], "eval_dataset": ROWS[:1]}
    run = trained(tmp_path, options=options, num_generations_eval=3)
    assert run.generation.table().completion.nunique() == 8 and len(run.predict()) == 3


def test_a_refused_resume_names_the_function_and_its_variable(tmp_path):
    def judge_with(scale, counts):
        def judge(completion_ids, **kwargs):
            counts[0] += 1
            return [scale * len(ids) for ids in completion_ids]

        return judge

    trained(tmp_path, judge_with(1, np.zeros(1)), save_steps=2)
    trainer(tmp_path, judge_with(1, np.ones(1)), save_steps=2).train(resume_from_checkpoint=True)
    with pytest.raises(ConfigError, match="judge's variable scale"):
        trainer(tmp_path, judge_with(2, np.zeros(1)), save_steps=2).train(resume_from_checkpoint=True)


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"prompt": f"{n}?", "level": n} for n in itertools.count())


def test_an_endless_stream_is_read_as_far_as_the_run_needs(tmp_path):
    assert len(trained(tmp_path, rows=Endless(), max_steps=3).train_data) == 6
    with pytest.raises(ConfigError, match="Set max_steps"):
        trainer(tmp_path, rows=Endless(), max_steps=None)


def test_trls_sizes_and_generation_kwargs():
    with pytest.raises(ConfigError, match="8 answers, which is no multiple of num_generations=16"):
        prefnb.GRPOConfig(generation_batch_size=32, num_generations=16)
    args = prefnb.GRPOConfig(generation_batch_size=32, num_generations=4)
    assert (args.global_batch_size, args.updates_per_generation, args.per_device_train_batch_size) == (2, 4, 8)
    assert prefnb.RLOOConfig(temperature=0.5, generation_kwargs={"do_sample": True, "temperature": 2}).temperature == 2
