"""DESeq's median of ratios."""

from dataclasses import dataclass, replace

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.options import (
    GeneOption,
    require_choice,
)
from gpunorm.device import Array
from gpunorm.factors.ratios.tiles import Tile, entries_at, for_tiles
from gpunorm.matrix import Counts, Rows
from gpunorm.matrix.gene_sums import gene_totals
from gpunorm.stats.detection import cells_per_gene
from gpunorm.stats.fit import FactorFit, InVar
from gpunorm.stats.sizes import cells_with_counts, centred, in_genes, warn_if_depth_is_left

VARIANTS = ("poscounts", "plain", "nonzero")


@dataclass(frozen=True)
class DeseqFactors(FactorFit):
    #: The geometric mean with which a gene's counts are compared; 0 for a gene that is not used.
    reference: InVar


def deseq_size_factors(
    counts: Counts, *, variant: str = "poscounts", genes: GeneOption = None
) -> DeseqFactors:
    """Each cell's median ratio of its non-zero counts to their genes' geometric means.

    Anders and Huber (2010), Genome Biology 11:R106.

    Parameters
    ----------
    variant
        In the geometric means, `"poscounts"` takes zeros as 1, and `"nonzero"` skips them.
        `"plain"` uses only the genes without a zero.
    genes
        A boolean mask or column numbers: the genes to use.
    """
    require_choice(variant, VARIANTS, "variant")
    counts = in_genes(counts, genes)
    n_cells = len(cells_with_counts(counts))
    n_detected = cells_per_gene(counts, counts.totals > 0) * counts.genes
    log_sums = counts.device.to_host(counts.sum(_sums_of_logs))
    usable = n_detected >= (n_cells if variant == "plain" else 1)
    if not usable.any():
        raise InputError(
            'Every gene is zero in some cell, which leaves none for variant="plain". Use '
            'variant="poscounts", or method="pooled", which is made for sparse counts.'
        )
    reference = usable * np.exp(
        log_sums / (np.maximum(n_detected, 1) if variant == "nonzero" else n_cells)
    )
    mask, on_device = counts.device.asarray(usable), counts.device.asarray(reference)
    medians = counts.stack(
        lambda rows: for_tiles(lambda tile: _median_ratios(tile, on_device), rows, mask),
    )
    warn_if_depth_is_left(medians, counts.totals, "deseq")
    return DeseqFactors(centred(medians), reference)


def _sums_of_logs(rows: Rows) -> Array:
    logs = rows.device.xp.log(rows.values + (rows.values == 0), dtype=np.float64)
    return gene_totals(replace(rows, values=logs))


def _median_ratios(tile: Tile, reference: Array) -> Array:
    xp, detected = tile.device.xp, tile.values > 0
    ratios = xp.sort(xp.where(detected, tile.values / reference.take(tile.genes), np.inf), axis=1)
    n_ratios = detected.sum(axis=1)
    lower, upper = (entries_at(tile, ratios, (n_ratios - half) // 2)[:, 0] for half in (1, 0))
    return xp.where(n_ratios > 0, xp.sqrt(lower * upper), 0)
