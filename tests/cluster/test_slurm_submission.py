"""However sbatch and squeue behave, each task is submitted until it has run, and no more."""

import itertools
import os
import shlex
import shutil
import signal

import pytest
from contracts.engine_contract import steps
from support.harness import SIS, wait_until
from support.slurm_site import slurm

ONE_JOB = 'tk.register_output("a", Step("a").out)'
SOCKET_TIMEOUT = (
    'echo "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation" >&2; exit 1'
)


@pytest.mark.parametrize(
    "fault",
    [f'"$REAL" "$@" >/dev/null; {SOCKET_TIMEOUT}', '"$REAL" "$@" >/dev/null; sleep 600', SOCKET_TIMEOUT],
    ids=["accepted-but-failed", "accepted-but-hung", "not-accepted"],
)
def test_a_lost_reply_leaves_exactly_one_job(site, fault):
    site.settings('ENGINE_ARGUMENTS = {"command_timeout": 10}')
    site.stage("sbatch", f'if first_time fault; then {fault}; fi; exec "$REAL" "$@"')
    steps(site, ONE_JOB)
    site.manager()
    assert site.queue() == [site.slurm_id()]
    assert len(site.submissions("Step")) == 1 and site.runs() == ["a"]


def test_a_banner_and_a_cluster_name_do_not_hide_the_job_id(site):
    site.stage("sbatch", 'echo "sbatch: error: Slurm temporarily unable to accept job, retrying" >&2; '
               'echo "Welcome! 42 nodes are up"; echo "$("$REAL" "$@");testbed"')  # fmt: skip
    steps(site, ONE_JOB)
    site.manager()
    assert site.queue() == [site.slurm_id()]


def test_while_squeue_fails_nothing_is_resubmitted_and_local_work_goes_on(site):
    site.settings("""
        from sisyphus.engines import EngineSelector, LocalEngine
        slurm_engine = engine

        def engine():
            return EngineSelector({"short": LocalEngine(), "long": slurm_engine()}, "long")
    """)
    site.stage(
        "squeue",
        """
        if [ -e "$FLAGS/down" ]; then
            if first_time failed; then echo "Unable to contact slurm controller" >&2; exit 1; fi
            touch "$FLAGS/hanging"
            while [ -e "$FLAGS/down" ]; do sleep 0.1; done
        fi
        exec "$REAL" "$@"
        """,
    )
    steps(
        site,
        """
        tk.register_output("a", Step("cluster", action="wait_for('go')", resume="run").out)
        tk.register_output("b", Step("local", tk.Path("input"), mini_task=True).out)
        """,
    )
    manager = site.start_manager()
    wait_until(site.runs)
    site.flag("down").touch()
    wait_until(site.flag("hanging").exists)
    site.write("input", "text")
    wait_until(lambda: "output/b" in manager.output)
    site.write("go")
    assert "squeue failed" in manager.wait()
    site.flag("down").unlink()
    assert site.runs() == ["cluster", "local"] and site.calls("sbatch") == 1


def test_a_chain_needs_no_queue_query_to_move_on(site):
    site.settings("WAIT_PERIOD_BETWEEN_CHECKS = 3600")
    steps(site, 'tk.register_output("c", Step("c", Step("b", Step("a").out).out).out)')
    site.manager()
    assert site.runs() == ["a", "b", "c"]
    assert site.calls("squeue") <= 1 and site.calls("sacct") == 0


def test_an_squeue_that_lacks_the_option_for_ones_own_jobs_is_asked_by_name(site):
    site.stage(
        "squeue", """case "$*" in *--me*) echo "unrecognized option '--me'" >&2; exit 1;; esac; exec "$REAL" "$@\""""
    )
    steps(site, 'tk.register_output("a", Step("a", rqmt={"sbatch_args": ["--hold"]}).out)')
    manager = site.start_manager()
    wait_until(lambda: "JobHeld" in manager.output or "squeue failed" in manager.output)
    assert "squeue failed" not in manager.output


def test_tasks_that_ended_together_cost_one_accounting_query(site):
    action = "if starts == 1: wait_for('never')"
    steps(site, f'for n in range(6): tk.register_output(str(n), Step(str(n), action={action!r}, resume="run").out)')
    first = site.start_manager()
    wait_until(lambda: len(site.runs()) == 6)
    first.kill()
    slurm("scancel", *site.queue())
    wait_until(lambda: site.queue("%T") == ["CANCELLED"] * 6)
    site.settings("WAIT_PERIOD_BETWEEN_CHECKS = 3600")
    queries = site.calls("squeue")
    site.manager()
    assert len(site.runs()) == 12
    assert (site.calls("squeue") - queries, site.calls("sacct")) == (1, 1)


def test_a_submit_limit_means_waiting_and_uses_no_retry(site):
    site.settings("MAX_SUBMIT_RETRIES = 0")
    steps(site, 'tk.register_output("a", Step("a", args=range(5), rqmt={"qos": "limited"}).out)')
    output = site.manager()
    assert "limit on submitted jobs" in output
    assert sorted(site.runs()) == [f"a {n}" for n in range(5)]
    assert len(site.queue()) == 5


def test_an_unknown_partition_fails_at_once_with_slurms_message(site):
    steps(site, 'tk.register_output("a", Step("a", rqmt={"partition": "nowhere"}).out)')
    assert "invalid partition specified: nowhere" in site.manager(status=1)
    assert site.calls("sbatch") == 1


def test_ids_beyond_the_largest_index_run_exactly_once(site):
    steps(site, 'tk.register_output("a", Step("a", args=range(1, 2501)).out)')
    wanted = {2, 1000, 1001, 2000, 2001, 2500}
    site.python(f"""
        from sisyphus import tk
        tk.config_manager.load_configs()
        (job,) = tk.sis_graph.jobs()
        job._sis_setup_directory()
        for task_id in set(range(1, 2501)) - {wanted}:  # or two cores would start workers for minutes
            open(job._sis_path("finished.run", task_id), "w").close()
    """)
    site.manager()
    assert sorted(site.runs()) == sorted(f"a {n}" for n in wanted)
    assert len(site.queue()) == len(wanted) and site.calls("sbatch") == 3


@pytest.mark.disruptive
def test_an_array_of_2500_is_queued_once_in_three_parts(site):
    steps(site, 'tk.register_output("a", Step("a", args=range(2500), rqmt={"sbatch_args": ["--hold"]}).out)')
    first = site.start_manager()
    wait_until(lambda: len(site.queue()) == 2500)
    first.kill()
    second = site.start_manager()
    queries = site.calls("squeue")
    wait_until(lambda: "queue(1)" in second.output and site.calls("squeue") > queries + 1)
    task_ids = [index + int(tag.split(":")[2]) for index, tag in site.tags()]
    assert sorted(task_ids) == list(range(1, 2501))
    assert site.calls("sbatch") == 3


def test_the_number_of_queued_jobs_stays_within_max_queued(site):
    site.settings('ENGINE_ARGUMENTS = {"max_queued": 2}')
    site.env["SBATCH_PARTITION"] = "a users default that must not win"
    site.stage(
        "sbatch",
        f'"$REAL" "$@"; /usr/bin/squeue -h -r -o %Z | grep -cxF {shlex.quote(str(site.path))} >>"$FLAGS/sizes"; true',
    )
    steps(site, 'tk.register_output("a", Step("a", args=range(5), action="time.sleep(0.5)").out)')
    site.manager()
    assert len(site.runs()) == 5
    assert max(map(int, site.flag("sizes").read_text().split())) <= 2


def test_submissions_keep_to_max_submit_rate(site):
    site.settings('ENGINE_ARGUMENTS = {"max_submit_rate": 0.5}')
    site.stage("sbatch", 'date +%s.%N >>"$FLAGS/times"; exec "$REAL" "$@"')
    steps(site, "for n in range(3): tk.register_output(str(n), Step(str(n)).out)")
    site.manager()
    times = [float(line) for line in site.flag("times").read_text().split()]
    assert len(times) == 3 and times[-1] - times[0] > 2


@pytest.mark.parametrize(
    "moment",
    [
        "kill -9 $PPID; exit 1",
        '"$REAL" "$@"; kill -9 $PPID; exit',
        # The job reaches the queue only after the next manager has given it up and submitted another.
        'cat >"$FLAGS/script"; kill -9 $PPID; until [ -e "$FLAGS/again" ]; do sleep 0.05; done; '
        '"$REAL" "$@" <"$FLAGS/script" >/dev/null; exit',
    ],
    ids=["before-sbatch", "after-sbatch", "during-a-slow-sbatch"],
)
def test_a_manager_killed_while_submitting_never_runs_a_task_twice(site, moment):
    site.stage("sbatch", f'if first_time fault; then {moment}; fi; touch "$FLAGS/again"; exec "$REAL" "$@"')
    steps(site, 'tk.register_output("a", Step("a", args=[1, 2], resume="run").out)')
    site.manager(status=-9)
    site.manager()
    jobs = 4 if "until" in moment else 2
    wait_until(lambda: site.queue("%T") == ["COMPLETED"] * jobs)
    assert sorted(site.runs()) == ["a 1", "a 2"]


def test_after_ctrl_c_in_a_command_that_hangs_the_job_is_picked_up_and_not_submitted_again(site):
    hang = 'touch "$FLAGS/hanging"; exec sleep 999'
    site.stage("sbatch", f'"$REAL" "$@"; {hang}')
    steps(site, 'tk.register_output("a", Step("a", action="wait_for(\'go\')").out)')
    for _ in ("sbatch", "squeue"):
        manager = site.start_manager()
        wait_until(site.flag("hanging").exists)
        os.killpg(manager.pid, signal.SIGINT)
        assert "Traceback" not in manager.wait(128 + signal.SIGINT)
        site.flag("hanging").unlink()
        site.stage("squeue", f'if first_time query; then exec "$REAL" "$@"; fi; {hang}')
    site.stage("squeue")
    manager = site.start_manager()
    wait_until(lambda: "running" in manager.output)
    site.write("go")
    manager.wait()
    assert site.runs() == ["a"] and site.calls("sbatch") == 1


@pytest.mark.parametrize("on_record", [True, False], ids=["on-record", "killed-before-its-submit-log"])
def test_a_task_that_the_original_queued_is_adopted(site, on_record):
    site.settings("def check_engine_limits(rqmt, task):\n    task._job.set_env('FROM_HOOK', 'h')\n    return rqmt")
    steps(site, 'tk.register_output("a", Step("a", action="note(os.environ[\'FROM_HOOK\'])").out)')
    site.sis("manager", answers="s\nn\n")
    folder = site.job("Step").relative_to(site.path)
    logs = f"{folder}/engine/%x.%A.%a"
    call = f"--wrap=srun -o {logs} {SIS} worker {folder} run"
    options = ["-J", f"lab.{folder.name}.run", "-a", "1-1:1", "-o", f"{logs}.batch", call]
    job = slurm("sbatch", "--parsable", "--hold", *options, cwd=site.path)
    entry = {"cpu": 1, "mem": 1.0, "time": 1.0, "engine_name": "slurm", "engine_info": [([1], job)]}
    if on_record:
        site.write(f"{folder}/submit_log.run", f"{([1], entry)!r}\n")
    manager = site.start_manager()
    wait_until(lambda: "queue(1)" in manager.output)
    slurm("scontrol", "release", job)
    manager.wait()
    assert site.runs() == ["a", "h"] and site.calls("sbatch") == 0


def test_short_tasks_share_an_allocation_and_keep_their_own_verdicts(site):
    site.settings('ENGINE_ARGUMENTS = {"bundle": 3}')
    steps(
        site,
        """
        for n in range(4):
            action = f"wait_for('go'); note('+'); print('log of {n}'); time.sleep(0.3); note('-'); assert {n} != 1"
            tk.register_output(str(n), Step(f"job {n}", action=action).out)
        tk.register_output("array", Step("array", args=[1, 2], action="wait_for('go')").out)
        tk.register_output("long", Step("long", rqmt={"time": 5}).out)
        """,
    )
    manager = site.start_manager()
    wait_until(lambda: len(site.queue()) == 3)  # or the first bundle might work off what the second is meant for
    site.write("go")
    manager.wait(status=1)
    assert site.queue("%l") == ["3:01:00", "3:01:00", "5:00:00"]
    names = sorted(line for line in site.runs() if line not in "+-")
    assert names == ["array 1", "array 2", "job 0", "job 1", "job 2", "job 3", "long"]
    assert sorted(path.name for path in (site / "output").iterdir()) == ["0", "2", "3", "array", "long"]
    (failed,) = site.path.glob("work/lab/*/error.run.1")
    assert "log of 1" in failed.with_name("log.run.1").read_text()
    assert "log of 0" not in failed.with_name("log.run.1").read_text()
    at_once = itertools.accumulate(int(f"{line}1") for line in site.runs() if line in "+-")
    assert max(at_once) <= 2  # one from each bundle


def test_a_bundle_starts_although_its_first_members_folder_is_gone(site):
    site.settings('ENGINE_ARGUMENTS = {"bundle": 2}')
    steps(site, 'for n in "ab": tk.register_output(n, Step(n, rqmt={"sbatch_args": ["--hold"]}).out)')
    manager = site.start_manager()
    wait_until(lambda: len(site.submit_logs()) == 2 and site.queue())
    manager.kill()
    first = min(site.path.glob("work/.uphill/pools/*/waiting/*")).read_text()
    shutil.rmtree(next(job for job in site.jobs("Step") if job.name in first))
    slurm("scontrol", "release", *site.queue())
    wait_until(lambda: site.queue("%T") == ["COMPLETED"])
    assert len(site.runs()) == 1


def test_surplus_workers_of_a_running_array_leave_without_a_query(site):
    steps(site, 'tk.register_output("a", Step("a", args=[1, 2], action="wait_for(\'go\')").out)')
    manager = site.start_manager()
    wait_until(lambda: len(site.runs()) == 2)
    manager.kill()
    queries = site.calls("squeue")
    slurm("/usr/bin/sbatch", "--wait", site.job("Step") / "sbatch.sh", env=os.environ | site.env)
    assert len(site.runs()) == 2 and site.calls("squeue") <= queries + 1  # the manager's last may be late


def test_a_submission_that_waited_is_dropped_if_another_manager_took_it_over(site):
    site.settings('ENGINE_ARGUMENTS = {"max_queued": 1}')
    steps(site, 'tk.register_output("a", Step("a", args=[1, 2], action="wait_for(\'go\')").out)')
    manager = site.start_manager()
    wait_until(site.runs)
    site.python(f"""
        from sisyphus.store.job_folder import JobFolder
        from sisyphus.store.records import Policy
        from sisyphus.attempts.verdicts import WITHDRAWN, cancel_unclaimed

        files = JobFolder({str(site.job("Step"))!r}).task("run", 2)
        assert cancel_unclaimed(files, 1, Policy(), files.history(), WITHDRAWN)
        open(files.path("finished"), "w").close()
    """)
    site.write("go")
    manager.wait()
    assert site.runs() == ["a 1"] and site.calls("sbatch") == 1


@pytest.mark.parametrize("stopped", ["running", "waiting"])
def test_stopping_one_job_of_a_bundle_leaves_the_others(site, stopped):
    site.settings('ENGINE_ARGUMENTS = {"bundle": 2}')
    steps(
        site,
        'for n in "ab": job = Step(n, action="wait_for(\'go\')"); job.add_alias(n); tk.register_output(n, job.out)',
    )
    manager = site.start_manager()
    (running,) = wait_until(site.runs)
    (waiting,) = {"a", "b"} - {running}
    name, other = (running, waiting) if stopped == "running" else (waiting, running)
    assert f"Stopped {name}." in site.sis("stop", name)
    site.write("go")
    manager.wait(status=1)
    assert os.listdir(site / "output") == [other] and site.calls("sbatch") == 1


def test_stopping_all_jobs_of_a_bundle_cancels_it(site):
    site.settings('ENGINE_ARGUMENTS = {"bundle": 2}')
    steps(site, 'for n in "ab": tk.register_output(n, Step(n, rqmt={"sbatch_args": ["--hold"]}).out)')
    manager = site.start_manager()
    wait_until(lambda: len(site.submit_logs()) == 2 and site.queue())
    manager.kill()
    site.sis("stop", "--all")
    assert site.queue("%T") == ["CANCELLED"]
