"""What goes wrong, and when. Each seed allows only some kinds, so that no kind always hides another."""

import errno
import math
import re
import signal

from simulation import workers
from simulation.filesystem import error, short

_OF_ANY_PROCESS = ("crash", "host crash", "freeze", "stall", "full disk", "lost file reply", "clock jump")
_OF_A_WORKER = ("SIGTERM", "warning", "preemption", "requeue", "node cut off")
_OF_A_COMMAND = ("lost request", "late request", "lost reply", "late reply")
_OTHERS = ("repeated link", "controller down", "false start", "queued twice", "stale caches", "clock skew")
KINDS = (*_OF_ANY_PROCESS, *_OF_A_WORKER, *_OF_A_COMMAND, *_OTHERS)
# Some promises are in danger only if particular faults meet.
_FOCUSES = {
    "anything": (),
    "kills": ("crash", "requeue", "stale caches"),
    "workers that live on": ("node cut off", "freeze", "warning", "clock skew"),
    "duplicates": ("queued twice", "late request", "lost reply", "stall", "stale caches"),
}
_ODDS = {"crash": 4, "freeze": 2, "requeue": 2, "node cut off": 4, "repeated link": 4, "warning": 8, "host crash": 0.5}

_RECORD = re.compile(r"(intent|claim|verdict|marked|heartbeat|finished|error|submit_log|log)\b")


class Faults:
    def __init__(self, world):
        self._world, self._kernel, self._random = world, world.kernel, world.kernel.random
        self.focus = self._random.choice([*_FOCUSES, "anything"])
        share = self._random.choice([0, 0.15] if _FOCUSES[self.focus] else [0.3, 0.8])
        self.allowed = [kind for kind in KINDS if self._random.random() < share or kind in _FOCUSES[self.focus]]
        self.end_s = self._random.choice([30, 60, 120])
        self._calls_between = self._random.choice([100, 200, 500])
        self._seconds_between = self._random.choice([10, 30])

    @property
    def are_over(self):
        return self._kernel.now >= self.end_s

    def start(self):
        self._kernel.on_fault = self._before_call
        self._kernel.until_fault = self._random.expovariate(1 / self._calls_between)
        self._kernel.after(self._random.expovariate(1 / self._seconds_between), self._between_calls)

    def skew_s(self):
        """Two clocks differ by less than the five minutes at which Slurm itself stops working."""
        return self._random.uniform(-140, 140)

    def befalls_command(self, name):
        self._kernel.call(12, "ask", name)
        kinds = [
            kind for kind in _OF_A_COMMAND if kind in self.allowed and (name == "sbatch" or kind != "late request")
        ]
        if self.are_over or not kinds or self._random.random() > 0.3:
            return None
        kind = self._random.choice(kinds)
        self._kernel.count(f"fault: {kind}", name)
        return kind

    def befalls_job(self, kind):
        if befalls := kind in self.allowed and not self.are_over and self._random.random() < 0.4:
            self._kernel.count(f"fault: {kind}")
        return befalls

    def _between_calls(self):
        if self.are_over or self._world.judge.is_all_done:
            return
        self._kernel.after(self._random.expovariate(1 / self._seconds_between), self._between_calls)
        processes = list(self._kernel.processes.values())
        if victims := [one for one in processes if one.role == "worker"] or processes:
            self._strike(self._random.choice(victims), verb=None, subject="")

    def _before_call(self, verb, subject):
        kernel = self._kernel
        kernel.until_fault = math.inf if self.are_over else self._random.expovariate(1 / self._calls_between)
        if self.are_over:
            return None
        mishap = self._strike(kernel.process, verb, subject)
        kernel.sleep(0)  # for ever, if it is dead
        return mishap

    def _strike(self, process, verb, subject):
        kinds = [kind for kind in self.allowed if self._can_strike(kind, process, verb)]
        if not kinds:
            return None
        kind = self._random.choices(kinds, [_ODDS.get(kind, 1) for kind in kinds])[0]
        self._kernel.count(f"fault: {kind}", f"at {verb} {short(subject)}" if verb else "", process)
        if kind == "crash" and verb and (record := _RECORD.match(subject.rpartition("/")[2])):
            self._kernel.seen[f"crash: of a {process.role} before {verb} {record[1]}"] += 1
        return getattr(self, f"_{kind.lower().replace(' ', '_')}")(process, subject)

    def _can_strike(self, kind, process, verb):
        job = process.job
        if kind in ("preemption", "requeue", "node cut off"):
            return job is not None and job.state == "RUNNING" and process in job.workers
        if kind == "warning":
            return (
                job is not None
                and process.run is not None
                and process.run.is_alive
                and process.run.record.step.recovers
            )
        return {
            "lost file reply": verb not in (None, "ask"),
            "repeated link": verb == "link",
            "SIGTERM": process.role == "worker",
            "controller down": self._world.has_cluster,
        }.get(kind, kind in _OF_ANY_PROCESS)

    # Each may return what is to happen once the call has had its effect.

    def _crash(self, process, _):
        process.is_harmed = True
        self._kernel.kill(process)

    def _host_crash(self, process, _):
        host = process.host
        for one in [one for one in self._kernel.processes.values() if one.host is host]:
            job = one.job
            if job is not None and job.state == "RUNNING":
                self._world.cluster.stop(job, self._random.choice(["PENDING", "NODE_FAIL"]))
            self._world.kill_with_task(one)
        for run in [run for run in self._world.runs.values() if run.worker.host is host]:
            run.send(signal.SIGKILL)
        host.listings.clear()
        host.lookups.clear()

    def _freeze(self, process, subject):
        process.is_harmed = True
        return self._hold(process, self._random.choice([20, 45, 70, 120]) * self._random.uniform(0.8, 1.2), subject)

    def _stall(self, process, subject):
        return self._hold(process, self._random.uniform(0.01, 1), subject, is_freeze=False)

    def _hold(self, process, seconds, subject, is_freeze=True):
        def hold():
            self._kernel.note(f"stands still for {seconds:.1f} s", process)
            if is_freeze:
                process.frozen_until = max(process.frozen_until, self._kernel.now + seconds)
            if subject:
                self._kernel.sleep(seconds)

        return hold if subject and self._random.random() < 0.5 else hold()

    def _full_disk(self, *_):
        files = self._world.files
        files.full_until = self._kernel.now + self._random.choice([0.02, 2, 20, 70])
        files.lacks_inodes = self._random.random() < 0.5

    def _lost_file_reply(self, process, path):
        def time_out():
            raise error(errno.EIO, path)

        process.is_harmed = True
        return time_out

    def _repeated_link(self, _, path):
        def answer_the_repetition():
            raise error(errno.EEXIST, path)

        files = self._world.files
        may_succeed = path.rpartition("/")[0] in files.folders and self._kernel.now >= files.full_until
        return answer_the_repetition if may_succeed else None

    def _clock_jump(self, process, _):
        process.host.skew_s = self.skew_s()

    def _controller_down(self, *_):
        self._world.cluster.down_until = self._kernel.now + self._random.choice([5, 50])

    def _sigterm(self, process, _):
        workers.terminate(self._world, process)

    def _warning(self, process, _):
        process.is_warned = process.is_harmed = True
        self._kernel.wake(process)
        self._kernel.after(1, process.run.save_and_stop)

    def _preemption(self, process, _):
        self._world.cluster.stop(process.job, "PREEMPTED")

    def _requeue(self, process, _):
        self._world.cluster.stop(process.job, "PENDING")

    def _node_cut_off(self, process, _):
        self._world.cluster.give_up_on(process.job, self._random.choice(["PENDING", "NODE_FAIL"]))
