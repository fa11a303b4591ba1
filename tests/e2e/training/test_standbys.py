"""Warm restarts. The ranks run under a Python of their own, which lacks Uphill and has small libraries installed."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import textwrap
import venv

import psutil
import pytest
from support import training_lab as lab
from support.harness import ROOT, is_alive, wait_until

# Each library leaves its process's pid in the setup, and remembers what it has seen.
LIBRARY = """
import os, sys
PID, SEEN = os.getpid(), {{name: os.environ.get(name) for name in {reads!r}}}
{more}
open(os.path.join({setup!r}, f"imported.{{__name__}}.{{PID}}"), "w").close()
"""
HEADER = """
import json, os, sys, time
RANK, RUN = int(os.environ["RANK"]), int(os.environ["UPHILL_RESTART_COUNT"])

def tell(**facts):
    with open(f"{SETUP}/.{RUN}.{RANK}", "w") as file:
        json.dump({"pid": os.getpid(), "parent": os.getppid(), **facts}, file)
    os.rename(f"{SETUP}/.{RUN}.{RANK}", f"{SETUP}/told.{RUN}.{RANK}")

def crash_when_told(last_run=1):
    while RUN < last_run and f"told.crash.{RUN}" not in os.listdir(SETUP):
        time.sleep(0.02)
    sys.exit(int(RUN < last_run))
"""


class Lab:
    def __init__(self, setup):
        self.setup = setup
        venv.create(setup / "venv", symlinks=True)
        self.python = str(setup / "venv/bin/python")
        (self.site,) = (setup / "venv/lib").glob("*/site-packages")

    def install(self, name, reads=(), more=""):
        file = self.site / name
        file.parent.mkdir(exist_ok=True)
        file.write_text(LIBRARY.format(setup=str(self.setup.path), reads=reads, more=textwrap.dedent(more)))

    def start(self, script, arguments="", program="'train.py'", python=None):
        self.setup.write("train.py", f"SETUP = {str(self.setup.path)!r}{HEADER}{textwrap.dedent(script)}")
        recover = "recover=Recovery(after=0, standby=True)"
        job = f"TrainingJob({program}, python={python or self.python!r}, {recover}, {arguments})"
        self.setup.write("config.py", lab.CONFIG.format(job=job))
        self.manager = self.setup.start_manager()

    def importers(self, library):
        names = (name.rpartition(".") for name in os.listdir(self.setup.path))
        return {int(pid) for start, _, pid in names if start == f"imported.{library}"}

    def standbys(self, library, count=1, run=0, ranks=1):
        """Waits until they have imported it."""
        known = {self.told(past, rank)["pid"] for past in range(run + 1) for rank in range(ranks)}
        wait_until(lambda: len({pid for pid in self.importers(library) - known if is_alive(pid)}) >= count, 60)
        return {pid for pid in self.importers(library) - known if is_alive(pid)}

    def told(self, run, rank=0):
        return lab.told(self.setup, f"{run}.{rank}")

    def crash(self, run=0):
        lab.release(self.setup, f"crash.{run}")

    def finish(self, run=0):
        self.crash(run)
        self.manager.wait()
        return self.told(run + 1)

    def log(self, rank=0):
        return lab.log(self.setup, f".rank{rank}")


@pytest.fixture
def warm(setup):
    return Lab(setup)


def test_a_standby_imports_the_libraries_but_none_of_the_users_code_and_becomes_the_rank(warm, setup):
    warm.install("early.py", more="print('early says hello'); os.environ['BY_EARLY'] = '1'; dict(os.environ)")
    warm.install("package/__init__.py", more="[key for key, value in os.environ.items()]")
    warm.install("package/lazy.py")
    for name in ("beside", "path/on_path", "editable/edited"):
        setup.write(f"{name}.py", LIBRARY.format(setup=str(setup.path), reads=(), more=""))
    (warm.site / "editable.pth").write_text(str(setup / "editable"))
    script = """
        before = ["early" in sys.modules, "BY_EARLY" in os.environ]
        import beside, early, on_path, edited, package
        def step():
            from package import lazy
            return lazy.PID
        pids = [early.PID, step(), sys.modules["package.lazy"].PID]
        tell(pids=pids, before=before, env=dict(os.environ), score=open("/proc/self/oom_score_adj").read())
        crash_when_told(last_run=2)
    """
    warm.start(script, f"procs_per_node=2, env={{'PYTHONPATH': {str(setup / 'path')!r}}}")
    for run in (0, 1):
        standbys = warm.standbys("package.lazy", count=2, run=run, ranks=2)
        assert not any(standbys & warm.importers(name) for name in ("beside", "on_path", "edited"))
        assert warm.log().count("early says hello") == run + 1
        warm.crash(run)
        assert {warm.told(run + 1, rank)["pid"] for rank in (0, 1)} == standbys
    warm.manager.wait()

    cold, last = warm.told(0, 1), warm.told(2, 1)
    assert last["pids"] == [last["pid"]] * 3
    assert (last["before"], last["score"]) == (cold["before"], cold["score"])
    differing = {name for name in {*cold["env"], *last["env"]} if cold["env"].get(name) != last["env"].get(name)}
    assert differing - {"MASTER_PORT", "PET_MASTER_PORT"} == {"UPHILL_CONTEXT", "UPHILL_RESTART_COUNT"}
    assert re.findall(r"\] (\w+ start: .*)", warm.log(1)) == [
        "Cold start: no standby was ready yet.",
        *["Warm start: its standby had imported early, package."] * 2,
    ]
    wait_until(lambda: not setup.processes())


AS_PLAIN = """
import multiprocessing, signal, early

def child(queue):
    queue.put([__name__, sys.argv[1:]])

def fail():
    raise ValueError("as planned")

if __name__ == "__main__":
    spawn = multiprocessing.get_context("spawn")
    queue = spawn.Queue()
    spawn.Process(target=child, args=[queue]).start()
    main = sys.modules["__main__"]
    facts = {
        "argv": [sys.argv, getattr(sys, "orig_argv", None)], "path": sys.path, "child": queue.get(),
        "names": sorted(vars(main)), "file": main.__file__, "spec": __spec__ and __spec__.name,
        "package": __package__, "loader": type(__loader__).__name__, "builtins": type(__builtins__).__name__,
        "signals": [str(signal.getsignal(number)) for number in (2, 10, 13, 15)], "cwd": os.getcwd(),
        "unbuffered": sys.stdout.write_through, "modules": FIRST, "early": early.__spec__.origin,
    }
    tell(facts=facts)
    while RUN == 0 and "told.crash.0" not in os.listdir(SETUP):
        time.sleep(0.02)
    if RUN != 2:
        fail()
"""


@pytest.mark.parametrize("as_module", [False, True])
def test_a_script_behaves_as_under_a_plain_python_whether_warm_or_cold(warm, setup, as_module):
    warm.install("early.py")
    env = {"PYTHONPATH": str(setup.path)}
    program = "module='train'" if as_module else "'train.py'"
    warm.start(f"FIRST = sorted(sys.modules)\n{AS_PLAIN}", f"args=['--x', 'a b'], env={env}", program)
    cold = warm.told(0)["facts"]
    wait_until(lambda: len(warm.importers("early")) == 3, 60)  # the rank, its child and the standby
    hot = warm.finish()["facts"]

    command = [warm.python, "-u", *(["-m", "train"] if as_module else [cold["file"]]), "--x", "a b"]
    os.makedirs(cold["cwd"], exist_ok=True)
    env |= {"RANK": "0", "UPHILL_RESTART_COUNT": "9", "LANG": "C.UTF-8", "HOME": os.environ["HOME"]}
    plain = subprocess.run(command, env=env, cwd=cold["cwd"], capture_output=True, text=True)
    assert cold == hot == warm.told(9)["facts"]
    assert "as planned" in plain.stderr
    assert warm.log().count(plain.stderr) == 2
    assert "Warm start" in warm.log().split("==== ")[2]
    assert f"exited with status {plain.returncode}" in lab.log(setup)


def test_libraries_find_the_variables_and_path_that_the_script_sets_before_its_imports(warm, setup):
    warm.install("first.py", reads=["CACHE"])
    warm.install("second.py", reads=["CACHE", "HOME"])
    warm.install("shadowed.py")
    setup.write("vendor/shadowed.py", "PID = 'the copy in vendor'")
    script = """
        import first
        was_set = "CACHE" in os.environ
        os.environ["CACHE"] = "here"
        os.environ.pop("HOME", None)
        sys.path.insert(0, f"{SETUP}/vendor")
        import shadowed, second
        tell(seen=[first.SEEN, was_set, second.SEEN, shadowed.PID])
        crash_when_told()
    """
    warm.start(script)
    standbys = warm.standbys("second")
    last = warm.finish()
    assert {last["pid"]} == standbys
    expected = [{"CACHE": None}, False, {"CACHE": "here", "HOME": None}, "the copy in vendor"]
    assert last["seen"] == warm.told(0)["seen"] == expected


@pytest.mark.parametrize(
    ("reads", "prelude", "reason"),
    [
        ("UPHILL_RESTART_COUNT", "", "picky reads UPHILL_RESTART_COUNT when it is imported, and that has changed"),
        ("MINE", "os.environ['MINE'] = str(RUN)", "the script has set MINE differently than last time"),
    ],
)
def test_a_library_that_read_an_old_value_is_not_used_and_left_out_from_then_on(warm, reads, prelude, reason):
    warm.install("plain.py")
    warm.install("picky.py", reads=[reads])
    warm.start(f"import plain\n{prelude}\nimport picky\ntell(seen=picky.SEEN)\ncrash_when_told(last_run=2)")
    warm.standbys("picky")
    warm.crash()
    assert warm.told(1)["seen"] == {reads: "1"}
    assert f"Cold start: {reason}" in warm.log()
    standbys = warm.standbys("plain", run=1)
    last = warm.finish(run=1)
    assert ({last["pid"]}, last["seen"]) == (standbys, {reads: "2"})
    assert "Warm start: its standby had imported plain. It stopped short of picky" in warm.log()


def test_a_script_that_has_met_its_peers_is_not_begun_again(warm):
    warm.install("picky.py", reads=["MINE"])
    script = "import socket\npeer = socket.socketpair()\nos.environ['MINE'] = str(RUN)\nimport picky\ntell()"
    warm.start(f"{script}\ncrash_when_told()")
    standbys = warm.standbys("picky")
    assert {warm.finish()["pid"]} == standbys
    assert "Warning: the script has set MINE differently than last time before it imports picky." in warm.log()


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ("import helper", "importing awkward runs .*/helper.py, which is your code"),
        ("assert os.path.exists(f'/proc/self/fd/1') and 'log.run' in os.readlink('/proc/self/fd/1')", "failed there"),
        ("import types; sys.modules['torch.cuda'] = types.SimpleNamespace(is_initialized=lambda: True)", "the GPU"),
    ],
    ids=["shadowed", "fails", "gpu"],
)
def test_a_standby_stops_short_of_an_import_that_it_must_not_make(warm, setup, more, reason):
    warm.install("plain.py")
    warm.install("helper.py")
    warm.install("awkward.py", more=more)
    setup.write("helper.py", LIBRARY.format(setup=str(setup.path), reads=(), more=""))
    warm.start("import plain, awkward, helper\ntell(helper=helper.__file__)\ncrash_when_told()")
    wait_until(lambda: len(warm.importers("plain")) == 3, 60)
    standbys = warm.standbys("plain")
    assert warm.importers("helper") == {warm.told(0)["pid"]}
    last = warm.finish()
    assert ({last["pid"]}, last["helper"]) == (standbys, warm.told(0)["helper"])
    assert re.search(f"Warm start: its standby had imported plain. It stopped short of awkward: .*{reason}", warm.log())


@pytest.mark.parametrize(
    ("mishap", "reason"),
    [
        ("death", "its standby had died"),
        ("upgrade", "library.py has changed"),
        ("shadow", "library.py now takes the place of"),
        ("variable", "its standby was started with another LATER"),
        pytest.param("freeze", "its standby did not answer", marks=pytest.mark.slow),
    ],
)
def test_a_standby_that_is_of_no_use_costs_only_time(warm, setup, mishap, reason):
    warm.install("library.py", more="VERSION = 1")
    script = "sys.path.insert(0, f'{SETUP}/new')\nimport library\ntell(version=library.VERSION)\ncrash_when_told()"
    warm.start(script, "env={'LATER': TrainingJob.LAST_CHECKPOINT}")
    (standby,) = warm.standbys("library")
    wait_until(lambda: psutil.Process(standby).status() == psutil.STATUS_SLEEPING)
    if mishap == "upgrade":
        warm.install("library.py", more="VERSION = 20")
    elif mishap == "shadow":
        setup.write("new/library.py", "VERSION = 20")
    elif mishap == "variable":
        (setup.job("TrainingJob") / "output/checkpoints/step-1").mkdir()
    else:
        os.kill(standby, signal.SIGKILL if mishap == "death" else signal.SIGSTOP)
    last = warm.finish()
    assert last["pid"] != standby
    assert last["version"] == (20 if mishap in ("upgrade", "shadow") else 1)
    assert re.search(f"Cold start: .*{reason}", warm.log())
    assert lab.runs(setup) == 3  # with the file that ordered the crash


def test_standbys_end_with_a_killed_worker(warm):
    warm.install("library.py", more="import subprocess; HELPER = subprocess.Popen(['sleep', '600'])")
    warm.start("import library\ntell()\ncrash_when_told()")
    warm.standbys("library")
    worker = psutil.Process(warm.told(0)["parent"])
    below = worker.children(recursive=True)
    assert sum(process.name() == "sleep" for process in below) == 2
    worker.kill()
    wait_until(lambda: not any(is_alive(process.pid) for process in below))


@pytest.mark.parametrize("reads", [[], ["RANK"]])
def test_a_spare_is_warm_unless_a_library_has_read_the_rank(warm, setup, reads):
    setup.settings("from sisyphus.engines import LocalEngine\nengine = lambda: LocalEngine(cpus=3)")
    warm.install("library.py", reads=reads)
    warm.start("import library\ntell(seen=library.SEEN)\ncrash_when_told()", "nodes=2, spare_nodes=1")
    standbys = warm.standbys("library", count=3, ranks=2)
    os.kill(warm.told(0)["parent"], signal.SIGKILL)
    warm.manager.wait()
    for rank in (0, 1):
        assert warm.told(1, rank)["seen"] == {name: str(rank) for name in reads}
    assert (warm.told(1, 0)["pid"] in standbys) == (not reads)  # all that are left have prepared for rank 1
    assert warm.told(1, 1)["pid"] in standbys
    assert ("library reads RANK when it is imported" in warm.log()) == bool(reads)


UNTIL_ASKED_TO_STOP = """
import signal
signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))
tell()
while "told.end" not in os.listdir(SETUP):
    time.sleep(0.02)
"""


def test_the_ranks_go_on_until_a_joining_node_is_warm(warm, setup):
    setup.settings("from sisyphus.engines import LocalEngine\nengine = lambda: LocalEngine(cpus=2)")
    warm.install("library.py", more=f"import time\nwhile os.path.exists({str(setup / 'slow')!r}): time.sleep(0.02)")
    warm.start(f"import library{UNTIL_ASKED_TO_STOP}", "nodes=2, min_nodes=1")
    warm.standbys("library", count=2, ranks=2)
    setup.write("slow")
    os.kill(warm.told(0, 1)["parent"], signal.SIGKILL)
    alone = warm.told(1)
    wait_until(lambda: any(node["request"] and node["beat"] > 1 for node in lab.workers(setup).values()))
    assert is_alive(alone["pid"])
    assert "More nodes are ready" not in lab.log(setup)
    (setup / "slow").unlink()
    warm.told(2, 1)
    assert re.findall(r"(\w+) start: (.*)", warm.log(1))[-1] == ("Warm", "its standby had imported library.")
    lab.release(setup, "end")
    warm.manager.wait()


def test_a_node_that_can_have_no_standbys_joins_at_once(warm, setup):
    setup.settings("from sisyphus.engines import LocalEngine\nengine = lambda: LocalEngine(cpus=2)")
    setup.write("wrapper", f'#!/bin/sh\nexec {warm.python} "$@"\n').chmod(0o755)
    warm.start(UNTIL_ASKED_TO_STOP, "nodes=2, min_nodes=1", python="./wrapper")
    warm.told(0)
    os.kill(warm.told(0, 1)["parent"], signal.SIGKILL)
    wait_until(lambda: "More nodes are ready" in lab.log(setup), 45)  # before a joiner gives up warming
    lab.release(setup, "end")
    warm.manager.wait()


def test_a_script_that_keeps_trying_a_missing_import_gets_a_standby(warm):
    warm.install("library.py")
    script = """
    import library
    tell()
    while RUN == 0 and "told.crash.0" not in os.listdir(SETUP):
        try:
            import not_installed
        except ImportError:
            time.sleep(0.05)
    crash_when_told()
    """
    warm.start(script)
    assert warm.standbys("library") == {warm.finish()["pid"]}


@pytest.mark.slow
def test_a_standby_that_is_busy_with_a_long_import_is_waited_for(warm, setup):
    warm.install("first.py")
    busy = f"import time\nend = time.time() + 15 * ('told.0.0' in os.listdir({str(setup.path)!r}))"
    warm.install("library.py", more=f"{busy}\nimport first\nwhile time.time() < end: pass")
    warm.start("import library\ntell()\ncrash_when_told()")
    assert warm.standbys("first") == {warm.finish()["pid"]}


def test_the_python_workers_of_a_gang_have_standbys(warm, setup):
    warm.install("library.py")
    setup.write("train.py", f"SETUP = {str(setup.path)!r}{HEADER}import library\ntell()\ncrash_when_told()")
    config = f"""
        from sisyphus import tk
        from sisyphus.jobs import GangJob, Recovery, WorkerGroup

        def py():
            controller = WorkerGroup([{warm.python!r}, tk.Path("train.py")])
            groups = {{"idle": WorkerGroup(["sleep", "600"])}}
            job = GangJob(controller, groups, recover=Recovery(after=0, standby=True))
            tk.register_output("out", job.out_dir)
    """
    setup.write("config.py", textwrap.dedent(config))
    warm.manager = setup.start_manager()
    standbys = warm.standbys("library")
    assert {warm.finish()["pid"]} == standbys
    log = (setup.job("GangJob") / "log.run.1.idle.0").read_text()
    assert "no standby is kept: its command is not Python itself" in log


@pytest.mark.parametrize("obstacle", ["wrapper", "sitecustomize", pytest.param("launcher", marks=pytest.mark.slow)])
def test_the_log_says_why_a_rank_can_have_no_standby(warm, setup, obstacle):
    setup.write("wrapper", f'#!/bin/sh\nexec {warm.python} "$@"\n').chmod(0o755)
    setup.write("hooks/sitecustomize.py")
    python, arguments, reason = {
        "wrapper": ("./wrapper", "", "is not the interpreter itself"),
        "sitecustomize": (None, f"env={{'PYTHONPATH': {str(setup / 'hooks')!r}}}", "sitecustomize.py, which is your"),
        "launcher": (sys.executable, "launcher='torchrun'", 'only launcher="direct" has standbys'),
    }[obstacle]
    warm.start("tell()", arguments, python=python)
    warm.manager.wait(timeout_s=120)
    assert re.search(f"o standby is kept: .*{reason}", warm.log())
    assert warm.manager.output.count("every start will be cold") == (obstacle == "launcher")


# Goes in front of a framework's example. In the first run it waits after a checkpoint, and then crashes.
CRASH_AFTER_15_STEPS = """
def count_step(*_):
    STEPS.append(None)
    if len(STEPS) == 15:
        tell(**facts())
    if len(STEPS) == 15 and RUN == 0:
        crash_when_told()

def facts():
    lightning = sys.modules.get("lightning.fabric.utilities.rank_zero")
    hub = sys.modules.get("huggingface_hub.constants")
    return {"rank": lightning and lightning.rank_zero_only.rank, "home": hub and hub.HF_HOME}

STEPS = []
os.environ["HF_HOME"] = f"{SETUP}/hub"
from torch.optim.optimizer import register_optimizer_step_post_hook
register_optimizer_step_post_hook(count_step)
"""


def is_waiting(process):
    """For its supervisor, and has been for a while, so that the next import is not just on its way."""
    used = process.cpu_times()
    with contextlib.suppress(psutil.TimeoutExpired):
        process.wait(3)
    return process.cpu_times() == used


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("framework", "library"), [("hf", "transformers"), ("lightning", "lightning")])
def test_a_frameworks_script_resumes_warm(warm, setup, framework, library):
    page = (ROOT / "docs/training/frameworks.md").read_text()
    examples = dict(re.findall(r"^```python\n# (\S+)\n(.*?)^```$", page, re.M | re.S))
    script, config = f"{framework}_train.py", examples[f"{framework}_config.py"]
    setup.write(script, f"SETUP = {str(setup.path)!r}{HEADER}{CRASH_AFTER_15_STEPS}{examples[script]}")
    setup.write("config.py", re.sub(r"Recovery\(.*\)", "Recovery(standby=True)", config))
    setup.settings("DEFAULT_ENVIRONMENT_SET['HF_HUB_OFFLINE'] = '1'")
    manager = setup.start_manager()
    cold = [warm.told(0, rank) for rank in (0, 1)]

    def standbys():
        below = (child for rank in cold for child in psutil.Process(rank["parent"]).children())
        found = (child for child in below if any(word.endswith("warm_start.py") for word in child.cmdline()))
        return [process for process in found if process.pid not in {rank["pid"] for rank in cold}]

    wait_until(lambda: len(standbys()) == 2 and all(map(is_waiting, standbys())), 400)
    pids = {process.pid for process in standbys()}
    warm.crash()
    manager.wait(timeout_s=280)
    for rank in (0, 1):
        last = warm.told(1, rank)
        assert last["pid"] in pids
        assert (last["rank"], last["home"]) == (cold[rank]["rank"], cold[rank]["home"])
        assert re.search(rf"Warm start: its standby had imported torch, .*{library}", warm.log(rank))
        assert "stopped short" not in warm.log(rank) and "standby's import" not in warm.log(rank)
    assert "Resuming from" in lab.log(setup, ".0")
