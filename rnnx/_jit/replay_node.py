"""A replayed call as one node of autograd, which is freed, and is spoilt by a write, as its many nodes would be."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from rnnx._core import Tensor
from rnnx._core.autograd import Backward, Edge, Node
from rnnx.backends.array import Array, Version


class Reach(NamedTuple):
    """What one output's backward pass goes through in a plain call, as sets of bits."""

    nodes: int
    versions: int  # among a `ReplayNode`'s: its outputs', and then its inputs'


def reaches(roots: Sequence[Edge | None], versions: Sequence[Version | None], since: int) -> list[Reach]:
    """`versions` are those that the recorded graph has for the outputs and the inputs."""
    bits: dict[Node, int] = {}
    found = []
    for root in roots:
        waiting, seen = [root], set[Node]()
        while waiting:
            edge = waiting.pop()
            if isinstance(edge, tuple) and edge[0].serial > since and edge[0] not in seen:
                seen.add(edge[0])
                waiting += edge[0].edges
        checked = {version for node in seen for version in node.versions}
        nodes = sum(bits.setdefault(node, 1 << len(bits)) for node in seen)
        found.append(Reach(nodes, sum(1 << index for index, version in enumerate(versions) if version in checked)))
    return found


class ReplayNode(Node):
    __slots__ = ("_counts", "_freed", "_reaches")

    def __init__(
        self, inputs: Sequence[Tensor], outputs: Sequence[Array], backward: Backward, reaches: Sequence[Reach]
    ) -> None:
        super().__init__(inputs, outputs, backward)
        self._reaches, self._freed = reaches, 0
        self._counts = [version.writes for version in self.versions]

    def _reached(self, seeds: Sequence[Any], field: int) -> int:
        sets = [reach[field] for reach, seed in zip(self._reaches, seeds, strict=True) if seed is not None]
        return functools.reduce(operator.or_, sets, 0)

    def is_freed(self, seeds: Sequence[Any]) -> bool:
        return bool(self._freed and self._freed & self._reached(seeds, 0))

    def is_written(self, seeds: Sequence[Any]) -> bool:
        if not super().is_written(seeds):
            return False
        reached, pairs = self._reached(seeds, 1), enumerate(zip(self.versions, self._counts, strict=True))
        return any(version.writes != count and reached >> index & 1 for index, (version, count) in pairs)

    def free(self, seeds: Sequence[Any]) -> None:
        self._freed |= self._reached(seeds, 0)
        if all(reach.nodes & self._freed for reach in self._reaches):
            super().free(seeds)
