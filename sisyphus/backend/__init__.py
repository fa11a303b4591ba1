"""The interface between Uphill and a scheduler. docs/engines/own-engine.md shows how to write a backend."""

from sisyphus.backend.interface import Backend, Ending, NodeEnvironment, Watcher
from sisyphus.backend.values import (
    Allocation,
    Answer,
    DeferSubmission,
    Finding,
    Handle,
    Placement,
    Preview,
    QueueState,
    Refused,
    Request,
    Resources,
    Submission,
)

__all__ = [
    "Allocation",
    "Answer",
    "Backend",
    "DeferSubmission",
    "Ending",
    "Finding",
    "Handle",
    "NodeEnvironment",
    "Placement",
    "Preview",
    "QueueState",
    "Refused",
    "Request",
    "Resources",
    "Submission",
    "Watcher",
]
