"""Binds and checks the arguments of a job's constructor, and warns of likely mistakes in them."""

from __future__ import annotations

import functools
import pickle
import re
import sys
from collections.abc import Callable, Container, Iterable
from types import FunctionType
from typing import TYPE_CHECKING, Any

from sisyphus import global_settings as gs
from sisyphus import hash as encoding
from sisyphus.base import notices
from sisyphus.base.errors import BadValue, UserTypeError
from sisyphus.hash import short_hash
from sisyphus.identity.object_state import SCALARS, Unhashable, remedy_for, state_of
from sisyphus.job_path import creators_of

if TYPE_CHECKING:
    from sisyphus.identity.hidden_state import HiddenState
    from sisyphus.job import Job


_TAG = re.compile(r"[0-9A-Za-z._-]*")


def bind(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by parameter name, defaults filled in."""
    binder, positional, variadic = _parameters(cls.__init__)  # type: ignore[misc]
    try:
        bound = binder(None, *args, **kwargs)
    except TypeError as error:
        raise UserTypeError(str(error).replace("bind()", f"{cls.__name__}()", 1)) from None
    if not (kwargs or variadic):
        return bound
    # The original's order, which reaches the id if a hash() iterates over the dict.
    return dict.fromkeys((*positional[: len(args)], *variadic, *filter(bound.__contains__, kwargs))) | bound


@functools.cache
def _parameters(init: Callable[..., Any]) -> tuple[Callable[..., dict[str, Any]], list[str], list[str]]:
    """A binder, the names that can be given by position, and those of *args and **kwargs."""
    import inspect

    parameters = list(inspect.signature(init, follow_wrapped=False).parameters.values())
    positional = [one.name for one in parameters[1:] if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    variadic = [one.name for one in parameters[1:] if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    # The binder is a function with these parameters: Python then does the binding, exactly and many times faster.
    bare = inspect.Signature([one.replace(default=one.empty, annotation=one.empty) for one in parameters])
    entries = ", ".join(f"{one.name!r}: {one.name}" for one in parameters[1:])
    scope: dict[str, Any] = {}
    exec(compile(f"def bind{bare}: return {{{entries}}}", "<uphill binder>", "exec"), scope)
    binder: FunctionType = scope["bind"]
    optional = [one for one in parameters if one.default is not one.empty]
    binder.__defaults__ = tuple(one.default for one in optional if one.kind is not one.KEYWORD_ONLY)
    binder.__kwdefaults__ = {one.name: one.default for one in optional if one.kind is one.KEYWORD_ONLY}
    return binder, positional, variadic


def checked_tags(tags: Any) -> set[str]:
    checked = set(tags)
    for tag in checked:
        if not (isinstance(tag, str) and _TAG.fullmatch(tag)):
            raise BadValue(f"The tag {tag!r} is not allowed. Use only letters, digits and the signs - . _")
    return checked


def blame(cls: type, values: dict[str, Any], action: str, attempt: Callable[[Any], Any]) -> UserTypeError | None:
    """An error that names the innermost part of `values` on which `attempt` fails, if there is one."""
    route, error = "", None
    parts = list(values.items())
    visited = set()
    while failure := next(((step, part, e) for step, part in parts if (e := _failure(attempt, part))), None):
        step, value, error = failure
        route += step
        if id(value) in visited or isinstance(error, RecursionError) or remedy_for(value):
            break
        visited.add(id(value))
        parts = _named_parts(value)
    if error is None:
        return None
    cause = str(error)
    if isinstance(error, Unhashable) and (remedy := remedy_for(value)) and remedy not in cause:
        cause = f"an object of type {type(value).__qualname__} has no state that can be read. {remedy}"
    elif type(error) is RecursionError:
        cause = (
            f"it contains itself, or is nested too deeply for Python's recursion limit of {sys.getrecursionlimit()}. "
            "Flatten it, or raise the limit in settings.py."
        )
    return UserTypeError(f"{cls.__name__}: {route} cannot be {action}: {cause}")


def _failure(attempt: Callable[[Any], Any], value: Any) -> Exception | None:
    try:
        attempt(value)
    except Exception as error:
        return error
    return None


def _named_parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    state = None if _failure(state_of, value) else state_of(value)
    return [(f".{name}", item) for name, item in state.items()] if isinstance(state, dict) else []


def locate(arguments: dict[str, Any], is_wanted: Callable[[Any], bool]) -> list[tuple[str, Any]]:
    """The wanted parts of the arguments, each with all its routes, such as "config['rng']". No plain one is asked."""
    known: dict[int, list[tuple[str, Any]]] = {}
    alive = []  # so that no id is used again

    def within(value: Any) -> list[tuple[str, Any]]:
        if (found := known.get(id(value))) is not None:
            return found
        known[id(value)] = []
        alive.append(value)
        found, kind = [], type(value)
        step: Callable[[Any], str]
        try:
            if kind is dict:
                parts, step = value.items(), _key_step
            elif kind is list or kind is tuple:
                parts, step = enumerate(value), _key_step
            else:
                found = [("", value)] if is_wanted(value) else []
                # The items of a dict are hashed, even if it is wanted for its other state.
                parts, step = _parts(value) if isinstance(value, dict) or not found else ((), str)
            for key, part in parts:
                if type(part) not in SCALARS and (inner := within(part)):
                    found += [(step(key) + route, wanted) for route, wanted in inner]
                if type(key) not in SCALARS:
                    found += [("{...}" + route, wanted) for route, wanted in within(key)]
        except Exception:  # what is not hashed may be anything at all
            pass
        known[id(value)] = found
        return found

    composite = [(name, value) for name, value in arguments.items() if type(value) not in SCALARS]
    return [(name + route, wanted) for name, value in composite for route, wanted in within(value)]


def _parts(value: Any) -> tuple[Any, Callable[[Any], str]]:
    """Pairs of key and part, and how such a key reads in a route."""
    if isinstance(value, dict):
        return value.items(), _key_step
    if isinstance(value, set | frozenset):
        return [("{...}", item) for item in value], str
    if isinstance(value, FunctionType | type) or hasattr(type(value), "_sis_path"):  # a job or a path
        return (), str
    if isinstance(value, tuple) and not getattr(value, "__dict__", None):  # a named tuple
        return enumerate(value), _key_step
    state = state_of(value)
    return (state.items(), ".{}".format) if type(state) is dict else ([("", state)], str)


def _key_step(key: Any) -> str:
    """The same in every run, which an object's repr is not."""
    return f"[{key!r}]" if type(key) in SCALARS else f"[<{type(key).__name__} {short_hash(key, 4)}>]"


def as_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    return {f"argument {name}": value for name, value in arguments.items()}


def check_hidden_state(job: Job, hidden: HiddenState) -> None:
    """For a further construction of an existing job."""
    first = {route: entry[0] for route, entry in job._sis_hidden_state.items()}
    for route, (fingerprint, what, remedy) in hidden.items():
        # A new route to a known value is an argument that is not hashed, and only happens to hold the same.
        is_same = first[route] == fingerprint if route in first else fingerprint in first.values()
        if not is_same:
            _warn_of_shared_job(job, route, what, remedy)
            return


def check_namesakes(job: Job, arguments: dict[str, Any], met: list[Any]) -> None:
    """Likewise. Moving a class keeps its ids on purpose, so this compares only within one run."""
    namesakes = {id(value) for value in met if type(value).__qualname__ in encoding.ambiguous_tags}
    if not namesakes:
        return
    first = dict(locate(job._sis_kwargs, lambda one: type(one).__qualname__ in encoding.ambiguous_tags))
    for route, value in locate(arguments, lambda one: id(one) in namesakes):
        kind, earlier = type(value), type(first.get(route, value))
        if kind.__qualname__ == earlier.__qualname__ and kind.__module__ != earlier.__module__:
            what = f"whether its {kind.__qualname__} is that of {earlier.__module__} or of {kind.__module__}"
            _warn_of_shared_job(job, route, what, "Rename one of the two classes.")
            return


def _warn_of_shared_job(job: Job, route: str, what: str, remedy: str) -> None:
    notices.warn(
        "hidden state",
        f"different arguments map to the same job {job._sis_id()}: argument {route} differs from that at "
        f"{job._sis_origin}, but the id does not cover {what}. The first job is reused. {remedy}",
    )


def warn_of_job_as_argument(job: Job, argument: Job) -> None:
    notices.warn(
        "job as argument",
        f"{type(job).__name__} takes the job {argument._sis_id()} as an argument, and so waits for all of "
        "its paths. Pass only the outputs that it needs.",
    )


def check_paths_as_text(job: Job, texts: Iterable[str], known_ids: Container[str]) -> None:
    """A text is harmless beside a real path of the same job: i6_core's MultiPath is built that way."""
    # A lookahead, because the setup itself may lie below a folder that is called work.
    pattern = re.compile(rf"(?={re.escape(gs.WORK_DIR)}/(\S+?)/{re.escape(gs.JOB_OUTPUT)}/)")
    named = {job_id for text in texts for job_id in pattern.findall(text) if job_id in known_ids}
    if lost := named - {creator._sis_id() for creator in creators_of(job)}:
        notices.warn(
            "path as text",
            f"{type(job).__name__} takes an output of {min(lost)} as a string. That loses the dependency, and ties "
            "the id to an absolute path. Pass the path itself, not str() or get_path() of it.",
        )


def check_picklable(job: Job, functions: list[FunctionType]) -> None:
    """Only a warning here: the job may be finished already, and then is never saved."""
    for function in functions:
        try:
            pickle.dumps(function)
        except (pickle.PicklingError, AttributeError):
            notices.warn(
                "unpicklable",
                f"{type(job).__name__} holds {function.__qualname__}, which cannot be pickled for a worker. "
                "Define the function at the top level of a recipe module.",
            )
            return
