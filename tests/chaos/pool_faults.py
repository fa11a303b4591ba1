"""The kills that only a pool can suffer."""

import contextlib
import signal
import subprocess
import time

import psutil

from chaos.faults import LocalFaults, SlurmFaults, cluster

_HANDOVER_S = 1  # for a worker that was just asked for to show which task it has


class PoolFaults(SlurmFaults, LocalFaults):
    """Its workers are residents, like the local ones."""

    weights = SlurmFaults.weights | {"dispatcher": 2, "dispatcher_by_signal": 1, "fork_server": 1.5, "allocation": 2}

    def dispatcher(self):
        with self._frozen_dispatcher() as (dispatchers, tasks):
            self._kill("dispatcher", dispatchers, tasks)

    def dispatcher_by_signal(self):
        with self._frozen_dispatcher() as (dispatchers, tasks):
            self._kill("dispatcher, SIGTERM", dispatchers, tasks, signal.SIGTERM)

    def fork_server(self):
        with self._frozen_dispatcher() as (dispatchers, _):
            self._kill("a pool's fork server", [child for one in dispatchers for child in one.children()], [])

    def allocation(self):
        with self._frozen_dispatcher() as (dispatchers, tasks):
            for dispatcher in dispatchers:
                self._site.note("struck", tasks=tasks)
                with contextlib.suppress(subprocess.CalledProcessError):  # the controller may be down
                    cluster("exec", "head", "scancel", dispatcher.environ()["SLURM_ARRAY_JOB_ID"])
                    self._record("a pool's allocation, scancel")

    @contextlib.contextmanager
    def _frozen_dispatcher(self):
        """One or none, and its tasks. It must start no other before the fault has struck."""
        dispatchers = self._some([one for one in self._site.processes() if _is_dispatcher(one)])
        try:
            for dispatcher in dispatchers:
                dispatcher.suspend()
                time.sleep(_HANDOVER_S)
            jobs = {_job_of(one) for one in dispatchers}
        except psutil.NoSuchProcess:
            dispatchers, jobs = [], set()
        try:
            # By their job, since the workers of a fork server that was killed are no longer below the dispatcher.
            yield dispatchers, [worker.task for worker in self._site.workers() if _job_of(worker.process) in jobs]
        finally:
            for dispatcher in dispatchers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    dispatcher.resume()


def _is_dispatcher(process):
    with contextlib.suppress(psutil.Error):
        return process.name() != "srun" and "--pool" in process.cmdline()
    return False


def _job_of(process):
    with contextlib.suppress(psutil.Error):
        return process.environ().get("SLURM_ARRAY_JOB_ID")
    return None
