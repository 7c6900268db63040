"""Progress bars, shown to people (a terminal or a notebook) on work that takes over a second."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_step = ContextVar("step", default="Reading the cells")


@contextmanager
def progress(description: str, total: int, unit: str = "cells") -> Iterator[Callable[[int], Any]]:
    """Yields a function that takes the number of units just finished.

    Work without a description is part of something larger, and shows no bar.
    """
    if not (description and is_watched()):
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(desc=description, total=total, unit=f" {unit}", delay=1, leave=False) as bar:
        yield bar.update


@contextmanager
def step(name: str) -> Iterator[None]:
    """Names the passes over the cells within a block or a function. The innermost name holds."""
    token = _step.set(name)
    try:
        yield
    finally:
        _step.reset(token)


def current_step() -> str:
    return _step.get()


def is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
