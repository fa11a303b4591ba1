"""Checks a checkpoint's content before anything of it is loaded. The ranks share the reading, and the result."""

import itertools

from sisyphus.store import _checkpoints, _checksums
from sisyphus.store._checksums import Block
from sisyphus.training import _agreement


def damage(path: str, roles: list[str]) -> str:
    """In these roles or the recover info; nothing if they are sound, or have no checksums. All ranks call it."""
    rank, parts = _agreement.rank(), [*roles, _checkpoints.RECOVER_INFO]
    # In an evaluation, each pipeline stage may ask for roles of its own.
    peers = [one for one, wanted in enumerate(_agreement.gathered((path, parts))) if wanted == (path, parts)]
    blocks = _agreement.by_every_rank(lambda: _checkpoints.blocks_of(path, parts) if rank == peers[0] else [])[peers[0]]
    findings = _agreement.by_every_rank(lambda: _checksums.damage(path, _share(blocks, peers.index(rank), len(peers))))
    return next((findings[one] for one in peers if findings[one]), "")


def _share(blocks: list[Block], index: int, count: int) -> list[Block]:
    """Of each role a stretch. Of a sharded one that is about what this rank loads next, and then finds in the cache."""
    share = []
    for _, group in itertools.groupby(blocks, lambda block: block.file.partition("/")[0]):
        role = list(group)
        share += role[len(role) * index // count : len(role) * (index + 1) // count]
    return share
