"""Multiple-choice training and evaluation, beside a plain padded implementation.

    python benchmarks/choice.py google/flan-t5-small
    python benchmarks/choice.py HuggingFaceTB/SmolLM2-135M-Instruct --steps 3 --rows 16
    python benchmarks/choice.py google/flan-t5-small --data CB/val.jsonl --template cb/claim

The plain T5 encodes each prompt once and repeats the encoder's output for each choice. The plain causal model repeats
the prompt, and sends only the choices' positions through its head. Both sides get the same tokens in the same order,
and train (IA)^3 in fp32. Loading and tokenising are not timed; prefnb's start-up (its self-check, and a
digest of the weights) and its logging are.
"""

import argparse
import copy
import statistics
import tempfile
import time
from functools import partial

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from prefnb import ChoiceConfig, ChoiceTrainer
from prefnb.distributed.devices import pick_device
from prefnb.models.loading import load_model, load_tokenizer
from prefnb.running.recipe import shipped

RATE, BATCH = 3e-3, 8


def padded(rows, fill, device):
    return pad_sequence([torch.tensor(row).long() for row in rows], batch_first=True, padding_value=fill).to(device)


def token_losses(model, examples):
    """`[choices, T]`: the NLL of each token, and where there is one."""
    pad, width = partial(padded, device=model.device), len(examples[0].answers)
    if model.config.is_encoder_decoder:
        prompts = pad([example.prompt for example in examples], -1)
        targets = pad([answer for example in examples for answer in example.answers], -100)
        encoded = model.get_encoder()(input_ids=prompts.clamp(min=0), attention_mask=prompts >= 0).last_hidden_state
        logits = model(
            encoder_outputs=(encoded.repeat_interleave(width, 0),),
            attention_mask=(prompts >= 0).repeat_interleave(width, 0),
            decoder_input_ids=model.prepare_decoder_input_ids_from_labels(targets),
            use_cache=False,
        ).logits[targets >= 0]
    else:
        rows = [(example.prompt, answer) for example in examples for answer in example.answers]
        ids = pad([[*prompt, *answer] for prompt, answer in rows], 0)[:, :-1]
        targets = pad([[*[-100] * len(prompt), *answer] for prompt, answer in rows], -100)[:, 1:]
        hidden = model.get_decoder()(input_ids=ids, use_cache=False).last_hidden_state
        logits = model.get_output_embeddings()(hidden[targets >= 0])
    real = targets >= 0
    nll = cross_entropy(logits, targets[real], reduction="none")
    return nll.new_zeros(real.shape).masked_scatter(real, nll), real


def plain_train(model, steps):
    trained, losses = [parameter for parameter in model.parameters() if parameter.requires_grad], []
    optimizer = torch.optim.AdamW(trained, lr=RATE, weight_decay=0)
    for examples in steps:
        nll, real = token_losses(model, examples)
        scores = (nll.sum(1) / real.sum(1)).view(len(examples), -1)
        labels = torch.tensor([example.label for example in examples], device=nll.device)
        gold = torch.nn.functional.one_hot(labels, scores.shape[1]).bool().view(-1, 1)
        unlikely = -(1.01 - (-nll[real & ~gold]).exp()).log().mean()
        loss = nll[real & gold].mean() + cross_entropy(-scores, labels) + unlikely
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def plain_scores(model, examples):
    parts = (token_losses(model, examples[start : start + BATCH]) for start in range(0, len(examples), BATCH))
    return torch.cat([nll.sum(1) / real.sum(1) for nll, real in parts]).tolist()


def timed(function, *args):
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def one_round(model, tokenizer, options, folder):
    """For training and for evaluation: the plain time, prefnb's time, and the largest gap between their numbers."""
    args = ChoiceConfig(
        template=options.template,
        adapter="ia3",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        global_batch_size=BATCH,
        max_steps=options.steps,
        logging_steps=1,
        save_steps=None,
        max_eval_samples=options.rows,
        bf16=False,
        disable_tqdm=True,
        output_dir=folder,
    )
    trainer = ChoiceTrainer(copy.deepcopy(model), args, options.data, processing_class=tokenizer)
    plain = copy.deepcopy(trainer.model).get_base_model().to(pick_device()).eval()
    rows = trainer.train_data
    theirs, plain_time = timed(plain_train, plain, list(trainer.batches.ahead(options.steps)))
    _, our_time = timed(trainer.train)
    training = plain_time, our_time, max(abs(a - b) for a, b in zip(theirs, trainer.history["loss"], strict=True))

    trainer.eval_data = rows
    plain.load_state_dict(trainer.model.get_base_model().state_dict())
    theirs, plain_time = timed(plain_scores, plain, [tokens for _, tokens in rows.every(options.rows)])
    table, our_time = timed(trainer.predict)
    gap = max(abs(a - b) for a, b in zip(theirs, table["scores"].explode(), strict=True))
    return training, (plain_time, our_time, gap)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--data", default=shipped("fewshot-train.jsonl"), help="rows with equally many choices")
    parser.add_argument("--template", default="support/team")
    parser.add_argument("--steps", type=int, default=20, help="steps to train")
    parser.add_argument("--rows", type=int, default=56, help="rows to evaluate")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    model, tokenizer, rounds = load_model(options.model), load_tokenizer(options.model), []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as folder:
            rounds.append(one_round(model, tokenizer, options, folder))
    print(f"{options.model} on {pick_device()}, {torch.get_num_threads()} threads, rounds: {options.rounds}")
    for name, number, results in zip(
        ("training", "evaluation"), ("loss", "score"), zip(*rounds, strict=True), strict=True
    ):
        plain, ours, gaps = zip(*results, strict=True)
        ratios = [a / b for a, b in zip(plain, ours, strict=True)]
        print(
            f"{name:>10}: plain {statistics.median(plain):.2f} s, prefnb {statistics.median(ours):.2f} s, "
            f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}), {number} gap {max(gaps):.1e}"
        )


if __name__ == "__main__":
    main()
