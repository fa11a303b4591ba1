"""Ids recorded from the original. They name folders of finished work, so they must hold on every Python."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.harness import DATA, ROOT

FIRST_MINOR, LAST_MINOR = 10, 19


def installed_pythons():
    """This interpreter, and one of each other supported version that pyenv or PATH offers."""
    found = {f"3.{sys.version_info.minor}": sys.executable}
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for version in (f"3.{minor}" for minor in range(FIRST_MINOR, LAST_MINOR + 1)):
        for python in filter(None, [*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")]):
            if version not in found and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
                found[version] = str(python)
    return [pytest.param(python, id=version) for version, python in sorted(found.items())]


@pytest.mark.parametrize("python", installed_pythons())
def test_every_recorded_vector_holds(setup, python):
    output = setup.sis(DATA / "vectors" / "check-hashes", command=[python], env={"PYTHONPATH": str(ROOT)})
    passed, failed = map(int, re.search(r"(\d+) passed, (\d+) failed", output).groups())
    assert failed == 0
    assert passed >= 369  # nine more need NumPy
