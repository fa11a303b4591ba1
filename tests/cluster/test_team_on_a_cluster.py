"""Two users in one setup, copies of a setup, and jobs that the scheduler does not show."""

import importlib.util
from pathlib import Path

import pytest
from contracts.team_contract import (
    LOOKS_IN_A_TIMEOUT,
    ColleagueContract,
    CopyContract,
    TakeOverContract,
    Team,
    one_job,
    records,
    state,
    watches,
)
from support.harness import wait_until
from support.hosts_site import HostsSite
from support.ordinary_users import COLLEAGUE, OWNER, public_sis, sis_as
from support.ray_site import RaySite
from support.sge_site import grid_engine
from support.slurm_site import slurm

SLURM_CONF = Path("/etc/slurm/slurm.conf")


def reconfigure(text):
    """The file is replaced in one step: Slurm 24.11 may still be reading it after scontrol has returned."""
    draft = SLURM_CONF.with_suffix(".draft")
    draft.write_text(text)
    draft.rename(SLURM_CONF)
    slurm("scontrol", "reconfigure")
    wanted = ["PrivateData", "=", "jobs" if "PrivateData=jobs" in text else "none"]
    wait_until(lambda: wanted in map(str.split, slurm("scontrol", "show", "config").splitlines()))


class OnSlurm(Team):
    def keep_queued(self, site):
        return {"sbatch_args": ["--hold"]}

    def release(self, site):
        slurm("scontrol", "release", *site.queue(states="PENDING"))


class TestATeamOnSlurm(OnSlurm, ColleagueContract, TakeOverContract, CopyContract):
    def test_a_colleagues_cancelled_job_is_submitted_again(self, site, as_owner, as_colleague):
        one_job(site, "pass", rqmt=self.keep_queued(site))
        self.shared(site)
        self.leave_queued(site, site.start_manager(**as_owner))
        slurm("scancel", *site.queue())
        manager = site.start_manager(**as_colleague)
        wait_until(lambda: site.queue(states="PENDING"))
        self.release(site)
        manager.wait()

    def test_what_the_original_queued_for_a_colleague_is_adopted_and_stop_says_who_can_end_it(
        self, site, as_owner, as_colleague
    ):
        one_job(site, "pass")
        site.sis("manager", answers="s\nn\n")
        folder = site.job("Step").relative_to(site.path)
        site.write(f"{folder}/submit_log.run", "([1], {'engine_name': 'slurm'})\n")
        self.shared(site)
        options = ["--hold", "-J", f"lab.{folder.name}.run", "-a", "1-1", f"--wrap={public_sis()} worker {folder} run"]
        site.sis(*options, command=[*as_owner["command"][:-1], "sbatch"])
        watches(site, "queue(1)", **as_colleague).kill()
        assert f"only {OWNER} can cancel it" in site.sis("stop", "a", status=1, **as_colleague)
        assert site.queue("%T") == ["PENDING"]
        site.sis("stop", "a", **as_owner)
        assert site.queue("%T") == ["CANCELLED"]

    def test_a_queued_job_is_found_through_another_mount_of_the_setup(self, site, tmp_path):
        one_job(site, "pass", rqmt=self.keep_queued(site))
        self.leave_queued(site, site.start_manager())
        (mount := tmp_path / "mount").mkdir()
        script = f'mount --bind {site.path} {mount} && cd {mount} && exec "$@"'
        elsewhere = {"command": ["unshare", "--mount", "sh", "-c", script, "sh", *site.sis_command]}
        assert state(site, **elsewhere) == "queue"
        site.sis("stop", "a", **elsewhere)
        assert site.queue("%T") == ["CANCELLED"]


@pytest.mark.disruptive
class TestATeamOnSlurmWithPrivateData(OnSlurm, ColleagueContract, TakeOverContract):
    @pytest.fixture(autouse=True)
    def private_data(self):
        before = SLURM_CONF.read_text()
        reconfigure(f"{before}\nPrivateData=jobs\n")
        yield
        reconfigure(before)

    def test_a_hidden_job_that_is_gone_can_be_given_up_as_the_manager_says(self, site, as_owner, as_colleague):
        one_job(site, "pass", rqmt=self.keep_queued(site))
        self.shared(site)
        self.leave_queued(site, site.start_manager(**as_owner))
        slurm("scancel", *site.queue())
        manager = site.start_manager(**as_colleague)
        wait_until(lambda: "give it up with: sis " in manager.output)
        manager.kill()
        assert f"submitted by {OWNER}, and Slurm shows you none of their jobs" in manager.output
        site.sis(*manager.output.partition("give it up with: sis ")[2].splitlines()[0].split(), **as_colleague)
        site.sis("retry", "a", **as_colleague)
        assert state(site, **as_colleague) == "runnable"


class TestAnotherSlurmCluster(OnSlurm):
    """The test bed has one cluster. Stand-ins for its commands give the view from a second."""

    def move_to_another_cluster(self, site, squeue):
        site.stage("scontrol", '"$REAL" "$@" | sed s/testbed/other/')
        site.stage("squeue", f'case "$*" in *--clusters=*) {squeue};; esac')

    def test_a_job_is_followed_and_cancelled_on_the_cluster_that_has_it(self, site):
        one_job(site, "pass", rqmt={"sbatch_args": ["--hold", "-M", "testbed"]})
        self.move_to_another_cluster(site, 'exec "$REAL" "$@"')
        site.stage("scancel", 'case "$*" in --clusters=testbed*) exec "$REAL" "$@";; esac')
        watches(site, "queue(1)").kill()
        site.sis("stop", "a")
        assert site.queue("%T") == ["CANCELLED"] and site.calls("sbatch") == 1

    def test_where_that_cluster_does_not_answer_a_queued_job_stays_and_heartbeats_decide_about_a_running_one(
        self, site
    ):
        action = "note('ready'); starts > 1 or (wait_for('go'), os.kill(os.getppid(), 9), time.sleep(600))"
        one_job(site, action, rqmt=self.keep_queued(site))
        self.leave_queued(site, site.start_manager())
        self.move_to_another_cluster(site, "exit 1")
        manager = watches(site, "queue(1)")
        assert "it went to the cluster testbed" in manager.output
        self.release(site)
        wait_until(lambda: manager.output.count("running(1)") > LOOKS_IN_A_TIMEOUT)
        assert records(site, "verdict") == []
        site.write("go")
        wait_until(lambda: site.calls("sbatch") == 2)

    def test_an_ended_job_of_the_same_number_is_not_taken_for_ours(self, site):
        one_job(site)
        manager = site.start_manager()
        wait_until(lambda: "ready" in site.runs())
        manager.kill()
        site.stage("squeue", '"$REAL" "$@" | sed "s/RUNNING/FAILED/; s/:0:.*/:0:another_/"')
        watches(site, "running(1)")
        assert records(site, "verdict") == []

    def test_a_list_of_clusters_is_refused(self, site):
        one_job(site, rqmt={"sbatch_args": ["--clusters=a,b"]})
        assert "Name one cluster" in site.manager(status=1) and site.calls("sbatch") == 0


class OnGridEngine(Team):
    @pytest.fixture
    def site(self, sge_site):
        return sge_site

    def keep_queued(self, site):
        return {"qsub_args": ["-h"]}

    def release(self, site):
        grid_engine("qrls", *site.shown())


class TestATeamOnGridEngine(OnGridEngine, ColleagueContract, TakeOverContract):
    pass


@pytest.mark.slow
class TestSonOfGridEngine(OnGridEngine, CopyContract):
    pass


@pytest.mark.slow
class TestHostsEngine(ColleagueContract, CopyContract):
    owner = "root"  # nobody else can log in to the test bed's hosts

    @pytest.fixture
    def site(self, tmp_path):
        yield from HostsSite.for_test(tmp_path)

    def keep_queued(self, site):
        """It waits inside its manager, for the one host that cannot be reached."""
        site.write("hosts", "node1\nnode2\n")
        site.stage("ssh", 'case "$*" in *node2*) [ -e "$FLAGS/up" ] || exit 255;; esac; exec "$REAL" "$@"')
        return {"nodelist": "node2"}

    def shared(self, site):
        path = site.env.get("PATH")
        super().shared(site)
        site.env |= {"PATH": path} if path else {}

    def leave_queued(self, site, manager):
        wait_until(site.submit_logs)

    def release(self, site):
        (site.private / "up").touch()


@pytest.mark.slow
class TestRayEngine(ColleagueContract, CopyContract):
    blocker = None
    owner = "root"

    @pytest.fixture
    def site(self, tmp_path):
        yield from RaySite.for_test(tmp_path)
        if self.blocker is not None:
            self.blocker.end_processes()

    @pytest.fixture
    def as_owner(self, site):
        """With the tests' own Python, which has Ray."""
        return {"command": ["sh", "-c", 'umask 002 && exec "$@"', "sh", *site.sis_command]}

    @pytest.fixture
    def as_colleague(self):
        packages = Path(importlib.util.find_spec("ray").origin).parents[1]
        return {"command": sis_as(COLLEAGUE), "env": {"PYTHONPATH": str(packages)}}

    def keep_queued(self, site):
        """Another setup's task has the resource that it needs."""
        blocker = self.blocker = RaySite(site.path.with_name("blocker"), site.private)
        rqmt = {"resources": {"node:10.77.0.1": 1}}
        one_job(blocker, rqmt=rqmt)
        blocker.start_manager()
        wait_until(blocker.runs)
        return rqmt

    def release(self, site):
        self.blocker.write("go")
