"""Hosts that a user's rule has blamed for a failure. Trainings keep off them for a while."""

import time
import urllib.parse
from typing import Any, NamedTuple

from sisyphus.store import _files, _records
from sisyphus.store._job_folder import work_dir_path
from sisyphus.store._sharing import why_unwritable
from sisyphus.store._task_files import PRIVATE


class _Blame(NamedTuple):
    host: str
    until: float
    log: str

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "_Blame":
        return _records.build(cls, data)


def blame(host: str, for_s: float, log: str) -> None:
    if why := why_unwritable(_folder()):
        _files.append_line(log, f"Other jobs will not know to keep off {host}: {why}")
        return
    _files.make_folder(_folder())
    record = _records.encode(_Blame(host, time.time() + for_s, log))
    _files.write_atomically(f"{_folder()}/{urllib.parse.quote(host, safe='')}", record)


def current() -> list[str]:
    return sorted(one.host for one in _blames() if one.until > time.time())


def expired() -> list[str]:
    return sorted(one.host for one in _blames() if one.until <= time.time())


def _blames() -> list[_Blame]:
    names = (name for name in _files.listing(_folder()) if not _files.is_draft(name))
    found = []
    for name in names:
        with _records.passing_over_newer():
            found.append(_records.read(f"{_folder()}/{name}", _Blame.parse))
    return [one for one in found if one is not None]


def _folder() -> str:
    return f"{work_dir_path()}/{PRIVATE}/faulty_hosts"
