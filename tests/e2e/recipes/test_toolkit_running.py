import signal
import sys

from support.console_lab import folder, prepare, present, script
from support.harness import is_alive, wait_until


def test_run_works_from_a_users_own_script_and_computes_only_what_is_asked(setup):
    prepare(setup)
    setup.write(
        "mine.py",
        """
        from sisyphus import tk
        from lab import *
        note("script")
        tk.setup_script_mode()
        a, b, c = chain("a", "b", "c")
        tk.register_output("result", c.out)
        tk.run({"wanted": [b.out]})
        print("read", read(b.out), len(tk.sis_graph.targets))
        tk.run(b.out)
        """,
    )
    output = setup.sis("mine.py", command=[sys.executable])
    assert setup.runs() == ["script", "a", "b"]
    assert output.index("log of a") < output.index("log of b") < output.index("read b 1")
    assert not (setup / "output").exists()
    setup.manager()
    assert setup.runs() == ["script", "a", "b", "c"]


def test_run_takes_one_task_at_a_time_past_the_engine_and_its_limits(setup):
    prepare(
        setup,
        recipe="""
        class Big(Job):
            def __init__(self, n): pass
            def tasks(self):
                yield Task("run", args=[1, 2], rqmt={"cpu": 64, "gpu": 8, "mem": 999})
            def run(self, _):
                note("in " + os.environ["CUDA_VISIBLE_DEVICES"])
                print("chatter")
                subprocess.run([sys.executable, "-c", "pass"])
                note("out")
        """,
    )
    output = script(setup, "tk.run([Big(1), Big(2)], quiet=True)", env={"CUDA_VISIBLE_DEVICES": "3,5"})
    assert setup.runs() == ["in 3,5", "out"] * 4
    assert output == ""


def test_run_follows_a_growing_graph_and_starts_all_nodes_of_a_task(setup):
    prepare(
        setup,
        recipe="""
        class Grows(Job):
            def __init__(self, source):
                self.source = source
            def update(self):
                self.add_input(Step(read(self.source) + "2").out)
            def tasks(self):
                yield Task("run", rqmt={"nodes": 3})
            def run(self):
                note(f"node {runtime.node_rank()}")
        """,
    )
    script(setup, "tk.run(Grows(Step('a').out))")
    assert sorted(setup.runs()) == ["a", "a2", "node 0", "node 1", "node 2"]


def test_run_names_what_blocks_it_after_doing_all_it_can(setup):
    prepare(setup)
    setup.write("fail-a")
    output = script(
        setup,
        """
        try:
            tk.run([chain("a", "b")[1], Step("x", tk.Path("/no/such/file")), Step("free")], quiet=True)
        except tk.BlockedWorkflow as error:
            print("blocked:", error)
        """,
    )
    log, _, message = output.partition("blocked:")
    assert "ValueError: as asked" in log
    assert folder(setup, "a").name in message and "input_missing: /no/such/file" in message
    assert sorted(setup.runs()) == ["a", "free"]


def test_run_does_not_wait_for_an_async_config(setup):
    prepare(setup)
    setup.write("config.py", "from lab import *\nasync def py():\n    await tk.async_run(Step('never').out)")
    script(setup, "tk.run(Step('a'))")
    assert setup.runs() == ["a"]


def test_ctrl_c_ends_the_task_that_run_started(setup):
    prepare(setup, recipe="class Waits(Job):\n    def run(self):\n        note(os.getpid())\n        wait_for('go')")
    console = setup.start("console", "-s", "-c", "from lab import *; tk.run(Waits())")
    (pid,) = wait_until(setup.runs)
    console.process.send_signal(signal.SIGINT)
    console.wait(130)
    wait_until(lambda: not is_alive(pid))


def test_script_mode_reaches_the_workers(setup):
    prepare(setup, recipe="class Tells(Job):\n    def run(self):\n        note(gs.WAIT_PERIOD_MTIME_OF_INPUTS)")
    script(setup, "tk.setup_script_mode(); note(gs.WAIT_PERIOD_JOB_FS_SYNC); tk.run(Tells())")
    assert setup.runs() == ["0", "0"]


def test_only_a_runnable_job_is_set_up_by_hand(setup):
    prepare(setup)
    output = script(setup, "a, b = chain(*'ab'); tk.setup_job_directory(a.out); tk.setup_job_directory(b)", status=1)
    assert f"waits for work/lab/{folder(setup, 'a').name}/output/out" in output
    assert present(setup) == ["a"] and not setup.runs()


TWO_TASKS = """
class Two(Job):
    def tasks(self):
        yield Task("first")
        yield Task("second", args=["x", "y"])
    def first(self):
        note("first")
    def second(self, word):
        note(word)
"""


def test_run_job_runs_one_task_id_in_the_foreground(setup):
    prepare(setup, recipe=TWO_TASKS)
    output = script(setup, "tk.run_job(Two()); tk.run_job(Two(), 'second', 2); tk.run_job(Two(), 'third')", status=1)
    assert setup.runs() == ["first", "y"]
    assert "Name one of: first, second" in output


def test_run_job_repeats_a_failed_task_and_the_manager_goes_on_from_there(setup):
    prepare(setup)
    flag = setup.write("fail-a")
    setup.manager(status=1)
    flag.unlink()
    assert "log of a" in script(setup, "tk.run_job(Step('a'))")
    setup.manager()
    assert setup.runs() == ["a", "a", "b", "c"]


def test_submit_next_task_submits_one_task_after_the_other(setup):
    prepare(setup, recipe=TWO_TASKS)
    setup.settings("def engine():\n    from sisyphus.engines import LocalEngine\n    return LocalEngine(cpus=1)")
    script(setup, "tk.submit_next_task(Two())")
    job = setup.job("Two")
    wait_until((job / "finished.first.1").exists)
    assert setup.runs() == ["first"]
    saved = (job / "job.save").stat().st_ino
    script(setup, "tk.submit_next_task(Two(), setup_directory=False)")
    wait_until(lambda: len(list(job.glob("finished.second.*"))) == 2)
    assert (job / "job.save").stat().st_ino == saved
    assert "is finished" in script(setup, "tk.submit_next_task(Two())")


def test_start_manager_returns_a_manager_that_has_not_started(setup):
    prepare(setup)
    script(
        setup,
        """
        manager = tk.start_manager(start_computations=True)
        assert not manager.is_alive() and not exists("work")
        manager.start()
        manager.join()
        """,
    )
    assert (setup / "output/result").read_text() == "c"
