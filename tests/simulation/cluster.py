"""A batch scheduler that speaks Slurm's commands."""

import re
import shlex
import signal

from simulation import workers
from simulation.filesystem import ROOT
from sisyphus.rendezvous._hostlist import expand_hosts

_KILL_WAIT_S = 30
_TIMED_OUT = [], [b"Socket timed out on send/recv operation"], 1


class Item:
    """One of an array."""

    def __init__(self, array_id, index, argv, options):
        self.id, self.array_id, self.index = f"{array_id}_{index}", array_id, index
        self.argv, self.options = argv, options
        self.state, self.restarts = "PENDING", 0
        self.workers = []
        self.next_state = None  # once it is being ended
        self.ended_at = None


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
            argv = shlex.split(script.rpartition("\\\n")[2])
            options = dict(word[2:].partition("=")[::2] for word in command if word.startswith("--"))
            indices = [int(name) for name in expand_hosts(f"[{options['array']}]")]
            self._world.judge.engine_is_called(argv, indices)
        if mishap == "lost request" or kernel.now < self.down_until:
            return _TIMED_OUT
        if mishap == "late request":
            kernel.after(kernel.random.uniform(1, 90), lambda: self._accept(argv, indices, options))
            return _TIMED_OUT
        if command[0] == "sbatch":
            lines = [self._accept(argv, indices, options)]
        else:
            lines = getattr(self, f"_{command[0]}")(*command[1:])
        kernel.sleep(kernel.random.uniform(5, 55) if mishap == "late reply" else 0.02)
        return _TIMED_OUT if mishap == "lost reply" else ([line.encode() for line in lines], [], 0)

    def _accept(self, argv, indices, options):
        self._arrays += 1
        for index in indices:
            item = Item(self._arrays, index, argv, options)
            self.items[item.id] = item
            self._kernel.note(f"accepts {item.id} for {options['job-name']}", "scheduler")
            self._enqueue(item)
        return str(self._arrays)

    def _squeue(self, *_):
        since = self._kernel.now - self._listed_for_s
        return [
            "\x1f".join([*item.id.split("_"), item.state, "None", options["job-name"], ROOT, options["comment"]])
            for item in self.items.values()
            if (item.ended_at is None or item.ended_at > since) and (options := item.options)
        ]

    def _sacct(self, *options):
        asked = (self.items.get(name) for name in options[-1].partition("=")[2].split(","))
        return [f"{item.id}|{item.state}|{item.options['job-name']}" for item in asked if item]

    def _sinfo(self, *_):
        return []

    def _scontrol(self, verb, *words):
        item = self.items.get(words[-1])
        if verb == "requeue":
            self._kernel.count("path: a worker requeues itself")
            self.stop(item, "PENDING")
        elif verb == "show" and item is not None:
            reason = "None" if item.next_state is None else "Preempted"
            return [f"JobName=x JobState={item.state} Reason={reason} Restarts={item.restarts} PreemptTime=None"]
        return []

    # Running

    def _enqueue(self, item):
        item.state, item.next_state, item.workers = "PENDING", None, []
        wait_s = 0 if self._world.faults.are_over else self._kernel.random.choice([0, 0, 0, 3, 20])
        self._kernel.after(self._kernel.to_tick(wait_s), lambda: self._start(item))

    def _start(self, item):
        world, kernel = self._world, self._kernel
        hosts = kernel.random.sample(world.nodes, int(item.options.get("nodes", 1)))
        if world.faults.befalls_start():
            output = re.sub("%A.%a", item.id.replace("_", "."), item.options["output"])
            world.files.put(hosts[0], output, b"python: command not found\n")
            self._leave(item, "FAILED")
            return
        env = {
            "SLURM_ARRAY_JOB_ID": str(item.array_id),
            "SLURM_ARRAY_TASK_ID": str(item.index),
            "SLURM_RESTART_COUNT": str(item.restarts),
            "SLURM_JOB_NODELIST": ",".join(host.name for host in hosts),
        }
        item.state, item.workers = "RUNNING", [workers.start(world, host, item.argv, env) for host in hosts]
        for worker in item.workers:
            kernel.note(f"starts as {item.id}, restart {item.restarts}", worker)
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
