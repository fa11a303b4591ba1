"""Has each engine check the machines behind it."""

from collections.abc import Iterator

from sisyphus.backend.adapter import backends_of
from sisyphus.backend.values import Finding, error
from sisyphus.base.errors import UserError
from sisyphus.engine import EngineBase, EngineSelector


def check(engine: EngineBase) -> Iterator[Finding]:
    if isinstance(engine, EngineSelector) and "short" not in engine.engines:
        yield error(
            "The EngineSelector has no engine 'short', which mini tasks need.", "Add a LocalEngine by that name."
        )
    for backend in backends_of(engine):
        try:
            yield from backend.check()
        except UserError as problem:  # the other engines are still worth a look
            yield error(str(problem), "")


def leaves_this_machine(engine: EngineBase) -> bool:
    return any(backend.is_remote for backend in backends_of(engine))
