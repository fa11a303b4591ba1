"""A batch scheduler that speaks Slurm's commands."""

import re
import shlex
import signal

from simulation import workers
from simulation.filesystem import ROOT
from sisyphus.base.hostlist import expand_hosts

_KILL_WAIT_S = 30
_STEP = re.compile(r"^(?:UPHILL_TASK_OFFSET=(\d+) )?.*\\\n +(.*?)(?: >>.*)?$", re.MULTILINE)
_EXPORT = re.compile(r"^export (UPHILL_EARLIER_JOBS)=(.*)$", re.MULTILINE)
_TIMED_OUT = [], [b"Socket timed out on send/recv operation"], 1


class Item:
    """One of an array."""

    def __init__(self, array_id, index, script, options):
        self.id, self.array_id, self.index = f"{array_id}_{index}", array_id, index
        self.script, self.options, self.name = script, options, options["job-name"]
        self.state, self.restarts = "PENDING", 0
        self.hosts, self.workers = [], []
        self.next_state = None  # once it is being ended
        self.ended_at, self.at_end = None, []


def _steps_in(script):
    """Each as its task id less the array index, and its worker's command."""
    return [(int(offset or 0), shlex.split(command)) for offset, command in _STEP.findall(script)]


class Cluster:
    def __init__(self, world):
        self._world, self._kernel = world, world.kernel
        self.items = {}
        self.down_until = 0.0
        self._arrays = 0
        self._listed_for_s = self._kernel.random.choice([2, 300])  # after its end

    # Commands

    def answer(self, command, script):
        kernel = self._kernel
        mishap = self._world.faults.befalls_command(command[0])
        if command[0] == "sbatch":
            options = dict(word[2:].partition("=")[::2] for word in command if word.startswith("--"))
            indices = [int(name) for name in expand_hosts(f"[{options['array']}]")]
            for offset, argv in [] if "dependency" in options else _steps_in(script):
                self._world.judge.engine_is_called(argv, [index + offset for index in indices])
        if mishap == "lost request" or kernel.now < self.down_until:
            return _TIMED_OUT
        if mishap == "late request":
            kernel.after(kernel.random.uniform(1, 90), lambda: self._accept(script, indices, options))
            return _TIMED_OUT
        if command[0] == "sbatch":
            lines = [self._accept(script, indices, options)]
            if self._world.faults.befalls_job("queued twice"):  # as by a user's `sbatch sbatch.sh`
                kernel.after(kernel.random.choice([0, 0, 15, 60]), lambda: self._accept(script, indices, options))
        else:
            lines = getattr(self, f"_{command[0]}")(*command[1:])
        kernel.sleep(kernel.random.uniform(5, 55) if mishap == "late reply" else 0.02)
        return _TIMED_OUT if mishap == "lost reply" else ([line.encode() for line in lines], [], 0)

    def _accept(self, script, indices, options):
        self._arrays += 1
        for index in indices:
            item = Item(self._arrays, index, script, options)
            self.items[item.id] = item
            self._kernel.note(f"accepts {item.id} for {item.name}", "scheduler")
            self._enqueue(item)
        return str(self._arrays)

    def _squeue(self, *_):
        since = self._kernel.now - self._listed_for_s
        return [
            "\x1f".join([*item.id.split("_"), item.state, "None", item.name, ROOT, item.options.get("input", ""), ""])
            for item in self.items.values()
            if item.ended_at is None or item.ended_at > since
        ]

    def _sacct(self, *options):
        asked = (self.items.get(name) for name in options[-1].partition("=")[2].split(","))
        return [f"{item.id}|{item.state}|{item.name}" for item in asked if item]

    def _sinfo(self, *_):
        return []

    def _scontrol(self, verb, *words):
        item = self.items.get(words[-1])
        if verb == "requeue":
            self._kernel.count("path: a worker requeues itself")
            self.stop(item, "PENDING")
        elif verb == "update" and words[1].startswith("JobName="):
            self.items[words[0].partition("=")[2]].name = words[1].partition("=")[2]
        elif verb == "show" and item is not None:
            reason = "None" if item.next_state is None else "Preempted"
            return [f"JobName=x JobState={item.state} Reason={reason} Restarts={item.restarts} PreemptTime=None"]
        return []

    def _scancel(self, *names):
        self._kernel.count("path: the rest of a chain is released")
        for item in map(self.items.get, names):
            if item.state == "PENDING":
                self._leave(item, "CANCELLED")
            self.stop(item, "CANCELLED")
        return []

    # Running

    def _enqueue(self, item):
        item.state, item.next_state, item.workers = "PENDING", None, []
        wait_s = 0 if self._world.faults.are_over else self._kernel.random.choice([0, 0, 0, 3, 20])
        self._kernel.after(self._kernel.to_tick(wait_s), lambda: self._start(item))

    def _start(self, item):
        world, kernel = self._world, self._kernel
        earlier = item.options.get("dependency", "").split(":")[1:]
        if item.state != "PENDING":
            return
        if awaited := [one for one in self.items.values() if str(one.array_id) in earlier and one.ended_at is None]:
            awaited[0].at_end.append(lambda: self._enqueue(item) if item.state == "PENDING" else None)
            return
        hosts = kernel.random.sample(world.nodes, int(item.options.get("nodes", 1)))
        if world.faults.befalls_job("false start"):
            output = re.sub("%A.%a", item.id.replace("_", "."), item.options["output"])
            world.files.put(hosts[0], output, b"python: command not found\n")
            self._leave(item, "FAILED")
            return
        item.state, item.hosts = "RUNNING", hosts
        kernel.seen["path: a later job of a chain runs"] += bool(earlier)
        self._start_step(item)

    def _start_step(self, item):
        ((offset, argv),) = _steps_in(item.script)
        env = {
            **dict(_EXPORT.findall(item.script)),
            "UPHILL_TASK_OFFSET": str(offset),
            "SLURM_ARRAY_JOB_ID": str(item.array_id),
            "SLURM_ARRAY_TASK_ID": str(item.index),
            "SLURM_RESTART_COUNT": str(item.restarts),
            "SLURM_JOB_NODELIST": ",".join(host.name for host in item.hosts),
        }
        item.workers = [workers.start(self._world, host, argv, env) for host in item.hosts]
        for worker in item.workers:
            self._kernel.note(f"starts as {item.id}, restart {item.restarts}", worker)
            worker.job = item
            worker.at_exit.append(lambda worker=worker: self._note_exit(item, worker))

    def _note_exit(self, item, worker):
        if worker not in item.workers:
            return
        if worker.run is not None and worker.run.is_alive:  # a job ends with its last process
            worker.run.at_exit.append(lambda: self._note_exit(item, worker))
            return
        item.workers.remove(worker)
        if not item.workers:
            self._leave(item, item.next_state or ("COMPLETED" if worker.result == 0 else "FAILED"))
        elif worker.result != 0:
            self.stop(item, "FAILED")

    def _leave(self, item, state):
        self._kernel.note(f"{item.id} is {state}", "scheduler")
        if state == "PENDING":
            item.restarts += 1
            self._enqueue(item)
        else:
            item.state, item.ended_at = state, self._kernel.now
            for action in item.at_end:
                action()

    def stop(self, item, next_state):
        if item.state != "RUNNING":
            return
        item.state, item.next_state = "COMPLETING", next_state
        for worker in list(item.workers):
            workers.terminate(self._world, worker)
            if worker.run is not None:
                worker.run.send(signal.SIGTERM)
            self._kernel.after(_KILL_WAIT_S, lambda worker=worker: self._world.kill_with_task(worker))

    def give_up_on(self, item, next_state):
        """Its node no longer answers the controller. Whatever is still alive there goes on."""
        for worker in item.workers:
            worker.is_harmed = True
        item.workers = []
        self._leave(item, next_state)
