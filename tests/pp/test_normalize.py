import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from tests.matrices import dense

anndata = pytest.importorskip("anndata")


@pytest.fixture
def adata():
    return gn.simulate(n_cells=90, n_genes=80, depth=3)


def test_normalize_writes_its_keys_and_keeps_the_counts(adata, device, tmp_path):
    counts = adata.X.toarray()
    gn.pp.normalize(adata, method="pooled", clusters="label", device=device)
    adata.write_h5ad(tmp_path / "saved.h5ad")
    saved = anndata.read_h5ad(tmp_path / "saved.h5ad")

    factors = gn.size_factors(counts, method="pooled", clusters=adata.obs["label"], device="cpu")
    np.testing.assert_allclose(saved.obs["size_factors"], factors, rtol=1e-9)
    logged = np.log1p(counts / factors[:, None])
    np.testing.assert_allclose(saved.layers["normalized"].toarray(), logged, rtol=1e-6)
    np.testing.assert_array_equal(saved.X.toarray(), counts)
    assert set(saved.obs["size_factor_status"]) == {"pooled"}
    record = saved.uns["gpunorm"]["normalize"]
    assert (record["version"], record["params"]["clusters"]) == (gn.__version__, "label")
    assert saved.uns["gpunorm"]["size_factors"]["params"]["min_mean"] == 0.1


def test_any_options_can_be_saved(adata, tmp_path):
    gn.pp.normalize(
        adata,
        clusters=adata.obs["label"],
        reference_cluster="population_2",
        pool_sizes=range(5, 20, 4),
        genes=list(adata.var_names[:50]),
        rng=np.random.default_rng(0),
        max_cluster_size=None,
    )
    adata.write_h5ad(tmp_path / "saved.h5ad")
    parameters = anndata.read_h5ad(tmp_path / "saved.h5ad").uns["gpunorm"]["normalize"]["params"]
    assert (parameters["pool_sizes"].tolist(), parameters["genes"]) == ([5, 9, 13, 17], "given")


def test_layer_key_and_no_log(adata, device):
    adata.layers["counts"], adata.X = adata.X, None
    gn.pp.size_factors(adata, layer="counts")
    gn.pp.normalize(
        adata, method="library", log=False, layer="counts", key_added="scaled", device=device
    )
    totals = dense(adata.layers["scaled"]).sum(axis=1)
    np.testing.assert_allclose(totals, adata.layers["counts"].sum() / 90, rtol=1e-5)
    assert "size_factor_status" not in adata.obs


def test_options_by_column_name_or_series(adata):
    adata.obs["depth"] = np.linspace(1, 2, 90)
    adata.var["use"] = np.arange(80) < 60
    labels, depth = adata.obs["label"], adata.obs["depth"]
    expected = gn.size_factors(adata.X, clusters=labels, scaling=depth, genes=range(60))
    gn.pp.size_factors(adata, clusters="label", scaling="depth", genes="use")
    np.testing.assert_array_equal(adata.obs["size_factors"], expected)
    gn.pp.size_factors(
        adata, clusters=labels[::-1], scaling=depth[::-1], genes=adata.var_names[:60]
    )
    np.testing.assert_array_equal(adata.obs["size_factors"], expected)


@pytest.mark.parametrize("method", ["pooled", "library"])
def test_spike_ins_are_left_out(adata, method):
    counts = adata.X.toarray()
    counts[:, :5] *= 100_000  # which would also raise the default min_mean
    adata.X, adata.var["spike_in"] = counts, np.arange(80) < 5
    gn.pp.size_factors(adata, method=method)
    expected = gn.size_factors(counts[:, 5:], method=method)
    np.testing.assert_allclose(adata.obs["size_factors"], expected, rtol=1e-9)


@pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning")
@pytest.mark.parametrize("form", [sp.csr_matrix, sp.csc_array, dense])
def test_a_view_gives_the_result_of_a_copy_and_spares_its_parent(adata, form):
    adata.X = form(adata.X)
    view = adata[::2, 10:]
    copy = view.copy()
    for each in view, copy:
        gn.pp.normalize(each)
    np.testing.assert_array_equal(
        dense(view.layers["normalized"]), dense(copy.layers["normalized"])
    )
    assert "normalized" not in adata.layers
    assert "size_factors" not in adata.obs
    assert "gpunorm" not in adata.uns


def test_logged_values_are_refused_and_the_counts_pointed_out(adata):
    counts = adata.X
    adata.X = counts.log1p()
    with pytest.raises(gn.InputError, match=r"log-transformed.*No layer looks like counts"):
        gn.pp.normalize(adata)
    adata.raw = anndata.AnnData(counts)
    with pytest.raises(gn.InputError, match=r"raw\.X looks like counts"):
        gn.pp.normalize(adata)
    adata.layers["logged"], adata.layers["umis"] = adata.X, counts
    with pytest.raises(gn.InputError, match="Layers that look like counts: 'umis';"):
        gn.pp.normalize(adata)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": "umis"}, "no layer 'umis'. The layers are: 'counts'"),
        ({"layer": "counts", "key_added": "counts"}, "would overwrite the counts"),
        ({"clusters": "leiden"}, "no such column. Its columns are: 'label'"),
        ({"clusters": "partial"}, "missing labels"),
        ({"genes": ["gene_1", "CD4"]}, "not in var_names: 'CD4'"),
        ({"genes": "symbol"}, "must be True or False"),
        ({"cluster": "label"}, "no option `cluster`"),
    ],
)
def test_nothing_is_written_on_an_error(adata, options, message):
    adata.layers["counts"], adata.var["symbol"] = adata.X, "a"
    adata.obs["partial"] = [None] + ["a"] * 89
    before = repr(adata)
    with pytest.raises(gn.InputError, match=message):
        gn.pp.normalize(adata, **options)
    assert repr(adata) == before


@pytest.mark.filterwarnings("ignore:The matrix looks unfiltered")
def test_negative_factors_are_not_divided_by():
    adata = gn.simulate(n_cells=300, n_genes=8, depth=5)
    adata.X = adata.X.toarray()
    adata.X[::9, 0] += 1000
    with pytest.raises(gn.InputError, match="negative size factor"):
        gn.pp.normalize(adata, method="pooled", positive=False, clusters=None)
    assert "size_factors" not in adata.obs


def test_the_two_kinds_of_function_point_to_each_other(adata):
    with pytest.raises(gn.InputError, match=r"use gpunorm\.pp"):
        gn.size_factors(adata)
    with pytest.raises(gn.InputError, match="takes an AnnData"):
        gn.pp.size_factors(adata.X)


def test_scanpys_note_of_a_log_is_evidence_until_the_counts_are_back():
    adata = gn.simulate(n_cells=9, n_genes=40, depth=20)
    counts, adata.uns["log1p"] = adata.X, {"base": None}
    adata.X = (counts * np.pi).log1p()
    with pytest.raises(gn.InputError, match=r'uns\["log1p"\] exists'):
        gn.pp.size_factors(adata)
    adata.X = counts
    gn.pp.size_factors(adata)
    assert (adata.obs["size_factors"] > 0).all()
