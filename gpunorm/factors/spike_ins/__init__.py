"""Spike-ins, and the methods that need only their totals."""

from gpunorm.factors.spike_ins.choice import SpikeIns, as_concentrations, as_spike_ins
from gpunorm.factors.spike_ins.factors import depths_of

__all__ = ["SpikeIns", "as_concentrations", "as_spike_ins", "depths_of"]
