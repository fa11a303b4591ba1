"""This node's part in a generation: how it enters, what it passes between ranks and gang, and how it stops."""

import contextlib
import math
import os
import re
import signal
import time
from collections.abc import Callable

from sisyphus import global_settings as gs
from sisyphus.attempts import acceptance
from sisyphus.attempts.acceptance import Wish
from sisyphus.attempts.claims import ClaimedAttempt
from sisyphus.attempts.logs import banner, run_name
from sisyphus.attempts.policy import PAUSED, RESIZED, continues_run, is_kill, runs_of
from sisyphus.attempts.verdicts import newest_step
from sisyphus.backend import Allocation, interpreters
from sisyphus.base import descendants, filesystem
from sisyphus.base.descendants import Shutdown
from sisyphus.base.notices import note
from sisyphus.base.process import ProcessId, host_name
from sisyphus.base.units import port_range
from sisyphus.checkpoints import finding
from sisyphus.model.task_context import TaskContext
from sisyphus.provenance.task_sources import recipes_commit
from sisyphus.rendezvous.addresses import Network, interface_towards
from sisyphus.rendezvous.gang import Gang, SoloGang
from sisyphus.rendezvous.master import Rules
from sisyphus.rendezvous.registry_gang import RegistryGang
from sisyphus.store import faulty_hosts, gang_files, metrics_file
from sisyphus.store.gang_files import NodeEntry, RegistryFiles
from sisyphus.store.hints import notify_managers
from sisyphus.store.records import Cause, Outcome, Policy
from sisyphus.store.task_files import TaskFiles
from sisyphus.worker.failures import last_words
from sisyphus.worker.node import NodeProcesses
from sisyphus.worker.task_process import Assignment
from sisyphus.worker.watchdog import AwaitedCheckpoint, Watchdog

_HANDLER_PAUSE_S = 0.25  # a rank that is still starting may install its handler later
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


class TaskRun:
    """Passes warnings to the ranks, and results to the gang."""

    def __init__(self, node: NodeProcesses, gang: Gang, assignment: Assignment, claimed: ClaimedAttempt) -> None:
        policy, number = claimed.spec.policy, claimed.number
        self.node = node
        self._gang = gang
        self._files, self._context = assignment.files, assignment.context
        self._policy = policy
        self._shared = gang_files.GenerationFiles(self._context.board)
        self._warned_pids: set[int] = set()
        self._warn_again_at = math.inf
        self._is_warned = self._is_asked_to_save = False
        self._accept_by = math.inf
        self._next_checkpoint: AwaitedCheckpoint | None = None  # while the gang can grow
        self._pause_checkpoint: AwaitedCheckpoint | None = None
        if policy.pause_at is not None and policy.checkpoints is not None and self._context.node_rank == 0:
            self._pause_checkpoint = AwaitedCheckpoint(self._files.job_folder, policy.checkpoints, policy.pause_at)
        self._number = number
        self._watchdog: Watchdog | None = None
        rules = policy.recovery
        if rules is not None and self._context.node_rank == 0:
            with contextlib.suppress(OSError):
                filesystem.remove(self._files.progress_file(number))  # an earlier generation's
            if rules.hang_timeout is not None:
                self._watchdog = Watchdog(self._files, number, self._context, policy, rules.hang_timeout)

    def pause_s(self, now: float) -> float:
        look_at = min((one.look_at for one in (self._watchdog, self._pause_checkpoint) if one), default=math.inf)
        return min(self.node.pause_s, self._warn_again_at - now, look_at - now)

    def look(self, now: float) -> Outcome | None:
        """What there is to report."""
        outcome = self.node.advance(now)
        with contextlib.suppress(OSError):
            requests = () if self._gang.latest is None else self._gang.latest.requests
            if gang_files.WARNED in requests:  # a node that has joined has a later time limit of its own
                self.warn()
            elif requests:
                self._ask_to_save()
            if now >= self._warn_again_at:
                self._warn_ranks(now)
                if outcome is None and self._context.node_rank == 0:
                    self._limit_wait_for_acceptance(now)
            if outcome is None and self._should_grow_now(now):
                return RESIZED
            if outcome is None and self._has_overrun_its_pause(now):
                return PAUSED
            if self._watchdog is not None and (hang := self._watchdog.advance(now)) is not None:
                return outcome if outcome is not None and outcome.cause is not Cause.SUCCEEDED else hang
        return outcome

    def _limit_wait_for_acceptance(self, now: float) -> None:
        """Here and not in `sis stop`, which the user may have interrupted. Without a checkpoint, nothing is ended."""
        if acceptance.wish_of(self._files) is not Wish.WITHIN_GRACE:
            self._accept_by = math.inf
        elif now < self._accept_by:
            self._accept_by = min(self._accept_by, now + grace_s(self._policy))
        elif newest_step(self._files, self._policy) is None:
            acceptance.withdraw_wish(self._files, self._number)
        else:
            acceptance.make_wish(self._files, Wish.OVERDUE, "TERM")

    def _should_grow_now(self, now: float) -> bool:
        """A script that cannot save on request loses the least if it is stopped right after a save of its own."""
        if not self._gang.can_grow or self._is_warned or self._policy.checkpoints is None:
            self._next_checkpoint = None
            return False
        if self._next_checkpoint is None:
            newest = finding.newest_whole(self._files.job_folder, self._policy.checkpoints)
            least = 0 if newest is None else newest.step + 1
            self._next_checkpoint = AwaitedCheckpoint(self._files.job_folder, self._policy.checkpoints, least)
            note(self._files.log, "More nodes are ready. They join once the training has saved.")
        return self._next_checkpoint.newest(now) is not None and not self._is_finishing()

    def _has_overrun_its_pause(self, now: float) -> bool:
        """Only a sign of a later step shows that all metrics up to the pause are written."""
        saved = None if self._pause_checkpoint is None else self._pause_checkpoint.newest(now)
        if saved is None or self._is_finishing():
            return False
        logged = metrics_file.latest(metrics_file.file_of(self._files.job_folder))
        steps = [point.step for point in logged.values()] or [saved]
        return max(steps) > (self._policy.pause_at or 0)

    def _is_finishing(self) -> bool:
        progress = self._files.progress(self._number)
        return gang_files.DONE in self._shared.flags() or (progress is not None and progress.step == progress.total)

    def report(self, outcome: Outcome) -> None:
        # Scripts exit in many ways once they have saved. A true failure will show again in the next run.
        may_have_saved = self._is_asked_to_save and not outcome.hung and self._has_heard()
        if outcome.cause is Cause.SUCCEEDED:
            self._gang.report_success()
        elif outcome is PAUSED:
            self._gang.report_failure(outcome)
        elif self._policy.pause_at is not None and self._has_saved_for_its_pause():
            self._gang.report_failure(PAUSED._replace(detail=f"{PAUSED.detail} ({outcome.detail})", log=outcome.log))
        elif may_have_saved and self._is_warned:
            detail = f"it stopped after the warning of its time limit ({outcome.detail})"
            self._gang.report_failure(Outcome(Cause.INTERRUPTED, detail, outcome.log, planned=True))
        elif may_have_saved and not outcome.resizing:
            self._gang.report_failure(RESIZED._replace(detail=f"{RESIZED.detail} ({outcome.detail})", log=outcome.log))
        elif self.node.lacks_step and self._gang.has_lost_nodes:
            # With enable_stepmgr, steps are managed on the batch host. So a restart here would fail too.
            detail = f"Slurm starts no more steps in this job, which has lost a node ({outcome.detail})"
            self._gang.give_up(Outcome(Cause.INTERRUPTED, detail, outcome.log))
        else:
            outcome = self._blamed(outcome)
            self._gang.report_failure(outcome, is_unfit=outcome.faulty_host is not None)

    def announce_stop(self, end: Outcome) -> None:
        with contextlib.suppress(OSError):
            filesystem.touch(self._context.stop_flag)
            if end.cause is not Cause.SUCCEEDED and self.node.user_pids():
                self._shared.raise_flag(gang_files.ALERTED)

    def warn(self) -> None:
        if self._is_warned:
            return
        with contextlib.suppress(OSError):  # then it is tried again
            self._shared.raise_flag(gang_files.WARNED)
            self._ask_to_save()
            self._is_warned = True
            if self._context.node_rank == 0:
                reason = "The user has stopped it" if self._files.is_stopped() else "The time limit is near"
                note(self._files.log, f"{reason}. The task is asked to save and stop.")

    def _ask_to_save(self) -> None:
        if not self._is_asked_to_save:
            filesystem.touch(self._context.stop_flag)
            self._is_asked_to_save, self._warn_again_at = True, 0

    def _has_saved_for_its_pause(self) -> bool:
        is_pausing = gang_files.PAUSING in self._shared.flags()
        return is_pausing and (newest_step(self._files, self._policy) or 0) >= (self._policy.pause_at or 0)

    def _has_heard(self) -> bool:
        return bool(self._warned_pids) or gang_files.ALERTED in self._shared.flags()

    def _warn_ranks(self, now: float) -> None:
        """Only those that have a handler, because USR1 kills all others."""
        self._warn_again_at = now + _HANDLER_PAUSE_S
        for pid in self.node.user_pids() - self._warned_pids:
            if handlers := descendants.handlers_of(signal.SIGUSR1, pid):
                self._shared.raise_flag(gang_files.ALERTED)
                descendants.send(handlers, signal.SIGUSR1)
                self._warned_pids.add(pid)

    def _blamed(self, outcome: Outcome) -> Outcome:
        rules = self._policy.recovery
        if rules is None or outcome.log is None or outcome.cause is not Cause.FAILED:
            return outcome
        log = f"{self._files.job_folder}/{outcome.log}"
        # Without the banner and the command, where a rule's own words may stand.
        text = "\n".join(last_words(log).splitlines()[2:]) if rules.node_faults else ""
        rule = next((rule for rule in rules.node_faults if re.search(rule, text)), None)
        if rule is None:
            return outcome
        host = self._context.node_names[self._context.node_rank]
        with contextlib.suppress(OSError):
            faulty_hosts.blame(host, rules.avoid_for, log)
        return outcome._replace(detail=f"{outcome.detail}, which the rule {rule!r} blames on {host}", faulty_host=host)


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
