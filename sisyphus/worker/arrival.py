"""How a worker enters an attempt and each of its generations: logs, the gang, and what its task is told."""

import os

from sisyphus import global_settings as gs
from sisyphus.attempts.claims import Ticket
from sisyphus.attempts.logs import banner, note, run_name
from sisyphus.attempts.policy import continues_run, runs_of
from sisyphus.base.process import ProcessId, host_name
from sisyphus.engine import Allocation
from sisyphus.model.task_context import TaskContext
from sisyphus.provenance.code_version import recipes_commit
from sisyphus.rendezvous.addresses import port_range
from sisyphus.rendezvous.gang import Gang, Generation, SoloGang
from sisyphus.rendezvous.master import Rules
from sisyphus.rendezvous.network import Network
from sisyphus.rendezvous.registry_gang import RegistryGang
from sisyphus.store.inbox import notify_managers
from sisyphus.store.registry_files import NodeEntry, RegistryFiles
from sisyphus.store.task_files import TaskFiles
from sisyphus.worker.task_process import Assignment


class Arrival:
    def __init__(self, files: TaskFiles, allocation: Allocation, ticket: Ticket) -> None:
        self._files = files
        self._allocation = allocation
        self._ticket = ticket

    def open_log(self) -> None:
        if not self._ticket.is_owner:
            return
        history = self._ticket.history
        if history.error:
            self._files.set_failed_try_aside(history.failed_tries)
        facts = [f"task {self._files.task_name}.{self._files.task_id}"]
        if self._allocation.hosts:  # a scheduler's, where a call of git costs nothing beside the wait in its queue
            facts.append(f"job {self._allocation.id} on {' '.join(self._allocation.hosts)}")
            facts.append(f"recipes at {recipes_commit(self._files.job_folder) or 'no git commit'}")
        banner(self._files.log, run_name(self._ticket.number), ", ".join(facts))
        notify_managers(self._files)

    def join_gang(self) -> Gang:
        claim, name = self._ticket.claim, self._allocation.node_name or host_name()
        if claim.workers == 1:
            return SoloGang(name)
        network = Network(port_range(gs.MASTER_PORT_RANGE))
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        entry = NodeEntry(os.urandom(8).hex(), ProcessId.own(), network.addresses, gpus, name=name)
        rules = Rules(claim.nodes, claim.workers, gs.HEARTBEAT_TIMEOUT, gs.RENDEZVOUS_TIMEOUT, self._allocation.hosts)
        return RegistryGang(RegistryFiles(self._files, self._ticket.number), entry, rules, network)

    def announce(self, generation: Generation, node_rank: int) -> tuple[Assignment, str, str]:
        """Returns the task's assignment, its log, and the name of this run."""
        files, ticket, roster = self._files, self._ticket, generation.roster
        earlier = [attempt for attempt in ticket.history.attempts if attempt.number < ticket.number]
        log, name = files.log, run_name(ticket.number, generation.restarts)
        if ticket.claim.workers > 1:
            log = files.node_log(node_rank)
            banner(log, name, f"node {node_rank} of {ticket.claim.nodes}")
            if node_rank == 0:
                meeting = f"{', '.join(roster.hosts)} meet at {roster.master_addr}:{roster.master_port}"
                note(files.log, f"The nodes {meeting}. Each has a log of its own.")
        context = TaskContext(
            task_id=files.task_id,
            hosts=list(roster.hosts),
            node_rank=node_rank,
            master_addr=roster.master_addr,
            master_port=roster.master_port,
            generation=generation.restarts,
            restart_count=sum(len(runs_of(attempt)) for attempt in earlier) + generation.restarts,
            cpus=ticket.terms.rqmt.get("cpu", 1),
            gpus=ticket.terms.rqmt.get("gpu") or 0,
            end_time=self._allocation.end_time,
            stop_flag=files.stop_flag(ticket.number, generation.number, node_rank),
            progress_file=files.progress_file(ticket.number),
            board=files.registry_folder(ticket.number, generation.number),
            continues_run=generation.restarts > 0 or continues_run(ticket.history._replace(attempts=earlier)),
            node_names=roster.names,
            meeting=f"{roster.ids[0]}.{generation.number}",
            exclusive_cpus=self._allocation.cpus if ticket.terms.rqmt.get("exclusive") is True else None,
        )
        intent = ticket.history.last_intent
        elsewhere = intent is None or intent.submitter.host != host_name()
        return Assignment(files, ticket.terms.rqmt, context, elsewhere), log, name
