"""Real `prefnb` processes for tests. Every wait is for a condition, with a limit that only a hang can reach."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat
import psutil

PATIENCE = 600


def wait_for(condition, what, period=0.02):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(period)
    return found


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until_gone(processes):
    wait_for(lambda: not any(map(is_alive, processes)), f"{processes} to end")


class Command:
    """`python -m MODULE ARGUMENTS` in the background. As a context manager, it leaves nothing running."""

    def __init__(self, *arguments, cwd, module="prefnb", env=None):
        self._log = tempfile.NamedTemporaryFile(mode="a")  # noqa: SIM115
        env = {**os.environ, "OMP_NUM_THREADS": "1", **(env or {})}
        self.process = subprocess.Popen(
            [sys.executable, "-m", module, *map(str, arguments)],
            cwd=cwd,
            env={name: value for name, value in env.items() if value is not None},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
        )
        self._seen = set()

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def family(self):
        """The process and all its descendants, including those of earlier calls."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                top = psutil.Process(self.process.pid)
                self._seen |= {top, *top.children(recursive=True)}
        return list(self._seen)

    def until(self, condition, what):
        def met():
            ended, found = self.process.poll() is not None, condition()
            assert found or not ended, f"It ended before {what}:\n{self.output}"
            return found

        return wait_for(met, what, period=0.005)

    def until_it_says(self, text):
        self.until(lambda: text in self.output, f"it said {text!r}")

    def ends_with(self, status):
        assert self.process.wait(PATIENCE) == status, self.output
        wait_until_gone(self._seen)
        return self.output

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self._log.close()


def prefnb(*arguments, cwd, status=0, **options):
    """Run a command to its end, check its exit status, and return what it printed."""
    with Command(*arguments, cwd=cwd, **options) as command:
        return command.ends_with(status)


def write_recipe(path, parameters, *cells):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in (parameters, *cells)])
    notebook.cells[0].metadata.tags = ["parameters"]
    nbformat.write(notebook, path)


def flags(**parameters):
    return [part for name, value in parameters.items() for part in ("-p", name, str(value))]


def run_here(*arguments, status=0):
    """Run a command in this process and its current folder, which spares a start of Python. Returns what it printed."""
    from prefnb.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.redirect_stderr(said):
        ended = main(list(map(str, arguments)))
    assert ended == status, said.getvalue()
    return said.getvalue()


def save_tiny_model(folder):
    from prefnb.testing import tiny_model, tiny_tokenizer

    tiny_model().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def logged(folder, name):
    """(step, value) of every row that has this metric."""
    rows = map(json.loads, (folder / "logging.jsonl").read_text().splitlines())
    return [(row["step"], row[name]) for row in rows if name in row]
