"""Size factors from the spike-ins' totals."""

from dataclasses import dataclass

import numpy as np

from gpunorm.base.options import SpikeInOption
from gpunorm.factors.spike_ins.choice import SpikeIns, as_spike_ins
from gpunorm.matrix import Counts
from gpunorm.stats.fit import FactorFit, InObs
from gpunorm.stats.sizes import centred


@dataclass(frozen=True)
class SpikeInFactors(FactorFit):
    total: InObs


def spike_in_size_factors(counts: Counts, *, spike_ins: SpikeInOption = None) -> SpikeInFactors:
    """Factors in proportion to each cell's total over `spike_ins` (a mask or column numbers)."""
    spikes = as_spike_ins(counts, spike_ins, "spike_in")
    return SpikeInFactors(depths_of(spikes), spikes.totals)


def depths_of(spikes: SpikeIns) -> np.ndarray:
    spikes.cells_with_counts()
    return centred(spikes.totals)
