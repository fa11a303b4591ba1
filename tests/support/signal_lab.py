"""Trainings on the test bed that are sent signals while no manager runs."""

from support.harness import wait_until
from support.training_lab import told

SAVES_WHEN_TOLD = """
def save_and_exit(number, frame):
    tell(f"signal.{RUN}.{RANK}x", signal=signal.Signals(number).name)
    save(STEP + 1)
    sys.exit(0)
signal.signal(signal.SIGUSR1, save_and_exit)
signal.signal(signal.SIGTERM, save_and_exit)
meet()
RUN or forever()
"""


OTHERS_WAIT_FOR_MASTER = """
import glob, os, time
while os.uname().nodename not in ("head", {master!r}) and not glob.glob("work/*/*/*/.uphill/run.1/registry.1.0/mast*"):
    time.sleep(0.1)
"""


LIVE = "PENDING,RUNNING,SUSPENDED,CONFIGURING"


def has(site, marker):
    return any(path.name == f"{marker}.run.1" for path in site.job("TrainingJob").iterdir())


def start_without_manager(site, ranks):
    manager = site.start_manager()
    seen = [told(site, f"0.{rank}") for rank in range(ranks)]
    wait_until((site.job("TrainingJob") / "submit_log.run").exists)
    manager.kill()
    return seen
