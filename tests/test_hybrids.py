"""Convolutions and recurrences on the prefix tree, against each model's own forward pass."""

import sys

import numpy as np
import peft
import pytest
import torch
from families import HYBRIDS, hybrid, wrapper
from own_numbers import assert_own_numbers, checkpointed, gradient, make_examples, plain, remembering, shaken
from second_device import on_second_device, state
from torch.nn import functional

from prefnb.data.examples import Tokenized
from prefnb.scoring.scorer import Scorer

KINDS = ["qwen3_5_text", "lfm2", "bamba"]  # the delta rule, a convolution alone, and Mamba-2


def forking():
    """Forks after long stretches, which hand on a state, and after stretches shorter than a convolution's reach."""
    random = np.random.default_rng(0)

    def ids(count):
        return random.integers(3, 384, count).tolist()

    system, opening = ids(66), ids(1)
    return [
        Tokenized.of(system + ids(70), opening + ids(3), opening + ids(130)),
        Tokenized.of(system + ids(2), ids(4), ids(2)),
        Tokenized.of(ids(65), ids(3), ids(5)),
        *make_examples()[1:],
    ]


FORKING = forking()


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrid_reads_a_tree_and_gives_its_own_numbers(name, caplog):
    examples = FORKING[2:3] if name == "kimi_linear" else FORKING  # its reference kernel is slow
    assert assert_own_numbers(remembering(hybrid(name)), examples, tolerance=1e-4).is_hybrid
    assert not [record for record in caplog.records if record.name == "prefnb"]


def test_padding_leaves_a_state_alone_under_a_least_time_step():
    assert_own_numbers(remembering(hybrid("bamba", time_step_limit=(0.5, 1.3))), FORKING, tolerance=1e-4)


@pytest.mark.parametrize("name", KINDS)
def test_each_distinct_token_is_embedded_once(name):
    model, embedded = hybrid(name), []
    scorer = Scorer(model)
    scorer.check()
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: embedded.append(args[0].numel()))
    scorer([Tokenized.of(range(3, 203), [5, 6, 1], [7, 8, 9, 1])])
    assert embedded == [200 + 2 + 3]


@pytest.mark.parametrize("name", KINDS)
def test_packed_examples_do_not_read_each_other(name):
    scorer, random = Scorer(remembering(hybrid(name))), np.random.default_rng(0)
    scorer.check()
    found = []
    for _ in range(2):  # the same example, between other neighbours
        before, after = ([first, *random.integers(3, 384, 70)] for first in (4, 6))
        examples = [Tokenized.of([5], [9, 8, 7, 1]), Tokenized.of(before, [3, 1]), Tokenized.of(after, [3, 1])]
        found.append(scorer(examples)[:4, 0])
    assert torch.equal(*found)


@pytest.mark.parametrize("name", KINDS)
def test_under_lora_and_checkpointing(name):
    base = remembering(hybrid(name))
    targets = ["in_proj_qkv", "in_proj", "q_proj"]
    model = shaken(peft.get_peft_model(base, peft.LoraConfig(target_modules=targets)))
    checkpointed(base)
    scorer = Scorer(model.train())
    parts = [FORKING[:2], FORKING[2:]]  # both trees are alive when the layers are recomputed
    ours = gradient(model, torch.cat([scorer(part) for part in parts]))
    base.gradient_checkpointing_disable()
    assert scorer.level == "tree"
    for found, expected in zip(ours, gradient(model, plain(model, FORKING)), strict=True):
        assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", KINDS)
def test_in_bf16(name, weights):
    model, examples = remembering(hybrid(name)), FORKING[2:]
    expected = plain(model, examples)
    expected_gradient = gradient(model, expected)
    scorer = Scorer(model.to(weights))
    with torch.autocast("cpu", torch.bfloat16):
        values = scorer(examples)
    assert scorer.level == "tree" and (values - expected)[:, 0].abs().max() < 0.03
    ours, theirs = (torch.cat([g.flatten() for g in each]) for each in (gradient(model, values), expected_gradient))
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_inside_a_vision_wrapper():
    assert_own_numbers(remembering(wrapper("qwen3_5")), FORKING[2:], tolerance=1e-4)


def test_below_a_learned_prompt():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    assert_own_numbers(peft.get_peft_model(remembering(hybrid("qwen3_5_text")), config).eval(), FORKING[2:])


def test_the_model_generates_as_before():
    model, prompt = remembering(hybrid("qwen3_5_text")), torch.tensor([[5, 6, 7]])
    source = sys.modules[type(model).__module__]
    before, functions = model.generate(prompt, max_new_tokens=4), dict(vars(source))
    Scorer(model)(FORKING[2:3])
    assert vars(source) == functions and torch.equal(model.generate(prompt, max_new_tokens=4), before)


# Stand-ins for the GPU kernels. They take the arguments of the real ones, and go token by token.


def causal_conv1d_fn(
    x,
    weight,
    bias=None,
    seq_idx=None,
    initial_states=None,
    return_final_states=False,
    final_states_out=None,
    activation=None,
):
    assert 1 in (x.stride(1), x.stride(2)) and seq_idx is None
    out = (functional.pad(x, (weight.shape[1] - 1, 0)).unfold(2, weight.shape[1], 1) * weight[:, None]).sum(-1)
    out = out if bias is None else out + bias[:, None]
    return functional.silu(out) if activation else out


def chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    cu_seqlens=None,
):
    assert use_qk_l2norm_in_kernel and cu_seqlens is None
    q, k = (
        (x / (x.square().sum(-1, True) + 1e-6).sqrt()).repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k)
    )
    memory, out = v.new_zeros(len(v), *k.shape[2:], v.shape[3]) if initial_state is None else initial_state, []
    for t in range(v.shape[1]):
        memory = memory * g[:, t, :, None, None].exp()
        error = v[:, t] - (k[:, t, :, :, None] * memory).sum(2)
        memory = memory + k[:, t, :, :, None] * (beta[:, t, :, None] * error)[:, :, None]
        out.append((q[:, t, :, :, None] * memory).sum(2) * q.shape[3] ** -0.5)
    return torch.stack(out, 1), memory if output_final_state else None


def mamba_chunk_scan_combined(
    x,
    dt,
    A,
    B,
    C,
    chunk_size,
    D=None,
    z=None,
    dt_bias=None,
    initial_states=None,
    seq_idx=None,
    cu_seqlens=None,
    dt_softplus=False,
    dt_limit=(0.0, float("inf")),
    return_final_states=False,
):
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)[..., None, None]
    writes, reads = (each.repeat_interleave(len(A) // each.shape[2], 2)[:, :, :, None] for each in (B, C))
    memory, out = 0 if initial_states is None else initial_states, []
    for t in range(x.shape[1]):
        memory = memory * (dt[:, t] * A[:, None, None]).exp() + dt[:, t] * x[:, t, :, :, None] * writes[:, t]
        out.append((memory * reads[:, t]).sum(-1) + D[:, None] * x[:, t])
    return (torch.stack(out, 1), memory) if return_final_states else torch.stack(out, 1)


def install(monkeypatch, model, name, kernel):
    """Put `kernel` where transformers puts an installed one, behind the same filter on keywords."""
    calls, takes = [], kernel.__code__.co_varnames[: kernel.__code__.co_argcount]

    def installed(*args, **options):
        calls.append(args[0].shape)
        return kernel(*args, **{key: value for key, value in options.items() if key in takes})

    monkeypatch.setattr(sys.modules[type(model).__module__], name, installed)
    return calls


SCANS = {
    "qwen3_5_text": ("torch_chunk_gated_delta_rule", chunk_gated_delta_rule),
    "bamba": ("mamba2_chunk_scan", mamba_chunk_scan_combined),
}


@pytest.mark.parametrize("name", SCANS)
def test_installed_kernels_do_the_work(name, monkeypatch):
    model, examples = remembering(hybrid(name)), FORKING[2:3]
    expected = plain(model, examples)
    scans = install(monkeypatch, model, *SCANS[name])
    convolutions = install(monkeypatch, model, "causal_conv1d_fn", causal_conv1d_fn)
    fused = (
        install(monkeypatch, model, "mamba2_split_conv1d_scan_combined", lambda *_: 1 / 0) if name == "bamba" else []
    )
    scorer = Scorer(model.train())  # the kernel for a whole layer is for training only, so no self-check would meet it
    values = scorer(examples)
    assert scorer.level == "tree" and not fused
    assert [shape[:2] for shape in scans[-2:]] == [(1, 65), (2, 4)] and convolutions[-1][2] == 65 + 2 + 4 + 2 * 3
    torch.testing.assert_close(values[:, 0], expected[:, 0])
    torch.testing.assert_close(gradient(model, values), gradient(model, expected), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("fault", [lambda state: None, torch.Tensor.detach], ids=["ignores it", "cuts its gradient"])
def test_a_kernel_that_loses_the_initial_state_is_found(fault, monkeypatch, caplog):
    def faulty(q, k, v, g, beta, initial_state, output_final_state):
        start = None if initial_state is None else fault(initial_state)
        return chunk_gated_delta_rule(q, k, v, g, beta, None, start, output_final_state, True)

    model = remembering(hybrid("qwen3_5_text"))
    install(monkeypatch, model, "torch_chunk_gated_delta_rule", faulty)
    scorer = Scorer(model)
    scorer.check()
    assert scorer.level == "rows" and "does not carry a state" in caplog.text


def on_the_device(name):
    scorer = Scorer(remembering(hybrid(name)).to("npu"))
    scorer.check()
    state.waits = []
    logps = scorer(FORKING[2:3])[:, 0]
    logps.sum().backward()
    return list(state.waits), scorer.level, logps.detach().cpu()


@pytest.mark.parametrize("name", KINDS)
def test_the_host_does_not_wait_for_an_accelerator(name):
    waits, level, logps = on_second_device(on_the_device, name)
    assert (waits, level) == ([], "tree")
    torch.testing.assert_close(logps, plain(remembering(hybrid(name)), FORKING[2:3])[:, 0])
