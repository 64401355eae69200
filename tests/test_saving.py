"""Saved folders: what they say about themselves, and that nothing is lost in making them."""

import dataclasses
import json
import os
import resource
import signal
import sys
import threading

import peft
import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from tuning import as_if_trained, logits, opened_as_its_card_says, perturbed, saved, saved_base, trained, trainer_of

from prefnb import ConfigError, load_model
from prefnb.testing import tiny_model, tiny_tokenizer


def contents(folder):
    return {
        str(file.relative_to(folder)): file.read_bytes()
        for file in folder.rglob("*")
        if file.is_file() and file.name[0] != "."
    }


def test_the_card_has_the_settings_versions_and_data(tmp_path):
    trainer = trained(tiny_model(), tmp_path, max_steps=1, learning_rate=0.125)
    trainer.save_model()
    facts = json.loads((tmp_path / "model/prefnb.json").read_text())
    assert facts["settings"].keys() == {field.name for field in dataclasses.fields(trainer.args)}
    assert facts["settings"]["learning_rate"] == 0.125
    assert facts["versions"]["torch"].startswith(torch.__version__.split("+")[0])
    assert facts["data_fingerprint"] == trainer.train_data.fingerprint
    assert sorted(facts["files"]) == sorted(file.name for file in tmp_path.glob("model/[!.]*"))
    card = ModelCard.load(tmp_path / "model/README.md")
    assert card.data.library_name == "transformers"
    assert facts["data_fingerprint"] in card.text and "| `learning_rate` | `0.125` |" in card.text
    assert torch.equal(logits(load_model(tmp_path)), logits(trainer.model))  # the run stands for it
    assert len({file.stat().st_mode for file in tmp_path.glob("model/*")}) == 1  # a server can read the weights too


@pytest.mark.parametrize("shared", [False, True])
def test_a_full_disk_keeps_the_earlier_model(shared, tmp_path):
    trainer = trainer_of(tiny_model(), tmp_path / "run")
    folder = saved(trainer, tmp_path / "model")
    if shared:
        (folder / "notes.txt").write_text("mine")
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    perturbed(trainer.model)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # less than the weights
    try:
        with pytest.raises(OSError, match="could not be written"):
            trainer.save_model(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("first_save", [False, True])
def test_a_kill_while_saving_leaves_no_litter_after_the_next_save(first_save, tmp_path):
    trainer = trainer_of(tiny_model(), tmp_path / "run", tokenizer=tiny_tokenizer())
    trainer.save_model(tmp_path / ("other" if first_save else "run/model"))
    child = os.fork()
    if not child:
        try:
            torch.set_num_threads(1)
            trainer.processing_class.save_pretrained = lambda folder: os.kill(os.getpid(), signal.SIGKILL)
            trainer.save_model()
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert len(list(tmp_path.glob("run/**/*.safetensors"))) == (1 if first_save else 2)
    trainer.save_model()
    assert list(tmp_path.glob("run/**/*.safetensors")) == [tmp_path / "run/model/model.safetensors"]


def test_saving_among_other_files_replaces_only_the_model(tmp_path):
    folder = tmp_path / "mine"
    (folder / "checkpoint-1").mkdir(parents=True)
    (folder / "README.md").write_text("my own words")
    (folder / "checkpoint-1/state.json").write_text("{}")
    mine, trainer = contents(folder), trainer_of(tiny_model(), tmp_path / "run", adapter="ia3")
    trainer.save_model(folder)
    trainer.save_model(folder, merge=True)
    now = contents(folder)
    assert mine.items() <= now.items()
    written = {"MODEL_CARD.md", "config.json", "generation_config.json", "model.safetensors", "prefnb.json"}
    assert now.keys() - mine.keys() == written | {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}


def test_another_model_in_the_way_is_kept_and_leaves_nothing_stale(tmp_path):
    folder = tmp_path / "theirs"
    tiny_model(seed=1).save_pretrained(folder, max_shard_size="50KB")
    tiny_tokenizer().save_pretrained(folder)
    theirs, tokenizer = contents(folder), tiny_tokenizer()
    tokenizer.chat_template = None
    trainer = trainer_of(tiny_model(), tmp_path / "run", adapter="ia3", tokenizer=tokenizer)
    trainer.save_model(folder)
    assert contents(folder / "previous-1") == theirs
    assert not [*folder.glob("model*"), *folder.glob("config.json"), *folder.glob("*.jinja")]

    with (folder / "README.md").open("a") as card:
        card.write("My results")
    trainer.save_model(folder)
    assert "My results" in (folder / "previous-2/README.md").read_text()


def test_the_starting_model_is_kept_when_it_lies_where_the_result_goes(tmp_path):
    start = saved_base(tmp_path).rename(tmp_path / "model")
    weights = (start / "model.safetensors").read_bytes()
    trained(start, tmp_path).save_model()
    assert weights in contents(tmp_path).values()


def test_nothing_that_is_set_on_a_model_stops_a_save(tmp_path):
    model = tiny_model()
    model.lm_head.weight = model.model.embed_tokens.weight  # though the config says otherwise
    model.config.logger, model.config.max_new_tokens = object(), 5
    model.generation_config.temperature, model.generation_config.hook = 0.7, print
    model.model.lock = threading.Lock()
    again = AutoModelForCausalLM.from_pretrained(saved(trained(model, tmp_path / "first"), tmp_path / "whole"))
    assert torch.equal(logits(again), logits(model))
    assert again.generation_config.temperature == 0.7 and model.config.max_new_tokens == 5

    model.generation_config.num_return_sequences = 3  # which would not load without sampling
    trainer = trained(model, tmp_path / "second", adapter="lora")
    merged = saved(trainer, tmp_path / "merged", merge=True)
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(merged)), logits(trainer.model))


def with_peft_adapter(base, **config):
    lora = peft.LoraConfig(task_type="CAUSAL_LM", **config)
    return perturbed(peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora))


def opened_by_transformers(base):
    with_peft_adapter(base).save_pretrained(base.with_name("theirs"))
    return AutoModelForCausalLM.from_pretrained(base.with_name("theirs"))


def with_another_config(base):
    return AutoModelForCausalLM.from_pretrained(base, rms_norm_eps=0.1)


def with_two_adapters(base):
    model = with_peft_adapter(base)
    model.add_adapter("reference", peft.LoraConfig(init_lora_weights=False))
    return model


def then_replaced(base):
    model = load_model(base)
    saved_base(base.parent, seed=5)
    return model


# How a model comes, and whether its name still leads to it.
WAYS = {
    "by name": (str, True),
    "by transformers": (AutoModelForCausalLM.from_pretrained, True),
    "merged by the user": (lambda base: with_peft_adapter(base).merge_and_unload(), False),
    "with another config": (with_another_config, False),
    "then replaced on disk": (then_replaced, False),
    "as an adapter in transformers": (opened_by_transformers, True),
    "with two adapters": (with_two_adapters, True),
    "with the user's PiSSA": (lambda base: with_peft_adapter(base, init_lora_weights="pissa_niter_2"), False),
}
ADAPTERS = {
    "lora": {"target_modules": ["v_proj", "lm_head"]},
    "copies": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "tied copies": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tied lora": {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
    "fast pissa": {"init_lora_weights": "pissa_niter_2", "use_rslora": True},
    "olora": {"init_lora_weights": "olora", "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("way", "tied"), [("by name", False), *((way, True) for way in WAYS)])
def test_what_is_saved_is_what_was_trained(way, tied, tmp_path, caplog, subtests):
    load, at_its_name = WAYS[way]
    adapters = ADAPTERS if way == "by name" else {"copies": ADAPTERS["copies"], "olora": ADAPTERS["olora"]}
    for name, config in ({"its own": None} if "adapter" in way or "PiSSA" in way else adapters).items():
        with subtests.test(name):
            root = tmp_path / name
            trainer = as_if_trained(load(saved_base(root, tie_word_embeddings=tied)), root / "run", peft_config=config)
            expected, folder = logits(trainer.model), saved(trainer, root / "adapter")
            assert (folder / "base").exists() != at_its_name
            merged = saved(trainer, root / "merged", merge=True)
            for open_it, place in [
                (load_model, folder),
                (peft.AutoPeftModelForCausalLM.from_pretrained, folder),
                (opened_as_its_card_says, merged),
            ]:
                torch.testing.assert_close(logits(open_it(place)), expected, atol=2e-5, rtol=0)
    assert "other weights" not in caplog.text


def test_repeated_layers_merge_and_a_bias_without_a_place_is_refused(tmp_path):
    base = saved_base(tmp_path)
    trainer = as_if_trained(base, tmp_path / "run", peft_config={"layer_replication": [(0, 2), (1, 2)]})
    for merge in (False, True):
        again = load_model(saved(trainer, tmp_path / str(merge), merge=merge))
        torch.testing.assert_close(logits(again), logits(trainer.model))
    with pytest.warns(match="bias"), pytest.raises(ConfigError, match="cannot merge"):
        trainer_of(base, tmp_path / "other", peft_config={"lora_bias": True}).save_model(tmp_path / "no", merge=True)
    assert not (tmp_path / "no").exists()


@pytest.mark.parametrize("damage", ["renamed", "lost", "reshaped"])
def test_a_model_whose_weights_do_not_load_is_refused(damage, tmp_path):
    file = saved_base(tmp_path) / "model.safetensors"
    tensors = {f"_orig_mod.{name}" if damage == "renamed" else name: t.clone() for name, t in load_file(file).items()}
    if damage == "lost":
        del tensors["lm_head.weight"]
    elif damage == "reshaped":
        tensors["lm_head.weight"] = torch.zeros(3, 3)
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(ConfigError, match="other shapes" if damage == "reshaped" else "lacks"):
        trainer_of(file.parent, tmp_path / "run")


def test_an_adapter_never_replaces_its_own_base(tmp_path):
    base = saved_base(tmp_path)
    before = contents(base)
    with pytest.raises(ConfigError, match="holds the base"):
        trainer_of(base, tmp_path / "run", adapter="ia3").save_model(base)
    assert contents(base) == before


@pytest.mark.parametrize("change", ["edited", "resized", "pissa"])
def test_a_changed_base_is_saved_with_its_adapter_and_survives_a_second_save(change, tmp_path):
    model = load_model(saved_base(tmp_path))
    if change == "resized":
        model.resize_token_embeddings(400, mean_resizing=False)
    else:
        model.model.norm.weight.data[3] = 2
    config = {"init_lora_weights": "pissa" if change == "pissa" else False}
    trainer = trainer_of(model, tmp_path / "run", peft_config=config)
    folder = saved(trainer, tmp_path / "adapter")
    trainer_of(folder, tmp_path / "other").save_model(folder)
    torch.testing.assert_close(logits(load_model(folder)), logits(trainer.model))


def test_remote_code_runs_only_when_asked_and_travels_with_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", list(sys.path))
    folder, ran = saved_base(tmp_path), tmp_path / "it ran"
    (folder / "shape.py").write_text(
        f"import pathlib\nfrom transformers import LlamaConfig\npathlib.Path({str(ran)!r}).touch()\n"
        "class Config(LlamaConfig):\n    model_type = 'prefnb_custom'\n"
    )
    (folder / "custom.py").write_text(
        "from transformers import LlamaForCausalLM\nfrom .shape import Config\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config["model_type"] = "prefnb_custom"
    config["auto_map"] = {"AutoConfig": "shape.Config", "AutoModelForCausalLM": "custom.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match="trust_remote_code=True"):
        load_model(folder)
    assert not ran.exists()
    trainer = trained(folder, tmp_path / "run", trust_remote_code=True)
    assert ran.exists() and (tmp_path / "run/checkpoint-2/custom.py").exists()
    for place in (tmp_path / "run/checkpoint-2", saved(trainer, tmp_path / "saved")):
        again = load_model(place, trust_remote_code=True)
        assert type(again).__name__ == "Model" and torch.equal(logits(again), logits(trainer.model))
