"""A supervisor that serves many attempts passes nothing from one to the next."""

import ast
import json
import os
import signal

import psutil
import pytest
from support.harness import is_alive, wait_until
from support.worker_lab import lab_fixture, pids, release

__all__ = ["lab_fixture"]

pytestmark = pytest.mark.parametrize("lab", ["forked"], indirect=True)

TELL = """
import json

def tell(job, **facts):
    note(json.dumps({"name": job.name, "supervisor": os.getppid(), "pid": os.getpid(), **facts}))

def hold(job):
    write(f"{gs.BASE_DIR}/pid.{job.name}", f"{os.getppid()} {os.getpid()}")
    write(f"{gs.BASE_DIR}/started.{job.name}")
    wait_for(f"go.{job.name}")
"""


def chain(names, rqmts=None):
    return f"""
        out = None
        for name in {list(names)!r}:
            out = Work(name, {rqmts or {}!r}.get(name), out).out
        tk.register_output("out", out)
    """


def told(lab):
    return {facts["name"]: facts for facts in map(json.loads, lab.runs())}


def folder_of(lab, name):
    return next(job for job in lab.jobs("Work") if f"name: {name}\n" in (job / "info").read_text())


def test_one_supervisor_gives_each_task_a_fresh_process_with_todays_settings_and_recipes(lab):
    body = """
import subprocess, sys

def body(job):
    found = [getattr(sys, "left", None), os.environ.get("LEFT")]
    daemon = subprocess.Popen(["sleep", "600"], start_new_session=True).pid if job.name == "n" else None
    tell(job, found=found, setting=gs.VALUE, recipe=VALUE, gpus=os.environ["CUDA_VISIBLE_DEVICES"], daemon=daemon)
    sys.left = os.environ["LEFT"] = "behind"
    if job.name == "k":
        for file in ("settings.py", "recipe/lab.py"):
            with open(f"{gs.BASE_DIR}/{file}", "a") as text:
                text.write("\\nVALUE = 'edited'\\n" + "PLOGGING_QUIET = True; os.umask(0o077)\\n" * (file[0] == "s"))
    if job.name == "o":
        daemon = json.loads(read(f"{gs.BASE_DIR}/runs.log").splitlines()[-2])["daemon"]
        assert daemon and not os.path.exists(f"/proc/{daemon}")

VALUE = "first"
"""
    names = "abcdefghijklmnop"  # enough for a reserve, which is forked before the edit
    lab.prepare(TELL + body, chain(names, {"c": {"gpu": 1}}), "cpus=1, gpus=1", "VALUE = 'first'; os.umask(0o022)")
    lab.manager()
    facts = told(lab)
    assert len({one["supervisor"] for one in facts.values()}) == 1
    assert len({one["pid"] for one in facts.values()}) == len(names)
    for name, one in facts.items():
        value = "first" if name <= "k" else "edited"
        assert (one["found"], one["setting"], one["recipe"]) == ([None, None], value, value)
        assert one["gpus"] == ("0" if name == "c" else "")
        log = folder_of(lab, name) / "log.run.1"
        assert ("Used" in log.read_text()) == (value == "first")
        assert log.stat().st_mode & 0o777 == (0o644 if value == "first" else 0o600)
    wait_until(lambda: not lab.processes())


def test_what_one_task_has_used_does_not_count_for_the_next(lab):
    body = """
def body(job):
    tell(job)
    if job.name == "a":
        held = b"x" * (300 << 20)
"""
    lab.prepare(TELL + body, chain("ab"))
    lab.manager()
    peaks = [ast.literal_eval((folder_of(lab, name) / "usage.run.1").read_text())["max"]["rss"] for name in "ab"]
    assert told(lab)["a"]["supervisor"] == told(lab)["b"]["supervisor"]
    assert peaks[0] > 0.29 > peaks[1]


def test_a_supervisor_that_may_still_be_signalled_takes_no_further_task(lab):
    """`sis stop` has written its marker and found the claim, and is held up before it sends the signal."""
    config = 'for name in "ab": tk.register_output(name, Work(name).out)'
    lab.prepare(TELL + "def body(job): hold(job)", config, "cpus=1", "HEARTBEAT_TIMEOUT = 3600")
    manager = lab.start_manager()
    first = wait_until(lambda: next((name for name in "ab" if (lab / f"started.{name}").exists()), None))
    second = "b" if first == "a" else "a"
    supervisor, _ = pids(lab, first)
    (folder_of(lab, first) / "stopped.run.1").write_text("TERM\n")
    release(lab, first)
    assert pids(lab, second)[0] != supervisor and not is_alive(supervisor)
    release(lab, second)
    manager.wait()


def test_killed_idle_processes_cost_no_attempt_and_none_outlives_the_manager(lab):
    settings = """
        def on_job_finished(job):
            import time
            if job.name in "ab":
                open(f"idle.{job.name}", "w").close()
                while not os.path.exists(f"go.{job.name}"):
                    time.sleep(0.01)
    """
    body = "def body(job): tell(job); job.name == 'c' and hold(job)"
    lab.prepare(TELL + body, chain("abc"), settings=settings.replace("\n        ", "\n"))
    manager = lab.start_manager()
    for name in "ab":
        wait_until((lab / f"idle.{name}").exists)
        resident = psutil.Process(told(lab)[name]["supervisor"])
        waiting = wait_until(resident.children)[0]
        victim = waiting if name == "a" else resident
        victim.kill()
        wait_until(lambda victim=victim: not is_alive(victim.pid))
        release(lab, name)
    pids(lab, "c")
    os.kill(manager.pid, signal.SIGKILL)
    release(lab, "c")
    wait_until(lambda: not lab.processes())
    assert [len(log.read_text().splitlines()) for log in lab.submit_logs()] == [1, 1, 1]
    assert told(lab)["a"]["supervisor"] == told(lab)["b"]["supervisor"] != told(lab)["c"]["supervisor"]
    assert (folder_of(lab, "c") / "finished.run.1").exists()


def test_a_sites_own_measuring_runs_in_a_supervisor_that_serves_only_that_attempt(lab):
    settings = """
PLOGGING_INTERVAL = 0.01

def engine():
    from sisyphus.engines import LocalEngine

    class Measuring(LocalEngine):
        def get_job_used_resources(self, process):
            open(f"{BASE_DIR}/measured.{process.pid}", "w").close()
            return {"rss": 7.0}

    return Measuring()
"""
    lab.prepare(TELL + "def body(job): tell(job); wait_for(f'measured.{os.getppid()}')", chain("ab"), settings=settings)
    lab.manager()
    assert told(lab)["a"]["supervisor"] != told(lab)["b"]["supervisor"]


def test_a_helper_that_the_settings_have_forked_does_not_hide_the_death_of_the_tasks_process(lab):
    settings = """
import sys, time
if "worker" in sys.argv and not os.path.exists(f"{BASE_DIR}/helper"):
    with open(f"{BASE_DIR}/helper", "w") as file:
        if (helper := os.fork()) == 0:
            time.sleep(600)
            os._exit(0)
        file.write(str(helper))
    os._exit(1)
"""
    lab.prepare(TELL + "def body(job): tell(job)", chain("a"), "cpus=1", settings)
    lab.manager()
    assert list(told(lab)) == ["a"] and not is_alive(int((lab / "helper").read_text()))


def test_a_supervisor_that_cannot_fork_a_reserve_still_takes_the_next_request(lab):
    code = """
        import os
        from sisyphus.base.ipc import Channel
        from sisyphus.worker import resident

        def refuse():
            raise BlockingIOError

        def serve_one(request, task):
            if request["number"] == 1:
                server.send({"number": 2})
            return request["number"], request["number"] == 1

        server, own = Channel.pair()
        os.fork, resident._serve_one = refuse, serve_one
        status = resident.serve({"number": 1}, own)
        open("status", "w").write(str(status))
    """
    lab.python(code)
    assert (lab / "status").read_text() == "2"
