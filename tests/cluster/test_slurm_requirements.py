"""Requirements become partitions, options and variables."""

import json
import re
import shutil
import subprocess

import pytest
from contracts.engine_contract import steps
from support.harness import ROOT, wait_until
from support.slurm_site import IS_TRIXIE, slurm

LADDER = """
def check_engine_limits(rqmt, task):
    gpu_mem = rqmt.get("gpu_mem", 0)
    rqmt["sbatch_args"] = ["-p", "gpu-80g" if gpu_mem > 24 else "gpu-24g" if gpu_mem > 11 else "gpu-11g"]
    return rqmt
"""
KEEP_SLURM_VARIABLES = "CLEANUP_ENVIRONMENT = False\n"


def noting(*variables):
    return f"note(json.dumps([self.name, *(os.environ.get(key) for key in {variables!r})]))"


def noted(site):
    return sorted(json.loads(line) for line in site.runs() if line.startswith("["))


@pytest.mark.parametrize("settings", ["", LADDER], ids=["table", "ladder"])
def test_gpu_memory_picks_the_partition_and_its_variables(site, settings):
    site.settings(settings)
    steps(
        site,
        f"""
        for mem in (11, 20, 80, 96):
            rqmt = {{"gpu": 1, "gpu_mem": mem}}
            job = Step(str(mem), action={noting("NCCL_NET", "CUDA_VISIBLE_DEVICES")!r}, rqmt=rqmt)
            tk.register_output(str(mem), job.out)
        """,
    )
    output = site.manager(status=1)
    assert [row[:2] for row in noted(site)] == [["11", "Socket"], ["20", "RoCE"], ["80", "IB"]]
    assert all(re.fullmatch("[0-3]", row[2]) for row in noted(site))
    assert site.queue("%P") == ["gpu-11g", "gpu-24g", "gpu-80g"]
    assert "gpu-80g: gpu_mem=96 is more than its 80 GB" in output


@pytest.mark.disruptive
def test_with_a_list_the_variables_follow_the_partition_where_the_job_starts(site):
    slurm("scontrol", "create", "PartitionName=closed", "Nodes=ALL", "State=DOWN")
    try:
        site.settings('PARTITIONS.append(Partition("closed", gpus_per_node=4, env={"NCCL_NET": "wrong"}))')
        rqmt = {"gpu": 1, "partition": ["closed", "gpu-24g"], "sbatch_args": ["--hold"]}
        steps(site, f'tk.register_output("a", Step("a", action={noting("NCCL_NET")!r}, rqmt={rqmt}).out)')
        manager = site.start_manager()
        wait_until(lambda: site.queue("%P") == ["closed,gpu-24g"])
        wait_until(lambda: "waiting: JobHeld" in manager.output)  # the reason is shown
        slurm("scontrol", "release", site.queue()[0])
        manager.wait()
    finally:
        subprocess.run(["scontrol", "delete", "PartitionName=closed"])
    assert noted(site) == [["a", "RoCE"]]


def test_a_deadline_that_cannot_be_met_fails_at_once(site):
    steps(site, 'tk.register_output("a", Step("a", rqmt={"begin": "now+3", "deadline": "now+10minutes"}).out)')
    # Newer versions see it at submission.
    assert ("Requested time limit is invalid" if IS_TRIXIE else "ended as DEADLINE") in site.manager(status=1)
    assert site.calls("sbatch") == 1


def test_a_cluster_file_reaches_the_worker_through_a_gateway(site):
    site.write("site.toml", '[[partition]]\nname = "gpu-24g"\ngpu_mem = 24\nenv = { NCCL_NET = "from the file" }\n')
    site.settings("""
        PARTITIONS = None
        ENGINE_ARGUMENTS = {"gateway": "node1", "job_name_mapping": lambda name: "mapped/" + name}
    """)
    steps(site, f'tk.register_output("a", Step("a", action={noting("NCCL_NET")!r}, rqmt={{"gpu": 1}}).out)')
    site.manager(env={"UPHILL_CLUSTER": "site.toml"})
    assert noted(site) == [["a", "from the file"]]
    assert site.calls("sbatch") == 0
    assert site.queue("%P %B %j")[0].endswith(f" mapped.lab.{site.job('Step').name}.run")


def test_requirements_become_options_and_text_stays_text(site):
    comment = 'it\'s "$(touch pwned)" #1 \\ %j'
    account = "team" if IS_TRIXIE else "root"
    rqmt = {
        "gpu": 2,
        "gpu_bind": "closest",
        "nodelist": ["node2"],
        "exclude": "node1",
        "begin": "now+1hour",
        "deadline": "now+5hours",
        "account": account,
        "comment": comment,
        "mail_user": "root@localhost",
        "mail_type": ["END", "FAIL"],
        "time": "0:00:20",
        "mem": "1500M",
        "sbatch_args": "--nice=7",
    }
    steps(site, f'tk.register_output("a", Step("a", action={noting("CUDA_VISIBLE_DEVICES")!r}, rqmt={rqmt!r}).out)')
    manager = site.start_manager()
    (job,) = wait_until(site.queue)
    shown = slurm("scontrol", "show", "job", job)
    wanted = f"ReqNodeList=node2 ExcNodeList=node1 Account={account} MailUser=root@localhost MailType=END,FAIL"
    for fact in [*wanted.split(), "TimeLimit=00:01:00", "MinMemoryNode=2G", "Nice=7", "Requeue=0", "gpu:2"]:
        assert fact in shown
    assert "Deadline=N/A" not in shown
    wait_until(lambda: site.queue("%r") == ["BeginTime"])
    assert site.queue("%k") == [comment]

    by_hand = slurm("sbatch", "--parsable", "--hold", site.job("Step") / "sbatch.sh")
    assert slurm("squeue", "-h", "-j", by_hand, "-o", "%k") == comment
    assert len(set(site.tags())) == 1
    slurm("scontrol", "update", f"job={job}", "starttime=now")
    manager.wait()
    assert len(noted(site)[0][1].split(",")) == 2
    assert not (site / "pwned").exists()


def test_a_setup_under_an_odd_path_runs(site):
    site.path = site.path.rename(site.path.with_name("it's a sétup %j $HOME"))
    steps(site, 'tk.register_output("a", Step("a", args=[1, 2]).out)')
    site.manager()
    assert sorted(site.runs()) == ["a 1", "a 2"]


def test_an_outer_allocation_does_not_leak_and_one_worker_has_all_cpus(site):
    site.settings(KEEP_SLURM_VARIABLES)
    action = noting("SLURM_CPUS_PER_TASK", "SLURM_STEP_NUM_TASKS", "SLURM_MEM_PER_CPU")
    site.stage("sbatch", 'echo "$SLURM_CONF" >"$FLAGS/conf"; exec "$REAL" "$@"')
    steps(site, f'tk.register_output("a", Step("a", action={action!r}, rqmt={{"cpu": 8}}).out)')
    outer = {"SLURM_CPU_BIND": "mask_cpu:0xF0000", "SLURM_MEM_PER_CPU": "77", "SLURM_CPUS_PER_TASK": "3"}
    site.manager(env=outer | {"SRUN_CPUS_PER_TASK": "3", "SQUEUE_STATES": "S", "SLURM_CONF": "/etc/slurm/./slurm.conf"})
    assert noted(site) == [["a", "8", "1", None]]
    assert site.flag("conf").read_text() == "/etc/slurm/./slurm.conf\n"
    steps_cpus = ("sacct", "-nP", "-j", f"{site.slurm_id()}.0", "-o", "JobID,AllocCPUS")
    wait_until(lambda: f"{site.slurm_id()}.0|8" in slurm(*steps_cpus))


def test_the_script_can_be_submitted_by_hand_and_each_attempt_has_a_banner(site):
    steps(site, 'tk.register_output("a", Step("a", action="assert starts == 2", tries=1).out)')
    git = ["git", "-C", site / "recipe", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init", "-q"], ["add", "lab.py"], ["commit", "-qm", "Add the recipe"]):
        subprocess.run([*git, *arguments], check=True)
    commit = slurm(*git, "rev-parse", "--short=12", "HEAD")
    site.manager(status=1)
    folder = site.job("Step")
    first_log = (folder / "log.run.1").read_text()
    assert re.search(
        rf"slurm-{site.slurm_id()}\.0 on node\d, recipes at {commit}, .* \d\d:\d\d:\d\d, Uphill \d", first_log
    )

    slurm("sbatch", "--wait", "sbatch.sh", cwd=folder)
    assert site.runs() == ["a"]
    for name in ("error.run.1", "log.run.1"):
        (folder / name).unlink()
    with (site / "recipe/lab.py").open("a") as recipe:
        recipe.write("# edited\n")
    slurm("sbatch", "--wait", "sbatch.sh", cwd=folder)
    site.manager()
    assert site.runs() == ["a", "a"]
    assert f"recipes at {commit} (dirty), attempt 2" in (folder / "log.run.1").read_text()


def test_multi_node_slots_start_one_worker_on_each_host(site):
    action = "note(json.dumps([os.uname().nodename, sorted(gs.active_engine.get_job_node_hostnames())]))"
    steps(site, f'tk.register_output("a", Step("a", action={action!r}, rqmt={{"multi_node_slots": 3}}).out)')
    site.manager()
    hosts = ["node1", "node2", "node3"]
    assert noted(site) == [[host, hosts] for host in hosts]


@pytest.mark.essential
@pytest.mark.slow
def test_the_main_recipe_runs_on_two_hosts_with_the_same_ids(site):
    shutil.copytree(ROOT / "recipes", site / "recipes")
    shutil.copy(ROOT / "config.py", site.path)
    site.write("text.txt", (ROOT / "LICENSE").read_text() * 8)
    list_ids = "from sisyphus import tk; tk.config_manager.load_configs(); print(sorted(tk.sis_graph.jobs()))"
    site.env["TEXT"] = "text.txt"
    shutil.copy(ROOT / "settings.py", site.path)
    local_ids = site.python(list_ids)

    site.settings('IMPORT_PATHS = ["config", "recipes"]')
    assert site.python(list_ids) == local_ids  # later the graph also has a job for each checkpoint
    site.manager()
    assert "bits per byte" in (site / "output/report.txt").read_text()
    logs = [(site.job("TrainingJob") / f"log.run.1.rank{rank}").read_text() for rank in (0, 1)]
    assert len({re.search(r"host (node\d)", log)[1] for log in logs}) == 2
    assert all(f"rank {rank} of 2" in log for rank, log in enumerate(logs))
    assert "gpu-11g" in site.queue("%P")


def test_a_folder_whose_name_slurm_would_garble_is_refused(site):
    site.settings("WORK_DIR = 'back\\\\slash'")
    steps(site, 'tk.register_output("a", Step("a").out)')
    assert "Rename that folder" in site.manager(status=1) and site.runs() == []
