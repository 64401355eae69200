"""On an emulated accelerator: every job gives the CPU's result, and the host waits at most twice in a step."""

import logging
from unittest import mock

import pytest
import torch
from jobs import StopAfter, assert_same, make, outcome, rows, run, save_tiny
from second_device import DeviceTensor, on_second_device, state
from torch.nn.functional import logsigmoid

import prefnb
from prefnb.losses.mixing import LOSSES
from prefnb.losses.pairs import PairLoss
from prefnb.models.presets import PRESETS
from prefnb.testing import tiny_model, tiny_tokenizer

SHORT = {"max_steps": 2, "bf16": False}


class Watch(prefnb.Callback):
    """For each step: what the host waited for, the bytes that it fetched, and the model's calls."""

    def __init__(self):
        self.waits, self.fetched, self.calls = [], [], []

    def on_train_begin(self, run):
        embedding = run.trainer.model.get_input_embeddings()
        assert isinstance(next(embedding.parameters()), DeviceTensor)

    def on_step_begin(self, run):
        state.waits, state.fetched = [], 0

    def on_step_end(self, run):
        self.waits.append(list(state.waits))
        self.fetched.append(state.fetched)


def whole_job(job, model, folder, **settings):
    """Train, be stopped, resume, evaluate, predict, generate and save."""
    with pytest.raises(prefnb.Interrupted):
        make(job, model, folder, callbacks=[StopAfter(1)], **settings).train()
    trainer = make(job, model, folder, callbacks=[watch := Watch()], **settings)
    trainer.train(resume_from_checkpoint=True)
    assert len(trainer.predict(rows(job, 2, seed=5))) >= 2 and len(trainer.generate(["The sky"], 2)) == 1
    return outcome(trainer), watch.waits


@pytest.mark.parametrize(
    ("job", "kind", "adapter"),
    [
        *((job, "llama", None) for job in ("SFT", "DPO", "KTO", "Choice")),
        *(("DPO", "llama", adapter) for adapter in PRESETS),
        ("Choice", "t5", "ia3"),
        ("DPO", "gemma2", None),
    ],
)
def test_a_whole_job_gives_the_result_of_the_cpu(job, kind, adapter, tmp_path):
    model = save_tiny(tmp_path / "base", kind, num_hidden_layers=1 if kind == "llama" else 2)
    found, waits = on_second_device(whole_job, job, model, tmp_path / "device", adapter=adapter, **SHORT)
    assert_same(found, run(job, model, tmp_path / "cpu", adapter=adapter, **SHORT), tolerance=1e-4)
    assert len(waits[0]) <= 2, waits


def hardest(pairs):
    losses = -logsigmoid(pairs.margin) * torch.ones(len(pairs))  # a tensor on the CPU, as the manual allows
    return losses.topk(min(2, len(losses))).values.mean()


def per_pair(pairs):
    state.loss_on_device |= isinstance(pairs.margin, DeviceTensor)  # the log's figures come from a call on the CPU
    return -logsigmoid(pairs.margin)


def watched(folder, kind="llama", job="DPO", **settings):
    model, calls = tiny_model(kind, num_hidden_layers=1), []
    trainer = make(job, model, folder, callbacks=[watch := Watch()], save_steps=None, **SHORT | settings)
    trainer.eval_data = None
    model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    state.loss_on_device = False
    trainer.train()
    assert state.loss_on_device == isinstance(settings.get("loss_type"), PairLoss)
    return watch, calls


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": [name for name in LOSSES if LOSSES[name].scope == "example"], "label_smoothing": 0.1},
        {"loss_type": ["aot", "aot_unpaired", "kto_pair"], "ld_alpha": 0.5, "sft_weight": 0.1},
        {"use_weighting": True, "gradient_checkpointing": True},
        {"loss_type": hardest},
        {"loss_type": PairLoss(per_pair, scope="example")},
        {"sync_ref_model": True, "ref_model_sync_steps": 1},
        {"kind": "mixtral", "router_aux_loss_coef": 0.1},
        {"fp16": True},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_the_host_waits_at_most_twice_however_many_micro_batches(settings, tmp_path):
    watch, calls = on_second_device(watched, tmp_path, micro_batch_tokens=20, **settings)
    assert sum(calls) > 4 and 1 <= len(watch.waits[-1]) <= 2, watch.waits
    assert watch.fetched[-1] < 2000  # the scores, and no weights


def order_of_work(folder):
    from prefnb.scoring.forward import TreeInputs

    built, build = [], TreeInputs.of.__func__

    def spy(cls, *arguments, **options):
        built.append(len(state.waits))
        return build(cls, *arguments, **options)

    class Note(Watch):
        def on_step_begin(self, run):
            built.append(f"step {run.step + 1}")
            super().on_step_begin(run)

    trainer = make(
        "SFT", tiny_model(), folder, callbacks=[Note()], micro_batch_tokens=None, save_steps=None, max_steps=3
    )
    trainer.eval_data = None
    with mock.patch.object(TreeInputs, "of", classmethod(spy)):
        trainer.train()
    return built[built.index("step 2") :], state.masks


def test_the_next_tree_is_built_before_the_host_waits_and_masks_are_boolean(tmp_path):
    built, masks = on_second_device(order_of_work, tmp_path)
    assert built == ["step 2", 0, "step 3"]
    assert torch.bool in masks and masks <= {torch.bool, None}


def with_free_memory(free, folder, **settings):
    state.free, notices, passes = free, [], []
    model = tiny_model(num_hidden_layers=6)
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].shape[1]))
    data = [{"prompt": f"{n}", "completion": " 7" * 20 * (n + 1) ** 2} for n in range(3)]
    args = prefnb.SFTConfig(output_dir=folder, max_steps=1, disable_tqdm=True, bf16=False, optim="sgd", **settings)
    trainer = prefnb.SFTTrainer(model, args, data, processing_class=tiny_tokenizer())
    with mock.patch.object(logging.getLogger("prefnb"), "warning", lambda _, text: notices.append(text)):
        trainer.train()
    return [size for size in passes if size > 35], trainer.history["grad_norm"][0], " ".join(notices)


def test_the_budget_follows_the_free_memory_unless_it_is_given(tmp_path):
    passes, norm, said = on_second_device(with_free_memory, 2**36, tmp_path / "roomy")
    assert len(passes) == 1 and "on Emulator (npu:0) in fp32; attention over a prefix tree through SDPA" in said

    given, same, said = on_second_device(with_free_memory, 2**36, tmp_path / "given", micro_batch_tokens=100)
    assert len(given) == 3 and same == pytest.approx(norm, rel=1e-5) and "of 100 tokens" in said

    tight, same, said = on_second_device(with_free_memory, 2**30, tmp_path / "tight")
    assert "checkpointing" in said and same == pytest.approx(norm, rel=1e-5)
    assert len(tight) > 2 and sum(tight) == pytest.approx(2 * passes[0], abs=10)  # each layer ran twice


def products_in_bf16(folder, kind):
    class Reset(prefnb.Callback):
        def on_step_begin(self, run):
            state.products.clear()

    trainer = make(
        "SFT", tiny_model(kind), folder, callbacks=[Reset()], bf16=True, max_steps=1, micro_batch_tokens=None
    )
    trainer.train()
    return set(state.products), trainer.history["loss"][0]


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_in_bf16_the_head_and_the_experts_multiply_in_bf16(kind, tmp_path):
    products, loss = on_second_device(products_in_bf16, tmp_path / "device", kind)
    assert {dtype for name, dtype in products if name != "bmm"} == {torch.bfloat16}  # bmm: rotations and the softmax's
    assert (("_grouped_mm", torch.bfloat16) in products) == (kind == "mixtral")
    assert loss == pytest.approx(run("SFT", tiny_model(kind), tmp_path / "cpu", max_steps=1)[0][0]["loss"], abs=0.01)


def misuse():
    here = torch.ones(3, device="npu")
    with pytest.raises(RuntimeError, match="same device"):
        _ = here + torch.ones(3)
    _ = (
        float(here.sum()),
        here[here > 0],
        here.cpu(),
        torch.ones(3).to("npu"),
        torch.ones(3).to("npu", non_blocking=True),
    )
    return len(state.waits)


def test_the_emulator_refuses_to_mix_and_counts_each_wait():
    assert on_second_device(misuse) == 4
