"""What the user docs show, and so must keep working. Add a line when the docs show more; never change or remove one."""

import dataclasses
import inspect
import json
import pkgutil
import re
from importlib import resources

import pytest
from jobs import make

import prefnb
from prefnb.testing import tiny_model

# A call may gain optional arguments after these. A default of `...` is one that the docs do not promise.
CALLS = """
Callback.close(self)
Callback.load_state_dict(self, state)
Callback.on_eval_begin(self, run)
Callback.on_eval_end(self, run, metrics)
Callback.on_eval_step(self, run)
Callback.on_log(self, run, row)
Callback.on_pre_optimizer_step(self, run)
Callback.on_save(self, run, folder)
Callback.on_step_begin(self, run)
Callback.on_step_end(self, run)
Callback.on_train_begin(self, run)
Callback.on_train_end(self, run)
Callback.state_dict(self)
ChoiceTrainer.predict(self, data=None, csv_file=None)
DataModule(source, tokenizer, *, validation=None, test=None, **settings)
DataModule.load_state_dict(self, state)
DataModule.packing_statistics(self, split="train")
DataModule.state_dict(self)
DataModule.test_dataloader(self)
DataModule.train_dataloader(self)
Example(*, kind, prompt, answers, pairs=(), scores=None, label=None, tools=None, origin="")
Objective(function, uses_reference=False, scope="step", needs=())
sample(model, prompts, processing_class=None, *, num_generations=1, max_new_tokens=..., temperature=1.0, seed=...)
SampleGenerations(prompts=3, *, max_new_tokens=64)
Step.column(self, name)
Pairs.column(self, name)
convert(source, out, columns=None, on_bad_row="error", *, split=None, prompt_template=None)
data.loading.convert(source, out, columns=None, on_bad_row="error", *, split=None, prompt_template=None)
data.loading.iter_examples(source, columns=None, *, on_bad_row="error", split=None, prompt_template=None)
data.loading.load_examples(source, columns=None, *, on_bad_row="error", split=None, prompt_template=None)
data.loading.read_rows(source, *, split=None, columns=None, on_bad_row="error")
data.loading.splits_of(source)
export(run_or_checkpoint, out, merge=False, dtype=None)
inspect(source, model=None, *, job=None, split=None, row=0, encoder_decoder=None, **settings)
launch(function, nproc=2, *, args=(), kwargs=None)
load_examples(source, columns=None, *, on_bad_row="error", split=None, prompt_template=None)
load_model(model, *, trust_remote_code=False)
load_runs(folder)
load_templates(template, answer_choices=None)
running.fewshot.held_out(source, args, most=200)
running.fewshot.seeds_of(seeds, args)
running.fewshot.with_suggested_rate(args)
running.recipe.configure(config, variables, *, own=())
running.recipe.shipped(name)
running.recipe_data.choose_data(train_data, eval_data, args, *, default, hold_out=None, samples=4)
running.runs.summary(runs)
score(model, source, processing_class=None, *, max_length=None, micro_batch_tokens=..., bf16=..., **data_settings)
testing.tiny_model(model_type="llama", *, seed=0, **config)
testing.tiny_tokenizer(*, encoder_decoder=False)
views.View(html, text)
views.accuracy_table(runs)
views.choices.accuracy_table(runs)
views.choices.plot_accuracies(runs, ax=None)
views.choices.plot_confusion(predictions, ax=None, title="Confusion")
views.choices.show_wordings(predictions, row=0)
views.choices.write_csv(predictions, path)
views.confusion_matrix(predictions)
views.plot_accuracies(runs, ax=None)
views.plot_accuracy(sources, ax=None, *, chance=None)
views.plot_calibration(source, ax=None)
views.plot_reward_by_length(source, ax=None)
views.plot_confusion(predictions, ax=None, title="Confusion")
views.plot_history(history, metrics=None, axes=None)
views.plot_lengths(data, ax=None, *, max_length=None)
views.plot_margins(source, ax=None, *, data=None)
views.plot_metric(history, names="loss", ax=None)
views.plot_runs(runs, metrics=None, axes=None)
views.show_accuracy(sources, chance=None)
views.show_answers(prompts, /, **answers)
views.show_config(config)
views.show_data(data, tokenizer=None, row=0)
views.show_example(example)
views.show_examples(examples, count=3)
views.show_token_rewards(trainer, data=None, count=2, *, rows=None)
views.show_tokens(example, tokenizer=None)
views.show_trainer(trainer)
views.show_tree(examples, tokenizer=None)
views.show_wordings(predictions, row=0)
views.show_worst_pairs(source, data=None, count=5)
views.write_csv(predictions, path)
""".strip().splitlines()
TRAINER_CALLS = [
    "(model, args=None, train_dataset=None, eval_dataset=None, processing_class=None, ref_model=None, "
    "peft_config=None, callbacks=None)",
    ".train(self, resume_from_checkpoint=None)",
    ".evaluate(self, eval_dataset=None)",
    ".predict(self, data=None)",
    ".generate(self, prompts, max_new_tokens=64)",
    ".save_model(self, folder=None, *, merge=False)",
]
CALLS += [f"{job}Trainer{call}" for job in ("", "SFT", "DPO", "KTO", "Choice", "Reward") for call in TRAINER_CALLS]
NAMES = """
    ConfigError DataError Interrupted Outcome PairLoss TrainingConfig errors.ConfigError errors.DataError
    errors.Interrupted losses.mixing.LOSSES GRPOConfig GRPOTrainer RLOOConfig RLOOTrainer RewardConfig
"""
RUN = """
    args consumed_samples eval_done eval_total is_main max_steps may_write output_dir rows should_evaluate should_log
    should_save should_stop step trainer
"""
TRAINER = "args best_checkpoint eval_data history is_main model processing_class ref_model train_data"
SHARED_SETTINGS = """
    adafactor_scale_parameter adam_beta1 adam_beta2 adam_epsilon adapter adapter_file add_bos add_eos bf16 cache_dir
    chat_template chat_template_kwargs columns context_parallel_size dataset_num_proc deepspeed disable_dropout
    disable_tqdm early_stopping_patience early_stopping_threshold eval_steps fp16 global_batch_size
    gradient_checkpointing greater_is_better learning_rate load_best_model_at_end logging_steps lr_scheduler_kwargs
    lr_scheduler_type max_eval_samples max_grad_norm max_length max_steps metric_for_best_model micro_batch_tokens
    num_train_epochs offload on_bad_row on_long_row optim output_dir pipeline_parallel_size rampup_batch_size
    report_to router_aux_loss_coef run_name sample_generations save_steps save_total_limit seed sgd_momentum shuffle
    strategy tensor_parallel_size torch_compile train_regex truncation_field truncation_side trust_remote_code
    warmup_steps weight_decay
"""
OWN_SETTINGS = {
    "SFT": """
        completion_only_loss packed_sequence_size packing_order prompt_template
    """,
    "DPO": """
        beta cpo_alpha discopop_tau f_alpha_divergence_coef f_divergence_type group_by_prompt label_smoothing
        ld_alpha loss_type loss_weights ref_model_mixup_alpha ref_model_sync_steps sft_weight simpo_gamma
        sync_ref_model use_weighting
    """,
    "KTO": """
        beta desirable_weight loss_type ref_model_mixup_alpha ref_model_sync_steps sync_ref_model undesirable_weight
    """,
    "Choice": """
        answer_choices length_norm mc_weight num_shot template unlikely_weight use_chat_template
    """,
}
RECIPE_PARAMETERS = {  # beside the settings
    "sft": "eval_data hold_out max_new_tokens model peft_config samples train_data",
    "dpo": "eval_data hold_out max_new_tokens model peft_config ref_model samples train_data",
    "kto": "eval_data hold_out max_new_tokens model peft_config ref_model samples train_data",
    "fewshot": "eval_data hold_out model seeds test_data train_data",
}


def promised_signature(arguments):
    scope = {}
    exec(f"def promised({arguments}: pass", scope)
    return inspect.signature(scope["promised"])


def breaches(call):
    name, _, arguments = call.partition("(")
    actual = inspect.signature(pkgutil.resolve_name(f"prefnb.{name}")).parameters
    promised = promised_signature(arguments).parameters
    for place, (key, wanted) in enumerate(promised.items()):
        if wanted.kind == wanted.VAR_KEYWORD:
            kept = any(parameter.kind == wanted.kind for parameter in actual.values())
        else:
            kept = key in actual and wanted.default in (..., wanted.empty, actual[key].default)
            if kept and wanted.kind != wanted.KEYWORD_ONLY:
                kept = list(actual)[place] == key and actual[key].kind == wanted.kind
        if not kept:
            yield f"{name}: {wanted}"
    for key, added in actual.items():
        if key not in promised and added.default is added.empty and "*" not in str(added):
            yield f"{name} now requires {key}"


def test_documented_calls_keep_their_arguments():
    assert [breach for call in CALLS for breach in breaches(call)] == []
    assert list(breaches("load_examples(columns, source)")) and list(breaches("launch(function, nproc=3)"))


def test_documented_names_and_attributes_exist(tmp_path):
    for name in NAMES.split():
        pkgutil.resolve_name(f"prefnb.{name}")
    assert set(RUN.split()) <= set(dir(prefnb.Run()))
    for job in OWN_SETTINGS:
        assert set(TRAINER.split()) <= set(dir(make(job, tiny_model(), tmp_path)))


@pytest.mark.parametrize("job", OWN_SETTINGS)
def test_documented_settings_exist(job):
    fields = {field.name for field in dataclasses.fields(getattr(prefnb, f"{job}Config"))}
    assert {*SHARED_SETTINGS.split(), *OWN_SETTINGS[job].split()} <= fields


@pytest.mark.parametrize("recipe", RECIPE_PARAMETERS)
def test_documented_recipe_parameters_exist(recipe):
    cells = json.loads((resources.files("prefnb.recipes") / f"{recipe}.ipynb").read_bytes())["cells"]
    [cell] = [cell for cell in cells if "parameters" in cell["metadata"].get("tags", [])]
    declared = re.findall(r"^(\w+)(?::[^=]+)? =", "".join(cell["source"]), re.MULTILINE)
    assert set(RECIPE_PARAMETERS[recipe].split()) <= set(declared)
