"""Checkpoints(background=True): who waits for a save, and who learns that it failed.

test_training_scripts.py shows that such a training resumes exactly.
"""

import pytest
from support import ranks
from support.training_lab import log, prepare

from sisyphus.training import RecoverInfo

# The save is held until Python has begun to shut down, or else until done() is called.
LAST_SAVE = """
import errno, threading, torch
from sisyphus import training

training.init()
checkpoints = training.Checkpoints({"model": torch.nn.Linear(1, 1)}, background=True)

def audit(event, arguments):
    if event == "open" and str(arguments[0]).endswith("__0_0.distcp"):
        if not CALLS_DONE:
            threading.main_thread().join()
        if FAILS:
            raise OSError(errno.ENOSPC, "No space left on device")

sys.addaudithook(audit)
checkpoints.save(1)
if CALLS_DONE:
    training.done()
"""


def test_the_script_goes_on_and_changes_its_state_and_only_a_whole_save_prunes(tmp_path):
    results = [rank.result for rank in ranks.run(tmp_path, 2, "change_while_saving")]
    for whole, held, _ in results:
        assert whole == [([], [1]), ([1], [2])]
        assert held == [[1, 1, [1], 1], [2, 2, [1, 10, 2], 13]]
    assert [copied for *_, copied in results] == [["notes", "replicated", "sharded"], ["sharded"]]


def test_a_failure_on_one_rank_is_raised_on_all_by_whatever_waits_and_the_step_can_be_saved_again(tmp_path):
    first, second = (rank.result for rank in ranks.run(tmp_path, 2, "fail_in_the_background"))
    assert first == second
    said, whole, whole_after_another_try = first
    assert "step-100/notes could not be saved, on rank 0: cannot pickle" in said.pop("no copy")
    assert list(said) == ["after_step", "the next save", "a plain save", "permanent", "load", "wait", "done"]
    assert all("sharded could not be saved, on rank 1: [Errno 28]" in text for text in said.values()), said
    assert (whole, whole_after_another_try) == ([0], [0, 100])


@pytest.mark.parametrize(
    ("mistake", "said"),
    [("fails", "No space left"), ("destroys", "Call checkpoints.wait() before destroy_process_group()")],
)
def test_ranks_that_multiprocessing_started_exit_with_an_error_if_the_last_save_fails(tmp_path, mistake, said):
    for rank in ranks.run(tmp_path, 2, "end_while_saving", status=1, **{mistake: True}):
        assert said in rank.log
    assert not list(tmp_path.glob("checkpoints/*/uphill.whole"))


def test_a_tensor_in_a_dict_remembers_its_gpu(tmp_path):
    ranks.run(tmp_path, 1, "save_as_from_a_gpu", background=True)
    assert ranks.run(tmp_path, 1, "load_from_a_gpu", gpus=1)[0].result == ([[1] * 3, 7, [2] * 3], ["cuda:0"] * 2)


def test_a_copy_made_in_inference_mode_is_used_again_outside_it(tmp_path):
    assert ranks.run(tmp_path, 1, "save_in_and_after_an_evaluation")[0].result == [1, 2]


def test_the_exit_waits_before_it_leaves_the_process_group(setup):
    prepare(setup, "procs_per_node=2", f"CALLS_DONE = FAILS = False{LAST_SAVE}")
    setup.manager()
    assert RecoverInfo.read(setup.job("TrainingJob") / "output/checkpoints/step-1").last_step.global_step == 1


@pytest.mark.parametrize("calls_done", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["done()", "the exit"])
def test_a_job_whose_last_save_fails_is_not_finished(setup, calls_done):
    prepare(setup, "", f"CALLS_DONE, FAILS = {calls_done}, True{LAST_SAVE}")
    setup.manager(status=1)
    assert "step-1/model could not be saved" in log(setup, ".rank0")
