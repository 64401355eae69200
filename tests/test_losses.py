"""The losses as pure functions: against recorded numbers, at the extremes, and under every setting."""

import itertools
import json
import math
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from prefnb import ConfigError
from prefnb.losses.mixing import LOSSES, PreferenceSettings, preference_objective
from prefnb.losses.objective import Step
from prefnb.losses.pairs import Pairs, PairSettings, made_up_step
from prefnb.losses.unpaired import UnpairedSettings, kto, unpaired_objective
from prefnb.scoring.scores import Scores

DATA = Path(__file__).parent / "data"
MINDSPEED = json.loads((DATA / "mindspeed_losses.json").read_text())  # MindSpeed-LLM's losses on fixed inputs
TRL = json.loads((DATA / "trl_losses.json").read_text())  # written by test_trl_parity.py
DIVERGENCES = ["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"]


def usual(loss_type, **settings):
    return {"loss_type": loss_type, **({"label_smoothing": 0.01} if loss_type == "exo_pair" else {}), **settings}


def run(step, **settings):
    objective = preference_objective(PreferenceSettings(**settings))
    step = step if objective.uses_reference else replace(step, reference=None)
    return objective.evaluate(step), torch.autograd.grad(objective.function(step).loss, step.policy.logps)[0]


def fixed_step():
    given = MINDSPEED["summed_logps"]

    def spread(model):
        sides = [zip(given[f"{model}_{side}"], given[f"{side}_tokens"], strict=True) for side in ("chosen", "rejected")]
        return [[[total / tokens] * tokens for total, tokens in pair] for pair in zip(*sides, strict=True)]

    return made_up_step(spread("policy"), spread("reference"))


def random_step(seed, rows=6):
    draw = random.Random(seed)
    policy = [[[-3 * draw.random() for _ in range(draw.randint(1, 6))] for _ in "ab"] for _ in range(rows)]
    return made_up_step(policy, [[[x - draw.uniform(-0.3, 0.8) for x in answer] for answer in row] for row in policy])


@pytest.mark.parametrize("case", MINDSPEED["cases"], ids=lambda case: case["loss_type"])
def test_values_and_gradients_equal_mindspeeds(case):
    step = fixed_step()
    outcome, gradient = run(step, **{name: case[name] for name in ("loss_type", "beta", "label_smoothing")})
    assert outcome.loss.item() == pytest.approx(case["loss"], rel=1e-5)
    by_answer = torch.tensor([case["grad_policy_chosen"], case["grad_policy_rejected"]]).T.flatten()
    torch.testing.assert_close(gradient, by_answer[step.policy.answer], rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("case", TRL["pairs"]["cases"], ids=lambda case: str(case["settings"]["loss_type"]))
def test_values_equal_trls(case):
    given = TRL["pairs"]
    step = made_up_step(given["policy"], given["reference"])
    sharpness = torch.tensor([value for row in given["log_sum_p2"] for answer in row for value in answer])
    outcome, _ = run(replace(step, policy=replace(step.policy, log_sum_p2=sharpness)), **case["settings"])
    assert outcome.loss.item() == pytest.approx(case["loss"], rel=1e-4)


def test_kto_equals_trls_given_the_same_partners():
    given = TRL["kto"]
    step = made_up_step(given["policy"], given["reference"], [{"label": label} for label in given["labels"]])
    outcome = unpaired_objective(UnpairedSettings(**given["settings"])).evaluate(step)
    assert outcome.loss.item() == pytest.approx(given["loss"], rel=1e-4)
    assert outcome.metrics["kl"][0].item() == pytest.approx(given["kl"], rel=1e-4) and given["kl"] > 0


@pytest.mark.parametrize("loss_type", LOSSES)
def test_sft_weight_adds_each_chosen_answers_mean_nll(loss_type):
    given = MINDSPEED["summed_logps"]
    nll = -(torch.tensor(given["policy_chosen"]) / torch.tensor(given["chosen_tokens"])).mean()
    plain, added = (run(fixed_step(), **usual(loss_type, sft_weight=weight))[0] for weight in (0, 0.3))
    torch.testing.assert_close(added.loss, plain.loss + 0.3 * nll)


@pytest.mark.parametrize("loss_type", LOSSES)
def test_everything_is_finite_at_the_extremes(loss_type):
    corners = list(itertools.product([0.0, -1e-12, -1e4], repeat=4))
    policy, reference = ([[[row[at]] * 3, [row[at + 1]] * 40] for row in corners] for at in (0, 2))
    variants = [{"f_divergence_type": name} for name in DIVERGENCES]
    variants += [{"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 3}, {"beta": 5}, {"ld_alpha": 0}]
    variants += [{"label_smoothing": 0.2}, {"use_weighting": True}, {"discopop_tau": 4}, {"sft_weight": 1}]
    tried = 0
    for variant in variants:
        try:
            outcome, gradient = run(made_up_step(policy, reference), **usual(loss_type, **variant))
        except ConfigError:
            continue
        tried += 1
        assert all(x.isfinite().all() for x in (outcome.loss, gradient, *outcome.metrics.values())), variant
    assert tried >= 3


def test_kto_is_finite_at_the_extremes():
    for *logps, label in itertools.product(*[[0.0, -1e-12, -1e4]] * 4, [True, False]):
        step = made_up_step([[logps[:1], logps[1:2]]], [[logps[2:3], logps[3:]]], [{"label": label}])
        loss = kto(step, UnpairedSettings()).loss
        assert loss.isfinite() and torch.autograd.grad(loss, step.policy.logps)[0].isfinite().all()


OTHER_VALUES = {
    "beta": 0.7,
    "label_smoothing": 0.2,
    "f_divergence_type": "js_divergence",
    "f_alpha_divergence_coef": 0.2,
    "ld_alpha": 0.3,
    "discopop_tau": 0.5,
    "simpo_gamma": 1.5,
    "cpo_alpha": 0.2,
    "sft_weight": 0.5,
    "use_weighting": True,
    "loss_weights": [2.0],
}


@pytest.mark.parametrize("loss_type", LOSSES)
def test_a_setting_changes_the_loss_or_is_refused(loss_type):
    plain = run(random_step(0), **usual(loss_type))[0]
    for name, value in OTHER_VALUES.items():
        try:
            changed = run(random_step(0), **usual(loss_type, **{name: value}))[0]
        except ConfigError as refusal:
            assert name in str(refusal)
            continue
        if (loss_type, name) == ("sft", "beta"):
            torch.testing.assert_close(changed.metrics["rewards/chosen"], 7 * plain.metrics["rewards/chosen"])
        else:
            assert changed.loss != plain.loss, name


@pytest.mark.parametrize("loss_type", LOSSES)
@pytest.mark.parametrize("use_weighting", [False, True])
def test_a_loss_has_scope_example_exactly_if_its_parts_add_up(loss_type, use_weighting):
    if use_weighting and loss_type in ("aot", "aot_unpaired", "plackett_luce"):
        with pytest.raises(ConfigError, match="use_weighting"):
            PreferenceSettings(loss_type=loss_type, use_weighting=True)
        return
    objective = preference_objective(PreferenceSettings(**usual(loss_type, use_weighting=use_weighting)))

    whole, parts, start = random_step(0), [], 0
    for example in whole.examples:
        rows = slice(start, start := start + sum(map(len, example.answers)))
        scores = (torch.stack([s.logps, s.top1, s.log_sum_p2], 1)[rows] for s in (whole.policy, whole.reference))
        parts.append(Step([example], *(Scores.of([example], values) for values in scores), whole))
    at_once, summed = objective.function(whole).loss, sum(objective.function(part).loss for part in parts)
    gradients = [torch.autograd.grad(loss, whole.policy.logps)[0] for loss in (at_once, summed)]
    assert (objective.scope == "example") == torch.allclose(*gradients, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("loss_type", [name for name in LOSSES if name != "plackett_luce"])
def test_a_list_is_its_pairs(loss_type):
    policy = [[[-1, -2], [-0.5], [-3, -1, -2], [-0.2, -0.1]], [[-2], [-1, -4]]]
    reference = [[[-2, -2], [-0.9], [-1, -3, -3], [-0.4, -0.2]], [[-3], [-1, -2.5]]]
    votes = [((0, 1), (0, 2), (3, 1), (3, 2), (2, 1)), ((1, 0),)]
    lists = made_up_step(policy, reference, [{"pairs": pairs} for pairs in votes])
    rows = [(row, pair) for row, pairs in enumerate(votes) for pair in pairs]
    pairs = made_up_step(*([[logps[row][k] for k in pair] for row, pair in rows] for logps in (policy, reference)))
    settings = usual(loss_type, **({} if loss_type in ("sft", "orpo", "simpo") else {"ld_alpha": 0.5}))
    (as_list, _), (as_pairs, _) = run(lists, **settings), run(pairs, **settings)
    torch.testing.assert_close(as_list.loss, as_pairs.loss)
    torch.testing.assert_close(as_list.metrics["rewards/margins"], as_pairs.metrics["rewards/margins"])


def test_plackett_luce_gradient_equals_the_textbook_form():
    policy, reference = [[[-1, -2], [-0.5], [-3, -1], [-0.2]]], [[[-2, -2], [-0.9], [-1, -3], [-0.4]]]
    order = [2, 0, 3, 1]
    step = made_up_step(policy, reference, [{"pairs": (*itertools.combinations(order, 2), (2, 0))}])
    rewards = (0.7 * (step.policy.summed - step.reference.summed))[order]
    (expected,) = torch.autograd.grad(sum(rewards[i:].logsumexp(0) - rewards[i] for i in range(4)), step.policy.logps)
    torch.testing.assert_close(run(step, loss_type="plackett_luce", beta=0.7)[1], expected)


def test_accuracy_is_strict_and_length_counts_only_unequal_pairs():
    policy = [[[-1], [-1]], [[-1, -1], [-9]], [[-1], [-1, -1]], [[-3], [-0.1, -0.1]]]
    reference = [[[-1], [-1]], [[-1, -1], [-1]], [[-2], [-1, -1]], [[-1], [-1, -1]]]
    metrics = {name: x.tolist() for name, x in run(made_up_step(policy, reference))[0].metrics.items()}
    assert metrics["rewards/accuracies"] == [0, 1, 1, 0]
    assert metrics["length/longer_wins"] == [1, 0, 1] and metrics["length/longer_chosen"] == [1, 0, 0]


@pytest.mark.parametrize(
    ("loss_type", "start"), [("sigmoid", math.log(2)), ("hinge", 1), ("ipo", 25), ("kto_pair", 0.5)]
)
def test_the_loss_at_the_reference(loss_type, start):
    logps = [[[-1, -2], [-4]]]
    assert LOSSES[loss_type](Pairs(made_up_step(logps, logps), PairSettings())).item() == pytest.approx(start)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"loss_type": []}, "at least one loss"),
        ({"loss_type": ["sigmoid", "hing"]}, "Did you mean 'hinge'"),
        ({"loss_type": 3}, "loss_type"),
        ({"loss_type": "exo_pair"}, "label_smoothing above 0"),
        ({"loss_weights": [0]}, "weight above 0"),
        ({"loss_type": ["sigmoid", "sft"], "loss_weights": [1, -1]}, "below 0"),
        ({"loss_type": ["hinge", "sigmoid"], "loss_weights": [1, 0], "label_smoothing": 0.1}, "no effect"),
        ({"label_smoothing": 0.5}, "below 0.5"),
        ({"ld_alpha": 1.5}, "at most 1"),
        ({"beta": 0}, "above 0"),
        ({"loss_type": "hinge", "simpo_gamma": 1}, "simpo_gamma has no effect"),
    ],
)
def test_refusals(settings, named):
    with pytest.raises(ConfigError, match=named):
        PreferenceSettings(**settings)
