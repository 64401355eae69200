"""Trainers on one short row, for tests of what is loaded, adapted and saved."""

import functools
from pathlib import Path

import torch
from jobs import save_tiny

import prefnb
from prefnb.testing import tiny_tokenizer

ROWS = {
    "SFT": [{"prompt": "The grass is", "completion": " green."}],
    "DPO": [{"prompt": "The sky is", "chosen": " blue.", "rejected": " green."}],
}
_tokenizer = functools.cache(tiny_tokenizer)
IDS = torch.tensor([[5, 60, *tiny_tokenizer().encode("The sky is")]])


@torch.no_grad()
def logits(model):
    decoder = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=IDS, **decoder).logits


def trained_names(model):
    return [name for name, weight in model.named_parameters() if weight.requires_grad]


def perturbed(model):
    """`model`, with every weight that trains moved at random."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn(weight.shape, generator=generator)
    return model


def saved_base(folder, kind="llama", **config):
    return Path(save_tiny(folder / "start", kind, **config))


def trainer_of(model, folder, job="SFT", *, peft_config=None, tokenizer=None, callbacks=None, **settings):
    """A trainer that writes to `folder`. A model in memory gets the tiny tokenizer."""
    usual = {"learning_rate": 1e-2, "max_steps": 2, "logging_steps": 1, "disable_tqdm": True, "bf16": False}
    args = getattr(prefnb, f"{job}Config")(output_dir=folder, **usual | settings)
    if tokenizer is None and isinstance(model, torch.nn.Module):
        tokenizer = _tokenizer(encoder_decoder=model.config.is_encoder_decoder)
    return getattr(prefnb, f"{job}Trainer")(model, args, ROWS[job], ROWS[job], tokenizer, None, peft_config, callbacks)


def trained(model, folder, job="SFT", **settings):
    trainer = trainer_of(model, folder, job, **settings)
    trainer.train()
    return trainer


def as_if_trained(model, folder, **settings):
    """A trainer whose weights have moved without the cost of a run."""
    trainer = trainer_of(model, folder, **settings)
    perturbed(trainer.model)
    return trainer


def saved(trainer, folder, **options):
    trainer.save_model(folder, **options)
    return folder


def opened_as_its_card_says(folder):
    """The model that the code in the folder's README.md gives."""
    names = {"folder": str(folder)}
    exec((folder / "README.md").read_text().split("```python\n")[1].split("```")[0], names)
    return names["model"]
