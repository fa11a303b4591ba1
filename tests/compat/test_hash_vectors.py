"""Ids recorded from the original, and digests of code. They name finished work, so they must hold on every Python."""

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


CHECK_CODE = """
import hashlib, json, pathlib, sys
from sisyphus import tk

checked = 0
for number, vector in enumerate(json.loads(pathlib.Path(sys.argv[1]).read_bytes())):
    if sys.version_info >= tuple(map(int, vector["since"].split("."))):
        pathlib.Path(f"v{number}.py").write_bytes(vector["source"].encode())
        expected = hashlib.sha256(f"\\0{vector['sha256']}\\n".encode()).hexdigest()
        assert tk.hashed_code(f"v{number}.py").hash_overwrite == ("uphill/hashed_file", f"code:{expected}"), vector
        checked += 1
print(checked)
"""


@pytest.mark.parametrize("python", installed_pythons())
def test_the_canonical_form_of_code_is_the_same_on_every_python(setup, python):
    output = setup.sis("-c", CHECK_CODE, DATA / "vectors/code.json", command=[python], env={"PYTHONPATH": str(ROOT)})
    assert int(output) >= 23
