"""The errors and warnings that gpunorm raises on purpose."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """The counts or an option cannot be used. The message names the cause and the remedy."""


class NotCountsError(InputError):
    """The matrix holds something other than raw counts."""


class NotFiniteError(InputError):
    """The matrix holds NaN or infinity."""


class TooLargeError(InputError):
    """A result does not fit in memory, or on the scratch disk."""


class DeviceError(RuntimeError):
    """The requested device cannot be used."""


class ConvergenceError(RuntimeError):
    """An iterative solver stopped short of its answer."""


class GpunormWarning(UserWarning):
    """The result stands, but the user should know something about it."""


def warn(message: str) -> None:
    """Warn, pointing at the line that called into gpunorm."""
    frame, level, own = sys._getframe(), 1, ("gpunorm.", "contextlib")  # which runs our decorators
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(own):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, GpunormWarning, stacklevel=level)


@contextmanager
def if_too_large(remedy: str) -> Iterator[None]:
    """Adds to a `TooLargeError` what the caller could do instead."""
    try:
        yield
    except TooLargeError as error:
        raise TooLargeError(f"{error} {remedy}") from None


def listed(names: Iterable[object], most: int = 20) -> str:
    """The first few names, quoted and joined for a message."""
    shown = [repr(name) for name in names]
    return ", ".join(shown[:most] + ["..."] * (len(shown) > most)) or "none"
