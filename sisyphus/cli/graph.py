"""`sis graph`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from sisyphus import global_constants as s
from sisyphus.base.notices import some
from sisyphus.cli.command import Parser, add_configs, add_job, add_reload, count, warn_of_overrides
from sisyphus.cli.context import Context, one_line, with_index
from sisyphus.views.folding import Box, edges_between, fold
from sisyphus.views.snapshot import Entry, is_stuck, state_counts
from sisyphus.views.trainings import cut_short_at, cut_short_text

_FILLS = {
    s.STATE_FINISHED: "#c8e6c9",
    s.STATE_RUNNING: "#b3e5fc",
    s.STATE_QUEUE: "#fff3c4",
    s.STATE_HOLD: "#e1d5f0",
    s.STATE_PAUSED: "#d7ccc8",
}
_FAILED_FILL, _OTHER_FILL = "#ffcdd2", "#f0f0f0"


class _Vertex(NamedTuple):
    """The fields are keys of the JSON."""

    label: str
    state: str
    counts: dict[str, int]
    jobs: list[str]
    outputs: list[str]
    inputs: list[int]
    cut_short_at: dict[str, int]  # the step, by job


def add_arguments(parser: Parser) -> None:
    parser.describe("sis graph --format dot config.py | dot -Tsvg >graph.svg")
    add_job(parser, nargs="?", text="only this job and what it is made of")
    parser.add_argument("--format", choices=["tree", "dot", "mermaid"], default="tree")
    parser.add_argument(
        "--max-nodes", type=count, default=60, metavar="N", help="fold a larger graph; default: 60; 0 never folds"
    )
    add_reload(parser)
    add_configs(parser)


@with_index
def run(context: Context) -> int:
    warn_of_overrides(context.options, {"json": ["format"]})
    name = context.optional_name("job")
    overview = context.overview
    jobs = overview.jobs if name is None else overview.reachable([context.names.job(name)], overview.creators)
    boxes = _folded([overview.entries[job._sis_id()] for job in jobs], context.options.max_nodes)
    inputs: list[list[int]] = [[] for _ in boxes]
    for tail, head in edges_between(boxes)[0]:
        inputs[head].append(tail)
    nodes = [_node(context, box, sources) for box, sources in zip(boxes, inputs, strict=True)]
    draw = {"tree": _tree, "dot": _dot, "mermaid": _mermaid}[context.options.format]
    context.answer({"nodes": nodes}, draw(nodes))
    return 0


def _folded(entries: list[Entry], most: int) -> list[Box]:
    """Jobs that need the user get a box of their own, as far as there is room."""
    if not most or len(entries) <= most:
        return [Box([entry]) for entry in entries]
    room = most - len(fold(entries, most, gradually=False))
    apart = set([entry for entry in entries if is_stuck(entry.state)][:room])
    order = {entry: index for index, entry in enumerate(entries)}
    boxes = fold(entries, most - len(apart), apart, gradually=False)
    return sorted(boxes, key=lambda box: order[box.entries[0]])


def _node(context: Context, box: Box, inputs: list[int]) -> _Vertex:
    jobs, kinds, counts = [entry.job for entry in box.entries], box.kinds, state_counts(box.entries)
    kind = min(kinds) if len(kinds) == 1 else f"{len(kinds)} classes"
    label = f"{len(jobs)} x {kind}" if jobs[1:] else context.names.short(jobs[0])
    outputs = sorted(output for job in jobs for output in context.names.outputs(job))
    finished = (entry for entry in box.entries if entry.state == s.STATE_FINISHED)
    cut = {entry.id: step for entry in finished if (step := cut_short_at(entry.job)) is not None}
    return _Vertex(label, next(iter(counts)), counts, [job._sis_id() for job in jobs], outputs, inputs, cut)


def _states(node: _Vertex) -> str:
    if not node.jobs[1:]:
        return ", ".join(filter(None, [node.state, *map(cut_short_text, node.cut_short_at.values())]))
    counts = " ".join(f"{state}({count})" for state, count in node.counts.items())
    return f"{counts}, {len(node.cut_short_at)} cut short" if node.cut_short_at else counts


def _tree(nodes: list[_Vertex]) -> Iterator[str]:
    """From the results down to what they are made of."""
    used = {number for node in nodes for number in node.inputs}
    shown: set[int] = set()
    for root in sorted(
        range(len(nodes)), key=lambda number: (number in used, number if number not in used else -number)
    ):
        stack = [] if root in shown else [(root, "", "")]
        while stack:
            number, branch, indent = stack.pop()
            node = nodes[number]
            line = f"{branch}{one_line(node.label)}  {_states(node)}"
            if number in shown:
                yield f"{line}  (see above)" if node.inputs else line
                continue
            shown.add(number)
            yield line + (f"  -> {one_line(some(node.outputs))}" if node.outputs else "")
            for position, below in enumerate(reversed(node.inputs)):
                stack.append((below, indent + ("├─ " if position else "└─ "), indent + ("│  " if position else "   ")))


def _fill(state: str) -> str:
    return _FAILED_FILL if is_stuck(state) else _FILLS.get(state, _OTHER_FILL)


def _dot(nodes: list[_Vertex]) -> Iterator[str]:
    yield "digraph jobs {"
    yield '  node [shape=box, style="rounded,filled", fontname=Helvetica];'
    for number, node in enumerate(nodes):
        label = re.sub(r'["\\]', r"\\\g<0>", one_line(node.label).replace("&", "&amp;"))
        yield f'  n{number} [label="{label}\\n{_states(node)}", fillcolor="{_fill(node.state)}"];'
        yield from (f"  n{source} -> n{number};" for source in node.inputs)
    yield "}"


def _mermaid(nodes: list[_Vertex]) -> Iterator[str]:
    yield "flowchart TD"
    for number, node in enumerate(nodes):
        label = re.sub(r"[^\w ./-]", lambda found: f"#{ord(found[0])};", one_line(node.label))
        yield f'  n{number}["{label}<br>{_states(node)}"]:::{node.state}'
        yield from (f"  n{source} --> n{number}" for source in node.inputs)
    for state in sorted({node.state for node in nodes}):
        yield f"  classDef {state} fill:{_fill(state)},color:#000"
