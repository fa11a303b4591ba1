"""The submissions that add nodes to a running attempt: what has become of them, and which are left over."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sisyphus.backend import Backend, Handle
from sisyphus.backend.handles import handle_of
from sisyphus.store.gang_files import NodeEntry, RegistryFiles
from sisyphus.store.records import JoinRequest
from sisyphus.store.task_files import History, TaskFiles


class Join(NamedTuple):
    request: JoinRequest
    handle: Handle
    came: set[str]  # node ids


def joins_of(
    backend: Backend, files: TaskFiles, history: History, number: int, entries: Sequence[NodeEntry]
) -> list[Join]:
    """Of attempt `number`, the oldest first. `entries` are its registry's."""
    of_task = dataclasses.replace(handle_of(backend.kind, None, files, history), receipt=None, used=())
    return [
        Join(
            request,
            dataclasses.replace(of_task, name=request.name, time=request.time),
            {entry.id for entry in entries if entry.request == index},
        )
        for index, request in sorted(files.join_requests(number).items())
        if request is not None
    ]


def cancel_leftovers(backend: Backend, files: TaskFiles, history: History, number: int) -> None:
    """After the verdict. The workers leave by themselves, but an allocation that has lost one may stay."""
    if files.join_requests(number):
        registry = RegistryFiles(files, number)
        joins, end = joins_of(backend, files, history, number, registry.entries()), registry.latest()[1]
        silent = () if end is None else end.silent
        cancel(backend, [join for join in joins if not join.came or not join.came.isdisjoint(silent)])


def cancel(backend: Backend, joins: Collection[Join]) -> None:
    for join in joins:
        if backend.poll(join.handle).is_listed:
            backend.cancel([join.handle])
