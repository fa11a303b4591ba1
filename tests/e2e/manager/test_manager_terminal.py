"""The manager at a terminal: the live view, and the one question that `-r` still asks."""

import re
import signal
from collections import Counter

import pytest
from support.harness import SIS, wait_until
from support.manager_recipe import prepare, result

from sisyphus.ui.terminal.live import Activity, count_lines, rows

HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"

TRAIN = """
class Train(Step):
    def info(self):
        return "loss [bold]2.5\\x1b[2J"
    def run(self):
        runtime.report_progress(30, 120)
        super().run()
"""


def test_the_live_view_shows_counts_progress_and_elapsed_time(setup, terminal):
    config = """
    train = Train("train", gate="go", rqmt={"cpu": 2}).add_alias("my/training")
    output("after", train.out)
    tk.register_callback(lambda path: print("a callback speaks"), train.out)
    """
    prepare(setup, config, TRAIN)
    screen = terminal()
    wait_until(lambda: re.search(r"my/training  ━━─+   25%  0:\d\d:\d\d  step 30/120, loss \[bold\]2.5", screen.text))
    wait_until(lambda: "1 running  1 waiting" in screen.text)
    setup.write("go")
    assert screen.wait() == 0
    assert re.search(r"[\r\n]a callback speaks\r\n", screen.text)
    assert screen.text.rstrip().endswith("All output calculated")
    assert "\x1b[2J" not in screen.raw


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_manager_restores_the_cursor_and_leaves_its_task_running(setup, terminal, number):
    prepare(setup, 'output("a", gate="go")')
    screen = terminal()
    wait_until(lambda: "1 running" in screen.text and setup.runs())
    if number == signal.SIGINT:
        screen.type("\x03")
    else:
        screen.process.terminate()
    assert screen.wait() == 128 + number
    assert screen.raw.rindex(SHOW_CURSOR) > screen.raw.rindex(HIDE_CURSOR)
    assert "Traceback" not in screen.text
    setup.write("go")
    setup.manager()
    assert setup.runs() == ["a"]


def test_at_a_terminal_even_r_asks_whether_to_clear_failed_jobs(setup, terminal):
    prepare(setup, 'output("a")')
    setup.write("fail-a")
    setup.manager(status=1)
    (setup / "fail-a").unlink()
    screen = terminal()
    wait_until(lambda: "Clear jobs in error state? [y/N] " in screen.text)
    screen.type("y\n")
    assert screen.wait() == 0


@pytest.mark.parametrize(("script", "term"), [('"$0" manager -r', "dumb"), ('"$0" manager -r & wait $!', "xterm")])
def test_a_dumb_terminal_and_a_background_manager_get_plain_lines(setup, terminal, script, term):
    prepare(setup, 'output("a", gate="go")')
    screen = terminal(["bash", "-mc", script, SIS], term)
    wait_until(lambda: "running: Job<alias/a " in screen.text)
    setup.write("go")
    assert screen.wait() == 0
    assert HIDE_CURSOR not in screen.raw


def test_a_manager_that_ignores_the_hangup_works_on_without_its_terminal(setup, terminal):
    prepare(setup, 'output("c", output("b", output("a", gate="go").out, gate="on").out)')
    screen = terminal(["sh", "-c", 'trap "" HUP; exec "$0" manager -r', SIS])
    wait_until(lambda: "1 running" in screen.text)
    screen.close()
    setup.write("go")
    wait_until(lambda: "b" in setup.runs())
    setup.write("on")
    screen.process.wait(90)
    assert result(setup, "c") == "abc"


ACTIVITIES = [
    Activity("librispeech/conformer/ctc/baseline/seed-1", "train", "step 5/10, loss 2.5" * 4, True, 0.5, 0),
    Activity("日本語の実験" * 5, "", "", True, None, 360_000),
    Activity("Score.7qAJLE7qOUXm", "", "Priority", False),
]


def test_rows_and_counts_fit_a_terminal_of_any_width():
    counts = Counter(running=2, queue=1, waiting=1000, finished=10000, error=3)
    for width in range(20, 200):
        lines = [*rows(ACTIVITIES, width, now=400_000), *count_lines(counts, width)]
        assert max(line.cell_len for line in lines) <= width
        assert " ".join(line.plain for line in lines[3:]).split()[::2] == ["2", "1", "1000", "10000", "3"]


def test_a_narrow_terminal_keeps_both_ends_of_a_name_the_progress_and_the_time():
    first, _, queued = (row.plain for row in rows(ACTIVITIES, 44, now=65))
    assert first == "librispeech/co…e/seed-1 train   50%  0:01:05"
    assert queued.split() == ["Score.7qAJLE7qOUXm", "queued"]
