"""Changes to where a file's matrices lie, which the AnnData in memory does not show."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse as sp

from gpunorm.base.slices import slices_of
from gpunorm.io.renumbering import renumbered
from gpunorm.matrix import View
from gpunorm.matrix.disk.budget import Budget
from gpunorm.matrix.disk.elements import reading


@dataclass
class Arrangement:
    #: From the input's paths to the output's. They are moved in this order.
    moved: dict[str, str] = field(default_factory=dict)
    #: Further elements, by their paths.
    added: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Blocks:
    """A matrix that is made as it is written."""

    shape: tuple[int, int]
    blocks: Callable[[], Iterator[Any]]


def in_other_genes(matrix: Any, places: np.ndarray, n_genes: int) -> Blocks:
    """With each column at its place, unless that is -1, and zeros in the others."""

    def blocks() -> Iterator[Any]:
        for block in matrix.blocks() if isinstance(matrix, View) else _row_blocks(matrix):
            block = sp.csr_matrix(block)
            is_half = block.dtype == np.float16  # which Numba lacks
            yield renumbered(block.astype(np.float32) if is_half else block, places, n_genes)

    return Blocks((matrix.shape[0], n_genes), blocks)


def _row_blocks(matrix: Any) -> Iterator[Any]:
    row_bytes = matrix.shape[1] * matrix.dtype.itemsize
    for rows in slices_of(matrix.shape[0], max(Budget.current().block // row_bytes, 1)):
        with reading():
            block = matrix[rows]
        yield block
