"""The inspecting commands against real Slurm."""

from support import training_lab
from support.harness import wait_until
from support.inspect_lab import RECIPE, data, jobs, snapshot, states, stdout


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
    wait_until(lambda: len(jobs(site)["train"]["hosts"]) == 2)  # this host's view of the registry may lag
    assert "log of train" in stdout(site, "logs", "train", "--node", "1")
    follower = site.start("logs", "train", "-f", "--name", "log.run.1")
    wait_until(lambda: "attempt 1" in follower.output)

    site.sis("stop", "--all")
    manager.wait(1)
    assert "Interrupted" in follower.wait()  # the last line, which a cached size would hide
    wait_until(lambda: not site.queue(states="PENDING,RUNNING"))
    assert set(states(site).values()) == {"interrupted_not_resumable"}
    assert site.calls("sbatch") == 2

    site.write("go")
    site.sis("retry", "--all")
    site.manager()
    assert "later" in site.runs() and any(line.startswith("xx") for line in site.runs())


def test_a_chain_does_not_continue_a_training_that_was_told_to_save_and_stop(site):
    script = """
        signal.signal(signal.SIGUSR1, lambda *_: (save(7), sys.exit(0)))
        tell()
        if RUN == 0:
            forever()
    """
    training_lab.prepare(site, "recover=Recovery(after=0), chain=3", script)
    manager = site.start_manager()
    training_lab.told(site, "0.0")
    wait_until(lambda: len(site.queue(states="PENDING")) == 2)
    manager.kill()
    site.sis("stop", "out", "--signal", "USR1")
    wait_until(lambda: not site.queue(states="PENDING,RUNNING"), 180)
    assert training_lab.runs(site) == 1

    site.sis("retry", "out")
    site.manager()
    assert training_lab.told(site, "1.0")["UPHILL_LAST_CHECKPOINT"].endswith("step-7")
