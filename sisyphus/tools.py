"""Helpers for recipes."""

import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.base import masking, units
from sisyphus.base.import_hook import sitecustomize as import_hook
from sisyphus.delayed_ops import DelayedBase
from sisyphus.identity.path_search import find_paths
from sisyphus.model import task_context
from sisyphus.model.environment import EnvironmentModifier as EnvironmentModifier  # saved jobs name it here
from sisyphus.store.run_records import Journal

__all__ = [
    "cache_result",
    "execute_in_dir",
    "extract_paths",
    "hardlink_or_copy",
    "sh",
    "sis_hash",
    "str_to_GB",
    "str_to_hours",
    "try_get",
]


def sh(
    command: str,
    capture_output: bool = False,
    pipefail: bool = True,
    executable: str | None = None,
    except_return_codes: Collection[int] = (0,),
    sis_quiet: bool = False,
    sis_replace: Mapping[str, Any] = {},
    include_stderr: bool = False,
    **kwargs: Any,
) -> str | None:
    """Formats `command` with the given fields and runs it in bash. Fields are inserted as they are, unquoted."""
    import subprocess

    command = command.format(**{**sis_replace, **kwargs})
    secrets = masking.secret_values()
    if not sis_quiet:
        shown = masking.masked_values(command, secrets)
        logging.info("Run in shell%s: %s", " (capture output)" if capture_output else "", shown)
    if Journal.current is not None:
        Journal.current.add([command])
    if executable is None and pipefail:
        command = f"set -ueo pipefail && {command}"
    log_offset = 0
    with contextlib.suppress(OSError):
        log_offset = os.fstat(2).st_size
    result = subprocess.run(
        command if executable else _logging_imports() + command,
        shell=True,
        executable=executable or "/bin/bash",
        stdout=subprocess.PIPE if capture_output else None,
        stderr=subprocess.STDOUT if include_stderr else None,
    )
    if result.returncode and result.returncode not in except_return_codes:
        shown = masking.masked_values(command, secrets)
        error = subprocess.CalledProcessError(result.returncode, shown, result.stdout, result.stderr)
        vars(error)["log_offset"] = log_offset  # so that no earlier command's words are taken for the cause
        raise error
    return result.stdout.decode() if capture_output else None


def _logging_imports() -> str:
    """For bash, in a task: after this, each Python tells which local modules may make the job stale."""
    import shlex

    context = task_context.current()
    if context is None or not context.import_logs:
        return ""
    logs, folder = shlex.quote(context.import_logs), shlex.quote(import_hook.FOLDER)
    return f'export {import_hook.VARIABLE}={logs} PYTHONPATH={folder}"${{PYTHONPATH:+:$PYTHONPATH}}"; '


def extract_paths(args: Any) -> set[Any]:
    """All paths and variables inside `args`."""
    return find_paths(args)


def sis_hash(obj: Any) -> str:
    return gs.SIS_HASH(obj)


def try_get(v: Any) -> Any:
    """The value of a path, variable or delayed expression; anything else as it is."""
    return v.get() if isinstance(v, DelayedBase) else v


def str_to_GB(m: Any) -> float:
    return units.gigabytes(m)


def str_to_hours(t: Any) -> float:
    return units.hours(t)


@contextlib.contextmanager
def execute_in_dir(workdir: str | os.PathLike[str]) -> Iterator[None]:
    before = os.getcwd()
    os.chdir(workdir)
    try:
        yield
    finally:
        os.chdir(before)


def cache_result(
    cache_time: float = 30, force_update: str | None = None, clear_cache: str | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Memoises for `cache_time` seconds. The other two name keywords that refresh or drop a call's entry."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        entries: dict[str, tuple[float, Any]] = {}

        @functools.wraps(function)
        def cached(*args: Any, **kwargs: Any) -> Any:
            refresh = force_update is not None and kwargs.pop(force_update, False)
            drop = clear_cache is not None and kwargs.pop(clear_cache, False)
            key = repr((args, sorted(kwargs.items())))
            if drop:
                entries.pop(key, None)
                return None
            if refresh or key not in entries or time.monotonic() - entries[key][0] > cache_time:
                entries[key] = (time.monotonic(), function(*args, **kwargs))
            return entries[key][1]

        return cached

    return decorate


def hardlink_or_copy(src: str, dst: str, use_symlink_instead_of_copy: bool = False) -> None:
    """Mirrors a tree with hard links, falling back on copies or symbolic links across filesystems."""
    import shutil

    def mirror(source: str, target: str) -> None:
        try:
            os.link(source, target)
        except FileExistsError:
            raise
        except OSError:
            if use_symlink_instead_of_copy:
                os.symlink(os.path.abspath(source), target)
            else:
                shutil.copy2(source, target)

    shutil.copytree(src, dst, symlinks=True, copy_function=mirror, dirs_exist_ok=True)
