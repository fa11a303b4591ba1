"""One task on one node. Every test runs with a forked worker and with one that a wrapper executes."""

import ast
import json
import os
import signal

import psutil
import pytest
from support.harness import is_alive, wait_until
from support.worker_lab import lab_fixture, markers, pids, release, several

__all__ = ["lab_fixture"]


def log(lab):
    return (lab.job("Work") / "log.run.1").read_text()


def usage(lab):
    return ast.literal_eval((lab.job("Work") / "usage.run.1").read_text())


# The task's surroundings

DUMP = """
import json
def body(job):
    write(job.out, json.dumps({**os.environ, "cwd": os.getcwd(), "stdin": sys.stdin.read()}))
"""


def test_the_environment_is_cleaned_and_then_set_by_engine_and_job(lab):
    config = """
        job = Work()
        job.set_env("BY_JOB", "job $HOME 'x'")
        job.set_env("EXPANDED", "${DROPPED}/bin", verbatim=False)
        tk.register_output("out", job.out)
    """
    settings = "DEFAULT_ENVIRONMENT_KEEP.add('WRAPPED'); DEFAULT_ENVIRONMENT_SET.update(BY_ENGINE=0, BY_JOB=0)"
    lab.prepare(DUMP, config, "env={'BY_ENGINE': 'engine', 'BY_JOB': 'engine'}", settings)
    lab.manager(env={"DROPPED": "/opt", "TMP": "/kept"})
    seen = json.loads((lab / "output/out").read_text())
    expected = {"TMP": "/kept", "OMP_NUM_THREADS": "1", "BY_ENGINE": "engine", "BY_JOB": "job $HOME 'x'", "stdin": ""}
    assert seen.items() >= (expected | {"EXPANDED": "/opt/bin", "cwd": str(lab.job("Work") / "work")}).items()
    assert "DROPPED" not in seen
    assert ("WRAPPED" in seen) == lab.is_executed


def test_without_clean_up_the_task_inherits_the_environment(lab):
    lab.prepare(DUMP, settings="CLEANUP_ENVIRONMENT = False")
    lab.manager(env={"KEPT": "a b", "OMP_NUM_THREADS": "7"})
    seen = json.loads((lab / "output/out").read_text())
    assert (seen["KEPT"], seen["OMP_NUM_THREADS"]) == ("a b", "7")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_task_may_run_functions_of_its_recipe_in_a_pool(lab, method):
    body = f"""
        import multiprocessing
        def square(number):
            return number**2
        def body(job):
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                write(job.out, pool.map(square, [2, 3]))
    """
    lab.prepare(body)
    lab.manager()
    assert (lab / "output/out").read_text() == "[4, 9]"


def test_the_usage_file_counts_the_memory_of_child_processes(lab):
    body = """
        def body(job):
            subprocess.run([sys.executable, "-c", "data = b'x' * 200 * 2**20"], check=True)
    """
    lab.prepare(body, several(a={"mem": "3G"}))
    lab.manager()
    used = usage(lab)
    assert 0.19 < used["max"]["rss"] < 1
    assert used["used_time"] > 0
    assert (used["host"], used["out_of_memory"], used["requested_resources"]["mem"]) == (os.uname().nodename, False, 3)


def test_an_engine_that_cannot_measure_usage_does_not_end_the_task(lab):
    settings = (
        "from sisyphus.engines import LocalEngine\n"
        "def broken(self, process):\n    open('measured', 'w').close()\n    raise KeyError('no cgroup')\n"
        "LocalEngine.get_job_used_resources = broken"
    )
    lab.prepare("def body(job): wait_for('measured')", settings=settings)
    lab.manager()
    assert "no cgroup" in log(lab)


# How a task ends


def test_open_files_threads_and_exit_handlers_are_completed_before_the_task_counts_as_finished(lab):
    body = """
        import atexit, ctypes, gzip, threading
        kept = []
        def late():
            threading.main_thread().join()
            note("thread")
        def body(job):
            job.file = open(job.out, "w")
            job.file.write("never closed")
            kept.append(gzip.open("zipped", "wt"))
            kept[0].write("nor this")
            threading.Thread(target=late).start()
            atexit.register(note, "exit handler")
            print("no newline", end="")
            ctypes.CDLL(None).printf(b"from C")
    """
    lab.prepare(body)
    lab.manager()
    assert (lab / "output/out").read_text() == "never closed"
    assert lab.python(f"import gzip; print(gzip.open('{lab.job('Work')}/work/zipped', 'rt').read())") == "nor this\n"
    assert lab.runs() == ["thread", "exit handler"]
    assert "no newline" in log(lab)
    assert "from C" in log(lab)


def test_c_libraries_finish_even_if_python_has_nothing_left_to_do(lab):
    body = """
        import ctypes
        def body(job):
            libc = ctypes.CDLL(None)
            libc.strdup.restype = ctypes.c_void_p
            libc.printf(b"buffered in C")
            libc["__cxa_atexit"](libc.puts, ctypes.c_void_p(libc.strdup(b"exit handler in C")), None)
    """
    lab.prepare(body)
    lab.manager()
    assert "buffered in C" in log(lab) and "exit handler in C" in log(lab)


@pytest.mark.parametrize("end", ["raise ValueError('bad')", "sys.exit(3)"])
def test_a_task_that_does_not_return_saves_its_files_and_waits_for_no_thread(lab, end):
    body = f"""
        import atexit, threading
        def body(job):
            job.file = open("progress", "w")
            job.file.write("step 7")
            atexit.register(note, "exit handler")
            threading.Thread(target=wait_for, args=["never"]).start()
            {end}
    """
    lab.prepare(body, settings="STOP_GRACE_PERIOD = 1000")
    lab.manager(status=1)
    assert (lab.job("Work") / "work/progress").read_text() == "step 7"
    assert lab.runs() == ["exit handler"]
    wait_until(lambda: not lab.processes())


def test_an_input_that_vanished_fails_the_task_before_its_body(lab):
    config = """
        job = Work(source=tk.Path("data"))
        tk.register_output("out", job.out)
    """
    settings = "import sys\nif 'worker' in sys.argv and os.path.exists('data'):\n    os.remove('data')"
    lab.prepare("def body(job): note('ran')", config, settings=f"{settings}\nWAIT_PERIOD_FOR_INPUTS_AVAILABLE = 1000")
    lab.write("data")
    assert f"The input {lab / 'data'} does not exist" in lab.manager(status=1)
    assert (markers(lab), lab.runs()) == (["error.run.1"], [])
    wait_until(lambda: not lab.processes())


def test_an_exception_is_shown_with_the_frames_of_the_recipe_alone(lab):
    lab.prepare("def body(job): 1 / 0")
    output = lab.manager(status=1)
    assert "ZeroDivisionError" in output
    assert "recipe/lab.py" in output
    assert "task_process" not in output
    assert markers(lab) == ["error.run.1"]


@pytest.mark.parametrize("end", ["sys.exit(0)", "os._exit(0)"])
def test_a_task_that_exits_instead_of_returning_is_interrupted(lab, end):
    lab.prepare(f"def body(job): {end}")
    output = lab.manager(status=1)
    assert ("called sys.exit(0)" if "sys" in end else "exited with status 0") in output
    assert markers(lab) == []


def test_a_segfault_is_an_error_that_shows_the_line(lab):
    body = """
        import ctypes, resource
        def body(job):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
    """
    lab.prepare(body, resumable=True)
    output = lab.manager(status=1)
    assert "SIGSEGV" in output
    assert "in body" in output
    assert markers(lab) == ["error.run.1"]


@pytest.mark.parametrize(
    "kill",
    [
        "subprocess.run('sh -c \"kill -9 \\\\$\\\\$\"; exit $?', shell=True, check=True)",
        "subprocess.run(['sh', '-c', 'kill -9 $$'], check=True)",
        "os.kill(os.getpid(), signal.SIGKILL)",
    ],
    ids=["137", "-9", "itself"],
)
def test_a_kill_in_any_form_is_resubmitted_with_more_memory(lab, kill):
    body = f"""
        def body(job):
            if not exists("runs.log"):
                note("killed")
                {kill}
    """
    lab.prepare(body, several(a={"mem": 4}), resumable=True)
    lab.manager()
    assert (usage(lab)["requested_resources"]["mem"], markers(lab)) == (8, ["finished.run.1"])


@pytest.mark.parametrize("reaction", ["raise", "raise RuntimeError('half done')", "return"])
def test_sigint_to_the_process_group_interrupts_and_resubmits(lab, reaction):
    body = f"""
        def body(job):
            note(sorted(name for name in os.listdir("..") if name.startswith("error")))
            if not exists("interrupted"):
                write(gs.BASE_DIR + "/interrupted")
                try:
                    os.killpg(0, signal.SIGINT)
                    wait_for("never")
                except KeyboardInterrupt:
                    note("tidied up")
                    {reaction}
    """
    lab.prepare(body, resumable=True)
    lab.manager()
    assert lab.runs() == ["[]", "tidied up", "[]"]
    assert markers(lab) == ["finished.run.1"]


STUBBORN = """
def body(job):
    script = f"trap '' TERM; echo $$ > {gs.BASE_DIR}/draft; mv {gs.BASE_DIR}/draft {gs.BASE_DIR}/orphan; exec sleep 999"
    subprocess.run(["sh", "-c", 'env -i setsid sh -c "$0" &', script], check=True)
    wait_for("orphan")
    write(f"{gs.BASE_DIR}/pid.a", f"{os.getppid()} {os.getpid()}")
    write(f"{gs.BASE_DIR}/started.a")
    wait_for("go.a")
"""


@pytest.mark.parametrize("end", ["returns", "worker terminated", "worker killed"])
def test_no_process_survives_its_task_and_others_are_left_alone(lab, end):
    lab.prepare(STUBBORN, settings="STOP_GRACE_PERIOD = 0.2")
    bystander = lab.start("999", command=["sleep"])
    manager = lab.start_manager()
    worker, task = pids(lab)
    if end == "returns":
        release(lab, "a")
    else:
        os.kill(worker, signal.SIGKILL if "killed" in end else signal.SIGTERM)
    manager.wait(0 if end == "returns" else 1)
    assert not is_alive(task)
    assert not is_alive((lab / "orphan").read_text())
    assert is_alive(bystander.pid)


def test_a_killed_worker_leaves_nothing_behind_even_without_a_manager(lab):
    lab.prepare(STUBBORN, settings="STOP_GRACE_PERIOD = 0.2")
    manager = lab.start_manager()
    worker, _ = pids(lab)
    manager.kill()
    wait_until(lambda: len(psutil.Process(worker).children()) == 3)  # the task, the orphan and the worker's keeper
    os.kill(worker, signal.SIGKILL)
    wait_until(lambda: not lab.processes())
