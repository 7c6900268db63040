"""Each group's average profile, and the median ratio of each of its pools to that profile.

Ratios are in units of 1 / mean(scale), in which an average cell has a ratio of 1.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from gpunorm.base.slices import offsets_of
from gpunorm.device import Array, Device
from gpunorm.factors.pooling import _cpu, _cuda
from gpunorm.factors.pooling.arcs import GROUP, plan_arcs
from gpunorm.factors.pooling.groups import Groups
from gpunorm.matrix import Counts, Rows
from gpunorm.matrix.disk.budget import require_for_groups
from gpunorm.matrix.gene_sums import weighted_gene_sums
from gpunorm.matrix.rows import rows_from_dense

# The arrays with one entry for each group and gene.
BYTES_PER_PROFILE_ENTRY = 64
# The sparse profiles, and the two copies that the refined method makes.
BYTES_PER_KEPT_ENTRY = 36


@dataclass(frozen=True)
class Pools:
    #: Groups x genes. Sparse, so that many small groups take no more room than their counts.
    profiles: scipy.sparse.csr_array
    #: For each of `Groups.cells`, the sum of (median - size) over the pools that hold it.
    excess: np.ndarray
    #: For each group, whether it has any pool and any kept gene.
    usable: np.ndarray


def measure_pools(
    counts: Counts,
    groups: Groups,
    pooled: np.ndarray,
    scales: np.ndarray,
    mean_scales: np.ndarray,
    pool_sizes: np.ndarray,
    min_mean: float,
) -> Pools:
    """Only the `pooled` groups get pools. `scales` are those of `groups.cells`; sizes ascend."""
    n_entries = _expected_entries(groups, counts)
    require_for_groups(len(groups.sizes), BYTES_PER_KEPT_ENTRY * n_entries)
    gene_mask, all_offsets = counts.device.asarray(counts.genes), groups.offsets

    def measure(rows: Rows, block: slice, cell_weights: Array) -> Pools:
        device, xp = rows.device, rows.device.xp
        kernels = device.kernels(_cpu, _cuda)
        offsets = all_offsets[block.start : block.stop + 1] - all_offsets[block.start]
        sums = weighted_gene_sums(rows, cell_weights, offsets)
        shares = sums * gene_mask / device.asarray(np.diff(offsets))[:, None]
        profiles = shares * device.asarray(mean_scales[block])[:, None]

        kept = profiles >= min_mean
        columns = xp.where(kept, xp.cumsum(kept, axis=1) - 1, -1).astype(np.int32)
        gene_weights = 1 / xp.where(kept, shares, 1.0)
        arcs = plan_arcs(offsets, device.to_host(kept.sum(axis=1)) * pooled[block], pool_sizes)
        medians = kernels.pool_medians(rows, cell_weights, gene_weights, columns, arcs, pool_sizes)
        excess = kernels.pool_excess(device, medians, arcs, pool_sizes)
        usable = np.isin(np.arange(len(offsets) - 1), arcs[:, GROUP])
        return Pools(_sparse_on_host(device, profiles), device.to_host(excess), usable)

    parts = counts.map_groups(
        measure,
        groups.cells,
        groups.offsets,
        1 / scales,
        bytes_per_group=BYTES_PER_PROFILE_ENTRY * counts.n_genes,
    )
    return _joined(parts, counts.n_genes)


def _joined(parts: Iterable[Pools], n_genes: int) -> Pools:
    """The profiles of many batches are too large to be held twice, so they grow in place."""
    values, genes, small = bytearray(), bytearray(), []
    for part in parts:
        values += part.profiles.data.astype(np.float64, copy=False).data
        genes += part.profiles.indices.astype(np.int32, copy=False).data
        small.append((np.diff(part.profiles.indptr), part.excess, part.usable))
    lengths, excess, usable = map(np.concatenate, zip(*small, strict=True))
    offsets = offsets_of(lengths)
    offsets = offsets.astype(np.int32 if offsets[-1] < 2**31 else np.int64)
    arrays = np.frombuffer(values), np.frombuffer(genes, np.int32), offsets
    return Pools(scipy.sparse.csr_array(arrays, shape=(len(lengths), n_genes)), excess, usable)


def _expected_entries(groups: Groups, counts: Counts) -> int:
    """Of the profiles. Genes differ so much in abundance that a group sees at most about this."""
    totals = np.add.reduceat(counts.totals[groups.cells], groups.offsets[:-1])
    return int((totals * counts.n_genes / (totals + counts.n_genes)).sum())


def _sparse_on_host(device: Device, profiles: Array) -> scipy.sparse.csr_array:
    rows, _ = rows_from_dense(device, profiles)
    values, genes, ends = map(device.to_host, (rows.values, rows.genes, rows.ends))
    offsets = np.append(0, ends).astype(np.int32)
    return scipy.sparse.csr_array((values, genes, offsets), shape=profiles.shape)
