"""A reward model trains as in TRL, and gives the same rewards here and in plain transformers."""

import copy

import numpy as np
import pytest
import torch
from jobs import StopAfter, assert_same, outcome, rows, save_tiny
from peft import LoraConfig, PeftModel
from preferences import flat, gap
from ranks import on_ranks
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import prefnb
from prefnb.testing import tiny_model, tiny_tokenizer

PAIRS = rows("DPO", 8)
CHATS = [
    {
        name: [{"role": "user" if name == "prompt" else "assistant", "content": text.strip()}]
        for name, text in row.items()
    }
    for row in PAIRS
]


def make(model, folder, data=PAIRS, tokenizer=None, peft_config=None, callbacks=None, **settings):
    usual = {"learning_rate": 1e-3, "max_steps": 3, "global_batch_size": 4, "logging_steps": 1, "disable_tqdm": True}
    args = prefnb.RewardConfig(folder, **usual | {"adam_epsilon": 1e-4} | settings)
    return prefnb.RewardTrainer(model, args, data, data, tokenizer, peft_config=peft_config, callbacks=callbacks)


def plain_rewards(model, tokenizer, data, together=True):
    """Each pair's two rewards, as a user of transformers would get them."""
    sides = [row["prompt"] + row[side] for row in data for side in ("chosen", "rejected")]
    is_chat = not isinstance(sides[0], str)
    texts = [tokenizer.apply_chat_template(x, tokenize=False) if is_chat else x + tokenizer.eos_token for x in sides]
    batches = [texts] if together else [[text] for text in texts]
    inputs = [tokenizer(each, padding=True, add_special_tokens=not is_chat, return_tensors="pt") for each in batches]
    with torch.no_grad():
        return torch.cat([model.eval()(**each).logits[:, 0] for each in inputs]).numpy()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), initializer_range=0.1)


@pytest.mark.parametrize(
    ("data", "settings"),
    [(CHATS, {}), ([row | {"margin": n / 4} for n, row in enumerate(PAIRS)], {"center_rewards_coefficient": 0.1})],
    ids=["chats", "margin-and-centering"],
)
def test_a_trl_script_gives_trls_losses_and_weights(base, tmp_path, data, settings):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    start, trainers = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1), []
    usual = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "train_sampling_strategy": "sequential",
    }
    usual |= {"logging_steps": 1, "bf16": False, "use_cpu": True, "save_strategy": "no", "learning_rate": 1e-3}
    for library in (trl, prefnb):
        args = library.RewardConfig(str(tmp_path / library.__name__), num_train_epochs=2, **usual, **settings)
        trainers.append(
            library.RewardTrainer(copy.deepcopy(start), args, train_dataset=datasets.Dataset.from_list(data))
        )
        trainers[-1].train()
    for name in ("loss", "accuracy", "margin", "mean_reward"):
        theirs, ours = ([row[name] for row in each.state.log_history if name in row] for each in trainers)
        assert len(ours) == 4 and ours == pytest.approx(theirs, abs=1e-4), name
    theirs, ours = (flat(each.model.parameters()) - flat(start.parameters()) for each in trainers)
    assert gap(ours, theirs) < 1e-2


@pytest.mark.parametrize("data", [PAIRS, CHATS], ids=["text", "chats"])
@pytest.mark.parametrize("pad", ["own", "the end token", None])
def test_the_saved_model_gives_the_same_rewards_alone_and_padded(base, tmp_path, data, pad):
    tokenizer = tiny_tokenizer()
    if pad != "own":
        tokenizer.pad_token = pad and tokenizer.eos_token
    trainer = make(base, tmp_path, data, tokenizer)
    trainer.train()
    trainer.save_model()
    ours = trainer.predict()[["chosen_reward", "rejected_reward"]].to_numpy().ravel()
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    saved = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert (
        tokenizer.pad_token_id == saved.pad_token_id == model.config.pad_token_id != saved.eos_token_id
        and ours.std() > 0.01
    )
    for together in (False, True):
        np.testing.assert_allclose(plain_rewards(model, saved, data, together), ours, atol=1e-5)
    for folder in ("model", "checkpoint-3"):
        np.testing.assert_allclose(prefnb.score(tmp_path / folder, data)["reward"], ours, atol=1e-5)


@pytest.mark.parametrize(
    "adapter",
    [
        {"use_peft": True},
        {"peft_config": LoraConfig(target_modules="all-linear")},
        {"adapter": "ia3"},
        {"adapter": "lora"},
    ],
    ids=["use_peft", "peft_config", "ia3", "lora"],
)
def test_the_head_trains_and_is_saved_under_an_adapter(tmp_path, adapter):
    base = save_tiny(tmp_path / "base", "qwen2")
    trainer = make(base, tmp_path / "run", **adapter)
    trainer.train()
    assert any("score" in name and weight.requires_grad for name, weight in trainer.model.named_parameters())
    ours = trainer.predict()[["chosen_reward", "rejected_reward"]].to_numpy().ravel()
    trainer.save_model(tmp_path / "adapter")
    prefnb.export(tmp_path / "run", tmp_path / "merged", merge=True)
    np.testing.assert_allclose(prefnb.score(tmp_path / "adapter", PAIRS)["reward"], ours, atol=1e-5)
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    np.testing.assert_allclose(plain_rewards(merged, tiny_tokenizer(), PAIRS), ours, atol=1e-5)
    if "adapter" not in adapter:
        plain = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
        opened = PeftModel.from_pretrained(plain, tmp_path / "adapter")
        np.testing.assert_allclose(plain_rewards(opened, tiny_tokenizer(), PAIRS), ours, atol=1e-5)


def test_someone_elses_model_that_pads_with_its_end_token_is_read_as_transformers_reads_it():
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    config = tiny_model(num_labels=1, pad_token_id=tokenizer.eos_token_id, initializer_range=0.1).config
    model, data = (
        AutoModelForSequenceClassification.from_config(config),
        [*PAIRS, PAIRS[0] | {"rejected": ""}, {"prompt": "", "chosen": "Yes", "rejected": "No"}],
    )
    scored = prefnb.score(model, data, tokenizer)
    np.testing.assert_allclose(scored["reward"], plain_rewards(model, tokenizer, data), atol=1e-5)


def test_a_ranked_list_is_its_pairs_and_embeds_its_prompt_once(base, tmp_path):
    prompt, answers = "What colour is the sky? " * 6, [" blue.", " grey.", " London, not Paris."]
    votes = [{"prompt": prompt, "chosen": answers[i], "rejected": answers[j]} for i, j in [(0, 1), (0, 2), (1, 2)]]
    ranked = make(
        base, tmp_path / "list", [{"prompt": prompt, "answers": answers, "scores": [3, 2, 1]}], eval_at_end=False
    )
    paired, seen = make(base, tmp_path / "pairs", votes, micro_batch_tokens=20, eval_at_end=False), []
    ranked.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: seen.append(ids[0].numel()))
    ranked.train(), paired.train()
    assert ranked.history["loss"].tolist() == pytest.approx(paired.history["loss"].tolist(), abs=1e-5)
    assert seen[-1] <= ranked.train_data[0].size


def test_a_long_row_is_cut_and_counted(base, tmp_path, caplog):
    trainer = make(base, tmp_path, [row | {"prompt": row["prompt"] * 9} for row in PAIRS], max_length=24)
    assert len(trainer.train_data) == trainer.train_data.report.counts["cut"] == 8
    for example in trainer.train_data:
        assert [answer[mask].tolist() for answer, mask in zip(example.answers, example.scored, strict=True)] == [
            [1],
            [1],
        ]


def test_an_evaluation_sets_the_accuracy_beside_that_of_the_longer_answer(base, tmp_path):
    trainer = make(base, tmp_path)
    metrics, table = trainer.evaluate(), trainer.predict()
    lengths = np.array([[len(tiny_tokenizer().encode(row[side])) for side in ("chosen", "rejected")] for row in PAIRS])
    assert metrics["eval_length/longer_baseline"] == np.mean([(a > b) + (a == b) / 2 for a, b in lengths])
    assert metrics["eval_accuracy_low"] < metrics["eval_accuracy"] == (table.margin > 0).mean()
    assert metrics["eval_accuracy"] < metrics["eval_accuracy_high"] and abs(metrics["eval_length/correlation"]) < 1


def test_a_bad_margin_is_refused_before_training(base, tmp_path):
    with pytest.raises(prefnb.DataError, match="margin"):
        make(base, tmp_path, [PAIRS[0] | {"margin": 1}, PAIRS[1] | {"margin": "large"}])


def stopped_and_resumed(model, folder, **settings):
    with pytest.raises(prefnb.Interrupted):
        make(model, folder, callbacks=[StopAfter(1)], **settings).train()
    trainer = make(model, folder, **settings)
    trainer.train(resume_from_checkpoint=True)
    return outcome(trainer)


def test_a_resume_and_two_ranks_give_the_unbroken_result(base, tmp_path):
    trainer = make(base, tmp_path / "whole")
    trainer.train()
    whole = outcome(trainer)
    assert_same(stopped_and_resumed(base, tmp_path / "resumed"), whole, tolerance=0)
    for strategy in ("ddp", "zero3"):
        assert_same(on_ranks(2, stopped_and_resumed, base, tmp_path / strategy, strategy=strategy)[0], whole)


def test_a_causal_model_object_gets_the_same_seeded_head_as_its_name(base, tmp_path):
    by_name = make(base, tmp_path / "a").predict()
    as_object = make(tiny_model(initializer_range=0.1), tmp_path / "b", tokenizer=tiny_tokenizer()).predict()
    assert by_name.margin.equals(as_object.margin)
    assert not by_name.margin.equals(make(base, tmp_path / "c", seed=1).predict().margin)
