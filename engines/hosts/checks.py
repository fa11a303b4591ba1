"""Asks each host of a HostsEngine, through its runner, whether it sees the setup and this Python."""

import functools
import sys
import time
from collections import defaultdict
from collections.abc import Iterator

from sisyphus import global_settings as gs
from sisyphus.doctor.findings import Finding, error, ok, warning
from sisyphus.engines import HostsEngine
from sisyphus.engines.hosts.runners import Connections, Failure

_POLL_S = 0.05


def check(engine: HostsEngine) -> Iterator[Finding]:
    engine._runner.check()
    hosts, connections = engine._pool.hosts, Connections(engine._runner)
    answers: dict[str, Failure | None] = {}
    probe = [sys.executable, "-I", "-c", "import os, sys; os.listdir(sys.argv[1])", gs.BASE_DIR]
    for host in hosts:
        connections.run(host, probe, lambda: True, functools.partial(answers.__setitem__, host.name))
    while len(answers) < len(hosts):
        connections.advance()
        time.sleep(_POLL_S)
    by_answer = defaultdict(list)
    for host in hosts:
        by_answer[answers[host.name]].append(host.name)
    for failure, names in by_answer.items():
        if failure is None:
            yield ok(f"The setup and this Python are seen on {', '.join(names)}.")
        elif failure.was_reached:
            text = f"No worker can start on {', '.join(names)}: {failure.message}"
            yield error(text, f"Each host needs {gs.BASE_DIR} and {sys.executable} under these paths.")
        else:
            report = warning if None in by_answer else error
            text = f"{', '.join(names)} cannot be reached: {failure.message}"
            yield report(text, "Check the name, and that ssh needs no password.")
