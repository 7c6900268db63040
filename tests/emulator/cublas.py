"""Stands for `cupy.cuda.cublas`, of which the product calls two functions."""

import ctypes
from types import SimpleNamespace

import numpy as np

from tests.emulator.array import POINTED_TO, compute
from tests.emulator.memory import Memory

CUDA_R_32F, COMPUTE_32F, COMPUTE_32F_FAST_TF32 = 0, 68, 77
FILL_MODE_LOWER, FILL_MODE_UPPER = 0, 1


def as_tf32(values: np.ndarray) -> np.ndarray:
    """Rounded to 10 bits behind the leading one."""
    return ((values.view(np.uint32) + np.uint32(1 << 12)) >> 13 << 13).view(np.float32)


def cublas_module(memory: Memory) -> SimpleNamespace:
    def gemm(handle, flip_a, flip_b, m, n, k, *operands):
        alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, precision, _ = operands
        assert {a_type, b_type, c_type} == {CUDA_R_32F}
        assert [ctypes.c_float.from_address(each).value for each in (alpha, beta)] == [1, 0]
        rounded = {COMPUTE_32F: np.asarray, COMPUTE_32F_FAST_TF32: as_tf32}[precision]

        def multiply(a, b, c):
            left = _by_column(a, k, m, lda).T if flip_a else _by_column(a, m, k, lda)
            right = _by_column(b, n, k, ldb).T if flip_b else _by_column(b, k, n, ldb)
            _by_column(c, m, n, ldc)[...] = rounded(left) @ rounded(right)

        compute(memory, multiply, *(POINTED_TO[each] for each in (a, b, c)))

    def syrk(handle, triangle, flip, n, k, alpha, a, lda, beta, c, ldc):
        assert [ctypes.c_float.from_address(each).value for each in (alpha, beta)] == [1, 1]
        one_half = {FILL_MODE_LOWER: np.tril, FILL_MODE_UPPER: np.triu}[triangle]

        def add(a, c):
            assert a.dtype == c.dtype == np.float32
            left = _by_column(a, k, n, lda).T if flip else _by_column(a, n, k, lda)
            _by_column(c, n, n, ldc)[...] += one_half(left @ left.T)

        compute(memory, add, POINTED_TO[a], POINTED_TO[c])

    return SimpleNamespace(
        gemmEx=gemm,
        ssyrk=syrk,
        CUBLAS_FILL_MODE_UPPER=FILL_MODE_UPPER,
        CUBLAS_COMPUTE_32F=COMPUTE_32F,
        CUBLAS_COMPUTE_32F_FAST_TF32=COMPUTE_32F_FAST_TF32,
        CUBLAS_GEMM_DEFAULT=-1,
    )


def _by_column(storage: np.ndarray, height: int, width: int, stride: int) -> np.ndarray:
    assert storage.flags.forc
    assert stride >= height
    return storage.ravel("K").reshape(width, stride).T[:height]
