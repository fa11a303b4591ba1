"""Grid Engine: requirements, several nodes, and whatever qsub and qstat do."""

import json
import os
import re
import shutil

import pytest
from contracts.engine_contract import steps
from support.harness import ROOT, SIS, wait_until
from support.sge_site import grid_engine
from support.slurm_site import cluster
from support.training_lab import prepare, submissions, told, workers

HELD = {"qsub_args": "-h"}


@pytest.fixture
def site(sge_site):
    return sge_site


def one_job(site, action="pass", **task):
    steps(site, f'tk.register_output("a", Step("a", action={action!r}, **{task!r}).out)')


def queued_job(site):
    manager = site.start_manager()
    (job,) = wait_until(site.shown).values()
    return manager, job


def test_gpu_memory_picks_the_queue_and_its_variables_reach_every_node_under_an_odd_path(site):
    site.path = site.path.rename(site.path.with_name("it's a sétup, %j $odd"))
    action = "note(json.dumps([os.uname().nodename, os.environ['NCCL_NET'], runtime.remaining_time() > 3000]))"
    one_job(site, action, rqmt={"gpu": 1, "gpu_mem": 20, "nodes": 3})
    assert "books GPUs on its first host only" in site.manager()
    seen = sorted(json.loads(line) for line in site.runs() if line != "a")
    assert seen == [[f"node{n}", "IB", True] for n in (1, 2, 3)]
    assert site.submissions("Step")[0]["partition"] == "short.q"


def test_a_folder_name_that_grid_engine_would_expand_is_refused(site):
    site.path = site.path.rename(site.path.with_name("$HOME"))
    one_job(site)
    assert "would expand the $HOME" in site.manager(status=1)


def test_requirements_become_the_originals_options_and_text_stays_text(site):
    site.settings('ENGINE_ARGUMENTS = {"cpus_pe": "smp"}')
    rqmt = {"cpu": 4, "mem": 6, "rss": 4, "time": 0.5, "file_size": "100M", "gpu": 2, "account": "a$(odd)"}
    rqmt |= {"nodelist": "node[1-2]", "exclude": ["node1"], "begin": "now+1hour", "qsub_args": "-p -7"}
    one_job(site, "note(os.uname().nodename)", rqmt=rqmt)
    manager, job = queued_job(site)
    wanted = "h_vmem=1536M,h_rss=1G,h_fsize=100M,gpu=2,h_rt=1800,hostname=(node1|node2)&!(node1)"
    assert (job["hard resource_list"], job["hard_queue_list"]) == (wanted, "short.q")
    assert (job["parallel environment"], job["account"], job["priority"]) == ("smp range: 4", "a$(odd)", "-7")
    assert job["job_name"] == f"lab.{site.job('Step').name}.run" and "execution_time" in job
    grid_engine("qalter", "-a", "200001010000", job["job_number"], check=True)
    manager.wait()
    assert site.runs() == ["a", "node2"]


def test_a_site_that_counts_cpus_with_num_proc_gets_the_originals_options_in_the_plan(site):
    site.stage("qconf", '"$REAL" "$@" | sed "s/^num_proc.*/num_proc p INT <= YES YES 1 0/"')
    one_job(site, rqmt={"cpu": 3, "mem": 1.5})
    options = "-l h_vmem=2G -l h_rss=2G -l h_fsize=50G -l gpu=0 -l num_proc=3 -l h_rt=3600 -q all.q -m n"
    assert options in " ".join(site.sis("plan").replace("\\\n", "").split())
    assert site.calls("qsub") == 0


def test_a_gateway_runs_the_commands(site):
    site.settings('ENGINE_ARGUMENTS = {"gateway": "node1"}')
    one_job(site)
    site.manager()
    assert site.runs() == ["a"] and site.calls("qsub") == site.calls("qstat") == 0


def test_several_nodes_without_a_fixed_allocation_rule_are_refused_with_a_remedy(site):
    site.settings("ENGINE_ARGUMENTS = {}")
    one_job(site, rqmt={"nodes": 2})
    assert "'mpi' is not one. Give nodes_pe='nodes'" in site.manager(status=1)
    assert site.calls("qsub") == 0


def test_multi_node_slots_give_one_worker_the_hosts_of_its_slots(site):
    one_job(site, "note(sorted(gs.active_engine.get_job_node_hostnames()))", rqmt={"multi_node_slots": 3})
    site.manager()
    assert site.runs() == ["a", "['node1', 'node2', 'node3']"]


@pytest.mark.parametrize("accepted", [True, False], ids=["accepted", "not-accepted"])
def test_a_lost_reply_leaves_exactly_one_job(site, accepted):
    fault = '"$REAL" "$@" >/dev/null; ' * accepted + 'echo "failed receiving gdi request response" >&2; exit 1'
    site.stage("qsub", f'if first_time fault; then {fault}; fi; exec "$REAL" "$@"')
    one_job(site, rqmt=HELD)
    manager = site.start_manager()
    wait_until(lambda: "waiting: on hold" in manager.output and list(site.path.glob("work/lab/*/submit_log.run")))
    ((_, job),) = site.submissions("Step")[0]["engine_info"]
    assert list(site.shown()) == [job] and site.calls("qsub") == 2 - accepted


def test_banners_hide_no_job_id_and_scattered_ids_run_once_in_arrays_that_fit(site):
    site.stage("qsub", 'echo "Welcome! 42 nodes are up"; echo "warning: 7" >&2; exec "$REAL" "$@"')
    site.stage("qconf", '"$REAL" "$@" | sed "s/^max_aj_tasks.*/max_aj_tasks 3/"')
    one_job(site, args=range(1, 11))
    site.sis("manager", answers="s\nn\n")
    for task_id in (2, 4, 6, 8):
        (site.job("Step") / f"finished.run.{task_id}").touch()
    site.manager()
    assert sorted(site.runs()) == sorted(f"a {n}" for n in (1, 3, 5, 7, 9, 10))
    assert [ids for entry in site.submissions("Step") for ids, _ in entry["engine_info"]] == [[1, 3, 5], [7, 9], [10]]


def test_while_qstat_fails_nothing_is_resubmitted(site):
    site.stage("qstat", '[ ! -e "$FLAGS/down" ] || { echo "commlib error" >&2; exit 1; }; exec "$REAL" "$@"')
    one_job(site, "wait_for('go')", resume="run")
    manager = site.start_manager()
    wait_until(site.runs)
    site.flag("down").touch()
    wait_until(lambda: manager.output.count("qstat failed: commlib error") >= 2)
    site.write("go")
    manager.wait()
    assert site.runs() == ["a"] and site.calls("qsub") == 1


def test_tasks_that_ended_together_share_their_accounting_query(site):
    action = "if starts == 1: wait_for('never')"
    steps(site, f'for n in range(4): tk.register_output(str(n), Step(str(n), action={action!r}, resume="run").out)')
    first = site.start_manager()
    wait_until(lambda: len(site.runs()) == 4)
    first.kill()
    grid_engine("qdel", *site.shown())
    wait_until(lambda: not site.shown())
    site.manager()
    assert len(site.runs()) == 8
    assert 1 <= site.calls("qacct") <= 2  # the first listing answers only for the task that asked for it


@pytest.mark.disruptive
def test_a_limit_on_jobs_means_waiting_and_uses_no_retry(site, tmp_path):
    def allow(jobs):
        configuration = re.sub(r"max_u_jobs.*", f"max_u_jobs {jobs}", grid_engine("qconf", "-sconf"))
        (tmp_path / "global").write_text(configuration.partition("\n")[2] + "\n")
        grid_engine("qconf", "-Mconf", tmp_path / "global", check=True)

    site.settings("MAX_SUBMIT_RETRIES = 0")
    steps(site, "for n in '012': tk.register_output(n, Step(n, action='wait_for(\"go\")').out)")
    allow(2)
    try:
        manager = site.start_manager()
        wait_until(lambda: "limit on submitted jobs" in manager.output)
        site.write("go")
        manager.wait()
    finally:
        allow(0)
    assert sorted(site.runs()) == ["0", "1", "2"]


def test_an_unknown_queue_fails_at_once_with_grid_engines_message(site):
    one_job(site, rqmt={"qsub_args": ["-q", "nowhere"]})
    output = site.manager(status=1)
    assert 'unknown queue "nowhere"' in output and "It asked for cpu=1, mem=1" in output
    assert site.calls("qsub") == 1


def test_a_time_out_raises_the_time_although_the_worker_was_killed_outright(site):
    site.settings("""
        PARTITIONS = []

        def update_engine_rqmt(last_rqmt, last_usage):
            return last_rqmt | {"time": 48 * last_usage["out_of_time"]}
    """)
    site.stage("qacct", 'until "$REAL" "$@" 2>/dev/null; do sleep 0.2; done')  # its file is written now and then
    one_job(site, "starts == 2 or time.sleep(600)", resume="run", rqmt={"time": "0:00:08", "partition": "short.q"})
    site.manager()
    assert [round(entry["time"] * 3600) for entry in site.submissions("Step")] == [8, 24 * 3600]  # the queue's h_rt


def test_the_reason_for_waiting_is_shown(site):
    one_job(site, rqmt={"qsub_args": "-l arch=none"})
    manager = site.start_manager()
    wait_until(lambda: re.search("Grid Engine keeps .* waiting: .*arch=none", manager.output))


@pytest.mark.parametrize("clean", [True, False], ids=["auto_clean_eqw", "left-alone"])
def test_a_job_in_error_state_is_cleared_or_shown(site, clean):
    site.settings(f'ENGINE_ARGUMENTS = {{"auto_clean_eqw": {clean}}}')
    folder = site.flag("late")
    one_job(site, rqmt={"qsub_args": ["-i", f"{folder}/input"]})
    manager = site.start_manager()
    wait_until(lambda: f"{folder}/input" in manager.output)
    if clean:
        folder.mkdir()
        (folder / "input").touch()
        manager.wait()
    else:
        wait_until(lambda: "queue_error" in manager.output)
    assert site.calls("qsub") == 1 and len(site.runs()) == clean


@pytest.mark.parametrize("ignored", [False, True], ids=["adopted", "ignore_jobs"])
def test_a_task_that_the_original_queued_is_adopted_unless_it_is_to_be_ignored(site, ignored):
    one_job(site)
    site.sis("manager", answers="s\nn\n")
    folder = site.job("Step").relative_to(site.path)
    options = f"-terse -h -cwd -N lab.{folder.name}.run -j y -o {folder}/engine -S /bin/bash -t 1-1:1".split()
    job = grid_engine("qsub", *options, input=f"{SIS} worker {folder} run\n", cwd=site.path).partition(".")[0]
    site.settings(f'ENGINE_ARGUMENTS = {{"ignore_jobs": ["{job}.1"] * {ignored}}}')
    manager = site.start_manager()
    if not ignored:
        wait_until(lambda: "queue(1)" in manager.output)
        grid_engine("qrls", job)
    manager.wait()
    assert site.runs() == ["a"] and site.calls("qsub") == ignored


def test_the_next_job_of_a_chain_takes_over(site):
    one_job(site, "starts == 2 or (os.kill(os.getppid(), 9), time.sleep(600))", resume="run", rqmt={"chain": 3})
    site.manager()
    wait_until(lambda: not site.shown())
    assert site.runs() == ["a", "a"] and site.calls("qsub") == 3


def test_sis_stop_leaves_a_training_time_to_save_and_drops_its_chain(site):
    script = """
    def on_term(*_):
        time.sleep(1)
        tell("saved")
        sys.exit()
    signal.signal(signal.SIGTERM, on_term)
    tell()
    forever()
    """
    prepare(site, "chain=2, done_file='done', recover=Recovery()", script)
    manager = site.start_manager()
    told(site, "0.0")
    site.sis("stop", "--all")
    assert "stopped by the user" in (site.job("TrainingJob") / "log.run.1").read_text()
    told(site, "saved")
    wait_until(lambda: not site.shown())
    manager.wait(status=1)


def test_a_chain_carries_a_training_over_its_time_limit_with_no_manager(site):
    script = """
    if RUN == 0:
        while not runtime.stop_requested():
            time.sleep(0.05)
        save(5)
    else:
        open(f"{OUT}/done", "w").close()
    tell()
    """
    prepare(site, "chain=3, done_file='done', rqmt={'time': '0:00:30'}, recover=Recovery(warning=22)", script)
    manager = site.start_manager()
    wait_until(site.submit_logs)
    manager.kill()
    assert told(site, "1.0")["UPHILL_LAST_CHECKPOINT"].endswith("step-5")
    wait_until(lambda: not site.shown())
    assert "finished.run.1" in os.listdir(site.job("TrainingJob")) and site.calls("qsub") == 3


@pytest.mark.disruptive
def test_a_spare_takes_the_place_of_a_dead_node_in_the_same_job(site):
    site.settings("HEARTBEAT_TIMEOUT = 8")
    prepare(site, "nodes=2, spare_nodes=1, recover=Recovery(after=0)", "meet()\nRUN or forever()")
    manager = site.start_manager()
    working = [told(site, f"0.{rank}")["host"] for rank in (0, 1)]
    wait_until(lambda: len(workers(site)) == 3)  # the host that is about to die may have yet to start the spare
    remote = {path.suffix[1:] for path in (site.job("TrainingJob") / "engine").glob("*.node?")}
    node = next((host for host in working if host not in remote), working[0])  # that of the job's script, if it works
    cluster("kill-node", node)
    try:
        manager.wait()
    finally:
        cluster("revive-node", node)
    assert node not in [told(site, f"1.{rank}")["host"] for rank in (0, 1)]
    assert len(submissions(site)) == 1
    wait_until(lambda: not site.shown())


def test_hosts_are_avoided_as_far_as_the_job_can_still_run(site):
    one_job(site, rqmt={"avoid": ["node1", "gone", "node3.example"], "nodes": 2} | HELD)
    assert "hostname=!(node3)" in queued_job(site)[1]["hard resource_list"].split(",")


@pytest.mark.disruptive
def test_a_job_on_a_dead_host_is_submitted_again_although_it_stays_listed(site):
    site.settings("HEARTBEAT_TIMEOUT = 3")
    one_job(site, "note(os.uname().nodename); starts == 2 or time.sleep(600)", resume="run")
    manager = site.start_manager()
    wait_until(lambda: len(site.runs()) == 2)
    node = site.runs()[1]
    cluster("kill-node", node)
    try:
        manager.wait()
    finally:
        cluster("revive-node", node)
    assert site.runs().count("a") == 2 and site.runs()[3] != node


@pytest.mark.slow
def test_the_main_recipe_runs_on_two_hosts_without_its_min_nodes(site):
    shutil.copytree(ROOT / "recipes", site / "recipes")
    site.write("config.py", (ROOT / "config.py").read_text().replace(", min_nodes=1", ""))
    site.write("text.txt", (ROOT / "LICENSE").read_text() * 8)
    site.settings('IMPORT_PATHS = ["config", "recipes"]\nENGINE_ARGUMENTS["memory_resources"] = ["h_rss"]')
    site.manager(env={"TEXT": "text.txt"})
    assert "bits per byte" in (site / "output/report.txt").read_text()
    logs = [(site.job("TrainingJob") / f"log.run.1.rank{rank}").read_text() for rank in (0, 1)]
    assert len({re.search(r"host (node\d)", log)[1] for log in logs}) == 2
