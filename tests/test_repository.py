"""The rules that keep the repository in order."""

import ast
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import interface
import pytest
from jobs import save_tiny

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = {
    ".".join(path.relative_to(ROOT / "prefnb").with_suffix("").parts): path
    for path in sorted((ROOT / "prefnb").rglob("*.py"))
    if path.name != "_modidx.py"
}
BASE = {"errors", "settings", "disk"}
MAY_IMPORT = {
    "errors": set(),
    "disk": {"errors"},
    "settings": BASE,
    "data": BASE,
    "models": BASE,
    "scoring": BASE | {"data"},
    "losses": BASE | {"data", "scoring"},
    "views": BASE | {"data", "scoring", "losses"},
    "callbacks": BASE | {"data", "views"},
    "distributed": BASE | {"data", "scoring", "losses", "models", "callbacks"},
    "training": BASE | {"data", "scoring", "losses", "models", "views", "callbacks", "distributed"},
}


def imports(node):
    """The modules that `node` imports. An object may reach for its view when it is displayed."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.FunctionDef) and node.name.startswith(("_repr_", "__repr__"))):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def test_imports_point_one_way():
    wrong = []
    for name, path in MODULES.items():
        layer = name.partition(".")[0]
        for top, *rest in (target.split(".") for target in imports(ast.parse(path.read_bytes()))):
            if top == "deepspeed" and layer != "distributed":
                wrong.append((name, top))
            # `prefnb.score` takes a model's name, so its module alone may load one and choose a device.
            elif top == "prefnb" and layer in MAY_IMPORT and name != "scoring.api":
                wrong += [(name, rest[0])] * (rest[0] not in {layer, *MAY_IMPORT[layer]})
    assert wrong == []


def test_one_module_says_cuda():
    naming = [name for name, path in MODULES.items() if re.search(r"cuda|nccl|hccl", path.read_text("utf-8"))]
    assert naming == ["distributed.devices"]


def test_the_package_is_what_the_notebooks_export(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    for name in ("pyproject.toml", "settings.ini"):
        shutil.copy(ROOT / name, tmp_path)
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=tmp_path, check=True)
    exported, committed = (
        {path.relative_to(root).as_posix(): path.read_text("utf-8") for path in root.glob("prefnb/**/*.py")}
        for root in (tmp_path, ROOT)
    )
    assert [name for name in exported | committed if exported.get(name) != committed.get(name)] == [], "make export"


def test_the_public_interface_is_the_promised_one():
    pinned, today = set(interface.PINNED.read_text("utf-8").splitlines()), interface.promises()
    assert sorted(pinned - today) == [], "programs written against these would break"
    assert sorted(today - pinned) == [], "if these are meant to be public for good, run tests/interface.py"


def test_the_table_of_settings_is_current():
    writer = runpy.run_path(str(ROOT / "docs" / "write_settings.py"))
    assert writer["PAGE"].read_text("utf-8") == writer["page"](), "make export"


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [*filter(examples_in, PAGES)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny(Path("HuggingFaceTB/SmolLM2-135M-Instruct"))  # a folder of that name is found before the Hub is asked
    script = tmp_path / "example.py"
    script.write_text("\n".join(examples_in(page)), encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")


def test_links_between_pages_lead_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            titles = (
                re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor and target.is_file() else []
            )
            anchors = {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append((page.name, path, anchor))
    assert broken == []
