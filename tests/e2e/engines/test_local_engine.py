"""The local engine's slots, and tasks that outlive whatever started them."""

import psutil
import pytest
from support.harness import wait_until
from support.worker_lab import lab_fixture, markers, pids, release, several

__all__ = ["lab_fixture"]

HOLD = """
def body(job):
    note(f"start {job.name} gpus={os.environ['CUDA_VISIBLE_DEVICES']}")
    write(f"{gs.BASE_DIR}/pid.{job.name}", f"{os.getppid()} {os.getpid()}")
    write(f"{gs.BASE_DIR}/started.{job.name}")
    wait_for(f"go.{job.name}")
    note(f"end {job.name}")
"""


def most_at_once(runs):
    running = peak = 0
    for line in runs:
        running += 1 if line.startswith("start") else -1
        peak = max(peak, running)
    return peak


def started(lab):
    return [line.split()[1] for line in lab.runs() if line.startswith("start")]


def all_submitted(lab, count):
    return len(list(lab.path.glob("work/lab/*/submit_log.run"))) == count


# Slots


@pytest.mark.parametrize(
    ("engine", "rqmt"),
    [("cpus=5", {"cpu": 2}), ("cpus=8, mem='5G'", {"mem": "2048M"}), ("cpus=8, licences=2", {"licences": 1})],
    ids=["cpu", "mem", "own limit"],
)
def test_only_as_many_tasks_run_as_fit(lab, engine, rqmt):
    lab.prepare(HOLD, several(a=rqmt, b=rqmt, c=rqmt), engine)
    manager = lab.start_manager()
    wait_until(lambda: len(started(lab)) >= 2 and all_submitted(lab, 3))
    release(lab, started(lab)[0])
    wait_until(lambda: len(started(lab)) == 3)
    release(lab, *"abc")
    manager.wait()
    assert most_at_once(lab.runs()) == 2


def test_each_task_sees_only_its_own_gpus(lab):
    lab.prepare(HOLD, several(a={"gpu": 2}, b={"gpu": 1}, c={}), "cpus=3, gpus=3")
    manager = lab.start_manager(env={"CUDA_VISIBLE_DEVICES": "4,6,7"})
    wait_until(lambda: len(started(lab)) == 3)
    seen = {line.split()[1]: line.partition("=")[2] for line in lab.runs()}
    release(lab, *"abc")
    manager.wait()
    assert (len(seen["a"].split(",")), seen["c"]) == (2, "")
    assert sorted(f"{seen['a']},{seen['b']}".split(",")) == ["4", "6", "7"]


def test_a_task_that_can_never_fit_is_refused_with_both_figures(lab):
    config = several(a={"cpu": 3}, b={"mem": 64}, c={"gpu": 1}, d={"cpu": 1, "nodes": 4}, e={})
    lab.prepare("def body(job): note(job.name)", config, "cpus=2, mem=16")
    output = lab.manager(status=1)
    assert "needs cpu=3, but the local engine has cpu=2" in output
    assert "needs mem=64, but the local engine has mem=16" in output
    assert "needs gpu=1, but the local engine has gpu=0" in output
    assert "needs cpu=4 (1 on each of 4 nodes), but the local engine has cpu=2" in output
    assert lab.runs() == ["e"]


# Outliving the manager and the fork server


def test_a_task_outlives_its_manager_and_is_adopted_with_its_slots(lab):
    lab.prepare(HOLD, several(b={"gpu": 1}), "cpus=2, gpus=2")
    first = lab.start_manager()
    pids(lab, "b")
    first.kill()

    lab.config(several(a={"gpu": 1}, b={"gpu": 1}, c={"gpu": 1}))
    second = lab.start_manager()
    wait_until(lambda: len(started(lab)) >= 2 and all_submitted(lab, 3))
    release(lab, "a", "c")
    wait_until(lambda: {"end a", "end c"} <= set(lab.runs()))
    release(lab, "b")
    second.wait()
    starts = sorted(line for line in lab.runs() if line.startswith("start"))
    assert starts == ["start a gpus=1", "start b gpus=0", "start c gpus=1"]
    assert most_at_once(lab.runs()) == 2


def test_a_task_finishes_with_no_manager_and_is_not_run_again(lab):
    lab.prepare(HOLD)
    first = lab.start_manager()
    pids(lab)
    first.kill()
    release(lab, "a")
    wait_until(lambda: not lab.processes())
    assert markers(lab) == ["finished.run.1"]
    lab.manager()
    assert started(lab) == ["a"]


def test_hundreds_of_workers_start_at_once_without_a_deadlock(setup):
    code = """
        import os, select
        from sisyphus.engines.local.launcher import Launcher, WorkerCommand
        launcher = Launcher()
        for key in range(500):
            launcher.start({key: WorkerCommand(["true"], {"PADDING": "x" * 4000}, os.devnull)})
        statuses = {}
        while len(statuses) < 500:
            select.select(launcher.sources(), [], [], 0.1)
            statuses.update(launcher.ended())
        launcher.close()
        print(set(statuses.values()))
    """
    assert setup.python(code) == "{0}\n"


def test_a_killed_fork_server_costs_no_task(lab):
    lab.prepare(HOLD, several(a={}, b={}), "cpus=1")
    manager = lab.start_manager()
    wait_until(lambda: started(lab))
    (server,) = [child for child in psutil.Process(manager.pid).children() if "--fork-server" in child.cmdline()]
    server.kill()
    release(lab, "a", "b")
    manager.wait()
    assert (sorted(started(lab)), most_at_once(lab.runs())) == (["a", "b"], 1)
