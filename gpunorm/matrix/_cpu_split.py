"""The random split of counts, in Numba. kernels/resampling.cu makes the same draws."""

from typing import NamedTuple

import numpy as np

from gpunorm.device import Array
from gpunorm.device.jit import kernel
from gpunorm.matrix._cpu import for_rows
from gpunorm.matrix.rows import RowArrays, Rows

# Larger counts are split by the normal approximation.
MOST_TOSSES = 64
STEP = np.uint64(0x9E3779B97F4A7C15)


class Split(NamedTuple):
    seed: int
    tilts: Array
    second: bool


def split_rows(rows: Rows, cells: Array, seed: int, tilts: Array, second: bool, half: Rows) -> None:
    for_rows(_split_rows, rows, (cells, half.starts), Split(seed, tilts, second), half.arrays)


@kernel
def _split_rows(
    rows: RowArrays, cells: Array, half_starts: Array, split: Split, half: RowArrays
) -> None:
    seed, tilts, second = np.uint64(split.seed), split.tilts, split.second
    for row in range(len(rows.starts)):
        cell_key, place = _mixed(seed + np.uint64(cells[row]) * STEP), half_starts[row]
        for entry in range(rows.starts[row], rows.ends[row]):
            gene, count = rows.genes[entry], np.float64(rows.values[entry])
            first = _first_half(count, tilts[gene], _mixed(cell_key + np.uint64(gene) * STEP))
            half.values[place] = count - first if second else first
            half.genes[place] = gene
            place += 1


@kernel
def _first_half(count: float, tilt: float, key: np.uint64) -> float:
    whole = np.floor(count)
    chance = 0.5 + tilt * (2.0 * np.int64(key & np.uint64(1)) - 1.0)
    fraction = (count - whole) * np.int64(key >> np.uint64(1) & np.uint64(1))
    if whole <= MOST_TOSSES:
        heads = 0
        for toss in range(int(whole)):
            heads += _uniform(key, toss) < chance
        return heads + fraction
    normal = -6.0
    for term in range(12):
        normal += _uniform(key, term)
    drawn = whole * chance + normal * np.sqrt(whole * chance * (1 - chance))
    return min(max(np.floor(drawn + 0.5), 0.0), whole) + fraction


@kernel
def _uniform(key: np.uint64, number: int) -> float:
    return np.int64(_mixed(key + np.uint64(number) * STEP) >> np.uint64(32)) * 2.0**-32


@kernel
def _mixed(bits: np.uint64) -> np.uint64:
    """A step of SplitMix64."""
    bits += STEP
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)
