"""What the manager says when a task restarts, or the user has stopped it."""

import re
import shlex

from support.harness import wait_until
from support.training_lab import prepare, release, runs, told


def test_a_stopped_job_is_named_as_such_and_is_not_cleared_with_the_interrupted_ones(setup):
    prepare(setup, "recover=Recovery()", "tell()\nif RUN == 0: forever()")
    manager = setup.start_manager("config.py")
    told(setup, "0.0")
    setup.sis("stop", "out")
    for output in (manager.wait(status=1), setup.manager("-cio", "config.py", status=1)):
        assert re.search(r"WARNING: stopped: Job<.*\(it was stopped by the user\)", output)
        assert "The end of" not in output and runs(setup) == 1
    setup.sis(*shlex.split(re.search(r"To continue it: `sis (retry .* config.py)`", output)[1]))
    setup.manager()
    assert runs(setup) == 2


def test_each_restart_inside_the_allocation_is_told_once_while_the_job_runs(setup):
    prepare(setup, "recover=Recovery(after=0)", "if RUN == 0: save(5); sys.exit(3)\nwait_for('go')")
    manager = setup.start_manager()
    wait_until(lambda: "restarted: Job<" in manager.output)
    release(setup, "go")
    (line,) = (line for line in manager.wait().splitlines() if "restarted" in line)
    assert "rank 0" in line and "log.run.1.rank0" in line and line.endswith("Its checkpoint is step 5.")
