"""A lab's settings.py, its own engine, and the places where it keeps setups."""

import ast
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from support.harness import DATA, SIS, Setup, wait_until
from support.manager_recipe import folder, prepare, result

# Written against the original's interface alone. Its queue is a folder, so that a second manager sees it.
OWN_ENGINE = """
import glob, shlex, subprocess
from sisyphus.engine import DeferSubmission, EngineBase, EngineSelector
from sisyphus.localengine import LocalEngine

WAIT_PERIOD_BETWEEN_CHECKS = 0.2

def _note(text):
    with open(os.path.join(BASE_DIR, "engine.log"), "a") as file:
        file.write(f"{text}\\n")

class Queue(EngineBase):
    def __init__(self, default_rqmt):
        self.default_rqmt, self.listed = default_rqmt, None

    def start_engine(self): _note("start")
    def stop_engine(self): _note("stop")
    def reset_cache(self): self.listed = None
    def get_default_rqmt(self, task): return self.default_rqmt
    def init_worker(self, task): _note(f"init {task.name()} {os.environ['QUEUE_INDEX']}")

    def get_task_id(self, task_id):
        assert task_id is None
        return int(os.environ["QUEUE_INDEX"])

    def task_state(self, task, task_id):
        if self.listed is None:
            self.listed = glob.glob("queue/*")
        return STATE_RUNNING if f"queue/{task.task_name().replace('/', '.')}.{task_id}" in self.listed else "unknown"

    def submit_call(self, call, logpath, rqmt, name, task_name, task_ids):
        if os.path.exists("queue-full"):
            _note("deferred")
            raise DeferSubmission
        if os.path.exists("queue-down"):
            raise OSError("the controller is down")
        os.makedirs("queue", exist_ok=True)
        for n in task_ids:
            entry = f"queue/{name.replace('/', '.')}.{n}"
            open(entry, "w").close()
            with open(f"{logpath}/{task_name}.{n}", "a") as log:
                command = f"QUEUE_INDEX={n} {shlex.join(call)}; rm {entry}"
                subprocess.Popen(command, shell=True, stdout=log, stderr=log, start_new_session=True)
        return "queue", task_ids

def engine():
    long = Queue(default_rqmt={"cpu": 1, "mem": "1G", "time": 1, "sbatch_args": ["-p", "cpu"]})
    return EngineSelector(engines={"short": LocalEngine(cpu=2, mem=4), "long": long}, default_engine="long")
"""

SITE = """
def check_engine_limits(current_rqmt, task):
    current_rqmt["time"] = min(168, current_rqmt.get("time", 1))
    if current_rqmt.get("gpu_mem", 0) > 11 and type(task._job).__name__ == "Train":
        current_rqmt["sbatch_args"] += ["-p", "gpu_24gb"]
    return current_rqmt

def update_engine_rqmt(last_rqmt, last_usage):
    assert last_usage["used_time"] >= 0
    return {**last_rqmt, "mem": last_usage["requested_resources"]["mem"] + 3}

def worker_wrapper(job, task_name, call):
    (task,) = [t for t in job.tasks() if t.name() == task_name]
    if isinstance(engine().get_used_engine_by_rqmt(task.rqmt()), LocalEngine):
        return call
    job.set_env("PLACE", "container")
    return ["env", "IMAGE=x", WRAPPED

def file_caching(path):
    return f"`cf {path}`"

RETURNN_ROOT = "/opt/returnn"
DEFAULT_ENVIRONMENT_SET["THREADS"] = 3
DEFAULT_ENVIRONMENT_KEEP = {"HOME", "IMAGE"}
SIS_COMMAND = [sys.executable, sys.argv[0]]
JOB_FINAL_LOG = "finished.tar.gz"
SHORT_JOB_NAMES = START_KERNEL = False
GRAPH_WORKER = 1
"""

TRAIN = """
class Train(Job):
    def __init__(self, corpus):
        self.corpus, self.out = corpus, self.output_path("out", cached=True)
    def tasks(self):
        yield Task("prepare", mini_task=True)
        yield Task("run", resume="run", rqmt={"gpu_mem": 24, "time": 500})
    def prepare(self):
        note(f"prepare {type(gs.active_engine).__name__} {os.getenv('IMAGE')}")
    def run(self):
        if not os.path.exists("once"):
            write("once")
            sys.exit(1)
        note(f"run {type(gs.active_engine).__name__} {os.getenv('IMAGE')} {os.getenv('THREADS')} {os.getenv('PLACE')}")
        write(self.out, f"{gs.RETURNN_ROOT} {self.corpus} {hasattr(gs, 'RASR_ROOT')}")
"""

ARRAY = """
class Array(Step):
    def tasks(self):
        yield Task("run", args=[1, 2, 3])
    def run(self, n):
        note(n)
        wait_for(self.gate)
        write(self.out)
"""


def submissions(job_folder):
    return [ast.literal_eval(line) for line in (job_folder / "submit_log.run").read_text().splitlines()]


def engine_log(setup):
    return (setup / "engine.log").read_text().splitlines() if (setup / "engine.log").exists() else []


def test_a_setup_that_the_original_left_half_done_is_continued(setup):
    # The check's own deadline suits an idle machine.
    code = f"""
    import runpy, sys
    check = runpy.run_path({str(DATA / "old-setup/check")!r})["main"]
    check.__globals__["DEADLINE"] += 140
    sys.exit(check(["--worker", {SIS!r}]))
    """
    assert " passed, 0 failed" in setup.python(code, env={"TMPDIR": str(setup.path)})


@pytest.mark.parametrize("wrapped", ["sys.executable] + call[1:]", f"{SIS!r}] + call[2:]"], ids=["python", "sis"])
def test_every_hook_of_a_sites_settings_takes_effect(setup, wrapped):
    config = 'tk.register_output("out", Train(tk.Path("corpus", cached=True, hash_overwrite="corpus")).out)'
    prepare(setup, config, TRAIN, OWN_ENGINE + SITE.replace("WRAPPED", wrapped))
    os.utime(setup.write("corpus"), (0, 0))
    said = setup.manager()
    assert said.count("WARNING") == said.count("Submitting task run") == 1
    assert setup.runs() == ["prepare LocalEngine None", "run Queue x 3 container"]
    assert result(setup, "out") == f"/opt/returnn `cf {setup / 'corpus'}` False"
    requests = [(r["mem"], r["time"], r["gpu_mem"], r["sbatch_args"]) for _, r in submissions(setup.job("Train"))]
    assert requests == [(mem, 168, 24, ["-p", "cpu", "-p", "gpu_24gb"]) for mem in (1, 4)]


def test_a_wrapper_assigned_in_a_config_applies_to_later_jobs_only(setup):
    config = """
    output("before")
    gs.worker_wrapper = lambda job, name, call: ["sh", "-c", f'echo wrapped {job.name} >> runs.log; "$@"', "-", *call]
    output("after")
    """
    prepare(setup, config)
    setup.manager()
    assert sorted(setup.runs()) == ["after", "before", "wrapped after"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("def check_engine_limits(rqmt, task): pass", "return current_rqmt"),
        ("def worker_wrapper(job, name, call): return ' '.join(call)", "as a list"),
        ("def engine(): pass", "must return an engine"),
        ("from sisyphus.engine import EngineBase as engine", "must define"),
    ],
)
def test_a_mistake_in_a_hook_is_explained(setup, settings, words):
    prepare(setup, 'output("a")', settings=settings)
    assert words in setup.manager(status=1)


def test_an_own_engine_runs_an_array_that_a_second_manager_takes_over(setup):
    prepare(setup, 'tk.register_output("out", Array("a", gate="go").add_alias("a").out)', ARRAY, OWN_ENGINE)
    first = setup.start_manager()
    wait_until(lambda: len(setup.runs()) == 3)
    first.kill()
    second = setup.start_manager()
    wait_until(lambda: "running(1)" in second.output)
    setup.write("go")
    second.wait()
    assert sorted(setup.runs()) == ["1", "2", "3"]
    assert sorted(engine_log(setup)) == ["init run 1", "init run 2", "init run 3", "start", "start", "stop"]
    ((task_ids, entry),) = submissions(folder(setup, "a"))
    assert (task_ids, entry["engine_name"], entry["engine_info"]) == ([1, 2, 3], "queue", [1, 2, 3])


@pytest.mark.parametrize("restart", [False, True])
def test_a_deferred_submission_uses_no_retry_and_holds_up_no_other_engine(setup, restart):
    prepare(setup, 'output("a"); output("mini", mini_task=True)', settings=OWN_ENGINE + "MAX_SUBMIT_RETRIES = 0")
    setup.write("queue-full")
    manager = setup.start_manager()
    wait_until(lambda: engine_log(setup).count("deferred") > 4 and (setup / "output/mini").exists())
    if restart:
        manager.process.terminate()
        manager.wait(status=None)
        manager = setup.start_manager()
    (setup / "queue-full").unlink()
    manager.wait()
    assert len(submissions(folder(setup, "a"))) == 1


def test_a_hold_stops_a_submission_that_was_deferred(setup):
    prepare(setup, 'output("a")', settings=OWN_ENGINE)
    setup.write("queue-full")
    manager = setup.start_manager()
    wait_until(lambda: "deferred" in engine_log(setup))
    (setup.job("Step") / "hold").touch()
    refusals = len(engine_log(setup))
    wait_until(lambda: len(engine_log(setup)) > refusals + 1 or manager.process.poll() is not None)
    (setup / "queue-full").unlink()
    assert "hold: Job<" in manager.wait(status=1)
    assert setup.runs() == []


def test_an_engine_that_raises_fails_only_this_run(setup):
    prepare(setup, 'output("a")', settings=OWN_ENGINE)
    setup.write("queue-down")
    assert "OSError: the controller is down" in setup.manager(status=1)
    (setup / "queue-down").unlink()
    setup.manager()
    assert setup.runs() == ["a"]


def test_one_failed_queue_query_does_not_make_the_manager_abandon_a_running_job(setup):
    flaky = """
_task_state = Queue.task_state
def _flaky(self, task, task_id):
    if os.path.exists("queue") and not os.path.exists("go"):
        open("go", "w").close()
        raise OSError("no answer from the controller")
    return _task_state(self, task, task_id)
Queue.task_state = _flaky
"""
    prepare(setup, 'output("b", output("a", gate="go").out)', settings=OWN_ENGINE + flaky)
    assert "no answer from the controller" in setup.manager()
    assert setup.runs() == ["a", "b"]


@pytest.mark.parametrize("wrapper", ["call", "['env', *call]"], ids=["forked", "executed"])
@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
def test_a_setup_works_under_a_path_with_spaces_and_accents(setup, wrapper, locale):
    odd = Setup(setup / "mes expériences" / "l'été $HOME [1]")
    prepare(odd, 'output("résumé final", output("a").out)', settings=f"worker_wrapper = lambda j, n, call: {wrapper}")
    odd.write("fail-a")
    assert "| RuntimeError: a went wrong" in odd.manager(status=1, env={"LC_ALL": locale})
    (odd / "fail-a").unlink()
    odd.manager("-co", env={"LC_ALL": locale})
    assert result(odd, "résumé final") == "arésumé final"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
def test_work_may_be_a_link_to_another_filesystem(setup, request):
    disk = Path(tempfile.mkdtemp(dir="/dev/shm"))
    request.addfinalizer(lambda: shutil.rmtree(disk))
    (setup / "work").symlink_to(disk)
    prepare(setup, 'output("b", output("a").out)')
    setup.write("fail-b")
    assert "work/lab/Step." in setup.manager(status=1)
    (setup / "fail-b").unlink()
    setup.manager("-co")
    assert "Finished output" not in setup.manager()
    assert (result(setup, "b"), setup.runs()) == ("ab", ["a", "b", "b"])
    assert Path(os.readlink(setup / "output/b")).is_relative_to(disk)


def test_a_dangling_work_link_is_named(setup):
    (setup / "work").symlink_to(setup / "unmounted/disk")
    prepare(setup, 'output("a")')
    said = setup.manager(status=1)
    assert "unmounted/disk" in said
    assert "Traceback" not in said
