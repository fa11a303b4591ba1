"""Lists the public interface, one promise a line. Run it to add what is new to tests/data/public-api.txt."""

import argparse
import importlib
import inspect
import pkgutil
from pathlib import Path

import sisyphus
from sisyphus.backend import contract
from sisyphus.cli.main import build_parser
from sisyphus.ui.web import frame, serving

LISTING = Path(__file__).parents[1] / "data" / "public-api.txt"
SETTINGS_MODULES = ("sisyphus.global_settings", "sisyphus.global_constants")


def current():
    lines = set(_command_line("sis", build_parser()))
    lines.update(f"sis web serves {route}" for route in [*serving._VIEWS, f"{frame.JOB}<id>"])
    lines.update(f"{contract.__name__}.{name}" for name in contract.__all__)  # its tests may change
    for name in ["sisyphus", *(module.name for module in pkgutil.iter_modules(sisyphus.__path__, "sisyphus."))]:
        if not name.rpartition(".")[2].startswith("_"):
            module = importlib.import_module(name)
            for member in _public_names(module):
                lines.update(_describe(f"{name}.{member}", getattr(module, member)))
    return lines


def _public_names(module):
    if module.__name__ in SETTINGS_MODULES:
        return [name for name, value in vars(module).items() if name[0] != "_" and not inspect.ismodule(value)]
    return getattr(module, "__all__", ())


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("sisyphus")


def _describe(name, value):
    yield name
    if inspect.isfunction(value) or inspect.ismethod(value):
        yield from _parameters(name, value)
    elif inspect.isclass(value):
        for base in filter(_is_ours, value.__mro__[1:]):
            yield from [f"{name} is a {base.__name__}"] * (
                not base.__name__.startswith("_") and base.__name__ in _EXPORTED
            )
        # A class that another public one derives from lists its members once, under its own name.
        own = [base for base in value.__mro__ if base is value or (_is_ours(base) and base.__name__ not in _EXPORTED)]
        for member in {member for base in own for member in vars(base)}:
            if member == "__init__" or not member.startswith("_"):
                attribute = getattr(value, member)
                yield from (
                    [f"{name}.{member}"] if inspect.isclass(attribute) else _describe(f"{name}.{member}", attribute)
                )
    elif _is_ours(type(value)) and name.endswith("config_manager"):
        for member in dir(value):
            yield from () if member.startswith("_") else _describe(f"{name}.{member}", getattr(value, member))


_EXPORTED = {"DelayedBase", "DelayedFunctionBase", "AbstractPath", "Job", "EngineBase", "OutputTarget"}


def _parameters(name, function):
    """A caller relies on each name and position, and on needing to give no more than it does."""
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    starred = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    for position, one in enumerate(parameters):
        place = "" if one.kind is one.KEYWORD_ONLY else f" at {position}"
        yield f"{name} takes {starred.get(one.kind) or one.name + place}"
    required = [one.name for one in parameters if one.default is one.empty and one.kind not in starred]
    yield f"{name} needs only ({', '.join(required)})"


def _command_line(prefix, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, subparser in action.choices.items():
                yield f"{prefix} {command}"
                yield from _command_line(f"{prefix} {command}", subparser)
        elif action.help is not argparse.SUPPRESS and action.dest != "help":
            yield from (f"{prefix} {flag}" for flag in action.option_strings or [f"<{action.dest}>"])


def recorded():
    return set(LISTING.read_text().splitlines())


if __name__ == "__main__":
    lines = current() | (recorded() if LISTING.exists() else set())
    LISTING.write_text("".join(f"{line}\n" for line in sorted(lines)))
