"""The kills. Each method named in a table of weights strikes once, if it finds a victim, and puts that on record."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil

from chaos.plan import TRAINING

CLUSTER = str(Path(__file__).resolve().parents[1] / "testbed" / "cluster")
NODES = 3

_ADMIN_PAUSE_S = 20
_TRAINING_REST_S = 15  # it takes seconds to start, and is to be struck in its steps as well


def cluster(*arguments, **env):
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    subprocess.run([CLUSTER, *map(str, arguments)], check=True, cwd="/", env=os.environ | env, **quiet)


class Faults:
    weights = {"manager": 3, "both_managers": 1, "manager_by_signal": 2, "worker": 5, "worker_by_signal": 2, "task": 3}

    def __init__(self, site, dice):
        self.count = 0
        self._site, self._dice = site, dice
        self._training_rests_until = 0

    def strike(self):
        (kind,) = self._dice.choices(list(self.weights), list(self.weights.values()))
        getattr(self, kind)()

    def repair(self, everything=False):
        """Brings back what has been down long enough."""

    def manager(self):
        for manager in self._some(self._live_managers()):
            self._record("manager")
            manager.signal(signal.SIGKILL)

    def both_managers(self):
        if len(managers := self._live_managers()) == 2:
            self._record("both managers")
            for manager in managers:
                manager.signal(signal.SIGKILL)

    def manager_by_signal(self):
        number = self._dice.choice([signal.SIGINT, signal.SIGTERM])
        # A Python that is still starting answers Ctrl-C with a traceback of its own.
        for manager in self._some([one for one in self._live_managers() if one.log.stat().st_size]):
            self._record(f"manager, {number.name}")
            manager.signal(number)

    def worker(self):
        for worker in self._some(self._workers()):
            self._kill("worker", [worker.process], [worker.task])

    def worker_by_signal(self):
        for worker in self._some(self._workers()):
            self._kill("worker, SIGTERM", [worker.process], [worker.task], signal.SIGTERM)

    def task(self):
        for worker in self._some(self._workers()):
            self._kill("process of a task", self._some(_below(worker.process)), [worker.task])

    def _some(self, victims):
        """One of them, or none."""
        return self._dice.sample(victims, min(1, len(victims)))

    def _live_managers(self):
        return [one for one in self._site.managers if one.signalled_at is None and one.process.poll() is None]

    def _workers(self):
        may_strike_training = time.monotonic() >= self._training_rests_until
        return [one for one in self._site.workers() if may_strike_training or not one.task.startswith(TRAINING)]

    def _kill(self, kind, processes, tasks, number=signal.SIGKILL):
        """The record comes first, since the next run may start at once. It counts only if a victim was alive."""
        self._site.note("struck", tasks=tasks)
        was_alive = False
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                was_alive |= process.status() != psutil.STATUS_ZOMBIE
                process.send_signal(number)
        if was_alive:
            self._record(kind)
        if _trains(tasks):
            self._training_rests_until = time.monotonic() + _TRAINING_REST_S

    def _record(self, kind, **facts):
        self.count += 1
        self._site.note("kill", kind=kind, **facts)


class LocalFaults(Faults):
    weights = Faults.weights | {"fork_server": 1.5, "resident": 3, "node": 3, "everything": 0.2}

    def fork_server(self):
        self._kill("fork server", self._some(self._site.fork_servers()), [])

    def resident(self):
        spared = [one for one in self._site.below_fork_servers() if not _trains(self._site.tasks_of(one))]
        number = self._dice.choice([signal.SIGKILL, signal.SIGTERM])
        self._kill("process below a fork server", self._some(spared), [], number)

    def _kill(self, kind, processes, tasks, number=signal.SIGKILL):
        """A resident may have gone on to another task since it was chosen, so it is frozen and asked again."""
        _send(processes, signal.SIGSTOP)
        super()._kill(kind, processes, sorted(set(tasks).union(*map(self._site.tasks_of, processes))), number)
        _send(processes, signal.SIGCONT)

    def node(self):
        for worker in self._some(self._workers()):
            self._kill("worker with all below it", [*_below(worker.process), worker.process], [worker.task])

    def everything(self):
        """All are frozen first, so that none reacts to another's end."""
        frozen = set()
        while running := set(self._site.processes()) - frozen:
            for process in running:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
            frozen |= running
        for manager in self._site.managers:
            manager.signalled_at = time.monotonic()
        self._kill("all processes", frozen, sorted({worker.task for worker in self._site.workers()}))


class SlurmFaults(Faults):
    weights = Faults.weights | {"node": 1.5, "controller": 1.5}

    def __init__(self, site, dice):
        super().__init__(site, dice)
        self._dead_node = None
        self._node_back_at = self._controller_back_at = None
        self._admin_looks_at = 0

    def node(self):
        if self._dead_node is None:
            self._dead_node = self._dice.randint(1, NODES)
            cluster("kill-node", self._dead_node)
            self._record("node", host=f"node{self._dead_node}")
            self._node_back_at = time.monotonic() + self._dice.choice([1, 5, 30])  # before Slurm notices, or after

    def controller(self):
        ours = [process for process in _below(psutil.Process()) if _is_controller(process)]
        if self._controller_back_at is None and ours:
            self._kill("Slurm's controller", ours, [])
            self._controller_back_at = time.monotonic() + self._dice.choice([1, 4, 12])

    def repair(self, everything=False):
        now = float("inf") if everything else time.monotonic()
        if self._controller_back_at is not None and now >= self._controller_back_at:
            # It has forgotten its last seconds, and ends the jobs that it does not know.
            self._site.note("struck", tasks=sorted({worker.task for worker in self._site.workers()}))
            log = self._site.records / "controller.log"
            cluster("exec", "head", "sh", "-c", 'setsid --fork slurmctld -D >>"$0" 2>&1', log)
            self._controller_back_at = None
        if self._dead_node is not None and now >= self._node_back_at and self._controller_back_at is None:
            self._revive(f"node{self._dead_node}")
            self._dead_node = None
        if time.monotonic() >= self._admin_looks_at and self._controller_back_at is None:
            self._admin_looks_at = time.monotonic() + _ADMIN_PAUSE_S
            # A controller that has forgotten its last jobs uses their ids again, and drains the nodes that object.
            resume = "sinfo -h -N -p cpu -t drain -o %N | xargs -I NODE scontrol update nodename=NODE state=resume"
            with contextlib.suppress(subprocess.CalledProcessError):
                cluster("exec", "head", "sh", "-c", resume)

    def _revive(self, host):
        try:
            cluster("revive-node", self._dead_node, TESTBED_TIMEOUT="20")
        except subprocess.CalledProcessError:  # Slurm may wait for ever for a job to complete there: act as its admin
            self._site.note("struck", host=host)
            for change in (["state=down", "reason=stuck"], ["state=resume"]):
                with contextlib.suppress(subprocess.CalledProcessError):  # it may have come back by itself
                    cluster("exec", "head", "scontrol", "update", f"nodename={host}", *change)


def _below(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.children(recursive=True)
    return []


def _send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _trains(tasks):
    return any(task.startswith(TRAINING) for task in tasks)


def _is_controller(process):
    with contextlib.suppress(psutil.Error):
        return process.name() == "slurmctld" and process.status() != psutil.STATUS_ZOMBIE
    return False
