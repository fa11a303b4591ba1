"""Tells whether a script has changed its roles since a step, at a price that every step can pay.

It takes samples, so it may miss a change. It never waits for a GPU until two fingerprints are compared.
"""

import itertools
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

_MOST_ITEMS = 16  # of each container
_DEEPEST = 3

Fingerprint = list[Any]


class Fingerprints:
    def __init__(self, roles: Mapping[str, Any]) -> None:
        self._roles = roles
        self._tensors: dict[nn.Module, tuple[list[nn.Parameter], list[torch.Tensor]]] = {}

    def take(self) -> Fingerprint:
        # Not by state_dict(), which may be slow or need all ranks.
        states = (one if isinstance(one, dict | nn.Module) else _attributes(one) for one in self._roles.values())
        return [mark for state in states for mark in self._marks(state, _DEEPEST)]

    def has_changed_since(self, earlier: Fingerprint) -> bool:
        return _texts(self.take()) != _texts(earlier)

    def _marks(self, value: Any, depth: int) -> Iterator[Any]:
        if isinstance(value, nn.Module):
            if value not in self._tensors:
                self._tensors[value] = list(value.parameters()), list(value.buffers())
            parameters, buffers = self._tensors[value]
            # torch's own count of writes in place. It is not public, and blind to those through .data.
            yield sum(getattr(one, "_version", 0) for one in parameters if not one.is_inference())
            for tensors in (parameters, buffers):
                yield from map(_sample, tensors[:: len(tensors) // _MOST_ITEMS + 1])
        elif isinstance(value, torch.Tensor):
            yield _sample(value)
        elif isinstance(value, numbers.Number | str | None):
            yield value
        elif isinstance(value, dict | list | tuple) and depth:
            yield len(value)
            for item in itertools.islice(reversed(value.values() if isinstance(value, dict) else value), _MOST_ITEMS):
                yield from self._marks(item, depth - 1)


def _attributes(role: Any) -> Any:
    if isinstance(role, torch.optim.Optimizer):  # its state changes only along with its parameters
        return [[group.get("lr") for group in role.param_groups]]
    return getattr(role, "__dict__", None)


def _sample(tensor: torch.Tensor) -> torch.Tensor | None:
    local = getattr(tensor, "_local_tensor", tensor)  # of a DTensor
    if type(local) not in (torch.Tensor, nn.Parameter) or local.layout != torch.strided or local.is_meta:
        return None
    if local.is_nested or local.is_quantized or not local.numel() or not local.untyped_storage().size():
        return None
    return local.detach()[(-1,) * local.dim()].clone()


def _texts(fingerprint: Fingerprint) -> list[str]:
    """As texts, so that NaN equals itself."""
    return [repr((mark.dtype, mark.item()) if torch.is_tensor(mark) else mark) for mark in fingerprint]
