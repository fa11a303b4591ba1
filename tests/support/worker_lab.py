"""A setup with one job class, run once by a forked worker and once by one that a wrapper executes."""

import pytest

from support.harness import wait_until

# The shell stays between the engine and the worker, as a container runtime does.
WRAPPER = """
def worker_wrapper(job, task_name, call):
    return ["sh", "-c", 'WRAPPED=yes "$@"; exit $?', "wrapper", *call]
"""

JOB = """
class Work(Job):
    def __init__(self, name="a", rqmt=None, source=None):
        self.name = name
        self.rqmt = rqmt
        self.source = source
        self.out = self.output_path("out")

    def tasks(self):
        yield Task("run", resume="run" if RESUMABLE else None, rqmt=self.rqmt)

    def run(self):
        body(self)
        if not os.path.exists(self.out):
            write(self.out)
"""


@pytest.fixture(name="lab", params=["forked", "executed"])
def lab_fixture(request, setup):
    """A setup whose `prepare` writes one job class around the function `body`."""

    def prepare(body, config='tk.register_output("out", Work().out)', engine="cpus=2", settings="", resumable=False):
        wrapper = WRAPPER if request.param == "executed" else ""
        local = f"def engine():\n    from sisyphus.engines import LocalEngine\n    return LocalEngine({engine})\n"
        setup.settings(f"{wrapper}\n{local}\n{settings}")
        setup.recipe(body)
        with (setup / "recipe/lab.py").open("a") as recipe:
            recipe.write(f"\nRESUMABLE = {resumable}\n{JOB}")
        setup.config(config)

    setup.prepare = prepare
    setup.is_executed = request.param == "executed"
    return setup


def several(**rqmts):
    return "\n".join(f"tk.register_output({name!r}, Work({name!r}, {rqmt!r}).out)" for name, rqmt in rqmts.items())


def pids(lab, name="a"):
    """Those of the worker and of the task's process, once the task runs."""
    wait_until((lab / f"started.{name}").exists)
    return [int(pid) for pid in (lab / f"pid.{name}").read_text().split()]


def release(lab, *names):
    for name in names:
        lab.write(f"go.{name}")


def markers(lab):
    return sorted(path.name for path in lab.job("Work").glob("*.run.1") if path.name.startswith(("error", "finished")))
