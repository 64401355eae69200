"""Run one benchmark in several checkouts, in turns of a quarter of a second, and print how long each one ran.

    python benchmarks/versus.py ../release . -- benchmarks/scaling.py rows

A shared machine changes speed from minute to minute, which hides a difference of a tenth between two runs in a row.
Short turns give every checkout the same minutes. Each runs its own copy of the script, so name data by absolute paths.
The time is the whole process's, imports included. Times that the script prints count the others' turns too.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

TURN = 0.25  # seconds


def take_turn(process):
    """Let a stopped process and its children run for one turn, and give the seconds that they ran."""
    start = time.perf_counter()
    os.killpg(process.pid, signal.SIGCONT)
    try:
        process.wait(TURN)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGSTOP)
    return time.perf_counter() - start


def main():
    if "--" not in sys.argv[2:-1]:
        sys.exit(__doc__)
    split = sys.argv.index("--")
    roots, command = [Path(root).resolve() for root in sys.argv[1:split]], [sys.executable, *sys.argv[split + 1 :]]
    seconds = {}
    try:
        for root in roots:
            environment = os.environ | {"PYTHONPATH": str(root)}
            process = subprocess.Popen(command, cwd=root, env=environment, start_new_session=True)
            seconds[process] = 0.0
            os.killpg(process.pid, signal.SIGSTOP)
        while running := [process for process in seconds if process.returncode is None]:
            for process in running:
                seconds[process] += take_turn(process)
    finally:
        for process in seconds:
            with contextlib.suppress(ProcessLookupError):
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
    for root, process in zip(roots, seconds, strict=True):
        print(
            f"{root}: {seconds[process]:.1f} s"
            + f", failed with status {process.returncode}" * bool(process.returncode)
        )


if __name__ == "__main__":
    main()
