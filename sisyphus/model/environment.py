"""The environment variables that a job's tasks run with."""

import copy
import os
import re
import string
from collections.abc import Mapping
from typing import Any

from sisyphus import global_settings as gs
from sisyphus.base import invocation, masking, notices, visible_gpus
from sisyphus.base.errors import BadValue, CannotStart, UserError
from sisyphus.base.process import host_name

_SHORTEST_TOKEN = 16  # an argument `token` is as often a word of a vocabulary


class EnvironmentModifier:
    """Its name and public attributes are those in the original's saved jobs."""

    __module__ = "sisyphus.tools"

    _set_by_job: frozenset[str] = frozenset()  # the names in set_vars that are not defaults
    passed: frozenset[str] = frozenset()  # the names whose values come from the worker's own variables

    def __init__(self, cleanup_env: bool, keep_vars: set[str], set_vars: dict[str, Any]) -> None:
        self.cleanup_env = cleanup_env
        self.keep_vars = keep_vars
        self.set_vars = set_vars
        self.set_vars_verbatim: dict[str, Any] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"cleanup_env": True, "set_vars_verbatim": {}}, **state)

    def with_variable(self, key: str, value: Any, verbatim: bool) -> "EnvironmentModifier":
        """A copy, because jobs share one object until they differ."""
        if verbatim or "$" not in str(value):
            warn_of_secrets({key: value}, "set_env")
        changed = copy.copy(self)
        if key in self.passed:
            changed.passed = self.passed - {key}
        if verbatim:
            changed.set_vars_verbatim = {**self.set_vars_verbatim, key: value}
        else:
            changed.set_vars = {**self.set_vars, key: value}
            changed._set_by_job = self._set_by_job | {key}
        return changed

    def passing(self, key: str) -> "EnvironmentModifier":
        """A copy, without any value that the variable had."""
        if not _is_a_name(key):  # it may be the value: do not repeat it
            raise BadValue('pass_env takes only the name of a variable, as in pass_env("HF_TOKEN").')
        if key.startswith("SIS_"):
            raise BadValue(f"pass_env cannot keep {key} secret, because SIS_ variables are settings. Rename it.")
        masking.passed_names.add(key)
        changed = copy.copy(self)
        changed.passed, changed._set_by_job = self.passed | {key}, self._set_by_job - {key}
        changed.set_vars = {name: value for name, value in self.set_vars.items() if name != key}
        changed.set_vars_verbatim = {name: value for name, value in self.set_vars_verbatim.items() if name != key}
        return changed

    def names_set_by_job(self) -> set[str]:
        return {*self._set_by_job, *self.set_vars_verbatim, *self.passed}

    def applied_to(self, inherited: Mapping[str, str], engine_env: Mapping[str, str]) -> dict[str, str]:
        """Weakest first: the cleaned base, the worker's share of the GPUs, the engine's variables, the job's."""
        env = {key: value for key, value in inherited.items() if not self.cleanup_env or key in self.keep_vars}
        expanded = {key: _expand(key, value, inherited) for key, value in self.set_vars.items()}
        env |= expanded
        if share := visible_gpus.share(inherited):
            env = {key: value for key, value in env.items() if key not in visible_gpus.VARIABLES} | share
        chosen = {**engine_env, **{key: expanded[key] for key in self._set_by_job}}
        chosen |= {key: str(value) for key, value in self.set_vars_verbatim.items()}
        chosen |= {key: _passed_value(key, inherited) for key in self.passed}
        if visible_gpus.CUDA in chosen and visible_gpus.HIP in share:  # which would outrank that choice
            env[visible_gpus.HIP] = chosen[visible_gpus.CUDA]
        return env | chosen


def _is_a_name(key: object) -> bool:
    """Many a token is a valid name too, such as hf_AbC."""
    if not isinstance(key, str) or not re.fullmatch(r"[A-Za-z_]\w*", key):
        return False
    return key in os.environ or not any(masking.looks_secret(name) and key == os.environ[name] for name in os.environ)


def warn_of_secret_arguments(arguments: Mapping[str, Any], given_to: str) -> None:
    for name, value in arguments.items():
        if isinstance(value, str) and len(value) >= _SHORTEST_TOKEN and masking.looks_secret(name):
            message = (
                f"{given_to} saves its argument {name} in the job's folder, where others can read it, and a new value "
                "makes a new job. Let the job read it from os.environ, and call job.pass_env(NAME) instead."
            )
            notices.warn(f"secret {name}", message)


def warn_of_secrets(variables: Mapping[str, Any] | None, given_to: str) -> None:
    for key, value in (variables or {}).items():
        if isinstance(value, str) and value and masking.looks_secret(str(key)) and not invocation.in_worker():
            message = (
                f"{given_to} saves the value of {key} in the job's folder, where others can read it. "
                f'Export {key} before you start the manager, and call job.pass_env("{key}") instead.'
            )
            notices.warn(f"secret {key}", message)


def remedy_for_unset(key: str) -> str:
    return (
        "Let settings.py, which runs on every host, read it from a file that only you can read: "
        f'os.environ["{key}"] = open(FILE).read().strip()'
    )


def _passed_value(key: str, inherited: Mapping[str, str]) -> str:
    try:
        return inherited[key]
    except KeyError:
        raise CannotStart(
            f"The job passes on {key}, which its worker on {host_name()} did not get. {remedy_for_unset(key)}"
        ) from None


def _expand(key: str, value: Any, inherited: Mapping[str, str]) -> str:
    if not isinstance(value, str):
        return str(value)
    try:
        return string.Template(value).substitute(inherited)
    except KeyError as missing:
        raise UserError(
            f"The variable {key}={value!r} refers to ${missing.args[0]}, which is not set where the task runs. "
            "Set it there, or write $$ for a plain dollar sign."
        ) from None
    except ValueError:
        raise UserError(f"The variable {key}={value!r} has a stray $. Write $$ for a plain dollar sign.") from None


_shared = EnvironmentModifier(False, set(), {})


def from_settings() -> EnvironmentModifier:
    """The environment settings as they are now."""
    global _shared
    clean = bool(gs.CLEANUP_ENVIRONMENT)
    keep, values = (gs.DEFAULT_ENVIRONMENT_KEEP, gs.DEFAULT_ENVIRONMENT_SET) if clean else (set(), {})
    if (clean, keep, values) != (_shared.cleanup_env, _shared.keep_vars, _shared.set_vars):
        _shared = EnvironmentModifier(clean, set(keep), dict(values))
    return _shared
