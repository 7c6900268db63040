"""Finds the tight, well separated branches of a tree, at whatever height they are.

The hybrid method of Langfelder, Zhang and Horvath (2008), Bioinformatics 24:719.
"""

from dataclasses import dataclass, field

import numpy as np

# The floor is the height of this quantile of the merges. The ceiling is a share of the way from
# there to the top, and the other two are shares of the way to the ceiling.
FLOOR, CEILING, MOST_SCATTER, LEAST_GAP = 0.05, 0.99, 0.73, 0.2025


@dataclass(frozen=True)
class _Limits:
    size: int
    floor: float
    ceiling: float
    scatter: float
    gap: float


@dataclass(eq=False)
class _Simple:
    """A branch that may become a cluster. Its cells are in the order in which they joined."""

    cells: list[int]
    #: The height at which it became part of a compound branch.
    attached: float | None = None

    @property
    def size(self) -> int:
        return len(self.cells)

    def scatter(self, distances: np.ndarray, min_size: int) -> float:
        """The mean distance within its core, which is the cells that joined first."""
        least = min_size / 2 + 1
        core = self.cells[: int(least + np.sqrt(max(self.size - least, 0)))]
        return distances[np.ix_(core, core)].sum() / max(len(core) * (len(core) - 1), 1)


@dataclass(eq=False)
class _Compound:
    parts: list[_Simple]
    size: int


@dataclass
class _Forest:
    distances: np.ndarray
    limits: _Limits
    #: Cells that are to join a cluster together, and the branches from which they may choose.
    loose: list[tuple[list[int], list[_Simple]]] = field(default_factory=list)

    def merge(
        self, first: _Simple | _Compound, second: _Simple | _Compound, height: float
    ) -> _Simple | _Compound:
        small, large = sorted((first, second), key=lambda branch: branch.size)
        for branch, other in (small, large), (large, small):
            if isinstance(branch, _Simple) and self._absorbed(branch, other, height):
                return other
        parts = []
        for branch in small, large:
            if isinstance(branch, _Simple):
                branch.attached = height
            parts += [branch] if isinstance(branch, _Simple) else branch.parts
        return _Compound(parts, small.size + large.size)

    def is_cluster(self, branch: _Simple) -> bool:
        limits, scatter = self.limits, branch.scatter(self.distances, self.limits.size)
        gap = (limits.ceiling if branch.attached is None else branch.attached) - scatter
        return branch.size >= limits.size and scatter < limits.scatter and gap > limits.gap

    def _absorbed(self, branch: _Simple, other: _Simple | _Compound, height: float) -> bool:
        limits, scatter = self.limits, branch.scatter(self.distances, self.limits.size)
        is_diffuse = scatter > limits.scatter or height - scatter < limits.gap
        if not (is_diffuse or branch.size < limits.size or height < limits.floor):
            return False
        if isinstance(other, _Simple):
            other.cells += branch.cells
        else:
            groups = [[cell] for cell in branch.cells] if is_diffuse else [branch.cells]
            self.loose += [(group, other.parts) for group in groups]
            other.size += branch.size
        return True


def dynamic_cut(tree: np.ndarray, distances: np.ndarray, min_size: int) -> np.ndarray:
    """For SciPy's linkage matrix: each cell's cluster from 0, or -1 if it fits none."""
    heights, n_cells = tree[:, 2], len(distances)
    floor = heights[max(1, round(FLOOR * len(tree))) - 1]
    span = CEILING * (heights[-1] - floor)
    limits = _Limits(min_size, floor, floor + span, floor + MOST_SCATTER * span, LEAST_GAP * span)
    forest = _Forest(distances, limits)

    tops: dict[int, _Simple | _Compound] = {cell: _Simple([cell]) for cell in range(n_cells)}
    for node, (left, right, height, _) in enumerate(tree[heights <= limits.ceiling], n_cells):
        tops[node] = forest.merge(tops.pop(int(left)), tops.pop(int(right)), height)
    branches = [
        part for top in tops.values() for part in ([top] if isinstance(top, _Simple) else top.parts)
    ]
    return _labels(forest, list(filter(forest.is_cluster, branches)))


def _labels(forest: _Forest, clusters: list[_Simple]) -> np.ndarray:
    """Loose cells join the nearest of their clusters, unless even that one is far."""
    labels = np.full(len(forest.distances), -1)
    to_cluster = [forest.distances[cluster.cells].mean(axis=0) for cluster in clusters]
    reaches = []
    for number, cluster in enumerate(clusters):
        labels[cluster.cells] = number
        widest = to_cluster[number][cluster.cells].max() * cluster.size / (cluster.size - 1)
        reaches.append(max(widest, forest.limits.ceiling))
    for cells, branches in forest.loose:
        options = [
            (to_cluster[i][cells].mean(), i) for i, c in enumerate(clusters) if c in branches
        ]
        if options and (nearest := min(options))[0] < reaches[nearest[1]]:
            labels[cells] = nearest[1]
    return labels
