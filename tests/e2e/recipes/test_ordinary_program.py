"""A task behaves as a program that has loaded settings and recipes itself, and so do its children."""

import json
import os
import signal
import sys
import textwrap

import psutil
import pytest
from support.harness import SIS, is_alive, wait_until
from support.worker_lab import lab_fixture, markers

__all__ = ["lab_fixture"]

once = pytest.mark.parametrize("lab", ["forked"], indirect=True)  # where a wrapper would add nothing

# Of each kind of thing that a fork loses, one. `serves()` tells for each whether it works in this process.
SERVICES = """
import asyncio, concurrent.futures, logging, logging.handlers, os, queue, threading

class Services:
    def __init__(self):
        self.pool = concurrent.futures.ThreadPoolExecutor(1)
        self.pool.submit(int).result()
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()
        self.lock, self.wanted = threading.Lock(), threading.Event()
        self.lock.acquire()
        threading.Thread(target=lambda: self.wanted.wait() and self.lock.release(), daemon=True).start()
        self.records, self.heard = queue.Queue(), queue.Queue()
        logging.handlers.QueueListener(self.records, logging.handlers.QueueHandler(self.heard)).start()

    def serves(self):
        if not self.thread.is_alive():
            return False  # rather than hang
        self.wanted.set()
        self.records.put(logging.makeLogRecord({"msg": "heard"}))
        with self.lock:
            in_loop = asyncio.run_coroutine_threadsafe(asyncio.sleep(0, True), self.loop).result()
            return in_loop and self.pool.submit(bool, 1).result() and self.heard.get().msg == "heard"

AT_IMPORT = Services()
"""

THREADED = """
sys.path.append(BASE_DIR)
import services
from sisyphus.engines import LocalEngine
in_settings = services.Services()

def engine():
    made = LocalEngine(cpus=2)
    made.services = services.Services()
    return made

def all_serve():
    return all(one.serves() for one in (in_settings, services.AT_IMPORT, active_engine.services))
"""


def prepare_threads(lab, body, settings="", **options):
    lab.write("services.py", SERVICES)
    lab.prepare(body, settings=THREADED + textwrap.dedent(settings), **options)


def without_a_manager(lab):
    """Sets up the job and returns the arguments of a worker that nobody has announced."""
    lab.sis("manager", answers="s\nn\n")
    return "worker", lab.job("Work"), "run", 1


# Threads of the settings


def test_threads_of_settings_their_imports_and_the_engine_serve_each_node_in_each_generation(lab):
    body = """
        def body(job):
            place = f"{runtime.rendezvous().generation}.{runtime.node_rank()}"
            note(f"{place} {gs.all_serve()} {os.environ['APPENDED']}")
            write(f"{gs.BASE_DIR}/{place}")
            if place == "0.0":
                wait_for("0.1")
                raise RuntimeError("once")

        from sisyphus.store.records import Policy, RecoveryRules
        Task._own_policy = Policy(resumable=True, recovery=RecoveryRules(retries=1))
    """
    settings = """
        CLEANUP_ENVIRONMENT = False
        if "worker" in sys.argv:
            os.environ["APPENDED"] = os.environ.get("APPENDED", "") + "once"
    """
    config = 'tk.register_output("out", Work(rqmt={"nodes": 2}).out)'
    prepare_threads(lab, body, settings, config=config, resumable=True)
    lab.manager()
    assert sorted(lab.runs()) == [f"{place} True once" for place in ("0.0", "0.1", "1.0", "1.1")]
    wait_until(lambda: not lab.processes())


@once
@pytest.mark.parametrize(
    "command", [[SIS], [sys.executable, "-m", "sisyphus"], [sys.executable, "own.py"]], ids=["sis", "module", "own"]
)
def test_threads_of_the_settings_serve_a_recipe_in_a_worker_that_no_manager_announced(lab, command):
    body = """
        if tk.running_in_worker():
            note(f"import {gs.all_serve()}")
        def body(job):
            gs.REPORT.write("never closed")
    """
    prepare_threads(lab, body, 'REPORT = open(f"{BASE_DIR}/report", "a")')
    lab.write("own.py", "from sisyphus import gs, __main__\ngs.all_serve\n__main__.main()")
    lab.sis(*without_a_manager(lab), command=command)
    assert lab.runs() == ["import True"] * 2  # to learn its requirements, and to run it
    assert (markers(lab), (lab / "report").read_text()) == (["finished.run.1"], "never closed")
    assert not lab.processes()


@once
def test_torch_computes_in_the_task_and_its_data_loader_after_the_settings_have_used_it(lab):
    settings = """
        if "worker" in sys.argv:
            import torch
            torch.set_num_threads(2)
            TOTAL = int(torch.ones(1 << 20).exp().log().sum())  # large enough for OpenMP's threads
    """
    body = """
        def collate(batch):
            return gs.TOTAL + batch[0]
        def body(job):
            data = gs.torch.utils.data
            loader = data.DataLoader([1], num_workers=1, collate_fn=collate, multiprocessing_context="spawn")
            write(job.out, [int(gs.torch.ones(1 << 20).exp().log().sum()) - gs.TOTAL, *(x - gs.TOTAL for x in loader)])
    """
    lab.prepare(body, settings=textwrap.dedent(settings))
    lab.manager()
    assert (lab / "output/out").read_text() == "[0, 1]"


# The task's children

CHILDREN = """
import concurrent.futures, json, multiprocessing, sisyphus
LIMIT = gs.LIMIT  # as a recipe is imported

def look(data, out):
    import helper
    settings = [LIMIT, gs.FROM_SHELL, gs.BY_VARIABLE, type(gs.active_engine).__name__, tk.running_in_worker()]
    paths = [str(data), out.get_path(), tk.Path("relative").get_path()]
    return [settings, paths, helper.VALUE, os.getcwd(), dict(os.environ), runtime.task_id()]

def in_child(method, function, *args):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(function, *args).result()

def body(job):
    write(f"{gs.BASE_DIR}/settings.py", "raise SystemExit('edited since')")
    write(f"{gs.BASE_DIR}/recipe/helper.py", "VALUE = 'edited since'")
    seen = {method: in_child(method, look, job.source, job.out) for method in ("fork", "spawn", "forkserver")}
    seen["grandchild"] = in_child("spawn", in_child, "spawn", look, job.source, job.out)
    seen["task"] = look(job.source, job.out)
    seen["threads"] = [in_child(method, gs.all_serve) for method in ("spawn", "forkserver")]
    script = "from sisyphus import gs; print(hasattr(gs, 'LIMIT'))"
    seen["script"] = subprocess.check_output([sys.executable, "-c", script], text=True)
    write(job.out, json.dumps(seen))
"""


@once
def test_children_of_any_start_method_see_settings_paths_and_recipes_as_the_task_does(lab):
    settings = """
        STAGE_CODE = True
        DEFAULT_ENVIRONMENT_SET["LC_ALL"] = "C"  # or a new Python may set LC_CTYPE
        LIMIT = int(open("limit").read())
        FROM_SHELL = os.environ["FROM_SHELL"]
        def file_caching(path):
            return f"cached {path}"
    """
    config = 'tk.register_output("out", Work(source=tk.Path("limit", cached=True)).out)'
    prepare_threads(lab, CHILDREN, settings, config=config)
    lab.write("limit", "7")
    lab.write("recipe/helper.py", "VALUE = 'frozen'")
    lab.manager(env={"FROM_SHELL": "shell", "SIS_BY_VARIABLE": "3"})
    seen = json.loads((lab / "output/out").read_text())
    assert (seen.pop("threads"), seen.pop("script")) == ([True, True], "False\n")
    settings, paths, value, cwd, env, _ = seen["task"]
    assert settings == [7, "shell", 3, "LocalEngine", True]
    assert paths == [f"cached {lab / 'limit'}", str(lab.job("Work") / "output/out"), str(lab / "relative")]
    assert (value, cwd, "FROM_SHELL" in env) == ("frozen", str(lab.job("Work") / "work"), False)
    assert seen == dict.fromkeys(["fork", "spawn", "forkserver", "grandchild", "task"], seen["task"])
    wait_until(lambda: not lab.processes())


@once
def test_copying_sys_path_does_not_run_the_settings_again(lab):
    body = """
        import copy, pickle
        def body(job):
            gs.COUNT = "changed"
            assert copy.deepcopy(sys.path) == pickle.loads(pickle.dumps(sys.path)) == sys.path
            write(job.out, gs.COUNT)
    """
    lab.prepare(body, settings="COUNT = 1")
    lab.manager()
    assert (lab / "output/out").read_text() == "changed"


# The end


def test_what_the_settings_have_begun_is_completed_at_the_end_of_the_task(lab):
    settings = """
        import atexit, logging.handlers, queue, signal, tempfile, threading
        scratch = tempfile.TemporaryDirectory(prefix="scratch", dir=BASE_DIR)
        report = open("report", "a")
        lines = []

        def late():
            threading.main_thread().join()
            report.writelines(lines)

        threading.Thread(target=late).start()
        signal.signal(signal.SIGINT, lambda *_: lines.append("signal handler, thread"))
        listener = logging.handlers.QueueListener(queue.Queue(), logging.FileHandler("site.log"))
        listener.start()
        atexit.register(listener.stop)
        logging.basicConfig(handlers=[logging.handlers.QueueHandler(listener.queue)])
    """
    body = """
        import logging
        def body(job):
            signal.raise_signal(signal.SIGINT)
            logging.info("last words")
    """
    lab.prepare(body, settings=f"if 'worker' in sys.argv:{settings}")
    lab.manager()
    assert (lab / "report").read_text() == "signal handler, thread"
    assert "last words" in (lab / "site.log").read_text()
    wait_until(lambda: not lab.processes())
    assert not list(lab.path.glob("scratch*"))


@once
def test_a_handler_that_only_buffers_is_flushed_at_the_end_of_the_task(lab):
    body = """
        import logging.handlers
        def body(job):
            later = logging.FileHandler(job.out, delay=True)
            logging.getLogger().addHandler(logging.handlers.MemoryHandler(100, target=later))
            logging.info("held back")
    """
    lab.prepare(body)
    lab.manager()
    assert (lab / "output/out").read_text() == "doneheld back\n"


@once
def test_a_multiprocessing_queue_in_the_settings_does_not_hold_up_the_end(lab):
    settings = "import multiprocessing\nQUEUE = multiprocessing.get_context('spawn').Queue()\nSTOP_GRACE_PERIOD = 1000"
    lab.prepare("def body(job): gs.QUEUE.put('sent'); note(gs.QUEUE.get())", settings=settings)
    lab.manager()
    assert lab.runs() == ["sent"]
    wait_until(lambda: not lab.processes())


# The process that waits for the task


def test_a_task_runs_although_its_process_was_killed_while_it_waited(lab):
    settings = """
        import time
        if "worker" in sys.argv and not os.path.exists("go"):
            with open("draft", "w") as file:
                file.write(str(os.getpid()))
            os.rename("draft", "worker")
            while not os.path.exists("go"):
                time.sleep(0.01)
    """
    prepare_threads(lab, "def body(job): note(gs.all_serve())", settings)
    manager = lab.start_manager()
    wait_until((lab / "worker").exists)
    first = psutil.Process(int((lab / "worker").read_text()))  # to run the settings
    (standby,) = first.children() if lab.is_executed else [first]
    os.kill(standby.pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(standby.pid))
    lab.write("go")
    manager.wait()
    assert (lab.runs(), len(lab.submissions("Work"))) == (["True"], 1)


@once
def test_a_worker_whose_settings_fail_says_so_and_leaves_no_process(lab):
    lab.prepare("def body(job): pass", settings="if 'worker' in sys.argv:\n    1 / 0")
    output = lab.sis(*without_a_manager(lab), status=1)
    assert "The settings could not be loaded" in output
    assert output.count("ZeroDivisionError") == 1
    assert not lab.processes()


@once
def test_a_forked_child_ends_with_the_status_that_it_asks_for(lab):
    lab.prepare("""
    def body(job):
        for code in (None, 3, "a text"):
            pid = os.fork() or sys.exit(code)
            note(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    """)
    lab.manager()
    assert lab.runs() == ["0", "3", "1"]
