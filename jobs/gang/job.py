"""A controller and groups of workers in one allocation."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from sisyphus.backend import containers
from sisyphus.backend.requirements import why_refused
from sisyphus.base import invocation
from sisyphus.base.errors import BadValue, UserError
from sisyphus.engine import process_engine, route
from sisyphus.jobs import script_arguments
from sisyphus.jobs.gang import node
from sisyphus.jobs.gang.placement import (
    PACK,
    SPREAD,
    Size,
    WorkerGroup,
    host_names,
    lay_out,
    least_size,
    named_hosts,
    node_counts,
)
from sisyphus.jobs.recoverable import RecoverableJob, own_context, thread_variables
from sisyphus.jobs.recovery import CheckpointPattern, Recovery
from sisyphus.runtime import CONTROLLER
from sisyphus.store.records import CheckpointLayout, Rqmt
from sisyphus.task import Task, bind, typed_rqmt

_UNHASHED = (
    *("placement", "ignore_worker_error", "recover", "nodes", "rqmt"),
    *("spare_nodes", "checkpoints", "done_file", "chain", "debug"),
)
_GROUP_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_TAKEN_NAMES = (CONTROLLER, "error")  # by other logs
_PATIENCE_S = 1  # workers may fail because the controller is exiting; equal for all, it keeps the order of failures


class _Placeholder(script_arguments.Placeholder):
    def __repr__(self) -> str:
        return f"GangJob.{self.name}"


class GangJob(RecoverableJob):
    """Finished when the controller exits with 0. docs/reference/gang-job.md has the details.

    The id depends on each group's name, command, count and `hashed_env`.
    """

    __module__ = "sisyphus.jobs"  # part of the id, wherever this file is

    PYTHON = _Placeholder("PYTHON")
    OUT_DIR = _Placeholder("OUT_DIR")
    LAST_CHECKPOINT = _Placeholder("LAST_CHECKPOINT")

    def __init__(
        self,
        controller: WorkerGroup,
        groups: Mapping[str, WorkerGroup],
        placement: str = PACK,
        ignore_worker_error: bool = False,
        recover: Recovery | None = None,
        *,
        nodes: int | None = None,
        rqmt: Mapping[str, Any] | None = None,
        spare_nodes: int = 0,
        checkpoints: CheckpointPattern | None = None,
        done_file: str | None = None,
        chain: int = 1,
        debug: bool = False,
    ) -> None:
        _with_controller(controller, groups)
        self.controller = controller
        self.groups = dict(groups)
        self.placement = placement
        self.ignore_worker_error = ignore_worker_error
        self.nodes = nodes
        self.rqmt = dict(rqmt or {})
        self._set_up_recovery(recover, checkpoints, done_file, spare_nodes, chain, debug)
        self._check()

    @classmethod
    def hash(cls, parsed_args: dict[str, Any]) -> str:
        if cls.__init__ is not GangJob.__init__:
            return super().hash(parsed_args)  # a subclass with parameters of its own is hashed by those
        groups = _with_controller(parsed_args["controller"], parsed_args["groups"])
        return super().hash({"groups": {name: group._hashed() for name, group in groups.items()}})

    def _sis_unhashed_names(self) -> Collection[str]:
        return _UNHASHED if type(self).__init__ is GangJob.__init__ else super()._sis_unhashed_names()

    def _sis_constructed_again(self, arguments: dict[str, Any]) -> None:
        if type(self).__init__ is not GangJob.__init__:
            return
        earlier = _with_controller(self._sis_kwargs["controller"], self._sis_kwargs["groups"])
        for name, group in _with_controller(arguments["controller"], arguments["groups"]).items():
            script_arguments.refuse_difference(self, earlier[name]._unhashed(), group._unhashed(), f" for {name!r}")

    @property
    def _all_groups(self) -> dict[str, WorkerGroup]:
        return _with_controller(self.controller, self.groups)

    def _check(self) -> None:
        if self.placement not in (SPREAD, PACK):
            raise BadValue(f'GangJob has no placement {self.placement!r}. Choose "{SPREAD}" or "{PACK}".')
        for key in self.rqmt.keys() & {"nodes", *Size._fields}:
            remedy = "Set nodes= instead" if key == "nodes" else f"Give {key}= to each WorkerGroup"
            raise BadValue(f'GangJob got rqmt["{key}"], which it works out itself. {remedy}.')
        if self.checkpoints is not None and any("{rank" in name for name in self.checkpoints.complete):
            raise BadValue("GangJob got checkpoints with {rank}, but its groups differ in size. Name each rank's file.")
        self.nodes = script_arguments.plain_number(self.nodes)
        counts, hosts = node_counts(self._all_groups), named_hosts(self._all_groups)
        if self.nodes is not None and (type(self.nodes) is not int or self.nodes not in counts):
            raise BadValue(
                f"GangJob got nodes={self.nodes!r}, but its {'nodelists' if hosts else 'processes'} allow "
                f"from {counts[0]} to {counts[-1]}. Give such a whole number, or leave it out."
            )
        if hosts and (self.spare_nodes or self.rqmt.get("nodelist") or self.rqmt.get("exclude")):
            raise BadValue(
                "GangJob got a group with a nodelist, which settles its hosts. "
                'Drop that, or do without spare_nodes, rqmt["nodelist"] and rqmt["exclude"].'
            )

    # In the manager

    def tasks(self) -> Iterator[Task]:
        self._check()  # its attributes may have been edited
        is_placed = invocation.in_worker()  # then any number will do, and the engine need not be asked
        nodes = self.nodes or (node_counts(self._all_groups)[0] if is_placed else self._fewest_nodes())
        yield self._task_on(nodes, lay_out(self._all_groups, nodes, self.placement).size)

    def _fewest_nodes(self) -> int:
        groups = self._all_groups
        counts = node_counts(groups)
        refusals = {}
        for nodes in counts:
            refusal = self._refusal(nodes, least_size(groups, nodes))
            refusals[nodes] = refusal or self._refusal(nodes, lay_out(groups, nodes, self.placement).size)
            if refusals[nodes] is None:
                return nodes
        tried = (f"With nodes={nodes}: {refusals[nodes]}" for nodes in sorted({counts[0], counts[-1]}))
        raise UserError("\n".join([f"{self._sis_origin}: the gang fits on no number of nodes.", *tried]))

    def _refusal(self, nodes: int, size: Size) -> str | None:
        task = self._task_on(nodes, size)
        bind(task, self)
        engine = route(process_engine(), typed_rqmt(task))[1]
        return why_refused(engine, task, {**engine.get_default_rqmt(task), **task.rqmt()})

    def _task_on(self, nodes: int, size: Size) -> Task:
        groups = self._all_groups.values()
        amounts = {key: int(amount) if amount % 1 == 0 else amount for key, amount in size._asdict().items()}
        rqmt: Rqmt = {**self.rqmt, **amounts, "nodes": nodes}
        needs = [key for key in ("begin", "deadline") if rqmt.get(key)]
        if hosts := named_hosts(self._all_groups):
            rqmt["nodelist"] = hosts[:nodes]
            needs.append("nodelist")
        elif excluded := {host for group in groups for host in group.exclude or ()}:
            rqmt["exclude"] = sorted(excluded.union(host_names(rqmt.get("exclude"), "exclude")))
            needs.append("exclude")
        if images := {os.fspath(group.image) for group in groups if group.image}:
            rqmt["images"] = sorted(images)
        return self._task(rqmt, needs)

    def _checkpoint_layout(self) -> CheckpointLayout:
        return CheckpointLayout() if self.checkpoints is None else self.checkpoints._layout(1)

    # On each node

    def run(self) -> None:
        from sisyphus.worker.processes import OPTIONAL, RANK, WORKER, ProcessSpec

        groups, resume_point = self._all_groups, self._resume_point()
        workers = node.own_workers(lay_out(groups, len(own_context().hosts), self.placement))
        specs = []
        for (name, number), variables in zip(workers, node.variables(groups, workers), strict=True):
            argv, env = self._command(groups[name], variables, resume_point)
            role = RANK if name == CONTROLLER else OPTIONAL if self.ignore_worker_error else WORKER
            title = name if name == CONTROLLER else f"{name}.{number}"
            specs.append(ProcessSpec(title, argv, env, os.getcwd(), role, patience_s=_PATIENCE_S))
        self._run_processes(specs)

    def _command(
        self, group: WorkerGroup, variables: dict[str, str], resume_point: str
    ) -> tuple[list[str], dict[str, str]]:
        image, own = group.image or self.rqmt.get("image"), {**(group.env or {}), **(group.hashed_env or {})}
        python = "python3" if image else sys.executable
        with script_arguments.placeholders(
            PYTHON=python, OUT_DIR=self.out_dir.get_path(), LAST_CHECKPOINT=resume_point
        ):
            argv = script_arguments.texts(group.command)
            env = {"PYTHONUNBUFFERED": "1"} | self._base_environment(variables | own, resume_point)
        env |= thread_variables(own, group.cpu)
        chosen = [*own_context().chosen_variables, *own]
        return containers.in_container(argv, env, image, group.gpu > 0, job=self, chosen=chosen)


def _with_controller(controller: Any, groups: Any) -> dict[str, WorkerGroup]:
    if not isinstance(controller, WorkerGroup) or controller.count != 1:
        raise BadValue("GangJob needs one controller. Write controller=WorkerGroup([...]), without a count.")
    if not isinstance(groups, Mapping) or not groups or not all(isinstance(g, WorkerGroup) for g in groups.values()):
        raise BadValue('GangJob needs its workers by name. Write groups={"actor": WorkerGroup([...], count=2)}.')
    for name in groups:
        if not isinstance(name, str) or not _GROUP_NAME.fullmatch(name) or name in _TAKEN_NAMES:
            raise BadValue(
                f"GangJob cannot call a group {name!r}, since logs are named after it. Start with a letter, "
                f"use up to 64 letters, digits, - and _, and avoid {' and '.join(map(repr, _TAKEN_NAMES))}."
            )
    return {CONTROLLER: controller, **groups}
