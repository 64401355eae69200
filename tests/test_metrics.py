"""Metrics of the user's own, and named evaluation sets."""

import json

import pytest
from jobs import rows

import prefnb
from prefnb import Callback, ConfigError
from prefnb.testing import tiny_model, tiny_tokenizer


def trainer(job, folder, held_out, compute_metrics=None, callbacks=None, **settings):
    usual = {"max_steps": 3, "eval_steps": 1, "global_batch_size": 2, "learning_rate": 1e-3, "disable_tqdm": True}
    args = getattr(prefnb, f"{job}Config")(output_dir=folder, **usual | settings)
    options = {"compute_metrics": compute_metrics, "callbacks": callbacks}
    return getattr(prefnb, f"{job}Trainer")(tiny_model(), args, rows(job, 4), held_out, tiny_tokenizer(), **options)


@pytest.mark.parametrize(
    ("job", "column"), [("SFT", "logp"), ("DPO", "chosen_logp"), ("KTO", "logp"), ("Choice", "score_gt")]
)
def test_each_named_set_gets_the_metrics_that_it_would_get_alone(job, column, tmp_path):
    def total(table):
        return {"total": table[column].sum()}

    sets = {"maths": rows(job, 3, seed=1), "chat": rows(job, 2, seed=2)}
    (both := trainer(job, tmp_path, sets, total, max_steps=1, metric_for_best_model="chat_total")).train()
    logged = json.loads((tmp_path / "logging.jsonl").read_text().splitlines()[-1])
    for name, data in sets.items():
        alone = {key.replace("eval_", f"eval_{name}_"): value for key, value in both.evaluate(data).items()}
        assert {key: logged[key] for key in alone} == pytest.approx(alone) == both.evaluate(name)
        assert logged[f"eval_{name}_total"] == pytest.approx(both.predict(name)[column].sum())
    assert "eval_loss" not in logged and both.predict()["set"].tolist() == ["maths"] * 3 + ["chat"] * 2


class WinRate(Callback):
    def on_eval_end(self, run, metrics):
        metrics["win_rate"] = [0.2, 0.9, 0.4, 0.3, 1.0][run.step - 1]


class ReturnedWinRate(WinRate):
    def on_eval_end(self, run, metrics):
        super().on_eval_end(run, added := {})
        return added


@pytest.mark.parametrize("callback", [WinRate, ReturnedWinRate])
def test_a_callbacks_metric_picks_the_best_checkpoint_and_stops_the_run(callback, tmp_path):
    settings = {"max_steps": 5, "metric_for_best_model": "win_rate", "early_stopping_patience": 2}
    (stopped := trainer("SFT", tmp_path, rows("SFT", 2, 1), callbacks=[callback()], **settings)).train()
    assert stopped.history["eval_win_rate"].dropna().tolist() == [0.2, 0.9, 0.4, 0.3]
    assert stopped.best_checkpoint == tmp_path / "checkpoint-2"


@pytest.mark.parametrize("given", [0.5, {"f1": [0.5, 0.7]}, {"loss": 0.0}])
def test_a_metric_that_fails_costs_no_training(given, tmp_path, caplog):
    settings = {"held_out": rows("SFT", 2, 1), "eval_steps": None, "metric_for_best_model": "f1"}
    with pytest.raises(ConfigError, match="compute_metrics"):
        trainer("SFT", tmp_path, compute_metrics=lambda table: given, **settings).train()
    (mended := trainer("SFT", tmp_path, compute_metrics=lambda table: {"f1": 0.5}, **settings)).train(True)
    assert "the end of this run" in caplog.text and mended.history["eval_f1"].dropna().tolist() == [0.5]


def test_a_best_metric_that_names_no_set_is_refused_before_training(tmp_path):
    sets = {"maths": rows("SFT", 2, 1), "chat": rows("SFT", 2, 2)}
    with pytest.raises(ConfigError, match=r"eval_\w+_loss"):
        trainer("SFT", tmp_path / "run", sets, load_best_model_at_end=True).train()
    assert not (tmp_path / "run").exists()


def test_a_data_set_in_splits_is_evaluated_on_its_validation_split(tmp_path):
    splits = {"train": rows("SFT", 4), "validation": rows("SFT", 2, 1)}
    made = trainer("SFT", tmp_path, splits)
    assert made.evaluate() == made.evaluate(splits["validation"])
