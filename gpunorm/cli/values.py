"""Turns the text of an argument into its value."""

import argparse
import ast
from typing import Any

from gpunorm.base.errors import InputError
from gpunorm.base.settings import as_bytes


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
    return int(text)


def at_least_one(text: str) -> int:
    if not_negative(text) == 0:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
