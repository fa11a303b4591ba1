"""One Slurm cluster: how it is set up, and what it says of our jobs and of how they ended."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sisyphus.backend import Answer, Ending, Handle, QueueState, Resources
from sisyphus.base import filesystem
from sisyphus.engines import sizes
from sisyphus.engines.batch import requests
from sisyphus.engines.batch.cluster import Cluster
from sisyphus.engines.batch.queue import Listing, QueueEntry
from sisyphus.engines.batch.scheduler import Reply, Start
from sisyphus.engines.slurm import control, placement, script
from sisyphus.engines.slurm.control import SLURM

if TYPE_CHECKING:
    from sisyphus.engines.slurm.engine import SlurmEngine


class SlurmCluster(Cluster):
    scheduler = SLURM
    engine: SlurmEngine

    def __init__(
        self, engine: SlurmEngine, max_queued: int | None, max_submit_rate: float | None, remote: str | None = None
    ) -> None:
        """`remote` is its name, if each command must give that."""
        super().__init__(engine, max_queued, max_submit_rate)
        self.accounting = control.Accounting(self.ask)
        self.site_limits = functools.cache(lambda: control.partition_limits(self.ask))
        self._remote = remote
        self._config = control.Config(self.ask)
        self._nodes: dict[tuple[str, ...], Collection[str]] = {}  # by partitions

    def name(self) -> str | None:
        return self._remote or self._config.cluster()

    def ask(self, command: list[str], stdin: str | None = None) -> Reply:
        if self._remote is not None and command[0] != "sbatch":  # whose options name it already
            command = [command[0], f"--clusters={self._remote}", *command[1:]]
        return super().ask(command, stdin)

    # Before submission

    def nodes_in(self, partitions: Sequence[str]) -> Collection[str]:
        """Those that are down too. An answer is kept, since a sweep would ask for each of its jobs."""
        key = tuple(partitions)
        self._nodes[key] = self._nodes.get(key) or control.node_states(self.ask, partitions).keys()
        return self._nodes[key]

    def first_array(self, task_ids: list[int]) -> tuple[int, list[int]]:
        """Slurm limits the index, not just the number of ids."""
        highest = self._config.highest_index() if task_ids[-1] > 1 else 1
        offset = 0 if task_ids[0] <= highest else task_ids[0] - 1
        return offset, [task_id for task_id in task_ids if task_id - offset <= highest]

    def job_name(self, name: str) -> str:
        mapping = self.engine.job_name_mapping
        return super().job_name(name if mapping is None else mapping(name))

    # After submission

    def read_queue(self, before: Listing | None) -> list[QueueEntry]:
        return control.read_queue(self.ask, before, self.queue.colleagues, self.queue.shown)

    def _why_out_of_reach(self) -> str:
        """Unlike an outage of our own cluster, that may last for ever."""
        is_silent = self._remote is not None and self.queue.listing() is None and not self.submissions.accepted
        return f"it went to the cluster {self._remote}, which does not answer here" if is_silent else ""

    def _poll_submission(self, handle: Handle) -> Answer:
        why = self._why_out_of_reach()
        return Answer(QueueState.CANNOT_TELL, why) if why else super()._poll_submission(handle)

    def _why_unseen(self, handle: Handle) -> str:
        return self._why_out_of_reach() or super()._why_unseen(handle)

    def _states_of_untagged(self) -> Mapping[tuple[str, int], str]:
        return super()._states_of_untagged() if self._remote is None else self.states_by_name()

    def _explained(self, handle: Handle, state: QueueState) -> Answer:
        start, jobs = SLURM.start_of(handle.allocation), SLURM.jobs_of(handle)
        entry = self.listed(start.element if start else SLURM.element(jobs[0], handle.task_id) if jobs else "")
        if entry is None or not entry.has_ended or entry.own_state == "COMPLETED":
            return Answer(state)
        if start is not None:
            return Answer(state, f"its Slurm job {entry.id} on {handle.host} ended as {entry.own_state}")
        reason = f"its Slurm job {entry.id} ended as {entry.own_state} before the task had started"
        if entry.own_state == "DEADLINE":
            return Answer(QueueState.REJECTED, f"{reason}. Ask for a later deadline, or for less time")
        return Answer(state, reason)


def with_avoidable(cluster: Cluster, resources: Resources) -> Resources:
    if not resources.avoid:
        return resources
    usable = control.usable_nodes(cluster.ask, requests.partition_names(resources))
    required = set(resources.nodelist)
    others = max(placement.worker_count(sizes.smallest(resources)) - len(required), 0)
    return Resources(resources, avoid=requests.avoidable(resources, usable - required, others))


class SlurmEnding(Ending):
    def __init__(self, cluster: SlurmCluster, handle: Handle, own_start: Callable[[], Start | None]) -> None:
        self._cluster, self._handle, self._own_start = cluster, handle, own_start
        for job in SLURM.jobs_of(handle):
            cluster.accounting.expect(SLURM.element(job, handle.task_id))
        self._jobs = SLURM.from_last_started(handle)
        self._elements = [SLURM.element(job, handle.task_id) for job in self._jobs]

    def usage(self) -> dict[str, Any]:
        if not self._elements:
            return {}
        states = self._cluster.accounting.states(self._elements[0])
        if entry := self._cluster.listed(self._elements[0]):
            states.add(entry.own_state)
        return control.termination_info(states, self._output())

    def was_cancelled(self) -> bool:
        start, elements = SLURM.start_of(self._handle.used[-1] if self._handle.used else None), self._elements
        if start is not None and start == self._own_start():
            shown = control.show(self._cluster.ask, start.element)
            return shown is not None and shown.was_cancelled(start.number)
        if start is not None and start.element not in elements:  # it was submitted by hand
            return self._is_cancelled(start.element)
        if elements and self._is_cancelled(elements[0]):  # without cgroups, a memory kill may be recorded so too
            return not control.termination_info((), self._output()).get("out_of_memory")
        return len(elements) > 1 and all(map(self._is_cancelled, elements[1:]))

    def _is_cancelled(self, element: str) -> bool:
        self._cluster.queue.listing()
        entry = self._cluster.listed(element)
        if entry is None:
            return self._cluster.accounting.was_cancelled(element)
        return entry.own_state == "CANCELLED" and not entry.name.endswith(control.RELEASED)

    def _output(self) -> str:
        """The last lines that Slurm wrote about the job, and with spares about each of its nodes."""
        job, handle, logs = self._jobs[0], self._handle, self._handle.log_folder
        own = script.output_file(logs, handle.task_name, job.array_id, handle.task_id, 0)
        slurms = script.output_file(logs, handle.task_name, job.array_id, handle.task_id - job.offset, job.offset)
        of_nodes = [path for name in filesystem.listing(logs) if (path := f"{logs}/{name}").startswith(f"{own}.")]
        return "\n".join(filesystem.tail(file, 30) for file in {own, slurms, *of_nodes})
