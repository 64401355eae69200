"""Writes are all or nothing, and nothing is replaced but a run's own unchanged files."""

import errno
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from prefnb import ConfigError, disk
from prefnb.errors import redact, secrets_in


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    names = {path.relative_to(folder).as_posix(): path for path in files}
    return {name: path.read_text() for name, path in names.items() if not any(p[0] == "." for p in Path(name).parts)}


def write(folder, files, run="a", step=0, **options):
    with disk.Outputs(folder, "model", run, step).writing(**options) as new:
        for name, text in files.items():
            (new / name).parent.mkdir(exist_ok=True)
            (new / name).write_text(text)


OLD, NEW = {"config": "1", "weights": "1", "base/weights": "1"}, {"config": "2", "adapter": "2"}


def test_a_kill_at_any_rename_leaves_the_old_files_or_the_new(tmp_path):
    def rename(path, target):
        states.append(shutil.copytree(tmp_path / "out", tmp_path / f"killed-{len(states)}"))
        os.rename(path, target)

    states, outcomes = [], []
    write(tmp_path / "out", OLD)
    with mock.patch.object(Path, "rename", rename):
        write(tmp_path / "out", NEW)
    for state in states:
        assert contents(state).items() <= OLD.items() or contents(state).items() <= NEW.items()
        disk.clear_drafts(state)
        outcomes.append(contents(state))
        assert outcomes[-1] in (OLD, NEW) and not list(state.glob(".*.draft-*"))
    assert outcomes[0] == OLD and outcomes[-1] == NEW


def test_a_draft_that_is_being_written_is_left_alone(tmp_path):
    with disk.atomic(tmp_path / "one") as draft:
        draft.write_text("1")
        disk.write_file(tmp_path / "two", "2")
    assert contents(tmp_path) == {"one": "1", "two": "2"}


def test_another_machines_draft_is_cleared_once_it_has_lain_still(tmp_path):
    (draft := tmp_path / ".model.draft-12345678").joinpath("new").mkdir(parents=True)
    (draft / "host").write_text("another machine")
    disk.clear_drafts(tmp_path)
    for path in (draft / "host", draft / "new"):
        os.utime(path, (0, 0))
    disk.clear_drafts(tmp_path)
    assert not draft.exists()


@pytest.mark.parametrize(
    ("edit", "options", "kept"),
    [
        ({}, {"step": 5}, {}),
        ({}, {"step": 4}, OLD),
        ({}, {"run": "b", "step": 5}, OLD),
        ({"config": "9"}, {"step": 5}, {"config": "9"}),
        ({"base/notes": "9"}, {"step": 5}, {"base/notes": "9", "base/weights": "1"}),
        ({"adapter": "9"}, {"step": 5}, {"adapter": "9"}),
        ({"old.bin": "9"}, {"step": 5, "stale": lambda name: name.endswith(".bin")}, {"old.bin": "9"}),
    ],
)
def test_only_a_runs_own_unchanged_files_are_replaced(edit, options, kept, tmp_path):
    write(tmp_path, OLD, step=5)
    for name, text in {**edit, "notes": "mine"}.items():
        (tmp_path / name).write_text(text)
    write(tmp_path, NEW, **options)
    assert contents(tmp_path) == {**NEW, "notes": "mine", **{f"previous-1/{name}": text for name, text in kept.items()}}


def test_files_without_a_record_are_not_doubled_by_their_like(tmp_path):
    for name, text in NEW.items():
        (tmp_path / name).write_text(text)
    write(tmp_path, NEW)
    assert contents(tmp_path) == NEW


def test_a_private_file_stays_private(tmp_path):
    (tmp_path / "rows").touch(0o600)
    disk.write_file(tmp_path / "rows", "new")
    assert (tmp_path / "rows").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_locks_the_living_hold_a_folder_and_the_dead_do_not(number, tmp_path):
    lock = tmp_path / ".lock"
    with mock.patch("fcntl.flock", side_effect=OSError(number, os.strerror(number))):
        with disk.locked(lock):
            holder = lock.read_text()
            with pytest.raises(ConfigError, match="Busy"), disk.locked(lock, "Busy."):
                pass
        lock.write_text(holder)
        with mock.patch("psutil.pid_exists", return_value=False), disk.locked(lock, "Busy."):
            disk.write_file(tmp_path / "one", "1")
    assert os.listdir(tmp_path) == ["one"]


@pytest.mark.parametrize(
    "value",
    [
        "https://me:MADEUP@example.org/a.csv",
        "https:/me:MADE/UP@example.org/a.csv",
        "https://example.org/a.csv?X-Amz-Signature=MADEUP&v=1",
        "failed with hf_" + "MADEUP" * 6,
        {"model_init_kwargs": {"token": "MADEUP"}},
        [{"storage_options": {"secret": "MADEUP"}}],
    ],
)
def test_secrets_are_found_and_hidden(value):
    assert secrets_in(value) and "MADE" not in str(redact(value)) + str(ConfigError(value))


def test_ordinary_settings_are_no_secrets():
    settings = {"pad_token": "<pad>", "data": "hf://datasets/a/b@main/c.csv", "to": "http://localhost:80/a@b"}
    assert redact(settings) == settings
