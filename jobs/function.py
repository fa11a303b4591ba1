"""`function_job`: makes a job class of a function. docs/reference/function-job.md has the rules."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import functools
import inspect
import operator
import pathlib
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, ParamSpec, Protocol, TypeVar, overload

from sisyphus import runtime, tools
from sisyphus.base.errors import UserAttributeError, UserError, UserTypeError
from sisyphus.delayed_ops import DelayedBase
from sisyphus.identity import hidden_state
from sisyphus.identity.object_state import SCALARS, Unhashable
from sisyphus.identity.path_search import find_paths
from sisyphus.job import Job, JobSingleton
from sisyphus.job_path import Path
from sisyphus.model.environment import warn_of_secret_arguments
from sisyphus.store.records import Rqmt
from sisyphus.task import Task

_P = ParamSpec("_P")
_R = TypeVar("_R")

_OUT_DIR = "out_dir"
_AT_THE_TOP = "Define it with `def` at the top level of a recipe module"
_INSTEAD_OF_RETURNING: list[tuple[Any, str]] = [
    (pathlib.PurePath, 'Return nothing: other jobs take a file of out_dir as job.out_dir.join_right("name").'),
    (Job, "Only a config can add jobs. To call another function job here, call its .function."),
    (
        object,
        "Return numbers, strings, lists and dicts, as .item() and .tolist() give, and write the rest into out_dir.",
    ),
]


class Default(enum.Enum):
    """Stands for a default that cannot be saved, such as a sentinel or a lambda. Saved jobs name this class."""

    VALUE = 1


class _Parameters:
    """Those of a function, and the ones that its job takes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.of_function = inspect.signature(function)
        every = list(self.of_function.parameters.values())
        empty: dict[object, Any] = {inspect.Parameter.VAR_POSITIONAL: (), inspect.Parameter.VAR_KEYWORD: {}}
        taken = [one for one in every if one.name != _OUT_DIR or one.kind in empty]
        self.has_out_dir = len(taken) < len(every)
        self.of_job = inspect.Signature(taken)
        self.positional = [one.name for one in taken if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
        self.defaults = {one.name: one.default for one in taken if one.default is not one.empty}
        self.defaults |= {one.name: empty[one.kind] for one in taken if one.kind in empty}
        self.unsaved = {name for name, default in self.defaults.items() if not _can_be_saved(default)}
        self.fingerprints = {name: hidden_state.fingerprint(default) for name, default in self.defaults.items()}

    def of_constructor(self) -> inspect.Signature:
        taken = self.of_job.parameters.values()
        marked = [one.replace(default=Default.VALUE) if one.name in self.unsaved else one for one in taken]
        return inspect.Signature([inspect.Parameter("_sis_job", inspect.Parameter.POSITIONAL_ONLY), *marked])

    def is_default(self, name: str, value: Any) -> bool:
        """Ids depend on this rule. It is not `==`, by which 1 is True, and which gives an array for arrays."""
        if name not in self.defaults:
            return False
        default = self.defaults[name]
        if value is default or value is Default.VALUE:
            return True
        if type(value) is not type(default):
            return False
        if type(value) in SCALARS:
            return repr(value) == repr(default)
        if type(value) in (tuple, list, dict) and len(value) != len(default):  # spares hashing it twice
            return False
        try:
            return hidden_state.whole_hash(value) == hidden_state.whole_hash(default)
        except (Unhashable, RecursionError):
            return False

    def marked(self, name: str, value: Any) -> Any:
        return Default.VALUE if name in self.unsaved and value is self.defaults[name] else value

    def has_been_modified(self, name: str) -> bool:
        """Whether its default is no longer what the definition made it."""
        default = self.defaults[name]
        return type(default) not in SCALARS and hidden_state.fingerprint(default) != self.fingerprints[name]


def _can_be_saved(default: Any) -> bool:
    try:
        return bool(find_paths(default) or pickle.loads(pickle.dumps(default)) == default)
    except Exception:  # it is not hashed, so it may be anything at all
        return False


class _FunctionJobClass(JobSingleton):
    _sis_parameters: _Parameters

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        _check_importable(cls)
        parameters = cls._sis_parameters
        if parameters.has_out_dir and _OUT_DIR in kwargs:
            raise UserTypeError(
                f"{cls.__name__}() gets out_dir from its job. Leave it out, or call {cls.__name__}.function() instead."
            )
        if parameters.unsaved:
            args = (*map(parameters.marked, parameters.positional, args), *args[len(parameters.positional) :])
            kwargs = {name: parameters.marked(name, value) for name, value in kwargs.items()}
        return super().__call__(*args, **kwargs)


class FunctionJob(Job, metaclass=_FunctionJobClass):
    """One call of a function. Arguments are no attributes, so a parameter may have any name."""

    function: ClassVar[Callable[..., Any]]
    _sis_parameters: ClassVar[_Parameters]
    _sis_task_options: ClassVar[Mapping[str, Any]]

    def __init__(self) -> None:
        parameters = self._sis_parameters
        self._arguments = self._sis_kwargs  # as an attribute, so that the paths among defaults are inputs too
        warn_of_secret_arguments(self._arguments, type(self).__name__)
        # The names of the two outputs are in the ids of the jobs that take them.
        self.out = self.output_var("result")
        if parameters.has_out_dir:
            self.out_dir = self.output_path("files", directory=True)
        at_default = [name for name, value in self._arguments.items() if parameters.is_default(name, value)]
        if at_default:
            what, remedy = "its default, which has changed", "Pass the old value, or raise the function's version="
            self._sis_hidden_state = {name: (parameters.fingerprints[name], what, remedy) for name in at_default}

    @functools.cached_property
    def out_dir(self) -> Path:
        """Reached only if the constructor has set none."""
        raise UserAttributeError(f"{type(self).__name__} has no folder of outputs. Give it a parameter out_dir.")

    @classmethod
    def hash(cls, parsed_args: dict[str, Any]) -> str:
        hashed = {}
        for name, value in parsed_args.items():
            if not cls._sis_parameters.is_default(name, value):
                hashed[name] = value
            elif cls._sis_parameters.has_been_modified(name):
                raise UserError(
                    f"The default of {name} in {cls.__name__}() was modified after the definition, which the job's id "
                    "would miss. Modify a copy, and pass that."
                )
        return tools.sis_hash(hashed if cls.__sis_version__ is None else (hashed, cls.__sis_version__))

    def tasks(self) -> Iterator[Task]:
        yield Task("run", **self._sis_task_options)

    def run(self) -> None:
        call = self._call()
        result = type(self).function(*call.args, **call.kwargs)
        if runtime.node_rank() == 0:
            self._store(result)

    def _call(self) -> inspect.BoundArguments:
        parameters = self._sis_parameters
        if gone := sorted(self._arguments.keys() - parameters.of_job.parameters.keys()):
            raise UserError(
                f"{type(self).__name__}() has lost its parameter {gone[0]} since this job was submitted. "
                "Restore it, or retry the job under a new manager."
            )
        call = parameters.of_function.bind_partial()
        call.arguments.update({name: value for name, value in self._arguments.items() if value is not Default.VALUE})
        if parameters.has_out_dir:
            call.arguments[_OUT_DIR] = self.out_dir
        call.apply_defaults()
        call.arguments = _resolved(call.arguments)
        return call

    def _store(self, result: Any) -> None:
        with contextlib.suppress(RecursionError):  # which the variable puts into words
            result = _plain(result)
        try:
            self.out.set(result)
        except UserTypeError as error:
            kept = ""
            with contextlib.suppress(Exception):  # it may have taken hours
                file = pathlib.Path(self._sis_path("result.pickle", abspath=True))
                file.write_bytes(pickle.dumps(result))
                kept = f" The value is kept in {file}."
            remedy = next(text for kind, text in _INSTEAD_OF_RETURNING if isinstance(result, kind))
            raise UserTypeError(
                f"The result of {type(self).__name__}() cannot be stored: {error.__context__}. {remedy}{kept}"
            ) from None


def _plain(result: Any) -> Any:
    """A Counter, a defaultdict or a named tuple is stored as the dict or tuple that it is."""
    if isinstance(result, dict):
        return {key: _plain(item) for key, item in result.items()}
    if isinstance(result, list | tuple):
        return (list if isinstance(result, list) else tuple)(map(_plain, result))
    return result


def _resolved(value: Any) -> Any:
    """With what the function gets in the place of paths and delayed values. The same object if it holds none."""
    if isinstance(value, DelayedBase):
        content = value.get()
        if isinstance(value, Path) and isinstance(content, str):  # the results of on_checkpoint are a dict
            return pathlib.Path(value)
        return _resolved(content)
    parts = _parts(value)
    resolved = [_resolved(part) for part in parts]
    if all(map(operator.is_, parts, resolved)):
        return value
    if isinstance(value, list | tuple | set | frozenset):
        return getattr(value, "_make", type(value))(resolved)
    twin = copy.copy(value)
    if isinstance(twin, dict):
        twin.clear()
        twin.update(dict(resolved))
    else:
        for name, item in resolved:
            object.__setattr__(twin, name, item)  # it may be frozen
    return twin


def _parts(value: Any) -> list[Any]:
    """None of other objects, whose methods may count on a tk.Path."""
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if dataclasses.is_dataclass(type(value)):
        return [(one.name, getattr(value, one.name)) for one in dataclasses.fields(value) if hasattr(value, one.name)]
    return []


class _Call(Protocol[_P]):
    @overload
    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> FunctionJob: ...
    # No type can say that out_dir is left out, or that any argument may be a job's output instead.
    @overload
    def __call__(self, /, *args: Any, **kwargs: Any) -> FunctionJob: ...


class JobFunction(Protocol[_P, _R]):
    """A decorated function, as type checkers and editors see it."""

    function: Callable[_P, _R]
    # Jedi reads both branches, and would show _P unfilled. It passes over this union, which type checkers reduce to
    # _Call, and for a plain Callable it shows the signature of the def.
    if TYPE_CHECKING:
        __call__: _Call[_P] | NoReturn  # noqa: RUF020
    else:
        __call__: Callable[..., FunctionJob]


@overload
def function_job(function: Callable[_P, _R], /) -> JobFunction[_P, _R]: ...
@overload
def function_job(
    *, rqmt: Rqmt | None = None, version: Any = None, mini_task: bool = False, resume: bool = False
) -> Callable[[Callable[_P, _R]], JobFunction[_P, _R]]: ...
def function_job(
    function: Any = None,
    /,
    *,
    rqmt: Rqmt | None = None,
    version: Any = None,
    mini_task: bool = False,
    resume: bool = False,
) -> Any:
    """Makes a call of the function give a job, with the result in `out`. The plain function stays as `.function`."""
    if function is None:
        return functools.partial(function_job, rqmt=rqmt, version=version, mini_task=mini_task, resume=resume)
    _check_function(function)
    name, parameters = function.__name__, _Parameters(function)

    def construct(job: FunctionJob, /, *args: Any, **kwargs: Any) -> None:
        FunctionJob.__init__(job)

    vars(construct)["__signature__"] = parameters.of_constructor()  # by which a job's arguments are bound
    function.__qualname__ = f"{name}.function"  # where pickle finds it from now on
    members = {
        "__module__": function.__module__,
        "__doc__": function.__doc__,
        "__signature__": parameters.of_job,
        "__init__": construct,
        "__sis_version__": version,
        "__sis_hash_exclude__": parameters.defaults,  # for comparisons of jobs; hash() is stricter
        "_sis_parameters": parameters,
        "_sis_task_options": {"rqmt": rqmt, "mini_task": mini_task, "resume": "run" if resume else None},
        "function": staticmethod(function),
    }
    return _FunctionJobClass(name, (FunctionJob,), members)


def _check_function(function: Any) -> None:
    inner = inspect.unwrap(function)
    if not inspect.isfunction(inner) or not hasattr(function, "__qualname__"):
        raise UserTypeError(
            f"function_job takes a function, not {function!r}. Give its options by name, as in rqmt={{...}}."
        )
    if fault := _fault_of(function, inner):
        raise UserTypeError(f"{function.__qualname__} cannot be a job: {fault}.")


def _fault_of(function: Any, inner: Any) -> str | None:
    if function.__name__ == "<lambda>":
        return f"a lambda has no name for the id. {_AT_THE_TOP}"
    if "<locals>" in function.__qualname__ or inner.__closure__:
        return (
            f"a worker cannot import a nested function, and the id would miss what it captures. {_AT_THE_TOP}, and "
            "pass those values as arguments. A decorator below function_job must use functools.wraps"
        )
    if "." in function.__qualname__:
        return f"it is a method. {_AT_THE_TOP}, and pass the object as an argument"
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        return "it is async. Decorate a plain function that calls it with asyncio.run()"
    if inspect.isgeneratorfunction(function):
        return "it is a generator. Return a list instead"
    if _named_like(function) is function:
        return "its name is taken by the plain function. Write @function_job above its def, or above one that calls it"
    if reserved := [
        one for one in inspect.signature(function).parameters if one.startswith("_sis_") or one == "sis_tags"
    ]:
        return f"the parameter name {reserved[0]} is reserved. Rename it"
    return None


def _check_importable(kind: type) -> None:
    """Not at the definition: the name is not yet bound then, and a script may want only the plain function."""
    if kind.__module__ == "__main__" or kind.__module__ not in sys.modules:
        raise UserTypeError(
            f"{kind.__name__} is defined in {kind.__module__}, which no worker can import. {_AT_THE_TOP}."
        )
    if not isinstance(_named_like(kind), _FunctionJobClass):
        raise UserTypeError(
            f"A worker would not find the job {kind.__name__}: in {kind.__module__}, that name stands for another "
            "object. Make @function_job the topmost decorator, and use the name only once."
        )


def _named_like(definition: Any) -> Any:
    return getattr(sys.modules.get(definition.__module__), definition.__name__, None)
