"""Check prefnb on this machine's accelerator, then time DPO beside a peer.

    python benchmarks/device_check.py               all of it, in at most nine minutes
    python benchmarks/device_check.py check         the parts whose names contain a word: here, no timings
    python benchmarks/device_check.py 8b-lora flex  several words
    python benchmarks/device_check.py --list        the names of the parts
    python benchmarks/device_check.py --tiny        toy sizes, to try the script itself; this runs on a CPU too

Every model is built from a config and all text is random, so nothing is downloaded. Each part has a process of its
own. Its result is printed, and added to device_check.jsonl, as soon as it is known; its output goes to
device_check.log. Both lie in --out. A part that lacks a library or devices is skipped, with the reason. The exit
status is 1 if a part failed. An aim that is missed is reported, and is no failure.

The peer is TRL with its default settings where it can be imported. Otherwise it is plain PyTorch in TRL's manner: eight
pairs at a time on padded rows, fused attention, gradient checkpointing. Both sides train in bf16 where the device has
it, with frozen weights in bf16. A step's time is the mean of all steps but the first, plus for prefnb its share of the
reference pass. The rest is start-up, which is given apart.
"""

import argparse
import copy
import gc
import importlib.util
import itertools
import json
import logging.handlers
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import deque
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # prefnb need not be installed

import numpy as np
import peft
import torch
import transformers
from torch.nn.functional import cosine_similarity, cross_entropy, logsigmoid
from torch.nn.utils.rnn import pad_sequence

import prefnb
from prefnb import DPOConfig, DPOTrainer
from prefnb.data.examples import Tokenized
from prefnb.distributed import devices, ranks
from prefnb.distributed.devices import DeviceConfig
from prefnb.distributed.select import start_engine
from prefnb.distributed.tuning import attention_calls, describe
from prefnb.losses.objective import Objective, Outcome
from prefnb.scoring.accelerators import CompiledOnce, can_compile
from prefnb.scoring.flex import FlexMask, compile_flex
from prefnb.scoring.head import compile_head
from prefnb.scoring.tree import Tree, paths_of
from prefnb.testing import tiny_model, tiny_tokenizer

DELTA_RULE = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2}
ARCHITECTURES = {
    "llama": {},
    "gemma2": {"sliding_window": 200, "attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
    "gpt_oss": {"sliding_window": 200, "num_experts_per_tok": 4},  # all experts, or rounding would choose others
    "mixtral": {"num_experts_per_tok": 4},
    "qwen3_5_text": DELTA_RULE | {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]},
}
LIMITS = {"fp32": (1e-4, 1e-3), "bf16": (0.01, 0.1), "fp16": (0.002, 0.02)}  # relative errors: values, gradients

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
SHAPES = {  # those of Qwen3-0.6B and Llama-3.1-8B: the architecture, the sizes, whether the head is tied
    "0.6b": ("qwen3", (1024, 3072, 28, 16, 151936), True),
    "8b": ("llama", (4096, 14336, 32, 32, 128256), False),
}
WORKLOADS = {  # mean tokens in a prompt and in an answer, answers, and how many times as fast an H100 should be
    "short": (200, 300, 2, 1.3),
    "long": (2000, 150, 2, 2.0),
    "ranked": (800, 150, 4, 4.0),
}
BATCH, BETA, RATE = 8, 0.1, 1e-6  # the defaults of both libraries


class Skipped(Exception):
    """This machine cannot run the part."""


def need(library):
    if not importlib.util.find_spec(library):
        raise Skipped(f"{library} is not installed")


def now():
    """The time, once the device has done all that is queued."""
    torch.get_device_module(devices.pick_device()).synchronize()
    return time.perf_counter()


def with_lora(model, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, lora_config(**options))


def lora_config(**options):
    return peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM", **options)


def in_4_bits(model):
    need("bitsandbytes")
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=model.dtype
    )
    given = {"config": model.config, "state_dict": model.state_dict(), "dtype": model.dtype}
    quantized = type(model).from_pretrained(None, **given, quantization_config=nf4, device_map=devices.pick_device())
    for layer in quantized.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):  # on such a CPU, the plain backward pass would be wrong
            layer.support_avx512bf16_for_cpu = False
    return quantized


# Values and gradients


def small_sizes():
    """Heads of the width that accelerators' kernels are made for. A CPU is slow at half precision, and gets less."""
    width = 16 if devices.device_kind() == "cpu" else 64
    return {"hidden_size": 2 * width, "head_dim": width, "initializer_range": 0.05}


def small_model(name, **config):
    return tiny_model(name, **small_sizes() | ARCHITECTURES[name] | config).to(devices.pick_device())


def ranked_examples(prompt):
    random = np.random.default_rng(prompt)
    return [Tokenized.of(*(random.integers(3, 384, n) for n in (size, 9, 70, 140))) for size in (prompt, 20)]


def uneven_mean(logps):
    return (logps * torch.linspace(0, 1, len(logps), device=logps.device)).mean()


def flat_gradient(model):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in trained]).cpu()


def plain_pass(model, examples):
    """Log-probabilities and a gradient from the model's own forward pass, one text at a time."""
    found = []
    for example in examples:
        for answer in example.answers:
            ids = torch.tensor(np.concatenate([example.prompt, answer]), device=model.device).long()
            logits = model(ids[None], use_cache=False).logits[0, len(example.prompt) - 1 : -1]
            found.append(-cross_entropy(logits.float(), ids[len(example.prompt) :], reduction="none"))
    model.zero_grad()
    uneven_mean(torch.cat(found)).backward()
    return torch.cat(found).detach().cpu(), flat_gradient(model)


def engine_for(model, precision):
    precisions = {"bf16": precision == "bf16", "fp16": precision == "fp16"}
    args = DeviceConfig(**precisions, max_grad_norm=None, micro_batch_tokens=2048)
    engine = start_engine(model.train(), args, lambda model: torch.optim.SGD(model.parameters()), ranked_examples(30))
    engine.checkpointed_tokens = 2048
    return engine


def engine_pass(engine, examples):
    """The same from a training step at rate zero."""
    objective, found = Objective(lambda step: Outcome(uneven_mean(step.policy.logps))), []
    for _ in range(16):  # under fp16 the loss scale may have to come down first
        batch = engine.plan(examples, objective)
        update = engine.train_step(
            batch, objective, lr=0.0, before_update=lambda: found.append(flat_gradient(engine.model))
        )
        if found:
            return update.logps, found[0]
    raise AssertionError("the gradient is not finite")


def errors(ours, expected):
    return [float((one - other).norm() / other.norm()) for one, other in zip(ours, expected, strict=True)]


def within_limits(found, precision):
    text = f"{precision} " + ", ".join(f"{error:.0e}" for error in found)
    assert all(error < limit for error, limit in zip(found, LIMITS[precision], strict=False)), text
    return text


def check_values(name, options):
    """SDPA in each precision, and with checkpointing, against the plain forward pass in fp32."""
    model, examples, said = small_model(name), ranked_examples(100 if options.tiny else 700), []
    expected = plain_pass(model, examples)
    for precision, checkpointing in [("fp32", False), ("bf16", False), ("bf16", True), ("fp16", False)]:
        engine = engine_for(model, precision)
        engine.checkpoint_above = 0 if checkpointing else None
        assert engine.scorer.level == "tree", f"in {precision} it reads {engine.scorer.level}, not a tree"
        found = errors(engine_pass(engine, examples), expected)
        said.append("checkpointed " * checkpointing + within_limits(found, precision))
    return f"errors of values and gradients: {'; '.join(said)}"


def check_4bit(options):
    model, examples = in_4_bits(small_model("llama").bfloat16()), ranked_examples(300)
    model = with_lora(model, init_lora_weights=False)
    expected = plain_pass(model, examples)
    engine = engine_for(model, "bf16")
    found = engine_pass(engine, examples)
    cosine = float(cosine_similarity(found[1], expected[1], 0))
    assert engine.scorer.level == "tree" and cosine > 0.99, f"level {engine.scorer.level}, cosine {cosine:.4f}"
    return f"{within_limits(errors(found, expected), 'bf16')}; the gradients' cosine is {cosine:.4f}"


def compiling_device():
    device = devices.pick_device()
    if device.type != "cpu" and not can_compile(device):
        raise Skipped("Triton has no kernels for this device")
    return device


def graphs_compiled():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@contextmanager
def only_compiled_kernels():
    """A context that fails if anything is compiled in it, or if a call falls back for want of a compiled kernel."""
    served, call, graphs = [], CompiledOnce.__call__, graphs_compiled()

    def counted(*arguments):
        output = call(*arguments)
        served.append(output is not None)
        return output

    with mock.patch.object(CompiledOnce, "__call__", counted):
        yield served
    assert served and all(served), f"{served.count(False)} of {len(served)} calls fell back to uncompiled code"
    assert graphs_compiled() == graphs, f"{graphs_compiled() - graphs} more kernels were compiled in mid-training"


def check_flex(name, options):
    """FlexAttention compiles once, and then serves every length. On a CPU it has no backward pass."""
    device, model, found = compiling_device(), small_model(name), []
    precision = "bf16" if devices.good_at_bf16(device) else "fp32"
    engine = engine_for(model, precision)
    calls = attention_calls(engine, ranked_examples(30))
    compile_flex(calls, [Tree.of(paths_of(ranked_examples(500)))], device)
    engine.scorer.attention = FlexMask
    assert graphs_compiled() == 1, f"it was compiled {graphs_compiled()} times"
    with only_compiled_kernels() as served:
        for prompt in (10, 333, 700) if options.tiny else (10, 333, 700, 1024, 1500):
            examples = ranked_examples(prompt)
            expected = plain_pass(model, examples)
            scores = engine.score_plan(engine.scorer.plan(examples), len(expected[0]))[:, 0].cpu()
            found.append(errors([scores], expected[:1]))
            for engine.checkpoint_above in () if device.type == "cpu" else (None, 0):
                found.append(errors(engine_pass(engine, examples), expected))
    worst = [np.max(column) for column in itertools.zip_longest(*found, fillvalue=0)]
    return f"compiled once for {len(served)} calls; {within_limits(worst, precision)}"


def check_compiled_head(options):
    """On the tiles of an accelerator, which are those that it is compiled for."""
    model, examples, said = small_model("llama", vocab_size=20_000), ranked_examples(30), []
    expected = plain_pass(model, examples)
    assert compile_head(compiling_device(), ()), "its kernels differ from the uncompiled ones"
    for precision in ("fp32", "bf16"):
        engine = engine_for(model, precision)
        engine.scorer.head.compiled = True
        with only_compiled_kernels(), mock.patch("prefnb.scoring.head._tile_shape", return_value=(4096, 16384)):
            said.append(within_limits(errors(engine_pass(engine, examples), expected), precision))
    return "; ".join(said)


# Whole runs


def preference_rows(workload, prompts, shrink=1):
    """Pairs, all those of a prompt together. Lengths range from half the mean to one and a half times it."""
    random, (prompt, answer, answers, _), rows = np.random.default_rng(0), WORKLOADS[workload], []

    def text(mean):  # the tiny tokenizer gives a token for each digit
        return "".join(map(str, random.integers(0, 10, round(mean / shrink * random.uniform(0.5, 1.5)))))

    for _ in range(prompts):
        question, ranked = text(prompt), [f"{place}{text(answer)}" for place in range(answers)]
        rows += [{"prompt": question, "chosen": a, "rejected": b} for a, b in itertools.combinations(ranked, 2)]
    return rows


def short_run(folder, callbacks=(), dropout=0.0, **settings):
    """The losses and gradient norms of four steps of DPO, each of several micro-batches."""
    usual = {"bf16": False, "micro_batch_tokens": 120, "learning_rate": 1e-3, "adam_epsilon": 1e-4, "logging_steps": 1}
    usual |= {"output_dir": f"{folder}/run", "cache_dir": f"{folder}/cache", "disable_dropout": not dropout}
    args = DPOConfig(**usual | settings, max_steps=4, disable_tqdm=True)
    model, rows = tiny_model(**small_sizes(), attention_dropout=dropout), preference_rows("short", BATCH, shrink=20)
    trainer = DPOTrainer(model, args, rows, processing_class=tiny_tokenizer(), callbacks=list(callbacks))
    trainer.train(resume_from_checkpoint=True)
    return trainer.history[["loss", "grad_norm"]].to_numpy(float)


def gap_between(ours, expected, allowed):
    gap = float(np.abs(ours / expected - 1).max())
    assert gap < allowed and expected[-1, 0] < 0.68, f"losses and norms {ours.tolist()} against {expected.tolist()}"
    return f"{gap:.0e}"


def check_half_precision(options):
    exact, said = short_run("fp32"), []
    for name in ("fp16", "bf16"):
        said.append(f"{name} {gap_between(short_run(name, **{name: True}), exact, 0.01 if name == 'fp16' else 0.05)}")
    return f"losses and norms differ from fp32's by: {', '.join(said)}"


class StopAfterTwo(prefnb.Callback):
    def on_step_end(self, run):
        if run.step == 2 and run.is_main:
            signal.raise_signal(signal.SIGTERM)


def stopped_and_resumed(folder, **settings):
    with suppress(prefnb.Interrupted):
        short_run(folder, [StopAfterTwo()], **settings)
        raise AssertionError("the run did not stop")
    return short_run(folder, **settings)


def check_resuming(options):
    """With dropout, so that the device's random state must come back, and with fp16's loss scale."""
    said = []
    for name, settings in {"dropout": {"dropout": 0.1}, "fp16": {"fp16": True}}.items():
        resumed, unbroken = stopped_and_resumed(f"{name}-resumed", **settings), short_run(name, **settings)
        said.append(f"{name} {gap_between(resumed, unbroken, 5e-3 if name == 'fp16' else 1e-4)}")
    return f"a resumed run differs from an unbroken one by: {', '.join(said)}"


def check_grpo(options):
    """A step on the device's own samples, against their policy gradient through the plain forward pass."""
    tokenizer, said = tiny_tokenizer(), []
    rows = [{"prompt": "What is two and two? " * 12 + f"And {n}?"} for n in range(4)]
    settings = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1, "temperature": 0.8}
    settings |= {"global_batch_size": 4, "max_completion_length": 24, "micro_batch_tokens": 96, "disable_tqdm": True}

    def reward(completion_ids, **columns):
        return [sum(ids) % 7 for ids in completion_ids]

    for precision in ("fp32", "bf16"):
        args = prefnb.GRPOConfig(f"grpo-{precision}", cache_dir="cache", bf16=precision == "bf16", **settings)
        trainer = prefnb.GRPOTrainer(tiny_model(**small_sizes()), reward, args, rows, processing_class=tokenizer)
        trainer.train()
        plain, rollouts = tiny_model(**small_sizes()).to(trainer.model.device), trainer.generation.rollouts
        for rollout in rollouts:
            ids, start = (
                torch.tensor([*rollout.prompt, *rollout.answers[0]], device=plain.device).long(),
                len(rollout.prompt),
            )
            loss = cross_entropy(plain(ids[None]).logits[0, start - 1 : -1] / 0.8, ids[start:], reduction="sum")
            (rollout.advantage * loss / sum(each.length for each in rollouts)).backward()
        pairs = list(zip(plain.parameters(), trainer.model.parameters(), strict=True))
        moved = torch.cat([(before - after).detach().flatten() for before, after in pairs])
        expected = torch.cat([before.grad.flatten() for before, _ in pairs])
        error = float((moved - expected).norm() / expected.norm())
        assert trainer.sampler.shares and error < LIMITS[precision][1], f"{precision}: the update is off by {error:.0e}"
        said.append(f"{precision} {error:.0e}")
    return f"the update differs from the plain one by: {', '.join(said)}"


def check_waits(options):
    """How often the host waits for the device in a step, by torch's own count."""
    if devices.device_kind() != "cuda":
        raise Skipped("only CUDA counts its synchronisations")
    waits = []

    class Count(prefnb.Callback):
        def on_step_begin(self, run):
            caught.clear()
            torch.cuda.set_sync_debug_mode("warn")

        def on_step_end(self, run):
            torch.cuda.set_sync_debug_mode("default")
            waits.append([f"{w.filename}:{w.lineno}" for w in caught if "synchronizing CUDA op" in str(w.message)])

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        short_run("waits", [Count()], bf16=None, use_peft=True)
    assert 1 <= len(waits[2]) <= 2, f"{len(waits[2])} waits, at {sorted(set(waits[2]))}"
    return f"{len(waits[2])} in a step"


def on_each_layout(folder, layouts):
    found = {name: stopped_and_resumed(f"{folder}/{name}", **settings) for name, settings in layouts.items()}
    total = ranks.summed(torch.ones(1, device=devices.pick_device()))
    return found, f"{int(total)} rank(s) over {torch.distributed.get_backend()}"


def check_ranks(layouts, fewest, options):
    """Each layout, stopped and resumed, against one process."""
    count = 2 if devices.device_kind() == "cpu" else min(2, devices.device_count())
    if any(layouts.values()):
        need("deepspeed")
    if count < fewest:
        raise Skipped(f"it takes {fewest} devices")
    found, where = prefnb.launch(on_each_layout, count, args=[os.getcwd(), layouts])
    alone = short_run("alone")
    gaps = ", ".join(f"{name} {gap_between(ours, alone, 1e-3)}" for name, ours in found.items())
    return f"{where} differ from one process by: {gaps}"


def check_backend(options):
    """The collective library starts and sums, even where there is one device."""
    ranks.join(devices.pick_device(), even_alone=True)
    values = torch.ones(4, device=devices.pick_device())
    torch.distributed.all_reduce(values)
    assert values.sum() == 4
    return f"{torch.distributed.get_backend()} works on one rank"


# Timings


def timed_model(shape, mode, options):
    (kind, sizes, tied), device = SHAPES[shape], devices.pick_device()
    config = {} if options.tiny else dict(zip(SIZES, sizes, strict=True), num_key_value_heads=8, head_dim=128)
    config |= {"tie_word_embeddings": tied, "max_position_embeddings": 8192}
    dtype = torch.bfloat16 if mode != "full" and devices.good_at_bf16(device) else torch.float32
    with torch.device("meta"):
        size = tiny_model(kind, **config).num_parameters()
    needed = size * (20 if mode == "full" else dtype.itemsize)  # in full: weights, gradients, AdamW, the reference
    if needed > (devices.free_memory(device) or math.inf):
        raise Skipped(f"its weights and state alone take {needed / 2**30:.0f} GiB")
    if mode == "4bit":
        need("bitsandbytes")
    with device:
        model = tiny_model(kind, **config, dtype=dtype)
    return in_4_bits(model) if mode == "4bit" else model


def shared_settings(options):
    constant = {"lr_scheduler_type": "constant", "max_steps": options.steps, "max_length": None}
    return constant | {"output_dir": "run", "logging_steps": 1, "disable_tqdm": True}


def prefnb_side(model, rows, mode, ends, options):
    class Clock(prefnb.Callback):
        def on_step_end(self, run):
            if run.step in (1, options.steps):
                ends.append(now())

    settings = {"shuffle": False, "save_steps": None, "group_by_prompt": len(rows) > BATCH * options.steps}
    args = DPOConfig(**shared_settings(options), **settings, cache_dir="cache")
    given = {"processing_class": tiny_tokenizer(), "peft_config": None if mode == "full" else lora_config()}
    trainer = DPOTrainer(model, args, rows, **given, callbacks=[Clock()])
    trainer.start()
    began = now()
    trainer.reference_pass()
    ahead = now() - began
    trainer.train()
    return {"losses": trainer.history["loss"].tolist(), "ahead": ahead, "how": describe(trainer.engine)}


def trl_side(model, rows, mode, ends, options):
    import datasets
    import trl

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step in (1, options.steps):
                ends.append(now())

    settings = {"train_sampling_strategy": "sequential", "save_strategy": "no", "report_to": "none"}
    settings |= {"bf16": devices.good_at_bf16(model.device), "use_cpu": model.device.type == "cpu"}
    settings["gradient_accumulation_steps"] = len(rows) // (BATCH * options.steps)
    given = {"ref_model": copy.deepcopy(model)} if mode == "full" else {"peft_config": lora_config()}
    given |= {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tiny_tokenizer()}
    args = trl.DPOConfig(**shared_settings(options), **settings)
    trainer = trl.DPOTrainer(model, args=args, callbacks=[Clock()], **given)
    trainer.train()
    return {"losses": [row["loss"] for row in trainer.state.log_history if "loss" in row]}


def padded_logps(model, tokenizer, rows):
    """`[rows, 2]`. Right padding needs no mask, and only the answers' positions go through the head."""

    def padded(lists, value=0):
        return pad_sequence([torch.tensor(ids) for ids in lists], True, value).to(model.device)

    prompts = tokenizer([row["prompt"] for row in rows for _ in range(2)]).input_ids
    texts = [row[side] for row in rows for side in ("chosen", "rejected")]
    answers = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts, add_special_tokens=False).input_ids]
    pairs = list(zip(prompts, answers, strict=True))
    ids, targets = padded([p + a for p, a in pairs]), padded(answers, -100)
    places = padded([range(len(p) - 1, len(p) + len(a) - 1) for p, a in pairs])
    with devices.autocast(model.device, torch.bfloat16 if devices.good_at_bf16(model.device) else torch.float32):
        hidden = model.get_decoder()(ids, use_cache=False).last_hidden_state
        logits = model.get_output_embeddings()(hidden.take_along_dim(places[..., None], 1))
    logps = -cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="none")
    return logps.view(len(rows), 2, -1).sum(-1)


def padded_side(model, rows, mode, ends, options):
    tokenizer, losses, step_size = tiny_tokenizer(), [], len(rows) // options.steps
    reference = copy.deepcopy(model) if mode == "full" else model
    as_reference = nullcontext if mode == "full" else with_lora(model).disable_adapter
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, weight_decay=0.0, fused=True)
    for step in range(options.steps):
        total = 0
        for start in range(step * step_size, (step + 1) * step_size, BATCH):
            pairs = rows[start : start + BATCH]
            with torch.no_grad(), as_reference():
                before = padded_logps(reference, tokenizer, pairs)
            chosen, rejected = (padded_logps(model, tokenizer, pairs) - before).unbind(1)
            loss = -logsigmoid(BETA * (chosen - rejected)).sum() / step_size
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(float(total))
        if step + 1 in (1, options.steps):
            ends.append(now())
    return {"losses": losses}


SIDES = {"prefnb": prefnb_side, "trl": trl_side, "padded": padded_side}


def timing(side, shape, mode, workload, options):
    device, ends, notices = devices.pick_device(), [], logging.handlers.BufferingHandler(1000)
    logging.getLogger("prefnb").addHandler(notices)
    rows = preference_rows(workload, BATCH * options.steps, shrink=40 if options.tiny else 1)
    model = timed_model(shape, mode, options)
    gc.collect()
    devices.release_memory(device)
    getattr(torch.get_device_module(device), "reset_peak_memory_stats", lambda: None)()
    began = now()
    with nullcontext() if side == "prefnb" else devices.any_length_attention():  # or cuDNN would flatter prefnb
        found = SIDES[side](model, rows, mode, ends, options)
    seconds = (ends[1] - ends[0]) / (options.steps - 1) + found.get("ahead", 0) / options.steps
    start_up = ends[1] - began - options.steps * seconds
    assert abs(found["losses"][0] - math.log(2)) < 0.05, f"the first loss is {found['losses'][0]}"
    found |= {"step": seconds, "start_up": start_up, "gib": devices.peak_memory(device) / 2**30}
    found["notices"] = [record.getMessage() for record in notices.buffer]
    retried = ", after running out of memory" * any("out of memory" in notice for notice in found["notices"])
    return found | {"text": f"{seconds:.3f} s a step, {start_up:.1f} s to start, {found['gib']:.1f} GiB{retried}"}


def comparison(ours, peer, workload):
    ratio, memory, aim = peer["step"] / ours["step"], ours["gib"] / peer["gib"], WORKLOADS[workload][3]
    gap = max(abs(one - other) for one, other in zip(ours["losses"], peer["losses"], strict=True))
    speed = f"{ratio:.2f} times as fast (aim {aim:g}: {'met' if ratio >= aim else 'MISSED'})"
    text = f"{speed} in {memory:.2f} of the memory ({'met' if memory <= 1 else 'MISSED'}); loss gap {gap:.0e}"
    return {"status": "ok" if gap < 0.05 else "FAILED", "text": text, "ratio": ratio, "memory": memory, "loss_gap": gap}


# Running the parts


def machine(options):
    device = devices.pick_device()
    versions = ", ".join(f"{library.__name__} {library.__version__}" for library in (torch, transformers, peft))
    missing = [name for name in ("deepspeed", "bitsandbytes", "trl") if not importlib.util.find_spec(name)]
    count = max(1, devices.device_count())
    return f"{count} x {devices.name_of(device)}; {versions}; not installed: {', '.join(missing) or 'nothing'}"


def all_parts(sides):
    """The checks by name, and for each timing its two sides. The timings that most people care for come first."""
    zero = {name: {"strategy": name} for name in ("zero1", "zero2", "zero3")}
    zero["offload"] = {"strategy": "zero3", "offload": True}
    axes = {axis: {f"{axis}_parallel_size": 2} for axis in ("tensor", "context", "pipeline")}
    checks = {f"flex-{name}": partial(check_flex, name) for name in ("llama", "gemma2")}
    checks |= {"compiled-head": check_compiled_head, "4bit": check_4bit}
    checks |= {f"sdpa-{name}": partial(check_values, name) for name in ARCHITECTURES}
    checks |= {"fp16-bf16": check_half_precision, "resuming": check_resuming, "waits": check_waits}
    checks["grpo"] = check_grpo
    checks |= {"nccl": check_backend, "ddp": partial(check_ranks, {"ddp": {}}, 2)}
    checks |= {"zero": partial(check_ranks, zero, 1), "model-parallel": partial(check_ranks, axes, 2)}
    timings = {
        f"time-{shape}-{mode}-{workload}": {side: partial(timing, side, shape, mode, workload) for side in sides}
        for mode, shape, workload in itertools.product(("lora", "full", "4bit"), SHAPES, WORKLOADS)
    }
    return {f"check-{name}": check for name, check in checks.items()}, timings


def serve(pipe, log):
    """A worker: its imports are done, and it waits for the one part that it will run."""
    name, part, options, folder = pipe.recv()
    with open(log, "a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.chdir(folder)
    print(f"== {name}", flush=True)
    began = time.monotonic()
    try:
        found = part(options)
        result = {"status": "ok", **(found if isinstance(found, dict) else {"text": found})}
    except Skipped as reason:
        result = {"status": "skipped", "text": str(reason)}
    except Exception as error:
        print(f"== {name}: {traceback.format_exc()}", flush=True)
        result = {"status": "FAILED", "text": f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"}
    pipe.send(result | {"seconds": round(time.monotonic() - began)})


class Runner:
    """Gives each part a fresh process, and records what comes of it."""

    def __init__(self, options, on_cpu):
        self.options, self.statuses, self.ready = options, {}, deque()
        self.deadline = time.monotonic() + 60 * options.minutes
        # A fork is instant, but is not safe beside an accelerator. There, workers do their imports ahead of their turn.
        self.context = multiprocessing.get_context("forkserver" if on_cpu and os.name == "posix" else "spawn")
        self.context.set_forkserver_preload(["device_check"])
        self.ahead = 0 if on_cpu else 3

    def worker(self):
        while len(self.ready) <= self.ahead:
            ours, theirs = self.context.Pipe()
            process = self.context.Process(target=serve, args=(theirs, self.options.out / "device_check.log"))
            process.start()
            theirs.close()
            self.ready.append((ours, process))
        return self.ready.popleft()

    def run(self, parts, at_once=1, seconds=math.inf):
        """The results of `parts` by name. Each may take so many `seconds`."""
        waiting, running, results = deque(parts.items()), {}, {}
        while waiting or running:
            if waiting and time.monotonic() >= self.deadline:
                name, _ = waiting.popleft()
                results[name] = self.record(name, {"status": "not run", "text": "--minutes ran out"})
            elif waiting and len(running) < at_once:
                (name, part), (pipe, process) = waiting.popleft(), self.worker()
                folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
                pipe.send((name, part, self.options, folder.name))
                running[pipe] = name, process, folder, min(self.deadline, time.monotonic() + seconds)
            else:
                ready = wait(list(running), 1)
                for pipe in [pipe for pipe, (*_, end) in running.items() if pipe in ready or time.monotonic() > end]:
                    name, process, folder, _ = running.pop(pipe)
                    results[name] = self.record(name, self.result(pipe, process))
                    folder.cleanup()
        return results

    def result(self, pipe, process):
        try:
            if pipe.poll():
                result = pipe.recv()
                process.join(5)
                return result
            late = time.monotonic() >= self.deadline
            return {"status": "not run" if late else "FAILED", "text": "--minutes ran out" if late else "it hangs"}
        except (EOFError, ConnectionError):
            process.join(10)
            return {"status": "FAILED", "text": f"its process ended with status {process.exitcode}"}
        finally:
            process.kill()
            process.join()

    def record(self, name, result):
        self.statuses[name] = result["status"]
        print(f"{result['status']:8}{name}: {result['text']}", flush=True)
        with (self.options.out / "device_check.jsonl").open("a") as file:
            print(json.dumps({"part": name, "tiny": self.options.tiny, **result}), file=file)
        return result

    def close(self):
        for _, process in self.ready:
            process.kill()


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", help="run the parts whose names contain one of these")
    parser.add_argument("--list", action="store_true", help="print the names of the parts")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, whose timings mean nothing")
    parser.add_argument("--minutes", type=float, default=9, help="stop after so long (default: 9)")
    parser.add_argument("--steps", type=int, help="steps in a timing (default: 5, or 2 with --tiny)")
    parser.add_argument("--peer", choices=["trl", "padded"], help="default: trl, if it is installed")
    parser.add_argument("--out", type=Path, default=os.environ.get("OUT", "."), help="default: $OUT, or else here")
    options = parser.parse_args()
    options.out, options.steps = options.out.resolve(), options.steps or (2 if options.tiny else 5)
    options.peer = options.peer or ("trl" if importlib.util.find_spec("trl") else "padded")
    if options.steps < 2:
        parser.error("--steps must be at least 2, since the first is not timed.")
    return parser, options


def main():
    parser, options = parse_options()
    checks, timings = all_parts(["prefnb", options.peer])
    for word in options.words:
        if not any(word in name for name in [*checks, *timings]):
            parser.error(f"no part has {word!r} in its name. See --list.")
    names = [name for name in [*checks, *timings] if any(word in name for word in options.words or [""])]
    if options.list:
        print(*names, sep="\n")
        return 0
    try:
        on_cpu = devices.device_kind() == "cpu"
    except prefnb.ConfigError as error:
        parser.error(str(error))
    if on_cpu and not options.tiny:
        parser.error("this machine has no accelerator. Use --tiny to try the script, or compare.py to time a CPU.")
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    if on_cpu:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # toy sizes are slower on more
    if options.tiny:
        print("Toy sizes: the timings, and whether they meet an aim, say nothing of real models.")
    runner = Runner(options, on_cpu)
    try:
        chosen = {"machine": machine} | {name: check for name, check in checks.items() if name in names}
        runner.run(chosen, at_once=1 if on_cpu else min(8, os.cpu_count()), seconds=math.inf if on_cpu else 240)
        for name in (name for name in names if name in timings):
            ours = runner.run({f"{name} prefnb": timings[name]["prefnb"]}).popitem()[1]
            if ours["status"] in ("ok", "FAILED"):
                peer = runner.run({f"{name} {options.peer}": timings[name][options.peer]}).popitem()[1]
                if ours["status"] == peer["status"] == "ok":
                    runner.record(name, comparison(ours, peer, name.rpartition("-")[2]))
    finally:
        runner.close()
    left = dict.fromkeys(name.split()[0] for name, status in runner.statuses.items() if status == "not run")
    if left:
        print(f"For the rest: python {sys.argv[0]} {' '.join(left)}")
    return int("FAILED" in runner.statuses.values())


if __name__ == "__main__":
    import device_check  # so that other processes find its functions under this name

    sys.exit(device_check.main())
