"""What `preprocess` and its report say of how the samples mix."""

import re
from html import unescape
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import gpunorm as gn

COMMAND = "preprocess", "in.h5ad", "-o", "out.h5ad", "--method", "library", "--n-comps", 8


def write_study(n_batches, n_changed, scenario="no_de"):
    """The first batches catch each gene with an efficiency of their own."""
    adata, rng = gn.simulate(scenario, n_cells=600, n_genes=200), np.random.default_rng(0)
    batches, shares = np.arange(600) % n_batches, np.full((n_batches, 200), 0.5)
    shares[:n_changed] = rng.uniform(0.1, 1, (n_changed, 200))
    counts = rng.binomial(adata.X.toarray().astype(int), shares[batches])
    adata.X, adata.obs["run id"] = scipy.sparse.csr_matrix(counts), [f"r{n}" for n in batches]
    adata.write_h5ad("in.h5ad")


def mixings(text):
    line = re.search(r'Mixing of obs\["run id"\].*?: (.*?[a-z])\.', text)[1]
    return {key: float(value) for value, key in re.findall(r"([\d.]+) in (\w+)", line)}


def test_batches_that_lie_apart_are_pointed_to_integration(run):
    write_study(3, 3)
    out = run(*COMMAND, "--batch", "run id", "--report", "page.html")[1]
    for text in out, unescape(Path("page.html").read_text()):
        assert mixings(text)["X_pca"] < 0.1
        assert "run again with --integrate 'run id'." in text


def test_one_batch_apart_from_many_is_named(run):
    write_study(10, 1)
    out = run(*COMMAND, "--batch", "run id")[1]
    assert mixings(out)["X_pca"] > 0.8
    assert re.search(r"Apart from the other batches: '?r0'?\.", out)
    assert "--integrate" in out


def test_like_batches_need_nothing(run):
    write_study(3, 0)
    out = run(*COMMAND, "--batch", "run id")[1]
    assert mixings(out)["X_pca"] > 0.9
    assert "--integrate" not in out


@pytest.mark.parametrize("options", [(), ("--batch", "run id")])
def test_one_batch_has_no_mixing(run, options):
    write_study(1, 0)
    status, out, _ = run(*COMMAND, *options)
    assert status == 0
    assert "Mixing" not in out


def test_after_integration_both_mixings_are_given_and_the_new_scores_are_used(run):
    write_study(3, 3, "strong")
    out = run(*COMMAND, "--integrate", "run id", "--report", "page.html")[1]
    page = unescape(Path("page.html").read_text())
    for text in out, page:
        assert mixings(text)["X_pca"] < 0.1 < 0.8 < mixings(text)["X_integrated"]
        assert "run again" not in text
    assert 'X_integrated")' in out.partition("sc.pp.neighbors(adata, use")[2]
    assert "After integration" in page
    assert "<th>r2</th>" in page
