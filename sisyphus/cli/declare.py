"""What the commands about a graph share on the command line. It imports nothing that `sis --help` would wait for."""

from __future__ import annotations

import argparse
import functools
import importlib
import logging
import os
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.cli.streams import stdout_for_the_answer_alone

JOB_HELP = "an id, a unique part of one, an alias or an output"


class Parser(argparse.ArgumentParser):
    """The parsers of the commands are of this class too. The options hold the chosen one as `parser`."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.register("action", None, _OneValue)
        self.set_defaults(parser=self)


class _OneValue(argparse.Action):
    """argparse's own would let a repeated flag replace the first in silence."""

    _is_given = False

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, option_string: Any = None
    ) -> None:
        if self._is_given and option_string and values != (before := getattr(namespace, self.dest)):
            logging.warning("%s takes one value, so %r replaces %r.", option_string, values, before)
        self._is_given = True
        setattr(namespace, self.dest, values)


def add_command(
    commands: argparse._SubParsersAction[argparse.ArgumentParser],
    name: str,
    summary: str,
    example: str,
    more: str = "",
    prints_data: bool = True,
) -> argparse.ArgumentParser:
    """The command is `run(context) -> int` in the module cli/NAME.py, which is imported when it is chosen."""
    description = f"{summary[0].upper()}{summary[1:]}. {more}".strip()
    parser = commands.add_parser(
        name, help=summary, description=description, epilog=f"Example: {example}", allow_abbrev=False
    )
    if prints_data:
        parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(command=functools.partial(_run, name))
    return parser


def add_job(parser: argparse.ArgumentParser, name: str = "job", nargs: str | None = None, text: str = JOB_HELP) -> None:
    """With `nargs`, the command gets it from `Context.job_names` or `Context.optional_name`."""
    action = parser.add_argument(name, nargs=nargs, metavar=name.upper(), help=text)
    action.completer = _linked_names  # type: ignore[attr-defined]


def add_configs(parser: argparse.ArgumentParser) -> None:
    """After all other positional arguments."""
    parser.add_argument(
        "configs", nargs="*", default=[], metavar="CONFIG", help="a file, or module.function; default: config.py"
    )


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def parse(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """argparse alone refuses a config after a flag, as in `sis why model --json config.py`."""
    if "_ARGCOMPLETE" in os.environ:
        import argcomplete

        argcomplete.autocomplete(parser)
    options, rest = parser.parse_known_args(arguments)
    if rest and ("configs" not in options or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        options.configs = [*options.configs, *rest]
    return options


def _run(name: str, options: argparse.Namespace) -> int:
    from sisyphus.cli.context import Context

    with stdout_for_the_answer_alone() as out:
        status: int = importlib.import_module(f"sisyphus.cli.{name}").run(Context(options, out))
    return status


def _linked_names(prefix: str, **_: Any) -> list[str]:
    """From the links, because loading a config at each press of the tab key would take too long."""
    names = set()
    for top in (gs.ALIAS_DIR, gs.OUTPUT_DIR):
        folder = os.path.dirname(prefix)
        if os.path.isdir(os.path.join(top, folder)):
            for entry in os.scandir(os.path.join(top, folder)):
                names.add(os.path.join(folder, entry.name) + "/" * entry.is_dir(follow_symlinks=False))
    return sorted(name for name in names if name.startswith(prefix))
