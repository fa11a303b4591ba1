"""What an item of an array costs does not grow with the array."""

import shutil

from support.harness import Setup

SIZE = 2000

# In every process: notes each call whose cost is that of the whole array.
COUNTING = """
import ast, os

def count(what):
    with open(os.environ.get("LARGE_CALLS") or os.devnull, "a") as file:
        file.write(what + "\\n")

def listdir(folder=".", real=os.listdir):
    names = real(folder)
    if len(names) > 1500 and "/work/" in os.path.abspath(folder):
        count("listdir")
    return names

class Scan:
    def __init__(self, folder=".", real=os.scandir):
        self.entries, self.seen = real(folder), 0
    def __next__(self):
        self.seen += 1
        if self.seen == 1500:
            count("scandir")
        return next(self.entries)
    def close(self, *_):
        self.entries.close()
    __iter__ = __enter__ = lambda self: self
    __exit__ = close

def literal_eval(text, real=ast.literal_eval):
    if len(str(text)) > 5000:
        count("literal_eval")
    return real(text)

os.listdir, os.scandir, ast.literal_eval = listdir, Scan, literal_eval
"""

RECIPE = """
class Array(Job):
    def __init__(self, source=None):
        self.source, self.out = source, self.output_path("out")

    def tasks(self):
        yield Task("run", args=range(1, SIZE + 1))

    def run(self, number):
        assert number % 2 or exists("repaired")
        write(self.out)
"""


def pretend_finished(folder, task_ids):
    """As their workers and their submission would have left it."""
    for task_id in task_ids:
        (folder / f".uphill/run.{task_id}").mkdir(parents=True)
        for kind in ("finished", "log"):
            (folder / f"{kind}.run.{task_id}").touch()
    (folder / "submit_log.run").write_text(f"{(list(task_ids), {'cpu': 1})}\n")


def large_calls(path, items):
    """By command, where so many items of an array run and half fail. Its input is another array."""
    setup = Setup(path)
    setup.settings("CLEANUP_ENVIRONMENT = False")
    setup.recipe(f"SIZE = {SIZE}\n{RECIPE}")
    setup.config('job = Array(Array().out); job.add_alias("second"); tk.register_output("o", job.out)')
    setup.write("site/sitecustomize.py", COUNTING)
    listed = setup.python("from recipe.lab import Array; print(Array()._sis_path(), Array(Array().out)._sis_path())")
    first, second = (setup / name for name in listed.split())
    pretend_finished(first, range(1, SIZE + 1))
    for name in ("finished", "info", "output/out"):
        setup.write(f"{first}/{name}")
    pretend_finished(second, range(1, SIZE - items + 1))
    counts = {}

    def count(*command, status=None):
        calls = setup.write("calls")
        setup.sis(*command, status=status, env={"PYTHONPATH": str(setup / "site"), "LARGE_CALLS": str(calls)})
        counts[" ".join(command)] = len(calls.read_text().splitlines())

    count("manager", "-r", status=1)
    assert len(list(second.glob("error.*"))) == items // 2
    count("status")
    for command in ("why", "logs", "retry", "stop"):
        count(command, "second", status=0)
    count("retry", "second", "config.py", status=0)
    setup.write("repaired")
    count("manager", "-r", "config.py", status=0)
    assert len(list(second.glob("finished.run.*"))) == SIZE
    shutil.rmtree(path)
    return counts


def test_more_items_cause_no_more_listings_of_the_array_or_readings_of_all_its_ids(tmp_path):
    few, many = (large_calls(tmp_path / str(items), items) for items in (4, 24))
    assert few["manager -r"] > 0  # or nothing is counted
    # A manager's polls come by the clock. Anything that each item does would add at least ten.
    assert {command: (few[command], calls) for command, calls in many.items() if calls >= few[command] + 10} == {}
