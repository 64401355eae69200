"""The command line, on notebooks that import nothing heavy. The shipped recipes are in test_recipes.py."""

import contextlib
import dataclasses
import errno
import io
import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from processes import Command, flags, prefnb, run_here, save_tiny_model, wait_for, write_recipe

import prefnb as library
from prefnb.cli import main
from prefnb.running.parameters import read_parameters
from prefnb.running.recipe import Recipe, configure, shipped

CONFIGS = {
    "dpo": "DPOConfig",
    "sft": "SFTConfig",
    "kto": "KTOConfig",
    "grpo": "GRPOConfig",
    "fewshot": "ChoiceConfig",
    "reward": "RewardConfig",
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_parameters_arrive_as_meant_in_this_interpreter(tmp_path, monkeypatch):
    awkward = """--- "{it}" isn't \\n $(ls) <script>alert(1)</script> 蓝\nsecond line"""
    expected = {"a": 1e-5, "b": None, "c": False, "d": ["sigmoid", "ipo"], "e": awkward, "f": {"x": [1]}, "g": -0.5}
    expected |= {"raw": "12", "filed": 3e-4, "name": "007.10", "octal": 100, "word": "no", "nested": {"a": [1e-5, "1"]}}
    expected |= {"train_data": ["2024.10", "2025"], "eval_data": [{"prompt": "1.10", "completion": "no"}]}
    values = f"{{name: globals()[name] for name in {list(expected)}}}"
    cell = f"import json, sys\njson.dump([sys.executable, {values}], open('got', 'w'))"
    declared = "a = b = c = d = e = f = g = raw = filed = octal = nested = 0\ntrain_data = eval_data = None\n"
    declared += "name: str = 'x'\nword = 'a'"
    write_recipe(tmp_path / "mine.ipynb", declared, cell, "print(e)")
    lines = ["filed: 3e-4", "a: overridden", "octal: 0100", "word: no", "nested: {a: [1e-5, '1']}"]
    (tmp_path / "params.yaml").write_text("\n".join([*lines, "eval_data: [{prompt: 1.10, completion: no}]"]))
    given = flags(
        a="1e-5", b="None", c="false", d="[sigmoid, ipo]", e=awkward, f='{"x": [1]}', g="-5e-1", name="007.10"
    )

    given += flags(train_data="[2024.10, 2025]")
    arguments = ["run", "mine.ipynb", *given, "-r", "raw", "12", "-f", "params.yaml", "-p", "output_dir", "out {x}"]
    monkeypatch.setenv("PATH", "/nowhere")
    said = run_here(*arguments)

    assert json.loads((tmp_path / "got").read_text()) == [sys.executable, expected]
    assert awkward in said
    page = (tmp_path / "out {x}" / "mine.html").read_text()
    assert "蓝" in page and "<script>alert" not in page


def test_a_native_crash_keeps_its_cause_and_no_secret(capsys):
    crash = """
import os
print(data, hub_token, api_key, flush=True)
os.write(2, (f"{hub_token} is the " + "cause\\n" + "".join(f"frame #{n}: f()\\n" for n in range(99))).encode())
os.kill(os.getpid(), 9)
"""
    write_recipe("mine.ipynb", "data = hub_token = options = None\napi_key = 'INTHECELL'", crash)
    given = flags(data="http://ann:OPENSESAME@127.0.0.1/a.csv", hub_token="MADEUPTOKEN", options='{"password": "Zq"}')
    assert main(["run", "mine.ipynb", *given]) == 1
    said = "".join(capsys.readouterr())
    assert said.splitlines()[-2] == "*** is the cause" and "killed by signal 9" in said.splitlines()[-1]
    kept = {path.name: path.read_text() for path in Path("runs/mine").iterdir()}
    assert json.loads(kept["run.json"])["status"] == "failed" and "frame #98" in kept["crash.log"]
    assert not [
        word for word in ("OPENSESAME", "MADEUPTOKEN", "Zq", "INTHECELL") if word in "".join([said, *kept.values()])
    ]

    assert main(["run", "runs/mine/mine.unfinished.ipynb", *flags(output_dir="again")]) == 1
    assert "Give it again" in capsys.readouterr().err


def test_a_kernel_ends_as_a_script_does(caplog):
    cell = """
import atexit, pathlib, threading, time
def note(what):
    with open("ending", "a") as file:
        print(what, file=file)
def upload():
    threading.main_thread().join()
    time.sleep(3)
    note("thread")
threading.Thread(target=upload).start()
atexit.register(note, "hook")

kernel = get_ipython().kernel
shut_down = kernel.control_handlers["shutdown_request"]
async def slowly(*request):  # the control thread loses its race with the main one
    await shut_down(*request)
    time.sleep(0.5)
    note(f"control, before the exit began: {threading.main_thread().is_alive()}")
kernel.control_handlers["shutdown_request"] = slowly
"""
    write_recipe("mine.ipynb", "", cell)
    assert "Finished" in run_here("run", "mine.ipynb") and "still at work" not in caplog.text
    assert Path("ending").read_text().splitlines() == ["control, before the exit began: True", "thread", "hook"]


def test_a_thread_that_never_ends_is_cut_short_with_a_notice(monkeypatch, caplog):
    monkeypatch.setattr("prefnb.running.kernel.EXIT_SECONDS", 1)
    write_recipe("mine.ipynb", "", "import threading; threading.Thread(target=threading.Event().wait).start()")
    assert "Finished" in run_here("run", "mine.ipynb") and "still at work 1 s after the last cell" in caplog.text


def test_a_stalled_terminal_delays_nothing_and_no_report_is_lost():
    class Stalled(io.StringIO):
        def write(self, text):
            wait_for(Path("reached").exists, "the last cell")
            return super().write(text)

    write_recipe("mine.ipynb", "word = ''", "for n in range(20): print(word, n, flush=True)", "open('reached', 'w')")
    with contextlib.redirect_stdout(Stalled()) as terminal:
        assert main(["run", "mine.ipynb", *flags(word="first")]) == 0
    assert "first 19" in terminal.getvalue()

    report = Path("runs/mine/mine.ipynb")
    assert "word=&#x27;first&#x27;" in json.loads(report.read_text())["cells"][0]["source"]
    report.write_text(edited := report.read_text().replace("first 19", "my notes"))
    assert main(["run", "mine.ipynb", *flags(word="first")]) == 0
    assert Path("runs/mine/previous-1/mine.ipynb").read_text() == edited != report.read_text()


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("run_name", "2024.10", "2024.10"),
        ("run_name", "2024_10_01", "2024_10_01"),
        ("run_name", "12:30", "12:30"),
        ("run_name", "no", "no"),
        ("run_name", "null", None),
        ("model_revision", "1e5", "1e5"),
        ("output_dir", "0123", "0123"),
        ("max_steps", "0100", 100),
        ("shuffle", "off", False),
        ("answer_choices", "[true, 1.10, null]", ("true", "1.10", "null")),
        ("answer_choices", "[0, 1]", ("0", "1")),
        ("columns", "{prompt: 01, label: null}", {"prompt": "01", "label": None}),
    ],
)
def test_a_setting_is_what_was_typed_in_a_file_and_after_p(tmp_path, name, typed, meant):
    recipe, others = Recipe.find("fewshot"), {"template": "{{ text }} ||| {{ answer_choices[label] }}"}
    others["answer_choices"] = "a ||| b"
    (tmp_path / "given.yaml").write_text(f"{name}: {typed}")
    for given in (recipe.read_file(read_parameters(tmp_path / "given.yaml")), {name: recipe.read(name, typed)}):
        in_kernel = json.loads(json.dumps(given))
        assert getattr(configure(library.ChoiceConfig, others | in_kernel), name) == meant


def test_a_busy_folder_is_left_alone_and_a_killed_run_leaves_nothing(tmp_path):
    wait = (
        "import subprocess, time\nhelper = subprocess.Popen(['sleep', '900'])\nprint('at work', who)\ntime.sleep(900)"
    )
    write_recipe(tmp_path / "mine.ipynb", "who = ''", wait, "open('went on', 'w')")
    with Command("run", "mine.ipynb", *flags(who="first"), cwd=tmp_path) as first:
        first.until_it_says("at work first")  # so output is live: the cell has not ended
        assert "Another run" in run_here("run", "mine.ipynb", *flags(who="second"), status=1)
        assert not any("second" in path.read_text() for path in (tmp_path / "runs/mine").iterdir())
        assert len(first.family()) == 3
        first.process.kill()
        first.ends_with(-signal.SIGKILL)

    with Command("run", "mine.ipynb", *flags(who="third"), cwd=tmp_path) as third:
        third.until_it_says("at work third")
        assert len(third.family()) == 3
        third.process.send_signal(signal.SIGINT)
        assert "Traceback" not in third.ends_with(128 + signal.SIGINT)
    assert "at work third" in (tmp_path / "runs/mine/mine.unfinished.ipynb").read_text()
    assert not (tmp_path / "went on").exists()


def test_a_sweep_repeats_only_what_failed_and_hides_what_is_stale(tmp_path):
    cell = """
import json, os
print(beta, file=open("calls", "a"), flush=True)
assert beta != 0.1 or os.path.exists("mended"), "diverged"
print(json.dumps({"step": 4, "loss": beta * scale}), file=open(f"{output_dir}/logging.jsonl", "w"), flush=True)
"""
    write_recipe(tmp_path / "mine.ipynb", "beta = scale = data = 0\noutput_dir = 'runs/mine'", cell)
    command = ["sweep", "mine.ipynb", "-g", "beta", "0.1,5e-1", "-f", "base.yaml"]
    (tmp_path / "base.yaml").write_text("beta: 0.3\nscale: 2\ndata: rows")
    (rows := tmp_path / "rows/train/0.jsonl").parent.mkdir(parents=True)
    rows.write_text("old")
    folder = tmp_path / "runs/mine-sweep"

    assert "1 of 2 runs failed: beta=0.1" in run_here(*command, status=1)
    runs = library.load_runs(folder)
    assert runs.beta.tolist() == [0.1, 0.5] and runs.status.tolist() == ["failed", "finished"]
    assert runs.error[0] == "AssertionError: diverged" and runs.loss[1] == 1.0
    page = (folder / "sweep.html").read_text()
    assert "beta=0.1 failed: AssertionError: diverged" in page and "data:image/png" in page
    assert (folder / unquote(re.search(r'href="([^"]*)">finished<', page)[1])).samefile(folder / "beta=0.5/mine.html")

    (tmp_path / "mended").touch()
    run_here(*command)
    assert (tmp_path / "calls").read_text().split() == ["0.1", "0.5", "0.1"]
    assert library.load_runs(folder).loss.tolist() == [0.2, 1.0]
    assert "AssertionError: diverged" not in (folder / "sweep.html").read_text()

    rows.write_text("new")
    (tmp_path / "mended").unlink()
    run_here(*command[:4], "0.1", *command[5:], status=1)
    runs = library.load_runs(folder)
    assert runs.status.tolist() == ["stale", "stale"] and "loss" not in runs


def test_a_run_that_never_began_shows_no_numbers_of_the_one_before():
    log = """print('{"step": 4, "loss": 1}', file=open(f"{output_dir}/logging.jsonl", "w"), flush=True)"""
    write_recipe("mine.ipynb", "x = 0", "assert x == 1", log, "1 / 0")
    run_here("run", "mine.ipynb", *flags(x=1), status=1)
    assert library.load_runs("runs").loss.tolist() == [1]
    run_here("run", "mine.ipynb", *flags(x=2), status=1)
    assert "loss" not in library.load_runs("runs")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run nothing.ipynb", "neither a notebook nor a shipped recipe"),
        ("run notes.txt", "not a Jupyter notebook"),
        ("run mine.ipynb -p rat 1", "Did you mean 'rate'"),
        ("run mine.ipynb -f missing.yaml", "Cannot read parameters"),
        ("run mine.ipynb -p output_dir notes.txt", "notes.txt"),
        ("run mine.ipynb -p rate 1 -r rate 2", "given twice"),
        ("run mine.ipynb -p rate " + "[" * 99 + "]" * 99, "nested over"),
        ("run mine.ipynb -p output_dir .", "overwrite the recipe"),
        ("run mine.ipynb -p output_dir ''", "output_dir is blank"),
        ("run mine.ipynb -f twice.yaml", "'rate' is given twice"),
        ("run dpo -f blank.yaml", "train_data is blank"),
        ("run mine.ipynb -p output_dir mine", "run.json was not written by prefnb"),
        ("run mine.ipynb --rate 2", "There is no flag --rate"),
        ("run mine.ipynb --nproc 2 --rate=2", "nor torchrun takes --rate."),
        ("sweep mine.ipynb -g rate 1,2 -p rate 1", "also given a fixed value"),
        ("export missing out", "missing"),
        ("run mine.ipynb --nproc 0", "at least 1"),
        ("run mine.ipynb --nproc many", "Cannot start --nproc many"),
        ("sweep dpo -g betta 0.1,0.5", "Did you mean 'beta'"),
        ("new dpo mine.ipynb", "exists already"),
        ("convert missing.jsonl -", "no such file"),
        ("inspect notes.txt --columns question", "--columns takes JSON"),
    ],
)
def test_a_slip_is_one_line_and_makes_nothing(tmp_path, arguments, message):
    write_recipe("mine.ipynb", "rate = 1")
    Path("mine").mkdir()
    files = {"notes.txt": "notes", "twice.yaml": "rate: 1\nrate: 2", "blank.yaml": "train_data:", "mine/run.json": "{}"}
    for name, text in files.items():
        Path(name).write_text(text)
    before = sorted(tmp_path.rglob("*"))
    [line] = run_here(*shlex.split(arguments), status=1).splitlines()
    assert message in line and sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "arguments", ["run", "run dpo -p beta", "train", "convert a", "inspect a --row b", "new a b c"]
)
def test_a_command_that_cannot_be_parsed_has_status_2(arguments):
    assert "--help" in run_here(*arguments.split(), status=2)


@pytest.mark.parametrize("arguments", ["", "-h", "--version", "run -h", "sweep --help", "export -h", "new -h"])
def test_help_and_version_have_status_0(arguments):
    assert "prefnb" in run_here(*arguments.split())


def test_a_full_temporary_folder_is_named(monkeypatch):
    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_recipe("mine.ipynb", "")
    monkeypatch.setattr("jupyter_client.connect.write_connection_file", no_room)
    assert "set TMPDIR" in run_here("run", "mine.ipynb", status=1)
    monkeypatch.setattr("tempfile.mkdtemp", no_room)
    assert "set TMPDIR" in run_here("run", "mine.ipynb", "--nproc", 2, status=1)


def test_a_hub_name_is_looked_up_but_never_the_words_of_a_row(monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.repo_info", lambda name, **_: asked.append(name) or SimpleNamespace(sha="abc"))
    write_recipe("mine.ipynb", "train_data = eval_data = None")
    run_here("run", "mine.ipynb", *flags(train_data='[{"completion": "Private"}]', eval_data="made-up/set"))
    assert asked == ["made-up/set"]
    assert json.loads(Path("runs/mine/run.json").read_text())["inputs"] == {"made-up/set": "abc"}


@pytest.mark.parametrize("name", CONFIGS)
def test_help_gives_every_parameter_with_its_meaning(capsys, name):
    assert main(["run", name, "--help"]) == 0
    lines = capsys.readouterr().out.splitlines()
    settings = [field.name for field in dataclasses.fields(getattr(library, CONFIGS[name]))]
    for parameter in [*Recipe.find(name).declared, *settings]:
        [place] = [n for n, line in enumerate(lines) if line.startswith(f"  {parameter} = ")]
        assert lines[place + 1].startswith(" " * 6), f"{parameter} has no meaning"


def test_inspect_and_convert(tmp_path):
    model = save_tiny_model(tmp_path / "model")
    said = run_here("inspect", shipped("dpo-eval.jsonl"), "--model", model, "--row", 2, *flags(max_length=512))
    assert "Who wrote Hamlet?" in said

    Path("pairs.csv").write_text("q,good,bad,topic\nЧто?,Because.,No.,why\n", encoding="cp1251")
    command = ["convert", "pairs.csv", "--encoding=cp1251", "--columns", "{prompt: q, chosen: good, rejected: bad}"]
    run_here(*command, "out.jsonl")
    run_here(*command, "all.jsonl", "--keep-columns")
    pair = {"prompt": "Что?", "chosen": "Because.", "rejected": "No."}
    assert json.loads(Path("out.jsonl").read_text()) == pair
    assert '"topic": "why"' in Path("all.jsonl").read_text()


def test_the_wheel_holds_the_recipes_and_finds_them(tmp_path):
    root, source = Path(__file__).parents[1], tmp_path / "source"
    for folder in ("prefnb", "nbs/recipes"):
        shutil.copytree(root / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "settings.ini", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(root / name, source)
    prefnb("--no-isolation", "--outdir", tmp_path, module="build", cwd=source)  # an sdist, and the wheel from that
    [wheel] = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")

    for path in [*root.glob("nbs/recipes/*.ipynb"), *root.glob("nbs/recipes/data/*")]:
        assert (site / "prefnb/recipes" / path.relative_to(root / "nbs/recipes")).read_bytes() == path.read_bytes()
    code = "from prefnb.running.recipe import shipped; print(shipped('dpo-train.jsonl'))"
    found = subprocess.run([sys.executable, "-c", code], cwd=site, capture_output=True, text=True, check=True)
    assert Path(found.stdout.strip()).is_relative_to(site)
