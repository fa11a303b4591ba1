"""HTML for jobs and their arguments. Recipes import this module, so it must not load the server."""

import html
from collections.abc import Iterable
from typing import Any

from sisyphus.job import Job
from sisyphus.job_path import AbstractPath

__all__ = ["object_to_html"]


def object_to_html(obj: Any) -> str:
    """Containers become tables, and jobs become links. All text is escaped but what an `html()` method returns."""
    return _render(obj, frozenset())


def _render(obj: Any, enclosing: frozenset[int]) -> str:
    if isinstance(obj, str | int | float):
        return html.escape(repr(obj), quote=False)
    if isinstance(obj, list | tuple | set | frozenset | dict):
        return "..." if id(obj) in enclosing else _table(_rows(obj), enclosing | {id(obj)})
    if isinstance(obj, AbstractPath):
        return html.escape(obj.path) + ("" if obj.creator is None else f" : {_link(obj.creator)}")
    if isinstance(obj, Job):
        return _link(obj)
    if not isinstance(obj, type) and callable(getattr(obj, "html", None)):
        return str(obj.html())
    return html.escape(str(obj)).replace("\n", "<br/>")


def _rows(container: Any) -> list[tuple[Any, ...]]:
    if isinstance(container, dict):
        return [(key, container[key]) for key in _sorted(container)]
    return [(item,) for item in (_sorted(container) if isinstance(container, set | frozenset) else container)]


def _sorted(items: Iterable[Any]) -> list[Any]:
    try:
        return sorted(items)
    except (TypeError, AssertionError):  # of mixed types
        return sorted(items, key=repr)


def _table(rows: list[tuple[Any, ...]], enclosing: frozenset[int]) -> str:
    cells = ("".join(f"<td>{_render(cell, enclosing)}</td>" for cell in row) for row in rows)
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def _link(job: Job) -> str:
    job_id = html.escape(job._sis_id())
    return f'<a href="/info/{job_id}">{job_id}</a>'
