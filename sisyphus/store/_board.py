"""What the processes of one generation tell each other and their supervisors, on any node."""

import hashlib
import json
import os
from typing import Any

from sisyphus.store import _files, _records

# Flags
DONE = "done"  # the script has said that its work is complete
ALERTED = "alerted"  # a process has learnt that it should stop, so exit 0 may only mean "saved"
WARNED = "warned"  # the time limit is near
CUT_SHORT = "cut_short"  # the ranks of a node have exited with 0, but not said done where they had to


class Board:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def raise_flag(self, flag: str) -> None:
        _files.make_folder(self._folder)
        _files.touch(f"{self._folder}/{flag}")

    def flags(self) -> frozenset[str]:
        return _files.listing(self._folder) & {DONE, ALERTED, WARNED, CUT_SHORT}

    def settled_flags(self, done_file: str | None) -> frozenset[str]:
        """Past this host's cache. A done_file that exists counts as DONE."""
        _files.refresh(self._folder)
        if done_file is not None:
            _files.refresh(os.path.dirname(done_file))
        return self.flags() | ({DONE} if done_file is not None and _files.is_visible(done_file) else frozenset())

    def set(self, name: str, value: Any) -> None:
        """`value` is anything that JSON can hold."""
        json.dumps(value)  # a record would turn anything else into text
        _files.make_folder(self._folder)
        _files.write_atomically(f"{self._folder}/{_file(name)}", _records.encode({"name": name, "value": value}))

    def get(self, name: str, default: Any = None) -> Any:
        if _file(name) not in _files.listing(self._folder):
            return default
        record = _records.read(f"{self._folder}/{_file(name)}", dict)
        return default if record is None else record["value"]


def _file(name: str) -> str:
    return f"name.{hashlib.sha256(name.encode(errors='backslashreplace')).hexdigest()[:32]}"
