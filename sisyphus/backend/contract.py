"""What every backend must do, as tests for pytest. docs/engines/own-engine.md shows how to run them."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import pytest

from sisyphus.base.filesystem import forget_size

__all__ = ["BackendContract"]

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

RECIPE = """
import json

class Step(Job):
    def __init__(self, name, after=None, action="pass", rqmt=None, **task):
        self.name, self.after, self.action, self.rqmt, self.task = name, after, action, rqmt, task
        self.out = self.output_path("out")

    def tasks(self):
        yield Task("run", rqmt=self.rqmt, **self.task)

    def run(self, *args):
        note(" ".join(map(str, [self.name, *args])))
        with open("starts", "a") as file:
            file.write("x")
        starts = len(read("starts"))
        result = "done" if self.after is None else read(self.after) + "+"
        scope = {**globals(), **locals()}
        exec(self.action, scope)
        if runtime.node_rank() == 0:
            write(self.out, scope["result"])
"""

ELASTIC_SCRIPT = """
import os, sys, time
from sisyphus import runtime

setup = os.path.dirname(os.path.abspath(__file__))
run, size = os.environ["UPHILL_RESTART_COUNT"], os.environ["WORLD_SIZE"]
if run == "0" and os.environ["RANK"] == "1":
    while "lose" not in os.listdir(setup):
        time.sleep(0.05)
    os.kill(os.getppid(), 9)
if os.environ["RANK"] == "0":
    with open(f"{setup}/runs.log", "a") as file:
        print(size, file=file)
while (run, size) != ("2", "2"):
    if runtime.stop_requested():
        sys.exit(0)
    time.sleep(0.05)
"""


def wait_until(condition: Callable[[], Any], timeout_s: float = 180) -> Any:
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s: {condition}"
        time.sleep(0.02)
    return result


class RunningCommand:
    """A command in the background. Its output goes to a file, which `output` reads at any time."""

    def __init__(self, process: "subprocess.Popen[bytes]", log: Path) -> None:
        self.process = process
        self.pid = process.pid
        self._log = log

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def wait(self, status: int | None = 0, timeout_s: float = 360) -> str:
        """Checks the exit status, unless that is None, and returns the output."""
        actual = self.process.wait(timeout_s)
        assert status is None or actual == status, f"exit status {actual}, not {status}:\n{self.output}"
        return self.output

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class Setup:
    """A folder in which the real `sis` is run, as a user would."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.sis_command = [sys.executable, "-m", "sisyphus"]
        self.env: dict[str, str] = {}  # for every command
        self._started: list[subprocess.Popen[bytes]] = []
        path.mkdir(parents=True, exist_ok=True)

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def write(self, name: str, text: str = "") -> Path:
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text))
        return file

    def recipe(self, text: str) -> None:
        """Writes recipe/lab.py, whose job folders are work/lab/CLASS.HASH."""
        self.write("recipe/lab.py", RECIPE_HEADER + textwrap.dedent(text))

    def config(self, body: str) -> None:
        """Writes config.py with `body` as its py(). All names of the recipe are in scope."""
        imports = "from lab import *" if (self / "recipe/lab.py").exists() else "from sisyphus import *"
        self.write("config.py", f"{imports}\n\ndef py():\n{textwrap.indent(textwrap.dedent(body), '    ')}\n")

    def start(
        self,
        *arguments: object,
        env: Mapping[str, str] | None = None,
        answers: str | None = None,
        command: Sequence[str] = (),
    ) -> RunningCommand:
        log = self.path.parent / f"{self.path.name}.output.{len(self._started)}"
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("SIS_", "CUDA_VISIBLE"))}
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*(command or self.sis_command), *map(str, arguments)],
                cwd=self.path,
                # Tests rewrite a recipe within one second, which Python's bytecode cache would not notice.
                env=inherited | {"PYTHONDONTWRITEBYTECODE": "1"} | self.env | dict(env or {}),
                stdin=subprocess.DEVNULL if answers is None else subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        if process.stdin is not None and answers is not None:
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(answers.encode())
        self._started.append(process)
        return RunningCommand(process, log)

    def sis(self, *arguments: object, status: int | None = 0, **options: Any) -> str:
        """Runs a command to its end, checks its exit status, and returns stdout and stderr together."""
        return self.start(*arguments, **options).wait(status)

    def manager(self, *arguments: object, **options: Any) -> str:
        return self.sis("manager", "-r", *arguments, **options)

    def start_manager(self, *arguments: object, **options: Any) -> RunningCommand:
        return self.start("manager", "-r", *arguments, **options)

    def python(self, code: str, **options: Any) -> str:
        """Runs Python code in the setup's folder."""
        return self.sis("-c", textwrap.dedent(code), command=[sys.executable], **options)

    def runs(self) -> list[str]:
        """The lines that tasks have left with note()."""
        if "runs.log" not in os.listdir(self.path):
            return []
        forget_size(str(self / "runs.log"))
        return (self / "runs.log").read_text().splitlines()

    def jobs(self, class_name: str) -> list[Path]:
        found = []
        for parent, folders, _ in os.walk(self / "work"):
            found += [Path(parent, name) for name in folders if name.startswith(f"{class_name}.")]
            folders[:] = [name for name in folders if "." not in name]  # what is inside a job may change meanwhile
        return sorted(path for path in found if ".cleared." not in path.name)

    def job(self, class_name: str) -> Path:
        """The folder of the only job of this class."""
        (folder,) = self.jobs(class_name)
        return folder

    def processes(self) -> list[psutil.Process]:
        """Everything that runs in this setup. Only this test can have started it."""
        inside = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if Path(process.cwd()).is_relative_to(self.path.resolve()) and process.pid != os.getpid():
                    inside.append(process)
        return inside

    def end_processes(self) -> None:
        everything: list[subprocess.Popen[bytes] | psutil.Process] = [*self._started, *self.processes()]
        for process in everything:
            with contextlib.suppress(psutil.Error):
                process.kill()
        for process in self._started:
            process.wait()


def steps(site: Setup, body: str) -> None:
    site.recipe(RECIPE)
    site.config(body)


def _skip_unless(site: Setup, condition: str) -> None:
    answer = site.python(f"""
        from sisyphus.backend.adapter import backend_of
        from sisyphus.engine import process_engine, route

        backend = backend_of(route(process_engine(), {{}})[1])
        print("holds:", bool({condition}))
    """)
    if "holds: False" in answer:
        pytest.skip(f"needs {condition}")


class BackendContract:
    """Derive a test class from it, and give that `settings`."""

    settings: str  # the text of a settings.py whose engine() returns the backend

    @pytest.fixture
    def site(self, tmp_path: Path) -> Iterator[Setup]:
        site = Setup(tmp_path / "setup")
        ours = "WORK_DIR = 'work'\nJOB_AUTO_CLEANUP = False\nWAIT_PERIOD_BETWEEN_CHECKS = 1\n"
        site.write("settings.py", f"{textwrap.dedent(self.settings)}\n{ours}")
        yield site
        site.end_processes()

    def test_a_chain_runs_in_order_and_only_once(self, site: Setup) -> None:
        steps(site, 'tk.register_output("c", Step("c", Step("b", Step("a").out).out).out)')
        site.manager()
        site.manager()
        assert site.runs() == ["a", "b", "c"]
        assert (site / "output/c").read_text() == "done++"

    def test_each_id_of_an_array_runs_its_own_arguments(self, site: Setup) -> None:
        action = "note(f'id {runtime.task_id()}/{runtime.n_tasks()} has {args[0]}')"
        steps(site, f'tk.register_output("a", Step("a", action={action!r}, args="wxyz", parallel=3).out)')
        site.manager()
        seen = sorted(line for line in site.runs() if line.startswith("id"))
        assert seen == ["id 1/3 has w", "id 1/3 has x", "id 2/3 has y", "id 3/3 has z"]

    def test_a_killed_worker_whose_task_cannot_resume_ends_the_manager(self, site: Setup) -> None:
        action = "os.kill(os.getppid(), signal.SIGKILL); time.sleep(600)"
        steps(site, f'tk.register_output("a", Step("a", action={action!r}).out)')
        output = site.manager(status=1)
        assert f"interrupted_not_resumable: Job<work/lab/{site.job('Step').name}>" in output
        assert site.runs() == ["a"]

    def test_a_worker_that_cannot_start_is_retried_within_the_limit(self, site: Setup) -> None:
        with (site / "settings.py").open("a") as settings:
            settings.write("MAX_SUBMIT_RETRIES = 1\nSIS_COMMAND = ['/no/such/python', 'sis']\n")
        steps(site, 'tk.register_output("a", Step("a").out)')
        output = site.manager(status=1)
        assert "/no/such/python" in output and "No such file" in output
        assert len((site.job("Step") / "submit_log.run").read_text().splitlines()) == 2

    def test_a_task_outlives_its_manager_and_is_adopted(self, site: Setup) -> None:
        steps(site, 'tk.register_output("b", Step("b", Step("a", action="wait_for(\'go\')").out).out)')
        first = site.start_manager()
        wait_until(site.runs)
        first.kill()
        second = site.start_manager()
        wait_until(lambda: "running" in second.output)
        site.write("go")
        second.wait()
        assert site.runs() == ["a", "b"]

    def test_a_running_task_can_be_cancelled(self, site: Setup) -> None:
        _skip_unless(site, "backend.cancel_signal")
        steps(site, 'tk.register_output("a", Step("a", action="time.sleep(600)").out)')
        manager = site.start_manager()
        wait_until(site.runs)
        site.python("""
            from sisyphus import tk
            from sisyphus.attempts.observer import Observer
            from sisyphus.backend.adapter import locate
            from sisyphus.task import files_of

            tk.config_manager.load_configs()
            (task,) = tk.sis_graph.jobs()[0]._sis_tasks()
            assert Observer(tk.cached_engine()).statuses(task, [1])[1].state == "running"
            files = files_of(task, 1)
            backend, handle = locate(tk.cached_engine(), task, files, files.history())
            backend.cancel([handle])
        """)
        assert "interrupted_not_resumable" in manager.wait(status=1)

    def test_the_nodes_of_a_task_meet(self, site: Setup) -> None:
        _skip_unless(site, "'nodes' in backend.capabilities")
        action = "print(f'I am node {runtime.node_rank()} of {runtime.n_job_nodes()}')"
        steps(site, f'tk.register_output("a", Step("a", action={action!r}, rqmt={{"nodes": 2}}).out)')
        site.manager()
        for rank in (0, 1):
            assert f"I am node {rank} of 2" in (site.job("Step") / f"log.run.1.{rank}").read_text()

    def test_one_failing_node_stops_the_other_and_fails_the_task(self, site: Setup) -> None:
        _skip_unless(site, "'nodes' in backend.capabilities")
        action = "os._exit(3) if runtime.node_rank() == 1 else time.sleep(600)"
        steps(site, f'tk.register_output("a", Step("a", action={action!r}, rqmt={{"nodes": 2}}).out)')
        output = site.manager(status=1)
        assert "node 1" in output and "status 3" in output
        names = {path.name for path in site.job("Step").iterdir()}
        assert {"error.run.1", "log.run.1.0", "log.run.1.1"} <= names and "finished.run.1" not in names

    def test_an_elastic_task_outlives_a_worker_and_another_joins_it(self, site: Setup) -> None:
        _skip_unless(site, "'min_nodes' in backend.capabilities")
        with (site / "settings.py").open("a") as settings:
            settings.write("HEARTBEAT_TIMEOUT = 10\n")
        site.write("train.py", ELASTIC_SCRIPT)
        site.config("""
            from sisyphus.jobs import Recovery, TrainingJob

            job = TrainingJob("train.py", nodes=2, min_nodes=1, recover=Recovery(after=0))
            tk.register_output("out", job.out_dir)
        """)
        first = site.start_manager()
        wait_until(lambda: site.runs() and (site.job("TrainingJob") / "submit_log.run").exists())
        first.kill()
        site.write("lose")
        wait_until(lambda: len(site.runs()) == 2)
        site.manager()
        assert site.runs() == ["2", "1", "2"]
        assert len((site.job("TrainingJob") / "submit_log.run").read_text().splitlines()) == 1
