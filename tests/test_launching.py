"""Several ranks, started in each way: by --nproc, by two launchers, by torchrun, by Slurm's variables, by launch."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from processes import Command, flags, is_alive, logged, run_here, save_tiny_model, wait_for, write_recipe
from safetensors.torch import load_file
from torch.testing import assert_close

from prefnb import DPOConfig, DPOTrainer, launch
from prefnb.errors import Interrupted
from prefnb.running.recipe import shipped

SETTINGS = {"learning_rate": 1e-3, "adam_epsilon": 1e-4, "max_steps": 3, "logging_steps": 1, "max_eval_samples": 3}
SAVE_WHEN_TOLD = """
import os, pathlib, signal, time
rank, told = os.environ["RANK"], []
signal.signal(signal.SIGTERM, lambda *_: told.append(True))
pathlib.Path(f"ready-{rank}").touch()
while not told:
    time.sleep(0.05)
time.sleep(1)
pathlib.Path(f"saved-{rank}").touch()
raise KeyboardInterrupt
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listening(processes):
    sockets = (each for process in processes for each in process.net_connections("inet"))
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


def both(folder, name):
    return all((folder / f"{name}-{rank}").exists() for rank in (0, 1))


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    model = str(save_tiny_model(tmp_path_factory.mktemp("model")))
    data = shipped("dpo-train.jsonl"), shipped("dpo-eval.jsonl")

    def train(folder):
        trainer = DPOTrainer(model, DPOConfig(output_dir=folder, **SETTINGS), *data)
        trainer.train()
        trainer.save_model()
        return trainer.history

    train.model = model
    return train


@pytest.fixture(scope="module")
def alone(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    train(folder)
    return folder


def assert_same_as_one_process(folder, alone):
    for name in ("loss", "grad_norm", "eval_loss"):
        assert_close(logged(folder, name), logged(alone, name), rtol=1e-5, atol=1e-5)
    assert_close(*(load_file(each / "model/model.safetensors") for each in (folder, alone)), rtol=1e-5, atol=1e-5)


def test_two_launchers_train_together_as_two_machines(tmp_path, train, alone):
    given = flags(model=train.model, max_new_tokens=2, **SETTINGS)
    machines = ["--nproc", 1, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    command = ["run", "dpo", *given, *machines]
    with (
        Command(*command, "--node-rank", 0, cwd=tmp_path) as first,
        Command(*command, "--node_rank=1", cwd=tmp_path) as second,
    ):
        first.until_it_says("step 1/")
        assert "Finished" in first.ends_with(0)
        assert "step 1/" not in second.ends_with(0)
    assert [path.name for path in (tmp_path / "runs/dpo").glob("*.ipynb")] == ["dpo.ipynb"]
    assert_same_as_one_process(tmp_path / "runs/dpo", alone)


@pytest.mark.parametrize("ending", ["", "dist.destroy_process_group()"])
def test_the_threads_of_the_cpu_group_end_before_the_interpreter_does(ending):
    script = """
import atexit, time, psutil, torch, torch.distributed as dist
def threads():
    return {thread.id for thread in psutil.Process().threads()}
@atexit.register  # before prefnb's hook, so it runs after it
def report():
    deadline = time.monotonic() + 10  # the system lists a joined thread a moment longer
    while started & threads() and time.monotonic() < deadline:
        time.sleep(0.01)
    print(bool(started), len(started & threads()))
from prefnb.distributed import ranks
ranks.join(torch.device("cpu"), even_alone=True)
before = threads()
dist.all_reduce(torch.ones(1), group=ranks._cpu_group())
started = threads() - before
"""
    done = subprocess.run([sys.executable, "-c", script + ending], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "True 0\n"), done.stderr


def test_only_loopback_listens_and_the_first_failure_ends_a_deaf_rank(tmp_path):
    meet = """
import os, pathlib, signal, time, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
signal.signal(signal.SIGTERM, signal.SIG_IGN)
pathlib.Path(f"ready-{dist.get_rank()}").touch()
while not os.path.exists("go"):
    time.sleep(0.05)
"""
    fail = "if dist.get_rank() == 1:\n    {}['the real cause']\ntime.sleep(900)"
    write_recipe(tmp_path / "mine.ipynb", "", meet, fail)
    with Command("run", "mine.ipynb", "--nproc", 2, cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": None}) as run:
        run.until(lambda: both(tmp_path, "ready"), "both ranks were ready")
        assert len(run.family()) == 5 and listening(run.family()) == {"127.0.0.1"}
        (tmp_path / "go").touch()
        said = run.ends_with(1)
    assert "Rank 1 of 2 failed" in said and said.count("KeyError: 'the real cause'") == said.count("Traceback") == 1
    assert "killed by signal" not in said and len(said.splitlines()) < 10


def test_sigterm_reaches_every_kernel_and_waits_for_it(tmp_path):
    write_recipe(tmp_path / "mine.ipynb", "", SAVE_WHEN_TOLD)
    with Command("run", "--max-restarts=3", "mine.ipynb", "--nproc", 2, cwd=tmp_path) as run:
        run.until(lambda: both(tmp_path, "ready"), "both ranks were ready")
        run.family()
        run.process.terminate()
        assert "Traceback" not in run.ends_with(128 + signal.SIGTERM)
    assert both(tmp_path, "saved")


def test_ranks_under_torchrun_do_not_outlive_it(tmp_path):
    write_recipe(tmp_path / "mine.ipynb", "", SAVE_WHEN_TOLD)
    boot = "import sys, prefnb.running.launching as s, torch.distributed.run as r; store = s.loopback_store()"
    (tmp_path / "torchrun_on_loopback.py").write_text(
        f"{boot}; r.main([f'--master-port={{store.port}}', *sys.argv[1:]])"
    )
    command = ["--nproc-per-node", 2, "-m", "prefnb", "run", "mine.ipynb"]
    with Command(*command, module="torchrun_on_loopback", cwd=tmp_path) as run:
        run.until(lambda: both(tmp_path, "ready"), "both ranks were ready")
        assert len(run.family()) == 5
        run.process.kill()
        run.ends_with(-signal.SIGKILL)


def test_slurm_tasks_are_ranks_and_a_killed_kernel_is_named_before_its_echo(tmp_path):
    cell = """
import os, pathlib, time
env = os.environ
pathlib.Path(f"ready-{env['RANK']}").write_text(" ".join(env[n] for n in ("WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR")))
while not all(os.path.exists(f"ready-{rank}") for rank in (0, 1)):
    time.sleep(0.05)
if env["RANK"] == "1":
    open("dying", "w").close()
    os.kill(os.getpid(), 9)
while not os.path.exists("dying"):
    time.sleep(0.01)
raise RuntimeError("Connection closed by peer")
"""
    write_recipe(tmp_path / "mine.ipynb", "", cell)
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "one-machine"}
    tasks = [step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    with (
        Command("run", "mine.ipynb", cwd=tmp_path, env=tasks[0]) as first,
        Command("run", "mine.ipynb", cwd=tmp_path, env=tasks[1]) as second,
    ):
        said = first.ends_with(1) + second.ends_with(1)
    assert [(tmp_path / f"ready-{rank}").read_text() for rank in (0, 1)] == ["2 0 127.0.0.1", "2 1 127.0.0.1"]
    assert said.count("Rank 1 of 2 failed") == 1 and "killed by signal 9" in said and "Connection closed" not in said


def test_launch_trains_shows_progress_and_returns_the_main_result(tmp_path, train, alone, capsys):
    history = launch(train, nproc=2, args=[str(tmp_path / "together")])
    assert capsys.readouterr().err.count("step 2/3") == 1
    assert history.loss.dropna().tolist() == [loss for _, loss in logged(tmp_path / "together", "loss")]
    assert_same_as_one_process(tmp_path / "together", alone)


def test_an_interrupted_launch_lets_ranks_save_and_leaves_no_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before, ranks, sockets = set(psutil.Process().children(recursive=True)), [], set()

    open_before = listening([psutil.Process()])

    def interrupt():
        wait_for(lambda: both(tmp_path, "ready"), "both ranks")
        ranks.extend(set(psutil.Process().children(recursive=True)) - before)
        sockets.update(listening([psutil.Process()]))
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(Interrupted):
        launch(exec, args=[f"import subprocess; subprocess.Popen(['sleep', '900']){SAVE_WHEN_TOLD}", {}])
    assert both(tmp_path, "saved") and len(ranks) == 4 and not any(map(is_alive, ranks)) and sockets == {"127.0.0.1"}
    assert launch(time.time, nproc=1) > 0  # and it can be called again
    assert not listening([psutil.Process()]) - open_before
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_interrupt_does_not_wait(tmp_path, monkeypatch, caplog):
    def interrupt_twice():
        wait_for(Path("ready").exists, "the rank")
        os.kill(os.getpid(), signal.SIGINT)
        wait_for(lambda: "interrupt again" in caplog.text, "the notice")
        os.kill(os.getpid(), signal.SIGINT)

    def deaf():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        Path("ready").touch()
        time.sleep(9000)

    monkeypatch.chdir(tmp_path)
    threading.Thread(target=interrupt_twice, daemon=True).start()
    with pytest.raises(Interrupted):
        launch(deaf, nproc=1)


def test_launch_names_a_native_crash_and_leaves_this_process_as_it_was(monkeypatch):
    def crash():
        if os.environ["RANK"] == "1":
            os.write(2, f"{os.environ['GLOO_SOCKET_IFNAME']} is the cause\n".encode() + b"frame #1: f()\n" * 99)
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(900)

    for name in ("GLOO_SOCKET_IFNAME", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(RuntimeError, match=r"Rank 1 of 2 failed.\n\nlo0? is the cause\nThe process was killed"):
        launch(crash)
    assert not {"GLOO_SOCKET_IFNAME", "OMP_NUM_THREADS", "RANK"} & os.environ.keys()


def test_a_sweep_starts_ranks_for_each_point_and_restarts_a_failed_one(tmp_path, monkeypatch):
    cell = """
import os
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
print(x, attempt, file=open("calls", "a"), flush=True)
assert x == 1 or attempt == "1"
"""
    monkeypatch.chdir(tmp_path)
    write_recipe("mine.ipynb", "x = 0", cell)
    run_here("sweep", "mine.ipynb", "-g", "x", "1,2", "--nproc", 1, "--max-restarts", 1, "--master-port", free_port())
    assert Path("calls").read_text().splitlines() == ["1 0", "2 0", "2 1"]
