"""What a worker learns from Slurm, and asks of it."""

import os
from collections.abc import Mapping, Sequence

from sisyphus.backend import Allocation, Resources
from sisyphus.engines.batch import requests
from sisyphus.engines.batch.node import BatchNode
from sisyphus.engines.slurm import control, placement, sbatch_args, script
from sisyphus.engines.slurm.cluster import with_avoidable
from sisyphus.engines.slurm.control import SLURM


class SlurmNode(BatchNode):
    _has_asked_to_requeue = False

    def task_id(self) -> int:
        return script.task_id_from(os.environ)

    def allocation(self) -> Allocation | None:
        return script.allocation_from(self._backend.inherited)

    def node_count(self, resources: Resources) -> int:
        return placement.node_count(resources)

    def worker_count(self, resources: Resources) -> int:
        allocation = self.allocation() if resources.is_elastic else None
        return super().worker_count(resources) if allocation is None else len(allocation.hosts)

    def launcher_variables(self) -> Mapping[str, str]:
        return script.launcher_environment(self._backend.inherited)

    def container_command(self, image: str, mounts: Sequence[str], workdir: str) -> list[str]:
        allocation = self.allocation()
        if allocation is None or allocation.node_name is None:
            return []
        step = ["srun", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={allocation.node_name}", "--export=ALL"]
        return [*step, *script.container_options(image, mounts, workdir)]

    def requeue(self, resources: Resources, pardoned: Sequence[str]) -> str | None:
        start = self._backend.own_start()
        if start is None or self._has_asked_to_requeue or not placement.may_requeue(dict(resources)):
            return None
        self._has_asked_to_requeue = True
        excluded = self._excluded_next(start.element, resources, pardoned) if pardoned or resources.avoid else None
        return control.requeue(self._cluster.ask, start.element, excluded)

    def _excluded_next(self, element: str, resources: Resources, pardoned: Sequence[str]) -> list[str]:
        """Slurm keeps a job's list through its requeues, so each works out the blamed hosts in it anew."""
        avoid = [host for host in resources.avoid if host not in pardoned]
        blamed = {host.partition(".")[0] for host in (*pardoned, *avoid)}
        shown = control.show(self._cluster.ask, element)
        before = [] if shown is None else requests.hosts_in(shown.excluded)
        others = [host for host in before if host.partition(".")[0] not in blamed]
        rqmt = sbatch_args.with_exclude_as_key(placement.checked(dict(resources)))
        excluded = requests.for_options(with_avoidable(self._cluster, Resources(rqmt, avoid=avoid))).get("exclude")
        return [*others, requests.joined(excluded)] if excluded else others

    def release(self, allocation: str, workers: int, keep_chain: bool) -> None:
        start = SLURM.start_of(allocation)
        shown = None if start is None else control.show(self._cluster.ask, start.element)
        if start is None or shown is None:
            return
        if shown.restarts != start.number:  # Slurm has requeued it, as after the loss of all but the joined nodes
            if shown.state == "PENDING" and not keep_chain:
                control.release(self._cluster.ask, [(start.element, shown.name)])
            return
        jobs = [] if keep_chain else [(entry.id, entry.name) for entry in self._chained_to(start)]
        if shown.is_running(start.number) and not self._ends_by_itself(start, workers):
            jobs.append((start.element, shown.name))
        control.release(self._cluster.ask, jobs)
