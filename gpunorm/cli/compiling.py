"""Tells a person at the terminal why a first run is slow."""

import sys
from contextlib import AbstractContextManager
from typing import Any

from numba.core.event import Listener, install_listener

from gpunorm.base.progress import is_watched


def announcing_compilation() -> AbstractContextManager[Any]:
    return install_listener("numba:compile", _Announcer())


class _Announcer(Listener):
    _has_spoken = False

    def on_start(self, event: Any) -> None:
        if is_watched() and not self._has_spoken:
            self._has_spoken = True
            print("Compiling kernels on their first use; later runs are faster.", file=sys.stderr)

    def on_end(self, event: Any) -> None:
        pass
