"""What the commands, the page and the manager's log say of a training's time and nodes."""

import os
import re
import signal

import pytest
from support.harness import wait_until
from support.inspect_lab import data, stdout
from support.training_lab import prepare, release, told, workers
from support.web_lab import Client

KILLED_ONCE = """
from sisyphus.training import launch
for step in range(STEP + 1, 9):
    time.sleep(0.05)
    if step % 4 == 0:
        with launch.saving():
            time.sleep(0.1)
            save(step)
    runtime.report_progress(step, 8)
    if (RUN, step) == (0, 7):
        runtime.report_progress(step, step)  # the last is always written
        os.kill(os.getpid(), signal.SIGKILL)
"""
WAITS = """
save(1)
meet()
wait_for("grow" if RUN == 1 else "end")
while RUN == 1 and not runtime.stop_requested():
    time.sleep(0.05)
"""
PARTS = ("training", "saving", "restarting", "repeated", "waiting", "start_and_end", "unknown")


def test_why_and_report_split_the_time_of_a_killed_training_also_after_clean_up(setup):
    prepare(setup, "recover=Recovery(after=0)", KILLED_ONCE)
    setup.manager()
    why = data(setup, "why", "out")
    (attempt,), seconds = why["attempts"], {name: hours * 3600 for name, hours in why["goodput"].items()}
    assert sum(seconds[name] for name in PARTS) == pytest.approx(attempt["ended"] - attempt["submitted"], abs=1e-3)
    assert seconds["saving"] >= 0.2 and seconds["training"] > 0.3 and seconds["repeated"] > 0.1
    assert seconds["restarting"] > 0 and seconds["unknown"] == 0
    setup.sis("shortcut", "clean_jobs")
    (task,) = data(setup, "report")["tasks"]
    assert (task["goodput"], task["lost_hours"]) == (why["goodput"], why["goodput"]["repeated"])
    for command in (["why", "out"], ["report"]):
        assert re.search(r"^ +repeated steps +\d+ s +\d+%$", stdout(setup, *command), re.MULTILINE)


def test_a_training_that_shrinks_and_grows_shows_its_sizes_everywhere(setup):
    setup.settings(
        "def engine():\n    from sisyphus.engines import LocalEngine\n    return LocalEngine(cpus=3, gpus=3)"
    )
    arguments = "args=[TrainingJob.accumulation(2)], nodes=3, min_nodes=2, rqmt={'gpu': 1}, recover=Recovery(after=0)"
    prepare(setup, arguments, WAITS)
    plan = stdout(setup, "plan")
    assert "sizes    2 nodes (accumulation 3), 3 nodes (accumulation 2)\n" in plan and "ask for 3 GPU-hours" in plan
    manager = setup.start_manager("--http", 0)
    client = Client(manager)
    os.kill([told(setup, f"0.{rank}") for rank in range(3)][1]["parent"], signal.SIGKILL)
    assert told(setup, "1.1")["WORLD_SIZE"] == "2"
    assert "2 of 3 nodes" in stdout(setup, "status")
    wait_until(lambda: "2 of 3 nodes" in client.text("/"))
    wait_until(lambda: len(workers(setup)) == 4)
    release(setup, "grow")
    told(setup, "2.2")
    assert "on 2 of 3 nodes" in client.page("/timeline")
    release(setup, "end")
    manager.wait()
    news = re.findall(r"(node lost|restarted|shrunk|grown|short of nodes): ", manager.output)
    assert news == ["node lost", "restarted", "shrunk", "grown"]
    (attempt,) = data(setup, "why", "out")["attempts"]
    assert [size["nodes"] for size in attempt["sizes"]] == [3, 2, 3]
    assert [restart["resizing"] for restart in attempt["restarts"]] == [False, True]
    assert 2 * attempt["hours"] < attempt["gpu_hours"] < 3 * attempt["hours"]
    assert re.findall(r"(\d) of 3 nodes", text := stdout(setup, "why", "out")) == ["3", "2", "3"]
    assert "restarts: 1," in text


def test_the_log_tells_of_a_start_below_the_full_size(setup):
    setup.settings("def engine():\n    from sisyphus.engines import LocalEngine\n    return LocalEngine(cpus=2)")
    prepare(setup, "nodes=3, min_nodes=2, recover=Recovery()", "")
    assert len(re.findall(r"short of nodes: .*: it has started on 2 of 3 nodes\.", setup.manager())) == 1


def test_the_log_tells_of_a_lost_spare_although_nothing_restarts(setup):
    prepare(setup, "nodes=2, spare_nodes=1", WAITS)
    manager = setup.start_manager()
    busy = {told(setup, f"0.{rank}")["parent"] for rank in (0, 1)}
    wait_until(lambda: len(workers(setup)) == 3)
    (spare,) = {entry["process"]["pid"] for entry in workers(setup).values()} - busy
    os.kill(spare, signal.SIGKILL)
    wait_until(lambda: "node lost" in manager.output)
    release(setup, "end")
    manager.wait()
    assert len(re.findall(r"node lost: .*, a spare\.", manager.output)) == manager.output.count("node lost") == 1
    assert "restarted" not in manager.output
