"""The inspecting commands against real Slurm."""

from harness import wait_until
from inspect_lab import RECIPE, data, jobs, snapshot, states, stdout


def test_a_job_is_planned_watched_stopped_and_continued(site):
    site.recipe(RECIPE)
    site.config("""
        does = "open('kept', 'a').write('x'); wait_for('go'); note(read('kept'))"
        output(Step("train", does=does, rqmt={"nodes": 2, "gpu": 2, "gpu_mem": 40, "time": 3}))
        output(Step("later", rqmt={"sbatch_args": [] if exists("go") else ["--begin=now+1hour"]}))
    """)
    before = snapshot(site)
    train = data(site, "plan")["submissions"][0]
    assert (train["partition"], train["env"], train["gpu_hours"]) == ("gpu-80g", {"NCCL_NET": "IB"}, 12)
    assert train["command"][0] == "sbatch" and "--partition=gpu-80g" in train["command"]
    assert (snapshot(site), site.calls("sbatch")) == (before, 0)

    manager = site.start_manager()
    wait_until(lambda: site.runs() == ["train"] * 2 and jobs(site)["later"]["reason"] == "BeginTime", 180)
    assert len(jobs(site)["train"]["hosts"]) == 2
    assert "log of train" in stdout(site, "logs", "train", "--node", "1")

    site.sis("stop", "--all")
    manager.wait(1)
    wait_until(lambda: not site.queue(states="PENDING,RUNNING"))
    assert set(states(site).values()) == {"interrupted_not_resumable"}
    assert site.calls("sbatch") == 2

    site.write("go")
    site.sis("retry", "--all")
    site.manager()
    assert "later" in site.runs() and any(line.startswith("xx") for line in site.runs())
