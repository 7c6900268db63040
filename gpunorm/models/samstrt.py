"""SAMstrt: numbers of molecules, from the known number of spike-in molecules in a cell."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunorm.base.fitted import PerCell
from gpunorm.base.options import Seed, as_count, as_generator, as_number
from gpunorm.device import Array
from gpunorm.factors.spike_ins import as_spike_ins, depths_of
from gpunorm.matrix import Counts, Matrix, Rows
from gpunorm.matrix.scaling.normalize import divide_by_factors

# Each draw gets uniform noise up to this.
NOISE = 0.1


@dataclass(frozen=True)
class SamstrtFit:
    normalized: Matrix
    #: The depths: the spike-ins' totals, scaled to average 1.
    size_factors: np.ndarray
    spike_in_total: PerCell


def samstrt(
    counts: Counts,
    *,
    spike_ins: Any = None,
    spike_molecules: float = 2234.8,
    resample: bool = False,
    n_resamples: int = 20,
    rng: Seed = 0,
    log: bool = True,
) -> SamstrtFit:
    """Scales each cell so that its spike-ins sum to their known number of molecules.

    Katayama et al. (2013), Bioinformatics 29:2943.

    Parameters
    ----------
    spike_ins
        A boolean mask or column numbers.
    spike_molecules
        The number of spike-in molecules in a cell. The default is the original's, for STRT.
    resample
        Average Poisson draws at a common depth, with uniform noise, as the original does. The
        result is dense. Otherwise it is that average's limit without the noise, and zeros stay 0.
    n_resamples, rng
        The number of draws, and their seed.
    log
        Return log(1 + molecules).
    """
    molecules = as_number(spike_molecules, "spike_molecules", zero=False)
    n_resamples = as_count(n_resamples, "n_resamples")
    spikes = as_spike_ins(counts, spike_ins, "samstrt")
    depths = depths_of(spikes)
    if resample:
        normalized = _resampled(counts, spikes.columns, depths, molecules, n_resamples, rng, log)
    else:
        normalized = divide_by_factors(counts, spikes.totals / molecules, log=log)
    return SamstrtFit(normalized, depths, spikes.totals)


def _resampled(
    counts: Counts,
    spike_ins: np.ndarray,
    depths: np.ndarray,
    molecules: float,
    n_draws: int,
    rng: Seed,
    log: bool,
) -> Matrix:
    """Each cell has its own generator on the host, so no device or chunk size changes a draw."""
    common_depth = np.exp(np.log(depths[depths > 0]).mean())
    rates = np.divide(common_depth, depths, out=np.zeros(len(depths)), where=depths > 0)
    seeds = as_generator(rng).integers(2**63, size=counts.n_cells)

    def fill(rows: Rows, rates: Array, seeds: Array, out: Array) -> None:
        device, result = rows.device, np.zeros(out.shape, out.dtype)
        values, genes, starts, ends, rates, seeds = map(
            device.to_host, (*rows.arrays, rates, seeds)
        )

        def draw(row: int) -> None:
            generator, entries = np.random.default_rng(seeds[row]), slice(starts[row], ends[row])
            sums = np.zeros(rows.n_genes)
            sums[genes[entries]] = values[entries]
            # A sum of Poisson draws is one draw with the sum of their means.
            sums = generator.poisson(sums * (n_draws * rates[row])).astype(np.float64)
            for _ in range(n_draws):
                sums += generator.random(rows.n_genes, np.float32) * NOISE
            sums *= molecules / sums[spike_ins].sum()
            result[row] = np.log1p(sums) if log else sums

        device.map(draw, np.flatnonzero(rates).tolist())
        device.write(out, result)

    instead = "Leave `resample=False`, whose result is as sparse as the counts."
    return counts.dense(
        fill, counts.n_genes, rates, seeds, description="Resampling", instead=instead
    )
