"""What a running command has at hand: its options, the graph, and its output."""

from __future__ import annotations

import argparse
import functools
import json
import math
import os
import shlex
import sys
from collections.abc import Iterable
from typing import Any

from sisyphus import _recipe_finder
from sisyphus import global_settings as gs
from sisyphus.cli._manager import load_configs
from sisyphus.cli._text import coloured
from sisyphus.engine import _process_engine
from sisyphus.graph import graph
from sisyphus.job import Job
from sisyphus.manager._terminal import printable
from sisyphus.views._naming import Names, job_on_disk
from sisyphus.views._overview import Overview


class Context:
    """While it is open, whatever else prints, such as a config, goes to stderr. Stdout is for the answer alone."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options

    def __enter__(self) -> Context:
        sys.stdout.flush()
        self._out = open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace", newline="")
        os.dup2(2, 1)
        self._colours = self._out.isatty() and os.environ.get("TERM") != "dumb" and not os.environ.get("NO_COLOR")
        return self

    def __exit__(self, *_: object) -> None:
        sys.stdout.flush()
        os.dup2(self._out.fileno(), 1)
        self._out.close()

    # The graph

    @functools.cached_property
    def overview(self) -> Overview:
        """Loads the configs."""
        load_configs(self.options)
        return Overview(graph, _process_engine())

    @functools.cached_property
    def names(self) -> Names:
        return Names(self.overview)

    def job_with_folder(self, name: str) -> Job:
        """For commands that need only the folder. A path or a whole id works even while the config is broken."""
        return job_on_disk(name) or self.names.job(name, also_on_disk=True)

    def optional_name(self, argument: str) -> str | None:
        """Tells an optional job from the first config, which argparse cannot. Call it before loading those."""
        word: str | None = getattr(self.options, argument)
        words = [*([] if word is None else [word]), *self.options.configs]
        name = words.pop(0) if words and not _is_config(words[0]) else None
        self.options.configs = words
        return name

    def command(self, *words: str) -> str:
        """A command line to suggest, with this one's configs."""
        return shlex.join(["sis", *words, *self.options.config, *self.options.configs])

    # Output

    def answer(self, data: Any, lines: Iterable[str]) -> None:
        """`data`, made of records, with --json; otherwise `lines`."""
        if self.options.json:
            self.write(json.dumps(_plain(data), default=str) + "\n")
        else:
            self.print(lines)

    def print(self, lines: Iterable[str], colours: bool = True) -> None:
        """Nothing in them can steer the terminal."""
        for line in map(printable, lines):
            self._out.write((coloured(line) if colours and self._colours else line) + "\n")
        self._out.flush()

    def write(self, text: str) -> None:
        """As it is."""
        self._out.write(text)
        self._out.flush()


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no such numbers
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _is_config(word: str) -> bool:
    """A Python file, or a function in one. Nothing is imported to find out."""
    name, bracket, _ = word.partition("(")
    *modules, function = name.removeprefix("./").replace("/", ".").split(".")
    if not modules or function == "py" or bracket:
        return bool(modules)
    stems = [os.path.join(folder, *modules) for folder in (gs.BASE_DIR, *_recipe_finder.folders_for(modules[0]))]
    for file in filter(os.path.isfile, (stem + end for stem in stems for end in (".py", "/__init__.py"))):
        with open(file, "rb") as source:
            if modules[0] == gs.CONFIG_PREFIX or f"def {function}(".encode() in source.read():
                return True
    return False
