"""h5ad, zarr, Cell Ranger h5 and loom, and telling the formats apart."""

import anndata
import h5py
import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.io import h5ad

COUNTS = np.array([[5, 0, 9], [0, 3, 7]], np.int32)


def write_matrix(group, counts=COUNTS):
    X = sp.csr_matrix(counts)
    group.update(data=X.data, indices=X.indices, indptr=X.indptr, shape=X.shape[::-1])
    group["barcodes"] = np.array([b"AAAC-1", b"AAAG-1"])


@pytest.fixture
def cellranger(tmp_path):
    with h5py.File(tmp_path / "filtered.h5", "w") as file:
        write_matrix(file.create_group("matrix"))
        file.create_group("matrix/features").update(
            id=[b"E1", b"E2", b"CD4"],
            name=[b"ACTB", b"Actb", b"CD4"],
            feature_type=[b"Gene Expression"] * 2 + [b"Antibody Capture"],
            genome=[b"GRCh38", b"mm10", b""],
            _all_tag_keys=[b"genome"],
        )
    return tmp_path / "filtered.h5"


def test_genomes_of_cellranger_3(cellranger):
    with pytest.raises(gn.InputError, match="several genomes: 'GRCh38', 'mm10'"):
        gn.read(cellranger)
    with pytest.raises(gn.InputError, match="no genome 'hg19'"):
        gn.read(cellranger, genome="hg19")
    mouse = gn.read(cellranger, genome="mm10")
    assert (mouse.X.toarray().tolist(), list(mouse.var_names)) == ([[0], [3]], ["Actb"])
    everything = gn.read(cellranger, genome="all", feature_types="all")
    np.testing.assert_array_equal(everything.X.toarray(), COUNTS)


def test_genomes_of_cellranger_2(tmp_path):
    with h5py.File(tmp_path / "old.h5", "w") as file:
        for genome, counts in ("hg19", COUNTS), ("mm10", 2 * COUNTS):
            write_matrix(file.create_group(genome), counts)
            file[genome].update(genes=[b"E1", b"E2", b"E3"], gene_names=[b"A", b"B", b"A"])
    with pytest.raises(gn.InputError, match="several genomes: 'hg19', 'mm10'"):
        gn.read(tmp_path / "old.h5")
    adata = gn.read(tmp_path / "old.h5", genome="mm10")
    np.testing.assert_array_equal(adata.X.toarray(), 2 * COUNTS)
    assert list(adata.var_names) == ["A", "B", "A-1"]


def test_damaged_cellranger(cellranger):
    with h5py.File(cellranger, "r+") as file:
        file["matrix/indices"][0] = 77
    with pytest.raises(gn.InputError, match="damaged"):
        gn.read(cellranger, genome="all")
    cellranger.write_bytes(cellranger.read_bytes()[:3000])
    with pytest.raises(gn.InputError, match="truncated"):
        gn.read(cellranger)


def test_loom_keeps_layers_and_attributes(tmp_path, monkeypatch):
    monkeypatch.setattr(h5ad, "BLOCK_ENTRIES", 3)
    with h5py.File(tmp_path / "cells.loom", "w") as file:
        file["matrix"], file["layers/spliced"] = COUNTS.T, COUNTS.T // 2
        file["row_attrs/Gene"] = ["A", "B", "Ç"]
        file.create_group("col_attrs").update(CellID=[7, 8], type=["T", "B"], umap=np.eye(2))
    adata = gn.read(tmp_path / "cells.loom")
    np.testing.assert_array_equal(adata.X.toarray(), COUNTS)
    np.testing.assert_array_equal(adata.layers["spliced"].toarray(), COUNTS // 2)
    np.testing.assert_array_equal(adata.obsm["umap"], np.eye(2))
    assert list(adata.var_names) == ["A", "B", "Ç"]
    assert adata.obs["type"].to_dict() == {"7": "T", "8": "B"}


@pytest.mark.filterwarnings("ignore:.*zarr")
@pytest.mark.parametrize("kind", ["h5ad", "zarr"])
def test_anndata_is_read_as_saved(tmp_path, kind):
    saved = anndata.AnnData(COUNTS, uns={"note": "kept"})
    getattr(saved, f"write_{kind}")(tmp_path / "no suffix")
    adata = gn.read(str(tmp_path / "no suffix"))
    np.testing.assert_array_equal(adata.X, COUNTS, strict=True)
    assert adata.uns["note"] == "kept"
    with pytest.raises(gn.InputError, match=r"`genome`.*does not apply"):
        gn.read(tmp_path / "no suffix", genome="hg19")


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.xlsx", "CSV UTF-8"), ("a.rds.gz", "R object"), ("a.tar.gz", "Unpack"), ("a.h5ad", "HDF5")],
)
def test_other_files_get_a_remedy(tmp_path, name, message):
    with pytest.raises(gn.InputError, match="does not exist"):
        gn.read(tmp_path / name)
    (tmp_path / name).write_bytes(b"\x00\xff")
    with pytest.raises(gn.InputError, match=message):
        gn.read(tmp_path / name)


def test_other_hdf5(tmp_path):
    with h5py.File(tmp_path / "molecule_info.h5", "w") as file:
        file["umi"] = [1]
    with pytest.raises(gn.InputError, match="another kind of HDF5"):
        gn.read(tmp_path / "molecule_info.h5")


def test_a_zarr_store_that_lacks_values_is_refused(tmp_path):
    gn.simulate(n_cells=50, n_genes=40).write_zarr(tmp_path / "in.zarr")
    next(file for file in (tmp_path / "in.zarr/X/data").rglob("0") if file.is_file()).unlink()
    with pytest.raises(gn.InputError, match="files of X/data are missing"):
        gn.read(tmp_path / "in.zarr")
