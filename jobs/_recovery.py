"""What a training does about failures."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from sisyphus._errors import BadValue
from sisyphus.jobs._arguments import plain_number
from sisyphus.store._records import RecoveryRules

_MODES = ("auto", "fault", "resume", "disabled")


@dataclasses.dataclass(frozen=True)
class Recovery:
    """docs/recovery.md has the details. Times are in seconds."""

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
