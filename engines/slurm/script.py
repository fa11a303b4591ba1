"""Renders batch scripts, and reads in a worker what they and Slurm have set. Nothing here reaches the cluster."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

from sisyphus import global_settings as gs
from sisyphus.backend import Allocation, Resources, Submission
from sisyphus.base import filesystem
from sisyphus.base.hostlist import expand_counts, expand_hosts
from sisyphus.engines.batch.requests import cpu_count
from sisyphus.engines.batch.scheduler import END_VARIABLE, PARTITION_VARIABLE, SITE_SETTINGS, Command, Start, Tag
from sisyphus.engines.slurm import placement
from sisyphus.engines.slurm.control import SLURM

OFFSET_VARIABLE = "UPHILL_TASK_OFFSET"

_BY_HAND = """\
# Written by Uphill. You can submit it again yourself: sbatch sbatch.sh
# A task is left alone if it is running, finished or failed, or was interrupted and cannot resume.
# To repeat one of the last two kinds, first delete its error.* and log.* files here."""

# A worker has ended and the others go on, so a job that joins may need its node. Slurm keeps the batch host.
_GIVE_BACK = """\
give_back() {
  sleep 5
  kill -0 $$ 2>/dev/null || return
  job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
  all=$(scontrol show hostnames "$(squeue --noheader --jobs="$job" --format=%N)")
  rest=$(echo "$all" | grep -Fvx "$1") && [ "$rest" != "$all" ] && scratch=$(mktemp -d) || return
  (cd "$scratch" && scontrol update JobId="$job" NodeList="$(echo $rest | tr ' ' ,)" >/dev/null)
  rm -r "$scratch"
}"""


def array_command(submission: Submission, name: str, tag: Tag, options: list[str], env: Mapping[str, str]) -> Command:
    rqmt = submission.resources
    offset = tag.offset or 0
    body = _exports(env)
    if "time" in rqmt:
        body.append(f"export {END_VARIABLE}=${{SLURM_JOB_END_TIME:-{_from_now(rqmt)}}}")
    body.append(f"export {OFFSET_VARIABLE}={offset}  # task id less array index")
    task_id = f"$((SLURM_ARRAY_TASK_ID + {offset}))"
    if rqmt.spare_nodes or rqmt.is_elastic:
        body += _step_on_each_node(submission, task_id)
    else:
        body.append(f"exec {_srun(submission)}{_own_output(submission, task_id) if offset else ''}")
    array = _ranges([task_id - offset for task_id in submission.task_ids])
    if limit := placement.array_limit(rqmt):
        array += f"%{limit}"
    output = output_file(_as_pattern(submission.log_folder), submission.task_name, "%A", "%a", offset)
    return _command(name, array, output, tag, options, body)


def output_file(logpath: str, task_name: str, array_id: str, index: int | str, offset: int) -> str:
    """Where Slurm writes. Where the index is not the task id, the worker's output has a file of its own."""
    return f"{logpath}/{task_name}.{array_id}.{index}" + (f"+{offset}" if offset else "")


def _as_pattern(folder: str) -> str:
    """Absolute, because Slurm would also expand a % in the working directory that it puts in front."""
    return os.path.join(gs.BASE_DIR, folder).replace("%", "%%")


def _command(name: str, array: str, output: str, tag: Tag, options: list[str], body: list[str]) -> Command:
    """The options are in the script too, but there a user's SBATCH_* variables would override them."""
    ours = [f"--job-name={name}", f"--array={array}", f"--chdir={gs.BASE_DIR}", f"--output={output}"]
    options = [*ours, f"--input={os.path.join(os.path.dirname(output), str(tag))}", "--open-mode=append", *options]
    lines = ["#!/bin/sh", _BY_HAND, *_directives(options), "", *body, ""]
    return Command(["sbatch", "--parsable", *options], "\n".join(lines), tag)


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


def _from_now(rqmt: Resources) -> str:
    return f"$(($(date +%s) + {placement.minutes(rqmt) * 60}))"


def _step_on_each_node(submission: Submission, task_id: str) -> list[str]:
    """One step for all would end when a node reboots. Output bypasses srun, whose own host may be the one to go."""
    output = shlex.quote(f"{_as_pattern(submission.log_folder)}/{submission.task_name}") + f'".%A.{task_id}.%N"'
    srun = _srun(
        submission, "--no-kill", "--open-mode=append", nodes=1, shell_words=f'--nodelist="$host" --output={output} '
    )
    each_host = 'for host in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do'
    if not submission.resources.is_elastic:
        return [each_host, f"  {srun} &", "done", "wait"]
    return [_GIVE_BACK, each_host, f'  {{ {srun}; give_back "$host" & }} &', "done", "wait"]


def _srun(submission: Submission, *more: str, nodes: int | None = None, shell_words: str = "") -> str:
    """Says everything outright: some versions inherit nothing, and a bare srun may start a worker per CPU."""
    rqmt = submission.resources
    nodes = nodes or placement.node_count(rqmt)
    options = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--export=ALL", *more]
    if nodes > 1:
        options.append("--kill-on-bad-exit=1")  # a worker that cannot even start would leave the others waiting
    if rqmt.get("gpu_bind"):
        options.append(f"--gpu-bind={rqmt['gpu_bind']}")
    if submission.mounts is not None:
        options += container_options(rqmt["image"], submission.mounts, gs.BASE_DIR)
    srun = f'srun --cpus-per-task="${{SLURM_CPUS_PER_TASK:-{cpu_count(rqmt)}}}"'
    if rqmt.get("exclusive") is True:  # a step that names no number of CPUs has all of the job's
        srun = "env -u SLURM_CPUS_PER_TASK -u SLURM_CPUS_PER_GPU -u SLURM_TRES_PER_TASK srun --cpu-bind=none"
    return f"{srun} {shell_words}{shlex.join(options)} \\\n    {shlex.join(submission.argv)}"


def container_options(image: str, mounts: Iterable[str], workdir: str) -> list[str]:
    escaped = (re.sub(r"([,:\\])", r"\\\1", path) for path in mounts)
    binds = ",".join(f"{path}:{path}" for path in escaped)
    return [f"--container-image={image}", f"--container-mounts={binds}", f"--container-workdir={workdir}"]


def _own_output(submission: Submission, task_id: int | str) -> str:
    prefix = os.path.join(submission.log_folder, submission.task_name)
    return f' >>{shlex.quote(prefix)}."$SLURM_ARRAY_JOB_ID.{task_id}" 2>&1'


def _ranges(indices: Sequence[int]) -> str:
    runs: list[list[int]] = []
    for index in sorted(indices):
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    return ",".join(f"{first}-{last}" if last > first else str(first) for first, last in runs)


# A job carries its tag in the name of its standard input, an empty file. Slurm has no field for a program's own use:
# sites read or rewrite the comment, and users choose the name and the output.


def create_tag_file(folder: str, tag: Tag) -> None:
    filesystem.make_folder(folder)
    filesystem.write_atomically(os.path.join(folder, str(tag)), b"")


# In a worker, with no Slurm command, since a container may have none.

_OF_THE_JOB = ("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_JOB_NODELIST", "SLURM_NODE_ALIASES", "SLURM_WORKING_CLUSTER")


def allocation_from(env: Mapping[str, str]) -> Allocation | None:
    """Every submission is an array, ours and the original's. Anything else is a user's own session."""
    if "SLURM_ARRAY_JOB_ID" not in env:
        return None
    start = Start(f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}", int(env.get("SLURM_RESTART_COUNT", 0)))
    end = env.get(END_VARIABLE) or env.get("SLURM_JOB_END_TIME")
    return Allocation(
        SLURM.allocation_id(start),
        hosts_from(env),
        float(end) if end else None,
        env.get("SLURMD_NODENAME"),
        min(expand_counts(env["SLURM_JOB_CPUS_PER_NODE"])) if "SLURM_JOB_CPUS_PER_NODE" in env else None,
    )


def hosts_from(env: Mapping[str, str]) -> list[str]:
    """One name for each worker."""
    hosts = expand_hosts(env["SLURM_JOB_NODELIST"]) if "SLURM_JOB_NODELIST" in env else []
    counts = expand_counts(env["SLURM_TASKS_PER_NODE"]) if "SLURM_TASKS_PER_NODE" in env else []
    if len(counts) != len(hosts):  # the counts are those of the step, and with spares each node has its own
        return hosts
    return [host for host, count in zip(hosts, counts, strict=True) for _ in range(count)]


def launcher_environment(env: Mapping[str, str]) -> dict[str, str]:
    """The job's variables without the step's, whose binding and counts would misdirect a new step."""
    if "SLURM_JOB_ID" not in env:
        return {}
    # Each task of a step would inherit the job's GPUs per task, which are all that a node has. Versions differ in
    # which variable tells them.
    in_tres = re.findall(r"gres[:/]gpu[:=]([^,]+)", env.get("SLURM_TRES_PER_TASK", ""))
    per_task = ",".join(in_tres).replace("=", ":") or env.get("SLURM_GPUS_PER_TASK")
    gpus = {"SLURM_GPUS_PER_NODE": per_task} if per_task else {}
    return {key: env[key] for key in (*_OF_THE_JOB, *SITE_SETTINGS) if key in env} | gpus | {"SLURM_OVERLAP": "1"}


def task_id_from(env: Mapping[str, str]) -> int:
    return int(env.get("SLURM_ARRAY_TASK_ID", 1)) + int(env.get(OFFSET_VARIABLE, 0))
