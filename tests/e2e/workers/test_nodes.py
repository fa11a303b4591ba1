"""Tasks on several nodes, which the local engine runs as processes on this host."""

import json
import os
import signal

import pytest
from support.harness import is_alive, wait_until

JOB = """
class Spread(Job):
    def __init__(self, nodes=2, name="a", args=None, **rqmt):
        self.rqmt = {"nodes": nodes, "cpu": 0, **rqmt}
        self.name = name
        self.args = args
        self.out = self.output_path("out", directory=True)

    def tasks(self):
        yield Task("run", resume="run" if RESUMABLE else None, rqmt=self.rqmt, args=self.args)

    def run(self, *args):
        body(self, runtime.node_rank())

def publish(name, text):
    write(f"{gs.BASE_DIR}/draft.{name}", text)
    os.rename(f"{gs.BASE_DIR}/draft.{name}", f"{gs.BASE_DIR}/{name}")

def show_pids(rank):
    publish(f"pids.{rank}", f"{os.getppid()} {os.getpid()}")
"""

# Each worker seems to be on a machine of its own, so that only heartbeats show whether it lives.
SEPARATE_HOSTS = """
import sys
HEARTBEAT_TIMEOUT = 5
WAIT_PERIOD_BETWEEN_CHECKS = 0.1
def worker_wrapper(job, task_name, call):
    return ["sh", "-c", '"$@"; exit 0', "wrapper", *call]  # the engine hears of no death either
if "worker" in sys.argv:
    os.uname = lambda real=os.uname(), pid=os.getpid(): os.uname_result((real[0], f"host{pid}", *real[2:]))
"""


def prepare(setup, body, job="Spread()", resumable=False):
    setup.recipe(body)
    with (setup / "recipe/lab.py").open("a") as recipe:
        recipe.write(f"\nRESUMABLE = {resumable}\n{JOB}")
    setup.config(f'tk.register_output("out", {job}.out)')


def pids(setup, rank):
    """Those of the node's worker and of its task's process."""
    wait_until((setup / f"pids.{rank}").exists)
    return [int(pid) for pid in (setup / f"pids.{rank}").read_text().split()]


def markers(setup):
    folder = setup.job("Spread")
    return sorted(path.name for pattern in ("finished.run.*", "error.*") for path in folder.glob(pattern))


def answers(setup):
    return [json.loads(path.read_text()) for path in sorted((setup / "output/out").iterdir())]


ASK = """
import dataclasses, json
def body(job, rank):
    print("hello from", rank)
    names = "n_job_nodes job_nodes cur_node_id node_rank task_id n_tasks remaining_time stop_requested".split()
    told = {name: getattr(runtime, name)() for name in names} | dataclasses.asdict(runtime.rendezvous())
    told |= {"gpus": os.environ["CUDA_VISIBLE_DEVICES"], "engine": gs.active_engine.get_job_node_hostnames()}
    told["script"] = subprocess.check_output(
        [sys.executable, "-c", "from sisyphus import runtime as r; print(r.node_rank(), r.n_job_nodes(), r.task_id())"],
        stderr=subprocess.STDOUT, text=True,
    )
    write(f"{job.out}/{runtime.task_id()}.{rank}", json.dumps(told | {"mapped": os.environ.get("NCCL_DEBUG")}))
"""


@pytest.mark.parametrize("wrapper", ["call", "['env', *call]"], ids=["forked", "executed"])
def test_each_node_knows_its_place_and_gets_its_own_gpus_variables_and_log(setup, wrapper):
    setup.settings(f"""
        def worker_wrapper(job, task_name, call):
            return {wrapper}
        def engine():
            from sisyphus.engines import LocalEngine
            return LocalEngine(gpus=6, env={{"NCCL_DEBUG": "WARN"}})
    """)
    prepare(setup, ASK, "Spread(3, gpu=2)")
    setup.manager()
    host, nodes = os.uname().nodename, answers(setup)
    assert len(nodes) == 3
    for rank, told in enumerate(nodes):
        same = {"n_job_nodes": 3, "n_nodes": 3, "job_nodes": [host] * 3, "engine": [host] * 3, "cur_node_id": host}
        same |= {"generation": 0, "stop_requested": False, "remaining_time": float("inf"), "mapped": "WARN"}
        assert told.items() >= (same | {"node_rank": rank, "script": f"{rank} 3 1\n"}).items()
        meeting = {"MASTER_ADDR": nodes[0]["master_addr"], "MASTER_PORT": str(nodes[0]["master_port"])}
        assert told["env"].items() >= (meeting | {"RANK": str(rank), "WORLD_SIZE": "3", "LOCAL_RANK": "0"}).items()
        log = (setup.job("Spread") / f"log.run.1.{rank}").read_text()
        assert (log.count("hello from"), f"hello from {rank}" in log) == (1, True)
    assert sorted(told["gpus"] for told in nodes) == ["0,1", "2,3", "4,5"]
    assert markers(setup) == ["finished.run.1"]


@pytest.mark.parametrize("nodes", [1, 2])
def test_each_id_of_an_array_has_nodes_of_its_own(setup, nodes):
    prepare(setup, ASK, f"Spread({nodes}, args=['x', 'y'])")
    setup.manager()
    places = [(told["task_id"], told["n_tasks"], told["node_rank"], told["n_job_nodes"]) for told in answers(setup)]
    assert places == [(task_id, 2, rank, nodes) for task_id in (1, 2) for rank in range(nodes)]


def test_outside_a_task_runtime_answers_for_one_node_and_says_nothing_else(setup):
    (setup / "settings.py").unlink()
    code = """
        from sisyphus import runtime as r
        r.report_progress(1, 2)
        print(r.n_job_nodes(), r.node_rank(), r.task_id(), r.n_tasks(), r.remaining_time(), r.stop_requested())
        print(r.job_nodes() == [r.cur_node_id()])
    """
    assert setup.python(code) == "1 0 1 1 inf False\nTrue\n"
    assert "needs a running task" in setup.python("from sisyphus import runtime; runtime.rendezvous()", status=1)


def test_progress_is_recorded_from_the_first_node_only(setup):
    body = """
        def body(job, rank):
            if rank == 1:
                wait_for("reported")
            for step in range(1, 101 + rank):
                runtime.report_progress(step, 100 + rank)
            publish(f"reported{rank or ''}", "")
    """
    prepare(setup, body)
    setup.manager()
    progress = json.loads((setup.job("Spread") / ".uphill/run.1/progress.1").read_text())
    assert (progress["step"], progress["total"]) == (100, 100)


@pytest.mark.parametrize("nodes", ["0", "1.5", "'2'"])
def test_a_malformed_number_of_nodes_is_refused(setup, nodes):
    prepare(setup, "def body(job, rank): note(rank)", f"Spread({nodes})")
    assert f"nodes={nodes} is not a number of nodes" in setup.manager(status=1)
    assert setup.runs() == []


def test_multi_node_slots_is_refused_and_not_run_on_one_node(setup):
    prepare(setup, "def body(job, rank): note(rank)", "Spread(1, multi_node_slots=2)")
    assert "needs multi_node_slots=2" in setup.manager(status=1)
    assert setup.runs() == []


@pytest.mark.parametrize("late", [0, 1])
def test_a_node_that_fails_after_the_other_has_returned_fails_the_task(setup, late):
    body = f"""
        def body(job, rank):
            show_pids(rank)
            if rank == {late}:
                wait_for("go")
                raise ValueError("the late failure")
    """
    prepare(setup, body)
    manager = setup.start_manager()
    _, early = pids(setup, 1 - late)
    wait_until(lambda: not is_alive(early))
    assert markers(setup) == []
    setup.write("go")
    output = manager.wait(1)
    assert f"ValueError: the late failure, on node {late}" in output
    assert f"log.run.1.{late}:" in output
    assert markers(setup) == ["error.run.1"]


def test_when_one_node_exits_the_others_are_asked_to_stop_and_it_is_named(setup):
    body = """
        def body(job, rank):
            if rank == 2:
                wait_for("pids.0"), wait_for("pids.1")
                os._exit(3)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            show_pids(rank)
            while not runtime.stop_requested():
                time.sleep(0.01)
            note("saved")
    """
    setup.settings("STOP_GRACE_PERIOD = 1000")
    prepare(setup, body, "Spread(3)")
    output = setup.manager(status=1)
    assert f"on node 2 ({os.uname().nodename}) exited with status 3" in output
    assert (setup.runs(), markers(setup)) == (["saved", "saved"], ["error.run.1"])
    wait_until(lambda: not setup.processes())


def test_two_tasks_on_one_host_never_join_each_other(setup):
    body = """
        import socket
        def body(job, rank):
            meeting = runtime.rendezvous()
            address = (meeting.master_addr, meeting.master_port)
            if rank == 0:
                with socket.socket() as stranger:
                    assert stranger.connect_ex(address), "nobody listens yet"
                try:
                    socket.socket().bind(address)
                except OSError:
                    note("held")
                server = socket.create_server(address)
                publish(f"listening.{job.name}", "")
                note(f"{job.name} met {server.accept()[0].recv(10).decode()}")
            else:
                wait_for("listening.a"), wait_for("listening.b")
                socket.create_connection(address).sendall(job.name.encode())
    """
    prepare(setup, body)
    setup.config('for name in "ab": tk.register_output(name, Spread(name=name).out)')
    setup.manager()
    assert sorted(setup.runs()) == ["a met a", "b met b", "held", "held"]


HOLD_ONCE = """
def body(job, rank):
    note(f"{rank} of {runtime.n_job_nodes()}")
    if not exists("again"):
        show_pids(rank)
        wait_for("never")
"""


@pytest.mark.parametrize("victim", [0, 1], ids=["master", "other"])
@pytest.mark.parametrize("settings", ["", SEPARATE_HOSTS], ids=["by pid", "by lease"])
def test_after_the_loss_of_a_node_all_start_again_with_a_fresh_registry(setup, victim, settings):
    setup.settings(settings)
    prepare(setup, HOLD_ONCE, "Spread(3)", resumable=True)
    manager = setup.start_manager()
    nodes = [pids(setup, rank) for rank in range(3)]
    setup.write("again")
    os.kill(nodes[victim][0], signal.SIGKILL)
    manager.wait()
    assert f"Lost: node {victim} (" in (setup.job("Spread") / "log.run.1").read_text()
    assert sorted(setup.runs()) == sorted([f"{rank} of 3" for rank in range(3)] * 2)
    assert markers(setup) == ["finished.run.1"]
    assert not any(is_alive(task) for _, task in nodes)


def test_what_a_killed_node_left_is_gone_before_the_task_starts_again(setup):
    body = """
        import psutil
        def body(job, rank):
            if exists("orphan"):
                orphan = int(read(f"{gs.BASE_DIR}/orphan"))
                note(psutil.pid_exists(orphan) and psutil.Process(orphan).status() != "zombie")
                return
            if rank == 1:
                wait_for("pids.0")
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                publish("orphan", subprocess.Popen(["sleep", "999"], start_new_session=True).pid)
            show_pids(rank)
            wait_for("never")
    """
    setup.settings("STOP_GRACE_PERIOD = 2")
    prepare(setup, body, resumable=True)
    manager = setup.start_manager()
    os.kill(pids(setup, 1)[0], signal.SIGKILL)
    manager.wait()
    assert setup.runs() == ["False", "False"]


def test_a_frozen_node_is_lost_and_on_waking_kills_its_task(setup):
    setup.settings("HEARTBEAT_TIMEOUT = 3")
    prepare(setup, HOLD_ONCE)
    manager = setup.start_manager()
    (master, _), (frozen, task) = pids(setup, 0), pids(setup, 1)
    os.kill(frozen, signal.SIGSTOP)
    wait_until(lambda: not is_alive(master))
    os.kill(frozen, signal.SIGCONT)
    assert f"node 1 ({os.uname().nodename}) was lost" in manager.wait(1)
    assert (is_alive(task), markers(setup)) == (False, [])


def test_a_broken_connection_to_a_lost_host_is_a_loss_and_not_an_error(setup):
    body = """
        def body(job, rank):
            show_pids(rank)
            wait_for("peer_is_dead" if rank == 0 else "never")
            raise RuntimeError("Connection closed by peer")
    """
    setup.settings(SEPARATE_HOSTS)
    prepare(setup, body)
    manager = setup.start_manager()
    pids(setup, 0)
    os.kill(pids(setup, 1)[0], signal.SIGKILL)
    setup.write("peer_is_dead")
    assert "was lost" in manager.wait(1)
    assert markers(setup) == []


def test_sigint_to_the_group_of_one_node_interrupts_all_and_resubmits(setup):
    prepare(setup, HOLD_ONCE, resumable=True)
    manager = setup.start_manager()
    pids(setup, 0)
    worker, _ = pids(setup, 1)
    setup.write("again")
    os.killpg(worker, signal.SIGINT)
    manager.wait()
    assert (len(setup.runs()), markers(setup)) == (4, ["finished.run.1"])


def test_all_nodes_outlive_their_manager_and_keep_their_slots(setup):
    body = """
        def body(job, rank):
            note(f"start {job.name}")
            wait_for("go")
            note(f"end {job.name}")
    """
    prepare(setup, body, "Spread(name='b', cpu=1)")
    first = setup.start_manager()
    wait_until(lambda: len(setup.runs()) == 2)
    first.kill()
    setup.config("""
        for job in (Spread(1, "a", cpu=1), Spread(name="b", cpu=1), Spread(1, "c", cpu=1)):
            tk.register_output(job.name, job.out)
    """)
    second = setup.start_manager()
    wait_until(lambda: len(list(setup.path.glob("work/lab/*/submit_log.run"))) == 3)
    wait_until(lambda: "queue(2)" in second.output or len(setup.runs()) > 2)
    setup.write("go")
    second.wait()
    assert setup.runs()[:4] == ["start b", "start b", "end b", "end b"]
    assert len(setup.runs()) == 8


def with_one_node_that(action):
    """The first worker to start does this instead; the shell stays above the others."""
    script = f'mkdir absent 2>/dev/null && {{ {action}; }}; "$@"; exit $?'
    return f"def worker_wrapper(job, task_name, call):\n    return ['sh', '-c', {script!r}, 'wrapper', *call]\n"


def test_nodes_that_wait_in_vain_say_how_many_came_and_leave(setup):
    setup.settings(with_one_node_that("exit 0") + "RENDEZVOUS_TIMEOUT = 4")
    prepare(setup, "def body(job, rank): note(rank)", "Spread(3)")
    output = setup.manager(status=1, env={"SIS_MAX_SUBMIT_RETRIES": "0"})
    assert " of 3 nodes met in time (came: " in output
    assert "RENDEZVOUS_TIMEOUT" in output
    assert setup.runs() == []
    wait_until(lambda: not setup.processes())


@pytest.mark.parametrize("action", ["exit 7", "kill -9 $$"])
def test_a_node_that_dies_before_it_registers_does_not_keep_the_others_waiting(setup, action):
    others_wait = "until ls work/lab/*/.uphill/run.1/registry.*/master; do sleep 0.05; done >/dev/null 2>&1"
    setup.settings(with_one_node_that(f"{others_wait}; {action}"))
    prepare(setup, "def body(job, rank): note(rank)")
    assert "when only 1 of 2 nodes had met" in setup.manager(status=1)
    wait_until(lambda: not setup.processes())
