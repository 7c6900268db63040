"""The same call to scanpy and to gpunorm returns the same and leaves the same behind."""

import inspect
from importlib.metadata import version

import numpy as np
import pytest
import scanpy as sc
import scipy.sparse as sp

import gpunorm as gn
from tests.annotated import annotated, assert_same
from tests.matrices import real_adata, unsorted

SCANPY = tuple(map(int, version("scanpy").split(".")[:2]))
needs_1_12 = pytest.mark.skipif(SCANPY < (1, 12), reason="new in scanpy 1.12")
before_1_13 = pytest.mark.skipif(SCANPY >= (1, 13), reason="changed in scanpy 1.13")
TOTAL, LOG = "normalize_total", "log1p"
RESIDUALS, PCA = "normalize_pearson_residuals", "normalize_pearson_residuals_pca"
GENES = "highly_variable_genes"
PLAIN = {TOTAL: {}, LOG: {}, RESIDUALS: {}, PCA: {"n_comps": 3}, GENES: {"n_top_genes": 9}}
CALLS = [
    (TOTAL, {"target_sum": 1e4, "key_added": "factor"}),
    (TOTAL, {"exclude_highly_expressed": True, "max_fraction": 0.3, "key_added": "factor"}),
    (TOTAL, {"layer": "other", "copy": True}),
    (TOTAL, {"inplace": False, "target_sum": 100, "key_added": "factor"}),
    pytest.param(TOTAL, {"obsm": "protein"}, marks=needs_1_12),
    (LOG, {"base": 2, "layer": "other"}),
    (LOG, {"obsm": "protein", "copy": True}),
    (LOG, {"chunked": True, "chunk_size": 20}),
    (RESIDUALS, {"theta": np.inf, "clip": np.inf, "inplace": False}),
    (RESIDUALS, {"theta": 2, "clip": 0.5, "layer": "other", "copy": True}),
    pytest.param(RESIDUALS, {"obsm": "protein", "check_values": False}, marks=needs_1_12),
    (PCA, {"mask_var": np.arange(40) % 3 > 0, "theta": 10, "clip": 3, "random_state": 1}),
    (PCA, {"mask_var": np.arange(40) < 20, "inplace": False}),
    (PCA, {"mask_var": np.arange(40) < 4, "n_comps": None}),
    (GENES, {"batch_key": "batch"}),
    (GENES, {"batch_key": "batch", "clip": 2, "theta": 5, "inplace": False}),
    (GENES, {"layer": "other", "subset": True, "chunksize": 7}),
    (GENES, {"subset": True, "inplace": False, "flavor": "pearson_residuals"}),
    (GENES, {"n_top_genes": 500}),
]
FORMS = [
    (np.array, np.int64),
    (np.array, np.float64),
    (np.asfortranarray, np.float32),
    (sp.csc_matrix, np.float32),
    (unsorted, np.int32),
]


def theirs(name):
    return getattr(sc.experimental.pp if name in (RESIDUALS, PCA, GENES) else sc.pp, name)


def add_the_notes_of_1_12(name, options, result):
    if name == PCA:
        result.uns["pca"]["params"]["use_highly_variable"] = False
    if name == LOG:
        result.uns.setdefault("log1p", {"base": options.get("base")})


def compare(name, adata, device="cpu", **options):
    options, expected = PLAIN[name] | options, adata.copy()
    returned = getattr(gn.pp, name)(adata, **options, device=device)
    theirs_returned = theirs(name)(expected, **options)
    if SCANPY >= (1, 13):
        add_the_notes_of_1_12(
            name, options, expected if theirs_returned is None else theirs_returned
        )
    assert_same(returned, theirs_returned)
    assert_same(adata, expected)
    return expected


@pytest.mark.parametrize(
    "name",
    [*PLAIN, "scale", "regress_out", "pca", "filter_cells", "filter_genes", "calculate_qc_metrics"],
)
def test_every_argument_of_scanpy_is_taken(name):
    ours, expected = (inspect.signature(f).parameters for f in (getattr(gn.pp, name), theirs(name)))
    assert expected.keys() <= ours.keys()
    for option, each in expected.items():
        if isinstance(each.default, int | float) and option != "inplace":
            assert ours[option].default == each.default, option


@pytest.mark.parametrize("name", PLAIN)
def test_defaults(name, device):
    compare(name, annotated(), device)


@pytest.mark.parametrize(("name", "options"), CALLS)
def test_options(name, options, fast_device):
    compare(name, annotated(), fast_device, **options)


@pytest.mark.parametrize("name", [TOTAL, LOG, RESIDUALS])
@pytest.mark.parametrize(("form", "dtype"), FORMS)
def test_forms(name, form, dtype, fast_device):
    adata = annotated(form, dtype)
    expected = compare(name, adata, fast_device)
    if name != RESIDUALS:
        assert adata.X.dtype == expected.X.dtype


@pytest.mark.parametrize("name", [TOTAL, LOG])
def test_values_that_are_not_counts(name, fast_device):
    adata = annotated(np.array)
    adata.X[:] = np.random.default_rng(0).uniform(-0.5, 2, adata.shape)
    adata.X[3, :5] = [-1, -2, np.nan, np.inf, 1e-30] if name == LOG else np.nan
    with np.errstate(all="ignore"):
        compare(name, adata, fast_device, **{"target_sum": 5} if name == TOTAL else {})


@pytest.mark.filterwarnings("ignore:Some cells have zero counts")
@pytest.mark.parametrize("max_fraction", [None, 0.3, 0.001])
def test_cells_without_counts(max_fraction, fast_device):
    options = {"exclude_highly_expressed": True, "max_fraction": max_fraction}
    adata, options = annotated(np.array), options if max_fraction else {}
    adata.X[10:30] = 0
    compare(TOTAL, adata, fast_device, target_sum=10 if options else None, **options)


@pytest.mark.filterwarnings("ignore:.*use_highly_variable")
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"mask_var": None}, marks=before_1_13),
        pytest.param({"use_highly_variable": False}, marks=before_1_13),
    ],
)
def test_pca_of_variable_genes(options):
    adata = annotated()
    adata.var["highly_variable"] = np.arange(40) % 2 == 1
    compare(PCA, adata, **options)


def test_a_whole_recipe_on_real_cells():
    adata = real_adata("pbmc3k")[:400].copy()
    adata = adata[:, np.asarray((adata.X > 0).sum(axis=0)).ravel() >= 20].copy()
    compare(GENES, adata, n_top_genes=300)
    compare(PCA, adata, n_comps=10)
    compare(TOTAL, adata)
    compare(LOG, adata)
