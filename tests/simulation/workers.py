"""Runs the real `sis worker`. Only what it forks, its signals, its sockets and its measurements are stand-ins."""

import argparse
import math
import os
import signal
from types import SimpleNamespace

import sisyphus.base.ipc
import sisyphus.worker.children
import sisyphus.worker.main
from simulation import recipe, system
from sisyphus.attempts.claims import ClaimRefused, TaskSpec
from sisyphus.attempts.foreign import OWN_USAGE_KEY
from sisyphus.backend import Resources
from sisyphus.base import descendants
from sisyphus.provenance import task_sources
from sisyphus.rendezvous import addresses as real_addresses
from sisyphus.store import gang_files
from sisyphus.store.records import Cause, Outcome
from sisyphus.task import policy_of
from sisyphus.worker import add_arguments, node, start_up, usage
from sisyphus.worker.failures import outcome_of_status

_SHORTEST_WAIT_S = 0.5  # a supervisor would look more often, only to find nothing new
_KEEPERS_GRACE_S = 10

_parser = argparse.ArgumentParser()
add_arguments(_parser)


def start(world, host, argv, env, await_next=None):
    """With `await_next` it is a resident. That gets the status of each attempt, and returns the next command."""

    def serve(argv):
        options = _parser.parse_args(argv[argv.index("worker") + 1 :])
        if await_next is None:
            return sisyphus.worker.main.Served(sisyphus.worker.main.run(options))
        return sisyphus.worker.main.supervise(options, start_up.activate_engine(options.engine), may_stay=True)

    def main():
        with world.watching_for_exceptions():
            served = serve(argv)
            while served.is_free and (following := await_next(worker, served.status)):
                world.kernel.count("path: a resident serves another attempt")
                served = serve(following)
            return served.status
        return 1

    worker = world.kernel.spawn("worker", host, main, env)
    worker.engine = world.new_engine(env)
    world.workers.append(worker)
    worker.at_exit.append(lambda: worker.run is None or worker.run.orphan())
    return worker


class Run:
    """The processes of a task on one node."""

    def __init__(self, world, assignment, label):
        self._world, kernel = world, world.kernel
        self.worker, self.label, self.pid = kernel.process, label, kernel.new_pid()
        self.record = world.judge.record_of(assignment.files.job_folder, *_task_and_id(assignment.files))
        self.meeting, self.board = assignment.context.meeting, assignment.context.board
        self.attempt = self.worker.attempt
        self.is_alive, self.outcome, self.at_exit = True, None, []
        self._linger_s = kernel.random.choice([0, 0, 3, 100])  # after SIGTERM
        world.runs[self.pid] = self.worker.run = self
        fate = world.judge.run_starts(self)
        kernel.after(0.05 if world.faults.are_over else self.record.step.seconds, lambda: self._meet(fate))

    def __str__(self):
        return f"task {self.pid}@{self.worker.host.name}"

    def _meet(self, fate):
        if fate == recipe.IS_KILLED:
            self.send(signal.SIGKILL)
        elif fate == recipe.RAISES:
            self._end(Outcome(Cause.FAILED, "it raised"))
        elif self.is_alive:
            self._world.files.put(self.worker.host, f"{self.record.job_folder}/output/out", b"result")
            self._end(Outcome(Cause.SUCCEEDED))

    def send(self, number):
        outcome = outcome_of_status("the task", -number)
        if number == signal.SIGKILL:
            self._end(outcome)
        elif number == signal.SIGTERM:
            self._world.kernel.after(self._linger_s, lambda: self._end(outcome))

    def save_and_stop(self):
        self._world.files.put(self.worker.host, f"{self.board}/{gang_files.ALERTED}", b"")
        self._end(Outcome(Cause.FAILED, "it saved and left"))

    def orphan(self):
        """What it has started outlives a killed worker until the reaper has ended that."""
        self.send(signal.SIGTERM)
        self._world.kernel.after(_KEEPERS_GRACE_S, lambda: self.send(signal.SIGKILL))

    def _end(self, outcome):
        if self.is_alive:
            self.is_alive, self.outcome = False, outcome
            del self._world.runs[self.pid]
            self._world.kernel.note(f"ends: {outcome.cause.value} {outcome.detail}", self)
            self._world.kernel.wake(self.worker)
            for action in self.at_exit:
                action()


def _task_and_id(files):
    return files.task_name, files.task_id


class NodeProcesses:
    has_launcher = ran_ranks = is_finishing = holds_step = lacks_step = False
    pause_s = math.inf

    def __init__(self, children, assignment, *_):
        self._run = Run(system.world, assignment, children.label)
        self.outputs = ["out"] if self._run.record.step.ids == 1 else None

    @property
    def has_succeeded(self):
        return self._run.outcome is not None and self._run.outcome.cause is Cause.SUCCEEDED

    def advance(self, now):
        return self._run.outcome

    def sources(self):
        return []

    def user_pids(self):
        return set()

    def finish_chores(self, now):
        return True

    def close(self):
        pass

    let_go = close


class Children:
    peak_rss_kb = cpu_s = 0

    def __init__(self, allocation_id, *_):
        self.label = descendants.attempt_label(allocation_id)

    def remaining(self, has_neighbours):
        run = system.world.kernel.process.run
        return {run.pid} if run is not None and run.is_alive else set()

    def are_gone(self):
        return not self.remaining(has_neighbours=False)

    def dismiss_reaper(self):
        pass


class Signals:
    def __init__(self, noted):
        self._process = system.world.kernel.process
        self._process.handles_signals = True

    received = property(lambda self: self._process.received)
    is_warned = property(lambda self: self._process.is_warned)

    def wait(self, timeout_s, sources=()):
        system.world.kernel.listen(max(timeout_s, _SHORTEST_WAIT_S))

    def note_warning(self, *_):
        pass

    ignore = note_warning

    def restore(self):
        self._process.handles_signals = self._process.is_warned = False


def terminate(world, worker):
    worker.is_harmed, worker.received = True, signal.SIGTERM
    if worker.handles_signals:
        world.kernel.wake(worker)
    else:
        world.kernel.kill(worker)


class UsageRecorder:
    def __init__(self, files, engine, rqmt, number):
        self._files, self._number = files, number

    def pause_s(self, now):
        return math.inf

    def advance(self, now):
        pass

    def write(self, *_):
        try:
            self._files.write_usage({OWN_USAGE_KEY: self._number})
        except OSError:
            return

    finish = write


class Network:
    """Every node reaches every other. tests/simulation/registry.py cuts them."""

    def __init__(self, allowed_ports):
        self.addresses, self._probed = [f"10.0.0.{os.getpid() % 250 + 1}/16"], []

    def fresh_port(self, *_):
        return 29500

    def start_probe(self, master_id, addresses, port, deadline):
        self._probed = list(addresses)

    def probe_result(self, now):
        return self._probed

    def sources(self):
        return []

    open_beacon = fresh_port
    answer_calls = hang_up = close = sources


def _labelled(label, whole_attempt=False):
    host = system.world.kernel.process.host
    return {pid for pid, run in system.world.runs.items() if run.label == label and run.worker.host is host}


def _send(pids, *signals):
    world = system.world
    for run in [world.runs[pid] for pid in sorted(pids) if pid in world.runs]:
        for number in signals:
            run.send(number)
        if not run.is_alive:
            world.judge.run_is_killed(run)


def _ask_job(files):
    task = system.world.judge.record_of(files.job_folder, *_task_and_id(files)).task
    return TaskSpec(policy_of(task), Resources(task.rqmt()))


def _watching(admit):
    def watched(files, engine, allocation, *args):
        worker = system.world.kernel.process
        worker.allocation = allocation.id
        try:
            claimed = admit(files, engine, allocation, *args)
        except ClaimRefused as reason:
            kinds = {"has not ended": "running", "is finished": "finished", "its state is": "failed"}
            if kind := next((kind for words, kind in kinds.items() if words in str(reason)), None):
                system.world.kernel.seen[f"path: a worker leaves a {kind} task alone"] += 1
            raise
        worker.attempt = claimed.number
        return claimed

    return watched


def install():
    port = SimpleNamespace(getsockname=lambda: ("", 29500), close=lambda: None)
    for real, stand_in in (
        (node.NodeProcesses, NodeProcesses),
        (sisyphus.worker.children.Children, Children),
        (sisyphus.base.ipc.Signals, Signals),
        (usage.UsageRecorder, UsageRecorder),
        (real_addresses.Network, Network),
        (real_addresses.reserve_port, lambda *_: port),
        (descendants.labelled, _labelled),
        (descendants.send, _send),
        (descendants.terminate_worker, lambda pid: terminate(system.world, system.world.kernel.processes[pid])),
        (task_sources.recipes_commit, lambda _: None),
        (sisyphus.worker.main._ask_job, _ask_job),
        (sisyphus.worker.main.admit, _watching(sisyphus.worker.main.admit)),
    ):
        system.replace_everywhere(real, stand_in)
