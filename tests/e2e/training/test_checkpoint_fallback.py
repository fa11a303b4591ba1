"""A script's own checkpoints have no checksums. When restarts from the newest keep failing, the one before is tried."""

import os

import pytest
from support.training_lab import prepare, runs, told

# Like a framework, it finds the newest by itself.
FRAMEWORK = """
import shutil

def write(step, text="weights"):
    os.mkdir(f"{OUT}/checkpoint-{step}")
    with open(f"{OUT}/checkpoint-{step}/weights", "w") as file:
        file.write(text)
    os.symlink(f"checkpoint-{step}", f"{OUT}/next")
    os.replace(f"{OUT}/next", f"{OUT}/last")

found = max((int(name.partition("-")[2]) for name in os.listdir(OUT) if "-" in name), default=0)
tell(starts=[found, STEP, int(os.path.realpath(f"{OUT}/last").partition("/checkpoint-")[2] or 0)])
if RUN == 0:
    write(5), write(10), write(20, "damaged")
    sys.exit(1)
"""


def train(setup, retries, rest, status=0):
    """Returns the manager's output, and the step from which each restart began."""
    arguments = f"checkpoints=CheckpointPattern('checkpoint-{{step}}'), recover=Recovery(retries={retries}, after=0)"
    prepare(setup, arguments, FRAMEWORK + rest)
    output = setup.manager(status=status)
    starts = [set(told(setup, f"{run}.0")["starts"]) for run in range(1, runs(setup))]
    assert all(len(ways) == 1 for ways in starts), f"the ways to find the newest disagree: {starts}"
    return output, [ways.pop() for ways in starts]


def weights(setup, name):
    return (setup.job("TrainingJob") / "output" / name / "weights").read_text()


@pytest.mark.parametrize(("retries", "wanted"), [(2, [20, 10]), (3, [20, 20, 10]), (50, [20, 20, 10])])
def test_the_one_before_is_tried_within_the_retries_and_nothing_is_deleted(setup, retries, wanted):
    output, starts = train(setup, retries, "sys.exit(1) if found == 20 else write(20)")
    assert starts == wanted
    assert "Restarts from checkpoint 20 keep failing, so it moves to output/out.aside.0001" in output
    assert (weights(setup, "out.aside.0001/checkpoint-20"), weights(setup, "out/last")) == ("damaged", "weights")


@pytest.mark.parametrize(("retries", "wanted"), [(3, [20, 20, 10]), (7, [20, 20, 10, 20, 20, 20, 20])])
def test_if_the_one_before_fails_too_the_newest_comes_back_and_no_other_is_tried(setup, retries, wanted):
    output, starts = train(setup, retries, "sys.exit(1)", status=1)
    assert starts == wanted
    assert "Checkpoint 10 did no better than 20" in output
    assert weights(setup, "out/checkpoint-20") == weights(setup, "out/last") == "damaged"


def test_a_fault_further_on_causes_no_second_trial(setup):
    _, starts = train(setup, 5, "found == 10 and write(15); sys.exit(1)", status=1)
    assert starts == [20, 20, 10, 15, 15, 15, 15, 15]


def test_a_checkpoint_from_which_steps_were_made_is_not_suspected(setup):
    assert train(setup, 3, "runtime.report_progress(21); sys.exit(1)", status=1)[1] == [20, 20, 20]


def test_interruptions_cast_no_suspicion(setup):
    setup.settings("MAX_SUBMIT_RETRIES = 5")
    assert train(setup, 3, "RUN < 4 and os.kill(os.getpid(), signal.SIGTERM)")[1] == [20] * 4


def test_the_only_checkpoint_stays(setup):
    rest = "RUN == 1 and [shutil.rmtree(f'{OUT}/checkpoint-{step}') for step in (5, 10)]; sys.exit(1)"
    assert train(setup, 3, rest, status=1)[1] == [20, 20, 20]


@pytest.mark.parametrize(
    ("checksums", "last_start"), [({}, "step-1"), ({"checksums": {"recover_info.json": ["0"]}}, "step-2")]
)
def test_ours_are_tried_in_this_way_only_if_they_have_no_checksums(setup, checksums, last_start):
    script = f"""
    tell()
    for step in () if RUN else (1, 2):
        save(step)
        with open(f"{{CHECKPOINTS}}/step-{{step}}/recover_info.json", "w") as file:
            file.write("{{}}")
        with open(f"{{CHECKPOINTS}}/step-{{step}}/uphill.whole", "w") as file:
            json.dump({ {"format": 1, "sizes": {"recover_info.json": 2}} | checksums }, file)
    sys.exit(RUN < 2)
    """
    prepare(setup, "recover=Recovery(retries=2, after=0)", script)
    setup.manager()
    assert os.path.basename(told(setup, "2.0")["UPHILL_LAST_CHECKPOINT"]) == last_start
