"""Finds a training's whole checkpoints by their files alone, so that no manager imports torch."""

import contextlib
import functools
import itertools
import os
import re
import string
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from sisyphus import global_constants as names
from sisyphus.base import filesystem, versioned_json
from sisyphus.base.errors import UserError
from sisyphus.checkpoints import wholeness, world_sizes
from sisyphus.store.records import CheckpointLayout

OUT, CHECKPOINTS = "out", "checkpoints"  # a training's folders under output/

# In a checkpoint that sisyphus.training wrote. Its roles are folders, whose names have no dot.
BEGUN = "uphill.begun"  # there from the first moment, which tells it from a script's own step-N
WHOLE = "uphill.whole"  # written last: the size and the checksums of every file
RECOVER_INFO = "recover_info.json"
_STEP = re.compile(r"step-(\d+)")
_RANK_WITH_SEPARATOR = re.compile(r"[-_.]\{rank[^}]*\}")


def fields(pattern: str) -> list[str]:
    """The names in braces. Raises ValueError if the braces do not pair up."""
    return [name for _, name, _, _ in string.Formatter().parse(pattern) if name is not None]


@functools.lru_cache(maxsize=256)
def _expression(part: str) -> re.Pattern[str]:
    pieces = [r"(?!\.)"] if part.startswith("*") else []  # as in a shell; drafts are hidden files
    for text, name, _, _ in string.Formatter().parse(part):
        pieces.append(".*?".join(map(re.escape, text.split("*"))))
        if name is not None:
            pieces.append(r"([0-9]+)")
    return re.compile("".join(pieces))


def matches(folder: str, pattern: str) -> list[tuple[int, str]]:
    """Each path below `folder` that fits, with the number that stands for `{step}`."""
    found = [(0, folder)]
    for part in pattern.split("/"):
        expression = _expression(part)
        found = [
            (int(match[1]) if match.groups() else step, f"{parent}/{match[0]}")
            for step, parent in found
            for match in filter(None, map(expression.fullmatch, filesystem.listing(parent)))
        ]
    return found


def first_missing(folder: str, wanted: str, world_size: int) -> str | None:
    """`wanted` names something in `folder`, or with `{rank}` something for each rank."""
    names = [wanted.format(rank=rank) for rank in range(world_size if fields(wanted) else 1)]
    listed = filesystem.listing(folder)
    if world_size == 1 and _RANK_WITH_SEPARATOR.sub("", wanted) in listed:  # as Hugging Face Trainer names them
        return None
    for name in names:
        literal = name.replace("{", "{{").replace("}", "}}")
        if name not in listed and not matches(folder, literal):
            return name
    return None


class Checkpoint(NamedTuple):
    step: int
    path: str
    flaw: str = ""  # why it is not whole


class _Contents(NamedTuple):
    sizes: dict[str, int]
    blocks: list[wholeness.FileBlock]  # none in a checkpoint that was saved without checksums

    @classmethod
    def parse(cls, record: dict[str, Any]) -> "_Contents":
        sizes = dict(record["sizes"])
        if "checksums" not in record:
            return cls(sizes, [])
        return cls(sizes, [b for name in sizes for b in wholeness.blocks(name, sizes[name], record["checksums"][name])])


def root_of(job_folder: str, layout: CheckpointLayout) -> str:
    return f"{job_folder}/{names.JOB_OUTPUT}/{CHECKPOINTS if layout.pattern is None else OUT}"


def job_folder_of(folder: str) -> str | None:
    """The job whose checkpoint folder this is, going by the path alone."""
    job_folder = folder.removesuffix(f"/{names.JOB_OUTPUT}/{CHECKPOINTS}")
    return None if job_folder == folder else job_folder


def step_path(folder: str, step: int) -> str:
    return f"{folder}/step-{step}"


def checkpoints(job_folder: str, layout: CheckpointLayout) -> list[Checkpoint]:
    """Whole or not, the newest first."""
    return list(in_folder(root_of(job_folder, layout), layout))


def newest_whole(job_folder: str, layout: CheckpointLayout) -> Checkpoint | None:
    return next((one for one in in_folder(root_of(job_folder, layout), layout) if not one.flaw), None)


def whole_at(job_folder: str, layout: CheckpointLayout, step: int) -> Checkpoint | None:
    paths = [path for found, path in candidates(root_of(job_folder, layout), layout) if found == step]
    return next((Checkpoint(step, path) for path in paths if not flaw_of(path, layout)), None)


def in_folder(folder: str, layout: CheckpointLayout) -> Iterator[Checkpoint]:
    """The newest first. Each is examined only when it is asked for."""
    return (Checkpoint(step, path, flaw_of(path, layout)) for step, path in candidates(folder, layout))


def candidates(folder: str, layout: CheckpointLayout) -> list[tuple[int, str]]:
    """Steps and paths by name alone, the newest first."""
    if layout.pattern is not None:
        return sorted(matches(folder, layout.pattern), reverse=True)
    found = filter(None, map(_STEP.fullmatch, filesystem.listing(folder)))
    return sorted(((int(match[1]), f"{folder}/{match[0]}") for match in found), reverse=True)


def is_ours(path: str) -> bool:
    return not filesystem.listing(path).isdisjoint((BEGUN, WHOLE))


def was_finished(path: str) -> bool:
    """Whether sisyphus.training has saved it to the end. Any flaw is then damage."""
    return WHOLE in filesystem.listing(path)


def has_checksums(path: str) -> bool:
    return bool(blocks_of(path, [RECOVER_INFO]))


def blocks_of(path: str, parts: Collection[str]) -> list[wholeness.FileBlock]:
    """Those with checksums, in these roles or files."""
    contents = versioned_json.read(f"{path}/{WHOLE}", _Contents.parse) if was_finished(path) else None
    return [] if contents is None else [block for block in contents.blocks if block.file.partition("/")[0] in parts]


def refuse_to_start_over(flawed: Sequence[Checkpoint]) -> None:
    """For when there is no other. Whether to repeat a whole training is for the user to say."""
    if damaged := [one for one in flawed if was_finished(one.path)]:
        folder = os.path.dirname(damaged[0].path)
        flaws = "; ".join(f"{os.path.basename(one.path)}: {one.flaw}" for one in damaged)
        raise UserError(
            f"Every checkpoint in {folder} is damaged ({flaws}). "
            "Restore one from a backup, or move them away to start over."
        )


def flaw_of(path: str, layout: CheckpointLayout) -> str:
    """Why a checkpoint is not whole, or nothing. Checksums are left to whoever loads it."""
    try:
        if is_ours(path):
            return _flaw_of_ours(path)
        if layout.pattern is not None:
            return _flaw_of_theirs(path, layout)
        os.lstat(path)  # a script's own step-N is whole once it has that name
    except (FileNotFoundError, NotADirectoryError) as error:
        return f"{os.path.relpath(error.filename, os.path.dirname(path))} is missing"
    return ""


def _flaw_of_ours(path: str) -> str:
    if not was_finished(path):
        return "its save did not finish"
    contents = versioned_json.read(f"{path}/{WHOLE}", _Contents.parse)
    if contents is None:
        return f"{WHOLE} is damaged"
    for name, size in contents.sizes.items():
        actual = os.path.getsize(f"{path}/{name}")
        if actual != size:
            return f"{name} has {actual} bytes instead of {size}"
    return ""


def _writers_of(path: str, pattern: str, full_size: int) -> int:
    """How many ranks have written it."""
    root, *parts = path.rsplit("/", pattern.count("/") + 1)
    found = (_expression(wanted).fullmatch(part) for wanted, part in zip(pattern.split("/"), parts, strict=False))
    step = next((int(match[1]) for match in found if match and match.groups()), None)
    job_folder = root.removesuffix(f"/{names.JOB_OUTPUT}/{OUT}")
    return full_size if step is None else world_sizes.at(job_folder, step, full_size)


def _flaw_of_theirs(path: str, layout: CheckpointLayout) -> str:
    for wanted in layout.complete:
        writers = _writers_of(path, str(layout.pattern), layout.world_size) if fields(wanted) else layout.world_size
        if missing := first_missing(path, wanted, writers):
            return f"{missing} is missing"
    if not os.path.isdir(path):
        return "it is cut short" if not os.path.getsize(path) or wholeness.is_truncated(path) else ""
    if not (files := files_in(path)):
        return "it is empty"
    cut = next((name for name in files if wholeness.is_truncated(f"{path}/{name}")), None)
    return "" if cut is None else f"{cut} is cut short"


def files_in(folder: str) -> list[str]:
    """All below it, by their relative names."""
    paths = (f"{parent}/{name}" for parent, _, files in os.walk(folder) for name in files)
    return sorted(os.path.relpath(path, folder) for path in paths if os.path.isfile(path))


def look_again(job_folder: str, layout: CheckpointLayout) -> None:
    """Before anything is decided: this host may remember a checkpoint as it was while another host was writing it."""
    folder = root_of(job_folder, layout)
    filesystem.refresh(folder)
    for one in in_folder(folder, layout):
        if not one.flaw:
            return
        filesystem.forget_size(one.path)
        for parent, _, files in os.walk(one.path):
            filesystem.refresh(parent)
            for name in files:
                filesystem.forget_size(f"{parent}/{name}")


def set_aside_broken(job_folder: str, layout: CheckpointLayout) -> tuple[list[Checkpoint], str]:
    """Before a restart: moves a script's own checkpoints that are newer than the newest whole one.

    A framework would save into the remains, or under another name beside them. Ours replace theirs themselves.
    """
    folder = root_of(job_folder, layout)
    broken = []
    for one in in_folder(folder, layout) if layout.pattern is not None else ():
        if not one.flaw:
            break
        broken.append(one)
    return broken, move_aside(folder, [one.path for one in broken]) if broken else ""


def move_aside(folder: str, paths: Iterable[str]) -> str:
    """Moves paths below `folder` into a new folder beside it, which it returns."""
    import shutil

    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            os.mkdir(aside := f"{folder}.aside.{number:04d}")
            break
    for path in paths:
        target = f"{aside}/{os.path.relpath(path, folder)}"
        filesystem.make_folder(os.path.dirname(target))
        shutil.move(path, target)
    return aside
