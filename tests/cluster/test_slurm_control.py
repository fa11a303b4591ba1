"""What the engine does for spares and recovery: steps, warnings, requeues, chains, and who ended a job."""

import json
import re

import pytest
from contracts.engine_contract import RECIPE, steps
from support.harness import wait_until
from support.slurm_site import slurm

IMPORTS = """
from sisyphus.attempts.verdicts import own_ending
from sisyphus.backend import Resources
from sisyphus.backend.adapter import active_node, backend_of
from sisyphus.task import files_of
"""
WITH_RULES = """
from sisyphus.store.records import Policy, RecoveryRules

class Recovering(Step):
    def tasks(self):
        (task,) = super().tasks()
        task._own_policy = Policy(resumable=True, recovery=RecoveryRules(warning=90))
        yield task
"""
AS_MANAGER = f"""{IMPORTS}
from sisyphus import tk
tk.config_manager.load_configs()
backend, files = backend_of(tk.cached_engine()), files_of(tk.sis_graph.jobs()[0]._sis_tasks()[0], 1)
"""
WAS_CANCELLED = AS_MANAGER + "print(own_ending(backend, files, files.history()).was_cancelled())"
RELEASE = AS_MANAGER + "backend.node().release(files.claim(1).allocation, 1, keep_chain={})"


def one_job(site, action="pass", **task):
    steps(site, f'tk.register_output("a", Step("a", action={IMPORTS + action!r}, resume="run", **{task!r}).out)')


def submit_and_leave(site, class_name="Step"):
    manager = site.start_manager()
    wait_until(lambda: list(site.path.glob(f"work/lab/{class_name}.*/submit_log.run")) and site.submissions(class_name))
    manager.kill()


def test_with_spares_each_node_has_a_step_from_which_others_can_be_started(site):
    action = """
node = active_node()
allocation, env = node.allocation(), {**os.environ, **node.launcher_variables()}
srun = ["srun", "--nodes=3", "--ntasks=3", "hostname"]
reached = subprocess.run(srun, env=env, text=True, stdout=subprocess.PIPE).stdout.split()
note(json.dumps([allocation.node_name == os.uname().nodename, allocation.hosts, sorted(reached)]))
"""
    one_job(site, action, rqmt={"nodes": 2, "spare_nodes": 1})
    site.manager()
    hosts = ["node1", "node2", "node3"]
    assert [json.loads(line) for line in site.runs() if line != "a"] == [[True, hosts, hosts]] * 2
    outputs = sorted(path.name for path in (site.job("Step") / "engine").glob("*.node?"))
    assert outputs == [f"run.{site.slurm_id().replace('_', '.')}.{host}" for host in hosts]


def test_a_task_with_recovery_asks_for_a_harmless_warning_and_may_be_requeued(site):
    site.recipe(RECIPE + WITH_RULES)
    action = "note(active_node().allocation().end_time > time.time())"  # by which the worker warns too
    site.config(f'tk.register_output("a", Recovering("a", action={IMPORTS + action!r}, resume="run").out)')
    site.manager()
    script = (site.job("Recovering") / "sbatch.sh").read_text()
    assert "#SBATCH --signal=URG@90\n" in script and "#SBATCH --requeue\n" in script
    assert site.runs() == ["a", "True"]


def test_an_item_of_an_array_requeues_only_itself_and_only_once(site):
    action = """
if args == (2,) and not exists("asked"):  # the last item has the id of the whole array
    wait_for("go")
    write(os.path.join(gs.BASE_DIR, "asked"))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for _ in range(2):
        note(active_node().requeue(Resources({"avoid": [os.uname().nodename]}), []))
    note("host " + os.uname().nodename)
    sys.exit()
wait_for("never")
"""
    one_job(site, action, args=[1, 2])
    submit_and_leave(site)
    wait_until(lambda: len(site.runs()) == 2)
    site.write("go")
    wait_until(lambda: len(site.runs()) >= 5)
    first, second = site.queue()
    assert site.runs()[2:4] == [f"Asked Slurm to requeue {second}.", "None"]
    assert re.search(r"JobState=RUNNING .* Restarts=0 ", slurm("scontrol", "show", "job", "-o", first))
    host = site.runs()[4].removeprefix("host ")
    assert re.search(rf"Restarts=1 .* ExcNodeList={host} ", slurm("scontrol", "show", "job", "-o", second))


def test_a_requeue_stops_avoiding_a_host_whose_time_is_up(site):
    action = """
from sisyphus.store.faulty_hosts import blame, expired
blame("node1", -1, "a log")
signal.signal(signal.SIGTERM, signal.SIG_IGN)
note(active_node().requeue(Resources(files_of(self._sis_tasks()[0], 1).history().last_intent.rqmt), expired()))
wait_for("never")
"""
    site.recipe(RECIPE + WITH_RULES)
    rqmt = {"sbatch_args": ["-x", "node3"]}
    site.config(f'tk.register_output("a", Recovering("a", action={IMPORTS + action!r}, resume="run", rqmt={rqmt}).out)')
    site.python("from sisyphus.store.faulty_hosts import blame; blame('node1', 3600, 'a log')")
    submit_and_leave(site, "Recovering")
    assert "--exclude=node3,node1" in (site.job("Recovering") / "sbatch.sh").read_text()
    wait_until(lambda: len(site.runs()) >= 2)
    assert site.queue("%x") == ["node3"]


def test_if_the_requeue_fails_the_manager_submits_again(site):
    site.stage("scontrol", '[ "$1" != requeue ] || { echo "Operation disabled" >&2; exit 1; }; exec "$REAL" "$@"')
    action = f"""
if starts == 1:
    os.environ["PATH"] = {site.env["PATH"]!r}
    note(active_node().requeue(Resources({{}}), []))
    sys.exit()
"""
    one_job(site, action)
    site.manager()
    assert "did not requeue" in site.runs()[1] and "Operation disabled" in site.runs()[1]
    assert site.calls("sbatch") == 2


def test_the_next_job_of_a_chain_takes_over_and_gets_no_second_copy(site):
    one_job(site, "starts == 2 or (os.kill(os.getppid(), 9), time.sleep(600))", rqmt={"chain": 3})
    site.manager()
    assert site.runs() == ["a", "a"] and site.calls("sbatch") == 3
    assert "Requeue=0" in slurm("scontrol", "show", "job", site.slurm_id())
    wait_until(lambda: not site.queue(states="PENDING,RUNNING"))
    assert site.runs() == ["a", "a"]


def test_a_job_that_is_released_can_leave_its_chain_to_go_on(site):
    one_job(site, "starts == 2 or wait_for('never')", rqmt={"chain": 2})
    submit_and_leave(site)
    wait_until(site.runs)
    site.python(RELEASE.format(True))
    wait_until(lambda: site.queue("%T") == ["CANCELLED", "COMPLETED"])
    assert site.runs() == ["a", "a"]


def test_a_chain_that_a_limit_cuts_short_still_runs(site):
    site.stage("sbatch", 'first_time a || first_time b || { echo MaxSubmitJob >&2; exit 1; }; exec "$REAL" "$@"')
    one_job(site, rqmt={"chain": 4})
    assert "only 2 of 4 jobs" in site.manager()
    assert site.runs() == ["a"] and len(site.queue()) == 2


@pytest.mark.parametrize("by_user", [True, False], ids=["scancel", "release"])
def test_only_a_users_scancel_counts_as_cancelled(site, by_user):
    one_job(site, "wait_for('never')", rqmt={"chain": 3})
    submit_and_leave(site)
    wait_until(site.runs)
    assert site.python(WAS_CANCELLED) == "False\n"
    if by_user:
        slurm("scancel", *reversed(site.queue()))
    else:
        site.python(RELEASE.format(False))
    wait_until(lambda: site.queue("%T") == ["CANCELLED"] * 3)
    assert site.python(WAS_CANCELLED) == f"{by_user}\n"
    site.stage("squeue", "exit 0")  # as some minutes later
    wait_until(lambda: slurm("sacct", "-nPX", "-o", "State", "-j", ",".join(site.queue())).count("CANCELLED") == 3)
    assert site.python(WAS_CANCELLED) == f"{by_user}\n"


@pytest.mark.parametrize("command", [["scancel"], ["scontrol", "requeuehold"]], ids=["scancel", "requeue"])
def test_a_worker_can_tell_a_scancel_right_after_its_term(site, command):
    action = """
files = files_of(self._sis_tasks()[0], 1)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
note("ready")
signal.sigwait([signal.SIGTERM])
note(own_ending(backend_of(gs.active_engine), files, files.history()).was_cancelled())
"""
    one_job(site, action)
    submit_and_leave(site)
    wait_until(lambda: "ready" in site.runs())
    slurm(*command, *site.queue())
    wait_until(lambda: len(site.runs()) == 3)
    assert site.runs()[2] == str(command == ["scancel"])


@pytest.mark.parametrize(
    ("rqmt", "excluded"),
    [
        ({"avoid": ["node1", "gone"], "sbatch_args": ["-H", "-x", "node2"]}, "node[1-2]"),
        ({"avoid": ["node1", "node3"], "nodes": 2, "sbatch_args": ["-H"]}, "node3"),
        ({"avoid": ["node1"], "nodelist": "node1", "sbatch_args": ["-H"]}, ""),
    ],
)
def test_hosts_are_avoided_as_far_as_the_job_can_still_run(site, rqmt, excluded):
    one_job(site, rqmt=rqmt)
    submit_and_leave(site)
    assert site.queue("%x") == [excluded]
