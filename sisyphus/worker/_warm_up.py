"""Prepares the fork server. A short task's time goes into copying each page that its two processes first write to.

So whatever would fill a cache in every worker is done here once.
"""

import argparse
import gc
import importlib
import logging
import time

from sisyphus import _errors, _fingerprints, _settings, logging_format
from sisyphus._process import ProcessId
from sisyphus.store import _literals, _records
from sisyphus.worker import _code_version, _exit, _usage

_USED_BY_SETUPS = (
    "sisyphus.toolkit",
    "sisyphus.localengine",
    "sisyphus.simple_linux_utility_for_resource_management_engine",
)


def warm_up(parser: argparse.ArgumentParser) -> None:
    """Runs neither settings.py nor a recipe."""
    for module in _USED_BY_SETUPS:
        importlib.import_module(module)
    logging_format._log_to_stderr(logging.INFO)
    _settings.compile_ahead()
    parser.parse_args(["job", "task", "1", "--engine", "short", "--redirect_output"])
    _records.decode(_records.encode(ProcessId.own()), dict, "")
    _literals.unpickled(_literals.pickled(None))
    _fingerprints.digest(b"")
    _errors.user_line()
    _usage.user_name()
    time.strftime("%c")
    _code_version.note_modules_without_recipes()
    _exit.note_libraries_without_duties()
    gc.freeze()  # or each worker's first collection would copy every page
