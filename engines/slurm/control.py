"""What Slurm says about its queue, its set-up and a job's end, and what can be done to a job that has started."""

import math
import os
import re
import time
from collections.abc import Collection, Container, Iterable, Sequence
from typing import Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base.errors import UserError
from sisyphus.base.process import user_name
from sisyphus.engines.batch.queue import Listing, NoAnswer, QueueEntry, interval_s
from sisyphus.engines.batch.scheduler import Ask, Dialect, Tag

SLURM = Dialect(
    kind="slurm",
    name="Slurm",
    cancel_command="scancel",
    index_separator="_",
    partition_variable="SLURM_JOB_PARTITION",
    job_id=re.compile(r"\s*(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(?P<cluster>\S+))?\s*"),
    limit_reached=re.compile(r"MaxSubmit|SubmitJobs?Limit"),
    no_answer=re.compile(
        r"timed out|Unable to contact|temporarily|Zero Bytes|Connection (refused|reset|closed)|Transport endpoint"
        r"|Communication connection failure|Unexpected message received|backup controller in standby",
        re.IGNORECASE,
    ),
    may_hide_jobs=True,  # with PrivateData
)
RELEASED = ".released"  # ends the name of a job that we cancelled because nothing was left for it to do

_FIELD = re.compile(r"(?:^|\s)(JobName|JobState|Reason|Restarts|PreemptTime|ExcNodeList)=(\S*)")


class Shown(NamedTuple):
    """What the controller says about one job right now."""

    name: str
    state: str
    reason: str
    restarts: int
    preempted: bool
    excluded: str

    def is_running(self, restart: int) -> bool:
        return self.state in ("RUNNING", "SUSPENDED") and self.restarts == restart

    def was_cancelled(self, restart: int) -> bool:
        """While its processes are being ended a job is only COMPLETING, but every other cause leaves a trace."""
        has_other_cause = self.reason != "None" or self.restarts != restart or self.preempted
        is_cancelled = self.state == "CANCELLED" or (self.state == "COMPLETING" and not has_other_cause)
        return is_cancelled and not self.name.endswith(RELEASED)


def show(ask: Ask, element: str) -> Shown | None:
    fields: dict[str, str] = {}
    for key, value in _FIELD.findall("\n".join(ask(["scontrol", "show", "job", element]).lines)):
        fields.setdefault(key, value)  # a user's comment comes later, and may hold anything
    if not fields.get("Restarts", "").isdecimal():
        return None
    return Shown(
        fields.get("JobName", ""),
        fields.get("JobState", ""),
        fields.get("Reason", ""),
        int(fields["Restarts"]),
        fields.get("PreemptTime", "None") != "None",
        fields.get("ExcNodeList", "").removeprefix("(null)"),
    )


def requeue(ask: Ask, element: str, excluded: Sequence[str] | None) -> str:
    """By its element's id: the plain job id may be that of the whole array. None leaves its excluded hosts alone."""
    reply = ask(["scontrol", "requeue", element])
    # The TERM that follows a requeue reaches scontrol too, perhaps before it has had its answer.
    if reply.status > 0:
        return f"Slurm did not requeue {element} ({reply.errors}). A manager will submit the task again."
    if excluded is not None:
        ask(["scontrol", "update", f"JobId={element}", f"ExcNodeList={','.join(excluded)}"])
    return f"Asked Slurm to requeue {element}."


def release(ask: Ask, jobs: Iterable[tuple[str, str]]) -> None:
    """Cancels jobs, given by id and name. A new name tells this from a user's scancel, even in the accounting."""
    names = dict(jobs)
    for element, name in names.items():
        ask(["scontrol", "update", f"JobId={element}", f"JobName={name.removesuffix(RELEASED)}{RELEASED}"])
    if names:
        ask(["scancel", *names])


def usable_nodes(ask: Ask, partitions: Sequence[str]) -> set[str]:
    """Those that are up, in these partitions or in the default one."""
    states = node_states(ask, partitions)
    return {node for node, state in states.items() if re.fullmatch(r"(alloc|comp|idle|mix|plnd)[-+~#%!]?", state)}


def node_states(ask: Ask, partitions: Sequence[str]) -> dict[str, str]:
    """Of all nodes in these partitions or in the default one. Empty if Slurm does not say."""
    rows = [line.split() for line in ask(["sinfo", "--noheader", "--Node", "--all", "--format=%N %P %t"]).lines]
    return {
        row[0]: row[2]
        for row in rows
        if len(row) == 3 and (row[1].rstrip("*") in partitions if partitions else row[1].endswith("*"))
    }


_DEFAULT_ARRAY_SIZE = 1001
_PAUSE_IN_INTERVALS = 10


class Config:
    """It is asked for once, or, until there is an answer, now and then."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._text = ""
        self._ask_at: float | None = 0

    def cluster(self) -> str | None:
        return self._value(r"ClusterName\s*=\s*(\S+)")

    def highest_index(self) -> int:
        size, most = (self._value(rf"{key}\s*=\s*(\d+)") for key in ("MaxArraySize", "max_array_tasks"))
        return max(1, min(int(size or _DEFAULT_ARRAY_SIZE) - 1, int(most or 1 << 30)))

    def _value(self, pattern: str) -> str | None:
        if self._ask_at is not None and time.monotonic() >= self._ask_at:
            reply = self._ask(["scontrol", "show", "config"])
            self._text = "\n".join(reply.lines)
            self._ask_at = None if reply.status == 0 else time.monotonic() + _PAUSE_IN_INTERVALS * interval_s()
        found = re.search(pattern, self._text)
        return None if found is None else found[1]


_PAUSE_AFTER_FAILURE_S = 300
_MOST_IDS_IN_A_QUERY = 5000  # keeps the argument within the kernel's limit
_OTHER_KILLS = {"TIMEOUT", "CANCELLED", "PREEMPTED", "NODE_FAIL", "DEADLINE"}
# Without cgroups a memory kill is recorded as FAILED or CANCELLED, and only slurmstepd's message tells.
_MEMORY_MESSAGE = re.compile(r"exceeded (job |step )?memory limit|oom[-_]kill", re.IGNORECASE)
_DURATION = re.compile(r"(?:(\d{1,9})-)?(?:(\d{1,9}):)?(\d{1,9}):(\d{1,9})")


class Accounting:
    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._states: dict[str, set[str]] = {}
        self._expected: set[str] = set()
        self._cancelled: set[str] = set()
        self._paused_until = 0.0

    def expect(self, element: str) -> None:
        """Puts a job into the next query, so that many that end together cost one."""
        if element not in self._states:
            self._expected.add(element)

    def states(self, element: str) -> set[str]:
        """Those of an ended job and of its steps. Empty if accounting is off, slow or behind."""
        self._look_up(element)
        return self._states.pop(element, set())

    def was_cancelled(self, element: str) -> bool:
        self._look_up(element)
        return element in self._cancelled

    def _look_up(self, element: str) -> None:
        if element not in self._states and time.monotonic() >= self._paused_until:
            self._query([element, *sorted(self._expected - {element})][:_MOST_IDS_IN_A_QUERY])

    def _query(self, elements: list[str]) -> None:
        self._expected.difference_update(elements)
        reply = self._ask(
            ["sacct", "--noheader", "--parsable2", "--format=JobID,State,JobName", f"--jobs={','.join(elements)}"]
        )
        if reply.status != 0:
            self._paused_until = time.monotonic() + _PAUSE_AFTER_FAILURE_S
            return
        found: dict[str, set[str]] = {element: set() for element in elements}
        for step, _, rest in (line.strip().partition("|") for line in reply.lines):
            state = re.split("[ |]", rest)[0]
            found.get(step.partition(".")[0], set()).add(state)
            if step in found and state == "CANCELLED" and not rest.endswith(RELEASED):
                self._cancelled.add(step)
        self._states |= found


def termination_info(states: Collection[str], output: str) -> dict[str, Any]:
    """Where the records say nothing, the worker's own guess stands."""
    info: dict[str, Any] = {}
    if "TIMEOUT" in states or "DUE TO TIME LIMIT" in output:
        info["out_of_time"] = True
    if "OUT_OF_MEMORY" in states or _MEMORY_MESSAGE.search(output):
        info["out_of_memory"] = True
    elif info or not _OTHER_KILLS.isdisjoint(states):
        info["out_of_memory"] = False
    return info


def partition_limits(ask: Ask) -> dict[str, dict[str, float]]:
    """The longest `time` and the largest `mem` by partition. The default partition is also under ""."""
    limits: dict[str, dict[str, float]] = {}
    for fields in map(str.split, ask(["sinfo", "--noheader", "--exact", "--all", "--format=%P %l %m"]).lines):
        if len(fields) == 3 and fields[2].isdecimal():
            for name in {fields[0].rstrip("*"), "" if fields[0].endswith("*") else fields[0]}:
                mem = max(int(fields[2]) // 1024, limits.get(name, {}).get("mem", 1))
                limits[name] = {"time": hours_of(fields[1]), "mem": mem}
    return limits


def hours_of(duration: str) -> float:
    match = _DURATION.fullmatch(duration)
    if match is None:
        return math.inf
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return days * 24 + hours + minutes / 60 + seconds / 3600


OLDEST_SLURM = "20.02"  # from which a field of --Format can have a suffix

_SEPARATOR = "\x1f"
_FIELDS = ("ArrayJobID", "ArrayTaskID", "State", "Reason", "Name", "WorkDir", "StdIn", "Comment")
_FORMAT = f"{_SEPARATOR},".join(f"{field}:0" for field in _FIELDS)  # a width of 0 cuts nothing off
_USAGE_ERROR = re.compile(
    r"(unrecogni[sz]ed|unknown|invalid|illegal|unsupported) (option|flag)|no such option|usage:|--help"
    r"|unrecogni[sz]ed argument|invalid job (format|state)|option.* not (supported|allowed|permitted)",
    re.IGNORECASE,
)

_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD")
_ENDED = ("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY", "DEADLINE", "BOOT_FAIL", "REVOKED")
_MAY_COME_BACK = ("PREEMPTED", "NODE_FAIL")  # ended, unless the next listing shows it requeued


def read_queue(
    ask: Ask, before: Listing | None, colleagues: Iterable[str] = (), shown: Container[str] = ()
) -> list[QueueEntry]:
    """A query for each user, so that an answer tells whose jobs Slurm is willing to show."""
    entries = {entry.id: entry for entry in parse_entries(_lines(ask, None), before)}
    for colleague in colleagues:
        try:
            lines = _lines(ask, colleague)
        except (NoAnswer, UserError):
            if colleague in shown:
                raise
            continue  # Slurm does not know that user, or the site refuses the question
        for entry in parse_entries(lines, before):
            entries.setdefault(entry.id, entry._replace(colleague=colleague))
    return list(entries.values())


def _lines(ask: Ask, user: str | None) -> list[str]:
    whose = "--me" if user is None else f"--user={user}"  # behind a gateway, this user may have another name
    # Ended jobs stay listed for some minutes, and tell how they ended even where there is no accounting.
    reply = ask(["squeue", "--noheader", "--array", "--all", "--states=all", whose, f"--Format={_FORMAT}"])
    if reply.status == 0:
        return reply.lines
    is_usage_error = _USAGE_ERROR.search(reply.text) is not None
    if user is None and (is_usage_error or "--me" in reply.text):  # a site's wrapper may lack it
        return _lines(ask, user_name(os.getuid()))
    if is_usage_error:
        raise UserError(
            f"squeue does not understand how Uphill asks for the queue: {reply.text}\n"
            f"That takes Slurm {OLDEST_SLURM} or later. If this squeue is a wrapper, put Slurm's own first in PATH."
        )
    raise NoAnswer(f"squeue failed: {reply.errors}")


def parse_entries(lines: Iterable[str], before: Listing | None) -> list[QueueEntry]:
    entries = []
    for fields in (line.split(_SEPARATOR, 6) for line in lines):
        if len(fields) != 7 or not fields[0].strip().isdecimal():
            continue  # a login banner, or the second line of a comment
        array_id, index_text, state, reason, name, folder, rest = (field.strip() for field in fields)
        stdin, _, comment = rest.partition(_SEPARATOR)
        tag = _tag_in(stdin) or Tag.parse(comment)  # where earlier releases put it
        index = int(index_text) if index_text.isdecimal() else 1
        element = f"{array_id}_{index}"
        last = None if before is None else before.by_id.get(element)
        ours = _our_state(state, stayed=last is not None and last.own_state == state)
        reason = "" if reason == "None" else reason
        entries.append(QueueEntry(element, array_id, index, ours, state, reason, name, folder, tag))
    return entries


def _tag_in(file: str) -> Tag | None:
    """See create_tag_file in script.py. Earlier releases spread the tag of a large bundle over nested folders."""
    return Tag.parse(file[file.rfind("uphill:") :].replace("/", ""))


def _our_state(state: str, stayed: bool) -> str:
    """A state that we do not know, such as SUSPENDED, is a live one: to think otherwise could run a task twice."""
    if state in _ENDED or (state in _MAY_COME_BACK and stayed):
        return gs.STATE_UNKNOWN
    if state == "SPECIAL_EXIT":
        return gs.STATE_QUEUE_ERROR
    return gs.STATE_QUEUE if state in (*_WAITING, *_MAY_COME_BACK) else gs.STATE_RUNNING
