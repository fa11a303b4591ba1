"""Copies that use no space."""

import errno
import os

from sisyphus.store._files import NO_HARD_LINKS

_CANNOT_LINK = (errno.EXDEV, errno.EMLINK, *NO_HARD_LINKS)


def link_tree(source: str, target: str) -> None:
    """Copies a file or folder without using space, where the filesystem allows that."""
    source = os.path.realpath(source)
    if not os.path.isdir(source):
        return link_file(source, target)
    os.mkdir(target)
    for name in os.listdir(source):
        path = f"{source}/{name}"
        if os.path.islink(path) and not os.path.isfile(path):  # of a linked file we take the content: it may be pruned
            os.symlink(os.readlink(path), f"{target}/{name}")
        else:
            link_tree(path, f"{target}/{name}")


def link_file(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in _CANNOT_LINK:
            raise
        import shutil

        shutil.copy2(source, target)
