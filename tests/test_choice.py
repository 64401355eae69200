"""ChoiceTrainer: T-Few's numbers, a plain computation on both kinds of model, and what a user does with it."""

import csv
import json
import math
import statistics
import subprocess
import sys

import pandas as pd
import pytest
import torch

from prefnb import ChoiceConfig, ChoiceTrainer, DataError, DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from prefnb.callbacks.events import Callback
from prefnb.errors import Interrupted
from prefnb.testing import tiny_model, tiny_tokenizer

KINDS = ["t5", "llama"]
ROWS = [
    {"prompt": "The sky is", "choices": [" green", " blue"], "label": 1},
    {"prompt": "What is two and two?", "choices": [" It is four.", " Paris", " No"], "label": " It is four."},
    {"prompt": "Is the grass green?", "choices": [" No", " Yes"], "label": True},
    {"prompt": "The capital of France is", "choices": [" London", " blue", " four", " Paris, not London"], "label": 3},
]
LABELS = [1, 0, 1, 3]
REVIEWS = [{"text": f"Day {n} was {'good' if n % 3 else 'bad'}.", "label": int(n % 3 > 0), "idx": 0} for n in range(7)]


@pytest.fixture
def make(tmp_path):
    def trainer(kind="t5", train=None, judged=None, callbacks=None, name="run", **settings):
        args = ChoiceConfig(output_dir=tmp_path / name, disable_tqdm=True, bf16=False, **settings)
        tokenizer = tiny_tokenizer(encoder_decoder=kind == "t5")
        return ChoiceTrainer(tiny_model(kind), args, train, judged, tokenizer, callbacks=callbacks)

    return trainer


def test_flan_t5_gives_the_numbers_of_t_few(tmp_path):
    """From the paper's code without dropout, its unlikelihood term corrected for padding."""
    rows = [
        (
            "The kettle had been on for ten minutes. What was the water like?",
            ["frozen solid", "hot", "full of small green fish"],
            1,
        ),
        ("Which of these is a musical instrument?", ["a violin", "a wheelbarrow", "the Atlantic Ocean"], 0),
        (
            "Review: the plot dragged and I left before the end. The review is",
            ["positive", "neither good nor bad", "negative"],
            2,
        ),
    ]
    rows = [dict(zip(("prompt", "choices", "label"), row, strict=True)) for row in rows]
    cases = [
        (1, 0.74974, [1, 0, 1], [4.18812, 1.96346, 4.0421], [5.21296, 2.82897, 2.86102]),
        (0, 0.01604, [1, 0, 2], [8.37623, 7.85385, 8.0842], [20.73919, 16.97381, 11.13829]),
    ]
    for length_norm, mc_loss, prediction, gold, rival in cases:
        settings = {"max_steps": 1, "save_steps": None, "adapter": "ia3", "bf16": False, "disable_tqdm": True}
        args = ChoiceConfig(output_dir=tmp_path / str(length_norm), length_norm=length_norm, **settings)
        trainer = ChoiceTrainer("google/flan-t5-small", args, rows)
        table = trainer.predict(rows)
        assert table.prediction.tolist() == prediction
        assert [*table.score_gt, *table.score_cand] == pytest.approx(gold + rival, abs=1e-4)
        trainer.train()
        logged = trainer.history.iloc[0][["lm_loss", "mc_loss", "unlikely_loss", "loss"]].tolist()
        assert logged == pytest.approx([3.03928, mc_loss, 0.48224, 3.03928 + mc_loss + 0.48224], abs=1e-4)


def plain_nll(model, tokenizer, prompt, choice):
    if model.config.is_encoder_decoder:
        ids, target = torch.tensor([tokenizer.encode(prompt)]), torch.tensor(tokenizer.encode(choice))
        logits = model(input_ids=ids, labels=target[None]).logits[0]
    else:
        ids = torch.tensor([*tokenizer.encode(prompt + choice), tokenizer.eos_token_id])
        start = len(tokenizer.encode(prompt))
        logits, target = model(ids[None]).logits[0, start - 1 : -1], ids[start:]
    return torch.nn.functional.cross_entropy(logits, target, reduction="none")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("micro_batch_tokens", [4, 1024])
def test_a_step_is_the_plain_computation(make, kind, micro_batch_tokens):
    weights = {"mc_weight": 0.7, "unlikely_weight": 2.0, "length_norm": 0.5}
    plain_sgd = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 1e9, "max_steps": 1}
    trainer = make(kind, ROWS, micro_batch_tokens=micro_batch_tokens, **weights, **plain_sgd)
    model, gold, wrong, mc = tiny_model(kind), [], [], []
    for row, label in zip(ROWS, LABELS, strict=True):
        nlls = [plain_nll(model, trainer.processing_class, row["prompt"], choice) for choice in row["choices"]]
        mc.append(-torch.stack([-nll.sum() / len(nll) ** 0.5 for nll in nlls]).log_softmax(0)[label])
        gold.append(nlls.pop(label))
        wrong += nlls
    unlikely = -(1 - (-torch.cat(wrong)).exp() + 0.01).log().mean()
    loss = torch.cat(gold).mean() + 0.7 * torch.stack(mc).mean() + 2.0 * unlikely
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()

    trainer.train()
    assert trainer.history.loss[0] == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())


@pytest.mark.parametrize("kind", KINDS)
def test_without_weights_it_is_sequence_to_sequence_training(make, kind):
    pairs = [{"prompt": row["prompt"], "completion": row["choices"][at]} for row, at in zip(ROWS, LABELS, strict=True)]
    plain = {"mc_weight": 0, "unlikely_weight": 0, "max_steps": 2, "logging_steps": 1, "learning_rate": 1e-2}
    with_choices, without = make(kind, ROWS, ROWS, **plain), make(kind, pairs, pairs, name="pairs", **plain)
    with_choices.train()
    without.train()
    torch.testing.assert_close(with_choices.model.state_dict(), without.model.state_dict())
    assert with_choices.evaluate()["eval_loss"] == pytest.approx(without.evaluate()["eval_loss"])
    assert "eval_accuracy" in with_choices.evaluate() and "eval_accuracy" not in without.evaluate()
    with pytest.raises(DataError, match="set mc_weight and unlikely_weight to 0"):
        make(kind, pairs)


class Interrupt(Callback):
    def on_step_begin(self, run):
        if run.step == 3:
            raise KeyboardInterrupt


def test_a_resumed_run_draws_the_same_rows_and_templates(make):
    settings = {"template": "sentiment", "num_shot": 5, "global_batch_size": 2, "max_steps": 7, "adapter": "ia3"}
    unbroken = make(train=REVIEWS, name="unbroken", learning_rate=0.1, **settings)
    unbroken.train()
    with pytest.raises(Interrupted):
        make(train=REVIEWS, callbacks=[Interrupt()], learning_rate=0.1, **settings).train()
    resumed = make(train=REVIEWS, learning_rate=0.1, **settings)
    resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=0, rtol=0)

    data = resumed.train_data
    seen = [data.wordings[example.row] for step in resumed.batches.ahead(7) for example in step]
    assert len({each.row for each in seen}) == 5 and len({each.template for each in seen}) == 3
    assert make(train=REVIEWS, seed=1, **settings).train_data.fingerprint != data.fingerprint


@pytest.mark.parametrize("kind", KINDS)
def test_evaluation_covers_every_row_in_every_template(make, kind):
    trainer = make(kind, judged=REVIEWS, template="sentiment")
    metrics, table = trainer.evaluate(), trainer.predict()
    assert metrics == make(kind, judged=REVIEWS, template="sentiment", seed=5, name="other").evaluate()
    assert table["index"].tolist() == [n for n in range(7) for _ in range(3)]  # although all have one idx
    right = (table.prediction == table.label).astype(float)
    assert metrics["eval_accuracy"] == pytest.approx(right.mean())
    assert metrics["eval_accuracy/pleased"] == pytest.approx(right[table.template == "pleased"].mean())
    assert metrics["eval_score_cand"] == pytest.approx(table.score_cand.mean())

    line, space = table.iloc[0], " " * (kind == "llama")
    nlls = [
        plain_nll(trainer.model, trainer.processing_class, line.prompt, space + c) for c in ("negative", "positive")
    ]
    assert line.scores == pytest.approx([nll.mean().item() for nll in nlls], rel=1e-5)
    assert len(make(kind, judged=REVIEWS, template="sentiment", max_eval_samples=2).predict()) == 6


def test_predictions_of_unlabelled_rows_open_as_text(make, tmp_path):
    rows = [{"prompt": "=1+1", "choices": ["@a", "-b", "+c"]}, ROWS[0]]
    table = make().predict(rows, csv_file=tmp_path / "new" / "out.csv")
    assert table.label.isna().tolist() == table.score_gt.isna().tolist() == [True, False]
    with open(tmp_path / "new" / "out.csv", encoding="utf-8-sig", newline="") as file:
        first, second = csv.DictReader(file)
    assert first["prompt"] == "'=1+1" and first["prediction_text"] in ("'@a", "'-b", "'+c")
    assert (first["label"], second["label"], json.loads(first["scores"])) == ("", "1", table.scores[0])
    with pytest.raises(DataError, match="Only `predict`"):
        make().evaluate(rows)


def test_a_spreadsheet_with_its_own_column_names(make, tmp_path):
    path = tmp_path / "reviews.csv"
    path.write_text("Review Body,Mood\n007 ||| {{ 7 * 7 }},Positive\nDull.,0\nFine.,TRUE\nOdd.,meh\n")
    settings = {"template": "sentiment/tone", "columns": {"text": "Review Body", "label": "Mood"}}
    with pytest.raises(DataError, match=r"reviews.csv, line 5, template 'tone': field 'label' is 'meh'"):
        make(judged=path, **settings)
    table = make(judged=path, on_bad_row="skip", **settings).predict()
    assert table.label.tolist() == [1, 0, 1] and table.prompt[0].startswith("007 ||| {{ 7 * 7 }}\n")


@pytest.mark.parametrize("text", ["{{ text.__class__.__mro__ }}", "{{ lipsum.__globals__ }}", "{% include 'other' %}"])
def test_templates_run_in_the_sandbox(make, text):
    with pytest.raises(DataError, match=r"unsafe|no loader"):
        make(judged=REVIEWS, template=text, answer_choices=["no", "yes"])


def test_a_chat_model_can_be_asked_as_one(make):
    trainer = make("llama", judged=REVIEWS[:1], template="sentiment/tone", use_chat_template=True)
    example, decode = trainer.eval_data[0], trainer.processing_class.decode
    assert decode(example.prompt).endswith("positive?<|im_end|>\n<|im_start|>assistant\n")
    assert decode(example.answers[1]).startswith("positive<|im_end|>")


@pytest.mark.parametrize("kind", KINDS)
def test_77_classes_in_little_memory(make, kind):
    rows = [{"prompt": "The sky is", "choices": [f" {n}" for n in range(77)], "label": 76}, ROWS[0]]
    roomy, tight = (make(kind, rows, max_steps=1, name=str(n), micro_batch_tokens=n) for n in (4096, 64))
    roomy.train()
    tight.train()
    names = ["loss", "mc_loss", "grad_norm"]
    assert tight.history.loc[0, names].tolist() == pytest.approx(roomy.history.loc[0, names].tolist(), rel=1e-5)


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_sft_and_dpo_run_on_encoder_decoders(tmp_path, kind):
    tokenizer = tiny_tokenizer(encoder_decoder=True)
    pairs = [
        {"prompt": "The sky is", "chosen": "blue", "rejected": "not green"},
        {"prompt": "What is two and two?", "chosen": "It is four.", "rejected": "No"},
    ]
    settings = {"max_steps": 4, "logging_steps": 1, "learning_rate": 3e-3, "disable_tqdm": True, "bf16": False}
    facts = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in pairs]
    sft = SFTTrainer(tiny_model(kind), SFTConfig(output_dir=tmp_path / "sft", **settings), facts, None, tokenizer)
    dpo = DPOTrainer(tiny_model(kind), DPOConfig(output_dir=tmp_path / "dpo", **settings), pairs, None, tokenizer)
    nll = torch.cat([plain_nll(tiny_model(kind), tokenizer, pair["prompt"], pair["chosen"]) for pair in pairs])
    for trainer, first in [(sft, nll.mean().item()), (dpo, math.log(2))]:
        trainer.train()
        assert trainer.history.loss[0] == pytest.approx(first, rel=1e-5) and trainer.history.loss[3] < 0.99 * first


def test_the_recipe_with_several_seeds_and_no_evaluation_file(tmp_path):
    tiny_model("t5").save_pretrained(tmp_path / "t5")
    tiny_tokenizer(encoder_decoder=True).save_pretrained(tmp_path / "t5")
    (tmp_path / "days.jsonl").write_text("\n".join(map(json.dumps, REVIEWS)))
    (tmp_path / "new.csv").write_text("text\nToday was fine.\n")
    parameters = {"model": "t5", "train_data": "days.jsonl", "test_data": "new.csv", "output_dir": "out"}
    parameters |= {
        "template": "{{ text }} Pleased? ||| no ||| yes",
        "seeds": "[3, 4]",
        "num_shot": "3",
        "max_steps": "2",
    }
    options = [word for name, value in parameters.items() for word in ("-p", name, value)]
    command = [sys.executable, "-m", "prefnb", "run", "fewshot", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr

    out = tmp_path / "out"
    runs = [pd.read_csv(folder / "predictions.csv") for folder in (out, out / "seed-4")]
    assert len(runs[0]) == 4 and runs[0].origin.equals(runs[1].origin) and not runs[0].scores.equals(runs[1].scores)
    accuracies = [(run.prediction == run.label).mean() for run in runs]
    assert pd.read_csv(out / "accuracy.csv", index_col=0).loc["all", "tuned"] == statistics.median(accuracies)
    assert json.loads((out / "logging.jsonl").read_text().splitlines()[-1])["eval_accuracy"] == accuracies[0]
    assert pd.read_csv(out / "test_predictions.csv").prompt.tolist() == ["Today was fine. Pleased?"]
    assert (out / "model" / "adapter_model.safetensors").is_file()
