"""Work on chunks of rows: copying some genes, moving and joining, and sums over cells."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpunorm.base.slices import offsets_of, slices_of
from gpunorm.device import Array, Device
from gpunorm.matrix import _cpu, _cuda
from gpunorm.matrix.checks.structure import refuse
from gpunorm.matrix.rows import Rows, columns_of

# Copies some genes of some rows, so that later work does not have to skip the others.


def selected(rows: Rows, columns: Array | None, width: int) -> Rows:
    """New rows of `width` genes, whose entries lie one after another in their former order.

    `columns` is on the device: each gene's new number or -1, as from `columns_of`. None keeps all.
    To choose rows, pass `rows[cells]`.
    """
    xp, offsets = rows.device.xp, device_offsets(rows.device, selected_lengths(rows, columns))
    n_entries = int(offsets[-1])  # synchronizes
    values, genes = xp.empty(n_entries, rows.values.dtype), xp.empty(n_entries, np.int32)
    result = Rows(rows.device, width, values, genes, offsets[:-1], offsets[1:])
    copy_selected(rows, columns, result)
    return result


def selected_lengths(rows: Rows, columns: Array | None) -> Array:
    """How many entries of each row are chosen. Also checks the genes that `columns` is read at."""
    if columns is None or len(rows) == 0:
        return rows.ends - rows.starts
    lengths = _kernels(rows).count_chosen(rows, columns)
    if int(lengths.min()) < 0:  # synchronizes
        refuse("its indices are out of range")
    return lengths


def copy_selected(rows: Rows, columns: Array | None, out: Rows) -> None:
    """Into rows that have the `selected_lengths`."""
    if len(out.values) and len(rows):
        columns = rows.device.xp.empty(0, np.int32) if columns is None else columns
        _kernels(rows).copy_chosen(rows, columns, out)


def columns_of_mask(device: Device, genes: np.ndarray) -> Array | None:
    return None if genes.all() else device.asarray(columns_of(np.flatnonzero(genes), len(genes)))


def device_offsets(device: Device, lengths: Array) -> Array:
    offsets = device.xp.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = device.xp.cumsum(lengths)
    return offsets


def _kernels(rows: Rows) -> Any:
    return rows.device.kernels(_cpu, _cuda)


# Moves and joins rows that own their entries, which lie one row after another.


def moved(rows: Rows, device: Device) -> Rows:
    arrays = {name: device.fetch(each, rows.device) for name, each in rows.arrays._asdict().items()}
    return replace(rows, device=device, **arrays)


def joined(device: Device, parts: Iterable[Rows], expected: int = 0) -> Rows:
    """On the host, where only the pages in use count, room for the `expected` entries is taken at
    once and grows in place. So the entries are never held twice."""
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
    return Rows(device, n_genes, values, genes, offsets[:-1], offsets[1:])


# Sums over groups of rows, cut into segments so that even one group occupies a whole device.


@dataclass(frozen=True)
class Segments:
    """Segment s is the rows from `offsets[s]` up to `offsets[s + 1]`, of the group `groups[s]`."""

    offsets: np.ndarray
    groups: np.ndarray


def sums_by_group(
    device: Device,
    offsets: np.ndarray,
    shape: tuple[int, ...],
    add_up: Callable[[np.ndarray, Array], None],
) -> Array:
    """Groups x `shape`, where group g is the rows from `offsets[g]` up to `offsets[g + 1]`.

    `add_up(offsets, sums)` does the same for some segments, into zeroed sums. How a group is cut
    and added depends on its length alone, and so does the rounding.
    """
    kernels = device.kernels(_cpu, _cuda)
    segments = _cut(offsets, kernels.ROWS_PER_SEGMENT, kernels.MOST_SEGMENTS)
    totals = device.xp.zeros((len(offsets) - 1, *shape))
    for part in slices_of(len(segments.groups), device.chunk_bytes() // (2 * totals[0].nbytes)):
        sums = device.xp.zeros((part.stop - part.start, *shape))
        add_up(segments.offsets[part.start : part.stop + 1], sums)
        kernels.add_segments(device, sums, segments.groups[part], totals)
        del sums  # so that the next part can take its memory
    return totals


def _cut(offsets: np.ndarray, rows_per_segment: int, most_per_group: int) -> Segments:
    lengths = np.diff(offsets)
    in_group = np.minimum(-(-lengths // rows_per_segment), most_per_group)
    groups = np.repeat(np.arange(len(lengths)), in_group)
    index = np.arange(len(groups)) - offsets_of(in_group)[groups]
    starts = offsets[groups] + index * lengths[groups] // in_group[groups]
    return Segments(np.append(starts, offsets[-1]).astype(np.int64), groups)


# Each gene's sum over some rows.


def weighted_gene_sums(rows: Rows, weights: Array, offsets: np.ndarray) -> Array:
    """Groups x genes, where group g is the rows from `offsets[g]` up to `offsets[g + 1]`."""
    add_up = partial(rows.device.kernels(_cpu, _cuda).weighted_gene_sums, rows, weights)
    return sums_by_group(rows.device, offsets, (rows.n_genes,), add_up)


def gene_totals(rows: Rows) -> Array:
    return weighted_gene_sums(rows, rows.device.xp.ones(len(rows)), np.array([0, len(rows)]))[0]
