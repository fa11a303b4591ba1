"""The run adds EVIDENCE, ENGINE, SPARE_NODES and STEP_SECONDS in front."""
# ruff: noqa: F821

import os
import sys

sys.path.append(os.getcwd())

MAX_SUBMIT_RETRIES = 1000
HEARTBEAT_TIMEOUT = 12
STOP_GRACE_PERIOD = 2
WAIT_PERIOD_BETWEEN_CHECKS = 2
JOB_CLEANER_INTERVAL = 1
WAIT_PERIOD_JOB_CLEANUP = 0


def engine():
    from sisyphus.engines import LocalEngine, Pool, SlurmEngine

    if ENGINE == "pool":
        return SlurmEngine({"cpu": 4, "mem": 1, "time": 1}, pool=Pool(cpu=8, mem=8, time=2, max_allocations=2, idle=5))
    return SlurmEngine({"cpu": 4, "mem": 1, "time": 1}) if ENGINE == "slurm" else LocalEngine(cpus=8)


def update_engine_rqmt(last_rqmt, last_usage):
    return last_rqmt  # each SIGKILL would double the memory, until no node has enough


def on_job_finished(job):
    from evidence import testify

    testify(EVIDENCE, event="finished", job=job.get_one_alias())
