"""The recipe that the tests of the console, the cleaner and the pages share."""

import textwrap

RECIPE = """
class Step(Job):
    def __init__(self, name, source=None):
        self.name, self.source = name, source
        self.out = self.output_path("out")

    def run(self):
        note(self.name)
        print("log of", self.name)
        write("scratch")
        if exists(f"block-{self.name}"):
            wait_for("go")
        if exists(f"fail-{self.name}"):
            raise ValueError("as asked")
        write(self.out, self.name)

def chain(*names):
    jobs = []
    for name in names:
        jobs.append(Step(name, jobs[-1].out if jobs else None))
    return jobs
"""

CHAIN = """
a, b, c = chain("a", "b", "c")
a.add_alias("first")
tk.register_output("result", c.out)
"""


def prepare(setup, config=CHAIN, recipe=""):
    setup.recipe(RECIPE + textwrap.dedent(recipe))
    setup.config(config)


def script(setup, code, **options):
    """Runs code in the console, after the config, with the recipe's names in scope."""
    return setup.sis("console", "--script", "-c", "from lab import *\n" + textwrap.dedent(code), **options)


def folder(setup, name):
    """The folder of the Step with this name."""
    (found,) = (job for job in setup.jobs("Step") if _name(job) == name)
    return found


def present(setup):
    """The names of the Steps that have a folder."""
    return sorted(_name(job) for job in setup.jobs("Step") if job.name.count(".") == 1)


def _name(job):
    lines = (job / "info").read_text().splitlines()
    return next(line.removeprefix("PARAMETER: name: ") for line in lines if line.startswith("PARAMETER: name: "))


def snapshot(top):
    """Without the index, which any command may write."""
    paths = (path for path in top.rglob("*") if path.name != ".uphill" and "/.uphill/index" not in str(path))
    return {str(path.relative_to(top)): path.is_file() and path.read_bytes() for path in paths}
