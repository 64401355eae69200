"""Write settings.md from the configs. `make export` runs this, and a test checks that the page is current."""

import dataclasses
import typing
from pathlib import Path

import prefnb
from prefnb.data.config import DataConfig
from prefnb.distributed.devices import DeviceConfig
from prefnb.models.config import ModelConfig
from prefnb.settings import allowed_words
from prefnb.training.config import ReferenceConfig, ReportConfig, TrainingConfig
from prefnb.training.optimizers import OptimizerConfig

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """# Settings

<!-- Written by write_settings.py. Change a setting where it is declared, then run `make export`. -->

Each setting is an argument of a config and a parameter of its recipe. `TrainingConfig` has those of the first sections,
and each method's config adds its own. The defaults here are the configs'; a recipe has
a few of its own, which `prefnb run RECIPE --help` lists. An unknown name, a value out of range, and a setting that
would have no effect are each a `ConfigError`. A run may be [resumed](checkpoints.md) with other values of the settings
marked †.
"""
SHARED = {
    "Data and batches": DataConfig,
    "Optimiser and schedule": OptimizerConfig,
    "Logs, evaluations and checkpoints": ReportConfig,
    "Devices and precision": DeviceConfig,
    "Loading and LoRA": ModelConfig,
    "The reference": ReferenceConfig,
    "Length of the run, and what trains": TrainingConfig,
}


def _table(config: type, seen: dict[str, object]) -> str:
    """The settings of `config` that are not in `seen` with the same default."""
    lines, hints = ["| Setting | Default | Meaning |", "|---|---|---|"], typing.get_type_hints(config)
    for field in dataclasses.fields(config):
        if field.name not in seen or seen[field.name] != field.default:
            meaning, mark = field.metadata["meaning"], "" if field.metadata["changes_result"] else " †"
            words = dict.fromkeys(allowed_words(hints[field.name]))
            if not all(f"`{w}`" in meaning for w in words):
                meaning += " One of " + ", ".join(f"`{word}`" for word in words) + "."
            meaning = meaning.replace("|", r"\|")
            lines.append(f"| `{field.name}`{mark} | `{field.default!r}` | {meaning} |")
    return "\n".join(lines) + "\n"


def page() -> str:
    parts, seen = [INTRODUCTION], {}
    for title, config in SHARED.items():
        parts += [f"## {title}\n", _table(config, seen)]
        seen |= {field.name: field.default for field in dataclasses.fields(config)}
    for name in prefnb.__all__:
        if name.endswith("Config") and name != "TrainingConfig":
            parts += [f"## {name}\n", _table(getattr(prefnb, name), seen)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
