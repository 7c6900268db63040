"""Small studies, whose samples can be written in each format."""

import anndata
import h5py
import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse as sp

import gpunorm as gn

FORMATS = ("h5ad", "h5", "mtx", "csv", "zarr")


def samples(n_samples=3, n_cells=40, n_genes=80):
    """By name. Each lacks other genes, and all have the same names of cells."""
    counts = gn.simulate(n_cells=n_samples * n_cells, n_genes=n_genes, depth=5).X
    var = pd.DataFrame({"gene_ids": [f"ENSG{900 - n:011}" for n in range(n_genes)]})
    var.index = [f"G{n:02}" for n in range(n_genes)]
    found = {}
    for number in range(n_samples):
        adata = anndata.AnnData(sp.csr_matrix(counts[number::n_samples]), var=var.copy())
        adata.obs_names = [f"cell{n}" for n in range(n_cells)]
        found[f"s{number}"] = adata[:, np.arange(n_genes) // 4 != number].copy()
    return found


def shuffled(adata, seed):
    return adata[:, np.random.default_rng(seed).permutation(adata.n_vars)].copy()


def write(adata, stem, kind):
    stem.parent.mkdir(parents=True, exist_ok=True)
    path = stem if kind == "mtx" else stem.with_name(f"{stem.name}.{kind}")
    if kind in ("h5ad", "zarr"):
        getattr(adata, f"write_{kind}")(path)
    elif kind == "csv":
        adata.to_df().T.to_csv(path)
    elif kind == "mtx":
        path.mkdir()
        scipy.io.mmwrite(path / "matrix.mtx", adata.X.T)
        (path / "barcodes.tsv").write_text("\n".join(adata.obs_names))
        genes = adata.var["gene_ids"].items()
        (path / "features.tsv").write_text("".join(f"{i}\t{name}\n" for name, i in genes))
    else:
        texts = {"barcodes": adata.obs_names, "features/name": adata.var_names}
        with h5py.File(path, "w") as file:
            for name, values in (texts | {"features/id": adata.var["gene_ids"]}).items():
                file[f"matrix/{name}"] = np.array(list(values), "S")
            for name in "data", "indices", "indptr":
                file[f"matrix/{name}"] = getattr(adata.X, name)
            file["matrix/shape"] = adata.shape[::-1]
    return path


def write_all(study, folder, kinds=FORMATS):
    each = enumerate(study.items())
    return [write(adata, folder / name, kinds[n % len(kinds)]) for n, (name, adata) in each]


def joined(study, join="inner"):
    adata = anndata.concat(study, join=join, label="sample", index_unique="_", fill_value=0)
    return adata[:, adata.var_names.sort_values()].copy()
