"""metrics_from="tensorboard", with the writer of the tensorboard package."""

import pytest
from support import training_lab as lab
from support.harness import wait_until

from sisyphus.training import read_metrics

WRITE = """
from tensorboard.summary import Writer

def write(writer, step, **values):
    for tag, value in values.items():
        writer.add_scalar(tag, value, step)
    writer.flush()
"""


def metrics(setup):
    return read_metrics(setup.job("TrainingJob") / "output/metrics.jsonl") if setup.jobs("TrainingJob") else {}


def test_scalars_are_copied_live_and_once_across_a_restart(setup):
    script = """
train, dev = (Writer(f"{OUT}/version_{RUN}/{name}") for name in ("train", "validation"))
for step in range(STEP + 1, 7):
    write(train, step, loss=10 * RUN + step)
    if step % 2 == 0:
        write(dev, step, loss=-step)
    if (RUN, step) == (0, 2):
        wait_for("go")
    if step == 3:
        save(step)
    if (RUN, step) == (0, 4):
        os.kill(os.getpid(), signal.SIGKILL)
"""
    lab.prepare(setup, "metrics_from='tensorboard', recover=Recovery(after=0)", WRITE + script)
    manager = setup.start_manager()
    wait_until(lambda: metrics(setup) == {"loss": {1: 1, 2: 2}, "validation/loss": {2: -2}}, 120)
    wait_until(lambda: "step 2" in setup.sis("status", status=None), 60)
    lab.release(setup, "go")
    manager.wait()
    loss = {1: 1, 2: 2, 3: 3, 4: 14, 5: 15, 6: 16}
    assert metrics(setup) == {"loss": loss, "validation/loss": {2: -2, 4: -4, 6: -6}}
    assert (setup.job("TrainingJob") / "output/metrics.jsonl").read_text().count('"loss"') == 7


@pytest.mark.slow
def test_torchs_writer_is_read_to_its_end_and_only_for_scalars(setup):
    script = """
        import torch
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter(OUT)
        writer.add_histogram("weights", torch.randn(9), 1)
        writer.add_text("note", "hello", 1)
        for step in range(1, 301):
            writer.add_scalar("train/loss", step / 2, step)
            writer.add_scalar("new", step, step, new_style=True)
        writer.close()
    """
    lab.prepare(setup, "metrics_from='tensorboard'", script)
    setup.manager()
    steps = range(1, 301)
    assert metrics(setup) == {"train/loss": {n: n / 2 for n in steps}, "new": {n: n for n in steps}}


def test_without_the_package_nothing_is_submitted(setup):
    lab.prepare(setup, "metrics_from='tensorboard'", "tell()")
    setup.settings("import sys\nsys.modules['tensorboard'] = None")
    assert "extra [tensorboard]" in setup.manager(status=1)
    assert lab.runs(setup) == 0 and not setup.submit_logs()


def test_a_rung_gets_the_last_events_of_a_script_that_exits_with_an_error_at_its_pause(setup):
    script = """
writer = Writer(OUT)
for step in range(STEP + 1, 5):
    write(writer, step, loss=float(sys.argv[step]))
    runtime.report_progress(step)
    if runtime.stop_requested():
        save(step)
        os._exit(3)
    while step == 1 and "metrics.jsonl" not in os.listdir(os.path.dirname(OUT)):  # so the next copy is not due yet
        time.sleep(0.01)
"""
    setup.write("train.py", lab.HEADER + WRITE + script)
    setup.config("""
        from sisyphus.jobs import Recovery, Sweep, TrainingJob

        curves = {"early": [1, 5, 5, 5], "late": [2, 3, 2, 1]}
        options = {"metrics_from": "tensorboard", "recover": Recovery()}
        runs = {name: TrainingJob("train.py", curve, **options) for name, curve in curves.items()}
        tk.register_output("table", Sweep(runs, "loss", rungs=[2]).out_table)
    """)
    setup.manager()
    rows = [line.split() for line in (setup / "output/table").read_text().splitlines()[1:]]
    assert rows == [["late", "3", "1", "best"], ["early", "5"]]
