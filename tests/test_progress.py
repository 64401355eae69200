"""Progress in a real terminal and in a real kernel. Neither needs a model, so the loop is played by a few lines."""

import contextlib
import json
import os
import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient

from prefnb.callbacks import progress

PLAY = """
from prefnb.callbacks.events import Events, Run
from prefnb.callbacks.logs import LiveFigure, Progress

def play(steps):
    run, events = Run(max_steps=steps, eval_total=2), Events([Progress(), LiveFigure()])
    def log(**metrics):
        run.rows.append({"step": run.step, "iteration": f"{run.step}/{steps}", **metrics})
        events.on_log(run, run.rows[-1])
    events.on_train_begin(run)
    for run.step in range(1, steps + 1):
        events.on_step_end(run)
        log(loss=1 / run.step)
        if run.step % 2 == 0:
            events.on_eval_begin(run)
            events.on_eval_end(run, {})
            log(eval_loss=2 / run.step)
    events.on_train_end(run)
    events.close()
"""


def screen(output):
    """What a terminal shows after `output`, which may return the carriage and move up a line."""
    lines, row, column = [[]], 0, 0
    for character in output.replace("\x1b[A", "\0"):
        if character == "\r":
            column = 0
        elif character in "\n\0":
            row += 1 if character == "\n" else -1
            lines += [[]] * (row == len(lines))
        else:
            lines[row] = [*lines[row][:column], character, *lines[row][column + 1 :]]
            column += 1
    return [text for line in lines if (text := "".join(line).strip())]


def test_a_terminal_is_left_with_the_rows_and_one_finished_bar():
    pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    with subprocess.Popen([sys.executable, "-c", PLAY + "play(4)"], stderr=theirs) as child:
        os.close(theirs)
        output = b""
        with contextlib.suppress(OSError):  # which is how Linux says that the other end has closed
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    *rows, last = screen(output.decode())
    assert child.returncode == 0 and b"Evaluate" in output
    assert [row.split()[1] for row in rows] == ["1/4", "2/4", "2/4", "3/4", "4/4", "4/4"]
    assert last.startswith("Train 100%|") and "| 4/4" in last


def test_a_saved_notebook_keeps_only_the_final_state_and_the_terminal_hears_every_row(capsys):
    class Relaying(NotebookClient):
        def process_message(self, message, *rest):
            progress.relay(message)
            return super().process_message(message, *rest)

    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(code) for code in (PLAY, "play(6)", "play(100)")]
    )
    Relaying(notebook, kernel_name="python3", timeout=120).execute()
    _, short, long = (cell.outputs for cell in notebook.cells)

    assert [sorted(output.data) for output in short] == [sorted(output.data) for output in long]
    assert sum("image/png" in output.data for output in long) == 1
    assert long[0].data["text/plain"].startswith("Train 100/100") and short[0].data["text/plain"].startswith(
        "Train 6/6"
    )
    assert "step 100  loss 0.02" in "".join(output.data["text/plain"] for output in long)
    assert "widget" not in json.dumps(notebook.metadata) and "vnd." not in json.dumps(long)

    heard = capsys.readouterr().err.splitlines()
    assert sum(line.startswith("step ") for line in heard) == 9 + 150 and heard[-1].startswith("Train 100/100")
