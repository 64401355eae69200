"""The settings that load a model: its dtype, its quantisation and its LoRA."""

import json
import math
from pathlib import Path

import peft
import pytest
import torch
from jobs import make, save_tiny
from safetensors.torch import save_file
from transformers import AttentionInterface, AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from tuning import logits, trainer_of

import prefnb
from prefnb import ConfigError
from prefnb.models.presets import PRESETS
from prefnb.testing import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::UserWarning:bitsandbytes")

BITS = {
    4: BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    8: BitsAndBytesConfig(load_in_8bit=True),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Wide enough for bitsandbytes to repack its matrices, and with biases, which it casts."""
    return save_tiny(tmp_path_factory.mktemp("base"), "qwen2", hidden_size=64, initializer_range=0.1)


def dtypes(model, trains):
    return {weight.dtype for weight in model.parameters() if weight.requires_grad == trains}


@pytest.mark.parametrize("preset", PRESETS)
def test_only_what_trains_is_fp32(preset, base, tmp_path):
    trainer = make("SFT", base, tmp_path, adapter=preset, bf16=True, max_steps=1, train_rows=3)
    assert dtypes(trainer.model, False) == {torch.bfloat16} and dtypes(trainer.model, True) == {torch.float32}
    if preset not in ("prompt", "prefix"):
        plain = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
        torch.testing.assert_close(logits(trainer.model), logits(plain), atol=0, rtol=0)
    trainer.train()
    assert len(trainer.generate(["The sky is"], max_new_tokens=2)) == 1
    trainer.save_model()
    assert torch.equal(logits(prefnb.load_model(tmp_path)), logits(trainer.model))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize(
    "settings", [{"adapter": "lora"}, {"train_regex": r".*(embed_tokens|wte|shared|\.1\..*)\.weight"}]
)
def test_the_frozen_weights_of_an_object_stay_as_they_are(kind, settings, tmp_path):
    model = tiny_model(kind).bfloat16()
    weights = {weight: weight.detach().clone() for weight in model.parameters()}
    trainer = make("SFT", model, tmp_path, bf16=False, max_steps=1, **settings)
    trainer.train()
    frozen = [weight for weight in weights if not weight.requires_grad]
    assert frozen and all(weight.dtype == torch.bfloat16 and weight.equal(weights[weight]) for weight in frozen)
    assert dtypes(trainer.model, True) == {torch.float32}


def test_fp32_copies_of_the_embedding_and_the_head_run_in_a_bf16_model(base, tmp_path):
    config = {"modules_to_save": ["embed_tokens", "lm_head"]}
    trainer = trainer_of(base, tmp_path, peft_config=config, dtype="bfloat16", max_steps=1)
    assert torch.equal(logits(trainer.model), logits(prefnb.load_model(base, dtype="bfloat16")))
    trainer.train()
    assert torch.equal(logits(prefnb.load_model(tmp_path)), logits(trainer.model))


def test_a_name_that_trains_whole_is_not_rounded(base, tmp_path):
    ours = make("SFT", base, tmp_path, bf16=True).model
    torch.testing.assert_close(
        ours.state_dict(), AutoModelForCausalLM.from_pretrained(base).state_dict(), atol=0, rtol=0
    )


@pytest.mark.parametrize(
    "settings",
    [{"use_peft": True, "dtype": "bfloat16"}, {"dtype": "bfloat16"}, {"use_peft": True, "load_in_4bit": True}],
)
def test_a_named_reference_is_rounded_as_the_policy_is(settings, base, tmp_path):
    trainer = make("DPO", base, tmp_path, ref_model=base, **settings)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_use_peft_is_trls_lora(base, tmp_path):
    trl = pytest.importorskip("trl")
    theirs = peft.get_peft_model(prefnb.load_model(base), trl.get_peft_config(trl.ModelConfig(use_peft=True)))
    ours = make("SFT", base, tmp_path, use_peft=True).model
    for name in ("r", "lora_alpha", "lora_dropout", "target_modules", "modules_to_save"):
        assert getattr(ours.active_peft_config, name) == getattr(theirs.active_peft_config, name)
    everywhere = make("SFT", base, tmp_path, use_peft=True, lora_r=2, lora_target_modules="all-linear").model
    assert [len(w) for name, w in everywhere.named_parameters() if "lora_A" in name] == [2] * 14


def test_model_init_kwargs_reach_the_model_and_the_record(base, tmp_path):
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    kwargs = {
        "dtype": torch.bfloat16,
        "attn_implementation": "eager",
        "quantization_config": quantization,
        "device_map": "cpu",
    }
    trainer = make("SFT", base, tmp_path, use_peft=True, max_steps=1, model_init_kwargs=kwargs)
    trainer.train()
    assert trainer.model.config._attn_implementation == "eager"
    assert dtypes(trainer.model, False) == {torch.bfloat16, torch.uint8}
    recorded = json.loads((tmp_path / "config.json").read_text())
    assert recorded["dtype"] == "bfloat16" and recorded["model_init_kwargs"]["quantization_config"]["load_in_4bit"]


@pytest.mark.parametrize("bits", BITS)
def test_a_quantised_gradient_is_that_of_a_plain_backward_pass(bits, base, tmp_path, caplog):
    settings = {f"load_in_{bits}bit": True, "optim": "sgd", "learning_rate": 1.0, "weight_decay": 0.0}
    trainer = make("SFT", base, tmp_path, adapter="lora", max_steps=1, train_rows=3, max_grad_norm=None, **settings)
    plain = AutoModelForCausalLM.from_pretrained(base, quantization_config=BITS[bits])
    plain = peft.get_peft_model(plain, trainer.model.active_peft_config).train()
    before = {name: w.detach().clone() for name, w in trainer.model.named_parameters() if w.requires_grad}
    for name, weight in before.items():
        plain.get_parameter(name).data.copy_(weight)
    total = sum(len(row.answers[0]) for row in trainer.train_data)
    for row in trainer.train_data:
        ids = torch.tensor([[*row.prompt, *row.answers[0]]]).long()
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(row.prompt), -100)
        (plain(input_ids=ids, labels=labels).loss * len(row.answers[0]) / total).backward()

    trainer.evaluate()
    trainer.generate(["The sky is"], max_new_tokens=2)
    trainer.train()
    for name, weight in before.items():
        torch.testing.assert_close(
            weight - trainer.model.get_parameter(name), plain.get_parameter(name).grad, atol=1e-4, rtol=1e-3
        )
    assert "over a prefix tree" in caplog.text

    trainer.save_model()
    assert torch.equal(logits(prefnb.load_model(tmp_path)), logits(trainer.model))


def test_a_model_that_comes_quantised_trains_after_it_has_generated(base, tmp_path):
    AutoModelForCausalLM.from_pretrained(base, quantization_config=BITS[4]).save_pretrained(tmp_path / "stored")
    prefnb.load_model(tmp_path / "stored", load_in_4bit=True)
    with pytest.raises(ConfigError, match="already quantised"):
        prefnb.load_model(tmp_path / "stored", load_in_8bit=True)
    norms = []
    for used in (False, True):
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "stored")
        if used:
            logits(model)
        trainer = make("SFT", model, tmp_path / f"run-{used}", use_peft=True, max_steps=1)
        trainer.train()
        norms.append(trainer.history["grad_norm"][0])
    assert norms[1] == pytest.approx(norms[0], rel=0.02)


def test_the_scales_are_part_of_a_quantised_model(base, tmp_path):
    one, other = (make("SFT", base, tmp_path, use_peft=True, load_in_4bit=True) for _ in range(2))
    other.model.get_base_model().model.layers[0].mlp.up_proj.weight.quant_state.absmax *= 2
    one.train()
    with pytest.raises(ConfigError, match="frozen weights"):
        other.train(resume_from_checkpoint=True)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_trains_on_4_bits_or_is_refused(preset, base, tmp_path):
    if preset in ("bitfit", "intrinsic", "fish"):
        with pytest.raises(ConfigError, match=f"The {preset} adapter"):
            make("SFT", base, tmp_path, adapter=preset, load_in_4bit=True)
        return
    trainer = make(
        "SFT", base, tmp_path, adapter=preset, load_in_4bit=True, dtype="bfloat16", max_steps=1, learning_rate=0.05
    )
    before = logits(trainer.model)
    trainer.train()
    trainer.save_model()
    assert trainer.history["grad_norm"][0] > 0
    assert torch.equal(logits(prefnb.load_model(tmp_path)), logits(trainer.model))
    assert not torch.equal(logits(trainer.model), before)


REFUSED = {
    "only through an adapter": {"load_in_4bit": True},
    "train_regex": {"load_in_8bit": True, "adapter": "lora", "train_regex": ".*up_proj.*"},
    "their biases": {"load_in_4bit": True, "peft_config": {"bias": "all"}},
    "strategy": {"load_in_4bit": True, "use_peft": True, "strategy": "zero3"},
    "use_peft and peft_config": {"use_peft": True, "peft_config": {}},
    "and use_peft": {"use_peft": True, "adapter": "ia3"},
    "is a folder": {"model_revision": "v2"},
    "HF_TOKEN": {"model_init_kwargs": {"token": "abc"}},
    "no_such": {"model_init_kwargs": {"no_such": 1}},
    "AdaLoRA": {"peft_config": peft.AdaLoraConfig(total_step=4)},
    "eva": {"peft_config": {"init_lora_weights": "eva"}},
    "Activated LoRA": {"peft_config": {"alora_invocation_tokens": [5]}, "gradient_checkpointing": True},
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_act_is_refused(words, base, tmp_path):
    with pytest.raises(ConfigError, match=words):
        make("SFT", base, tmp_path, **REFUSED[words])


def test_an_object_is_neither_cast_nor_gathered(base, tmp_path):
    for name, value in [("dtype", "bfloat16"), ("load_in_4bit", True)]:
        with pytest.raises(ConfigError, match=f"{name}=.*already loaded"):
            make("SFT", tiny_model(), tmp_path, use_peft=True, **{name: value})
    places = {"model": "cpu", "lm_head": "disk"}
    offloaded = AutoModelForCausalLM.from_pretrained(base, device_map=places, offload_folder=tmp_path / "offload")
    with pytest.raises(ConfigError, match="strategy"):
        make("SFT", offloaded, tmp_path)


@pytest.mark.parametrize(("job", "acts"), [("SFT", True), ("DPO", False)])
def test_lora_dropout_acts_unless_there_is_a_reference(job, acts, base, tmp_path, caplog):
    results = []
    for rate in (0.0, 0.5):
        trainer = make(job, base, tmp_path / str(rate), use_peft=True, lora_dropout=rate, max_steps=2)
        trainer.train()
        results.append(logits(trainer.model))
    assert torch.equal(*results) != acts and ("dropout is off" in caplog.text) != acts


def test_a_model_with_flash_attention_trains_on_the_tree(tmp_path, monkeypatch, caplog):
    def only_half(module, query, *args, **kwargs):
        assert query.dtype == torch.bfloat16 or torch.is_autocast_enabled("cpu")
        return sdpa_attention_forward(module, query, *args, **kwargs)

    monkeypatch.setitem(AttentionInterface._global_mapping, "flash_attention_2", only_half)
    models = tiny_model(), tiny_model()
    for model in models:
        model.config._attn_implementation = "flash_attention_2"
    with pytest.raises(ConfigError, match="only in half precision"):
        make("SFT", models[0], tmp_path, bf16=False)
    trainer = make("SFT", models[1], tmp_path, bf16=True, max_steps=1)
    trainer.train()
    assert len(trainer.generate(["The sky is"], max_new_tokens=2)) == 1
    assert trainer.history["grad_norm"][0] > 0 and "over a prefix tree" in caplog.text


def stored_in_fp8():
    """A Llama whose matrices are FP8 with one scale to a block, and the same weights in fp32."""
    plain = tiny_model()
    tensors = dict(plain.state_dict())
    for name, weight in plain.named_parameters():
        if name.endswith("proj.weight"):
            tensors[name] = (weight.detach() * 64).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full([size // 16 for size in weight.shape], 1 / 64)
            weight.data = tensors[name].float() / 64
    return plain, tensors, {"quant_method": "fp8", "weight_block_size": [16, 16], "activation_scheme": "dynamic"}


def stored_in_mxfp4():
    """A gpt-oss whose experts are MXFP4, and the same weights in fp32."""
    plain, levels = tiny_model("gpt_oss"), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    tensors, generator = dict(plain.state_dict()), torch.Generator().manual_seed(0)
    for name, weight in plain.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            codes = torch.randint(16, weight.mT.shape, generator=generator)  # a sign and a level
            pairs = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8).unflatten(-1, (-1, 16))
            tensors[f"{name}_blocks"] = pairs
            tensors[f"{name}_scales"] = torch.full(pairs.shape[:-1], 127 - 6, dtype=torch.uint8)
            weight.data = (torch.cat([levels, -levels])[codes] / 2**6).mT.contiguous()
            del tensors[name]
    return plain, tensors, {"quant_method": "mxfp4"}


@pytest.mark.parametrize("stored", [stored_in_fp8, stored_in_mxfp4])
def test_weights_without_a_backward_pass_are_expanded_trained_and_merged(stored, tmp_path):
    plain, tensors, quantization = stored()
    base = Path(save_tiny(tmp_path / "base", plain.config.model_type))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, base / "model.safetensors")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps({**config, "quantization_config": quantization}))

    trainer = trainer_of(base, tmp_path / "run", use_peft=True)
    torch.testing.assert_close(logits(trainer.model), logits(plain))
    trainer.train()
    assert not (tmp_path / "run/checkpoint-2/base").exists()
    merged = AutoModelForCausalLM.from_pretrained(prefnb.export(tmp_path / "run", tmp_path / "out", merge=True))
    torch.testing.assert_close(logits(merged), logits(trainer.model))
