"""GangJob and runtime.names on the local engine."""

import os
import signal

import pytest
from e2e.test_docs import DOCS, follow
from support.gang_lab import GangContract, log, prepare
from support.harness import is_alive, wait_until
from support.training_lab import release, told

from sisyphus import runtime

WITH_GPUS = """
def engine():
    from sisyphus.engines import LocalEngine
    return LocalEngine(cpus=2, gpus=4)
"""


class TestLocalEngine(GangContract):
    hosts = 1

    @pytest.fixture
    def site(self, setup):
        setup.settings(WITH_GPUS)
        return setup


def test_the_example_in_the_manual_runs_as_shown(setup):
    assert follow(DOCS / "training/worker-groups.md", setup) > 0


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_failed_worker_stops_the_gang_and_is_blamed_although_the_controller_fails_too(setup, nodes):
    script = """
    meet("a0", "a1")
    if ME == "a1":
        wait_for("0.controller0")
        wait_for("0.a0")
        raise ValueError("no reward")
    if GROUP == "controller":
        wait_for("its turn")
        raise EOFError
    forever()
    """
    prepare(setup, f"group(), {{'a': group(2)}}, 'empty_first', nodes={nodes}", script)
    manager = setup.start_manager()
    wait_until(lambda: not os.path.exists(f"/proc/{told(setup, '0.a1')['pid']}"))
    release(setup, "its turn")
    assert "ValueError: no reward" in manager.wait(status=1)
    assert "(see log.run.1.a.1)" in log(setup)
    assert not is_alive(told(setup, "0.a0")["pid"])


def test_a_failed_controller_fails_the_job_even_if_errors_of_workers_are_ignored(setup):
    script = """
    meet("a0", "a1")
    if ME == "a1":
        sys.exit(3)
    if GROUP == "controller":
        wait_for("its turn")
        sys.exit(4)
    forever()
    """
    prepare(setup, "group(), {'a': group(2)}, 'empty_first', ignore_worker_error=True, nodes=2", script)
    manager = setup.start_manager()
    told(setup, "0.controller0")
    wait_until(lambda: "Ignored: a.1 on node 1" in log(setup))
    release(setup, "its turn")
    manager.wait(status=1)
    assert "exited with status 4 (see log.run.1.controller)" in log(setup)


def test_workers_may_fail_once_the_controller_has_exited_however_long_the_task_goes_on(setup):
    setup.recipe("""
        from sisyphus.jobs import GangJob, WorkerGroup

        class Slow(GangJob):
            def run(self):
                super().run()
                if runtime.node_rank() == 0:
                    note("the controller is done")
                    while runtime.names.get("last") is None:
                        time.sleep(0.05)
                    time.sleep(2)  # beyond the patience for any failure
    """)
    worker = 'until [ -e $0/runs.log ]; do sleep 0.05; done; $1 -c "$2"; exit 1'
    setup.config(f"""
        say = "from sisyphus import runtime; runtime.names.set('last', 1)"
        workers = WorkerGroup(["sh", "-c", {worker!r}, gs.BASE_DIR, GangJob.PYTHON, say], 2, cpu=0.2)
        job = Slow(WorkerGroup(["true"], cpu=0.2), {{"a": workers}}, "empty_first", nodes=2)
        tk.register_output("out", job.out_dir)
    """)
    setup.manager()
    assert (setup.job("Slow") / "finished").exists()


def test_a_restart_begins_without_names_and_only_the_controller_feeds_the_watchdog(setup):
    script = """
    tell(f"{RUN}.{ME}", found=runtime.names.get(ME, "nothing"))
    runtime.names.set(ME, RUN)
    if GROUP == "controller":
        runtime.names.wait("a0")
        runtime.report_progress(7)
        RUN or forever()
    else:
        for step in range(100, 10**6):
            runtime.report_progress(step)
            time.sleep(0.05)
    """
    prepare(setup, "group(), {'a': group()}, recover=Recovery(after=0, hang_timeout=2)", script)
    setup.manager()
    assert "it hung: it stayed at step 7" in log(setup)
    assert [told(setup, f"1.{name}")["found"] for name in ("controller0", "a0")] == ["nothing", "nothing"]
    assert len(setup.submissions("GangJob")) == 1


def test_a_gang_that_stops_after_a_warning_is_not_finished_by_the_done_of_a_worker(setup):
    script = """
    from sisyphus import training
    if GROUP == "a":
        training.done()
    tell(f"{RUN}.{ME}")
    wait_for(f"{RUN}.a0")
    while RUN == 0 and not runtime.stop_requested():
        time.sleep(0.02)
    """
    prepare(setup, "group(), {'a': group()}, recover=Recovery(after=0)", script)
    manager = setup.start_manager()
    told(setup, "0.a0")
    os.kill(told(setup, "0.controller0")["parent"], signal.SIGURG)
    manager.wait()
    assert "it stopped after the warning of its time limit" in log(setup)
    assert told(setup, "1.controller0")["UPHILL_RESTART_COUNT"] == "1"


def test_a_groups_port_lies_in_the_range_and_stays_reserved_on_a_node_without_the_controller(setup):
    script = """
    if GROUP == "b":
        wait_for("its turn")
        try:
            socket.socket().bind(("", int(os.environ["MASTER_PORT"])))
        except OSError:
            tell("reserved")
    meet("b0")
    """
    setup.settings("MASTER_PORT_RANGE = (23100, 23199)")
    prepare(setup, "group(), {'a': group(), 'b': group()}, 'empty_first', nodes=2", script)
    manager = setup.start_manager()
    told(setup, "0.controller0")
    wait_until(lambda: any('"succeeded_in": 0' in entry.read_text() for entry in setup.path.glob("work/**/node.*")))
    release(setup, "its turn")
    manager.wait()
    assert told(setup, "0.b0")["node"] == 1
    assert int(told(setup, "reserved")["MASTER_PORT"]) in range(23100, 23200)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{'a': group(3, cpu=1)}", "With nodes=1: it needs cpu=3.2, but the local engine has cpu=2"),
        ("{'a': group(nodelist='n1')}", "LocalEngine cannot keep a task to named hosts"),
        ("{'a': group()}, rqmt={'begin': 'now+1hour'}", "LocalEngine cannot hold a task back"),
        ("{'a': group(image='missing.sif')}", "missing.sif does not exist"),
    ],
)
def test_what_the_engine_cannot_meet_is_refused_before_submission(setup, arguments, message):
    prepare(setup, f"group(), {arguments}", "")
    output = setup.manager(status=1)
    assert message in output and "Traceback" not in output
    assert list(setup.path.glob("work/**/submit_log.*")) == []


@pytest.mark.parametrize("has_folder", [False, True])
def test_names_work_outside_a_task(setup, monkeypatch, has_folder):
    if has_folder:
        monkeypatch.setenv("UPHILL_NAMES_DIR", str(setup / "names"))
        setup.python("from sisyphus import runtime; runtime.names.set('../from afar', 1)")
        assert runtime.names.wait("../from afar") == 1
    for value in (None, ("host", 1)):
        runtime.names.set("a", value)
        assert runtime.names.wait("a", timeout=0) == (value and ["host", 1])
    assert runtime.names.get("b", 5) == 5
    with pytest.raises(TimeoutError, match=r"Nobody has set the name 'b' within 0\.01 s"):
        runtime.names.wait("b", timeout=0.01)
    with pytest.raises(TypeError, match="cannot hold the value of 'b'"):
        runtime.names.set("b", {1})
