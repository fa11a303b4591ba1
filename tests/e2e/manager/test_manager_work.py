"""Counts what the manager and its workers ask of the filesystem, which is what decides their speed on NFS."""

import logging
import re
import shutil
import sys
import threading
import time
from typing import NamedTuple

import pytest
from support.harness import ROOT, SIS, wait_until
from support.manager_recipe import folder, prepare

from sisyphus.base import notices
from sisyphus.base.filesystem import overlapped

needs_cc = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")

LAYERS = """
last = [Step(f"0-{n}").add_alias(f"0-{n}") for n in range(WIDTH)]
last = [output(f"1-{n}", job.out) for n, job in enumerate(last)]
if "NEW" in os.environ:
    output("new", last[0].out)
"""


class Call(NamedTuple):
    time: float
    pid: str
    function: str
    path: str


def traced(setup, delay_ms=0):
    """The log of calls, and the command that writes it."""
    log = setup.path.parent / f"calls.{time.monotonic_ns()}"
    script = ROOT / "benchmarks" / "slow_filesystem.py"
    return log, [sys.executable, str(script), "--delay", str(delay_ms), "--log", str(log), SIS]


def calls_in(log):
    lines = (line.split(" ", 3) for line in log.read_text().splitlines())
    return [Call(float(at), pid, function, path.removeprefix("./")) for at, pid, function, path in lines]


def managers(calls):
    return [call for call in calls if call.pid == calls[0].pid]


def calls_of_a_run(setup, delay_ms=0, **options):
    log, command = traced(setup, delay_ms)
    setup.manager(command=command, **options)
    return calls_in(log)


@needs_cc
def test_a_restart_overlaps_its_calls_and_spares_what_is_behind_a_finished_job(setup):
    cleaning = "JOB_AUTO_CLEANUP, WAIT_PERIOD_JOB_CLEANUP, JOB_CLEANER_INTERVAL = True, 0, 0"
    prepare(setup, LAYERS.replace("WIDTH", "20"), settings=cleaning)
    index = setup / "work/.uphill/cleaned.json"
    wait_until(lambda: setup.manager() and index.exists() and index.read_text().count("Step.") == 40)
    behind, needed = ({folder(setup, f"{layer}-{n}").name for n in range(20)} for layer in (0, 1))

    delay_s = 0.02
    calls = managers(calls_of_a_run(setup, 1000 * delay_s, env={"NEW": "1"}))
    assert not [call for call in calls if any(name in call.path for name in behind)]
    written = [call.path for call in calls if call.function == "symlink" and not call.path.startswith("work/")]
    assert len(written) == 2  # the new job's alias and output
    submitted = next(index for index, call in enumerate(calls) if call.path.endswith("intent.1"))
    assert not [call for call in calls[:submitted] if call.path.startswith(("alias", "output", "work/.uphill/clean"))]
    looks = sorted(call.time for call in calls[:submitted] if call.path.rpartition("/")[2] in needed)
    links = sorted(call.time for call in calls if call.function == "readlink" and call.path.startswith("alias/"))
    for times in (looks, links):
        assert any(later - earlier < delay_s for earlier, later in zip(times, times[2:], strict=False))

    shutil.rmtree(folder(setup, "1-3"))  # the index must not keep a job that ran again from being cleaned
    wait_until(lambda: setup.manager() and (folder(setup, "1-3") / "finished.tar.gz").exists())


@needs_cc
def test_a_job_costs_the_same_few_calls_however_many_wait(setup):
    chain = (
        'job = Step("first")\nfor n in range(int(os.environ["N"])): job = Step(f"{os.environ[\'N\']}-{n}", [job.out])\n'
    )
    prepare(setup, chain + 'tk.register_output("last", job.out)', settings="WARNING_STALE_JOBS = False")
    calls = [call for call in calls_of_a_run(setup, env={"N": "30"}) if call.path.startswith("work/lab/")]
    own = len(managers(calls))
    assert own / 31 < 60
    assert (len(calls) - own) / 31 < 65


@needs_cc
def test_an_idle_manager_leaves_waiting_jobs_alone(setup):
    config = (
        'first = Step("first", gate="go")\nfor n in range(200): tk.register_output(str(n), Step(n, [first.out]).out)'
    )
    ticks = "WAIT_PERIOD_BETWEEN_CHECKS = PRINT_STALE_STATE_OVERVIEW_PERIOD = 0.05\nWARNING_STALE_JOBS = False"
    prepare(setup, config, settings=ticks)
    log, command = traced(setup)
    manager = setup.start_manager(command=command)
    wait_until(setup.runs)
    before, rounds = len(managers(calls_in(log))), manager.output.count("waiting(200)")
    wait_until(lambda: manager.output.count("waiting(200)") >= rounds + 2)
    running = setup.job("Step").name
    assert not [one for one in managers(calls_in(log))[before:] if "Step." in one.path and running not in one.path]


def test_reads_overlap_only_if_they_wait_and_a_failed_one_is_left_to_the_caller():
    def slow():
        time.sleep(0.002)
        return threading.get_ident()

    def failing():
        raise OSError

    *threads, failed, missing = overlapped([*[slow] * 200, failing, None])
    assert len(set(threads)) > 1
    assert None not in threads
    assert (failed, missing) == (None, None)


def test_a_long_step_tells_how_far_it_has_come_but_never_repeats_itself(monkeypatch, caplog):
    monkeypatch.setattr(notices, "_FIRST_AFTER_S", 0.001)
    monkeypatch.setattr(notices, "_LONGEST_PAUSE_S", 0.001)
    texts = ["1 job", "1 job", "2 jobs", "2 jobs"]
    with caplog.at_level(logging.INFO), notices.watched(lambda: texts.pop(0) if texts else "2 jobs"):
        wait_until(lambda: not texts)
    assert [message.partition(" after ")[0] for message in caplog.messages] == ["1 job", "2 jobs"]


def test_the_making_of_links_shows_progress(setup):
    prepare(setup, 'sys.modules["sisyphus.base.notices"]._FIRST_AFTER_S = 0\noutput("a")')
    assert "Updating aliases and outputs: 1 done after" in setup.manager()


def test_a_slow_config_shows_progress_and_the_profile_names_its_line(setup):
    prepare(setup, 'output("a")\nwait_for("go")')
    manager = setup.start_manager("--profile")
    wait_until(lambda: "Loading the config: 1 job and " in manager.output)
    setup.write("go")
    profile = manager.wait().partition("Start-up took")[2]
    assert float(re.search(r"([\d.]+) s +\d+%  your configs and recipes", profile)[1]) > 0.5
    assert re.search(r"that they call:\n +[\d.]+ s +recipe/lab.py:\d+", profile)
    assert setup.runs() == ["a"]
