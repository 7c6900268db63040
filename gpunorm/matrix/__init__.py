"""Matrices in any storage as chunks of rows; transforms of them; and views, which join the two."""

from gpunorm.matrix.counts import Counts
from gpunorm.matrix.opening import as_counts
from gpunorm.matrix.rows import Rows
from gpunorm.matrix.source import Matrix, RowMatrix
from gpunorm.matrix.view import View

__all__ = ["Counts", "Matrix", "RowMatrix", "Rows", "View", "as_counts"]
