"""The command lines of the commands that inspect a graph. docs/reference/inspection-commands.md describes them."""

from __future__ import annotations

import argparse

from sisyphus.cli.declare import JOB_HELP, add_command, add_configs, add_job, count

_SEVERAL = f"{JOB_HELP}; or a pattern, such as 'sweep/*'"


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    status = add_command(commands, "status", "show what is running, waiting and failed", "sis status config.py")
    status.add_argument("--all", action="store_true", help="list every job and output")
    add_configs(status)

    why = add_command(
        commands,
        "why",
        "say why a job is not done, and what would help",
        "sis why model config.py",
        "Shows the failed, held or running jobs and the missing inputs that it waits for.",
    )
    add_job(why)
    add_configs(why)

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

    diff = add_command(
        commands,
        "diff",
        "say why a job's id is new",
        "sis diff model config.py",
        "Compares it with the nearest job of its class in the work directory, and follows changed inputs upstream.",
    )
    add_job(diff)
    add_job(diff, "other", nargs="?", text="compare with this job instead")
    add_configs(diff)

    find = add_command(commands, "find", "search jobs, outputs and config functions", "sis find 'train|eval' config.py")
    find.add_argument("regex", metavar="REGEX", help="a regular expression that matches anywhere in a name")
    add_configs(find)

    graph = add_command(
        commands, "graph", "draw the jobs and their inputs", "sis graph --format dot config.py | dot -Tsvg >graph.svg"
    )
    add_job(graph, nargs="?", text="only this job and what it is made of")
    graph.add_argument("--format", choices=["tree", "dot", "mermaid"], default="tree")
    graph.add_argument(
        "--max-nodes", type=count, default=60, metavar="N", help="fold a larger graph; default: 60; 0 never folds"
    )
    add_configs(graph)

    table = add_command(
        commands,
        "table",
        "compare the jobs of a sweep",
        "sis table 'sweep/*' --csv config.py",
        "One row per job, with the arguments that differ, its output variables, its state and its GPU-hours.",
    )
    table.add_argument(
        "pattern", metavar="PATTERN", help="a shell pattern or regular expression for a class, id, alias or output"
    )
    table.add_argument("--csv", action="store_true", help="print CSV")
    add_configs(table)

    plan = add_command(
        commands,
        "plan",
        "show what would run, where, and at what cost",
        "sis plan config.py",
        "It writes and submits nothing. Exits with 1 if a task would be refused.",
    )
    plan.add_argument("--all", action="store_true", help="show every submission, with its script")
    add_configs(plan)

    report = add_command(
        commands,
        "report",
        "compare requested with used resources, by job class",
        "sis report config.py",
        "It suggests requirements, and adds up the time lost to restarts.",
    )
    add_configs(report)

    stop = add_command(
        commands,
        "stop",
        "end the tasks of jobs, and keep them from starting again",
        "sis stop train --signal USR1 config.py",
        "Nothing resubmits, requeues or continues a stopped job until `sis retry`.",
    )
    add_job(stop, nargs="*", text=_SEVERAL)
    stop.add_argument("--all", action="store_true", help="all queued and running jobs of the configs")
    stop.add_argument(
        "--signal",
        type=lambda name: name.upper().removeprefix("SIG"),
        choices=["TERM", "USR1", "KILL"],
        default="TERM",
        help="TERM, the default, allows the grace period and KILL does not; USR1 lets a training save and exit",
    )
    add_configs(stop)

    retry = add_command(
        commands,
        "retry",
        "let failed or stopped jobs go on",
        "sis retry train config.py",
        "It continues in place, with all checkpoints, when a manager submits it. Of a waiting job, the failed jobs "
        "that it waits for go on.",
    )
    add_job(retry, nargs="*", text=_SEVERAL)
    how = retry.add_mutually_exclusive_group()
    how.add_argument("--all", action="store_true", help="all failed and stopped jobs of the configs")
    how.add_argument("--fresh", action="store_true", help="start over: move its folder aside, and those of its users")
    how.add_argument("--reopen", action="store_true", help="continue a finished job")
    add_configs(retry)
