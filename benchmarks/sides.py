"""The contenders of compare.py and device_check.py: prefnb, TRL, and plain padded PyTorch.

Each does a whole job on `rows`, in their order, with the same optimiser, and returns an `Outcome`. None saves a model.
"""

import copy
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.nn.functional import cross_entropy, logsigmoid
from torch.nn.utils.rnn import pad_sequence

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


def run_padded(job):
    """DPO in plain PyTorch, with a second model as the reference, on two padded rows for each pair."""
    device = devices.pick_device()
    model = job.model.to(device).eval()  # no dropout
    reference = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), job.learning_rate, weight_decay=0.0, fused=True)

    def scored(model, rows):
        with devices.autocast(device, torch.bfloat16 if job.bf16 else torch.float32):
            return _padded_logps(model, job.tokenizer, rows)

    outcome = Outcome([])
    for start in range(0, len(job.rows), job.batch):
        rows = job.rows[start : start + job.batch]
        with torch.no_grad():
            before = scored(reference, rows)
        chosen, rejected = (scored(model, rows) - before).unbind(1)
        loss = -logsigmoid(BETA * (chosen - rejected)).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        outcome.losses.append(loss.item())
    return outcome


def _padded_logps(model, tokenizer, rows):
    """`[rows, 2]`. Right padding needs no mask, and only the answers' positions go through the head."""

    def padded(lists, value=0):
        return pad_sequence([torch.tensor(ids) for ids in lists], True, value).to(model.device)

    prompts = tokenizer([row["prompt"] for row in rows for _ in range(2)]).input_ids
    texts = [row[side] for row in rows for side in ("chosen", "rejected")]
    answers = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts, add_special_tokens=False).input_ids]
    pairs = list(zip(prompts, answers, strict=True))
    hidden = model.base_model(padded([p + a for p, a in pairs]), use_cache=False).last_hidden_state
    places = padded([list(range(len(p) - 1, len(p) + len(a) - 1)) for p, a in pairs])
    logits = model.get_output_embeddings()(hidden.take_along_dim(places[..., None], 1))
    logps = -cross_entropy(logits.float().flatten(0, 1), padded(answers, -100).flatten(), reduction="none")
    return logps.view(len(rows), 2, -1).sum(-1)
