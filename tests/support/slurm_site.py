"""A setup on the test bed's shared folder, with a record of the Slurm commands that it issues."""

import os
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

from support.harness import ROOT, SIS, Setup, wait_until
from support.ordinary_users import GROUP, OWNER, as_user, open_above

SHARED = Path(os.environ.get("TESTBED_DIR", "/tmp/testbed")) / "shared"
IS_TRIXIE = os.environ.get("TESTBED_SYSTEM") == "trixie"

SETTINGS = """
from sisyphus.engines import Partition, SlurmEngine

JOB_AUTO_CLEANUP = False
WAIT_PERIOD_BETWEEN_CHECKS = 1
ENGINE_ENV = {}
ENGINE_ARGUMENTS = {}
PARTITIONS = [
    Partition("cpu", max_time=168),
    Partition("gpu-11g", gpus_per_node=4, gpu_mem=11, max_time=168, env={"NCCL_NET": "Socket"}),
    Partition("gpu-24g", gpus_per_node=4, gpu_mem=24, max_time=168, env={"NCCL_NET": "RoCE"}),
    Partition("gpu-80g", gpus_per_node=4, gpu_mem=80, max_time=24, env={"NCCL_NET": "IB"}),
]

def engine():
    return SlurmEngine({"cpu": 1, "mem": 1, "time": 1}, partitions=PARTITIONS, env=ENGINE_ENV, **ENGINE_ARGUMENTS)
"""


def slurm(*command, **options):
    if IS_TRIXIE and command[0] == "sbatch":  # for the same user as `sis`
        command = (*as_user(OWNER), *command)
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout.strip()


def cluster(*arguments):
    subprocess.run([ROOT / "tests/testbed/cluster", *arguments], check=True, cwd="/")


def node_state(host):
    return slurm("sinfo", "-h", "-p", "cpu", "-n", host, "-o", "%t")


def restore(fault, host):
    cluster("revive-node" if fault == "kill-node" else "heal", host)
    subprocess.run(["scontrol", "update", f"nodename={host}", "state=resume"], capture_output=True)
    wait_until(lambda: node_state(host) in ("idle", "mix", "alloc"))


class SlurmSite(Setup):
    def __init__(self, path, private):
        """`private` is a folder outside the shared one."""
        super().__init__(path)
        self._private = private
        if IS_TRIXIE:
            self.sis_command = [*as_user(OWNER), SIS]
        (private / "bin").mkdir()
        self.env["PATH"] = f"{private / 'bin'}:{os.environ['PATH']}"
        for command in ("sbatch", "squeue", "sacct", "scontrol", "sinfo"):
            self.stage(command)
        if IS_TRIXIE and shutil.which("apptainer"):  # the machine may keep /dev/fuse for root
            self.stage("apptainer", 'APPTAINER_UNSQUASH=1 PATH=${REAL%/*}:$PATH exec "$REAL" "$@"')

    def settings(self, text=""):
        self.write("settings.py", SETTINGS + textwrap.dedent(text))

    def start(self, *arguments, command=None, **options):
        if IS_TRIXIE and command is None:
            self._hand_over()
        return super().start(*arguments, command=command, **options)

    def python(self, code, **options):
        """As the user who runs `sis`."""
        if not IS_TRIXIE:
            return super().python(code, **options)
        self._hand_over()
        return self.sis("-c", textwrap.dedent(code), command=[*as_user(OWNER), sys.executable], **options)

    def _hand_over(self):
        """What the test has written becomes the user's. Files may vanish meanwhile, so the status says nothing."""
        open_above(self.path, self._private)
        chown = ["-exec", "chown", "--no-dereference", f"{OWNER}:{GROUP}", "{}", "+"]
        subprocess.run(["find", self.path.parent, self._private, "-user", "root", *chown], stderr=subprocess.DEVNULL)

    def stage(self, command, script='exec "$REAL" "$@"'):
        """Puts a fault in front of a real command. `first_time NAME` is true once; $FLAGS is a folder for flags."""
        draft = self._private / "draft"
        draft.write_text(
            f"#!/bin/sh\nREAL={shutil.which(command)} FLAGS={shlex.quote(str(self._private))}\n"
            f'echo {command} >>"$FLAGS/calls"\nfirst_time() {{ mkdir "$FLAGS/$1" 2>/dev/null; }}\n'
            f"{textwrap.dedent(script)}\n"
        )
        draft.chmod(0o755)
        draft.rename(self._private / "bin" / command)

    def flag(self, name):
        return self._private / name

    def calls(self, command):
        return self.flag("calls").read_text().split().count(command) if self.flag("calls").exists() else 0

    def queue(self, fields="%i", states="all"):
        """This setup's jobs, one line each."""
        lines = slurm("squeue", "-h", "--array", f"--states={states}", "-o", f"%Z|{fields}").splitlines()
        return sorted(line.partition("|")[2] for line in lines if line.partition("|")[0] == str(self.path))

    def tags(self):
        """The tag of each of this setup's jobs, after its array index."""
        lines = slurm("squeue", "-h", "--array", "--states=all", "-O", "WorkDir:0|,ArrayTaskID:0|,StdIn:0").splitlines()
        rows = (line.split("|") for line in lines)
        return [(int(index), os.path.basename(file)) for folder, index, file in rows if folder == str(self.path)]

    def slurm_id(self, class_name="Step"):
        return f"{self.submissions(class_name)[-1]['engine_info'][0][1]}_1"

    def end_processes(self):
        for process in self._started:
            process.kill()
        if live := self.queue(states="PENDING,RUNNING,SUSPENDED"):
            subprocess.run(["scancel", *{job.partition("_")[0] for job in live}])
        super().end_processes()
