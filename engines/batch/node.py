"""What a worker learns from any batch scheduler."""

import os
from collections.abc import Mapping

from sisyphus.backend import NodeEnvironment, Resources
from sisyphus.base import visible_gpus
from sisyphus.engines.batch.backend import BatchBackend
from sisyphus.engines.batch.queue import QueueEntry
from sisyphus.engines.batch.scheduler import EARLIER_VARIABLE, PARTITION_VARIABLE, Start


class BatchNode(NodeEnvironment):
    def __init__(self, backend: BatchBackend) -> None:
        self._backend, self._cluster = backend, backend.home

    def variables(self, resources: Resources) -> Mapping[str, str]:
        may_have_gpus = visible_gpus.share(os.environ) or resources.gpu
        gpus = {} if may_have_gpus else {visible_gpus.CUDA: ""}  # left unset, it would see them all
        names = (PARTITION_VARIABLE, self._backend.scheduler.partition_variable)
        return gpus | self._backend.variables_in(next(filter(None, map(os.environ.get, names)), ""))

    def succeeds(self, allocation: str) -> bool:
        scheduler = self._backend.scheduler
        now, before = self._backend.own_start(), scheduler.start_of(allocation)
        if now is None or before is None:
            return False
        earlier_in_chain = self._backend.inherited.get(EARLIER_VARIABLE, "").split(":")
        was_awaited = before.element.partition(scheduler.index_separator)[0] in earlier_in_chain
        return was_awaited or (now.element == before.element and now.number > before.number)

    def _chained_to(self, start: Start) -> list[QueueEntry]:
        listing = self._cluster.queue.renewed()
        return [] if listing is None else listing.chained_to(start.element)

    def _ends_by_itself(self, start: Start, workers: int) -> bool:
        return workers == 1 and self._backend.own_start() == start
