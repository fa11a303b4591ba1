"""Runs side by side: the table of `sis table`, above their curves."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

from sisyphus.job import Job
from sisyphus.jobs.selection.sweep import Sweep
from sisyphus.model.traits import is_training
from sisyphus.store.job_folder import folder_of
from sisyphus.ui.text import cell_text
from sisyphus.ui.web import charts
from sisyphus.ui.web import frame as f
from sisyphus.ui.web.activity import is_inside
from sisyphus.ui.web.charts import Run
from sisyphus.ui.web.html import Content, Html, tag
from sisyphus.views.arranging import Table, arranged, naturally
from sisyphus.views.curves import MOST_RUNS
from sisyphus.views.metrics import best_of
from sisyphus.views.query import select
from sisyphus.views.snapshot import Entry, aliases
from sisyphus.views.table import Row, table

_MOST_METRIC_COLUMNS = 6
_LONGEST_CELL = 60
_VALUES = {"": "Latest", "min": "Min", "max": "Max"}


def links(page: f.Page, entry: Entry) -> Content:
    """For a job's page: to its sweeps, and to the alias folders that it is in."""
    sweeps = [one for one in _sweeps(page) if one is entry or entry.id in _runs_of(one)]
    targets = {"Compare the runs" if one is entry else f"Compare in {one.name}": {"sweep": one.id} for one in sweeps}
    folders = filter(None, (alias.rpartition("/")[0] for alias in aliases(entry.job)))
    targets |= {f"Compare in {folder}/": {"folder": folder} for folder in folders}
    return [tag("a", text, href=page.url(f.COMPARE, query)) for text, query in list(targets.items())[:3]]


def rungs_of(page: f.Page, job_ids: Collection[str | None]) -> list[int]:
    return sorted({step for sweep in _sweeps_with(page, job_ids) for step in sweep.rungs})


def _sweeps_with(page: f.Page, job_ids: Collection[str | None]) -> list[Sweep]:
    wanted = [asked] if (asked := _asked_sweep(page)) else _sweeps(page)
    return [cast(Sweep, one.job) for one in wanted if not _runs_of(one).keys().isdisjoint(job_ids)]


def _sweeps(page: f.Page) -> list[Entry]:
    return [entry for entry in page.snapshot.entries.values() if isinstance(entry.job, Sweep)]


def _asked_sweep(page: f.Page) -> Entry | None:
    """By any of the names that the commands print for it."""
    typed = page.query.get("sweep")
    return next((one for one in _sweeps(page) if typed in (one.id, one.id.rpartition("/")[2], *one.names)), None)


def _runs_of(entry: Entry | None) -> dict[str, str]:
    """A sweep's names for them, by id."""
    job = None if entry is None else entry.job
    return {run._sis_id(): name for name, run in job.runs.items()} if isinstance(job, Sweep) else {}


def _matches(page: f.Page) -> list[Entry]:
    """Whatever the class. A sweep that a search finds stands for its runs."""
    found = select(page.snapshot, {key: value for key, value in page.filters.items() if key != "class"})
    if "folder" in page.query:
        prefix = page.query["folder"].strip("/") + "/"
        found = [entry for entry in found if any(alias.startswith(prefix) for alias in aliases(entry.job))]
    if "sweep" in page.query:
        runs = _runs_of(_asked_sweep(page))
        return [entry for entry in found if entry.id in runs]
    if not any(is_training(entry.job) for entry in found):
        ids = {job_id for entry in found for job_id in _runs_of(entry)}
        found += [entry for entry in page.snapshot.entries.values() if entry.id in ids]
    return found


def _chosen(page: f.Page, found: list[Entry]) -> list[Entry]:
    """The class that was asked for, or else the trainings, or else all."""
    if "class" in page.query:
        return [entry for entry in found if entry.kind == page.query["class"]]
    return [entry for entry in found if is_training(entry.job)] or found


def render(page: f.Page) -> Html:
    found = _matches(page)
    chosen = sorted(_chosen(page, found), key=lambda entry: naturally(entry.name))
    if not chosen:
        return page.document("Compare", _title(page, found, chosen), f.nothing("No job matches."))
    entries = {entry.id: entry for entry in chosen[:MOST_RUNS]}
    own_names = _runs_of(_asked_sweep(page))

    def name_of(job: Job) -> str:
        return own_names.get(job._sis_id()) or entries[job._sis_id()].name

    rows = table(page.snapshot, name_of, [entry.job for entry in entries.values()])
    rows = [_without_links(row, entry.job) for row, entry in zip(rows, entries.values(), strict=True)]
    runs: dict[str | None, Run] = {}  # by the training's id. Several rows may have the same behind them
    for row in rows:
        if row.training is not None and row.training not in runs:
            training = page.snapshot.entries[row.training]
            runs[row.training] = charts.run_of(
                training, row.name if row.id == training.id else training.name, len(runs)
            )
    judged_by = {sweep.metric for sweep in _sweeps_with(page, runs)}
    names = sorted(charts.metric_names(page, list(runs.values())), key=lambda name: name not in judged_by)
    rungs = rungs_of(page, runs)
    too_many = f"These are the first {MOST_RUNS} of {len(chosen):,}. Search to narrow them down."
    return page.document(
        "Compare",
        _title(page, found, chosen),
        tag("div.notice.tone-queued", too_many) if len(chosen) > MOST_RUNS else None,
        _table_card(page, rows, runs, names),
        charts.metrics_card(page, list(runs.values()), names, rungs) or f.nothing("None of them has logged a metric."),
    )


def _without_links(row: Row, job: Job) -> Row:
    """The page shows no file that lies outside the job's folder."""
    folder = folder_of(job).path
    own = {path.path for path in job._sis_outputs.values() if is_inside(path.get_path(), folder)}
    return row._replace(variables={name: value if name in own else "<link>" for name, value in row.variables.items()})


def _title(page: f.Page, found: list[Entry], chosen: list[Entry]) -> Html:
    sweep = _asked_sweep(page)
    labels = {"sweep": sweep.name if sweep else page.query.get("sweep"), "folder": page.query.get("folder")}
    kinds, chosen_kinds = Counter(entry.kind for entry in found), {entry.kind for entry in chosen}
    classes = [(kind, f"{kind} {count:,}") for kind, count in kinds.most_common(8)]
    return tag(
        "div.title",
        tag("h1", f"Compare {f.plural(len(chosen), 'run')}"),
        (tag("a.filter", f"{key} {text} ✕", href=page.here(**{key: None})) for key, text in labels.items() if text),
        page.active_filters(),
        page.tabs("class", classes, min(chosen_kinds) if len(chosen_kinds) == 1 else None) if len(kinds) > 1 else None,
    )


def _with_metrics(row: Row, run: Run | None, names: Sequence[str], mode: str) -> Row:
    """From the curves that the charts have read anyway."""
    curves = {} if run is None else run.curves
    points = {
        f"{name}:{mode}" if mode else name: None if curve is None else best_of(curve, mode) if mode else curve[-1]
        for name, curve in ((name, curves.get(name)) for name in names)
    }
    return row._replace(
        metrics={name: point and point.value for name, point in points.items()},
        metric_steps={name: point and point.step for name, point in points.items()},
    )


def _table_card(page: f.Page, rows: list[Row], runs: Mapping[str | None, Run], names: Sequence[str]) -> Html:
    mode = page.query["value"] if page.query.get("value") in _VALUES else ""
    rows = [_with_metrics(row, runs.get(row.training), names[:_MOST_METRIC_COLUMNS], mode) for row in rows]
    found = arranged(rows)
    direction, _, wanted = page.query.get("sort", "").partition(":")
    descending = direction == "down"
    bare = wanted.removesuffix(":min").removesuffix(":max")  # the order stays with a metric, whichever value is shown
    sort = next((one for one in (wanted, f"{bare}:{mode}", bare) if one in found.columns), "job")
    found = arranged(rows, (), sort, descending)
    numeric = {name for name in found.columns if all(_is_number(cells.get(name, 0)) for cells in found.cells)}

    def head(name: str) -> Html:
        order = None if name != sort else "descending" if descending else "ascending"
        button = tag("button", name, data_key="sort", data_value=f"{'down' if order == 'ascending' else 'up'}:{name}")
        return tag("th.number" if name in numeric else "th", button, aria_sort=order)

    listed = tag("table.runs", tag("thead", tag("tr", map(head, found.columns))), _body(page, found, runs, numeric))
    rest = f"{_MOST_METRIC_COLUMNS} of {len(names):,} metrics; filter them below"
    aside = f.dim(rest) if len(names) > _MOST_METRIC_COLUMNS else None, charts.choices(page, "value", _VALUES)
    return f.card("Runs", tag("div.scroll.runs", listed), aside=aside if names else None)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _body(page: f.Page, found: Table, runs: Mapping[str | None, Run], numeric: set[str]) -> Html:
    def line(row: Row, cells: dict[str, Any]) -> Html:
        run = runs.get(row.training)
        link = tag("a.job", row.name, href=page.url(f"{f.JOB}{row.id}"), title=row.id)
        others = (
            tag("td.number" if name in numeric else "td", _cell(row, name, cells[name]) if name in cells else None)
            for name in found.columns[1:]
        )
        return tag("tr", tag("td", run and charts.switch(page, run), link), others, data_lights=run and run.key)

    return tag("tbody", map(line, found.rows, found.cells))


def _cell(row: Row, column: str, value: Any) -> Content:
    if column == "state":
        return f.badge(value)
    if column in ("gpu_hours", "training_gpu_hours"):
        return f"{value:,.2f}"
    text = cell_text(value)
    if text in ("nan", "inf", "-inf") and column not in row.arguments:
        return tag("span.diverged", text)
    return text if len(text) <= _LONGEST_CELL else tag("span", f"{text[:_LONGEST_CELL]}…", title=text[:2000])
