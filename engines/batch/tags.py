"""The tag that a job carries, by which any manager recognises our submissions in the queue."""

import hashlib
import os
import re
from base64 import urlsafe_b64encode
from collections.abc import Sequence
from typing import NamedTuple

LARGEST_BUNDLE = 100  # its tag names every member, and is part of a path

_KEY_LENGTH = 8
_TAG = re.compile(r"uphill:([0-9a-f]+):(?:(\d+)|bundle):([\w-]+)")


def key_of(work_dir: str, name: str, task_id: int | None = None) -> str:
    """Stands for a task, or for one id of it, in one work directory."""
    return urlsafe_b64encode(hashlib.sha256(os.fsencode(f"{work_dir}/{name}#{task_id}")).digest()).decode()[
        :_KEY_LENGTH
    ]


class Tag(NamedTuple):
    token: str  # unique to one submission; the jobs of a chain share it
    offset: int | None  # task id less array index; None for a bundle
    keys: Sequence[str]  # of the array's task, or of each id in the bundle

    @classmethod
    def new(cls, offset: int | None, keys: Sequence[str]) -> "Tag":
        return cls(os.urandom(6).hex(), offset, keys)

    @classmethod
    def parse(cls, text: str) -> "Tag | None":
        match = _TAG.match(text)
        if match is None:
            return None
        keys = [match[3][start : start + _KEY_LENGTH] for start in range(0, len(match[3]), _KEY_LENGTH)]
        return cls(match[1], None if match[2] is None else int(match[2]), keys)

    def __str__(self) -> str:
        return f"uphill:{self.token}:{'bundle' if self.offset is None else self.offset}:{''.join(self.keys)}"
