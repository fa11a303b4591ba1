"""`tk.table`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from sisyphus.base.errors import BadValue
from sisyphus.base.parameters import one_or_many
from sisyphus.engine import process_engine
from sisyphus.graph import graph_for
from sisyphus.job import Job
from sisyphus.ui.console.querying import Subject, find_jobs, get_job
from sisyphus.ui.text import cell_text
from sisyphus.views import table as rows_of
from sisyphus.views.arranging import arranged
from sisyphus.views.search import Names
from sisyphus.views.snapshot import Overview


class _Rows(list[dict[str, Any]]):
    """The console and notebooks show it as a table."""

    def __repr__(self) -> str:
        return self._drawn("plain") if self else "[]"

    def _repr_html_(self) -> str:
        return self._drawn("html")

    def _drawn(self, form: str) -> str:
        columns = list(dict.fromkeys(name for row in self for name in row))
        cells = [["" if row.get(name) is None else cell_text(row[name]) for name in columns] for row in self]
        return str(tabulate(cells, list(map(cell_text, columns)), form, disable_numparse=True))


def table(
    jobs: Subject | Iterable[Subject] | Mapping[Any, Subject],
    /,
    *,
    metric: str | Sequence[str] = (),
    sort: str | None = None,
    descending: bool = False,
    mean_over: str | Sequence[str] = (),
) -> list[dict[str, Any]]:
    """What `sis table` shows, as a dict for each row, which pandas.DataFrame takes. An empty cell is None.

    `jobs` is a pattern, or jobs; the keys of a dict name the rows.
    """
    metrics, folded = one_or_many(metric), one_or_many(mean_over)
    for name, given in (("metric", metrics), ("mean_over", folded), ("sort", [] if sort is None else [sort])):
        if wrong := [one for one in given if not isinstance(one, str)]:
            raise BadValue(f"tk.table got {wrong[0]!r} for {name}. Give a name as a string.")
    named = _named(jobs)
    overview = Overview(graph_for(list(named)), process_engine())
    rows = rows_of.table(overview, Names(overview).short, list(named), metrics)
    rows = [row._replace(name=name or row.name) for row, name in zip(rows, named.values(), strict=True)]
    found = arranged(rows, folded, sort, descending)
    return _Rows({name: cells.get(name) for name in found.columns} for cells in found.cells)


def _named(jobs: Any) -> dict[Job, str | None]:
    if isinstance(jobs, Mapping):
        return {get_job(one): str(name) for name, one in jobs.items()}
    if not isinstance(jobs, str):
        return dict.fromkeys(map(get_job, jobs if isinstance(jobs, Iterable) else [jobs]))
    if not (found := find_jobs(jobs)):
        raise BadValue(f"No job's class, id, alias or output matches {jobs!r}. tk.find_jobs() lists them all.")
    return dict.fromkeys(found)
