"""Renders a job's script, and reads in the worker what it has set. Nothing here reaches the cluster."""

import contextlib
import shlex
from collections.abc import Mapping

from sisyphus import global_settings as gs
from sisyphus.backend import Allocation, Submission
from sisyphus.base.process import umask
from sisyphus.engines.batch.scheduler import END_VARIABLE, PARTITION_VARIABLE, Command, Start, Tag
from sisyphus.engines.sge.site import GRID_ENGINE, seconds

CONTEXT_KEY = "uphill"

_START_VARIABLE = "UPHILL_START_TIME"  # Grid Engine does not count a job's reruns
_HOSTS_VARIABLE = "UPHILL_HOSTS"
_NODE_VARIABLE = "UPHILL_NODE"


def array_command(submission: Submission, name: str, tag: Tag, options: list[str], env: Mapping[str, str]) -> Command:
    """The ids have one step."""
    task_ids, rqmt = submission.task_ids, submission.resources
    step = task_ids[1] - task_ids[0] if len(task_ids) > 1 else 1
    output = f"{submission.log_folder}/{submission.task_name}.$JOB_ID.$TASK_ID"
    argv = ["qsub", "-terse", "-cwd", "-N", name, "-j", "y", "-o", output]
    argv += ["-S", "/bin/sh", "-C", ""]  # no line of the script is an option, whatever text it quotes
    argv += [*options, "-ac", f"{CONTEXT_KEY}={tag}", "-t", f"{task_ids[0]}-{task_ids[-1]}:{step}"]
    exports = [f"export {key}={shlex.quote(value)}" for key, value in env.items()]
    exports.append(f"umask {umask():03o}")  # Grid Engine's own would keep colleagues from continuing the task
    shared = [f"{_START_VARIABLE}=$(date +%s)", f"{PARTITION_VARIABLE}=$QUEUE"]
    if "time" in rqmt:
        shared.append(f"{END_VARIABLE}=$(($(date +%s) + {seconds(rqmt)}))")
    body = ['export PATH="$PATH:$SGE_O_PATH"', *exports]
    if rqmt.nodes + rqmt.spare_nodes > 1:
        body += _on_each_host(submission, shared, exports, has_spares=rqmt.spare_nodes > 0)
    else:
        body += [*(f'export "{setting}"' for setting in shared), f"exec {_worker(submission)}"]
    return Command(argv, "\n".join(["#!/bin/sh", "", *body, ""]), tag)


def _on_each_host(submission: Submission, shared: list[str], exports: list[str], has_spares: bool) -> list[str]:
    """qrsh would split a command anew, so it gets a script on its input. Output bypasses it: its host may be lost."""
    prefix = shlex.quote(f"{submission.log_folder}/{submission.task_name}")
    output = f'{prefix}."$JOB_ID.$SGE_TASK_ID.${_NODE_VARIABLE}"'
    worker = f"cd {shlex.quote(gs.BASE_DIR)} && exec {_worker(submission)} </dev/null >>{output} 2>&1"
    remote = shlex.quote("\n".join([*exports, worker]))
    # Without spares, a worker that cannot even start would leave the others waiting.
    on_failure = "" if has_spares else " || kill $$"
    return [
        """set -- $(awk '!seen[$1]++ { print $1 }' "$PE_HOSTFILE")""",
        f'shared="{" ".join(shared)} {_HOSTS_VARIABLE}=$(IFS=,; echo "$*")"',
        f'export $shared {_NODE_VARIABLE}="$1"',
        "shift",
        "for host; do",
        f"""  printf '%s\\n' "export $shared {_NODE_VARIABLE}=$host" 'PATH="$PATH:$UPHILL_PATH"' {remote} |""",
        f'    UPHILL_PATH="$PATH" qrsh -inherit -v UPHILL_PATH "$host" /bin/sh{on_failure} &',
        "done",
        _worker(submission) + ("" if has_spares else " || exit"),
        "wait",
    ]


def _worker(submission: Submission) -> str:
    """Through env, which says why a program cannot be started, and takes the NAME=VALUE of a worker_wrapper."""
    return shlex.join(["env", *submission.argv])


def task_id_from(env: Mapping[str, str]) -> int | None:
    index = env.get("SGE_TASK_ID", "")
    return int(index) if index.isdecimal() else None


def allocation_from(env: Mapping[str, str]) -> Allocation | None:
    """Every submission is an array, ours and the original's. Anything else is a user's own session."""
    if "JOB_ID" not in env or task_id_from(env) is None:
        return None
    start = Start(f"{env['JOB_ID']}.{env['SGE_TASK_ID']}", int(env.get(_START_VARIABLE) or env.get("RESTARTED") or 0))
    node = env.get(_NODE_VARIABLE) or env.get("HOSTNAME")
    hosts = env[_HOSTS_VARIABLE].split(",") if _HOSTS_VARIABLE in env else [node] if node else []
    return Allocation(GRID_ENGINE.allocation_id(start), hosts, float(env.get(END_VARIABLE, 0)) or None, node)


def hosts_of_slots(env: Mapping[str, str]) -> list[str]:
    """Those of a job with `multi_node_slots`, whose one worker starts whatever is to run on them."""
    if _HOSTS_VARIABLE not in env and "PE_HOSTFILE" in env:
        with contextlib.suppress(OSError), open(env["PE_HOSTFILE"]) as file:
            return list(dict.fromkeys(row[0] for row in map(str.split, file) if row))
    return []
