"""For doit, which reuses its worker processes. It hashes a configuration only when it runs the graph."""

from doit.tools import config_changed
from graphs import JOBS, file_of, write


def task_step():
    for name, (inputs, config) in JOBS.items():
        yield {
            "name": name,
            "actions": [(write, [name])],
            "file_dep": [file_of(other) for other in inputs],
            "targets": [file_of(name)],
            "uptodate": [config_changed(config)],
        }
