"""How this process was started, what it is, and the command that starts another `sis` like it."""

import importlib
import os
import sys

from sisyphus.global_constants import CMD_WORKER

CONTEXT_VARIABLE = "UPHILL_CONTEXT"
PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
BRIDGE_SCRIPT = os.path.join(PACKAGE_FOLDER, "worker", "bridge", "sisyphus.py")  # for another environment's Python
_OWN_SCRIPT = os.path.join(PACKAGE_FOLDER, "__main__.py")


def _started_as_module() -> bool:
    arguments = sys.orig_argv
    return "-m" in arguments[:-1] and arguments[arguments.index("-m") + 1] == "sisyphus"


def _started_as_script() -> bool:
    script = sys.argv[0] if sys.argv else ""
    return os.path.basename(script) in ("sis", "sisyphus") or os.path.abspath(script) in (_OWN_SCRIPT, BRIDGE_SCRIPT)


def started_as_sis() -> bool:
    return _started_as_script() or _started_as_module()


def started_as_worker() -> bool:
    """Not so in a child that multiprocessing has spawned, although that is given its parent's sys.argv."""
    return started_as_sis() and sys.argv[1:2] == [CMD_WORKER] and CMD_WORKER in sys.orig_argv


def default_command() -> list[str]:
    if _started_as_module():
        return [sys.executable, "-m", "sisyphus"]
    # A user's own script that imports us must not be started again as a worker.
    return [sys.executable, sys.argv[0] if _started_as_script() else _OWN_SCRIPT]


def in_worker() -> bool:
    return bool(getattr(sys.modules.get("sisyphus.toolkit"), "_sis_running_in_worker", False))


def in_task() -> bool:
    """In its process, or in one that it has started."""
    return CONTEXT_VARIABLE in os.environ


def in_manager() -> bool:
    return bool(getattr(sys.modules.get("sisyphus.toolkit"), "_sis_running_in_manager", False))


def become(role: str) -> None:
    setattr(importlib.import_module("sisyphus.toolkit"), f"_sis_running_in_{role}", True)
