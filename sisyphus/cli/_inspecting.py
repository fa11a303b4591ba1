"""The command lines of the commands that inspect a graph. docs/inspecting.md describes them."""

from __future__ import annotations

import argparse

from sisyphus.cli._declare import add_command, add_configs, add_job, count


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    status = add_command(commands, "status", "show what is running, waiting and failed", "sis status config.py")
    status.add_argument("--all", action="store_true", help="list every job and output")
    add_configs(status)

    logs = add_command(
        commands,
        "logs",
        "print a job's log, also after clean-up",
        "sis logs train -f --rank 1 config.py",
        "Unless told which, it takes the log that shows a failure, or else that of the latest task's first rank.",
    )
    add_job(logs)
    logs.add_argument("-f", "--follow", action="store_true", help="go on printing until the task ends")
    logs.add_argument("-n", "--lines", type=count, metavar="N", help="only the last N lines")
    logs.add_argument("--task", metavar="NAME", help="of this task")
    logs.add_argument("--task-id", type=count, metavar="N", help="of this id of an array")
    which = logs.add_mutually_exclusive_group()
    which.add_argument("--rank", type=count, metavar="N", help="of this rank")
    which.add_argument("--node", type=count, metavar="N", help="of this node")
    which.add_argument("--name", metavar="NAME", help="one that --list shows, or the end of its name")
    which.add_argument("--list", action="store_true", help="list the job's logs")
    add_configs(logs)
