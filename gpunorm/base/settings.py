"""Memory budgets, the folder for temporary files and the checks of input: `gn.settings`."""

import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from numbers import Real
from pathlib import Path
from typing import Any

from gpunorm.base.errors import InputError

_POWER_OF_PREFIX = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
NAMES = ("assume_cells", "assume_counts", "gpu_memory", "memory", "scratch")
_for_all_threads: dict[str, Any] = dict.fromkeys(NAMES)
_overridden: ContextVar[dict[str, Any] | None] = ContextVar("overridden", default=None)


class _Setting:
    """One checked setting. Inside `override`, a thread reads and writes values of its own."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, *_: object) -> Any:
        return (_overridden.get() or {}).get(self._name, _for_all_threads[self._name])

    def __set__(self, _: object, value: Any) -> None:
        if self._name.startswith("assume") and not isinstance(value, bool | None):
            raise InputError(f"`{self._name}` must be True or False, not {value!r}.")
        check = {"scratch": _as_folder, "memory": as_bytes, "gpu_memory": as_bytes}.get(self._name)
        values = _for_all_threads if (own := _overridden.get()) is None else own
        values[self._name] = value if value is None or check is None else check(value)

    def __delete__(self, settings: object) -> None:
        self.__set__(settings, None)


class Settings:
    """Sizes may be set in bytes or as text, such as `"4GB"` or `"512MiB"`. None is the default.

    Attributes
    ----------
    memory
        The host memory for counts that are read from disk. By default 2 GB, or half of what is
        free if that is less.
    gpu_memory
        The most GPU memory to use, with what CuPy's pool already holds. By default all that is
        free.
    scratch
        The folder for temporary files. By default `TMPDIR`, or else `/var/tmp`.
    assume_cells
        If True, every barcode is taken as a cell, even if most look like empty droplets. Values
        that look normalized or log-transformed are still refused.
    assume_counts
        If True, a matrix is taken as the raw counts of cells, whatever it looks like. That also
        lets log values in.
    """

    __slots__ = ()
    assume_cells, assume_counts, gpu_memory, memory, scratch = map(_Setting, NAMES)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in NAMES:
            raise AttributeError(f"The settings are {', '.join(NAMES)}; not {name!r}.")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"Settings({', '.join(f'{n}={getattr(self, n)!r}' for n in NAMES)})"

    @contextmanager
    def override(self, **values: Any) -> Iterator[None]:
        """Change settings for the length of a `with` block, in this thread alone.

        Parameters
        ----------
        **values
            Any of `memory`, `gpu_memory`, `scratch`, `assume_cells` and `assume_counts`.

        Examples
        --------
        >>> import gpunorm as gn
        >>> with gn.settings.override(memory="8GB"):
        ...     print(gn.settings.memory)
        8000000000
        """
        token = _overridden.set(dict(_overridden.get() or {}))
        try:
            for name, value in values.items():
                setattr(self, name, value)
            yield
        finally:
            _overridden.reset(token)


def as_bytes(size: Any) -> int:
    number = size
    if isinstance(size, str) and (
        parts := re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(i?))?b?", size.strip().lower())
    ):
        number = float(parts[1]) * (1024 if parts[3] else 1000) ** _POWER_OF_PREFIX[parts[2] or ""]
    if isinstance(number, bool) or not isinstance(number, Real) or not 1 <= float(number) < 2**63:
        raise InputError(f"{size!r} is not an amount of memory, such as 4GB or 512MiB.")
    return int(float(number))


def in_words(size: float) -> str:
    for unit, factor in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if size >= factor:
            return f"{size / factor:,.1f} {unit}"
    return f"{size:.0f} bytes"


def _as_folder(name: Any) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"`scratch` must be the name of a folder, not {name!r}.")
    folder = Path(os.path.realpath(os.path.expanduser(name)))  # noqa: PTH111 (Path's would raise)
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"The scratch folder {name} does not exist, or cannot be written to.")
    return folder


settings = Settings()


class ThreadPool(ThreadPoolExecutor):
    """Threads that see their caller's `settings.override`."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(copy_context().run, function, *args, **kwargs)
