"""Users' own peft configs, adapters that pass from one run to the next, and adapter files."""

import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

import prefnb
from prefnb import ConfigError
from prefnb.models.adapters import adapt, base_only, can_switch_off
from prefnb.models.loading import load_model, load_tokenizer
from prefnb.models.saving import save_model
from prefnb.testing import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = torch.tensor([[5, 6, 7, 8]])
PAIRS = [{"prompt": "The sky is", "chosen": " blue.", "rejected": " green."}] * 2
TEXTS = [{"prompt": "The grass is", "completion": " green."}] * 2
FORMATS = Path(__file__).parent / "formats/v1/adapters"


def logits(model):
    return model.eval()(input_ids=IDS, labels=IDS).logits.detach()


def trained(model):
    return [name for name, p in model.named_parameters() if p.requires_grad]


def perturbed(model):
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    return model


def saved_base(folder, kind="llama", **config):
    tiny_model(kind, **config).save_pretrained(folder / "base-model")
    tiny_tokenizer().save_pretrained(folder / "base-model")
    return folder / "base-model"


def train(job, model, folder, peft_config=None, **settings):
    usual = {"learning_rate": 1e-2, "max_steps": 2, "logging_steps": 1, "save_steps": None, "disable_tqdm": True}
    args = getattr(prefnb, f"{job}Config")(output_dir=folder, bf16=False, **usual, **settings)
    data = TEXTS if job == "SFT" else PAIRS
    trainer = getattr(prefnb, f"{job}Trainer")(model, args, data, peft_config=peft_config)
    trainer.train()
    return trainer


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
def test_a_peft_config_is_saved_reopened_and_merged(name, tmp_path):
    kind, config = CONFIGS[name]
    auto = AutoModelForSeq2SeqLM if kind in ("t5", "bart") else AutoModelForCausalLM
    base, given = saved_base(tmp_path, kind, tie_word_embeddings=True), config.to_dict()
    model = perturbed(adapt(load_model(base), peft_config=config))
    expected = logits(model)
    assert config.to_dict() == given
    assert not torch.allclose(expected[:, -4:], logits(load_model(base)), atol=1e-4)

    folder = save_model(model, None, tmp_path / "adapter")
    again = load_model(folder)
    torch.testing.assert_close(logits(again), expected)
    assert trained(again) == trained(model)
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(auto.from_pretrained(base), folder)), expected)
    if not config.is_prompt_learning:
        merged = auto.from_pretrained(save_model(model, None, tmp_path / "merged", merge=True))
        torch.testing.assert_close(logits(merged), expected, atol=2e-5, rtol=1e-5)
    if can_switch_off(model):
        with base_only(model):
            torch.testing.assert_close(logits(model), logits(load_model(base)))
    else:
        assert name in ("pissa", "lora on the head of gpt2")  # these two touch the base
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize(
    ("first", "second"), [(None, "lora"), ("lora", None), ("lora", "lora"), ("lora", "ia3"), ("bottleneck", None)]
)
@pytest.mark.parametrize("through", ["memory", "a folder"])
def test_dpo_starts_from_the_sft_model_and_its_folder_is_complete(first, second, through, tmp_path):
    sft = train("SFT", saved_base(tmp_path), tmp_path / "sft", adapter=first)
    after_sft = prefnb.score(sft.model, PAIRS)["logp"]
    if through == "a folder":
        sft.save_model()
    dpo = train("DPO", sft.model if through == "memory" else tmp_path / "sft/model", tmp_path / "dpo", adapter=second)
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
    model = adapt(model, adapter="ia3" if way == "merged by peft" else None)
    torch.testing.assert_close(logits(model), logits(theirs))
    assert len(trained(model)) == (6 if way == "merged by peft" else 10)
    save_model(perturbed(model), None, tmp_path / "ours")
    torch.testing.assert_close(logits(load_model(tmp_path / "ours")), logits(model))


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
    torch.testing.assert_close(logits(load_model(save_model(ours, None, tmp_path / "ours"))), logits(theirs))


def test_an_adapter_keeps_the_revision_of_its_base(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (tmp_path / "models--org--base/refs").mkdir(parents=True)
    for seed, revision in enumerate(["main", "early"]):
        save_model(tiny_model(seed=seed), tiny_tokenizer(), tmp_path / "models--org--base/snapshots" / (f"{seed}" * 40))
        (tmp_path / "models--org--base/refs" / revision).write_text(f"{seed}" * 40)
    model = adapt(load_model("org/base", model_revision="early"), peft_config={})
    assert torch.equal(logits(model), logits(tiny_model(seed=1)))
    folder = save_model(perturbed(model), None, tmp_path / "adapter")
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
    assert len(trained(model)) == 1


@pytest.mark.parametrize("preset", ["ia3", "bitfit", "prompt", "intrinsic"])
def test_a_regex_decides_what_trains_and_frozen_parts_are_kept(preset, tmp_path):
    base = saved_base(tmp_path)
    model = perturbed(adapt(load_model(base), adapter=preset))
    before = logits(model)
    model = adapt(model, train_regex=r"lm_head\.weight")
    assert len(trained(model)) == 1 and torch.equal(logits(model), before)
    save_model(perturbed(model), None, tmp_path / "adapter")
    torch.testing.assert_close(logits(load_model(tmp_path / "adapter")), logits(model))


def test_a_regex_alone_moves_only_its_matches_and_saves_a_whole_model(tmp_path):
    trainer = train("SFT", saved_base(tmp_path), tmp_path / "run", train_regex=r".*\.1\.mlp\.up.*", weight_decay=0.1)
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
    plain = tiny_model()
    model = adapt(plain, adapter=preset, example_losses=lambda: [plain(IDS, labels=IDS).loss])
    file = save_model(model, None, tmp_path / "adapter") / "adapter_model.safetensors"
    good = file.read_bytes()
    for fault, damage in DAMAGE.items():
        file.write_bytes(good)
        tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
        damage(tensors, max(tensors))
        save_file(tensors, file)
        with pytest.raises(ConfigError, match=fault):
            adapt(tiny_model(), adapter_file=file)
    file.write_bytes(good[:-9])
    with pytest.raises(ConfigError, match="damaged"):
        adapt(tiny_model(), adapter_file=file)
    file.write_bytes(good)
    with pytest.raises(ConfigError, match="adapter is 'ia3'"):
        adapt(tiny_model(), adapter="ia3", adapter_file=file)


def test_a_fish_file_that_lost_a_whole_tensor_is_refused(tmp_path):
    plain = tiny_model()
    model = adapt(plain, adapter="fish", example_losses=lambda: [plain(IDS, labels=IDS).loss])
    file = save_model(model, None, tmp_path / "adapter") / "adapter_model.safetensors"
    save_file({key: t.clone() for key, t in load_file(file).items() if "lm_head" not in key}, file)
    with pytest.raises(ConfigError, match="missing"):
        adapt(tiny_model(), adapter_file=file)


def test_a_bare_file_needs_the_name_of_its_adapter(tmp_path):
    model = perturbed(adapt(tiny_model(), adapter="intrinsic", seed=7))
    folder = save_model(model, None, tmp_path / "adapter")
    file = shutil.move(folder / "adapter_model.safetensors", tmp_path / "bare.safetensors")
    assert torch.equal(logits(adapt(tiny_model(), adapter="intrinsic", adapter_file=file)), logits(model))
    with pytest.raises(ConfigError, match="Set adapter"):
        adapt(tiny_model(), adapter_file=file)


def test_an_adapter_opens_by_its_name_on_the_hub_with_its_own_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    model, tokenizer = perturbed(adapt(load_model(saved_base(tmp_path)), adapter="bitfit")), tiny_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}"
    save_model(model, tokenizer, tmp_path / "models--me--tuned/snapshots" / ("a" * 40))
    (tmp_path / "models--me--tuned/refs").mkdir()
    (tmp_path / "models--me--tuned/refs/main").write_text("a" * 40)
    assert torch.equal(logits(load_model("me/tuned")), logits(model))
    assert load_tokenizer("me/tuned").chat_template == tokenizer.chat_template
    with pytest.raises(ConfigError, match="no folder me/other"):
        load_model("me/other")


def test_an_adapter_on_a_changed_base_is_refused_unless_that_base_is_named(tmp_path, caplog):
    base = saved_base(tmp_path)
    folder = save_model(adapt(load_model(base), adapter="ia3"), None, tmp_path / "adapter")
    load_model(folder)
    assert "other weights" not in caplog.text
    for settings in ({"dtype": "float16"}, {"dtype": "bfloat16"}, {"load_in_8bit": True}):  # the same, rounded
        load_model(folder, **settings)
    saved_base(tmp_path, seed=1)
    for settings in ({}, {"load_in_8bit": True}):
        with pytest.raises(ConfigError, match="has other weights now"):
            load_model(folder, **settings)
    load_model(folder, base_model=base)
    assert "other weights" in caplog.text
    shutil.rmtree(base)
    with pytest.raises(ConfigError, match="no longer there"):
        load_model(folder)


@pytest.mark.parametrize("preset", ["ia3", "lora", "bitfit", "bottleneck", "compacter", "prefix"])
def test_a_preset_that_finds_no_layer_says_so(preset):
    model = tiny_model("mamba")
    with pytest.raises(ConfigError, match="has none"):
        adapt(model, adapter=preset)
    assert all(p.requires_grad for p in model.parameters())


@pytest.mark.parametrize("preset", ["lora", "compacter", "prompt", "prefix", "intrinsic"])
def test_the_seed_alone_decides_a_new_adapter(preset):
    def made(seed, noise):
        torch.manual_seed(noise)
        return logits(perturbed(adapt(tiny_model(), adapter=preset, seed=seed)))

    assert torch.equal(made(1, noise=0), made(1, noise=5))
    assert not torch.equal(made(1, noise=0), made(2, noise=0))


def formula_model():
    """The base of the stored adapters. Its weights come from a formula, so they do not depend on any generator."""
    model = tiny_model(num_hidden_layers=1)
    for name, parameter in model.named_parameters():
        waves = torch.arange(parameter.numel(), dtype=torch.float64).mul(len(name)).sin().view_as(parameter)
        parameter.data = (waves * 64).round().float() / 256 + ("norm" in name)
    return model


@pytest.mark.parametrize("preset", ["lora", "compacter", "fish", "intrinsic"])
def test_adapters_of_format_version_1_open(preset, caplog):
    expected = json.loads((FORMATS / "logits.json").read_text())[preset]
    model = adapt(formula_model(), adapter_file=FORMATS / preset)
    assert logits(model)[0, -1, :8].tolist() == pytest.approx(expected, abs=1e-4)
    assert logits(formula_model())[0, -1, :8].tolist() != pytest.approx(expected, abs=1e-3)
    assert "other weights" not in caplog.text


def test_a_later_format_is_refused(tmp_path):
    folder = shutil.copytree(FORMATS / "fish", tmp_path / "later")
    (folder / "adapter.json").write_text('{"format_version": 2}')
    with pytest.raises(ConfigError, match="format version 2"):
        adapt(formula_model(), adapter_file=folder)
