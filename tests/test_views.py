"""Views of real objects: users' text stays text, nothing grows with the data, and the numbers are the model's own."""

import re
from html.parser import HTMLParser

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from IPython.core.formatters import DisplayFormatter
from matplotlib.figure import Figure

import prefnb
from prefnb import views
from prefnb.display import interval, render
from prefnb.scoring.batching import plan
from prefnb.testing import tiny_model, tiny_tokenizer
from prefnb.views.examples import pieces_of

MARKUP = '</td><img src=x onerror="f()"> $5 &amp; $6 天空\x1b[2J'
ROWS = [{"prompt": f"{MARKUP} {n}?", "chosen": f" Yes {MARKUP}", "rejected": f" No {MARKUP}"} for n in range(4)]
TOKENIZER = tiny_tokenizer()


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


def made(kind, folder, rows, **settings):
    args = getattr(prefnb, f"{kind}Config")(
        output_dir=folder, max_steps=2, learning_rate=3e-3, bf16=False, disable_tqdm=True, **settings
    )
    return getattr(prefnb, f"{kind}Trainer")(tiny_model(), args, rows, rows, TOKENIZER)


@pytest.fixture(scope="module")
def dpo(tmp_path_factory):
    trainer = made("DPO", tmp_path_factory.mktemp("views"), ROWS, logging_steps=1, run_name=MARKUP)
    trainer.train()
    return trainer


SHOWN = {
    "example": lambda trainer: prefnb.load_examples(ROWS)[0],
    "examples": lambda trainer: prefnb.load_examples(ROWS),
    "inspection": lambda trainer: prefnb.inspect(ROWS, TOKENIZER),
    "config": lambda trainer: trainer.args,
    "trainer": lambda trainer: trainer,
    "data": lambda trainer: views.show_data(trainer.train_data, TOKENIZER),
    "tree": lambda trainer: views.show_tree(trainer.train_data[:2], TOKENIZER),
    "answers": lambda trainer: views.show_answers([MARKUP], **{MARKUP: [MARKUP]}),
    "rewards": views.show_token_rewards,
    "worst": views.show_worst_pairs,
    "accuracy": lambda trainer: views.show_accuracy({MARKUP: trainer}),
}


@pytest.mark.parametrize("name", SHOWN)
def test_users_text_stays_text(dpo, name):
    shown, _ = DisplayFormatter().format(SHOWN[name](dpo))
    page = Page(shown["text/html"])
    assert '</td><img src=x onerror="f()"> $5 &amp; $6 天空' in "".join(page.texts)
    assert page.tags <= {"div", "span", "table", "thead", "tbody", "tr", "th", "td", "details", "summary", "b", "i"}
    assert {key for key, _ in page.attributes} <= {"style", "title", "dir"}
    assert all(text == "$" for text in page.texts if "$" in text), "MathJax would find a formula"
    assert not any(re.search(r"(^|;)color:", value) for key, value in page.attributes if key == "style"), (
        "a theme's job"
    )
    assert "\x1b" not in shown["text/html"] + shown["text/plain"]


def test_tokens_stores_and_micro_batches_display_without_a_tokenizer(dpo):
    [[batch]] = plan(dpo.train_data[:], 4096)
    for thing, words in [(dpo.train_data[0], "scored"), (dpo.train_data, "median"), (batch, "% saved")]:
        assert words in DisplayFormatter().format(thing)[0]["text/html"]


def test_a_view_does_not_grow_with_the_text(tmp_path):
    rows = [{"prompt": "天空 " * 3000 + "Why?", "chosen": " Yes" * 5000, "rejected": " No."}]
    store = prefnb.DPOTrainer(
        tiny_model(), prefnb.DPOConfig(output_dir=tmp_path, max_length=None), rows, None, TOKENIZER
    ).train_data
    for view in (views.show_examples(prefnb.load_examples(rows)), views.show_data(store, TOKENIZER)):
        assert len(view.html) < 100_000 and len(view.text) < 2000
        assert "Why?" in "".join(Page(view.html).texts) and " more " in view.html


def test_token_rewards_are_the_plain_forward_passes(dpo):
    example = dpo.eval_data[2]
    ids = torch.tensor([[*example.prompt, *example.answers[0]]]).long()
    with torch.no_grad():
        policy, reference = (
            model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
            for model in (dpo.model, tiny_model())
        )
    gains = (policy - reference)[len(example.prompt) - 1 :]
    wanted = [float(gains[start:stop].sum()) for _, start, stop in pieces_of(example.answers[0].tolist(), TOKENIZER)]

    view = views.show_token_rewards(dpo, rows=[2])
    tips = [float(value) for key, value in Page(view.html).attributes if key == "title"][5:]  # after the key
    assert tips[: len(wanted)] == pytest.approx(wanted, abs=1e-3) and max(map(abs, wanted)) > 0.05
    assert f"chosen, reward {dpo.predict().chosen_reward[2]:+.3f}" in view.text
    with pytest.raises(prefnb.DataError, match="no row 9"):
        views.show_token_rewards(dpo, rows=[9])


def test_every_job_can_be_looked_at(tmp_path):
    labelled = [
        {
            "prompt": [{"role": "user", "content": f"Row {n}?"}],
            "completion": [{"role": "assistant", "content": f"Answer {n}."}],
            "label": n % 2 == 0,
        }
        for n in range(4)
    ]
    kto = made("KTO", tmp_path, labelled)
    for view in (views.show_data(kto.train_data, TOKENIZER), views.show_token_rewards(kto, count=1)):
        assert re.findall(r"Answer \d", "".join(Page(view.html).texts)) == ["Answer 0"], (
            "a partner is not the row's own"
        )
    assert "Nothing was cut" in views.show_data(kto.train_data).text and "margin" in views.show_worst_pairs(kto).text

    assert "no reference" in views.show_token_rewards(made("DPO", tmp_path, ROWS, loss_type="orpo")).text
    sft = made("SFT", tmp_path, [{"prompt": "The sky is", "completion": " blue."}])
    assert "log-prob" in views.show_token_rewards(sft).text
    with pytest.raises(prefnb.DataError, match="needs margins"):
        views.show_worst_pairs(sft)

    choice = made(
        "Choice", tmp_path, [{"prompt": f"Row {n}?", "choices": ["Yes", "No"], "label": n % 2} for n in range(4)]
    )
    assert f"{choice.evaluate()['eval_accuracy']:.1%} of 4" in views.show_accuracy(choice).text
    assert "right" in views.show_data(choice.train_data, TOKENIZER).text and "4 examples" in repr(choice)
    assert "right" in views.show_token_rewards(choice).text


def test_plots_take_and_return_axes(dpo):
    axes, figures = Figure().subplots(1, 10), plt.get_fignums()
    assert views.plot_history(dpo.args.output_dir, axes=axes[:3]) == list(axes[:3])
    assert views.plot_runs({"_a $\\b$": dpo}, "loss", axes[3:4]) == [axes[3]]
    assert views.plot_metric(dpo.history, ["rewards/chosen", "rewards/rejected"], axes[4]) is axes[4]
    assert views.plot_margins(dpo, axes[5]) is axes[5]
    assert views.plot_accuracy({"$\\b$": dpo}, axes[6]) is axes[6]
    assert views.plot_lengths(dpo.train_data, axes[7]) is axes[7]
    assert views.plot_calibration(dpo, axes[8]) is axes[8] and views.plot_reward_by_length(dpo, axes[9]) is axes[9]
    axes[0].figure.draw_without_rendering()
    assert plt.get_fignums() == figures
    assert list(axes[0].lines[0].get_ydata()) == dpo.history.loss.dropna().tolist()


@pytest.mark.parametrize("sets", [[""], ["math_", "sft_", "math_hard_"]], ids=["one set", "named sets"])
def test_metrics_of_the_users_own_are_logged_and_plotted(tmp_path, sets):
    class WinRate(prefnb.Callback):
        def on_eval_end(self, run, metrics):
            metrics["win_rate"] = run.step / 8

    def own(table):  # under names like those of built-in metrics
        return {"accuracy": len(table) / 10, "score_f1": 0.5, "judge_loss": 2.0}

    held_out = {name[:-1]: ROWS[: at + 1] for at, name in enumerate(sets)} if sets[0] else ROWS[:1]
    steps = {"max_steps": 2, "logging_steps": 1, "eval_steps": 1}
    args = prefnb.DPOConfig(output_dir=tmp_path, sft_weight=1, disable_tqdm=True, **steps)
    trainer = prefnb.DPOTrainer(
        tiny_model(), args, ROWS, held_out, TOKENIZER, callbacks=[WinRate()], compute_metrics=own
    )
    trainer.train()

    for history in (trainer, tmp_path):
        panels = {ax.get_title(): ax for ax in views.plot_history(history, axes=Figure().subplots(1, 7))}
        assert list(panels)[3:] == ["accuracy", "judge_loss", "score_f1", "win_rate"]
        assert len(panels["loss"].lines) == 1 + len(sets)
        assert sorted(line.get_ydata()[-1] for line in panels["accuracy"].lines) == [0.1, 0.2, 0.3][: len(sets)]
        assert [line.get_ydata().tolist() for line in panels["win_rate"].lines] == [[0.125, 0.25]]
    rows = [row.dropna().to_dict() for _, row in trainer.history.iterrows()]
    assert render("latest_rows", rows, 1).text.count("win_rate 0.25") == len(sets)


def test_named_sets_that_have_only_a_loss_are_plotted():
    rows = [{"step": 1, "loss": 0.9}, {"step": 1, "eval_a_loss": 0.8, "eval_b_loss": 0.7}]
    [ax] = views.plot_history(rows, axes=[Figure().subplots()])
    assert [line.get_label() for line in ax.lines] == ["train", "held out: a", "held out: b"]


def test_pieces_spell_the_text_and_cover_each_token_once():
    random, parts = np.random.default_rng(0), [" sky", " ", "\n", "é", "蓝", "🙂", "\ufffd", "<|im_end|>", "."]
    for _ in range(200):
        text = "".join(random.choice(parts, random.integers(12)))
        ids = TOKENIZER.encode(text)
        pieces = pieces_of(ids, TOKENIZER)
        assert "".join(piece.text for piece in pieces) == text
        assert [at for piece in pieces for at in range(piece.start, piece.stop)] == list(range(len(ids)))


def test_the_interval_covers_the_truth_also_when_verdicts_come_in_groups():
    random, groups, covered, naive = np.random.default_rng(0), np.arange(40).repeat(6), 0, 0
    for _ in range(500):
        right = random.random(240) < random.beta(0.7, 0.3, 40)[groups]
        covered += interval(right, groups).low <= 0.7 <= interval(right, groups).high
        naive += interval(right).low <= 0.7 <= interval(right).high
    assert 0.92 <= covered / 500 <= 0.98 and naive / 500 < 0.8
