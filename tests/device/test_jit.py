"""Runs a kernel, whose helper and constant come from other files, in a copy of the package."""

import os
import shutil
import subprocess
import sys

import pytest

from gpunorm.device import jit
from gpunorm.device.jit import PACKAGE

FILES = {
    "constants.py": "STEP = 1\n",
    "helper.py": """
from gpunorm.device.jit import inlined
from gpunorm.probe.constants import STEP

@inlined
def bumped(x):
    return x + STEP
""",
    "outer.py": """
from gpunorm.device.jit import kernel
from gpunorm.probe import (
    helper,
)

@kernel
def doubled(x):
    return 2 * helper.bumped(x)
""",
}
PROGRAM = """
from gpunorm.probe.outer import doubled
print(doubled(10), "compiled" if doubled.stats.cache_misses else "loaded")
"""
#: What a later Numba might do to `numba.core.caching`.
CHANGES = {
    "module moved": "sys.modules['numba.core.caching'] = None",
    "class renamed": "del caching.CompileResultCacheImpl",
    "other constructor": "caching.Cache.__init__ = lambda self, function, target: None",
    "other index": "caching.IndexDataCacheFile.__init__ = lambda self, *a, **k: None",
    "method gone": "del caching.IndexDataCacheFile.flush",
    "more asked of the locator": "caching.Cache._index_key = lambda s, *_: s._impl.locator.key()",
    "our locator ignored": (
        "caching.Cache.__init__ = lambda self, f, init=caching.Cache.__init__: "
        "(setattr(self, '_impl_class', caching.CompileResultCacheImpl), init(self, f))[1]"
    ),
}


@pytest.fixture
def package(tmp_path):
    copy = tmp_path / "installed" / "gpunorm"
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("__pycache__"))
    (copy / "probe").mkdir()
    for name, text in FILES.items():
        (copy / "probe" / name).write_text(text)
    return copy


@pytest.fixture
def run(package, tmp_path):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA_", "XDG_"))}
    environment |= {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path)}

    def run(first=""):
        command = [sys.executable, "-B", "-W", "error", "-c", first + PROGRAM]
        return subprocess.check_output(command, cwd=package.parent, env=environment, text=True)

    return run


def make_unwritable(folder):
    """A file in its place also stops root, who ignores permissions."""
    folder.touch()


def test_a_change_in_another_file_compiles_the_kernel_anew(package, run):
    assert run() == "22 compiled\n"
    (package / "simulation.py").write_text("# no kernel depends on this")
    assert run() == "22 loaded\n"
    (package / "probe" / "constants.py").write_text("STEP = 2\n")
    assert run() == "24 compiled\n"
    assert len(list(package.glob("__pycache__/compiled/gpunorm.probe.outer/*"))) == 1


@pytest.mark.parametrize("place", ["home/.cache", "gpunorm-cache-*"])
def test_a_read_only_installation_compiles_once(package, run, tmp_path, place):
    make_unwritable(package / "__pycache__")
    if "home" not in place:
        make_unwritable(tmp_path / "home")
    assert [run(), run()] == ["22 compiled\n", "22 loaded\n"]
    assert list(tmp_path.glob(f"{place}/**/*.nbc"))


def test_a_cache_that_fails_costs_only_time(package, run):
    (package / "__pycache__" / "compiled").mkdir(parents=True)
    make_unwritable(package / "__pycache__" / "compiled" / "gpunorm.probe.outer")
    assert run() == "22 compiled\n"


@pytest.mark.parametrize("pattern", ["*.nbc", "*.nbi"])
def test_a_damaged_file_is_replaced(package, run, pattern):
    run()
    for path in package.rglob(pattern):
        path.write_bytes(path.read_bytes()[: 40 * (pattern == "*.nbi")])
    assert [run(), run()] == ["22 compiled\n", "22 loaded\n"]


@pytest.mark.parametrize("change", CHANGES)
def test_kernels_run_uncached_if_numbas_cache_changes(run, tmp_path, change):
    # Numba imports `ccallback` late, and it must still find the module as it was.
    first = f"import sys; from numba.core import caching, ccallback; {CHANGES[change]}"
    assert run(first) == "22 compiled\n"
    assert not list(tmp_path.rglob("*.nbc"))


def test_a_temporary_folder_that_others_could_fill_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    folder = jit.temporary_cache()
    folder.chmod(0o777)
    assert jit.temporary_cache() is None
    folder.chmod(0o700)
    folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    assert jit.temporary_cache() is None
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    assert jit.temporary_cache() is None


def test_processes_that_compile_at_once_do_not_swap_their_kernels(package, run, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    # As if each had read the index before the other wrote to it.
    program = """
import sys
from numba.core.caching import IndexDataCacheFile
from gpunorm.probe.outer import doubled
IndexDataCacheFile._load_index = lambda self: {}
if sys.argv[1] == "late":
    IndexDataCacheFile._save_index = lambda self, index: None
doubled(0.5 if sys.argv[1] == "late" else 10)
"""
    for turn in "early", "late":
        subprocess.run([sys.executable, "-B", "-c", program, turn], cwd=package.parent, check=True)
    assert run() == "22 loaded\n"
