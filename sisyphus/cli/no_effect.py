"""Tells of arguments that have no effect beside the others. Scripts may hold them, so most are only warned of."""

import argparse
import logging
from collections import Counter

from sisyphus.base.errors import UserError

_WITHOUT_CONFIGS = ("init", "launch", "worker", "show_jobs_in_webserver")
_CONFIGS = ("config", "configs")
# By command: a flag, and those that it leaves without effect. All go by their names in the options.
_CLEANING = {
    "load_used_path": ("used_path", "only_find_used_paths"),
    "only_find_used_paths": ("to_remove", "skip_remove", "mode", "move_postfix", "keep_value"),
    "skip_remove": ("mode", "move_postfix"),
}
_OVERRIDES: dict[str, dict[str, tuple[str, ...]]] = {
    "console": {"load": _CONFIGS, "skip_config": _CONFIGS},
    "graph": {"json": ("format",)},
    "logs": {"list": ("follow", "lines", "task", "task_id")},
    "clean_unused": _CLEANING,
    "clean_by_keep_value": _CLEANING,
}


def check(options: argparse.Namespace) -> None:
    command = options.parser.prog.rpartition(" ")[2]
    typed = _typed(options)
    if "load_used_path" in typed and typed.keys() & _CONFIGS:
        raise UserError(
            "--load_used_path loads no config, so the jobs of the named ones would not be kept. Give one or the other."
        )
    if command in _WITHOUT_CONFIGS and "config" in typed:
        logging.warning("%s has no effect: %s loads no config.", typed["config"], options.parser.prog)
    for flag, overridden in _OVERRIDES.get(command, {}).items():
        for name in overridden:
            if flag in typed and name in typed:
                logging.warning("%s has no effect with %s.", typed.pop(name), typed[flag])
    if "move_postfix" in typed and options.mode != "move":
        logging.warning("--move_postfix has no effect without --mode move.")
    if command == "launch":
        _check_launch(options, typed)


def _check_launch(options: argparse.Namespace, typed: dict[str, str]) -> None:
    for flag, pairs in (("--env", options.env), ("--rqmt", options.rqmt)):
        for key, count in Counter(key for key, _ in set(pairs)).items():
            if count > 1:
                logging.warning("%s sets %s more than once. Only the last value counts.", flag, key)
    for key in ("cpu", "gpu", "gpu_mem", "mem", "time", "partition", "image"):
        if key in typed and key in dict(options.rqmt):
            logging.warning("--rqmt %s=%s has no effect with %s.", key, dict(options.rqmt)[key], typed[key])
    if options.retries and options.recover in ("resume", "disabled"):
        logging.warning("--retries has no effect with --recover %s.", options.recover)


def _typed(options: argparse.Namespace) -> dict[str, str]:
    """The arguments that differ from their defaults, each as the user would call it."""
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
