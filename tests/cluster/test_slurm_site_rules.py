"""Sites have rules of their own, and users have options of their own."""

import os
import re
import signal
from pathlib import Path

import pytest
from contracts.engine_contract import steps
from support.harness import wait_until
from support.slurm_site import slurm

HELD = 'tk.register_output("a", Step("a", rqmt={"sbatch_args": ["--hold"]}).out)'
LOST_REPLY = 'echo "Socket timed out on send/recv operation" >&2; exit 1'


def look_twice(site, manager):
    """Until a manager has acted on a listing of its own."""
    queries = site.calls("squeue")
    wait_until(lambda: "queue(" in manager.output and site.calls("squeue") > queries + 2)


@pytest.mark.parametrize("bundle", [1, 20])
def test_a_job_is_found_after_a_lost_reply_whatever_its_comment_name_and_output(site, bundle):
    site.settings(f"ENGINE_ARGUMENTS = {{'bundle': {bundle}}}")
    site.stage("sbatch", f'"$REAL" "$@" >/dev/null; {LOST_REPLY}')
    rqmt = {"sbatch_args": ["--hold", "--comment", '{"app": "torch"}', "-J", "mine", "-o", "/dev/null"]}
    steps(site, f"for n in range({bundle}): tk.register_output(str(n), Step(str(n), rqmt={rqmt}).out)")
    first = site.start_manager()
    wait_until(lambda: len(site.submit_logs()) == bundle and site.queue())
    first.kill()
    assert site.queue("%j %k") == ['mine {"app": "torch"}']
    slurm("scontrol", "update", f"JobId={site.queue()[0]}", "Comment=by the site")
    look_twice(site, site.start_manager())
    assert site.calls("sbatch") == 1
    slurm("scontrol", "release", *site.queue())
    wait_until(site.runs)


def test_a_job_with_its_tag_in_the_comment_as_earlier_releases_queued_it_is_ours(site):
    site.stage(
        "sbatch",
        """
        for word; do case $word in --input=*) tag=${word##*/};; esac; done
        exec "$REAL" "$@" --input=/dev/null --comment="$tag and the user's words" --job-name=another
        """,
    )
    steps(site, HELD)
    first = site.start_manager()
    wait_until(site.submit_logs)
    first.kill()
    second = site.start_manager()
    look_twice(site, second)
    second.kill()
    site.sis("stop", "--all")
    assert site.queue("%T") == ["CANCELLED"] and site.calls("sbatch") == 1


def test_waiting_at_a_submit_limit_leaves_no_file_for_each_try(site):
    site.stage("sbatch", 'echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1')
    steps(site, HELD)
    site.start_manager()
    wait_until(lambda: site.calls("sbatch") >= 3)
    assert len(list((site.job("Step") / "engine").glob("uphill:*"))) == 1


def test_a_job_that_the_sites_sbatch_sends_to_another_cluster_is_followed_and_cancelled_there(site):
    site.stage("scontrol", '"$REAL" "$@" | sed s/testbed/login/')
    site.stage("sbatch", 'echo "$("$REAL" "$@");testbed"')
    for command in ("squeue", "scancel"):
        site.stage(command, 'case "$1" in --clusters=testbed) shift; exec "$REAL" "$@";; esac')
    steps(site, HELD)
    for _ in ("the one that submits", "the next"):
        manager = site.start_manager()
        wait_until(lambda manager=manager: "JobHeld" in manager.output)
        look_twice(site, manager)
        manager.kill()
    site.sis("stop", "--all")
    assert site.queue("%T") == ["CANCELLED"] and site.calls("sbatch") == 1


def test_an_squeue_that_refuses_our_options_ends_the_manager_with_the_cause(site):
    site.stage("squeue", "echo \"squeue: unrecognized option '--array'\" >&2; exit 1")
    steps(site, HELD)
    output = site.manager(status=1)
    assert "unrecognized option '--array'" in output and "Slurm 20.02 or later" in output
    assert "asking again" not in output
    assert "squeue does not understand" in site.sis("doctor", status=1)


def test_while_one_sbatch_hangs_other_tasks_run_here_and_on_the_cluster(site):
    site.settings("""
        from sisyphus.engines import EngineSelector, LocalEngine
        ENGINE_ARGUMENTS = {"command_timeout": 3600}
        slurm_engine = engine

        def engine():
            return EngineSelector({"short": LocalEngine(), "long": slurm_engine()}, "long")
    """)
    site.stage("sbatch", 'if first_time hanging; then until [ -e "$FLAGS/go" ]; do sleep 0.1; done; fi; "$REAL" "$@"')
    steps(
        site,
        """
        tk.register_output("a", Step("first").out)
        tk.register_output("b", Step("second", Step("local", tk.Path("input"), mini_task=True).out).out)
        """,
    )
    manager = site.start_manager()
    wait_until(site.flag("hanging").exists)
    site.write("input", "text")
    wait_until(lambda: "output/b" in manager.output)
    site.flag("go").touch()
    manager.wait()
    assert site.runs() == ["local", "second", "first"] and site.calls("sbatch") == 2


def test_an_sbatch_that_hangs_does_not_outlive_its_manager(site):
    site.stage("sbatch", 'echo $$ >"$FLAGS/draft-pid"; mv "$FLAGS/draft-pid" "$FLAGS/pid"; exec sleep 999')
    steps(site, HELD)
    manager = site.start_manager()
    wait_until(site.flag("pid").exists)
    os.kill(manager.pid, signal.SIGTERM)
    wait_until(lambda: not Path(f"/proc/{site.flag('pid').read_text().strip()}/cwd").exists())


def test_cpus_and_memory_can_be_asked_for_by_gpu_for_a_task_and_for_a_partition(site):
    site.settings("""
        CLEANUP_ENVIRONMENT = False
        PARTITIONS[1] = Partition("gpu-11g", gpu_mem=11, sbatch_args="--mem-per-gpu=300M --cpus-per-gpu=1")
    """)
    site.env |= {"SBATCH_MEM_PER_GPU": "7M", "SBATCH_CPUS_PER_GPU": "5"}
    action = "note(f\"{os.environ['SLURM_CPUS_ON_NODE']} {os.environ.get('SLURM_MEM_PER_GPU')}\")"
    steps(
        site,
        f"""
        for name, rqmt in dict(
            partition=dict(gpu=2),
            task=dict(gpu=1, gpu_mem=24, sbatch_args=["--mem-per-gpu", "400M", "--cpus-per-gpu=3"]),
            without=dict(partition="gpu-11g"),
        ).items():
            tk.register_output(name, Step(name, action={action!r}, rqmt=rqmt).out)
        """,
    )
    site.manager()
    assert sorted(line for line in site.runs() if line[0].isdigit()) == ["1 None", "2 300", "3 400"]


def test_the_time_in_sbatch_args_is_the_one_that_the_task_is_told(site):
    rqmt = {"time": 1, "sbatch_args": ["-t", "2-12"]}
    steps(site, f'tk.register_output("a", Step("a", action="note(str(runtime.remaining_time()))", rqmt={rqmt}).out)')
    site.manager()
    assert site.queue("%l") == ["2-12:00:00"] and float(site.runs()[1]) > 59 * 3600


@pytest.mark.disruptive
def test_an_exclusive_task_has_all_cpus_of_its_node(site):
    site.settings("CLEANUP_ENVIRONMENT = False")
    action = "note(os.environ['SLURM_CPUS_ON_NODE'])"
    steps(site, f'tk.register_output("a", Step("a", action={action!r}, rqmt={{"exclusive": True}}).out)')
    site.manager()
    assert site.runs() == ["a", "16"]


def test_init_drafts_settings_that_pass_the_doctor_and_run_on_the_cluster(site):
    (site / "settings.py").unlink()
    site.sis("init", "--slurm")
    settings = (site / "settings.py").read_text()
    assert re.findall(r"Partition\('(\S+)'", settings)[:4] == ["cpu", "gpu-11g", "gpu-24g", "gpu-80g"]
    assert "Partition('gpu-80g', gpus_per_node=4, gpu_mem=None, max_time=24, max_mem=64)" in settings
    assert "Partition gpu-80g is as declared" in site.sis("doctor")
    site.sis("manager", "config.py")
    assert (site / "output/words.txt").read_text() == "5\n" and site.queue("%P") == ["cpu"]


@pytest.mark.parametrize("gateway", [None, "node1"])
def test_a_usage_error_of_sbatch_refuses_one_task_and_the_others_run(site, gateway):
    site.settings(f"ENGINE_ARGUMENTS = {{'gateway': {gateway!r}}}")
    steps(
        site,
        """
        for args in ("--time=1h", "--mem-per-gpus=3G", "--mem=2.5G"):
            tk.register_output(args, Step(args, rqmt={"sbatch_args": args}).out)
        tk.register_output("good", Step("good").out)
        """,
    )
    output = site.manager(status=1)
    assert site.runs() == ["good"] and "gave no job id" not in output
    assert all(words in output for words in ("Invalid --time", "unrecognized option", "Invalid --mem"))


def test_a_task_whose_options_ask_for_no_gpus_gets_none(site):
    rqmt, action = {"gpu": 1, "sbatch_args": "--gres=gpu:0"}, "note(repr(os.environ['CUDA_VISIBLE_DEVICES']))"
    steps(site, f'tk.register_output("a", Step("a", action={action!r}, rqmt={rqmt}).out)')
    site.manager()
    assert site.runs() == ["a", "''"]
