import re

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.cli import main
from tests.annotated import in_storage
from tests.matrices import small_counts
from tests.quality.test_cells import CELLS, RAW, calls

anndata = pytest.importorskip("anndata")


def annotated(X):
    return anndata.AnnData(X, var=pd.DataFrame(index=[f"G{n}" for n in range(X.shape[1])]))


@pytest.fixture
def samples(tmp_path):
    """The empty droplets are a minority of this study."""
    (folder := tmp_path / "samples").mkdir()
    annotated(sp.csr_matrix(small_counts(1200, 300, depth=3, rng=1)[0])).write_h5ad(
        folder / "good.h5ad"
    )
    annotated(RAW[70:1100]).write_h5ad(folder / "raw.h5ad")
    return folder


@pytest.mark.parametrize("storage", ["backed", "dask"])
def test_any_storage_gives_the_calls_of_the_genes_alone(storage, tmp_path):
    adata = annotated(sp.hstack([RAW, np.full((RAW.shape[0], 1), 500, np.int32)], "csr"))
    adata.var["feature_types"] = ["Gene Expression"] * 300 + ["Antibody Capture"]
    with in_storage(adata, storage, tmp_path) as adata, gn.settings.override(memory="1MB"):
        gn.pp.call_cells(adata, device="cpu")
    np.testing.assert_array_equal(adata.obs["cell_fdr"], (expected := calls(RAW)).fdr)
    np.testing.assert_array_equal(adata.var["ambient"], np.append(expected.ambient, 0))


def test_a_filtered_matrix_passes_through_and_says_so():
    with pytest.warns(gn.GpunormWarning, match="already filtered"):
        gn.pp.call_cells(adata := annotated(CELLS))
    assert adata.obs["is_cell"].all()
    assert adata.obs["cell_fdr"].isna().all()


def test_an_unfiltered_sample_of_a_study_is_refused_until_its_cells_are_called(samples, tmp_path):
    study = gn.read(samples)
    for function in gn.pp.normalize, gn.pp.embed:
        with pytest.raises(gn.InputError, match=r"The sample 'raw.*' looks unfiltered"):
            function(study)
    gn.pp.call_cells(study)
    study.write_h5ad(tmp_path / "called.h5ad")
    table = pd.DataFrame(gn.read(tmp_path / "called.h5ad").uns["gpunorm"]["call_cells"]["samples"])
    assert table["filtered"].tolist() == [True, False]
    assert table["n_cells"].tolist() == [1200, pytest.approx(50, abs=3)]
    gn.pp.normalize(study[study.obs["is_cell"]].copy())


@pytest.mark.parametrize("filters", [[], ["--min-counts", "5"]])
def test_the_command_refuses_it_too(samples, tmp_path, capsys, filters):
    assert main(["preprocess", str(samples), "-o", str(tmp_path / "out.h5ad"), *filters]) == 1
    assert re.search("error: The sample 'raw.*' looks unfiltered", capsys.readouterr().err)
