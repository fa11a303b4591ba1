"""Checks each engine against the machines behind it."""

import os
from collections.abc import Iterable, Iterator

import psutil

from sisyphus import _gpus
from sisyphus._doctor import grid_engine, hosts, ray, slurm
from sisyphus._doctor._findings import Finding, error, ok, warning
from sisyphus._errors import UserError
from sisyphus.engine import EngineBase, EngineSelector
from sisyphus.engines import HostsEngine, LocalEngine, RayEngine, SlurmEngine, SonOfGridEngine


def check(engine: EngineBase) -> Iterator[Finding]:
    if isinstance(engine, EngineSelector) and "short" not in engine.engines:
        yield error(
            "The EngineSelector has no engine 'short', which mini tasks need.", "Add a LocalEngine by that name."
        )
    for member in _members(engine):
        try:
            yield from _check_one(member)
        except UserError as problem:  # the other engines are still worth a look
            yield error(str(problem), "")


def _check_one(engine: EngineBase) -> Iterable[Finding]:
    match engine:
        case LocalEngine():
            return _check_local(engine)
        case SlurmEngine():
            return slurm.check(engine)
        case SonOfGridEngine():
            return grid_engine.check(engine)
        case HostsEngine():
            return hosts.check(engine)
        case RayEngine():
            return ray.check(engine)
    text = f"{type(engine).__name__} was built, but there is no check of what lies behind it."
    return [warning(text, "Try it with a real task: sis doctor --rendezvous")]


def leaves_this_machine(engine: EngineBase) -> bool:
    return not all(isinstance(member, LocalEngine) for member in _members(engine))


def _members(engine: EngineBase) -> list[EngineBase]:
    return list({id(member): member for member in engine._sis_members().values()}.values())


def _check_local(engine: LocalEngine) -> Iterator[Finding]:
    limits = engine._slots.limits
    there = {"cpu": os.cpu_count() or 1, "mem": psutil.virtual_memory().total / 1024**3, "gpu": _gpus.installed()}
    excess = [key for key, amount in there.items() if limits.get(key, 0) > amount]
    for key in excess:
        text = f"The local engine hands out {key}={limits[key]:g}, but this machine has {there[key]:.4g}."
        yield warning(text, "Lower it in settings.py, unless tasks are meant to share.")
    if not excess:
        yield ok(f"The local engine has {limits['cpu']:g} CPUs and {limits['gpu']:g} GPUs, and so has this machine.")
