"""`sis worker`."""

import argparse
import sys

from sisyphus.cli import streams
from sisyphus.worker import add_arguments as add_arguments


def run(options: argparse.Namespace) -> int:
    from sisyphus.worker import main  # only now, when an early SIGUSR1 no longer kills us

    streams.unguard()
    status = main.run(options)
    streams.abandon(sys.stdout)  # it only repeats the task's log
    return status
