"""A recipe and helpers for the tests of the inspecting commands."""

import json
import subprocess

from support.harness import SIS, Setup

RECIPE = """
class Step(Job):
    def __init__(self, name, inputs=(), does="", rqmt=None, config=None):
        self.name, self.inputs, self.does, self.rqmt = name, inputs, does, rqmt
        self.out = self.output_path("out")
        self.score = self.output_var("score")
        self.add_alias(name)

    def tasks(self):
        yield Task("run", resume="run", rqmt=self.rqmt)

    def run(self):
        note(self.name)
        print(f"log of {self.name}")
        exec(self.does)
        write(self.out)

class Array(Job):
    def __init__(self, failing=0):
        self.failing = failing
        self.out = self.output_path("out")

    def tasks(self):
        yield Task("prepare", mini_task=True)
        yield Task("run", args=[1, 2, 3])

    def prepare(self):
        print("preparing")

    def run(self, number):
        note(f"id {number}")
        print(f"id {number} speaks")
        assert number != self.failing or exists("mended")
        write(self.out)

class NoTasks(Job):
    def __init__(self):
        self.out = self.output_path("out")

    def tasks(self):
        raise KeyError("no such corpus")

def output(job, name=None):
    tk.register_output(name or f"{job.name}.txt", job.out)
    return job
"""


def lab(setup, config, settings=""):
    setup.settings(settings)
    setup.recipe(RECIPE)
    setup.config(config)
    return setup


def shared_lab(tmp_path_factory, config, settings=""):
    return lab(Setup(tmp_path_factory.mktemp("lab") / "setup"), config, settings)


def stdout(setup, *arguments):
    """Stdout alone, as a pipe would get it."""
    command = ["-c", 'exec "$@" 2>stderr', "-", SIS, *arguments]
    try:
        return setup.sis(*command, command=["sh"])
    except (AssertionError, subprocess.TimeoutExpired) as error:
        raise AssertionError((setup / "stderr").read_text()) from error
    finally:
        (setup / "stderr").unlink()


def data(setup, *arguments):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(stdout(setup, arguments[0], "--json", *arguments[1:]), parse_constant=refuse)


def jobs(setup, *configs):
    return {job["name"]: job for job in data(setup, "status", *configs)["jobs"]}


def states(setup):
    return {name: job["state"] for name, job in jobs(setup).items()}


def snapshot(setup):
    """Every name in the setup, with what tells whether it changed. Any command may write the index."""
    private = setup / "work" / ".uphill"
    paths = (path for path in setup.path.rglob("*") if path != private and not path.is_relative_to(private / "index"))
    return {path: path.is_dir() or (path.lstat().st_mtime_ns, path.lstat().st_size) for path in paths}
