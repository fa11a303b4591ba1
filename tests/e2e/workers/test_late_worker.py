"""A worker that wakes after it was given up."""

from contracts.engine_contract import steps


def test_a_worker_that_was_given_up_while_it_stood_still_does_not_start_its_task(setup):
    setup.settings("""
        HEARTBEAT_TIMEOUT = 0.6

        def stand_still_before_the_log(event, arguments, seen=[]):
            if event == "open" and str(arguments[0]).endswith("/log.run.1") and not seen:
                import time

                seen.append(event)
                open(arguments[0].replace("log.run.1", ".uphill/run.1/verdict.1"), "w").close()
                time.sleep(HEARTBEAT_TIMEOUT)
            elif event == "os.fork" and seen:
                open("forked", "w").close()

        if "worker" in sys.argv:
            sys.addaudithook(stand_still_before_the_log)
    """)
    steps(setup, 'tk.register_output("a", Step("a").out)')
    setup.sis("manager", answers="s\nn\n")
    setup.sis("worker", setup.job("Step"), "run", 1)
    assert (setup.job("Step") / "log.run.1").exists()
    assert not (setup / "forked").exists()
