"""A filesystem that fails for a moment, and records that another program left."""

from contracts.engine_contract import steps
from support.harness import ALSO_IN_THE_SUPERVISOR


def test_a_finished_task_survives_a_disk_that_is_full_when_its_verdict_is_due(setup):
    setup.settings(f"""
        HEARTBEAT_TIMEOUT = 3
        {ALSO_IN_THE_SUPERVISOR.strip()}

        def full_twice(event, arguments, seen=[]):
            if event == "os.link" and "verdict" in arguments[1] and len(seen) < 2:
                seen.append(event)
                open("struck", "w").close()
                raise OSError(28, "No space left on device")

        sys.addaudithook(full_twice)
    """)
    steps(setup, 'tk.register_output("a", Step("a").out)')
    setup.manager()
    assert setup.runs() == ["a"] and (setup / "struck").exists()


def test_a_local_task_of_the_original_whose_process_is_gone_is_resumed_without_a_wait(setup):
    setup.settings("WAIT_PERIOD_JOB_FS_SYNC = 3600")
    steps(setup, 'tk.register_output("a", Step("a", resume="run").out)')
    setup.sis("manager", answers="s\nn\n")
    folder = setup.job("Step")
    host = setup.python("import socket; print(socket.gethostname())").strip()
    (folder / "log.run.1").touch()
    (folder / "usage.run.1").write_text(repr({"host": host, "pid": 4194305}))
    (folder / "submit_log.run").write_text(repr(([1], {"engine_name": "local"})))
    setup.manager()
    assert setup.runs() == ["a"]
