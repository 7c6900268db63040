"""Reads a Matrix Market file with SciPy, which must be kept from dropping part of a value."""

import codecs
import io
from pathlib import Path
from typing import IO, Any

import scipy.io
import scipy.sparse as sp

from gpunorm.base.errors import InputError
from gpunorm.io.readers.assembly import compact
from gpunorm.io.readers.compression import open_bytes


def read_matrix(path: Path) -> sp.coo_matrix:
    with open_bytes(path) as file:
        entries = _Entries(_head(file, path), file)
        try:
            X = sp.coo_matrix(scipy.io.mmread(io.BufferedReader(entries, 1 << 20), spmatrix=False))
        finally:
            if entries.failure is not None:
                raise entries.failure
    if entries.has_commas:
        raise InputError(f"{path} has numbers with commas. Write them as 1234.5, and no other way.")
    X.data = compact(X.data)
    return X


def empty_like(path: Path) -> sp.coo_matrix:
    with open_bytes(path) as file:
        size = _head(file, path).splitlines()[1].split()
    return sp.coo_matrix((int(size[0]), int(size[1])))


def _head(file: IO[bytes], path: Path) -> bytes:
    """The banner, the size and the first entry."""
    banner = file.readline(1000).removeprefix(codecs.BOM_UTF8)
    words = banner.lower().split()
    if len(words) != 5 or words[0].lstrip(b"%") != b"matrixmarket" or b"complex" in words:
        raise InputError(
            f"{path} must start with a line like '%%MatrixMarket matrix coordinate integer "
            f"general', in plain ASCII, but starts with {banner[:60]!r}."
        )
    lines = (line for line in file if line.strip() and not line.lstrip().startswith(b"%"))
    size, entry = next(lines, b""), next(lines, b"")
    if len(entry.split()) > 3 or b"," in entry:
        raise InputError(
            f"An entry of {path} must be a row, a column and one plain number, but the first is "
            f"{entry.strip()[:60]!r}."
        )
    # Asked for integers, SciPy reads both 1.5 and R's 1e+05 as 1.
    words[0], words[3] = b"%%MatrixMarket", b"pattern" if words[3] == b"pattern" else b"real"
    return b" ".join(words) + b"\n" + size + entry


class _Entries(io.RawIOBase):
    """The head, the rest of the file and a line end. It never fails in the sight of SciPy's C++."""

    has_commas = False
    failure: Exception | None = None

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._parts = [io.BytesIO(head), rest, io.BytesIO(b"\n")]

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = b""
        try:
            while self._parts and not (piece := self._parts[0].read(len(buffer))):
                del self._parts[0]
        except Exception as error:
            self.failure, self._parts = error, self._parts[-1:]
            return self.readinto(buffer)
        self.has_commas |= b"," in piece
        buffer[: len(piece)] = piece
        return len(piece)
