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

from gpunorm.device import Array, ahead, inlined_kernel, inner_kernel, offsets_of, slices_within
from gpunorm.device.cpu import available_bytes
from gpunorm.device.simd import Emitter, count_bits, prefetch, repeated, written_by
from gpunorm.matrix.disk.budget import scratch_folder, writing_scratch

#: Values, genes, and int64 offsets from 0, in host memory.
Chunk: TypeAlias = tuple[np.ndarray, np.ndarray, np.ndarray]
ENTRIES_AT_A_TIME = 1 << 20
CUT_SHORT = "A temporary file does not give back what was written to it."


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
    def n_at_hand(self) -> int:
        """The first so many rows can be read in any order.

        They are in memory; or in a file that is so small that the system will have kept it there.
        """
        if hasattr(os, "pread") and self.n_bytes <= available_bytes() // 4:
            return self._n_rows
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

        def pack(part: slice) -> tuple[np.ndarray, np.ndarray]:
            steps, sizes = np.empty(lengths[part].max(), np.int32), np.empty_like(lengths[part])
            room = np.empty(most_bytes(lengths[part].sum(), self._dtype) + int(BLOCK), np.uint8)
            pack_rows(values, genes, starts[part], ends[part], steps, room, sizes)
            return room[: sizes.sum()], sizes

        parts = slices_within(lengths, ENTRIES_AT_A_TIME)
        for packed in ahead(map(pack, parts)) if len(parts) > 1 else map(pack, parts):
            self._extend(*packed)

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
        """Unpacks a slice of the rows, or any of those at hand, to these entries of two arrays."""
        bounds = np.stack([self._positions[:-1][rows], self._positions[1:][rows]])
        room = np.empty((2, np.diff(bounds, axis=0).max(initial=0) + int(BLOCK)), np.uint8)
        if isinstance(rows, slice):
            first, stop = self._positions[[rows.start, rows.stop]].tolist()
            found = [(slice(None), self._spool[first:stop], bounds - first)]
        else:
            held = bounds[1] <= len(self._spool.held)
            found = [(held, self._spool.held, bounds.compress(held, axis=1))]
            if not held.all():
                found.append((~held, *self._spool.pieces(*bounds[:, ~held])))
        for own, packed, places in found:
            unpack_rows(packed, places, starts[own], ends[own], (values, genes), room)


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

    def pieces(self, firsts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Joins pieces of a spool of bytes that lie in its file. Also gives their new bounds."""
        offsets = offsets_of(stops - firsts)
        out = np.empty(offsets[-1], np.uint8)
        if not _read_pieces(self._file.fileno(), firsts - self._n_held, offsets, out):
            raise OSError(CUT_SHORT)
        return out, np.stack([offsets[:-1], offsets[1:]])

    def _read(self, buffer: memoryview, position: int) -> None:
        """Forked processes share the file's offset. Windows, which lacks `preadv`, has none."""
        if not hasattr(os, "preadv"):
            with self._lock:
                self._file.seek(position)
                self._file.readinto(buffer)
            return
        while buffer:
            if not (n_read := os.preadv(self._file.fileno(), [buffer], position)):
                raise OSError(CUT_SHORT)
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
# previous gene. A field is 0 where its number does not fit. The counts that do not fit follow, each
# as a byte from 1 to 255 or else 0, and then those that are still 0 in full. The steps do likewise.


u8, u64 = np.uint8, np.uint64
STEP_BITS = 6
STEP_FIELD, COUNT_FIELD, WHOLE_BYTE = u8(0b00111111), u8(0b11000000), u8(0b11111111)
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
    packed: Array, bounds: Array, starts: Array, ends: Array, out: Any, room: Array
) -> None:
    """Unpacks each row from its bounds to its entries of the values and genes in `out`.

    A row is first copied to `room`, in which whole vectors may reach beyond its end.
    """
    codes, small = room[0], room[1]
    for row in range(len(starts)):
        own, entries = packed[bounds[0, row] : bounds[1, row]], slice(starts[row], ends[row])
        for index in range(len(own)):
            codes[index] = own[index]
        values, genes = out[0][entries], out[1][entries]
        at = _get_numbers(values, COUNT_FIELD, STEP_BITS, codes, u64(len(values)), small)
        _get_numbers(genes, STEP_FIELD, 0, codes, at, small)
        gene, n_in_lanes = np.int32(0), len(genes) // LANES * LANES
        for first in range(0, n_in_lanes, LANES):
            gene = _accumulate(genes, first, gene)
        for entry in range(u64(n_in_lanes), u64(len(genes))):
            gene = genes[entry] = np.int32(gene + genes[entry])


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
def _put_others(numbers: Array, field: np.uint8, out: Array, at: np.uint64) -> np.uint64:
    n, width, raw = u64(len(numbers)), u64(numbers.itemsize), numbers.view(u8)
    in_full = at
    for first in range(u64(0), n, BLOCK):
        in_full += u64(count_bits(_zero_fields(out, first, n, field)))
    for first in range(u64(0), n, BLOCK):
        marks = _zero_fields(out, first, n, field)
        while marks:
            entry = first + trailing_zeros(marks)
            marks &= marks - ONE
            number = numbers[entry]
            out[at] = byte = u8(number) if 1 <= number <= 255 else u8(0)
            if byte == 0 or byte != number:
                out[at] = 0
                for index in range(width):
                    out[in_full + index] = raw[entry * width + index]
                in_full += width
            at += ONE
    return in_full


@inlined_kernel
def _get_numbers(
    numbers: Array, field: np.uint8, shift: int, codes: Array, at: np.uint64, small: Array
) -> np.uint64:
    n, width, raw = u64(len(numbers)), u64(numbers.itemsize), numbers.view(u8)
    for first in range(0, len(numbers), LANES):
        prefetch(numbers, first + len(numbers))  # where the next row most likely goes
        taken = _fill_in(codes, first, field, shift, at, small)
        at += u64(count_bits(_within(taken, u64(first), n)))
    for entry in range(n):
        numbers[entry] = np.int32(small[entry])
    for first in range(u64(0), n, BLOCK):
        marks = _zero_fields(small, first, n, WHOLE_BYTE)
        while marks:
            entry = first + trailing_zeros(marks)
            marks &= marks - ONE
            for index in range(width):
                raw[entry * width + index] = codes[at + index]
            at += width
    return at


@inlined_kernel
def _zero_fields(codes: Array, first: np.uint64, n: np.uint64, field: np.uint8) -> np.uint64:
    """Has a bit for each of a block's codes whose field is 0. Branches would be coin tosses."""
    return _within(_zero_fields_of_block(codes, first, field), first, n)


@inlined_kernel
def _within(bits: np.uint64, first: np.uint64, n: np.uint64) -> np.uint64:
    """Of the bits for the entries from `first` on, those that lie before the row's end."""
    return bits & (~u64(0) >> (BLOCK - min(n - first, BLOCK)))


@intrinsic
def _zero_fields_of_block(_: Any, codes: Any, first: Any, field: Any) -> Any:
    block = ir.VectorType(ir.IntType(8), int(BLOCK))

    def write(emit: Emitter, builder: Any, _: Any, first: Any, field: Any) -> Any:
        fields = builder.and_(emit.load(0, first, block), repeated(builder, field, block))
        return emit.bits(builder.icmp_unsigned("==", fields, block(None)))

    return types.uint64(codes, types.uint64, types.uint8), written_by(write)


@intrinsic
def _fill_in(_: Any, codes: Any, first: Any, field: Any, shift: Any, at: Any, out: Any) -> Any:
    """Writes a vector of the codes' fields to `out`, with the bytes from `at` on in place of zeros.
    Returns a bit for each of those."""
    vector, index = ir.VectorType(ir.IntType(8), LANES), types.int64

    def write(emit: Emitter, builder: Any, _: Any, first: Any, *arguments: Any) -> Any:
        field, shift = (repeated(builder, each, vector) for each in arguments[:2])
        own, others = (emit.load(0, each, vector) for each in (first, arguments[2]))
        fields = builder.and_(own, field)
        is_zero = builder.icmp_unsigned("==", fields, vector(None))
        ones = builder.zext(is_zero, vector)
        places, found = builder.sub(_running_sums(builder, ones), ones), vector(None)
        for lane in map(ir.IntType(32), range(LANES)):  # LLVM makes one shuffle of these
            other = builder.extract_element(others, builder.extract_element(places, lane))
            found = builder.insert_element(found, other, lane)
        emit.store(builder.select(is_zero, found, builder.lshr(fields, shift)), 5, first)
        return emit.bits(is_zero)

    return types.uint64(codes, index, types.uint8, index, types.uint64, out), written_by(write)


@intrinsic
def _accumulate(_: Any, steps: Any, first: Any, before: Any) -> Any:
    """Turns a vector of steps into their running sum from `before`, and returns its last lane."""
    vector = ir.VectorType(ir.IntType(32), LANES)

    def write(emit: Emitter, builder: Any, _: Any, first: Any, before: Any) -> Any:
        sums = _running_sums(builder, emit.load(0, first, vector))
        emit.store(builder.add(sums, repeated(builder, before, vector)), 0, first)
        return builder.add(before, builder.extract_element(sums, vector.element(LANES - 1)))

    return types.int32(steps, types.int64, types.int32), written_by(write)


def _running_sums(builder: Any, sums: Any) -> Any:
    for shift in 1, 2, 4, 8:
        lanes = ir.VectorType(ir.IntType(32), LANES)(list(range(LANES - shift, 2 * LANES - shift)))
        sums = builder.add(sums, builder.shuffle_vector(sums.type(None), sums, lanes))
    return sums


_pread = types.ExternalFunction("pread", types.intp(types.intc, *[types.intp] * 2, types.int64))


@inner_kernel
def _read_pieces(descriptor: int, positions: Array, offsets: Array, out: Array) -> bool:
    """Fills `out` from each offset to the next, and says whether all could be read."""
    for piece, position in enumerate(positions):
        size = offsets[piece + 1] - offsets[piece]
        if _pread(descriptor, out[offsets[piece] :].ctypes.data, size, position) != size:
            return False
    return True
