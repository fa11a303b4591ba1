"""Drives the real `sis` command in a temporary setup, as a user would."""

import ast
import os
import sys
import textwrap
from pathlib import Path

import psutil

from sisyphus.backend import contract
from sisyphus.backend.contract import wait_until  # noqa: F401

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
SIS = str(Path(sys.executable).with_name("sis"))

LOCAL_SETTINGS = """
JOB_AUTO_CLEANUP = False

def engine():
    from sisyphus.engines import LocalEngine
    return LocalEngine(cpus=2)
"""

# For settings that patch a supervisor. A resident one would not run them, but it cannot borrow a setting like this.
ALSO_IN_THE_SUPERVISOR = "\nMEMORY_PROFILE_LOG = object()\n"


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Setup(contract.Setup):
    def __init__(self, path):
        super().__init__(path)
        self.sis_command = [SIS]
        self.settings()

    def settings(self, text=""):
        """`text` follows the default settings, so it may replace engine()."""
        self.write("settings.py", LOCAL_SETTINGS + textwrap.dedent(text))

    def submit_logs(self):
        """Unlike a glob, a walk does not mind a folder that vanishes."""
        found = (Path(parent, name) for parent, _, names in os.walk(self / "work") for name in names)
        return [file for file in found if file.name.startswith("submit_log.")]

    def submissions(self, class_name):
        """The entries of the only such job's submit_log.run."""
        return [
            ast.literal_eval(line)[1] for line in (self.job(class_name) / "submit_log.run").read_text().splitlines()
        ]
