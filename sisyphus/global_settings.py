"""The default settings, known to recipes as `gs`. docs/reference/settings.md explains each.

A setup's settings.py is executed in this namespace, so always read a setting at the moment it is needed.
"""

import logging  # settings files rely on finding logging, os and sys in scope
import os
import sys  # noqa: F401
import typing as _t

from sisyphus.base.invocation import default_command as _default_command
from sisyphus.global_constants import *  # noqa: F403
from sisyphus.hash import short_hash as _short_hash


def engine() -> _t.Any:
    """Builds the engine. The default runs everything on this machine's CPUs."""
    from sisyphus.engines import LocalEngine

    if ENGINE_NOT_SETUP_WARNING and active_engine is None:
        logging.info("settings.py defines no engine(), so tasks run on this machine's CPUs.")
    return LocalEngine(cpus=os.cpu_count() or 1)


def worker_wrapper(job: _t.Any, task_name: str, call: list[str]) -> list[str]:
    """Returns the command that starts a worker, for example inside a container."""
    return call


def check_engine_limits(current_rqmt: dict[str, _t.Any], task: _t.Any) -> dict[str, _t.Any]:
    """Has the last word on a task's requirements."""
    return current_rqmt


def update_engine_rqmt(last_rqmt: dict[str, _t.Any], last_usage: dict[str, _t.Any]) -> dict[str, _t.Any]:
    """Doubles the time or memory that the last attempt used up."""
    rqmt = dict(last_rqmt)
    used_time = last_usage.get("used_time", 0)
    used_mem = last_usage.get("max", {}).get("rss", 0)
    if rqmt.get("time") and (last_usage.get("out_of_time") or rqmt["time"] - used_time < 0.1):
        rqmt["time"] *= 2
    if rqmt.get("mem") and (last_usage.get("out_of_memory") or rqmt["mem"] - used_mem < 0.25):
        rqmt["mem"] *= 2
    return rqmt


def file_caching(path: str) -> str:
    """Returns the name under which a worker reads a path marked as cached."""
    return path


def on_job_failure(job: _t.Any) -> None:
    """Called when a job fails, and again every WAIT_PERIOD_BETWEEN_CHECKS while it stays failed."""


def on_job_finished(job: _t.Any) -> None:
    """Called when a job is first marked as finished."""


active_engine: _t.Any = None

# Folders
BASE_DIR = os.getcwd()
WORK_DIR = "work"
ALIAS_DIR = "alias"
OUTPUT_DIR = "output"
ALIAS_AND_OUTPUT_SUBDIR = ""
FINISHED_LOG: str | None = "log/finished.log"
TEAM_SHARE_DIR: str | None = None
TMP_PREFIX = os.path.join(os.environ.get("TMPDIR") or "/tmp", "sis_")

# Code
SIS_COMMAND: list[str] | str = _default_command()
SIS_HASH: _t.Callable[[_t.Any], str] = _short_hash
IMPORT_PATHS = ["config", "recipe", "recipe/"]
CONFIG_FILE_DEFAULT = "config.py"
CONFIG_FUNCTION_DEFAULT = "config.main"
CONFIG_PREFIX = "config"
RECIPE_PREFIX = "recipe"
STAGE_CODE = False

# Manager
AUTO_START = False
MAX_SUBMIT_RETRIES = 3
CLEAR_ERROR = False
TASK_INPUTS_MUST_BE_AVAILABLE = True
PRINT_ERROR = True
PRINT_ERROR_TASKS = 1
PRINT_ERROR_LINES = 40
PRINT_HOLD = True
PRINT_STALE_STATE_OVERVIEW_PERIOD: float | None = None
PRINT_OLD_LOG_FILE_RUNNING: float | None = None
SHOW_JOB_TARGETS: bool | int = True
SHOW_VIS_NAME_IN_MANAGER = True

# Notifications
NOTIFY: list[str] | str = []
NOTIFY_ON: list[str] | str = ["failed", "done"]
NOTIFY_DELAY: float = 30
NOTIFY_STUCK_AFTER: float = 7200

# Clean-up
JOB_AUTO_CLEANUP = True
JOB_CLEANER_INTERVAL: float = 60
JOB_CLEANUP_KEEP_WORK = False
JOB_CLEANUP_KEEP_INPUT = True
JOB_DEFAULT_KEEP_VALUE = 50
CLEANER_PRINT_ALIAS = True

# Periods in seconds. They bound a wait; none is spent once the data is there.
WAIT_PERIOD_BETWEEN_CHECKS: float = 30
WAIT_PERIOD_JOB_FS_SYNC: float = 30
WAIT_PERIOD_JOB_CLEANUP: float = 10
WAIT_PERIOD_MTIME_OF_INPUTS: float = 60
WAIT_PERIOD_FOR_INPUTS_AVAILABLE: float = 60
WAIT_PERIOD_SSH_TIMEOUT: float = 15
HEARTBEAT_TIMEOUT: float = 30
RENDEZVOUS_TIMEOUT: float = 600
STOP_GRACE_PERIOD: float = 10
MASTER_PORT_RANGE: tuple[int, int] | None = None

# Worker
PLOGGING_INTERVAL: float = 5
PLOGGING_UPDATE_FILE_PERIOD: float = 60
PLOGGING_MIN_CHANGE = 0.1
PLOGGING_QUIET = False
CLEANUP_ENVIRONMENT = True
DEFAULT_ENVIRONMENT_KEEP = {
    "CUDA_VISIBLE_DEVICES",
    "HOME",
    "PWD",
    "SGE_STDERR_PATH",
    "SGE_TASK_ID",
    "TMP",
    "TMPDIR",
    "USER",
}
DEFAULT_ENVIRONMENT_SET: dict[str, _t.Any] = {
    "LANG": "en_US.UTF-8",
    "MKL_NUM_THREADS": 1,
    "OMP_NUM_THREADS": 1,
    "SHELL": "/bin/bash",
    "PATH": "/rbi/sge/bin:/rbi/sge/bin/lx-amd64:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    ":/usr/games:/usr/local/games:/snap/bin",
}

# Containers
CONTAINER_IMAGE: str | None = None
CONTAINER_COMMAND: list[str] | str | None = None
CONTAINER_BINDS: list[str] | str = []

# Jobs, paths and variables
INCLUDE_CREATOR_STATE = False
RAISE_VARIABLE_NOT_SET_EXCEPTION = True
DELAYED_CHECK_FOR_WORKER = False
JOB_USE_TAGS_IN_PATH = False
AUTO_SET_JOB_INIT_ATTRIBUTES = False
LEGACY_PATH_CONVERSION = False
LEGACY_VARIABLE_CONVERSION = False

# Diagnosis
JOB_ADD_STACKTRACE_WITH_DEPTH: float = 0
JOB_ADD_STACKTRACE_MAX_COUNT: int | None = 5
WARNING_NO_FUNCTION_CALLED = True
WARNING_ABSPATH = True
WARNING_STALE_JOBS = True
ENGINE_NOT_SETUP_WARNING = True
USE_SIGNAL_HANDLERS = False

# Settings of the original that recipes may read. They have no effect here.
WAIT_PERIOD_CACHE = 20
WAIT_PERIOD_QSTAT_PARSING = 15
WAIT_PERIOD_HTTP_RETRY_BIND = 10
SKIP_IS_FINISHED_TIMEOUT = False
USE_VERBOSE_TRACEBACK = True
VERBOSE_TRACEBACK_TYPE = "ipython"
MEMORY_PROFILE_LOG = None
GRAPH_WORKER = 16
MANAGER_SUBMIT_WORKER = 10
JOB_CLEANER_WORKER = 5
JOB_MAX_NUMBER_OF_LOCKS = 100
FILESYSTEM_CACHE_TIME = 30
CACHE_FINISHED_RESULTS = False
CACHE_FINISHED_RESULTS_PATH = "finished_results_cache.pkl"
CACHE_FINISHED_RESULTS_MAX_SIZE = 1024
VIS_RELATIVE_MERGE_THRESHOLD = 0.25
VIS_ABSOLUTE_MERGE_THRESHOLD = 5
VIS_TIMEOUT = 5
VIS_MAX_NODES_PER_VIEW = 500
USE_UI = True

# What was applied on top of these defaults
ENVIRONMENT_SETTINGS: dict[str, str] = {}
GLOBAL_SETTINGS_FILE_CONTENT = ""
