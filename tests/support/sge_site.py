"""A setup whose tasks go to the test bed's Grid Engine."""

import re
import subprocess
import textwrap

from support.ordinary_users import OWNER, as_user
from support.slurm_site import IS_TRIXIE, SlurmSite

SETTINGS = """
from sisyphus.engines import Partition
from sisyphus.son_of_grid_engine import SonOfGridEngine

JOB_AUTO_CLEANUP = False
WAIT_PERIOD_BETWEEN_CHECKS = 1
ENGINE_ENV = {}
ENGINE_ARGUMENTS = {"nodes_pe": "nodes"}
PARTITIONS = [
    Partition("all.q"),
    Partition("short.q", gpus_per_node=4, gpu_mem=24, max_time=24, env={"NCCL_NET": "IB"}),
]

def engine():
    return SonOfGridEngine({"cpu": 1, "mem": 1, "time": 1}, partitions=PARTITIONS, env=ENGINE_ENV, **ENGINE_ARGUMENTS)
"""


def grid_engine(*command, **options):
    if IS_TRIXIE and command[0] == "qsub":  # for the same user as `sis`
        command = (*as_user(OWNER), *command)
    return subprocess.run(command, text=True, stdout=subprocess.PIPE, **options).stdout.strip()


class SgeSite(SlurmSite):
    def __init__(self, path, private):
        super().__init__(path, private)
        for command in ("qsub", "qstat", "qacct"):
            self.stage(command)

    def settings(self, text=""):
        self.write("settings.py", SETTINGS + textwrap.dedent(text))

    def shown(self):
        """What qstat -j says about each of this setup's jobs, by number."""
        parts = re.split("^=+$", grid_engine("qstat", "-j", "*", stderr=subprocess.DEVNULL), flags=re.MULTILINE)
        jobs = [dict(re.findall(r"^([\w -]+):\s+(.*)", part, re.MULTILINE)) for part in parts]
        return {job["job_number"]: job for job in jobs if job.get("cwd") == str(self.path)}

    def end_processes(self):
        for process in self._started:
            process.kill()
        if jobs := self.shown():
            grid_engine("qdel", "-f", *jobs)
        super().end_processes()
