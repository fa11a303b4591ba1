"""A small graph in a git repository, and helpers for the tests of provenance, export and import."""

import json
import shutil
import subprocess

from contracts.engine_contract import steps

from support.harness import Setup

CONFIG = """
a = Step("a").add_alias("a")
b = Step("b", a.out, action={action!r}, rqmt={rqmt!r}).add_alias("b")
tk.register_output("b", b.out)
"""


def git(setup, *arguments):
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org", *arguments]
    return subprocess.run(command, cwd=setup.path, check=True, capture_output=True, text=True).stdout.strip()


def commit_all(setup):
    setup.write(".gitignore", "work\nalias\noutput\nlog\n*.log\n__pycache__\n")
    git(setup, "init", "-q")
    git(setup, "add", "-A")
    git(setup, "commit", "-qm", "All")
    return git(setup, "rev-parse", "HEAD")


def two_steps(setup, action="pass", rqmt=None):
    steps(setup, CONFIG.format(action=action, rqmt=rqmt))


def append(setup, name, text):
    with (setup / name).open("a") as file:
        file.write(f"{text}\n")


def answer(setup, *arguments, **options):
    """The JSON, which follows any warnings."""
    return json.loads(setup.sis(*arguments, "--json", **options).splitlines()[-1])


def diff_of(provenance, job=0):
    (repository,) = provenance["environments"][provenance["jobs"][job]["runs"][-1]["git"]]["repositories"]
    return repository["diff"]


def fresh_copy(setup, path):
    """The same code at another path, with no work directory."""
    other = Setup(path)
    shutil.copytree(setup / "recipe", other / "recipe")
    shutil.copy(setup / "config.py", other.path)
    return other
