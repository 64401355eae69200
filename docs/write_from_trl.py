"""Write the table of TRL's settings into from-trl.md. `make export` runs this, and a test checks that it is current."""

from collections import defaultdict
from pathlib import Path

from prefnb.training.trl_settings import BY_METHOD, COMMON

PAGE = Path(__file__).with_name("from-trl.md")
MARK = "<!-- The rest is written by write_from_trl.py. -->\n"
TITLES = {
    "acts": ("Act as in TRL", "Becomes"),
    "accepted": ("Accepted, since they cannot change a result", "Because"),
    "refused": ("Refused, unless at their default", "Instead"),
}


def page() -> str:
    methods = defaultdict(list)
    for method, fields in {"": COMMON, **BY_METHOD}.items():
        for name, field in fields.items():
            methods[field.kind, field.note, name].append(method.upper() if method != "reward" else "reward")
    parts = [PAGE.read_text("utf-8").partition(MARK)[0] + MARK]
    for kind, (title, column) in TITLES.items():
        names = defaultdict(list)
        for (its_kind, note, name), where in methods.items():
            if its_kind == kind:
                names[note].append(f"`{name}`" + (f" ({', '.join(where)})" if all(where) else ""))
        lines = [f"| {', '.join(group)} | {note} |" for note, group in names.items()]
        parts.append("\n".join([f"### {title}\n", f"| Fields | {column} |", "|---|---|", *lines]) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
