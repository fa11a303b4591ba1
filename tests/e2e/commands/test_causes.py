"""A failure shows its cause and what it blocks, and a waiting job its culprit."""

import json

import pytest
from support import sweep_lab, training_lab
from support.harness import wait_until

RECIPE = """
from sisyphus import Job, Task

class Shell(Job):
    def __init__(self, commands, inputs=()):
        self.commands, self.out = commands, self.output_path("out")

    def tasks(self):
        yield Task("run")

    def run(self):
        for command in self.commands:
            self.sh(command)
        self.sh("touch {out}")
"""
CONFIG = """
from sisyphus import tk
from recipe.shell import Shell

def job(name, *inputs, commands=("true",)):
    made = Shell([*commands, f": {name}"], [getattr(one, "out", one) for one in inputs])
    made.add_alias(name)
    return made

def py():
"""


def prepare(setup, body):
    setup.write("recipe/shell.py", RECIPE)
    setup.write("config.py", CONFIG + body)


def rows(setup):
    return {job["name"]: job for job in json.loads(setup.sis("status", "--json"))["jobs"]}


def test_a_commands_error_and_what_it_blocks_show_everywhere(setup):
    prepare(
        setup,
        """
    bad = job("bad", commands=["echo working; cat /no/such/file"])
    left, right = job("left", bad), job("right", bad, job("fine"))
    tk.register_output("joined", job("last", left, right).out)
    tk.register_output("starved", job("far", job("near", tk.Path("/no/such/input"))).out)
    """,
    )
    cause = "exited with status 1: cat: /no/such/file: No such file or directory"
    summary = setup.manager(status=1).rpartition("error: Job")[2]
    status = setup.sis("status")
    for output in (summary, status, setup.sis("why", "last")):
        assert cause in output and "blocks 3 jobs and the output joined" in output
    assert status.count("blocked by bad") == 3 and status.count("blocked by /no/such/input") == 2
    found = rows(setup)
    assert found["bad"]["blocks"] == {"jobs": 3, "outputs": 1, "output_names": ["joined"]}
    assert found["last"]["blocked_by"] == found["bad"]["id"]


def test_a_silent_command_is_not_given_the_words_of_an_earlier_one(setup):
    prepare(setup, """    tk.register_output("out", job("bad", commands=["echo harmless error", "exit 3"]).out)""")
    setup.manager(status=1)
    assert rows(setup)["bad"]["reason"] == "the command `exit 3` exited with status 3"


@pytest.mark.parametrize(
    "start",
    ["", pytest.param("import torch.distributed as d; d.init_process_group('gloo')", marks=pytest.mark.slow)],
)
def test_a_crashed_training_shows_its_exception(setup, start):
    training_lab.prepare(setup, "recover=None", f"{start}\nprint('\\r 1%|#| 1/9', end='')\nraise ValueError('no rows')")
    summary = setup.manager(status=1).rpartition("error: Job")[2]
    for output in (summary, setup.sis("status"), setup.sis("why", "out")):
        assert "rank 0 exited with status 1: ValueError: no rows" in output and "blocks the output out" in output


def test_a_sweeps_failed_run_blocks_nothing_and_is_not_blamed(setup):
    sweep_lab.prepare(setup, {"a": "crash", "b": "2"}, '"loss", rungs=[3]')
    hold = setup.write("wait.b.1")
    manager = setup.start_manager()
    wait_until(lambda: "error: " in manager.output)
    found = json.loads(setup.sis("status", "--json"))
    (failed,) = (job for job in found["jobs"] if job["state"] == "error")
    assert failed["blocks"] == {"jobs": 0, "outputs": 0, "output_names": []} and "it has crashed" in failed["reason"]
    assert not any(job["blocked_by"] for job in found["jobs"])
    assert failed["id"] not in {output["waits_for"] for output in found["outputs"]}
    hold.unlink()
    assert "it has crashed" in manager.wait(0).rpartition("No output needs it")[2]


def test_a_recipe_that_catches_a_failed_command_gets_the_error_of_subprocess(setup):
    code = """
        import subprocess
        from sisyphus import tools
        try:
            tools.sh("echo out; exit 4", capture_output=True, pipefail=False)
        except subprocess.CalledProcessError as error:
            print(error.args)
    """
    assert r"(4, 'echo out; exit 4', b'out\n', None)" in setup.python(code)
