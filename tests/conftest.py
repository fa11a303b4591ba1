import pytest
from harness import Setup


@pytest.fixture
def setup(tmp_path):
    """An empty setup folder with a two-CPU local engine. Processes left running in it are ended afterwards."""
    folder = Setup(tmp_path / "setup")
    yield folder
    folder.end_processes()
