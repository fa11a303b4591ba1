"""The states of all jobs at once. Most follow from the outline and a marker, so only the others are asked."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus.base import filesystem
from sisyphus.base.settings_files import DEFAULT_LIMITS_HOOK, work_dir_path
from sisyphus.views.outline import Outline
from sisyphus.views.states import StateReader


class Survey:
    """Jobs are known by their numbers in the outline."""

    def __init__(self, outline: Outline, reader: StateReader, roots: Iterable[int]) -> None:
        self.outline = outline
        self._reader = reader
        self._present, marked = markers(outline)
        self.finished = self._settled(marked)
        self.needed = set(roots)
        self.waits: dict[int, list[int]] = {}  # for nothing but these unfinished jobs. The last job comes first
        self.asked: list[int] = []  # the other unfinished jobs that are needed
        self._follow_needs()

    def _settled(self, marked: set[int]) -> set[int]:
        outline, reader = self.outline, self._reader
        in_doubt, plainly = (self._present - marked) | outline.special, marked - outline.special

        def seen(job_id: str) -> bool | None:
            number = outline.numbers.get(job_id)
            return None if number is None or number in in_doubt else number in plainly

        reader.surveyed = seen
        return plainly | {number for number in sorted(in_doubt) if reader.is_finished(outline.jobs[number])}

    def _follow_needs(self) -> None:
        outline, finished, needed = self.outline, self.finished, self.needed
        exists = functools.cache(os.path.exists)
        unusual = outline.special | {number for number, files in outline.files.items() if not all(map(exists, files))}
        unusual |= {outline.numbers[job_id] for job_id in self._reader.statuses if job_id in outline.numbers}
        for number in range(len(outline.ids) - 1, -1, -1):
            if number not in needed or number in finished:
                continue
            sources = outline.sources[number]
            needed.update(sources)
            if not finished.isdisjoint(sources):
                sources = [source for source in sources if source not in finished]
            if sources and number not in unusual:
                self.waits[number] = sources
            else:
                self.asked.append(number)

    @functools.cached_property
    def answers(self) -> dict[int, str]:
        """The states of those that have to be asked. Of a sweep's new jobs, one answers for all."""
        outline, found = self.outline, {}
        runnable: set[int] = set()  # likenesses
        for number in reversed(self.asked):
            is_new = number not in self._present and not outline.sources[number]
            likeness = outline.likeness[number] if is_new and gs.check_engine_limits is DEFAULT_LIMITS_HOOK else 0
            found[number] = s.STATE_RUNNABLE if likeness in runnable else self._reader.state(outline.jobs[number])
            if likeness and found[number] == s.STATE_RUNNABLE:
                runnable.add(likeness)
        return found

    def by_state(self) -> dict[str, list[int]]:
        """Without the unfinished jobs that only finished ones use, unless they are paused."""
        found = defaultdict(list, {s.STATE_FINISHED: list(self.finished), s.STATE_WAITING: list(self.waits)})
        for number, state in self.answers.items():
            found[state].append(number)
        for number in self.outline.trainings - self.needed - self.finished:
            if self._reader.state(self.outline.jobs[number]) == s.STATE_PAUSED:
                found[s.STATE_PAUSED].append(number)
        return {state: sorted(numbers) for state, numbers in found.items() if numbers}


def markers(outline: Outline) -> tuple[set[int], set[int]]:
    """The jobs that may have a folder, and those that surely have the marker of a finished job."""
    work, places = os.path.join(work_dir_path(), ""), outline.ids.copy()
    for number, folder in outline.folders.items():
        places[number] = folder
    there = set(_listed(work, {place.rpartition("/")[0] for place in places}, places))
    present = [number for number, place in enumerate(places) if place in there] if there else []
    # A look-up costs a fifth of a listing. Since NFS may wrongly say "not found", only a hit counts.
    likely, other = f"/{s.JOB_FINISHED_ARCHIVE}", f"/{s.JOB_FINISHED_MARKER}"
    marked = set()
    for number in present:
        folder = work + places[number]
        if os.access(folder + likely, os.F_OK):
            marked.add(number)
        elif os.access(folder + other, os.F_OK):
            marked.add(number)
            likely, other = other, likely
    return set(present), marked


def _listed(work: str, parents: set[str], places: list[str]) -> Iterator[str]:
    for parent in parents:
        prefix = f"{parent}/"
        try:
            yield from [prefix + name for name in filesystem.listing(work + parent)]
        except OSError:  # the state of each job will say what is wrong
            yield from (place for place in places if place.startswith(prefix))
