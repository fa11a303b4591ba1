import socket
import tempfile
from pathlib import Path

import pytest
from support.hosts_site import HostsSite
from support.ray_site import RaySite
from support.sge_site import SgeSite
from support.slurm_site import SHARED, SlurmSite


def _on_the_shared_folder(kind, private):
    assert socket.gethostname() == "head", "These tests run on the test bed's head node: use `make test-cluster`."
    folder = kind(Path(tempfile.mkdtemp(dir=SHARED)) / "setup", private)
    yield folder
    folder.end_processes()


@pytest.fixture
def site(tmp_path):
    yield from _on_the_shared_folder(SlurmSite, tmp_path)


@pytest.fixture
def sge_site(tmp_path):
    yield from _on_the_shared_folder(SgeSite, tmp_path)


@pytest.fixture
def hosts(tmp_path):
    yield from HostsSite.for_test(tmp_path)


@pytest.fixture
def ray(tmp_path):
    yield from RaySite.for_test(tmp_path)
