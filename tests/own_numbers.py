"""Compare a scorer with its model's own forward pass, one text at a time."""

from dataclasses import replace

import numpy as np
import torch

from prefnb.data.examples import Tokenized
from prefnb.scoring.scorer import Scorer


def make_examples(stretch=1):
    """A system prompt, answers that open alike, a twin, a text inside another, unscored turns, and an empty answer."""
    random = np.random.default_rng(0)

    def ids(count):
        return random.integers(3, 384, count * stretch).tolist()

    system, opening, answer = ids(5), ids(2), ids(6)
    chat = Tokenized.of(system + ids(3), ids(12))
    return [
        Tokenized.of(system + ids(19), opening + ids(7), opening + ids(16), ids(1)),
        Tokenized.of(ids(1), answer, answer, answer[:3], []),
        replace(chat, scored=(np.arange(12 * stretch) // 3 % 2 == 0,)),
    ]


EXAMPLES = make_examples()


def plain(model, examples):
    """`[T, 3]` from the textbook formulas. It shares no code with the scorer."""
    rows = []
    for example in examples:
        for answer, scored in zip(example.answers, example.scored, strict=True):
            if len(answer):
                tokens = torch.tensor([[*example.prompt, *answer]]).long()
                logps = model(input_ids=tokens).logits[0, -len(answer) - 1 : -1].float().log_softmax(-1)
                targets = tokens[0, -len(answer) :]
                columns = logps[range(len(answer)), targets], logps.argmax(-1) == targets, (2 * logps).logsumexp(-1)
                rows.append(torch.stack(columns, 1)[scored])
    return torch.cat(rows)


def gradient(model, values):
    weights = torch.randn(len(values), generator=torch.Generator().manual_seed(0))
    trained = [p for p in model.parameters() if p.requires_grad]
    return torch.autograd.grad(values[:, 0] @ weights, trained, materialize_grads=True)


def assert_own_numbers(model, examples=EXAMPLES, level="tree", truth=None, tolerance=1e-5):
    scorer = Scorer(model)
    scorer.needs = ["log_sum_p2"]
    ours, expected = scorer(examples), (truth or plain)(model, examples)
    assert scorer.level == level
    torch.testing.assert_close(ours, expected, rtol=tolerance, atol=0)
    ours, expected = gradient(model, ours), gradient(model, expected)
    largest = max(g.norm() for g in expected)
    for a, b in zip(ours, expected, strict=True):  # a gradient that is zero in theory, such as a key bias's, is noise
        assert (a - b).norm() <= tolerance * max(b.norm(), 0.01 * largest)
    nothing = scorer([])
    assert nothing.shape == (0, 3) and not any(g.any() for g in gradient(model, nothing))
    return scorer


def shaken(model, by=0.05):
    """Fresh biases, norms, sinks and adapters change nothing, which would hide a mistake about them."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += by * torch.randn(parameter.shape, generator=generator)
    return model


def checkpointed(model, reentrant=False):
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})
    return model.train()


def remembering(model):
    """A random model forgets within a few tokens, which would hide a lost state."""
    for name, parameter in shaken(model).named_parameters():
        if name.endswith("A_log"):
            parameter.data.fill_(-4.0)
        elif "conv" in name and parameter.ndim == 3:
            parameter.data *= 5
    return model
