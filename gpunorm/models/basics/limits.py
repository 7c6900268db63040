"""What BASiCS cannot fit, and when a chain cannot be trusted."""

import numpy as np

from gpunorm.base.errors import InputError, warn
from gpunorm.base.settings import in_words
from gpunorm.device import CpuDevice, Device
from gpunorm.matrix.dense import BYTES_PER_ENTRY as POOLING_BYTES_PER_ENTRY
from gpunorm.models.basics.summaries import Summary

FEWEST_CELLS, FEWEST_GENES = 3, 3
# The dense counts in float32; on the host also a sorted copy, masks, and the distinct counts.
DEVICE_BYTES_PER_ENTRY, HOST_BYTES_PER_ENTRY = 4, 16
#: The priors come from pooled factors, for which this many cells are read at once.
CELLS_POOLED_AT_ONCE = 3000
#: Cells x genes x sweeps: about a quarter of an hour on one CPU thread.
LONG_RUN = 2e11
FEWEST_EFFECTIVE_DRAWS, LARGEST_RHAT = 50, 1.1
#: Among thousands of parameters, a few fail any diagnostic by chance.
TOLERATED_SHARE = 0.01


def require_enough(n_cells: int, n_genes: int) -> None:
    if n_cells < FEWEST_CELLS or n_genes < FEWEST_GENES:
        raise InputError(
            f"The method 'basics' needs at least {FEWEST_CELLS} cells with counts and "
            f"{FEWEST_GENES} genes besides the spike-ins, but has {n_cells:,} and {n_genes:,}. Use "
            'method="spike_in".'
        )


def check_size(device: Device, n_cells: int, n_genes: int, n_draws: int, n_sweeps: int) -> None:
    entries, draws = n_cells * n_genes, 4 * n_draws * (2 * n_genes + 4 * n_cells)
    pooling = POOLING_BYTES_PER_ENTRY * min(n_cells, CELLS_POOLED_AT_ONCE) * n_genes
    for holder, needed in (
        (device, DEVICE_BYTES_PER_ENTRY * entries + pooling),
        (CpuDevice(), HOST_BYTES_PER_ENTRY * entries + draws),
    ):
        if needed > (free := holder.free_bytes()):
            raise InputError(
                f"The method 'basics' holds all {n_cells:,} x {n_genes:,} counts, zeros included, "
                f"and its draws in memory. That needs {in_words(needed)}, but {holder.describe()} "
                f'has {in_words(free)} free. Choose fewer `genes`, or use method="spike_in" or '
                '"pooled", which stream.'
            )
    if entries * n_sweeps > LONG_RUN:
        warn(
            f"Sampling will pass {n_sweeps:,} times over {n_cells:,} x {n_genes:,} counts, which "
            f"takes one CPU thread about {entries * n_sweeps / LONG_RUN / 4:,.1f} hours. "
            'estimate="mode" is far faster, and so is a choice of fewer `genes`.'
        )


def check_mixing(summaries: dict[str, Summary]) -> bool:
    """Whether the chain has converged. Warns if it has not."""
    for name, summary in summaries.items():
        poor = (summary.ess < FEWEST_EFFECTIVE_DRAWS) | (summary.rhat > LARGEST_RHAT)
        if poor.mean() > TOLERATED_SHARE:
            warn(
                f"The chain of 'basics' has not converged: {np.count_nonzero(poor):,} of "
                f"{poor.size:,} values of {name} have under {FEWEST_EFFECTIVE_DRAWS} effective "
                f"draws or an R-hat over {LARGEST_RHAT}, so their intervals are unreliable. Raise "
                '`n_draws`, `thin` or `burn_in`, or use estimate="mode" or method="spike_in".'
            )
            return False
    return True
