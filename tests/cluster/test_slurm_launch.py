"""`sis launch` on the setup's Slurm engine."""

import signal

from support.harness import wait_until

SCRIPT = "import os; print('sees', repr(os.environ.get('CUDA_VISIBLE_DEVICES', '')))"


def test_the_ranks_get_gpus_unless_the_partition_has_none(site):
    site.write("train.py", SCRIPT)
    flags = ["launch", "--procs-per-node", 2, "--partition"]
    with_gpus, without = (site.start(*flags, name, "train.py", name) for name in ("gpu-24g", "cpu"))
    assert "sees ''" in without.wait()
    assert "gpu=2" in with_gpus.wait() and "sees ''" not in with_gpus.output and "sees '" in with_gpus.output


def test_a_queued_run_can_be_left_and_ctrl_c_takes_it_off_the_queue(site):
    site.write("train.py", SCRIPT)
    flags = ["--rqmt", "begin=now+1hour", "train.py"]
    assert "It goes on" in site.sis("launch", "--detach", *flags)
    launch = site.start("launch", *flags)
    wait_until(lambda: "It waits: BeginTime" in launch.output)
    launch.process.send_signal(signal.SIGINT)
    assert "Stopped." in launch.wait(status=130)
    assert site.queue("%T") == ["CANCELLED"]
