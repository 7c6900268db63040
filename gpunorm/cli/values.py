"""Turns the text of an argument into its value."""

import argparse
import ast
import errno
import os
from pathlib import Path
from typing import Any

from gpunorm.base.errors import InputError
from gpunorm.base.settings import as_bytes


def path(text: str) -> Path:
    """A shell leaves the ~ of --output=~/out.h5ad as it is."""
    if not text:  # as from a variable that is not set; it would stand for the current folder
        raise argparse.ArgumentTypeError("the name is empty")
    found = Path(os.path.expanduser(text))  # noqa: PTH111  (Path's raises for an unknown user)
    try:
        found.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise argparse.ArgumentTypeError(f"{text!r} is a loop of symbolic links") from None
    return found


def key(text: str) -> str:
    """HDF5 and zarr have their own use for some names."""
    if text.startswith(".") or text == "zarr.json" or "\\" in text or not text.isprintable():
        raise argparse.ArgumentTypeError(f"{text!r} cannot be the name of a layer in a file")
    return text


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def option(text: str) -> tuple[str, Any]:
    """A value that is no Python literal is text."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    is_word = value.lower() in ("true", "false", "none")
    try:
        return name.replace("-", "_"), ast.literal_eval(value.capitalize() if is_word else value)
    except (ValueError, SyntaxError, TypeError):
        return name.replace("-", "_"), value


def size(text: str) -> int:
    try:
        return as_bytes(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def not_negative(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    if int(text) >= 2**128:  # beyond NumPy's own seeds
        raise argparse.ArgumentTypeError("the number is too large")
    return int(text)


def at_least_one(text: str) -> int:
    if not_negative(text) == 0:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
