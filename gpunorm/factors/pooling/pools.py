"""Each group's average profile, and the median ratio of each of its pools to that profile.

Ratios are in units of 1 / mean(scale), in which an average cell has a ratio of 1.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse

from gpunorm.device import Array, Device, offsets_of, slices_of, slices_within, sum_over
from gpunorm.factors.pooling import _cpu, _cuda
from gpunorm.factors.pooling.design import GROUP, Design, Groups, Recipe, plan_arcs, room_for
from gpunorm.factors.pooling.solver import kept_sums
from gpunorm.matrix import Rows
from gpunorm.matrix import _cpu as matrix_cpu
from gpunorm.matrix import _cuda as matrix_cuda
from gpunorm.matrix.disk.budget import require_for_groups
from gpunorm.matrix.row_ops import joined, moved, selected, weighted_gene_sums
from gpunorm.matrix.rows import rows_from_dense
from gpunorm.matrix.scaling import fill_as_stored

#: The working memory for each group and gene, where profiles are dense.
BYTES_PER_DENSE_ENTRY = 40


@dataclass(frozen=True)
class Profiles:
    """The average counts of groups x genes. They are sparse, since groups can be many and small.

    Arguments and results are on the host unless they are dense profiles.
    """

    rows: Rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, groups: slice | np.ndarray) -> "Profiles":
        """Some of the profiles, without a copy of their entries."""
        chosen = groups if isinstance(groups, slice) else self.device.asarray(groups)
        return Profiles(self.rows[chosen])

    @property
    def device(self) -> Device:
        return self.rows.device

    @property
    def n_genes(self) -> int:
        return self.rows.n_genes

    @cached_property
    def lengths(self) -> np.ndarray:
        """Each profile's number of genes with counts."""
        return self.device.to_host(self.rows.ends - self.rows.starts)

    @cached_property
    def totals(self) -> np.ndarray:
        return self.weighted_totals(np.ones(self.n_genes))

    def weighted_totals(self, gene_weights: np.ndarray) -> np.ndarray:
        row_totals = self.device.kernels(matrix_cpu, matrix_cuda).row_totals
        return self.device.to_host(row_totals(self.rows, self.device.asarray(gene_weights)))

    def gene_sums(self, weights: np.ndarray) -> np.ndarray:
        """Each gene's sum over the profiles, each times its weight."""
        on_device, everyone = self.device.asarray(weights, np.float64), np.array([0, len(self)])
        return self.device.to_host(weighted_gene_sums(self.rows, on_device, everyone)[0])

    def gene_sums_of_squares(self, weights: np.ndarray) -> np.ndarray:
        starts, ends = map(self.device.to_host, (self.rows.starts, self.rows.ends))

        def of_block(block: slice) -> np.ndarray:
            rows, first, end = self.rows[block], starts[block].min(), ends[block].max()
            squares = self.device.xp.square(rows.values[first:end], dtype=np.float64)
            arrays = squares, rows.genes[first:end], rows.starts - first, rows.ends - first
            return Profiles(Rows(self.device, self.n_genes, *arrays)).gene_sums(weights[block])

        return sum_over(self.device, of_block, self.sparse_blocks())

    def averaged(self, sizes: np.ndarray, owners: np.ndarray) -> "Profiles":
        """For each owner, numbered from 0, the average over the cells of its groups."""
        device, dtype = self.device, self.rows.values.dtype
        order = np.argsort(owners, kind="stable")
        most_entries = np.minimum(np.bincount(owners, self.lengths), self.n_genes)
        n_entries = int(self.lengths.sum() + most_entries.sum())
        require_for_groups(len(self), (dtype.itemsize + 4) * n_entries)
        weights = device.asarray((sizes / np.bincount(owners, sizes)[owners])[order])
        rows, offsets = self[order].rows, offsets_of(np.bincount(owners))

        def of_block(block: slice) -> Rows:
            members = slice(offsets[block.start], offsets[block.stop])
            own = offsets[block.start : block.stop + 1] - members.start
            sums = weighted_gene_sums(rows[members], weights[members], own)
            return rows_from_dense(device, sums.astype(dtype, copy=False))[0]

        blocks = self.dense_blocks(self.n_genes, len(most_entries))
        return Profiles(joined(device, map(of_block, blocks), int(most_entries.sum())))

    def dense(self, columns: Array | None = None, width: int | None = None) -> Array:
        """The profiles in float64. `columns`, on the device, chooses genes as `columns_of` does."""
        xp = self.device.xp
        out = xp.empty((len(self), self.n_genes if width is None else width))
        columns = xp.arange(self.n_genes, dtype=np.int32) if columns is None else columns
        fill_as_stored(self.rows, columns, out)
        return out

    def on_host(self) -> scipy.sparse.csr_array:
        """A copy of the profiles on the host, in float64."""
        rows = selected(self.rows, None, self.n_genes)
        values, genes = map(self.device.to_host, (rows.values, rows.genes))
        arrays = values.astype(np.float64, copy=False), genes, offsets_of(self.lengths)
        return scipy.sparse.csr_array(arrays, shape=(len(self), self.n_genes))

    def dense_blocks(self, width: int, n_groups: int | None = None) -> list[slice]:
        most = self.device.tile_bytes() // (BYTES_PER_DENSE_ENTRY * width)
        return slices_of(len(self) if n_groups is None else n_groups, most)

    def sparse_blocks(self) -> list[slice]:
        return slices_within(self.lengths, self.device.tile_bytes() // 24)


@dataclass(frozen=True)
class Pools:
    #: For each of `Groups.cells`, on their device: the sum of (median - size) over its pools.
    excess: Array
    #: For each group, whether it has any pool and any kept gene; and the `kept_sums`.
    usable: np.ndarray
    kept_sums: np.ndarray
    #: Each gene's sum of count x (count - 1), if the pass took it.
    pairs: np.ndarray | None


def measure_pools(
    design: Design, groups: Groups, pooled: np.ndarray, scales: Array, mean_scales: np.ndarray
) -> tuple[Profiles, Pools]:
    """Measures all groups' profiles, and the `pooled` ones' pools. `scales` follow their cells."""
    counts, pool_sizes, all_offsets = design.counts, design.pool_sizes, groups.offsets
    # Batches multiply the profiles, and only scran's answer needs them in full precision.
    dtype = np.dtype(np.float64 if design.batches is None else np.float32)
    # Genes differ so much in abundance that the profiles have at most about this many entries.
    depths = groups.means(groups.of_members(counts.totals)) * groups.sizes
    n_entries = int((depths * counts.n_genes / (depths + counts.n_genes)).sum())
    n_bytes = (dtype.itemsize + 4) * n_entries
    require_for_groups(len(groups), n_bytes * 3 // 2)  # with room to work on them
    of_cells, of_profiles = groups.device, room_for(counts.device, n_bytes)
    genes = counts.device.asarray(counts.genes)
    recipe = Recipe(genes, design.min_mean, dtype, design.expects_dispersions)

    def measure(rows: Rows, block: slice, *weights: Array) -> tuple[Sequence[Rows], Pools]:
        device, kernels = rows.device, rows.device.kernels(_cpu, _cuda)
        offsets = all_offsets[block.start : block.stop + 1] - all_offsets[block.start]
        measured = kernels.measure_profiles(rows, weights[0], offsets, mean_scales[block], recipe)
        sums = kept_sums(measured.kept)
        arcs = plan_arcs(offsets, sums[0].astype(np.int64) * pooled[block], pool_sizes)
        medians = kernels.pool_medians(rows, weights[1], measured.kept, arcs, pool_sizes)
        excess = of_cells.fetch(kernels.pool_excess(device, medians, arcs, pool_sizes), device)
        usable = np.bincount(arcs[:, GROUP], minlength=len(offsets) - 1) > 0
        profiles = [moved(part, of_profiles) for part in measured.profiles]
        return profiles, Pools(excess, usable, sums, measured.pairs)

    def profiles_in_parts() -> Iterator[Rows]:
        weights = 1 / scales, groups.for_cells(mean_scales) / scales
        per_group = BYTES_PER_DENSE_ENTRY * counts.n_genes
        for profiles, pools in counts.map_groups(
            measure, groups.cells, all_offsets, *weights, bytes_per_group=per_group
        ):
            parts.append(pools)
            yield from profiles

    parts: list[Pools] = []
    profiles = Profiles(joined(of_profiles, profiles_in_parts(), n_entries))
    pairs = [part.pairs for part in parts if part.pairs is not None]
    return profiles, Pools(
        of_cells.xp.concatenate([part.excess for part in parts]),
        np.concatenate([part.usable for part in parts]),
        np.hstack([part.kept_sums for part in parts]),
        np.sum(pairs, axis=0) if pairs else None,
    )
