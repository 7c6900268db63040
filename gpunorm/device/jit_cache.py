"""Keeps compiled CPU kernels between runs.

Numba's own cache watches only the file that defines a kernel, so after an upgrade it would go on
running the old helpers and constants of other files. Here a kernel is filed under a digest of its
module and of all that this imports from the package.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import CompileResultCacheImpl, FunctionCache, IndexDataCacheFile

from gpunorm.base.caches import home_cache, is_writable, temporary_cache

PACKAGE = Path(__file__).parents[1]
# The linter allows no relative imports, and tests/test_imports.py no other form.
_IMPORT = re.compile(rb"^from gpunorm([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def keep_compiled(dispatcher: Any, function: Callable[..., Any]) -> None:
    source = Path(function.__code__.co_filename)
    if source.is_relative_to(PACKAGE) and source.is_file() and _root() is not None:
        dispatcher._cache = _Cache(function)


@cache
def _root() -> Path | None:
    installation = f"gpunorm-{sha256(os.fsencode(PACKAGE)).hexdigest()[:12]}"
    if (chosen := numba.config.CACHE_DIR) and is_writable(Path(chosen)):
        return Path(chosen, installation).absolute()
    if is_writable(beside := PACKAGE / "__pycache__" / "compiled"):
        return beside
    shared = home_cache() or temporary_cache()
    return shared and shared / installation


@cache
def _digest(source: Path) -> str:
    needed, waiting = set(), [source]
    while waiting:
        if (path := waiting.pop()) not in needed:
            needed.add(path)
            waiting += _read(path)[1]
    return sha256(b"".join(_read(path)[0] for path in sorted(needed))).hexdigest()[:16]


@cache
def _read(source: Path) -> tuple[bytes, list[Path]]:
    """The file's own digest, and the files that it imports."""
    text = source.read_bytes()
    return sha256(text).digest(), [path for path in _may_import(text) if path.is_file()]


def _may_import(text: bytes) -> Iterator[Path]:
    for module, names in _IMPORT.findall(text):
        place = PACKAGE.joinpath(*module.decode().split("."))
        if place.is_dir():
            yield place / "__init__.py"
            yield from (place / f"{name.decode()}.py" for name in re.findall(rb"\w+", names))
        else:
            yield place.with_suffix(".py")


class _Locator:
    """What Numba asks of a kernel's place in the cache."""

    def __init__(self, function: Callable[..., Any], source: str) -> None:
        self._py_file, self._line = source, function.__code__.co_firstlineno
        self._folder = Path(str(_root()), function.__module__, _digest(Path(source)))

    @classmethod
    def from_function(cls, function: Callable[..., Any], source: str) -> "_Locator":
        return cls(function, source)

    def get_cache_path(self) -> str:
        return str(self._folder)

    def get_source_stamp(self) -> str:
        return self._folder.name

    def get_disambiguator(self) -> str:
        return str(self._line)

    def ensure_cache_path(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for outdated in set(self._folder.parent.iterdir()) - {self._folder}:
            shutil.rmtree(outdated, ignore_errors=True)


class _Filing(CompileResultCacheImpl):
    _locator_classes = (_Locator,)


class _Entries:
    """An index for each signature and processor. In a common one, processes that compile at the
    same time can choose one file name for different code."""

    def __init__(self, filing: _Filing) -> None:
        self._filing = filing

    def load(self, key: Any) -> Any:
        return self._index(key).load(key)

    def save(self, key: Any, data: Any) -> None:
        index = self._index(key)
        index.flush()  # it is read before it is written, and may be damaged
        index.save(key, data)

    def _index(self, key: Any) -> Any:
        place, digest = self._filing.locator, sha256(repr(key).encode()).hexdigest()[:16]
        name = f"{self._filing.filename_base}-{digest}"
        return IndexDataCacheFile(place.get_cache_path(), name, place.get_source_stamp())


class _Cache(FunctionCache):
    """A full disk, a damaged file or another user's cost a compilation and no more."""

    _impl_class = _Filing

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _Entries(self._impl)

    def load_overload(self, *arguments: Any) -> Any:
        with suppress(Exception):  # unpickling a damaged file can raise anything
            return super().load_overload(*arguments)

    def save_overload(self, *arguments: Any) -> None:
        with suppress(OSError):
            super().save_overload(*arguments)
