"""Tasks in real Apptainer images."""

import json
import os
import shutil
import sys

import pytest
from contracts.engine_contract import steps
from support.environment_lab import bare_environment
from support.harness import LOCAL_SETTINGS
from support.images import PYXIS, build_image
from support.slurm_site import slurm
from support.training_lab import prepare, told

WHICH = "subprocess.check_output('which-image', text=True).strip()"


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    return build_image(tmp_path_factory.mktemp("images"), "tiny")


def one_job(site, action="pass", **rqmt):
    steps(site, f'tk.register_output("a", Step("a", action={action!r}, rqmt={rqmt!r}).out)')


@pytest.mark.parametrize("engine", ["slurm", "local"])
def test_a_task_runs_inside_its_image_on_every_node(site, image, engine):
    site.path = site.path.rename(site.path.with_name('a "sétup", $HOME: 1'))
    if engine == "local":
        site.write("settings.py", LOCAL_SETTINGS.replace("cpus=2", "cpus=2, gpus=2"))
    shutil.copy(image, site / "tiny.sif")
    variables = "[os.environ[key] for key in ('FROM_IMAGE', 'OURS', 'CUDA_VISIBLE_DEVICES')]"
    action = f"note(json.dumps([{WHICH}, os.path.exists('/usr/bin/dpkg'), read(self.after), *{variables}]))"
    rqmt = {"image": "tiny.sif", "nodes": 2, "gpu": 1}
    steps(
        site,
        f"""
        job = Step("a", tk.Path("/etc/debian_version"), action={action!r}, rqmt={rqmt})
        job.set_env("OURS", "$(odd) 'text")
        tk.register_output("a", job.out)
        """,
    )
    site.manager()
    seen = [json.loads(line) for line in site.runs() if line != "a"]
    with open("/etc/debian_version") as outside_input:
        assert [row[:5] for row in seen] == [["tiny", False, outside_input.read(), "tiny", "$(odd) 'text"]] * 2
    assert all(row[5].isdigit() for row in seen)


def test_another_python_and_a_passed_variable_reach_the_inside(site, image):
    bare = bare_environment(site)
    shutil.copy(image, site / "tiny.sif")
    action = f"note(json.dumps([{WHICH}, sys.prefix, os.environ['HF_TOKEN']]))"
    steps(
        site,
        f"""
        job = Step("a", action={action!r}, rqmt={{"image": "tiny.sif", "python": "bare"}})
        job.pass_env("HF_TOKEN")
        tk.register_output("a", job.out)
        """,
    )
    site.manager(env={"HF_TOKEN": "made up"})
    assert json.loads(site.runs()[1]) == ["tiny", str(bare), "made up"]


@pytest.mark.parametrize("launcher", ["direct", pytest.param("srun", marks=pytest.mark.slow)])
def test_the_ranks_of_a_training_run_inside_and_only_those_with_a_handler_get_the_warning(site, image, launcher):
    script = """
    import torch, torch.distributed as dist

    if RANK == 0:
        signal.signal(signal.SIGUSR1, lambda *_: tell("warned"))
    dist.init_process_group("gloo")
    tell(inside=not os.path.exists("/usr/bin/dpkg"))
    wait_for("warned")
    total = torch.ones(1)
    dist.all_reduce(total)
    tell(f"sum{RANK}", total=total.item())
    forever()
    """
    arguments = f"nodes=2, launcher={launcher!r}, python={sys.executable!r}, env={{'FROM_IMAGE': 'the job'}}"
    prepare(site, f"{arguments}, rqmt={{'image': {str(image)!r}, 'mem': 2}}, recover=Recovery()", script)
    site.start_manager()
    ranks = [told(site, f"0.{rank}") for rank in (0, 1)]
    assert [(seen["inside"], seen["FROM_IMAGE"]) for seen in ranks] == [(True, "the job")] * 2
    slurm("scancel", "--signal=URG", site.slurm_id("TrainingJob"))
    assert [told(site, f"sum{rank}")["total"] for rank in (0, 1)] == [2, 2]


def test_the_setting_overrides_every_image_and_gives_none_to_other_tasks(site, image):
    site.settings(f"CONTAINER_IMAGE = {str(image)!r}\nCONTAINER_BINDS = ['/usr/share/common-licenses']")
    action = "note([self.name, os.path.exists('/usr/bin/dpkg'), os.path.exists('/usr/share/common-licenses')])"
    steps(
        site,
        f"""
        tk.register_output("in", Step("in", action={action!r}, rqmt={{"image": "missing.sif"}}).out)
        tk.register_output("out", Step("out", action={action!r}).out)
        """,
    )
    site.manager()
    assert sorted(site.runs())[:2] == ["['in', False, True]", "['out', True, True]"]


@pytest.mark.parametrize(
    ("settings", "name", "complaint"),
    [
        ("", "missing.sif", "missing.sif does not exist"),
        ("", 7, "image=7 is not an image"),
        ("CONTAINER_COMMAND = '/no/apptainer exec'", "there.sif", "needs /no/apptainer, which is not installed"),
        ("", "there.sqsh", "needs srun's --container-image, which this site lacks"),
        (LOCAL_SETTINGS, "there.sqsh", "LocalEngine cannot start an image in the form of Slurm's"),
    ],
    ids=["image", "no-name", "runtime", "plugin", "engine"],
)
def test_what_is_missing_is_reported_before_submission(site, settings, name, complaint):
    site.settings(settings)
    site.write("there.sif")
    site.write("there.sqsh")
    one_job(site, image=name)
    assert complaint in site.manager(status=1)
    assert "submit_log.run" not in os.listdir(site.job("Step"))


def test_a_site_with_pyxis_gets_the_image_and_the_setup_as_options_of_srun(site):
    site.stage("srun", PYXIS)  # the plugin needs enroot, which Debian 12 lacks
    one_job(site, image="registry.example#lab/torch:1")
    site.manager()
    image, mounts, folder = site.flag("options").read_text().splitlines()
    assert (image, folder) == ("--container-image=registry.example#lab/torch:1", f"--container-workdir={site.path}")
    assert f"{site.path}:{site.path}" in mounts.removeprefix("--container-mounts=").split(",")


def test_with_pyxis_each_rank_of_a_training_is_a_step_on_its_own_node(site):
    site.stage("srun", PYXIS)
    prepare(site, f"nodes=2, python={sys.executable!r}, rqmt={{'image': 'registry.example#torch'}}", "meet()")
    site.manager()
    ranks = [told(site, f"0.{rank}") for rank in (0, 1)]
    assert len({seen["host"] for seen in ranks}) == len({seen["SLURM_STEP_ID"] for seen in ranks}) == 2
    assert site.flag("options").read_text().count("--container-image=registry.example#torch") == 2
