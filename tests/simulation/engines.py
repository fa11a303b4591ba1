"""The three ways to run: the real Slurm engine, the real local engine, and a site's own, which can tell nothing."""

import os
import shlex

from simulation import system, workers
from simulation.filesystem import ROOT
from sisyphus import global_settings as gs
from sisyphus.attempts.foreign import _OUTPUT, LocalWorker, running_here
from sisyphus.base.process import ProcessId
from sisyphus.engine import EngineBase
from sisyphus.engines import LocalEngine, SlurmEngine
from sisyphus.engines.local import launcher

_IDLE_S = 5


class SchedulerIsSilent(Exception):
    pass


class Slurm(SlurmEngine):
    def system_call(self, command, send_to_stdin=None):
        return system.world.cluster.answer(command, send_to_stdin)


class SitesOwn(EngineBase):
    """As written for the original. Only a lease shows that its workers are gone."""

    def __init__(self):
        self._states = None

    def reset_cache(self):
        self._states = None

    start_engine = stop_engine = reset_cache

    def get_default_rqmt(self, task):
        return {"cpu": 1}

    def get_task_id(self, task_id):
        return task_id or int(os.environ["SLURM_ARRAY_TASK_ID"])

    def task_state(self, task, task_id):
        if self._states is None:
            rows = (line.split("\x1f") for line in self._ask(["squeue"]))
            states = {"PENDING": gs.STATE_QUEUE, "RUNNING": gs.STATE_RUNNING, "COMPLETING": gs.STATE_RUNNING}
            self._states = {(row[4], int(row[1])): states[row[2]] for row in rows if row[2] in states}
        return self._states.get((task.task_name(), task_id), gs.STATE_UNKNOWN)

    def submit_call(self, call, logpath, rqmt, name, task_name, task_ids):
        array, output = ",".join(map(str, task_ids)), f"{ROOT}/{logpath}/{task_name}.%A.%a"
        command = ["sbatch", f"--job-name={name}", f"--array={array}", f"--output={output}"]
        return "own", self._ask(command, f"srun \\\n {shlex.join([*call, '--redirect_output'])}")[0]

    def _ask(self, command, script=None):
        lines, _, status = system.world.cluster.answer(command, script)
        if status != 0:
            raise SchedulerIsSilent(command[0])
        return [line.decode() for line in lines]


class Launcher:
    """In the place of the fork server. As there, a worker that is free after its attempt is given the next."""

    def __init__(self):
        self._processes, self._watched, self._ended = {}, {}, []
        self._keys, self._idle, self._commands, self._retired = {}, [], {}, set()  # of workers
        self._manager = None

    def start(self, requests, descriptors=()):
        world = system.world
        self._manager = world.kernel.process
        world.kernel.sleep(0.001)
        for key, request in requests.items():
            worker = next((worker for worker in self._idle if worker.is_alive), None)
            if worker is None:
                worker = workers.start(world, self._manager.host, request.argv, dict(request.env), self._await_next)
                worker.at_exit.append(lambda worker=worker: self._report(worker, worker.result))
            else:
                self._idle.remove(worker)
                self._commands[worker] = request
                world.kernel.wake(worker)
            self._keys[worker], worker.output = key, request.output
            self._processes[key] = ProcessId.of(worker.pid)

    def _await_next(self, worker, status):
        kernel = system.world.kernel
        if worker in self._retired or not self._manager.is_alive:
            return None
        self._report(worker, status)
        worker.output, deadline = None, kernel.now + _IDLE_S
        self._idle.append(worker)
        while worker not in self._commands:
            if kernel.now >= deadline:
                self._idle.remove(worker)
                return None
            kernel.listen(_IDLE_S)
        request = self._commands.pop(worker)
        worker.env.clear()
        worker.env.update(request.env)
        return request.argv

    def _report(self, worker, status):
        if worker in self._keys:
            self._ended.append((self._keys.pop(worker), -9 if status is None else status))
            system.world.kernel.wake(self._manager)

    def watch(self, key, pid):
        system.world.kernel.count("path: a manager adopts a local worker")
        self._processes[key] = ProcessId.of(pid)
        worker = system.world.kernel.processes.get(pid)
        self._watched[key] = worker, worker and worker.output

    def _adopted(self, key):
        worker, output = self._watched[key]
        return worker if worker is not None and worker.is_alive and worker.output == output else None

    def terminate(self, key):
        own = next((worker for worker, its_key in self._keys.items() if its_key == key), None)
        if worker := self._adopted(key) if key in self._watched else own:
            self._retired.add(worker)
            workers.terminate(system.world, worker)

    def process(self, key):
        return self._processes.get(key)

    def reports(self, key):
        return key not in self._watched

    def ended(self):
        gone = [key for key in sorted(self._watched) if self._adopted(key) is None]
        for key in gone:
            del self._watched[key]
        ended, self._ended = self._ended, []
        return ended + [(key, None) for key in gone]

    def sources(self):
        return []

    prepare = close = sources


class Local(LocalEngine):
    def __init__(self):
        super().__init__(cpus=2)

    def submit_call(self, call, logpath, rqmt, name, task_name, task_ids):
        system.world.judge.engine_is_called(call, task_ids)
        return super().submit_call(call, logpath, rqmt, name, task_name, task_ids)


def _running_here():
    kernel = system.world.kernel
    for process in list(kernel.processes.values()):
        if process.host is kernel.process.host and process.output:
            match = _OUTPUT.fullmatch(process.output.removeprefix("work/"))
            yield LocalWorker(ProcessId.of(process.pid), match[1], match[2], int(match[3]), True)


def install():
    system.replace_everywhere(launcher.Launcher, Launcher)
    system.replace_everywhere(running_here, _running_here)
