"""Where and how this setup's jobs run. Nothing here changes a job's id."""

import glob
import os

AUTO_START = True
IMPORT_PATHS = ["config", "recipes"]
JOB_AUTO_CLEANUP = False  # keeps the logs of finished jobs at hand


def engine():
    from sisyphus.engines import LocalEngine

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = glob.glob("/dev/nvidia[0-9]*") if visible is None else [gpu for gpu in visible.split(",") if gpu]
    # With fewer than 3, the training could start on one node because another job has the second CPU.
    return LocalEngine(cpus=max(3, os.cpu_count() or 1), gpus=len(gpus))
