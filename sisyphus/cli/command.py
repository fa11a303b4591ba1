"""What commands share. It imports nothing that `sis --help` or `sis worker` would wait for.

A command is the module cli/NAME.py with `add_arguments(parser)` and `run(options) -> int`, and a line in cli/main.py.
"""

import argparse
import gc
import importlib
import logging
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sisyphus import global_settings as gs
from sisyphus.base import invocation
from sisyphus.base.errors import UserError
from sisyphus.base.notices import watched

if TYPE_CHECKING:
    from sisyphus.index.recorder import Recorder

JOB_HELP = "an id, a unique part of one, an alias, an output, or a path into its folder"
JOBS_HELP = f"{JOB_HELP}; or a pattern, such as 'sweep/*'"


class Parser(argparse.ArgumentParser):
    """That of a command imports its `module` only when it is chosen. The options hold the chosen one as `parser`."""

    def __init__(self, module: str | None = None, summary: str = "", **arguments: Any) -> None:
        super().__init__(**arguments)
        self._module = module
        self._summary = summary
        self.register("action", None, _OneValue)
        self.set_defaults(parser=self)

    def load(self) -> None:
        if self._module is not None:
            command, self._module = importlib.import_module(self._module), None
            command.add_arguments(self)
            self.set_defaults(run=command.run)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self.load()
        return super().parse_known_args(args, namespace)

    def describe(self, example: str, more: str = "", prints_data: bool = True) -> None:
        """Its help begins with its summary, and its flags cannot be abbreviated."""
        self.description = f"{self._summary[0].upper()}{self._summary[1:]}. {more}".strip()
        self.epilog = f"Example: {example}"
        self.allow_abbrev = False
        if prints_data:
            self.add_argument("--json", action="store_true", help="print JSON")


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


def add_job(parser: argparse.ArgumentParser, name: str = "job", nargs: str | None = None, text: str = JOB_HELP) -> None:
    """With `nargs`, the command gets it from `Context.job_names` or `Context.optional_name`."""
    action = parser.add_argument(name, nargs=nargs, metavar=name.upper(), help=text)
    action.completer = _linked_names  # type: ignore[attr-defined]


def add_configs(parser: argparse.ArgumentParser) -> None:
    """After all other positional arguments."""
    parser.add_argument(
        "configs", nargs="*", default=[], metavar="CONFIG", help="a file, or module.function; default: config.py"
    )


def add_reload(parser: argparse.ArgumentParser) -> None:
    """For a command that can answer from the index."""
    parser.add_argument("--reload", action="store_true", help="load the config, even if nothing seems to have changed")


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _linked_names(prefix: str, **_: Any) -> list[str]:
    """From the links, because loading a config at each press of the tab key would take too long."""
    names = set()
    for top in (gs.ALIAS_DIR, gs.OUTPUT_DIR):
        folder = os.path.dirname(prefix)
        if os.path.isdir(os.path.join(top, folder)):
            for entry in os.scandir(os.path.join(top, folder)):
                names.add(os.path.join(folder, entry.name) + ("/" if entry.is_dir(follow_symlinks=False) else ""))
    return sorted(name for name in names if name.startswith(prefix))


def typed_arguments(options: argparse.Namespace) -> dict[str, str]:
    """The arguments that differ from their defaults, by their names in the options, each as the user would call it."""
    typed = {
        action.dest: max(action.option_strings, key=len)
        for action in options.parser._actions
        if action.option_strings and getattr(options, action.dest, action.default) != action.default
    }
    if options.config:
        typed["config"] = f"--config {' '.join(options.config)}"
    if getattr(options, "configs", None):
        typed["configs"] = f"Naming {' '.join(options.configs)}"
    return typed


def warn_of_overrides(options: argparse.Namespace, rules: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """A rule names a flag and those that it leaves without effect. Scripts may hold them, so that is no error.

    Returns the typed arguments that still count.
    """
    typed = typed_arguments(options)
    for flag, overridden in rules.items():
        for name in overridden:
            if flag in typed and name in typed:
                logging.warning("%s has no effect with %s.", typed.pop(name), typed[flag])
    return typed


def load_configs(options: argparse.Namespace, all_arguments: bool = False) -> "Recorder":
    """And has the index saved. With `all_arguments` that holds the arguments of every job, however many there are."""
    from sisyphus.index import index_file, saving
    from sisyphus.index.recorder import Recorder

    path, recorder = index_file.path_for([*options.config, *options.configs]), Recorder()
    with recorder.recording(), saving.saved_afterwards(path, recorder, "reload" in options, all_arguments):
        load_configs_only(options)
    return recorder


def wait_for_index() -> None:
    if (saving := sys.modules.get("sisyphus.index.saving")) is not None:
        saving.wait()


def load_configs_only(options: argparse.Namespace) -> None:
    from sisyphus.graph import added_targets, graph
    from sisyphus.job import created_jobs
    from sisyphus.loader import config_manager, loading

    invocation.become("manager")
    gc.disable()  # building a graph frees next to nothing, and collecting would take a third of the time
    try:
        with watched(lambda: _loaded_so_far(len(created_jobs), len(added_targets(graph)))):
            config_manager.load_configs([*options.config, *options.configs])
    except SystemExit as end:
        message = f"The config {loading.incomplete[-1]} called sys.exit(), so its jobs are unknown."
        if not end.code:
            raise UserError(f"{message} To leave its function early, use return.") from None
        if isinstance(end.code, int):  # a text says more by itself
            logging.error("%s", message)
        raise
    finally:
        gc.freeze()
        gc.enable()


def _loaded_so_far(jobs: int, outputs: int) -> str:
    counts = (f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s" for n, noun in ((jobs, "job"), (outputs, "output")))
    return f"Loading the config: {' and '.join(counts)}"


def exit_on_signals() -> None:
    """Has `kill` and a closed terminal raise SystemExit, so that the command takes back what is half done."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:  # not under nohup
            signal.signal(number, lambda received, _: sys.exit(128 + received))
