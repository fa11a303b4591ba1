"""`sis manager --trace`."""

import json
from typing import get_args

from support.manager_recipe import prepare, result

from sisyphus.attempts.policy import Status
from sisyphus.manager.events import Event, Need, trace_line
from sisyphus.manager.scheduler import Scheduler

CONFIG = """
first = output("first", tk.Path("input.txt"))
output("second", first.out)
output("bad", first.out)
output("held").hold()
output("starved", tk.Path("absent.txt"))
"""


def traced_event(line):
    """Restores what JSON does not have: tuples, and numbers as keys."""

    def hashable(key):
        return tuple(key) if isinstance(key, list) else str(key)

    fields = json.loads(line)["event"]
    if "key" in fields:
        fields["key"] = hashable(fields["key"])
    if "needs" in fields:
        fields["needs"] = [Need(hashable(key), *rest) for key, *rest in fields["needs"]]
    if "statuses" in fields:
        fields["statuses"] = {int(task_id): Status(*status) for task_id, status in fields["statuses"].items()}
    return {kind.__name__: kind for kind in get_args(Event)}[fields.pop("type")](**fields)


def test_a_trace_replays_to_the_same_actions(setup):
    prepare(setup, CONFIG)
    setup.write("input.txt")
    setup.write("fail-bad")
    setup.manager("--trace", "trace.jsonl", status=1)
    lines = (setup / "trace.jsonl").read_text().splitlines()

    scheduler = Scheduler()
    assert [trace_line(event, scheduler.handle(event)) for event in map(traced_event, lines)] == lines
    assert +scheduler.counts == {"finished": 2, "error": 1, "hold": 1, "waiting": 1}
    assert sum('"Submit"' in line for line in lines) == 3


def test_a_trace_that_cannot_be_opened_starts_nothing(setup):
    prepare(setup, 'output("one")')
    assert "--trace no/trace cannot be written: No such file" in setup.manager("--trace", "no/trace", status=1)
    assert not setup.runs()


def test_a_full_disk_ends_the_trace_but_not_the_run(setup):
    prepare(setup, 'output("one")')
    assert setup.manager("--trace", "/dev/full").count("The trace ends here") == 1
    assert result(setup, "one") == "one"


def test_a_trace_replaces_an_earlier_one_but_no_config(setup):
    prepare(setup, 'output("one")')
    config = (setup / "config.py").read_text()
    assert "--trace would overwrite config.py" in setup.sis("manager", "-r", "--trace", "config.py", status=1)
    assert (setup / "config.py").read_text() == config
    for _ in range(2):
        setup.manager("--trace", "trace.jsonl")
    assert (setup / "trace.jsonl").read_text().count('"type": "Started"') == 1
