"""A user's text stays text, and no link or deletion reaches a place that nobody named."""

import dataclasses
import os
import subprocess

import pytest
from contracts.engine_contract import steps

from sisyphus import gs
from sisyphus.backend import Resources, Submission
from sisyphus.engines.batch.scheduler import Tag
from sisyphus.engines.hosts.pool import Host
from sisyphus.engines.hosts.runners import Runner
from sisyphus.engines.sge import script as sge
from sisyphus.engines.slurm import script as slurm

ODD = 'it\'s "a" $(touch HIT) `touch HIT`; \\ * %j {x}\n#SBATCH -x größe \x1b[2J'


def hits(folder):
    return list(folder.rglob("HIT"))


def test_odd_text_in_every_place_of_a_setup_stays_text(setup):
    setup.path = setup.path.rename(setup.path.with_name(ODD))
    script = setup.write(
        f"{ODD}.py", "import os, sys\nopen(sys.argv[1] + '/told', 'w').write(sys.argv[2] + os.environ['A'])"
    )
    source = setup.write(f"in {ODD}", "input")
    steps(
        setup,
        f"""
        from sisyphus.jobs import TrainingJob
        odd = {ODD!r}
        job = Step(odd, tk.Path({source.name!r}), "result += os.environ['A'] + args[0]", args=[odd]).add_alias(odd)
        job.set_env("A", odd)
        tk.register_output(odd, job.out)
        training = TrainingJob(tk.Path({script.name!r}), [TrainingJob.OUT_DIR, odd], env={{"A": odd}})
        tk.register_output("training", training.out_dir)
        tk.register_report("report " + odd, [job.out])
        """,
    )
    said = setup.sis("plan") + setup.manager() + setup.sis("why", ODD) + setup.sis("logs", "training")
    assert (setup / "output" / ODD).read_text() == f"input+{ODD}{ODD}"
    assert (setup / "output/training/told").read_text() == ODD * 2
    assert (setup / "alias" / ODD).resolve() == setup.job("Step")
    assert (setup / "output" / f"report {ODD}").is_file()
    assert not hits(setup.path.parent) and "\x1b" not in said


def test_no_name_puts_a_link_or_a_report_outside_its_folder(setup, tmp_path):
    (tmp_path / "disk").mkdir()
    (setup / "output").mkdir()
    (setup / "output/elsewhere").symlink_to(tmp_path / "disk")
    setup.write("data/file", "mine")
    steps(
        setup,
        f"""
        job = Step("a")
        for name in ({str(tmp_path / "absolute")!r}, "../up", "deep/../../../top", "", ".", "a\\0b", "x" * 300):
            tk.register_output(name, job.add_alias(name).out)
        job.add_alias("job").add_alias("job/output/inside")
        tk.register_output("data", tk.Path("data"))
        tk.register_output("data/inside", job.out)
        tk.register_output("elsewhere/meant", job.out)
        tk.register_output("./saved", job.out, export_graph=True)
        tk.register_report("../report", [job.out])
        """,
    )
    said = setup.manager()
    for top in ("alias", "output"):
        assert all((setup / top / name).is_symlink() for name in ("up", "top", str(tmp_path / "absolute")[1:]))
        assert not (setup / top).is_symlink()
    assert set(os.listdir(setup.path)) == {
        *("alias", "config.py", "data", "log", "output", "recipe", "runs.log", "settings.py", "work")
    }
    assert not {"absolute", "top"} & set(os.listdir(tmp_path)) and os.listdir(tmp_path / "disk") == ["meant"]
    assert (setup / "output/report").is_file() and os.listdir(setup / "data") == ["file"]
    assert os.listdir(setup.job("Step") / "output") == ["out"]
    for cause in ("lies outside", "name is empty", "null byte", "name too long", "itself an alias or an output"):
        assert cause in said

    (setup / "output/earlier").symlink_to(setup.job("Step") / "output")  # as a former config left it
    setup.config('tk.register_report("earlier/out", [Step("a").out])')
    assert "output/earlier is itself an alias or an output" in setup.manager(status=1)
    assert (setup.job("Step") / "output/out").read_text() == "done"


def test_clean_up_and_removal_follow_no_link_out_of_a_job(setup):
    setup.write("precious/run.1/file", "mine")
    steps(setup, 'for name in "ab": tk.register_output(name, Step(name).add_alias(name).out)')
    setup.manager()
    for name in ("work", ".uphill", "engine"):
        (setup / "alias/a" / name).rename(setup / f"former{name}")
        (setup / "alias/a" / name).symlink_to(setup / "precious")
    for name in ("work/inner", "output/inner", ".uphill/inner", "input/inner", "log.run.2"):
        (setup / "alias/b" / name).symlink_to(setup / "precious")

    setup.sis("shortcut", "clean_jobs")
    assert all((job / "finished.tar.gz").exists() and not (job / "work").exists() for job in setup.jobs("Step"))
    setup.config('tk.register_output("c", Step("c").out)')
    setup.sis("gc", "--yes")
    assert not setup.jobs("Step") and (setup / "precious/run.1/file").read_text() == "mine"


STAND_INS = {
    "srun": 'while [ "${1#-}" != "$1" ]; do shift; done; exec "$@"',
    "qrsh": 'shift 4; exec "$@"',
    "scontrol": "echo n1; echo n2",
    "worker": """printf '%s\\0' "$@" "$A" >"$TOLD/$$" """,
}


def asking(call, task_id=1, **rqmt):
    return dataclasses.replace(call, task_ids=[task_id], resources=Resources(rqmt))


def slurm_array(call, **rqmt):
    return slurm.array_command(asking(call, 1001, comment=ODD, **rqmt), ODD, Tag.new(1000, ["k"]), [], {"A": ODD})


def sge_array(call, **rqmt):
    return sge.array_command(asking(call, **rqmt), "name", Tag.new(0, ["k"]), [], {"A": ODD})


SCRIPTS = {
    "slurm": (1, lambda call: slurm_array(call, time=1, gpu_bind=ODD).script),
    "slurm chain": (1, lambda call: slurm_array(call).behind(["7"], []).script),
    "slurm spares": (2, lambda call: slurm_array(call, spare_nodes=1).script),
    "sge": (1, lambda call: sge_array(call, time=1).script),
    "sge nodes": (2, lambda call: sge_array(call, nodes=2).script),
    "ssh": (1, lambda call: Runner("ssh", []).render(Host("a"), ["env", f"A={ODD}", *call.argv]).argv[-1]),
}


@pytest.mark.parametrize("kind", SCRIPTS)
def test_a_shell_passes_odd_text_on_unchanged(tmp_path, monkeypatch, kind):
    base, told = tmp_path / ODD, tmp_path / "told"
    for folder in (base / ODD, told, tmp_path / "bin"):
        folder.mkdir(parents=True)
    for name, body in STAND_INS.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "hosts").write_text("n1 1\nn2 1\n")
    monkeypatch.setattr(gs, "BASE_DIR", str(base))
    workers, render = SCRIPTS[kind]
    env = {"PATH": f"{tmp_path}/bin:{os.defpath}", "TOLD": told, "PE_HOSTFILE": tmp_path / "hosts"}
    submission = Submission("a.run", "run", [], ["worker", ODD, ""], ODD, Resources({}))
    subprocess.run(["sh", "-c", render(submission)], cwd=base, env=env, check=True)
    assert [file.read_text().split("\0") for file in told.iterdir()] == [[ODD, "", ODD, ""]] * workers
    assert not hits(tmp_path)
