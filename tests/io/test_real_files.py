"""Published files, against what scanpy, anndata, pandas and SciPy read from them."""

import numpy as np
import pytest

import gpunorm as gn
from tests.matrices import real_adata, shared_path

ALL = {"feature_types": "all"}


def read(name, **options):
    return gn.read(shared_path(f"data/formats/{name}"), **options)


@pytest.mark.parametrize(
    ("name", "options", "shape", "total"),
    [
        ("cellranger_v2.h5", {}, (12, 343), 12),
        ("cellranger_v2_two_genomes.h5", {"genome": "hg19_chr21"}, (12, 343), 12),
        ("cellranger_v2_two_genomes.h5", {"genome": "another_genome"}, (12, 343), 13),
        ("cellranger_v2_two_genomes.h5", {"genome": "all"}, (12, 686), 25),
        ("cellranger_v3.h5", {}, (1107, 507), 41_549),
        ("cellranger_v3_antibody.h5", {}, (200, 50), 2764),
        ("cellranger_v3_antibody.h5", ALL, (200, 80), 155_996),
        ("xenium_cell_feature_matrix.h5", {}, (526, 27), 45_726),
        ("xenium_cell_feature_matrix.h5", ALL, (526, 30), 45_729),
        ("mtx_v2", {}, (12, 343), 12),
        ("mtx_v2/hg19_chr21", {}, (12, 343), 12),
        ("mtx_v2_pbmc", {}, (80, 240), 23_110),
        ("mtx_v3/matrix.mtx.gz", {}, (1107, 507), 41_549),
        ("mtx_v3_antibody", {}, (200, 1000), 148_479),
        ("mtx_v3_antibody", ALL, (200, 1017), 1_242_468),
        ("starsolo", {}, (20, 20), 83),
        ("osmfish.loom", {}, (6471, 33), 1_248_106),
        ("r_table_pbmc.txt", {}, (80, 230), 19_633),
        ("r_table_cellmix1.csv.gz", {}, (266, 11_798), 1_633_091),
        ("featurecounts.txt", {}, (6, 1378), 729_379),
    ],
)
def test_shape_and_total(name, options, shape, total, tmp_path):
    adata = read(name, **options)
    assert (adata.shape, adata.X.sum(dtype=float)) == (shape, total)
    assert (adata.X.format, adata.X.dtype) == ("csr", np.float32)
    assert adata.var_names.is_unique
    assert adata.obs_names.is_unique
    adata.write_h5ad(tmp_path / "saved.h5ad")


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_h5_and_mtx_of_one_run_agree(version):
    h5, mtx = read(f"cellranger_{version}.h5"), read(f"mtx_{version}")
    assert (h5.X != mtx.X).nnz == 0
    assert list(h5.obs_names) == list(mtx.obs_names)
    assert list(h5.var_names) == list(mtx.var_names)
    assert list(h5.var["gene_ids"]) == list(mtx.var["gene_ids"])


def test_loom_has_the_counts_of_its_h5ad():
    loom = read("osmfish.loom")
    assert (loom.X != real_adata("osmfish_cortex").X).nnz == 0
    assert (loom.var_names[0], loom.obs_names[0]) == ("Gad2", "778")


def test_old_h5ad_is_read_as_saved():
    adata = read("legacy_scaled.h5ad")
    assert adata.raw.X.sum(dtype=float) == pytest.approx(319_044.24, rel=1e-6)
