"""The NOTIFY settings, checked. No message here repeats a value of NOTIFY, since the URLs hold secrets."""

import importlib.util
import math
from typing import NamedTuple

from sisyphus import global_settings as gs
from sisyphus.base.errors import UserError

FAILED, RESTARTED, STUCK, DONE = KINDS = ("failed", "restarted", "stuck", "done")


class Wishes(NamedTuple):
    urls: list[str]
    kinds: list[str]
    delay_s: float
    stuck_after_s: float


def from_settings() -> Wishes:
    urls, kinds = _texts(gs.NOTIFY), _texts(gs.NOTIFY_ON)
    if urls is None:
        raise UserError(
            'NOTIFY is not a list of strings. Give Apprise\'s URLs, as in ["mailtos://user:password@host"].'
        )
    if kinds is None or not set(kinds) <= set(KINDS):
        wrong = "not a list of strings" if kinds is None else "unknown"
        named = [repr(kind) for kind in kinds or () if kind not in KINDS and "://" not in kind]
        subject = f"NOTIFY_ON has {', '.join(named)}, which is" if named else "NOTIFY_ON is"
        raise UserError(f"{subject} {wrong}. Choose among {list(KINDS)}.")
    if urls and importlib.util.find_spec("apprise") is None:
        raise UserError(
            "NOTIFY is set, but Apprise is not installed. Install the extra `notify`, or run: pip install apprise"
        )
    return Wishes(urls, kinds, _seconds("NOTIFY_DELAY"), _seconds("NOTIFY_STUCK_AFTER"))


def _texts(value: object) -> list[str] | None:
    values = [value] if isinstance(value, str) and value else value or []
    if isinstance(values, list | tuple | set | frozenset) and all(isinstance(one, str) for one in values):
        return list(values)
    return None


def _seconds(name: str) -> float:
    value = getattr(gs, name)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise UserError(f"{name} is {value!r}. Give a number of seconds, such as 60.")
    return value
