"""What a command waits for before it works."""

import gc
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numba
import pytest

import gpunorm as gn
from gpunorm.cli.stages import announcing_compilation

SECOND_RUN = """
import sys
from numba.core.event import install_recorder
from gpunorm.cli import main

with install_recorder("numba:compile") as compiled:
    for command in sys.argv[1:]:
        assert main(command.split()) == 0
        assert command.split()[0] != "demo" or "anndata" not in sys.modules
assert not compiled.buffer, {event.data["dispatcher"] for _, event in compiled.buffer}
"""


def test_a_second_run_compiles_nothing(run):
    gn.simulate(n_cells=300, n_genes=200).write_h5ad("counts.h5ad")
    commands = [
        "demo --force",
        "normalize counts.h5ad -o out.h5ad --force",
        "preprocess counts.h5ad -o out.h5ad --force",
        "preprocess counts.h5ad -o out.h5ad -f --method refined --embedding glm-pca --n-comps 2",
    ]
    assert [run(*command.split())[0] for command in commands] == [0] * len(commands)
    subprocess.run([sys.executable, "-c", SECOND_RUN, *commands], check=True)


@pytest.mark.parametrize("on_terminal", [True, False])
def test_a_person_is_told_once_of_compiling(capsys, monkeypatch, on_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_terminal)
    with announcing_compilation():
        assert capsys.readouterr().err == ""
        identity = numba.njit(lambda x: x)
        identity(1), identity(1.0)
    assert capsys.readouterr().err.count("Compiling") == on_terminal


def test_the_later_stages_are_compiled_ahead_once(monkeypatch):
    started = []

    def start(command, **_):
        started.append(command)
        return SimpleNamespace(kill=lambda: None)

    monkeypatch.setattr("gpunorm.cli.stages.Popen", start)
    with announcing_compilation(compile_ahead=True):
        assert not started
        identity = numba.njit(lambda x: x)
        identity(1), identity(1.0)
    assert gc.isenabled()
    (command,) = started
    exec(command[-1], results := {})
    assert "X_pca" in results["adata"].obsm


def test_without_a_home_the_libraries_get_a_cache(run, monkeypatch, tmp_path):
    Path("home").touch()
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path / "home"), "MPLCONFIGDIR": "mine"})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    run("demo", "-o", "wrong.suffix", "--device", "cpu")
    assert Path(os.environ["CUPY_CACHE_DIR"]).parent.parent == tmp_path
    assert os.environ["MPLCONFIGDIR"] == "mine"
