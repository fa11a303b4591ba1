"""Ranks under each launcher that needs no scheduler: variables, failures, warnings and TERM."""

import json
import os
import shutil
import signal

import psutil
import pytest
from support.harness import is_alive, wait_until
from support.launchers import each_launcher, needs_mpi
from support.training_lab import log, prepare, release, runs, submissions, told, workers

SAVES_WHEN_TOLD = """
def save_and_exit(number, frame):
    tell(f"signal.{RUN}.{RANK}x", signal=signal.Signals(number).name, asked=runtime.stop_requested())
    wait_for("saved")
    save(STEP + 1)
    tell(f"exit.{RUN}.{RANK}x")
    sys.exit(0)
signal.signal(signal.SIGUSR1, save_and_exit)
signal.signal(signal.SIGTERM, save_and_exit)
meet()
RUN or forever()
"""


def supervisors(setup):
    return [entry["process"]["pid"] for entry in workers(setup).values()]


def signal_everything(setup, number):
    """As Slurm does."""
    roots = [psutil.Process(pid) for pid in supervisors(setup)]
    for process in [*roots, *(child for root in roots for child in root.children(recursive=True))]:
        process.send_signal(number)


@each_launcher
def test_ranks_are_the_same_in_the_registry_the_variables_and_the_logs(setup, launcher):
    text = "a 'b' \"$c\" `d`;\n*"
    job = f"[{text!r}], nodes=2, procs_per_node=2, rqmt=dict(cpu=1), launcher={launcher!r}, env={{'NOTE': {text!r}}}"
    prepare(setup, job, "print('I am', RANK); tell(cpus=len(os.sched_getaffinity(0)), node=runtime.node_rank())")
    setup.manager()
    for rank in range(4):
        seen, (node, local) = told(setup, f"0.{rank}"), divmod(rank, 2)
        wanted = {"RANK": rank, "LOCAL_RANK": local, "GROUP_RANK": node, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2}
        assert {name: int(seen[name]) for name in wanted} == wanted
        assert (seen["argv"], seen["NOTE"], seen["node"], seen["MASTER_ADDR"]) == ([text], text, node, "127.0.0.1")
        assert seen["cpus"] == len(os.sched_getaffinity(0)), "nothing binds a rank"
        assert log(setup, f".rank{rank}").endswith(f"\nI am {rank}\n")
    assert not setup.processes()


@each_launcher
def test_one_ranks_failure_stops_all_and_is_named(setup, launcher):
    script = """
    child = subprocess.Popen(["sleep", "1000"], start_new_session=True)
    meet()
    sys.exit(3) if RANK == 1 else forever()
    """
    prepare(setup, f"nodes=2, launcher={launcher!r}", script)
    assert "rank 1 on node 1 (" in (output := setup.manager(status=1))
    assert "exited with status 3" in output
    assert not setup.processes()


@pytest.mark.parametrize(
    "launcher", ["direct", pytest.param("torchrun", marks=pytest.mark.slow), pytest.param("mpirun", marks=needs_mpi)]
)
@pytest.mark.parametrize(("sent", "felt"), [("SIGURG", "SIGUSR1"), ("SIGTERM", "SIGTERM")])
def test_a_signal_reaches_every_rank_and_exit_0_is_then_no_completion(setup, launcher, sent, felt):
    prepare(setup, f"nodes=2, launcher={launcher!r}, recover=Recovery(after=0)", SAVES_WHEN_TOLD)
    manager = setup.start_manager()
    for rank in (0, 1):
        told(setup, f"0.{rank}")
    signal_everything(setup, signal.Signals[sent])
    assert [told(setup, f"signal.0.{rank}x")["signal"] for rank in (0, 1)] == [felt] * 2
    release(setup, "saved")
    manager.wait()
    assert all((setup / f"told.exit.0.{rank}x").exists() for rank in (0, 1))
    assert told(setup, "1.1")["UPHILL_LAST_CHECKPOINT"].endswith("step-1")
    assert len(submissions(setup)) == 2


def test_a_script_that_ignores_the_warning_is_not_harmed(setup):
    prepare(setup, "recover=Recovery()", "tell(); wait_for('warned')")
    manager = setup.start_manager()
    os.kill(told(setup, "0.0")["parent"], signal.SIGURG)
    wait_until(lambda: "The time limit is near" in log(setup))
    release(setup, "warned")
    manager.wait()
    assert runs(setup) == 1


def test_the_warning_reaches_a_handler_behind_a_wrapper_that_has_none(setup):
    setup.write("python", f'#!/bin/sh\n{psutil.Process().cmdline()[0]} "$@"\nexit $?\n').chmod(0o755)
    prepare(setup, "python='./python', recover=Recovery()", SAVES_WHEN_TOLD)
    release(setup, "saved")
    manager = setup.start_manager()
    os.kill(psutil.Process(told(setup, "0.0")["parent"]).ppid(), signal.SIGURG)
    manager.wait()
    assert told(setup, "signal.0.0x")["asked"]


def test_exit_0_after_a_signal_is_no_completion_for_a_subclass_with_its_own_tasks_either(setup):
    prepare(setup, "", SAVES_WHEN_TOLD)
    setup.recipe("""
        from sisyphus.jobs import TrainingJob

        class Own(TrainingJob):
            def tasks(self):
                yield Task("run", resume="run")
    """)
    setup.config("tk.register_output('out', Own('train.py').out_dir)")
    release(setup, "saved")
    manager = setup.start_manager()
    rank = told(setup, "0.0")
    open(json.loads(rank["UPHILL_CONTEXT"])["stop_flag"], "w").close()  # so that the script learns it from us
    os.kill(rank["pid"], signal.SIGUSR1)
    manager.wait()
    assert runs(setup) == 2


def test_a_planned_stop_after_progress_uses_no_retry_and_raises_no_request(setup):
    setup.settings("MAX_SUBMIT_RETRIES = 0")
    script = """
    signal.signal(signal.SIGUSR1, lambda *_: (save(STEP + 1), sys.exit(1)))
    tell()
    if STEP < 3:
        os.kill(os.getppid(), signal.SIGURG)
        forever()
    """
    prepare(setup, "rqmt=dict(time=0.05), recover=Recovery(retries=0, after=1000)", script)
    setup.manager()
    assert [entry["time"] for entry in submissions(setup)] == [0.05] * 4


@pytest.mark.parametrize("says_done", [True, False])
def test_after_term_only_the_done_file_makes_exit_0_a_completion(setup, says_done):
    script = f"""
    def finish(*_):
        if RUN or {says_done}:
            open(f"{{OUT}}/model.pt", "w").close()
        sys.exit(0)
    signal.signal(signal.SIGTERM, finish)
    tell()
    finish() if RUN else forever()
    """
    prepare(setup, "done_file='model.pt', recover=Recovery(after=0)", script)
    manager = setup.start_manager()
    os.kill(told(setup, "0.0")["parent"], signal.SIGTERM)
    manager.wait()
    assert runs(setup) == (1 if says_done else 2)


def test_exit_0_without_the_done_file_is_never_a_completion(setup):
    setup.settings("MAX_SUBMIT_RETRIES = 1")
    prepare(setup, "done_file='model.pt', recover=Recovery(after=0)", "tell()")
    assert "there is no output/out/model.pt" in setup.manager(status=1)
    assert runs(setup) == 2


def test_the_grace_period_is_the_jobs_own_and_ends_in_a_kill(setup):
    setup.settings("STOP_GRACE_PERIOD = 1000")
    prepare(
        setup, "recover=Recovery(after=0, grace=0.5)", "signal.signal(15, signal.SIG_IGN); tell(); RUN or forever()"
    )
    manager = setup.start_manager()
    rank = told(setup, "0.0")
    os.kill(rank["parent"], signal.SIGTERM)
    manager.wait()
    assert not is_alive(rank["pid"])


@pytest.mark.parametrize(
    "launcher", [pytest.param("torchrun", marks=pytest.mark.slow), pytest.param("mpirun", marks=needs_mpi)]
)
def test_killing_the_launcher_leaves_no_rank(setup, launcher):
    prepare(setup, f"nodes=2, launcher={launcher!r}, recover=Recovery(after=0)", "meet(); RUN or forever()")
    manager = setup.start_manager()
    ranks = [told(setup, f"0.{rank}") for rank in (0, 1)]
    psutil.Process(ranks[0]["parent"]).parent().kill()
    manager.wait()
    assert runs(setup) == 2
    assert not setup.processes()


@pytest.mark.parametrize(
    ("launcher", "arguments", "variable"),
    [
        pytest.param("torchrun", ["--role", "mine"], "ROLE_NAME", marks=pytest.mark.slow),
        pytest.param("mpirun", ["-x", "X=mine"], "X", marks=needs_mpi),
    ],
)
def test_launcher_args_pass_through(setup, launcher, arguments, variable):
    prepare(setup, f"launcher={launcher!r}, launcher_args={arguments}", "tell()")
    setup.manager()
    assert told(setup, "0.0")[variable] == "mine"


@needs_mpi
def test_a_launcher_that_refuses_its_arguments_is_shown(setup):
    prepare(setup, "launcher='mpirun', launcher_args=['--no-such-option']", "tell()")
    output = setup.manager(status=1)
    assert "mpirun exited with status 1" in output
    assert "--no-such-option" in output


@needs_mpi
def test_mpirun_gives_one_mpi_world(setup):
    script = "from mpi4py import MPI; tell(mpi=[MPI.COMM_WORLD.rank, MPI.COMM_WORLD.allreduce(RANK + 1)])"
    prepare(setup, "nodes=2, procs_per_node=2, rqmt=dict(cpu=1), launcher='mpirun'", script)
    setup.manager()
    assert [told(setup, f"0.{rank}")["mpi"] for rank in range(4)] == [[rank, 10] for rank in range(4)]


def test_srun_is_refused_where_there_is_no_slurm(setup):
    prepare(setup, "launcher='srun'", "tell()")
    assert "LocalEngine cannot start ranks with srun" in setup.manager(status=1)


@needs_mpi
@pytest.mark.parametrize("is_mpich", [False, True])
def test_the_open_mpi_of_a_module_outranks_the_systems(setup, is_mpich):
    setup.write("module/mpirun", f'#!/bin/sh\nWHOSE=module exec {shutil.which("mpirun")} "$@"\n').chmod(0o755)
    if is_mpich:
        setup.write("module/mpiexec.hydra")
    prepare(setup, "launcher='mpirun'", "tell()")
    setup.manager(env={"PATH": f"{setup / 'module'}:{os.environ['PATH']}"})
    assert told(setup, "0.0").get("WHOSE") == (None if is_mpich else "module")
