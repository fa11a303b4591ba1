"""Drives the real `sis` command in a temporary setup, as a user would."""

import ast
import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
SIS = str(Path(sys.executable).with_name("sis"))

LOCAL_SETTINGS = """
JOB_AUTO_CLEANUP = False

def engine():
    from sisyphus.engines import LocalEngine
    return LocalEngine(cpus=2)
"""

# What every recipe written by Setup.recipe() starts with.
RECIPE_HEADER = '''
import os, signal, subprocess, sys, time
from sisyphus import Job, Task, gs, runtime, tk

def note(text):
    """Leaves a line in the setup's runs.log: the evidence of what really ran."""
    with open(os.path.join(gs.BASE_DIR, "runs.log"), "a") as file:
        file.write(f"{text}\\n")

def exists(name):
    return name in os.listdir(gs.BASE_DIR)

def wait_for(name):
    """Blocks until the test creates this file in the setup."""
    while not exists(name):
        time.sleep(0.01)

def write(path, text="done"):
    with open(path, "w") as file:
        file.write(str(text))

def read(path):
    with open(path) as file:
        return file.read()
'''


def wait_until(condition, timeout_s=180):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s: {condition}"
        time.sleep(0.02)
    return result


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Running:
    """A command in the background. Its output goes to a file, which `output` reads at any time."""

    def __init__(self, process, log):
        self.process = process
        self.pid = process.pid
        self._log = log

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait(self, status=0, timeout_s=360):
        """Checks the exit status, unless that is None, and returns the output."""
        actual = self.process.wait(timeout_s)
        assert status is None or actual == status, f"exit status {actual}, not {status}:\n{self.output}"
        return self.output

    def kill(self):
        self.process.kill()
        self.process.wait()


class Setup:
    def __init__(self, path):
        self.path = path
        self.sis_command = [SIS]
        self.env = {}  # for every command
        self._started = []
        path.mkdir(parents=True, exist_ok=True)
        self.settings()

    def __truediv__(self, name):
        return self.path / name

    def write(self, name, text=""):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text))
        return file

    def settings(self, text=""):
        """`text` follows the default settings, so it may replace engine()."""
        self.write("settings.py", LOCAL_SETTINGS + textwrap.dedent(text))

    def recipe(self, text):
        """Writes recipe/lab.py, whose job folders are work/lab/CLASS.HASH."""
        self.write("recipe/lab.py", RECIPE_HEADER + textwrap.dedent(text))

    def config(self, body):
        """Writes config.py with `body` as its py(). All names of the recipe are in scope."""
        imports = "from lab import *" if (self / "recipe/lab.py").exists() else "from sisyphus import *"
        self.write("config.py", f"{imports}\n\ndef py():\n{textwrap.indent(textwrap.dedent(body), '    ')}\n")

    def start(self, *arguments, env=None, answers=None, command=None):
        log = self.path.parent / f"{self.path.name}.output.{len(self._started)}"
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("SIS_", "CUDA_VISIBLE"))}
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*(command or self.sis_command), *map(str, arguments)],
                cwd=self.path,
                # Tests rewrite a recipe within one second, which Python's bytecode cache would not notice.
                env=inherited | {"PYTHONDONTWRITEBYTECODE": "1"} | self.env | (env or {}),
                stdin=subprocess.DEVNULL if answers is None else subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        if answers is not None:
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(answers.encode())
        self._started.append(process)
        return Running(process, log)

    def sis(self, *arguments, status=0, **options):
        """Runs a command to its end, checks its exit status, and returns stdout and stderr together."""
        return self.start(*arguments, **options).wait(status)

    def manager(self, *arguments, **options):
        return self.sis("manager", "-r", *arguments, **options)

    def start_manager(self, *arguments, **options):
        return self.start("manager", "-r", *arguments, **options)

    def python(self, code, **options):
        """Runs Python code in the setup's folder."""
        return self.sis("-c", textwrap.dedent(code), command=[sys.executable], **options)

    def runs(self):
        """The lines that tasks have left with note()."""
        return (self / "runs.log").read_text().splitlines() if "runs.log" in os.listdir(self.path) else []

    def jobs(self, class_name):
        found = []
        for parent, folders, _ in os.walk(self / "work"):
            found += [Path(parent, name) for name in folders if name.startswith(f"{class_name}.")]
            folders[:] = [name for name in folders if "." not in name]  # what is inside a job may change meanwhile
        return sorted(path for path in found if ".cleared." not in path.name)

    def job(self, class_name):
        """The folder of the only job of this class."""
        (folder,) = self.jobs(class_name)
        return folder

    def submit_logs(self):
        """Unlike a glob, a walk does not mind a folder that vanishes."""
        found = (Path(parent, name) for parent, _, names in os.walk(self / "work") for name in names)
        return [file for file in found if file.name.startswith("submit_log.")]

    def submissions(self, class_name):
        """The entries of the only such job's submit_log.run."""
        return [
            ast.literal_eval(line)[1] for line in (self.job(class_name) / "submit_log.run").read_text().splitlines()
        ]

    def processes(self):
        """Everything that runs in this setup. Only this test can have started it."""
        inside = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if Path(process.cwd()).is_relative_to(self.path.resolve()) and process.pid != os.getpid():
                    inside.append(process)
        return inside

    def end_processes(self):
        for process in [*self._started, *self.processes()]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        for process in self._started:
            process.wait()
