"""How the memory budget is shared out, and the scratch folder for what exceeds it."""

import os
import platform
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.settings import in_words, settings
from gpunorm.device.cpu import available_bytes

DEFAULT_BYTES = 2 * 10**9
LARGEST_CHUNK_BYTES = 64 << 20
SMALLEST_BYTES = 100_000


@dataclass(frozen=True)
class Budget:
    total: int

    @classmethod
    def current(cls) -> "Budget":
        budget = cls(settings.memory or min(DEFAULT_BYTES, available_bytes() // 2))
        budget.require(SMALLEST_BYTES, "reading from disk")
        return budget

    @property
    def kept(self) -> int:
        """The share of the counts that stay in memory between passes, or of a result."""
        return self.total // 2

    @property
    def packed(self) -> int:
        """The share of the packed copy of larger counts, which are unpacked as they are used."""
        return self.total // 8

    @property
    def block(self) -> int:
        """The share of some cells from all over the file. Up to three blocks exist at a time."""
        return self.total // 8

    @property
    def chunk(self) -> int:
        """The share of consecutive cells. Several chunks are read, used and written at once."""
        return min(self.total // 32, LARGEST_CHUNK_BYTES)

    def in_background(self) -> "Budget":
        """That of a thread that writes the output, whose chunks come on top of the others."""
        return Budget(max(self.total // 4, SMALLEST_BYTES))

    def require(self, needed: int, purpose: str) -> None:
        if needed > self.total:
            raise InputError(
                f"The memory budget of {in_words(self.total)} is too small: {purpose} needs "
                f"{in_words(needed)}. Raise gn.settings.memory (--memory on the command line) "
                "above that, with a unit as in 4GB."
            )


def require_for_groups(n_groups: int, needed: int) -> None:
    """Refuses a table of groups x genes that exceeds the user's budget, or else the free memory."""
    if n_groups > 1 and settings.memory is not None:
        Budget(settings.memory).require(needed, f"a table of {n_groups:,} groups of cells by genes")
    elif n_groups > 1 and needed > (free := available_bytes()):
        raise InputError(
            f"A table of {n_groups:,} groups of cells by genes needs {in_words(needed)}, but only "
            f"{in_words(free)} of memory is free. Use fewer batches, clusters or genes."
        )


REMEDY = "Make room, or choose another folder with gn.settings.scratch (--scratch)."


def scratch_folder() -> Path:
    if settings.scratch is not None:
        return settings.scratch
    # /tmp is often held in memory.
    on_disk = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    return Path("/var/tmp" if on_disk else tempfile.gettempdir())


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """A folder in the scratch folder. First removes those that killed runs have left there."""
    # A lock ends with its process, but other machines may not see it.
    prefix = f".gpunorm-{platform.node()}-scratch-"
    for old in scratch_folder().glob(f"{prefix}*"):
        with suppress(OSError), ExitStack() as stack:
            if any(old.iterdir()):  # an empty one may be about to be locked
                _lock(old, stack)
                shutil.rmtree(old)
    with ExitStack() as stack:
        folder = tempfile.TemporaryDirectory(prefix=prefix, dir=scratch_folder())
        path = Path(stack.enter_context(folder))
        with suppress(OSError):  # on a disk without locks, nothing is removed either
            _lock(path, stack)
        yield path


def _lock(folder: Path, stack: ExitStack) -> None:
    stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))  # fails on Windows
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def free_scratch_bytes() -> int:
    return shutil.disk_usage(scratch_folder()).free


@contextmanager
def writing_scratch() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Could not write a temporary file in {scratch_folder()}: {error.strerror or error}. "
            f"{REMEDY}"
        ) from error


class Recycler:
    """Gives out arrays, and reuses the memory of those to which nothing refers any more.

    Clearing fresh pages for each chunk would take as long as filling them.
    """

    def __init__(self, most_entries: int = 0) -> None:
        self._most = most_entries
        self._free: dict[np.dtype, list[np.ndarray]] = defaultdict(list)

    def empty(self, length: int, dtype: np.dtype) -> np.ndarray:
        if not self._most // 2 < length <= self._most:
            return np.empty(length, dtype)
        free = self._free[dtype]
        memory = free.pop() if free else np.empty(self._most, dtype)
        # Behind a memoryview, views of the array refer to it and not to the memory.
        array = np.frombuffer(memory.data, dtype, length)
        weakref.finalize(array, free.append, memory)
        return array


#: Reuses nothing.
FRESH = Recycler()
