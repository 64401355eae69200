"""Reward models are loaded, adapted and saved as sequence classifiers with one label."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification
from tuning import IDS, logits, opened_as_its_card_says, perturbed, saved_base, trained_names

import prefnb
from prefnb.models.adapters import adapt
from prefnb.models.loading import as_classifier, is_classifier
from prefnb.models.saving import save_model
from prefnb.testing import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LORA = {"peft_config": {"target_modules": "all-linear"}}
RUNS = {
    "whole": ({}, {}),
    "regex": ({}, {"train_regex": r".*\.1\.mlp\..*"}),
    "all-linear": ({}, LORA),
    "bf16": ({"dtype": "bfloat16"}, LORA),
    "4 bits": ({"load_in_4bit": True}, LORA),
    **{key: ({}, {"adapter": key}) for key in ("lora", "ia3", "bottleneck", "prefix", "prompt", "fish", "intrinsic")},
}


@pytest.mark.parametrize("name", RUNS)
def test_a_classifier_trains_its_head_and_is_saved_with_it(name, tmp_path):
    loading, choice = RUNS[name]
    sizes = {"hidden_size": 64, "head_dim": 16}  # on AVX-512, bitsandbytes wants multiples of 32 outputs
    base = saved_base(tmp_path, pad_token_id=None, **sizes)
    plain = as_classifier(prefnb.load_model(base, **loading), seed=3)
    plain.config.pad_token_id = 7
    model = perturbed(adapt(plain, example_losses=lambda: [plain(IDS).logits.sum()], **choice))
    [head] = [key for key in trained_names(model) if "score" in key]
    assert model.get_parameter(head).dtype == torch.float32 and "lora" not in head

    folder = save_model(model, tiny_tokenizer(), tmp_path / "saved")
    assert is_classifier(folder) and not is_classifier(base)
    assert not [*folder.glob("base"), *folder.glob("generation_config.json")]
    again = [prefnb.load_model(folder, **loading)]
    if name != "bf16":  # which the others would open in fp32
        again.append(opened_as_its_card_says(folder))
        if name not in ("bottleneck", "prefix", "prompt"):
            again.append(opened_as_its_card_says(prefnb.export(folder, tmp_path / "merged", merge=True)))
    for other in again:
        torch.testing.assert_close(logits(other), logits(model), atol=2e-2 if name == "4 bits" else 1e-5, rtol=0)
        assert other.config.pad_token_id == 7


def test_a_classifier_with_two_labels_is_refused(tmp_path):
    model = AutoModelForSequenceClassification.from_config(tiny_model().config)
    model.save_pretrained(tmp_path)
    for source in (model, tmp_path):
        with pytest.raises(prefnb.ConfigError, match="one label"):
            prefnb.load_model(source)
