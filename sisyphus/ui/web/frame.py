"""What all views share: links, the bar at the top, and small parts."""

import functools
import itertools
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar
from urllib.parse import quote, urlencode

from sisyphus import global_constants as s
from sisyphus import global_settings as gs
from sisyphus.manager.scheduler import FAILED
from sisyphus.ui.text import sis_command
from sisyphus.ui.web.html import Content, Html, join, tag
from sisyphus.ui.web.server import HttpRequest
from sisyphus.views.blocking import Blocking, blocking_of
from sisyphus.views.query import FILTERS
from sisyphus.views.snapshot import NOT_NEEDED, Entry, Snapshot

OVERVIEW, GRAPH, JOBS, TIMELINE, JOB = "/", "/vis/", "/all", "/timeline", "/info/"
COMPARE, PULSE = "/compare", "/pulse"
PER_PAGE = 100
_Item = TypeVar("_Item")

# The colour of each state.
TONES = {
    **dict.fromkeys((*FAILED, s.STATE_QUEUE_ERROR, s.STATE_INACCESSIBLE, s.STATE_INPUT_MISSING), "failed"),
    s.STATE_RUNNING: "running",
    s.STATE_QUEUE: "queued",
    s.STATE_INTERRUPTED_RESUMABLE: "queued",
    s.STATE_HOLD: "held",
    s.STATE_RUNNABLE: "ready",
    s.STATE_WAITING: "waiting",
    s.STATE_PAUSED: "paused",
    s.STATE_FINISHED: "finished",
    NOT_NEEDED: "waiting",
}

_UNITS = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))
_MENU = {OVERVIEW: "Overview", GRAPH: "Graph", JOBS: "Jobs", TIMELINE: "Timeline", COMPARE: "Compare"}


class News(NamedTuple):
    snapshot: Snapshot
    notices: Sequence[Html] = ()  # why it may not be what the user takes it for
    pulse: str = "live"  # or "delayed", or "ended"
    time: float = 0

    @property
    def blocking(self) -> Blocking:
        return _blocking_of(self.snapshot)


_blocking_of = functools.lru_cache(maxsize=1)(blocking_of)


class Page:
    """One request, with the snapshot that answers it."""

    def __init__(self, request: HttpRequest, news: News, configs: Sequence[str]) -> None:
        self.path, self.query, self._token = request
        self.snapshot, self.blocking = news.snapshot, news.blocking
        self._news = news
        self._rest: Html | None = None  # of the list whose link "N more" was followed
        self._configs = configs
        self.filters = {key: value for key, value in self.query.items() if key in FILTERS}

    def number(self, key: str, default: int) -> int:
        text = self.query.get(key, "")
        return int(text) if text.isdecimal() and len(text) < 10 else default

    def url(self, path: str, query: Mapping[str, object] | None = None) -> str:
        given = {key: value for key, value in (query or {}).items() if value is not None}
        return f"{quote(path)}?{urlencode({'token': self._token, **given}, errors='replace')}"

    def here(self, **changes: object) -> str:
        """This address with other parameters. None drops one."""
        return self.url(self.path, {**self.query, **changes})

    def link(self, entry: Entry) -> Html:
        return tag("a.job", entry.name, href=self.url(JOB + entry.id), title=entry.id)

    def command(self, name: str, entry: Entry) -> Html:
        return tag("code", sis_command(*name.split(), entry.job, configs=self._configs))

    def tabs(self, key: str, choices: Iterable[tuple[str | None, Content]], chosen: str | None) -> Html:
        def tab(value: str | None, label: Content) -> Html:
            return tag("a.chosen" if value == chosen else "a", label, href=self.here(**{key: value, "page": None}))

        return tag("nav.tabs", (tab(*choice) for choice in choices))

    def active_filters(self) -> Html:
        """Those that the search field does not show, each with a way out."""
        labels = {"state": "state", "class": "class", "group": "group", "job": "around"}
        return join(
            tag("a.filter", f"{labels[key]} {value.rpartition('/')[2]} ✕", href=self.here(**{key: None, "page": None}))
            for key, value in self.filters.items()
            if key in labels
        )

    def paged(self, entries: Sequence[_Item], size: int) -> tuple[Sequence[_Item], Html]:
        last = max(1, -(-len(entries) // size))
        number = min(max(self.number("page", 1), 1), last)
        start = (number - 1) * size
        pager = tag(
            "nav.pager",
            tag("a", "Previous", href=self.here(page=number - 1) if number > 1 else None),
            f"{start + 1:,} to {min(start + size, len(entries)):,} of {len(entries):,}",
            tag("a", "Next", href=self.here(page=number + 1) if number < last else None),
        )
        return entries[start : start + size], pager if last > 1 else Html()

    def listing(
        self, title: str, items: Sequence[_Item], most: int, row: Callable[[_Item], Iterable[Content]], kind: str
    ) -> Html | None:
        """A card with the first items. Its link leads to the same view, which then shows only the others."""
        rest = items[most:]
        if self.query.get("more") == title:
            self.show_rest(f"{title}: {len(rest):,} more", rest, row, kind)
        more = tag("a", f"{len(rest):,} more", href=self.here(more=title, page=None)) if rest else None
        return card(title, table((), map(row, items[:most]), kind), aside=more) if items else None

    def show_rest(
        self, title: str, items: Sequence[_Item], row: Callable[[_Item], Iterable[Content]], kind: str
    ) -> None:
        shown, pager = self.paged(items, PER_PAGE)
        back = tag("a", "Back", href=self.here(more=None, page=None))
        self._rest = card(title, table((), map(row, shown), kind), pager, aside=back)

    def document(self, title: str, *content: Content) -> Html:
        setup = os.path.basename(gs.BASE_DIR)
        head = tag(
            "head",
            tag("meta", charset="utf-8"),
            tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
            tag("title", f"{title} · {setup}"),
            tag("link", rel="icon", href=self.url("/static/icon.svg")),
            tag("link", rel="stylesheet", href=self.url("/static/page.css")),
            tag("link", rel="stylesheet", href=self.url("/static/charts.css")),
            tag("script", src=self.url("/static/page.js"), defer=""),
            tag("script", src=self.url("/static/charts.js"), defer=""),
        )
        bar = tag(
            "header",
            tag("a.brand", tag("img", src=self.url("/static/icon.svg"), alt=""), setup, href=self.url(OVERVIEW)),
            self._search_form(),
            tag(f"span.{self._news.pulse}", self._news.pulse, id="pulse", data_address=self.url(PULSE)),
        )
        notices = tag("aside", tag("div.notice.tone-failed", id="outage"), tag("div", self._news.notices, id="notices"))
        body = tag("body", bar, notices, tag("main", self._rest or content))
        return Html("<!DOCTYPE html>" + tag("html", head, body, lang="en"))

    def _search_form(self) -> Html:
        """It narrows the graph, the timeline and the comparison. From the other views it leads to the list."""
        target = self.path if self.path in (GRAPH, TIMELINE, COMPARE) else JOBS
        kept = {key: value for key, value in self.query.items() if key not in ("q", "page", "open", "more")}
        hidden = {"token": self._token} | (kept if target == self.path else {})
        menu = (
            tag("a.chosen" if path == self.path else "a", name, href=self.url(path, {"q": self.query.get("q")}))
            for path, name in _MENU.items()
        )
        fields = (tag("input", type="hidden", name=key, value=value) for key, value in hidden.items())
        field = tag(
            "input",
            type="search",
            name="q",
            value=self.query.get("q", ""),
            placeholder="Search jobs, or lr=0.001",
            aria_label="Search",
            autocomplete="off",
        )
        return tag("form", tag("nav", menu, fields, id="search-state"), field, id="search", action=target)


def tone(state: str) -> str:
    return f"tone-{TONES.get(state, 'failed')}"


def badge(state: str) -> Html:
    return tag(f"span.badge.{tone(state)}", state)


def counts_text(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in counts.items())


def in_order_of_progress(counts: Mapping[str, int]) -> list[tuple[str, int]]:
    return sorted(counts.items(), key=lambda pair: pair[0] != s.STATE_FINISHED)


def states_bar(counts: Mapping[str, int]) -> Html:
    parts = (tag(f"i.{tone(state)}", style=f"flex:{count}") for state, count in in_order_of_progress(counts))
    return tag("span.bar", parts, title=counts_text(counts))


def meter(fraction: float, colour: str = "running") -> Html:
    return tag("span.bar.meter", tag(f"i.tone-{colour}", style=f"width:{min(max(fraction, 0), 1):.1%}"))


def card(title: Content, *content: Content, aside: Content = None) -> Html:
    return tag("section.card", tag("div.heading", tag("h2", title), aside), content)


def table(heads: Sequence[str], rows: Iterable[Iterable[Content]], kind: str = "") -> Html:
    head = tag("thead", tag("tr", (tag("th", name) for name in heads))) if heads else None
    body = tag("tbody", (tag("tr", (tag("td", cell) for cell in row)) for row in rows))
    return tag("div.scroll", tag(f"table.{kind}", head, body))


def dim(*content: Content) -> Html:
    return tag("span.dim", content)


def nothing(text: str) -> Html:
    return tag("p.nothing", text)


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{max(seconds, 0):.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"
    (large, large_unit), (small, small_unit) = next(
        pair for pair in itertools.pairwise(_UNITS) if round(seconds) >= pair[0][0]
    )
    whole, rest = divmod(round(seconds), large)
    return f"{whole} {large_unit} {rest // small} {small_unit}" if rest >= small else f"{whole} {large_unit}"


def moment(at: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(at))
