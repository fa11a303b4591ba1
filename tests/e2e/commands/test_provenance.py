"""`sis provenance`, and what tasks record for it."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import tarfile

import pytest
from contracts.engine_contract import steps
from support.harness import DATA, wait_until
from support.provenance_lab import answer, append, commit_all, diff_of, git, two_steps
from support.training_lab import prepare

from sisyphus.base.masking import masked_source

GIT = shutil.which("git")
SECRET = "s3cr3t-0123456789"


def test_it_tells_what_made_a_file_after_clean_up_and_without_the_config(setup):
    two_steps(setup, "self.sh('true ' + os.environ['HUB'])")
    append(setup, "config.py", "    b.pass_env('HUB')")
    setup.write("figure.png", "\0")
    commit = commit_all(setup)
    append(setup, "figure.png", "redrawn")
    append(setup, "recipe/lab.py", "# edited")
    append(setup, "settings.py", f"HOOK = 'https://example.org/{SECRET[::-1]}'")
    setup.write("recipe/new.py", "without = 'a line break'")
    setup.manager(env={"HUB": SECRET})
    setup.sis("shortcut", "clean_jobs")
    assert not (setup / "alias/b/job.save").exists()
    setup.write("config.py", "raise SystemExit('loaded')")

    found = answer(setup, "provenance", "output/b")
    b, a = found["jobs"]
    assert (a["aliases"], b["aliases"], a["notes"], b["notes"]) == (["a"], ["b"], [], [])
    assert b["inputs"] == [{"job": a["id"], "path": "out"}] and b["arguments"]["name"] == "b"
    (run,) = b["runs"]
    assert (run["method"], run["commands"], run["hosts"]) == ("lab.Step.run", ["true ***"], [os.uname().nodename])
    code, python = found["environments"].values()  # one of each for both jobs
    assert (python["executable"], python["version"]) == (sys.executable, platform.python_version())
    assert python["packages"]["pytest-timeout"] == importlib.metadata.version("pytest-timeout")
    assert code["repositories"][0]["commit"] == commit
    assert code["repositories"][0]["left_out"] == ["figure.png (it is binary)", "settings.py (it may hold secrets)"]
    assert os.path.samefile(*(setup / f"alias/{job}/.uphill/{run['git']}.json" for job in "ab"))

    text = setup.sis("provenance", b["id"].rpartition("/")[2])
    assert SECRET not in text and SECRET[::-1] not in text
    edited = {name: (setup / name).read_text() for name in ("recipe/lab.py", "recipe/new.py")}
    git(setup, "checkout", ".")
    (setup / "recipe/new.py").unlink()
    subprocess.run(["git", "apply"], input=text, text=True, cwd=setup.path, check=True)
    assert {name: (setup / name).read_text() for name in edited} == edited
    assert "lies in no job's folder" in setup.sis("provenance", "recipe/lab.py", status=1)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_code_is_that_which_ran_though_it_was_edited_in_the_queue(setup, frozen):
    setup.settings(f"STAGE_CODE = {frozen}")
    steps(
        setup,
        """
        for name in "ab":
            job = Step(name, action="wait_for('go')", rqmt={"cpu": 2})
            tk.register_output(name, job.out)
        """,
    )
    commit_all(setup)
    append(setup, "recipe/lab.py", "# before")
    manager = setup.start_manager()
    wait_until(lambda: setup.runs() and list(setup.path.glob("work/lab/*/.uphill/run.1/intent.1"))[1:])
    append(setup, "recipe/lab.py", "# while queued")
    setup.write("go")
    manager.wait()
    first, second = (diff_of(answer(setup, "provenance", name)) for name in setup.runs())
    assert "+# before" in first and "+# before" in second and "queued" not in first
    assert ("+# while queued" in second) is not frozen


def test_a_script_does_not_wait_for_git_and_its_untracked_packages_count_as_new(setup):
    slow = setup.write("bin/git", f'#!/bin/sh\nuntil [ -e {setup.path}/go ]; do sleep 0.05; done\nexec {GIT} "$@"\n')
    slow.chmod(0o755)
    setup.write("run/train.py", f"import sys\nsys.path.append({str(setup.path)!r})\nimport nets.deep, shared.loss\n")
    append(setup, "run/train.py", f"open({str(setup / 'go')!r}, 'w')")
    setup.config(
        "from sisyphus.jobs import TrainingJob\ntk.register_output('out', TrainingJob('run/train.py').out_dir)"
    )
    commit_all(setup)
    for name in ("run/nets/deep.py", "shared/loss.py", "run/nets/unused.py"):
        setup.write(name, "SIZE = 1\n")
    setup.manager(env={"PATH": f"{slow.parent}:{os.environ['PATH']}"})
    diff = diff_of(answer(setup, "provenance", "output/out"))
    assert "+++ b/run/nets/deep.py" in diff and "+++ b/shared/loss.py" in diff and "unused" not in diff


@pytest.fixture
def python(tmp_path):
    """Of an environment with one package."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    (packages,) = tmp_path.glob("other/lib/*/site-packages")
    (packages / "Only_Here-1.2.dist-info").mkdir()
    return str(tmp_path / "other/bin/python")


def test_a_task_under_another_python_has_the_packages_of_that(setup, python):
    two_steps(setup, rqmt={"python": python})
    setup.manager()
    found = answer(setup, "provenance", "b")
    of_b, of_a = (found["environments"][key] for job in found["jobs"] for key in job["runs"][0]["pythons"])
    assert (of_b["executable"], of_b["packages"]) == (python, {"only-here": "1.2"}) and "pytest" in of_a["packages"]


def test_a_training_has_its_command_its_gpus_and_the_python_of_its_script(setup, python):
    setup.settings(
        "def engine():\n    from sisyphus.engines import LocalEngine\n    return LocalEngine(cpus=2, gpus=1)"
    )
    data = "tk.hashed_file('settings.py')"
    prepare(setup, f"[{data}, '--lr', 3, '--hf-token', {SECRET!r}], python={python!r}, rqmt={{'gpu': 1}}", "")
    setup.write("train.py", "print('trained')")
    setup.manager()
    found = answer(setup, "provenance", "output/out")
    (run,) = found["jobs"][0]["runs"]
    assert run["commands"][0].endswith("settings.py --lr 3 --hf-token '***'") and SECRET not in str(found)
    assert "settings.py with content sha256:" in found["jobs"][0]["arguments"]["args"]
    assert run["gpus"] == {os.uname().nodename: "0"}
    assert found["environments"][run["pythons"][-1]]["packages"] == {"only-here": "1.2"}
    assert "its code was in no repository" in setup.sis("provenance", "output/out")


# As on NFS after a look-up that came too early: the folder is listed, but is not found for a while.
REMEMBERED_AS_MISSING = """
import collections

looks = collections.Counter()

def forgetful(function):
    def look_up(path=".", **options):
        if os.path.basename(str(path)).startswith(("registry.", "nodes.")):
            looks[path] += 1
            if looks[path] <= 3:
                raise FileNotFoundError(2, "No such file or directory", path)
        return function(path, **options)

    return look_up

os.stat, os.listdir = forgetful(os.stat), forgetful(os.listdir)
"""


def test_all_hosts_are_told_though_this_one_remembers_their_records_as_missing(setup):
    two_steps(setup, rqmt={"nodes": 2})
    setup.manager()
    setup.settings(REMEMBERED_AS_MISSING)
    assert len(answer(setup, "provenance", "b")["jobs"][0]["runs"][0]["hosts"]) == 2


def test_it_says_what_the_original_and_earlier_releases_did_not_record(setup):
    for fixture in ("old-setup", "format-1"):
        with tarfile.open(DATA / fixture / "work.tar.gz") as tar:
            tar.extraction_filter = getattr(tarfile, "fully_trusted_filter", None)
            tar.extractall(setup.path)
    array, text = answer(setup, "provenance", "work/old/Array.eplm0HjpsbVf/output/part.1")["jobs"]
    assert array["inputs"][0]["job"] == text["id"] == "old/Text.tKqw0Ckrdh8b" and text["arguments"]
    assert text["runs"][0]["hosts"] and "The original Sisyphus ran it" in text["notes"][0]
    assert "an earlier release of Uphill ran it" in setup.sis("provenance", "TrainingJob.8yWDp4rWIHx0")


def test_an_input_that_was_removed_or_computed_anew_is_not_passed_off_as_the_one_that_was_read(setup):
    two_steps(setup)
    setup.manager()
    (setup / "alias/a").resolve().rename(setup / "away")
    assert answer(setup, "provenance", "b")["jobs"][1]["notes"] == ["Its folder is gone, and with it its records."]
    setup.config("tk.register_output('a', Step('a').out)")
    setup.manager()
    assert "has been computed anew since" in answer(setup, "provenance", "b")["jobs"][0]["notes"][0]


@pytest.mark.parametrize(
    ("line", "is_python"),
    [
        ('+HF_TOKEN = "@"', True),
        ("+api_key: str = '@'", True),
        ('+job.set_env(\n+    "WANDB_API_KEY",\n+    "@",\n+)', True),
        ('-os.environ["HF_TOKEN"] = "@"', True),
        ('+login(token="@", user="ada")', True),
        ('+ENV = {"password": "@"}', True),
        ('+self.sh("HF_TOKEN=@ train --token @")', True),
        ('+url = "https://@@host/repo"', True),
        ("+  api_key: @", False),
        ("export HF_TOKEN=@; curl -H 'Authorization: Bearer @'", False),
        ('+token = next(tokens); eos_token = "</s>"; f(token, "a"); g(token=token)', True),
    ],
)
def test_secrets_are_masked_in_code(line, is_python):
    def filled(value):
        return line.replace("@@", f"{value}\0").replace("@", value).replace("\0", "@")

    assert masked_source(filled(SECRET), is_python=is_python) == filled("***")
