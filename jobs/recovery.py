"""What a training does about failures, and how a script that knows nothing of us names its checkpoints."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from sisyphus.base.errors import BadValue
from sisyphus.checkpoints import finding
from sisyphus.jobs.script_arguments import plain_number
from sisyphus.store.records import CheckpointLayout, RecoveryRules


class CheckpointPattern:
    """Files or folders below `out_dir`, such as "checkpoint-{step}" or "epoch=*-step={step}.ckpt".

    `complete` names what a folder holds once it is whole; a name with `{rank}` must be there for every rank.
    """

    __module__ = "sisyphus.jobs"

    def __init__(self, pattern: str, complete: str | Sequence[str] = ()) -> None:
        wanted = complete if isinstance(complete, list | tuple) else [complete]
        self.pattern = _checked("pattern", pattern, "step", "checkpoint-{step}")
        self.complete = tuple(_checked("complete", name, "rank", "rng_state_{rank}.pth") for name in wanted)
        if finding.fields(self.pattern) != ["step"]:
            raise BadValue(
                f"CheckpointPattern got pattern={pattern!r}, which must hold {{step}} exactly once to tell the newest. "
                'Write it as in "checkpoint-{step}", with * for any other part that varies.'
            )

    def _layout(self, world_size: int) -> CheckpointLayout:
        return CheckpointLayout(self.pattern, self.complete, world_size)

    def __repr__(self) -> str:
        return f"CheckpointPattern({self.pattern!r}, complete={self.complete!r})"


def _checked(argument: str, text: Any, field: str, example: str) -> str:
    def refusal(cause: str) -> BadValue:
        return BadValue(f'CheckpointPattern got {argument}={text!r}, which {cause}. Write it as in "{example}".')

    if not isinstance(text, str):
        raise refusal("is not a string")
    parts = [part for part in text.split("/") if part not in ("", ".")]
    if not parts:
        raise refusal("names nothing")
    if text.startswith("/") or ".." in parts:
        raise refusal(f"must be a relative path inside {'out_dir' if field == 'step' else 'the checkpoint'}")
    try:
        others = [name for name in finding.fields(text) if name != field]
        if not others:
            text.format(**{field: 0})
    except (ValueError, LookupError) as error:
        raise refusal(f"has unusable braces ({error})") from None
    if others:
        raise refusal(f"holds {{{others[0]}}}, but only {{{field}}} is known; * stands for any other part that varies")
    return "/".join(parts)


_MODES = ("auto", "fault", "resume", "disabled")


@dataclasses.dataclass(frozen=True)
class Recovery:
    """docs/reference/recovery.md has the details. Times are in seconds."""

    __module__ = "sisyphus.jobs"

    mode: str = "auto"
    retries: int = 3
    after: float = 10
    hang_timeout: float | None = None
    _: dataclasses.KW_ONLY
    startup_timeout: float | None = None
    warning: float = 60
    grace: float = 60
    node_faults: Sequence[str] = ()
    avoid_for: float = 3600

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, plain_number(getattr(self, field.name)))
        if self.mode not in _MODES:
            raise BadValue(f"Recovery has no mode {self.mode!r}. Choose from: {', '.join(_MODES)}.")
        if type(self.retries) is not int or self.retries < 0:
            raise BadValue(f"Recovery got retries={self.retries!r}. Give a whole number from 0 up.")
        for name in ("after", "warning", "grace", "avoid_for"):
            if not _is_duration(getattr(self, name)):
                raise BadValue(f"Recovery got {name}={getattr(self, name)!r}. Give a number of seconds from 0 up.")
        for name in ("hang_timeout", "startup_timeout"):
            if (value := getattr(self, name)) is not None and not (_is_duration(value) and value > 0):
                raise BadValue(f"Recovery got {name}={value!r}. Give a number of seconds above 0, or None.")
        if self.startup_timeout is not None and self.hang_timeout is None:
            raise BadValue("Recovery got startup_timeout, which only the watchdog uses. Set hang_timeout too.")
        rules = self.node_faults if isinstance(self.node_faults, list | tuple) else [self.node_faults]
        object.__setattr__(self, "node_faults", tuple(map(_checked_rule, rules)))

    def _rules(self) -> RecoveryRules:
        rules = RecoveryRules(**{name: getattr(self, name) for name in RecoveryRules._fields})
        if self.mode == "disabled":  # it saves nothing, so a warning could only cut it short
            return rules._replace(retries=0, warning=0)
        return rules._replace(retries=0) if self.mode == "resume" else rules


def _is_duration(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < float("inf")


def _checked_rule(rule: Any) -> str:
    try:
        if isinstance(rule, str) and not re.search(rule, ""):
            return rule
        cause = "matches everything" if isinstance(rule, str) else "is not a string"
    except re.error as error:
        cause = f"is not a regular expression ({error})"
    raise BadValue(f'Recovery got {rule!r} in node_faults, which {cause}. Write it as in "CUDA error|No space left".')
