"""`sis doctor`."""

import os
from collections.abc import Callable, Iterable, Iterator

from sisyphus import global_settings as gs
from sisyphus.backend.values import Finding, error, ok
from sisyphus.base.errors import describe_exception
from sisyphus.base.notices import counted
from sisyphus.cli.command import Parser, add_configs
from sisyphus.cli.context import Context, with_context
from sisyphus.doctor import receivers, setup_checks, test_tasks
from sisyphus.engine import EngineBase, process_engine

_INDENT = " " * len("  warning  ")


def add_arguments(parser: Parser) -> None:
    parser.describe("sis doctor --rendezvous config.py", "Exits with 1 if it finds an error.")
    parser.add_argument("--rendezvous", action="store_true", help="also run a short task on two nodes")
    parser.add_argument("--partition", metavar="NAME", help="run that task in this partition; implies --rendezvous")
    parser.add_argument("--notify", action="store_true", help="also send a test to each URL in NOTIFY")
    add_configs(parser)


@with_context
def run(context: Context) -> int:
    """Each area is printed when it is done, because the last may wait in a queue."""
    found: list[dict[str, str]] = []
    for area, check in _checks(context):
        findings = list(_guarded(check))
        found += [{"area": area, **vars(finding)} for finding in findings]
        if findings and not context.options.json:
            context.print([area, *(line for finding in findings for line in _lines(finding))])
    errors, warnings = (sum(one["level"] == level for one in found) for level in ("error", "warning"))
    context.answer({"checks": found}, [f"{counted(errors, 'error')}, {counted(warnings, 'warning')}."])
    return int(errors > 0)


def _checks(context: Context) -> Iterator[tuple[str, Callable[[], Iterable[Finding]]]]:
    options = context.options
    yield "Settings", setup_checks.check_settings
    yield "Config", lambda: _config(context)  # before the rest, because it may change settings
    yield "Notifications", lambda: receivers.check_receivers(send=options.notify)
    yield "Engine", lambda: setup_checks.check_engines(process_engine())
    engine = _engine_if_any()
    yield "Filesystem", lambda: setup_checks.check_filesystem(engine)
    yield "Environment", lambda: setup_checks.check_environment(engine)
    if engine is not None:
        yield "Signals", lambda: test_tasks.check_wrapper(engine)
    if engine is not None and (options.rendezvous or options.partition):
        yield "Rendezvous", lambda: test_tasks.check_rendezvous(engine, options.partition)


def _engine_if_any() -> EngineBase | None:
    try:
        return process_engine()
    except Exception:  # its own check has said why
        return None


def _config(context: Context) -> Iterator[Finding]:
    has_default = os.path.isfile(gs.CONFIG_FILE_DEFAULT)
    if (has_default or context.configs) and _engine_if_any() is not None:
        overview = context.overview
        yield ok(f"It loads, with {counted(len(overview.jobs), 'job')} for {counted(len(overview.targets), 'target')}.")


def _guarded(check: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    """One broken part must not hide what is wrong with the others."""
    try:
        yield from check()
    except Exception as failure:
        yield error(describe_exception(failure), "")


def _lines(finding: Finding) -> Iterator[str]:
    first, *rest = [*finding.text.splitlines(), *finding.remedy.splitlines()]
    yield f"  {finding.level:7}  {first}"
    yield from (_INDENT + line for line in rest)
