"""The manager's loop: it sleeps until an engine has news, and polls only what nobody announces."""

import logging
import select
import time
from collections.abc import Callable

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus.loader import config_manager
from sisyphus.manager import _events as e
from sisyphus.manager._cleanup import Cleanup
from sisyphus.manager._driver import Driver, is_held
from sisyphus.manager._scheduler import ACTIVE, FAILED

_SLICE_S = 0.01
_SHORTEST_POLL_S = 0.25
_POLL_DUTY = 200  # polling takes at most this fraction's inverse of the time, however slow the filesystem


class Loop:
    def __init__(self, driver: Driver, upkeep: bool = True) -> None:
        """`upkeep`: whether to make links and reports, and to clean up."""
        self.stopping = False
        self.on_turn: Callable[[float], float] = lambda now: float("inf")  # returns when it next wants a turn
        self.declined: dict[str, float] = {}  # jobs that the user skipped, with the time to ask again
        self._driver = driver
        self._upkeep = upkeep
        self._cleanup = Cleanup()
        self._engines = list({id(engine): engine for engine in driver.engine._sis_members().values()}.values())
        self._stuck: dict[str, float] = {}  # failed or held jobs, with the time for their next hooks
        self._cleared_at: dict[str, float] = {}
        self._poll_at = 0.0
        self._round_at = time.monotonic() + gs.WAIT_PERIOD_BETWEEN_CHECKS

    def note(self, change: e.Announce) -> None:
        if change.state in (*FAILED, s.STATE_HOLD) and not self._driver.scheduler.jobs[change.job].broken:
            self._stuck[change.job] = 0
        else:
            self._stuck.pop(change.job, None)

    def run(self) -> None:
        """Until all targets are reached or nothing more can happen."""
        driver = self._driver
        driver.tell(e.Started())
        try:
            while not self.stopping:
                self._turn()
                if not driver.busy and self._is_idle() and not self._last_look():
                    break
            if self._upkeep:
                driver.links.work()
                driver.links.write_reports(everything=True)
                self._cleanup.finish(driver.links.jobs)
        finally:
            self._cleanup.stop()

    def _turn(self) -> None:
        driver = self._driver
        driver.work(_SLICE_S)
        self._hear_engines()
        now = time.monotonic()
        if now >= self._poll_at:
            self._poll()
        wake_at = min(self.on_turn(now), self._poll_at if self._has_things_to_poll() else now + 1)
        if driver.busy:
            return
        if self._upkeep:
            driver.links.work(_SLICE_S)
            driver.links.write_reports()
            if driver.links.busy:
                return
            if now >= self._cleanup.due_at:
                self._cleanup.sweep(job for job in driver.links.jobs if not self._is_unfinished(job._sis_id()))
            wake_at = min(wake_at, driver.links.next_report_at, self._cleanup.due_at)
        if not driver.busy and not self._is_idle() and not self._hear_engines():
            sources = [source for engine in self._engines for source in engine._sis_event_sources()]
            select.select(sources, [], [], max(0, wake_at - time.monotonic()))

    def _is_unfinished(self, job_id: str) -> bool:
        state = self._driver.scheduler.jobs.get(job_id)
        return state is not None and state.state != s.STATE_FINISHED

    def _hear_engines(self) -> bool:
        changed: dict[str, list[int]] = {}
        for engine in self._engines:
            for name, task_id in engine._sis_changes():
                changed.setdefault(name, []).append(task_id)
        for name, task_ids in changed.items():
            if name in self._driver.in_flight:
                self._observe(*self._driver.in_flight[name], task_ids)
        return bool(changed)

    def _observe(self, job_id: str, step: int, task_ids: list[int]) -> None:
        steps = self._driver.scheduler.jobs[job_id].steps
        if steps is not None and steps.current == step and task_ids:
            self._driver.guarded(job_id, lambda: self._driver.observe(job_id, step, task_ids))

    def _has_things_to_poll(self) -> bool:
        driver = self._driver
        return bool(driver.in_flight or driver.needs.watched or driver.deferred or self._stuck or _configs_unfinished())

    def _poll(self) -> None:
        driver, began = self._driver, time.monotonic()
        if began >= self._round_at:
            self._round_at = began + gs.WAIT_PERIOD_BETWEEN_CHECKS
            if driver.in_flight:
                driver.engine.reset_cache()
        driver.retry_deferred()
        self._poll_tasks()
        driver.tell_available(driver.needs.check_all())
        for job_id in list(self._stuck):
            driver.guarded(job_id, lambda job_id=job_id: self._poll_stuck(job_id, began))  # type: ignore[misc]
        driver.advance_configs()
        now = time.monotonic()
        pause_s = min(max(_SHORTEST_POLL_S, _POLL_DUTY * (now - began)), max(gs.WAIT_PERIOD_BETWEEN_CHECKS, 0.05))
        self._poll_at = now + pause_s

    def _poll_tasks(self) -> None:
        driver = self._driver
        for name, (job_id, step) in list(driver.in_flight.items()):
            steps = driver.scheduler.jobs[job_id].steps
            statuses = steps.statuses if steps is not None and steps.current == step else {}
            task_ids = [n for n, status in statuses.items() if status.state in (*ACTIVE, s.STATE_QUEUE_ERROR)]
            if not task_ids:
                del driver.in_flight[name]
            unannounced = [n for n in task_ids if not any(one._sis_reports_end_of(name, n) for one in self._engines)]
            self._observe(job_id, step, unannounced)

    def _poll_stuck(self, job_id: str, now: float) -> None:
        """A user, or a hook, may delete a hold or a marker at any time."""
        driver = self._driver
        job, state = driver.job(job_id), driver.scheduler.jobs[job_id]
        if state.held:
            if not is_held(job) and now >= self.declined.get(job_id, 0):
                driver.tell(e.HoldChanged(job_id, held=False))
            return
        if state.steps is None:
            return
        if state.state == s.STATE_ERROR and now >= self._stuck[job_id]:
            self._stuck[job_id] = now + gs.WAIT_PERIOD_BETWEEN_CHECKS
            driver.call_hook(f"on_job_failure for {job}", lambda: gs.on_job_failure(job))
        if self._will_be_cleared(job_id) and now >= self._cleared_at.get(job_id, 0):
            self._cleared_at[job_id] = now + gs.WAIT_PERIOD_BETWEEN_CHECKS  # or a hopeless job would fill the disk
            driver.clear(job_id)
        elif not job._sis_setup():
            logging.info("The folder of %s is gone, so it starts over.", job)
            driver.start_over(job_id)
        else:
            failed = [task_id for task_id, status in state.steps.statuses.items() if status.state in FAILED]
            driver.observe(job_id, state.steps.current, failed)

    def _will_be_cleared(self, job_id: str) -> bool:
        state = self._driver.scheduler.jobs[job_id]
        return gs.CLEAR_ERROR and state.state == s.STATE_ERROR and state.steps is not None and not state.steps.active

    def _is_idle(self) -> bool:
        scheduler, configs = self._driver.scheduler, config_manager._async
        if configs is not None and (configs.sleeping or (configs.unfinished and not scheduler.open_targets)):
            return False
        if not scheduler.open_targets:
            return True
        skipped = any(until < float("inf") and job_id in self._stuck for job_id, until in self.declined.items())
        return not (scheduler.active_ids or skipped or any(map(self._will_be_cleared, self._stuck)))

    def _last_look(self) -> bool:
        """Whether there is something to do after all."""
        driver = self._driver
        if self._upkeep:
            driver.links.work()  # a finished job's update() may register outputs
        if driver.scheduler.open_targets:
            if self._stuck:  # a failure hook that reopens a hopeless task must not spin
                time.sleep(max(0, min(self._poll_at - time.monotonic(), _SHORTEST_POLL_S)))
            self._poll()
        return driver.busy or not self._is_idle()


def _configs_unfinished() -> bool:
    return config_manager._async is not None and config_manager._async.unfinished
