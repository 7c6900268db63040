import io
import itertools

import pytest

import gpunorm as gn
from gpunorm.base.progress import progress
from gpunorm.matrix import source


@pytest.mark.parametrize("terminal", [True, False])
def test_long_work_shows_a_bar_on_a_terminal_only(monkeypatch, terminal):
    pytest.importorskip("tqdm")
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr("tqdm.std.time", itertools.count().__next__)
    with progress("Pooling", 10) as advance:
        advance(5)
    assert ("Pooling:  50%" in stream.getvalue()) == terminal


def test_the_bars_of_the_default_pipeline_name_its_steps(monkeypatch):
    pytest.importorskip("anndata")
    adata, names = gn.simulate(n_cells=600, n_genes=500, depth=3), []
    monkeypatch.setattr(source, "progress", lambda name, n: names.append(name) or progress(name, n))
    gn.pp.normalize(adata, method="pooled")
    gn.pp.embed(adata)
    steps = ["Checking the counts", "Clustering", "Pooling", "Computing the values"]
    steps += ["Weighing the genes", "Finding the components", "Scoring the cells"]
    assert [name for name in dict.fromkeys(names) if name in steps] == steps
    assert not [name for name in names if name.startswith("_")]
