"""Time DPO on hybrid models, on the prefix tree and on padded rows, and print the ratio and the loss gap.

    python benchmarks/hybrids.py pairs.jsonl                      small random Qwen3.5, LFM2 and Bamba models
    python benchmarks/hybrids.py pairs.jsonl --models a/folder    a model of your own, with its tokenizer

A run is timed from making the trainer to the last update, the reference pass and the self-check included, with an empty
cache. The sides take turns. Both get a budget in which a pair fits whole, so that the rows need no extra pass.
"""

import argparse
import itertools
import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

import prefnb
from prefnb.scoring.scorer import Scorer
from prefnb.testing import tiny_model, tiny_tokenizer

SIZES = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "max_position_embeddings": 16384}
RANDOM = {
    "qwen3_5_text": {
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "head_dim": 32,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "lfm2": {"layer_types": ["conv"] * 3 + ["full_attention"]},
    "bamba": {"attn_layer_indices": [3], "mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 64},
}


def timed_run(name, rows, level, options):
    """Wall seconds, CPU seconds and the losses of one run."""
    check = Scorer.check

    def check_and_set_level(scorer, probe=()):
        check(scorer, probe)
        if scorer.level != "tree":
            raise SystemExit(f"{name} cannot read a prefix tree.")
        scorer.level = level

    model, tokenizer = (tiny_model(name, **SIZES | RANDOM[name]), tiny_tokenizer()) if name in RANDOM else (name, None)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Scorer, "check", check_and_set_level):
        os.environ["PREFNB_CACHE"] = f"{folder}/cache"
        args = prefnb.DPOConfig(
            output_dir=f"{folder}/run",
            num_train_epochs=1,
            global_batch_size=options.batch,
            micro_batch_tokens=options.tokens,
            max_length=None,
            learning_rate=1e-4,
            logging_steps=1,
            disable_tqdm=True,
        )
        wall, cpu = time.perf_counter(), time.process_time()
        trainer = prefnb.DPOTrainer(model, args=args, train_dataset=rows, processing_class=tokenizer)
        trainer.train()
        return time.perf_counter() - wall, time.process_time() - cpu, trainer.history["loss"].dropna().tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path, help="JSONL of preference pairs")
    parser.add_argument("--models", nargs="+", default=list(RANDOM))
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=4096, help="micro_batch_tokens")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with options.file.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in itertools.islice(lines, options.rows)]
    for name in options.models:
        timed_run(name, rows[:1], "tree", options)  # imports, and kernels that compile
        runs = [[timed_run(name, rows, level, options) for level in ("tree", "rows")] for _ in range(options.repeats)]
        gap = max(abs(a - b) for tree, padded in runs for a, b in zip(tree[2], padded[2], strict=True))
        for column, clock in enumerate(["wall", "CPU"]):
            tree, padded = (statistics.median(run[side][column] for run in runs) for side in (0, 1))
            print(f"{name}, {clock} time: tree {tree:.1f} s, rows {padded:.1f} s, {padded / tree:.2f} times as fast")
        print(f"{name}: loss gap {gap:.1e}; {len(rows)} pairs, {torch.get_num_threads()} threads", flush=True)


if __name__ == "__main__":
    main()
