"""Hosts that a user's rule has blamed for a failure. Trainings keep off them for a while."""

import time
import urllib.parse
from typing import NamedTuple

from sisyphus.base import filesystem, versioned_json
from sisyphus.base.errors import why_unwritable
from sisyphus.base.settings_files import private_folder


class _Blame(NamedTuple):
    host: str
    until: float
    log: str


def blame(host: str, for_s: float, log: str) -> None:
    if why := why_unwritable(_folder()):
        filesystem.append_line(log, f"Other jobs will not know to keep off {host}: {why}")
        return
    filesystem.make_folder(_folder())
    record = versioned_json.encode(_Blame(host, time.time() + for_s, log))
    filesystem.write_atomically(f"{_folder()}/{urllib.parse.quote(host, safe='')}", record)


def current() -> list[str]:
    return sorted(one.host for one in _blames() if one.until > time.time())


def expired() -> list[str]:
    return sorted(one.host for one in _blames() if one.until <= time.time())


def _blames() -> list[_Blame]:
    names = (name for name in filesystem.listing(_folder()) if not filesystem.is_draft(name))
    found = []
    for name in names:
        with versioned_json.passing_over_newer():
            found.append(versioned_json.read_flat(f"{_folder()}/{name}", _Blame))
    return [one for one in found if one is not None]


def _folder() -> str:
    return private_folder("faulty_hosts")
