"""Tells which modules a Python imports from outside installed packages. `provenance/imports.py` is the other end.

Any Python 3 may run it as it starts, so it needs only what that has imported by then, and leaves no trace in
`sys.path` or `sys.modules`.
"""

import os
import sys

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

VARIABLE = "UPHILL_IMPORTS"  # how the names of the logs begin
FOLDER = os.path.dirname(__file__)  # for PYTHONPATH

_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")
_INSTALLED = ("/site-packages/", "/dist-packages/", "/lib-dynload/")


def is_local(module: str, file: str) -> bool:
    is_installed = file.startswith(_STANDARD_LIBRARY) or any(folder in file for folder in _INSTALLED)
    return not is_installed and module.partition(".")[0] != "sisyphus"


def absolute(file: str) -> str:
    """Links stay, since they may be pointed elsewhere, unless a ".." may follow one."""
    return os.path.realpath(file) if ".." in file else os.path.abspath(file)


def watch(note: "Callable[[str], None]") -> None:
    """Has `note` called with each local file just before it is loaded.

    A finder would miss files that are loaded by their path, and an audit hook would slow all code. These two methods
    have returned by the time that a module runs, so they show in no traceback.
    """

    def note_calls(loader: "Any", name: str) -> None:
        method = getattr(loader, name)

        def noting(self: "Any", *args: "Any", **kwargs: "Any") -> "Any":
            result = method(self, *args, **kwargs)
            try:
                file = os.fsdecode(self.path)
                if is_local(str(self.name), file):
                    note(absolute(file))
            except (OSError, AttributeError):  # no reason for an import to fail
                pass
            return result

        setattr(loader, name, noting)

    machinery = sys.modules["_frozen_importlib_external"]
    note_calls(machinery.SourceFileLoader, "path_stats")
    note_calls(machinery.ExtensionFileLoader, "__init__")


def own_log(logs: str) -> str:
    """Each host has one, because NFS loses what several hosts append to one file."""
    return logs + os.uname().nodename


def log(logs: str, file: str) -> None:
    status = os.stat(file)
    entry = b"%d %d %b\0" % (status.st_size, status.st_mtime_ns, os.fsencode(file))
    with open(own_log(logs), "a+b", buffering=0) as own:
        own.seek(0)
        if entry not in own.read():  # the other ranks, and data loaders, import the same
            own.write(entry)


if __name__ == "sitecustomize":
    _logs = os.environ.get(VARIABLE, "")
    sys.path[:] = [entry for entry in sys.path if entry != FOLDER]
    if _logs:
        watch(lambda file: log(_logs, file))
    _own_module = sys.modules.pop(__name__)
    __import__(__name__)  # the one that this hides; Python takes no offence if there is none
