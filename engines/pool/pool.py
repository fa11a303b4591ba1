"""A pool as `settings.py` declares it."""

import dataclasses
import numbers
from collections.abc import Sequence

from sisyphus.base import units
from sisyphus.base.errors import BadValue
from sisyphus.engines.pool.packing import START_UP_S


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pool:
    """Allocations on one node each, in which tasks run side by side. The amounts are those of each, as in `rqmt`."""

    __module__ = "sisyphus.engines"

    cpu: int
    mem: float | str
    time: float | str
    gpu: int = 0
    partition: str | None = None
    max_allocations: int = 4  # queued or running
    idle: float = 60  # seconds without work after which one ends

    def __post_init__(self) -> None:
        for field, least in (("cpu", 1), ("gpu", 0), ("max_allocations", 1)):
            value = getattr(self, field)
            if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
                raise BadValue(f"Pool got {field}={value!r}. Give a whole number from {least} up.")
            object.__setattr__(self, field, int(value))
        try:
            amounts = units.normalised({"mem": self.mem, "time": self.time, "idle": self.idle})
            mem, time, idle = (units.amount(amounts, key) for key in ("mem", "time", "idle"))
        except BadValue as error:
            raise BadValue(f"Pool: {error}") from None
        if not mem:
            raise BadValue(f"Pool got mem={self.mem!r}. Give the gigabytes of one allocation.")
        if self.idle is None:
            raise BadValue("Pool got idle=None. Give the seconds without work after which an allocation ends.")
        if time * 3600 <= START_UP_S:
            raise BadValue(f"Pool got time={self.time!r}, but {START_UP_S} s are kept for its start. Give more hours.")
        if self.partition is not None and (not isinstance(self.partition, str) or len(self.partition.split()) != 1):
            raise BadValue(f"Pool got partition={self.partition!r}. Give a name, or leave it out.")
        for field, amount in (("mem", mem), ("time", time), ("idle", idle)):
            object.__setattr__(self, field, amount)


Pools = Pool | Sequence[Pool] | None


def listed(pool: Pools, engine_name: str) -> tuple[Pool, ...]:
    pools = tuple(pool) if isinstance(pool, list | tuple) else () if pool is None else (pool,)
    checked = tuple(one for one in pools if isinstance(one, Pool))
    if len(checked) < len(pools):
        raise BadValue(f"{engine_name} got pool={pool!r}. Give a Pool(cpu=..., mem=..., time=...), or a list of them.")
    return checked
