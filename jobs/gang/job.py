"""A controller and groups of workers in one allocation: what it asks for, and what each node gives its workers."""

from __future__ import annotations

import os
import re
import socket
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from sisyphus import global_settings as gs
from sisyphus import runtime
from sisyphus.backend import containers, interpreters
from sisyphus.backend.requirements import why_refused
from sisyphus.base import invocation, units, visible_gpus
from sisyphus.base.errors import BadValue, UserError
from sisyphus.engine import process_engine, route
from sisyphus.jobs import script_arguments
from sisyphus.jobs.gang.placement import (
    PACK,
    SPREAD,
    Groups,
    Layout,
    Size,
    Worker,
    WorkerGroup,
    host_names,
    lay_out,
    least_size,
    named_hosts,
    node_counts,
)
from sisyphus.jobs.recovery import CheckpointPattern, RecoverableJob, Recovery, awaited, own_context, thread_variables
from sisyphus.jobs.selection.checkpointed import CheckpointTraits
from sisyphus.model.environment import warn_of_secrets
from sisyphus.model.traits import PlannedGroup, traits_of
from sisyphus.provenance import imports
from sisyphus.rendezvous import addresses
from sisyphus.runtime import CONTROLLER
from sisyphus.store.gang_files import GenerationFiles
from sisyphus.store.records import Rqmt
from sisyphus.task import Task, bind, typed_rqmt

_UNHASHED = (
    *("placement", "ignore_worker_error", "recover", "nodes", "rqmt"),
    *("spare_nodes", "checkpoints", "done_file", "chain", "debug"),
)
_GROUP_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_PYTHON = re.compile(r"python[\d.]*")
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
        for group in _with_controller(controller, groups).values():
            warn_of_secrets({**(group.env or {}), **(group.hashed_env or {})}, "WorkerGroup")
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
        return super().hash({"groups": {name: _hashed(group) for name, group in groups.items()}})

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

    # On each node

    def run(self) -> None:
        from sisyphus.worker.processes import OPTIONAL, RANK, WORKER, ProcessSpec

        groups, resume_point = self._all_groups, self._resume_point()
        workers = _own_workers(lay_out(groups, len(own_context().hosts), self.placement))
        specs = []
        for (name, number), variables in zip(workers, _worker_variables(groups, workers), strict=True):
            argv, env = self._command(groups[name], variables, resume_point)
            role = RANK if name == CONTROLLER else OPTIONAL if self.ignore_worker_error else WORKER
            title = name if name == CONTROLLER else f"{name}.{number}"
            is_python = argv[0] == sys.executable or _PYTHON.fullmatch(os.path.basename(argv[0])) is not None
            specs.append(ProcessSpec(title, argv, env, os.getcwd(), role, patience_s=_PATIENCE_S, is_python=is_python))
        self._run_processes(specs)

    def _command(
        self, group: WorkerGroup, variables: dict[str, str], resume_point: str
    ) -> tuple[list[str], dict[str, str]]:
        image, own = group.image or self.rqmt.get("image"), {**(group.env or {}), **(group.hashed_env or {})}
        python = own_context().python or ("python3" if image else sys.executable)
        with script_arguments.placeholders(
            PYTHON=python, OUT_DIR=self.out_dir.get_path(), LAST_CHECKPOINT=resume_point
        ):
            argv = script_arguments.texts(group.command)
            env = {"PYTHONUNBUFFERED": "1"} | self._base_environment(variables | own, resume_point)
        env |= thread_variables(own, group.cpu)
        chosen = [*own_context().chosen_variables, *own]
        argv, env = imports.watched(argv, env, bool(image))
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


def _hashed(group: WorkerGroup) -> dict[str, Any]:
    command = [word for word in group.command if not isinstance(word, script_arguments.Unhashed)]
    return {"command": command, "count": group.count} | ({"hashed_env": group.hashed_env} if group.hashed_env else {})


def _unhashed(group: WorkerGroup) -> dict[str, Any]:
    """What may change the result all the same."""
    return {"env": group.env, "Unhashed arguments": script_arguments.unhashed_parts(group.command)}


def _own_workers(layout: Layout) -> list[Worker]:
    rank = own_context().node_rank
    share = layout.shares[_place_among(layout.hosts) if layout.hosts else rank]
    return [Worker(CONTROLLER, 0), *share] if rank == 0 else share


def _place_among(hosts: Sequence[str]) -> int:
    context = own_context()
    name, host = context.node_names[context.node_rank], context.hosts[context.node_rank]
    for own in (name, host, host.partition(".")[0], *(one.partition("/")[0] for one in addresses.own_addresses())):
        if own in hosts:
            return hosts.index(own)
    raise UserError(f"The gang runs on {name}, but its nodelists have {', '.join(hosts)}. Use the engine's names.")


def _worker_variables(groups: Groups, workers: Sequence[Worker]) -> list[dict[str, str]]:
    """For each worker. It sees only its own GPUs, so to torch it is a node with one rank."""
    address = addresses.own_address_towards(own_context().master_addr)  # on the network over which the nodes have met
    masters = _masters(workers, address)
    interfaces = {name: value for name, value in runtime.rendezvous().env.items() if name.endswith("_SOCKET_IFNAME")}
    gpus = iter(_own_gpus(sum(groups[worker.group].gpu for worker in workers)))
    return [
        {
            **interfaces,
            **masters[name],
            **dict.fromkeys(("UPHILL_GROUP_INDEX", "RANK", "GROUP_RANK", "NODE_RANK"), str(number)),
            **dict.fromkeys(("UPHILL_GROUP_SIZE", "WORLD_SIZE", "GROUP_WORLD_SIZE"), str(groups[name].count)),
            "UPHILL_GROUP": name,
            "UPHILL_ADDRESS": address,
            "LOCAL_RANK": "0",
            "LOCAL_WORLD_SIZE": "1",
            **visible_gpus.showing([next(gpus) for _ in range(groups[name].gpu)], os.environ),
        }
        for name, number in workers
    ]


def _masters(workers: Sequence[Worker], address: str) -> dict[str, Any]:
    """By group. The node of its first worker chooses for all."""
    shared = GenerationFiles(own_context().board)
    try:
        allowed = units.port_range(gs.MASTER_PORT_RANGE)
        holders = {name: addresses.reserve_port(allowed) for name, number in workers if number == 0}
    except addresses.NoFreePort as error:
        raise UserError(f"Each group needs a port, but {error}.") from None
    for name, holder in holders.items():
        shared.set(f"uphill: master of {name}", {"MASTER_ADDR": address, "MASTER_PORT": str(holder.getsockname()[1])})
    _keep_open(list(holders.values()))
    return {name: awaited(shared, f"uphill: master of {name}") for name in {worker.group for worker in workers}}


def _keep_open(holders: Sequence[socket.socket]) -> None:
    """In a process that the supervisor ends with the workers. Without a controller to wait for, this one ends now."""
    if holders:
        command = [sys.executable, "-I", "-S", "-c", "import signal; signal.pause()  # holds a gang's ports"]
        subprocess.Popen(command, pass_fds=[holder.fileno() for holder in holders], stdin=subprocess.DEVNULL)
    for holder in holders:
        holder.close()


def _own_gpus(needed: int) -> list[str]:
    gpus = visible_gpus.visible(os.environ)
    if gpus is None:
        return [str(index) for index in range(needed)]
    if len(gpus) < needed:
        share = " and ".join(f"{name}={value!r}" for name, value in visible_gpus.share(os.environ).items())
        raise UserError(
            f"The workers on {runtime.cur_node_id()} need {needed} GPUs, but it has {share}. "
            "See that neither settings.py nor the job changes that variable, or lowers the task's requirements."
        )
    return gpus


class _Traits(CheckpointTraits):
    job: GangJob

    def unhashed_names(self) -> Collection[str]:
        return _UNHASHED if type(self.job).__init__ is GangJob.__init__ else super().unhashed_names()

    def constructed_again(self, arguments: dict[str, Any]) -> None:
        if type(self.job).__init__ is not GangJob.__init__:
            return
        earlier = _with_controller(self.job._sis_kwargs["controller"], self.job._sis_kwargs["groups"])
        for name, group in _with_controller(arguments["controller"], arguments["groups"]).items():
            script_arguments.refuse_difference(self.job, _unhashed(earlier[name]), _unhashed(group), f" for {name!r}")

    def groups(self) -> list[PlannedGroup]:
        return [self._planned(name, group) for name, group in self.job._all_groups.items()]

    def _planned(self, name: str, group: WorkerGroup) -> PlannedGroup:
        image = group.image or self.job.rqmt.get("image")
        python = interpreters.named_in(self.job.rqmt) or ("python3" if image else sys.executable)
        known = {"PYTHON": python, "OUT_DIR": self.job.out_dir.get_path()}
        variables = {**(group.env or {}), **(group.hashed_env or {})}
        env = {variable: script_arguments.foreseen(known, value) for variable, value in variables.items()}
        command = [script_arguments.foreseen(known, word) for word in script_arguments.flattened(group.command)]
        amounts = group.cpu, group.gpu, float(group.mem)
        return PlannedGroup(name, group.count, *amounts, os.fspath(image) if image else None, env, command)


traits_of.register(GangJob, _Traits)
