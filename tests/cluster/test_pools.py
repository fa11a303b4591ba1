"""Pools on the real Slurm and Grid Engine."""

import ast
import json
import os
import pwd
import re
import shutil
import textwrap

import pytest
from contracts.engine_contract import EngineContract, steps
from contracts.team_contract import ColleagueContract, CopyContract, TakeOverContract
from support.harness import SIS, wait_until
from support.images import build_image
from support.ordinary_users import COLLEAGUE, OWNER
from support.sge_site import grid_engine
from support.slurm_site import IS_TRIXIE, cluster, restore, slurm

from sisyphus.engines.batch.scheduler import key_of

CONTRACTS_POOLS = "[Pool(cpu=4, mem=8, time=9, idle=5), Pool(cpu=4, mem=8, time=9, gpu=4, idle=5)]"
TOLD = "note(f'@ {self.name} {os.uname().nodename} ' + os.environ.get('CUDA_VISIBLE_DEVICES', ''))"


def pooled(site, pools="Pool(cpu=4, mem=8, time=2, idle=600)", more=""):
    site.settings(f"from sisyphus.engines import Pool\nENGINE_ARGUMENTS['pool'] = {pools}\n{more}")
    return site


def jobs(site, **arguments):
    """Each is a Step with these further arguments, an alias and an output."""
    lines = (f"job = Step({name!r}, {text}); job.add_alias({name!r})" for name, text in arguments.items())
    steps(site, "\n".join(f"{line}; tk.register_output(job.name, job.out)" for line in lines))


def allocations(site, states="all"):
    return [line.split()[1:] for line in site.queue("%j %i %T %N", states) if line.startswith("uphill.Pool.")]


def outputs(site):
    return sorted(os.listdir(site / "output"))


def requests_of(site, name):
    return [ast.literal_eval(line)[1] for line in (site / f"alias/{name}/submit_log.run").read_text().splitlines()]


@pytest.mark.essential
def test_tasks_that_fit_share_an_allocation_and_the_others_are_jobs_of_their_own(site):
    cpus, gpus = "Pool(cpu=4, mem=8, time=2, max_allocations=1, idle=5)", "Pool(cpu=4, mem=8, time=2, gpu=3, idle=5"
    pooled(site, f"[{cpus}, {gpus}, max_allocations=1, partition='gpu-24g')]")
    both = f"{TOLD}; note(os.environ['NCCL_NET']); wait_for('go')"
    # It holds its allocation, which a slow machine might otherwise let idle out between two tasks.
    fails = "write(gs.BASE_DIR + '/held'); wait_for('go'); print('its own words'); assert False"
    jobs(
        site,
        fails=f"action={fails!r}",
        array="args=[1, 2, 3], action='wait_for(\"held\")'",
        later="job.out",
        one_gpu=f"action={both!r}, rqmt={{'gpu': 1}}",
        two_gpus=f"action={both!r}, rqmt={{'gpu': 2, 'gpu_mem': 20}}",
        large_gpu="rqmt={'gpu': 1, 'gpu_mem': 40}",
        long="rqmt={'time': 2}",
        commented="rqmt={'sbatch_args': ['--comment=mine']}",
        apart="rqmt={'pool': False}",
    )
    plan = json.loads(site.sis("plan", "--json"))
    assert [(pool["partition"], pool["tasks"]) for pool in plan["pools"]] == [("cpu", 5), ("gpu-24g", 2)]
    assert not (site / "work").exists()

    manager = site.start_manager()
    wait_until(lambda: site.runs().count("RoCE") == 2)  # side by side, with their partition's variables
    wait_until(lambda: "later" in site.runs())
    site.write("go")
    manager.wait(status=1)
    assert outputs(site) == ["apart", "array", "commented", "large_gpu", "later", "long", "one_gpu", "two_gpus"]
    assert len(site.runs()) == len(set(site.runs())) + 1 and site.calls("sbatch") == 2 + 4
    assert len(allocations(site)) == 2 and "mine" in site.queue("%k")
    shares = sorted(line.split()[3].split(",") for line in site.runs() if line.startswith("@"))
    assert sorted(map(len, shares)) == [1, 2] and len({*shares[0], *shares[1]}) == 3
    (failed,) = site.path.glob("work/lab/*/error.run.1")
    assert [log.parent for log in site.path.glob("work/lab/*/log.*") if "own words" in log.read_text()] == [
        failed.parent
    ]

    wait_until(lambda: {state for _, state, _ in allocations(site)} == {"COMPLETED"})  # with no manager
    pools = {pool["partition"]: pool for pool in json.loads(site.sis("report", "--json"))["pools"]}
    assert [(pools[name]["allocations"], pools[name]["tasks"]) for name in ("cpu", "gpu-24g")] == [(1, 5), (1, 2)]
    assert 0 < pools["gpu-24g"]["gpu_fill"] < 1 and pools["gpu-24g"]["gpu_hours"] > 0
    assert re.search(r"gpu-24g.* \d+%", site.sis("report"))


def test_a_new_manager_finds_the_pool_and_a_stop_or_a_limit_strikes_one_task_alone(site):
    pooled(site)
    hog = "hoard = b'x' * 1100 * 2**20; starts == 1 and wait_for('never')"
    jobs(site, a="action='wait_for(\"go\")'", b="action='wait_for(\"go\")'", hog=f"action={hog!r}, resume='run'")
    first = site.start_manager()
    wait_until(lambda: {"a", "b", "hog"} <= set(site.runs()))
    first.kill()
    assert "Stopped a." in site.sis("stop", "a")
    second = site.start_manager()
    wait_until(lambda: site.runs().count("hog") == 2)
    site.write("go")
    second.wait(status=1)
    assert outputs(site) == ["b", "hog"] and site.runs().count("b") == 1 and site.calls("sbatch") == 1
    assert [one["mem"] for one in requests_of(site, "hog")] == [1, 2]
    log = (site / "alias/hog/log.run.1").read_text()
    assert "its limit is 1 GB" in log and "Interrupted: it exceeded its memory limit" in log


def test_slurms_variables_give_a_task_its_share(site):
    pooled(site, "Pool(cpu=4, mem=8, time=2, gpu=3, partition='gpu-24g')", "CLEANUP_ENVIRONMENT = False")
    names = ["CPUS_PER_TASK", "CPUS_ON_NODE", "JOB_CPUS_PER_NODE", "MEM_PER_NODE", "GPUS_ON_NODE"]
    action = f"note(' '.join(os.environ['SLURM_' + name] for name in {names}))"
    jobs(site, a=f"action={action!r}, rqmt={{'cpu': 2, 'mem': 3, 'gpu': 1}}")
    site.start_manager().wait()
    assert "2 2 2 3072 1" in site.runs() and len(allocations(site)) == 1


def test_on_grid_engine_a_task_at_its_time_limit_gets_more_in_the_same_allocation(sge_site):
    site = pooled(sge_site, "Pool(cpu=2, mem=4, time=2, max_allocations=1, idle=600)")
    slow = "action='starts == 1 and wait_for(\"never\")', resume='run', rqmt={'time': '0:0:10'}"
    jobs(site, slow=slow, after="job.out", array="args=[1, 2, 3]")
    site.manager()
    assert outputs(site) == ["after", "array", "slow"] and site.calls("qsub") == 1
    assert [round(one["time"] * 3600) for one in requests_of(site, "slow")][:2] == [10, 20]
    assert "reached its time limit of 10 s" in (site / "alias/slow/log.run.1").read_text()


@pytest.mark.slow
def test_a_chain_needs_one_allocation_and_a_backlog_the_most_that_are_allowed(site):
    pooled(site, "Pool(cpu=1, mem=1, time=2, max_allocations=3, idle=600)")
    jobs(site, a="", **dict.fromkeys("bcde", "job.out"))
    site.manager()
    assert site.runs() == list("abcde") and site.calls("sbatch") == 1
    jobs(site, **dict.fromkeys("vwxyz", "action='wait_for(\"go\")'"))
    manager = site.start_manager()
    wait_until(lambda: len(site.runs()) == 5 + 3)
    assert "waits for room in its pool" in site.sis("why", min(set("vwxyz") - set(site.runs())))
    site.write("go")
    manager.wait()
    assert site.calls("sbatch") == 3


@pytest.mark.slow
def test_queued_allocations_that_nobody_needs_are_cancelled(site):
    pooled(site, "Pool(cpu=1, mem=1, time=2, max_allocations=2, idle=600)")
    site.stage("sbatch", 'first_time free && exec "$REAL" "$@"; exec "$REAL" "$@" --hold')
    jobs(site, **dict.fromkeys("abc", "action='wait_for(\"go\")'"))
    manager = site.start_manager()
    wait_until(lambda: site.runs() and allocations(site, "PENDING"))
    site.write("go")
    manager.wait()
    assert sorted(one[1] for one in allocations(site)) == ["CANCELLED", "RUNNING"]


@pytest.mark.slow
def test_a_task_starts_only_where_its_time_still_fits(site):
    pooled(site, "Pool(cpu=1, mem=1, time='0:03:00', max_allocations=1, idle=600)")
    jobs(site, a="action='time.sleep(62)', rqmt={'time': '0:02:00'}", b="job.out, rqmt={'time': '0:02:00'}")
    site.manager()
    assert site.runs() == ["a", "b"] and site.calls("sbatch") == 2


@pytest.mark.slow
def test_a_higher_max_allocations_reaches_the_tasks_that_wait(site):
    pooled(site, "Pool(cpu=1, mem=8, time=2, max_allocations=1, idle=600)")
    jobs(site, **dict.fromkeys("abc", "action='wait_for(\"go\")'"))
    first = site.start_manager()
    wait_until(lambda: site.runs() and len(list(site.path.glob("work/lab/*/submit_log.run"))) == 3)
    first.kill()
    pooled(site, "Pool(cpu=1, mem=8, time=2, max_allocations=2, idle=5)")
    second = site.start_manager()
    wait_until(lambda: len(site.runs()) == 2)
    site.write("go")
    second.wait()
    assert sorted(site.runs()) == ["a", "b", "c"] and site.calls("sbatch") == 2


@pytest.mark.slow
def test_a_manager_with_other_variables_has_allocations_of_its_own(site):
    pooled(site, more="DEFAULT_ENVIRONMENT_KEEP.add('FLAVOUR')")
    for name, flavour, tty in (("a", "sweet", "1"), ("b", "sweet", "2"), ("c", "sour", "2")):
        jobs(site, **{name: "action='note(os.environ[\"FLAVOUR\"])'"})
        site.manager(env={"FLAVOUR": flavour, "SSH_TTY": tty})
    assert site.runs() == ["a", "sweet", "b", "sweet", "c", "sour"] and site.calls("sbatch") == 2
    assert not any(b"sour" in file.read_bytes() for file in site.path.glob("work/.uphill/pools/**/*") if file.is_file())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "tries", "said"),
    [
        ("echo 'sbatch: error: not for you' >&2; exit 1", 1, "not for you"),
        ('sed "s/^exec srun/echo no Python here; exit 1 #/" | "$REAL" "$@"; exit', 3, "no Python here"),
    ],
    ids=["refused", "cannot start"],
)
def test_without_an_allocation_the_tasks_become_jobs_of_their_own(site, fault, tries, said):
    pooled(site)
    site.stage("sbatch", f'case "$*" in *uphill.Pool*) {fault};; esac; exec "$REAL" "$@"')
    jobs(site, a="", b="job.out")
    assert said in site.manager()
    assert site.runs() == ["a", "b"] and site.calls("sbatch") == tries + 2


@pytest.mark.slow
def test_an_allocation_that_cannot_take_tasks_ends_and_says_why(site):
    pooled(site, "Pool(cpu=4, mem=8, time=2, max_allocations=1, idle=1)")
    site.stage(
        "sbatch", 'first_time broken && for f in work/.uphill/pools/*/*/running; do rmdir $f; : >$f; done; "$REAL" "$@"'
    )
    jobs(site, a="")
    site.manager()
    assert site.runs() == ["a"] and site.calls("sbatch") == 2
    assert "Not a directory" in next(site.path.glob("work/.uphill/pools/*/*.1/engine/pool.*")).read_text()


@pytest.mark.slow
def test_a_pooled_task_keeps_its_image_and_its_wrapper_and_can_be_stopped_inside_them(site, tmp_path):
    shutil.copy(build_image(tmp_path, "tiny"), site / "tiny.sif")
    wrapper = "def worker_wrapper(job, task_name, call): return ['sh', '-c', 'WRAPPED=1 \"$@\"; exit', 'sh', *call]"
    pooled(site, more=f"{wrapper}\nDEFAULT_ENVIRONMENT_KEEP.add('WRAPPED')")
    action = "note(f'{os.environ[\"WRAPPED\"]} {os.path.exists(\"/usr/bin/dpkg\")}'); wait_for('go')"
    jobs(site, **dict.fromkeys("ab", f"action={action!r}, rqmt={{'image': 'tiny.sif'}}"))
    manager = site.start_manager()
    wait_until(lambda: site.runs().count("1 False") == 2)
    assert "Stopped a." in site.sis("stop", "a")
    site.write("go")
    manager.wait(status=1)
    assert outputs(site) == ["b"] and len(allocations(site)) == site.calls("sbatch") == 1


@pytest.mark.slow
def test_a_lost_reply_costs_no_second_allocation(site):
    pooled(site)
    site.stage("sbatch", '"$REAL" "$@" >/dev/null; echo "sbatch: error: Socket timed out" >&2; exit 1')
    jobs(site, a="", b="job.out")
    site.manager()
    assert site.runs() == ["a", "b"] and site.calls("sbatch") == 1


@pytest.mark.slow
def test_tasks_that_wait_in_a_pool_which_is_no_longer_declared_are_submitted_anew(site):
    pooled(site)
    site.stage("sbatch", 'first_time held && exec "$REAL" "$@" --hold; exec "$REAL" "$@"')
    jobs(site, a="")
    manager = site.start_manager()
    ((job, _),) = wait_until(lambda: site.submit_logs() and allocations(site, "PENDING"))
    manager.kill()
    site.settings()
    assert "queue(1)" in site.sis("status")
    slurm("scancel", job)
    site.manager()
    assert site.runs() == ["a"] and site.calls("sbatch") == 2


def _interrupt(site, strike):
    """A task that can resume goes on in the next allocation. One that cannot is not run again."""
    stays = "action='starts == 1 and wait_for(\"never\")'"
    jobs(site, resumes=f"{stays}, resume='run'", plain=stays)
    manager = site.start_manager()
    wait_until(lambda: len(site.runs()) == 2)
    ((job, _, host),) = allocations(site)
    strike(job, host)
    assert "interrupted_not_resumable" in manager.wait(status=1)
    assert sorted(site.runs()) == ["plain", "resumes", "resumes"] and outputs(site) == ["resumes"]
    assert [(one["mem"], one["time"]) for one in requests_of(site, "resumes")] == [(1, 1)] * 2


@pytest.mark.slow
def test_a_cancelled_allocation_is_an_ordinary_interruption(site):
    _interrupt(pooled(site), lambda job, _: slurm("scancel", job))


@pytest.mark.slow
def test_no_task_outlives_an_allocation_that_grid_engine_has_killed(sge_site):
    site = pooled(sge_site)
    action = "starts == 1 and (note(f'{os.uname().nodename} {os.getpid()}'), wait_for('never'))"
    jobs(site, a=f"action={action!r}, resume='run'")
    manager = site.start_manager()
    wait_until(lambda: len(site.runs()) == 2)
    manager.kill()
    host, pid = site.runs()[1].split()
    grid_engine("qdel", *site.shown())
    cluster("exec", host, "timeout", "60", "tail", f"--pid={pid}", "-f", "/dev/null")
    site.manager()
    assert site.runs().count("a") == 2 and site.calls("qsub") == 2


@pytest.mark.slow
@pytest.mark.disruptive
def test_a_lost_allocation_is_an_ordinary_interruption(site):
    dead = []
    try:
        _interrupt(
            pooled(site, more="HEARTBEAT_TIMEOUT = 12"), lambda _, host: (dead.append(host), cluster("kill-node", host))
        )
    finally:
        for host in dead:
            restore("kill-node", host)


@pytest.mark.slow
@pytest.mark.disruptive
@pytest.mark.skipif(not IS_TRIXIE, reason="only that test bed preempts")
def test_a_preempted_allocation_is_an_ordinary_interruption(site):
    def preempt(_, host):
        slurm("sbatch", "--exclusive", f"--nodelist={host}", "--output=/dev/null", "--wrap=true", cwd="/")

    _interrupt(pooled(site, "Pool(cpu=4, mem=8, time=2, partition='scavenger')"), preempt)


@pytest.mark.slow
def test_a_bundle_that_an_earlier_release_has_queued_is_recognised_and_runs(site):
    jobs(site, a="", b="")
    site.stage("sbatch", "echo 999999")  # only for the records, which were the same
    site.stage("squeue", "exit 1")
    manager = site.start_manager()
    wait_until(lambda: len(site.submit_logs()) == 2)
    manager.kill()
    site.stage("squeue")
    folders = [str(job.relative_to(site.path)) for job in site.jobs("Step")]
    names = [f"{folder.removeprefix('work/')}.run" for folder in folders]
    tag = site.write(f"uphill:0a:bundle:{''.join(key_of(str(site / 'work'), name, 1) for name in names)}")
    workers = "".join(f"UPHILL_TASK_OFFSET=0 srun {SIS} worker {folder} run\n" for folder in folders)
    options = ["--parsable", "--hold", "--array=1", "--job-name=uphill.bundle-of-2", f"--input={tag}", "-o/dev/null"]
    job = slurm("sbatch", *options, input=f"#!/bin/sh\n{workers}", cwd=site.path)
    site.settings("ENGINE_ARGUMENTS['bundle'] = 2")
    manager = site.start_manager()
    wait_until(lambda: "queue(2)" in manager.output)
    site.sis("stop", "a")
    slurm("scontrol", "release", job)
    manager.wait(status=1)
    assert site.runs() == ["b"] and site.calls("sbatch") == 2


@pytest.mark.slow
def test_the_doctor_tries_each_pool(site):
    pooled(site, "[Pool(cpu=4, mem=8, time=2), Pool(cpu=400, mem=8, time=2)]")
    said = site.sis("doctor", status=None)
    assert "would take an allocation of pool 1" in said and "would refuse an allocation of pool 2" in said


def _always_with(site, line):
    plain = site.settings
    site.settings = lambda text="": plain(f"from sisyphus.engines import Pool\n{line}\n{textwrap.dedent(text)}")
    site.settings()
    return site


@pytest.mark.slow
class TestSlurmWithPools(EngineContract):
    @pytest.fixture
    def site(self, site):
        return _always_with(site, f"ENGINE_ARGUMENTS['pool'] = {CONTRACTS_POOLS}")


@pytest.mark.slow
class TestGridEngineWithPools(EngineContract):
    @pytest.fixture
    def site(self, sge_site):
        return _always_with(sge_site, f"ENGINE_ARGUMENTS['pool'] = {CONTRACTS_POOLS}")


@pytest.mark.slow
class TestATeamWithBundles(ColleagueContract, TakeOverContract, CopyContract):
    """A bundle takes a task's own options, so that it can be held in the queue."""

    @pytest.fixture
    def site(self, site):
        return _always_with(site, "ENGINE_ARGUMENTS['bundle'] = 2")

    def keep_queued(self, site):
        return {"sbatch_args": ["--hold"]}

    def release(self, site):
        slurm("scontrol", "release", *site.queue(states="PENDING"))

    def test_a_colleagues_tasks_never_run_in_my_allocation(self, site, as_owner, as_colleague):
        pooled(site)
        for name, who in (("mine", as_owner), ("theirs", as_colleague)):
            jobs(site, **{name: "action='note(os.getuid())'"})
            if who is as_owner:
                self.shared(site)
            site.manager(**who)
        assert site.runs()[1::2] == [str(pwd.getpwnam(user).pw_uid) for user in (OWNER, COLLEAGUE)]
        assert len(allocations(site, "RUNNING")) == 2
