"""What mpirun calls in place of ssh. It leaves the command for that host's task to pick up."""

import sys

from sisyphus.model import task_context
from sisyphus.store.board import Board


def order_for(host: str) -> str:
    return f"uphill: mpirun's daemon on {host}"


if __name__ == "__main__":
    _context = task_context.current()
    assert _context is not None
    Board(_context.board).set(order_for(sys.argv[1]), " ".join(sys.argv[2:]))
