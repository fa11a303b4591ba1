"""Two users in one setup, and copies of a setup, on the local engine."""

import json
import os
import sys
import tempfile
from pathlib import Path

import pytest
from contracts.team_contract import (
    WAITS,
    ColleagueContract,
    CopyContract,
    TakeOverContract,
    Team,
    add_settings,
    one_job,
    records,
    state,
    watches,
)
from support.harness import ALSO_IN_THE_SUPERVISOR, Setup, is_alive, wait_until
from support.ordinary_users import COLLEAGUE, OWNER, sis_as

from sisyphus.base.process import ProcessId
from sisyphus.engines.spool.entries import Header, Spool, SpoolEntry, WorkerCall

# It has no room until the test says otherwise.
BUSY_ENGINE = """
from sisyphus.engines.local.engine import LocalBackend, Slots

class Busy(LocalBackend):
    def events(self):
        self._start_what_fits()
        return super().events()

    def _start_what_fits(self):
        if os.path.exists("free") or BASE_DIR.endswith("copy"):
            super()._start_what_fits()

def engine():
    return Busy(Slots({"cpu": 1, "gpu": 0}, []), {}, lock_gpus=False)
"""
ON_ANOTHER_HOST = """
if "HOST" in os.environ:
    os.uname = lambda real=os.uname(), host=os.environ["HOST"]: os.uname_result((real[0], host, *real[2:]))
"""
ON_ANOTHER_HOST += ALSO_IN_THE_SUPERVISOR


@pytest.fixture
def site():
    """Not under tmp_path, which any other run of pytest closes to other users again."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        setup = Setup(Path(folder, "setup"))
        yield setup
        setup.end_processes()


def started(site, action=WAITS, **options):
    one_job(site, action)
    manager = site.start_manager(**options)
    wait_until(lambda: "ready" in site.runs())
    return manager


class Locally(Team):
    def keep_queued(self, site):
        add_settings(site, BUSY_ENGINE)

    def leave_queued(self, site, manager):
        wait_until(site.submit_logs)

    def release(self, site):
        site.write("free")


class TestATeamOnOneMachine(Locally, ColleagueContract, TakeOverContract, CopyContract):
    pass


class TestOtherManagers(Locally):
    def test_a_task_waits_in_a_manager_on_another_host_for_as_long_as_that_lives(self, site):
        one_job(site, "pass", rqmt=self.keep_queued(site))
        add_settings(site, ON_ANOTHER_HOST)
        far = site.start_manager(env={"HOST": "far-away"})
        wait_until(site.submit_logs)
        near = watches(site, "queue(1)")
        assert records(site, "intent") == ["intent.1"]
        far.kill()
        self.release(site)
        near.wait()
        assert site.runs() == ["a"]

    def test_a_task_queued_with_an_engine_that_this_setup_lacks_stays_until_it_is_given_up(self, site):
        one_job(site, "pass")
        settings = (site / "settings.py").read_text()
        add_settings(site, f"{BUSY_ENGINE}\nBusy.kind = 'pbs'")
        manager = site.start_manager()
        wait_until(site.submit_logs)
        manager.kill()
        site.write("settings.py", settings)
        advice = site.sis("status", "--json").partition("give it up with: sis ")[2].partition('"')[0]
        site.sis(*advice.split())
        site.sis("retry", "a")
        site.manager()
        assert site.runs() == ["a"]

    @pytest.mark.root
    def test_a_colleague_who_may_not_write_is_told_what_is_needed(self, site):
        one_job(site, "note('ready'); wait_for('go'); os.kill(os.getppid(), 9); time.sleep(600)")
        self.shared(site)
        manager = site.start_manager(command=sis_as(OWNER, umask="022"))
        wait_until(lambda: "ready" in site.runs() and (site / "work/.uphill/inbox").exists())
        manager.kill()
        colleague = {"command": sis_as(COLLEAGUE, umask="022")}
        assert f"Ask {OWNER} to run `chmod -R g+rwX " in site.sis("stop", "a", status=1, **colleague)
        watching = site.start_manager(**colleague)
        wait_until(lambda: "learns of ended tasks late" in watching.output)
        site.write("go")
        output = watching.wait(status=1)
        assert "cannot be taken up" in output and "umask 002" in output and "Traceback" not in output


class TestCopies(Locally):
    def test_a_copy_made_of_hard_links_writes_into_none_of_the_originals_files(self, site, copy_of):
        manager = started(site, "write(self.out, starts); " + WAITS + "; result = read(self.out)")
        copy_of("-al").manager()
        assert "attempt 2" not in (site.job("Step") / "log.run.1").read_text()
        site.write("go")
        manager.wait()
        assert (site / "output/a").read_text() == "1"

    def test_in_a_copy_a_task_that_cannot_resume_waits_for_a_retry(self, site, copy_of):
        one_job(site, resume=None)
        site.start_manager()
        wait_until(lambda: "ready" in site.runs())
        copy = copy_of("-a")
        assert f"this folder is a copy of {site.job('Step')}" in copy.manager(status=1)
        copy.sis("retry", "a")
        copy.manager()

    def test_a_copy_is_known_although_the_records_do_not_say_where_they_were_written(self, site, copy_of):
        manager = started(site)
        copy = copy_of()
        for record in copy.job("Step").glob(".uphill/run.1/[ic]*.1"):
            fields = json.loads(record.read_text())
            record.write_text(
                json.dumps({key: fields[key] for key in fields.keys() - {"origin", "cluster", "work_dir"}})
            )
        assert state(copy) == "interrupted_resumable"
        copy.sis("stop", "--all")
        site.write("go")
        manager.wait()

    def test_a_copy_leaves_a_worker_of_the_original_sisyphus_alone(self, site, copy_of):
        one_job(site)
        site.settings("WAIT_PERIOD_JOB_FS_SYNC = PLOGGING_UPDATE_FILE_PERIOD = WAIT_PERIOD_JOB_CLEANUP = 0")
        site.sis("manager", answers="s\nn\n")
        folder = site.job("Step")
        worker = site.start(
            "-c", "import time; time.sleep(600)", folder.relative_to(site.path), command=[sys.executable]
        )
        (folder / "log.run.1").touch()
        (folder / "usage.run.1").write_text(repr({"host": os.uname().nodename, "pid": worker.pid}))
        copy = copy_of()
        copy.sis("stop", "--all")
        assert is_alive(worker.pid) and state(site) == "running"

    def test_a_copy_does_not_wait_for_what_an_engine_lists_under_the_same_name(self, site, copy_of):
        started(site)
        copy = copy_of()
        add_settings(copy, "from sisyphus.engines import LocalEngine; LocalEngine.task_state = lambda *_: 'running'")
        assert state(copy) == "interrupted_resumable"

    def test_a_copy_does_not_follow_the_originals_spool(self, site, copy_of):
        header = Header(ProcessId.own(), "lab/Step.x.run", 1, 1, 0, [], 30)
        call = WorkerCall([], str(site.path), {}, "", "", has_gpus=False, start_timeout=1, grace=1)
        SpoolEntry.create(str(site / "work/.uphill/ray"), header, call, private=True)
        (site / "link").symlink_to(site / "work")
        folders = [site / "work", site / "link", copy_of() / "work"]
        spools = [Spool(f"{folder}/.uphill/ray") for folder in folders]
        for spool in spools:
            spool.discover()
        assert [len(spool.by_id) for spool in spools] == [1, 1, 0]

    def test_a_setup_that_shares_the_work_directory_is_no_copy(self, site):
        started(site)
        other = Setup(site.path.with_name("other"))
        one_job(other)
        (other / "work").symlink_to(site / "work")
        assert state(other) == "running"
        assert "Stopped a." in other.sis("stop", "a")

    def test_a_setup_that_was_renamed_is_no_copy(self, site):
        one_job(site)
        manager = site.start_manager()
        wait_until(lambda: "ready" in site.runs())
        manager.kill()
        for process in site.processes():
            process.suspend()  # or the worker would miss its folder, and leave
        site.path = site.path.rename(site.path.with_name("renamed"))
        assert state(site) == "running"
