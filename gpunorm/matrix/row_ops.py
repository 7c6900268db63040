"""Work on chunks of rows: copying some genes, moving and joining, and sums over cells."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from gpunorm.device import Array, Device, offsets_of, slices_of
from gpunorm.matrix import _cpu, _cuda
from gpunorm.matrix.checks.structure import refuse
from gpunorm.matrix.rows import Rows, columns_of


def selected(rows: Rows, columns: Array | None, width: int) -> Rows:
    """New rows of `width` genes, whose entries lie one after another in their former order.

    `columns` is on the device: each gene's new number or -1, as from `columns_of`. None keeps all.
    To choose rows, pass `rows[cells]`.
    """
    result = empty_rows(rows, selected_lengths(rows, columns), width)
    copy_selected(rows, columns, result)
    return result


def chosen_entries(rows: Rows, columns: Array) -> Rows:
    """A few rows without the genes whose `columns` are -1. The others keep their numbers."""
    xp = rows.device.xp
    numbers = xp.where(columns < 0, columns, xp.arange(rows.n_genes, dtype=np.int32))
    if rows.device.kind != "cpu":
        return selected(rows, numbers, rows.n_genes)
    room = empty_rows(rows, rows.ends - rows.starts, rows.n_genes)  # which spares counting them
    _cpu.list_chosen(rows.numba_arrays, numbers, room.values, room.genes, room.ends)
    return replace(room, values=room.values[: room.ends[-1]], genes=room.genes[: room.ends[-1]])


def empty_rows(like: Rows, lengths: Array, n_genes: int) -> Rows:
    """Room for rows of these lengths, with the device and the type of values of `like`."""
    xp, offsets = like.device.xp, device_offsets(like.device, lengths)
    n_entries = int(offsets[-1])  # synchronizes
    values, genes = xp.empty(n_entries, like.values.dtype), xp.empty(n_entries, np.int32)
    return Rows.of(like.device, n_genes, values, genes, offsets)


def selected_lengths(rows: Rows, columns: Array | None) -> Array:
    """How many entries of each row are chosen. Also checks the genes that `columns` is read at."""
    if columns is None or len(rows) == 0:
        return rows.ends - rows.starts
    lengths = rows.device.kernels(_cpu, _cuda).count_chosen(rows, columns)
    if int(lengths.min()) < 0:  # synchronizes
        refuse("its indices are out of range")
    return lengths


def copy_selected(rows: Rows, columns: Array | None, out: Rows) -> None:
    """Copies the chosen entries into rows that have the `selected_lengths`."""
    if len(out.values) and len(rows):
        columns = rows.device.xp.empty(0, np.int32) if columns is None else columns
        rows.device.kernels(_cpu, _cuda).copy_chosen(rows, columns, out)


def columns_of_mask(device: Device, genes: np.ndarray) -> Array | None:
    """Each gene's new number or -1, on the device; or None if the mask keeps all genes."""
    return None if genes.all() else device.asarray(columns_of(np.flatnonzero(genes), len(genes)))


def device_offsets(device: Device, lengths: Array) -> Array:
    offsets = device.xp.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = device.xp.cumsum(lengths)
    return offsets


def moved(rows: Rows, device: Device) -> Rows:
    arrays = {name: device.fetch(each, rows.device) for name, each in rows.arrays._asdict().items()}
    return replace(rows, device=device, **arrays)


def joined(device: Device, parts: Iterable[Rows], expected: int = 0) -> Rows:
    """Joins rows that own their entries, which lie one row after another.

    On the host, where only the pages in use count, room for the `expected` entries is taken at once
    and grows in place. So the entries are never held twice.
    """
    xp, on_device = device.xp, (moved(part, device) for part in parts)
    if device.kind != "cpu":
        held = list(on_device)
        n_genes, lengths = held[0].n_genes, [part.ends - part.starts for part in held]
        values = xp.concatenate([part.values for part in held])
        genes = xp.concatenate([part.genes for part in held])
    else:
        lengths, filled = [], 0
        for part in on_device:
            if not lengths:
                n_genes = part.n_genes
                values, genes = np.empty(expected, part.values.dtype), np.empty(expected, np.int32)
            lengths.append(part.ends - part.starts)
            for whole, piece in (values, part.values), (genes, part.genes):
                if filled + len(piece) > len(whole):
                    whole.resize(filled + len(piece), refcheck=False)
                whole[filled : filled + len(piece)] = piece
            filled += len(part.values)
        values, genes = values[:filled], genes[:filled]
    offsets = device_offsets(device, xp.concatenate(lengths))
    return Rows.of(device, n_genes, values, genes, offsets)


def sums_by_group(
    device: Device,
    offsets: np.ndarray,
    shape: tuple[int, ...],
    add_up: Callable[[np.ndarray, Array], None],
) -> Array:
    """The sums of each group, as groups x `shape`. Each offset is the first row of a group.

    Groups are cut into segments, so that even one occupies a whole device. `add_up(offsets, sums)`
    adds up some segments, into zeroed sums. How a group is cut and added depends on its length
    alone, and so does the rounding.
    """
    kernels = device.kernels(_cpu, _cuda)
    bounds, groups = _segments(offsets, kernels.ROWS_PER_SEGMENT, kernels.MOST_SEGMENTS)
    totals = device.xp.zeros((len(offsets) - 1, *shape))
    for part in slices_of(len(groups), device.chunk_bytes() // (2 * totals[0].nbytes)):
        sums = device.xp.zeros((part.stop - part.start, *shape))
        add_up(bounds[part.start : part.stop + 1], sums)
        kernels.add_segments(device, sums, groups[part], totals)
        del sums  # so that the next part can take its memory
    return totals


def add_by_group(
    device: Device, offsets: np.ndarray, add_up: Callable[[np.ndarray, Array], None], totals: Array
) -> None:
    """Adds the `sums_by_group` to a table, without making another of its size."""
    lengths = np.diff(offsets)
    if lengths.max() <= device.kernels(_cpu, _cuda).ROWS_PER_SEGMENT:
        add_up(offsets.astype(np.int64), totals)
        return
    present = np.flatnonzero(lengths)
    bounds = np.append(offsets[present], offsets[-1])
    totals[device.asarray(present)] += sums_by_group(device, bounds, totals.shape[1:], add_up)


def _segments(offsets: np.ndarray, length: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The offsets of the segments, and their groups. A group has at `most` so many."""
    lengths = np.diff(offsets)
    in_group = np.minimum(-(-lengths // length), most)
    groups = np.repeat(np.arange(len(lengths)), in_group)
    index = np.arange(len(groups)) - offsets_of(in_group)[groups]
    starts = offsets[groups] + index * lengths[groups] // in_group[groups]
    return np.append(starts, offsets[-1]).astype(np.int64), groups


def weighted_gene_sums(rows: Rows, weights: Array, offsets: np.ndarray) -> Array:
    """Each gene's weighted sum, as groups x genes. Each offset is the first row of a group."""
    add_up = partial(rows.device.kernels(_cpu, _cuda).weighted_gene_sums, rows, weights)
    return sums_by_group(rows.device, offsets, (rows.n_genes,), add_up)


def gene_totals(rows: Rows) -> Array:
    return weighted_gene_sums(rows, rows.device.xp.ones(len(rows)), np.array([0, len(rows)]))[0]
