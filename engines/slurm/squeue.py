"""Reads Slurm's queue."""

import os
import re
from collections.abc import Container, Iterable

from sisyphus import global_settings as gs
from sisyphus.base.errors import UserError
from sisyphus.base.process import user_name
from sisyphus.engines.batch.queue import Entry, Listing, NoAnswer
from sisyphus.engines.batch.scheduler import Ask, Tag
from sisyphus.engines.slurm.script import tag_in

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


def read(ask: Ask, before: Listing | None, colleagues: Iterable[str] = (), shown: Container[str] = ()) -> list[Entry]:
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


def parse_entries(lines: Iterable[str], before: Listing | None) -> list[Entry]:
    entries = []
    for fields in (line.split(_SEPARATOR, 6) for line in lines):
        if len(fields) != 7 or not fields[0].strip().isdecimal():
            continue  # a login banner, or the second line of a comment
        array_id, index_text, state, reason, name, folder, rest = (field.strip() for field in fields)
        stdin, _, comment = rest.partition(_SEPARATOR)
        tag = tag_in(stdin) or Tag.parse(comment)  # where earlier releases put it
        index = int(index_text) if index_text.isdecimal() else 1
        element = f"{array_id}_{index}"
        last = None if before is None else before.by_id.get(element)
        ours = _our_state(state, stayed=last is not None and last.own_state == state)
        reason = "" if reason == "None" else reason
        entries.append(Entry(element, array_id, index, ours, state, reason, name, folder, tag))
    return entries


def _our_state(state: str, stayed: bool) -> str:
    """A state that we do not know, such as SUSPENDED, is a live one: to think otherwise could run a task twice."""
    if state in _ENDED or (state in _MAY_COME_BACK and stayed):
        return gs.STATE_UNKNOWN
    if state == "SPECIAL_EXIT":
        return gs.STATE_QUEUE_ERROR
    return gs.STATE_QUEUE if state in (*_WAITING, *_MAY_COME_BACK) else gs.STATE_RUNNING
