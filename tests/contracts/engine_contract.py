"""What our engines must do beyond the contract that ships. A subclass supplies the fixture `site`.

That is a Setup whose settings define ENGINE_ENV, which the engine under test is to give to its tasks.
"""

import itertools
import json
import subprocess

import pytest
from support.training_lab import prepare, told

from sisyphus.backend.contract import RECIPE, BackendContract, steps  # noqa: F401

# Counts from the job's saved file on. Every change that a manager makes begins or ends with one of these calls.
KILL_BEFORE_NTH_CHANGE = """
def count_changes(event, arguments, seen=[]):
    from sisyphus import tk

    is_change = event in ("os.link", "os.rename", "os.remove", "os.mkdir", "subprocess.Popen")
    if is_change and tk.running_in_manager() and (seen or str(arguments[1]).endswith("job.save")):
        seen.append(event)
        if len(seen) == int(os.environ["KILL_AT"]):
            os.kill(os.getpid(), 9)

if "KILL_AT" in os.environ:
    sys.addaudithook(count_changes)
"""


# The package cannot use our markers.
for test in (
    BackendContract.test_each_id_of_an_array_runs_its_own_arguments,
    BackendContract.test_a_killed_worker_whose_task_cannot_resume_ends_the_manager,
    BackendContract.test_a_worker_that_cannot_start_is_retried_within_the_limit,
    BackendContract.test_a_task_outlives_its_manager_and_is_adopted,
    BackendContract.test_a_running_task_can_be_cancelled,
    BackendContract.test_one_failing_node_stops_the_other_and_fails_the_task,
):
    pytest.mark.every_engine(test)


class EngineContract(BackendContract):
    def test_a_failure_shows_its_log_and_stops_only_its_users(self, site):
        steps(
            site,
            """
            tk.register_output("bad", Step("user", Step("bad", action="print('last words'); 1 / 0").out).out)
            tk.register_output("good", Step("good").out)
            """,
        )
        output = site.manager(status=1)
        assert "last words" in output and "ZeroDivisionError" in output
        assert sorted(site.runs()) == ["bad", "good"]

    def test_two_managers_run_each_task_once(self, site):
        steps(site, 'for n in range(4): tk.register_output(f"{n}", Step(f"b{n}", Step(f"a{n}").out).out)')
        for manager in [site.start_manager(), site.start_manager()]:
            manager.wait()
        assert sorted(site.runs()) == [f"{letter}{n}" for letter in "ab" for n in range(4)]

    def test_a_failed_try_is_repeated(self, site):
        steps(site, 'tk.register_output("a", Step("a", action="assert starts == 2", tries=2).out)')
        site.manager()
        assert site.runs() == ["a", "a"]
        assert "AssertionError" in (site.job("Step") / "log.run.1.error.01").read_text()

    def test_sigint_to_the_group_is_an_interruption_and_is_resumed(self, site):
        action = "if starts == 1: os.killpg(0, signal.SIGINT); time.sleep(600)"
        steps(site, f'tk.register_output("a", Step("a", action={action!r}, resume="run").out)')
        site.manager()
        assert site.runs() == ["a", "a"]
        assert not list(site.job("Step").glob("error.*"))

    def test_a_manager_killed_at_any_point_of_a_submission_never_runs_a_task_twice(self, site):
        with (site / "settings.py").open("a") as settings:
            settings.write(KILL_BEFORE_NTH_CHANGE)
        steps(site, 'tk.register_output(os.environ["NAME"], Step(os.environ["NAME"]).out)')
        for point in itertools.count(1):
            site.manager(env={"NAME": str(point), "KILL_AT": str(point)}, status=-9)
            (folder,) = {*site.jobs("Step")} - {link.resolve().parents[1] for link in site.path.glob("output/*")}
            was_on_record = (folder / "submit_log.run").exists()
            site.manager(env={"NAME": str(point)})
            if was_on_record:
                break
        assert point > 5
        assert site.runs() == [str(n) for n in range(1, point + 1)]

    @pytest.mark.every_engine
    def test_variables_reach_every_node_through_the_clean_up_and_no_secret_reaches_a_file(self, site):
        with (site / "settings.py").open("a") as settings:
            settings.write(
                "ENGINE_ENV = {'FROM_ENGINE': 'e', 'CONTESTED': 'engine'}\n"
                "DEFAULT_ENVIRONMENT_KEEP.add('KEPT_TOKEN')\n"
                "def check_engine_limits(rqmt, task):\n"
                "    task._job.set_env('FROM_HOOK', 'h')\n"
                "    return rqmt\n"
            )
        text = 'it\'s "$(odd)" `text` %j'
        action = "note(json.dumps([runtime.node_rank(), runtime.n_job_nodes(), dict(os.environ)]))"
        steps(
            site,
            f"""
            job = Step("a", action={action!r}, rqmt={{"nodes": 2}})
            job.set_env("CONTESTED", {text!r})
            tk.register_output("a", job.out)
            """,
        )
        assert "hunter2" not in site.manager(env={"ONLY_IN_THE_SHELL": "hunter2", "KEPT_TOKEN": "hunter2"})
        assert subprocess.run(["grep", "-rls", "hunter2", site.job("Step")], capture_output=True).stdout == b""
        nodes = sorted(json.loads(line) for line in site.runs() if line != "a")
        assert [node[:2] for node in nodes] == [[0, 2], [1, 2]]
        for _, _, env in nodes:
            assert (env["FROM_ENGINE"], env["FROM_HOOK"], env["CONTESTED"]) == ("e", "h", text)
            assert not [key for key in env if key.startswith(("SLURM_", "ONLY_IN"))]

    @pytest.mark.every_engine
    def test_a_request_that_can_never_fit_is_refused_before_submission(self, site):
        steps(site, 'tk.register_output("a", Step("a", rqmt={"gpu": 64}).out)')
        assert "gpu=64" in site.manager(status=1)
        assert not (site.job("Step") / "submit_log.run").exists()

    def test_an_elastic_task_that_can_never_be_whole_starts_with_a_warning(self, site):
        prepare(site, "nodes=6, min_nodes=2, recover=Recovery()", "meet()")
        output = site.manager(status=None)
        if "cannot run a task on fewer nodes" in output:
            pytest.skip("needs min_nodes")
        assert "wants 6 nodes, but" in output and "so it runs on fewer" in output
        assert (site.job("TrainingJob") / "finished.run.1").exists()
        assert told(site, "0.0")["WORLD_SIZE"] in ("2", "3")

    def test_an_elastic_task_that_can_never_reach_min_nodes_is_refused(self, site):
        prepare(site, "nodes=6, min_nodes=5, recover=Recovery()", "meet()")
        assert "is refused: " in site.manager(status=1)
        assert not (site.job("TrainingJob") / "submit_log.run").exists()

    def test_a_memory_kill_doubles_the_request(self, site):
        action = "if starts == 1: subprocess.run('kill -9 $$', shell=True, check=True)"
        steps(site, f'tk.register_output("a", Step("a", action={action!r}, rqmt={{"mem": 1}}, resume="run").out)')
        site.manager()
        assert [entry["mem"] for entry in site.submissions("Step")] == [1, 2]
