"""What jobs on Slurm record, and their export."""

from support.harness import wait_until
from support.provenance_lab import answer, append, commit_all, diff_of, fresh_copy, two_steps
from support.slurm_site import slurm


def test_provenance_has_the_nodes_and_the_code_that_ran_also_after_an_import(site):
    two_steps(site, rqmt={"nodes": 2, "gpu": 1, "gpu_mem": 24, "sbatch_args": ["--hold"]})
    commit_all(site)
    manager = site.start_manager()
    wait_until(lambda: "JobHeldUser" in site.queue("%r"))
    append(site, "recipe/lab.py", "# while queued")
    slurm("scontrol", "release", *site.queue(states="PENDING"))
    manager.wait()

    found = answer(site, "provenance", "output/b")
    (run,) = found["jobs"][0]["runs"]
    assert run["engine"] == "slurm" and len(set(run["hosts"])) == 2 and sorted(run["gpus"]) == sorted(run["hosts"])
    assert "+# while queued" in diff_of(found) and diff_of(found, job=1) == ""

    site.sis("export", "b", "--with-inputs", "-o", "b.tar")
    other = fresh_copy(site, site.path.with_name(f"{site.path.name}-other"))
    other.sis("import", site / "b.tar")
    other.manager()
    assert other.runs() == [] and answer(other, "provenance", "output/b") == found
