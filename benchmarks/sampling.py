"""Time the sampler beside transformers' `generate`, on the same prompts, and print the ratio.

    python benchmarks/sampling.py prompts.jsonl                   4 prompts, 8 answers each, of at most 96 tokens
    python benchmarks/sampling.py prompts.jsonl --model a/folder --prompts 32 --new-tokens 512 --dtype bfloat16

The file is any data with prompts. The sides take turns, after a short warm-up that includes the sampler's self-check.
Both sample at temperature 1 from the whole vocabulary, and stop at the same tokens. Their random numbers differ, so
the tokens that each side wrote are printed too.
"""

import argparse
import statistics
import time

import torch

import prefnb
from prefnb.data.config import DataConfig
from prefnb.data.tokenizing import ExampleTokenizer
from prefnb.distributed import devices
from prefnb.generation.drawing import Request, SamplingSettings
from prefnb.generation.sampler import Sampler
from prefnb.models.loading import load_tokenizer


def by_sampler(sampler, prompts, answers, new_tokens, seed):
    """Sample, and return the number of tokens written."""
    requests = [Request(prompt, stream) for prompt in prompts for stream in range(answers)]
    return sum(len(each.ids) for each in sampler(requests, SamplingSettings(max_new_tokens=new_tokens), seed))


def by_generate(sampler, prompts, answers, new_tokens, seed):
    """The same by `generate`, in one batch that is padded on the left."""
    model, texts = sampler.model, [torch.tensor(prompt).long() for prompt in prompts]
    ids, mask = (
        torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left").to(model.device)
        for rows in (texts, [torch.ones_like(text) for text in texts])
    )
    plain = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    ends = {"max_new_tokens": new_tokens, "eos_token_id": sampler.stops, "pad_token_id": sampler.stops[0]}
    torch.manual_seed(seed)
    written = model.generate(ids, attention_mask=mask, num_return_sequences=answers, **plain, **ends)
    stopped = torch.isin(written[:, ids.shape[1] :].cpu(), torch.tensor(sampler.stops)).long()
    return int((stopped.cumsum(1) - stopped == 0).sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    for name, default in {"prompts": 4, "answers": 8, "new-tokens": 96, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    device, tokenizer = devices.pick_device(), load_tokenizer(options.model, None)
    model = prefnb.load_model(options.model, dtype=options.dtype).to(device).eval()
    tokenize, examples = ExampleTokenizer(tokenizer, DataConfig(max_length=None)), prefnb.load_examples(options.data)
    prompts = [tokenize.prompt(examples[index].prompt) for index in range(options.prompts)]
    sampler, sides = Sampler(model, tokenizer), {"prefnb": by_sampler, "generate": by_generate}
    runs = {name: [] for name in sides}
    for side in sides.values():
        side(sampler, [prompts[0][:8]], 2, 4, seed=0)
    for seed in range(options.repeats):
        for name, side in sides.items():
            wall, cpu = time.perf_counter(), time.process_time()
            tokens = side(sampler, prompts, options.answers, options.new_tokens, seed)
            runs[name].append((time.perf_counter() - wall, time.process_time() - cpu, tokens))

    print(f"{devices.name_of(device)}, {options.threads} threads, prompts of {[len(each) for each in prompts]} tokens")
    medians = {name: [statistics.median(column) for column in zip(*rows, strict=True)] for name, rows in runs.items()}
    for name, (wall, cpu, tokens) in medians.items():
        print(f"{name:9} {wall:7.2f} s  {cpu:7.2f} CPU s  {tokens:7.0f} tokens")
    ours, theirs = medians.values()
    print(f"ratio     {theirs[0] / ours[0]:7.2f}    {theirs[1] / ours[1]:7.2f}")


if __name__ == "__main__":
    main()
