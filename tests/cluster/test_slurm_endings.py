"""Time limits, memory kills, requeues, lost nodes and a filesystem that is late."""

import os
import sys

import pytest
from contracts.engine_contract import steps
from support.harness import wait_until
from support.slurm_site import cluster, slurm

HOG = "if starts == 1: hoard = b'x' * (1200 << 20); time.sleep(600)"
FIRST_RUN_WAITS = "note(os.uname().nodename); starts > runtime.n_job_nodes() or time.sleep(600)"


def one_job(site, action, **task):
    steps(site, f'tk.register_output("a", Step("a", action={action!r}, **{task!r}).out)')


def test_after_a_time_out_the_task_moves_to_a_partition_that_allows_more(site):
    site.settings('PARTITIONS = [Partition("cpu", max_time="0:01:00"), Partition("gpu-80g", max_time="0:01:30")]')
    action = "note(0 < runtime.remaining_time() <= 60); starts == 2 or time.sleep(600)"
    one_job(site, action, resume="run", rqmt={"time": "0:01:00"})
    output = site.manager()
    assert "at the time limit" in output and "now asks for time=0.025" in output
    asked = [(entry["partition"], round(entry["time"] * 3600), entry["mem"]) for entry in site.submissions("Step")]
    assert asked == [("cpu", 60, 1), ("gpu-80g", 90, 1)]
    assert site.runs() == ["a", "True", "a", "True"]


def test_without_a_table_a_raised_time_is_capped_at_slurms_own_limit(site):
    site.settings("""
        PARTITIONS = []

        def update_engine_rqmt(last_rqmt, last_usage):
            return last_rqmt | {"time": 2 * last_rqmt["time"]}
    """)
    one_job(site, "starts == 2 or sys.exit()", resume="run", rqmt={"time": 16, "sbatch_args": ["-p", "gpu-80g"]})
    site.manager()
    assert [entry["time"] for entry in site.submissions("Step")] == [16, 24]


@pytest.mark.parametrize(
    "sacct", ['exec "$REAL" "$@"', "exit 0", "echo disabled >&2; exit 1"], ids=["on", "empty", "off"]
)
def test_a_memory_kill_raises_the_memory_whatever_accounting_says(site, sacct):
    site.settings("PLOGGING_INTERVAL = 3600")
    site.stage("sacct", sacct)
    one_job(site, f"time.sleep(1)\n{HOG}", resume="run")
    site.manager()
    assert [(entry["mem"], entry["time"]) for entry in site.submissions("Step")] == [(1, 1), (2, 1)]


def test_out_of_memory_in_accounting_outranks_a_low_usage_sample(site):
    # Without cgroups the test bed cannot produce this state itself.
    behind = 'until "$REAL" "$@" | grep -qF ".0|"; do sleep 0.2; done; '
    site.stage("sacct", behind + '"$REAL" "$@" | sed "/\\.0|/s/|.*/|OUT_OF_MEMORY/"')
    one_job(site, "starts == 2 or sys.exit()", resume="run")
    site.manager()
    assert [entry["mem"] for entry in site.submissions("Step")] == [1, 2]


def test_a_kill_that_slurm_records_as_cancelled_raises_nothing(site):
    site.settings("CLEANUP_ENVIRONMENT = False")
    kill = "subprocess.run('scancel $SLURM_JOB_ID', shell=True); os.kill(os.getpid(), 9)"
    one_job(site, f"if starts == 1: signal.signal(15, signal.SIG_IGN); {kill}", resume="run")
    site.manager()
    assert [entry["mem"] for entry in site.submissions("Step")] == [1, 1]


@pytest.mark.parametrize("with_manager", [True, False], ids=["manager", "no-manager"])
def test_a_requeued_job_is_a_new_attempt_and_gets_no_second_copy(site, with_manager):
    one_job(site, FIRST_RUN_WAITS, resume="run", rqmt={"nodes": 2})
    manager = site.start_manager()
    wait_until(lambda: len(site.runs()) == 4)
    if not with_manager:
        manager.kill()
    slurm("scontrol", "requeue", *site.queue())
    if with_manager:
        manager.wait()
    wait_until(lambda: "finished.run.1" in os.listdir(site.job("Step")))
    assert site.runs().count("a") == 4 and site.calls("sbatch") == 1
    log = (site.job("Step") / "log.run.1").read_text()
    assert f"{site.slurm_id()}.0 on" in log and f"{site.slurm_id()}.1 on" in log


def test_a_suspended_job_is_alive(site):
    site.settings("HEARTBEAT_TIMEOUT = 1")
    one_job(site, "wait_for('go')", resume="run")
    manager = site.start_manager()
    wait_until(site.runs)
    slurm("scontrol", "suspend", *site.queue())
    queries = site.calls("squeue")
    wait_until(lambda: site.calls("squeue") >= queries + 4)
    slurm("scontrol", "resume", *site.queue())
    site.write("go")
    manager.wait()
    assert site.runs() == ["a"] and site.calls("sbatch") == 1


def test_a_consumer_waits_for_an_input_that_its_node_remembers_as_missing(site):
    site.recipe("""
        class Produce(Job):
            def __init__(self):
                self.out = self.output_var("value")

            def tasks(self):
                yield Task("run", rqmt={"nodelist": "node1"})

            def run(self):
                # Teaches the consumer's node and the manager's that the file does not exist.
                for host in ("node2", "head"):
                    subprocess.run(["ssh", host, "test", "-e", self.out.get_path()])
                self.out.set(42)

        class Consume(Job):
            def __init__(self, value):
                self.value = value
                self.out = self.output_var("value")

            def update(self):
                note(self.value.get())

            def tasks(self):
                yield Task("run", rqmt={"nodelist": "node2"})

            def run(self):
                self.out.set(self.value.get() + 1)
    """)
    site.config('tk.register_output("a", Consume(Produce().out).out)')
    site.manager()
    assert set(site.runs()) == {"42"}
    assert (site / "output/a").read_text() == "43\n"


def test_a_worker_creates_a_log_that_its_node_remembers_from_before_it_was_deleted(site):
    log = site.write("log")
    code = f"""
import os
import sys
from sisyphus.base.filesystem import append_line
os.stat({str(log)!r})
assert os.system("ssh node2 rm {log}") == 0
append_line({str(log)!r}, "new")
"""
    cluster("exec", "node1", sys.executable, "-c", code)
    wait_until(lambda: log.read_text() == "new\n")


@pytest.mark.disruptive
def test_a_job_whose_node_dies_is_requeued_by_slurm_and_finishes(site):
    one_job(site, FIRST_RUN_WAITS, resume="run")
    manager = site.start_manager()
    wait_until(lambda: len(site.runs()) == 2)
    node = site.runs()[1]
    cluster("kill-node", node)
    try:
        manager.wait()
    finally:
        cluster("revive-node", node)
    assert site.runs().count("a") == 2 and site.runs()[3] != node
    assert site.calls("sbatch") == 1
