"""Snapshots and kept checkpoints across hosts, through a requeue that no manager sees."""

import os

from support.evaluation_lab import RECIPE, SCRIPT
from support.harness import wait_until
from support.slurm_site import slurm

# Its second run goes on after the first checkpoint.
RESUMING = SCRIPT.replace(
    "previous = None", "previous = os.environ['UPHILL_LAST_CHECKPOINT']\nplan = plan[bool(previous):]"
)


def test_a_requeued_training_keeps_its_code_and_its_checkpoints_for_the_next_manager(site):
    site.settings("STAGE_CODE = True")
    site.write("train.py", RESUMING)
    site.recipe(RECIPE)
    site.config("""
        train = training(1, "wait:go", 2, 3, layout="pattern")
        best = SelectBestJob(train.on_checkpoint(lambda step, path: score(path, {1: 3, 2: 1, 3: 2})))
        tk.register_output("best", best.out_checkpoint)
    """)
    first = site.start_manager()
    wait_until(site.runs, 150)
    first.kill()
    folder = site.job("TrainingJob")
    site.write("train.py", "raise SystemExit('the edited script')")
    slurm("scontrol", "requeue", job := site.slurm_id("TrainingJob"))
    wait_until(lambda: "verdict.1" in os.listdir(folder / ".uphill/run.1"))
    site.write("go")
    wait_until(lambda: f"{job} PENDING" in site.queue("%i %T"))
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now+3")  # Slurm refuses a start in the second of the requeue
    wait_until(lambda: "finished.run.1" in os.listdir(folder), 150)
    assert "as frozen in snapshot" in (folder / "log.run.1").read_text()

    output = site.manager()
    assert sorted(site.runs()) == ["score 1", "score 2", "score 3"]
    assert (site / "output/best/state").read_text() == "2"
    assert "is finished, but train.py has changed since it ran" in output
