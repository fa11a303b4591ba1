"""Carries out the scheduler's actions. Users' hooks run here, and their results go back as events."""

import functools
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus.base import notices
from sisyphus.base.errors import UserError, describe_exception, is_denial
from sisyphus.engine import EngineBase
from sisyphus.graph import OutputPath, OutputReport, OutputTarget, SISGraph, added_targets, paths_completed_by, reach
from sisyphus.job import Job
from sisyphus.loader import loading
from sisyphus.manager import events as e
from sisyphus.manager import submitter
from sisyphus.manager.holds import Holds
from sisyphus.manager.links import Links
from sisyphus.manager.needs import Needs, state_after
from sisyphus.manager.observer import Observer
from sisyphus.manager.outbox import Held, Outbox
from sisyphus.manager.read_ahead import NOTHING, Look, ReadAhead
from sisyphus.manager.scheduler import WITH_ENGINE, Scheduler
from sisyphus.model import job_progress
from sisyphus.model.job_parts import creators_of, folder_of
from sisyphus.model.job_progress import tasks_of
from sisyphus.store import filesystem, removals
from sisyphus.store.job_folder import HOLD
from sisyphus.task import Task, job_of, typed_rqmt


class Driver:
    def __init__(self, graph: SISGraph, engine: EngineBase) -> None:
        self.scheduler = Scheduler()
        self.needs = Needs()
        self.holds = Holds(graph)
        self.links = Links()
        self.engine = engine
        self.targets: list[OutputTarget] = []
        self.failed_hooks = 0
        self.outbox = Outbox()
        self.settling: dict[Job, float] = {}  # finished, but this host cannot open their outputs yet
        self.awaits_remote_workers = False  # since the last poll
        self.in_flight: dict[str, tuple[str, int]] = {}  # by task name: the job and step that an engine may have
        self.on_announce: Callable[[e.Announce], None] = lambda _: None
        self.may_submit: Callable[[Job, bool], bool] = lambda job, again: True
        self._graph = graph
        self._observer = Observer(engine)
        self._read_ahead = ReadAhead(self.needs.jobs)
        self._actions: deque[e.Action] = deque()
        self._submissions: deque[e.Action] = deque()
        self._due: set[tuple[str, int, int]] = set()  # the job, step and id of each of those
        self._set_ups: deque[e.Action] = deque()
        self._known_inputs: dict[str, int] = {}
        self._denied_since: dict[str, float] = {}  # by task name
        self._seen_targets = 0
        self._engine_started = False

    def job(self, job_id: str) -> Job:
        return self.needs.jobs[job_id]

    def task(self, job_id: str, step: int) -> Task:
        return tasks_of(self.job(job_id))[step]

    def tell(self, event: e.Event) -> None:
        for action in self.scheduler.handle(event):
            # Looking comes first, so that all running tasks are adopted before a new one takes their slots.
            # Setting up comes last, so that the first new job runs while the others are still being written.
            if isinstance(action, e.Submit):
                self._queue_submission(action)
            else:
                (self._set_ups if isinstance(action, e.SetUp) else self._actions).append(action)

    def _queue_submission(self, action: e.Submit) -> None:
        """A worker's note and a poll may both find that an id is due, but the user is told or asked only once."""
        if new := [n for n in action.task_ids if (action.job, action.step, n) not in self._due]:
            self._due.update((action.job, action.step, n) for n in new)
            self._submissions.append(action._replace(task_ids=new))

    @property
    def busy(self) -> bool:
        has_actions = bool(self._actions or self._submissions or self._set_ups)
        return has_actions or self._seen_targets < len(added_targets(self._graph))

    def work(self, budget_s: float = float("inf")) -> None:
        deadline = time.monotonic() + budget_s
        while self.busy and time.monotonic() < deadline:
            self._take_up_new_targets()
            if self._actions:
                look = self._read_ahead.for_first_of(self._actions, is_starting=not self.scheduler.started)
                self._perform(self._actions.popleft(), look)
            elif queue := self._submissions or self._set_ups:
                self._perform(queue.popleft(), NOTHING)

    def start_engine(self) -> None:
        if not self._engine_started:
            self._engine_started = True
            self.engine.start_engine()

    def stop_engine(self) -> None:
        if self._engine_started:
            self._engine_started = False
            self.engine.stop_engine()

    def _take_up_new_targets(self) -> None:
        additions = added_targets(self._graph)
        while self._seen_targets < len(additions):
            target = additions[self._seen_targets]
            self._seen_targets += 1
            if target not in self._graph.targets:
                continue
            if isinstance(target, OutputPath):
                self.links.add_output(target)
            elif isinstance(target, OutputReport):
                self.links.report_due(target)
            self.targets.append(target)
            self.holds.take(target, target.required_full_list)
            self.links.add_jobs(path.creator for path in target.required_full_list if path.creator is not None)
            self.tell(e.TargetAdded(len(self.targets) - 1, self.needs.of(target.required_full_list, None)))
            self.tell_available(self.needs.check_new())

    def tell_available(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self.tell(e.Available(key))

    def _perform(self, action: e.Action, look: Look) -> None:
        if isinstance(action, e.Submit):
            self._due.difference_update((action.job, action.step, n) for n in action.task_ids)
        if isinstance(action, e.Reach):
            self._reach(self.targets[action.target])
        elif isinstance(action, e.Announce):
            self.on_announce(action)
        elif not (job := self.scheduler.jobs[action.job]).broken and job.state != s.STATE_FINISHED:
            self.guarded(action.job, lambda: self._perform_on_job(action, self.job(action.job), look))

    def guarded(self, job_id: str, step: Callable[[], None]) -> None:
        """A mistake in one job's code, or trouble with its folder, stops only what depends on that job."""
        try:
            step()
        except Exception as error:
            self._give_up(job_id, error)

    def _give_up(self, job_id: str, error: BaseException) -> None:
        self.settling.pop(self.job(job_id), None)
        self.tell(e.Broken(job_id, describe_exception(error), state_after(error)))

    def _perform_on_job(self, action: e.Action, job: Job, look: Look) -> None:
        match action:
            case e.SetUp() | e.MarkFinished() if folder_of(job).is_finished():
                self._finished(job)  # by another manager
            case e.Inspect():
                self._inspect(job, look)
            case e.Prepare():
                self._prepare(job, look)
            case e.SetUp(job_id):
                job._sis_setup_directory()
                self.tell(e.WasSetUp(job_id))
            case e.ListTasks(job_id):
                tasks = tasks_of(job)
                for task in tasks:
                    task.rqmt()  # a malformed one should not wait for the tasks before it
                self.tell(e.TasksListed(job_id, [len(task.task_ids()) for task in tasks]))
            case e.Observe(job_id, step):
                self.observe(job_id, step, self.task(job_id, step).task_ids(), look)
            case e.Submit(job_id) if not job._sis_setup():
                self.start_over(job_id, folder_is_gone=True)
            case e.Submit():
                self._submit(action, job)
            case e.MarkFinished():
                self._mark_finished(job)

    def _inspect(self, job: Job, look: Look) -> None:
        if folder_of(job).is_finished(look.listed):
            self._finished(job)
        else:
            job._sis_is_finished = False
            self._wait_for(job, self._needs_of(job))

    def _needs_of(self, job: Job) -> list[e.Need]:
        self._known_inputs[job._sis_id()] = len(job._sis_inputs)
        self.holds.take(job, job._sis_inputs)
        return self.needs.of(sorted(job._sis_inputs), job)

    def _wait_for(self, job: Job, needs: list[e.Need]) -> None:
        self.tell(e.NeedsFound(job._sis_id(), needs))
        self.tell_available(self.needs.check_new())

    def _prepare(self, job: Job, look: Look) -> None:
        job_id, folder = job._sis_id(), folder_of(job)
        listed = folder.names() if look.listed is None else look.listed
        if folder.is_finished(listed):  # by another manager
            self._finished(job)
            return
        if not look.inputs_are_there:
            job_progress.check_inputs_still_finished(job)
        if len(job._sis_inputs) == self._known_inputs[job_id]:
            unwritten = [] if folder.was_submitted(listed) else self.needs.unwritten_inputs(job, look.inputs_are_there)
            if unwritten and not all(self.scheduler.is_satisfied(need.key) for need in unwritten):
                self._wait_for(job, unwritten)
                return
            job._sis_update_inputs()
        if len(job._sis_inputs) != self._known_inputs[job_id]:
            self.links.add_jobs(creators_of(job))
            self._wait_for(job, self._needs_of(job))
        else:
            self.tell(e.Ready(job_id, has_folder=bool(listed), held=job._sis_hold_job or HOLD in listed))

    def observe(self, job_id: str, step: int, task_ids: Iterable[int], look: Look = NOTHING) -> None:
        task = self.task(job_id, step)
        name = task.task_name()
        self.start_engine()
        task_ids = [task_id for task_id in task_ids if (name, task_id) not in self.outbox.waiting]
        try:
            statuses = self._observer.statuses(task, task_ids, look.histories)
        except (UserError, NotImplementedError):
            raise
        except Exception as error:
            steps = self.scheduler.jobs[job_id].steps
            if steps is None or not steps.active or self._stays_denied(name, error):
                raise
            # No answer, from the engine or from the file server, is not a failure of the task.
            if notices.is_new(f"state {error!r}"):
                logging.warning("The state of %s is unknown for now:\n%s", name, describe_exception(error))
            self.in_flight[name] = (job_id, step)
            return
        self._denied_since.pop(name, None)
        if any(status.state in WITH_ENGINE for status in statuses.values()):
            self.in_flight[name] = (job_id, step)
        self.tell(e.Observed(job_id, step, statuses))

    def _stays_denied(self, name: str, error: Exception) -> bool:
        """In a folder that we may not write, the owner's worker may be about to write what we could not."""
        now = time.monotonic()
        return is_denial(error) and now - self._denied_since.setdefault(name, now) > gs.HEARTBEAT_TIMEOUT

    def _submit(self, action: e.Submit, job: Job) -> None:
        task = self.task(action.job, action.step)
        if job_progress.is_held(job) or not self.may_submit(job, bool(action.why)):
            self.tell(e.HoldChanged(action.job, held=True))
        else:
            if action.why:
                logging.warning("Submitting task %s of %s again: %s.", task.name(), job, action.why.rstrip("."))
            for batch in submitter.announce(self.engine, task, action.task_ids, set_up=not job._sis_is_set_up):
                self.outbox.add(batch)
        self.observe(action.job, action.step, action.task_ids)
        self.send()

    def send(self) -> bool:
        """Whether an engine took anything."""
        sent = list(self.outbox.send(more_to_come=self.busy))
        for task, task_ids, error in sent:
            job_id = job_of(task)._sis_id()
            if isinstance(error, Held):
                self.tell(e.HoldChanged(job_id, held=True))
            if error is not None and not isinstance(error, Held):
                self._give_up(job_id, error)
            elif task in (tasks := job_of(task)._sis_task_cache or []):
                self._observer.submitted.update((task.task_name(), task_id) for task_id in task_ids)
                self.awaits_remote_workers |= not self.engine._sis_route(typed_rqmt(task))[
                    1
                ]._sis_queue_dies_with_manager
                self.guarded(job_id, functools.partial(self.observe, job_id, tasks.index(task), task_ids))
        return bool(sent)

    def look_at_settling(self) -> None:
        for job in self.settling:
            self._actions.append(e.MarkFinished(job._sis_id()))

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
            removals.withdraw_inputs(folder.path)
            self.call_hook(f"on_job_finished for {job}", lambda: gs.on_job_finished(job))

    def _finished(self, job: Job) -> None:
        job._sis_is_finished = True
        self.settling.pop(job, None)
        self._known_inputs.pop(job._sis_id(), None)
        self.holds.release(job)
        self.tell(e.Finished(job._sis_id()))
        self.tell_available(self.needs.check_outputs_of(job._sis_id()))

    def clear(self, job_ids: list[str]) -> None:
        from sisyphus.manager.removal import clear

        jobs = [self.job(job_id) for job_id in job_ids]
        gone, kept, failed = clear(jobs)
        for job in jobs:
            folder = folder_of(job).path
            if aside := gone.get(folder):
                logging.warning("Cleared %s. Its old folder is now %s.", job, os.path.relpath(aside))
                self.start_over(job._sis_id())
            else:
                notices.warn(f"uncleared {folder}", f"{job} is not cleared: {(kept | failed)[folder]}.", "")

    def start_over(self, job_id: str, folder_is_gone: bool = False) -> None:
        job = self.job(job_id)
        if folder_is_gone:
            logging.info("The folder of %s is gone, so it starts over.", job)
        job._sis_is_set_up, job._sis_task_cache = False, None
        self.tell(e.Cleared(job_id))

    def _reach(self, target: OutputTarget) -> None:
        if isinstance(target, OutputPath):
            self.links.output_reached(target)
        elif isinstance(target, OutputReport):
            self.links.report_due(target)
        else:
            self.failed_hooks += not self.call_hook(f"The {target.name}", lambda: reach(target))
            self.advance_configs()
        self.holds.release_later(target)
        self.tell_available(self.needs.check(paths_completed_by(target)))

    def advance_configs(self) -> None:
        configs = loading.async_configs
        if configs is not None and configs.unfinished:
            self.failed_hooks += not self.call_hook("An async config", configs.advance)

    @staticmethod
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
