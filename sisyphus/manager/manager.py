"""The public face of a manager."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from sisyphus.engine import EngineBase
from sisyphus.graph import SISGraph

if TYPE_CHECKING:
    from sisyphus.ui.terminal.session import Session


class Manager(threading.Thread):
    """Computes a graph's targets. `run()` works in this thread and `start()` in another; both set `exit_status`."""

    __module__ = "sisyphus.manager"

    def __init__(
        self,
        sis_graph: SISGraph,
        job_engine: EngineBase,
        link_outputs: bool = True,
        *,
        clear_errors_once: bool = False,
        clear_interrupted_once: bool = False,
        ignore_once: bool = False,
        start_computations: bool = False,
        interactive: bool = False,
    ) -> None:
        from sisyphus.ui.terminal.session import Options, Session  # this class has always talked to the user

        super().__init__(name="manager")
        self.sis_graph = sis_graph
        self.job_engine = job_engine
        self.exit_status: int | None = None
        options = Options(
            link_outputs, clear_errors_once, clear_interrupted_once, ignore_once, start_computations, interactive
        )
        self._session = Session(sis_graph, job_engine, options)

    def run(self) -> None:
        self.exit_status = self._session.run()

    def stop(self) -> None:
        """Ends the run within a second. Submitted tasks go on."""
        self._session.stop()


def session_of(manager: Manager) -> Session:
    return manager._session
