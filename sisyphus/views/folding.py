"""Folds a graph of any size into few enough boxes to draw and to read."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from sisyphus.views.snapshot import Entry, by_urgency

_UNFOLDED_AT_ONCE = 8


class Group(NamedTuple):
    """The jobs of one class, or of any, within a range of depths."""

    kind: str
    first: int
    last: int

    def __str__(self) -> str:
        return f"{self.kind}.{self.first}.{self.last}"

    @classmethod
    def parse(cls, text: str) -> "Group":
        """One that holds nothing, if the text names none."""
        kind, *depths = text.split(".")
        is_valid = len(depths) == 2 and all(depth.isdecimal() and len(depth) < 10 for depth in depths)
        return cls(kind, int(depths[0]), int(depths[1])) if is_valid else cls("", 1, 0)

    def holds(self, entry: Entry) -> bool:
        return self.kind in ("", entry.kind) and self.first <= entry.depth <= self.last


class Box(NamedTuple):
    entries: list[Entry]
    group: Group | None = None
    is_rest: bool = False  # of a group that was unfolded

    @property
    def kinds(self) -> set[str]:
        return {entry.kind for entry in self.entries}


def fold(
    entries: list[Entry],
    most: int,
    apart: Collection[Entry] = (),
    unfolded: Group | None = None,
    gradually: bool = True,
) -> list[Box]:
    """Into `most` boxes at most. The jobs in `apart`, and the unfolded group's most urgent, get further ones."""
    boxes = [Box([entry]) for entry in entries if entry in apart]
    groupings = _ever_coarser([entry for entry in entries if entry not in apart], gradually)
    for group, members in next(groups for groups in groupings if len(groups) <= most).items():
        if group == unfolded:
            ranked = by_urgency(members)
            boxes += [Box([entry]) for entry in ranked[:_UNFOLDED_AT_ONCE]]
            boxes += [Box(rest, group, is_rest=True)] if (rest := ranked[_UNFOLDED_AT_ONCE:]) else []
        else:
            boxes.append(Box(members, group))
    return boxes


def _ever_coarser(entries: list[Entry], gradually: bool) -> Iterator[dict[Group, list[Entry]]]:
    """By class and depth; by class over more depths, or at once over all; and, for very many classes, by depth."""
    deepest = max((entry.depth for entry in entries), default=0)
    spans = [2**power for power in range(deepest.bit_length() + 1)]
    for by_class in (True, False):
        for span in spans if gradually else (1, spans[-1]):
            groups = defaultdict(list)
            for entry in entries:
                groups[entry.kind if by_class else "", entry.depth // span * span].append(entry)
            yield {Group(kind, first, first + span - 1): members for (kind, first), members in groups.items()}


def edges_between(boxes: list[Box], most: int | None = None) -> tuple[list[tuple[int, int]], int]:
    """The arrows by the boxes' places in the list, and how many were left out: of too many, the longest."""
    place = {entry: index for index, box in enumerate(boxes) for entry in box.entries}
    lengths: dict[tuple[int, int], int] = {}
    for entry, head in place.items():
        for source in entry.inputs:
            if (tail := place.get(source, head)) != head:
                length = entry.depth - source.depth
                lengths[tail, head] = min(length, lengths.get((tail, head), length))
    kept = sorted(lengths, key=lambda edge: (lengths[edge], edge))[:most]
    return sorted(kept), len(lengths) - len(kept)
