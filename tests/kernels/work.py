"""What each routine asks of a GPU that holds the counts, as counted by the emulator.

`python -m tests.kernels.work` prints it, for few and for many groups of cells.
"""

from dataclasses import asdict
from functools import partial

import numpy as np
import scipy.sparse as sp

import gpunorm as gn
from tests.emulator import emulated_device
from tests.matrices import small_counts

X = small_counts(n_cells=360, n_genes=40, depth=20)[0].astype(np.float32)
X[:, 0] = 1  # as every real cell has somewhere, which spares a sample for the check of counts
X = sp.csr_matrix(X)
FEW, MANY = 2, 20
pooled = partial(gn.size_factors, method="pooled", pool_sizes=[2, 3], positive=False)

#: For each cell's group, the routine as a function of `X` and `device`.
ROUTINES = {
    "pooling, clusters": lambda groups: partial(pooled, clusters=groups),
    "pooling, batches": lambda groups: partial(pooled, clusters=None, batch=groups),
    "pooling, one cluster": lambda groups: partial(
        pooled, clusters=None, max_cluster_size=np.sum(groups == 0)
    ),
    "log-normalize": lambda groups: partial(gn.log_normalize, size_factors=groups + 1),
    "deviance": lambda groups: partial(gn.gene_deviance, batch=groups),
    "residuals": lambda groups: partial(gn.null_residuals, batch=groups),
    "embedding": lambda groups: partial(gn.embed, n_comps=2, size_factors=groups + 1),
    "residual PCA": lambda groups: partial(gn.residual_pca, n_comps=2, batch=groups),
    "GLM-PCA, two sweeps": lambda groups: partial(gn.glm_pca, n_comps=2, tol=1.0, batch=groups),
}


def work_of(routine: str, n_groups: int) -> tuple[dict[str, int], int]:
    """The numbers of calls, and the bytes copied either way."""
    gpu = emulated_device(checked=False)
    matrix = gpu.sparse.csr_matrix(X)
    gpu.xp.work.uploads = gpu.xp.transfers.to_device = 0
    ROUTINES[routine](np.arange(X.shape[0]) % n_groups)(X=matrix, device=gpu)
    return asdict(gpu.xp.work), gpu.xp.transfers.to_host + gpu.xp.transfers.to_device


if __name__ == "__main__":
    row = "{:<22}{:>7}{:>10}{:>12}{:>18}{:>9}{:>14}".format
    print(f"{X.shape[0]} cells x {X.shape[1]} genes")
    print(row("", "groups", *work_of("deviance", FEW)[0], "bytes copied"))
    for name in ROUTINES:
        for n_groups in FEW, MANY:
            calls, copied = work_of(name, n_groups)
            print(row(name, n_groups, *calls.values(), copied))
