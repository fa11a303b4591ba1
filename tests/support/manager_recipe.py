"""A recipe with the everyday jobs that the manager's tests share."""

import textwrap

JOBS = '''
class Step(Job):
    """Waits for the file `gate`, if given, and fails while the file fail-NAME exists."""

    def __init__(self, name, inputs=(), gate=None, **task):
        self.name, self.inputs, self.gate, self.task = name, inputs, gate, task
        self.out = self.output_path("out")

    def tasks(self):
        yield Task("run", **self.task)

    def run(self):
        note(self.name)
        if self.gate:
            wait_for(self.gate)
        if exists(f"fail-{self.name}"):
            raise RuntimeError(f"{self.name} went wrong")
        if exists(f"interrupt-{self.name}"):
            sys.exit(1)
        write(self.out, "".join(map(read, self.inputs)) + self.name)

def output(name, *inputs, **options):
    """Registers a Step under its name, as an output and as an alias."""
    job = Step(name, inputs, **options).add_alias(name)
    tk.register_output(name, job.out)
    return job
'''


def prepare(setup, config, recipe="", settings=""):
    setup.recipe(JOBS + textwrap.dedent(recipe))
    setup.config(config)
    setup.settings(settings)


def result(setup, name):
    return (setup / "output" / name).read_text()


def folder(setup, alias):
    return (setup / "alias" / alias).resolve()
