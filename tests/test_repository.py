"""The rules that keep the repository in order."""

import ast
import graphlib
import importlib
import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from jobs import save_tiny

import prefnb

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = [*ROOT.glob("nbs/*.ipynb"), *ROOT.glob("nbs/[!.]*/*.ipynb")]
MODULES = {
    ".".join(path.relative_to(ROOT / "prefnb").with_suffix("").parts): path
    for path in sorted((ROOT / "prefnb").rglob("*.py"))
    if path.name != "_modidx.py"
}
# Each may import those before it. What a device and a rank are is known early; the engines come later.
LAYERS = [
    *["lazy", "errors", "disk", "display", "settings", "testing", "distributed.devices", "distributed.ranks"],
    *["data", "models", "scoring", "losses", "callbacks", "distributed", "generation", "training", "methods"],
    *["views", "running", "cli", "__main__", "__init__"],
]


def imported_by(module):
    """All that a module imports, also inside functions and for types only."""
    for node in ast.walk(ast.parse(MODULES[module].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(module):
    for target in imported_by(module):
        top, *path = target.split(".")
        if top == "prefnb":
            candidates = [path, [*path, "__init__"], path[:-1], [*path[:-1], "__init__"]]
            yield next(name for name in map(".".join, candidates) if name in MODULES)


def test_imports_point_one_way():
    rank = {name: LAYERS.index(name if name in LAYERS else name.partition(".")[0]) for name in MODULES}
    assert [(name, target) for name in MODULES for target in own_imports(name) if rank[target] > rank[name]] == []


def test_no_files_import_each_other():
    graphlib.TopologicalSorter({name: set(own_imports(name)) for name in MODULES}).prepare()  # or it names the circle


def test_only_distributed_knows_deepspeed():
    others = [name for name in MODULES if not name.startswith("distributed.")]
    assert [name for name in others if any(target.startswith("deepspeed") for target in imported_by(name))] == []
    assert [name for name in others if re.search(r"""[."]ds_\w""", MODULES[name].read_text("utf-8"))] == []


def test_no_trainer_or_config_is_more_than_three_classes_deep():
    def depth(cls):
        return 1 + max(map(depth, cls.__bases__)) if cls.__module__.startswith("prefnb") else 0

    modules = [importlib.import_module(f"prefnb.{name}") for name in MODULES if "__" not in name]
    classes = {thing for module in modules for thing in vars(module).values() if isinstance(thing, type)}
    depths = {cls.__name__: depth(cls) for cls in classes if cls.__name__.endswith(("Trainer", "Config", "Settings"))}
    assert depths["DPOConfig"] > 1 and {name: deep for name, deep in depths.items() if deep > 3} == {}


def test_importing_the_package_imports_nothing_heavy():
    code = "import sys, prefnb; prefnb.views.View; sys.exit(any(name in sys.modules for name in ['torch', 'pandas']))"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert all(hasattr(package, name) for package in (prefnb, prefnb.views) for name in package.__all__)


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


def test_the_table_of_settings_is_current():
    writer = runpy.run_path(str(ROOT / "docs" / "write_settings.py"))
    assert writer["PAGE"].read_text("utf-8") == writer["page"](), "make export"


def test_the_site_has_every_page_and_public_name_and_shows_the_source(tmp_path, monkeypatch):
    site = runpy.run_path(str(ROOT / "docs" / "build_site.py"))
    site["stage"](tmp_path)
    staged = {path.relative_to(tmp_path / "site") for path in tmp_path.rglob("*.ipynb")}
    assert staged == {path.relative_to(ROOT) for path in NOTEBOOKS}
    assert len(list(tmp_path.glob("site/docs/*.qmd"))) == len(PAGES) - 1
    assert not any('"#| export' in (tmp_path / "site" / path).read_text("utf-8") for path in staged)
    reference = (tmp_path / "site" / "reference.qmd").read_text("utf-8")
    assert [name for name in prefnb.__all__ if f"#prefnb.{name}" not in reference] == [] and "\nNone " not in reference

    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match="conda-forge quarto"):
        site["build"](())


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [*filter(examples_in, PAGES)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny(Path("HuggingFaceTB/SmolLM2-135M-Instruct"))  # a folder of that name is found before the Hub is asked
    script = tmp_path / "example.py"
    script.write_text("\n".join(examples_in(page)), encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")


def run_cell(cell, scope):
    """Run a notebook's cell, and return the text of the value that ends it."""
    *statements, last = ast.parse(cell).body
    if not isinstance(last, ast.Expr) or cell.endswith(";"):
        return exec(cell, scope)
    exec(compile(ast.Module(statements, []), "<cell>", "exec"), scope)
    return repr(eval(compile(ast.Expression(last.value), "<cell>", "eval"), scope))


def test_the_tour_gives_the_same_result_when_any_cell_is_run_again(tmp_path, monkeypatch):
    def results():
        return scope["before"], scope["after"], scope["predictions"].margin.tolist(), scope["dpo"].history.step.tolist()

    monkeypatch.chdir(tmp_path)  # which also undoes the tour's own change of folder
    notebook = json.loads((ROOT / "nbs" / "index.ipynb").read_bytes())
    cells, scope = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"], {}
    shown = {cell: run_cell(cell, scope) for cell in cells}
    first = results()
    for cell in reversed(cells):  # going back to a cell, after all the others
        if "DPOTrainer(" not in cell:  # that one starts over, as the next pass does
            assert run_cell(cell, scope) == shown[cell], cell
            assert results() == first, cell
    for cell in cells[next(at for at, cell in enumerate(cells) if "DPOConfig(" in cell) :]:  # each twice in a row
        assert [run_cell(cell, scope), run_cell(cell, scope)] == [shown[cell]] * 2, cell
    assert results() == first
    plt.close("all")


def prose_of(page):
    if page.suffix == ".md":
        return page.read_text("utf-8")
    cells = json.loads(page.read_bytes())["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")


def test_links_between_pages_and_notebooks_lead_somewhere():
    broken = []
    for page in [*PAGES, *NOTEBOOKS]:
        for path, anchor in re.findall(
            r"\]\((?!http)([^)# ]*)#?([^) ]*)\)", re.sub(r"`.*?`|\$.*?\$", "", prose_of(page))
        ):
            target = page.parent / path if path else page
            titles = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE) if anchor and target.is_file() else []
            anchors = {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append((page.name, path, anchor))
    assert broken == []
