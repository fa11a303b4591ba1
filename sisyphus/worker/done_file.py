"""Tells a done_file that this run has written from one that an earlier run has left."""

import os

from sisyphus.store import filesystem
from sisyphus.store.board import ALERTED, Board

_EARLIER = "uphill: the done_file before this run"


def note_earlier(board: Board, done_file: str | None) -> None:
    if done_file is not None and (version := _version(done_file)) is not None:
        board.set(_EARLIER, version)


def settled_flags(board: Board, done_file: str | None) -> frozenset[str]:
    """After a signal, only a new done_file counts as DONE. With no signal, a script may find nothing left to do."""
    flags = board.settled_flags(done_file)
    if done_file is not None and ALERTED in flags and board.get(_EARLIER) == _version(done_file):
        return board.flags()
    return flags


def _version(path: str) -> list[int] | None:
    if not filesystem.is_visible(path):
        return None
    filesystem.forget_size(path)
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns]
