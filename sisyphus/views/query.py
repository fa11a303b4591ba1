"""Which jobs fit the page's filters, and what was typed into its search field."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.job import Job
from sisyphus.model.traits import traits_of
from sisyphus.store import argument_records
from sisyphus.store.argument_records import without_secrets
from sisyphus.views.folding import Group
from sisyphus.views.snapshot import Entry, Snapshot, aliases, reach

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_OPTION_AND_VALUE = re.compile(r"(?<!\S)--([a-z][\w.-]*)\s+(?!--)(\S+)|(?<!\S)([\w.+-]+)=(\S+)")
_NUMBER_IN_A_NAME = re.compile(rf"([a-z][\w.]*)=({_NUMBER})")
_JOB_FOLDER = re.compile(r"(\w+\.[0-9a-z]{12})(?![0-9a-z])")
FILTERS = ("q", "state", "class", "group", "job")


class _Setting(NamedTuple):
    route: str  # each of its steps follows a dot
    value: str | float


def select(snapshot: Snapshot, query: Mapping[str, str]) -> list[Entry]:
    """Each after its inputs. `job` asks for that job with all that it needs and all that needs it."""
    entries = list(snapshot.entries.values())
    if "job" in query:
        related = lineage([entry for entry in entries if entry.id == query["job"]])
        entries = [entry for entry in entries if entry in related]
    if "state" in query:
        entries = [entry for entry in entries if entry.state == query["state"]]
    if "class" in query:
        entries = [entry for entry in entries if entry.kind == query["class"]]
    if "group" in query:
        entries = list(filter(Group.parse(query["group"]).holds, entries))
    return fitting(entries, query.get("q", ""))


def lineage(entries: list[Entry]) -> set[Entry]:
    return reach(entries, lambda entry: entry.inputs) | reach(entries, lambda entry: entry.users)


def fitting(entries: list[Entry], typed: str) -> list[Entry]:
    """Those that fit every word. A path may hold spaces."""
    typed = typed.strip().lower()
    if found := _at_path(entries, typed):
        return found
    typed = re.sub(r"(?<!\S)--([a-z][\w.-]*)\s+(?!--)", r"\1=", re.sub(r"\s+=\s*", "=", typed))
    chosen = set(entries)
    for word in re.sub(r"\[[^]]*]", lambda listed: listed[0].replace(" ", ""), typed).split():
        chosen.intersection_update(_at_path(entries, word) or _fitting_word(entries, word))
    return [entry for entry in entries if entry in chosen]


def _at_path(entries: list[Entry], path: str) -> list[Entry]:
    """By its spelling alone, so it may be another host's path, or one that is yet to be written."""
    if "/" not in path:
        return []
    path = "/" + path.strip("'\"/").removeprefix("./")
    if folders := _JOB_FOLDER.findall(path):
        return [entry for entry in entries if entry.id.lower().endswith(f"/{folders[-1]}")]

    def leads_to(folder: str, names: list[str]) -> bool:
        below = f"{path}/".partition(f"/{folder.lower().strip('/')}/")[2]
        links = (f"{name.lower()}/" for name in names)
        return bool(below) and any(below.startswith(link) or link.startswith(below) for link in links)

    def reads_it(entry: Entry) -> bool:
        return any(f"/{one.get_path().lower()}".endswith(path) for one in entry.paths if one.creator is None)

    linked = [
        one for one in entries if leads_to(gs.ALIAS_DIR, aliases(one.job)) or leads_to(gs.OUTPUT_DIR, one.outputs)
    ]
    return linked or [entry for entry in entries if reads_it(entry)]


def _fitting_word(entries: list[Entry], word: str) -> list[Entry]:
    name, is_pair, typed = word.partition("=")
    route, value = _route(name) if is_pair else "", _value(typed if is_pair else word)

    def values(entry: Entry) -> Iterator[str | float]:
        return (one.value for one in _settings(entry.job) if one.route.endswith(route))

    if isinstance(value, float) and is_pair:
        return [entry for entry in entries if value in values(entry) or value in _named_numbers(entry, route)]
    named = [entry for entry in entries if word in _words(entry)]
    if not is_pair and not isinstance(value, float):
        return named
    equal = [entry for entry in entries if value in values(entry)]
    if equal or isinstance(value, float):
        return named + equal
    return named + [entry for entry in entries if any(str(one).startswith(value) for one in values(entry))]


def _words(entry: Entry) -> str:
    outputs = (f"output:{name}" for name in entry.outputs)
    return " ".join([entry.state, entry.id, entry.kind, *entry.names, *outputs]).lower()


def _named_numbers(entry: Entry, route: str) -> list[float]:
    """As in the alias sweep/seed=5."""
    found = _NUMBER_IN_A_NAME.findall(_words(entry))
    return [float(number) for name, number in found if _route(name).endswith(route)]


def _route(text: str) -> str:
    steps = (step.strip("-+'\"").replace("-", "_") for step in re.split(r"[][.]", text.lower()))
    return "".join(f".{step}" for step in steps if step)


def _value(text: str) -> str | float:
    text = re.sub(r"['\"]|(?<=,) ", "", text.lower())
    return float(text) if re.fullmatch(_NUMBER, text) else text


@functools.cache  # a job's arguments never change
def _settings(job: Job) -> list[_Setting]:
    """Each value by its route. So too each element of a list, and each option of a command line."""
    found: list[tuple[str, str]] = []
    stack = list(traits_of(job).arguments().items())
    while stack:
        route, value = stack.pop()
        stack += (parts := _parts(route, value))
        elements = value.get("elements", ()) if isinstance(value, dict) else [value]
        words = [argument_records.as_text(one).strip("'\"").lower() for one in elements]
        found += [(route, word) for word in words]
        for option in _OPTION_AND_VALUE.finditer(" ".join(words)):
            found.append((f"{route}.{option[1] or option[3]}", option[2] or option[4]))
        if isinstance(value, dict) and not parts:
            found += [(route, text) for text in (argument_records.as_text(value), value.get("file")) if text]
    return [_Setting(_route(route), _value(text)) for route, text in found]


def arguments(job: Job) -> Iterator[tuple[str, Any]]:
    """The recorded values by their route, such as config.optimizer.lr. A list of plain values stays whole."""
    stack = [(name, without_secrets(tree, name)) for name, tree in traits_of(job).arguments().items()][::-1]
    while stack:
        route, value = stack.pop()
        if parts := _parts(route, value):
            stack += reversed(parts)
        else:
            yield route, value


def _parts(route: str, value: Any) -> list[tuple[str, Any]]:
    if not isinstance(value, dict):
        return []
    elements = value.get("elements", ())
    if any(isinstance(element, dict) for element in elements):
        return [(f"{route}[{index}]", element) for index, element in enumerate(elements)]
    named = value.get("items") or value.get("attributes") or {}
    return [(route + "." + key.strip('"'), part) for key, part in named.items()]
