"""The way out: checkpoints as models, export, and that what is saved is what was trained."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from huggingface_hub import ModelCard
from jobs import save_tiny
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GenerationConfig
from tuning import IDS, ROWS, logits, opened_as_its_card_says, trained

import prefnb
from prefnb import ConfigError
from prefnb.testing import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::UserWarning:bitsandbytes")

RELEASED_RUN = Path(__file__).parent / "formats/v1/run"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("models") / "first-base", hidden_size=64, tie_word_embeddings=True)


class KeepLogits(prefnb.Callback):
    def __init__(self):
        self.at = {}

    def on_save(self, run, folder):
        self.at[run.step] = logits(run.trainer.model)
        run.trainer.model.train()


RUNS = {
    "whole": {},
    "regex": {"train_regex": r".*\.1\.mlp\..*"},
    "lora": {"adapter": "lora"},
    "lora in bf16": {"adapter": "lora", "bf16": True},
    "4 bits": {"use_peft": True, "load_in_4bit": True},
    "prefix": {"adapter": "prefix"},
    "fish": {"adapter": "fish"},
    "intrinsic": {"adapter": "intrinsic"},
    "half an adapter": {"adapter": "lora", "train_regex": r".*(lora_B.*|lm_head\.weight)"},
    "pissa": {"peft_config": {"init_lora_weights": "pissa_niter_2"}},
}


@pytest.mark.parametrize(("name", "by_name"), [*((name, True) for name in RUNS), ("regex", False), ("lora", False)])
def test_every_checkpoint_opens_as_a_model(name, by_name, base, tmp_path):
    keep = KeepLogits()
    trained(base if by_name else tiny_model(), tmp_path / "run", save_steps=1, callbacks=[keep], **RUNS[name])
    assert (tmp_path / "run/checkpoint-2/base").exists() == (name == "pissa" or not by_name)
    first = shutil.move(tmp_path / "run/checkpoint-1", tmp_path / "moved")
    assert torch.equal(logits(prefnb.load_model(first)), keep.at[1]) and not torch.equal(keep.at[1], keep.at[2])
    assert torch.equal(logits(prefnb.load_model(tmp_path / "run")), keep.at[2])

    out = prefnb.export(first, tmp_path / "out")
    shutil.rmtree(first)
    torch.testing.assert_close(logits(prefnb.load_model(out)), keep.at[1], atol=1e-5, rtol=0)


@pytest.mark.parametrize("adapter", [None, "lora"])
def test_a_checkpoint_is_scored_and_trained_on(adapter, base, tmp_path):
    sft = trained(base, tmp_path / "sft", adapter=adapter)
    checkpoint, pairs = tmp_path / "sft/checkpoint-2", ROWS["DPO"]
    assert prefnb.score(checkpoint, pairs).equals(prefnb.score(sft.model, pairs))
    dpo = trained(str(checkpoint), tmp_path / "dpo", "DPO", use_peft=adapter is None)
    dpo.save_model()
    shutil.rmtree(checkpoint)
    assert torch.equal(logits(prefnb.load_model(tmp_path / "dpo")), logits(dpo.model))

    weights = next(tmp_path.glob("dpo/checkpoint-2/weights-*"))
    weights.write_bytes(weights.read_bytes()[:-1] + b"!")
    with pytest.raises(ConfigError, match="has changed"):
        prefnb.load_model(weights.parent)


def test_a_checkpoint_of_format_1_opens_on_its_base(tmp_path):
    checkpoint = RELEASED_RUN / "checkpoint-2"
    with pytest.raises(ConfigError, match="base_model"):
        prefnb.load_model(checkpoint)
    model = prefnb.load_model(checkpoint, base_model=RELEASED_RUN / "base")
    for name, weight in load_file(checkpoint / "weights-00000.safetensors").items():
        assert torch.equal(model.get_parameter(name), weight)
    out = prefnb.export(checkpoint, tmp_path / "out", merge=True, base_model=RELEASED_RUN / "base")
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(out)), logits(model))


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_run_merges_into_a_plain_model_and_reopens_quantised(bits, base, tmp_path):
    trainer = trained(base, tmp_path / "run", adapter="lora", **{f"load_in_{bits}bit": True})
    merged = AutoModelForCausalLM.from_pretrained(prefnb.export(tmp_path / "run", tmp_path / "out", merge=True))
    assert {type(weight) for weight in merged.parameters()} == {torch.nn.Parameter}
    torch.testing.assert_close(logits(merged), logits(trainer.model), atol=1e-5, rtol=0)
    adapter = opened_as_its_card_says(prefnb.export(tmp_path / "run", tmp_path / "adapter"))
    with torch.no_grad():  # in training mode, in which bitsandbytes takes no short cut on a CPU
        torch.testing.assert_close(adapter.train()(input_ids=IDS).logits, logits(trainer.model), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("settings", "asked", "saved"),
    [
        ({}, None, torch.bfloat16),
        ({}, "float32", torch.float32),
        ({"use_peft": True}, None, torch.bfloat16),
        ({"use_peft": True, "learning_rate": 1e-6}, None, torch.float32),
        ({"use_peft": True, "learning_rate": 1e-6}, "bfloat16", torch.bfloat16),
    ],
)
def test_a_bf16_run_is_saved_in_bf16_if_its_tuning_survives(settings, asked, saved, base, tmp_path, caplog):
    trainer = trained(base, tmp_path / "run", bf16=True, **settings)
    out = prefnb.export(tmp_path / "run", tmp_path / "out", merge=True, dtype=asked)
    trainer.save_model(merge=True)
    for folder in [out] if asked else [out, tmp_path / "run/model"]:
        assert {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()} == {saved}
        assert AutoModelForCausalLM.from_pretrained(folder).dtype == saved
    assert ("survives rounding" in caplog.text) == ("learning_rate" in settings)


@pytest.mark.parametrize("through", ["memory", "a folder", "a checkpoint"])
def test_the_card_goes_back_to_the_first_base_and_has_no_path(through, base, tmp_path):
    sft = trained(base, tmp_path / "sft", adapter="lora")
    if through == "a folder":
        sft.save_model()
    start = sft.model if through == "memory" else str(tmp_path / "sft")
    trained(start, tmp_path / "dpo", "DPO", max_steps=1, cache_dir=str(tmp_path / "cache"))
    out = prefnb.export(tmp_path / "dpo", tmp_path / "out", merge=True)
    history = json.loads((out / "prefnb.json").read_text())["history"]
    assert [(stage["trainer"], stage["steps"]) for stage in history["stages"]] == [("SFTTrainer", 2), ("DPOTrainer", 1)]
    assert "# `first-base`" in ModelCard.load(out / "README.md").text
    assert not [file for file in out.iterdir() if str(tmp_path.parent).encode() in file.read_bytes()]


def test_a_tuned_base_model_answers_in_its_chat_format_and_stops(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.eos_token = "<|pad|>"  # a base model's end of text, which is not the end of a turn
    chat = [{"role": "user", "content": "What colour is the sky?"}, {"role": "assistant", "content": "It is blue."}]
    args = prefnb.SFTConfig(output_dir=tmp_path / "run", max_steps=40, learning_rate=2e-2, disable_tqdm=True)
    prefnb.SFTTrainer(tiny_model(eos_token_id=0), args, [{"messages": chat}], None, tokenizer).train()
    model = AutoModelForCausalLM.from_pretrained(prefnb.export(tmp_path / "run", tmp_path / "out"))
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=16)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "It is blue.<|im_end|>"


def test_export_speaks_of_vllm_and_keeps_off_its_source(base, tmp_path, caplog):
    trained(base, tmp_path / "plain", use_peft=True)
    prefnb.export(tmp_path / "plain", tmp_path / "one")
    assert "vLLM" not in caplog.text
    trained(base, tmp_path / "preset", adapter="lora").save_model()
    prefnb.export(tmp_path / "preset", tmp_path / "two")
    assert "modules_to_save" in caplog.text
    for target in ("preset", "preset/model", "preset/checkpoint-2"):
        with pytest.raises(ConfigError, match="a folder of its own"):
            prefnb.export(tmp_path / "preset", tmp_path / target)


@pytest.mark.parametrize("use_peft", [False, True])
def test_the_stop_tokens_and_the_tokenizers_own_file_are_exported(use_peft, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.eos_token = "<|pad|>"
    tokenizer.save_pretrained(tmp_path / "base")
    tiny_model(eos_token_id=0).save_pretrained(tmp_path / "base")
    (tmp_path / "base/tokenizer.model").write_bytes(b"pieces")
    trained(str(tmp_path / "base"), tmp_path / "run", use_peft=use_peft)
    out = prefnb.export(tmp_path / "run", tmp_path / "out")
    assert GenerationConfig.from_pretrained(out).eos_token_id == [0, 1]
    assert prefnb.load_model(out).generation_config.eos_token_id == [0, 1]
    assert (out / "tokenizer.model").read_bytes() == b"pieces"


def test_a_bf16_lora_run_of_format_1_opens_and_resumes_on_fp32_weights(tmp_path):
    checkpoint = shutil.copytree(RELEASED_RUN.with_name("lora_run") / "checkpoint-2", tmp_path / "checkpoint-2")
    model = prefnb.load_model(checkpoint, base_model=RELEASED_RUN / "base")
    assert model.active_peft_config.lora_alpha == 6
    for name, weight in load_file(checkpoint / "weights-00000.safetensors").items():
        assert torch.equal(model.get_parameter(name), weight)

    rows = [{"prompt": "The sky is", "completion": " blue."}, {"prompt": "The grass is", "completion": " green."}]
    args = prefnb.SFTConfig(output_dir=tmp_path, max_steps=4, learning_rate=0.01, logging_steps=1, bf16=True)
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["v_proj"], modules_to_save=["norm"])
    trainer = prefnb.SFTTrainer(str(RELEASED_RUN / "base"), args, rows, peft_config=config)
    assert trainer.model.lm_head.weight.dtype == torch.bfloat16
    trainer.train(resume_from_checkpoint=True)
    assert trainer.model.lm_head.weight.dtype == torch.float32
    assert list(trainer.history["loss"]) == pytest.approx([5.92666, 5.92576, 5.92477, 5.92387], abs=3e-4)
