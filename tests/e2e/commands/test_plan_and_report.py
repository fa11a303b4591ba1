"""`sis plan`, `sis report`, and the figures behind them."""

import ast
import os
import types

import pynvml
import pytest
from support.harness import ALSO_IN_THE_SUPERVISOR, wait_until
from support.inspect_lab import data, jobs, lab, snapshot, stdout

from sisyphus.base.measuring import Gpus
from sisyphus.base.process import ProcessId
from sisyphus.store.job_records import JobRecords
from sisyphus.store.records import Cause, CheckpointLayout, Claim, Intent, Outcome, Policy, Restart, Step, Verdict
from sisyphus.store.task_files import TaskFiles
from sisyphus.views.attempts import attempts
from sisyphus.views.goodput import losses
from sisyphus.worker.usage import UsageHistory

GPUS = """
def engine():
    from sisyphus.engines import LocalEngine
    return LocalEngine(cpus=4, gpus=4, env={"NCCL_NET": "Socket"})
"""


def test_plan_shows_what_would_be_submitted_and_writes_nothing(setup):
    config = """
        train = Step("train", rqmt={"gpu": 2, "nodes": 2, "time": 3})
        train.set_env("CACHE", "$SECRET/cache", verbatim=False)
        output(Step("evaluate", [train.out], rqmt={"gpu": 1, "time": "0:30:00"}))
        output(Array().add_alias("array"), "array")
        output(Step("held")).hold()
        late = NoTasks().add_alias("late")
        late.add_input(train.out)
        output(late, "late")
        if exists("greedy"):
            output(Step("greedy", rqmt={"gpu": 8}))
    """
    lab(setup, config, GPUS)
    setup.env["SECRET"] = "hunter2"
    before = snapshot(setup)
    plan = data(setup, "plan")
    assert snapshot(setup) == before
    assert [
        (one["name"], one["task"], one["task_ids"], one["gpu_hours"], one["provisional"]) for one in plan["submissions"]
    ] == [
        ("train", "run", [1], 12, False),
        ("evaluate", "run", [1], 0.5, True),
        ("array", "prepare", [1], 0, False),
        ("array", "run", [1, 2, 3], 0, False),
    ]
    train = plan["submissions"][0]
    assert train["env"] == {"CACHE": "${SECRET}/cache", "NCCL_NET": "Socket"}
    assert f"worker work/{train['job']} run 1" in " ".join(train["command"])
    assert (plan["gpu_hours"], [one["name"] for one in plan["unknown"]]) == (12.5, ["late"])

    setup.write("greedy")
    text = setup.sis("plan", status=1)
    assert "greedy would be refused" in text and "3 jobs would run, and ask for 12.5 GPU-hours." in text


def test_plan_shows_a_trainings_program_as_far_as_it_is_known(setup):
    config = """
        from sisyphus.jobs import TrainingJob
        args = ["--out", TrainingJob.OUT_DIR + "/x", "--size", Step("count").score]
        tk.register_output("model", TrainingJob(module="pkg.train", args=args, env={"SEED": 3}).out_dir)
    """
    train = data(lab(setup, config), "plan")["submissions"][1]
    out = str(setup / f"work/{train['job']}/output/out/x")
    assert train["program"] == ["-m", "pkg.train", "--out", out, "--size", "<known when it runs>"]
    assert train["env"] == {"SEED": "3"}


def test_a_long_plan_shows_its_costliest_in_full_and_counts_all(setup):
    config = "for n in range(30): output(Step(f's{n}', rqmt={'gpu': 1, 'time': 2 if n > 27 else 1}))"
    text = stdout(lab(setup, config, GPUS), "plan")
    assert text.count(" worker work/") == text.count("NCCL_NET=Socket") == 20 and "s29: task run" in text
    assert "And 10 more" in text and "30 jobs would run, and ask for 32 GPU-hours." in text


def test_plan_shows_a_gangs_groups(setup):
    config = """
        from sisyphus.jobs import GangJob, WorkerGroup
        actor = WorkerGroup(["act", GangJob.OUT_DIR], count=3, gpu=1, env={"A": "a b"}, hashed_env={"B": 1})
        tk.register_output("policy", GangJob(WorkerGroup([GangJob.PYTHON, "learn.py"]), {"actor": actor}).out_dir)
    """
    (gang,) = data(lab(setup, config, GPUS), "plan")["submissions"]
    controller, actor = gang["groups"]
    assert os.path.exists(controller["command"][0]) and (actor["name"], actor["workers"]) == ("actor", 3)
    lines = [line.strip() for line in stdout(setup, "plan").splitlines()]
    assert "group    actor: 3 x cpu=1 gpu=1 mem=1" in lines
    assert f"A='a b' B=1 act {setup / 'work' / gang['job']}/output/out" in lines


def test_report_sets_used_against_requested_also_after_clean_up(setup):
    does = "ballast = b'x' * (300 << 20); exists('once') or (write(gs.BASE_DIR + '/once'), sys.exit(1))"
    lab(setup, f"output(Step('big', does={does!r}, rqmt={{'mem': 8, 'cpu': 3, 'gpu': 2}})); output(Array(), 'a')", GPUS)
    setup.manager()
    live = data(setup, "report")
    assert data(setup, "plan")["submissions"] == []
    setup.sis("shortcut", "clean_jobs")
    assert data(setup, "report") == live
    step, *others = live["tasks"]
    assert (step["job_class"], step["requested"]) == ("lab/Step", {"time": 1, "mem": 8, "cpu": 3, "gpu": 2})
    assert 0.29 < step["used"]["mem"] < 0.6
    assert step["suggested"] == {"mem": 1, "cpu": 1}
    assert step["restarts"] == 1 and 0 < step["lost_hours"] < step["hours"]
    assert step["gpu_hours"] == pytest.approx(2 * step["hours"])
    assert {(one["task"], one["finished_ids"], one["suggested"]["time"]) for one in others} == {
        ("prepare", 1, 0.25),
        ("run", 3, 0.25),
    }
    assert "Lost to 1 restart" in stdout(setup, "report")


def test_lost_time_is_what_came_after_the_last_checkpoint(tmp_path):
    hour, me, rqmt = 3600, ProcessId.own(), {"gpu": 4}
    files, failed = TaskFiles(str(tmp_path), "run", 1), Outcome(Cause.FAILED)
    policy = Policy(resumable=True, checkpoints=CheckpointLayout())
    files.publish(1, Intent(me, "slurm", None, rqmt, rqmt, rqmt, policy, None, time=0))
    files.publish(1, Claim("a", "slurm", me, nodes=2, gpus="", time=1 * hour))
    (tmp_path / "output/checkpoints/step-10").mkdir(parents=True)
    os.utime(tmp_path / "output/checkpoints/step-10", (4 * hour, 4 * hour))
    files.record_restart(1, Restart(failed, checkpoint=10, time=5 * hour))  # loses one hour
    files.publish(1, Verdict(Outcome(Cause.INTERRUPTED), None, Step.SUBMIT, 7 * hour, checkpoint=10))  # and two
    files.publish(2, Claim("b", "slurm", me, nodes=2, gpus="", time=12 * hour))
    files.publish(2, Verdict(Outcome(Cause.SUCCEEDED), "finished", Step.DONE, 13 * hour, checkpoint=20))
    records = JobRecords(str(tmp_path))
    assert [row.gpu_hours for row in attempts(records)] == [48, 8]
    assert losses(records, attempts(records))[:4] == (2, 3, 24, 5)


def test_the_course_of_a_long_run_stays_small_and_knows_its_means():
    course = UsageHistory()
    for second in range(5, 100_001, 5):
        course.add(second, {"rss": 1, "cpu": 200, "gpu": 80 if second <= 75_000 else 0})
    assert (course.means(), course.gpu_idle_s) == ({"cpu": 200, "gpu": 60}, 25_000)
    assert 60 <= len(course.samples) <= 120 and course.samples[-1][0] > 95_000


NVML = """
import types
class NVMLError(Exception): pass
def nvmlInit(): pass
def nvmlDeviceGetCount(): return 4
def nvmlDeviceGetName(index): return "NVIDIA Stand-in"
def nvmlDeviceGetHandleByIndex(index): return index
def nvmlDeviceGetHandleByUUID(name): return int(name[-1])
def nvmlDeviceGetUtilizationRates(index): return types.SimpleNamespace(gpu=[0, 90, 50, 20][index])
def nvmlDeviceGetMemoryInfo(index): return types.SimpleNamespace(used=(index + 1) << 30)
"""


@pytest.mark.parametrize(
    ("count", "visible", "figures"),
    [
        (2, "1,GPU-3", {"gpu": 55, "gpu_mem": 4}),
        (4, "4,5,6,7", {"gpu": 40, "gpu_mem": 4}),
        (1, None, {}),
        (0, "1", {}),
    ],
)
def test_only_the_tasks_own_gpus_are_read(monkeypatch, count, visible, figures):
    """No machine that runs these tests has a GPU, so NVML's functions are stand-ins."""
    fake = types.ModuleType("fake")
    exec(NVML, vars(fake))
    for name in (name for name in vars(fake) if name.startswith("nvml")):
        monkeypatch.setattr(pynvml, name, getattr(fake, name))
    assert Gpus(count, visible).measure() == figures


def test_idle_gpus_reach_the_usage_file_and_are_flagged(setup):
    settings = GPUS + "PLOGGING_INTERVAL = PLOGGING_UPDATE_FILE_PERIOD = 0.05\n"
    settings += "import sys, types\nsys.modules['pynvml'] = types.ModuleType('pynvml')\n"
    settings += f"exec({NVML!r}, vars(sys.modules['pynvml']))\n{ALSO_IN_THE_SUPERVISOR}"
    lab(setup, "output(Step('idle', does='wait_for(\"go\")', rqmt={'gpu': 1}))", settings)
    manager = setup.start_manager()
    file = setup / "alias/idle/usage.run.1"
    wait_until(lambda: file.exists() and "NVIDIA Stand-in" in setup.sis("provenance", "idle"))
    wait_until(lambda: file.exists() and ast.literal_eval(file.read_text())["gpu_idle_time"] > 0)
    assert jobs(setup)["idle"]["gpus_idle_hours"] is None
    setup.settings(GPUS + "from sisyphus.views import status\nstatus._IDLE_HOURS_TOLERATED = 1e-9")
    assert "GPUs IDLE" in stdout(setup, "status")
    setup.write("go")
    manager.wait()
    (task,) = data(setup, "report")["tasks"]
    assert (task["used"]["gpu_load"], task["used"]["gpu_mem"], task["suggested"]["gpu_mem"]) == (0, 1, 1)
