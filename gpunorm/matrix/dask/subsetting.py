"""Some rows and columns of a Dask array, lazily, and without moving entries between blocks."""

from typing import Any

import dask.array as da
import numpy as np

from gpunorm.matrix.subsetting import subset_in_memory


def subset_lazily(X: Any, *masks: np.ndarray) -> Any:
    axes, arguments, chunks = tuple(range(X.ndim)), [], {}
    for axis, mask in enumerate(masks):
        pieces = np.split(mask, np.cumsum(X.chunks[axis])[:-1])
        # Empty blocks trip other libraries, and would be read in vain.
        used = [index for index, piece in enumerate(pieces) if piece.any()] or [0]
        if len(used) < len(pieces):
            X = X.blocks[(*[slice(None)] * axis, used)]
        mask = np.concatenate([pieces[index] for index in used])
        arguments += [da.from_array(mask, chunks=(X.chunks[axis],)), (axis,)]
        chunks[axis] = tuple(int(pieces[index].sum()) for index in used)
    return da.blockwise(
        subset_in_memory, axes, X, axes, *arguments, adjust_chunks=chunks, meta=X._meta
    )
