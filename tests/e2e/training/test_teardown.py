"""What goes wrong in a rank after it has called done() is a warning, and harms no rank that is still at work."""

import os
import signal
import textwrap

import pytest
from support.harness import ALSO_IN_THE_SUPERVISOR, wait_until
from support.launchers import each_launcher, needs_mpi
from support.training_lab import log, prepare, release, runs, told

START = """
import atexit, ctypes, resource
from sisyphus import training
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

def write_model():
    with open(f"{OUT}/model", "w") as file:
        file.write("weights")
"""
# For the settings. The worker reads them too.
IMPATIENT = ALSO_IN_THE_SUPERVISOR + "from sisyphus.worker import watchdog\nwatchdog._SHORTEST_STARTUP_S = {}"


def start(setup, arguments, script):
    prepare(setup, arguments, START + textwrap.dedent(script))
    return setup.start_manager()


def await_warning(setup, rank):
    told(setup, f"0.{rank}")
    wait_until(lambda: "Warning: after it had called done()" in log(setup, f".rank{rank}"))


def model(setup):
    return (setup / "output/out/model").read_text()


@each_launcher
def test_any_crash_after_done_is_a_warning_and_the_rank_that_is_writing_goes_on(setup, launcher):
    script = """
    meet()
    if RANK == 0:
        wait_for("crashed")
        write_model()
    else:
        atexit.register({1: os.abort, 2: lambda: ctypes.string_at(0), 3: lambda: os._exit(3)}[RANK])
    training.done()
    """
    manager = start(setup, f"nodes=2, procs_per_node=2, rqmt=dict(cpu=1), launcher={launcher!r}", script)
    for rank in (1, 2, 3):
        await_warning(setup, rank)
    release(setup, "crashed")
    output = manager.wait()
    assert "is complete, but after it had called done(), rank 1 on node 0" in output
    assert "was ended by SIGABRT (see log.run.1.rank1), and 2 more like it" in output
    assert (model(setup), runs(setup)) == ("weights", 1)
    assert not setup.processes()


@needs_mpi
def test_open_mpi_does_not_end_the_others_for_a_rank_that_never_finalized(setup):
    setup.settings(IMPATIENT.format(2))
    script = """
    from mpi4py import MPI
    meet()
    if RANK == 0:
        wait_for("crashed")
        write_model()
    training.done()
    RANK and os.abort()
    """
    manager = start(setup, "nodes=2, launcher='mpirun'", script)
    await_warning(setup, 1)
    release(setup, "crashed")
    manager.wait()
    assert model(setup) == "weights"


def test_a_crash_after_done_uses_no_restart(setup):
    output = start(setup, "recover=Recovery(after=0)", "tell(); training.done(); os.abort()").wait()
    assert "is complete, but after it had called done(), rank 0 was ended by SIGABRT" in output
    assert runs(setup) == 1


@pytest.mark.parametrize("first", [0, 1])
def test_a_rank_that_fails_before_its_own_done_fails_the_job(setup, first):
    script = f"""
    meet()
    if RANK == {first}:
        training.done()
        os.abort()
    wait_for("crashed")
    sys.exit(7)
    """
    manager = start(setup, "nodes=2", script)
    await_warning(setup, first)
    release(setup, "crashed")
    assert "exited with status 7" in manager.wait(1)


@pytest.mark.parametrize(
    "call",
    [
        "child = multiprocessing.get_context('fork').Process(target=training.done); child.start(); child.join()",
        "subprocess.run([sys.executable, '-c', 'from sisyphus import training; training.done()'], env=INNER)",
    ],
    ids=["multiprocessing", "an inner launcher"],
)
def test_a_child_does_not_speak_for_its_rank(setup, call):
    script = f"import multiprocessing\nINNER = os.environ | {{'WORLD_SIZE': '4'}}\n{call}\nsys.exit(7)"
    assert "exited with status 7" in start(setup, "", script).wait(1)


def test_a_rank_that_is_stopped_from_outside_after_done_runs_again(setup):
    manager = start(setup, "recover=Recovery(after=0)", "training.done(); tell(); RUN or forever(); write_model()")
    os.kill(told(setup, "0.0")["pid"], signal.SIGTERM)
    manager.wait()
    assert (model(setup), runs(setup)) == ("weights", 2)


@each_launcher
def test_a_hang_after_done_is_ended(setup, launcher):
    setup.settings(IMPATIENT.format(0.5))
    script = """
    def chatter():
        while True:
            print("waiting")
            time.sleep(0.01)
    def spin():
        while True:
            pass
    RANK or write_model()
    if RANK < 3:
        atexit.register([signal.pause, chatter, spin][RANK])
        training.done()
    """
    output = start(setup, f"nodes=2, procs_per_node=2, rqmt=dict(cpu=1), launcher={launcher!r}", script).wait()
    assert "hung and was killed (see log.run.1.rank0), and 2 more like it" in output
    assert model(setup) == "weights"
    assert not setup.processes()


@pytest.mark.parametrize("says_done_first", [False, True])
def test_no_rank_is_ended_while_another_is_writing(setup, says_done_first):
    script = f"""
    import psutil
    meet()
    if RANK == 1:
        training.done()
        signal.pause()
    {says_done_first} and training.done()
    with open(f"{{OUT}}/export", "wb", buffering=0) as file:
        while "idle.1" not in os.listdir(json.loads(os.environ["UPHILL_CONTEXT"])["board"]):
            file.write(b"slowly")
            time.sleep(0.05)
        for _ in range(40):  # as long again, in which the other node has given up on its rank
            file.write(b"slowly")
            time.sleep(0.05)
    with open(f"{{SETUP}}/told.0.1") as file:
        assert psutil.Process(json.load(file)["pid"]).status() != psutil.STATUS_ZOMBIE
    write_model()
    training.done()
    """
    setup.settings(IMPATIENT.format(1.5))
    assert "rank 1 on node 1" in start(setup, "nodes=2", script).wait()
    assert model(setup) == "weights"


def test_the_watchdog_leaves_a_hang_after_done_to_end_as_a_warning(setup):
    script = "runtime.report_progress(1); tell(); training.done(); signal.pause()"
    output = start(setup, "recover=Recovery(retries=0, hang_timeout=1, startup_timeout=4)", script).wait()
    assert "rank 0 hung and was killed" in output


def test_a_gangs_worker_and_controller_may_crash_after_their_own_done(setup):
    script = """
        import os, sys, time
        from sisyphus import training

        if os.environ["UPHILL_GROUP"] == "controller":
            while not os.path.exists("../log.run.1.a.0") or "Warning" not in open("../log.run.1.a.0").read():
                time.sleep(0.02)
        training.done()
        sys.exit(3)
    """
    setup.write("work.py", script)
    config = """
        from sisyphus.jobs import GangJob, WorkerGroup
        group = WorkerGroup([GangJob.PYTHON, tk.Path("work.py")])
        tk.register_output("out", GangJob(group, {"a": group}).out_dir)
    """
    setup.config(config)
    assert "a.0 exited with status 3 (see log.run.1.a.0), and 1 more like it" in setup.manager()


def test_gloos_threads_do_not_abort_an_exit_however_late_they_are(setup):
    script = """
        import os, sys, psutil, torch
        from sisyphus import training

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        for _ in range(8):
            if not os.fork():
                training.init(backend="gloo")
                group = torch.distributed.group.WORLD  # as a model holds it
                for thread in psutil.Process().threads():
                    if "gloo" in psutil.Process(thread.id).name():
                        os.sched_setscheduler(thread.id, os.SCHED_IDLE, os.sched_param(0))
                torch.distributed.all_reduce(torch.ones(1))
                sys.exit()
            print(os.wait()[1])
    """
    assert setup.python(script, env={"GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"}).split() == ["0"] * 8
