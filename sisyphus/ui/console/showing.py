"""Prints jobs and paths as trees, and lists of jobs as tables."""

import reprlib
import sys
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from sisyphus import global_constants as s
from sisyphus.base.errors import UserError, describe_denial, is_denial
from sisyphus.base.notices import printable
from sisyphus.engine import process_engine
from sisyphus.graph import graph_for
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath, Path, Variable
from sisyphus.model.job_setup import argument_record
from sisyphus.store import argument_records
from sisyphus.ui.terminal.live import STATE_STYLES
from sisyphus.views.search import Names
from sisyphus.views.snapshot import Overview
from sisyphus.views.status import job_row
from sisyphus.views.table import table
from sisyphus.views.trainings import cut_short_text

_MOST_ROWS = 40
_MOST_COLUMNS = 4  # of arguments, and of variables
_LONGEST_VALUE = 200
_COLLECTIONS = (list, tuple, set, frozenset)


def show(obj: Any) -> None:
    """Prints a job, a path or a collection of jobs as the console does."""
    text = _rendered(obj)
    print(obj if text is None else text)


def load_ipython_extension(shell: Any) -> None:
    """Has IPython show results this way. Inside other values, jobs and paths keep their one line."""
    formatter = shell.display_formatter.formatters["text/plain"]

    def register(kind: type) -> None:
        def print_it(obj: Any, printer: Any, cycle: bool) -> None:
            text = _rendered(obj) if len(printer.stack) == 1 else None
            if text is None and usual is not None:
                usual(obj, printer, cycle)
            else:
                printer.text(repr(obj) if text is None else text)

        usual = formatter.for_type(kind, print_it)

    for kind in (Job, Path, Variable, *_COLLECTIONS):
        register(kind)
    shell.set_custom_exc((UserError, PermissionError), _print_error)


def _print_error(shell: Any, kind: type, error: Exception, *_: Any, **__: Any) -> None:
    """It says what to do, and a traceback through our code would bury that."""
    if isinstance(error, UserError) or is_denial(error):
        print(printable(describe_denial(error) if is_denial(error) else str(error)), file=sys.stderr)
    else:
        shell.showtraceback()


def _rendered(obj: Any) -> str | None:
    drawing: RenderableType
    if isinstance(obj, Job):
        drawing = _job_tree(obj, _look_at([obj]))
    elif isinstance(obj, AbstractPath):
        drawing = _path_tree(obj, _look_at([obj.creator]))
    elif isinstance(obj, _COLLECTIONS) and obj and all(isinstance(one, Job) for one in obj):
        drawing = _jobs_table(list(obj) if isinstance(obj, list | tuple) else sorted(obj))
    else:
        return None
    console = Console()
    with console.capture() as captured:
        console.print(drawing)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def _look_at(jobs: Iterable[Job | None]) -> Overview:
    """They need not be in the config's graph."""
    return Overview(graph_for(list(jobs)), process_engine())


def _text(value: object, style: str = "") -> Text:
    text = " ".join(printable(str(value)).splitlines())
    return Text(text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…", style)


def _line(*parts: Text | None) -> Text:
    return Text("  ").join(part for part in parts if part)


def _state(state: str) -> Text:
    return Text(state, STATE_STYLES.get(state, ""))


def _name(job: Job) -> str:
    return job.get_one_alias() or job._sis_id().rpartition("/")[2]


def _branch(parent: Tree, title: str, lines: list[Text]) -> None:
    if lines:
        branch = parent.add(Text(title, "bold"))
        for line in lines[:_MOST_ROWS]:
            branch.add(line)
        if len(lines) > _MOST_ROWS:
            branch.add(Text(f"and {len(lines) - _MOST_ROWS} more", "dim"))


def _job_tree(job: Job, overview: Overview) -> Tree:
    row = job_row(overview, Names(overview), job)
    remark = row.reason or cut_short_text(row.cut_short_at)
    reason = _text(remark) if remark else None
    tree = Tree(_line(_text(_name(job), "bold"), _state(row.state), reason), guide_style="dim")
    tree.add(_text(job._sis_path(), "dim"))
    if arguments := argument_record(job)["arguments"]:
        _add_values(tree.add(Text("arguments", "bold")), arguments)
    _branch(tree, "inputs", [_input(path, overview) for path in sorted(job._sis_inputs)])
    _branch(tree, "outputs", [_line(_text(path.path), _value(path)) for path in job._sis_outputs.values()])
    return tree


def _add_values(parent: Tree, named: dict[str, Any]) -> None:
    for name, value in named.items():
        parts = (value.get("items") or value.get("attributes")) if isinstance(value, dict) else None
        label = _text(name.strip('"'))
        if parts:
            _add_values(parent.add(label), parts)
        else:
            parent.add(Text.assemble(label, (" = ", "dim"), _text(argument_records.as_text(value))))


def _input(path: AbstractPath, overview: Overview) -> Text:
    if path.creator is None:
        return _line(_text(path.path), None if overview.is_available(path) else _state(s.STATE_INPUT_MISSING))
    return _line(_text(f"{path.path} of {_name(path.creator)}"), _state(overview.state(path.creator)))


def _value(path: AbstractPath) -> Text | None:
    try:
        return _text(f"= {reprlib.repr(path.get())}") if isinstance(path, Variable) and path.is_set() else None
    except Exception as error:  # it may be half written, or need a module that is gone
        return _text(f"unreadable: {error!r}", "red")


def _path_tree(path: AbstractPath, overview: Overview) -> Tree:
    state = Text("available", "green") if overview.is_available(path) else Text("not available", "yellow")
    tree = Tree(_line(_text(path.rel_path()), state, _value(path)), guide_style="dim")
    if path.creator is not None:
        tree.add(_line(_text(f"made by {_name(path.creator)}"), _state(overview.state(path.creator))))
    _branch(tree, "used by", [_text(_name(job)) for job in sorted(path.users)])
    return tree


def _jobs_table(jobs: list[Job]) -> Table:
    """Jobs of one class are compared, as by `sis table`."""
    shown = jobs[:_MOST_ROWS]
    overview = _look_at(shown)
    rows = table(overview, Names(overview).short, shown)
    is_sweep = len(set(map(type, shown))) == 1
    arguments = list(dict.fromkeys(key for row in rows for key in row.arguments))[:_MOST_COLUMNS] if is_sweep else []
    variables = list(dict.fromkeys(key for row in rows for key in row.variables))[:_MOST_COLUMNS]
    more = f"and {len(jobs) - len(shown)} more" if len(jobs) > len(shown) else None
    drawing = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, caption=more, caption_justify="left")
    for head in ("", "state", "job", *([] if is_sweep else ["class"]), *arguments, *variables):
        drawing.add_column(_text(head), overflow="fold")
    for index, (job, row) in enumerate(zip(shown, rows, strict=True)):
        cells = [row.name] if is_sweep else [row.name, type(job).__name__]
        cells += [
            *(row.arguments.get(key, "") for key in arguments),
            *(row.variables.get(key, "") for key in variables),
        ]
        remark = cut_short_text(row.cut_short_at) if row.training == row.id else None
        drawing.add_row(Text(str(index), "dim"), _line(_state(row.state), _text(remark or "")), *map(_text, cells))
    return drawing
