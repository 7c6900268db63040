"""Copies some cells and genes of an h5ad file or a zarr store, a block at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from anndata.io import read_elem

from gpunorm.base.slices import slices_of, slices_within
from gpunorm.io.writers.copying import copy_element, write_in_place
from gpunorm.io.writers.saving import writing
from gpunorm.matrix.disk.blocks import encoding_of, write_blocks
from gpunorm.matrix.disk.budget import Budget
from gpunorm.matrix.disk.elements import reading
from gpunorm.matrix.disk.writer import Writer

Masks = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Subset:
    """Masks of what is kept."""

    cells: np.ndarray
    genes: np.ndarray
    #: None keeps all genes of `raw`.
    raw_genes: np.ndarray | None


def write_subset(root: Any, subset: Subset, path: Path, replaced: dict[str, Any]) -> None:
    """`replaced` has new values for elements, by their paths."""
    aligned = dict(_aligned_elements(root, subset))
    with writing(path) as writer:
        copy_element(writer, "", root, {}, leave_out={*aligned, *replaced})
        for name, value in replaced.items():
            writer.start(write_in_place, name, value, {})
        for name, masks in aligned.items():
            _write_part(writer, name, root[name], masks)


def _aligned_elements(root: Any, subset: Subset) -> Iterator[tuple[str, Masks]]:
    """The paths of those that follow the cells or genes, with a mask for each such axis."""
    cells, genes = subset.cells, subset.genes
    of_raw = () if subset.raw_genes is None else (subset.raw_genes,)
    elements = {"X": (cells, genes), "obs": (cells,), "var": (genes,)}
    mappings = {"layers": (cells, genes), "obsm": (cells,), "varm": (genes,)}
    mappings |= {"obsp": (cells, cells), "varp": (genes, genes)}
    if hasattr(root.get("raw"), "keys"):
        elements |= {"raw/X": (cells, *of_raw), "raw/var": of_raw}
        mappings |= {"raw/varm": of_raw}
    for mapping, masks in mappings.items():
        elements |= {f"{mapping}/{name}": masks for name in root.get(mapping, ())}
    for name, masks in elements.items():
        if masks and name in root and root[name].attrs.get("encoding-type") != "null":
            yield name, masks


def _write_part(writer: Writer, name: str, element: Any, masks: Masks) -> None:
    encoding = element.attrs.get("encoding-type")
    if encoding in ("csr_matrix", "csc_matrix"):
        _write_sparse(writer, name, element, masks, encoding.removesuffix("_matrix"))
    elif not hasattr(element, "keys") and element.dtype.kind in "biufc":
        shape = (*(int(mask.sum()) for mask in masks), *element.shape[len(masks) :])
        write_blocks(writer, name, _dense_blocks(element, masks), shape, _compression_of(element))
    else:
        with reading():
            value = read_elem(element)
        writer.start(write_in_place, name, _part_of(value, masks), {})


def _part_of(value: Any, masks: Masks) -> Any:
    return value[masks[0]] if len(masks) == 1 or masks[1].all() else value[masks[0]][:, masks[1]]


def _dense_blocks(array: Any, masks: Masks) -> Iterator[np.ndarray]:
    row_bytes = max(math.prod(array.shape[1:]) * array.dtype.itemsize, 1)
    for rows in slices_of(array.shape[0], Budget.current().block // row_bytes):
        with reading():
            block = array[rows]
        yield _part_of(block, (masks[0][rows], *masks[1:]))


def _write_sparse(writer: Writer, name: str, group: Any, masks: Masks, layout: str) -> None:
    """A CSC matrix is written as the CSR matrix of its transpose, which has the same arrays."""
    both = masks if len(masks) == 2 else (masks[0], np.ones(group.attrs["shape"][1], bool))
    major, minor = both if layout == "csr" else both[::-1]
    values, indices = group["data"], group["indices"]
    with reading():
        offsets = group["indptr"][:].astype(np.int64)

    def compute() -> Iterator[Any]:
        costs = np.diff(offsets) * (values.dtype.itemsize + indices.dtype.itemsize)
        for rows in slices_within(costs, Budget.current().block):
            entries = slice(offsets[rows.start], offsets[rows.stop])
            own = offsets[rows.start : rows.stop + 1] - entries.start
            with reading():
                arrays = values[entries], indices[entries], own
                block = scipy.sparse.csr_matrix(arrays, (len(own) - 1, len(minor)))
            yield _part_of(block, (major[rows], minor))

    write_blocks(
        writer, name, compute(), (int(major.sum()), int(minor.sum())), _compression_of(values)
    )
    encoding = encoding_of(layout, (int(both[0].sum()), int(both[1].sum())))
    writer.start(lambda root: root[name].attrs.update(encoding))


def _compression_of(array: Any) -> dict[str, Any]:
    """That of an HDF5 dataset. A zarr store is always compressed."""
    kind = getattr(array, "compression", None)
    return {"compression": kind} if kind in ("gzip", "lzf") else {}
