"""The folder for temporary files."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpunorm.base.errors import InputError
from gpunorm.base.settings import settings

REMEDY = "Make room, or choose another folder with gn.settings.scratch (--scratch)."


def scratch_folder() -> Path:
    if settings.scratch is not None:
        return settings.scratch
    # /tmp is often held in memory.
    on_disk = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    return Path("/var/tmp" if on_disk else tempfile.gettempdir())


def free_scratch_bytes() -> int:
    return shutil.disk_usage(scratch_folder()).free


@contextmanager
def writing_scratch() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Could not write a temporary file in {scratch_folder()}: {error.strerror or error}. "
            f"{REMEDY}"
        ) from error
