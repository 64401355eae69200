"""Kill real `prefnb run` processes at random moments, and see whether anything is lost or different.

    python benchmarks/kills.py [--kills 50] [--seed 0]

The sft, dpo and kto recipes take turns, on a tiny model. A run is killed by SIGKILL and started again with the same
command until it finishes. Its weights and logged losses must then be, bit for bit, those of an unbroken run. Half the
kills hit `prefnb run` alone, whose kernel must follow by itself, and after a third the cache is deleted too. Kills fall
after the imports, which take most of so small a run and in which nothing is written.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from prefnb.testing import tiny_model, tiny_tokenizer

STEPS, RAMP_STEPS, EPOCH_STEPS = 36, 6, 15
SETTINGS = {
    "learning_rate": 1e-3,
    "max_steps": STEPS,
    "rampup_batch_size": [2, 2, 24],
    "save_steps": 2,
    "eval_steps": 12,
    "max_eval_samples": 4,
    "samples": 1,
    "max_new_tokens": 2,
    "bf16": False,
}
OWN = {"dpo": {"loss_type": ["sigmoid", "kto_pair"]}, "kto": {"adapter": "lora"}, "sft": {}}


class Run:
    """One command, which can be started as often as it takes."""

    def __init__(self, recipe: str, scratch: Path, name: str) -> None:
        self.folder, self.cache, self.log = scratch / name, scratch / f"{name}.cache", scratch / f"{name}.log"
        places = {"model": str(scratch / "model"), "output_dir": str(self.folder), "cache_dir": str(self.cache)}
        (file := scratch / f"{name}.json").write_text(json.dumps(SETTINGS | OWN[recipe] | places))
        self.command = [sys.executable, "-m", "prefnb", "run", recipe, "-f", str(file)]

    def start(self) -> None:
        env = {**os.environ, "OMP_NUM_THREADS": "1", "PREFNB_DEVICE": "cpu"}
        with open(self.log, "w") as log:
            self.process = subprocess.Popen(self.command, env=env, stdout=log, stderr=log)

    def said(self) -> str:
        return self.log.read_text(errors="replace")

    def work_until(self, seconds: float) -> tuple[psutil.Process | None, float]:
        """Wait until the kernel has computed so long past its imports. Returns it, unless it ended, and its time."""
        while "## The data" not in self.said() and self.process.poll() is None:
            time.sleep(0.05)
        worked = 0.0
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            kernel = psutil.Process(self.process.pid).children()[0]
            began = sum(kernel.cpu_times()[:2])  # CPU time, so that a busy machine shifts nothing
            while self.process.poll() is None:
                if (worked := sum(kernel.cpu_times()[:2]) - began) >= seconds:
                    return kernel, worked
                time.sleep(0.01)
        if self.process.wait():
            sys.exit(f"LOST: {' '.join(self.command)} failed:\n{self.said()[-2000:]}")
        return None, worked

    def moment(self) -> str:
        """What a run that has just been killed was doing."""
        said = self.said()
        steps = [int(line[5:].partition("/")[0]) for line in said.splitlines() if line.startswith("step ")]
        if any(self.folder.glob(".*checkpoint-*")):
            return "in a save"
        if STEPS in steps or self.newest() == STEPS:
            return "after the last step"
        if "Train " not in said:
            return "in the reference pass" if "Reference 0/" in said else "before training, or while resuming"
        step = max(steps, default=self.newest())
        return (
            "in the ramp-up"
            if step < RAMP_STEPS
            else "in the first epoch"
            if step < EPOCH_STEPS
            else "in a later epoch"
        )

    def newest(self) -> int:
        return max((int(path.name[11:].partition(".")[0]) for path in self.folder.glob("checkpoint-*")), default=0)

    def result(self) -> tuple[list[bytes], list[tuple[int, float | None, float | None]]]:
        weights = [path.read_bytes() for path in sorted((self.folder / "model").glob("*.safetensors"))]
        rows = [json.loads(line) for line in (self.folder / "logging.jsonl").read_text().splitlines()]
        assert weights and [row["step"] for row in rows if "loss" in row] == list(range(1, STEPS + 1))
        return weights, [(row["step"], row.get("loss"), row.get("eval_loss")) for row in rows]


def kill(run: Run, kernel: psutil.Process, *, kernel_too: bool) -> None:
    run.process.kill()
    with contextlib.suppress(psutil.NoSuchProcess):
        if kernel_too:
            kernel.kill()
        deadline = time.monotonic() + 60
        while kernel.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                kernel.kill()
                sys.exit("LEFT BEHIND: a kernel outlived its `prefnb run` by a minute.")
            time.sleep(0.02)
    run.process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    chance, moments, unbroken, runs = random.Random(given.seed), Counter(), {}, 0

    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        tiny_model().save_pretrained(scratch / "model")
        tiny_tokenizer().save_pretrained(scratch / "model")
        while moments.total() < given.kills:
            recipe = list(OWN)[runs % len(OWN)]
            if recipe not in unbroken:
                (run := Run(recipe, scratch, recipe)).start()
                unbroken[recipe] = run.work_until(float("inf"))[1], run.result()
            length, expected = unbroken[recipe]

            run, runs = Run(recipe, scratch, f"run-{runs}"), runs + 1
            while True:
                spared = moments.total() == given.kills or run.newest() == STEPS  # or its end would draw every kill
                run.start()
                kernel, _ = run.work_until(float("inf") if spared else chance.uniform(0, 0.4 * length))
                if kernel is None:
                    break
                kill(run, kernel, kernel_too=chance.random() < 0.5)
                moments[moment := run.moment()] += 1
                print(f"kill {moments.total()}: {recipe}, {moment}; newest checkpoint {run.newest()}", flush=True)
                if chance.random() < 1 / 3:
                    shutil.rmtree(run.cache, ignore_errors=True)
            if run.result() != expected:
                sys.exit(f"DIFFERENT: run {runs} ({recipe}) does not end as the unbroken one does.")
            print(f"run {runs}: {recipe} finished, with the same weights and losses", flush=True)

    print(f"\n{moments.total()} kills in {runs} runs: none lost, none different, no kernel left behind.")
    for moment, count in moments.most_common():
        print(f"{count:4} {moment}")


if __name__ == "__main__":
    main()
