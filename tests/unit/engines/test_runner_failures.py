"""What the hosts engine makes of a runner's output."""

import os

import pytest
from support.harness import wait_until

from sisyphus.engines.hosts.pool import Host
from sisyphus.engines.hosts.runners import Connections, Runner

# Open MPI 5 prints it only when it loses a race with its own child.
WARNING = "[head:02019] plm:ssh: Warning: setpgid(2023,2023) failed in parent with errno=Permission denied(13)"


@pytest.mark.parametrize(
    ("cause", "was_reached"), [("ssh: Could not resolve hostname node9", False), ("python: not found", True)]
)
def test_open_mpis_warning_about_ssh_does_not_hide_the_cause(tmp_path, monkeypatch, cause, was_reached):
    (tmp_path / "mpirun").write_text(f"#!/bin/sh\necho '{WARNING}'\necho '{cause}'\nexit 1\n")
    (tmp_path / "mpirun").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    connections, failures = Connections(Runner("mpirun", [])), []
    connections.run(Host("node9"), ["true"], lambda: True, failures.append)
    wait_until(lambda: connections.advance() or failures)
    assert cause in failures[0].message and failures[0].was_reached == was_reached
