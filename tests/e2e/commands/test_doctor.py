from support.console_lab import prepare, snapshot
from support.doctor_lab import findings, has

SELECTOR = """
def engine():
    from sisyphus.engines import EngineSelector, LocalEngine, SlurmEngine
    return EngineSelector({"here": LocalEngine(cpus=100_000), "long": SlurmEngine()}, "long")
"""


def test_a_sound_setup_has_no_error_and_is_left_as_it_was(setup):
    prepare(setup)
    before = snapshot(setup.path)
    output = setup.sis("doctor")
    assert "It loads, with 3 jobs" in output and "has hard and symbolic links" in output and "0 errors" in output
    assert snapshot(setup.path) == before


def test_one_run_names_every_fault(setup):
    typos = (
        "JOB_AUTO_CLEANPU = False\nHEARTBEAT_TIMEOUT = '30'\nRASR_ROOT = '/opt'\ndef check_engine_limit(r, t): ...\n"
    )
    setup.settings(typos + SELECTOR)
    setup.config("1 / 0")
    (setup / "work").symlink_to("/absent/disk")
    found = findings(setup, status=1, env={"PATH": "/absent"})
    assert has(found, "Settings warning: JOB_AUTO_CLEANPU", "Did you mean JOB_AUTO_CLEANUP?")
    assert has(found, "Settings warning: check_engine_limit ", "Did you mean check_engine_limits?")
    assert has(found, "Settings error: HEARTBEAT_TIMEOUT", "Give a number") and not has(found, "", "RASR_ROOT")
    assert has(found, "Config error", "ZeroDivisionError")
    assert has(found, "Engine error", "no engine 'short'") and has(found, "Engine warning", "cpu=100000")
    assert has(found, "Engine error", "sinfo is not installed")
    assert has(found, "Filesystem error", "/absent/disk")


def test_an_engine_that_cannot_be_built_does_not_hide_the_other_checks(setup):
    setup.settings("def engine(): raise KeyError('no such site')")
    found = findings(setup, "--rendezvous", status=1)
    assert has(found, "Engine error", "no such site") and has(found, "Filesystem ok", "can be written")


def test_a_filesystem_without_hard_links_is_an_error(setup):
    setup.settings("def refuse(*_): raise PermissionError(1, 'Operation not permitted')\nos.link = refuse")
    assert has(findings(setup, status=1), "Filesystem error", "has no hard links")


def test_dropped_variables_are_named_without_their_values_and_the_advice_keeps_them(setup):
    env = {"HF_TOKEN": "hf_secret", "NCCL_DEBUG": "INFO", "LD_LIBRARY_PATH": "/opt/lib", "EDITOR": "ed"}
    secrets, line = (line for line in findings(setup, env=env) if line.startswith("Environment warning"))
    assert 'job.pass_env("HF_TOKEN")' in secrets and "hf_secret" not in secrets + line
    assert "NCCL_DEBUG" in line and "LD_LIBRARY_PATH" in line and "HF_TOKEN" not in line and "EDITOR" not in line
    setup.settings(line.partition("in settings.py: ")[2])
    setup.write("config.py", 'from sisyphus import Job\nclass Get(Job): ...\nGet().pass_env("HF_TOKEN")')
    assert has(findings(setup, env=env), "Environment ok", "drops no variable")


def test_two_nodes_meet_and_leave_no_job_behind(setup):
    assert has(findings(setup, "--rendezvous"), "Rendezvous ok", "met, and talked over 127.0.0.1")
    assert setup.jobs("RendezvousProbe") == []


def test_a_rendezvous_that_fails_says_why(setup):
    setup.settings("def engine():\n    from sisyphus.engines import LocalEngine\n    return LocalEngine(cpus=1)")
    assert has(findings(setup, "--rendezvous", status=1), "Rendezvous error", "the local engine has cpu=1")
    setup.settings("def worker_wrapper(job, task, call): return ['sh', '-c', 'echo no python here']")
    assert has(findings(setup, "--rendezvous", status=1), "Rendezvous error", "no python here")
