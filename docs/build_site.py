"""Build nbdev's site in _docs/, from the README, the manual and the notebooks. `make docs` runs this.

nbdev hides exported cells, drops all of a notebook's first cell but its title, and runs cells that import. So the site
is built from a staged copy, in which the source is ordinary code and the title has a cell of its own. Nothing is run.
Arguments, such as `nbs/scoring docs/views.md`, limit the build to the pages whose paths start with them.
"""

import ast
import inspect
import json
import pkgutil
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cached_property
from pathlib import Path

import yaml

import prefnb

ROOT = Path(__file__).resolve().parent.parent
NO_QUARTO = """make docs needs quarto 1.9 or newer on the PATH. Get it in one of these ways:
  the installer at https://quarto.org/docs/get-started/
  conda install -c conda-forge quarto    (then activate that environment)"""
FOLDERS = "data scoring generation losses models training methods callbacks views distributed running"
DEEP_NAMES = """
    data.loading.iter_examples data.loading.read_rows data.loading.splits_of running.fewshot.held_out
    running.fewshot.seeds_of running.fewshot.with_suggested_rate running.recipe.configure running.recipe.shipped
    running.recipe_data.choose_data running.runs.summary testing.tiny_model testing.tiny_tokenizer
"""
TRAINER_MEMBERS = "train evaluate predict generate save_model model history best_checkpoint is_main"
PROJECT = """[project]
name = "prefnb"

[tool.nbdev]
nbs_path = "site"
custom_sidebar = true
skip_procs = "add_links,exec_show_docs"
"""
QUARTO = {
    "project": {"type": "website"},
    "format": {
        "html": {
            "code-overflow": "wrap",
            "fontsize": "15px",
            "toc": True,
            "html-math-method": "mathml",
            "html-table-processing": "none",  # the views bring their own styles
            "grid": {"body-width": "1100px"},
        }
    },
    "website": {"navbar": {"search": True}, "page-navigation": True, "sidebar": {"collapse-level": 1}},
    "metadata-files": ["nbdev.yml", "sidebar.yml"],
}


def staged_name(path: Path) -> str:
    name = path.relative_to(ROOT).as_posix()
    return "index.qmd" if name == "README.md" else re.sub(r"\.md$", ".qmd", name)


def relinked(text: str, page: Path, pages: list[Path]) -> str:
    """Point the links of a page at the staged pages. A link to any other file of the repository becomes its text."""

    def link(found: re.Match[str]) -> str:
        target = (page.parent / found["path"]).resolve()
        if target not in pages:
            return found["text"] if target.exists() else found[0]
        return f"[{found['text']}](/{staged_name(target)}{found['anchor']})"

    return re.sub(r"(?<!!)\[(?P<text>[^\]]*)\]\((?!http)(?P<path>[^)#]+)(?P<anchor>[^)]*)\)", link, text)


def staged_markdown(text: str) -> str:
    title, _, body = text.partition("\n")
    return f"---\n{yaml.safe_dump({'title': title.removeprefix('# ')})}---\n{body}"


def staged_code(source: str) -> str:
    """Make an exported cell an ordinary one, labelled as source. One that only imports is folded away."""
    directive = re.match(r"#\| ?export[is]?\n", source)
    if not directive:
        return source
    code = source[directive.end() :]
    only_imports = all(isinstance(line, ast.Import | ast.ImportFrom | ast.If) for line in ast.parse(code).body)
    fold, summary = ("true", "Imports") if only_imports else ("show", "Source")
    return f"#| code-fold: {fold}\n#| code-summary: {summary}\n{code}"


def staged_notebook(page: Path, pages: list[Path]) -> str:
    notebook = json.loads(page.read_bytes())
    for cell in notebook["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "markdown":
            cell["source"] = relinked(source, page, pages)
        else:
            cell["source"] = staged_code(source)
    first = notebook["cells"][0]
    heading = re.match(r"# .*\n*(>.*\n*)*", first["source"])
    if heading:
        notebook["cells"].insert(1, first | {"id": "introduction", "source": first["source"][heading.end() :]})
        first["source"] = heading[0].strip()
    return json.dumps(notebook)


def signature(name: str, function: object) -> str:
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    return f"```py\n{name}{bare}\n```\n"


def entry(name: str) -> str:
    """The reference of one public name: its call, its docstring, its members, and the notebook that defines it."""
    thing = pkgutil.resolve_name(name)
    notebook = re.search(r"File to edit: (?:\.\./)*(\S+\.ipynb)", inspect.getsource(inspect.getmodule(thing)))[1]
    lines, is_class = [f"### {name.removeprefix('prefnb.')} {{#{name}}}\n"], inspect.isclass(thing)
    if name.endswith("Config"):
        lines.append("Its arguments are the [settings](/docs/settings.qmd).\n")
    elif not (is_class and issubclass(thing, BaseException)):
        lines.append(signature(name, thing))
    lines.append(f"{inspect.getdoc(thing)} [Source](/{notebook})\n")
    for key, member in vars(thing).items() if is_class else ():
        is_method = inspect.isfunction(member) or isinstance(member, property | cached_property)
        is_public = key in TRAINER_MEMBERS.split() if name.endswith("Trainer") else key[0] != "_"
        if is_method and is_public and member.__doc__:
            call = signature(key, member).split("\n")[1] if inspect.isfunction(member) else key
            lines.append(f"`{call}`\n:   {' '.join(member.__doc__.split())}\n")
    return "\n".join(lines)


def reference() -> str:
    sections = {
        "prefnb": [f"prefnb.{name}" for name in prefnb.__all__ if name != "views"],
        "prefnb.views": [f"prefnb.views.{name}" for name in prefnb.views.__all__],
        "Helpers for data, recipes and tests": [f"prefnb.{name}" for name in DEEP_NAMES.split()],
    }
    parts = [f"## {title}\n\n" + "\n".join(map(entry, names)) for title, names in sections.items()]
    return "# Public names\n\n" + "\n".join(parts)


def sections() -> dict[str, list[Path]]:
    """The pages in the order of the sidebar. The manual's is that in which the README links to it."""
    readme = (ROOT / "README.md").read_text("utf-8")
    manual = sorted(ROOT.glob("docs/*.md"), key=lambda page: readme.rfind(f"docs/{page.name}") % len(readme))
    return {
        "Start": [ROOT / "README.md", ROOT / "nbs/index.ipynb", *sorted(ROOT.glob("nbs/tutorials/*.ipynb"))],
        "Manual": [*manual, *ROOT.glob("CHANGELOG.md")],
        "Source: basics": sorted(ROOT.glob("nbs/[0-9]*.ipynb")),
        **{f"Source: {folder}": sorted(ROOT.glob(f"nbs/{folder}/*.ipynb")) for folder in FOLDERS.split()},
        "Recipes": sorted(ROOT.glob("nbs/recipes/*.ipynb")),
    }


def stage(folder: Path, only: tuple[str, ...] = ()) -> None:
    """Write an nbdev project into `folder`, with the pages under site/."""
    wanted = {
        title: [page for page in listed if page.relative_to(ROOT).as_posix().startswith(only or "")]
        for title, listed in sections().items()
    }
    pages = [page for listed in wanted.values() for page in listed]
    contents = [
        {"section": title, "contents": list(map(staged_name, listed))} for title, listed in wanted.items() if listed
    ]
    contents.insert(2, "reference.qmd")
    files = {
        "_quarto.yml": yaml.safe_dump(QUARTO),
        "sidebar.yml": yaml.safe_dump({"website": {"sidebar": {"contents": contents}}}),
        "reference.qmd": staged_markdown(reference()),
    }
    for page in pages:
        if page.suffix == ".md":
            files[staged_name(page)] = staged_markdown(relinked(page.read_text("utf-8"), page, pages))
        else:
            files[staged_name(page)] = staged_notebook(page, pages)
    shutil.copytree(ROOT / "docs", folder / "site/docs", ignore=shutil.ignore_patterns("*.md", "*.py", "__pycache__"))
    for name, text in files.items():
        (folder / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "site" / name).write_text(text, encoding="utf-8")
    (folder / "pyproject.toml").write_text(PROJECT, encoding="utf-8")


def build(only: tuple[str, ...]) -> None:
    if not shutil.which("quarto"):  # nbdev would install it with sudo
        sys.exit(NO_QUARTO)
    with tempfile.TemporaryDirectory() as folder:
        stage(Path(folder), only)
        subprocess.run([Path(sys.executable).with_name("nbdev-docs")], cwd=folder, check=True)
        shutil.rmtree(ROOT / "_docs", ignore_errors=True)
        shutil.move(Path(folder, "_docs"), ROOT / "_docs")
    print("The site is in _docs/. Open _docs/index.html.")


if __name__ == "__main__":
    build(tuple(sys.argv[1:]))
