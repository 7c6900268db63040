"""Sparse rows as flat lists of entries, for methods that are written in array operations."""

from dataclasses import dataclass

import numpy as np

from gpunorm.base.slices import slices_within
from gpunorm.device import Array, Device
from gpunorm.matrix.rows import Rows

#: About this many arrays of a tile's size are alive at once in work on its entries.
N_TEMPORARIES = 16


@dataclass(frozen=True)
class Entries:
    """Values may be zero."""

    rows: Array
    genes: Array
    values: Array  # float64
    #: Their places in `Rows.values`.
    places: Array


def entries_of(rows: Rows) -> Entries:
    xp = rows.device.xp
    ends = xp.cumsum(rows.ends - rows.starts)
    owners = owners_of(rows.device, ends)
    places = xp.arange(len(owners)) + (rows.ends - ends)[owners]
    return Entries(owners, rows.genes[places], rows.values[places].astype(np.float64), places)


def owners_of(device: Device, ends: Array) -> Array:
    """For each item of consecutive runs that end at `ends`, its run."""
    # Not `bincount`: on a GPU, each of its blocks would hold a bin for every item.
    marks = device.xp.zeros(int(ends[-1]) + 1, np.int32)  # synchronizes
    device.xp.add.at(marks, ends, 1)
    return device.xp.cumsum(marks[:-1])


def tiles_of(rows: Rows, numbers_per_row: int = 0, n_arrays: int = 1) -> list[slice]:
    """Slices of rows whose entries, and further numbers, make arrays of a handy size."""
    lengths = rows.device.to_host(rows.ends - rows.starts)
    return slices_within(8 * n_arrays * (lengths + numbers_per_row), rows.device.tile_bytes())
