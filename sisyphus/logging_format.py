"""The format of log lines."""

import logging
import sys

__all__ = ["add_coloring_to_logging"]

_COLOURS = {logging.DEBUG: 35, logging.WARNING: 33, logging.ERROR: 31, logging.CRITICAL: 31}


class _Formatter(logging.Formatter):
    def __init__(self, coloured: bool) -> None:
        super().__init__("[%(asctime)s] %(levelname)s: %(message)s", "%Y-%m-%d %H:%M:%S")
        self._coloured = coloured

    def format(self, record: logging.LogRecord) -> str:
        line = super().format(record)
        colour = _COLOURS.get(record.levelno) if self._coloured else None
        first, newline, rest = line.partition("\n")
        return line if colour is None else f"\x1b[{colour}m{first}\x1b[0m{newline}{rest}"


class _StderrHandler(logging.Handler):
    """Looks up sys.stderr for each line, because the live view replaces it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


def add_coloring_to_logging() -> None:
    """Colours warnings and errors by level, if they go to a terminal."""
    log_to_stderr(logging.getLogger().level)


def log_to_stderr(level: int) -> None:
    root = logging.getLogger()
    for old in list(root.handlers):  # a site's own handlers, such as a log file, stay
        if isinstance(old, _StderrHandler) or getattr(old, "stream", old) in (sys.stderr, sys.__stderr__):
            root.removeHandler(old)
    handler = _StderrHandler()
    handler.setFormatter(_Formatter(sys.stderr.isatty()))
    root.addHandler(handler)
    root.setLevel(level)
