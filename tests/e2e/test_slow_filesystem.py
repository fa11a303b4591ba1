import shutil
import subprocess
import sys

import pytest
from support.harness import ROOT

PREFIX = [sys.executable, str(ROOT / "benchmarks" / "slow_filesystem.py")]

CALLS = """
import os
os.mkdir("a")
open("a/file", "w").close()
folder = os.open("a", os.O_RDONLY)
os.stat("file", dir_fd=folder)
os.symlink("file", "a/link")
os.readlink(os.path.abspath("a/link"))
os.listdir("a")
os.path.exists(os.getcwd() + "-beside")
if os.fork() == 0:
    os.rename("a/file", "a/other")
    os._exit(0)
os.wait()
raise SystemExit(3)
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_calls_below_the_folder_are_delayed_and_counted_by_kind_and_process(tmp_path):
    command = [*PREFIX, "--delay", "20", sys.executable, "-I", "-S", "-c", CALLS]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    duration, own, descendants = result.stderr.splitlines()
    assert own == "the command: 7 calls, 2 open, 1 stat, 1 list, 1 readlink, 1 mkdir, 1 link"
    assert descendants == "its descendants: 1 calls, 1 rename"
    assert float(duration.split()[0]) >= 8 * 0.02
    assert result.returncode == 3
