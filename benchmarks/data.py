"""Time and memory of packing, preparing and opening a token store.

    python benchmarks/data.py pack                      a million lengths, in each order
    python benchmarks/data.py packs FILE                how tightly a real file packs
    python benchmarks/data.py prepare 50000 500000      build a store of each size, and open it again

Each `prepare` figure comes from a process of its own, so that its peak memory is its own.
"""

import argparse
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import get_args

import numpy as np

from prefnb.data.config import PackingOrder, SupervisedDataConfig
from prefnb.data.encoding import tokenizer_from
from prefnb.data.packing import pack, packs_of
from prefnb.data.preparing import prepare

WORDS = "the of and to in is that it for on with as was by at from this be are or have not but what all one".split()  # noqa: SIM905


def timed(function, *args, **options):
    wall, cpu = time.perf_counter(), time.process_time()
    result = function(*args, **options)
    return result, f"{time.perf_counter() - wall:.2f} s ({time.process_time() - cpu:.2f} s of CPU)"


def pack_lengths(args):
    lengths = np.random.RandomState(0).lognormal(5.3, 0.9, args.count).astype(int).clip(2, args.size)
    for order in get_args(PackingOrder):
        packs, took = timed(pack, lengths, args.size, order)
        print(f"{order}: {took}; {packs.statistics}")


def pack_file(args):
    tokenizer = tokenizer_from(args.model)
    with tempfile.TemporaryDirectory() as cache:
        for order in get_args(PackingOrder):
            config = SupervisedDataConfig(packed_sequence_size=args.size, packing_order=order, cache_dir=cache)
            print(
                f"{order}: {packs_of(prepare(args.file, tokenizer, config, job='sft', quiet=True), config).statistics}"
            )


def write_rows(path, count, chat):
    """Distinct rows of 10 to 60 words of prompt, and as many of answer."""
    draw = random.Random(0)
    with open(path, "w") as file:
        for number in range(count):
            prompt, answer = (" ".join(draw.choices(WORDS, k=draw.randint(10, 60))) for _ in range(2))
            row = {"prompt": f"{number}: {prompt}", "completion": f" {answer}"}
            turns = [
                {"role": role, "content": text} for role, text in zip(["user", "assistant"], row.values(), strict=True)
            ]
            print(json.dumps({"messages": turns} if chat else row), file=file)


def peak_gib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def prepare_once(path, args):
    tokenizer = tokenizer_from(args.model)
    config = SupervisedDataConfig(cache_dir=path.parent / "cache", dataset_num_proc=args.workers)
    before = peak_gib()
    store, took = timed(prepare, path, tokenizer, config, job="sft", quiet=True)
    return f"{took}, peak {peak_gib():.2f} GiB ({before:.2f} before), {store.lengths.sum():,} tokens"


def prepare_rows(args):
    for count in args.counts:
        with tempfile.TemporaryDirectory() as folder:
            write_rows(path := Path(folder, "rows.jsonl"), count, args.chat)
            for what in ("prepare", "open again"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    print(f"{count:,} rows, {what}: {fresh.submit(prepare_once, path, args).result()}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--size", type=int, default=2048, help="tokens in a pack")
    commands = parser.add_subparsers(required=True)
    lengths, file, rows = (commands.add_parser(name) for name in ("pack", "packs", "prepare"))
    lengths.add_argument("--count", type=int, default=1_000_000)
    file.add_argument("file")
    rows.add_argument("counts", type=int, nargs="+")
    rows.add_argument("--workers", type=int, help="dataset_num_proc; CPU time and memory are then the parent's alone")
    rows.add_argument("--chat", action="store_true", help="rows of messages instead of text")
    for command, function in [(lengths, pack_lengths), (file, pack_file), (rows, prepare_rows)]:
        command.set_defaults(function=function)
    args = parser.parse_args()
    args.function(args)
