"""Which tasks go to a pool or a bundle: only those that lose nothing by it."""

import contextlib
import dataclasses
import functools
import hashlib
import math
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from sisyphus import global_settings as gs
from sisyphus.backend import DeferSubmission, Placement, Refused, Request, Resources
from sisyphus.base import notices
from sisyphus.base.errors import BadValue, why_unwritable
from sisyphus.base.invocation import PACKAGE_FOLDER
from sisyphus.base.process import umask
from sisyphus.engines.batch import requests
from sisyphus.engines.batch.backend import BatchBackend
from sisyphus.engines.batch.scheduler import submit_environment
from sisyphus.engines.pool.packing import START_UP_S, Rules
from sisyphus.engines.pool.pool import Pool

KEY = "pool"  # of the requirements. A recipe may say False; a placement says where the task goes

_AMOUNTS = ("cpu", "mem", "gpu", "time")
# These differ from one login to the next, and say nothing about how a task should run.
_OF_THE_SESSION = re.compile(
    r"_|PWD|OLDPWD|SHLVL|TERM.*|COLORTERM|COLUMNS|LINES|LS_COLORS|PS1|DISPLAY|WINDOW(ID)?|STY|TMUX.*|SSH_.*|GPG_TTY"
    r"|XDG_SESSION_.*|XAUTHORITY|DBUS_.*|KRB5CCNAME|VSCODE_.*|INVOCATION_ID|JOURNAL_STREAM"
)


class PlacedPool(NamedTuple):
    """A pool, or the bundles of one kind of task, as the scheduler is asked for it."""

    resources: Resources
    cluster: str | None
    rules: Rules
    options: list[str]

    def summary(self) -> dict[str, Any]:
        """For the records of its tasks, and for `sis plan`."""
        rules = self.rules
        most = {} if rules.in_turn else {"max_allocations": rules.max_allocations}
        return rules.size.as_rqmt() | most | {"idle": rules.idle_s}

    def id(self) -> str:
        """An allocation hands its workers the code and variables of the manager that asked for it, so those count."""
        env = submit_environment(os.environ)
        variables = sorted(item for item in env.items() if not _OF_THE_SESSION.fullmatch(item[0]))
        shape = self.rules.size, self.rules.in_turn  # another max_allocations or idle must reach the tasks that wait
        facts = self.options, self.cluster, shape, gs.BASE_DIR, gs.SIS_COMMAND, PACKAGE_FOLDER, _umask(), variables
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:12]


_umask = functools.cache(umask)


class Choice:
    def __init__(self, batch: BatchBackend, pools: Sequence[Pool], folder: str) -> None:
        self.declared = pools
        self._batch = batch
        self._folder = folder
        self._placed: dict[Pool, PlacedPool] = {}
        self._found: dict[str, PlacedPool | None] = {}  # by the resources of a task

    def place(self, request: Request, alone: Placement) -> tuple[Placement, PlacedPool | None]:
        """`alone` is what it would get as a job of its own."""
        if not _may_share(request, alone) or not self._can_write:
            return alone, None
        with contextlib.suppress(DeferSubmission):  # the scheduler does not say how it is set up
            for placement in (*filter(None, (self._within(one, request, alone) for one in self.declared)), alone):
                if pool := self._find(placement.resources, placement.cluster):
                    size = int(pool.rules.usable.seconds // self._batch.granted(alone.resources).seconds)
                    resources = placement.resources | {KEY: pool.summary()}
                    # The manager then hands over a bundle's members together, so that none is asked for half full.
                    together = size if pool.rules.in_turn else 1
                    return dataclasses.replace(placement, resources=resources, bundle_size=together), pool
        return alone, None

    def pool_of(self, resources: Resources, cluster: str | None) -> PlacedPool | None:
        """As `place` has chosen. It looks again, since a site's `submit_call` may have changed the request."""
        if not isinstance(summary := resources.get(KEY), dict):
            return None
        pool = self._find(Resources({key: resources[key] for key in resources if key != KEY}), cluster)
        return pool if pool is not None and pool.rules.size.as_rqmt().items() <= summary.items() else None

    def placed(self, pool: Pool) -> PlacedPool:
        if pool not in self._placed:
            self._placed[pool] = self._place_pool(pool)
        return self._placed[pool]

    def _place_pool(self, pool: Pool) -> PlacedPool:
        batch, own = self._batch, {key: getattr(pool, key) for key in _AMOUNTS}
        own |= {"partition": pool.partition} if pool.partition else {}
        defaults = {key: value for key, value in batch.engine.default_rqmt.items() if key != KEY}
        wanted = Resources(defaults | own | {"requeue": False})
        try:
            placement = batch.place(Request(wanted, asked=wanted, job="the pool", task_name="pool"))
        except Refused as refusal:
            raise BadValue(f"its engine's {pool} cannot be had: {refusal}") from None
        resources = placement.resources
        for key, value in own.items():
            found = resources.get(key, 0)
            if found != value if key == "partition" else found < value:
                raise BadValue(
                    f"its engine's pool has {key}={value}, but the options in default_rqmt or its partition make "
                    f"that {found}. Remove the option there, or change the Pool."
                )
        rules = Rules(batch.granted(resources), pool.max_allocations, pool.idle)
        return PlacedPool(resources, placement.cluster, rules, self._options(resources))

    def _within(self, pool: Pool, request: Request, alone: Placement) -> Placement | None:
        """A task that names no partition goes to the pool's, if it fits there too."""
        placed = self.placed(pool)
        partition = placed.resources.get("partition")
        if not self._has_room(placed, alone.resources):
            return None
        placement = alone
        if partition and partition != alone.resources.get("partition") and not request.resources.get("partition"):
            moved = dataclasses.replace(request, resources=request.resources | {"partition": partition})
            with contextlib.suppress(Refused), notices.silenced():
                placement = self._batch.place(moved)
        return placement if self._takes(placed, placement.resources, placement.cluster) else None

    def _find(self, resources: Resources, cluster: str | None) -> PlacedPool | None:
        key = repr((resources, cluster))
        if key not in self._found:
            pools = (one for one in map(self.placed, self.declared) if self._takes(one, resources, cluster))
            self._found[key] = next(pools, None) or self._bundle(resources, cluster)
        return self._found[key]

    def _has_room(self, pool: PlacedPool, resources: Resources) -> bool:
        """A task without GPUs must not make us ask for some."""
        size = self._batch.granted(resources)
        return pool.rules.usable.holds(size) and bool(size.gpu) == bool(pool.rules.size.gpu)

    def _takes(self, pool: PlacedPool, resources: Resources, cluster: str | None) -> bool:
        """Whether the task, were it of the pool's size, would ask the scheduler for just the same."""
        if cluster != pool.cluster or not self._has_room(pool, resources):
            return False
        enlarged = resources | {key: pool.resources[key] for key in (*_AMOUNTS, "requeue") if key in pool.resources}
        return self._options(enlarged) == pool.options

    def _bundle(self, resources: Resources, cluster: str | None) -> PlacedPool | None:
        count = self._batch.bundle_size(resources, cluster)
        if count == 1:
            return None
        resources, size = resources | {"requeue": False}, self._batch.granted(resources)
        rules = Rules(size.lasting(count * size.seconds + START_UP_S), math.inf, idle_s=0, in_turn=True)
        return PlacedPool(resources, cluster, rules, self._options(resources))

    def _options(self, resources: Resources) -> list[str]:
        return list(map(str, self._batch.engine.options(requests.for_options(resources))))

    @functools.cached_property
    def _can_write(self) -> bool:
        if why := why_unwritable(self._folder):
            notices.warn("pools", f"Each task is a job of its own, and none is pooled or bundled: {why}", where="")
        return not why


def _may_share(request: Request, alone: Placement) -> bool:
    """Not if it needs a job of its own, to be warned, queued again, or given steps or further nodes."""
    resources = alone.resources
    comes_back = request.warning_s is not None or resources.chain > 1 or resources.get("requeue")
    has_nodes = (alone.nodes or resources.nodes) + resources.spare_nodes > 1 or resources.multi_node_slots > 1
    has_steps = request.images or resources.get("gpu_bind") or "srun" in request.needs
    is_timed = resources.get("begin") or resources.get("deadline")
    needs_session = any(map(_OF_THE_SESSION.fullmatch, request.passed_variables))  # a pool has the others as they are
    is_apart = comes_back or has_nodes or resources.is_elastic or has_steps or is_timed or resources.avoid
    return not (is_apart or needs_session) and resources.get(KEY, True) is True and "time" in resources
