"""How the scorer's cost grows, and how fast this CPU's two matrix libraries are.

    python benchmarks/scaling.py rows       DPO on 32 pairs and on 320
    python benchmarks/scaling.py answers    an 8,192-token prompt with 1 answer and with 16
    python benchmarks/scaling.py layers     a step on 80 thin layers with LoRA and checkpointing, beside transformers
    python benchmarks/scaling.py products   MKL and oneDNN on the shape of a feed-forward layer

Otherwise the model is a random Llama of four layers and width 256. Each figure comes from a process of its own.
"""

import argparse
import copy
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import sides
import torch

import prefnb
from prefnb.data.examples import Tokenized
from prefnb.distributed import devices
from prefnb.scoring.cpu import product, tuned
from prefnb.scoring.scorer import Scorer
from prefnb.testing import tiny_model, tiny_tokenizer

SHAPE = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "head_dim": 64, "vocab_size": 4096}


def dialogue(count):
    """Pairs with the lengths of hh-rlhf: a mean of 123 tokens in a prompt, and of 43 in an answer."""
    random = np.random.default_rng(0)

    def text(least, mean):  # the tiny tokenizer gives a token for each digit
        return "".join(map(str, random.integers(0, 10, least + min(int(random.exponential(mean - least)), 5 * mean))))

    return [{"prompt": text(30, 123), "chosen": text(3, 42), "rejected": text(3, 42)} for _ in range(count)]


def since(start):
    return f"{time.perf_counter() - start:.1f} s, {devices.peak_memory(devices.pick_device()) / 2**30:.2f} GiB"


def rows(count):
    _ = prefnb.DPOTrainer  # imported before the clock starts
    with tempfile.TemporaryDirectory() as folder:
        job = sides.Job("dpo", tiny_model(**SHAPE), dialogue(count), folder, tokenizer=tiny_tokenizer())
        start = time.perf_counter()
        sides.run_prefnb(job)
        return f"{count} pairs: {since(start)}"


def answers(count):
    random, model = np.random.default_rng(0), tiny_model(**SHAPE, max_position_embeddings=8448)
    example = Tokenized.of(random.integers(3, 384, 8192), *random.integers(3, 384, (count, 64)))
    scorer = Scorer(model.to(devices.pick_device()))
    [batches] = scorer.plan([example])
    start = time.perf_counter()
    with tuned(model):
        for batch in batches:
            scorer(batch.examples)[:, 0].sum().backward()
    model.lm_head.weight.grad.sum().item()  # waits for the device
    return f"{count} answers of 64 tokens, forward and backward: {since(start)}"


def layers(count):
    """Here nearly all the time is Python's, as it is for a model of any width on a fast GPU."""
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(tiny_model(num_hidden_layers=count), LoraConfig(target_modules="all-linear"))
    plain, ours, theirs = copy.deepcopy(model).train(), [], []
    plain.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW([weight for weight in plain.parameters() if weight.requires_grad], fused=True)
    ids = torch.randint(3, len(tiny_tokenizer()), (2, 32))

    class InTurn(prefnb.Callback):
        def on_step_begin(self, run):
            start = time.perf_counter()
            plain(input_ids=ids, labels=ids, use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
            optimizer.step()
            optimizer.zero_grad()
            self.start = time.perf_counter()
            theirs.append(self.start - start)

        def on_step_end(self, run):
            ours.append(time.perf_counter() - self.start)

    with tempfile.TemporaryDirectory() as folder:
        quiet = {"cache_dir": folder, "save_steps": None, "disable_tqdm": True, "bf16": False}
        args = prefnb.SFTConfig(folder, max_steps=12, global_batch_size=2, gradient_checkpointing=True, **quiet)
        data = [{"input_ids": row} for row in ids.tolist()]
        prefnb.SFTTrainer(model, args, data, processing_class=tiny_tokenizer(), callbacks=InTurn()).train()
    ours, theirs = statistics.median(ours[2:]), statistics.median(theirs[2:])
    return (
        f"{count} layers: {1000 * ours:.0f} ms a step, {ours / theirs:.2f} times transformers' {1000 * theirs:.0f} ms"
    )


def products(library):
    os.environ["PREFNB_ONEDNN"] = str(int(library == "oneDNN"))
    x, weight, times = torch.randn(1000, 576), torch.randn(1536, 576), []
    for _ in range(100):
        start = time.perf_counter()
        product(x, weight)
        times.append(time.perf_counter() - start)
    return f"{library}: {2 * x.numel() * len(weight) / min(times) / 1e9:.0f} GFLOP/s"


if __name__ == "__main__":
    cases = {"rows": (rows, [32, 320]), "answers": (answers, [1, 16]), "products": (products, ["MKL", "oneDNN"])}
    cases["layers"] = (layers, [80])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=cases)
    measure, sizes = cases[parser.parse_args().what]
    for size in sizes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(measure, size).result())
