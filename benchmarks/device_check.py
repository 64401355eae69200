"""Check prefnb's fast paths on this machine's device, then time DPO against a padded two-row baseline.

    python benchmarks/device_check.py            on a GPU: a few minutes, most of them compiling
    python benchmarks/device_check.py --tiny     a toy model, to try the script itself; this runs on a CPU too

Every model is built from a config and all text is random, so nothing is downloaded. The exit status is the number of
checks that failed. On a CPU, FlexAttention has no backward pass, so only its compiled forward pass is checked.
"""

import argparse
import gc
import math
import sys
import tempfile
import time
import traceback
from functools import partial

import numpy as np
import sides
import torch

from prefnb.data.examples import Tokenized
from prefnb.distributed import devices
from prefnb.scoring.accelerators import can_compile
from prefnb.scoring.checking import plain_logps
from prefnb.scoring.scorer import Scorer
from prefnb.scoring.tree import paths_of
from prefnb.testing import tiny_model, tiny_tokenizer

SMALL = {"hidden_size": 128, "head_dim": 64, "initializer_range": 0.05}
ARCHITECTURES = {
    "llama": {},
    "mistral": {"sliding_window": 200},
    "gemma2": {"sliding_window": 200, "attn_logit_softcapping": 1.0},
    "gpt_oss": {"sliding_window": 200},
}
SMOLLM2 = {  # the shape of SmolLM2-135M
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}


def examples_of(prompt):
    random = np.random.default_rng(prompt)
    return [Tokenized.of(*(random.integers(3, 384, n) for n in (size, 9, 70, 140))) for size in (prompt, 20)]


def error(ours, expected):
    return float((ours - expected).detach().norm() / expected.detach().norm())


def gradient(model, logps):
    weights = torch.linspace(-1, 1, len(logps), device=logps.device)
    found = torch.autograd.grad(logps @ weights, list(model.parameters()), materialize_grads=True)
    return torch.cat([each.flatten() for each in found])


def own_numbers(device, name, precision, checkpointing=False):
    """Values and gradients against the plain forward pass in fp32."""
    model, examples = tiny_model(name, **SMALL, **ARCHITECTURES[name]).to(device), examples_of(300)
    expected = plain_logps(model, paths_of(examples))
    expected_gradient = gradient(model, expected)
    if checkpointing:
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    scorer = Scorer(model.train())
    with devices.autocast(device, precision):
        scorer.check(examples)
        logps = scorer(examples)[:, 0]
    errors = error(logps, expected), error(gradient(model, logps), expected_gradient)
    fastest = scorer.level == ("flex" if can_compile(device) else "tree") and scorer.head.compiled == can_compile(
        device
    )
    limits = (1e-5, 1e-4) if precision == torch.float32 else (0.01, 0.15)
    passed = fastest and errors[0] < limits[0] and errors[1] < limits[1]
    return passed, f"level {scorer.level}, values {errors[0]:.0e}, gradients {errors[1]:.0e}"


def compiled_forward(device, name):
    """FlexAttention against the blocks at many lengths, and how often it compiles."""
    scorer = Scorer(tiny_model(name, **SMALL, **ARCHITECTURES[name]).to(device))
    scorer.check()
    scorer.head.compiled, worst = False, 0.0
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for prompt in (100, 171, 256, 333, 500):  # all in the bucket of 1,024 tokens
        found = []
        for scorer.level in ("flex", "tree"):
            with torch.no_grad():
                found.append(scorer(examples_of(prompt))[:, 0])
        worst = max(worst, error(*found))
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs
    return worst < 1e-5 and graphs <= 2, f"values {worst:.0e}, compiled {graphs} times for 5 lengths"


def compiled_head(device):
    scorer, examples, found = Scorer(tiny_model("gemma2", vocab_size=20_000).to(device)), examples_of(30), []
    scorer.check()
    scorer.level = "tree"
    for scorer.head.compiled in (True, False):
        logps = scorer(examples)[:, 0]
        found.append((logps, gradient(scorer.model, logps)))
    errors = [error(*pair) for pair in zip(*found, strict=True)]
    return max(errors) < 1e-5, f"values {errors[0]:.0e}, gradients {errors[1]:.0e}"


def dialogue(count):
    """Pairs with the lengths of hh-rlhf: a mean of 123 tokens in a prompt, and of 43 in an answer."""
    random = np.random.default_rng(0)

    def text(least, mean):  # the tiny tokenizer gives a token for each digit
        return "".join(map(str, random.integers(0, 10, least + min(int(random.exponential(mean - least)), 5 * mean))))

    return [{"prompt": text(30, 123), "chosen": text(3, 42), "rejected": text(3, 42)} for _ in range(count)]


def against_padded(device, args):
    """Each side runs twice, and the second run is timed: the first compiles and warms up."""
    rows, bf16, seconds, losses = dialogue(args.rows), devices.good_at_bf16(device), {}, {}
    for run, options in [(sides.run_prefnb, {"micro_batch_tokens": args.micro_batch_tokens}), (sides.run_padded, {})]:
        for _ in range(2):
            model = tiny_model(**({} if args.tiny else SMOLLM2), max_position_embeddings=2048).to(device)
            with tempfile.TemporaryDirectory() as folder:
                job = sides.Job("dpo", model, rows, folder, args.batch, bf16, 1e-6, tiny_tokenizer(), options)
                start = time.perf_counter()
                losses[run] = run(job).losses
                seconds.setdefault(run, []).append(time.perf_counter() - start)
            del model, job
            gc.collect()
            devices.release_memory(device)
    (first, ours), (_, padded) = seconds.values()
    gap = max(abs(a - b) for a, b in zip(*losses.values(), strict=True))
    passed = gap < (0.02 if bf16 else 1e-4) and abs(losses[sides.run_prefnb][0] - math.log(2)) < (
        0.01 if bf16 else 1e-5
    )
    times = f"prefnb {ours:.1f} s ({first:.1f} s cold), padded {padded:.1f} s"
    return passed, f"{times}: {padded / ours:.2f} times as fast in {'bf16' if bf16 else 'fp32'}, loss gap {gap:.0e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--rows", type=int, help="pairs to time (default: 1024, or 16 with --tiny)")
    parser.add_argument("--batch", type=int, help="pairs in a step (default: 32, or 8 with --tiny)")
    parser.add_argument("--micro-batch-tokens", type=int, default=8192)
    args, device = parser.parse_args(), devices.pick_device()
    args.rows, args.batch = args.rows or (16 if args.tiny else 1024), args.batch or (8 if args.tiny else 32)
    if device.type == "cpu" and not args.tiny:
        parser.error("this machine has no accelerator. Use --tiny to try the script, or compare.py to time a CPU.")
    name_of = getattr(torch.get_device_module(device), "get_device_name", str)
    print(f"{name_of(device)}, torch {torch.__version__}")

    checks = {}
    for name in ARCHITECTURES:
        for precision in (torch.float32, torch.bfloat16):
            checks[f"{name} in {precision}"] = partial(own_numbers, device, name, precision)
    checks["llama with gradient checkpointing"] = partial(own_numbers, device, "llama", torch.float32, True)
    if device.type == "cpu" or can_compile(device):
        checks |= {f"compiled FlexAttention, {n}": partial(compiled_forward, device, n) for n in ("mistral", "gemma2")}
        checks["compiled head"] = partial(compiled_head, device)
    checks["DPO against padded rows"] = partial(against_padded, device, args)

    failures = 0
    for title, check in checks.items():
        try:
            passed, found = check()
        except Exception as failure:
            traceback.print_exc()
            passed, found = False, type(failure).__name__
        failures += not passed
        print(f"{'ok    ' if passed else 'FAILED'} {title}: {found}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main())
