"""A job carries its tag in the name of its standard input, an empty file.

Slurm has no field for a program's own use. Sites read or rewrite the comment, and users choose the name and the output.
"""

import os

from sisyphus.engines.batch.tags import Tag
from sisyphus.store import filesystem

_LONGEST_NAME = 128  # well within any filesystem's limit


def path(folder: str, tag: Tag) -> str:
    """The tag of a large bundle is spread over nested folders."""
    text = str(tag)
    return os.path.join(folder, *(text[start : start + _LONGEST_NAME] for start in range(0, len(text), _LONGEST_NAME)))


def create(folder: str, tag: Tag) -> None:
    file = path(folder, tag)
    filesystem.make_folder(os.path.dirname(file))
    filesystem.write_atomically(file, b"")


def tag_in(file: str) -> Tag | None:
    return Tag.parse(file[file.rfind("uphill:") :].replace("/", ""))
