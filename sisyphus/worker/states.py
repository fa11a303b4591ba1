"""What a supervisor does next, as a pure function of its state and an event. `supervisor.py` is the loop around it.

    Delaying -> AwaitingRoster -> Preparing -> Running -> Stopping or Killing -> AwaitingRoster
                AwaitingRoster <-> Spare
    master:     AwaitingRoster -> Concluding -> Done, or Pausing and then AwaitingRoster

An event is repeated for as long as it holds. So a state ignores what it cannot deal with yet, and remembers nothing.
"""

import enum
from dataclasses import dataclass

from sisyphus.attempts.policy import STOPPED_BY_USER
from sisyphus.rendezvous.gang import Generation
from sisyphus.store.records import Cause, Outcome

_CONCLUSION_RETRIES = 24  # a heartbeat's interval apart, so for four of its timeouts
_BY_USER = Outcome(Cause.INTERRUPTED, STOPPED_BY_USER)


@dataclass(frozen=True)
class State:
    generation: int = -1  # the latest in whose roster this node has found itself


class Delaying(State):
    """Waits out the pause that the user asked for after the attempt before."""


class AwaitingRoster(State):
    """Nothing runs on this node."""


class Spare(State):
    """A generation is running without this node."""


class Preparing(State):
    """Clears the host of what a dead node may have left there."""


class Running(State):
    """Until the generation ends on all nodes, even if the task has returned here."""


class Stopping(State):
    """The processes have their grace period."""


class Killing(State):
    """They have none."""


@dataclass(frozen=True)
class Concluding(State):
    """The master decides between a restart and the verdict."""

    retries_left: int = _CONCLUSION_RETRIES


@dataclass(frozen=True)
class AwaitingDisk(State):
    """A disk that is full, or a file server that is away, for a moment must not cost a finished task."""

    retries_left: int = 0


class Pausing(State):
    """The master holds a restart back for the pause that the user asked for."""


class Aborting(State):
    """The supervisor itself has failed. Its processes have their grace period, and the gang hears nothing more."""


class Leaving(State):
    """Kills its processes, and the gang hears nothing more."""


@dataclass(frozen=True)
class Done(State):
    outcome: Outcome | None = None  # of the attempt, if it fell to this node to say so


@dataclass(frozen=True)
class _WithOutcome:
    outcome: Outcome


class Seen(enum.Enum):
    """The events that carry nothing."""

    SUPERSEDED = "the attempt has its verdict, or the gang takes this node for dead"
    DROPPED = "the gang goes on without this node"
    SPARE = "a generation is running without this node"
    NOT_SPARE = "none is"
    WARNING = "the time limit is near"
    USER_WARNING = "the user wants the task to save and stop"
    USER_STOP = "the user wants it stopped"
    USER_KILL = "the user wants it killed"
    NO_RESTART = "no further generation can start"
    ALL_STOPPED = "this node is the master, and no process is left on any node"
    PROCESSES_GONE = "none is left of those that were to end here"
    TIMER = "the latest timer has run out"
    CRASH = "the supervisor has raised an exception"


class Signalled(_WithOutcome):
    """The supervisor has received a signal to stop."""


@dataclass(frozen=True)
class InRoster:
    generation: Generation


class TaskEnded(_WithOutcome):
    """This node has its result."""


class GenerationEnded(_WithOutcome):
    """On all nodes, for the first reason that any has reported."""


@dataclass(frozen=True)
class Concluded:
    outcome: Outcome | None  # None if a restart is to follow


@dataclass(frozen=True)
class WriteFailed:
    error: OSError


class Do(enum.Enum):
    """The actions that carry nothing."""

    MEASURE_USAGE = "from now on"
    CLEAR_HOST = "kill what a dead node may have left here"
    START_TASK = "unless a last look shows that the attempt is superseded"
    WARN = "ask the task to save and stop"
    KILL = "all of this node's processes"
    CLOSE_TASK = "take its last words"
    CONFIRM_STOP = "tell the gang that no process is left here"
    CONCLUDE = "record a restart, or give the verdict"
    TIME_PAUSE = "start the timer for the pause before a restart"
    TIME_RETRY = "start the timer for the next try at writing"
    ALLOW_RESTART = "let the gang form its next generation"
    LEAVE = "tell the gang that this node is gone"


class Report(_WithOutcome):
    """This node's result, to the gang."""


class GiveUp(_WithOutcome):
    """End the generation, and rule out any other."""


class StopTask(_WithOutcome):
    """With the grace period that suits this end of the generation."""


@dataclass(frozen=True)
class Raise:
    error: OSError


Event = Seen | Signalled | InRoster | TaskEnded | GenerationEnded | Concluded | WriteFailed
Action = Do | Report | GiveUp | StopTask | Raise


def step(state: State, event: Event) -> tuple[State, list[Action]]:
    """The first row that fits applies."""
    number = state.generation
    match state, event:
        case Done(), _:
            return state, []

        # Fencing: what may already have a successor gets no time to write more.
        case Preparing() | Running() | Stopping() | Killing() | Aborting(), Seen.SUPERSEDED:
            return Leaving(number), [Do.KILL]
        case Running(), Seen.CRASH:
            return Aborting(number), [StopTask(Outcome(Cause.INTERRUPTED))]
        case (Preparing(), Seen.CRASH) | (Aborting(), Seen.USER_KILL):
            return Leaving(number), [Do.KILL]
        case Aborting() | Leaving(), Seen.PROCESSES_GONE:
            return Done(number), [Do.CLOSE_TASK]
        case Leaving(), Seen.SUPERSEDED:
            return state, []
        case _, Seen.SUPERSEDED | Seen.CRASH:
            return Done(number), []

        # Requests to stop. One that comes while the processes are ending is passed on once they have.
        case Spare(), Signalled() | Seen.USER_STOP | Seen.USER_KILL:
            return Done(number), [Do.LEAVE]  # its host may be going down, and the others need not
        case Running(), Seen.USER_KILL:
            return Killing(number), [GiveUp(_BY_USER), Do.KILL]
        case Stopping(), Seen.USER_KILL:
            return Killing(number), [Do.KILL]
        case AwaitingDisk(), Signalled():
            return Concluding(number, retries_left=0), []
        case Delaying() | AwaitingRoster() | Preparing() | Running() | Concluding() | Pausing(), Signalled(outcome):
            return state, [GiveUp(outcome)]
        case (
            Delaying() | AwaitingRoster() | Preparing() | Running() | Concluding() | Pausing(),
            Seen.USER_STOP | Seen.USER_KILL,
        ):
            return state, [GiveUp(_BY_USER)]
        case Delaying() | Pausing(), Seen.USER_WARNING:
            return state, [GiveUp(_BY_USER)]  # nothing is running that could save
        case Running(), Seen.WARNING | Seen.USER_WARNING:
            return state, [Do.WARN]

        # Between generations
        case Delaying() | AwaitingRoster(), Seen.SPARE:
            return Spare(number), [Do.MEASURE_USAGE]
        case (Spare(), Seen.NOT_SPARE) | (Delaying(), Seen.TIMER) | (Delaying() | Pausing(), Seen.NO_RESTART):
            return AwaitingRoster(number), []
        case AwaitingRoster() | Spare(), Seen.DROPPED:
            return Done(number), [Do.LEAVE]
        case Delaying() | Concluding() | AwaitingDisk() | Pausing(), Seen.DROPPED:
            return AwaitingRoster(number), []  # the gang may still be waiting for its stop

        # One generation
        case AwaitingRoster(), InRoster(generation) if generation.number > number:
            if generation.end is not None:
                return Killing(generation.number), [Do.MEASURE_USAGE, Do.KILL]
            return Preparing(generation.number), [Do.MEASURE_USAGE, Do.CLEAR_HOST]
        case Preparing(), GenerationEnded():
            return Killing(number), [Do.KILL]
        case Preparing(), Seen.PROCESSES_GONE:
            return Running(number), [Do.START_TASK]
        case Running(), TaskEnded(outcome):
            return state, [Report(outcome)]
        case Running(), GenerationEnded(outcome):
            return Stopping(number), [StopTask(outcome)]
        case Stopping() | Killing(), Seen.PROCESSES_GONE:
            return AwaitingRoster(number), [Do.CLOSE_TASK, Do.CONFIRM_STOP]

        # The master, once the generation is over on all nodes
        case AwaitingRoster(), Seen.ALL_STOPPED:
            return Concluding(number), []
        case Concluding(), Seen.ALL_STOPPED:
            return state, [Do.CONCLUDE]
        case Concluding(), Concluded(None):
            return Pausing(number), [Do.TIME_PAUSE]
        case Concluding(), Concluded(verdict):
            return Done(number, verdict), []
        case Concluding(retries_left=0), WriteFailed(error):
            return Done(number), [Raise(error)]
        case Concluding(retries_left=left), WriteFailed():
            return AwaitingDisk(number, left - 1), [Do.TIME_RETRY]
        case AwaitingDisk(retries_left=left), Seen.TIMER:
            return Concluding(number, left), []
        case Pausing(), Seen.TIMER:
            return AwaitingRoster(number), [Do.ALLOW_RESTART]
    return state, []
