"""What the manager says, and leaves alone, when the user has stopped a task."""

from engine_contract import steps

from sisyphus.store._task_files import TaskFiles


def test_a_stopped_job_is_named_as_such_and_is_not_cleared_with_the_interrupted_ones(setup):
    steps(setup, """tk.register_output("a", Step("a", action="sys.exit()").out)""")
    setup.manager(status=1)
    TaskFiles(str(setup.job("Step")), "run", 1).mark_stopped("TERM")
    output = setup.manager("-cio", "config.py", status=1)
    job_id = f"lab/{setup.job('Step').name}"
    assert f"stopped: Job<work/{job_id}> <target: a> (it was stopped by the user)" in output
    assert f"To continue it: `sis retry {job_id} config.py`" in output
    assert "The end of" not in output and setup.runs() == ["a"]
