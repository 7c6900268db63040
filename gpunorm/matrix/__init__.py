"""Matrices in any storage as chunks of rows; transforms of them; and views, which join the two."""

from gpunorm.matrix.counts import Counts, evenly, map_sample, rows_on_host
from gpunorm.matrix.opening import as_counts
from gpunorm.matrix.row_ops import selected, sums_by_group, weighted_gene_sums
from gpunorm.matrix.rows import Entries, Rows, columns_of
from gpunorm.matrix.scaling import divided, stored
from gpunorm.matrix.source import CellArrays, Matrix, RowMatrix
from gpunorm.matrix.view import Chunk, Entrywise, SparseTransform, Transform, View
