"""One job: what it is, how it has run, and what it has logged."""

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus.base.errors import UserError, describe_denial
from sisyphus.job_path import AbstractPath
from sisyphus.model.job_parts import folder_of
from sisyphus.provenance.staleness import why_stale
from sisyphus.store import argument_records, metrics_file
from sisyphus.store.job_records import JobRecords, LogFile
from sisyphus.store.records import NewerFormat
from sisyphus.ui.web import frame as f
from sisyphus.ui.web.activity import activity
from sisyphus.ui.web.charts import charts
from sisyphus.ui.web.files import content, is_inside
from sisyphus.ui.web.html import Content, Html, tag
from sisyphus.ui.web.runs import attempts_card, usage_card
from sisyphus.ui.web.search import arguments
from sisyphus.ui.web.snapshot import TONES, Node, by_urgency
from sisyphus.views import job_logs
from sisyphus.views.attempts import attempts

_LOG_LINES, _MOST_LOG_LINES = 200, 20_000
_MOST_ROWS = 50
_MOST_ARGUMENTS = 1000
_MOST_CHARTS = 36
_MOST_LOGS = 300
_LONGEST_TEXT = 2000


def render(page: f.Page, node: Node) -> Html:
    in_graph = tag("a", "Show in the graph", href=page.url(f.GRAPH, {"job": node.id}))
    names = [*node.names[1:], *(f"output {name}" for name in node.outputs[:3])]
    origin = node.job._sis_origin and f"from {node.job._sis_origin}"
    facts = f.dim(tag("code", node.job._sis_path()), (f" · {fact}" for fact in (*names, origin) if fact))
    return page.document(
        node.name,
        tag("div", tag("div.title", tag("h1", node.name), f.badge(node.state), in_graph), facts),
        _situation(page, node),
        _from_its_folder(page, node),
        tag(
            "div.columns",
            _arguments_card(page, node),
            tag("div.stack", _outputs(node), _inputs(page, node), _users(page, node)),
        ),
    )


def _from_its_folder(page: f.Page, node: Node) -> Content:
    try:
        records = JobRecords(folder_of(node.job).path)
        runs = attempts(records)
        cards = attempts_card(page, records, runs), usage_card(records, runs)
        return _curves(records), _log(page, records), *cards
    except PermissionError as error:
        return None if node.state == s.STATE_INACCESSIBLE else tag("div.notice.tone-failed", describe_denial(error))


def _situation(page: f.Page, node: Node) -> Html | None:
    if node.state == s.STATE_INACCESSIBLE:
        return tag("div.notice.tone-failed", node.seen.reason)
    if TONES.get(node.state, "failed") == "failed":
        advice = f.dim("To learn more: ", page.command("why", node), "\nTo run it again: ", page.command("retry", node))
        return tag("div.notice.tone-failed", node.seen.reason or "It has failed.", "\n", advice)
    if node.state == s.STATE_FINISHED:
        return _staleness(page, node)
    doing = activity(page, node)
    return tag(f"div.notice.{f.tone(node.state)}", doing) if doing else None


def _staleness(page: f.Page, node: Node) -> Html | None:
    try:
        reasons = why_stale(node.job)
    except (OSError, UserError):  # its record, or an input, cannot be read
        return None
    advice = f.dim("To rerun it and all that used it: ", page.command("retry --fresh", node))
    return tag("div.notice.tone-queued", f"It is finished, but {'; '.join(reasons)}.\n", advice) if reasons else None


def _curves(records: JobRecords) -> Html | None:
    try:
        curves = list(metrics_file.curves(metrics_file.file_of(records.folder)).items())
    except NewerFormat as error:
        return f.card("Metrics", f.dim(str(error)))
    shown = {name: [point[:2] for point in points] for name, points in curves[:_MOST_CHARTS]}
    more = f.dim(f"the first {_MOST_CHARTS} of {len(curves)}") if len(curves) > _MOST_CHARTS else None
    return f.card("Metrics", charts(shown), aside=more) if curves else None


def _log(page: f.Page, records: JobRecords) -> Html | None:
    logs = [log for log in records.logs() if log.size]
    try:
        chosen = next((log for log in logs if log.name == page.query.get("log")), None) or job_logs.choose(records)
    except job_logs.NoSuchLog:
        return None
    count = min(page.number("lines", _LOG_LINES), _MOST_LOG_LINES)
    file = f"{records.folder}/{chosen.name}"
    if is_inside(file, records.folder) or is_inside(file, gs.BASE_DIR):
        lines = [_cut(line) for line in job_logs.tail(records, chosen, count)]
    else:
        lines = [f"{chosen.name} is a link that leads out of the setup, so it is not shown."]
    is_cut = len(lines) == count < _MOST_LOG_LINES
    earlier = tag("a", "Earlier lines", href=page.here(lines=count * 10, log=chosen.name)) if is_cut else None
    listed = logs[:_MOST_LOGS] + [chosen] * (chosen not in logs[:_MOST_LOGS])
    several_ids = len({(log.task, log.task_id) for log in logs if log.task}) > 1
    tabs = page.tabs("log", ((log.name, _label(log, several_ids)) for log in listed), chosen.name)
    return f.card("Log", tag("pre.log", "\n".join(lines)), aside=(earlier, tabs))


def _label(log: LogFile, several_ids: bool) -> str:
    if log.task is None:
        return log.name
    part = f"rank {log.rank}" if log.rank is not None else f"node {log.node}" if log.node is not None else log.part
    return " ".join(filter(None, [f"{log.task}.{log.task_id}" if several_ids or not part else None, part]))


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}… ({len(text):,} characters)"


def _arguments_card(page: f.Page, node: Node) -> Html:
    def shown(value: object) -> Content:
        record = value if isinstance(value, dict) else {}
        source = page.snapshot.nodes.get(record.get("job") or record.get("id") or "")
        if source is None:
            return tag("code", _cut(_in_setup(record.get("file") or argument_records.as_text(value))))
        return tag("code", record.get("file")), f.dim(" of ") if "file" in record else None, page.link(source)

    given = list(arguments(node.job))
    rows = ((route, shown(value)) for route, value in given[:_MOST_ARGUMENTS])
    listed = f.table((), rows, "pairs") if given else f.nothing("It takes none.")
    return f.card("Arguments", listed, aside=_rest(len(given), _MOST_ARGUMENTS))


def _in_setup(file: str) -> str:
    return file.removeprefix(f"{gs.BASE_DIR}/")


def _rest(count: int, most: int) -> Html | None:
    return f.dim(f"the first {most:,} of {count:,}") if count > most else None


def _outputs(node: Node) -> Html | None:
    paths = list(node.job._sis_outputs.values())
    rows = ((path.path, content(path, _LONGEST_TEXT)) for path in paths[:_MOST_ROWS])
    return f.card("Outputs", f.table((), rows, "pairs"), aside=_rest(len(paths), _MOST_ROWS)) if paths else None


def _inputs(page: f.Page, node: Node) -> Html | None:
    def row(path: AbstractPath) -> tuple[Content, Content]:
        source = None if path.creator is None else page.snapshot.nodes.get(path.creator._sis_id())
        if source is not None:
            return f.badge(source.state), (page.link(source), " ", f.dim(path.path))
        is_missing = path.get_path() in page.snapshot.missing_inputs
        return f.badge(s.STATE_INPUT_MISSING) if is_missing else f.dim("file"), tag("code", _in_setup(path.path))

    rows = map(row, sorted(node.paths)[:_MOST_ROWS])
    rest = _rest(len(node.paths), _MOST_ROWS)
    return f.card("Inputs", f.table((), rows, "jobs"), aside=rest) if node.paths else None


def _users(page: f.Page, node: Node) -> Html | None:
    rows = ((f.badge(user.state), page.link(user)) for user in by_urgency(node.users)[:_MOST_ROWS])
    rest = _rest(len(node.users), _MOST_ROWS)
    return f.card("Used by", f.table((), rows, "jobs"), aside=rest) if node.users else None
