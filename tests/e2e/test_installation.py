"""The package as users get it: outside the checkout, in a fresh environment without torch.

These tests need pip's index, or a cache of it, as `make test` does.
"""

import shutil
import subprocess
import sys
import zipfile

import pytest
from support.harness import ROOT

TRAINING = """
from sisyphus import tk
from sisyphus.jobs import TrainingJob

def py():
    tk.register_output("model", TrainingJob(tk.hashed_file("train.py"), [TrainingJob.OUT_DIR], nodes=2).out_dir)
"""

SCRIPT = """
import importlib.util, os, sys
from sisyphus import runtime

assert importlib.util.find_spec("torch") is None
assert runtime.__file__.startswith(sys.prefix)
with open(f"{sys.argv[1]}/{os.environ['RANK']}", "w") as file:
    file.write(f"node {runtime.node_rank()} of {runtime.n_job_nodes()}")
"""

pytestmark = pytest.mark.timeout(900)


def run(*command, cwd=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of what git knows of the checkout, because a build leaves files behind."""
    copy = tmp_path / "source"
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")[:-1]:
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    return copy


def check_installed(requirement, tmp_path, setup):
    environment = tmp_path / "an environment"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    run(sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", "--no-compile", requirement)
    shutil.rmtree(tmp_path / "source")

    (setup / "settings.py").unlink()
    setup.sis_command = [str(environment / "bin/sis")]
    setup.sis("init")
    setup.sis("manager", "config.py")
    assert (setup / "output/words.txt").read_text() == "5\n"

    setup.write("train.py", SCRIPT)
    setup.write("training.py", TRAINING)
    setup.sis("manager", "training.py")
    assert [(setup / f"output/model/{rank}").read_text() for rank in (0, 1)] == ["node 0 of 2", "node 1 of 2"]


def test_a_wheel_made_from_the_source_archive_holds_just_the_package_and_works(source, tmp_path, setup):
    folders = {"sisyphus": "", "engines": "sisyphus/", "jobs": "sisyphus/"}
    modules = {
        f"{mount}{file.relative_to(source)}"
        for folder, mount in folders.items()
        for file in (source / folder).rglob("*.py")
    }
    run(sys.executable, "-m", "build", "--outdir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" not in name]
    assert sorted(name for name in names if name.endswith(".py")) == sorted(modules)
    assert all(name.startswith("sisyphus/") for name in names)
    assert "sisyphus/py.typed" in names
    check_installed(wheel, tmp_path, setup)


@pytest.mark.slow
def test_an_installation_from_a_git_url_works(source, tmp_path, setup):
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Copy"]):
        run(*git, *arguments, cwd=source)
    check_installed(f"git+{source.as_uri()}", tmp_path, setup)
