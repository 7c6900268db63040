"""Harmony, which joins batches in an embedding, and the placing of new batches among them.

Harmony (Korsunsky et al. 2019) takes turns at two steps. Cells are shared among clusters by angle,
with a penalty on clusters that hold more than their share of a batch. Then each batch's offset in
each cluster is estimated by ridge regression, and is taken from its cells. Symphony (Kang et al.
2021) takes the second step for new cells, with the reference's clusters held as they are.

Both steps need only sums by batch and cluster. Cells are worked on in tiles on the device, and the
small tables of sums on the host. Cells that are alike in all columns of batches are a *group*.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from gpunorm.base.options import Seed, as_generator
from gpunorm.device import Array, Device, offsets_of, single_threaded_blas, slices_of

# These four are the paper's. Its sigma of 0.1 divides a squared distance of 2 * (1 - cosine).
MOST_CLUSTERS, CELLS_PER_CLUSTER, SHARPNESS, DIVERSITY = 100, 30, 20, 2
# An offset is shrunk as if so many more cells had none. A batch that has far less than its share of
# a cluster gets more of them, up to twice that share: its few cells there are likely strays of
# another type, and must not be drawn in. At half of its share, a sixteenth of that is left.
LEAST_RIDGE, STRAY_RIDGE, STRAY_POWER = 1, 2, 4
# Clusters take a few steps before the first correction, and one in each later round.
N_ROUNDS, FIRST_STEPS = 10, 4
# Passes over the columns of batches, in a regression on several.
SWEEPS = 5
# The rounds run on a sample, in which each group has an equal part, but not too small a one.
SAMPLE_SIZE, LEAST_PER_GROUP = 12_000, 300
# A block's own tables cost about as much as this many cells, which is weighed against its padding.
BLOCK_LENGTHS, BLOCK_COST, MOST_BLOCKS_PER_TILE = range(16, 513, 16), 80, 1024
TINY = 1e-30


class Clusters(NamedTuple):
    """What places new cells in a corrected embedding. All are host arrays in float32."""

    #: Clusters x components, each of length 1.
    centres: np.ndarray
    #: The number of cells in each cluster, which share themselves among several.
    sizes: np.ndarray
    #: Clusters x components: the sums of those cells' corrected scores.
    sums: np.ndarray


class Harmonized(NamedTuple):
    #: Cells x components, in float32.
    scores: np.ndarray
    clusters: Clusters


def harmony(
    scores: np.ndarray, batches: np.ndarray, device: Device, rng: Seed = 0, n_rounds: int = N_ROUNDS
) -> Harmonized:
    """The scores without the differences between batches.

    `batches` has a whole number for each cell, or a column of them for each kind of batch. A cell
    with a negative one, or whose scores are all 0, takes no part and keeps its scores.
    """
    scores, rng = np.asarray(scores, np.float32), as_generator(rng)
    groups, corrected = _Groups.of(batches, scores), scores.copy()
    if not groups.n_cells:
        nothing = np.zeros((0, scores.shape[1]), np.float32)
        return Harmonized(corrected, Clusters(nothing, np.zeros(0, np.float32), nothing))
    sample = groups.sample(max(SAMPLE_SIZE // len(groups.sizes), LEAST_PER_GROUP), rng)
    with single_threaded_blas():
        centres = _spread_centres(scores, sample.cells, rng)
        tiles = _Tiles(sample, device, scores, corrected, len(centres))
        centres, penalties, sums = _fit(tiles, centres, n_rounds)
        if sample.n_cells < groups.n_cells:
            tiles = _Tiles(groups, device, scores, corrected, len(centres))
            sums = _extend(tiles, _rules(centres, penalties), sums)
    sizes, left = sums[..., -1], sums[..., :-1] - sums[..., -1:] * _offsets(groups, sums)
    return Harmonized(corrected, Clusters(centres, sizes.sum(axis=0), left.sum(axis=0)))


def place(
    scores: np.ndarray, batches: np.ndarray, clusters: Clusters, device: Device
) -> np.ndarray:
    """New cells' scores, moved batch by batch to where the reference's corrected cells lie.

    `scores` are on the axes that Harmony was given. `batches` is as for `harmony`.
    """
    scores = np.asarray(scores, np.float32)
    groups, corrected = _Groups.of(batches, scores), scores.copy()
    if not groups.n_cells or not len(clusters.sizes):
        return corrected
    tiles = _Tiles(groups, device, scores, corrected, len(clusters.sizes))
    rules = _rules(clusters.centres, np.zeros((len(groups.sizes), len(clusters.sizes))))
    targets = clusters.sums / np.maximum(clusters.sizes, TINY)[:, None]
    sums = tiles.sum(lambda t: t.sums(rules, _unit(t, given := t.read(scores)), given))
    ridges = [LEAST_RIDGE] * len(groups.columns)
    _correct(tiles, rules, _regressed(groups, sums, targets, ridges, np.inf))
    return corrected


# The rounds on the sample, and the step from there to all cells.
# `sums` are groups x clusters x (components + 1): of uncorrected scores, and last of the cells.


def _fit(tiles: "_Tiles", centres: np.ndarray, n_rounds: int) -> tuple[np.ndarray, ...]:
    """Corrects the tiles' cells. Gives the centres, the logs of the penalties, and the sums."""
    given = tiles.map(lambda tile: tile.read(tiles.scores))
    units = tiles.map(lambda tile: _unit(tile, given[tile.number]))
    penalties = np.zeros((len(tiles.groups.sizes), len(centres)), np.float32)

    def summed(values: list[Array]) -> np.ndarray:
        rules = _rules(centres, penalties)
        return tiles.sum(lambda tile: tile.sums(rules, units[tile.number], values[tile.number]))

    def moved(tile: _Tile) -> Array:
        rules = _rules(centres, penalties[tile.groups])
        return tile.moved(rules, units[tile.number], given[tile.number], offsets[tile.groups])

    for turn in range(n_rounds):
        for _ in range(1 if turn else FIRST_STEPS):
            directions = summed(units)
            centres = _of_length_1(directions[..., :-1].sum(axis=0))
            penalties = _nearer_penalties(penalties, directions[..., -1])
        sums = summed(given)
        offsets = _offsets(tiles.groups, sums)
        if turn < n_rounds - 1:
            units = tiles.map(lambda tile: _unit(tile, moved(tile)))
    tiles.map(lambda tile: tile.write(moved(tile), tiles.corrected))
    return centres, penalties, sums


def _extend(tiles: "_Tiles", rules: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Corrects all cells from the sample's fit, and gives their sums.

    A cell is first moved as the sampled cells of its group were that lay in its direction. That is
    near enough to choose its clusters, and the offsets are then estimated from all cells.
    """
    offsets, sizes = _offsets(tiles.groups, sums), sums[..., -1]
    shares = sizes / sizes.sum(axis=1, keepdims=True)
    first_rules = _rules(_of_length_1(sums[..., :-1]), np.log(np.maximum(shares, 1e-9)))

    def move_and_sum(tile: _Tile) -> Array:
        given, own = tile.read(tiles.scores), tile.groups
        moved = tile.moved(first_rules[own], _unit(tile, given), given, offsets[own])
        tile.write(moved, tiles.corrected)
        return tile.sums(rules, _unit(tile, moved), given)

    sums = tiles.sum(move_and_sum)
    _correct(tiles, rules, _offsets(tiles.groups, sums))
    return sums


def _correct(tiles: "_Tiles", rules: np.ndarray, offsets: np.ndarray) -> None:
    """Cells are assigned by their place in `corrected`, which then gets the new one."""
    scores, corrected = tiles.scores, tiles.corrected

    def correct(tile: _Tile) -> None:
        units, own = _unit(tile, tile.read(corrected)), tile.groups
        tile.write(tile.moved(rules[own], units, tile.read(scores), offsets[own]), corrected)

    tiles.map(correct)


def _spread_centres(scores: np.ndarray, cells: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """k-means++ (Arthur and Vassilvitskii 2007) by angle, which gives rare types a centre too."""
    points = _of_length_1(scores[rng.permutation(cells)[: MOST_CLUSTERS * CELLS_PER_CLUSTER]])
    chosen, distances = [], np.full(len(points), 2.0)
    for _ in range(max(len(points) // CELLS_PER_CLUSTER, 1)):
        # A race, in place of a draw from running sums, whose rounding would change all later draws.
        chosen.append(np.argmax(distances / rng.exponential(size=len(points))))
        distances = np.minimum(distances, 1 - points @ points[chosen[-1]])
    return points[chosen]


# The tables.


def _rules(centres: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """For each group, the matrix that turns a cell's direction, and a 1, into log memberships."""
    rules = np.empty((*penalties.shape, centres.shape[-1] + 1), np.float32)
    rules[..., :-1] = SHARPNESS * centres
    rules[..., -1] = penalties - penalties.max(axis=1, keepdims=True)
    return rules


def _nearer_penalties(penalties: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A step towards the logs of the penalties that these sizes call for.

    The paper updates a few cells at a time, lest all flee a cluster at once. A damped step for all
    has the same fixed point. The ratio is bounded, so a cluster that lacks a batch pulls it gently.
    """
    expected = _expected(sizes)
    wanted = DIVERSITY * np.log((2 * expected + 1) / (sizes + expected + 1))
    return penalties + (wanted - penalties) / (1 + DIVERSITY / 2)


def _expected(sizes: np.ndarray) -> np.ndarray:
    """The cells of each batch in each cluster, were all batches made up alike."""
    return np.outer(sizes.sum(axis=1) / sizes.sum(), sizes.sum(axis=0))


def _offsets(groups: "_Groups", sums: np.ndarray) -> np.ndarray:
    """Groups x clusters x components: how far a group's cells lie from the cluster's mean."""
    total = sums.sum(axis=0)
    means = total[:, :-1] / np.maximum(total[:, -1:], TINY)
    ridges = []
    for column in groups.columns:
        expected = _expected(sizes := column @ sums[..., -1])
        lacking = np.maximum(1 - sizes / np.maximum(expected, TINY), 0)
        ridges.append(LEAST_RIDGE + STRAY_RIDGE * expected * lacking**STRAY_POWER)
    return _regressed(groups, sums, means, ridges, total[:, -1])


def _regressed(
    groups: "_Groups", sums: np.ndarray, means: np.ndarray, ridges: list, totals: Any
) -> np.ndarray:
    """Ridge regression in each cluster, with a term for each batch of each column.

    The columns are fitted in turn, so no matrix of batches x batches is needed.
    """
    sizes = sums[..., -1:]
    left = sums[..., :-1] - sizes * means
    if len(groups.columns) == 1:
        return _shrunk(left, sizes[..., 0], ridges[0], totals)
    terms = [np.zeros_like(left) for _ in groups.columns]
    for _ in range(SWEEPS):
        for term, column, ridge in zip(terms, groups.columns, ridges, strict=True):
            left += sizes * term
            by_batch = (column @ left.reshape(len(left), -1)).reshape(-1, *means.shape)
            term[...] = _shrunk(by_batch, column @ sizes[..., 0], ridge, totals)[column.indices]
            left -= sizes * term
    return np.sum(terms, axis=0)


def _shrunk(left: np.ndarray, sizes: np.ndarray, ridge: Any, totals: Any) -> np.ndarray:
    """Each batch's offsets, from its summed differences to the clusters' means.

    They are shrunk towards its mean offset and not towards 0, or a small batch, with a cell or two
    in each cluster, would keep much of it. A cluster that the batch has to itself takes no part.
    """
    foreign = np.maximum(1 - sizes / (totals + TINY), 0)
    weights = foreign / (sizes + ridge) * sizes
    common = (weights[:, None] @ left) / ((weights * sizes).sum(axis=1) + 1)[:, None, None]
    offsets = (foreign * ridge)[..., None] * common
    offsets += left
    offsets /= (sizes + ridge)[..., None]
    return offsets


def _of_length_1(vectors: np.ndarray) -> np.ndarray:
    # A group's sums in a distant cluster are too small to be squared in float32.
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=-1, keepdims=True)
    return vectors / np.maximum(lengths, TINY).astype(np.float32)


# The cells, by group and in tiles.


@dataclass(frozen=True)
class _Groups:
    #: The cells that take part, one group after another.
    cells: np.ndarray
    sizes: np.ndarray
    #: For each column of batches, a matrix of batches x groups with a 1 where they meet.
    columns: list[scipy.sparse.csc_array]

    @classmethod
    def of(cls, batches: np.ndarray, scores: np.ndarray) -> "_Groups":
        batches = np.asarray(batches)
        batches = batches[:, None] if batches.ndim == 1 else batches
        cells = np.flatnonzero((batches >= 0).all(axis=1) & scores.any(axis=1))
        cells = cells[np.lexsort(batches[cells].T)]
        starts = np.flatnonzero(np.diff(batches[cells], axis=0, prepend=-1).any(axis=1))
        ones, bounds = np.ones(len(starts), np.float32), np.arange(len(starts) + 1)
        codes = [np.unique(each, return_inverse=True)[1] for each in batches[cells[starts]].T]
        columns = [scipy.sparse.csc_array((ones, each, bounds)) for each in codes if len(each)]
        return cls(cells, np.diff(starts, append=len(cells)), columns)

    @property
    def n_cells(self) -> int:
        return len(self.cells)

    def sample(self, most: int, rng: np.random.Generator) -> "_Groups":
        """At most so many cells of each group. All of them, where a sample would save little."""
        sizes = np.minimum(self.sizes, most)
        if sizes.sum() > 0.8 * self.n_cells:
            return self
        groups = np.split(self.cells, np.cumsum(self.sizes)[:-1])
        drawn = [rng.choice(each, n, replace=False) for each, n in zip(groups, sizes, strict=True)]
        return _Groups(np.concatenate(drawn), sizes, self.columns)


class _Tiles:
    """Each group is cut into blocks of one length, and a tile is a run of blocks.

    A tile's work is then a stack of matrix products, however many groups it holds.
    """

    def __init__(
        self, groups: _Groups, device: Device, scores: Array, corrected: Array, n_clusters: int
    ) -> None:
        self.scores, self.corrected, n_comps = scores, corrected, scores.shape[1]
        self.groups, self._device, self._shape = groups, device, (n_clusters, n_comps + 1)
        length = min(BLOCK_LENGTHS, key=lambda n: (n + BLOCK_COST) * (-(-groups.sizes // n)).sum())
        n_blocks = -(-groups.sizes // length)
        shifts = length * offsets_of(n_blocks) - offsets_of(groups.sizes)
        cells = np.full((n_blocks.sum(), length), -1)
        cells.flat[np.arange(groups.n_cells) + np.repeat(shifts[:-1], groups.sizes)] = groups.cells
        owners = np.repeat(np.arange(len(n_blocks)), n_blocks)
        block_bytes = 8 * (length * (n_clusters + 3 * n_comps) + 2 * n_clusters * n_comps)
        parts = slices_of(len(cells), min(device.tile_bytes() // block_bytes, MOST_BLOCKS_PER_TILE))
        self._tiles = [_Tile(device, n, cells[part], owners[part]) for n, part in enumerate(parts)]

    def map(self, function: Callable[["_Tile"], Array]) -> list[Array]:
        return self._device.map(function, self._tiles)

    def sum(self, function: Callable[["_Tile"], Array]) -> np.ndarray:
        """Adds up results that have a table for each of a tile's groups."""
        total = np.zeros((len(self.groups.sizes), *self._shape), np.float32)
        parts = self.map(lambda tile: self._device.to_host(function(tile)))  # synchronizes
        for tile, part in zip(self._tiles, parts, strict=True):
            total[tile.groups] += part
        return total


class _Tile:
    """Its values are blocks x (components + 1) x cells. The last row is 1, or 0 for padding."""

    def __init__(self, device: Device, number: int, cells: np.ndarray, owners: np.ndarray) -> None:
        self.device, self.number, self._cells = device, number, cells
        self.groups = slice(owners[0], owners[-1] + 1)
        self._owners = device.asarray(owners - owners[0])

    def read(self, scores: np.ndarray) -> Array:
        device, (n_blocks, length) = self.device, self._cells.shape
        values = device.xp.empty((n_blocks, scores.shape[1] + 1, length), np.float32)
        values[:, :-1] = device.asarray(scores.take(self._cells, axis=0)).transpose(0, 2, 1)
        values[:, -1] = device.asarray(self._cells >= 0, np.float32)
        values[:, :-1] *= values[:, -1:]
        return values

    def write(self, values: Array, scores: np.ndarray) -> None:
        rows, real = self.device.to_host(values[:, :-1].transpose(0, 2, 1)), self._cells >= 0
        scores[self._cells[real]] = rows[real]

    def sums(self, rules: np.ndarray, units: Array, values: Array) -> Array:
        """Of the values in each cluster, for each of this tile's groups."""
        xp, weights = self.device.xp, self._weights(rules[self.groups], units)
        by_block = weights @ (values / weights.sum(axis=1, keepdims=True)).transpose(0, 2, 1)
        owned = xp.arange(self.groups.stop - self.groups.start)[:, None] == self._owners
        by_group = owned.astype(np.float32) @ by_block.reshape(len(by_block), -1)
        return by_group.reshape(-1, *by_block.shape[1:])

    def moved(self, rules: np.ndarray, units: Array, values: Array, offsets: np.ndarray) -> Array:
        """The values less the offsets of each cell's clusters."""
        weights = self._weights(rules, units)
        shifts = self.device.asarray(offsets)[self._owners].transpose(0, 2, 1) @ weights
        shifts *= values[:, -1:] / weights.sum(axis=1, keepdims=True)
        moved = values.copy()
        moved[:, :-1] -= shifts
        return moved

    def _weights(self, rules: np.ndarray, units: Array) -> Array:
        """Blocks x clusters x cells: memberships, but for a factor for each cell.

        The logs lie within float32's range as they are, and dividing the values is less work.
        """
        logs = self.device.asarray(rules)[self._owners] @ units
        return self.device.xp.exp(logs, out=logs)


def _unit(tile: _Tile, values: Array) -> Array:
    """The cells' directions."""
    xp = tile.device.xp
    lengths = xp.sqrt((values[:, :-1] * values[:, :-1]).sum(axis=1, keepdims=True))
    units = values / xp.maximum(lengths, np.float32(TINY))
    units[:, -1] = values[:, -1]
    return units
