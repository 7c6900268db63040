"""The structures of `native/launch.h` and `native/entry.h`, field for field."""

from ctypes import Structure, c_bool, c_byte, c_char, c_char_p, c_int, c_long, c_uint, c_void_p

import numpy as np


class Parameter(Structure):
    _fields_ = (
        ("kind", c_char),
        ("size", c_byte),
        ("is_pointer", c_bool),
        ("is_writable", c_bool),
        ("position", c_byte),
        ("is_field", c_bool),
    )

    @property
    def stored_dtype(self) -> np.dtype:
        return np.dtype(np.uint64) if self.is_pointer else self.dtype

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"{self.kind.decode()}{self.size}")


class Buffer(Structure):
    _fields_ = (
        ("begin", c_void_p),
        ("bytes", c_long),
        ("item_size", c_long),
        ("first_cell", c_long),
        ("is_writable", c_bool),
        ("may_change", c_bool),
    )


class Launch(Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("threads", c_int),
        ("shared_bytes", c_int),
        ("arguments", c_void_p),
        ("block_order", c_void_p),
        ("warp_order", c_void_p),
        ("lane_order", c_void_p),
        ("stacks", c_void_p),
        ("stack_bytes", c_long),
        ("buffers", c_void_p),
        ("buffer_count", c_int),
        ("cell_count", c_long),
    )


class Fault(Structure):
    _fields_ = (
        ("what", c_char_p),
        ("block", c_uint * 3),
        ("thread", c_int),
        ("line", c_int),
        ("instruction", c_long),
    )
