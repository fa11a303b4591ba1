"""Picks the jobs that an address asks for."""

from collections.abc import Iterator, Mapping
from typing import Any

from sisyphus.job import Job
from sisyphus.model.job_setup import argument_record
from sisyphus.store import argument_records
from sisyphus.ui.web.folding import Group
from sisyphus.ui.web.snapshot import Node, Snapshot, reach

FILTERS = ("q", "state", "class", "group", "job")

_argument_texts: dict[str, str] = {}  # an id's arguments never change


def select(snapshot: Snapshot, query: Mapping[str, str]) -> list[Node]:
    """Each after its inputs. `job` asks for that job with all that it needs and all that needs it."""
    nodes = list(snapshot.nodes.values())
    if "job" in query:
        related = lineage([node for node in nodes if node.id == query["job"]])
        nodes = [node for node in nodes if node in related]
    if "state" in query:
        nodes = [node for node in nodes if node.state == query["state"]]
    if "class" in query:
        nodes = [node for node in nodes if node.kind == query["class"]]
    if "group" in query:
        nodes = list(filter(Group.parse(query["group"]).holds, nodes))
    for word in query.get("q", "").lower().split():
        nodes = [node for node in nodes if word in _names(node) or ("=" in word and word in _arguments_text(node))]
    return nodes


def lineage(nodes: list[Node]) -> set[Node]:
    return reach(nodes, "inputs") | reach(nodes, "users")


def _names(node: Node) -> str:
    return " ".join([node.id, node.state, *node.names, *(f"output:{name}" for name in node.outputs)]).lower()


def _arguments_text(node: Node) -> str:
    if node.id not in _argument_texts:
        lines = (f"{route}={argument_records.as_text(value)}" for route, value in arguments(node.job))
        _argument_texts[node.id] = "\n".join(lines).replace("'", "").lower()
    return _argument_texts[node.id]


def arguments(job: Job) -> Iterator[tuple[str, Any]]:
    """The recorded values by their route, such as config.optimizer.lr. A list of plain values stays whole."""
    stack = list(argument_record(job)["arguments"].items())[::-1]
    while stack:
        route, value = stack.pop()
        parts = _parts(route, value) if isinstance(value, dict) else []
        if parts:
            stack += reversed(parts)
        else:
            yield route, value


def _parts(route: str, value: dict[str, Any]) -> list[tuple[str, Any]]:
    elements = value.get("elements", ())
    if any(isinstance(element, dict) for element in elements):
        return [(f"{route}[{index}]", element) for index, element in enumerate(elements)]
    named = value.get("items") or value.get("attributes") or {}
    return [(route + "." + key.strip('"'), part) for key, part in named.items()]
