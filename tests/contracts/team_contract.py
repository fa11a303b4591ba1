"""What every engine must do in a setup that two users share, or that is copied. See engine_contract.py for `site`."""

import json
import os
import subprocess

import pytest
from support.harness import Setup, wait_until
from support.ordinary_users import COLLEAGUE, OWNER, share, sis_as

from contracts.engine_contract import steps

QUICK = "HEARTBEAT_TIMEOUT = 3\nSTOP_GRACE_PERIOD = 1\nPRINT_STALE_STATE_OVERVIEW_PERIOD = 0.5\n"
# Time enough for a wrong verdict: the manager prints its overview twice a second.
LOOKS_IN_A_TIMEOUT = 7
WAITS = "note('ready'); starts > 1 or wait_for('go')"

RUNS_AT_ONCE = "def check_engine_limits(rqmt, task): return {'cpu': 1, 'mem': 1, 'time': 1}"


def add_settings(site, text):
    with (site / "settings.py").open("a") as settings:
        settings.write(f"\n{text}\n")


def one_job(site, action=WAITS, **task):
    add_settings(site, QUICK)
    task = {"action": action, "resume": "run", **task}
    steps(site, f'job = Step("a", **{task!r}); job.add_alias("a"); tk.register_output("a", job.out)')


def state(site, **options):
    output = site.sis("status", "--json", status=None, **options)
    (job,) = json.loads(output[output.index('{"') :])["jobs"]
    return job["state"]


def watches(site, summary, **options):
    """Starts a manager, and returns it once it has long seen nothing but this."""
    manager = site.start_manager(**options)
    wait_until(lambda: manager.output.count(summary) > LOOKS_IN_A_TIMEOUT or manager.process.poll() is not None)
    assert manager.process.poll() is None, manager.output
    return manager


def records(site, kind):
    return sorted(name for name in os.listdir(site.job("Step") / ".uphill/run.1") if name.startswith(f"{kind}."))


def is_live(site, user):
    code = f"from sisyphus.manager.liveness import is_live; print(is_live({str(site.job('Step'))!r}))"
    *prefix, sis = sis_as(user)
    return site.sis("-c", code, command=[*prefix, f"{os.path.dirname(sis)}/python"]).endswith("True\n")


class Team:
    """Fixtures for the contracts below."""

    owner = OWNER

    @pytest.fixture
    def copy_of(self, site):
        """Returns a function that copies the setup."""
        copy = Setup(site.path.with_name("copy"))
        copy.env = site.env

        def make(option="-r"):
            command = ["cp", option, "--remove-destination", f"{site.path}/.", copy.path]
            subprocess.run(command, capture_output=True)  # it fails if a draft vanishes under it
            return copy

        yield make
        copy.end_processes()

    def keep_queued(self, site):
        """Returns the requirements with which a task waits until `release`."""
        raise NotImplementedError

    def release(self, site):
        raise NotImplementedError

    @pytest.fixture
    def as_owner(self):
        return {"command": sis_as(self.owner)}

    @pytest.fixture
    def as_colleague(self):
        return {"command": sis_as(COLLEAGUE)}

    def shared(self, site):
        site.write("runs.log")
        site.env.pop("PATH", None)  # only root can use the staged commands
        share(site.path)

    def leave_queued(self, site, manager):
        wait_until(site.submit_logs)
        manager.kill()


@pytest.mark.root
class ColleagueContract(Team):
    def test_a_colleagues_running_task_is_alive_and_can_be_stopped(self, site, as_owner, as_colleague):
        one_job(site)
        self.shared(site)
        manager = site.start_manager(**as_owner)
        wait_until(lambda: "ready" in site.runs())
        manager.kill()
        assert state(site, **as_colleague) == "running" and is_live(site, COLLEAGUE)
        assert "queued or running" in site.sis("retry", "--fresh", "a", status=None, **as_colleague)
        watches(site, "running(1)", **as_colleague).kill()
        assert (records(site, "intent"), records(site, "verdict")) == (["intent.1"], [])
        assert "Stopped a." in site.sis("stop", "a", **as_colleague)
        wait_until(lambda: records(site, "verdict") == ["verdict.1"])

    def test_a_colleagues_queued_task_is_not_submitted_again(self, site, as_owner, as_colleague):
        one_job(site, "pass", rqmt=self.keep_queued(site))
        self.shared(site)
        self.leave_queued(site, site.start_manager(**as_owner))
        assert state(site, **as_colleague) == "queue" and is_live(site, COLLEAGUE)
        manager = watches(site, "queue(1)", **as_colleague)
        self.release(site)
        manager.wait()
        assert site.runs() == ["a"] and records(site, "intent") == ["intent.1"]


class CopyContract(Team):
    def test_a_copy_leaves_the_originals_task_alone_and_runs_its_own(self, site, copy_of):
        one_job(site)
        manager = site.start_manager()
        wait_until(lambda: "ready" in site.runs())
        copy = copy_of()
        assert state(copy) == "interrupted_resumable"
        copy.sis("stop", "--all")
        copy.sis("retry", "--all")
        copy.manager()
        assert (copy / "output/a").resolve().is_relative_to(copy.path) and copy.runs().count("a") == 2
        assert records(site, "verdict") == []
        site.write("go")
        manager.wait()
        assert site.runs() == ["a", "ready"]

    def test_a_copy_leaves_the_originals_queued_task_alone(self, site, copy_of):
        one_job(site, "pass", rqmt=self.keep_queued(site))
        manager = site.start_manager()
        wait_until(site.submit_logs)
        copy = copy_of()
        assert state(copy) == "runnable"
        copy.sis("stop", "--all")
        copy.sis("retry", "--all")
        add_settings(copy, RUNS_AT_ONCE)
        copy.manager()
        self.release(site)
        manager.wait()
        assert site.runs() == copy.runs() == ["a"] and records(site, "intent") == ["intent.1"]


@pytest.mark.root
class TakeOverContract(Team):
    """For engines on which the test bed lets a second user start tasks."""

    def test_a_colleagues_dead_task_is_taken_up(self, site, as_owner, as_colleague):
        one_job(site, "note('ready'); starts > 1 or (wait_for('go'), os.kill(os.getppid(), 9), time.sleep(600))")
        self.shared(site)
        manager = site.start_manager(**as_owner)
        wait_until(lambda: "ready" in site.runs())
        manager.kill()
        site.write("go")
        site.manager(**as_colleague)
        assert site.runs().count("a") == 2 and (site / "output/a").read_text() == "done"
