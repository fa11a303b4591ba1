"""Reading what Slurm says, including what a small test bed cannot be made to say."""

import pytest

from sisyphus import gs
from sisyphus.base.errors import UserError
from sisyphus.base.hostlist import expand_hosts
from sisyphus.engines.batch.queue import Listing, Queue
from sisyphus.engines.batch.scheduler import Reply, Tag
from sisyphus.engines.slurm import script
from sisyphus.engines.slurm.control import Accounting, parse_entries, read_queue, termination_info


def line(state, job="7", index="1", name="lab.A.x.run", folder="/nowhere", comment="(null)"):
    return "\x1f".join([job, index, state, "None", name, folder, comment])


def queue_of(ask):
    return Queue("Slurm", lambda before: read_queue(ask, before))


def states_in_turn(*slurm_states):
    listing, states = None, []
    for state in slurm_states:
        listing = Listing(parse_entries(["Welcome to the login node", line(state)], listing), 0, 0)
        states.append(listing.by_id["7_1"].state)
    return states


@pytest.mark.parametrize("state", ["PREEMPTED", "NODE_FAIL"])
def test_a_job_that_slurm_may_requeue_is_alive_until_a_second_listing_says_otherwise(state):
    assert states_in_turn("RUNNING", state, "PENDING") == ["running", "queue", "queue"]
    assert states_in_turn(state, state, state) == ["queue", "unknown", "unknown"]


def test_a_suspended_job_and_an_unheard_of_state_are_alive():
    assert states_in_turn("SUSPENDED", "SOMETHING_NEW", "TIMEOUT") == ["running", "running", "unknown"]


def test_the_same_job_of_another_setup_is_not_taken_for_ours(tmp_path):
    (tmp_path / "work").mkdir()
    lines = [
        line("RUNNING", folder=str(tmp_path)),
        line("PENDING", job="8", index="N/A", name="ours", folder=gs.BASE_DIR),
    ]
    assert Listing(parse_entries(lines, None), 0, 0).states_by_name == {("ours", 1): "queue"}


def test_a_tag_survives_the_users_own_comment():
    tag = Tag.new(None, ["abcdefgh", "ijkl-_op"])
    assert Tag.parse(f"{tag} uphill:0:0:words of the user") == tag


def test_two_thousand_questions_cost_one_query():
    queries = []
    queue = queue_of(
        lambda command: queries.append(command) or Reply([line("PENDING", index=str(n)) for n in range(2000)], "", 0)
    )
    assert all(f"7_{n}" in queue.listing().by_id for n in range(2000))
    assert len(queries) == 1


def test_a_failed_query_keeps_the_last_states_and_backs_off(monkeypatch):
    now, asked_at = [0], []

    def ask(command):
        asked_at.append(now[0])
        return Reply([line("RUNNING")], "", 0) if now[0] == 0 else Reply([], "Unable to contact slurm controller", 1)

    monkeypatch.setattr("time.monotonic", lambda: now[0])
    queue = queue_of(ask)
    for now[0] in range(0, 1000, 10):
        assert queue.listing().by_id["7_1"].state == "running"
    assert asked_at == [0, 30, 60, 120, 240, 480, 780]


def test_two_hundred_endings_cost_one_accounting_query():
    queries = []
    rows = [row for n in range(200) for row in (f"7_{n}|CANCELLED by 0", f"7_{n}.0|OUT_OF_MEMORY")]
    accounting = Accounting(lambda command: queries.append(command) or Reply(rows, "", 0))
    for n in range(200):
        accounting.expect(f"7_{n}")
    assert all(accounting.states(f"7_{n}") == {"CANCELLED", "OUT_OF_MEMORY"} for n in range(200))
    assert len(queries) == 1


@pytest.mark.parametrize(
    ("states", "output", "info"),
    [
        ({"TIMEOUT"}, "", {"out_of_time": True, "out_of_memory": False}),
        (
            set(),
            "*** JOB 7 ON n1 CANCELLED AT 2026 DUE TO TIME LIMIT ***",
            {"out_of_time": True, "out_of_memory": False},
        ),
        ({"COMPLETED", "OUT_OF_MEMORY"}, "", {"out_of_memory": True}),
        ({"CANCELLED"}, "slurmstepd: error: Detected 1 oom_kill event", {"out_of_memory": True}),
        ({"PREEMPTED"}, "", {"out_of_memory": False}),
        (set(), "", {}),
    ],
)
def test_the_schedulers_record_tells_a_memory_kill_from_another(states, output, info):
    assert termination_info(states, output) == info


def test_hosts_and_counts_are_expanded_without_slurm_commands():
    env = {"SLURM_JOB_NODELIST": "n[08-10],gpu3", "SLURM_TASKS_PER_NODE": "2(x3),1"}
    assert script.hosts_from(env) == ["n08", "n08", "n09", "n09", "n10", "n10", "gpu3"]
    assert expand_hosts("r[2,1]-n[9-10].x") == ["r2-n9.x", "r2-n10.x", "r1-n9.x", "r1-n10.x"]


@pytest.mark.parametrize("text", ["", "n[1-", "n[3-1]", "n[a]", "a,,b", "n[0-999999999]", "a[1-999]b[1-999]"])
def test_a_bad_host_list_is_an_error_and_never_localhost(text):
    with pytest.raises(UserError, match="hosts"):
        expand_hosts(text)


@pytest.mark.parametrize(
    ("tres", "per_node"),
    [("cpu=2,gres/gpu=2", "2"), ("gres/gpu:a100=4,cpu=1", "a100:4"), ("cpu=2,gres/gpumem=9", None)],
)
def test_a_new_step_gets_the_jobs_gpus_per_task_once_on_each_node(tres, per_node):
    env = script.launcher_environment({"SLURM_JOB_ID": "7", "SLURM_TRES_PER_TASK": tres})
    assert env.get("SLURM_GPUS_PER_NODE") == per_node
