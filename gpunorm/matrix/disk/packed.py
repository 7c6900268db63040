"""A copy of rows that is about a seventh of their size, and quicker to read than any file."""

import os
import tempfile
import threading
import weakref
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from gpunorm.base.slices import offsets_of, slices_within
from gpunorm.device import Array
from gpunorm.device.jit import inner_kernel
from gpunorm.device.simd import repeated, vector_at
from gpunorm.matrix.disk.budget import scratch_folder, writing_scratch

#: Values, genes, and int64 offsets from 0, in host memory.
Chunk: TypeAlias = tuple[np.ndarray, np.ndarray, np.ndarray]
ENTRIES_AT_A_TIME = 1 << 20


class PackedRows:
    """Rows to append to. Those that exceed the bytes `in_memory` go to a scratch file."""

    def __init__(self, dtype: np.dtype, most_rows: int, in_memory: int) -> None:
        self._dtype, self._spool = dtype, Spool(np.uint8, in_memory)
        #: Where each row lies on the spool, and where the last one ends.
        self._positions = np.zeros(most_rows + 1, np.int64)
        self._n_rows = 0

    def __len__(self) -> int:
        return self._n_rows

    @property
    def n_bytes(self) -> int:
        return len(self._spool)

    @property
    def n_held(self) -> int:
        """The first so many rows are in memory."""
        ends = self._positions[1 : self._n_rows + 1]
        return int(np.searchsorted(ends, len(self._spool.held), "right"))

    @property
    def can_grow(self) -> bool:
        return self._spool.can_grow

    def append(
        self, values: np.ndarray, genes: np.ndarray, starts: np.ndarray, ends: np.ndarray
    ) -> None:
        values, genes = np.asarray(values, self._dtype), np.asarray(genes, np.int32)
        starts, ends = np.asarray(starts, np.int64), np.asarray(ends, np.int64)
        lengths = ends - starts
        steps = np.empty(lengths.max(initial=0), np.int32)
        most = max(min(int(lengths.sum()), ENTRIES_AT_A_TIME), len(steps))
        packed = np.empty(most_bytes(most, self._dtype), np.uint8)
        for part in slices_within(lengths, ENTRIES_AT_A_TIME):
            sizes = np.empty(part.stop - part.start, np.int64)
            pack_rows(values, genes, starts[part], ends[part], steps, packed, sizes)
            self._extend(packed[: sizes.sum()], sizes)

    def append_from(self, other: "PackedRows", rows: np.ndarray) -> None:
        """Appends some of another's rows as they are. All that lies between them is read too."""
        starts, ends = other._positions[rows], other._positions[rows + 1]
        first = int(starts.min())
        span = other._spool[first : int(ends.max())]
        parts = map(slice, (starts - first).tolist(), (ends - first).tolist())
        self._extend(np.concatenate([span[part] for part in parts]), ends - starts)

    def _extend(self, packed: np.ndarray, sizes: np.ndarray) -> None:
        self._positions[self._n_rows :][: len(sizes) + 1] = self.n_bytes + offsets_of(sizes)
        self._spool.append(packed)
        self._n_rows += len(sizes)

    def unpack(
        self,
        rows: slice | np.ndarray,
        starts: np.ndarray,
        ends: np.ndarray,
        values: np.ndarray,
        genes: np.ndarray,
    ) -> None:
        """Unpacks a slice of the rows, or any in memory, to these entries of two arrays."""
        packed, positions = self._spool.held, self._positions[rows]
        if isinstance(rows, slice):
            first, stop = self._positions[[rows.start, rows.stop]].tolist()
            packed, positions = self._spool[first:stop], positions - first
        unpack_rows(packed, positions, starts, ends, values, genes)


class Spool:
    """A flat array to append to, of which the first `in_memory` entries stay in memory.

    Its file has no name, so it vanishes however the process ends.
    """

    def __init__(self, dtype: Any, in_memory: int) -> None:
        self.dtype = np.dtype(dtype)
        self._room = np.empty(in_memory, dtype)  # which costs nothing until it is written to
        self._n_held = self._length = 0
        self._file: Any = None
        self._lock = threading.Lock()
        self._process = os.getpid()

    @property
    def can_grow(self) -> bool:
        """It cannot grow in a forked process, which would write where its parent does."""
        return os.getpid() == self._process

    @property
    def held(self) -> np.ndarray:
        return self._room[: self._n_held]

    def __len__(self) -> int:
        return self._length

    def append(self, array: np.ndarray) -> None:
        stop = len(self) + len(array)
        if stop <= len(self._room):
            self._room[len(self) : stop], self._n_held = array, stop
        elif len(array):
            self._spill(np.ascontiguousarray(array, self.dtype))
        self._length = stop

    def __getitem__(self, part: slice) -> np.ndarray:
        held = self.held[part]
        if len(held) == part.stop - part.start:
            return held
        out = np.empty(part.stop - part.start, self.dtype)
        out[: len(held)], skipped = held, max(part.start - self._n_held, 0)
        self._read(out[len(held) :].data.cast("B"), skipped * self.dtype.itemsize)
        return out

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

    def _spill(self, array: np.ndarray) -> None:
        with self._lock, writing_scratch():
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
                # Closing the raw file drops what a full disk has left in the buffer.
                weakref.finalize(self, lambda file: file.raw.close(), self._file)
            self._file.seek((self._length - self._n_held) * self.dtype.itemsize)
            self._file.write(array)
            self._file.flush()


# The packing is without loss, at little over a byte for each typical count.
# A row starts with one byte an entry: two bits for the count, and six for the step from the
# previous gene. A field is 0 where its number does not fit. Those numbers follow, first the counts
# and then the steps, each as one byte from 1 to 255, or as a 0 and the number's own bytes.


u8, u64 = np.uint8, np.uint64
STEP_BITS = 6
STEP_FIELD, COUNT_FIELD = u8(0b00111111), u8(0b11000000)
BLOCK, LANES, ONE = u64(64), 16, u64(1)


def most_bytes(n_entries: int, dtype: np.dtype) -> int:
    return n_entries * (1 + (1 + dtype.itemsize) + (1 + 4))


@inner_kernel
def pack_rows(
    values: Array, genes: Array, starts: Array, ends: Array, steps: Array, out: Array, sizes: Array
) -> None:
    """Packs the rows into `out`, one after another. `steps` is room for the longest row."""
    filled = 0
    for row in range(len(starts)):
        entries = slice(starts[row], ends[row])
        own_steps = steps[: ends[row] - starts[row]]
        sizes[row] = _pack_row(values[entries], genes[entries], own_steps, out[filled:])
        filled += sizes[row]


@inner_kernel
def unpack_rows(
    packed: Array, positions: Array, starts: Array, ends: Array, values: Array, genes: Array
) -> None:
    """Unpacks each row from its position to its entries."""
    for row in range(len(starts)):
        entries = slice(starts[row], ends[row])
        _unpack_row(packed[positions[row] :], values[entries], genes[entries])


@inner_kernel
def _pack_row(values: Array, genes: Array, steps: Array, out: Array) -> np.uint64:
    n = u64(len(values))
    if n:
        steps[0] = genes[0]
    for entry in range(ONE, n):
        steps[entry] = genes[entry] - genes[entry - ONE]
    for entry in range(n):
        value, step = values[entry], steps[entry]
        count = u8(value == 1) + u8(2) * u8(value == 2) + u8(3) * u8(value == 3)
        out[entry] = count << STEP_BITS | (step if np.uint32(step) <= STEP_FIELD else 0)
    return _put_others(steps, STEP_FIELD, out, _put_others(values, COUNT_FIELD, out, n))


@inner_kernel
def _unpack_row(packed: Array, values: Array, genes: Array) -> None:
    n = u64(len(values))
    for entry in range(n):
        values[entry], genes[entry] = np.int32(packed[entry] >> 6), packed[entry] & STEP_FIELD
    _get_others(genes, STEP_FIELD, packed, _get_others(values, COUNT_FIELD, packed, n))
    gene, n_in_lanes = np.int32(0), len(genes) // LANES * LANES
    for first in range(0, n_in_lanes, LANES):
        gene = _accumulate(genes, first, gene)
    for entry in range(u64(n_in_lanes), n):
        gene = genes[entry] = np.int32(gene + genes[entry])


@inner_kernel
def _put_others(numbers: Array, field: np.uint8, out: Array, at: np.uint64) -> np.uint64:
    n, width = u64(len(numbers)), u64(numbers.itemsize)
    for first in range(u64(0), n, BLOCK):
        marks = _zero_fields(out, first, n, field)
        while marks:
            entry = first + trailing_zeros(marks)
            marks &= marks - ONE
            number = numbers[entry]
            out[at] = byte = u8(number) if 1 <= number <= 255 else u8(0)
            if byte == 0 or byte != number:
                own = numbers[entry:].view(u8)
                out[at] = 0
                for index in range(width):
                    out[at + ONE + index] = own[index]
                at += width
            at += ONE
    return at


@inner_kernel
def _get_others(numbers: Array, field: np.uint8, packed: Array, at: np.uint64) -> np.uint64:
    n, width, raw = u64(len(numbers)), u64(numbers.itemsize), numbers.view(u8)
    for first in range(u64(0), n, BLOCK):
        marks = _zero_fields(packed, first, n, field)
        while marks:
            entry = first + trailing_zeros(marks)
            marks &= marks - ONE
            numbers[entry] = byte = np.int32(packed[at])
            if byte == 0:
                for index in range(width):
                    raw[entry * width + index] = packed[at + ONE + index]
                at += width
            at += ONE
    return at


@inner_kernel
def _zero_fields(codes: Array, first: np.uint64, n: np.uint64, field: np.uint8) -> np.uint64:
    """Has a bit for each of a block's codes whose field is 0. Branches would be coin tosses."""
    if first + BLOCK <= n:
        return _zero_fields_of_block(codes, first, field)
    marks = u64(0)
    for entry in range(first, n):
        marks |= u64(codes[entry] & field == 0) << (entry - first)
    return marks


@intrinsic
def _zero_fields_of_block(typing_context: Any, codes: Any, first: Any, field: Any) -> Any:
    block = ir.VectorType(ir.IntType(8), int(BLOCK))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = vector_at(context, builder, signature.args[0], arguments[0], arguments[1], block)
        fields = builder.and_(builder.load(place, align=1), repeated(builder, arguments[2], block))
        zeros = builder.icmp_unsigned("==", fields, ir.Constant(block, None))
        return builder.bitcast(zeros, ir.IntType(block.count))

    return types.uint64(codes, types.uint64, types.uint8), generate


@intrinsic
def _accumulate(typing_context: Any, steps: Any, first: Any, before: Any) -> Any:
    """Turns a vector of steps into their running sum from `before`, and returns its last lane."""
    vector = ir.VectorType(ir.IntType(32), LANES)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = vector_at(context, builder, signature.args[0], arguments[0], arguments[1], vector)
        sums, zeros = builder.load(place, align=4), ir.Constant(vector, None)
        for shift in 1, 2, 4, 8:
            lanes = ir.Constant(vector, list(range(LANES - shift, 2 * LANES - shift)))
            sums = builder.add(sums, builder.shuffle_vector(zeros, sums, lanes))
        builder.store(builder.add(sums, repeated(builder, arguments[2], vector)), place, align=4)
        return builder.add(arguments[2], builder.extract_element(sums, vector.element(LANES - 1)))

    return types.int32(steps, types.int64, types.int32), generate
