"""Stories about another Python and about secrets, which every engine must bear out."""

import contextlib
import gzip
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import psutil
from contracts.engine_contract import steps

SECRET = "made-up-4f9c1e7b"

TELL = """
import importlib.util, json, os, shutil, subprocess, sys

def tell(name):
    from sisyphus import runtime

    child = subprocess.run(["python", "-c", "import sys, sisyphus.runtime; print(sys.prefix)"], capture_output=True)
    ours = [one for one in ("psutil", "rich", "xxhash") if importlib.util.find_spec(one)]
    facts = [sys.prefix, child.stdout.decode().strip(), shutil.which("its-program"), os.environ["VIRTUAL_ENV"], ours]
    facts.append(os.environ.get("FROM_ENGINE"))
    with open(os.path.join(os.path.dirname(sys.prefix), "runs.log"), "a") as log:
        print(json.dumps([name, *facts, "GLOO_SOCKET_IFNAME" in runtime.rendezvous().env]), file=log)

if __name__ == "__main__":
    tell(sys.argv[1])
"""

JOBS = """
import multiprocessing
from sisyphus.jobs import function_job
from tell import tell

@function_job(rqmt={"python": "bare"})
def repeat(told):
    tell(f"function after {told['from']}")

class Tell(Job):
    def __init__(self, name):
        self.name = name
        self.out = self.output_var("out", pickle=True)

    def run(self):
        tell(self.name)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(tell, ["spawned"])
        if runtime.node_rank() == 0:
            self.out.set({"from": self.name})
"""


def bare_environment(site):
    """With no package at all. OTHER_PYTHON in the environment chooses its version."""
    folder = site / "bare"
    subprocess.run([os.environ.get("OTHER_PYTHON", sys.executable), "-m", "venv", "--without-pip", folder], check=True)
    site.write("bare/bin/its-program").chmod(0o755)
    return folder


def every_kind_of_task_runs_under_a_bare_python(site, nodes):
    """The engine must set FROM_ENGINE=yes."""
    bare = bare_environment(site)
    site.write("recipe/tell.py", TELL)
    site.recipe(JOBS)
    site.config(f"""
        from sisyphus.jobs import GangJob, TrainingJob, WorkerGroup

        plain = Tell("plain")
        name = plain.job_id()
        plain.set_rqmt("run", {{"python": "bare", "nodes": {nodes}}})
        assert Tell("plain").job_id() == name
        tk.register_output("function", repeat(plain.out).out)
        rqmt = {{"python": tk.Path("bare/bin/python")}}
        tk.register_output("training", TrainingJob("recipe/tell.py", ["rank"], nodes={nodes}, rqmt=rqmt).out_dir)
        group = WorkerGroup([GangJob.PYTHON, tk.Path("recipe/tell.py"), "controller"])
        tk.register_output("gang", GangJob(group, {{"idle": WorkerGroup(["true"])}}, rqmt=rqmt).out_dir)
    """)
    with (site / "settings.py").open("a") as settings:
        settings.write('DEFAULT_ENVIRONMENT_KEEP |= {"PYTHONPATH", "VIRTUAL_ENV"}\n')
    site.manager(env={"PYTHONPATH": str(Path(psutil.__file__).parents[1]), "VIRTUAL_ENV": sys.prefix})
    names = ["controller", "function after plain", *["plain", "rank", "spawned"] * nodes]
    facts = [str(bare), str(bare), str(bare / "bin/its-program"), str(bare), [], "yes", True]
    assert sorted(map(json.loads, site.runs())) == [[name, *facts] for name in sorted(names)]


def a_wrapper_without_uphill_fails_once(site):
    with (site / "settings.py").open("a") as settings:
        command = [str(bare_environment(site) / "bin/python"), "-m", "sisyphus"]
        settings.write(f"def worker_wrapper(job, task_name, call):\n    return [*{command}, *call[2:]]\n")
    steps(site, 'tk.register_output("a", Step("a", resume="run", tries=3).out)')
    output = site.manager(status=1)
    assert "No module named sisyphus" in output and 'give rqmt={"python": ...}' in output
    assert len(site.submissions("Step")) == 1


def files_with(text, folder):
    """Also inside archives and compressed files."""

    def holds(data):
        return text.encode() in (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data)

    found = []
    for file in (Path(parent, name) for parent, _, names in os.walk(folder) for name in names):
        with contextlib.suppress(FileNotFoundError):  # a running task's draft
            if file.is_file() and holds(file.read_bytes()):
                found.append(file)
            elif file.name.endswith((".tar", ".tar.gz")):
                with tarfile.open(file) as archive:
                    members = [one for one in archive if one.isfile()]
                    found += [file / one.name for one in members if holds(archive.extractfile(one).read())]
    return found


def pass_a_secret(site):
    """Its jobs tell the secret backwards. The task looks for it too, since some files last only while it runs."""
    with (site / "settings.py").open("a") as file:
        file.write('DEFAULT_ENVIRONMENT_KEEP |= {"HF_TOKEN"}\n')
    site.write(
        "use.py",
        f"""
        import os, subprocess
        secret = os.environ["HF_TOKEN"] + os.environ["MY_TOKEN"]
        search = ["grep", "-rlFf", "-", {str(site.path)!r}]
        found = subprocess.run(search, input=os.environ["HF_TOKEN"], text=True, capture_output=True)
        with open({str(site / "runs.log")!r}, "a") as log:
            print(secret[::-1] + found.stdout, file=log)
        """,
    )
    steps(
        site,
        """
        from sisyphus.jobs import Recovery, TrainingJob

        step = Step("step", action="exec(read(gs.BASE_DIR + '/use.py'))")
        step.set_env("SHOWN", "saved-with-the-job")
        training = TrainingJob("use.py", recover=Recovery(standby=True))
        for name, job, out in (("step", step, step.out), ("training", training, training.out_dir)):
            job.pass_env("HF_TOKEN")
            job.pass_env("MY_TOKEN")
            tk.register_output(name, out)
        """,
    )
    site.env |= {"HF_TOKEN": SECRET, "MY_TOKEN": SECRET}


def the_secret_arrives_and_is_written_nowhere(site):
    plan = site.sis("plan", "--all", "config.py")
    output = site.manager("--trace", "trace.log")
    assert sorted(site.runs()) == sorted(["step", *[2 * SECRET[::-1]] * 2])
    assert "HF_TOKEN='${HF_TOKEN}'" in plan
    assert SECRET not in plan + output + site.sis("status", "--json", "config.py")
    assert SECRET not in site.sis("provenance", "--json", "output/step")
    site.sis("export", "output/step", "-o", "step.tar")
    assert files_with(SECRET, site.path) == []
    site.sis("console", "--script", "config.py", "-c", "for job in tk.sis_graph.jobs(): job._sis_cleanup()")
    assert any("finished.tar.gz" in file.parts for file in files_with("saved-with-the-job", site.path))
    assert files_with(SECRET, site.path) == []
