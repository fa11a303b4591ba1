"""Where and how this setup's jobs run. Nothing here changes a job's id."""

import os

AUTO_START = True
IMPORT_PATHS = ["config", "recipes"]
JOB_AUTO_CLEANUP = False  # keeps the logs of finished jobs at hand


def engine():
    from sisyphus import _gpus
    from sisyphus.engines import LocalEngine

    return LocalEngine(cpus=max(2, os.cpu_count() or 1), gpus=_gpus.count(os.environ))
