"""Arrays that grow past memory into a temporary file."""

import os
import tempfile
import threading
import weakref
from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunorm.matrix.disk.scratch import scratch_folder, writing_scratch
from gpunorm.matrix.rows import narrowed


@dataclass(frozen=True)
class _Spilled:
    position: int
    dtype: np.dtype


class Spool:
    """A flat array to append to, of which the first `in_memory` entries stay in memory.

    Its file has no name, so it vanishes however the process ends.
    """

    def __init__(self, dtype: Any, in_memory: int) -> None:
        self.dtype = np.dtype(dtype)
        self.in_memory = in_memory
        self._segments: list[np.ndarray | _Spilled] = []
        self._starts = [0]
        self._file: Any = None
        self._lock = threading.Lock()
        self._process = os.getpid()

    @property
    def can_grow(self) -> bool:
        """Not in a forked process, which would write where its parent does."""
        return os.getpid() == self._process

    def __len__(self) -> int:
        return self._starts[-1]

    def append(self, array: np.ndarray) -> None:
        if len(array):
            stop = len(self) + len(array)
            fits = stop <= self.in_memory
            self._segments.append(np.asarray(array, self.dtype) if fits else self._spill(array))
            self._starts.append(stop)

    def __getitem__(self, part: slice) -> np.ndarray:
        index = bisect_right(self._starts, part.start) - 1
        if part.start < part.stop <= self._starts[index + 1]:
            return np.asarray(self._piece(index, part.start, part.stop), self.dtype)
        out = np.empty(part.stop - part.start, self.dtype)
        self.read_into(out, part.start)
        return out

    def read_into(self, out: np.ndarray, start: int) -> None:
        index = bisect_right(self._starts, start) - 1
        while len(out):
            stop = min(start + len(out), self._starts[index + 1])
            out[: stop - start] = self._piece(index, start, stop)
            out, start, index = out[stop - start :], stop, index + 1

    def _piece(self, index: int, start: int, stop: int) -> np.ndarray:
        segment, skipped = self._segments[index], start - self._starts[index]
        if isinstance(segment, np.ndarray):
            return segment[skipped : skipped + stop - start]
        piece = np.empty(stop - start, segment.dtype)
        self._read(piece.data.cast("B"), segment.position + skipped * segment.dtype.itemsize)
        return piece

    def _read(self, buffer: memoryview, position: int) -> None:
        """Forked processes share the file's offset. Windows, which lacks `preadv`, has none."""
        if not hasattr(os, "preadv"):
            with self._lock:
                self._file.seek(position)
                self._file.readinto(buffer)
            return
        while buffer:
            if not (n_read := os.preadv(self._file.fileno(), [buffer], position)):
                raise OSError("A temporary file is shorter than what was written to it.")
            buffer, position = buffer[n_read:], position + n_read

    def _spill(self, array: np.ndarray) -> _Spilled:
        stored = np.ascontiguousarray(narrowed(array))
        with self._lock, writing_scratch():
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
                # Closing the raw file drops what a full disk has left in the buffer.
                weakref.finalize(self, lambda file: file.raw.close(), self._file)
            position = self._file.seek(0, 2)
            self._file.write(stored)
            self._file.flush()
        return _Spilled(position, stored.dtype)
