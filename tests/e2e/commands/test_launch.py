"""`sis launch` on this machine. tests/cluster/test_hosts.py runs it with a host file."""

import os
import re
import signal

import pytest
from support.harness import is_alive, wait_until

SCRIPT = """
import os, sys, time

rank, resumed = os.environ["RANK"], os.environ["UPHILL_RESUME"]
print(f"rank {rank} of {os.environ['WORLD_SIZE']} got {sys.argv[1:]}, {os.environ.get('ONE')}, {os.environ.get('TWO')}")
with open("runs.log", "a") as file:
    file.write(f"{rank} resumed={resumed} pid={os.getpid()}\\n")
while "wait" in sys.argv and "go" not in os.listdir():
    time.sleep(0.01)
if "fail" in sys.argv and resumed == "0":
    sys.exit("the loss is nan")
print("no newline at the end", end="")
"""


@pytest.fixture
def folder(setup):
    """With nothing but a script."""
    (setup / "settings.py").unlink()
    setup.write("train.py", SCRIPT)
    return setup


def resumed(folder):
    return [int(re.search(r"resumed=(\d)", line)[1]) for line in folder.runs()]


def started(folder, *arguments):
    launch = folder.start("launch", *arguments, "train.py", "wait")
    wait_until(lambda: "rank 0 of" in launch.output and folder.runs())
    return launch


def test_a_script_needs_no_setup_and_gets_its_arguments_the_shells_variables_and_this_folder(folder):
    flags = ["--nodes", 2, "--procs-per-node", 2, "--env", "ONE=a=$b"]
    output = folder.sis("launch", *flags, "train.py", "--", "--nodes", "it's", "-h", env={"TWO": "2"})
    assert """rank 0 of 4 got ['--', '--nodes', "it's", '-h'], a=$b, 2\n""" in output
    assert "no newline at the end\n" in output
    assert "rank 1 of" not in output and "====" not in output and "WARNING" not in output
    assert len(folder.runs()) == 4
    assert sorted(os.listdir(folder.path)) == ["runs.log", "train.py", "work"]


def test_a_module_runs_on_the_setups_engine_with_the_requirements_given(setup):
    setup.write("train.py", SCRIPT)
    flags = ["--procs-per-node", 2, "--mem", "512M", "--time", "0:30:00", "--partition", "p", "--rqmt", "licences=2"]
    output = setup.sis("launch", *flags, "--all-ranks", "-m", "train", env={"TWO": "2"})
    assert "[rank 1] rank 1 of 2 got [], None, None" in output
    wanted = {"cpu": 2, "gpu": 0, "mem": 0.5, "time": 0.5, "partition": "p", "licences": 2}
    assert wanted.items() <= setup.submissions("TrainingJob")[0].items()
    assert re.search("sis launch: .*cpu=3", setup.sis("launch", "--cpu", 3, "train.py", status=1))


def test_each_process_gets_a_gpu_if_there_are_enough(folder):
    folder.write("gpus.py", "import os; print('sees', repr(os.environ['CUDA_VISIBLE_DEVICES']))")
    two = {"CUDA_VISIBLE_DEVICES": "5,7"}
    assert "sees '5,7'" in folder.sis("launch", "--procs-per-node", 2, "gpus.py", env=two)
    output = folder.sis("launch", "--procs-per-node", 3, "gpus.py", env=two)
    assert "sees ''" in output and "The ranks get no GPU" in output


def test_a_finished_run_is_repeated_only_if_asked_or_changed(folder):
    folder.sis("launch", "train.py")
    output = folder.sis("launch", "train.py")
    assert "--again" in output and "rank 0 of 1" in output and len(folder.runs()) == 1
    assert ".cleared.0001" in folder.sis("launch", "--again", "train.py")
    folder.sis("launch", "--env", "ONE=1", "train.py")
    folder.write("train.py", SCRIPT + "# edited\n")
    folder.sis("launch", "train.py")
    assert resumed(folder) == [0, 0, 0, 0]
    assert len(folder.jobs("TrainingJob")) == 3


def test_a_named_run_that_failed_goes_on_after_an_edit(folder):
    output = folder.sis("launch", "--name", "big", "train.py", "fail", status=1)
    assert output.splitlines().count("the loss is nan") == 1
    assert "Its last line: the loss is nan" in output
    folder.write("train.py", SCRIPT + "print('fixed')\n")
    output = folder.sis("launch", "--name", "big", "train.py", "fail")
    assert "fixed" in output and "the loss is nan" not in output
    assert resumed(folder) == [0, 1]
    assert (folder / "alias/big").resolve() == folder.job("TrainingJob")
    assert "fixed" in folder.sis("logs", "alias/big")


def test_a_name_that_passes_to_another_run_is_pointed_out(folder):
    assert "belonged to" not in folder.sis("launch", "--name", "a", "train.py")
    first = os.path.relpath(os.path.realpath(folder / "alias/a"), os.path.realpath(folder.path))
    assert "belonged to" not in folder.sis("launch", "--name", "a", "train.py")
    assert f"The name a belonged to {first}," in folder.sis("launch", "--name", "a", "train.py", "--lr=1")


def test_retries_put_up_with_a_failure(folder):
    folder.write("flaky.py", SCRIPT + "\nsys.exit(len(open('runs.log').readlines()) == 1)")
    output = folder.sis("launch", "--retries", 1, "--hang-timeout", 600, "flaky.py")
    assert re.search("exited with status 1.*Restarting", output)
    assert len(folder.runs()) == 2


def test_ctrl_c_stops_the_ranks_and_the_same_command_continues(folder):
    launch = started(folder)
    launch.process.send_signal(signal.SIGINT)
    assert "Stopped." in launch.wait(status=130)
    assert not is_alive(folder.runs()[0].rpartition("=")[2])
    folder.write("go")
    folder.sis("launch", "train.py", "wait")
    assert resumed(folder) == [0, 1]


def test_a_run_goes_on_without_its_command_and_is_followed_again(folder):
    assert "sis stop work/" in folder.sis("launch", "--detach", "train.py", "wait")
    for number, status in ((signal.SIGQUIT, 0), (signal.SIGHUP, -signal.SIGHUP)):
        launch = started(folder)
        launch.process.send_signal(number)
        assert "Following" in launch.wait(status)
    assert "has not ended" in folder.sis("launch", "--again", "train.py", "wait", status=1)
    launch = started(folder)
    folder.write("go")
    assert "no newline at the end" in launch.wait()
    assert resumed(folder) == [0]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "name the script"),
        (["trian.py"], 1, "There is no script trian.py"),
        (["--env", "ONE", "train.py"], 2, "NAME=VALUE"),
        (["--name", "../up", "train.py"], 1, "cannot be a file's name"),
        (["--runner", "pdsh", "train.py"], 1, "--hostfile"),
        (["--hostfile", "none", "train.py"], 1, "cannot be read"),
        (["--nodes", "0", "train.py"], 1, "nodes=0"),
        (["--recover", "maybe", "train.py"], 1, "auto, fault, resume, disabled"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(folder, arguments, status, message):
    output = folder.sis("launch", *arguments, status=status)
    assert message in output and "Traceback" not in output
    assert os.listdir(folder.path) == ["train.py"]
