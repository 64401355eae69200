"""A command or a cell that is run again does the work again or is refused, and never costs anyone a file."""

import errno
import functools
import json
import re
import shutil
from unittest import mock

import pytest
import torch
from jobs import StopAfter, assert_same, make, outcome, rows, run, save_tiny
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

import prefnb
from prefnb import Callback, ConfigError, Interrupted
from prefnb.testing import tiny_model, tiny_tokenizer
from prefnb.training.code_digests import code_digest

SHORT = {"max_steps": 2, "train_rows": 3}


def weights_of(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def defined(source, **values):
    """The `loss` that a notebook's cell defines."""
    names = {"__name__": "__main__", "torch": torch, "functools": functools, **values}
    exec(source, names)
    return names["loss"]


@pytest.mark.parametrize(
    "source",
    [
        "def loss(p): return p.margin[:N]",
        "def loss(p, n=N): return p.margin[:n]",
        "def loss(p, *, n=N): return p.margin[:n]",
        "count = N\ndef loss(p): return [p.margin[:count] for _ in p]",
        "def helper(x): return x * N\ndef loss(p): return helper(p) + loss(p)",
        "def make(n): return lambda p: p * n\nloss = make(torch.tensor([N]))",
        "loss = functools.partial(lambda p, n: p * n, n={'a': {N}})",
        "@torch.no_grad()\ndef loss(p): return p * N",
        "@functools.cache\ndef helper(): return N\ndef loss(p): return helper()",
        "class Loss:\n def __call__(self, p): return self.scale()\n def scale(self): return N\nloss = Loss()",
        "class Loss:\n @staticmethod\n def scale(): return N\n def of(self, p): return self.scale()\nloss = Loss().of",
        "class Loss(torch.nn.Module):\n def forward(self, p): return p * self.n\nloss = Loss(); loss.n = N",
        "import types\noptions = types.SimpleNamespace(n=N)\ndef loss(p): return p * options.n",
        "import types\nmine = types.ModuleType('mine'); mine.n = N\ndef loss(p): return p * mine.n",
        "import numpy\ntable = numpy.zeros(5000); table[2500] = N\ndef loss(p): return p * table",
    ],
)
def test_a_function_stands_for_its_code_and_the_values_it_reaches(source):
    one, other = (re.sub(r"\bN\b", number, source) for number in ("16", "32"))
    assert code_digest(defined(one)) == code_digest(defined("# a comment\n\n" + one)) != code_digest(defined(other))


def test_a_docstring_and_an_unused_value_are_no_change():
    plain, told = defined("def loss(p): return p.sum()"), defined("def loss(p):\n 'Twice.'\n return p.sum()", sum=1)
    assert code_digest(plain) == code_digest(told)


def edited_loss(scale):
    return lambda pairs: -scale * pairs.margin


def lora(**settings):
    return LoraConfig(**{"target_modules": ["q_proj", "v_proj"], **settings})


def tuned_adapter(value):
    model = get_peft_model(tiny_model(), lora())
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.fill_(value)
    return model


CHANGES = {
    "the starting model": lambda n: {"model": tiny_model(seed=n)},
    "the starting model ": lambda n: {"model": tuned_adapter(0.01 * (n + 1))},
    "config.rms_norm_eps": lambda n: {"model": tiny_model(rms_norm_eps=[1e-6, 0.1][n])},
    "peft_config.alpha_pattern.q_proj": lambda n: {"peft_config": lora(alpha_pattern=[{"q_proj": 64}, {}][n])},
    "the code of loss_type": lambda n: {"loss_type": ["sigmoid", edited_loss(n + 1)]},
    "metric_for_best_model": lambda n: {"metric_for_best_model": ["loss", None][n]},
    "early_stopping_patience": lambda n: {"early_stopping_patience": 2 - n, "eval_steps": 1},
}


@pytest.mark.parametrize("named", CHANGES)
def test_a_change_is_refused_by_name_and_no_change_is_resumed(named, tmp_path, caplog):
    def train(variant):
        trainer = make("DPO", folder=tmp_path, **{"model": tiny_model(), **SHORT, **CHANGES[named](variant)})
        trainer.train(resume_from_checkpoint=True)

    train(0)
    with pytest.raises(ConfigError, match=f"differs in:.*{named}"):
        train(1)
    train(0)
    assert "the end of this run" in caplog.text


def with_new_tokens():
    model = tiny_model()
    torch.seed()
    model.resize_token_embeddings(model.config.vocab_size + 2, mean_resizing=False)
    return model


@pytest.mark.parametrize("model", [with_new_tokens, lambda: (torch.seed(), get_peft_model(tiny_model(), lora()))[1]])
def test_weights_that_a_script_draws_at_random_do_not_keep_it_from_resuming(model, tmp_path, caplog):
    for _ in range(2):
        make("SFT", model(), tmp_path, **SHORT).train(resume_from_checkpoint=True)
    assert "the end of this run" in caplog.text


def test_other_evaluation_data_is_evaluated_again(tmp_path):
    def command(folder, held_out):
        args = prefnb.SFTConfig(output_dir=folder, max_steps=2, eval_steps=1, disable_tqdm=True)
        trainer = prefnb.SFTTrainer(tiny_model(), args, rows("SFT", 3), held_out, tiny_tokenizer())
        trainer.evaluate()
        trainer.train(resume_from_checkpoint=True)
        return trainer.history.set_index("step")["eval_loss"].dropna().to_dict()

    before, right = command(tmp_path / "run", rows("SFT", 2, 1)), command(tmp_path / "fresh", rows("SFT", 2, 2))
    for _ in range(2):
        assert command(tmp_path / "run", rows("SFT", 2, 2)) == {0: right[0], 2: right[2]}
    assert str(before[1]) in (tmp_path / "run/previous-1/logging.jsonl").read_text()


@pytest.mark.parametrize("options", [dict, lambda: {"adapter": "lora"}, lambda: {"peft_config": lora()}])
def test_an_interrupted_cell_that_is_run_again_goes_on(options, tmp_path):
    whole, model = run("DPO", tiny_model(), tmp_path / "whole", **options()), tiny_model()
    with pytest.raises(Interrupted):
        make("DPO", model, tmp_path / "run", callbacks=[StopAfter(2)], **options()).train()
    (again := make("DPO", model, tmp_path / "run", **options())).train()
    assert_same(outcome(again), whole, tolerance=0)


def test_a_tuned_model_is_named_when_it_starts_another_run(tmp_path, caplog):
    model = tiny_model()
    make("DPO", model, tmp_path / "one", **SHORT).train()
    assert "already" not in caplog.text
    make("DPO", model, tmp_path / "two", beta=0.5, **SHORT).train()
    assert f"in place, by 2 steps of dpo ({tmp_path / 'one'})" in caplog.text and "also its reference" in caplog.text
    caplog.clear()
    model.load_state_dict(tiny_model().state_dict())
    make("DPO", model, tmp_path / "three", **SHORT).train()
    assert "already" not in caplog.text


def test_an_earlier_trainer_keeps_a_later_ones_weights_apart(tmp_path, caplog):
    (sft := make("SFT", tiny_model(), tmp_path / "sft", **SHORT)).train()
    own, log = weights_of(sft.model), (tmp_path / "sft/logging.jsonl").read_text()
    (dpo := make("DPO", sft.model, tmp_path / "dpo", save_steps=None, **SHORT)).train()
    sft.evaluate()
    assert "not its own run's result" in caplog.text and (tmp_path / "sft/logging.jsonl").read_text() == log
    sft.save_model()
    torch.testing.assert_close(load_file(tmp_path / "sft/model/model.safetensors"), own, atol=0, rtol=0)
    make("SFT", sft.model, tmp_path / "last", **SHORT).train()
    with pytest.raises(ConfigError, match="has since been trained by 2 steps of sft"):
        dpo.save_model()


@pytest.mark.parametrize("evaluate_first", [False, True])
@pytest.mark.parametrize("name", ["config.json", "logging.jsonl", "samples.jsonl", "checkpoint-2/model.safetensors"])
def test_files_in_a_runs_way_are_kept(name, evaluate_first, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"step": 1, "mine": 1}')
    trainer = make("SFT", tiny_model(), tmp_path, **SHORT)
    if evaluate_first:
        trainer.evaluate()
    trainer.train(resume_from_checkpoint=True)
    assert (tmp_path / "previous-1" / name).read_text() == '{"step": 1, "mine": 1}'


def test_edits_outlast_a_resume_and_its_pruning(tmp_path):
    settings = {"max_steps": 6, "save_steps": 1}
    with pytest.raises(Interrupted):
        run("SFT", tiny_model(), tmp_path, callbacks=[StopAfter(4)], **settings)
    edited = ["config.json", "logging.jsonl", "checkpoint-1/state.json", "checkpoint-2/notes.txt", "checkpoint-0/x.bin"]
    for name in edited:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        with (tmp_path / name).open("a") as file:
            file.write("\n \n")
    run("SFT", tiny_model(), tmp_path, save_total_limit=1, **settings)
    for name in edited:
        assert (tmp_path / (name if "/" in name else f"previous-1/{name}")).read_text().endswith("\n \n")
    assert sorted(path.parent.name for path in tmp_path.glob("*/optimizer-*")) == ["checkpoint-1", "checkpoint-6"]


def test_a_run_that_died_before_its_first_checkpoint_starts_again_without_litter(tmp_path):
    class Crash(Callback):
        def on_log(self, run, row):
            raise RuntimeError

    with pytest.raises(RuntimeError):
        run("SFT", tiny_model(), tmp_path, callbacks=[Crash()], **SHORT)
    (tmp_path / ".checkpoint-1.draft-12345678/new").mkdir(parents=True)
    run("SFT", tiny_model(), tmp_path, **SHORT)
    assert not [*tmp_path.glob("previous-*"), *tmp_path.glob(".*.draft-*")]


def test_a_starting_model_among_the_checkpoints_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="Choose another output_dir"):
        run("SFT", save_tiny(tmp_path / "checkpoint-2"), tmp_path, **SHORT)
    assert (tmp_path / "checkpoint-2/model.safetensors").exists()


def test_a_model_saved_into_output_dir_leaves_the_settings(tmp_path):
    (trainer := make("SFT", tiny_model(), tmp_path, **SHORT)).train()
    trainer.save_model(tmp_path)
    assert json.loads((tmp_path / "settings.json").read_text())["max_steps"] == 2
    assert not list(tmp_path.glob("previous-*"))


@pytest.fixture(scope="module")
def saved_often(tmp_path_factory):
    folder = tmp_path_factory.mktemp("often")
    return folder, run("DPO", tiny_model(), folder, save_steps=1)


def test_checkpoints_share_the_table_and_the_log_and_a_copy_has_both(saved_often, tmp_path):
    def bytes_on_disk(pattern):
        return sum({path.stat().st_ino: path.stat().st_size for path in folder.glob(pattern)}.values())

    folder, whole = saved_often
    assert bytes_on_disk("*/reference.sqlite") == bytes_on_disk("checkpoint-1/reference.sqlite") > 0
    assert bytes_on_disk("*/log-*") == bytes_on_disk("logging.jsonl")
    shutil.copytree(folder / "checkpoint-3", tmp_path / "checkpoint-3")
    assert_same(run("DPO", tiny_model(), tmp_path), whole, tolerance=0)


def test_damage_to_the_shared_files_does_not_cost_the_run(saved_often, tmp_path, caplog):
    folder = shutil.copytree(saved_often[0], tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint-4"))
    for path in [*folder.glob("*/reference.sqlite"), *folder.glob("*/log-00000.jsonl")]:
        path.write_bytes(b"damaged")
    assert_same(run("DPO", tiny_model(), folder), saved_often[1], tolerance=0)
    assert f"resuming from {folder / 'checkpoint-3'}" in caplog.text


def test_a_file_system_without_locks_or_links_trains_and_resumes(saved_often, tmp_path):
    absent = OSError(errno.ENOSYS, "Function not implemented")
    with mock.patch("fcntl.flock", side_effect=absent), mock.patch("os.link", side_effect=absent):
        with pytest.raises(Interrupted):
            run("DPO", tiny_model(), tmp_path, save_steps=1, callbacks=[StopAfter(2)])
        assert_same(run("DPO", tiny_model(), tmp_path), saved_often[1], tolerance=0)
