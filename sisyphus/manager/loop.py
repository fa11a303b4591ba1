"""The manager's loop: it sleeps until an engine has news, and polls only what nobody announces."""

import functools
import select
import time
from collections.abc import Callable

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus.loader import loading
from sisyphus.manager import events as e
from sisyphus.manager.driver import Driver, call_hook
from sisyphus.manager.scheduler import FAILED
from sisyphus.manager.task_watch import SHORTEST_POLL_S, TaskWatch, next_poll_at
from sisyphus.manager.upkeep import Upkeep
from sisyphus.model.job_progress import is_held

_SLICE_S = 0.01
_OUTBOX_POLL_S = 0.1
_AT_REST = (*FAILED, s.STATE_PAUSED)  # until a user's command changes that


class Loop:
    def __init__(self, driver: Driver, upkeep: Upkeep | None = None) -> None:
        self.stopping = False
        self.on_turn: Callable[[float], float] = lambda now: float("inf")  # returns when it next wants a turn
        self.declined: dict[str, float] = {}  # jobs that the user skipped, with the time to ask again
        self._driver = driver
        self._upkeep = upkeep
        self._tasks = TaskWatch(driver.tasks)
        self._stuck: dict[str, float] = {}  # failed, paused or held jobs, with the time for their next hooks
        self._cleared_at: dict[str, float] = {}
        self._poll_at = 0.0

    def note(self, change: e.Announce) -> None:
        if self._upkeep:
            self._upkeep.note(change)
        if change.state in (*_AT_REST, s.STATE_HOLD) and not self._driver.scheduler.jobs[change.job].broken:
            self._stuck[change.job] = 0
        else:
            self._stuck.pop(change.job, None)

    def run(self) -> None:
        """Until all targets are reached or nothing more can happen."""
        driver = self._driver
        driver.agenda.tell(e.Started())
        try:
            while not self.stopping:
                self._turn()
                if not driver.busy and self._is_idle() and not self._last_look():
                    break
            self._tend()
            if self._upkeep:
                self._upkeep.finish()
        finally:
            if self._upkeep:
                self._upkeep.cleanup.stop()
            self._tasks.close()

    def _turn(self) -> None:
        driver = self._driver
        driver.work(_SLICE_S)
        has_sent = driver.send()
        self._tasks.turn()
        now = time.monotonic()
        if now >= self._poll_at:
            self._poll()
        wake_at = min(self.on_turn(now), self._tasks.wake_at, self._poll_at if self._has_things_to_poll() else now + 1)
        if driver.tasks.outbox.waiting:
            wake_at = min(wake_at, now + _OUTBOX_POLL_S)
        if driver.busy or has_sent:
            return
        if self._upkeep:
            wake_at = min(wake_at, self._upkeep.turn(now, _SLICE_S))
            if driver.links.busy:
                return
        if not driver.busy and not self._is_idle() and not self._tasks.hear_engines():
            select.select(self._tasks.sources(), [], [], max(0, wake_at - time.monotonic()))

    def _has_things_to_poll(self) -> bool:
        driver = self._driver
        return bool(driver.needs.wants_polling or driver.settling or self._stuck or loading.has_unfinished())

    def _tend(self) -> None:
        if not self._driver.busy:
            call_hook("Keeping checkpoints", self._driver.needs.tend)

    def _poll(self) -> None:
        driver, began = self._driver, time.monotonic()
        self._tend()
        driver.agenda.tell_available(driver.needs.check_all())
        for job_id in list(self._stuck):
            driver.agenda.guarded(job_id, functools.partial(self._poll_stuck, job_id, began))
        driver.look_at_settling()
        driver.targets.advance_configs()
        self._poll_at = next_poll_at(began)

    def _poll_stuck(self, job_id: str, now: float) -> None:
        """A user, or a hook, may delete a hold or a marker at any time."""
        driver = self._driver
        job, state = driver.agenda.job(job_id), driver.scheduler.jobs[job_id]
        if state.held:
            if not is_held(job) and now >= self.declined.get(job_id, 0):
                driver.agenda.tell(e.HoldChanged(job_id, held=False))
            return
        if state.steps is None:
            return
        if state.state == s.STATE_ERROR and now >= self._stuck[job_id]:
            self._stuck[job_id] = now + gs.WAIT_PERIOD_BETWEEN_CHECKS
            call_hook(f"on_job_failure for {job}", lambda: gs.on_job_failure(job))
        if self._will_be_cleared(job_id) and now >= self._cleared_at.get(job_id, 0):
            self._cleared_at[job_id] = now + gs.WAIT_PERIOD_BETWEEN_CHECKS  # or a hopeless job would fill the disk
            driver.clear([job_id])
        elif not job._sis_setup():
            driver.start_over(job_id, folder_is_gone=True)
        else:
            resting = [task_id for task_id, status in state.steps.statuses.items() if status.state in _AT_REST]
            driver.tasks.observe(job_id, state.steps.current, resting)

    def _will_be_cleared(self, job_id: str) -> bool:
        state = self._driver.scheduler.jobs[job_id]
        return gs.CLEAR_ERROR and state.state == s.STATE_ERROR and state.steps is not None and not state.steps.active

    def _is_idle(self) -> bool:
        scheduler, configs = self._driver.scheduler, loading.async_configs
        if configs is not None and (configs.sleeping or (configs.unfinished and not scheduler.open_targets)):
            return False
        if not scheduler.open_targets:
            return True
        skipped = any(until < float("inf") and job_id in self._stuck for job_id, until in self.declined.items())
        under_way = scheduler.active_ids or self._driver.settling
        return not (under_way or skipped or any(map(self._will_be_cleared, self._stuck)))

    def _last_look(self) -> bool:
        """Whether there is something to do after all."""
        driver = self._driver
        if self._upkeep:
            driver.links.work()  # a finished job's update() may register outputs
        if driver.scheduler.open_targets:
            if self._stuck:  # a failure hook that reopens a hopeless task must not spin
                time.sleep(max(0, min(self._poll_at - time.monotonic(), SHORTEST_POLL_S)))
            self._tasks.poll()
            self._poll()
        return driver.busy or not self._is_idle()
