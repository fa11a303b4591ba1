"""A second manager, and Ctrl-C at any point of a manager's work."""

import itertools
import os
import signal

import pytest
from support.harness import wait_until
from support.manager_recipe import folder, prepare, result

INTERRUPTED = 128 + signal.SIGINT

CLEANING = """
JOB_AUTO_CLEANUP = True
JOB_CLEANER_INTERVAL = WAIT_PERIOD_JOB_CLEANUP = 0
"""

# Presses Ctrl-C at the first audited event that matches CTRL_C. A background thread then hangs, as on a dead disk.
CTRL_C = """
import re, signal, sys, threading

def press_ctrl_c(event, arguments):
    moment = f"{threading.current_thread().name} {event} {arguments}"
    if "CTRL_C" in os.environ and re.search(os.environ["CTRL_C"], moment):
        del os.environ["CTRL_C"]
        os.killpg(0, signal.SIGINT)
        if threading.current_thread() is not threading.main_thread():
            threading.Event().wait()

if "manager" in sys.argv:
    EVENTS = ("import", "open", "os.listdir", "os.symlink", "os.rename", "os.link", "os.remove")
    sys.addaudithook(lambda event, arguments: event in EVENTS and press_ctrl_c(event, arguments))
"""
MOMENTS = {
    "while starting": r"MainThread import \('sisyphus.cli.command'",
    "while loading the config": r"MainThread open .*recipe/lab\.py",
    "in the first pass over the graph": r"MainThread os.listdir .*/work/lab/Step",
    "while setting a job up": r"MainThread os.rename .*job\.save",
    "while announcing a task": r"MainThread os.link .*intent",
    "between submitting and noting that": r"MainThread os.rename .*submit_log",
    "while replacing a link": r"MainThread os.rename .*alias/",
    "while linking an output": r"MainThread os.symlink .*output/out",
    "while looking for stale jobs": r"stale (open|os.listdir) .*/work/lab/Step",
    "while packing": r"clean-up os.link .*finished\.tar\.gz",
    "while deleting what is packed": r"clean-up os.remove .*log\.run\.1",
}


def assert_quiet(output):
    assert not any(word in output for word in ("Traceback", "Exception", "Warning", "WARNING", "ERROR")), output


def test_ctrl_c_at_any_moment_ends_the_manager_quietly_and_costs_nothing(setup):
    config = """
    output("slow", gate="go")
    for name in os.environ["NAMES"].split():
        output(name)
    """
    prepare(setup, config, settings=CLEANING + CTRL_C + "MAX_SUBMIT_RETRIES = 0")
    (setup / "alias").mkdir()
    names = []
    for moment, pattern in MOMENTS.items():  # each manager has a new job, so that its moment is sure to come
        names.append(moment.replace(" ", "-"))
        (setup / "alias" / names[-1]).symlink_to("elsewhere")
        env = {"NAMES": " ".join(names)}
        assert_quiet(setup.start_manager(env=env | {"CTRL_C": pattern}).wait(INTERRUPTED, timeout_s=120))
    setup.write("go")
    assert_quiet(setup.manager(env=env))
    setup.sis("shortcut", "clean_jobs", env=env)
    assert sorted(setup.runs()) == sorted(["slow", *names])
    assert [result(setup, name) for name in names] == names
    assert all({"finished", "log.run.1"}.isdisjoint(os.listdir(folder(setup, name))) for name in names)
    assert [draft for place in ("alias", "output") for draft in (setup / place).glob(".draft.*")] == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_recipe_that_swallows_the_interruption_does_not_keep_the_manager_alive(setup, number):
    recipe = f"""
    class Careless(Step):
        def completed_fraction(self):
            try:
                signal.raise_signal({int(number)})
            except:
                pass
    """
    prepare(setup, 'tk.register_output("a", Careless("a", gate="never").out)', recipe)
    assert_quiet(setup.start_manager().wait(128 + number, timeout_s=120))


def test_ctrl_c_is_quiet_with_a_waiting_config_and_when_pressed_again_and_again(setup):
    prepare(setup, "")
    setup.write(
        "config.py",
        """
        from lab import *

        async def py():
            await tk.async_run(output("a", gate="go").out)
        """,
    )
    manager = setup.start_manager()
    wait_until(setup.runs)
    while manager.process.poll() is None:
        os.kill(manager.pid, signal.SIGINT)
    assert_quiet(manager.wait(status=None))
    assert manager.process.returncode in (INTERRUPTED, -signal.SIGINT)


def test_overlapping_graphs_share_a_training_and_an_array_and_a_surplus_worker_changes_nothing(setup):
    recipe = """
    from sisyphus.jobs import Recovery, TrainingJob

    class Array(Step):
        def run(self, index):
            note(f"id {index}")
            write(self.out)
    """
    config = """
    training = TrainingJob("scripts/train.py", [gs.BASE_DIR], nodes=2, recover=Recovery())
    array = Array("array", [training.out_dir], args=range(3))
    output(os.environ["OWN"], array.out)
    """
    prepare(setup, config, recipe, CLEANING + "STAGE_CODE = True\nWAIT_PERIOD_BETWEEN_CHECKS = 0.2")
    script = """
    import os, sys, time
    with open(f"{sys.argv[1]}/runs.log", "a") as file:
        file.write(f"rank {os.environ['RANK']}\\n")
    while not os.path.exists(f"{sys.argv[1]}/go"):
        time.sleep(0.02)
    """
    setup.write("scripts/train.py", script)
    managers = [setup.start_manager(env={"OWN": name}) for name in ("one", "two")]
    wait_until(lambda: len(setup.runs()) == 2 and all("running" in manager.output for manager in managers))
    job = setup.job("TrainingJob")

    def logs_and_markers():
        files = itertools.chain(*map(job.glob, ("log.*", "error.*", "finished*", "submit_log.*")))
        return {file.name: file.stat().st_ino for file in files}

    before = logs_and_markers()
    assert "Not running run.1" in setup.sis("worker", job, "run", 1)
    assert logs_and_markers() == before and (job / "log.run.1").read_text().count("====") == 1
    setup.write("go")
    for manager in managers:
        assert_quiet(manager.wait())
    assert sorted(setup.runs()) == ["id 0", "id 1", "id 2", "one", "rank 0", "rank 1", "two"]
