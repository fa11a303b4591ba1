"""Another Python, and secrets, on real schedulers and hosts."""

import pytest
from contracts.engine_contract import steps
from support import environment_lab as lab

CLUSTER_FILE = '[[partition]]\nname = "cpu"\nenv = { FROM_ENGINE = "yes" }\n'
POOL = 'from sisyphus.engines import Pool\nENGINE_ARGUMENTS["pool"] = Pool(cpu=2, mem=4, time=2, idle=600)\n'
pooled_or_not = pytest.mark.parametrize("pool", ["", POOL], ids=["alone", "pooled"])


@pooled_or_not
def test_every_kind_of_task_runs_under_a_bare_python_on_slurm(site, pool):
    site.write("cluster.toml", CLUSTER_FILE)
    site.settings(f'PARTITIONS = "cluster.toml"\n{pool}')
    lab.every_kind_of_task_runs_under_a_bare_python(site, nodes=2)


@pooled_or_not
def test_a_wrapper_without_uphill_fails_once_on_slurm(site, pool):
    site.settings(pool)
    lab.a_wrapper_without_uphill_fails_once(site)


@pooled_or_not
def test_slurm_carries_a_secret(site, pool):
    site.settings(pool)
    lab.pass_a_secret(site)
    lab.the_secret_arrives_and_is_written_nowhere(site)


def test_a_pool_that_is_older_than_the_manager_gives_no_task_the_old_value(site):
    site.settings(POOL)
    for value in ("old", "new"):
        job = f"Step({value!r}, action='result = os.environ[\"HF_TOKEN\"]')"
        steps(site, f'job = {job}; job.pass_env("HF_TOKEN"); tk.register_output("{value}", job.out)')
        site.manager(env={"HF_TOKEN": value})
        assert (site / "output" / value).read_text() == value
        assert all(name.startswith("uphill.Pool.") for name in site.queue("%j")) and site.queue(states="running")


@pytest.mark.parametrize("fixture", ["hosts", "sge_site", pytest.param("ray", marks=pytest.mark.slow)])
def test_an_engine_that_cannot_carry_a_secret_says_so_and_its_remedy_works(request, fixture):
    site = request.getfixturevalue(fixture)
    lab.pass_a_secret(site)
    output = site.manager(status=1)
    assert output.count("cannot carry HF_TOKEN to a task without writing it down") == 1
    assert "The job passes on HF_TOKEN, which its worker on" in output or "passes on MY_TOKEN, which its" in output
    assert len(site.submissions("Step")) == 1 and lab.files_with(lab.SECRET, site.path) == []

    private = site.path.with_name(f"{site.path.name}.token")
    private.write_text(lab.SECRET)
    with (site / "settings.py").open("a") as settings:
        settings.write(f"import os\nos.environ['HF_TOKEN'] = os.environ['MY_TOKEN'] = open({str(private)!r}).read()\n")
    del site.env["HF_TOKEN"], site.env["MY_TOKEN"]
    site.sis("retry", "Step", "config.py")
    site.sis("retry", "TrainingJob", "config.py")
    lab.the_secret_arrives_and_is_written_nowhere(site)
