"""`sis stop`."""

import logging
from collections.abc import Iterator

from sisyphus._errors import UserError
from sisyphus.cli._context import Context
from sisyphus.cli._stopper import Stopped, Stopper
from sisyphus.cli._text import counted, one_line, some
from sisyphus.views._liveness import is_live


def run(context: Context) -> int:
    options, name = context.options, context.optional_name("job")
    if name is not None and options.all:
        raise UserError("Name one job or give --all, not both.")
    if name is not None:
        jobs = {name: context.job_with_folder(name)}
    else:
        unfinished = (job for job in context.overview.jobs if not context.overview.is_finished(job))
        jobs = {context.names.short(job): job for job in unfinished}
    if name is None and not options.all:
        live = some([name for name, job in jobs.items() if is_live(job._sis_folder().path)], 10)
        raise UserError(f"Name the job to stop, or give --all. Queued or running: {live or 'none'}.")
    stopper = Stopper(options.signal)
    stopped = stopper.stop(jobs)
    context.answer({"stopped": stopped}, _lines(context, name, stopped))
    troubles = dict.fromkeys([*stopper.troubles, *stopper.passed_over.values()])
    for trouble in troubles:
        logging.error("%s", trouble)
    return 1 if troubles else 0


def _lines(context: Context, name: str | None, stopped: list[Stopped]) -> Iterator[str]:
    for one in stopped:
        count = sum(map(len, one.task_ids.values()))
        subject = one_line(one.name) + (f" ({counted(count, 'id')})" if count > 1 else "")
        yield f"Stopped {subject}." if one.ended else f"Told {subject} to stop."
    if stopped:
        yield f"To continue: {context.command('retry', name or '--all')}"
    elif name is None:
        yield "No job of this config is queued or running."
    else:
        yield f"{name} is neither queued nor running. To keep it from starting, call its hold() in the config."
