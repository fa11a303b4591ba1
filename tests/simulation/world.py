"""One seed: a setup, its faults, and a user who keeps starting managers until all is done."""

import contextlib
import functools
import io
import signal
import traceback
from unittest import mock

from simulation import engines, recipe, system, workers
from simulation.cluster import Cluster
from simulation.faults import Faults
from simulation.filesystem import ROOT, Filesystem
from simulation.judge import FINISHES, Judge
from simulation.kernel import Host, Kernel
from sisyphus import global_settings as gs
from sisyphus.base import errors
from sisyphus.base.versioned_json import decode
from sisyphus.manager import Manager
from sisyphus.store import literals
from sisyphus.task import files_of

_ENGINES = {"slurm": engines.Slurm, "local": engines.Local, "own": engines.SitesOwn}
_CALM_S = 130  # after the last fault: all caches, freezes and full disks have run out
_PATIENCE_S = 3000
_NO_EXCEPTION = "only a fault causes an exception"


class World:
    def __init__(self, seed, trace=None, traces_reads=False):
        self.kernel, self.traces_reads = Kernel(seed, trace), traces_reads
        system.enter(self)
        random = self.kernel.random
        self.engine_kind = random.choice(["slurm", "slurm", "local", "own"])
        self.has_cluster = self.engine_kind != "local"
        self.files, self.cluster, self.faults = Filesystem(self.kernel), Cluster(self), Faults(self)
        self.logins = [self._host(f"login{number}") for number in range(random.randint(1, 2))]
        self.nodes = [self._host(f"node{number}") for number in range(2)]
        self.plans = recipe.draw_plans(random, self.engine_kind, is_long=self.faults.focus == "workers that live on")
        self.runs, self.workers = {}, []
        self.has_crowded_folders = seed % 4 == 1
        self._managers = random.choice([1, 2, 2, 3])
        gs.WAIT_PERIOD_BETWEEN_CHECKS = random.choice([10, 30])
        gs.JOB_AUTO_CLEANUP, gs.JOB_CLEANER_INTERVAL = random.random() < 0.2, 10
        gs.MAX_SUBMIT_RETRIES = random.choice([1, 3])
        self.judge = Judge(self)

    def _host(self, name):
        random, allowed = self.kernel.random, self.faults.allowed
        skew_s = self.faults.skew_s() * ("clock skew" in allowed)
        cache_s = random.choice([3, 20, 60]) * ("stale caches" in allowed)
        self.kernel.seen["fault: clock skew"] += bool(skew_s)
        return Host(name, skew_s, random.uniform(0, 1e6), cache_s)

    def new_engine(self, env):
        # It is built outside its process, where the real clock would make a seed depend on this machine's uptime.
        with system.environment(env), mock.patch("time.monotonic", lambda: 0.0):
            return _ENGINES[self.engine_kind]()

    def kill_with_task(self, process):
        process.is_harmed = True
        if process.run is not None:
            process.run.send(signal.SIGKILL)
        self.kernel.kill(process)

    @contextlib.contextmanager
    def watching_for_exceptions(self):
        try:
            yield
        except Exception as error:
            self.note_exception(error)
            self.kernel.count(f"path: an exception ends a {self.kernel.process.role}")

    def note_exception(self, error):
        process = self.kernel.process
        if isinstance(error, engines.SchedulerIsSilent):
            process.is_harmed = True
        elif not (isinstance(error, OSError | errors.UserError) and process.is_harmed):
            self.kernel.note("".join(traceback.format_exception(error)))
            self.kernel.fail(_NO_EXCEPTION, f"{process} meets {error!r}")
        return repr(error)

    # The user

    def run(self):
        kernel = self.kernel
        self._describe()
        try:
            with system.environment({}), contextlib.redirect_stderr(io.StringIO()):
                self.faults.start()
                for _ in range(self._managers):
                    kernel.after(kernel.random.choice([0, 0, 0, 10]), self._keep_a_manager_running)
                self._run_until_quiet()
                self._finish()
        finally:
            kernel.close()

    def _describe(self):
        kernel = self.kernel
        kernel.count(f"setup: {self.engine_kind} engine")
        kernel.count(f"setup: {self._managers} managers")
        kernel.note(f"faults until {self.faults.end_s} s: {', '.join(self.faults.allowed)}")
        kernel.note(f"MAX_SUBMIT_RETRIES = {gs.MAX_SUBMIT_RETRIES}, JOB_AUTO_CLEANUP = {gs.JOB_AUTO_CLEANUP}")
        for host in (*self.logins, *self.nodes):
            kernel.note(f"{host.name}: clock off by {host.skew_s:.0f} s, caches up to {host.cache_s} s")
        for plan in self.plans:
            kernel.note(f"job {plan.name} after {list(plan.inputs)}: {', '.join(map(str, plan.steps))}")

    def _keep_a_manager_running(self):
        def restart():
            if manager.result is None and not self.faults.are_over:
                self.kernel.after(self.kernel.random.choice([0, 5, 40]), self._keep_a_manager_running)

        manager = self._start_manager()
        manager.at_exit.append(restart)

    def _start_manager(self):
        def main():
            with self.watching_for_exceptions():
                graph = recipe.build(self.plans)[0]
                manager = Manager(graph, process.engine, start_computations=True, ignore_once=True)
                manager.run()
                return manager.exit_status

        process = self.kernel.spawn("manager", self.kernel.random.choice(self.logins), main)
        process.engine = self.new_engine({})
        process.at_exit.append(lambda: process.result is None or self.judge.manager_exits(process))
        return process

    def _run_until_quiet(self):
        self.kernel.run(until=max(self.kernel.now, self.faults.end_s) + _PATIENCE_S)
        for process in self.kernel.processes.values():
            self.kernel.fail(FINISHES, f"{process} is still there {_PATIENCE_S} s after the last fault")
        self.kernel.now = max(self.kernel.now, self.faults.end_s) + _CALM_S

    def _finish(self):
        """A last manager must finish all that has not failed for a reason. That, the user retries."""
        for _ in range(len(self.judge.records) + 1):
            if not self.judge.has_seen_success:
                self._start_manager()
                self._run_until_quiet()
            failed = self.judge.failed_for_good()
            if self.judge.has_seen_success:
                return
            self.kernel.spawn("user", self.logins[0], lambda failed=failed: self._retry(failed))
            self._run_until_quiet()
        self.kernel.fail(FINISHES, "retrying does not help")

    def _retry(self, records):
        for record in records:
            files_of(record.task, record.task_id).reopen()
            record.reopened_after = max(record.verdicts)


def _describe_exception(error):
    return system.world.note_exception(error)


def install():
    vars(gs).update(BASE_DIR=ROOT, SIS_COMMAND=["sis"], WARNING_STALE_JOBS=False, FINISHED_LOG=None)
    for module in (system, workers, engines):
        module.install()
    for parser in (literals.parse_literal, decode):  # they are pure, and managers read the same again and again
        system.replace_everywhere(parser, functools.lru_cache(1000)(parser))
    system.replace_everywhere(errors.describe_exception, _describe_exception)
