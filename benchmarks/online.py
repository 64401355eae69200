"""Time whole GRPO steps, sampling included, in prefnb and in TRL, and print both with peak memory and the ratios.

    python benchmarks/online.py prompts.jsonl                       2 steps of 4 prompts x 8 answers of up to 96 tokens
    python benchmarks/online.py prompts.jsonl --trl-rows 1 2 4 8    also look for TRL's fastest micro-batch

Each row has a `prompt`. Each side has a process of its own, and trains all the weights in fp32. The time runs from the
start of `train` to the last update, so prefnb's self-checks count. TRL runs without gradient checkpointing, and its
fastest run is the one compared. The reward differs between any two answers, so prefnb can leave none out. The sides
draw other answers, whose mean lengths are printed.
"""

import argparse
import contextlib
import importlib
import itertools
import json
import multiprocessing
import sys
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def arbitrary(completion_ids, **kwargs):
    return [zlib.crc32(repr([at, ids]).encode()) / 2**32 for at, ids in enumerate(completion_ids)]


def measure(side, micro_batch, rows, options):
    """One timed run of the same script, with either library."""
    import torch
    from datasets import Dataset

    from prefnb.distributed import devices

    library, device = importlib.import_module(side), devices.pick_device()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        args = library.GRPOConfig(
            output_dir=f"{folder}/run",
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=options.prompts * options.answers // micro_batch,
            num_generations=options.answers,
            max_completion_length=options.tokens,
            max_steps=options.steps,
            shuffle_dataset=False,
            bf16=False,
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": torch.float32},
            use_cpu=device.type == "cpu",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **(options.trl if side == "trl" else {"cache_dir": f"{folder}/cache", **options.prefnb}),
        )
        trainer = library.GRPOTrainer(options.model, arbitrary, args, Dataset.from_list(rows))
        start, cpu_start = time.perf_counter(), time.process_time()
        trainer.train()
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    lengths = [row["completions/mean_length"] for row in trainer.state.log_history if "completions/mean_length" in row]
    return {
        "seconds": seconds / options.steps,
        "cpu": cpu_seconds / options.steps,
        "gib": devices.peak_memory(device) / 2**30,
        "length": sum(lengths) / len(lengths),
        "device": f"{device.type}, {torch.get_num_threads()} threads",
    }


def run(label, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        found = process.submit(measure, *arguments).result()
    print(
        f"{label:22} {found['seconds']:.1f} s a step ({found['cpu']:.1f} s of CPU), {found['gib']:.2f} GiB, "
        f"{found['length']:.0f} tokens an answer   [{found['device']}]",
        flush=True,
    )
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path, help="JSONL with a prompt in each row")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--prompts", type=int, default=4, help="in a step")
    parser.add_argument("--answers", type=int, default=8, help="to each prompt")
    parser.add_argument("--tokens", type=int, default=96, help="at most, in an answer")
    parser.add_argument("--trl-rows", type=int, nargs="*", default=[4], help="sizes of TRL's micro-batch to try")
    parser.add_argument("--trl", type=json.loads, default={}, metavar="JSON", help="other settings for TRL's config")
    parser.add_argument("--prefnb", type=json.loads, default={}, metavar="JSON", help="other settings for prefnb's")
    options = parser.parse_args()
    if any(size < 1 or options.prompts * options.answers % size for size in options.trl_rows):
        parser.error("each of --trl-rows must divide the answers in a step")

    with options.file.open(encoding="utf-8") as lines:
        rows = [
            json.loads(line) for line in itertools.islice(filter(str.strip, lines), options.prompts * options.steps)
        ]
    print(f"{options.file.name}: {options.steps} steps of {options.prompts} x {options.answers}, {options.model}")
    ours = run("prefnb", "prefnb", options.answers, rows, options)
    rivals = [run(f"trl, {size} rows at a time", "trl", size, rows, options) for size in options.trl_rows]
    if rivals:
        fastest = min(rivals, key=lambda found: found["seconds"])
        speed, memory = fastest["seconds"] / ours["seconds"], ours["gib"] / fastest["gib"]
        print(f"prefnb against TRL's fastest: {speed:.2f} times as fast, {memory:.2f} of the memory")


if __name__ == "__main__":
    main()
