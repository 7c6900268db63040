"""A study has each cell once, and every sample: other forms, side files and samples' results."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import gpunorm as gn
from tests.studies import write

pytestmark = pytest.mark.filterwarnings("ignore:.*not unique", "ignore:Writing zarr")
N_GENES = 300
MEANS = np.exp(np.random.default_rng(0).normal(0, 1.2, N_GENES))
GENES = pd.DataFrame({"gene_ids": [f"E{n}x" for n in range(N_GENES)]})
GENES.index = [f"G{n:03}x" for n in range(N_GENES)]


def sample(seed, n_cells=64, depth=1.0):
    """All have the same names of cells, which are as deep in each, as in technical replicates."""
    depths = depth * np.linspace(0.5, 2, n_cells)[:, None]
    return of_counts(np.random.default_rng(seed).poisson(depths * MEANS))


def of_counts(X):
    obs = pd.DataFrame(index=[f"spot{n}" for n in range(len(X))])
    return anndata.AnnData(sp.csr_matrix(X, dtype="f4"), obs, GENES.copy())


def with_droplets(adata):
    return of_counts(np.vstack([adata.X.toarray(), sample(9, 300, 0.01).X.toarray()]))


def save(folder, kind="h5ad", **study):
    return [write(adata.copy(), folder / name, kind) for name, adata in study.items()]


def renamed(adata):
    adata.obs_names = adata.obs_names + "_x"
    return adata


FORMS = {
    "a renamed subset of cells and genes": lambda a: renamed(a[10:30, 5:].copy()),
    "merged with others": lambda a: of_counts(sp.vstack([sample(5).X, a.X]).toarray()),
    "overlapping": lambda a: of_counts(sp.vstack([sample(5).X, a.X[:9]]).toarray()),
    "without ambient RNA": lambda a: of_counts(
        np.random.default_rng(0).binomial(a.X.toarray().astype(int), 0.92)
    ),
    "counted by another tool": lambda a: of_counts(
        np.random.default_rng(0).binomial(a.X.toarray().astype(int), 0.9)
        + sample(7, depth=0.2).X.toarray()
    ),
    "fractions of ambient RNA, less the deepest cells": lambda a: of_counts(
        np.maximum(a.X.toarray()[:50] - MEANS / 20, 0)
    ),
    "larger bins, less an edge": lambda a: of_counts(a.X.toarray()[1:].reshape(3, 21, -1).sum(1)),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_forms_are_listed(tmp_path, form):
    save(tmp_path, a=sample(1), b=sample(2), other=form(sample(1)))
    with pytest.raises(gn.InputError, match=r"a\.h5ad and .*other\.h5ad hold the same counts"):
        gn.read(tmp_path)


@pytest.mark.parametrize("depths", [(1, 1, 1), (0.05, 0.05, 0.05), (300, 300, 250), (1, 0.5, 9)])
def test_samples_may_share_their_barcodes(tmp_path, depths):
    save(tmp_path, **{f"s{n}": sample(n, depth=depth) for n, depth in enumerate(depths)})
    assert gn.read(tmp_path).n_obs == 192


def test_a_folders_filtered_forms_are_read(tmp_path):
    study = {"a": sample(1), "a_all": with_droplets(sample(1)), "b_filtered": sample(2)[:50]}
    paths = save(tmp_path, "h5", **study, b=sample(2))
    with pytest.warns(UserWarning, match=r"unfiltered forms.*a_all\.h5.*b\.h5"):
        assert dict(gn.read(tmp_path).obs["sample"].value_counts()) == {"a": 64, "b_filtered": 50}
    with pytest.raises(gn.InputError, match="hold the same counts"):
        gn.read(paths)


def test_a_merged_file_is_not_passed_over_for_one_of_its_samples(tmp_path):
    save(tmp_path, a_filtered=sample(1), merged=FORMS["merged with others"](sample(1)))
    with pytest.raises(gn.InputError, match="hold the same counts"):
        gn.read(tmp_path)


def test_a_plate_with_a_table_for_each_cell(tmp_path):
    counts = sample(1, 12).to_df().astype(int)
    counts.iloc[:2] = 1 * (np.arange(N_GENES) == 0)  # two empty wells, which are equal by chance
    for well, row in counts.iterrows():
        text = row.to_csv(sep="\t", header=False)
        (tmp_path / f"{well}.counts").write_text(f"{text}__no_feature\t9\n__ambiguous\t1\n")
    (tmp_path / "genes.csv").write_text("gene,length\nG000x,1200\nG001x,800\n")
    (tmp_path / "sorting.csv").write_text("well,fsc,ssc\nspot0,1200,7\nspot1,800,9\n")
    with pytest.warns(UserWarning, match="passed over"):
        adata = gn.read(tmp_path)
    np.testing.assert_array_equal(adata.to_df().loc[counts.index], counts)


def test_side_files_are_listed(tmp_path):
    save(tmp_path, "h5", a=(a := sample(1)))
    save(tmp_path, "csv", b=sample(2), few=sample(3, 4))
    with h5py.File(tmp_path / "molecules.h5", "w") as file:
        file["umi"] = [1]
    anndata.AnnData(obs=a.obs).write_h5ad(tmp_path / "results.h5ad")
    pd.DataFrame({"cluster": range(64)}, a.obs_names).to_csv(tmp_path / "clusters.csv")
    scores = np.random.default_rng(0).normal(size=(64, 50))
    pd.DataFrame(scores, a.obs_names).to_csv(tmp_path / "pca.csv")
    with pytest.warns(UserWarning, match="passed over") as caught:
        assert list(gn.read(tmp_path).obs["sample"].cat.categories) == ["a", "b", "few"]
    said = "".join(str(each.message) for each in caught)
    assert all(name in said for name in ("molecules.h5", "results.h5ad", "clusters.csv", "pca.csv"))


def test_parts_of_an_earlier_study_are_samples(tmp_path):
    study = gn.read(save(tmp_path / "first", a=sample(1), b=sample(2)))
    save(tmp_path / "second", a=study[:64], b=study[64:])
    assert gn.read(tmp_path / "second").n_obs == 128


@pytest.mark.parametrize(
    ("sheet", "expected"),
    [
        ("age,path\n#DIV/0!,a.h5ad\n31,b.h5ad\n", [-1, 31]),
        ("path;age\na.h5ad;#NV\n#c.h5ad;4\nb.h5ad;3,5\n", [-1, 3.5]),
        ("age,path\n#1,a.h5ad\n#2,b.h5ad\n", ["#1", "#2"]),
        ("age,path\n1,a.h5ad\n# 2,b.h5ad\n", [1]),
        ("age,path\n1,a.h5ad\n#2,b.h5ad\n", "Line 3 starts with #"),
        ("age,raw_path,file\n1,b.h5ad,a.h5ad\n", [1]),
        ("age,raw_path,path\n1,b.h5ad,gone.h5ad\n", "'gone.h5ad', which does not exist"),
        ("age,raw,filtered\n1,b.h5ad,a.h5ad\n", "Both 'raw' and 'filtered' hold paths"),
    ],
)
def test_no_row_of_a_sheet_is_lost(tmp_path, sheet, expected):
    save(tmp_path, a=sample(1, 1), b=sample(2, 1))
    (tmp_path / "sheet.csv").write_text(sheet)
    if isinstance(expected, str):
        with pytest.raises(gn.InputError, match=expected):
            gn.read(tmp_path / "sheet.csv")
    else:
        obs = gn.read(tmp_path / "sheet.csv").obs
        assert (obs["sample"].iloc[0], [-1 if pd.isna(n) else n for n in obs["age"]]) == (
            "a",
            expected,
        )


def test_what_the_shared_genes_cost_is_said(tmp_path):
    full, panel = sample(1), sample(2)[:, :40].copy()
    full.var["feature_types"] = ["Gene Expression"] * 290 + ["Antibody Capture"] * 10
    save(tmp_path, full=full, panel=panel)
    with pytest.warns(
        UserWarning, match=r"panel lacks 260 \(260 alone\)|all of 'Antibody"
    ) as caught:
        adata = gn.read(tmp_path)
    assert (len(caught), adata.n_vars, adata.var["measured_in_all"].all()) == (2, 40, True)


def test_results_of_single_samples_are_not_the_studys(tmp_path):
    study = {"a": sample(1), "b": sample(2)}
    for adata in study.values():
        gn.pp.normalize(adata, method="library")
        adata.obsm["X_umap"] = adata.obsm["X_spatial"] = np.ones((64, 2))
        adata.obs["leiden"], adata.uns["leiden"] = "0", {"params": {"resolution": 1}}
    study["a"].var["highly_variable"], study["a"].var["chromosome"] = True, "X"
    with pytest.warns(UserWarning, match="layers/normalized|X_umap"):
        adata = gn.read(save(tmp_path, **study))
    assert (set(adata.obsm), any(adata.layers)) == ({"X_spatial", "X_umap_in_file"}, False)
    assert list(adata.obs.filter(like="leiden")) == ["leiden_in_file"]
    assert list(adata.var) == ["gene_ids", "chromosome", "measured_in_all"]


def test_each_sample_is_checked_for_counts(tmp_path):
    a, b = sample(1), sample(2, 10)
    expected, counts = sp.vstack([a.X, b.X]), b.X
    b.raw, a.raw, b.X = b.copy(), a.copy(), b.X.log1p()
    paths = save(tmp_path, a=a, b=b)
    assert (expected != gn.read(paths, use_raw=True).X).nnz == 0
    assert (counts != gn.read(paths[1], use_raw=True).X).nnz == 0
    with pytest.warns(UserWarning, match=r"only some samples.*b\.h5ad"):
        assert gn.read(paths).X is None
    a.raw = b.raw = None
    with pytest.raises(gn.InputError, match=r"b\.h5ad: X does not hold counts"):
        gn.read(save(tmp_path, a=a, b=b))
    a.layers["counts"], b.layers["counts"], a.X = a.X, counts, None
    assert (expected != gn.read(save(tmp_path, a=a, b=b), layer="counts").X).nnz == 0
    with pytest.warns(UserWarning, match="left out of the joined samples: X"):
        assert (gn.read(paths).layers["counts"] != expected).nnz == 0


def test_unusual_columns_are_joined(tmp_path):
    a, b = sample(1, 2), sample(2, 2)
    a.obs["stage"] = pd.Categorical(["late"] * 2, ["late"], ordered=True)
    b.obs["stage"] = pd.Categorical(["new", "late"], ["new", "late"], ordered=True)
    a.obs["code"], a.obs["n"], b.obs["n"] = np.uint64(2**63 + 1), np.uint64(2**63 + 1), 1
    save(tmp_path, a=a, b=b)
    (tmp_path / "sheet.csv").write_text("path,_index\na.h5ad,x\nb.h5ad,y\n")
    gn.read(tmp_path / "sheet.csv").write_h5ad(tmp_path / "both.h5ad")
    obs = gn.read(tmp_path / "both.h5ad").obs
    assert obs["stage"].dtype == b.obs["stage"].dtype
    assert (obs["code"].iloc[0], list(obs["n"][1:3])) == (2**63 + 1, [2**63 + 1, 1])
    assert list(obs["_index_in_file"]) == list("xxyy")


def test_cells_that_repeat_within_samples_may_between_them(tmp_path):
    X = sample(1, 400).X.toarray()
    X = np.random.default_rng(0).permutation(np.vstack([X, X[:40]]))
    save(tmp_path, a=of_counts(X[:220]), b=of_counts(X[220:]))
    assert gn.read(tmp_path).n_obs == 440
    save(tmp_path, copy=of_counts(X[:220]))
    with pytest.raises(gn.InputError, match=r"copy\.h5ad hold the same counts.*anndata\.concat"):
        gn.read(tmp_path)


@pytest.mark.parametrize("index", ["spot{}", "P1_{}"])
def test_wide_metadata_and_markers_are_no_samples(tmp_path, index):
    save(tmp_path, "csv", a=sample(1), b=sample(2))
    scores = pd.DataFrame(np.random.default_rng(0).random((64, 80))).add_prefix("score")
    scores.rename(index=index.format).to_csv(tmp_path / "metadata.csv")
    scores.iloc[:, :5].set_axis(GENES.index[:64]).to_csv(tmp_path / "markers.csv")
    with pytest.warns(UserWarning, match=r"passed over.*(metadata|markers)\.csv"):
        assert gn.read(tmp_path).shape == (128, N_GENES)


def test_a_plate_of_symbols_beside_as_many_other_tables(tmp_path):
    counts = sample(1, 3).to_df().astype(int).rename(columns={"G007x": "ACTB"})
    for well, row in counts.iterrows():
        row.to_csv(tmp_path / f"{well}.tab", sep="\t", header=False)
        (tmp_path / f"{well}_junctions.tab").write_text("chr1\t100\t200\t3\n" * 5)
    with pytest.warns(UserWarning, match="tables of no genes.*junctions"):
        np.testing.assert_array_equal(gn.read(tmp_path).to_df()[counts.columns], counts)


def test_a_file_that_lies_too_deep_is_listed(tmp_path):
    write(sample(1), tmp_path / "a/outs/filtered_feature_bc_matrix", "h5")
    save(tmp_path / "b/processed", b=sample(2))
    with pytest.warns(UserWarning, match="passed over.*processed"):
        assert gn.read(tmp_path).n_obs == 64
