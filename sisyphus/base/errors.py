"""Errors addressed to the user, and tracebacks that show the user's code instead of ours."""

import errno
import functools
import os
import shlex
import stat
import sys
import traceback
from types import FrameType
from typing import TypeGuard

from sisyphus.base.invocation import PACKAGE_FOLDER
from sisyphus.base.process import user_name

_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")
_LONGEST_QUOTE = 200
_OTHER_FILESYSTEM = "Make work a link to a folder on a filesystem with hard and symbolic links"
_DISK_REMEDIES = {
    errno.ENOSPC: "Free some space there",
    errno.EDQUOT: "Free some space there, or ask for a higher quota",
    errno.EROFS: "Have that disk mounted for writing",
    errno.EOPNOTSUPP: _OTHER_FILESYSTEM,
}


class UserError(Exception):
    """The message says what is wrong, why and what to do. It needs no traceback of ours."""


class CannotStart(UserError):
    """Something that a task needs is missing on its host, and another try would miss it too."""


class UserTypeError(UserError, TypeError):
    pass


class UserAttributeError(UserError, AttributeError):
    pass


class BadValue(UserError, ValueError, AssertionError):
    """Also an AssertionError, which is what recipes written for the original expect."""


def excerpt(text: str) -> str:
    """Quotes a user's text of any length."""
    return repr(text) if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]!r}..."


@functools.cache
def _our_folders() -> tuple[str, ...]:
    mounted = [os.path.realpath(os.path.join(PACKAGE_FOLDER, name)) for name in ("engines", "jobs")]
    return tuple(folder + os.sep for folder in (PACKAGE_FOLDER, *mounted))


@functools.cache
def is_our_source(filename: str) -> bool:
    return filename.startswith((*_our_folders(), "<frozen importlib", "<uphill"))


def is_installed(path: str) -> bool:
    """Whether it is a folder into which packages are installed, or lies in one."""
    return "/site-packages/" in f"{path}/" or "/dist-packages/" in f"{path}/"


def is_standard_library(filename: str) -> bool:
    return filename.startswith("<frozen") or (filename.startswith(_STANDARD_LIBRARY) and not is_installed(filename))


@functools.cache
def _is_users(filename: str) -> bool:
    return not (is_our_source(filename) or is_standard_library(filename))


def is_local_source(filename: str) -> bool:
    """Neither ours, nor Python's, nor of an installed package."""
    return not (is_our_source(filename) or is_standard_library(filename) or is_installed(filename))


def user_line(callers: int = 0) -> str:
    """The file and line of the user's code that called us, or nothing. So many `callers` are known to be ours."""
    frame: FrameType | None = sys._getframe(1 + callers)
    while frame is not None and not _is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return "" if frame is None else source_line(frame.f_code.co_filename, frame.f_lineno)


@functools.cache
def source_line(filename: str, number: int) -> str:
    return f"{filename.removeprefix(os.getcwd() + os.sep)}:{number}"


def _is_generated(frame: traceback.FrameSummary) -> bool:
    """As by a dataclass."""
    return (frame.filename, frame.name) == ("<string>", "__init__")


def is_denial(error: BaseException) -> TypeGuard[PermissionError]:
    """Whether our own code was refused a file. What a user's code is refused is a failure of that code."""
    if not isinstance(error, PermissionError) or not isinstance(error.filename, str):
        return False
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return is_our_source(next((file for file in reversed(files) if not is_standard_library(file)), ""))


def describe_denial(error: PermissionError) -> str:
    """Names the file or folder that is in the way, which may lie far above the one that was wanted."""
    path = error.filename2 or error.filename  # of a link or a rename, the new name
    obstacle = os.path.realpath(path)
    while not os.path.lexists(obstacle):
        obstacle = os.path.dirname(obstacle)
    readable = os.R_OK | os.X_OK if os.path.isdir(obstacle) else os.R_OK
    verb = "written" if os.access(obstacle, readable) else "read"
    if verb == "written" and os.access(obstacle, os.W_OK):
        obstacle = os.path.dirname(obstacle) if os.path.lexists(path) else obstacle
    fault = f"{path} cannot be {verb}: {error.strerror}."
    status = os.lstat(obstacle)
    if error.errno == errno.EPERM and error.filename2 and not status.st_mode & stat.S_ISVTX:
        return f"{fault} {_OTHER_FILESYSTEM}."
    subject = "It" if obstacle == os.path.realpath(path) else obstacle
    return f"{fault} {subject} {_describe_owner(obstacle)}."


def describe_unwritable(folder: str) -> str:
    return f"{os.path.relpath(folder)} is not writable for you. It {_describe_owner(folder)}"


def _describe_owner(path: str) -> str:
    """To follow its name in a sentence."""
    status = os.lstat(path)
    owner, quoted = user_name(status.st_uid), shlex.quote(path)
    is_own = status.st_uid == os.getuid()
    remedy = f"Run `chmod -R u+rwX {quoted}`" if is_own else f"Ask {owner} to run `chmod -R g+rwX {quoted}`"
    return f"belongs to {owner}, with the mode {stat.filemode(status.st_mode)}. {remedy}"


def describe_exception(error: BaseException) -> str:
    """A traceback through the user's code. One that never leaves ours is a bug of ours, and is shown whole."""
    report = traceback.TracebackException.from_exception(error)
    if is_denial(error):
        callers = [source_line(one.filename, one.lineno or 0) for one in report.stack if _is_users(one.filename)]
        return ": ".join([*callers[-1:], describe_denial(error)])
    is_our_write = not any(_is_users(frame.filename) for frame in report.stack)
    if isinstance(error, OSError) and error.errno in _DISK_REMEDIES and is_our_write:
        return f"{error.filename or 'A file'} cannot be written: {error.strerror}. {_DISK_REMEDIES[error.errno]}."
    part: traceback.TracebackException | None = report
    while part is not None:
        frames = [frame for frame in part.stack if not is_our_source(frame.filename) and not _is_generated(frame)]
        while frames and is_standard_library(frames[0].filename):
            del frames[0]
        if frames or isinstance(error, UserError | SyntaxError):
            part.stack = traceback.StackSummary.from_list(frames)
        part = part.__cause__ or part.__context__
    lines = list(report.format())
    if isinstance(error, UserError):
        lines[-len(list(report.format_exception_only())) :] = [str(error)]
    return "".join(lines).rstrip()


def why_unwritable(folder: str) -> str:
    """With the remedy. Empty unless it, or the folder in which it would be made, is another user's and closed."""
    while not os.path.exists(folder):
        folder = os.path.dirname(folder) or "."
    try:
        owner = os.stat(folder).st_uid
    except OSError:
        return ""
    if owner == os.getuid() or os.access(folder, os.W_OK):
        return ""
    return f"{describe_unwritable(folder)}, and to use `umask 002`."
