"""From the names and patterns on a command line to jobs. All are looked up before anything is done to one."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sisyphus.cli.context import Context
from sisyphus.job import Job
from sisyphus.views.naming import UnknownJob
from sisyphus.views.search import jobs_to_steer


class Choice(NamedTuple):
    job: Job
    name: str  # as typed, or else a short one
    by_pattern: bool


def choose(context: Context, words: Sequence[str], job_named: Callable[[str], Job]) -> list[Choice]:
    """Each job once. A word is a pattern only if it is no job's name, so an alias may hold * and [."""
    chosen: dict[str, Choice] = {}
    unknown = []
    for word in words:
        try:
            job = job_named(word)
        except UnknownJob as error:
            matches = [] if context.names.is_known(word) else jobs_to_steer(context.overview, context.names, word)
            if not matches:
                unknown.append(str(error))
            for job in matches:
                chosen.setdefault(job._sis_path(), Choice(job, context.names.short(job), by_pattern=True))
        else:
            chosen[job._sis_path()] = Choice(job, word, by_pattern=False)
    if unknown:
        for message in unknown[:-1]:
            logging.error("%s", message)
        raise UnknownJob(f"{unknown[-1]}\nNothing was done to any job." if len(words) > 1 else unknown[-1])
    return list(chosen.values())
