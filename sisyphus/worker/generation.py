"""This node's part in a generation: how it enters, and how it stops."""

import os
import signal
import time
from collections.abc import Callable

from sisyphus import global_settings as gs
from sisyphus.attempts.claims import ClaimedAttempt
from sisyphus.attempts.logs import banner, run_name
from sisyphus.attempts.policy import continues_run, is_kill, runs_of
from sisyphus.backend import Allocation, interpreters
from sisyphus.base import descendants
from sisyphus.base.descendants import Shutdown
from sisyphus.base.notices import note
from sisyphus.base.process import ProcessId, host_name
from sisyphus.base.units import port_range
from sisyphus.model.task_context import TaskContext
from sisyphus.provenance.task_sources import recipes_commit
from sisyphus.rendezvous.addresses import Network, interface_towards
from sisyphus.rendezvous.gang import Gang, SoloGang
from sisyphus.rendezvous.master import Rules
from sisyphus.rendezvous.registry_gang import RegistryGang
from sisyphus.store.gang_files import NodeEntry, RegistryFiles
from sisyphus.store.hints import notify_managers
from sisyphus.store.records import Cause, Outcome, Policy
from sisyphus.store.task_files import TaskFiles
from sisyphus.worker.node import NodeProcesses
from sisyphus.worker.task_process import Assignment

_STACK_DUMP_S = 5
_LAUNCHER_EXIT_S = 3
_LAST_GRACE_S = 1


def open_log(files: TaskFiles, allocation: Allocation, claimed: ClaimedAttempt) -> None:
    if not claimed.is_owner:
        return
    history = claimed.history
    if history.error:
        files.set_failed_try_aside(history.failed_tries)
    facts = [f"task {files.task_name}.{files.task_id}"]
    if allocation.hosts:  # a scheduler's, where a call of git costs nothing beside the wait in its queue
        facts.append(f"job {allocation.id} on {' '.join(allocation.hosts)}")
        facts.append(f"recipes at {recipes_commit(files.job_folder) or 'no git commit'}")
    banner(files.log, run_name(claimed.number), ", ".join(facts))
    notify_managers(files, but=claimed.local_manager)


def join_gang(files: TaskFiles, allocation: Allocation, claimed: ClaimedAttempt, keeps_standbys: bool) -> Gang:
    claim, name = claimed.claim, allocation.node_name or host_name()
    if not claim.has_registry:
        return SoloGang(name)
    network = Network(port_range(gs.MASTER_PORT_RANGE))
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    entry = NodeEntry(
        os.urandom(8).hex(),
        ProcessId.own(),
        network.addresses,
        gpus,
        name=name,
        request=claimed.request,
        time=time.time(),
        is_warming=keeps_standbys,
    )
    rules = Rules(
        claim.sizes or [claim.nodes], claim.workers, gs.HEARTBEAT_TIMEOUT, gs.RENDEZVOUS_TIMEOUT, allocation.hosts
    )
    return RegistryGang(RegistryFiles(files, claimed.number), entry, rules, network)


def announce(
    files: TaskFiles, allocation: Allocation, claimed: ClaimedAttempt, gang: Gang
) -> tuple[Assignment, str, str]:
    """Opens the latest generation's log. Returns the task's assignment, its log, and the name of this run."""
    generation = gang.latest
    assert generation is not None and generation.node_rank is not None
    roster, node_rank = generation.roster, generation.node_rank
    earlier = [attempt for attempt in claimed.history.attempts if attempt.number < claimed.number]
    log, name = files.log, run_name(claimed.number, generation.restarts)
    if claimed.claim.has_registry:
        log = files.node_log(node_rank)
        banner(log, name, f"node {node_rank} of {len(roster.hosts)}")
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
        cpus=claimed.spec.resources.get("cpu", 1),
        gpus=claimed.spec.resources.get("gpu") or 0,
        end_time=allocation.end_time,
        stop_flag=files.stop_flag(claimed.number, generation.number, node_rank),
        progress_file=files.progress_file(claimed.number),
        board=files.registry_folder(claimed.number, generation.number),
        continues_run=generation.restarts > 0 or continues_run(claimed.history._replace(attempts=earlier)),
        node_names=roster.names,
        meeting=f"{roster.ids[0]}.{generation.number}",
        exclusive_cpus=allocation.cpus if claimed.spec.resources.get("exclusive") is True else None,
        sizes=claimed.claim.sizes,
        sizes_file=files.sizes_file,
        pause_at=claimed.spec.policy.pause_at,
        interface=interface_towards(roster.master_addr),
        python=interpreters.named_in(claimed.spec.resources),
        import_logs=files.import_logs(claimed.number),
    )
    intent = claimed.history.last_intent
    elsewhere = intent is None or intent.submitter.host != host_name()
    has_ranks = claimed.spec.policy.checkpoints is not None  # then it is they that run under another Python
    python = None if has_ranks else context.python
    return Assignment(files, claimed.spec.resources, context, elsewhere, python), log, name


def grace_s(policy: Policy) -> float:
    own = None if policy.recovery is None else policy.recovery.grace
    return gs.STOP_GRACE_PERIOD if own is None else own


class GracefulStop:
    """Ends the ranks first: what they have started must outlast their saving."""

    def __init__(
        self, node: NodeProcesses, end: Outcome, policy: Policy, term_after_s: float, remaining: Callable[[], set[int]]
    ) -> None:
        self._node = node
        self._remaining = remaining
        self._rest: Shutdown | None = None
        has_ranks = bool(node.user_pids())
        self._grace_s = grace_s(policy)
        if end.hung:
            self._grace_s, term_after_s = 0, _STACK_DUMP_S
            dumpers = (descendants.handlers_of(signal.SIGABRT, pid) or {pid} for pid in node.user_pids())
            descendants.abort_with_stacks(set().union(*dumpers))
        elif policy.recovery is not None and (end.cause in (Cause.FAILED, Cause.LOST) or is_kill(end)):
            self._grace_s = 0  # without their peer they can save nothing, and the restart waits for them
        self._ranks = Shutdown(node.user_pids, self._grace_s, term_after_s)
        self._deadline = time.monotonic() + term_after_s + self._grace_s
        self._term_after_s = 0 if has_ranks else term_after_s
        if node.has_launcher and end.cause is Cause.SUCCEEDED:
            self._term_after_s = _LAUNCHER_EXIT_S
        # After a success nobody is saving, and after a loss srun would wait for the lost node.
        self._spares_steps = end.cause not in (Cause.SUCCEEDED, Cause.LOST)
        node.is_stopping = True

    def advance(self) -> bool:
        """True once no process is left."""
        now = time.monotonic()
        self._node.advance(now)
        if self._rest is None:
            if not self._ranks.advance() or (self._node.is_finishing and now < self._deadline):
                return False
            if not self._node.finish_chores(now):
                return False
            self._node.let_go()
            if self._spares_steps and self._node.holds_step and now < self._deadline:
                return False
            left_s = max(self._deadline - now - self._term_after_s, min(self._grace_s, _LAST_GRACE_S))
            if self._node.has_launcher:  # it may wait for ranks on other nodes, which their own supervisors see to
                left_s = min(left_s, _LAST_GRACE_S)
            self._rest = Shutdown(self._remaining, left_s, self._term_after_s)
        return self._rest.advance()
