"""A setup with its managers and workers. Every process that is signalled here descends from this one."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from chaos.setup.evidence import testify

SIS = str(Path(sys.executable).with_name("sis"))

_LOCAL_OUTPUT = re.compile(r"(.+)/engine/(\w+\.\d+)\.local( \(deleted\))?")


class Worker(NamedTuple):
    process: psutil.Process
    task: str


class Manager:
    def __init__(self, site, log):
        self.log = log
        self.signalled_at = None
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [*site.on_head, SIS, "manager", "-r", "config.py"],
                cwd=site.folder,
                env={key: value for key, value in os.environ.items() if not key.startswith("SIS_")},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def signal(self, number):
        self.signalled_at = time.monotonic()
        os.killpg(self.process.pid, number)


class Site:
    def __init__(self, folder, records, plan, on_head=(), **settings):
        """`records` is a folder that no host caches. `on_head` is put in front of a manager's command."""
        self.folder, self.records, self.plan, self.on_head = folder, records, plan, on_head
        self.managers = []
        self._n_started = 0
        self._evidence = records / "evidence.jsonl"
        records.mkdir(parents=True, exist_ok=True)
        self._evidence.touch()
        shutil.copytree(Path(__file__).parent / "setup", folder)
        (folder / "plan.json").write_text(json.dumps(plan))
        own = "".join(f"{key} = {value!r}\n" for key, value in {"EVIDENCE": str(self._evidence), **settings}.items())
        (folder / "settings.py").write_text(own + (folder / "settings.py").read_text())

    def start_manager(self):
        self._n_started += 1
        self.managers.append(Manager(self, self.records / f"manager.{self._n_started}.log"))
        return self.managers[-1]

    def note(self, event, **facts):
        testify(self._evidence, event=event, **facts)

    def events(self):
        return [json.loads(line) for line in self._evidence.read_text().splitlines()]

    def results(self):
        links = {name: self.folder / "output" / name for name in self.plan}
        return {name: link.read_text() for name, link in links.items() if link.exists()}

    def processes(self):
        """Those that run in the setup."""
        found = []
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                if Path(os.readlink(f"/proc/{process.pid}/cwd")).is_relative_to(self.folder):
                    found.append(process)
        return found

    def workers(self):
        """The supervisors. What they have forked looks like them, so only the topmost count."""
        tasks = {process: task for process in self.processes() if (task := _task_of(process, self.folder))}
        workers = []
        for process, task in tasks.items():
            with contextlib.suppress(psutil.Error):
                if process.parent() not in tasks:
                    workers.append(Worker(process, task))
        return workers

    def fork_servers(self):
        servers = []
        for manager in self.managers:
            with contextlib.suppress(psutil.Error):
                children = psutil.Process(manager.process.pid).children()
                servers += [child for child in children if "--fork-server" in child.cmdline()]
        return servers

    def reap(self):
        """Orphans come to this process."""
        own = {manager.process.pid for manager in self.managers}
        for child in psutil.Process().children():
            if child.pid not in own:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(child.pid, os.WNOHANG)

    def end_processes(self):
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()


def _task_of(process, setup):
    with contextlib.suppress(psutil.Error, OSError, KeyError, TypeError):
        if local := _LOCAL_OUTPUT.fullmatch(os.readlink(f"/proc/{process.pid}/fd/1")):
            return f"{_name_of(Path(local[1]))}.{local[2]}"
        words = process.cmdline()
        if process.name() != "srun" and "worker" in words:
            folder, name = words[-2:]
            return f"{_name_of(setup / folder)}.{name}.{process.environ()['SLURM_ARRAY_TASK_ID']}"
    return None


def _name_of(job_folder):
    return re.search(r"^ALIAS: (.+)", (job_folder / "info").read_text(), re.MULTILINE)[1]
