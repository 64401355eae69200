"""Packing against the textbook rules, and the data module against a model's own loss."""

import itertools
import random

import numpy as np
import pytest
import torch

from prefnb.data.module import DataModule
from prefnb.data.packing import pack
from prefnb.errors import ConfigError, DataError
from prefnb.testing import tiny_model, tiny_tokenizer

ROWS = [{"input": f"{n} and two" + " and two" * (n % 5), "output": "is four" + "." * (n % 3)} for n in range(30)]


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


def textbook(lengths, size, choose):
    rooms, placed = [], []
    for length in lengths:
        fitting = [at for at, room in enumerate(rooms) if room >= length]
        at = choose(fitting, rooms) if fitting else len(rooms)
        rooms[at : at + 1] = [(rooms[at] if fitting else size) - length]
        placed.append(at)
    return placed


def test_the_fast_rules_are_the_textbook_rules():
    draw = random.Random(0)
    for _ in range(300):
        size = draw.randint(2, 60)
        lengths = [draw.randint(1, draw.choice([size, size // 2])) for _ in range(draw.randint(1, 60))]
        for order, choose in [
            ("first_fit_decreasing", lambda fitting, _: fitting[0]),
            ("best_fit_decreasing", lambda fitting, rooms: min(fitting, key=rooms.__getitem__)),
        ]:
            falling = sorted(lengths, reverse=True)
            expected = np.bincount(textbook(falling, size, choose), falling)
            assert sorted(np.bincount(pack(lengths, size, order).placed, lengths)) == sorted(expected)
        order = np.random.RandomState(0).permutation(len(lengths))
        first_fit = textbook(np.take(lengths, order), size, lambda fitting, _: fitting[0])
        assert pack(lengths, size, "first_fit_shuffle").placed[order].tolist() == first_fit


@pytest.mark.parametrize("order", ["best_fit_decreasing", "first_fit_decreasing", "first_fit_shuffle"])
def test_every_example_is_in_one_pack_that_holds_it(order):
    draw = np.random.RandomState(1)
    for seed in range(100):
        size = draw.randint(2, 100)
        lengths = draw.randint(1, size + 5, draw.randint(1, 80))
        packs = pack(lengths, size, order, seed)
        assert sorted(itertools.chain(*packs)) == list(range(len(lengths)))
        assert all(lengths[members].sum() <= size or len(members) == 1 for members in packs)
        assert sum(lengths[members].sum() <= size / 2 for members in packs) <= 1  # two would have been one
        assert list(packs) == list(pack(lengths, size, order, seed))
        facts = packs.statistics
        assert facts.lower_bound <= facts.packs == len(packs) and facts.most_examples == max(map(len, packs))


def loss_and_gradient(model, batches):
    model.zero_grad()
    loss = sum(model(**batch).loss for batch in batches)
    loss.backward()
    return loss.detach(), torch.cat([weight.grad.flatten() for weight in model.parameters()])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"micro_batch_size": 4, "pad_to_max_length": True, "max_length": 24},
        {"packed_sequence_size": 48},
        {"packed_sequence_size": 48, "padding_free": True},
        {"packed_sequence_size": 48, "micro_batch_size": 2, "pad_cu_seqlens": True},
        {"packed_sequence_size": 48, "micro_batch_size": 1, "world_size": 4, "padding_free": True},
    ],
)
def test_a_step_has_the_models_own_loss_however_it_is_laid_out(tokenizer, settings):
    model, rows, total, count = tiny_model(initializer_range=0.2), ROWS[:10], 0, 0
    for row in rows:
        ids = torch.tensor([tokenizer.encode(f"{row['input']} {row['output']}<|im_end|>")])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(tokenizer.encode(row["input"])), -100)
        scored = (labels != -100).sum()
        total, count = total + model(ids, labels=labels).loss * scored, count + scored
    (total / count).backward()
    expected = (total / count).detach(), torch.cat([weight.grad.flatten() for weight in model.parameters()])

    modules = [
        DataModule(rows, tokenizer, global_batch_size=10, rank=rank, **settings)
        for rank in range(settings.get("world_size", 1))
    ]
    by_rank = [list(module.train_dataloader()) for module in modules]
    assert {len(batches) for batches in by_rank} == {len(modules[0].train_dataloader())}
    torch.testing.assert_close(loss_and_gradient(model, itertools.chain(*by_rank)), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("constant", [False, True])
def test_packed_batches(tokenizer, constant):
    data = DataModule(
        ROWS, tokenizer, model=tiny_model(), packed_sequence_size=40, global_batch_size=4, pad_cu_seqlens=constant
    )
    batches = list(data.train_dataloader())
    for batch in batches:
        bounds, positions = batch["cu_seqlens"], batch["position_ids"][0]
        assert bounds.dtype == torch.int32 and batch["max_seqlen"] >= bounds.diff().max()
        assert torch.equal(positions, torch.cat([torch.arange(length) for length in bounds.diff()]))
        assert (batch["labels"][0][positions == 0] == -100).all()
    shapes = {(batch["input_ids"].shape, batch["cu_seqlens"].shape, batch["max_seqlen"]) for batch in batches}
    assert (len(shapes) == 1) == constant
    assert sorted(row for batch in batches for row in batch.rows) == list(range(30))


@pytest.mark.parametrize("kind", ["llama", "mamba", "bloom"])
def test_packs_stay_apart_on_every_model(tokenizer, kind):
    model, losses = tiny_model(kind, initializer_range=0.3), []
    packing = {"packed_sequence_size": 128, "global_batch_size": 1}
    for settings in ({"global_batch_size": 4}, packing, packing | {"model": model}):
        [batch] = DataModule(ROWS[:4], tokenizer, **settings).train_dataloader()
        losses.append(model(**batch).loss.item())
    assert losses == pytest.approx(losses[:1] * 3, rel=1e-5) and ("cu_seqlens" in batch) == (kind == "llama")
    if kind != "llama":
        with pytest.raises(ConfigError, match="read each other"):
            DataModule(ROWS, tokenizer, model=model, pad_cu_seqlens=True, **packing)


@pytest.mark.filterwarnings("ignore")
def test_lightning_trains_and_resumes_on_the_same_batches(tokenizer, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Data(DataModule, lightning.LightningDataModule):
        pass

    class Tuning(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.rows = tiny_model(), []

        def training_step(self, batch):
            self.rows.append(batch.rows)
            return self.model(**batch).loss

        def validation_step(self, batch):
            self.log("loss", self.model(**batch).loss, batch_size=batch["num_items_in_batch"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(validation=None, checkpoint=None):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer, tuning = lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=[saving], **quiet), Tuning()
        trainer.fit(tuning, datamodule=Data(ROWS, tokenizer, validation=validation), ckpt_path=checkpoint)
        return tuning.rows

    loader = DataModule(ROWS, tokenizer).train_dataloader()
    expected = [batch.rows for _ in range(2) for batch in loader]
    assert fit(validation=ROWS[:2]) == expected and fit(checkpoint=tmp_path / "step=3.ckpt") == expected[3:]


def test_an_example_longer_than_a_pack_is_cut_and_reported(tokenizer, caplog):
    data = DataModule([{"input": "The sky", "output": "is blue " * 50}], tokenizer, packed_sequence_size=16)
    [batch] = data.train_dataloader()
    assert batch["input_ids"].shape == (1, 16) and "cut to 16 tokens" in caplog.text


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_the_state_continues_the_order_and_the_ramp(tokenizer, workers):
    def epochs(data, count):
        loader = data.train_dataloader()
        return [(batch.rows, data.state_dict()) for _ in range(count) for batch in loader]

    settings = {"rampup_batch_size": [2, 2, 12], **workers}
    before, unbroken = torch.get_rng_state(), epochs(DataModule(ROWS, tokenizer, **settings), 2)
    assert torch.equal(before, torch.get_rng_state())
    assert [state["consumed_samples"] for _, state in unbroken] == [2, 4, 8, 14, 22, 30, 38, 46, 54, 60]
    for step, left in [(1, 2), (5, 1), (7, 1)]:
        resumed = DataModule(ROWS, tokenizer, **settings)
        resumed.load_state_dict(unbroken[step][1])
        assert epochs(resumed, left) == unbroken[step + 1 :]


def test_validation_is_whole_and_test_prompts_leave_room(tokenizer):
    test = [{"input": "The sky is blue. " * 30 + "Yes"}, {"input": "The grass", "output": "is green"}]
    data = DataModule(ROWS, tokenizer, validation=ROWS[:11], test=test, max_length=48, rampup_batch_size=[2, 2, 12])
    assert [batch.rows for batch in data.val_dataloader()] == [list(range(8)), [8, 9, 10]]
    [batch] = data.test_dataloader()
    long, short = tokenizer.batch_decode(batch.prompts["input_ids"], skip_special_tokens=True)
    assert batch.prompts["input_ids"].shape == (2, 48 - 32) and long.endswith("blue. Yes") and short == "The grass"
    assert tokenizer.decode(batch["labels"][batch["labels"] >= 0]) == " is green<|im_end|>"
    assert data.state_dict() == {"consumed_samples": 0}


def test_tokens_and_packs_go_where_the_user_says(tokenizer, tmp_path):
    data = DataModule(ROWS, tokenizer, packed_sequence_size=48, store_paths={"train": tmp_path / "packed"})
    assert data.packing_statistics().percent_filled > 80 and list((tmp_path / "packed").glob("packs-*"))
    with pytest.raises(DataError, match="no validation split"):
        data.val_dataloader()


@pytest.mark.parametrize(
    "wrong",
    [{"pad_cu_seqlens": True}, {"persistent_workers": True}, {"rank": 1}, {"packing_order": "first_fit_shuffle"}],
)
def test_a_setting_without_effect_is_refused(tokenizer, wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong))):
        DataModule(ROWS, tokenizer, **wrong)
