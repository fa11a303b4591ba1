"""Keeps the checkpoints that other jobs need: pins say which, and hard-linked copies outlive the script's pruning.

A holder is any text that names who needs it, such as a job id. A pin lasts until its holder releases it.

The training's node 0 and any manager may work here at once, so each change is one rename or link.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sisyphus import global_constants as names
from sisyphus.base import filesystem, versioned_json
from sisyphus.base.filesystem import link_tree
from sisyphus.base.settings_files import PRIVATE
from sisyphus.checkpoints import finding
from sisyphus.store import metrics_file
from sisyphus.store.records import CheckpointLayout
from sisyphus.store.task_files import PINS

_EVERY, _RELEASED = "every", "released"
LAST = "last_checkpoint"  # under output/
_KEPT = f"{finding.CHECKPOINTS}.kept"
_SERIES = "series.json"


def pin(job_folder: str, holder: str, step: int | None = None) -> None:
    """None pins every step, also those to come. Pin first and then look: a checkpoint that is there then stays."""
    if step is not None:
        filesystem.remove(_path(job_folder, holder, f"{_RELEASED}-{step}"))
    _write(job_folder, holder, _EVERY if step is None else str(step))


def unpin(job_folder: str, holder: str, step: int | None = None) -> None:
    """Releases one step, even of a pin on every step. None releases all that the holder has."""
    listed = filesystem.listing(_folder(job_folder))
    if step is None:
        for name in sorted(listed):  # "every" goes before its exceptions
            if name.endswith(f".{_key(holder)}"):
                filesystem.remove(f"{_folder(job_folder)}/{name}")
        return
    if f"{_EVERY}.{_key(holder)}" in listed:
        _write(job_folder, holder, f"{_RELEASED}-{step}")
    filesystem.remove(_path(job_folder, holder, str(step)))


def pinned(job_folder: str, steps: Iterable[int]) -> set[int]:
    """Those of `steps` that someone needs."""
    listed = filesystem.listing(_folder(job_folder))
    pins = [name.partition(".") for name in listed]
    single = {what for what, _, _ in pins}
    wanting_all = [key for what, _, key in pins if what == _EVERY]
    return {
        step
        for step in steps
        if str(step) in single or any(f"{_RELEASED}-{step}.{key}" not in listed for key in wanting_all)
    }


def _write(job_folder: str, holder: str, what: str) -> None:
    if f"{what}.{_key(holder)}" not in filesystem.listing(_folder(job_folder)):
        filesystem.make_folder(_folder(job_folder))
        filesystem.write_atomically(_path(job_folder, holder, what), versioned_json.encode({"holder": holder}))


def _folder(job_folder: str) -> str:
    return f"{job_folder}/{PRIVATE}/{PINS}"


def _path(job_folder: str, holder: str, what: str) -> str:
    return f"{_folder(job_folder)}/{what}.{_key(holder)}"


def _key(holder: str) -> str:
    return hashlib.sha256(holder.encode(errors="backslashreplace")).hexdigest()[:16]


class Survey(NamedTuple):
    """Sets of steps."""

    seen: set[int]  # were whole at some time
    kept: set[int]
    named: set[int]  # the script has something of that name, whole or not


def name_of(step: int) -> str:
    """Under output/, whatever the script's own layout."""
    return finding.step_path(finding.CHECKPOINTS, step)


def series_of(job_folder: str) -> str | None:
    """Tells this training's checkpoints from those that it had before it was cleared or started afresh."""
    path = f"{job_folder}/{names.JOB_OUTPUT}/{_KEPT}/{_SERIES}"
    return versioned_json.read(path, lambda record: str(record["id"])) if filesystem.is_visible(path) else None


class KeptCheckpoints:
    def __init__(self, job_folder: str, layout: CheckpointLayout) -> None:
        self._job_folder = job_folder
        self._layout = layout
        self._output = f"{job_folder}/{names.JOB_OUTPUT}"
        self._folder = f"{self._output}/{_KEPT}"

    # Reading

    def survey(self) -> Survey:
        listed = [name.partition("-") for name in filesystem.listing(self._folder)]
        seen = {int(n) for kind, _, n in listed if kind == "seen" and n.isdigit()}
        kept = {int(n) for kind, _, n in listed if kind == "step" and n.isdigit()}
        own = finding.candidates(finding.root_of(self._job_folder, self._layout), self._layout)
        return Survey(seen | kept, kept, {step for step, _ in own})

    def has(self, step: int) -> bool:
        return filesystem.is_visible(self._copy(step)) or self._original(step) is not None

    def newest(self) -> int | None:
        found = finding.newest_whole(self._job_folder, self._layout)
        return None if found is None else found.step

    def ever_whole(self) -> set[int]:
        found = self.survey()
        return found.seen | {step for step in found.named - found.seen if self._original(step)}

    def flaw_of(self, step: int) -> str:
        found = finding.checkpoints(self._job_folder, self._layout)
        return next((one.flaw for one in found if one.step == step), "")

    def location(self, step: int, finished: bool) -> str:
        """Where to read it. That is its usual name, unless a script that knows no pins may yet delete it there."""
        usual = self._usual(step)
        if filesystem.is_visible(usual) and (finished or self._layout.pattern is not None or finding.is_ours(usual)):
            return usual
        return self._copy(step) if filesystem.is_visible(self._copy(step)) else self._original(step) or usual

    def _usual(self, step: int) -> str:
        return f"{self._output}/{name_of(step)}"

    def _copy(self, step: int) -> str:
        return finding.step_path(self._folder, step)

    def _original(self, step: int) -> str | None:
        found = finding.whole_at(self._job_folder, self._layout, step)
        return None if found is None else found.path

    # Writing

    def catch_up(self) -> None:
        """Keeps what is pinned, and notes all that is whole."""
        found = self.survey()
        for step in sorted(pinned(self._job_folder, found.named - found.kept)):
            self.keep(step)
        for step in found.named - found.seen:
            if self._original(step):
                self._begin_series()
                filesystem.touch(f"{self._folder}/seen-{step}")

    def keep(self, step: int) -> None:
        """Does nothing unless the checkpoint is whole from the first link to the last."""
        source = None if filesystem.is_visible(self._copy(step)) else self._original(step)
        if source is None:
            return
        self._begin_series()
        with filesystem.draft_beside(self._copy(step)) as draft, contextlib.suppress(FileNotFoundError):  # if pruned
            link_tree(source, draft)
            if finding.files_in(draft) == finding.files_in(source) and self._original(step) == source:
                filesystem.touch(f"{self._folder}/seen-{step}")
                filesystem.rename_unless_taken(draft, self._copy(step))
                if self._layout.pattern is not None:
                    _point(self._usual(step), self._copy(step))

    def release(self) -> None:
        """Deletes the copies that the script has pruned and that nobody needs any longer."""
        found = self.survey()
        pruned = found.kept - found.named
        for step in pruned - pinned(self._job_folder, pruned) if pruned else ():
            if os.path.islink(self._usual(step)):
                filesystem.remove(self._usual(step))
            with contextlib.suppress(FileNotFoundError):
                os.rename(self._copy(step), draft := filesystem.draft_name(self._copy(step)))  # never half a checkpoint
                filesystem.remove_tree(draft)

    def finish(self) -> None:
        """Nothing is pruned any more, so a link is enough to give the rest their usual names."""
        found = self.survey()
        for step in found.named - found.kept if self._layout.pattern is not None else ():
            if original := self._original(step):
                _point(self._usual(step), original)
        if (newest := self.newest()) is not None:
            _point(f"{self._output}/{LAST}", self.location(newest, finished=True))

    def set_aside(self) -> tuple[int, str]:
        """Moves all checkpoints, copies and metrics. Returns how many steps, and where to ("" for nowhere)."""
        found = self.survey()
        folder = finding.root_of(self._job_folder, self._layout)
        metrics = metrics_file.file_of(self._job_folder)
        paths = [path for _, path in finding.candidates(folder, self._layout)]
        has_metrics = filesystem.is_visible(metrics)
        aside = finding.move_aside(folder, paths) if paths or has_metrics or found.seen else ""
        if has_metrics:
            os.rename(metrics, f"{aside}/{metrics_file.NAME}")
        if found.seen:
            os.rename(self._folder, f"{aside}/{_KEPT}")
        for link in (f"{self._output}/{LAST}", *map(self._usual, found.seen | found.named)):
            if os.path.islink(link):
                filesystem.remove(link)
        self._begin_series()
        return len(found.named | found.kept), aside

    def withdraw(self, checkpoints: Sequence[tuple[int, str]]) -> str:
        """Moves these steps and paths aside, as if they were yet to be saved. Returns where to.

        Their copies go too: they are the same files, and would pass for the step when it is saved again.
        """
        folder = finding.root_of(self._job_folder, self._layout)
        self._begin_series()
        aside = finding.move_aside(folder, [path for _, path in checkpoints])
        for step, _ in checkpoints:
            if os.path.islink(self._usual(step)):
                filesystem.remove(self._usual(step))
            if filesystem.is_visible(self._copy(step)):
                os.renames(self._copy(step), finding.step_path(f"{aside}/{_KEPT}", step))
            filesystem.remove(f"{self._folder}/seen-{step}")
        return aside

    def refresh(self) -> None:
        filesystem.refresh(self._folder)

    def _begin_series(self) -> None:
        if _SERIES not in filesystem.listing(self._folder):
            filesystem.make_subfolder(self._folder)
            filesystem.publish(f"{self._folder}/{_SERIES}", versioned_json.encode({"id": os.urandom(8).hex()}))


def _point(link: str, target: str) -> None:
    filesystem.point_link(link, os.path.relpath(target, os.path.dirname(link)))
