"""All jobs, or those that a search finds."""

from sisyphus.ui.web import frame as f
from sisyphus.ui.web.activity import job_rows
from sisyphus.ui.web.html import Html, tag
from sisyphus.ui.web.search import select
from sisyphus.ui.web.snapshot import by_urgency

_PER_PAGE = 100


def render(page: f.Page) -> Html:
    state = page.filters.pop("state", None)
    found = select(page.snapshot, page.filters)
    counts = f.state_counts(found)
    choices = [(None, f"all {len(found):,}"), *((one, f"{one} {count:,}") for one, count in counts.items())]
    shown, pager = page.paged(by_urgency(node for node in found if state in (None, node.state)), _PER_PAGE)
    toolbar = tag("div.toolbar", page.tabs("state", choices, state), page.active_filters())
    listed = f.table((), job_rows(page, shown), "jobs") if shown else f.nothing("No job matches.")
    return page.document("Jobs", tag("section.card", toolbar, listed, pager))
