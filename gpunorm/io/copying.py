"""Copies of the input, with which an output starts: of its files, or element by element."""

import json
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import zarr

from gpunorm.base.progress import step
from gpunorm.base.settings import ThreadPool, settings
from gpunorm.device.base import background
from gpunorm.io.h5ad import Input
from gpunorm.io.output import temporary_beside
from gpunorm.matrix import View
from gpunorm.matrix.disk.budget import Budget
from gpunorm.matrix.disk.files import dense_blocks, explaining, reading
from gpunorm.matrix.disk.writing import Writer, create_array, hdf5_writer, write_blocks, write_rows
from gpunorm.matrix.subset import Subset


def copy_element(
    writer: Writer, path: str, element: Any, options: dict[str, Any], leave_out: Any = ()
) -> None:
    """Copies an element, known to anndata or not, to HDF5 or zarr. `path` is "" for the root."""
    if hasattr(element, "keys"):
        if path:
            writer.start(lambda root: root.require_group(path))
        for name in element:
            child = f"{path}/{name}".lstrip("/")
            if child not in leave_out:
                with reading():
                    member = element[name]
                copy_element(writer, child, member, options, leave_out)
    elif element.shape and element.dtype.kind in "biufc":
        writer.start(create_array, path, element.shape, element.dtype, options)
        start = 0
        for block in dense_blocks(element, Budget.current().block) if element.size else ():
            writer.start(write_rows, path, start, block)
            start += len(block)
    else:
        writer.start(_converting(path)(write_in_place), path, _read_small(element), {})
    writer.start(write_attributes, path, dict(element.attrs))


def _read_small(array: Any) -> Any:
    """Reads text, records and scalars, which each format stores in its own way."""
    with reading(), warnings.catch_warnings():
        warnings.simplefilter("ignore", anndata.OldFormatWarning)
        if "encoding-type" in array.attrs:
            return anndata.io.read_elem(array)
        is_text = isinstance(array, h5py.Dataset) and h5py.check_string_dtype(array.dtype)
        values = np.asarray((array.asstr("utf-8") if is_text else array)[()])
    if values.dtype.kind in "OUT":
        return values.astype(object) if values.ndim else str(values.item())
    return values if values.ndim else values[()]


def _converting(path: str) -> Any:
    remedy = "Write the output in the input's format, without --compression."
    return explaining(f"The input's element /{path} cannot be converted", OSError, remedy=remedy)


def write_in_place(root: Any, path: str, value: Any, options: dict[str, Any]) -> None:
    parent, _, name = path.rpartition("/")
    anndata.io.write_elem(root[parent] if parent else root, name, value, dataset_kwargs=options)


def make_room(root: Any, path: str) -> None:
    parent = path.rpartition("/")[0] and path.partition("/")[0]
    if parent and parent not in root:
        write_in_place(root, parent, {}, {})
    elif path in root:
        del root[path]


def write_attributes(root: Any, path: str, attributes: dict[str, Any]) -> None:
    target = root[path] if path else root
    convert = _for_hdf5 if isinstance(root, h5py.Group) else _for_zarr
    with _converting(path):
        target.attrs.update({name: convert(value) for name, value in attributes.items()})


def _for_zarr(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_for_zarr(item) for item in value]
    if isinstance(value, h5py.Empty):
        return None
    return value.decode() if isinstance(value, bytes) else value


def _for_hdf5(value: Any) -> Any:
    """HDF5 has no nested or mixed attributes, so these become JSON text."""
    if isinstance(value, list):
        kinds = {type(item) for item in value}
        is_plain = kinds <= {int, float} or kinds in ({str}, {bool})
        return value if is_plain else json.dumps(value)
    return json.dumps(value) if value is None or isinstance(value, dict) else value


BYTES_AT_A_TIME = 1 << 20


class Duplicate:
    """An output that is begun while the command works, from a copy of the input's files.

    That of a filtered input starts empty instead, and gets the input's matrices as they are cut.
    """

    def __init__(self, path: Path, pool: ThreadPool, source: Input) -> None:
        self._input, self._path, self._pool = source.root, path, pool
        #: The paths of the matrices that it has been given.
        self.added: set[str] = set()
        self.abandoned = threading.Event()
        self._steps: list[Future[None]] = []
        for name, value in source.filtered.items():
            if isinstance(value, Subset) and name.startswith(("X", "layers/", "raw/X")):
                with settings.override(memory=Budget.current().in_background().total):
                    self._write_ahead(name, value)
        if not source.filtered:
            copy = pool.submit(_copy, source.path, path, source.n_samples > 0, self.abandoned)
            self._steps.append(copy)

    def add(self, name: str, value: Any) -> None:
        """Has a finished result written behind the copy, if it is a matrix that streams to h5ad.

        That waits for the disk, so it costs the later stages little. zarr would compress it.
        What replaces an element is left for the end, when HDF5 can reuse all room that is freed.
        """
        if not isinstance(value, View) or isinstance(self._input, zarr.Group):
            return
        if name not in self._input and (source := value.matrix.source.in_background()) is not None:
            self._write_ahead(name, replace(value, matrix=replace(value.matrix, source=source)))

    def finish(self, path: Path) -> None:
        """Waits for all of it, and gives it a name."""
        for each in self._steps:
            each.result()
        if self._steps:
            self._path.rename(path)

    def _write_ahead(self, name: str, matrix: View | Subset) -> None:
        self._steps.append(self._pool.submit(self._write, name, matrix, list(self._steps)))
        self.added.add(name)

    @step("")  # the stage in the foreground has the progress bar
    def _write(self, name: str, matrix: View | Subset, earlier: list[Future[None]]) -> None:
        if self.abandoned.is_set() or any(each.exception() for each in earlier):
            return
        blocks, options = blocks_to_write(matrix, {})
        with hdf5_writer(self._path) as writer:
            writer.start(make_room, name)
            blocks = takewhile(lambda _: not self.abandoned.is_set(), blocks)
            write_blocks(writer, name, blocks, matrix.shape, options)


@contextmanager
def duplicating(source: Input, output: Path, compression: str | None) -> Iterator[Duplicate | None]:
    """Yields None where the input has to be converted, element by element."""
    to_zarr, root = output.suffix.lower() == ".zarr", source.root
    as_it_is = source.is_partial and isinstance(root, zarr.Group) == to_zarr and not compression
    if not (as_it_is and (not source.filtered if to_zarr else _is_self_contained(root))):
        yield None
        return
    with temporary_beside(output) as temporary, background() as pool:
        duplicate = Duplicate(temporary, pool, source)
        try:
            yield duplicate
        finally:
            duplicate.abandoned.set()


def blocks_to_write(
    matrix: View | Subset, options: dict[str, Any]
) -> tuple[Iterator[Any], dict[str, Any]]:
    """Its blocks and HDF5's options. By default, a subset is compressed as its whole is."""
    if isinstance(matrix, View):
        return matrix.blocks(), options
    values = matrix.whole.group["data"] if hasattr(matrix.whole, "group") else matrix.whole
    # For counts this is over twice as quick as gzip's default, and a fourth smaller.
    kinds = {"gzip": {"compression_opts": 1, "shuffle": True}, "lzf": {}}
    kind = getattr(values, "compression", None)
    own = {"compression": kind, **kinds[kind]} if kind in kinds else {}
    return matrix.stored_blocks(), options or own


def _is_self_contained(file: h5py.File) -> bool:
    """A copy of a file that refers to others would depend on them, and could write to them."""

    def leads_outside(name: str, link: Any) -> bool | None:
        element = file[name] if isinstance(link, h5py.HardLink) else None
        borrows = isinstance(element, h5py.Dataset) and (element.is_virtual or element.external)
        return True if borrows or isinstance(link, h5py.ExternalLink) else None

    return not file.visititems_links(leads_outside)


def _copy(source: Path, target: Path, may_link: bool, abandoned: threading.Event) -> None:
    """Copies files without their permissions, since the input may be read-only."""
    if source.is_dir():
        target.mkdir()
        for entry in source.iterdir():
            if not abandoned.is_set():
                _copy(entry, target / entry.name, may_link, abandoned)
        return
    # The counts are still read under the old name, and never rewritten.
    with suppress(OSError):  # on another disk, or on one without links
        if may_link:
            target.hardlink_to(source)
            return
    with source.open("rb") as old, target.open("xb") as new:
        while (block := old.read(BYTES_AT_A_TIME)) and not abandoned.is_set():
            new.write(block)
