"""What a running command has at hand: its options, the graph, and its output."""

from __future__ import annotations

import argparse
import copy
import functools
import gc
import json
import logging
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TextIO

from sisyphus import global_constants as s
from sisyphus.base import notices
from sisyphus.base.errors import UserError
from sisyphus.base.notices import printable, some
from sisyphus.cli.command import load_configs
from sisyphus.cli.streams import stdout_for_the_answer_alone
from sisyphus.engine import process_engine
from sisyphus.graph import graph
from sisyphus.index import index_file
from sisyphus.index.restoring import restore
from sisyphus.job import Job
from sisyphus.manager.scheduler import FAILED
from sisyphus.model.config_names import FORMS, is_config
from sisyphus.ui.text import sis_command
from sisyphus.views.outline import NeedsConfig
from sisyphus.views.search import Names, UnknownJob, job_on_disk, jobs_to_steer
from sisyphus.views.snapshot import Overview, RestoredOverview

_COLOURS = {
    **dict.fromkeys((*FAILED, s.STATE_QUEUE_ERROR, s.STATE_INACCESSIBLE, s.STATE_INPUT_MISSING), 31),
    **dict.fromkeys((s.STATE_QUEUE, s.STATE_HOLD, s.STATE_INTERRUPTED_RESUMABLE), 33),
    s.STATE_RUNNING: 36,
    s.STATE_PAUSED: 34,
    s.STATE_FINISHED: 32,
}
_STATE_CELL = re.compile(rf"(?:^|(?<=  ))({'|'.join(_COLOURS)})(?=  |$)")


class Context:
    def __init__(self, options: argparse.Namespace, out: TextIO, held: notices.Held | None = None) -> None:
        """With `held`, it tries the index. Nothing is logged until that is sure to have the answer."""
        self.options = options
        self.compares_arguments = False  # then a new index is to hold those of every job
        self._held = held
        self._out = out
        self._colours = out.isatty() and os.environ.get("TERM") != "dumb" and not os.environ.get("NO_COLOR")
        self._taken_for_configs: list[str] = []  # where a job's name may stand too

    # The graph

    @property
    def configs(self) -> list[str]:
        return [*self.options.config, *self.options.configs]

    @functools.cached_property
    def overview(self) -> Overview:
        """From the index, or else it loads the configs."""
        if self._held is not None and (index := index_file.read_if_current(index_file.path_for(self.configs))):
            for level, text in index.warnings:
                logging.log(level, "%s", text)
            return RestoredOverview(*restore(index), process_engine())
        self._commit()
        load_configs(self.options, self.compares_arguments)
        return Overview(graph, process_engine())

    def _commit(self) -> None:
        if self._held is not None:
            self._held.release()
            self._held = None
            gc.freeze()
            gc.enable()

    @property
    def is_loaded(self) -> bool:
        return "overview" in vars(self)

    @functools.cached_property
    def names(self) -> Names:
        names = Names(self.overview)
        for word in filter(names.is_known, self._taken_for_configs):
            logging.warning("%s is taken for a config. For the job of that name, put alias/ or output/ in front.", word)
        return names

    def job_with_folder(self, name: str) -> Job:
        """For commands that need only the folder. A path or a whole id works even while the config is broken."""
        return job_on_disk(name) or self.names.job(name, also_on_disk=True)

    def note_unloaded_configs(self) -> None:
        """For when the jobs have been found. A word too many must not pass for a config that was not needed."""
        if self.is_loaded or not self.configs:
            return
        if wrong := [name for name in self.options.configs if not is_config(name)]:
            raise UserError(f"There is no config {some(wrong)}, and no other argument is expected. {FORMS}")
        logging.warning("%s is not loaded, because a path or a whole id needs no config.", some(self.configs))

    def job_names(self, argument: str = "job") -> list[str]:
        """Tells jobs from configs, which argparse cannot: a config is what exists as one. Call it before loading."""
        given = getattr(self.options, argument)
        words = [*([given] if isinstance(given, str) else given or []), *self.options.configs]
        self._taken_for_configs = [word for word in words if is_config(word) and not job_on_disk(word)]
        self.options.configs = list(self._taken_for_configs)
        return [word for word in words if word not in self._taken_for_configs]

    def optional_name(self, argument: str) -> str | None:
        names = self.job_names(argument)
        if len(names) > 1:
            raise UserError(f"There is no config {names[1]}, and no further job is expected after {names[0]}. {FORMS}")
        return next(iter(names), None)

    def command(self, *words: str | Job) -> str:
        """A command line to suggest, with this one's configs."""
        return sis_command(*map(self._pasteable, words), configs=self.configs)

    def _pasteable(self, word: str | Job) -> str:
        """An alias gives way to the id if it would not be printed as it is, or would be taken for something else."""
        if isinstance(word, Job):
            if not self.is_loaded or word not in self.overview:
                return word._sis_path()
            word = self.names.short(word)
        if self.is_loaded and self.names.is_known(word) and (word != one_line(word) or is_config(word)):
            return self.names.job(word)._sis_id()
        return word

    # Output

    def answer(self, data: Any, lines: Iterable[str]) -> None:
        """`data`, made of records, with --json; otherwise `lines`."""
        if self.options.json:
            self.write(json.dumps(_plain(data), default=str) + "\n")
        else:
            self.print(lines)

    def print(self, lines: Iterable[str], colours: bool = True) -> None:
        """Nothing in them can steer the terminal."""
        self._commit()
        for line in map(printable, lines):
            self._out.write((coloured(line) if colours and self._colours else line) + "\n")
        self._out.flush()

    def write(self, text: str) -> None:
        """As it is."""
        self._commit()
        self._out.write(text)
        self._out.flush()


def with_context(run: Callable[[Context], int]) -> Callable[[argparse.Namespace], int]:
    """For the `run` of a command whose stdout must hold its answer alone."""

    def run_with_context(options: argparse.Namespace) -> int:
        with stdout_for_the_answer_alone() as out:
            return run(Context(options, out))

    return run_with_context


def with_index(run: Callable[[Context], int]) -> Callable[[argparse.Namespace], int]:
    """Like `with_context`, for a command that only reads. Where the index lacks something, it begins again."""

    def run_with_index(options: argparse.Namespace) -> int:
        with stdout_for_the_answer_alone() as out:
            if not options.reload:
                gc.disable()  # until the answer is there, next to nothing is freed
                with notices.Held() as held:
                    try:
                        return run(Context(copy.copy(options), out, held))
                    except NeedsConfig as lack:
                        held.drop()
                        logging.debug("The index is not used: it lacks %s.", lack)
            return run(Context(options, out))

    return run_with_index


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no such numbers
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


class Choice(NamedTuple):
    job: Job
    name: str  # as typed, or else a short one
    by_pattern: bool


def choose(context: Context, words: Sequence[str], job_named: Callable[[str], Job]) -> list[Choice]:
    """Each job once, all looked up before anything is done to one.

    A word is a pattern only if it is no job's name, so an alias may hold * and [.
    """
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


def coloured(line: str) -> str:
    return _STATE_CELL.sub(lambda state: f"\x1b[{_COLOURS[state[0]]}m{state[0]}\x1b[0m", line, count=1)


def one_line(value: object) -> str:
    return "" if value is None else " ".join(printable(str(value)).split())


def columns(rows: Iterable[Sequence[object]], indent: str = "") -> Iterator[str]:
    """Columns that are empty throughout take no room. Scripts read these lines, so none is wrapped or cut."""
    filled = [column for column in zip(*(map(one_line, row) for row in rows), strict=True) if any(column)]
    return (indent + "  ".join(cells).rstrip() for cells in zip(*map(_padded, filled), strict=True))


def _padded(column: Sequence[str]) -> list[str]:
    """Importing tabulate or rich's tables would make `sis status` a sixth slower, which its target has no room for."""
    widths = list(map(_width, column))
    widest = max(widths)
    return [cell + " " * (widest - width) for cell, width in zip(column, widths, strict=True)]


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
