"""TensorBoard on real event files, and Weights & Biases in offline mode."""

import json
import os
import select
import socket
import struct

import pytest

from prefnb import Callback, SFTConfig, SFTTrainer
from prefnb.testing import tiny_model, tiny_tokenizer

ROWS = [{"prompt": f"Question {n}?", "completion": " A private answer."} for n in range(4)]


class Crash(Callback):
    def on_step_begin(self, run):
        if run.step == 3:
            raise RuntimeError("crash")


def crashed_and_resumed(folder, tracker):
    """A run that logs step 3, falls back to its checkpoint of step 2, and ends at step 4."""

    def trainer(*callbacks):
        steps = {"max_steps": 4, "logging_steps": 1, "save_steps": 2, "eval_steps": 2}
        args = SFTConfig(output_dir=folder, report_to=tracker, run_name="trial", global_batch_size=2, **steps)
        return SFTTrainer(tiny_model(), args, ROWS, ROWS[:2], tiny_tokenizer(), callbacks=callbacks)

    with pytest.raises(RuntimeError, match="crash"):
        trainer(Crash()).train()
    resumed = trainer()
    resumed.train(resume_from_checkpoint=True)
    return resumed.history


def test_tensorboard_has_each_step_once(tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    history = crashed_and_resumed(tmp_path, "tensorboard")
    events = accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for tag, name, steps in [("train/loss", "loss", [1, 2, 3, 4]), ("eval/loss", "eval_loss", [2, 4])]:
        assert [event.step for event in events.Scalars(tag)] == steps
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(history[name].dropna().tolist())


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    """Offline, with its own reporting and its probes of the machine off, and every address set to loopback."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}
    settings |= dict.fromkeys(["X_DISABLE_STATS", "X_DISABLE_META", "X_DISABLE_MACHINE_INFO", "DISABLE_GIT"], "true")
    settings |= dict.fromkeys(["CONFIG_DIR", "CACHE_DIR", "DATA_DIR"], str(tmp_path / "home"))
    with socket.create_server(("127.0.0.1", 0)) as trap:
        address = f"http://127.0.0.1:{trap.getsockname()[1]}"
        settings |= dict.fromkeys(["BASE_URL", "X_STATS_COREWEAVE_METADATA_BASE_URL"], address)
        for name, value in settings.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        module = pytest.importorskip("wandb")
        yield module
        module.teardown()
        assert not select.select([trap], [], [], 0)[0], "something tried to reach the server"


def records(path):
    """The records of a .wandb file: a header, then chunks that do not cross blocks of 32 KiB, as in LevelDB's log."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := -at % 32768) < 7:
            at += room
        _, size, kind = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(whole)
            whole = b""


def logged(path):
    rows = (record.history.item for record in records(path) if record.HasField("history"))
    return [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in rows]


def test_wandb_continues_one_run_and_is_sent_no_data(tmp_path, wandb):
    history = crashed_and_resumed(tmp_path, "wandb")
    first, second = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name and wandb.run is None
    assert next(record.run.display_name for record in records(first) if record.HasField("run")) == "trial"
    assert [row["step"] for row in logged(first)] == [1, 2, 2, 3]
    assert [row["step"] for row in logged(second)] == [3, 4, 4]
    assert logged(second)[-1]["eval/loss"] == history.eval_loss.iloc[-1]
    assert b"global_batch_size" in first.read_bytes() and b"private answer" not in first.read_bytes()


def test_a_wandb_run_of_the_users_own_is_used_and_left_open(tmp_path, wandb):
    with wandb.init(dir=tmp_path) as own:
        args = SFTConfig(output_dir=tmp_path / "run", report_to="wandb", max_steps=1)
        SFTTrainer(tiny_model(), args, ROWS, processing_class=tiny_tokenizer()).train()
        assert wandb.run is own
    (path,) = tmp_path.glob("**/offline-run-*/*.wandb")
    assert [row["step"] for row in logged(path)] == [1]


def test_wandbs_variables_win_over_our_defaults(tmp_path, wandb, monkeypatch):
    for name, value in {"RUN_ID": "given", "NAME": "mine", "DIR": str(tmp_path)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    args = SFTConfig(output_dir=tmp_path / "run", report_to="wandb", max_steps=1)
    SFTTrainer(tiny_model(), args, ROWS, processing_class=tiny_tokenizer()).train()
    (path,) = tmp_path.glob("wandb/offline-run-*/run-given.wandb")
    assert next(record.run.display_name for record in records(path) if record.HasField("run")) == "mine"
    assert [row["step"] for row in logged(path)] == [1]


def test_wandb_can_be_switched_off_by_its_variable(tmp_path, wandb, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert crashed_and_resumed(tmp_path, "wandb").step.max() == 4 and not list(tmp_path.glob("**/*.wandb"))


def test_a_resume_under_a_given_run_id_sends_no_row_twice(tmp_path, wandb, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "given")
    crashed_and_resumed(tmp_path, "wandb")
    _, second = sorted(tmp_path.glob("wandb/offline-run-*/run-given.wandb"))
    assert [row["step"] for row in logged(second)] == [3, 4, 4]
