"""The command line of `sis launch`."""

from __future__ import annotations

import argparse
import shlex
from typing import Any


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "launch",
        usage="sis launch [FLAG...] SCRIPT [ARG...]",
        help="run one training without a config",
        description="Runs a script once per rank, in this folder, and shows its log. Ctrl-C stops it. "
        "The same command again follows it if it still runs, and continues it if it has failed or was stopped.",
        epilog="Example: sis launch --nodes 2 --procs-per-node 8 --hostfile hosts train.py --lr 0.1",
        allow_abbrev=False,
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, action=_Script, metavar="SCRIPT [ARG...]")
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is the name of a module")
    parser.add_argument("--name", help="stands for the script's content, so that the run can go on after an edit")
    parser.add_argument("--again", action="store_true", help="set the earlier run aside, and start from scratch")
    parser.add_argument("--detach", action="store_true", help="return as soon as it needs this command no more")
    parser.add_argument("--all-ranks", action="store_true", help="show every rank's output, not only the first's")

    where = parser.add_argument_group("where", "By default on the engine from settings.py.")
    where.add_argument("--nodes", type=int, default=1, metavar="N")
    where.add_argument("--procs-per-node", type=int, default=1, metavar="N")
    where.add_argument("--hostfile", metavar="FILE", help="run on these hosts")
    where.add_argument("--runner", help="reaches the hosts: ssh (the default), pdsh or mpirun")
    where.add_argument("--runner-args", type=_words, default=[], metavar="TEXT", help="as in --runner-args='-p 2222'")
    where.add_argument("--partition")

    needs = parser.add_argument_group("requirements", "For each node.")
    needs.add_argument("--cpu", type=int, metavar="N", help="default: one for each process")
    needs.add_argument("--gpu", type=int, metavar="N", help="default: one for each process, if the engine has as many")
    needs.add_argument("--gpu-mem", type=float, metavar="GB")
    needs.add_argument("--mem", metavar="GB")
    needs.add_argument("--time", metavar="HOURS", help="or H:M:S")
    needs.add_argument("--rqmt", type=_pair, action="append", default=[], metavar="K=V", help="any other; repeatable")

    how = parser.add_argument_group("how")
    how.add_argument("--launcher", default="direct", help="starts the ranks: direct, torchrun, srun or mpirun")
    how.add_argument("--launcher-args", type=_words, default=[], metavar="TEXT", help="further options for it")
    how.add_argument("--env", type=_pair, action="append", default=[], metavar="K=V", help="a variable; repeatable")
    how.add_argument("--python", metavar="PROGRAM", help="default: the one that runs sis")
    how.add_argument("--image", help="run the ranks in this container image")
    how.add_argument("--debug", action="store_true", help="switch on the diagnostics of torch and NCCL")

    recovery = parser.add_argument_group("recovery", "Without these, a failure is final.")
    recovery.add_argument("--recover", metavar="MODE", help="auto, fault, resume or disabled")
    recovery.add_argument("--retries", type=int, metavar="N", help="how many failures in a row to put up with")
    recovery.add_argument(
        "--hang-timeout", type=float, metavar="SECONDS", help="restart after so long without progress"
    )
    recovery.add_argument("--spare-nodes", type=int, default=0, metavar="N", help="these wait to replace a lost one")
    parser.set_defaults(command=run)


def run(options: argparse.Namespace) -> int:
    from sisyphus.cli.launch.command import launch

    return launch(options)


class _Script(argparse.Action):
    """As a positional argument of its own, the script would swallow a `--` that follows it."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, option_string: Any = None
    ) -> None:
        words = values[1:] if values[:1] == ["--"] else values
        if not words:
            parser.error("name the script to run")
        namespace.script, *namespace.args = words


def _pair(text: str) -> tuple[str, str]:
    key, has_value, value = text.partition("=")
    if not key or not has_value:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return key, value


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} cannot be split into words: {error}") from None
