"""`gn.read` on many samples."""

import shutil

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.io.gene_names import renumbered
from tests.studies import joined, samples, shuffled, write, write_all

pytestmark = pytest.mark.filterwarnings("ignore:The gene lists differ", "ignore:.*not unique")


def test_any_mix_of_formats_and_any_order(tmp_path):
    study = samples(5)
    expected = joined(study, "outer")
    paths = write_all({n: shuffled(a, int(n[1])) for n, a in study.items()}, tmp_path)
    for given in paths[::-1], tmp_path, dict(zip(study, paths, strict=True)):
        with pytest.warns(UserWarning, match="have 76 genes, 80 are in any, and 60 are in all"):
            adata = gn.read(given, all_genes=True)
        assert (adata.X != expected.X).nnz == 0
        assert [*adata.obs_names, *adata.var_names] == [*expected.obs_names, *expected.var_names]
        assert list(adata.obs["sample"]) == list(expected.obs["sample"])
        assert list(adata.var["measured_in_all"]) == [False] * 20 + [True] * 60
        assert list(np.flatnonzero(~adata.varm["measured"][:, 1])) == [4, 5, 6, 7]
    adata.write_h5ad(tmp_path / "joined.h5ad")
    with pytest.warns(UserWarning, match="passed over.*joined.h5ad"):
        assert (gn.read(tmp_path).X != joined(study).X).nnz == 0
    gn.pp.size_factors(adata, method="library")
    factors = gn.size_factors(joined(study).X, method="library")
    np.testing.assert_allclose(adata.obs["size_factors"], factors)


def test_ids_come_before_names(tmp_path):
    study = samples(3)
    expected = joined(study, "outer").X.toarray()
    study["s1"].var_names = [f"{name}_new" for name in study["s1"].var_names]
    study["s1"].var["gene_ids"] += ".7"
    by_id = study["s2"].var
    study["s2"].var = pd.DataFrame({"feature_name": by_id.index}, list(by_id["gene_ids"]))
    adata = gn.read(write_all(study, tmp_path, ["h5ad"]), all_genes=True)
    np.testing.assert_array_equal(adata.X.toarray(), expected)
    assert list(adata.var_names[3:5]) == ["G03_new", "G04"]


def test_repeated_names_are_not_matched_by_position(tmp_path):
    (tmp_path / "a.csv").write_text("gene,c,d\nA,1,2\nB,5,6\nA,10,20\n")
    (tmp_path / "b.csv").write_text("gene,e,f\nA,30,40\nA,3,4\nB,7,8\n")
    with pytest.warns(UserWarning, match="added up"):
        adata = gn.read(tmp_path)
    assert adata.X.toarray().tolist() == [[11, 5], [22, 6], [33, 7], [44, 8]]
    assert list(adata.obs_names) == list("cdef")


def test_columns_layers_and_raw_survive(tmp_path):
    study = samples(2)
    for number, adata in enumerate(study.values()):
        adata.obs[f"flag{number}"], adata.obs[f"n{number}"] = True, 2**60 + 1
        adata.obs["mixed"], adata.obs["sample"] = [7, "x"][number], "theirs"
        adata.obsm["spatial"], adata.layers["twice"] = np.ones((40, 2)), 2 * adata.X
        adata.raw = adata[:, 10:].copy()
    gn.read(write_all(study, tmp_path, ["h5ad", "zarr"])).write_h5ad(tmp_path / "all.h5ad")
    adata = gn.read(tmp_path / "all.h5ad")
    first, last = (adata.obs.iloc[row].dropna().to_dict() for row in (0, -1))
    own = {"original_name": "cell0", "flag0": True, "n0": 2**60 + 1, "mixed": "7"}
    assert first == {"sample": "s0", "sample_in_file": "theirs", **own}
    assert (last["mixed"], "flag0" in last) == ("x", False)
    assert (adata.layers["twice"] != 2 * adata.X).nnz == 0
    assert (adata.obsm["spatial"].shape, adata.raw.shape) == ((80, 2), (80, 66))


def test_a_spike_in_that_a_sample_lacks_scales_nothing(tmp_path):
    study = samples(2)
    for adata in study.values():
        adata.var_names = [f"ERCC-000{n[1:]}" if n < "G12" else n for n in adata.var_names]
    adata = gn.read(write_all(study, tmp_path), all_genes=True)
    gn.pp.size_factors(adata, method="spike_in")
    totals = joined(study).X[:, :4].sum(axis=1).A1
    np.testing.assert_allclose(adata.obs["size_factors"], totals / totals.mean())


@pytest.mark.parametrize("kind", ["h5", "csv"])
def test_another_species_is_named(tmp_path, kind):
    study = samples()
    study["s1"].var["gene_ids"] = study["s1"].var["gene_ids"].str.replace("ENS", "ENSMUS")
    study["s1"].var_names = study["s1"].var_names.str.lower()
    with pytest.raises(gn.InputError, match=rf"s1\.{kind} .*another species"):
        gn.read(write_all(study, tmp_path, [kind]))


def test_duplicates_and_damage_are_named(tmp_path):
    paths = write_all(study := samples(), tmp_path)
    copy = write(shuffled(study["s0"], 0)[::-1].copy(), tmp_path / "copy", "mtx")
    (cut := tmp_path / "cut.h5").write_bytes(paths[1].read_bytes()[:5000])
    for more, message in [
        (paths[0], r"s0\.h5ad is given twice"),
        (copy, r"copy and .*s0\.h5ad hold the same counts"),
        (cut, r"cut\.h5.*damaged"),
        (tmp_path / "none.h5", r"none\.h5 does not exist"),
    ]:
        with pytest.raises(gn.InputError, match=message):
            gn.read([*paths, more])
    with pytest.raises(gn.InputError, match="no samples"):
        gn.read([])
    with pytest.raises(gn.InputError, match="does not apply"):
        gn.read(paths, annotation="length")


@pytest.mark.parametrize(
    ("stem", "kind"),
    [
        ("{}/outs/filtered_feature_bc_matrix", "h5"),
        ("{}/outs/filtered_gene_bc_matrices/hg19", "mtx"),
        ("{}/Solo.out/Gene/filtered", "mtx"),
        ("{}_filtered_feature_bc_matrix", "h5"),
        ("{}/adata", "h5ad"),
    ],
)
def test_samples_are_named_by_their_paths(tmp_path, stem, kind):
    paths = [write(a, tmp_path / stem.format(name), kind) for name, a in samples(2).items()]
    names = ["s0_adata", "s1_adata"] if kind == "h5ad" else ["s0", "s1"]
    for given in tmp_path, paths:
        assert list(gn.read(given).obs["sample"].cat.categories) == names


def test_single_inputs_stay_single(tmp_path):
    adata = samples()["s0"]
    folder = write(adata, tmp_path / "one", "mtx")
    write(adata, folder / "copy", "h5ad")
    assert "sample" not in gn.read(folder).obs
    table = adata.to_df().rename_axis("cell")
    table.insert(0, "file", "one/copy.h5ad")
    table.to_csv(tmp_path / "table.csv")
    assert gn.read(tmp_path / "table.csv").shape == adata.shape
    (tmp_path / "table.csv").write_text("gene,pathway path,c,d\nA,x,1,2\nB,y,3,4\n")
    assert gn.read(tmp_path / "table.csv").shape == (2, 2)


@pytest.mark.parametrize(
    "sheet",
    [
        "sample,path,donor,age\nb,s0.h5ad,007,3.1E+01\na,s1.h5,8,\n",
        '\ufeffStudy;;;\r\n\r\n"Sample";"File";donor;age\r\n a ;s1.h5;8;NA\r\nb;s0.h5ad;007;31,0',
        "\tdata\tsample_id\tdonor\tage\n0\ts0.h5ad\tb\t007\t31\n# not yet\n1\ts1.h5\ta\t8\t\n",
    ],
)
def test_sheets(tmp_path, sheet):
    write_all(samples(2), tmp_path)
    (tmp_path / "sheet.csv").write_bytes(sheet.encode())
    obs = gn.read(tmp_path / "sheet.csv").obs.drop_duplicates("sample")
    assert (list(obs["sample"]), list(obs["donor"])) == (["a", "b"], ["8", "007"])
    assert list(obs["age"].fillna(-1)) == [-1, 31]


@pytest.mark.parametrize(
    ("sheet", "message"),
    [
        ("sample,path\na,s0.h5ad\nb,s9.h5\n", "Line 3 names 's9.h5', which does not exist"),
        ("sample,path\na,here\nb,there\n", "Line 2 names 'here'"),
        ("sample,path\na,s0.h5ad\nb,\n", "Line 3 has no path"),
        ("sample,path\na,s0.h5ad\na,s1.h5\n", "both called 'a'"),
        ("sample,path\na,s0.h5ad\n,s1.h5\n", "Line 3 has no name"),
        ("sample,path\na,s0.h5ad,x\nb,s1.h5\n", "under no heading"),
    ],
)
def test_mistakes_in_sheets(tmp_path, sheet, message):
    write_all(samples(2), tmp_path)
    (tmp_path / "sheet.csv").write_text(sheet)
    with pytest.raises(gn.InputError, match=message):
        gn.read(tmp_path / "sheet.csv")


def test_a_joined_input_keeps_its_unmeasured_genes_out(tmp_path):
    paths = write_all(samples(), tmp_path)
    gn.read(paths[:2]).write_h5ad(tmp_path / "both.h5ad")
    shutil.move(paths[2], tmp_path / "late")
    assert gn.read([tmp_path / "both.h5ad", tmp_path / "late"]).var["measured_in_all"].sum() == 68


def test_renumbering():
    matrix = sp.random(20, 300, 0.3, "csr", random_state=0)
    places = np.random.default_rng(0).integers(-1, 200, 300)
    found = renumbered(matrix, places, 200)
    assert found.has_canonical_format
    np.testing.assert_allclose(found.toarray(), matrix @ (places[:, None] == np.arange(200)))


def test_dense_and_csc_samples(tmp_path):
    expected = joined(study := samples(2))
    for adata, X in zip(study.values(), (sp.csr_matrix.toarray, sp.csc_matrix), strict=True):
        adata.X = X(adata.X)
    assert (gn.read(write_all(study, tmp_path, ["h5ad"])).X != expected.X).nnz == 0
