"""One attempt at a time: who may run a task, and who may say how it ended."""

import os
import signal

import pytest
from support.harness import ALSO_IN_THE_SUPERVISOR, is_alive, wait_until

RECIPE = """
class Work(Job):
    def __init__(self, source=None):
        self.source = source
        self.out = self.output_path("out")

    def tasks(self):
        yield Task("run", resume="run")

    def run(self):
        note(f"{os.getppid()} {os.getpid()}")
        wait_for("go")
        assert not exists("fail")
        write(self.out, read(self.source) if self.source else os.getpid())
"""

# A worker that seems to be on another machine, so that only its heartbeat shows whether it lives.
REMOTE_WORKERS = """
import sys
HEARTBEAT_TIMEOUT = 3
WAIT_PERIOD_BETWEEN_CHECKS = 0.1
if "worker" in sys.argv and not os.path.exists("come_home"):
    os.uname = lambda real=os.uname(): os.uname_result((real[0], "far-away", *real[2:]))
"""
REMOTE_WORKERS += ALSO_IN_THE_SUPERVISOR


@pytest.fixture
def lab(setup):
    setup.recipe(RECIPE)
    setup.config('tk.register_output("out", Work().out)')
    return setup


def set_up_folder(lab, job="Work()"):
    lab.python(f"import sisyphus\nfrom lab import *\n{job}._sis_setup_directory()")
    return lab.job("Work")


def run_number(lab, number):
    """The pids of the worker and of the task's process."""
    wait_until(lambda: len(lab.runs()) >= number)
    return [int(pid) for pid in lab.runs()[number - 1].split()]


def markers(folder):
    return sorted(path.name for pattern in ("finished.run.*", "error.*") for path in folder.glob(pattern))


def test_of_several_workers_started_at_once_only_one_runs_the_task(lab):
    folder = set_up_folder(lab)
    workers = [lab.start("worker", folder, "run", 1) for _ in range(4)]
    wait_until(lambda: lab.runs() and sum(worker.process.poll() is not None for worker in workers) == 3)
    assert markers(folder) == []
    lab.write("go")
    outputs = [worker.wait() for worker in workers]
    assert sum("Not running run.1" in output for output in outputs) == 3
    assert (len(lab.runs()), markers(folder)) == (1, ["finished.run.1"])
    assert (folder / "log.run.1").read_text().count("====") == 1


def test_a_worker_repeats_neither_a_finished_task_nor_unasked_a_failed_one(lab):
    lab.write("go")
    lab.write("fail")
    lab.manager(status=1)
    folder = lab.job("Work")
    (lab / "fail").unlink()
    assert "--force_resume" in lab.sis("worker", folder, "run", 1)
    assert (len(lab.runs()), markers(folder)) == (1, ["error.run.1"])
    lab.sis("worker", folder, "run", 1, "--force_resume")
    assert "it is finished" in lab.sis("worker", folder, "run", 1, "--force_resume")
    assert (len(lab.runs()), markers(folder)) == (2, ["finished.run.1"])


@pytest.mark.parametrize(("marker", "status"), [("finished.run.1", 0), ("error.run.1", 1)])
def test_a_verdict_whose_marker_was_never_written_is_completed_without_a_rerun(lab, marker, status):
    lab.settings("""
        import sys
        if "worker" in sys.argv:
            from sisyphus.store.task_files import TaskFiles
            TaskFiles.write_marker = lambda *_: os._exit(9)
    """)
    folder = set_up_folder(lab)
    lab.write("go")
    if status:
        lab.write("fail")
    lab.sis("worker", folder, "run", 1, status=9)
    assert markers(folder) == []
    lab.manager(status=status)
    assert (len(lab.runs()), markers(folder)) == (1, [marker])


def test_a_frozen_worker_loses_its_lease_and_on_waking_kills_its_task(lab):
    lab.settings(REMOTE_WORKERS)
    folder = set_up_folder(lab)
    frozen = lab.start("worker", folder, "run", 1)
    _, first_task = run_number(lab, 1)
    os.kill(frozen.pid, signal.SIGSTOP)
    lab.write("come_home")

    manager = lab.start_manager()
    _, second_task = run_number(lab, 2)
    assert "its worker on far-away was killed or lost" in (folder / "log.run.1").read_text()
    os.kill(frozen.pid, signal.SIGCONT)
    frozen.wait()
    assert not is_alive(first_task)
    assert markers(folder) == []

    lab.write("go")
    manager.wait()
    assert (lab / "output/out").read_text() == str(second_task)


def test_a_worker_on_another_host_keeps_its_task_while_its_heart_beats(lab):
    lab.settings(REMOTE_WORKERS)
    folder = set_up_folder(lab)
    lab.start("worker", folder, "run", 1)
    run_number(lab, 1)
    manager = lab.start_manager()
    wait_until(lambda: "running" in manager.output)
    heartbeat, beats = folder / ".uphill/run.1/heartbeat.1", set()
    wait_until(heartbeat.exists)
    wait_until(lambda: beats.add(heartbeat.read_text()) or len(beats) > 9)  # six beats make one lease
    lab.write("go")
    manager.wait()
    assert len(lab.runs()) == 1


def test_a_frozen_worker_on_this_host_is_not_taken_for_dead(lab):
    lab.settings("HEARTBEAT_TIMEOUT = 0.1; WAIT_PERIOD_BETWEEN_CHECKS = 0.1; PRINT_STALE_STATE_OVERVIEW_PERIOD = 0.1")
    worker = lab.start("worker", set_up_folder(lab), "run", 1)
    run_number(lab, 1)
    os.kill(worker.pid, signal.SIGSTOP)
    manager = lab.start_manager()
    wait_until(lambda: manager.output.count("running(1)") > 3)
    os.kill(worker.pid, signal.SIGCONT)
    lab.write("go")
    manager.wait()
    assert len(lab.runs()) == 1


def test_a_worker_whose_job_folder_was_moved_away_kills_its_task(lab):
    lab.settings("HEARTBEAT_TIMEOUT = 0.6")
    folder = set_up_folder(lab)
    worker = lab.start("worker", folder, "run", 1)
    _, task = run_number(lab, 1)
    folder.rename(lab / "moved")
    worker.wait()
    assert not is_alive(task)
    assert not folder.exists()


def worker_with_late_input(lab, limit_s):
    """The input was there when the job was set up, but the worker's host does not see it yet."""
    lab.settings(f"WAIT_PERIOD_FOR_INPUTS_AVAILABLE = {limit_s}")
    lab.write("go")
    data = lab.write("data", "late")
    folder = set_up_folder(lab, "Work(tk.Path('data'))")
    data.rename(lab / "hidden")
    return folder, lab.start("worker", folder, "run", 1)


def test_a_task_starts_as_soon_as_its_late_input_appears(lab):
    folder, worker = worker_with_late_input(lab, 1000)
    wait_until(lambda: "data to appear" in worker.output)
    (lab / "hidden").rename(lab / "data")
    worker.wait()
    assert (folder / "output/out").read_text() == "late"


def test_an_input_that_never_appears_fails_the_task_with_its_path(lab):
    folder, worker = worker_with_late_input(lab, 0.2)
    assert f"The input {lab / 'data'} does not exist" in worker.wait()
    assert (lab.runs(), markers(folder)) == ([], ["error.run.1"])


def test_a_consumer_waits_until_an_output_has_the_size_that_its_producer_left(lab):
    lab.settings("WAIT_PERIOD_MTIME_OF_INPUTS = 1000")
    lab.write("go")
    lab.manager()
    out = lab.job("Work") / "output/out"
    whole = out.read_text()
    out.write_text(whole[:1])
    lab.config('tk.register_output("copy", Work(Work().out).out)')
    manager = lab.start_manager()
    wait_until(lambda: any("to be complete" in log.read_text() for log in lab.path.glob("work/lab/*/log.run.1")))
    with out.open("a") as file:
        file.write(whole[1:])
    manager.wait()
    assert (lab / "output/copy").read_text() == whole
