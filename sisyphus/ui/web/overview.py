"""The lists: what needs the user, what is under way, how far each output has come, and all jobs."""

from collections import defaultdict
from collections.abc import Iterable

from sisyphus import global_constants as s
from sisyphus.ui.web import frame as f
from sisyphus.ui.web.activity import content, job_row
from sisyphus.ui.web.html import Content, Html, tag
from sisyphus.views.query import select
from sisyphus.views.snapshot import NOT_NEEDED, Entry, Output, by_urgency, outside_files, reach, state_counts, urgency

_MOST_ROWS = 10
_MOST_WAITING = 5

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
    blocked = {one for one in entries if one.state == s.STATE_WAITING and page.blocking.culprit(one.job).needs_user}
    return page.document(
        f.counts_text(dict(list(counts.items())[:2])) or "Overview",
        tag("h1", f"{done:,} of {f.plural(len(entries), 'job')} finished"),
        f.states_bar(counts),
        tag("div.tiles", tiles),
        _section(page, "Needs attention", entries, ("failed", "held"), _MOST_ROWS),
        _missing_inputs(page),
        _section(page, "Under way", entries, ("running", "queued"), _MOST_ROWS),
        _section(page, "Blocked", blocked, ("waiting",), _MOST_WAITING),
        _section(page, "Up next", set(entries) - blocked, ("ready", "waiting"), _MOST_WAITING),
        _section(page, "Paused", entries, ("paused",), _MOST_WAITING),
        tag("div.columns", _outputs(page), _classes(page, entries)),
    )


def _section(page: f.Page, title: str, entries: Iterable[Entry], tones: tuple[str, ...], most: int) -> Html | None:
    chosen = by_urgency(entry for entry in entries if f.TONES.get(entry.state, "failed") in tones)
    return page.listing(title, chosen, most, lambda entry: job_row(page, entry), "jobs")


def _missing_inputs(page: f.Page) -> Html | None:
    def row(file: str) -> Row:
        users = page.snapshot.missing_inputs[file]
        needed_by = f.dim("needed by ", page.link(users[0]) if users else "an output")
        return f.badge(s.STATE_INPUT_MISSING), tag("code", file), needed_by

    return page.listing("Missing inputs", sorted(page.snapshot.missing_inputs), _MOST_ROWS, row, "jobs")


def _outputs(page: f.Page) -> Html | None:
    snapshot = page.snapshot

    def is_blocked(output: Output) -> bool:
        lacks_a_file = any(file in snapshot.missing_inputs for file in outside_files(output.paths))
        return lacks_a_file or any(page.blocking.culprit(entry.job).needs_user for entry in output.makers)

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
        elif len(output.paths) == 1 and all(entry.state == s.STATE_FINISHED for entry in output.makers):
            result = content(output.paths[0], longest=24)
        else:
            result = f.dim(f"{done:,}/{total:,} jobs")
        return tag("a.job", output.name, href=target), f.states_bar(counts), result

    most = f.PER_PAGE if "outputs" in page.query else _MOST_ROWS  # bookmarks have outputs=more
    return page.listing("Outputs", sorted(snapshot.outputs, key=order), most, row, "shares")


def _classes(page: f.Page, entries: list[Entry]) -> Html | None:
    by_kind = defaultdict(list)
    for entry in entries:
        by_kind[entry.kind].append(entry)
    counted = {kind: state_counts(members) for kind, members in by_kind.items()}
    kinds = sorted(counted, key=lambda kind: (urgency(next(iter(counted[kind]))), -len(by_kind[kind])))

    def row(kind: str) -> Row:
        done = f.dim(f"{counted[kind].get(s.STATE_FINISHED, 0):,}/{len(by_kind[kind]):,}")
        return tag("a.job", kind, href=page.url(f.JOBS, {"class": kind})), f.states_bar(counted[kind]), done

    return page.listing("Classes", kinds, _MOST_ROWS, row, "shares")


def render_list(page: f.Page) -> Html:
    state = page.filters.pop("state", None)
    found = select(page.snapshot, page.filters)
    counts = state_counts(found)
    choices = [(None, f"all {len(found):,}"), *((one, f"{one} {count:,}") for one, count in counts.items())]
    shown, pager = page.paged(by_urgency(entry for entry in found if state in (None, entry.state)), f.PER_PAGE)
    compare = tag("a.buttons", "Compare these", href=page.url(f.COMPARE, {**page.filters, "state": state}))
    toolbar = tag("div.toolbar", page.tabs("state", choices, state), page.active_filters(), compare)
    listed = f.table((), (job_row(page, entry) for entry in shown), "jobs") if shown else f.nothing("No job matches.")
    return page.document("Jobs", tag("section.card", toolbar, listed, pager))
