"""SAMstrt: numbers of molecules, from the known number of spike-in molecules in a cell."""

from dataclasses import dataclass

import numpy as np

from gpunorm.base.options import Seed, SpikeInOption, as_count, as_generator, as_number
from gpunorm.device import Array
from gpunorm.factors.simple import as_spike_ins
from gpunorm.matrix import CellArrays, Counts, Rows, Transform, View, divided
from gpunorm.stats.fit import FactorAndValueFit, InObs

# Each draw gets uniform noise up to this.
NOISE = 0.1


@dataclass(frozen=True)
class SamstrtFit(FactorAndValueFit):
    #: The depths: the spike-ins' totals, scaled to average 1.
    size_factors: np.ndarray
    spike_in_total: InObs


def samstrt(
    counts: Counts,
    *,
    spike_ins: SpikeInOption = None,
    spike_molecules: float = 2234.8,
    resample: bool = False,
    n_resamples: int = 20,
    rng: Seed = 0,
    log: bool = True,
) -> SamstrtFit:
    """Scales each cell so that its spike-ins sum to their known number of molecules.

    Katayama et al. (2013), Bioinformatics 29:2943.
    """
    molecules = as_number(spike_molecules, "spike_molecules", zero=False)
    n_resamples = as_count(n_resamples, "n_resamples")
    spikes = as_spike_ins(counts, spike_ins, "samstrt")
    depths = spikes.size_factors()
    if not resample:
        normalized = divided(counts, spikes.totals / molecules, log=log)
        return SamstrtFit(normalized, depths, spikes.totals)
    common_depth = np.exp(np.log(depths[depths > 0]).mean())
    rates = np.divide(common_depth, depths, out=np.zeros(len(depths)), where=depths > 0)
    seeds = as_generator(rng).integers(2**63, size=counts.n_cells)
    draws = _Resampled(counts.n_genes, spikes.columns, molecules, n_resamples, log)
    return SamstrtFit(View(counts, draws, (rates, seeds)), depths, spikes.totals)


@dataclass(frozen=True)
class _Resampled(Transform):
    """Each cell has its own generator on the host, so no device or chunk size changes a draw."""

    n_genes: int
    spike_ins: np.ndarray
    molecules: float
    n_draws: int
    log: bool
    remedy = "Leave `resample=False`, whose result is as sparse as the counts."

    @property
    def width(self) -> int:
        return self.n_genes

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        device, result = rows.device, np.zeros(out.shape, out.dtype)
        arrays = rows.values, rows.genes, rows.starts, rows.ends, *per_cell
        values, genes, starts, ends, rates, seeds = map(device.to_host, arrays)

        def draw(row: int) -> None:
            generator, entries = np.random.default_rng(seeds[row]), slice(starts[row], ends[row])
            sums = np.zeros(rows.n_genes)
            sums[genes[entries]] = values[entries]
            # A sum of Poisson draws is one draw with the sum of their means.
            sums = generator.poisson(sums * (self.n_draws * rates[row])).astype(np.float64)
            for _ in range(self.n_draws):
                sums += generator.random(rows.n_genes, np.float32) * NOISE
            sums *= self.molecules / sums[self.spike_ins].sum()
            result[row] = np.log1p(sums) if self.log else sums

        device.map(draw, np.flatnonzero(rates).tolist())
        device.write(out, result)
