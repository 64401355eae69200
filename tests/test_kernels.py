"""The choice of compiled kernels. Graphs are captured as on a GPU, and run as they are, with no code generated."""

from functools import partial

import pytest
import torch
from own_numbers import make_examples, plain, shaken
from torch._dynamo.utils import counters

from prefnb.distributed import tuning
from prefnb.distributed.devices import DeviceConfig
from prefnb.distributed.engine import Engine
from prefnb.scoring import flex
from prefnb.scoring.accelerators import CompiledOnce
from prefnb.scoring.attention import TreeMask
from prefnb.scoring.scorer import Scorer
from prefnb.testing import tiny_model

EXAMPLES = make_examples(stretch=3)


@pytest.fixture
def choose(monkeypatch):
    """Chooses the kernels for a new engine, on a device where attention takes these seconds in each kernel."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    monkeypatch.setattr(tuning, "can_compile", lambda device: True)

    def choose(sdpa, flex, steps=1000):
        monkeypatch.setattr(tuning, "attention_seconds", lambda kind, *_: sdpa if kind is TreeMask else flex)
        model = shaken(tiny_model("mistral", sliding_window=50, num_hidden_layers=1))
        engine = Engine(Scorer(model, micro_batch_tokens=200), DeviceConfig())
        tuning.choose_kernels(engine, EXAMPLES, steps)
        return engine

    return choose


def test_a_short_run_compiles_nothing(choose):
    scorer = choose(sdpa=0.01, flex=0.001, steps=10).scorer
    assert scorer.attention is TreeMask and not scorer.head.compiled


def test_flex_attention_is_left_out_where_it_is_slower(choose, caplog):
    scorer = choose(sdpa=1.0, flex=1.1).scorer
    assert scorer.attention is TreeMask and scorer.head.compiled and "failed" not in caplog.text


def test_once_chosen_the_kernels_serve_every_length_without_compiling(choose, monkeypatch):
    engine, declined, call = choose(sdpa=1.0, flex=0.5), [], CompiledOnce.__call__

    def watched(kernel, *arguments):
        result = call(kernel, *arguments)
        declined.append(result is None)
        return result

    monkeypatch.setattr(CompiledOnce, "__call__", watched)
    graphs = counters["stats"]["unique_graphs"]
    for examples in (EXAMPLES, make_examples(stretch=15)[:1]):  # the second goes on from a kept prefix
        [batches] = engine.scorer.plan(examples)
        found = torch.cat(engine.score(batches))[torch.cat([batch.slots for batch in batches]).argsort()]
        torch.testing.assert_close(found[:, 0], plain(engine.model, examples)[:, 0])
    assert engine.scorer.attention is flex.FlexMask and batches[0].inputs.prefixes
    assert counters["stats"]["unique_graphs"] == graphs and declined and not any(declined)


def test_a_flex_attention_that_is_wrong_is_refused(choose, monkeypatch, caplog):
    by_kernel = flex.FlexMask.by_kernel
    monkeypatch.setattr(flex.FlexMask, "by_kernel", lambda *arguments: 1.01 * by_kernel(*arguments))
    assert choose(sdpa=1.0, flex=0.5).scorer.attention is TreeMask and "values or gradients differ" in caplog.text
