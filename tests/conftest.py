"""Keep every test away from the user's cache, and on the CPU, where results repeat bit for bit."""

import os
import sys

import pytest

os.environ.setdefault("PREFNB_DEVICE", "cpu")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["PREFNB_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="module")
def no_idle_ranks():
    yield
    if "ranks" in sys.modules:
        sys.modules["ranks"].close_ranks()


def pytest_collection_modifyitems(items):
    """Run the slow files first, so that no worker is left with one at the end."""
    slow = ("recipes", "launching", "cli", "engines", "model_parallel", "presets", "repository", "choice", "resume")
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in slow)
