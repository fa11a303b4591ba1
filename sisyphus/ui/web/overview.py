"""The lists: what needs the user, what is under way, how far each output has come, and all jobs."""

from collections import defaultdict
from collections.abc import Sequence

from sisyphus import global_constants as s
from sisyphus.ui.web import frame as f
from sisyphus.ui.web.activity import content, job_rows
from sisyphus.ui.web.html import Content, Html, tag
from sisyphus.views.search import select
from sisyphus.views.snapshot import NOT_NEEDED, Entry, Output, by_urgency, outside_files, reach, state_counts, urgency

_MOST_ROWS = 10
_MOST_WAITING = 5
_MOST_OUTPUTS = 100
_PER_PAGE = 100

Row = tuple[Content, ...]


def render(page: f.Page) -> Html:
    entries = [entry for entry in page.snapshot.entries.values() if entry.state != NOT_NEEDED]
    counts = state_counts(entries)
    if not entries and not page.snapshot.outputs:
        return page.document("Overview", f.nothing("The config registers no output. Call tk.register_output()."))
    tiles = (
        tag(
            f"a.tile.{f.tone(state)}",
            tag("span.key", state),
            tag("b", f"{count:,}"),
            href=page.url(f.JOBS, {"state": state}),
        )
        for state, count in counts.items()
    )
    done = counts.get(s.STATE_FINISHED, 0)
    return page.document(
        f.counts_text(dict(list(counts.items())[:2])) or "Overview",
        tag("h1", f"{done:,} of {f.plural(len(entries), 'job')} finished"),
        f.states_bar(counts),
        tag("div.tiles", tiles),
        _section(page, "Needs attention", entries, ("failed", "held"), _MOST_ROWS, _missing_inputs(page)),
        _section(page, "Under way", entries, ("running", "queued"), _MOST_ROWS),
        _section(page, "Up next", entries, ("ready", "waiting"), _MOST_WAITING),
        _section(page, "Paused", entries, ("paused",), _MOST_WAITING),
        tag("div.columns", _outputs(page), _classes(page, entries)),
    )


def _section(
    page: f.Page, title: str, entries: list[Entry], tones: tuple[str, ...], most: int, further: Sequence[Row] = ()
) -> Html | None:
    chosen = by_urgency(entry for entry in entries if f.TONES.get(entry.state, "failed") in tones)
    rows = [*job_rows(page, chosen[:most]), *further]
    rest = chosen[most:]
    more = tag("a", f"{len(rest):,} more", href=page.url(f.JOBS, {"state": rest[0].state})) if rest else None
    return f.card(title, f.table((), rows, "jobs"), aside=more) if rows else None


def _missing_inputs(page: f.Page) -> list[Row]:
    missing, badge = sorted(page.snapshot.missing_inputs.items()), f.badge(s.STATE_INPUT_MISSING)
    rows: list[Row] = [
        (badge, tag("code", file), f.dim("needed by ", page.link(users[0]) if users else "an output"))
        for file, users in missing[:_MOST_ROWS]
    ]
    return [*rows, (badge, f.dim(f"{len(missing) - len(rows):,} more"), None)] if len(missing) > len(rows) else rows


def _outputs(page: f.Page) -> Html | None:
    snapshot = page.snapshot

    def is_blocked(output: Output) -> bool:
        lacks_a_file = any(file in snapshot.missing_inputs for file in outside_files(output.paths))
        return lacks_a_file or not snapshot.blocked.isdisjoint(output.makers)

    def order(output: Output) -> tuple[bool, int, str]:
        return not is_blocked(output), min((urgency(entry.state) for entry in output.makers), default=99), output.name

    def row(output: Output) -> Row:
        counts = state_counts(
            entry for entry in reach(output.makers, lambda one: one.inputs) if entry.state != NOT_NEEDED
        )
        done, total = counts.get(s.STATE_FINISHED, 0), sum(counts.values())
        target = page.url(f.JOB + output.makers[0].id) if len(output.makers) == 1 else None
        if is_blocked(output):
            result = tag("span.badge.tone-failed", "blocked")
        elif done == total and len(output.paths) == 1:
            result = content(output.paths[0], longest=24)
        else:
            result = f.dim(f"{done:,}/{total:,} jobs")
        return tag("a.job", output.name, href=target), f.states_bar(counts), result

    most = _MOST_OUTPUTS if "outputs" in page.query else _MOST_ROWS
    rest = len(snapshot.outputs) - most
    target = page.here(outputs="more") if most == _MOST_ROWS else page.url(f.JOBS, {"q": "output:"})
    more = tag("a", f"{rest:,} more", href=target) if rest > 0 else None
    rows = map(row, sorted(snapshot.outputs, key=order)[:most])
    return f.card("Outputs", f.table((), rows, "shares"), aside=more) if snapshot.outputs else None


def _classes(page: f.Page, entries: list[Entry]) -> Html:
    by_kind = defaultdict(list)
    for entry in entries:
        by_kind[entry.kind].append(entry)
    counted = {kind: state_counts(members) for kind, members in by_kind.items()}
    kinds = sorted(counted, key=lambda kind: (urgency(next(iter(counted[kind]))), -len(by_kind[kind])))
    rows = (
        (
            tag("a.job", kind, href=page.url(f.JOBS, {"class": kind})),
            f.states_bar(counted[kind]),
            f.dim(f"{counted[kind].get(s.STATE_FINISHED, 0):,}/{len(by_kind[kind]):,}"),
        )
        for kind in kinds[:_MOST_ROWS]
    )
    more = f.dim(f"{len(kinds) - _MOST_ROWS:,} more") if len(kinds) > _MOST_ROWS else None
    return f.card("Classes", f.table((), rows, "shares"), aside=more)


def render_list(page: f.Page) -> Html:
    state = page.filters.pop("state", None)
    found = select(page.snapshot, page.filters)
    counts = state_counts(found)
    choices = [(None, f"all {len(found):,}"), *((one, f"{one} {count:,}") for one, count in counts.items())]
    shown, pager = page.paged(by_urgency(entry for entry in found if state in (None, entry.state)), _PER_PAGE)
    toolbar = tag("div.toolbar", page.tabs("state", choices, state), page.active_filters())
    listed = f.table((), job_rows(page, shown), "jobs") if shown else f.nothing("No job matches.")
    return page.document("Jobs", tag("section.card", toolbar, listed, pager))
