"""What the public classes of all batch schedulers share."""

import abc
import numbers
import shutil
from collections.abc import Mapping

from sisyphus.backend.values import Rqmt
from sisyphus.base.errors import BadValue
from sisyphus.engine import BackendEngine
from sisyphus.engines.batch.backend import BatchBackend
from sisyphus.engines.batch.scheduler import run
from sisyphus.engines.pool.backend import PoolingBackend
from sisyphus.engines.pool.pool import Pools, listed


class BatchEngine(BackendEngine, abc.ABC):  # its metaclass is part of the id of a job that is given the class
    """What a site's subclass may override. The backend calls it."""

    def __init__(
        self, batch: BatchBackend, pool: Pools, default_rqmt: Rqmt | None, gateway: str | None, timeout_s: float
    ) -> None:
        super().__init__(PoolingBackend(batch, listed(pool, type(self).__name__)), default_rqmt)
        self._batch = batch
        self.gateway = gateway
        self._timeout_s = timeout_s

    @abc.abstractmethod
    def options(self, rqmt: Rqmt) -> list[str]: ...

    def system_call(self, command: list[str], send_to_stdin: str | None = None) -> tuple[list[bytes], list[bytes], int]:
        """Runs one of the scheduler's commands. Returns the lines of stdout and of stderr, and the exit status."""
        needs_no_gateway = self._batch.own_start() is not None and shutil.which(command[0])
        return run(command, send_to_stdin, None if needs_no_gateway else self.gateway, self._timeout_s)

    def queue_state(self) -> Mapping[tuple[str, int], str]:
        """The states of live jobs that only their name and array index identify, such as the original's."""
        return self._batch.home.states_by_name()


def check_positive(engine: BatchEngine, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, numbers.Real) and float(value) > 0):
            raise BadValue(f"{type(engine).__name__} got {name}={value!r}. Give a number above 0.")
