"""Prepares the fork server. A short task's time goes into copying each page that its two processes first write to.

So whatever would fill a cache in every worker is done here once.
"""

import argparse
import gc
import importlib
import logging
import time

from sisyphus import logging_format
from sisyphus.base import errors, settings_files
from sisyphus.base.process import ProcessId
from sisyphus.provenance import code_version, fingerprints
from sisyphus.store import literals, records
from sisyphus.worker import exit, usage

_USED_BY_SETUPS = (
    "sisyphus.toolkit",
    "sisyphus.localengine",
    "sisyphus.simple_linux_utility_for_resource_management_engine",
)


def warm_up(parser: argparse.ArgumentParser) -> None:
    """Runs neither settings.py nor a recipe."""
    for module in _USED_BY_SETUPS:
        importlib.import_module(module)
    logging_format.log_to_stderr(logging.INFO)
    settings_files.compile_ahead()
    parser.parse_args(["job", "task", "1", "--engine", "short", "--redirect_output"])
    records.decode(records.encode(ProcessId.own()), dict, "")
    literals.unpickled(literals.pickled(None))
    fingerprints.digest(b"")
    errors.user_line()
    usage.user_name()
    time.strftime("%c")
    code_version.note_modules_without_recipes()
    exit.note_libraries_without_duties()
    gc.freeze()  # or each worker's first collection would copy every page
