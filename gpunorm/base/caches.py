"""Finds a folder for compiled code, also where the installation or the home folder is read-only."""

import os
import stat
import tempfile
from pathlib import Path


def is_writable(folder: Path) -> bool:
    """Makes the folder if it can."""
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
    """Code is loaded from it, so it is used only if no other user can have written to it."""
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
