"""Writes a file or a zarr store whole or not at all."""

import os
import secrets
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpunorm.base.errors import InputError

SECONDS_BETWEEN_FLUSHES = 0.05


def check_output(path: Path, overwrite: bool) -> None:
    """Refuses a path that cannot be written now, rather than after the work."""
    if path.suffix.lower() == ".zarr":
        from gpunorm.io.h5ad import is_zarr_store  # brings anndata, which the demo can spare

        if path.exists() and not is_zarr_store(path):
            raise InputError(f"{path} exists and is not a zarr store. Choose another name.")
    elif path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Give the name of the file to write.")
    if os.path.lexists(path) and not overwrite:
        raise InputError(f"{path} exists. Choose another name, or replace it with --force.")
    folder = path.resolve().parent
    if not folder.is_dir():
        raise InputError(f"The folder {folder} does not exist.")
    if not os.access(folder, os.W_OK):
        raise InputError(f"The folder {folder} cannot be written to.")


@contextmanager
def replacing(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a temporary name beside the path, which takes its place once it is complete."""
    target = path.resolve()
    try:
        with temporary_beside(path) as partial:
            yield partial
            for file in filter(Path.is_file, [partial, *partial.rglob("*")]):
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
            check_output(path, overwrite)  # it may have appeared during the work
            if target.exists():
                partial.chmod(target.stat().st_mode)
            if target.is_dir():
                _replace_folder(target, partial)
            else:
                partial.replace(target)
    except OSError as error:
        cause = error.strerror or error
        raise OSError(f"Could not write {path}: {cause}. Nothing was written.") from error


@contextmanager
def temporary_beside(path: Path) -> Iterator[Path]:
    """Yields a free name beside the path, and afterwards removes what is left under it."""
    partial = path.resolve().with_name(f".gpunorm-{secrets.token_hex(4)}.partial{path.suffix}")
    done = threading.Event()
    try:
        threading.Thread(target=_keep_writing_through, args=(partial, done), daemon=True).start()
        yield partial
    finally:
        done.set()
        remove(partial)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _keep_writing_through(path: Path, done: threading.Event) -> None:
    while not done.wait(SECONDS_BETWEEN_FLUSHES):
        write_through(path)


def write_through(path: Path) -> None:
    """Sends what a growing file has so far to the disk, and has the system reuse its memory.

    Gigabytes would otherwise wait in the cache, push the input out of it, and be written last.
    """
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError), path.open("rb", buffering=0) as file:  # it may not be a file yet
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _replace_folder(target: Path, new: Path) -> None:
    """No rename replaces a folder, so the old one steps aside until the new one is in place."""
    old = new.with_name(new.name.replace(".partial", ".old"))
    try:
        target.rename(old)
        new.rename(target)
    finally:
        if target.exists():
            shutil.rmtree(old, ignore_errors=True)
        else:
            old.rename(target)
