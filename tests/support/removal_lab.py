"""Stored jobs, readers that reach them in every way that a path can be spelled, and the commands that remove jobs."""

import os

from support.harness import Setup, wait_until

RECIPE = """
class Stored(Job):
    \"\"\"Its output holds its name, or is a link to another one's, of which the graph knows nothing.\"\"\"

    def __init__(self, name, links_to=None):
        self.name, self.links_to, self.out = name, links_to, self.output_path("out")
        self.keep_value(10)
        self.add_alias(name)

    def run(self):
        if exists(f"fail-{self.name}"):
            write(self.out, self.name)
            raise ValueError("as asked")
        if self.links_to:
            os.symlink(os.path.realpath(Stored(self.links_to).out), self.out)
        else:
            write(self.out, self.name)

class Reader(Job):
    \"\"\"Looks at its input as it starts, and again when it is told to end.\"\"\"

    def __init__(self, name, source, inside=""):
        self.name, self.source, self.inside, self.out = name, source, inside, self.output_path("out")

    def run(self):
        first = self.look()
        note(self.name)
        wait_for("go")
        write(self.out, repr([first, self.look()]))

    def look(self):
        source = min(self.source.weights) if isinstance(self.source, Options) else self.source
        file = os.path.join(gs.BASE_DIR, str(source) + self.inside)
        return (read(file), os.stat(file).st_mtime_ns) if os.path.exists(file) else None

class Options:
    def __init__(self, file):
        self.weights = {file: 0.5}

def reader(name, job, spelling="output"):
    def named(path, inside=""):
        return Reader(name, tk.Path(path, hash_overwrite=name), inside)

    folder, real = job._sis_path(), os.path.realpath(job._sis_path(abspath=True))
    if spelling in ("link", "folder of links") and not os.path.exists(f"links/{name}"):
        os.makedirs(f"links/{name}/deep")
        os.symlink(os.path.relpath(real, os.path.realpath(f"links/{name}")), f"links/{name}/job")
        os.symlink(f"{real}/output/out", f"links/{name}/deep/out")
    found = {
        "output": lambda: Reader(name, job.out),
        "real path": lambda: named(f"{real}/output/out"),
        "detour": lambda: named(f"{folder}/work/../output//out"),
        "output folder": lambda: named(f"{folder}/output", "/out"),
        "job folder": lambda: named(folder, "/output/out"),
        "link": lambda: named(f"links/{name}/job/output/out"),
        "folder of links": lambda: named(f"links/{name}/deep", "/out"),
        "text": lambda: Reader(name, f"{real}/output", "/out"),
        "text in an object": lambda: Reader(name, Options(f"{real}/output/out")),
    }[spelling]()
    tk.register_output(name, found.out)
    return found

def keep(*jobs):
    for job in jobs:
        tk.register_output(job.name, job.out)

def keep_behind(*jobs):
    \"\"\"They are in the graph, but nothing waits for them.\"\"\"
    tk.register_output("last", Last([job.out for job in jobs]).out)

class Last(Job):
    def __init__(self, inputs):
        self.inputs, self.out = inputs, self.output_path("out")

    def run(self):
        write(self.out)
"""

SPELLINGS = [
    "output",
    "real path",
    "detour",
    "output folder",
    "job folder",
    "link",
    "folder of links",
    "text",
    "text in an object",
]
YES = "y\ny\n"

# The command stops before the file operation that PAUSE counts or names.
PAUSE = """
import time

if "PAUSE" in os.environ and "console" not in sys.argv:
    def pause(event, arguments, seen=[]):
        if event in ("os.mkdir", "os.rename", "os.scandir", "os.listdir", "shutil.rmtree") and "paused" not in seen:
            seen.append(event)
            wanted = os.environ["PAUSE"]
            if wanted == str(len(seen)) or (wanted.startswith(event) and wanted.split()[1] in str(arguments[:2])):
                seen.append("paused")
                open("paused", "w").close()
                while os.path.exists("paused"):
                    time.sleep(0.01)

    sys.addaudithook(pause)
"""
BEFORE_THE_RENAME = {"PAUSE": "os.rename /.bin."}


def prepare(setup):
    setup.recipe(RECIPE)
    setup.settings("WAIT_PERIOD_MTIME_OF_INPUTS = 0\n" + PAUSE)


def config(setup, name, body):
    setup.write(name, f"from lab import *\ndef py():\n    {body}\n")
    return name


def neighbour(setup):
    """A second setup with the same work directory."""
    other = Setup(setup.path.with_name("neighbour"))
    prepare(other)
    (setup / "work").mkdir(exist_ok=True)
    (other / "work").symlink_to(setup / "work")
    return other


def stored(setup):
    """The folders of the Stored jobs that are in their places, by name."""
    folders = (path for path in (setup / "work/lab").glob("Stored.*") if path.name.count(".") == 1)
    return {(path / "info").read_text().split("PARAMETER: name: ")[1].split()[0]: path for path in folders}


def await_pause(setup, command):
    """False if the command has ended before it got that far."""
    wait_until(lambda: "paused" in os.listdir(setup.path) or command.process.poll() is not None)
    return "paused" in os.listdir(setup.path)


def resume(setup):
    (setup / "paused").unlink()


def seen(setup, name):
    """What a finished reader found as it started and as it ended."""
    return eval((setup / "output" / name).read_text())
