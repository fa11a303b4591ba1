"""The command-line arguments of a library job: plain, delayed, unhashed, or filled in when the job runs."""

import contextlib
import numbers
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from sisyphus.base.errors import BadValue, UserError, UserTypeError, user_line
from sisyphus.delayed_ops import DelayedBase
from sisyphus.hash import sis_hash_helper
from sisyphus.identity.path_search import find_paths
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath, Variable

RANK_VARIABLES = ("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE")
_values: Mapping[str, Any] = {}
_Part = TypeVar("_Part")


class Unhashed(DelayedBase):
    """Arguments that do not change the result, and so not the job's id: `Unhashed("--workers", 8)`."""

    __module__ = "sisyphus.jobs"

    def __init__(self, *values: Any) -> None:
        self.values = list(values[0] if len(values) == 1 and isinstance(values[0], list | tuple) else values)

    def get(self) -> Any:
        """For use inside another delayed value."""
        return " ".join(map(str, self.values))

    def _sis_hash(self) -> bytes:
        return b"(Unhashed)"

    def __repr__(self) -> str:
        return f"Unhashed({', '.join(map(repr, self.values))})"


class Placeholder(DelayedBase):
    """Stands for something that only the running job knows. Its hash is fixed by its name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def get(self) -> Any:
        if self.name not in _values:
            raise UserError(
                f"{self!r} has a value only while its job runs, so it cannot go into an f-string or str(). "
                f'Write {self!r} + "/name", or use DelayedFormat.'
            )
        return _values[self.name]

    def join_right(self, other: str) -> DelayedBase:
        return self + f"/{other}"

    def __truediv__(self, other: Any) -> Any:
        if isinstance(other, str):
            raise UserTypeError(f'{self!r} / {other!r} would divide. Write {self!r} + "/{other}".')
        return super().__truediv__(other)

    def _sis_hash(self) -> bytes:
        return f"(Placeholder, {self.name})".encode()

    def _sis_record(self) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return f"TrainingJob.{self.name}"


class Accumulation(DelayedBase):
    """A number of steps of gradient accumulation, which rises as nodes are lost, so that the batch stays the same."""

    def __init__(self, steps: int) -> None:
        steps = plain_number(steps)
        if type(steps) is not int or steps < 1:
            raise BadValue(f"TrainingJob.accumulation got {shown(steps)}. Give a whole number of steps from 1 up.")
        self.steps = steps

    def get(self) -> int:
        if "FULL_NODES" not in _values:
            raise UserError(
                f"{self!r} has a value only while its job runs, so it cannot go into an f-string or str(). "
                "Give it as an argument of its own, or use DelayedFormat."
            )
        return int(self.steps * _values["FULL_NODES"] // _values["NODES"])

    def _sis_hash(self) -> bytes:
        """That of the plain argument, so that it can take its place in a job that is half done."""
        return sis_hash_helper(str(self.steps))

    def _sis_record(self) -> str:
        return str(self.steps)

    def __repr__(self) -> str:
        return f"TrainingJob.accumulation({self.steps})"


@contextlib.contextmanager
def placeholders(**values: Any) -> Iterator[None]:
    global _values
    before, _values = _values, values
    try:
        yield
    finally:
        _values = before


def normalised(args: Iterable[Any], name: str = "args") -> list[Any]:
    """Plain values become the text that the script will see, so 3 and "3" are one job."""
    if not isinstance(args, list | tuple):
        raise UserTypeError(f'{name} must be a list, as in ["--lr", 0.1], not a {type(args).__name__}.')
    return [_normalised(f"{name}[{index}]", arg) for index, arg in enumerate(args)]


def _normalised(place: str, arg: Any) -> Any:
    if isinstance(arg, Unhashed):
        return Unhashed(normalised(arg.values))
    if isinstance(arg, DelayedBase):
        return arg
    if isinstance(arg, str):
        return str.__str__(arg)  # the text itself, also of an enum member
    if isinstance(arg, os.PathLike):
        return os.fspath(arg)
    if isinstance(arg, bool):
        return str(arg)
    if isinstance(arg, numbers.Real):  # also numpy's, of which sweeps are made
        return str(int(arg) if isinstance(arg, numbers.Integral) else float(arg))
    raise UserTypeError(
        f"{place} is a {type(arg).__name__}, which has no one form on a command line. "
        "Give a string, a number, a path or a delayed value; spread a list with *."
    )


def plain_number(value: Any) -> Any:
    """NumPy's numbers as Python's. All else stays as it is, for the caller to check, and so keeps its hash."""
    if isinstance(value, int | float) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def shown(value: Any) -> str:
    """For a message: the repr of a delayed value is its result, which a placeholder does not have yet."""
    try:
        return repr(value)
    except Exception:
        return "<a delayed value>"


def check_variables(argument: str, env: Any, setter: str, reserved: Collection[str]) -> None:
    """`setter` is the kind of job, which sets the `reserved` names for each of its processes."""
    if not isinstance(env, Mapping | None):
        raise BadValue(f'{argument} must be a dict, as in {{"NCCL_DEBUG": "INFO"}}, not a {type(env).__name__}.')
    for name in env or {}:
        if not isinstance(name, str) or not name or "=" in name:
            raise BadValue(f"{name!r} is not the name of a variable. Write {argument} as {{name: value}}.")
        if name in reserved:
            raise BadValue(f"{setter} sets {name} itself, for each process. Remove it from {argument}.")


def normalised_variables(env: Mapping[str, Any] | None) -> dict[str, Any]:
    return {key: value if isinstance(value, DelayedBase) else str(value) for key, value in (env or {}).items()}


def refuse_difference(job: Job, first: Mapping[str, Any], second: Mapping[str, Any], whose: str = "") -> None:
    """Between the unhashed parts of two constructions of one job."""
    for name in first:
        if sis_hash_helper(first[name]) != sis_hash_helper(second[name]):
            raise UserError(
                f"{user_line()} and {job._sis_origin} construct the same job {job._sis_id()} with different "
                f"{name}{whose}: {shown(second[name])} and {shown(first[name])}. "
                "That is not hashed, so only one would run. "
                "If it changes the result, pass it as a plain argument or in hashed_env; otherwise make both the same."
            )


def flattened(args: Iterable[Any]) -> list[Any]:
    return [value for arg in args for value in (flattened(arg.values) if isinstance(arg, Unhashed) else [arg])]


def texts(args: Iterable[Any]) -> list[str]:
    return [str(value) for value in flattened(args)]


def unhashed_parts(value: Any) -> list[Any]:
    """The contents of all Unhashed wrappers in `value`, also inside delayed values."""
    return flattened(parts_of_kind(Unhashed, value))


def parts_of_kind(kind: type[_Part], value: Any) -> list[_Part]:
    """The outermost ones in `value`, also inside delayed values."""
    if isinstance(value, kind):
        return [value]
    if isinstance(value, DelayedBase) and not isinstance(value, AbstractPath):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    return [part for item in value for part in parts_of_kind(kind, item)] if isinstance(value, list | tuple) else []


def foreseen(known: dict[str, Any], value: Any) -> str:
    """Its text, as far as that can be told before the job runs. `known` fills placeholders."""
    with contextlib.suppress(Exception), placeholders(**known):
        if all(path.is_set() for path in find_paths(value) if isinstance(path, Variable)):
            return str(value)
    return "<known when it runs>"
