import socket
import tempfile
from pathlib import Path

import pytest
from slurm_site import SHARED, SlurmSite


@pytest.fixture
def site(tmp_path):
    assert socket.gethostname() == "head", "These tests run on the test bed's head node: use `make test-cluster`."
    folder = SlurmSite(Path(tempfile.mkdtemp(dir=SHARED)) / "setup", tmp_path)
    yield folder
    folder.end_processes()
