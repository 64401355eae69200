"""Run prefnb and TRL in turn on a file, and print both times, peak memory, the ratios and the loss gap.

    python benchmarks/compare.py pairs.jsonl --rows 32                   DPO, against TRL
    python benchmarks/compare.py pairs.jsonl --sides prefnb cached trl   also with the reference table cached
    python benchmarks/compare.py votes.jsonl --job ranked --batch 1      pair rows, grouped by prompt
    python benchmarks/compare.py completions.jsonl --job sft             packed SFT, against TRL

Each run is a process of its own, timed from loading the model to the last update. With `--results`, runs are added to
a file and the report covers all of them, so a long comparison can be made one side at a time.
"""

import argparse
import contextlib
import importlib
import itertools
import json
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

SIDES = {
    "prefnb": "prefnb with its default settings and an empty cache",
    "cached": "the same again, with the cache that the run before it left",
    "mkl": "prefnb with PREFNB_ONEDNN=0: the matrix kernels that TRL uses",
    "trl": "TRL",
}


def measure(side, task, rows, folder, options):
    """One timed run. Libraries are imported before the clock starts."""
    if side == "mkl":
        os.environ["PREFNB_ONEDNN"] = "0"
    import sides
    import torch

    from prefnb.distributed import devices

    if side == "trl":
        _ = importlib.import_module("trl").DPOTrainer, importlib.import_module("trl").SFTTrainer
    else:
        _ = importlib.import_module("prefnb").DPOTrainer, importlib.import_module("prefnb").SFTTrainer
    run = sides.run_trl if side == "trl" else sides.run_prefnb
    job = sides.Job(
        task["job"],
        task["model"],
        rows,
        folder,
        task["batch"],
        task["bf16"],
        task["rate"],
        options=options,
        lora=task["lora"],
        reward=task["reward"],
    )
    with contextlib.redirect_stdout(sys.stderr):
        start = time.perf_counter()
        outcome = run(job)
        seconds = time.perf_counter() - start
    device = devices.pick_device()
    found = {"seconds": seconds, "gib": devices.peak_memory(device) / 2**30, "losses": outcome.losses}
    found["device"] = f"{device.type}, {torch.get_num_threads()} threads"
    if outcome.trainer and not job.lora and not job.reward:
        passes = {"dpo": 4, "ranked": 4, "sft": 6}[task["job"]] - (side == "cached" and task["job"] != "sft")
        step = len(rows) if task["job"] == "sft" else task["batch"]
        found |= {"flop": passes * forward_flop(outcome.trainer, step), "peak": matrix_peak(device, task["bf16"])}
    return found


def with_reward_head(name, folder):
    """Save the model with a new scalar head, so that both sides start from the same one."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed

    set_seed(0)
    AutoModelForSequenceClassification.from_pretrained(name, num_labels=1).save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


def forward_flop(trainer, step):
    """The matrix operations that one forward pass over the data cannot do without: each distinct token once."""
    from prefnb.scoring.tree import Tree, paths_of

    model, data = trainer.model, list(trainer.train_data)
    head, config = model.get_output_embeddings().weight, model.config
    body = sum(p.numel() for p in model.parameters() if p.ndim > 1 and p.shape != head.shape)
    trees = [Tree.of(paths_of(data[start : start + step])) for start in range(0, len(data), step)]
    attention = 2 * config.num_hidden_layers * config.hidden_size
    return sum(2 * (body * len(t) + head.numel() * len(t.asked) + attention * int((t.depth + 1).sum())) for t in trees)


def matrix_peak(device, bf16=False):
    """Operations per second in a large square product, by the kernel that prefnb uses."""
    import torch

    from prefnb.scoring.cpu import product

    size = 2048 if device.type == "cpu" else 8192
    x, times = torch.randn(size, size, device=device, dtype=torch.bfloat16 if bf16 else torch.float32), []
    for _ in range(10):
        start = time.perf_counter()
        product(x, x)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def spread(values, digits):
    """The median, with the range if there are several."""
    text = f"{statistics.median(values):.{digits}f}"
    return text if len(values) == 1 else f"{text} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def report(runs):
    by_side = {}
    for run in runs:
        label = " ".join([run["side"], *(f"{name}={value}" for name, value in run["options"].items())])
        by_side.setdefault(label, []).append(run)
    for label, found in by_side.items():
        line = f"{label:8} {spread([r['seconds'] for r in found], 1)} s, {spread([r['gib'] for r in found], 2)} GiB"
        if "flop" in found[0]:
            peak = max(r["peak"] for r in found)
            share = spread([100 * r["flop"] / r["seconds"] / peak for r in found], 0)
            line += f", {share}% of a matrix peak of {peak / 1e9:.0f} GFLOP/s"
        print(f"{line}   [runs: {len(found)}; {found[0]['device']}]")
    rivals = [found for found in by_side.values() if found[0]["side"] == "trl"]
    if not rivals:
        return
    fastest = min(rivals, key=lambda found: statistics.median(r["seconds"] for r in found))
    for label, found in by_side.items():
        if found in rivals:
            continue
        pairs = list(itertools.product(found, fastest))
        gap = max(abs(a - b) for ours, rival in pairs for a, b in zip(ours["losses"], rival["losses"], strict=True))
        speed = spread([rival["seconds"] / ours["seconds"] for ours, rival in pairs], 2)
        memory = spread([ours["gib"] / rival["gib"] for ours, rival in pairs], 2)
        print(
            f"{label} against {fastest[0]['side']}: {speed} times as fast, {memory} of the memory, loss gap {gap:.1e}"
        )


def main():
    epilog = "sides: " + "; ".join(f"{name}: {what}" for name, what in SIDES.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path, help="JSONL in a layout that both sides read")
    parser.add_argument("--job", choices=["dpo", "ranked", "sft"], default="dpo")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--batch", type=int, default=8, help="examples in a step; for SFT a step is all the rows")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rate", type=float, default=1e-6, help="learning rate")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--lora", action="store_true", help="rank 16 on every linear layer, on both sides")
    parser.add_argument("--reward", action="store_true", help="train a reward model on the pairs, not DPO")
    parser.add_argument("--sides", nargs="*", choices=SIDES, help="in this order; none: only report")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--trl", type=json.loads, default={}, metavar="JSON", help="other settings for TRL's config")
    parser.add_argument("--prefnb", type=json.loads, default={}, metavar="JSON", help="other settings for prefnb's")
    parser.add_argument("--results", type=Path, help="a JSONL file that keeps runs from one call to the next")
    args = parser.parse_args()
    order = ["prefnb", "trl"] if args.sides is None else args.sides
    if any(side == "cached" and "prefnb" not in order[:at] for at, side in enumerate(order)):
        parser.error("cached needs a run of prefnb before it")

    with args.file.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in itertools.islice(filter(str.strip, lines), args.rows)]
    task = {"file": args.file.name, "rows": len(rows)}
    task |= {name: getattr(args, name) for name in ("job", "batch", "model", "rate", "bf16", "lora", "reward")}
    kept = args.results.read_text().splitlines() if args.results and args.results.exists() else []
    runs = [run for run in map(json.loads, kept) if run["task"] == task]
    with tempfile.TemporaryDirectory() as folder:
        model = with_reward_head(args.model, f"{folder}/classifier") if args.reward and order else args.model
        for side in order * args.repeats:
            for name in ["run"] if side == "cached" else ["run", "cache"] if side in ("prefnb", "mkl") else []:
                shutil.rmtree(Path(folder, name), ignore_errors=True)
            options = args.trl if side == "trl" else args.prefnb
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found = process.submit(measure, side, task | {"model": model}, rows, folder, options).result()
            runs.append({"task": task, "side": side, "options": options, **found})
            if args.results:
                with args.results.open("a") as file:
                    print(json.dumps(runs[-1]), file=file)
    print(", ".join(f"{name} {value}" for name, value in task.items()))
    report(runs)


if __name__ == "__main__":
    main()
