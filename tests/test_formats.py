"""What a release has stored still opens. The files in formats/v1/run are never written again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import prefnb
from prefnb.training.reference_tables import Table, answer_keys

V1 = Path(__file__).parent / "formats" / "v1" / "run"
ROWS = [{"prompt": f"{n}. The sky is", "chosen": " blue.", "rejected": " green." * n} for n in range(1, 6)]


def trainer(folder, **options):
    settings = {"learning_rate": 1e-2, "adam_epsilon": 1e-4, "max_steps": 4, "global_batch_size": 2, "logging_steps": 1}
    args = prefnb.DPOConfig(output_dir=str(folder), disable_tqdm=True, **settings)
    return prefnb.DPOTrainer(str(V1 / "base"), args, ROWS, **options)


def test_a_checkpoint_resumes_to_the_losses_of_its_unbroken_run(tmp_path):
    shutil.copytree(V1 / "checkpoint-2", tmp_path / "checkpoint-2")
    (resumed := trainer(tmp_path)).train(resume_from_checkpoint=tmp_path / "checkpoint-2")
    unbroken = [json.loads(line) for line in (V1 / "logging.jsonl").read_text().splitlines()]
    assert resumed.history.to_dict("records")[:2] == unbroken[:2]  # with their timings, so not trained again
    assert list(resumed.history["loss"]) == pytest.approx([row["loss"] for row in unbroken], abs=1e-4)


def test_a_reference_cache_gives_its_models_scores(tmp_path):
    table, fresh = Table(shutil.copy(V1 / "reference-cache.sqlite", tmp_path)), trainer(tmp_path / "run")
    keys = [key for example in fresh.train_data for key in answer_keys(example)]
    stored = [np.frombuffer(table.get([key])[key], "<f4").sum() for key in keys]
    assert stored == pytest.approx(list(prefnb.score(fresh.model, ROWS, fresh.processing_class)["logp"]), abs=1e-4)
