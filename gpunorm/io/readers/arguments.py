"""Checks the arguments of the readers, whose failures would otherwise be blamed on the file."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpunorm.base.errors import InputError


def as_path(path: Any) -> Path:
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str):
        raise InputError(f"`path` must name one file or folder, not be a {type(name).__name__}.")
    if not name or "\0" in name:  # an empty one would stand for the current folder
        raise InputError(f"`path` must name a file or folder, but is {name!r}.")
    return Path(os.path.expanduser(name))  # noqa: PTH111  (Path's raises for an unknown user)


def as_names(names: Any, option: str) -> list[str] | None:
    """An empty name stands for none, as on the command line."""
    if names is None:
        return None
    each = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in each):
        raise InputError(f"`{option}` must be a name or a list of names, not {names!r}.")
    return [str(name) for name in each if name]
