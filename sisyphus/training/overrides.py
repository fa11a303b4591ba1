"""Notices when a restored optimizer or scheduler overrides what the script has set.

A schedule moves the restored values away from those at the start, so they alone say nothing. Each checkpoint
therefore holds the settings with which its training began, and a change of those is what counts.
"""

import numbers
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch

_INITIAL_RATES = (" initial_lr", " base_lrs")
_NO_SETTINGS = ("params", "_last_lr")


class Settings:
    """Values are texts, by names such as "optimizer's lr"."""

    def __init__(self, roles: Mapping[str, Any]) -> None:
        self._roles = roles
        self._own: dict[str, str] | None = None  # as the script has set them
        self._restored: dict[str, tuple[str, str]] = {}  # what a changed one began as, and what it is now
        self._in_effect = self._present()

    def before_load(self) -> None:
        if self._own is None:
            self._own = self._in_effect = self._present()

    def after_load(self, saved: Mapping[str, str], is_foreign: bool) -> None:
        """`is_foreign`: the checkpoint is of another training."""
        own, now = self._own or {}, self._present()
        telling = (*_INITIAL_RATES, " lr") if is_foreign else _INITIAL_RATES  # in one of an earlier release
        began = saved or {name: value for name, value in now.items() if name.endswith(telling)}
        self._restored = {
            name: (began[name], now[name])
            for name, value in own.items()
            if name in began and name in now and value not in (began[name], now[name])
        }

    def complaint(self) -> str | None:
        """Once after a load, when a step has followed: the script may have set its values again."""
        if not self._restored:
            return None
        own, now, restored = self._own or {}, self._present(), self._restored
        overridden = {name: began for name, (began, value) in restored.items() if now.get(name) == value}
        self._in_effect, self._restored = own | overridden, {}
        if not overridden:
            return None
        facts = "; ".join(f"{name} is {began}, and not {own[name]}" for name, began in overridden.items())
        return (
            f"The checkpoint overrides what the script has set: {facts}. To use the new values, set them after load(), "
            'or start a training from the weights alone, with init_from and init_roles=["model"].'
        )

    @property
    def in_effect(self) -> dict[str, str]:
        return self._in_effect

    def _present(self) -> dict[str, str]:
        found: dict[str, list[str]] = {}  # one for each group, or each scheduler in a sequence
        for role_name, role in self._roles.items():
            for name, value in _settings_of(role):
                if name not in _NO_SETTINGS and (text := _text(value)) is not None:
                    found.setdefault(f"{role_name}'s {name}", []).append(text)
        return {name: _joined(texts) for name, texts in found.items()}


def _settings_of(role: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(role, torch.optim.Optimizer):
        for group in role.param_groups:  # under a scheduler, lr is no setting
            yield from (item for item in group.items() if item[0] != "lr" or "initial_lr" not in group)
    elif isinstance(getattr(role, "optimizer", None), torch.optim.Optimizer) and not isinstance(role, torch.nn.Module):
        yield from vars(role).items()
        for part in getattr(role, "_schedulers", ()):
            yield from _settings_of(part)


def _text(value: Any) -> str | None:
    """None for what is not made of numbers."""
    if isinstance(value, Counter):
        value = list(value.elements())
    if isinstance(value, list | tuple):
        texts = [text for text in map(_text, value) if text is not None]
        return _joined(texts) if texts and len(texts) == len(value) else None
    if torch.is_tensor(value) and value.numel() == 1:
        return f"{value.item():.6g}"
    return f"{float(value):.12g}" if isinstance(value, numbers.Real) and not isinstance(value, bool) else None


def _joined(texts: list[str]) -> str:
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"
