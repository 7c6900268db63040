"""What one thread of this machine can do at best."""

import os
from dataclasses import dataclass

import numba
import numpy as np

from bench.measure import best_seconds


@dataclass(frozen=True)
class Rates:
    """Bytes, or multiply-adds, a second."""

    memory: float
    float32: float
    float64: float

    @classmethod
    def measured(cls):
        words = np.ones(1 << 28, np.int32)
        memory = words.nbytes / best_seconds(lambda: _read(words))
        return cls(memory, _matrix_rate(np.float32), _matrix_rate(np.float64))

    def floor(self, n_bytes=0, float32=0, float64=0):
        """Seconds, if reading and arithmetic overlapped fully."""
        return max(n_bytes / self.memory, float32 / self.float32 + float64 / self.float64)


def file_seconds(path):
    """To read a file from end to end, into one buffer that stays in the cache."""

    def read():
        buffer = bytearray(1 << 20)
        with path.open("rb", buffering=0) as file:
            os.fsync(file.fileno())  # or writing it back would compete
            while file.readinto(buffer):
                pass

    return best_seconds(read)


def _matrix_rate(dtype, size=2000):
    matrix = np.ones((size, size), dtype)
    other, out = matrix.copy(), matrix.copy()
    return size**3 / best_seconds(lambda: np.matmul(matrix, other, out=out))


@numba.njit
def _read(words):
    combined = np.int32(0)
    for index in range(len(words)):
        combined = np.int32(combined | words[index])
    return combined
