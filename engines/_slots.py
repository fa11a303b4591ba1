"""Counts what one machine has, and what its tasks have taken."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from sisyphus import _units

Demand = tuple[tuple[str, float], ...]

_TOLERANCE = 1e-9  # sums of fractions such as 0.1


class Slots:
    def __init__(self, limits: Mapping[str, float], gpu_ids: Iterable[str]) -> None:
        self.limits = dict(limits)
        self._used = dict.fromkeys(limits, 0.0)
        self._gpu_ids = list(gpu_ids)
        self._gpus_taken: Counter[str] = Counter()

    def demand(self, rqmt: Mapping[str, Any], nodes: int, spares: int = 0) -> Demand:
        """What all nodes of a task take together. A spare works only in another's place, but with GPUs of its own."""
        return tuple((key, _units.amount(rqmt, key) * (nodes + spares * (key == "gpu"))) for key in self.limits)

    def exceeded_by(self, demand: Demand) -> list[str]:
        return [key for key, amount in demand if amount > self.limits[key] + _TOLERANCE]

    def has_room_for(self, demand: Demand) -> bool:
        return all(not amount or self._used[key] + amount <= self.limits[key] + _TOLERANCE for key, amount in demand)

    def free_gpus(self) -> list[str]:
        return list((Counter(self._gpu_ids) - self._gpus_taken).elements())

    def take(self, demand: Demand, gpus: Iterable[str]) -> None:
        for key, amount in demand:
            self._used[key] += amount
        self._gpus_taken.update(gpus)

    def give_back(self, demand: Demand, gpus: Iterable[str]) -> None:
        for key, amount in demand:
            self._used[key] -= amount
        self._gpus_taken -= Counter(gpus)
