"""Hard-linked copies of a training's checkpoints, which outlive the script's pruning for as long as they are pinned.

The training's node 0 and any manager may work here at once, so each change is one rename or link.
"""

import contextlib
import errno
import os
from collections.abc import Sequence
from typing import NamedTuple

from sisyphus import global_constants as names
from sisyphus.store import _checkpoints, _files, _pins, _records
from sisyphus.store._hard_links import link_tree
from sisyphus.store._records import CheckpointLayout

LAST = "last_checkpoint"  # under output/

_KEPT = f"{_checkpoints.CHECKPOINTS}.kept"
_SERIES = "series.json"


class Survey(NamedTuple):
    """Sets of steps."""

    seen: set[int]  # were whole at some time
    kept: set[int]
    named: set[int]  # the script has something of that name, whole or not


def name_of(step: int) -> str:
    """Under output/, whatever the script's own layout."""
    return _checkpoints.step_path(_checkpoints.CHECKPOINTS, step)


def series_of(job_folder: str) -> str | None:
    """Tells this training's checkpoints from those that it had before it was cleared or started afresh."""
    path = f"{job_folder}/{names.JOB_OUTPUT}/{_KEPT}/{_SERIES}"
    return _records.read(path, lambda record: str(record["id"])) if _files.is_visible(path) else None


class Kept:
    def __init__(self, job_folder: str, layout: CheckpointLayout) -> None:
        self._job_folder = job_folder
        self._layout = layout
        self._output = f"{job_folder}/{names.JOB_OUTPUT}"
        self._folder = f"{self._output}/{_KEPT}"

    # Reading

    def survey(self) -> Survey:
        listed = [name.partition("-") for name in _files.listing(self._folder)]
        seen, kept = (
            {int(n) for kind, _, n in listed if kind == wanted and n.isdigit()} for wanted in ("seen", "step")
        )
        own = _checkpoints.candidates(_checkpoints.folder_of(self._job_folder, self._layout), self._layout)
        return Survey(seen | kept, kept, {step for step, _ in own})

    def has(self, step: int) -> bool:
        return _files.is_visible(self._copy(step)) or self._original(step) is not None

    def newest(self) -> int | None:
        found = _checkpoints.newest_whole(self._job_folder, self._layout)
        return None if found is None else found.step

    def ever_whole(self) -> set[int]:
        found = self.survey()
        return found.seen | {step for step in found.named - found.seen if self._original(step)}

    def flaw_of(self, step: int) -> str:
        found = _checkpoints.checkpoints(self._job_folder, self._layout)
        return next((one.flaw for one in found if one.step == step), "")

    def location(self, step: int, finished: bool) -> str:
        """Where to read it. That is its usual name, unless a script that knows no pins may yet delete it there."""
        usual = self._usual(step)
        if _files.is_visible(usual) and (finished or self._layout.pattern is not None or _checkpoints.is_ours(usual)):
            return usual
        return self._copy(step) if _files.is_visible(self._copy(step)) else self._original(step) or usual

    def _usual(self, step: int) -> str:
        return f"{self._output}/{name_of(step)}"

    def _copy(self, step: int) -> str:
        return _checkpoints.step_path(self._folder, step)

    def _original(self, step: int) -> str | None:
        found = _checkpoints.whole_at(self._job_folder, self._layout, step)
        return None if found is None else found.path

    # Writing

    def catch_up(self) -> None:
        """Keeps what is pinned, and notes all that is whole."""
        found = self.survey()
        for step in sorted(_pins.pinned(self._job_folder, found.named - found.kept)):
            self.keep(step)
        for step in found.named - found.seen:
            if self._original(step):
                self._begin_series()
                _files.touch(f"{self._folder}/seen-{step}")

    def keep(self, step: int) -> None:
        """Does nothing unless the checkpoint is whole from the first link to the last."""
        source = None if _files.is_visible(self._copy(step)) else self._original(step)
        if source is None:
            return
        self._begin_series()
        draft = _files.draft_name(self._copy(step))
        try:
            with contextlib.suppress(FileNotFoundError):  # it is being pruned
                link_tree(source, draft)
                if _checkpoints.files_in(draft) == _checkpoints.files_in(source) and self._original(step) == source:
                    _files.touch(f"{self._folder}/seen-{step}")
                    self._publish(draft, step)
        finally:
            _files.remove_tree(draft)

    def _publish(self, draft: str, step: int) -> None:
        try:
            os.rename(draft, self._copy(step))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # else another was faster
                raise
        if self._layout.pattern is not None:
            _point(self._usual(step), self._copy(step))

    def release(self) -> None:
        """Deletes the copies that the script has pruned and that nobody needs any longer."""
        found = self.survey()
        pruned = found.kept - found.named
        for step in pruned - _pins.pinned(self._job_folder, pruned) if pruned else ():
            if os.path.islink(self._usual(step)):
                _files.remove(self._usual(step))
            with contextlib.suppress(FileNotFoundError):
                os.rename(self._copy(step), draft := _files.draft_name(self._copy(step)))  # never half a checkpoint
                _files.remove_tree(draft)

    def finish(self) -> None:
        """Nothing is pruned any more, so a link is enough to give the rest their usual names."""
        found = self.survey()
        for step in found.named - found.kept if self._layout.pattern is not None else ():
            if original := self._original(step):
                _point(self._usual(step), original)
        if (newest := self.newest()) is not None:
            _point(f"{self._output}/{LAST}", self.location(newest, finished=True))

    def set_aside(self) -> tuple[int, str]:
        """Moves all checkpoints and copies. Returns how many steps that were, and where to ("" for nowhere)."""
        found = self.survey()
        aside = _checkpoints.set_aside(self._job_folder, self._layout)[1]
        if found.seen:
            aside = aside or _checkpoints.move_aside(_checkpoints.folder_of(self._job_folder, self._layout), ())
            os.rename(self._folder, f"{aside}/{_KEPT}")
        for link in (f"{self._output}/{LAST}", *map(self._usual, found.seen | found.named)):
            if os.path.islink(link):
                _files.remove(link)
        self._begin_series()
        return len(found.named | found.kept), aside

    def withdraw(self, checkpoints: Sequence[tuple[int, str]]) -> str:
        """Moves these steps and paths aside, as if they were yet to be saved. Returns where to.

        Their copies go too: they are the same files, and would pass for the step when it is saved again.
        """
        folder = _checkpoints.folder_of(self._job_folder, self._layout)
        self._begin_series()
        aside = _checkpoints.move_aside(folder, [path for _, path in checkpoints])
        for step, _ in checkpoints:
            if os.path.islink(self._usual(step)):
                _files.remove(self._usual(step))
            if _files.is_visible(self._copy(step)):
                os.renames(self._copy(step), _checkpoints.step_path(f"{aside}/{_KEPT}", step))
            _files.remove(f"{self._folder}/seen-{step}")
        return aside

    def refresh(self) -> None:
        _files.refresh(self._folder)

    def _begin_series(self) -> None:
        if _SERIES not in _files.listing(self._folder):
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._folder)  # never the job's folder: it was removed
            _files.publish(f"{self._folder}/{_SERIES}", _records.encode({"id": os.urandom(8).hex()}))


def _point(link: str, target: str) -> None:
    _files.point_link(link, os.path.relpath(target, os.path.dirname(link)))
