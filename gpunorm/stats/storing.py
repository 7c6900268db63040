"""Turns a fit into nested dictionaries of plain arrays and back, and keeps those in a file."""

import os
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.version import __version__

#: Raise it when a reader of the present format would misread what is written.
FORMAT_VERSION = 1


def as_arrays(fit: Any) -> dict[str, Any]:
    return {"kind": fit.kind, "format_version": FORMAT_VERSION, "version": __version__} | _plain(
        fit
    )


def _plain(value: Any) -> Any:
    """None is left out, and labels of any other type than numbers become text."""
    if is_dataclass(value):
        parts = {each.name.lstrip("_"): getattr(value, each.name) for each in fields(value)}
        return {name: _plain(part) for name, part in parts.items() if part is not None}
    if isinstance(value, list | np.ndarray):
        array = np.asarray(value, object if isinstance(value, list) else None)
        return array if array.dtype.kind in "biuf" else np.array([str(each) for each in array], str)
    return value.item() if isinstance(value, np.generic) else value


def from_arrays(kind: Any, arrays: Any) -> Any:
    """`kind` is a dataclass, or the type of one of its fields."""
    if get_origin(kind) is list:
        return [str(each) for each in np.asarray(arrays)]  # which loads a lazy one
    kind = next(iter(get_args(kind)), kind)  # as in `float | None`
    if not is_dataclass(kind):
        array = np.asarray(arrays)
        if array.dtype.kind in "OT":  # text from h5ad or zarr
            array = array.astype(object).astype(str)
        return array if array.ndim else array.item()
    hints, values = get_type_hints(kind), {}
    for name in (each.name for each in fields(kind)):
        if (key := name.lstrip("_")) in arrays:
            values[name] = from_arrays(hints[name], arrays[key])
        elif type(None) in get_args(hints[name]):
            values[name] = None
    return kind(**values)  # type: ignore[operator]


def score_checksums(scores: Any) -> np.ndarray:
    """One a cell, so that fitted scores are still known after cells are dropped or reordered."""
    bits = np.asarray(scores)[:, [0, -1]].astype(np.float32, order="C").view(np.uint32)
    return bits[:, 0] * np.uint32(0x9E3779B1) + bits[:, 1]


def write_arrays(arrays: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Whole or not at all, and under exactly that name."""
    if not isinstance(path, str | os.PathLike) or not Path(path).name:
        raise InputError(f"`path` must be the name of a file, not {path!r}.")
    partial = Path(path).with_name(f".gpunorm-{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            np.savez(file, **dict(_flat(arrays)))
        partial.replace(path)
    except OSError as error:
        raise InputError(f"Could not write {path}: {error.strerror or error}.") from error
    finally:
        partial.unlink(missing_ok=True)


def _flat(arrays: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in arrays.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value


def read_arrays(path: str | os.PathLike[str]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    with np.load(path, allow_pickle=False) as file:
        for key in file:
            *groups, name = key.split("/")
            group = nested
            for each in groups:
                group = group.setdefault(each, {})
            group[name] = file[key]
    return nested
