"""Wrote `stored-format-3.h5ad`, format 2 and, without `integrate` and size factors, format 1.

Every later version must open them. Do not write them again.
"""

from pathlib import Path

import gpunorm as gn

if __name__ == "__main__":
    adata = gn.simulate("strong", n_cells=90, n_genes=60, depth=5)
    adata.obs["donor"] = ["a", "b"] * 45
    adata.obs["age"] = range(90)
    gn.pp.size_factors(adata, method="library")
    gn.pp.embed(adata, 2, size_factors="size_factors", key_added="embed")
    gn.pp.log_pca(adata, 2, scale=True, regress_out=["age", "donor"], key_added="log_pca")
    gn.pp.residual_pca(adata, 2, batch="donor", key_added="residual_pca")
    gn.pp.glm_pca(adata, 2, batch="donor", tol=1e-9, max_iter=500, key_added="glm_pca")
    gn.pp.sctransform(adata, n_comps=2, batch="donor", regress_out="age", key_added="sctransform")
    gn.pp.integrate(adata, "donor", 2, key_added="integrate")
    adata.write_h5ad(Path(__file__).with_name("stored-format-3.h5ad"))
