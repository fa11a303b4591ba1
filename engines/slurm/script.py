"""Renders batch scripts. Nothing here reaches the cluster."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence

from sisyphus import global_settings as gs
from sisyphus.backend import containers
from sisyphus.base import units
from sisyphus.engine import Call
from sisyphus.engines.batch.requests import cpu_count
from sisyphus.engines.batch.scheduler import END_VARIABLE, PARTITION_VARIABLE, Request
from sisyphus.engines.batch.tags import Tag
from sisyphus.engines.slurm import sbatch_options, tag_file
from sisyphus.store.job_folder import bundle_logs
from sisyphus.store.records import Rqmt

OFFSET_VARIABLE = "UPHILL_TASK_OFFSET"

_BY_HAND = """\
# Written by Uphill. You can submit it again yourself: sbatch sbatch.sh
# A task is left alone if it is running, finished or failed, or was interrupted and cannot resume.
# To repeat one of the last two kinds, first delete its error.* and log.* files here."""


def array_request(
    call: Call, task_ids: Sequence[int], name: str, tag: Tag, rqmt: Rqmt, options: list[str], env: Mapping[str, str]
) -> Request:
    offset = tag.offset or 0
    body = _exports(env)
    if "time" in rqmt:
        body.append(f"export {END_VARIABLE}=${{SLURM_JOB_END_TIME:-{_from_now(rqmt)}}}")
    body.append(f"export {OFFSET_VARIABLE}={offset}  # task id less array index")
    task_id = f"$((SLURM_ARRAY_TASK_ID + {offset}))"
    if units.spare_count(rqmt):
        body += _step_on_each_node(call, rqmt, task_id)
    else:
        body.append(f"exec {_srun(call, rqmt)}{_own_output(call, task_id) if offset else ''}")
    array = _ranges([task_id - offset for task_id in task_ids])
    output = output_file(_as_pattern(call.logpath), call.task_name, "%A", "%a", offset)
    return _request(name, array, output, tag, options, body)


def bundle_request(
    members: Sequence[tuple[Call, int]], tag: Tag, rqmt: Rqmt, options: list[str], env: Mapping[str, str]
) -> Request:
    """Each member is a step with a time limit of its own, so that one cannot use up the others' time."""
    body = _exports(env)
    for call, task_id in members:
        srun = _srun(call, rqmt, f"--time={sbatch_options.minutes(rqmt)}")
        body.append(
            f"{OFFSET_VARIABLE}={task_id - 1} {END_VARIABLE}={_from_now(rqmt)} {srun}{_own_output(call, task_id)}"
        )
    output = f"{_as_pattern(bundle_logs())}/%A"
    return _request(f"uphill.bundle-of-{len(members)}", "1", output, tag, options, body)


def output_file(logpath: str, task_name: str, array_id: str, index: int | str, offset: int) -> str:
    """Where Slurm writes. Where the index is not the task id, the worker's output has a file of its own."""
    return f"{logpath}/{task_name}.{array_id}.{index}" + (f"+{offset}" if offset else "")


def _as_pattern(folder: str) -> str:
    """Absolute, because Slurm would also expand a % in the working directory that it puts in front."""
    return os.path.join(gs.BASE_DIR, folder).replace("%", "%%")


def _request(name: str, array: str, output: str, tag: Tag, options: list[str], body: list[str]) -> Request:
    """The options are in the script too, but there a user's SBATCH_* variables would override them."""
    ours = [f"--job-name={name}", f"--array={array}", f"--chdir={gs.BASE_DIR}", f"--output={output}"]
    options = [*ours, f"--input={tag_file.path(os.path.dirname(output), tag)}", "--open-mode=append", *options]
    lines = ["#!/bin/sh", _BY_HAND, *_directives(options), "", *body, ""]
    return Request(["sbatch", "--parsable", *options], "\n".join(lines), tag)


def _directives(options: Sequence[str]) -> list[str]:
    lines: list[str] = []
    for word in options:
        if re.search(r"[\n\r]", word):
            continue  # it would end the comment; the command line still has it
        key, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        quoted = value if re.fullmatch(r"[\w@%+=:,./\[\]-]*", value) else '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
        if word.startswith("-") or not lines:
            lines.append(f"#SBATCH {key}{equals}{quoted}")
        else:
            lines[-1] += f" {quoted}"
    return lines


def _exports(env: Mapping[str, str]) -> list[str]:
    partition = f'export {PARTITION_VARIABLE}="$SLURM_JOB_PARTITION"  # a step would see all that were asked for'
    return [*(f"export {key}={shlex.quote(value)}" for key, value in env.items()), partition]


def _from_now(rqmt: Rqmt) -> str:
    return f"$(($(date +%s) + {sbatch_options.minutes(rqmt) * 60}))"


def _step_on_each_node(call: Call, rqmt: Rqmt, task_id: str) -> list[str]:
    """One step for all would end when a node reboots. Output bypasses srun, whose own host may be the one to go."""
    output = shlex.quote(f"{_as_pattern(call.logpath)}/{call.task_name}") + f'".%A.{task_id}.%N"'
    srun = _srun(
        call, rqmt, "--no-kill", "--open-mode=append", nodes=1, shell_words=f'--nodelist="$host" --output={output} '
    )
    return ['for host in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do', f"  {srun} &", "done", "wait"]


def _srun(call: Call, rqmt: Rqmt, *more: str, nodes: int | None = None, shell_words: str = "") -> str:
    """Says everything outright: some versions inherit nothing, and a bare srun may start a worker per CPU."""
    nodes = nodes or sbatch_options.node_count(rqmt)
    options = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--export=ALL", *more]
    if nodes > 1:
        options.append("--kill-on-bad-exit=1")  # a worker that cannot even start would leave the others waiting
    if rqmt.get("gpu_bind"):
        options.append(f"--gpu-bind={rqmt['gpu_bind']}")
    if containers.MOUNTS in rqmt:
        options += containers.slurm_options(rqmt["image"], rqmt[containers.MOUNTS])
        options.append(f"--container-workdir={gs.BASE_DIR}")
    srun = f'srun --cpus-per-task="${{SLURM_CPUS_PER_TASK:-{cpu_count(rqmt)}}}"'
    if rqmt.get("exclusive") is True:  # a step that names no number of CPUs has all of the job's
        srun = "env -u SLURM_CPUS_PER_TASK -u SLURM_CPUS_PER_GPU -u SLURM_TRES_PER_TASK srun --cpu-bind=none"
    return f"{srun} {shell_words}{shlex.join(options)} \\\n    {shlex.join(call.argv)}"


def _own_output(call: Call, task_id: int | str) -> str:
    return f' >>{shlex.quote(os.path.join(call.logpath, call.task_name))}."$SLURM_ARRAY_JOB_ID.{task_id}" 2>&1'


def _ranges(indices: Sequence[int]) -> str:
    runs: list[list[int]] = []
    for index in sorted(indices):
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    return ",".join(f"{first}-{last}" if last > first else str(first) for first, last in runs)
