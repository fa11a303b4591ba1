"""A task's process under the interpreter of rqmt["python"]. All that it imports needs only the standard library."""

import argparse
import logging
import os
import sys
from typing import NoReturn

from sisyphus import logging_format
from sisyphus.base.ipc import Channel
from sisyphus.worker import add_arguments, children, task_process


def main() -> NoReturn:
    """Its command line is the worker's."""
    parser = argparse.ArgumentParser(prog="sis worker")
    add_arguments(parser)
    logging_format.log_to_stderr(logging.INFO)
    supervisor = Channel.inherited(int(os.environ.pop(children.SUPERVISOR_VARIABLE)))
    task_process.main(supervisor, parser.parse_args(sys.argv[2:]), task_process.begin())
