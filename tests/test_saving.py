"""Saved folders: what they say about themselves, and that nothing is lost in making them."""

import json
import sys
import threading

import peft
import pytest
import torch
from huggingface_hub import ModelCard
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import prefnb
from prefnb import ConfigError
from prefnb.models.adapters import adapt
from prefnb.models.loading import load_model
from prefnb.models.saving import save_model
from prefnb.testing import tiny_model, tiny_tokenizer

IDS = torch.tensor([[5, 6, 7, 8]])


def contents(folder):
    return {
        str(file.relative_to(folder)): file.read_bytes()
        for file in folder.rglob("*")
        if file.is_file() and file.name[0] != "."
    }


def test_the_card_has_the_settings_versions_and_data(tmp_path):
    args = prefnb.SFTConfig(output_dir=tmp_path, max_steps=1, learning_rate=0.125, disable_tqdm=True)
    rows = [{"prompt": "The sky is", "completion": " blue."}]
    trainer = prefnb.SFTTrainer(tiny_model(), args, rows, processing_class=tiny_tokenizer())
    trainer.train()
    trainer.save_model()
    facts = json.loads((tmp_path / "model/prefnb.json").read_text())
    assert facts["settings"].keys() == args.to_dict().keys() and facts["settings"]["learning_rate"] == 0.125
    assert facts["versions"]["torch"].startswith(torch.__version__.split("+")[0])
    assert facts["data_fingerprint"] == trainer.train_data.fingerprint
    assert sorted(facts["files"]) == sorted(file.name for file in tmp_path.glob("model/[!.]*"))
    card = ModelCard.load(tmp_path / "model/README.md")
    assert card.data.library_name == "transformers"
    assert facts["data_fingerprint"] in card.text and "| `learning_rate` | `0.125` |" in card.text
    assert torch.equal(load_model(tmp_path)(IDS).logits, trainer.model.eval()(IDS).logits)  # the run stands for it


@pytest.mark.parametrize("shared", [False, True])
def test_a_full_disk_keeps_the_earlier_model(shared, tmp_path, monkeypatch):
    folder = save_model(tiny_model(), tiny_tokenizer(), tmp_path / "model")
    if shared:
        (folder / "notes.txt").write_text("mine")
    before = contents(tmp_path)

    def full(tensors, file, metadata=None):
        file.write_bytes(b"half")
        raise SafetensorError("No space left on device (os error 28)")

    monkeypatch.setattr("prefnb.models.adapter_files.save_file", full)
    with pytest.raises(OSError, match="No space"):
        save_model(adapt(tiny_model(), adapter="ia3"), None, folder)
    assert contents(tmp_path) == before


def test_saving_among_other_files_replaces_only_the_model(tmp_path):
    (tmp_path / "README.md").write_text("my own words")
    (tmp_path / "checkpoint-1").mkdir()
    (tmp_path / "checkpoint-1/state.json").write_text("{}")
    mine = contents(tmp_path)
    model = adapt(tiny_model(), adapter="ia3")
    save_model(model, None, tmp_path, about={"run": "one"})
    save_model(model, None, tmp_path, merge=True, about={"run": "one"})
    now = contents(tmp_path)
    assert mine.items() <= now.items()
    written = {"MODEL_CARD.md", "config.json", "generation_config.json", "model.safetensors", "prefnb.json"}
    assert now.keys() - mine.keys() == written


def test_another_model_in_the_way_is_kept_and_leaves_nothing_stale(tmp_path):
    tiny_model(seed=1).save_pretrained(tmp_path, max_shard_size="50KB")
    tiny_tokenizer().save_pretrained(tmp_path)
    theirs, tokenizer = contents(tmp_path), tiny_tokenizer(encoder_decoder=True)  # which has no chat template
    model = adapt(tiny_model(), adapter="ia3")
    save_model(model, tokenizer, tmp_path, about={"run": "one"})
    assert contents(tmp_path / "previous-1") == theirs
    assert not [*tmp_path.glob("model*"), *tmp_path.glob("config.json"), *tmp_path.glob("*.jinja")]

    with (tmp_path / "README.md").open("a") as card:
        card.write("My results")
    save_model(model, tokenizer, tmp_path, about={"run": "one"})
    assert "My results" in (tmp_path / "previous-2/README.md").read_text()


def test_nothing_that_is_set_on_a_model_stops_a_save(tmp_path):
    model = tiny_model()
    model.lm_head.weight = model.model.embed_tokens.weight  # though the config says otherwise
    model.config.logger, model.config.max_new_tokens = object(), 5
    model.generation_config.num_return_sequences, model.generation_config.hook = 3, print
    model.model.lock = threading.Lock()
    again = AutoModelForCausalLM.from_pretrained(save_model(model, None, tmp_path / "whole"))
    assert torch.equal(again(IDS).logits, model(IDS).logits) and model.config.max_new_tokens == 5
    merged = save_model(adapt(model, adapter="lora"), None, tmp_path / "merged", merge=True)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(merged)(IDS).logits, again(IDS).logits)


def randomised(model):
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    return model


def with_peft_adapter(base, **config):
    return randomised(
        peft.get_peft_model(
            AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(task_type="CAUSAL_LM", **config)
        )
    )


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
    save_model(tiny_model(seed=5), None, base)
    return model


# How a model comes, and whether its name still leads to it.
WAYS = {
    "by name": (load_model, True),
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
            base = save_model(tiny_model(tie_word_embeddings=tied), None, tmp_path / name / "start")
            model = randomised(adapt(load(base), peft_config=config)).eval()
            expected, folder = model(IDS).logits, save_model(model, None, tmp_path / name / "adapter")
            assert (folder / "base").exists() != at_its_name
            merged = save_model(model, None, tmp_path / name / "merged", merge=True)
            openers = [(load_model, folder), (AutoModelForCausalLM.from_pretrained, merged)]
            for open_it, place in [*openers, (peft.AutoPeftModelForCausalLM.from_pretrained, folder)]:
                torch.testing.assert_close(open_it(place).eval()(IDS).logits, expected, atol=2e-5, rtol=0)
    assert "other weights" not in caplog.text


def test_repeated_layers_merge_and_a_bias_without_a_place_is_refused(tmp_path):
    base = save_model(tiny_model(), None, tmp_path / "start")
    model = randomised(adapt(load_model(base), peft_config={"layer_replication": [(0, 2), (1, 2)]}))
    for merge in (False, True):
        again = load_model(save_model(model, None, tmp_path / str(merge), merge=merge))
        torch.testing.assert_close(again(IDS).logits, model(IDS).logits)
    with pytest.warns(match="bias"), pytest.raises(ConfigError, match="cannot merge"):
        save_model(adapt(load_model(base), peft_config={"lora_bias": True}), None, tmp_path / "no", merge=True)
    assert not (tmp_path / "no").exists()


@pytest.mark.parametrize("damage", ["renamed", "lost", "reshaped"])
def test_a_model_whose_weights_do_not_load_is_refused(damage, tmp_path):
    file = save_model(tiny_model(), None, tmp_path / "model") / "model.safetensors"
    tensors = {f"_orig_mod.{name}" if damage == "renamed" else name: t.clone() for name, t in load_file(file).items()}
    if damage == "lost":
        del tensors["lm_head.weight"]
    elif damage == "reshaped":
        tensors["lm_head.weight"] = torch.zeros(3, 3)
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(ConfigError, match="other shapes" if damage == "reshaped" else "lacks"):
        load_model(file.parent)


def test_an_adapter_never_replaces_its_own_base(tmp_path):
    base = save_model(tiny_model(), None, tmp_path / "base")
    before = contents(base)
    with pytest.raises(ConfigError, match="holds the base"):
        save_model(adapt(load_model(base), adapter="ia3"), None, base)
    assert contents(base) == before


@pytest.mark.parametrize("change", ["edited", "resized", "pissa"])
def test_a_changed_base_is_saved_with_its_adapter_and_survives_a_second_save(change, tmp_path):
    model = load_model(save_model(tiny_model(), None, tmp_path / "base"))
    if change == "resized":
        model.resize_token_embeddings(400, mean_resizing=False)
    else:
        model.model.norm.weight.data[3] = 2
    model = adapt(model, peft_config={"init_lora_weights": "pissa" if change == "pissa" else False})
    folder = save_model(model, None, tmp_path / "adapter")
    save_model(load_model(folder), None, folder)
    torch.testing.assert_close(load_model(folder)(IDS).logits, model(IDS).logits)


def test_remote_code_runs_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", list(sys.path))
    folder, witness = save_model(tiny_model(), tiny_tokenizer(), tmp_path / "custom"), tmp_path / "it ran"
    (folder / "custom.py").write_text(
        "import pathlib\nfrom transformers import LlamaConfig, LlamaForCausalLM\n"
        f"pathlib.Path({str(witness)!r}).touch()\n"
        "class Config(LlamaConfig):\n    model_type = 'prefnb_custom'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config["model_type"] = "prefnb_custom"
    config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match="trust_remote_code=True"):
        load_model(folder)
    assert not witness.exists()
    assert type(load_model(folder, trust_remote_code=True)).__name__ == "Model" and witness.exists()
