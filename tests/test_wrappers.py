"""Checkpoints that wrap a language model with a vision tower, and tokens that the user has added."""

import re

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from tuning import logits, opened_as_its_card_says, trained, trained_names

import prefnb
from prefnb.testing import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TEXT = {"vocab_size": 384, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 8}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2}
EYES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
EYES |= {"image_size": 28, "patch_size": 14}
QWEN_EYES = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
WRAPPERS = {
    "gemma3": (TEXT, EYES),
    "mistral3": (TEXT | {"model_type": "mistral"}, EYES | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_vl": (
        TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
        QWEN_EYES | {"deepstack_visual_indexes": [0]},
    ),
    "qwen3_5": (
        TEXT | {"layer_types": ["full_attention"], "partial_rotary_factor": 1.0},
        QWEN_EYES,
    ),
}


def saved_wrapper(kind, folder):
    text, vision = WRAPPERS[kind]
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 28}')
    return str(folder)


SETTINGS = {
    "whole": {},
    "use_peft": {"use_peft": True},
    "all-linear": {"use_peft": True, "lora_target_modules": "all-linear"},
    **{preset: {"adapter": preset} for preset in ("lora", "ia3", "layernorm", "fish", "intrinsic")},
}
RUNS = [(kind, name) for kind in WRAPPERS for name in SETTINGS if kind == "gemma3" or name in ("whole", "use_peft")]


@pytest.mark.parametrize(("kind", "name"), RUNS)
def test_a_wrapper_trains_on_text_and_is_saved_whole(kind, name, tmp_path, caplog):
    base = saved_wrapper(kind, tmp_path / "base")
    trainer = trained(base, tmp_path / "run", max_steps=1, **SETTINGS[name])
    assert all(re.search("language_model|lm_head|intrinsic", key) for key in trained_names(trainer.model))

    trainer.save_model(tmp_path / "whole", merge=True)
    before, after = (AutoModelForImageTextToText.from_pretrained(place) for place in (base, tmp_path / "whole"))
    torch.testing.assert_close(logits(after), logits(trainer.model), atol=1e-5, rtol=0)
    for key, weight in before.named_parameters():
        assert "language_model" in key or "lm_head" in key or torch.equal(weight, after.get_parameter(key))
    assert (tmp_path / "whole/preprocessor_config.json").read_text() == '{"size": 28}'
    assert torch.equal(logits(prefnb.load_model(tmp_path / "run/checkpoint-1")), logits(trainer.model))
    if name != "whole":
        trainer.save_model()
        assert not (tmp_path / "run/model/base").exists()
        assert torch.equal(logits(opened_as_its_card_says(tmp_path / "run/model")), logits(trainer.model))
    assert "left out" not in caplog.text


@pytest.mark.parametrize("preset", ["bitfit", "bottleneck", "compacter", "prompt", "prefix"])
def test_a_preset_that_does_not_merge_trains_on_a_wrapper(preset, tmp_path):
    trainer = trained(saved_wrapper("gemma3", tmp_path / "base"), tmp_path / "run", adapter=preset, max_steps=1)
    assert not any("vision" in name or "projector" in name for name in trained_names(trainer.model))
    assert trainer.history["grad_norm"][0] > 0
    assert torch.equal(logits(prefnb.load_model(tmp_path / "run")), logits(trainer.model))


def test_an_adapter_of_the_text_half_opens_on_that_half(tmp_path):
    text_half = AutoModelForCausalLM.from_pretrained(saved_wrapper("qwen3_5", tmp_path / "base"))
    theirs = peft.get_peft_model(text_half, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    theirs.save_pretrained(tmp_path / "adapter")
    assert torch.equal(logits(prefnb.load_model(tmp_path / "adapter")), logits(theirs))


@pytest.mark.parametrize(("tied", "dtype"), [(False, torch.bfloat16), (True, torch.float32)])
def test_added_tokens_train_under_lora_and_are_saved(tied, dtype, tmp_path):
    tokenizer = tiny_tokenizer()
    tiny_model(vocab_size=len(tokenizer), tie_word_embeddings=tied).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=dtype)
    tokenizer.add_tokens(["<act>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    before = [end.weight.detach().clone() for end in (model.get_input_embeddings(), model.lm_head)]

    args = prefnb.SFTConfig(
        output_dir=tmp_path / "run", use_peft=True, max_steps=1, learning_rate=0.1, disable_tqdm=True
    )
    trainer = prefnb.SFTTrainer(model, args, [{"prompt": "Go", "completion": " <act> now"}], None, tokenizer)
    trainer.train()
    trainer.save_model()
    assert torch.equal(logits(prefnb.load_model(tmp_path / "run")), logits(trainer.model))
    merged = AutoModelForCausalLM.from_pretrained(prefnb.export(tmp_path / "run", tmp_path / "out", merge=True))
    for old, end in zip(before, (merged.get_input_embeddings(), merged.lm_head), strict=True):
        assert (end.weight != old).any(1).nonzero().flatten().tolist() == [len(tokenizer) - 1]
