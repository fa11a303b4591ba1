"""Finding, reading, showing and debugging jobs in the console."""

import ast

import pytest
from support.console_lab import script
from support.harness import SIS, wait_until
from support.inspect_lab import lab, shared_lab

SWEEP = """
data = Step("data", [tk.Path("settings.py")], does="self.score.set('[red]\\\\x1b[2Jx')")
for lr in (0.1, 0.01):
    does = "print(1 / 0)" if lr == 0.1 else "self.score.set(4.5)"
    config = {"optimizer": {"lr": lr}, "args": [f"--batch-size={1 / lr:g}"]}
    train = Step(f"train/{lr}", [data.out], does, config=config)
    output(Step(f"score/{lr}", [train.out, data.score], config={"lr": "auto", "args": ["--beam", 4]}))
output(Array(), "array")
"""


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    setup = shared_lab(tmp_path_factory, SWEEP)
    setup.manager(status=1)
    setup.sis("shortcut", "clean_jobs")
    return setup


def test_jobs_are_found_by_class_alias_state_and_argument_and_walked_both_ways(sweep):
    trainings, scores = ["train/0.01", "train/0.1"], ["score/0.01", "score/0.1"]
    expected = {
        "tk.find_jobs(cls=Array)": [None],
        "tk.find_jobs('0.1.txt', cls=['Job'])": ["score/0.1"],
        "tk.find_jobs(alias='train/*')": trainings,
        "tk.find_jobs(state=['error', 'waiting'])": ["score/0.1", "train/0.1"],
        "tk.find_jobs('train/*', state='finished')": ["train/0.01"],
        "tk.find_jobs(lr=0.1)": ["train/0.1"],
        "tk.find_jobs(lr=lambda lr: lr < 0.05)": ["train/0.01"],
        "tk.find_jobs(batch_size=100)": ["train/0.01"],
        "tk.find_jobs(beam=4)": scores,
        "tk.find_jobs(absent=None)": [],
        "tk.inputs_of('train/0.1')": ["data"],
        "tk.inputs_of('score/0.1.txt', recursive=True)": ["data", "train/0.1"],
        "tk.users_of('data')": [*scores, *trainings],
        "tk.users_of(tk.get_job('data').out)": trainings,
        "tk.users_of(tk.get_job('data').out, recursive=True)": [*scores, *trainings],
    }
    code = f"print({{call: sorted(job.get_one_alias() for job in eval(call)) for call in {list(expected)}}})"
    assert ast.literal_eval(script(sweep, code)) == expected


def test_logs_and_variables_are_read_after_clean_up(sweep):
    code = """
        assert tk.variables("train/0.01") == {"score": 4.5} and tk.variables("train/0.1") == {}
        assert "id 2 speaks" in tk.read_log("array", None, "run", 2)
        assert "preparing" in tk.read_log("array", 9, "prepare")
        assert "\\n" not in tk.read_log("train/0.1", lines=1)
        tk.read_log("score/0.1")
    """
    assert script(sweep, code, status=1).endswith("has no log yet.\n")


def test_ipython_shows_trees_and_tables_and_a_mistake_without_a_traceback(sweep, tmp_path):
    typed = [
        "tk.find_jobs('train/*')",
        "tk.get_job('score/0.1')",
        "tk.get_job('data').score",
        "tk.read_log('train/0.1')",
    ]
    typed += ["{'nested': [tk.get_job('data')]}, [1, 2], []", "tk.get_job('dta')", "tk.find_jobs(state='failed')"]
    output = sweep.sis("console", answers="\n".join(typed), env={"IPYTHONDIR": str(tmp_path), "COLUMNS": "200"})
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert any(line.startswith("state job") and 'config["optimizer"]["lr"]' in line for line in lines)
    assert any(line.startswith("1 finished train/0.01") and line.endswith("4.5") for line in lines)
    assert "score/0.1 waiting" in lines and any(line.endswith("├── lr = 'auto'") for line in lines)
    assert any(line.endswith("out of train/0.1 error") for line in lines)
    assert r"available  = '[red]\x1b[2Jx'" in output and "\x1b[2J" not in output
    assert "ZeroDivisionError: division by zero" in lines
    assert "{'nested': [Job<alias/data " in output and "[1, 2]" in output
    assert "Near matches" in output and "There is no state 'failed'" in output and "querying.py" not in output


def test_a_failed_task_is_examined_and_finished_under_the_debugger(setup, terminal):
    lab(setup, "output(Array(failing=2), 'array')")
    setup.manager(status=1)
    job = setup.job("Array")

    def debug(arguments, *commands):
        screen = terminal([SIS, "console", "-s", "-c", f"tk.debug('array', task_id=2{arguments})"])
        for number, command in enumerate(commands):
            wait_until(lambda number=number: screen.text.count("(Pdb)") > number or screen.process.poll() is not None)
            screen.type(f"{command}\n")
        assert screen.wait() == 0, screen.text
        return screen.text

    seen = debug(", on_error=True", "p number * 21", "c")
    assert "-> assert number != self.failing" in seen and "42" in seen and (job / "error.run.2").exists()
    seen = debug("", "q")
    assert '-> note(f"id {number}")' in seen and "task_process.py" not in seen and not (job / "finished.run.2").exists()
    assert "id 2 speaks" in debug("", "!self.failing = 0", "c") and (job / "finished.run.2").exists()
    assert "needs a terminal" in script(setup, "tk.debug('array')", status=1)
