"""`sis manager --trace`."""

from support.manager_recipe import prepare, result

from sisyphus.manager.events import trace_line, traced_event
from sisyphus.manager.scheduler import Scheduler

CONFIG = """
first = output("first", tk.Path("input.txt"))
output("second", first.out)
output("bad", first.out)
output("held").hold()
output("starved", tk.Path("absent.txt"))
"""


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
