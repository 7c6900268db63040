"""A chunk's products with a few vectors, by dense tiles. On a GPU, these beat sparse ones."""

import numpy as np

from gpunorm.device import Array
from gpunorm.device.base import sum_over
from gpunorm.matrix.view import Chunk


def projected(vectors: Array, origin: Array, chunk: Chunk) -> Array:
    """values @ vectors - origin, in float32 as they are."""
    device = chunk.rows.device
    parts = device.map(lambda part: chunk[part].tile() @ vectors - origin, chunk.parts())
    return device.xp.concatenate(parts)


def scatter_times(vectors: Array, origin: Array, chunk: Chunk, weights: Array) -> Array:
    """values' @ (weights * projected), in float64."""

    def term(part: slice) -> Array:
        tile = chunk[part].tile()
        return (tile.T @ (weights[part, None] * (tile @ vectors - origin))).astype(np.float64)

    return sum_over(chunk.rows.device, term, chunk.parts())
