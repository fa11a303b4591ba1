"""The index: when it is used, each way in which it goes stale or is damaged, and what it never holds."""

import contextlib
import json
import os
import pickle
import re
import shutil
import time
import zipfile

import pytest
from support import ordinary_users
from support.harness import wait_until
from support.index_lab import ANNOUNCE, ask, from_config, from_index, index_of, noon  # noqa: F401
from support.inspect_lab import RECIPE
from support.web_lab import Client

from sisyphus.index import dependencies
from sisyphus.index.recorder import Recorder
from sisyphus.tools import sis_hash


def lab(setup, config, recipe="", settings=""):
    setup.settings(settings)
    setup.recipe(RECIPE + recipe)
    setup.config(ANNOUNCE + re.sub(r"(?m)^ {8}", "", config))
    (setup / "work").mkdir(exist_ok=True)
    return setup


def names(answer):
    return {job["name"] for job in json.loads(answer.out)["jobs"]}


def test_what_the_manager_has_saved_serves_every_reading_command_with_fresh_states(setup):
    config = """
        import logging, tempfile, warnings
        with tempfile.TemporaryDirectory() as scratch:
            write(f"{scratch}/note"), read(f"{scratch}/note")
        logging.warning("mind the gap")
        warnings.warn("an old habit")
        first = Step("first", does="wait_for('go'); self.score.set(7)", config={"lr": 1})
        output(Step("second", [first.out], config={"lr": 2}))
    """
    lab(setup, config)
    (setup / "work").rmdir()
    manager = setup.start_manager("config.py")
    wait_until(lambda: setup.runs() and any(setup.path.glob("work/.uphill/index/[0-9]*")))
    status = from_index(setup, "status")
    assert "running(1) waiting(1)" in status.out
    assert "WARNING: mind the gap" in status.messages and "an old habit" in status.messages[1]
    setup.write("go")
    manager.wait()
    assert "finished(2)" in from_index(setup, "status", "config.py").out
    assert "second is finished" in from_index(setup, "why", "second").out
    assert "log of first" in from_index(setup, "logs", "first").out
    assert "second.txt" in from_index(setup, "find", "sec").out
    assert "└─ first" in from_index(setup, "graph").out
    assert re.search(r"first .* 1 .* 7 +finished", from_index(setup, "table", "Step").out)
    assert "Step.run" in from_index(setup, "report").out
    assert from_config(setup, "status", "--reload").messages.count("WARNING: mind the gap") == 1
    assert ask(setup, "plan").has_loaded and ask(setup, "gc").has_loaded


def test_each_thing_that_the_load_depended_on_makes_the_index_stale(setup):
    config = """
        import contextlib, glob, pathlib, sys, tempfile, helper
        from os.path import exists
        sys.path.append("packed.zip")
        import packed
        with contextlib.suppress(FileExistsError):
            open("list.txt", "x")
        tempfile.NamedTemporaryFile(dir=f"{gs.BASE_DIR}/data").close()
        def resolve(path):
            return os.path.getsize(path)
        try:
            from optional import NAME
        except ImportError:
            NAME = "none"
        words = {
            "module": helper.NAME, "optional": NAME, "setting": gs.MINE, "site": gs.site.NAME,
            "zip": packed.NAME, "executed": gs.executed(),
            "file": read("list.txt"), "pathlib": pathlib.Path("other.txt").read_text(), "link": read("link"),
            "variable": os.environ.get("FLAVOUR"), "exists": exists("flag"),
            "glob": len(glob.glob(f"{gs.BASE_DIR}/data/*.txt")),
            "size": resolve("sized"), "time": max(glob.glob("runs/*"), key=os.path.getmtime)[5:],
            "hashed": tk.hashed_file("words").hash_overwrite[1][7:11], "result": tk.Variable("value", backup=0).get(),
        }
        for key, word in words.items():
            output(Step(f"{key}={word}"))
    """
    settings = "import os, site_values as site\nMINE = os.environ.get('MINE')\nexec(open('shared.txt').read())"
    lab(setup, config, settings=settings).write("shared.txt", "def executed(): return 1")
    for name in ("list.txt", "other.txt", "sized", "words", "target1", "runs/a/x", "runs/b/x", "data/a.txt"):
        setup.write(name, "1")
    os.utime(setup / "runs/a", (1, 1))
    setup.write("target2", "2")
    (setup / "link").symlink_to("target1")
    setup.write("recipe/helper.py", "NAME = 1")
    setup.write("lib/site_values.py", "import os\nNAME = os.environ.get('SITE')")
    setup.env["PYTHONPATH"] = str(setup / "lib")

    def pack(source):
        with zipfile.ZipFile(setup / "packed.zip", "w") as archive:
            archive.writestr("packed.py", source)

    def relink():
        (setup / "link").unlink()
        (setup / "link").symlink_to("target2")

    def edit_and_keep_the_time():
        before = (setup / "list.txt").stat()
        setup.write("list.txt", "2")
        os.utime(setup / "list.txt", ns=(before.st_atime_ns, before.st_mtime_ns))

    changes = {
        "module=2": lambda: setup.write("recipe/helper.py", "NAME = 2"),
        "optional=2": lambda: setup.write("recipe/optional.py", "NAME = 2"),
        "module=3": lambda: setup.write("lib/helper.py", "NAME = 3"),  # it is found first
        "zip=2": lambda: pack("NAME = 2"),
        "executed=2": lambda: setup.write("shared.txt", "def executed(): return 2"),
        "setting=2": lambda: setup.env.update(MINE="2"),
        "site=2": lambda: setup.env.update(SITE="2"),
        "file=2": edit_and_keep_the_time,
        "pathlib=2": lambda: setup.write("other.txt", "2"),
        "link=2": relink,
        "variable=2": lambda: setup.env.update(FLAVOUR="2"),
        "exists=True": lambda: setup.write("flag"),
        "glob=2": lambda: setup.write("data/b.txt"),
        "size=2": lambda: setup.write("sized", "22"),
        "time=a": lambda: os.utime(setup / "runs/a", (time.time() + 9,) * 2),
        "hashed=d473": lambda: setup.write("words", "2"),
        "result=2": lambda: setup.write("value", "2"),
    }
    pack("NAME = 1")
    from_config(setup, "status")
    for expected, change in changes.items():
        assert expected not in names(from_index(setup, "status", "--json", env={"UNREAD": expected}))
        change()
        assert expected in names(from_config(setup, "status", "--json"))
    setup.env["TZ"] = "WEST+12"
    ask(setup, "status")
    for name, value in (("TZ", "EAST-13"), ("SIS_PRINT_ERROR", "False"), ("PYTHONOPTIMIZE", "1")):  # first, another day
        setup.env[name] = value
        from_config(setup, "status")
    assert "sisyphus/views/states.py" in index_of(setup).read_text()  # so an upgrade of Uphill is such a change


def test_a_search_of_all_variables_counts_unless_a_library_does_it_as_it_is_imported(setup):
    library = "import os\ndef search(): return dict(os.environ.items())\nsearch(), os.environ.get('BY_NAME')"
    setup.write("site-packages/library.py", library)
    setup.env["PYTHONPATH"] = str(setup / "site-packages")
    lab(setup, "import library\nif os.environ.get('SEARCH'): library.search()")
    from_config(setup, "status")
    from_index(setup, "status", env={"TMUX_PANE": "%2"})
    from_config(setup, "status", env={"BY_NAME": "1"})
    from_config(setup, "status", env={"SEARCH": "1"})
    from_config(setup, "status", env={"SEARCH": "1", "ANY_OTHER": "1"})


def test_what_the_settings_have_read_counts_wherever_they_keep_it(setup):
    settings = """
import dataclasses, enum, functools, logging, os

class Paths:
    root = os.environ.get("ATTRIBUTE")
    def __init__(self, name):
        super().__init__()
        self.name, self.itself = name, self
    def __repr__(self):
        return "paths"

@dataclasses.dataclass
class Site:
    kind: object = enum.Enum("Kind", "a b").a
    log: object = logging.getLogger("site")

def closing(value):
    return lambda: value

def default(value=os.environ.get("DEFAULT")):
    return value

@functools.cache
def cached(name):
    return os.environ.get(name)

from sisyphus.delayed_ops import Delayed
CANNOT_BE_SHOWN = Delayed(1) / 0

cached("CACHE")
PATHS, SITE = Paths(os.environ.get("OBJECT")), Site()
closure = closing(os.environ.get("CLOSURE"))
partial = functools.partial(closing, os.environ.get("PARTIAL"))
NESTED = {1: {2: {3: {4: [os.environ.get("NESTED")]}}}}
"""
    lab(setup, 'output(Step(str(gs.cached("FIRST_READ_BY_THE_CONFIG"))))', settings=settings)
    from_config(setup, "status")
    for name in ("ATTRIBUTE", "OBJECT", "DEFAULT", "CACHE", "CLOSURE", "PARTIAL", "NESTED"):
        from_index(setup, "status")
        setup.env[name] = "2"
        from_config(setup, "status")


def test_a_dynamic_jobs_inputs_and_hooks_with_their_own_rules_are_followed(setup):
    recipe = """
class Splitter(Step):
    def update(self):
        for number in range(self.inputs[0].get()):
            self.add_input(Step(f"part {number}", does="wait_for('go')").out)

class Talker(Step):
    def info(self):
        return read("news")

class Meddler(Step):
    def tasks(self):
        os.makedirs(f"{gs.BASE_DIR}/meddled", exist_ok=True)
        yield Task("run")

class Sleeper(Step):
    def tasks(self):
        import time
        while not os.path.exists("never"):
            time.sleep(1)
        yield Task("run")
"""
    config = """
        split = Splitter("split", [tk.Variable("parts")])
        output(Sleeper("sleeper", [tk.Path("never")]))
        output(Meddler("meddler", [split.out, tk.Path("never")]))
        output(Talker("talker", [tk.Path("x", available=lambda _: os.path.exists("open"))], "wait_for('go')"))
    """
    lab(setup, config, recipe)
    from_config(setup, "status")
    assert names(from_index(setup, "status", "--json")) == {"split", "meddler", "sleeper", "talker"}
    setup.write("parts", "1")
    assert "part 0" in names(from_config(setup, "status", "--json"))
    setup.write("open")
    assert "runnable(2)" in from_config(setup, "status").out
    assert "runnable(2)" in from_index(setup, "status").out
    assert not (setup / "meddled").exists()  # its tasks() was tried ahead of its time, and stopped

    setup.write("news", "the latest")
    setup.write("recipe/lab.py", (setup / "recipe/lab.py").read_text() + "\n")
    setup.config(ANNOUNCE + """output(Talker("talker", does="wait_for('go')"))""")
    manager = setup.start_manager()
    wait_until(lambda: setup.runs() and "has changed" not in ask(setup, "report").debug)
    answer = from_config(setup, "status")
    assert "the latest" in answer.out and "it lacks Talker.info()" in answer.debug
    setup.write("go")
    manager.wait()


def test_an_async_config_goes_on_once_what_it_waits_for_is_there(setup):
    config = f"""
        from lab import *

        async def py():
            {ANNOUNCE}
            await tk.async_run(tk.Path("signal"))
            output(Step("later"))
    """
    lab(setup, "").write("config.py", config)
    from_config(setup, "status")
    assert "input_missing(1)" in from_index(setup, "status").out
    setup.write("signal")
    assert names(from_config(setup, "status", "--json")) == {"later"}


def test_settings_that_look_at_a_job_get_the_real_one(setup):
    settings = """
        def check_engine_limits(rqmt, task):
            from lab import Step
            return rqmt | {"cpu": 64} if isinstance(task._job, Step) else rqmt
    """
    lab(setup, "output(Step('a'))", settings=settings)
    from_config(setup, "status")
    answer = from_config(setup, "status")
    assert "error(1)" in answer.out and "it lacks a job for the settings" in answer.debug


@pytest.mark.parametrize(
    "line, why",
    [
        ("import subprocess; subprocess.run(['true'])", "ran another program"),
        ("import sqlite3; sqlite3.connect(':memory:')", "opened a database"),
        ("import socket; socket.socket(socket.AF_UNIX).connect_ex('no.socket')", "used the network"),
        ("read('/proc/uptime')", "read /proc/uptime"),
        ("gs.MAX_SUBMIT_RETRIES = 9", "changed the setting MAX_SUBMIT_RETRIES"),
        ("gs.PARTITION = 'gpu'", "changed the setting PARTITION"),
        ("os.environ['PATH'] += ':bin'", "changed the variable PATH"),
        ("output(Step(os.environ['MY_TOKEN']))", "has the value of MY_TOKEN"),
    ],
)
def test_a_load_that_cannot_be_followed_leaves_no_index(setup, line, why):
    lab(setup, f"{line}\noutput(Step('a'))", settings="def partition(): return PARTITION")
    assert f"No index is saved: the config {why}" in from_config(setup, "status", env={"MY_TOKEN": "hunter2"}).debug
    assert not any(setup.path.glob("work/.uphill/index/*"))


def test_an_answer_says_that_the_config_has_used_the_clock_and_a_hook_that_does_is_asked_each_time(setup):
    lab(setup, "import datetime\noutput(Step(f'{datetime.datetime.now():%H}'))")
    assert "uses the clock" not in from_config(setup, "status").debug
    assert re.search(r"INFO: config.py:\d+ uses the clock", from_index(setup, "status").debug)
    recipe = "from time import time as now\ndef is_due(path): return now() > 0"
    lab(setup, "output(Step('a', [tk.Path('x', available=is_due)]))", recipe)
    from_config(setup, "status")
    assert "it lacks available of x" in from_config(setup, "status").debug


def test_no_old_index_stays_in_use_when_the_saving_is_cut_off(setup):
    recipe = """
class Fatal(Step):
    def tasks(self):
        import signal, sys
        if "--reload" in sys.argv:
            signal.raise_signal(signal.SIGALRM)  # as when its time is up
        yield Task("run")
"""
    lab(setup, "output(Fatal('a', [tk.Path('never')]))", recipe)
    from_config(setup, "status")
    file = index_of(setup)
    assert "No index is saved: the hooks took too long" in from_config(setup, "status", "--reload").debug
    assert not file.exists()


def test_an_edit_during_the_load_is_not_missed_and_a_broken_config_is_not_hidden(setup):
    config = """
        output(Step(read("name")))
        with open("name", "r+") as file:
            file.write("new")
    """
    lab(setup, config).write("name", "old")
    assert names(from_config(setup, "status", "--json")) == {"old"}
    assert names(from_config(setup, "status", "--json")) == {"new"}
    setup.config("import sys\nassert '--reload' not in sys.argv\noutput(Step('a'))")  # which nothing follows
    assert ask(setup, "status").status == 0 and index_of(setup)
    assert ask(setup, "status", "--reload").status == 1
    assert not any(setup.path.glob("work/.uphill/index/*"))


@pytest.fixture
def recorder(monkeypatch):
    """It would take the modules of other tests for those of the settings."""
    monkeypatch.setattr(dependencies, "_is_helper", lambda name, module: False)
    return Recorder()


def test_an_edit_within_the_clocks_tick_is_found_by_the_content(recorder, tmp_path, monkeypatch):
    file = tmp_path / "list.txt"
    file.write_text("1")
    monkeypatch.setitem(dependencies._PROBES, "version", lambda path: [1, 0, 2**62, 0])
    with recorder.recording():
        file.read_text()
        found = recorder.dependencies()
    assert found.change() is None
    file.write_text("2")
    assert found.change() == str(file)


def test_a_watched_function_is_hashed_and_saved_as_itself(recorder):
    before, plain = sis_hash({"f": open, "g": os.listdir}), os.listdir
    with recorder.recording():
        watched = os.listdir
        assert watched is not plain and os.stat in os.supports_fd
        assert sis_hash({"f": open, "g": os.listdir}) == before
    assert os.listdir is plain and pickle.loads(pickle.dumps(watched)) is plain


def test_a_damaged_index_costs_only_a_load(setup):
    lab(setup, "output(Step('a'))")
    expected = from_config(setup, "status").out
    file = index_of(setup)
    whole = file.read_bytes()
    for data in (b"", whole[: len(whole) // 2], whole.replace(b"a.txt", b"b.txt"), pickle.dumps([1])):
        file.write_bytes(data)
        answer = from_config(setup, "status")
        assert (answer.out, answer.messages) == (expected, [])
    assert from_index(setup, "status").out == expected
    shutil.rmtree(file.parent)
    file.parent.write_text("in the way")
    answer = from_config(setup, "status")
    assert (answer.out, answer.messages) == (expected, [])
    shutil.rmtree(setup / "work")
    assert from_config(setup, "status").out == expected and not (setup / "work").exists()


def test_the_index_holds_no_secret(setup):
    config = """
        job = output(Step("a", config={"api_key": "written-out"}, rqmt={"sbatch_args": "--export=X_TOKEN=in-rqmt"}))
        job.set_env("ANYTHING", "in-set-env")
        output(Step("b", config=os.environ["MY_TOKEN"], inputs=[job.out]))
        os.environ["PIN"]
        job.pass_env("PARALLEL")
    """
    lab(setup, config, settings="NOTIFY = ['json://127.0.0.1/in-settings']")
    setup.env |= {"MY_TOKEN": "from-the-shell", "PIN": "only-read", "PARALLEL": "false"}
    from_config(setup, "graph")
    saved = index_of(setup).read_text()
    assert "MY_TOKEN" in saved and "api_key" in saved
    assert not re.search("written-out|in-rqmt|in-set-env|from-the-shell|only-read|in-settings", saved)
    assert index_of(setup).stat().st_mode & 0o077 == 0  # a short value could be guessed from any digest
    from_index(setup, "report")
    from_config(setup, "report", env={"MY_TOKEN": "another"})


@pytest.mark.skipif(os.getuid() != 0, reason="only root can act as other users")
def test_a_colleague_needs_no_right_to_write_and_never_takes_another_users_index(setup):
    lab(setup, "output(Step('a'))")
    ordinary_users.open_above(setup.path)
    colleague = ordinary_users.sis_as(ordinary_users.COLLEAGUE)
    answer = from_config(setup, "status", command=colleague)
    assert "runnable(1)" in answer.out and not answer.messages and not any((setup / "work").iterdir())
    ordinary_users.share(setup.path)
    from_config(setup, "status", command=colleague)
    from_index(setup, "status", command=colleague)
    shutil.chown(index_of(setup), ordinary_users.OWNER)
    index_of(setup).chmod(0o644)
    assert "someone else's" in from_config(setup, "status", command=colleague).debug


def test_the_page_starts_from_the_index_while_the_config_loads(setup):
    lab(setup, "")
    setup.config("import io\nio.FileIO('gate').read()\noutput(Step('early', config={'lr': 0.125}))")  # unseen
    setup.write("gate")
    job = json.loads(ask(setup, "status", "--json").out)["jobs"][0]
    (setup / "gate").unlink()
    os.mkfifo(setup / "gate")
    client = Client(setup.start("web"))
    assert all("early" in client.text(path) for path in ("/", "/all"))
    setup.write("gate")
    assert "0.125" in client.text(f"/info/{job['id']}")


def test_the_page_follows_the_files_that_the_config_has_read_but_not_its_own_or_results(setup):
    config = """
        write("draft", read("own") + "."), os.replace("draft", "own")
        output(Step(read("name") + read("work/result"), [tk.hashed_file("data")], "wait_for('go')"))
    """
    lab(setup, config)
    for file, text in (("own", ""), ("name", "early"), ("work/result", "!"), ("data/words", "1")):
        setup.write(file, text)
    server = setup.start("web")
    client = Client(server)
    setup.write("name", "later")

    def shows_the_edit():
        with contextlib.suppress(ConnectionError):  # as it starts afresh
            return "later!" in client.text("/all")

    wait_until(shows_the_edit)
    server.kill()

    client = Client(setup.start_manager("--http", 0))
    wait_until(setup.runs)  # or its task would refuse the edited data, and the manager end
    for file in ("work/result", "data/words", "settings.py"):
        with open(setup / file, "a") as edited:
            edited.write("\n")
    wait_until(lambda: "settings.py" in client.page("/"))
    assert ">data/words, settings.py have changed since this manager started" in client.page("/")
