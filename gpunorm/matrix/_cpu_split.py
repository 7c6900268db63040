"""The random split of counts, in Numba. kernels/resampling.cu makes the same draws."""

import numpy as np

from gpunorm.device import Array
from gpunorm.device.jit import kernel
from gpunorm.matrix._cpu import for_rows
from gpunorm.matrix.rows import Rows

# Larger counts are split by the normal approximation.
MOST_TOSSES = 64
STEP = np.uint64(0x9E3779B97F4A7C15)


def split_rows(rows: Rows, cells: Array, seed: int, tilts: Array, second: bool, half: Rows) -> None:
    shared = np.uint64(seed), tilts, second, half.values, half.genes
    for_rows(_split_rows, rows, (cells, half.starts), *shared)


@kernel
def _split_rows(
    values: Array,
    genes: Array,
    starts: Array,
    ends: Array,
    cells: Array,
    half_starts: Array,
    seed: np.uint64,
    tilts: Array,
    second: bool,
    half_values: Array,
    half_genes: Array,
) -> None:
    for row in range(len(starts)):
        cell_key, place = _mixed(seed + np.uint64(cells[row]) * STEP), half_starts[row]
        for entry in range(starts[row], ends[row]):
            gene, count = genes[entry], np.float64(values[entry])
            first = _first_half(count, tilts[gene], _mixed(cell_key + np.uint64(gene) * STEP))
            half_values[place] = count - first if second else first
            half_genes[place] = gene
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
