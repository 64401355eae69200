"""GRPO and RLOO against TRL: the same script and the same answers must move the weights in the same way."""

import pytest
import rollouts
import torch
from rollouts import END, ROWS, SGD, TOKENIZER, assert_same_update, by_ids, fixed_answers, sometimes, weights
from transformers import AutoModelForSequenceClassification

import prefnb

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
SCRIPT = {
    **{"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 8, "max_steps": 2, **SGD},
    **{"shuffle_dataset": False, "bf16": False, "use_cpu": True, "gradient_checkpointing": False},
    **{"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True},
}
REUSED = {"num_iterations": 2, "epsilon": 0.05}  # the second step is off-policy, and clips
TIMINGS = ("step_time", "train_", "total_flos", "learning_rate")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    rollouts.model().save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return str(folder)


class FixedRLOO(trl.RLOOTrainer):
    def _generate_single_turn(self, prompt_ids, *others, **options):
        return fixed_answers(TOKENIZER.batch_decode(prompt_ids), self.state.global_step)


def compare(saved, folder, method, settings, rewards=by_ids, rollout_func=rollouts.fixed_rollouts, differing=()):
    runs = []
    for library in (prefnb, trl):
        args = getattr(library, f"{method}Config")(str(folder / library.__name__), **SCRIPT | settings)
        given = {
            "model": saved,
            "reward_funcs": rewards,
            "args": args,
            "train_dataset": datasets.Dataset.from_list(ROWS),
        }
        if (library, method) == (trl, "RLOO"):
            runs.append(FixedRLOO(**given))
        else:
            runs.append(getattr(library, f"{method}Trainer")(**given, rollout_func=rollout_func))
        runs[-1].train()
    assert_same_update(*(weights(run.model) for run in runs), weights(rollouts.model()))
    for ours, theirs in zip(*(run.state.log_history[:-1] for run in runs), strict=True):
        for name in (name for name in theirs if not name.startswith((*TIMINGS, *differing))):
            assert ours[name] == pytest.approx(theirs[name], rel=2e-3, abs=2e-5), name
    return runs[0].history


@pytest.mark.parametrize("loss_type", ["grpo", "bnpo", "dr_grpo", "dapo", "luspo", "cispo", "sapo", "vespo"])
def test_each_loss_type(saved, tmp_path, loss_type):
    own = {"cispo": {"epsilon_high": 1.1}, "luspo": {"importance_sampling_level": "sequence"}}.get(loss_type, {})
    history = compare(saved, tmp_path, "GRPO", {"loss_type": loss_type, **REUSED, **own}, differing=["vespo/"])
    assert history.filter(regex="clip_ratio/region|cispo_clip").iloc[1].gt(0).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-5, "max_grad_norm": 1.0},
        {"beta": 0.5, "temperature": 0.7, "scale_rewards": "batch", "per_device_train_batch_size": 16},
        {"beta": 0.5, "use_bias_correction_kl": False, "scale_rewards": False, "delta": 1.1, **REUSED},
        {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 1, "max_steps": 3, "loss_type": "grpo"},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon_high": 0.1, **REUSED},
        {"mask_truncated_completions": True, "beta": 0.1},
        {"mask_truncated_completions": True, "loss_type": "grpo", "off_policy_mask_threshold": 0.1, **REUSED},
        {"top_entropy_quantile": 0.4, "entropy_coef": 0.2},
        {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.3, "max_steps": 3},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_other_settings(saved, tmp_path, settings):
    ties = ["frac_reward"] if settings.get("scale_rewards") == "batch" else []  # TRL then asks if the whole batch ties
    compare(saved, tmp_path, "GRPO", settings, differing=ties)


def test_accumulation_divides_once(saved, tmp_path):
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    compare(saved, tmp_path, "GRPO", settings, differing=["entropy"])  # TRL's is a mean of micro-batches' means


@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
def test_several_rewards_with_weights_and_no_verdicts(saved, tmp_path, aggregation):
    async def odd_only(completion_ids, **kwargs):
        return [float(ids[0] % 5) if ids[0] % 2 else None for ids in completion_ids]

    settings = {"reward_weights": [1.0, 0.3], "multi_objective_aggregation": aggregation}
    compare(saved, tmp_path, "GRPO", settings, [sometimes, odd_only], differing=["frac_reward", "rewards/"])


def test_a_reward_model_by_name(saved, tmp_path):
    torch.manual_seed(1)
    config = rollouts.model(num_labels=1, pad_token_id=TOKENIZER.pad_token_id).config
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / "judge")
    TOKENIZER.save_pretrained(tmp_path / "judge")
    assert "rewards/judge/mean" in compare(saved, tmp_path, "GRPO", {}, str(tmp_path / "judge"))


def test_tokens_that_the_model_did_not_write(saved, tmp_path):
    def with_a_tool(prompts, trainer):
        found = rollouts.fixed_rollouts(prompts, trainer)
        answers = [[*ids[:1], 40, 41, *ids[1:], END] for ids in found["completion_ids"]]
        masks = [[1, 0, 0] + [1] * (len(ids) - 3) for ids in answers]
        return found | {"completion_ids": answers, "env_mask": masks, "bonus": [ids[0] % 4 for ids in answers]}

    def bonus(bonus, **kwargs):
        return bonus

    compare(saved, tmp_path, "GRPO", {"beta": 0.2}, bonus, with_a_tool, differing=["num_tokens"])


@pytest.mark.parametrize(
    "settings",
    [
        {"num_generations": 2},
        {"beta": 0.3, "temperature": 1.3, "normalize_advantages": True, "reward_clip_range": (0.2, 1.5)},
        {"beta": 0.0, "learning_rate": 0.01, **REUSED},
        {"mask_truncated_completions": True},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_rloo(saved, tmp_path, settings):
    constant = ["loss"] if "mask_truncated_completions" in settings else []  # in TRL a masked answer adds one
    compare(saved, tmp_path, "RLOO", {"learning_rate": 0.05} | settings, differing=[*constant, "frac_reward"])


@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
def test_the_defaults_are_trls(method, tmp_path):
    ours, theirs = getattr(prefnb, f"{method}Config")(), getattr(trl, f"{method}Config")(str(tmp_path), bf16=False)
    own = getattr(trl, f"{method}Config").__annotations__
    differing = {name for name in own if name[0] != "_" and getattr(ours, name) != getattr(theirs, name)}
    derived = {"generation_batch_size", "steps_per_generation", "pad_to_multiple_of", "remove_unused_columns"}
    on_purpose = {"vllm_importance_sampling_mode", "vllm_server_host", "router_aux_loss_coef"}
    assert differing <= derived | on_purpose
    assert ours.global_batch_size * ours.num_generations == theirs.generation_batch_size


def test_an_ordinary_script_runs_with_only_the_import_changed(saved, tmp_path):
    from peft import LoraConfig
    from trl.rewards import think_format_reward

    from prefnb import GRPOConfig, GRPOTrainer

    def closeness(prompts, completions, solution, trainer_state, **kwargs):
        assert prompts[0][0]["role"] == "system" and trainer_state.max_steps == 4
        return [
            -abs(int(wanted) - len(answer[0]["content"])) for answer, wanted in zip(completions, solution, strict=True)
        ]

    def conversation(row):
        return {"prompt": [{"role": "system", "content": "Think."}, {"role": "user", "content": row["problem"]}]}

    dataset = datasets.Dataset.from_list([{"problem": f"{n} + 1?", "solution": str(n + 1)} for n in range(10)])
    dataset = dataset.map(conversation).train_test_split(2, seed=0)
    args = GRPOConfig(
        output_dir=str(tmp_path),
        learning_rate=1e-2,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        steps_per_generation=4,
        num_generations=4,
        max_completion_length=6,
        num_train_epochs=1,
        beta=0.04,
        bf16=True,
        gradient_checkpointing=True,
        remove_unused_columns=False,
        eval_strategy="epoch",
        save_strategy="steps",
        save_steps=3,
        logging_steps=1,
        log_completions=True,
        num_completions_to_print=2,
        use_vllm=True,
        vllm_gpu_memory_utilization=0.5,
        report_to="none",
    )
    trainer = GRPOTrainer(
        model=saved,
        reward_funcs=[think_format_reward, closeness],
        args=args,
        train_dataset=dataset["train"],
        eval_dataset=dataset["test"],
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
    )
    assert trainer.train().global_step == 4
    trainer.save_model(args.output_dir)
    assert (tmp_path / "adapter_model.safetensors").exists() and "eval_reward" in trainer.evaluate()
    assert trainer.history.kl.dropna().iloc[-1] > 0
