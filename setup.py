"""Hand settings.ini to setuptools."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read(Path(__file__).with_name("settings.ini"), encoding="utf-8")
settings = parser["DEFAULT"]
EXTRAS = ("dev", "bench", "quantization", "tensorboard", "wandb")


def lines(key: str) -> list[str]:
    return settings[key].strip().splitlines()


setup(
    version=settings["version"],
    install_requires=lines("requirements"),
    extras_require={extra: lines(f"{extra}_requirements") for extra in EXTRAS},
    entry_points={"console_scripts": lines("console_scripts")},
    # The recipes ship from where they are written, so there is no second copy to go stale.
    packages=[*find_packages(include=["prefnb", "prefnb.*"]), "prefnb.recipes"],
    package_dir={"prefnb": "prefnb", "prefnb.recipes": "nbs/recipes"},
    package_data={"prefnb": ["py.typed"], "prefnb.recipes": ["*.ipynb", "data/*", "templates/*"]},
)
