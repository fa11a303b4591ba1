"""Checks a checkpoint before it is loaded. The ranks share the reading."""

import itertools

from sisyphus.base.errors import UserError
from sisyphus.checkpoints import finding, wholeness
from sisyphus.checkpoints.wholeness import FileBlock
from sisyphus.training import agreement
from sisyphus.training.progress import RecoverInfo, unusable


def require_roles(path: str, info: RecoverInfo, wanted: list[str]) -> None:
    if missing := [name for name in wanted if name not in info.roles]:
        raise UserError(
            f"The checkpoint {path} has no role {', '.join(missing)}, only {', '.join(info.roles)}. "
            "Use those names, and as many pipeline stages as it was saved with."
        )


def require_sound(path: str, roles: list[str]) -> None:
    """For a checkpoint that was asked for by name. It may be another job's, so it stays where it is."""
    if flaw := damage(path, roles):
        raise unusable(path, flaw)


def damage(path: str, roles: list[str]) -> str:
    """In these roles or the recover info; nothing if they are sound, or have no checksums. All ranks call it."""
    rank, parts = agreement.rank(), [*roles, finding.RECOVER_INFO]
    # In an evaluation, each pipeline stage may ask for roles of its own.
    peers = [one for one, wanted in enumerate(agreement.gathered((path, parts))) if wanted == (path, parts)]
    blocks = agreement.by_every_rank(lambda: finding.blocks_of(path, parts) if rank == peers[0] else [])[peers[0]]
    findings = agreement.by_every_rank(lambda: wholeness.damage(path, _share(blocks, peers.index(rank), len(peers))))
    return next((findings[one] for one in peers if findings[one]), "")


def _share(blocks: list[FileBlock], index: int, count: int) -> list[FileBlock]:
    """Of each role a stretch. Of a sharded one that is about what this rank loads next, and then finds in the cache."""
    share = []
    for _, group in itertools.groupby(blocks, lambda block: block.file.partition("/")[0]):
        role = list(group)
        share += role[len(role) * index // count : len(role) * (index + 1) // count]
    return share
