"""Keeps a standby for each rank of this node, and starts ranks from them. `warm_start.py` is the other end."""

import contextlib
import math
import os
import shutil
import sys
import tempfile
import time
import zipfile
from typing import Any, NamedTuple

import psutil

from sisyphus.base import filesystem
from sisyphus.base.ipc import Channel, Message
from sisyphus.base.notices import note, some
from sisyphus.store.gang_files import GenerationFiles
from sisyphus.worker import warm_start
from sisyphus.worker.children import Children
from sisyphus.worker.processes import LAUNCHER, ProcessSpec

_QUIET_S = 2  # a rank that has imported nothing for so long has got going
_SILENCE_S = 10  # after which a standby that stands still is not waited for
_WARMING_S = 60  # the longest that a node's standbys put off its joining
_SPARES_PAUSE_S = 2
_PLANS = "uphill: what standbys import"
# A standby may have other values of these than its rank needs, unless a library has read them.
_OF_PLACE = (
    *("RANK", "GROUP_RANK", "NODE_RANK", "WORLD_SIZE", "GROUP_WORLD_SIZE", "MASTER_ADDR"),
    *("PET_MASTER_ADDR", "PET_LOCAL_ADDR", "PET_NODE_RANK", "PET_NNODES", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"),
)
_OF_RESTART = ("MASTER_PORT", "PET_MASTER_PORT")


class _Plan(NamedTuple):
    """What makes a standby."""

    python: list[str]  # with its option
    program: list[str]  # a script, or -m and a module
    args: list[str]
    env: dict[str, str]
    cwd: str
    imports: list[Message]  # in the rank's order, each with what the script had set by then


def _plan_of(spec: ProcessSpec) -> _Plan | str:
    """Or why this process can have no standby."""
    if not spec.is_python:
        return "its command is not Python itself, or runs in a container"
    start = 2 if spec.argv[1:2] == ["-u"] else 1
    end = start + (2 if spec.argv[start : start + 1] == ["-m"] else 1)
    python, program = spec.argv[:start], spec.argv[start:end]
    if len(spec.argv) < end or (len(program) == 1 and not _is_source(os.path.join(spec.cwd, program[0]))):
        return "its command is not `python [-u] SCRIPT` or `python [-u] -m MODULE`"
    if _is_wrapper(shutil.which(python[0], path=spec.env.get("PATH"))):
        return f"{python[0]} is not the interpreter itself, and might pass on the variables of an earlier run"
    return _Plan(python, program, spec.argv[end:], spec.env, spec.cwd, [])


def _is_source(script: str) -> bool:
    return os.path.isfile(script) and not script.endswith(".pyc") and not zipfile.is_zipfile(script)


def _is_wrapper(program: str | None) -> bool:
    with contextlib.suppress(OSError), open(program or "", "rb") as file:
        return file.read(2) == b"#!"
    return False


class _Python:
    """One that runs `warm_start.py`: a standby, or a rank."""

    def __init__(self, children: Children, name: str, plan: _Plan, log: str | None = None) -> None:
        """Without a log, what it prints is kept for that of its turn."""
        self.plan = plan._replace(imports=[])  # with those that it has been given, or as a rank has made
        self.heard_at = time.monotonic()
        self.resignation: str | None = None
        self.is_idle, self._fed = True, 0
        self._output = tempfile.TemporaryFile() if log is None else None
        self.channel, theirs = Channel.pair()
        os.set_inheritable(theirs.fileno(), True)
        argv = [*plan.python, warm_start.__file__, str(theirs.fileno()), *plan.program]
        output = log if self._output is None else f"/dev/fd/{self._output.fileno()}"
        self.pid = children.execute(ProcessSpec(name, argv, plan.env, plan.cwd), output)
        self._process = psutil.Process(self.pid)
        theirs.close()

    def send(self, **message: Any) -> None:
        with contextlib.suppress(ConnectionError):
            self.channel.send(message)

    def feed(self) -> None:
        """One import at a time, so that a standby that stands still cannot block the supervisor."""
        if self.is_idle and self._fed < len(self.plan.imports):
            self.send(next=self.plan.imports[self._fed], args=self.plan.args)
            self.is_idle, self._fed = False, self._fed + 1

    @property
    def has_imported_all(self) -> bool:
        return self.is_idle and self._fed == len(self.plan.imports)

    def is_busy(self) -> bool:
        """It has no word to say while it loads native code, which a loaded host or file server can make slow."""
        with contextlib.suppress(psutil.Error):
            return self._process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
        return False

    def receive(self) -> list[Message]:
        messages = self.channel.receive()
        if messages:
            self.heard_at = time.monotonic()
        return messages

    def exists(self) -> bool:
        return self._process.is_running()

    def family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            if self.exists():
                return [self._process, *self._process.children(recursive=True)]
        return []

    def pass_on_output(self, log: str) -> None:
        if self._output is not None:
            self._output.seek(0)
            if text := self._output.read().decode(errors="replace"):
                with contextlib.suppress(OSError):
                    filesystem.append_line(log, text.removesuffix("\n"))

    def kill(self) -> None:
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def close(self) -> None:
        self.channel.close()
        if self._output is not None:
            self._output.close()


class _Seat:
    """A rank's place on this node, through all generations."""

    def __init__(self, children: Children) -> None:
        self.rank: _Python | None = None
        self.standby: _Python | None = None
        self.is_warm = False  # the rank was a standby
        self._children = children
        self._log: str | None = None
        self._name = "a standby"
        self._has_begun = False  # the rank has got as far as the script
        self._why_none: str | None = None  # why there is no standby, and none is started for now
        self._culprits: dict[str, str] = {}  # imports that a standby must stop short of, and why
        self._has_news = False

    def start(self, name: str, plan: _Plan, log: str) -> int:
        self._hear_standby()
        standby = self.standby
        self._name, self._log = name, log
        if standby is None:
            return self._start_cold(plan, self._why_none or "no standby was ready yet")
        if flaw := _flaw(standby.plan, plan):
            self._dismiss_standby()
            return self._start_cold(plan, flaw)
        self.standby = None
        return self._give_turn(standby, plan, is_warm=True)

    def _start_cold(self, plan: _Plan, reason: str) -> int:
        assert self._log is not None
        note(self._log, f"Cold start: {reason}.")
        return self._give_turn(_Python(self._children, self._name, plan, self._log), plan, is_warm=False)

    def _give_turn(self, python: _Python, plan: _Plan, is_warm: bool) -> int:
        changed = warm_start.changes(python.plan.env, plan.env)
        python.send(log=self._log, args=plan.args, env=changed, of_place=[n for n in changed if n in _OF_PLACE])
        python.plan, python.heard_at = plan._replace(imports=[]), time.monotonic()
        self.rank, self.is_warm = python, is_warm
        self._has_begun, self._why_none = False, None
        return python.pid

    def replace_rank(self) -> int | None:
        """It has ended. If it did so as a standby that was of no use, a cold one takes its place."""
        self._hear_rank()
        rank = self.rank
        if rank is None or not self.is_warm or (self._has_begun and rank.resignation is None):
            return None
        rank.close()
        return self._start_cold(rank.plan, rank.resignation or "its standby had died")

    def forget_rank(self) -> None:
        if self.rank is not None:
            self.rank.close()
        self.rank, self._has_news = None, False

    def sources(self) -> list[int]:
        return [one.channel.fileno() for one in (self.rank, self.standby) if one is not None and one.channel.is_open]

    @property
    def due_at(self) -> float:
        if self.rank is None or not self.rank.channel.is_open:
            return math.inf
        if self.is_warm and not self._has_begun:
            return self.rank.heard_at + _SILENCE_S
        return self.rank.heard_at + _QUIET_S if self._has_news else math.inf

    def advance(self, now: float) -> bool:
        """True if the standby has been given more to import."""
        self._hear_rank()
        self._hear_standby()
        if self.rank is None or now < self.due_at:
            return False
        if not self._has_begun:
            if not self.rank.is_busy():
                self.rank.resignation = f"its standby did not answer for {_SILENCE_S} s"
                self.rank.kill()
            self.rank.heard_at = now
            return False
        self._has_news = False
        self.prepare(self.rank.plan)
        return True

    def usable(self, plan: _Plan) -> _Plan:
        """What follows a culprit may draw it in, or depend on the order."""
        names = [one["name"] for one in plan.imports]
        end = next((index for index, name in enumerate(names) if name in self._culprits), len(names))
        return plan._replace(imports=plan.imports[:end])

    def prepare(self, plan: _Plan) -> None:
        if self._why_none is not None:
            return
        plan = self.usable(plan)
        if self.standby is not None:
            given = self.standby.plan
            if plan.imports[: len(given.imports)] != given.imports[: len(plan.imports)] or _flaw(given, plan):
                self._dismiss_standby()
        if self.standby is None:
            try:
                self.standby = _Python(self._children, f"the standby of {self._name}", plan)
            except OSError as error:
                self._why_none = f"no standby could be started ({error})"
                return
        self.standby.plan.imports.extend(plan.imports[len(self.standby.plan.imports) :])
        self.standby.feed()

    def _hear_rank(self) -> None:
        rank, log = self.rank, self._log
        if rank is None or log is None:
            return
        for message in rank.receive():
            self._note_resignation(rank, message)
            if "runs" in message:
                rank.plan.imports.extend(message["runs"])
                self._has_begun = self._has_news = True
                if self.is_warm:
                    note(log, f"Warm start: {self._described(message['runs'])}.")
                    rank.pass_on_output(log)
                if message["own_hook"]:
                    self._why_none = f"a standby would run {message['own_hook']}, which is your code"
                    note(log, f"No standby is kept: {self._why_none}.")
                rank.send()
            elif "imported" in message:
                rank.plan.imports.append(message["imported"])
                self._has_news = True
            elif "too_late" in message:
                note(log, f"Warning: {message['too_late']}. The standby's import is used, as the script is under way.")

    def _described(self, imports: list[Message]) -> str:
        names = dict.fromkeys(one["name"].partition(".")[0] for one in imports)
        libraries = [name for name in names if name not in sys.stdlib_module_names]
        text = f"its standby had imported {some(libraries, 8) or 'no installed library'}"
        return "".join([text, *(f". It stopped short of {name}: {why}" for name, why in self._culprits.items())])

    def _hear_standby(self) -> None:
        standby = self.standby
        if standby is None:
            return
        for message in standby.receive():
            self._note_resignation(standby, message)
            standby.is_idle |= "is_idle" in message
        standby.feed()
        if not standby.channel.is_open or not standby.exists():  # a fork of it may hold the channel
            self._dismiss_standby()
            if standby.resignation is None:  # perhaps for lack of memory, which another would lack too
                self._why_none = "its standby had died"
            else:
                self.prepare(standby.plan)

    def _note_resignation(self, python: _Python, message: Message) -> None:
        python.resignation = message.get("resigns", python.resignation)
        if message.get("culprit"):
            self._culprits[message["culprit"]] = message.get("resigns") or message["too_late"]

    def _dismiss_standby(self) -> None:
        if self.standby is not None:
            self.standby.kill()
            self.standby.close()
        self.standby = None

    def close(self) -> None:
        self.forget_rank()
        self._dismiss_standby()


def _flaw(had: _Plan, needed: _Plan) -> str | None:
    if (had.python, had.program, had.cwd) != (needed.python, needed.program, needed.cwd):
        return "its standby was started for another program"
    changed = warm_start.changes(had.env, needed.env)
    names = sorted(
        name for name in changed if name not in (*_OF_PLACE, *_OF_RESTART) and not name.startswith("UPHILL_")
    )
    return f"its standby was started with another {some(names)}" if names else None


class Standbys:
    """They outlast the generations of one attempt."""

    def __init__(self, children: Children, are_wanted: bool) -> None:
        self._children, self.are_wanted = children, are_wanted
        self._seats: dict[int, _Seat] = {}  # by the place among a node's processes
        self._look_at = 0.0  # for the plans, as a spare
        self._has_plans = False  # as a spare
        self._has_declined = False  # and has not told the spares yet
        self._warm_by = time.monotonic() + _WARMING_S

    def _seat(self, place: int) -> _Seat:
        return self._seats.setdefault(place, _Seat(self._children))

    def start(self, place: int, spec: ProcessSpec, log: str) -> int:
        """Returns the pid. The log says whether it was a standby."""
        if self.are_wanted and spec.role != LAUNCHER:
            plan = _plan_of(spec)
            if isinstance(plan, _Plan):
                return self._seat(place).start(spec.name, plan, log)
            self.decline(log, plan)
        return self._children.execute(spec, log)

    def decline(self, log: str, reason: str) -> None:
        if self.are_wanted:
            note(log, f"Cold start, and no standby is kept: {reason}.")
            self._has_declined = True

    def replace(self, pid: int) -> int | None:
        """The process that takes the place of this ended one, if that was a standby of no use."""
        seat = next((seat for seat in self._seats.values() if seat.rank is not None and seat.rank.pid == pid), None)
        return None if seat is None else seat.replace_rank()

    def forget_ranks(self) -> None:
        for seat in self._seats.values():
            seat.forget_rank()

    def pids(self) -> set[int]:
        standbys = (seat.standby for seat in self._seats.values() if seat.standby is not None)
        return {process.pid for standby in standbys for process in standby.family()}

    def sources(self) -> list[int]:
        return [source for seat in self._seats.values() for source in seat.sources()]

    def pause_s(self, now: float, is_spare: bool) -> float:
        look_at = self._look_at if is_spare and self.are_wanted else math.inf
        return min([look_at, *(seat.due_at for seat in self._seats.values())]) - now

    def advance(self, now: float, for_spares: GenerationFiles | None) -> None:
        """`for_spares` is where to leave the plans, if that falls to this node."""
        if any([seat.advance(now) for seat in self._seats.values()]):  # noqa: C419  # each must advance
            self._children.start_task_early()
        elif not self._has_declined:
            return
        self._has_declined = False
        if for_spares is not None:
            plans = {place: seat.usable(seat.rank.plan) for place, seat in self._seats.items() if seat.rank is not None}
            mask = os.umask(0o077)  # variables may hold secrets
            try:
                for_spares.set(_PLANS, [[place, _portable(plan)] for place, plan in plans.items()])
            finally:
                os.umask(mask)

    def follow(self, now: float, shared: GenerationFiles) -> None:
        """On a spare: prepares for the ranks of the node that has left its plans there."""
        if not self.are_wanted or now < self._look_at:
            return
        self._look_at = now + _SPARES_PAUSE_S
        plans = shared.get(_PLANS)
        self._has_plans |= plans is not None
        for place, plan in plans or ():
            self._children.start_reaper()
            self._seat(place).prepare(_for_this_node(plan))
            self._children.start_task_early()

    def are_warm(self, now: float) -> bool:
        """On a spare: nothing is gained by waiting for them any longer."""
        standbys = (seat.standby for seat in self._seats.values() if seat.standby is not None)
        return now >= self._warm_by or (self._has_plans and all(one.has_imported_all for one in standbys))

    def close(self) -> None:
        for seat in self._seats.values():
            seat.close()


def _portable(plan: _Plan) -> Message:
    """None stands for the value that the worker has, which differs from node to node."""
    env = {name: None if os.environ.get(name) == value else value for name, value in plan.env.items()}
    return plan._asdict() | {"env": env}


def _for_this_node(portable: Message) -> _Plan:
    env = {name: os.environ.get(name) if value is None else value for name, value in portable["env"].items()}
    return _Plan(**portable)._replace(env={name: value for name, value in env.items() if value is not None})
