"""Progress bars, shown to people (a terminal or a notebook) on work that takes over a second."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def progress(
    description: str, total: int, unit: str = "cells"
) -> Iterator[Callable[[int], object]]:
    """Yields a function that takes the number of units just finished.

    Work without a description is part of something larger, and shows no bar.
    """
    if not (description and is_watched()):
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(desc=description, total=total, unit=f" {unit}", delay=1, leave=False) as bar:
        yield bar.update


def step_of(function: Any) -> str:
    """The name of a pass over the counts: that of the method or file whose function it runs."""
    while inner := getattr(function, "__wrapped__", None) or getattr(function, "func", None):
        function = inner
    return str(function.__module__).split(".")[:3][-1].capitalize()


def is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
