"""Solves the pooling systems of many groups at once, and foresees the noise of the solutions."""

from dataclasses import dataclass

import numpy as np
import scipy.fft

from gpunorm.base.errors import ConvergenceError
from gpunorm.device import Array, Device
from gpunorm.factors.pooling.design import Groups
from gpunorm.matrix import Rows, _cpu, _cuda
from gpunorm.matrix.row_ops import device_offsets

#: The least positive factor. Like all values here, it is in units of the library-size solution.
LOWER_BOUND = 0.05
#: The weight of the equations that pull each cell toward its library size.
RIDGE = 1e-6
# The largest preconditioned residual, which bounds the error in the norm of the system's matrix.
TOLERANCE = 1e-8
# A bound or a multiplier must be violated by more than rounding before a cell changes sides.
SLACK = 1e-7
BLOCK_TRIALS, MOST_ROUNDS = 3, 2000
BYTES_PER_CELL = 256
# Where noise alone takes more cells than this below the bound, the others' estimates are worthless
# too, and the work would grow with the square of their number.
MOST_BOUND_BY_NOISE = 100
_UNSOLVED = (
    "The pooling system could not be solved. It is nearly singular when there are few pool sizes "
    "or they share a factor; use the default `pool_sizes`."
)


# Noise is foreseen with the dispersion of the paper's simulations. It matters only at high counts.
DISPERSION = 0.1
# The noise of the deconvolved medians over that of a weighted mean of the same genes. It is a
# property of the default pool sizes, found on simulated counts.
AMPLIFICATION = 1.4
# Over this range of noise, pooling's errors turn from chance into a bias toward abundant genes.
FADING_NOISE = (0.1, 0.2)


def deconvolve(
    device: Device,
    excess: Array,
    offsets: np.ndarray,
    usable: np.ndarray,
    noisy: np.ndarray,
    pool_sizes: np.ndarray,
    positive: bool,
) -> tuple[Array, Array]:
    """Each cell's ratio, and whether it ended on the bound. Unusable groups get ratios of 1.

    All cells of a `noisy` group count as bound where very many would be.
    """
    xp, lengths, beyond = device.xp, np.diff(offsets), len(excess)
    # The padding of all rings shares one more entry.
    ratios, on_bound = xp.ones(beyond + 1), xp.zeros(beyond + 1, bool)
    excess = xp.concatenate([excess, xp.zeros(1)])

    def solve(groups: np.ndarray) -> None:
        matrices = _normal_matrices(device, lengths[groups], pool_sizes)
        places = device.asarray(offsets[groups, None]) + xp.arange(matrices.on_ring.shape[1])
        cells = xp.where(matrices.on_ring, places, beyond)
        target = excess[cells]
        floor = LOWER_BOUND - 1 if positive else -np.inf
        given_up = noisy[groups] & positive
        if given_up.any():
            below = matrices.solve(target) < floor
            given_up &= device.to_host(below.sum(axis=1)) > MOST_BOUND_BY_NOISE
            target = xp.where(device.asarray(given_up)[:, None], 0.0, target)
        shifts, bound = _bounded_solution(matrices, target, floor)
        ratios[cells], on_bound[cells] = 1 + shifts, bound | device.asarray(given_up)[:, None]

    device.map(solve, _batches(np.flatnonzero(usable), lengths, device.tile_bytes()))
    return ratios[:beyond], on_bound[:beyond]


def _batches(groups: np.ndarray, lengths: np.ndarray, budget: int) -> list[np.ndarray]:
    """Groups of like length, as many as fit the budget once padded to the longest."""
    groups = groups[np.argsort(-lengths[groups], kind="stable")]
    batches = []
    while groups.size:
        count = max(budget // (BYTES_PER_CELL * lengths[groups[0]]), 1)
        batches.append(groups[:count])
        groups = groups[count:]
    return batches


@dataclass(frozen=True)
class Circulants:
    """The normal matrices of several rings' systems. Vectors are rings x places, padded with 0.

    Multiplying by a circulant or its inverse is a circular convolution. Padding all rings to one
    length, at least twice the longest, lets a single batched FFT serve them all.
    """

    device: Device
    padded_length: int
    #: Rings x places: whether the ring reaches that far.
    on_ring: Array
    spectra: Array
    inverse_spectra: Array

    def __getitem__(self, rings: Array) -> "Circulants":
        parts = (self.on_ring[rings], self.spectra[rings], self.inverse_spectra[rings])
        return Circulants(self.device, self.padded_length, *parts)

    def multiply(self, vectors: Array) -> Array:
        return self._convolve(vectors, self.spectra)

    def solve(self, vectors: Array) -> Array:
        return self._convolve(vectors, self.inverse_spectra)

    def _convolve(self, vectors: Array, spectra: Array) -> Array:
        fft = self.device.xp.fft
        product = fft.irfft(fft.rfft(vectors, self.padded_length) * spectra, self.padded_length)
        return product[:, : vectors.shape[1]] * self.on_ring


def _normal_matrices(device: Device, lengths: np.ndarray, pool_sizes: np.ndarray) -> Circulants:
    longest = int(lengths.max())
    padded_length = scipy.fft.next_fast_len(2 * longest, real=True)
    distinct, which = np.unique(lengths, return_inverse=True)
    stencils = np.zeros((2, len(distinct), padded_length))
    for index, length in enumerate(distinct):
        column = _first_column(length, pool_sizes[pool_sizes <= length])
        inverse_column = scipy.fft.irfft(1 / scipy.fft.rfft(column).real, length)
        # Offsets 0 to length - 1, and at the far end the negative ones.
        stencils[:, index, :length] = column, inverse_column
        stencils[:, index, padded_length - length :] = column, inverse_column
        stencils[:, index, padded_length - length] = 0

    xp, which = device.xp, device.asarray(which)
    spectra, inverse_spectra = (xp.fft.rfft(device.asarray(s)).real[which] for s in stencils)
    on_ring = xp.arange(longest) < device.asarray(lengths)[:, None]
    return Circulants(device, padded_length, on_ring, spectra, inverse_spectra)


def _first_column(length: int, pool_sizes: np.ndarray) -> np.ndarray:
    """Entry k is the number of pools that hold two cells k places apart, plus the ridge at 0."""
    apart = np.arange(1 - pool_sizes[-1], pool_sizes[-1])
    shared_pools = np.maximum(pool_sizes[:, None] - np.abs(apart), 0).sum(axis=0)
    column = np.bincount(apart % length, shared_pools, length)
    column[0] += RIDGE
    return column


def _bounded_solution(matrices: Circulants, target: Array, floor: float) -> tuple[Array, Array]:
    """Minimizes x'Hx / 2 - target'x subject to x >= floor. Returns x and where it is bound.

    Block principal pivoting (Judice and Pires 1994) finds the bound cells. Conjugate gradients
    solve for the others, preconditioned by the inverse of H, which is exact while none is bound.
    """
    device, xp = matrices.device, matrices.device.xp
    solution, bound = xp.zeros(target.shape), xp.zeros(target.shape, bool)
    n_rings, longest = target.shape
    unsettled = np.arange(n_rings)
    fewest_wrong, trials_left = np.full(n_rings, longest + 1), np.full(n_rings, BLOCK_TRIALS)
    for _ in range(MOST_ROUNDS):
        rings = device.asarray(unsettled)
        system, held = matrices[rings], bound[rings]
        x = xp.where(held, floor, solution[rings])
        x = _conjugate_gradients(system, target[rings], x, ~held)
        solution[rings] = x

        multipliers = system.multiply(x) - target[rings]
        wrong = xp.where(held, multipliers < -SLACK, x < floor - SLACK)
        n_wrong = device.to_host(wrong.sum(axis=1))  # synchronizes
        improved = n_wrong < fewest_wrong[unsettled]
        fewest_wrong[unsettled] = np.minimum(fewest_wrong[unsettled], n_wrong)
        trials_left[unsettled] = np.where(improved, BLOCK_TRIALS, trials_left[unsettled] - 1)
        # Moving all wrong cells at once can cycle; moving only the first one cannot.
        in_blocks = device.asarray(trials_left[unsettled] >= 0)[:, None]
        bound[rings] = held ^ (wrong & (in_blocks | (xp.cumsum(wrong, axis=1) == 1)))
        unsettled = unsettled[n_wrong > 0]
        if unsettled.size == 0:
            return solution, bound
    raise ConvergenceError(_UNSOLVED)


def _conjugate_gradients(system: Circulants, target: Array, x: Array, free: Array) -> Array:
    """Solve for the free entries of x. Each ring stops when it alone has converged."""
    xp = system.device.xp
    residual = (target - system.multiply(x)) * free
    direction = system.solve(residual) * free
    size = (residual * direction).sum(axis=1, keepdims=True)
    for _ in range(10 * x.shape[1] + 100):
        moving = size > TOLERANCE**2
        if not bool(moving.any()):  # synchronizes
            return x
        product = system.multiply(direction) * free
        curvature = (direction * product).sum(axis=1, keepdims=True)
        step = moving * size / xp.where(moving, curvature, 1.0)
        x = x + step * direction
        residual = residual - step * product
        preconditioned = system.solve(residual) * free
        previous, size = size, (residual * preconditioned).sum(axis=1, keepdims=True)
        direction = preconditioned + moving * size / xp.where(moving, previous, 1.0) * direction
    raise ConvergenceError(_UNSOLVED)


def kept_sums(kept: Rows) -> np.ndarray:
    """Over each group's kept genes: their number, the sum of their weights, and the weighted
    averages of the share of the variance that counting causes and of one over the mean.

    A median weighs each gene by one over the standard deviation of its ratio.
    """
    device, xp, rarity = kept.device, kept.device.xp, 1 / kept.values
    weights = 1 / xp.sqrt(rarity + DISPERSION)
    rarity *= weights
    sum_runs = device.kernels(_cpu, _cuda).sum_runs
    terms = weights, rarity * weights * weights, rarity
    totals = [sum_runs(device, each, kept.starts, kept.ends) for each in terms]
    sums = device.to_host(xp.stack([(kept.ends - kept.starts).astype(np.float64), *totals]))
    sums[2:] /= np.where(sums[1] > 0, sums[1], 1)
    return sums


def foreseen_noise(
    sums: np.ndarray, groups: Groups, depths: Array, pool: int
) -> tuple[np.ndarray, Array]:
    """The errors of the log factors: of each group's average cell, and of each of `groups.cells`.

    They are infinite without genes. `sums` are the `kept_sums`, `depths` the cells' scales over
    their groups' mean, and `pool` is a typical pool size.
    """
    xp, (n_genes, weights, counting, rarity) = groups.device.xp, sums
    typical = np.full(len(groups), np.inf)
    # A median has about the noise sqrt(genes) / (sum of the weights).
    spread = AMPLIFICATION * np.sqrt(n_genes)
    np.divide(spread, weights, out=typical, where=n_genes > 0)

    # Scaled up, a shallow cell is a few spikes among zeros, which a median overlooks. A pool's
    # median lies (third cumulant) / (6 variance) below its mean, and this is the cell's part of it.
    in_pools = _sums_over_pools(1 / depths, groups, pool)  # first, as it takes the most memory
    bias = groups.for_cells(rarity) / (6 * depths**2 * in_pools)

    # Only the part of the variance that comes from counting grows in a shallow cell.
    counting = groups.for_cells(counting)
    variances = groups.for_cells(typical**2) * (1 - counting + counting / depths)
    return typical, xp.sqrt(variances + xp.minimum(bias, 1) ** 2)


def _sums_over_pools(values: Array, groups: Groups, pool: int) -> Array:
    """For each cell, the sum of the values in the pool that is centred on it in its ring."""
    sizes, starts = groups.for_cells(groups.sizes), groups.for_cells(groups.offsets[:-1])
    # In whole numbers, since a GPU's running sum of floats differs from run to run.
    xp, tick = groups.device.xp, values.sum() / 2.0**62
    running = device_offsets(groups.device, (values / tick).astype(np.int64))
    widths = xp.minimum(sizes, pool)
    first = (xp.arange(len(values)) - starts - widths // 2) % sizes
    last = xp.minimum(first + widths, sizes)
    wrapped = running[starts + first + widths - last] - running[starts]
    return xp.maximum((running[starts + last] - running[starts + first] + wrapped) * tick, values)


def credibility(noise: np.ndarray | float) -> np.ndarray:
    """The weight, from 0 to 1, that other estimates should give to pooling at this noise."""
    return np.asarray(np.interp(noise, FADING_NOISE, (1, 0)))
