"""Carries out the scheduler's actions. Users' hooks run here, and their results go back as events."""

import functools
import logging
import os
import time
from collections.abc import Callable, Iterable

from sisyphus import global_settings as gs
from sisyphus.attempts.intents import announce
from sisyphus.attempts.observer import Observer
from sisyphus.attempts.policy import WITH_ENGINE
from sisyphus.backend.adapter import backend_of
from sisyphus.base import filesystem, notices
from sisyphus.base.errors import UserError, describe_exception, is_denial
from sisyphus.engine import EngineBase, route
from sisyphus.graph import OutputPath, OutputReport, OutputTarget, SISGraph, added_targets, paths_completed_by, reach
from sisyphus.job import Job
from sisyphus.job_path import creators_of
from sisyphus.loader import loading
from sisyphus.manager import events as e
from sisyphus.manager.agenda import NOTHING, Agenda, Prefetched
from sisyphus.manager.growth import Growth
from sisyphus.manager.links import Links
from sisyphus.manager.needs import Needs
from sisyphus.manager.outbox import Held, Outbox
from sisyphus.manager.scheduler import FAILED
from sisyphus.model import job_progress
from sisyphus.model.job_progress import tasks_of
from sisyphus.store import removals
from sisyphus.store.job_folder import HOLD, folder_of
from sisyphus.task import job_of, typed_rqmt


def call_hook(subject: str, hook: Callable[[], object]) -> bool:
    try:
        hook()
    except Exception as error:
        logging.error("%s failed:\n%s", subject, describe_exception(error))
        return False
    except SystemExit as end:
        if end.code:
            raise
        logging.error("%s called sys.exit(). To leave a function early, use return.", subject)
        return False
    return True


class Targets:
    """Takes up the graph's targets as they are registered, and does what is due when one is reached."""

    def __init__(self, graph: SISGraph, agenda: Agenda, needs: Needs, links: Links) -> None:
        self.taken: list[OutputTarget] = []  # the scheduler knows each by its index
        self.failed_hooks = 0
        self._graph, self._agenda, self._needs, self._links = graph, agenda, needs, links
        self._seen = 0

    @property
    def has_new(self) -> bool:
        return self._seen < len(added_targets(self._graph))

    def take_up_new(self) -> None:
        while self.has_new:
            target = added_targets(self._graph)[self._seen]
            self._seen += 1
            if target not in self._graph.targets:
                continue
            if isinstance(target, OutputPath):
                self._links.add_output(target)
            elif isinstance(target, OutputReport):
                self._links.report_due(target)
            paths = target.required_full_list
            self.taken.append(target)
            self._needs.hold(target, paths)
            self._links.add_jobs(path.creator for path in paths if path.creator is not None)
            self._agenda.tell(e.TargetAdded(len(self.taken) - 1, self._needs.of(paths, None)))
            self._agenda.tell_available(self._needs.check_new())

    def reach(self, index: int) -> None:
        target = self.taken[index]
        if isinstance(target, OutputPath):
            self._links.output_reached(target)
        elif isinstance(target, OutputReport):
            self._links.report_due(target)
        else:
            self.failed_hooks += not call_hook(f"The {target.name}", lambda: reach(target))
            self.advance_configs()
        self._needs.release_later(target)
        self._agenda.tell_available(self._needs.check(paths_completed_by(target)))

    def advance_configs(self) -> None:
        configs = loading.async_configs
        if configs is not None and configs.unfinished:
            self.failed_hooks += not call_hook("An async config", configs.advance)


class Tasks:
    """All of the driver's dealings with the engine: it submits task ids, and finds out what has become of them."""

    def __init__(self, engine: EngineBase, agenda: Agenda) -> None:
        self.engine = engine
        self.agenda = agenda
        self.outbox = Outbox()
        self.growth = Growth(engine)
        self.awaits_remote_workers = False  # since the last poll
        self.in_flight: dict[str, tuple[str, int]] = {}  # by task name: the job and step that an engine may have
        self.may_submit: Callable[[Job, bool], bool] = lambda job, again: True
        self._observer = Observer(engine)
        self._denied_since: dict[str, float] = {}  # by task name
        self._engine_started = False

    def start_engine(self) -> None:
        if not self._engine_started:
            self._engine_started = True
            self.engine.start_engine()

    def stop_engine(self) -> None:
        if self._engine_started:
            self._engine_started = False
            self.engine.stop_engine()

    def observe(self, job_id: str, step: int, task_ids: Iterable[int], prefetched: Prefetched = NOTHING) -> None:
        task = self.agenda.task(job_id, step)
        name = task.task_name()
        self.start_engine()
        task_ids = [task_id for task_id in task_ids if (name, task_id) not in self.outbox.waiting]
        try:
            statuses = self._observer.statuses(task, task_ids, prefetched.histories)
        except (UserError, NotImplementedError):
            raise
        except Exception as error:
            steps = self.agenda.scheduler.jobs[job_id].steps
            if steps is None or not steps.active or self._stays_denied(name, error):
                raise
            # No answer, from the engine or from the file server, is not a failure of the task.
            if notices.is_new(f"state {error!r}"):
                logging.warning("The state of %s is unknown for now:\n%s", name, describe_exception(error))
            self.in_flight[name] = (job_id, step)
            return
        self._denied_since.pop(name, None)
        self.growth.follow(task, statuses)
        if any(status.state in WITH_ENGINE for status in statuses.values()):
            self.in_flight[name] = (job_id, step)
        self.agenda.tell(e.Observed(job_id, step, statuses))

    def _stays_denied(self, name: str, error: Exception) -> bool:
        """In a folder that we may not write, the owner's worker may be about to write what we could not."""
        now = time.monotonic()
        return is_denial(error) and now - self._denied_since.setdefault(name, now) > gs.HEARTBEAT_TIMEOUT

    def submit(self, action: e.Submit, job: Job) -> None:
        task = self.agenda.task(action.job, action.step)
        if job_progress.is_held(job) or not self.may_submit(job, bool(action.why)):
            self.agenda.tell(e.HoldChanged(action.job, held=True))
        else:
            if action.why:
                logging.warning("Submitting task %s of %s again: %s.", task.name(), job, action.why.rstrip("."))
            for batch in announce(self.engine, task, action.task_ids, set_up=not job._sis_is_set_up):
                self.outbox.add(batch)
        self.observe(action.job, action.step, action.task_ids)

    def send(self, more_to_come: bool) -> bool:
        """Whether an engine took anything."""
        sent = list(self.outbox.send(more_to_come))
        for task, task_ids, error in sent:
            job_id = job_of(task)._sis_id()
            if isinstance(error, Held):
                self.agenda.tell(e.HoldChanged(job_id, held=True))
            if error is not None and not isinstance(error, Held):
                self.agenda.give_up(job_id, error)
            elif task in (tasks := job_of(task)._sis_task_cache or []):
                self._observer.submitted.update((task.task_name(), task_id) for task_id in task_ids)
                backend = backend_of(route(self.engine, typed_rqmt(task))[1])
                self.awaits_remote_workers |= not backend.queues_in_manager
                self.agenda.guarded(job_id, functools.partial(self.observe, job_id, tasks.index(task), task_ids))
        return bool(sent)


class Driver:
    """Takes each job from its inputs to its `finished` marker, and passes the other actions on."""

    def __init__(self, graph: SISGraph, engine: EngineBase) -> None:
        self.needs = Needs(graph)
        self.links = Links()
        self.agenda = Agenda(self.needs.jobs)
        self.scheduler = self.agenda.scheduler
        self.targets = Targets(graph, self.agenda, self.needs, self.links)
        self.tasks = Tasks(engine, self.agenda)
        self.settling: dict[Job, float] = {}  # finished, but this host cannot open their outputs yet
        self.has_finished_jobs = False  # as opposed to finding them finished
        self.on_announce: Callable[[e.Announce], None] = lambda _: None
        self._known_inputs: dict[str, int] = {}

    @property
    def busy(self) -> bool:
        return bool(self.agenda) or self.targets.has_new

    def work(self, budget_s: float = float("inf")) -> None:
        deadline = time.monotonic() + budget_s
        while self.busy and time.monotonic() < deadline:
            self.targets.take_up_new()
            if self.agenda:
                self._perform(*self.agenda.pop())

    def send(self) -> bool:
        return self.tasks.send(more_to_come=self.busy)

    def _perform(self, action: e.Action, prefetched: Prefetched) -> None:
        if isinstance(action, e.ReachTarget):
            self.targets.reach(action.target)
        elif isinstance(action, e.Announce):
            self.on_announce(action)
        elif not ((facts := self.scheduler.jobs[action.job]).broken or facts.finished):
            job = self.agenda.job(action.job)
            self.agenda.guarded(action.job, lambda: self._perform_on_job(action, job, prefetched))

    def _perform_on_job(self, action: e.Action, job: Job, prefetched: Prefetched) -> None:
        match action:
            case e.SetUp() | e.MarkFinished() if folder_of(job).is_finished():
                self._finished(job)  # by another manager
            case e.Inspect():
                self._inspect(job, prefetched)
            case e.Prepare():
                self._prepare(job, prefetched)
            case e.SetUp(job_id):
                job._sis_setup_directory()
                self.agenda.tell(e.WasSetUp(job_id))
            case e.ListTasks(job_id):
                tasks = tasks_of(job)
                for task in tasks:
                    task.rqmt()  # a malformed one should not wait for the tasks before it
                self.agenda.tell(e.TasksListed(job_id, [len(task.task_ids()) for task in tasks]))
            case e.Observe(job_id, step):
                self.tasks.observe(job_id, step, self.agenda.task(job_id, step).task_ids(), prefetched)
            case e.Submit(job_id) if not job._sis_setup():
                self.start_over(job_id, folder_is_gone=True)
            case e.Submit():
                self.tasks.submit(action, job)
                self.send()
            case e.MarkFinished():
                self._mark_finished(job)

    def _inspect(self, job: Job, prefetched: Prefetched) -> None:
        if folder_of(job).is_finished(prefetched.listed):
            self._finished(job)
        else:
            job._sis_is_finished = False
            self._wait_for(job, self._needs_of(job))

    def _needs_of(self, job: Job) -> list[e.Need]:
        self._known_inputs[job._sis_id()] = len(job._sis_inputs)
        self.needs.hold(job, job._sis_inputs)
        return self.needs.of(sorted(job._sis_inputs), job)

    def _wait_for(self, job: Job, needs: list[e.Need]) -> None:
        self.agenda.tell(e.NeedsFound(job._sis_id(), needs))
        self.agenda.tell_available(self.needs.check_new())

    def _prepare(self, job: Job, prefetched: Prefetched) -> None:
        job_id, folder = job._sis_id(), folder_of(job)
        listed = folder.names() if prefetched.listed is None else prefetched.listed
        if folder.is_finished(listed):  # by another manager
            self._finished(job)
            return
        if not prefetched.inputs_are_there:
            job_progress.check_inputs_still_finished(job)
        if len(job._sis_inputs) == self._known_inputs[job_id]:
            unwritten = (
                [] if folder.was_submitted(listed) else self.needs.unwritten_inputs(job, prefetched.inputs_are_there)
            )
            if unwritten and not all(self.scheduler.is_satisfied(need.key) for need in unwritten):
                self._wait_for(job, unwritten)
                return
            job._sis_update_inputs()
        if len(job._sis_inputs) != self._known_inputs[job_id]:
            self.links.add_jobs(creators_of(job))
            self._wait_for(job, self._needs_of(job))
        else:
            self.agenda.tell(e.Ready(job_id, has_folder=bool(listed), held=job._sis_hold_job or HOLD in listed))

    def look_at_settling(self) -> None:
        for job in list(self.settling):
            self._perform(e.MarkFinished(job._sis_id()), NOTHING)
            if self.scheduler.jobs[job._sis_id()].broken:
                self.settling.pop(job, None)

    def _mark_finished(self, job: Job) -> None:
        folder = folder_of(job)
        if folder.outputs_are_stale():  # update() or a callback would take a variable for unset
            deadline = self.settling.setdefault(job, time.monotonic() + gs.WAIT_PERIOD_FOR_INPUTS_AVAILABLE)
            if time.monotonic() < deadline:
                return
        try:
            is_first = folder.mark_finished()
            if is_first and gs.TEAM_SHARE_DIR:
                filesystem.point_link(os.path.join(gs.TEAM_SHARE_DIR, job._sis_id()), folder.path)
        except OSError as error:  # its tasks' markers say that it is finished all the same
            logging.warning("%s is finished, but %s cannot be written: %s.", job, error.filename, error.strerror)
            is_first = False
        self._finished(job)
        if is_first:
            self.has_finished_jobs = True
            removals.withdraw_inputs(folder.path)
            call_hook(f"on_job_finished for {job}", lambda: gs.on_job_finished(job))

    def _finished(self, job: Job) -> None:
        job._sis_is_finished = True
        self.settling.pop(job, None)
        self._known_inputs.pop(job._sis_id(), None)
        self.needs.release(job)
        self.agenda.tell(e.Finished(job._sis_id()))
        self.agenda.tell_available(self.needs.check_outputs_of(job._sis_id()))

    def clear(self, job_ids: list[str]) -> None:
        from sisyphus.manager.removal import clear

        jobs = [self.agenda.job(job_id) for job_id in job_ids]
        gone, kept, failed = clear(jobs)
        for job in jobs:
            folder = folder_of(job).path
            if aside := gone.get(folder):
                logging.warning("Cleared %s. Its old folder is now %s.", job, os.path.relpath(aside))
                self.start_over(job._sis_id())
            else:
                notices.warn(f"uncleared {folder}", f"{job} is not cleared: {(kept | failed)[folder]}.", "")

    def start_over(self, job_id: str, folder_is_gone: bool = False) -> None:
        job = self.agenda.job(job_id)
        if folder_is_gone:
            logging.info("The folder of %s is gone, so it starts over.", job)
        job._sis_is_set_up, job._sis_task_cache = False, None
        self.agenda.tell(e.Cleared(job_id))

    def has_still_failed(self, job_id: str) -> bool:
        """Looks again first: a question may have stood for hours, while someone else restarted the job."""
        facts = self.scheduler.jobs[job_id]
        if (steps := facts.steps) is not None:
            self.agenda.guarded(job_id, lambda: self.tasks.observe(job_id, steps.current, list(steps.statuses)))
        if steps is not None and steps.active:
            logging.warning("%s is not cleared, because a task of it is queued or running.", self.agenda.job(job_id))
            return False
        return steps is not None and not facts.broken and any(steps.counts[state] for state in FAILED)
