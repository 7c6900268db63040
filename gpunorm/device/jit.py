"""How the CPU kernels are compiled, and kept between runs.

Numba's own cache watches only the file that defines a kernel, so after an upgrade it would go on
running the old helpers and constants of other files. Here a kernel is filed under a digest of its
module and of all that this imports from the package. That takes Numba's private cache classes. If
they change, kernels still run, and are compiled in each process.
"""

import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba
from numba.core.registry import CPUDispatcher
from numba.extending import typeof_impl

PACKAGE = Path(__file__).parents[1]
# The linter allows no relative imports, and tests/test_imports.py no other form.
_IMPORT = re.compile(rb"^from gpunorm([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


class _Kernel(CPUDispatcher):
    @cached_property
    def helper(self) -> Any:
        """What other kernels call. It lacks the wrapper for Python, which is slow to compile."""
        return numba.jit(**self.targetoptions, no_cpython_wrapper=True)(self.py_func)


typeof_impl.register(_Kernel, lambda kernel, _: numba.typeof(kernel.helper))


def _compiler(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True} | options

    def compile_lazily(function: Callable[..., Any]) -> Any:
        if numba.config.DISABLE_JIT:
            return function
        dispatcher = _Kernel(function, targetoptions=options | {"nopython": True})
        source = Path(function.__code__.co_filename)
        if source.is_relative_to(PACKAGE) and source.is_file() and _root() is not None:
            with suppress(Exception):  # Numba's private classes may have changed in any way
                dispatcher._cache = _Cache(function)
        return dispatcher

    return compile_lazily


#: Compiles with strict IEEE arithmetic.
kernel = _compiler(fastmath=False)
#: May reorder and fuse arithmetic, which lets sums vectorize. NaN and infinity still propagate.
reordering_kernel = _compiler(fastmath={"reassoc", "contract", "nsz"})
#: For hot functions that allocate nothing: spares them an atomic reference count on every array.
inner_kernel = _compiler(fastmath=False, _nrt=False)
#: The same, for steps of an inner loop, where passing the arrays would take as long as the work.
inlined_kernel = _compiler(fastmath=False, _nrt=False, forceinline=True)
#: For scalar helpers, which must be inlined for the calling loop to vectorize.
INLINED = {"fastmath": {"contract"}, "forceinline": True, "error_model": "numpy"}
inlined = _compiler(**INLINED)


class _Cache:
    """Numba's cache of one kernel, in our folder. A call of it that fails finds and saves nothing,
    so a full disk, a damaged file or a changed Numba costs a compilation and no more."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._inner = inner = _cache_class()(function)
        if not isinstance(inner._impl.locator, _Locator):
            raise TypeError("Numba's own folder could hold outdated code")
        inner._cache_file = _Entries(inner._impl, type(inner._cache_file))

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._inner, name)

        def forgiving(*arguments: Any, **options: Any) -> Any:
            with suppress(Exception):
                return member(*arguments, **options)

        return forgiving if callable(member) else member


@cache
def _cache_class() -> type:
    from numba.core.caching import CompileResultCacheImpl, FunctionCache

    filing = type("Filing", (CompileResultCacheImpl,), {"_locator_classes": (_Locator,)})
    return type("Cache", (FunctionCache,), {"_impl_class": filing})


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


class _Entries:
    """An index for each signature and processor. In a common one, processes that compile at the
    same time can choose one file name for different code."""

    def __init__(self, filing: Any, index_class: type) -> None:
        self._filing, self._index_class = filing, index_class

    def load(self, key: Any) -> Any:
        return self._index(key).load(key)

    def save(self, key: Any, data: Any) -> None:
        index = self._index(key)
        index.flush()  # it is read before it is written, and may be damaged
        index.save(key, data)

    def _index(self, key: Any) -> Any:
        place, digest = self._filing.locator, sha256(repr(key).encode()).hexdigest()[:16]
        name = f"{self._filing.filename_base}-{digest}"
        return self._index_class(place.get_cache_path(), name, place.get_source_stamp())


@cache
def _root() -> Path | None:
    """A folder for compiled code, also where the installation or the home is read-only."""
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


def is_writable(folder: Path) -> bool:
    """Whether files can be written in the folder, which is made if need be."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def home_cache() -> Path | None:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    # A user whom the system does not know, as in a container, leaves the tilde in place.
    return home if home.is_absolute() and is_writable(home) else None


def lend_cache_to_libraries() -> None:
    """Without a home to write to, CuPy fails, and matplotlib lists the fonts anew in every run."""
    if home_cache() is None and (folder := temporary_cache()):
        os.environ.setdefault("CUPY_CACHE_DIR", str(folder / "cupy"))
        os.environ.setdefault("MPLCONFIGDIR", str(folder / "matplotlib"))


def temporary_cache() -> Path | None:
    """A temporary folder for code, provided that no other user can have written to it."""
    if not hasattr(os, "getuid"):
        return None
    try:
        folder = Path(tempfile.gettempdir(), f"gpunorm-cache-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return None
    is_private = stat.S_ISDIR(status.st_mode) and not status.st_mode & 0o077
    return folder if is_private and status.st_uid == os.getuid() else None
