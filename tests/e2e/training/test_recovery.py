"""Recovery's modes, counts and rules, on the local engine."""

import os
import signal

import pytest
from contracts.recovery_contract import AT_ONCE, RecoveryContract
from support.harness import is_alive, wait_until
from support.training_lab import log, prepare, runs, submissions, told

from sisyphus.base.errors import BadValue
from sisyphus.jobs import Recovery, TrainingJob

FAILS_ONCE = "tell(); save(STEP + 1); sys.exit(RUN == 0)"


class TestLocalEngine(RecoveryContract):
    @pytest.fixture
    def site(self, setup):
        return setup


def reopen_by_hand(setup):
    (setup.job("TrainingJob") / "error.run.1").unlink()


def test_each_new_checkpoint_resets_the_count(setup):
    prepare(setup, "recover=Recovery(retries=1, after=0)", "tell(); save(STEP + 1); sys.exit(STEP < 5)")
    setup.manager()
    assert (runs(setup), len(submissions(setup))) == (6, 1)


def test_new_checkpoints_also_reset_the_resubmissions_of_a_job_without_recovery(setup):
    setup.settings("MAX_SUBMIT_RETRIES = 1")
    prepare(setup, "", "tell(); save(min(STEP + 1, 3)); os.kill(os.getpid(), signal.SIGTERM)")
    assert "made no progress" in setup.manager(status=1)
    assert runs(setup) == 4


def test_disabled_saves_nothing_and_starts_nothing_again(setup):
    prepare(setup, "recover=Recovery('disabled')", FAILS_ONCE)
    setup.manager(status=1)
    assert (runs(setup), told(setup, "0.0")["UPHILL_SAVE_RECOVER_STATE"]) == (1, "0")


@pytest.mark.parametrize(("mode", "resumes"), [("auto", True), ("resume", True), ("fault", False)])
def test_the_modes_differ_in_what_they_do_with_the_checkpoints_of_an_earlier_run(setup, mode, resumes):
    prepare(setup, "", "tell(); save(3); save(4); sys.exit(RUN == 0)")
    setup.manager(status=1)
    reopen_by_hand(setup)
    prepare(setup, f"recover=Recovery({mode!r}, after=0)", "tell()")
    setup.manager()
    seen = told(setup, "1.0")
    assert (seen["UPHILL_RESUME"], seen["UPHILL_LAST_CHECKPOINT"][-6:]) == (("1", "step-4") if resumes else ("0", ""))
    assert ("moved 2 old checkpoints to output/checkpoints.aside.0001" in log(setup)) != resumes
    assert (setup.job("TrainingJob") / "output/checkpoints.aside.0001/step-4").exists() != resumes


def test_fault_resumes_after_a_failure_of_its_own_run(setup):
    prepare(setup, "recover=Recovery('fault', after=0)", FAILS_ONCE)
    setup.manager()
    assert told(setup, "1.0")["UPHILL_LAST_CHECKPOINT"].endswith("step-1")


def test_resume_needs_a_checkpoint_and_does_not_retry(setup):
    prepare(setup, "recover=Recovery('resume', after=0)", "tell(); sys.exit(1)")
    assert "needs a whole checkpoint" in setup.manager(status=1)
    assert runs(setup) == 0
    (setup.job("TrainingJob") / "output/checkpoints/step-2").mkdir()
    reopen_by_hand(setup)
    setup.manager(status=1)
    assert runs(setup) == 1


def test_the_restart_waits_for_after(setup):
    prepare(setup, "recover=Recovery(after=1.5)", "tell(time=time.monotonic()); sys.exit(RUN == 0)")
    setup.manager()
    assert told(setup, "1.0")["time"] - told(setup, "0.0")["time"] >= 1.5


def test_one_kill_restarts_in_place_and_a_second_asks_for_more_memory(setup):
    prepare(setup, f"rqmt={{'mem': 1}}, {AT_ONCE}", "tell(); RUN < 2 and os.kill(os.getpid(), signal.SIGKILL)")
    setup.manager()
    assert (runs(setup), [entry["mem"] for entry in submissions(setup)]) == (3, [1, 2])


def test_a_scripts_own_checkpoints_count_when_whole_and_resume_args_follow(setup):
    script = """
    tell()
    for step, files in [(100, ["weights", "state.json"]), (200, ["weights"])] if RUN == 0 else []:
        os.mkdir(f"{OUT}/checkpoint-{step}")
        for name in files:
            with open(f"{OUT}/checkpoint-{step}/{name}", "w") as file:
                file.write("{}")
    sys.exit(RUN == 0)
    """
    pattern = "CheckpointPattern('checkpoint-{step}', complete='state.json')"
    prepare(setup, f"['-x'], checkpoints={pattern}, resume_args=['-r', TrainingJob.LAST_CHECKPOINT], {AT_ONCE}", script)
    setup.manager()
    assert told(setup, "0.0")["argv"] == ["-x"]
    assert told(setup, "1.0")["argv"] == ["-x", "-r", str(setup.job("TrainingJob") / "output/out/checkpoint-100")]
    assert "Skipping the checkpoint output/out/checkpoint-200" in log(setup)


def test_init_from_gives_the_other_jobs_checkpoint_until_there_is_one_of_its_own(setup):
    script = """
    is_second = "UPHILL_INIT_FROM" in os.environ
    tell(f"{is_second}.{RUN}")
    save(9 if is_second else 4)
    sys.exit(is_second and RUN == 0)
    """
    resume = "resume_args=[TrainingJob.LAST_CHECKPOINT]"
    prepare(setup, f"init_from=TrainingJob('train.py').last_checkpoint, {resume}, {AT_ONCE}", script)
    setup.manager()
    old = told(setup, "False.0")["UPHILL_CHECKPOINT_DIR"]
    first, second = told(setup, "True.0"), told(setup, "True.1")
    assert first["argv"] == [first["UPHILL_INIT_FROM"]] == [f"{old}/step-4"]
    assert second["argv"] == [f"{second['UPHILL_CHECKPOINT_DIR']}/step-9"]
    assert os.listdir(old) == ["step-4"]


def test_without_reports_new_output_is_progress_and_start_up_may_take_longer(setup):
    script = """
    tell()
    if RUN == 0:
        print("importing")
        time.sleep(1.5)
        for step in range(30):
            print("step", step)
            time.sleep(0.05)
        tell("silent")
        os.kill(os.getpid(), signal.SIGSTOP)
    """
    prepare(setup, "recover=Recovery(after=0, hang_timeout=1, startup_timeout=8)", script)
    setup.manager()
    assert (setup / "told.silent").exists()
    assert "it wrote no output for more than 1 s" in log(setup)
    assert 'train.py", line' in log(setup, ".rank0")


def test_an_export_after_the_last_step_may_take_longer(setup):
    script = "tell(); runtime.report_progress(9, total=9); time.sleep(2)"
    prepare(setup, "recover=Recovery(after=0, hang_timeout=0.3)", script)
    setup.manager()
    assert runs(setup) == 1


def test_exiting_may_take_longer_once_the_script_has_said_that_it_is_done(setup):
    script = "from sisyphus import training; tell(); training.done(); runtime.report_progress(9); time.sleep(1.5)"
    prepare(setup, "recover=Recovery(retries=0, hang_timeout=0.3)", script)
    setup.manager()
    assert runs(setup) == 1


def test_a_checkpoint_that_is_lost_and_saved_again_resets_the_count_only_once(setup):
    script = "tell(); os.rmdir(f'{CHECKPOINTS}/step-2') if STEP == 2 else save(STEP + 1); sys.exit(RUN < 8)"
    prepare(setup, "recover=Recovery(retries=2, after=0)", script)
    setup.manager(status=1)
    assert runs(setup) == 4


def test_a_training_whose_checkpoints_are_never_found_is_told_how_to_describe_them(setup):
    setup.settings("MAX_SUBMIT_RETRIES = 0")
    prepare(setup, AT_ONCE, "os.mkdir(f'{OUT}/checkpoint-1'); os.kill(os.getpid(), signal.SIGTERM)")
    assert "checkpoints=CheckpointPattern" in setup.manager(status=1)


@pytest.mark.parametrize("rewrites", [False, True])
def test_after_a_signal_the_done_file_of_an_earlier_run_does_not_count(setup, rewrites):
    script = f"""
    tell()
    save(1)
    if RUN == 0 or {rewrites}:
        with open(f"{{OUT}}/model.pt", "a") as file:
            file.write("weights")
    if RUN == 1:
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
        os.kill(os.getppid(), signal.SIGURG)
        forever()
    sys.exit(RUN == 0)
    """
    prepare(setup, f"done_file='model.pt', {AT_ONCE}", script)
    setup.manager()
    assert runs(setup) == (2 if rewrites else 3)


def test_a_fresh_start_moves_the_done_file_aside(setup):
    script = "tell(found=os.listdir(OUT)); open(f'{OUT}/done', 'w').close(); sys.exit(RUN == 0)"
    prepare(setup, "done_file='done', recover=Recovery('fault', retries=0)", script)
    setup.manager(status=1)
    reopen_by_hand(setup)
    setup.manager()
    assert told(setup, "1.0")["found"] == ["done.before"]


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2"])
def test_a_users_own_signal_to_every_process_lets_the_ranks_save(setup, name):
    script = f"""
    import psutil
    tell()
    if RUN == 0:
        signal.signal(signal.{name}, lambda *_: None)
        for process in (worker := psutil.Process().parent(), *worker.children()):  # as scancel --signal does
            process.send_signal(signal.{name})
        save(1)
    """
    prepare(setup, "recover=Recovery(retries=0, after=0)", script)
    setup.manager()
    assert told(setup, "1.0")["UPHILL_LAST_CHECKPOINT"].endswith("step-1")


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_gentle_stop_during_the_pause_prevents_the_restart(setup, nodes):
    setup.settings("HEARTBEAT_TIMEOUT = 3")
    prepare(setup, f"nodes={nodes}, recover=Recovery(after=1000)", f"meet(); {FAILS_ONCE}")
    manager = setup.start_manager()
    told(setup, "0.0")
    wait_until(lambda: "Restarting in 1000 s" in log(setup))
    setup.sis("stop", "out", "--signal", "USR1")
    assert "stopped by the user" in manager.wait(1)
    wait_until(lambda: not setup.processes())
    assert runs(setup) == 1


def test_a_rule_blames_the_node_and_later_submissions_avoid_it_for_a_while(setup):
    script = "tell(); RUN == 0 and sys.exit('CUDA error: uncorrectable ECC error')"
    prepare(setup, "recover=Recovery(retries=0, after=0, node_faults=['ECC error'])", script)
    setup.manager()
    assert [entry.get("avoid") for entry in submissions(setup)] == [None, [os.uname().nodename]]
    assert "which the rule 'ECC error' blames on" in log(setup)
    ask = "from sisyphus.store.faulty_hosts import current; print(current())"
    assert setup.python(ask) != "[]\n"
    assert setup.python(f"import time; later = time.time() + 3601; time.time = lambda: later; {ask}") == "[]\n"


def test_a_stopped_run_ends_and_is_not_started_again_until_its_marker_is_gone(setup):
    setup.settings("HEARTBEAT_TIMEOUT = 3")
    prepare(setup, f"nodes=2, {AT_ONCE}", "save(1); meet(); RUN or forever()")
    manager = setup.start_manager()
    ranks = [told(setup, f"0.{rank}") for rank in (0, 1)]
    marker = setup.job("TrainingJob") / "stopped.run.1"
    marker.touch()
    assert "stopped by the user" in manager.wait(1)
    assert not any(is_alive(rank["pid"]) for rank in ranks)
    setup.manager(status=1)
    assert runs(setup) == 1
    marker.unlink()
    setup.manager()
    assert told(setup, "1.1")["UPHILL_RESUME"] == "1"


def test_a_worker_that_gets_term_during_the_pause_does_not_restart(setup):
    prepare(setup, "recover=Recovery(after=1000)", FAILS_ONCE)
    manager = setup.start_manager()
    worker = told(setup, "0.0")["parent"]
    wait_until(lambda: "Restarting in 1000 s" in log(setup))
    manager.kill()
    os.kill(worker, signal.SIGTERM)
    wait_until(lambda: not is_alive(worker))
    assert log(setup).rstrip().endswith("received SIGTERM")
    assert runs(setup) == 1


def test_debug_turns_on_diagnostics_and_the_users_variables_win(setup):
    prepare(setup, "debug=True, env={'NCCL_DEBUG': 'WARN', 'WANDB_RUN_ID': 'mine'}, hashed_env={'SEED': 1}", "tell()")
    setup.manager()
    wanted = {"TORCH_DISTRIBUTED_DEBUG": "DETAIL", "NCCL_DEBUG": "WARN", "SEED": "1"}
    assert told(setup, "0.0").items() >= (wanted | {"WANDB_RUN_ID": "mine", "WANDB_RESUME": "allow"}).items()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Recovery("always"), "no mode 'always'"),
        (lambda: Recovery(retries=-1), "retries=-1"),
        (lambda: Recovery(after="10s"), "after='10s'"),
        (lambda: Recovery(hang_timeout=0), "hang_timeout=0"),
        (lambda: Recovery(startup_timeout=5), "Set hang_timeout too"),
        (lambda: Recovery(node_faults=["(CUDA"]), "not a regular expression"),
        (lambda: Recovery(node_faults=".*"), "matches everything"),
        (lambda: TrainingJob("a.py", recover="auto"), "recover='auto'"),
        (lambda: TrainingJob("b.py", checkpoints="step-{step}"), "CheckpointPattern"),
        (lambda: TrainingJob("c.py", done_file="../x"), "inside out_dir"),
        (lambda: TrainingJob("d.py", spare_nodes=1, recover=Recovery("disabled")), "never starts again"),
        (lambda: TrainingJob("e.py", launcher_args=["-v"]), "takes none"),
        (lambda: TrainingJob("f.py", init_from=TrainingJob("g.py")), "old.last_checkpoint"),
    ],
)
def test_bad_arguments_are_refused_with_a_remedy(build, message):
    with pytest.raises(BadValue, match=message):
        build()
