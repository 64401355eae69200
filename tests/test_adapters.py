"""Users' own peft configs, adapters that pass from one run to the next, and adapter files."""

import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
from jobs import save_tiny
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM
from tuning import IDS, ROWS, as_if_trained, logits, perturbed, saved, saved_base, trained, trained_names, trainer_of

import prefnb
from prefnb import ConfigError, load_model
from prefnb.testing import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

FORMATS = Path(__file__).parent / "formats/v1/adapters"
QV = ["q_proj", "v_proj"]
CONFIGS = {
    "lora on a tied head": ("llama", peft.LoraConfig(target_modules=[*QV, "lm_head"])),
    "lora on a tied embedding": ("llama", peft.LoraConfig(target_modules=["embed_tokens"])),
    "lora on both": ("llama", peft.LoraConfig(target_modules=["embed_tokens", "lm_head"])),
    "a copy of the head": ("llama", peft.LoraConfig(target_modules=QV, modules_to_save=["lm_head"])),
    "lora on the head of t5": ("t5", peft.LoraConfig(target_modules=["q", "lm_head"])),
    "lora on the embedding of t5": ("t5", peft.LoraConfig(target_modules=["encoder.embed_tokens"])),
    "lora on the head of bart": ("bart", peft.LoraConfig(target_modules=["lm_head"])),
    "lora on the head of gpt2": ("gpt2", peft.LoraConfig(target_modules=["c_attn", "lm_head"], bias="all")),
    "a copy of the head of bart": ("bart", peft.LoraConfig(target_modules=QV, modules_to_save=["lm_head"])),
    "dora": ("llama", peft.LoraConfig(target_modules="all-linear", use_dora=True)),
    "pissa": ("llama", peft.LoraConfig(target_modules=QV, init_lora_weights="pissa")),
    "tokens": ("llama", peft.LoraConfig(target_modules=QV, trainable_token_indices=[5, 6])),
    "loha": ("llama", peft.LoHaConfig(target_modules=QV)),
    "vera": ("llama", peft.VeraConfig(r=4, target_modules=QV)),
    "p-tuning": ("llama", peft.PromptEncoderConfig(num_virtual_tokens=3, encoder_hidden_size=8)),
    "plain prefix": ("llama", peft.PrefixTuningConfig(num_virtual_tokens=3)),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_peft_config_is_trained_saved_reopened_and_merged(name, tmp_path):
    kind, config = CONFIGS[name]
    auto = AutoModelForSeq2SeqLM if kind in ("t5", "bart") else AutoModelForCausalLM
    base, given = saved_base(tmp_path, kind, tie_word_embeddings=True), config.to_dict()
    trainer = trained(base, tmp_path / "run", "DPO", peft_config=config, learning_rate=0.05)
    expected = logits(trainer.model)
    assert config.to_dict() == given
    assert not torch.allclose(expected[:, -IDS.shape[1] :], logits(load_model(base)), atol=1e-4)

    metrics = trainer.evaluate()
    reference = metrics["eval_logps/chosen"] - metrics["eval_rewards/chosen"] / trainer.args.beta
    assert reference == pytest.approx(prefnb.score(base, ROWS["DPO"])["logp"][0], abs=1e-3)

    folder = saved(trainer, tmp_path / "adapter")
    again = load_model(folder)
    torch.testing.assert_close(logits(again), expected)
    assert trained_names(again) == trained_names(trainer.model)
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(auto.from_pretrained(base), folder)), expected)
    if not config.is_prompt_learning:
        merged = auto.from_pretrained(saved(trainer, tmp_path / "merged", merge=True))
        torch.testing.assert_close(logits(merged), expected, atol=2e-5, rtol=1e-5)
    assert torch.equal(logits(trainer.model), expected)


@pytest.mark.parametrize(
    ("kind", "settings", "layers"),
    [
        ("glm4", {}, {"q_proj", "v_proj"}),
        ("mixtral", {}, {"q_proj", "v_proj"}),
        ("qwen3_moe", {"lora_target_modules": ["q_proj", "down_proj"], "lora_dropout": 0.0}, {"q_proj", "experts"}),
    ],
)
def test_use_peft_finds_its_layers_in_recent_models(kind, settings, layers, tmp_path, caplog):
    base = saved_base(tmp_path, kind)
    trainer = trained(base, tmp_path / "run", use_peft=True, **settings)
    assert {name.partition(".lora_")[0].rpartition(".")[2] for name in trained_names(trainer.model)} == layers
    merged = saved(trainer, tmp_path / "merged", merge=True)
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(merged)), logits(trainer.model))
    assert load_file(merged / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    assert "no layer is called" not in caplog.text


def test_a_misspelt_target_is_reported(tmp_path, caplog):
    trainer_of(tiny_model(), tmp_path, use_peft=True, lora_target_modules=["q_proj", "v_prj"])
    assert "no layer is called v_prj" in caplog.text


@pytest.mark.parametrize(
    ("first", "second"), [(None, "lora"), ("lora", None), ("lora", "lora"), ("lora", "ia3"), ("bottleneck", None)]
)
@pytest.mark.parametrize("through", ["memory", "a folder"])
def test_dpo_starts_from_the_sft_model_and_its_folder_is_complete(first, second, through, tmp_path):
    sft = trained(saved_base(tmp_path), tmp_path / "sft", adapter=first)
    after_sft = prefnb.score(sft.model, ROWS["DPO"])["logp"]
    if through == "a folder":
        sft.save_model()
    dpo = trained(sft.model if through == "memory" else tmp_path / "sft/model", tmp_path / "dpo", "DPO", adapter=second)
    assert dpo.history["loss"][0] == pytest.approx(math.log(2), abs=1e-5)
    assert dpo.history["logps/chosen"][0] == pytest.approx(after_sft[0], abs=1e-4)
    assert dpo.history["loss"][1] < math.log(2)

    dpo.save_model()
    base_exists_nowhere = second == "ia3" or (first is None and through == "memory")
    assert (tmp_path / "dpo/model/base").exists() == base_exists_nowhere
    shutil.move(tmp_path / "dpo/model", tmp_path / "moved")
    torch.testing.assert_close(logits(load_model(tmp_path / "moved")), logits(dpo.model))


@pytest.mark.parametrize("way", ["peft", "transformers", "folder", "merged by peft"])
def test_an_adapter_that_peft_saved_can_be_trained(way, tmp_path):
    base, folder = saved_base(tmp_path), tmp_path / "theirs"
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=[*QV, "lm_head"], init_lora_weights=False)
    theirs = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    theirs.save_pretrained(folder)
    model = {
        "peft": lambda: peft.PeftModel.from_pretrained(load_model(base), folder, adapter_name="mine"),
        "transformers": lambda: AutoModelForCausalLM.from_pretrained(folder),
        "folder": lambda: load_model(folder),
        "merged by peft": lambda: load_model(folder).merge_and_unload(),
    }[way]()
    trainer = trainer_of(model, tmp_path / "run", adapter="ia3" if way == "merged by peft" else None)
    torch.testing.assert_close(logits(trainer.model), logits(theirs))
    assert len(trained_names(trainer.model)) == (6 if way == "merged by peft" else 10)
    expected = logits(perturbed(trainer.model))
    torch.testing.assert_close(logits(load_model(saved(trainer, tmp_path / "ours"))), expected)


@pytest.mark.parametrize("added", [0, 4])
@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, {"save_embedding_layers": True}),
        ({"target_modules": ["embed_tokens", "lm_head"]}, {}),
        ({}, {"safe_serialization": False}),
        ({"trainable_token_indices": [382, 383]}, {}),
    ],
)
def test_a_folder_opens_as_peft_opens_it(config, options, added, tmp_path):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(saved_base(tmp_path)), tiny_tokenizer()
    if added:
        tokenizer.add_tokens([f"<new{n}>" for n in range(model.config.vocab_size - len(tokenizer) + added)])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    theirs = perturbed(peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **config)))
    theirs.save_pretrained(tmp_path / "theirs", **options)
    tokenizer.save_pretrained(tmp_path / "theirs")
    ours = load_model(tmp_path / "theirs")
    torch.testing.assert_close(logits(ours), logits(theirs))
    exported = prefnb.export(tmp_path / "theirs", tmp_path / "ours")
    torch.testing.assert_close(logits(load_model(exported)), logits(theirs))


def test_an_adapter_keeps_the_revision_of_its_base(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (tmp_path / "models--org--base/refs").mkdir(parents=True)
    for seed, revision in enumerate(["main", "early"]):
        save_tiny(tmp_path / "models--org--base/snapshots" / (f"{seed}" * 40), seed=seed)
        (tmp_path / "models--org--base/snapshots" / (f"{seed}" * 40) / "tokenizer.model").write_text(revision)
        (tmp_path / "models--org--base/refs" / revision).write_text(f"{seed}" * 40)
    trainer = trainer_of("org/base", tmp_path / "run", model_revision="early", use_peft=True)
    assert torch.equal(logits(trainer.model), logits(tiny_model(seed=1)))
    model, folder = perturbed(trainer.model), saved(trainer, tmp_path / "adapter")
    assert (folder / "tokenizer.model").read_text() == "early"
    (folder / "adapter.json").unlink()  # as peft writes it
    for again in (load_model(folder), peft.AutoPeftModelForCausalLM.from_pretrained(folder)):
        assert torch.equal(logits(again), logits(model))


@pytest.mark.parametrize("kind", [peft.PrefixTuningConfig, peft.PromptEncoderConfig])
def test_vectors_that_peft_saved_without_their_network_can_be_trained(kind, tmp_path):
    options = {"prefix_projection": True} if kind is peft.PrefixTuningConfig else {}
    config = kind(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8, **options)
    theirs = peft.get_peft_model(load_model(saved_base(tmp_path)), config)
    theirs.save_pretrained(tmp_path / "theirs")
    model = load_model(tmp_path / "theirs")
    torch.testing.assert_close(logits(model), logits(theirs))
    assert len(trained_names(model)) == 1


@pytest.mark.parametrize("preset", ["ia3", "bitfit", "prompt", "intrinsic"])
def test_a_regex_decides_what_trains_and_frozen_parts_are_kept(preset, tmp_path):
    model = as_if_trained(saved_base(tmp_path), tmp_path / "first", adapter=preset).model
    before = logits(model)
    trainer = trainer_of(model, tmp_path / "second", train_regex=r"lm_head\.weight")
    assert len(trained_names(trainer.model)) == 1 and torch.equal(logits(trainer.model), before)
    expected = logits(perturbed(trainer.model))
    torch.testing.assert_close(logits(load_model(saved(trainer, tmp_path / "adapter"))), expected)


def test_a_regex_alone_moves_only_its_matches_and_saves_a_whole_model(tmp_path):
    trainer = trained(saved_base(tmp_path), tmp_path / "run", train_regex=r".*\.1\.mlp\.up.*", weight_decay=0.1)
    trainer.save_model()
    after = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").state_dict()
    moved = [name for name, before in tiny_model().state_dict().items() if not torch.equal(before, after[name])]
    assert moved == ["model.layers.1.mlp.up_proj.weight"]


DAMAGE = {
    "missing": lambda tensors, key: tensors.pop(key),
    "unknown": lambda tensors, key: tensors.update(stranger=torch.zeros(1)),
    "another shape": lambda tensors, key: tensors.update({key: torch.zeros(1, 1, 1)}),
    "not finite": lambda tensors, key: tensors[key].fill_(math.nan),
    "no tensors": lambda tensors, key: tensors.clear(),
}


@pytest.mark.parametrize("preset", ["lora", "prefix", "bitfit", "fish"])
def test_a_file_that_does_not_fit_is_refused(preset, tmp_path):
    folder = saved(trainer_of(tiny_model(), tmp_path / "run", adapter=preset), tmp_path / "adapter")
    file = folder / "adapter_model.safetensors"
    good = file.read_bytes()
    for fault, damage in DAMAGE.items():
        file.write_bytes(good)
        tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
        damage(tensors, max(tensors))
        save_file(tensors, file)
        with pytest.raises(ConfigError, match=fault):
            load_model(folder)
    file.write_bytes(good[:-9])
    with pytest.raises(ConfigError, match="damaged"):
        load_model(folder)
    file.write_bytes(good)
    with pytest.raises(ConfigError, match="adapter is 'ia3'"):
        trainer_of(tiny_model(), tmp_path / "other", adapter="ia3", adapter_file=file)
    if preset == "fish":  # whose mask would look whole without one of its layers
        save_file({key: t.clone() for key, t in load_file(file).items() if "lm_head" not in key}, file)
        with pytest.raises(ConfigError, match="missing"):
            load_model(folder)


def test_a_bare_file_needs_the_name_of_its_adapter(tmp_path):
    trainer = as_if_trained(tiny_model(), tmp_path / "run", adapter="intrinsic", seed=7)
    file = shutil.move(saved(trainer, tmp_path / "adapter") / "adapter_model.safetensors", tmp_path / "x.safetensors")
    again = trainer_of(tiny_model(), tmp_path / "other", adapter="intrinsic", adapter_file=file)
    assert torch.equal(logits(again.model), logits(trainer.model))
    with pytest.raises(ConfigError, match="Set adapter"):
        trainer_of(tiny_model(), tmp_path / "other", adapter_file=file)


def test_an_adapter_opens_by_its_name_on_the_hub_with_its_own_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template += "{# changed #}"
    trainer = as_if_trained(saved_base(tmp_path), tmp_path / "run", adapter="bitfit", tokenizer=tokenizer)
    trainer.save_model(tmp_path / "models--me--tuned/snapshots" / ("a" * 40))
    (tmp_path / "models--me--tuned/refs").mkdir()
    (tmp_path / "models--me--tuned/refs/main").write_text("a" * 40)
    again = trainer_of("me/tuned", tmp_path / "other")
    assert torch.equal(logits(again.model), logits(trainer.model))
    assert again.processing_class.chat_template == tokenizer.chat_template
    with pytest.raises(ConfigError, match="no folder me/other"):
        load_model("me/other")


def test_an_adapter_on_a_changed_base_is_refused_unless_that_base_is_named(tmp_path, caplog):
    base = saved_base(tmp_path)
    folder = saved(trainer_of(base, tmp_path / "run", adapter="ia3"), tmp_path / "adapter")
    for settings in ({}, {"dtype": "float16"}, {"dtype": "bfloat16"}, {"load_in_8bit": True}):  # the same, rounded
        load_model(folder, **settings)
    assert "other weights" not in caplog.text
    saved_base(tmp_path, seed=1)
    for settings in ({}, {"load_in_8bit": True}, {"dtype": "float16"}):
        with pytest.raises(ConfigError, match="has other weights now"):
            load_model(folder, **settings)
    load_model(folder, base_model=base)
    assert "other weights" in caplog.text
    shutil.rmtree(base)
    with pytest.raises(ConfigError, match="no longer there"):
        load_model(folder)


@pytest.mark.parametrize("preset", ["ia3", "lora", "bitfit", "bottleneck", "compacter", "prefix"])
def test_a_preset_that_finds_no_layer_says_so(preset, tmp_path):
    model = tiny_model("mamba")
    with pytest.raises(ConfigError, match="has none"):
        trainer_of(model, tmp_path, adapter=preset)
    assert all(p.requires_grad for p in model.parameters())


@pytest.mark.parametrize("preset", ["lora", "compacter", "prompt", "prefix", "intrinsic"])
def test_the_seed_alone_decides_a_new_adapter(preset, tmp_path):
    def made(seed, noise):
        torch.manual_seed(noise)
        return logits(as_if_trained(tiny_model(), tmp_path, adapter=preset, seed=seed).model)

    first = made(1, noise=0)
    assert torch.equal(first, made(1, noise=5)) and not torch.equal(first, made(2, noise=0))


def formula_model():
    """The base of the stored adapters. Its weights come from a formula, so they do not depend on any generator."""
    model = tiny_model(num_hidden_layers=1)
    for name, parameter in model.named_parameters():
        waves = torch.arange(parameter.numel(), dtype=torch.float64).mul(len(name)).sin().view_as(parameter)
        parameter.data = (waves * 64).round().float() / 256 + ("norm" in name)
    return model


@pytest.mark.parametrize("preset", ["lora", "compacter", "fish", "intrinsic"])
def test_adapters_of_format_version_1_open(preset, tmp_path, caplog):
    def last_logits(model):
        return model.eval()(input_ids=torch.tensor([[5, 6, 7, 8]])).logits[0, -1, :8].tolist()

    expected = json.loads((FORMATS / "logits.json").read_text())[preset]
    model = trainer_of(formula_model(), tmp_path, adapter_file=FORMATS / preset).model
    assert last_logits(model) == pytest.approx(expected, abs=1e-4)
    assert last_logits(formula_model()) != pytest.approx(expected, abs=1e-3)
    assert "other weights" not in caplog.text


def test_a_later_format_is_refused(tmp_path):
    folder = shutil.copytree(FORMATS / "fish", tmp_path / "later")
    (folder / "adapter.json").write_text('{"format_version": 2}')
    with pytest.raises(ConfigError, match="format version 2"):
        trainer_of(formula_model(), tmp_path / "run", adapter_file=folder)
