"""What users do while tasks are under way: stop the manager, edit files, remove folders."""

import shutil

from contracts.engine_contract import steps
from support.harness import wait_until


def test_a_task_that_the_config_no_longer_has_keeps_its_gpu_until_it_ends(setup):
    setup.settings("def engine():\n    from sisyphus.engines import LocalEngine\n    return LocalEngine(2, gpus=1)")
    steps(setup, """tk.register_output("a", Step("old", action="wait_for('go'); note('end')", rqmt={"gpu": 1}).out)""")
    first = setup.start_manager()
    wait_until(setup.runs)
    first.kill()
    setup.config('tk.register_output("a", Step("new", rqmt={"gpu": 1}).out)')
    second = setup.start_manager()
    wait_until(lambda: "queue(1)" in second.output)
    setup.write("go")
    assert "Adopted task run.1" in second.wait()
    assert setup.runs() == ["old", "end", "new"]


def test_a_task_whose_work_directory_was_removed_ends_before_its_successor_starts(setup):
    action = "while not os.environ['AGAIN']: note('the old one lives'); time.sleep(0.05)"
    steps(setup, f'tk.register_output("a", Step("a", action={action!r}).out)')
    setup.settings("CLEANUP_ENVIRONMENT = False")
    first = setup.start_manager(env={"AGAIN": ""})
    wait_until(lambda: len(setup.runs()) > 1)
    first.kill()
    shutil.rmtree(setup / "work")
    setup.manager(env={"AGAIN": "1"})
    assert setup.runs().count("a") == 2 and setup.runs()[-1] == "a"
    assert not setup.processes()


def test_a_job_whose_folder_is_removed_while_it_runs_starts_over(setup):
    steps(setup, """tk.register_output("a", Step("a", action="wait_for('go')").out)""")
    manager = setup.start_manager()
    wait_until(setup.runs)
    setup.job("Step").rename(setup / "removed")
    setup.write("go")
    assert "is gone, so it starts over" in manager.wait()
    assert setup.runs() == ["a", "a"]


def test_a_file_edited_while_its_job_waits_blocks_that_job_only_until_it_is_restored(setup):
    setup.settings("def engine():\n    from sisyphus.engines import LocalEngine\n    return LocalEngine(1)")
    setup.write("input", "old")
    steps(
        setup,
        """
        tk.register_output("first", Step("first", action="wait_for('go')").out)
        tk.register_output("a", Step("a", tk.hashed_file("input")).out)
        """,
    )
    manager = setup.start_manager()
    wait_until(lambda: setup.runs() and "queue(1)" in manager.output)
    setup.write("input", "new")
    setup.write("go")
    assert "was edited after the config was loaded" in manager.wait(status=1)
    setup.write("input", "old")
    setup.manager()
    assert setup.runs() == ["first", "a"] and (setup / "output/a").read_text() == "old+"


def test_a_manager_killed_as_it_starts_a_gang_leaves_all_nodes_or_none(setup):
    setup.settings("""
        def die_after_submitting(event, arguments):
            if event == "os.rename" and "submit_log" in arguments[1] and "DIE" in os.environ:
                os.kill(os.getpid(), 9)

        sys.addaudithook(die_after_submitting)
    """)
    steps(setup, 'tk.register_output("a", Step("a", rqmt={"nodes": 2}).out)')
    setup.manager(env={"DIE": "1"}, status=-9)
    setup.manager()
    assert setup.runs() == ["a", "a"]


def test_nodes_that_never_met_are_submitted_again_although_the_task_cannot_resume(setup):
    setup.settings("""
        RENDEZVOUS_TIMEOUT = 3

        def worker_wrapper(job, task_name, call):
            return ["sh", "-c", 'mkdir absent 2>/dev/null || exec "$@"', "wrapper", *call]
    """)
    steps(setup, 'tk.register_output("a", Step("a", rqmt={"nodes": 2}).out)')
    assert "1 of 2 nodes met in time" in setup.manager()
    assert setup.runs() == ["a", "a"]
