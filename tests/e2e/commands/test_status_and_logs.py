"""`sis status`, `sis logs`, and what all inspecting commands share."""

import json
import shutil
import socket

import pytest
from support.harness import wait_until
from support.inspect_lab import data, jobs, lab, shared_lab, snapshot, states, stdout


@pytest.fixture(scope="module")
def stuck(tmp_path_factory):
    """A manager has done all it could."""
    setup = shared_lab(
        tmp_path_factory,
        r"""
        print("a config may print")
        done = output(Step("done", does=r"print('\x1b[2Jplain\n10%\r50%\r100%\nlast')"))
        failed = Step("failed", [done.out], does="1 / 0")
        output(Step("after", [failed.out]))
        output(Step("lacking", [tk.Path("corpus.txt")]))
        output(Step("held")).hold()
        output(Array(failing=2).add_alias("array"), "array.txt")
        output(NoTasks().add_alias("broken"), "broken.txt")
        output(Step("nodes", does="print('node', runtime.node_rank())", rqmt={"nodes": 2}), "done")
        """,
        "JOB_AUTO_CLEANUP = True\nJOB_CLEANER_INTERVAL = 0\nWAIT_PERIOD_JOB_CLEANUP = 0",
    )
    setup.manager(status=1)
    setup.sis("shortcut", "clean_jobs")
    return setup


def test_status_gives_each_job_and_output_its_state_and_changes_nothing(stuck):
    before = snapshot(stuck)
    status = data(stuck, "status", "config.py")
    assert snapshot(stuck) == before
    by_name = {job["aliases"][0]: job for job in status["jobs"]}
    assert {name: job["state"] for name, job in by_name.items()} == {
        "done": "finished",
        "nodes": "finished",
        "failed": "error",
        "array": "error",
        "broken": "error",
        "after": "waiting",
        "lacking": "waiting",
        "held": "hold",
    }
    assert status["counts"] == {"error": 3, "input_missing": 1, "hold": 1, "waiting": 2, "finished": 2}
    assert status["missing_inputs"] == [str(stuck / "corpus.txt")]
    assert by_name["array"]["task_ids"] == {"finished": 2, "error": 1}
    assert "no such corpus" in by_name["broken"]["reason"]
    outputs = {one["name"]: one for one in status["outputs"]}
    waiting = {"name": "after.txt", "state": "error", "job": by_name["after"]["id"]}
    assert outputs["after.txt"] == waiting | {"waits_for": by_name["failed"]["id"]}
    assert (outputs["lacking.txt"]["state"], outputs["done.txt"]["state"]) == ("input_missing", "finished")
    promised = "id name state aliases outputs folder task task_ids reason hosts started progress step total_steps info"
    assert set(promised.split()) <= set(by_name["done"])


def test_status_as_text_names_what_needs_attention(stuck):
    lines = [" ".join(line.split()) for line in stdout(stuck, "status").splitlines()]
    assert "error after.txt waits for failed" in lines
    assert any(line.startswith("error failed ") and "ZeroDivisionError" in line for line in lines)
    assert lines[-2] == "error(3) input_missing(1) hold(1) waiting(2) finished(2)"
    assert "waiting after" not in lines
    assert "waiting after" in " ".join(stdout(stuck, "status", "--all").split())


def test_every_form_of_a_name_leads_to_the_job(stuck):
    job_id = jobs(stuck)["failed"]["id"]
    for name in ("failed", job_id, job_id[-8:], f"work/{job_id}/", "alias/failed"):
        assert data(stuck, "logs", name)["job"] == job_id
    assert "log of done" in stdout(stuck, "logs", "done.txt")
    assert "log of done" in stdout(stuck, "logs", "output/done.txt")


def test_an_unknown_or_ambiguous_name_lists_the_near_matches(stuck):
    assert "(alias failed)" in stuck.sis("logs", "fialed", status=1)
    assert "fits 6 jobs" in stuck.sis("logs", "Step", status=1)
    both = stuck.sis("logs", "done", status=1)
    assert "alias done" in both and "alias nodes, output done" in both
    assert "sis find" in stuck.sis("logs", "zzzzzz", status=1)


def test_logs_come_out_of_the_archive_without_escapes(stuck):
    assert (stuck / "alias/done/finished.tar.gz").exists() and not (stuck / "alias/done/log.run.1").exists()
    assert "log of done\nplain\n100%\nlast\n" in stdout(stuck, "logs", "alias/done")
    whole = data(stuck, "logs", "alias/done")["lines"]
    assert data(stuck, "logs", "alias/done", "-n", "3")["lines"] == whole[-3:]


def test_logs_shows_the_failure_unless_told_otherwise(stuck):
    assert data(stuck, "logs", "array")["log"] == "log.run.2"
    assert "id 3 speaks" in stdout(stuck, "logs", "array", "--task-id", "3", "config.py")
    assert "preparing" in stdout(stuck, "logs", "array", "--task", "prepare")
    assert "node 0\n" in stdout(stuck, "logs", "nodes")
    assert "node 1\n" in stdout(stuck, "logs", "nodes", "--rank", "1")
    listed = data(stuck, "logs", "nodes", "--list")["logs"]
    assert [log["part"] for log in listed if log["task"]] == [None, "0", "1"]
    assert "It has: log.run.1, log.run.1.0, log.run.1.1" in stuck.sis("logs", "nodes", "--rank", "2", status=1)
    assert "has no log yet" in stuck.sis("logs", "after", status=1)


def test_the_shell_completes_commands_flags_and_names(stuck):
    def completions(line):
        file = stuck.path.parent / "completions"
        env = {"_ARGCOMPLETE": "1", "COMP_LINE": line, "COMP_POINT": str(len(line))}
        stuck.sis(env=env | {"_ARGCOMPLETE_STDOUT_FILENAME": str(file)})
        return file.read_text().split()

    assert completions("sis stat") == ["status"]
    assert completions("sis logs --fol") == ["--follow"]
    assert completions("sis logs fa") == ["failed"]


def test_a_running_job_shows_its_progress_and_its_log_can_be_followed(setup):
    does = "runtime.report_progress(3, 12); wait_for('go'); print('the end')"
    lab(setup, f"output(Step('slow', does={does!r}, rqmt={{'cpu': 2}})); output(Step('tail', rqmt={{'cpu': 2}}))")
    setup.write(
        "first.py", "from lab import *\ndef py():\n" + f" output(Step('slow', does={does!r}, rqmt={{'cpu': 2}}))"
    )
    first = setup.start_manager("first.py")
    wait_until(setup.runs)
    manager = setup.start_manager()
    wait_until(lambda: states(setup) == {"slow": "running", "tail": "queue"})
    slow = wait_until(lambda: (job := jobs(setup)["slow"])["step"] and job)
    assert (slow["step"], slow["total_steps"], slow["progress"]) == (3, 12, 0.25)
    assert slow["hosts"] == [socket.gethostname()]

    running, queued = setup.start("logs", "-f", "slow"), setup.start("--log_level=30", "logs", "-f", "--json", "tail")
    wait_until(lambda: "log of slow" in running.output)
    setup.write("go")
    assert running.wait().count("log of slow\nthe end\n") == 1
    assert ["log of tail"] in [json.loads(line)["lines"] for line in queued.wait().splitlines()]
    manager.wait()
    first.wait()


def test_a_job_that_the_config_no_longer_builds_or_needs(setup):
    lab(setup, "output(Step('last', [Step('first').out]))")
    setup.manager()
    first = jobs(setup)["first"]
    setup.config("output(Step('other'))")
    assert "log of first" in stdout(setup, "logs", first["id"][-6:])
    setup.config("1 / 0")
    assert "log of first" in stdout(setup, "logs", "alias/first")
    setup.config("output(Step('last', [Step('first').out]))")
    shutil.rmtree(setup / first["folder"])
    assert states(setup) == {"last": "finished"}


def test_names_with_a_subfolder_and_folders_with_tags(setup):
    config = """
        gs.ALIAS_AND_OUTPUT_SUBDIR = "exp"
        output(Step("tagged", sis_tags={"a", "b"}))
        tk.register_output("outside", tk.Path("config.py"))
    """
    lab(setup, config, "JOB_USE_TAGS_IN_PATH = True").manager()
    job = jobs(setup)["exp/tagged"]
    assert job["folder"] == f"work/{job['id']}.a.b"
    assert {data(setup, "logs", name)["job"] for name in ("tagged", "exp/tagged.txt", "alias/exp/tagged")} == {
        job["id"]
    }
    assert "No job makes the output outside" in setup.sis("why", "outside", status=1)


def test_a_gang_shows_its_controllers_log_and_a_workers_by_name(setup):
    config = """
        from sisyphus.jobs import GangJob, WorkerGroup
        actors = WorkerGroup(["sh", "-c", "i=$UPHILL_GROUP_INDEX; echo actor $i here; touch $i"], 2, cpu=0.25)
        controller = WorkerGroup(["sh", "-c", "until [ -e 0 -a -e 1 ]; do sleep 0.05; done; echo all here"], cpu=0.25)
        tk.register_output("gang", GangJob(controller, {"actor": actors}).out_dir)
    """
    lab(setup, config).manager()
    assert "\nall here\n" in stdout(setup, "logs", "gang")
    assert "actor 1 here" in stdout(setup, "logs", "gang", "--name", "actor.1")
