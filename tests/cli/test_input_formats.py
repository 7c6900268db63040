import pytest
import scipy.io
import scipy.sparse as sp

import gpunorm as gn
from tests.matrices import small_counts

anndata, pd = map(pytest.importorskip, ("anndata", "pandas"))

COUNTS = small_counts()[0]
GENES = [f"g{gene}" for gene in range(90)]


@pytest.mark.parametrize("cells_in_rows", [False, True])
def test_text(run, cells_in_rows):
    table = pd.DataFrame(COUNTS, [f"c{cell}" for cell in range(75)], GENES)
    (table if cells_in_rows else table.T).to_csv("in.csv", sep=";")
    option = ["--cells-in-rows"] * cells_in_rows
    status, out, _ = run("normalize", "in.csv", "-o", "out.h5ad", "--method", "library", *option)
    assert status == 0
    assert "Read 75 cells x 90 genes from in.csv\n  text separated by semicolons" in out
    adata = anndata.read_h5ad("out.h5ad")
    assert (adata.to_df() == table).all(axis=None)
    expected = gn.size_factors(COUNTS, method="library")
    assert adata.obs["size_factors"].to_numpy() == pytest.approx(expected)


def test_genomes_and_feature_types(run, tmp_path):
    ids = [f"{'hg19' if gene < 50 else 'mm10'}_ENSG{gene}" for gene in range(87)] + ["CD4"] * 3
    types = ["Gene Expression"] * 87 + ["Antibody Capture"] * 3
    pd.DataFrame([ids, GENES, types]).T.to_csv("features.tsv", sep="\t", header=False, index=False)
    (tmp_path / "barcodes.tsv").write_text("\n".join(map(str, range(75))))
    scipy.io.mmwrite("matrix.mtx", sp.coo_matrix(COUNTS.T))
    command = "normalize", ".", "-o", "out.zarr", "--method", "library", "--force"
    assert "several genomes: 'hg19', 'mm10'" in run(*command)[2]
    out = run(*command, "--genome", "mm10")[1]
    assert "75 cells x 37 genes" in out
    assert "  left out 3 Antibody Capture features\n  genome mm10\n" in out
    assert "3 antibodies: by clr" in run(*command, "--genome", "mm10", "--method", "clr")[1]
    both = "--feature-types", "Gene Expression, Antibody Capture"
    assert "75 cells x 53 genes" in run(*command, "--genome", "hg19", *both)[1]
    status, _, error = run("normalize", "out.zarr", "-o", "again.h5ad", "--genome", "hg19")
    assert (status, "does not apply" in error) == (1, True)


@pytest.mark.parametrize("name", ["ERCC-0000{}", "ERCC.0000{}", "ercc92___ERCC-0000{}"])
def test_spike_ins_are_known_by_their_names(run, name):
    genes = [*map(name.format, range(5)), "ERCC1", "ERCC6L2-AS1", "ercc-1", *GENES[8:]]
    pd.DataFrame(COUNTS.T, genes).add_prefix("c").to_csv("in.csv")
    assert "  5 spike-ins do not" in run("normalize", "in.csv", "-o", "out.h5ad")[1]
    adata = anndata.read_h5ad("out.h5ad")
    assert adata.obs["size_factors"].to_numpy() == pytest.approx(gn.size_factors(COUNTS[:, 5:]))

    controls_alone = adata[:, :5].copy()
    adata.var["spike_in"] = False
    for each in adata, controls_alone:
        gn.pp.size_factors(each, method="library")
        expected = gn.size_factors(each.X, method="library")
        assert each.obs["size_factors"].to_numpy() == pytest.approx(expected)
