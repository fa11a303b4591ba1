"""Where a scheduler writes about an allocation that several jobs share. Any of their own folders may go away."""

import contextlib
import functools
import os

from sisyphus.store import _files
from sisyphus.store._job_folder import work_dir_path
from sisyphus.store._task_files import PRIVATE

_KEPT_FOR_S = 30 * 24 * 3600


def bundle_logs() -> str:
    return os.path.join(work_dir_path(), PRIVATE, "bundles")


def prepare_bundle_logs() -> None:
    _files.make_folder(bundle_logs())
    _remove_old(bundle_logs())


@functools.cache
def _remove_old(folder: str) -> None:
    for name in _files.listing(folder):
        if _files.age_s(f"{folder}/{name}") > _KEPT_FOR_S:
            with contextlib.suppress(OSError):
                _files.remove_tree(f"{folder}/{name}")
