"""A setup with its managers and workers. Every process that is signalled here descends from this one."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from support.ordinary_users import COLLEAGUE, OWNER, share, sis_as

from chaos.setup.evidence import testify

_LOCAL_OUTPUT = re.compile(r"(.+)/engine/(\w+\.\d+)\.(?:local|pool)( \(deleted\))?")


class Worker(NamedTuple):
    process: psutil.Process
    task: str


class Manager:
    def __init__(self, process, log):
        self.process, self.log = process, log
        self.signalled_at = None

    def signal(self, number):
        self.signalled_at = time.monotonic()
        os.killpg(self.process.pid, number)


class Site:
    users = (OWNER, COLLEAGUE)

    def __init__(self, folder, records, plan, on_head=(), **settings):
        """`records` is a folder that no host caches. `on_head` is put in front of a manager's command."""
        self.folder, self.records, self.plan, self.on_head = folder, records, plan, on_head
        self.managers = []
        self._n_started = 0
        self._own = set()
        self._evidence = records / "evidence.jsonl"
        records.mkdir(parents=True, exist_ok=True)
        self._evidence.touch()
        self._evidence.chmod(0o666)
        shutil.copytree(Path(__file__).parent / "setup", folder)
        (folder / "plan.json").write_text(json.dumps(plan))
        own = "".join(f"{key} = {value!r}\n" for key, value in {"EVIDENCE": str(self._evidence), **settings}.items())
        (folder / "settings.py").write_text(own + (folder / "settings.py").read_text())
        share(folder)

    def start(self, user, words, log):
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*self.on_head, *sis_as(user, with_torch=True), *words],
                cwd=self.folder,
                env={key: value for key, value in os.environ.items() if not key.startswith("SIS_")},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._own.add(process.pid)
        return process

    def start_manager(self):
        """The users take turns."""
        self._n_started += 1
        user, log = self.users[self._n_started % 2], self.records / f"manager.{self._n_started}.log"
        self.managers.append(Manager(self.start(user, ["manager", "-r", "config.py"], log), log))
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

    def below_fork_servers(self):
        """Residents, idle ones too, with their tasks and the processes that wait for one."""
        found = []
        for server in self.fork_servers():
            with contextlib.suppress(psutil.Error):
                found += server.children(recursive=True)
        return found

    def tasks_of(self, process):
        """Those that its supervisor has right now."""
        with contextlib.suppress(psutil.Error):
            return {task for one in (process, *process.parents()) if (task := _task_of(one, self.folder))}
        return set()

    def reap(self):
        """Orphans come to this process."""
        for child in psutil.Process().children():
            if child.pid not in self._own:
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
        if process.name() != "srun" and "worker" in words and {"--pool", "--fork-server"}.isdisjoint(words):
            folder, name = words[-2:]
            return f"{_name_of(setup / folder)}.{name}.{process.environ()['SLURM_ARRAY_TASK_ID']}"
    return None


def _name_of(job_folder):
    return re.search(r"^ALIAS: (.+)", (job_folder / "info").read_text(), re.MULTILINE)[1]
