"""The trainers of the objectives, on tiny models: how a step is cut changes nothing, and what is reported is exact."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from preferences import LABELLED, PAIRS, flat, gap, make_trainer, one_step, policy, reference, tokenizer
from torch.nn.functional import logsigmoid

from prefnb import ConfigError
from prefnb.losses.mixing import LOSSES
from prefnb.testing import tiny_model

RANKED = [
    {"prompt": "The sky is", "answers": [" blue.", " green.", " not blue.", " London"], "scores": [3, 1, 1, 0]},
    {"prompt": "What is two and two?", "answers": [" Go away.", " It is four.", " Maybe"], "scores": [0, 2, 1]},
    {"prompt": "The capital of France is", "answers": [" Paris.", " not Paris, London."], "scores": [1, 0]},
]
COMPLETIONS = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]


def above_the_median(pairs):
    return -logsigmoid(pairs.margin - pairs.margin.median().detach())


def per_token(pairs):
    gains = (pairs.chosen.token_logps - pairs.chosen.ref_token_logps).tanh().sum(dim=1)
    return -logsigmoid(gains - pairs.rejected.log_ratio)


def logp(model, prompt, answer):
    start, ids = len(tokenizer().encode(prompt)), [*tokenizer().encode(prompt + answer), tokenizer().eos_token_id]
    labels = torch.tensor([[-100] * start + ids[start:]])
    return -model(torch.tensor([ids]), labels=labels).loss.item() * (len(ids) - start)


@pytest.mark.parametrize(
    "settings",
    [
        *({"loss_type": name} for name in [*LOSSES, above_the_median, per_token] if name != "exo_pair"),
        {"loss_type": "exo_pair", "label_smoothing": 0.1},
        {"loss_type": ["sigmoid", "sft"], "use_weighting": True, "ld_alpha": 0.5, "sft_weight": 0.2},
        {"job": "kto", "rows": LABELLED},
        {"job": "sft", "rows": COMPLETIONS},
    ],
    ids=lambda settings: str(settings.get("job") or getattr(settings["loss_type"], "__name__", settings["loss_type"])),
)
def test_one_micro_batch_and_many_give_the_same_update(tmp_path, settings):
    """At 14 tokens the lists are split among micro-batches too."""
    alone = settings.get("job") == "sft" or settings.get("loss_type") in ("orpo", "simpo", "cpo")
    settings = {"rows": RANKED, "ref_model": None if alone else reference(), **settings}
    (whole, one), (cut, many) = (one_step(tmp_path / str(n), micro_batch_tokens=n, **settings) for n in (1000, 14))
    assert gap(many, one) < 2e-5
    for name in whole:
        if name.startswith(("loss", "rewards", "logps", "length", "kl")):
            assert cut[name] == pytest.approx(whole[name], rel=1e-4, abs=1e-5), name


@dataclass
class Shifted:
    by: float

    def __call__(self, pairs):
        return -logsigmoid(pairs.margin - self.by)


def test_a_run_is_not_resumed_under_an_edited_loss_of_the_same_name(tmp_path):
    for _ in range(2):
        make_trainer(tmp_path, loss_type=Shifted(1), max_steps=1, save_steps=1).train(resume_from_checkpoint=True)
    with pytest.raises(ConfigError, match="Shifted"):
        make_trainer(tmp_path, loss_type=Shifted(2), max_steps=1, save_steps=1).train(resume_from_checkpoint=True)


def test_predict_and_evaluate_agree_with_plain_forward_passes(tmp_path):
    trainer = make_trainer(tmp_path, eval_rows=PAIRS, ref_model=reference(), beta=0.3, global_batch_size=2)
    table, metrics = trainer.predict(), trainer.evaluate()
    for side in ("chosen", "rejected"):
        ours, base = (np.array([logp(m, row["prompt"], row[side]) for row in PAIRS]) for m in (policy(), reference()))
        assert table[side].tolist() == [row[side] for row in PAIRS]
        assert table[f"{side}_logp"].tolist() == pytest.approx(ours, abs=1e-4)
        assert table[f"{side}_reward"].tolist() == pytest.approx(0.3 * (ours - base), abs=1e-4)
        assert metrics[f"eval_rewards/{side}"] == pytest.approx(0.3 * (ours - base).mean(), abs=1e-4)
    assert metrics["eval_rewards/accuracies"] == (table.margin > 0).mean()
    assert metrics["eval_loss"] == pytest.approx(np.logaddexp(0, -table.margin).mean())


@pytest.mark.parametrize(("job", "rows"), [("dpo", RANKED), ("kto", LABELLED), ("sft", COMPLETIONS)])
def test_a_logged_row_is_exact_over_its_rows_whatever_the_batch_size(tmp_path, job, rows):
    settings = {"job": job, "ref_model": None if job == "sft" else reference(), "learning_rate": 0, "logging_steps": 9}
    trainer = make_trainer(tmp_path, rows, eval_rows=rows, global_batch_size=2, num_train_epochs=1, **settings)
    trainer.train()
    logged, whole = trainer.history.iloc[0], trainer.evaluate()
    for name in whole.keys() - ({"eval_loss", "eval_kl"} if job == "kto" else set()):  # the KL is clamped per step
        assert logged[name.removeprefix("eval_")] == pytest.approx(whole[name], rel=1e-4, abs=1e-5), name


@pytest.mark.parametrize("loss_type", ["orpo", "simpo", "cpo"])
def test_a_loss_without_a_reference_runs_none_and_takes_none(tmp_path, loss_type):
    model, passes = policy(), []
    trainer = make_trainer(tmp_path, model=model, loss_type=loss_type, max_steps=2, cache_dir=tmp_path / "cache")
    model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    trainer.train()
    assert all(passes[-2:]) and not list((tmp_path / "cache").glob("reference*/*"))
    with pytest.raises(ConfigError, match="ref_model"):
        make_trainer(tmp_path, loss_type=loss_type, ref_model=reference())


def test_grouped_votes_cost_one_prompt_and_each_answer_once(tmp_path):
    prompt, answers = "What colour is the sky? " * 5, ["Yes", "No", "Maybe", "Go away."]
    votes = [{"prompt": prompt, "chosen": a, "rejected": b} for i, a in enumerate(answers) for b in answers[i + 1 :]]
    model, seen = policy(), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, out: seen.append(ids[0].numel()))
    grouped, one = one_step(tmp_path / "a", votes, model=model, group_by_prompt=True, global_batch_size=1)
    apart, other = one_step(tmp_path / "b", votes, global_batch_size=6)
    assert gap(one, other) < 1e-5 and (grouped["consumed_samples"], apart["consumed_samples"]) == (1, 6)
    assert seen[-1] <= len(tokenizer().encode(prompt)) + sum(len(tokenizer().encode(a)) + 1 for a in answers)


def test_falling_chosen_answers_are_mentioned_once_and_the_remedy_works(tmp_path, caplog):
    rows = [{"prompt": f"{n}. The sky is", "chosen": " blue.", "rejected": " blue. Yes"} for n in range(4)]
    settings = {"loss_type": "apo_down", "learning_rate": 3e-3, "max_steps": 12}
    make_trainer(tmp_path / "falls", rows, **settings).train()
    make_trainer(tmp_path / "held", rows, sft_weight=1.0, **settings).train()
    assert caplog.text.count("sft_weight") == 1


def test_kto_partners_are_strangers_and_fit_max_length(tmp_path):
    trainer = make_trainer(tmp_path, PAIRS, job="kto", max_length=10)  # pairs, so every prompt comes twice
    examples = list(trainer.train_data)
    assert len(examples) == 10
    for example in examples:
        own = [other.answers[0].tolist() for other in examples if other.row == example.row]
        assert example.answers[1].tolist() not in own and len(example.prompt) + len(example.answers[1]) <= 10


def test_kto_with_one_label_per_step(tmp_path):
    settings = {"global_batch_size": 1, "num_train_epochs": 1, "learning_rate": 1e-3, "undesirable_weight": 1.5}
    trainer = make_trainer(tmp_path, LABELLED, job="kto", **settings)
    trainer.train()
    history = trainer.history
    assert history["loss"][0] == pytest.approx(0.5) and history["loss"].notna().all()
    assert history["rewards/chosen"].notna().tolist() == [row["label"] for row in LABELLED]
    assert trainer.predict(LABELLED).label.tolist() == [row["label"] for row in LABELLED]


CHAT = [
    {"role": "user", "content": "What colour is the sky?"},
    {"role": "assistant", "content": "The sky is blue."},
    {"role": "user", "content": "Thank you."},
    {"role": "assistant", "content": "I am glad to help."},
]


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (COMPLETIONS, {}),
        (COMPLETIONS, {"completion_only_loss": False}),
        (COMPLETIONS, {"packed_sequence_size": 32}),
        ([{"messages": CHAT}, {"messages": CHAT[:2]}], {}),
    ],
    ids=["answers", "everything", "packed", "chat"],
)
def test_sft_equals_transformers_own_loss_on_the_same_tokens(tmp_path, rows, settings):
    row, gradient = one_step(tmp_path / "run", rows, job="sft", micro_batch_tokens=20, **settings)
    ids, labels = [], []
    for example in make_trainer(tmp_path, rows, job="sft", **settings).train_data:
        ids.append(torch.tensor([*example.prompt, *example.answers[0]]).long())
        labels.append(
            ids[-1].masked_fill(~torch.tensor([False] * len(example.prompt) + example.scored[0].tolist()), -100)
        )
    pad, model = torch.nn.utils.rnn.pad_sequence, policy()
    loss = model(pad(ids, batch_first=True), labels=pad(labels, batch_first=True, padding_value=-100)).loss
    assert row["loss"] == pytest.approx(loss.item(), rel=1e-6)
    assert row["perplexity"] == pytest.approx(math.exp(loss.item()), rel=1e-5)
    assert gap(gradient, flat(torch.autograd.grad(loss, list(model.parameters())))) < 1e-5


def test_token_accuracy_counts_the_chosen_answers_tokens(tmp_path):
    tuned = make_trainer(tmp_path / "sft", COMPLETIONS, job="sft", learning_rate=1e-2, max_steps=3)
    tuned.train()
    hits = []
    for example in tuned.train_data:
        ids = torch.tensor([*example.prompt, *example.answers[0]]).long()
        hits += (tuned.model(ids[None]).logits[0, :-1].argmax(-1) == ids[1:])[len(example.prompt) - 1 :].tolist()
    assert 0 < np.mean(hits) < 1
    assert tuned.evaluate(COMPLETIONS)["eval_mean_token_accuracy"] == pytest.approx(np.mean(hits))
    metrics = make_trainer(tmp_path / "dpo", model=tuned.model, eval_rows=PAIRS).evaluate()
    assert metrics["eval_mean_token_accuracy"] == pytest.approx(np.mean(hits))
    assert metrics["eval_loss"] == pytest.approx(math.log(2)) and metrics["eval_rewards/accuracies"] == 0


@pytest.mark.parametrize(("job", "rows"), [("dpo", RANKED), ("kto", LABELLED), ("sft", COMPLETIONS)])
def test_an_encoder_decoder_learns_under_each_job(tmp_path, job, rows):
    trainer = make_trainer(tmp_path, rows, job=job, model=tiny_model("t5"), learning_rate=1e-3, max_steps=3)
    with pytest.raises(ConfigError, match="nothing to predict"):
        trainer.predict()
    trainer.train()
    assert trainer.history["loss"].is_monotonic_decreasing and trainer.history["loss"].is_unique
    assert set(trainer.predict(rows).row) == set(range(len(rows)))


def test_sft_on_wide_tied_layers_gives_the_gradient_of_transformers_over_several_micro_batches(tmp_path):
    def wide():
        return tiny_model(hidden_size=256, intermediate_size=512, tie_word_embeddings=True)

    ids = torch.randint(3, 374, (3, 90), generator=torch.Generator().manual_seed(0))
    rows, model = [{"input_ids": row} for row in ids.tolist()], wide()
    _, gradient = one_step(tmp_path, rows, job="sft", model=wide(), micro_batch_tokens=100)
    assert gap(gradient, flat(torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters())))) < 1e-4
