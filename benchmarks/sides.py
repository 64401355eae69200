"""The contenders of compare.py: prefnb and TRL.

Each does a whole job on `rows`, in their order, with the same optimiser, and returns an `Outcome`. None saves a model.
"""

from collections import Counter
from dataclasses import dataclass, field

import torch

from prefnb.distributed import devices

BETA = 0.1


@dataclass
class Job:
    kind: str  # dpo, ranked or sft
    model: object  # a name, or a loaded model with its `tokenizer`
    rows: list
    folder: str
    batch: int = 8
    bf16: bool = False
    learning_rate: float = 1e-6
    tokenizer: object = None
    options: dict = field(default_factory=dict)  # further settings for the side's own config
    lora: bool = False
    reward: bool = False  # train a reward model on the pairs, in place of DPO

    def lora_config(self):
        """Rank 16 on every linear layer, if the job trains LoRA."""
        from peft import LoraConfig

        return (
            LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM") if self.lora else None
        )

    def shared_settings(self):
        return {
            "output_dir": f"{self.folder}/run",
            "learning_rate": self.learning_rate,
            "lr_scheduler_type": "constant",
            "num_train_epochs": 2 if self.kind == "sft" else 1,  # for SFT a step is all the rows, however they pack
            "max_length": None,
            "logging_steps": 1,
            "bf16": self.bf16,
            "disable_tqdm": True,
        }


@dataclass
class Outcome:
    losses: list
    trainer: object = None


def run_prefnb(job):
    """prefnb with its default settings."""
    import prefnb

    name = {"dpo": "DPO", "ranked": "DPO", "sft": "SFT"}[job.kind]
    own = {
        "dpo": {"beta": BETA},
        "ranked": {"beta": BETA, "group_by_prompt": True},
        "sft": {"packed_sequence_size": 1024, "global_batch_size": len(job.rows)},
    }[job.kind]
    if job.reward:
        name, own = "Reward", {"group_by_prompt": job.kind == "ranked"}
    settings = {
        "global_batch_size": job.batch,
        "shuffle": False,
        "save_steps": None,
        "cache_dir": f"{job.folder}/cache",
    }
    args = getattr(prefnb, f"{name}Config")(**{**job.shared_settings(), **settings, **own, **job.options})
    trainer = getattr(prefnb, f"{name}Trainer")(
        job.model, args, job.rows, processing_class=job.tokenizer, peft_config=job.lora_config()
    )
    trainer.train()
    return Outcome(trainer.history["loss"].tolist(), trainer)


def run_trl(job):
    """TRL, by default with one row at a time and no gradient checkpointing: its fastest setting on a CPU."""
    import trl
    from datasets import Dataset

    step = {"dpo": job.batch, "sft": len(job.rows)}.get(job.kind) or _pairs_per_step(job)
    settings = {
        "per_device_train_batch_size": 1,
        "gradient_checkpointing": False,
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": devices.pick_device().type == "cpu",
        "model_init_kwargs": {"dtype": torch.float32},
        **job.shared_settings(),
        **job.options,
    }
    settings.setdefault("gradient_accumulation_steps", max(1, step // settings["per_device_train_batch_size"]))
    if not isinstance(job.model, str):
        del settings["model_init_kwargs"]
    given = {
        "train_dataset": Dataset.from_list(job.rows),
        "processing_class": job.tokenizer,
        "peft_config": job.lora_config(),
    }
    torch.manual_seed(42)  # as prefnb seeds an adapter
    if job.kind == "sft":
        trainer = trl.SFTTrainer(job.model, trl.SFTConfig(**settings), **given)
    elif job.reward:
        trainer = trl.RewardTrainer(job.model, trl.RewardConfig(**settings), **given)
    else:
        trainer = trl.DPOTrainer(job.model, args=trl.DPOConfig(beta=BETA, **settings), **given)
    trainer.train()
    return Outcome([row["loss"] for row in trainer.state.log_history if "loss" in row])


def _pairs_per_step(job):
    """prefnb counts a ranked step in prompts, and TRL in pairs. For equal losses the steps must hold the same pairs."""
    votes = list(Counter(str(row["prompt"]) for row in job.rows).values())
    steps = [sum(votes[start : start + job.batch]) for start in range(0, len(votes), job.batch)]
    if len(set(steps[:-1])) > 1 or steps[-1] > steps[0]:
        raise SystemExit(f"Steps of {job.batch} prompts hold {steps} pairs, which TRL cannot match. Change --batch.")
    return steps[0]
