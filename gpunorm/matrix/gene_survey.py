"""What the genes of a matrix hold, when its antibodies or spike-ins may hold something else."""

import numpy as np

from gpunorm.matrix import _cpu, _cuda
from gpunorm.matrix.counts import Counts
from gpunorm.matrix.entries import N_TEMPORARIES, entries_of, tiles_of
from gpunorm.matrix.flags import FRACTIONAL, HAS_ONE, NEGATIVE
from gpunorm.matrix.gene_sample import sample_of_genes
from gpunorm.matrix.rows import Rows
from gpunorm.matrix.validation import MOST_SAMPLED, Survey


def survey_of_genes(counts: Counts, of_all: Survey) -> Survey:
    """Whole numbers, the usual case, take no further pass."""
    flags = of_all.flags
    if of_all.found & (NEGATIVE | FRACTIONAL) or not _ones_are_in_genes(counts, flags):
        genes = counts.device.asarray(counts.genes)
        flags = counts.stack(lambda rows: _flags(rows, genes))
    return Survey(counts.totals, flags, of_all.totals)


def _ones_are_in_genes(counts: Counts, flags: np.ndarray) -> bool:
    """An antibody's count of 1 must not vouch for genes that were scaled and rounded."""
    cells = np.flatnonzero((flags & HAS_ONE != 0) & (counts.totals > 0))
    if cells.size == 0:
        return True
    return bool((sample_of_genes(counts, cells, MOST_SAMPLED) == 1).getnnz(axis=1).all())


def _flags(rows: Rows, genes: np.ndarray) -> np.ndarray:
    device, xp = rows.device, rows.device.xp

    def of_tile(tile: slice) -> np.ndarray:
        entries, lengths = entries_of(rows[tile]), rows.ends[tile] - rows.starts[tile]
        values, ends = entries.values * genes[entries.genes], xp.cumsum(lengths)
        masked = Rows(device, rows.n_genes, values, entries.genes, ends - lengths, ends)
        return device.kernels(_cpu, _cuda).survey_rows(masked)[1]

    return xp.concatenate([of_tile(tile) for tile in tiles_of(rows, n_arrays=N_TEMPORARIES)])
