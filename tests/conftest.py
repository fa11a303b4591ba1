import os

import pytest
from support.harness import Setup
from support.terminals import terminal  # noqa: F401


def pytest_addoption(parser):
    parser.addoption("--essentials", action="store_true", help="run only the few cluster tests marked `essential`")
    parser.addoption("--thorough", action="store_true", help="also run the tests marked `slow`")


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if config.getoption("--essentials"):
            return item.get_closest_marker("essential")
        is_slow = item.get_closest_marker("slow") and not item.get_closest_marker("every_engine")
        return config.getoption("--thorough") or not is_slow

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("root") and os.geteuid() != 0:
        pytest.skip("needs root")


@pytest.fixture
def setup(tmp_path):
    """An empty setup folder with a two-CPU local engine. Processes left running in it are ended afterwards."""
    folder = Setup(tmp_path / "setup")
    yield folder
    folder.end_processes()
