"""A setup on the test bed's shared folder whose engine reaches the nodes with ssh."""

import os
import shutil
import tempfile
import textwrap
from pathlib import Path

from support.harness import ROOT, Setup
from support.slurm_site import SHARED

SETTINGS = """
from sisyphus.engines import HostsEngine

JOB_AUTO_CLEANUP = False
WAIT_PERIOD_BETWEEN_CHECKS = 1
ENGINE_ENV = {}
ENGINE_ARGUMENTS = {}

def engine():
    return HostsEngine(hostfile="hosts", env=ENGINE_ENV, **ENGINE_ARGUMENTS)
"""

RUNNERS = {
    "ssh": {"runner": "ssh"},
    "pdsh": {"runner": "pdsh"},
    "mpirun": {"runner": "mpirun", "runner_args": ["--allow-run-as-root"]},
}


class HostsSite(Setup):
    def __init__(self, path, private):
        """`private` is a folder outside the shared one."""
        super().__init__(path)
        self.private = private
        self.write("hosts", "node[1-3] slots=2\n")

    @classmethod
    def for_test(cls, private, name="setup"):
        """The body of a fixture."""
        site = cls(Path(tempfile.mkdtemp(dir=SHARED)) / name, private)
        yield site
        site.end_processes()

    def settings(self, text=""):
        self.write("settings.py", SETTINGS + textwrap.dedent(text))

    def stage(self, command, script):
        """Puts a fault in front of a real command, which the script finds in $REAL. $FLAGS is a folder for flags."""
        file = self.private / command
        file.write_text(f"#!/bin/sh\nREAL={shutil.which(command)} FLAGS={self.private}\n{textwrap.dedent(script)}\n")
        file.chmod(0o755)
        self.env["PATH"] = f"{self.private}:{os.environ['PATH']}"

    def bookings(self, kind="hosts"):
        folder = self / "work/.uphill" / kind
        return [name for name in os.listdir(folder) if not name.startswith(".")] if folder.exists() else []

    def run_main_recipe(self):
        """Returns the logs of its two ranks."""
        shutil.copytree(ROOT / "recipes", self / "recipes")
        shutil.copy(ROOT / "config.py", self.path)
        self.write("text.txt", (ROOT / "LICENSE").read_text() * 8)
        self.settings('IMPORT_PATHS = ["config", "recipes"]')
        self.manager(env={"TEXT": "text.txt"})
        assert "bits per byte" in (self / "output/report.txt").read_text()
        return [(self.job("TrainingJob") / f"log.run.1.rank{rank}").read_text() for rank in (0, 1)]
