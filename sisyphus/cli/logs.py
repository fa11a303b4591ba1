"""`sis logs`."""

import logging
import os
import time
from collections.abc import Iterator

from sisyphus.base.errors import UserError
from sisyphus.base.units import LONGEST_LOG_TAIL
from sisyphus.cli.command import Parser, add_configs, add_job, add_reload, count, warn_of_overrides
from sisyphus.cli.context import Context, columns, with_index
from sisyphus.job import Job
from sisyphus.manager.liveness import is_live, live_ids
from sisyphus.provenance import lineage
from sisyphus.store.job_folder import folder_of
from sisyphus.store.job_records import JobRecords, LogFile
from sisyphus.views import job_logs

_PAUSE_S = 0.2
_LOOK_UP_EVERY_S = 1


def add_arguments(parser: Parser) -> None:
    parser.describe(
        "sis logs train -f --rank 1 config.py",
        "Unless told which, it takes the log that shows a failure, or else that of the latest task's first rank.",
    )
    add_job(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on printing until the task ends")
    parser.add_argument("-n", "--lines", type=count, metavar="N", help="only the last N lines")
    parser.add_argument("--task", metavar="NAME", help="of this task")
    parser.add_argument("--task-id", type=count, metavar="N", help="of this id of an array")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--rank", type=count, metavar="N", help="of this rank")
    which.add_argument("--node", type=count, metavar="N", help="of this node")
    which.add_argument("--name", metavar="NAME", help="one that --list shows, or the end of its name")
    which.add_argument("--list", action="store_true", help="list the job's logs")
    add_reload(parser)
    add_configs(parser)


@with_index
def run(context: Context) -> int:
    options = context.options
    warn_of_overrides(options, {"list": ["follow", "lines", "task", "task_id"]})
    job = context.job_with_folder(options.job)
    context.note_unloaded_configs()
    records = JobRecords(folder_of(job).path)
    if options.list:
        logs = records.logs()
        context.answer({"job": job._sis_id(), "logs": logs}, columns((log.name, f"{log.size} bytes") for log in logs))
        return 0
    records, log = _chosen(context, job)
    packed = "" if records.is_on_disk(log.name) else ", from the archive"
    logging.info("%s%s", os.path.join(job._sis_path(), log.name), packed)
    offset = 0 if options.lines is None else job_logs.tail_offset(records, log, options.lines)
    if options.json and not options.follow and log.size - offset > LONGEST_LOG_TAIL:
        logging.warning("The JSON holds only the last %d MiB. Without --json, all is shown.", LONGEST_LOG_TAIL >> 20)
        offset = log.size - LONGEST_LOG_TAIL
    lines = job_logs.lines(_followed(records, log, offset) if options.follow else job_logs.read(records, log, offset))
    if not options.follow:
        shown = list(lines) if options.json else []
        context.answer({"job": job._sis_id(), "log": log.name, "lines": shown}, lines)
        return 0
    for line in lines:
        context.answer({"job": job._sis_id(), "log": log.name, "lines": [line]}, [line])
    return 0


def _chosen(context: Context, job: Job) -> tuple[JobRecords, LogFile]:
    options, folder = context.options, folder_of(job).path
    while True:
        will_come = options.follow and is_live(folder)
        records = JobRecords(folder)
        try:
            return records, job_logs.choose(
                records, options.task, options.task_id, options.rank, options.node, options.name, settled=not will_come
            )
        except job_logs.NoSuchLog as error:
            if not will_come and not records.logs() and (imported := lineage.imported(folder)):
                raise UserError(f"{job._sis_id()} came from {imported.source}, and an import has no logs.") from None
            if not will_come:
                raise UserError(f"{job._sis_id()} {error}.") from None
        time.sleep(_LOOK_UP_EVERY_S)


def _followed(records: JobRecords, log: LogFile, offset: int) -> Iterator[bytes]:
    """Opens the log anew each time, which is what makes NFS show new data."""
    goes_on, look_at = True, 0.0
    while goes_on:
        if time.monotonic() >= look_at:  # before reading, so that the last lines are not missed
            live = {(task.name(), task_id) for task, task_id, _ in live_ids(records.folder)}
            goes_on = (log.task, log.task_id) in live or (log.task is None and bool(live))
            look_at = time.monotonic() + _LOOK_UP_EVERY_S
        records = JobRecords(records.folder)
        size = records.present_size(log)
        offset = 0 if size < offset else offset  # a new try has set the old log aside
        for block in job_logs.read(records, log, offset) if size > offset else ():
            offset += len(block)
            yield block
        if goes_on:
            time.sleep(_PAUSE_S)
