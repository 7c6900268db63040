import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

import gpunorm as gn

ROOT = Path(__file__).parents[1]
WITHOUT_OPTIONAL_PACKAGES = """
import sys
absent = "anndata pandas scanpy dask zarr matplotlib sklearn cupy tqdm threadpoolctl proclimits"
for name in absent.split():
    sys.modules[name] = None
import gpunorm as gn
from gpunorm.simulation import draw
X = draw("moderate", n_cells=300, n_genes=100).counts
print(gn.log_normalize(X, gn.size_factors(X)).shape)
"""


def test_array_functions_need_only_numpy_scipy_and_numba():
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_OPTIONAL_PACKAGES], text=True)
    assert output == "(300, 100)\n"


@pytest.mark.parametrize(
    ("statement", "allowed"),
    [
        ("import gpunorm", set()),
        ("from gpunorm.cli.arguments import build_parser; build_parser().format_help()", {"numpy"}),
    ],
)
def test_import_and_help_load_no_slow_library(statement, allowed):
    program = f"import sys; old = set(sys.modules); {statement}; print(*set(sys.modules) - old)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    packages = {name.split(".")[0] for name in loaded if not name.startswith(("_", "cython"))}
    assert packages - sys.stdlib_module_names - allowed == {"gpunorm"}


def test_wheels_hold_every_module_and_kernel(tmp_path, monkeypatch):
    backend = pytest.importorskip("hatchling.build")
    files = [*ROOT.glob("gpunorm/**/*.py"), ROOT / "gpunorm/py.typed"]
    expected = {path.relative_to(ROOT).as_posix(): path.read_bytes() for path in files}
    expected |= {
        f"gpunorm/kernels/{path.name}": path.read_bytes() for path in ROOT.glob("kernels/*")
    }
    assert "gpunorm/kernels/common.cuh" in expected

    monkeypatch.chdir(ROOT)
    with tarfile.open(tmp_path / backend.build_sdist(str(tmp_path))) as sdist:
        sdist.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4 on
        sdist.extractall(tmp_path)
    for source in ROOT, tmp_path / f"gpunorm-{gn.__version__}":
        monkeypatch.chdir(source)
        with zipfile.ZipFile(tmp_path / backend.build_wheel(str(tmp_path))) as wheel:
            names = [name for name in wheel.namelist() if ".dist-info/" not in name]
            assert {name: wheel.read(name) for name in names} == expected


def test_public_names_resolve():
    assert all(hasattr(gn, name) for name in gn.__all__ if name != "pp")
    assert not hasattr(gn, "missing")
