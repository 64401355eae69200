"""What is written for TRL runs here, and every field of TRL's configs has a known fate."""

import copy
import dataclasses
import json
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from jobs import assert_same, make, outcome, rows, run, save_tiny
from peft import LoraConfig, get_peft_model
from preferences import flat, gap

import prefnb
from prefnb import ConfigError
from prefnb.testing import tiny_model, tiny_tokenizer
from prefnb.training.trl_settings import trl_fields

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
METHODS = [name for name in ("SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO") if hasattr(prefnb, f"{name}Config")]


@pytest.mark.parametrize("method", METHODS)
def test_every_field_of_trls_acts_is_accepted_or_is_refused(method):
    ours, table = getattr(prefnb, f"{method}Config"), trl_fields(method.lower())
    own = {field.name for field in dataclasses.fields(ours)}
    theirs = [field for field in dataclasses.fields(getattr(trl, f"{method}Config")) if field.init]
    assert [field.name for field in theirs if field.name not in own | table.keys()] == []
    for field in theirs:
        default = field.default_factory() if field.default is dataclasses.MISSING else field.default
        assert hasattr(ours(**{field.name: default}), field.name)
    for name, field in table.items():
        if field.kind == "refused":
            with pytest.raises(ConfigError, match=name):
                ours(**{name: False if field.default is True else "on"})


def test_the_manuals_table_is_current():
    writer = runpy.run_path(str(Path(__file__).parent.parent / "docs" / "write_from_trl.py"))
    assert writer["PAGE"].read_text("utf-8") == writer["page"](), "make export"


def test_all_refusals_come_in_one_error():
    wrong = {"fsdp": True, "neftune_noise_alpha": 5, "max_seq_length": 9, "optim": "lomo", "learning_rate": "fast"}
    with pytest.raises(ConfigError) as refusal:
        prefnb.SFTConfig(global_batch_size=7, per_device_train_batch_size=2, **wrong)
    assert all(name in str(refusal.value) for name in [*wrong, "global_batch_size"])


def test_a_config_is_assigned_to_copied_and_subclassed_and_never_shows_its_token():
    @dataclasses.dataclass
    class Mine(prefnb.DPOConfig):
        margin: float = 0.0

    args = Mine("out", per_device_train_batch_size=2, hub_token="hf_" + "s" * 34, margin=1.0)
    args.gradient_accumulation_steps, args.eval_strategy = 3, "epoch"
    assert (args.output_dir, args.global_batch_size, args.eval_steps, args.margin) == ("out", 6, "epoch", 1)
    assert copy.deepcopy(args).gradient_accumulation_steps == 3 and "hf_s" not in repr(args) + args.to_json_string()
    assert pickle.loads(pickle.dumps(prefnb.SFTConfig(packing=True))).packed_sequence_size == 1024
    for name, value in [("learning_rat", 1.0), ("beta", -1)]:
        with pytest.raises(ConfigError, match=name):
            setattr(args, name, value)
    assert args.beta == 0.1


def test_a_subclass_may_change_the_defaults_of_trls_fields():
    @dataclasses.dataclass
    class Mine(prefnb.SFTConfig):
        gradient_accumulation_steps: int = 16
        packing: bool = True

    args = Mine(per_device_train_batch_size=2, save_total_limit=0)
    assert (args.global_batch_size, args.packed_sequence_size, args.save_total_limit) == (32, 1024, None)


def test_a_named_text_field_wins_over_a_chat_that_trl_would_not_read(tmp_path, caplog):
    data = [{"conversations": chat(0), "text": "The sky is blue."}]
    args = prefnb.SFTConfig(tmp_path, dataset_text_field="text", max_steps=1)
    named = prefnb.SFTTrainer(tiny_model(), args, data, processing_class=tiny_tokenizer())
    assert named.predict(data)["answer"][0].endswith("sky is blue.")
    prefnb.SFTTrainer(tiny_model(), prefnb.SFTConfig(tmp_path, max_steps=1), data, None, tiny_tokenizer()).train()
    assert "dataset_text_field='text'" in caplog.text


def test_a_callback_may_set_the_rate_and_add_the_metric_that_picks_the_best(tmp_path):
    class Meddle(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **details):
            for group in optimizer.param_groups:
                group["lr"] = 0.0

        def on_evaluate(self, args, state, control, metrics, **details):
            metrics["eval_luck"] = float(state.global_step == 2)

    trainer = make(
        "SFT", tiny_model(), tmp_path, callbacks=[Meddle()], eval_strategy="steps", metric_for_best_model="luck"
    )
    trainer.train()
    assert trainer.best_checkpoint.name == "checkpoint-2"
    assert torch.equal(flat(trainer.model.parameters()), flat(tiny_model().parameters()))
    trainer.create_model_card()
    assert (tmp_path / "README.md").is_file() and transformers.AutoConfig.from_pretrained(
        tmp_path
    ).model_type == "llama"
    assert {"eval_train_loss", "eval_val_loss"} <= trainer.evaluate({"train": CHATS, "val": CHATS[:2]}).keys()
    copy.deepcopy(trainer.args).max_steps = 9


def test_a_trainer_follows_assignments_until_it_trains(tmp_path):
    args = prefnb.SFTConfig(tmp_path / "a", max_steps=1, disable_tqdm=True)
    trainer = prefnb.SFTTrainer(tiny_model(), args, rows("SFT", 4), rows("SFT", 2), tiny_tokenizer())
    trainer.evaluate()
    args.max_steps, trainer.args.learning_rate, args.output_dir = 2, 0.5, tmp_path / "b"
    assert trainer.train().global_step == 2 and (tmp_path / "b" / "checkpoint-2").is_dir()
    assert trainer.history["learning_rate"].dropna().tolist() == [0.25]
    with pytest.raises(ConfigError, match="once training has begun"):
        trainer.args.max_steps = 3
    late = prefnb.SFTTrainer(tiny_model(), args, rows("SFT", 4), processing_class=tiny_tokenizer())
    args.max_length = 8
    with pytest.raises(ConfigError, match="max_length changed"):
        late.train()


def chat(number):
    answer = {"role": "assistant", "content": "It is blue." + " Yes." * (number % 3)}
    return [{"role": "user", "content": f"Question {number}: what colour is the sky?"}, answer]


CHATS = [{"messages": chat(number)} for number in range(11)]
TEXTS = [{"question": row["prompt"], "body": row["prompt"] + row["completion"]} for row in rows("SFT", 11)]
SCRIPTS = {
    "chats": ("SFT", CHATS, {"assistant_only_loss": False, "eval_strategy": "epoch", "logging_first_step": True}, {}),
    "text-field": ("SFT", TEXTS, {"dataset_text_field": "body", "dataloader_drop_last": True, "loss_type": "dft"}, {}),
    "formatted": (
        "SFT",
        TEXTS,
        {"max_length": 12, "truncation_mode": "keep_start", "optim": "rmsprop", "logging_strategy": "epoch"},
        {"formatting_func": lambda row: f"Q: {row['question']} A: {row['body']}"},
    ),
    "cut-pairs": (
        "DPO",
        rows("DPO", 12),
        {"max_length": 26, "truncation_mode": "keep_start", "eval_strategy": "steps", "eval_on_start": True}
        | {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.3}, "warmup_steps": 2},
        {},
    ),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_gives_trls_log_and_weights(name, tmp_path):
    method, data, settings, options = SCRIPTS[name]
    base, data, trainers = save_tiny(tmp_path / "base"), datasets.Dataset.from_list(data), []
    usual = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2, "use_cpu": True}
    usual |= {"train_sampling_strategy": "sequential", "save_strategy": "no", "eval_strategy": "no", "bf16": False}
    usual |= {"logging_steps": 2, "learning_rate": 1e-4, "disable_tqdm": True, "gradient_checkpointing": False}
    for library in (trl, prefnb):
        args = getattr(library, f"{method}Config")(str(tmp_path / library.__name__), **usual | settings)
        sets = {"train_dataset": data, "eval_dataset": data}
        trainer = getattr(library, f"{method}Trainer")(base, args=args, **sets, **options)
        trainers.append((trainer, trainer.train()))
    (theirs, their_result), (ours, our_result) = trainers
    assert our_result.global_step == their_result.global_step == ours.state.global_step
    assert our_result.training_loss == pytest.approx(their_result.training_loss, abs=1e-4)
    assert their_result.metrics.keys() - our_result.metrics.keys() <= {"total_flos"}
    for key in ("loss", "eval_loss"):
        one, other = ([row for row in each.state.log_history if key in row] for each in (ours, theirs))
        assert [row["step"] for row in one] == [row["step"] for row in other]
        assert [row[key] for row in one] == pytest.approx([row[key] for row in other], abs=0.02)  # means of means
    start = flat(tiny_model().parameters())
    assert gap(flat(ours.model.parameters()) - start, flat(theirs.model.parameters()) - start) < 1e-2


@pytest.mark.parametrize("job", ["DPO", "KTO"])
def test_positional_arguments_in_either_order(job, tmp_path):
    trainer, args = getattr(prefnb, f"{job}Trainer"), getattr(prefnb, f"{job}Config")(tmp_path)
    data, tokenizer, other = rows(job, 4), tiny_tokenizer(), tiny_model(seed=1)
    made = [
        trainer(tiny_model(), args, data, None, tokenizer, other),
        trainer(tiny_model(), other, args, None, data, None, tokenizer),
        trainer(tiny_model(), other, args=args, train_dataset=data, processing_class=tokenizer, data_collator=None),
    ]
    assert all(each.ref_model is other and each.train_dataset is data for each in made)
    assert trainer(tiny_model(), None, args, train_dataset=data, processing_class=tokenizer).ref_model is None
    with pytest.raises(ConfigError, match=r"(?s)data_collator.*processing_class"):
        trainer(tiny_model(), None, args, transformers.default_data_collator, data, tokenizer=tokenizer)


def with_optimizer(folder, **settings):
    torch.manual_seed(0)
    model = get_peft_model(tiny_model(), LoraConfig(target_modules=["q_proj"]))
    groups = [[w for name, w in model.named_parameters() if f"lora_{side}" in name] for side in "AB"]
    optimizer = torch.optim.AdamW([{"params": groups[0], "lr": 1e-3}, {"params": groups[1], "lr": 8e-3}])
    pair = optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5) if settings.pop("scheduler") else None
    library = settings.pop("library", prefnb)
    usual = {"max_steps": 4, "per_device_train_batch_size": 2, "train_sampling_strategy": "sequential", "bf16": False}
    args = library.SFTConfig(str(folder), use_cpu=True, disable_tqdm=True, save_steps=2, **usual | settings)
    data = datasets.Dataset.from_list(rows("SFT", 8))
    return library.SFTTrainer(model, args, train_dataset=data, processing_class=tiny_tokenizer(), optimizers=pair)


@pytest.mark.parametrize("scheduler", [False, True])
def test_an_optimizer_of_ones_own_acts_as_in_trl_and_resumes(scheduler, tmp_path):
    theirs, ours, resumed = (
        with_optimizer(tmp_path / name, scheduler=scheduler, library=library)
        for name, library in [("trl", trl), ("ours", prefnb), ("again", prefnb)]
    )
    start = flat(ours.model.parameters())
    theirs.train(), ours.train(), resumed.train(tmp_path / "ours" / "checkpoint-2")
    assert gap(flat(ours.model.parameters()) - start, flat(theirs.model.parameters()) - start) < 1e-3
    assert torch.equal(flat(resumed.model.parameters()), flat(ours.model.parameters()))


@pytest.mark.parametrize("optim", ["paged_adamw_8bit", "lion_8bit", "adagrad"])
def test_other_optimizers_learn_and_resume(optim, tmp_path):
    pytest.importorskip("bitsandbytes")
    whole = run("SFT", tiny_model(hidden_size=64), tmp_path / "a", optim=optim, save_steps=2, eval_on_start=True)
    resumed = make("SFT", tiny_model(hidden_size=64), tmp_path / "b", optim=optim, save_steps=2)
    resumed.train(tmp_path / "a" / "checkpoint-2")
    assert_same(outcome(resumed), whole, tolerance=0)
    assert whole[0][-1]["eval_loss"] < whole[0][0]["eval_loss"]


class Recorder(transformers.TrainerCallback):
    def __init__(self):
        self.heard = []

    def __getattribute__(self, name):
        if not name.startswith("on_") or name in ("on_substep_end", "on_prediction_step"):
            return super().__getattribute__(name)
        return lambda args, state, control, **details: self.heard.append((name, state.global_step))


class SkipEpoch(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **details):
        control.should_epoch_stop = state.global_step == 1


def test_a_callback_hears_what_it_hears_in_trl(tmp_path):
    heard, data = [], datasets.Dataset.from_list(rows("SFT", 6))
    for library in (trl, prefnb):
        each_epoch = {f"{what}_strategy": "epoch" for what in ("logging", "eval", "save")}
        settings = {"per_device_train_batch_size": 2, "num_train_epochs": 2, "bf16": False, "use_cpu": True}
        args = library.SFTConfig(str(tmp_path / library.__name__), disable_tqdm=True, **each_epoch, **settings)
        named = {"train_dataset": data, "eval_dataset": data, "processing_class": tiny_tokenizer()}
        trainer = library.SFTTrainer(tiny_model(), args, callbacks=[Recorder], **named)
        trainer.add_callback(SkipEpoch())
        trainer.train()
        heard.append(trainer.pop_callback(Recorder).heard)
    assert heard[1] == heard[0] and heard[0][-1] == ("on_train_end", 4)


def test_transformers_early_stopping_stops_and_keeps_its_count_over_a_resume(tmp_path):
    def trainer(folder):
        stopping = transformers.EarlyStoppingCallback(early_stopping_patience=2, early_stopping_threshold=9)
        settings = {"eval_strategy": "steps", "load_best_model_at_end": True, "max_steps": 9, "save_steps": 1}
        return make("SFT", tiny_model(), tmp_path / folder, callbacks=[stopping], **settings)

    assert trainer("a").train().global_step == trainer("a").train(tmp_path / "a" / "checkpoint-2").global_step == 3


def test_results_are_written_where_scripts_look_for_them(tmp_path, capsys):
    trainer = make("DPO", tiny_model(), tmp_path, per_device_eval_batch_size=2)
    result = trainer.train()
    metrics = trainer.evaluate(metric_key_prefix="test")
    assert {"test_loss", "test_runtime", "epoch"} <= metrics.keys() and "test_loss" in trainer.history
    trainer.log_metrics("test", metrics)
    trainer.save_metrics("train", result.metrics), trainer.save_metrics("test", metrics), trainer.save_state()
    trainer.save_model(trainer.args.output_dir)
    assert json.loads((tmp_path / "all_results.json").read_text()) == result.metrics | metrics
    assert transformers.TrainerState.load_from_json(tmp_path / "trainer_state.json").global_step == 4
    assert "test_rewards/margins" in capsys.readouterr().out
    assert gap(flat(prefnb.load_model(tmp_path).parameters()), flat(trainer.model.parameters())) == 0


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({}, ["assistant_only_loss=False"]),
        ({"max_length": 24}, ["assistant_only_loss=False", "keep_start"]),
        ({"assistant_only_loss": True}, []),
    ],
)
def test_a_default_that_differs_is_named_in_one_line(settings, said, tmp_path, caplog):
    args = prefnb.SFTConfig(tmp_path, max_steps=1, disable_tqdm=True, **settings)
    for _ in range(2):
        prefnb.SFTTrainer(tiny_model(), args, CHATS, processing_class=tiny_tokenizer()).train(True)
    lines = [line for line in caplog.messages if "TRL" in line]
    assert len(lines) == bool(said) and all(words in lines[0] for words in said)


SCRIPT = """
import json
from prefnb import DPOConfig, DPOTrainer
args = DPOConfig("run", per_device_train_batch_size=1, gradient_accumulation_steps=2, max_steps=2, learning_rate=1e-3)
trainer = DPOTrainer("base", None, args=args, train_dataset=json.load(open("rows.json")))
trainer.save_metrics("train", trainer.train().metrics)
trainer.save_model(args.output_dir)
"""


def test_a_script_runs_under_accelerate_launch_which_starts_it_by_torchrun(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("script.py").write_text(SCRIPT), Path("rows.json").write_text(json.dumps(rows("DPO", 8))), save_tiny("base")
    options = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", "--main_process_port=0"]
    subprocess.run([sys.executable, "-m", "accelerate.commands.launch", *options, "script.py"], check=True, timeout=300)
    args = prefnb.DPOConfig("alone", global_batch_size=4, max_steps=2, learning_rate=1e-3, disable_tqdm=True)
    alone = prefnb.DPOTrainer("base", args, rows("DPO", 8)).train()
    assert json.loads(Path("run/train_results.json").read_text())["train_loss"] == pytest.approx(alone.training_loss)
    assert Path("run/model.safetensors").is_file()
