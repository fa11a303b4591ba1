"""Folds a graph of any size into few enough boxes to draw and to read."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from sisyphus.ui.web.snapshot import Node, by_urgency

_NEVER_FOLDED = 40
_MOST_BOXES = 120
_MOST_EDGES = 300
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

    def holds(self, node: Node) -> bool:
        return self.kind in ("", node.kind) and self.first <= node.depth <= self.last


class Box(NamedTuple):
    nodes: list[Node]
    group: Group | None = None
    is_rest: bool = False  # of a group that was unfolded


def fold(nodes: list[Node], apart: Collection[Node], unfolded: Group | None) -> list[Box]:
    """The jobs in `apart` get boxes of their own, and so do the most urgent ones of the unfolded group."""
    if len(nodes) <= _NEVER_FOLDED:
        return [Box([node]) for node in nodes]
    boxes = [Box([node]) for node in nodes if node in apart]
    groupings = _ever_coarser([node for node in nodes if node not in apart])
    for group, members in next(groups for groups in groupings if len(groups) <= _MOST_BOXES).items():
        if group == unfolded:
            ranked = by_urgency(members)
            boxes += [Box([node]) for node in ranked[:_UNFOLDED_AT_ONCE]]
            boxes += [Box(rest, group, is_rest=True)] if (rest := ranked[_UNFOLDED_AT_ONCE:]) else []
        else:
            boxes.append(Box(members, group))
    return boxes


def _ever_coarser(nodes: list[Node]) -> Iterator[dict[Group, list[Node]]]:
    """By class and depth; by class over ever more depths; and, for very many classes, by depth alone."""
    deepest = max((node.depth for node in nodes), default=0)
    for by_class in (True, False):
        for span in (2**power for power in range(deepest.bit_length() + 1)):
            groups = defaultdict(list)
            for node in nodes:
                groups[node.kind if by_class else "", node.depth // span * span].append(node)
            yield {Group(kind, first, first + span - 1): members for (kind, first), members in groups.items()}


def edges_between(boxes: list[Box]) -> tuple[list[tuple[int, int]], int]:
    """The arrows by the boxes' places in the list, and how many were left out: of too many, the longest."""
    place = {node: index for index, box in enumerate(boxes) for node in box.nodes}
    lengths: dict[tuple[int, int], int] = {}
    for node, head in place.items():
        for source in node.inputs:
            if (tail := place.get(source, head)) != head:
                length = node.depth - source.depth
                lengths[tail, head] = min(length, lengths.get((tail, head), length))
    kept = sorted(lengths, key=lambda edge: (lengths[edge], edge))[:_MOST_EDGES]
    return sorted(kept), len(lengths) - len(kept)
