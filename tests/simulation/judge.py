"""The promises. It sees all that really happens, and shares no decision with the product."""

import json
import re

from simulation import recipe
from simulation.filesystem import ROOT
from sisyphus import global_settings as gs
from sisyphus.model.job_progress import tasks_of
from sisyphus.store.job_folder import folder_of
from sisyphus.store.records import Cause
from sisyphus.task import job_of

NO_OVERLAP = "attempts never overlap"
ONE_VERDICT = "each attempt has one true verdict"
ONCE = "a finished task never runs again"
ON_RECORD = "every submission is on record"
COUNTED = "every submission and failure is counted"
IN_ORDER = "nothing is finished or started early"
NO_WASTE = "healthy work is not thrown away"
FINISHES = "everything finishes"

_NOTICE_S = 10  # for a worker that can run again to find that it was given up: a heartbeat, and some stalls
_RECORD = re.compile(r"(.*)/\.uphill/(\w+)\.(\d+)/(intent|claim|verdict)\.(\d+)")
_MARKER = re.compile(r"(.*)/(finished|error)(?:\.(\w+)\.(\d+)|\.tar\.gz)?")


class Record:
    """The truth about one task id."""

    def __init__(self, plan, step, task, task_id):
        self.plan, self.step, self.task, self.task_id = plan, step, task, task_id
        self.job_folder = folder_of(job_of(task)).path
        self.intents, self.claims, self.verdicts = {}, {}, {}  # by attempt: the author; for a verdict, its content
        self.meetings = {}  # the runs of each generation
        self.submitted = set()  # the attempts for which an engine was called
        self.reopened_after = 0
        self.is_finished = False

    def __str__(self):
        return f"{self.plan.name}/{self.step.name}.{self.task_id}"

    def causes(self):
        """Of the verdicts since the user last asked for another go."""
        return {n: Cause(v["outcome"]["cause"]) for n, v in sorted(self.verdicts.items()) if n > self.reopened_after}

    def submissions(self):
        return sum(n in self.submitted and cause is not Cause.WITHDRAWN for n, cause in self.causes().items())

    def reason_to_give_up(self):
        causes, step = list(self.causes().values()), self.step
        ran = [cause for cause in causes if cause.ran]
        if step.recovers and max(len(ran), len(self.meetings)) > 1:  # test_policy.py has its finer rules
            return "failed again after recovery"
        if not step.recovers and causes.count(Cause.FAILED) >= step.tries:
            return "failed with no try left"
        if sum(cause.is_false_start for cause in causes) > gs.MAX_SUBMIT_RETRIES:
            return "never started"
        if not step.resumable and ran and ran[-1] is not Cause.FAILED:
            return "interrupted and not resumable"
        # An intent counts unless withdrawn: a stray copy may have run it, or its manager was lost while submitting.
        announced = [n for n, cause in self.causes().items() if n in self.intents and cause is not Cause.WITHDRAWN]
        if len({*announced, *self.submitted.intersection(self.causes())}) > gs.MAX_SUBMIT_RETRIES:
            return "submitted too often"
        return None


class Judge:
    def __init__(self, world):
        self._world, self._kernel = world, world.kernel
        self.has_seen_success = False
        jobs = recipe.build(world.plans)[1]
        self.records = {
            (folder_of(jobs[plan.name]).path, step.name, task_id): Record(plan, step, task, task_id)
            for plan in world.plans
            for step, task in zip(plan.steps, tasks_of(jobs[plan.name]), strict=True)
            for task_id in task.task_ids()
        }
        world.files.on_new_name, world.files.on_taken_name = self._name_appears, self._name_is_taken

    def record_of(self, job_folder, task_name, task_id):
        return self.records[job_folder, task_name, int(task_id)]

    @property
    def is_all_done(self):
        return all(record.is_finished for record in self.records.values())

    def _require(self, holds, promise, how):
        if not holds:
            self._kernel.fail(promise, how)

    # Submissions

    def engine_is_called(self, argv, task_ids):
        job, task_name = argv[argv.index("worker") + 1 :][:2]
        for record in (self.record_of(f"{ROOT}/{job}", task_name, task_id) for task_id in task_ids):
            own = [n for n, author in record.intents.items() if author is self._kernel.process]
            self._require(own, ON_RECORD, f"{record} is submitted without an intent")
            if max(own) in record.submitted:
                self._kernel.count("path: an unanswered submission is sent again")
                self._require(
                    self._world.engine_kind == "slurm", ON_RECORD, f"{record} is submitted twice on one intent"
                )
            record.submitted.add(max(own))

    # Runs

    def run_starts(self, run):
        """Returns its fate."""
        record, step = run.record, run.record.step
        self._kernel.note(f"starts {record}", run)
        self._require(not record.is_finished, ONCE, f"{record} starts again")
        for other in self.records.values():
            is_earlier = other.plan is record.plan and record.plan.steps.index(other.step) < record.plan.steps.index(
                step
            )
            if is_earlier or other.plan.name in record.plan.inputs:
                self._require(other.is_finished, IN_ORDER, f"{record} starts before {other} is finished")
        for other in self._world.runs.values():
            if other.record is record and other.meeting != run.meeting:
                self._check_overlap(other, run)
        if run.meeting not in record.meetings:
            self._check_repetition(record, run)
        record.meetings.setdefault(run.meeting, []).append(run)
        mishaps = step.mishaps[list(record.meetings).index(run.meeting) :]
        return mishaps[0] if mishaps and not record.reopened_after else recipe.RETURNS

    def _check_overlap(self, old, new):
        if not old.is_alive:
            return
        worker, kernel = old.worker, self._kernel
        excused_s = worker.frozen_until + _NOTICE_S + gs.STOP_GRACE_PERIOD * (not worker.is_alive) - kernel.now
        self._require(worker.frozen_until and excused_s > 0, NO_OVERLAP, f"{old} and {new} both run {new.record}")
        kernel.count("path: a frozen worker's task is overtaken")
        kernel.after(excused_s + 0.001, lambda: self._check_overlap(old, new))

    def _check_repetition(self, record, run):
        causes, step = list(record.causes().values()), record.step
        if step.recovers:
            return
        self._require(causes.count(Cause.FAILED) < step.tries, COUNTED, f"{record} starts with no try left")
        earlier = [runs[0] for runs in record.meetings.values() if runs[0].attempt > record.reopened_after]
        if earlier and not step.resumable:
            verdict = record.causes().get(earlier[-1].attempt)
            self._require(verdict is Cause.FAILED, COUNTED, f"{record} cannot resume, but starts again")

    def run_is_killed(self, run):
        killer = self._kernel.process
        if killer.role == "manager":
            self._kernel.count("path: a manager ends what a dead worker left")
        elif run.attempt in run.record.verdicts:
            self._kernel.count("path: a worker that was given up kills its task")

    # Files

    def _name_is_taken(self, path):
        if match := _RECORD.fullmatch(path):
            self._kernel.count(f"path: the race for a {match[4]} is lost".replace("a intent", "an intent"))

    def _name_appears(self, path, inode):
        if match := _RECORD.fullmatch(path):
            record, number = self.record_of(*match.group(1, 2, 3)), int(match[5])
            if not record.is_finished or number in record.verdicts or match[4] == "intent":
                getattr(self, f"_{match[4]}_appears")(record, number, json.loads(inode.data))
        elif (match := _MARKER.fullmatch(path)) and match[3]:
            self._marker_appears(self.record_of(*match.group(1, 3, 4)), match[2])
        elif match:
            for record in self.records.values():
                if record.job_folder == match[1]:
                    self._require(record.is_finished, IN_ORDER, f"a job is marked as finished before {record} is")
            if path.endswith(".gz"):
                self._kernel.count("path: a job is cleaned up")

    def _intent_appears(self, record, number, intent):
        record.intents[number] = self._kernel.process
        causes = list(record.causes().values())
        if (
            number not in record.claims
            and causes
            and causes[-1] in (Cause.INTERRUPTED, Cause.LOST)
            and not record.step.recovers
        ):
            count = record.submissions()
            self._require(count <= gs.MAX_SUBMIT_RETRIES, COUNTED, f"{record} is announced after {count} submissions")

    def _claim_appears(self, record, number, claim):
        if record.is_finished:
            return
        self._require(number == 1 or number - 1 in record.verdicts, ONE_VERDICT, f"{record} skips verdict {number - 1}")
        record.claims[number] = (self._kernel.process, claim["allocation"])
        if claim["allocation"] is not None and number not in record.intents:
            self._kernel.count("path: a worker claims an attempt that nobody announced")

    def _verdict_appears(self, record, number, verdict):
        if record.is_finished and f"{record.job_folder}/finished.tar.gz" in self._world.files.inodes:
            return
        cause, author = Cause(verdict["outcome"]["cause"]), self._kernel.process
        self._require(number not in record.verdicts, ONE_VERDICT, f"attempt {number} of {record} gets a second")
        record.verdicts[number] = verdict | {"author": author}
        self._kernel.count(f"verdict: {cause.value}, by a {author.role}", verdict["outcome"]["detail"])
        meetings = [runs for runs in record.meetings.values() if runs[0].attempt == number]
        if cause is Cause.SUCCEEDED:
            returned = [run for run in meetings[-1] if run.outcome and run.outcome.cause is cause] if meetings else []
            self._require(len(returned) == record.step.nodes, ONE_VERDICT, f"{record} has not succeeded")
            record.is_finished = True
        owner = record.claims.get(number, (None, None))
        if owner[1] is not None and cause in (Cause.LOST, Cause.NEVER_STARTED, Cause.WITHDRAWN, Cause.NOT_RUN):
            gang = [one for one in self._world.workers if one.allocation == owner[1]]
            # One node of a surplus job may be turned away just before another finds the earlier attempt lost.
            is_short = cause is Cause.NOT_RUN and not meetings and not all(one.is_alive for one in gang)
            self._require(
                is_short or any(one.is_harmed for one in gang), NO_WASTE, f"{owner[0]} is given up for no reason"
            )

    def _marker_appears(self, record, marker):
        verdicts = [verdict for verdict in record.verdicts.values() if verdict["marker"] == marker]
        self._require(verdicts, ONE_VERDICT, f"{record} is marked as {marker} without such a verdict")
        if verdicts[-1]["author"] is not self._kernel.process:
            self._kernel.count("path: a marker is written for the verdict's author")

    # Ends

    def manager_exits(self, manager):
        if manager.result == 0:
            self._require(self.is_all_done, IN_ORDER, f"{manager} reports success with tasks unfinished")
            self.has_seen_success = True
        elif not manager.is_harmed:
            reasons = (record.reason_to_give_up() for record in self.records.values())
            self._require(any(reasons), FINISHES, f"{manager} gives up for no reason")

    def failed_for_good(self):
        """When all is quiet and a manager has had its turn."""
        failed = []
        for record in self.records.values():
            for number in (record.intents.keys() | record.claims.keys()) - record.verdicts.keys():
                self._require(record.is_finished, ONE_VERDICT, f"attempt {number} of {record} has none")
            if not record.is_finished and (reason := record.reason_to_give_up()):
                self._kernel.count(f"end: {reason}", str(record))
                failed.append(record)
        return failed
