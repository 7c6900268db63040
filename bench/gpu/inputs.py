"""The counts on which the steps are timed: any number of the first cells, on either device."""

import numpy as np
import scipy.sparse

import gpunorm as gn
from bench.gpu.steps import Given
from bench.grown import grow, stand_in

N_CHOSEN_GENES = 2000
CELLS_FOR_CHOOSING = 20_000


class Inputs:
    def __init__(self, n_cells, n_genes):
        self.n_cells = n_cells
        self._host, self._labels = grow(n_cells, origin=stand_in(n_genes))
        self._on_gpu = None
        self._factors = np.random.default_rng(0).lognormal(0, 0.3, n_cells)
        deviance = gn.gene_deviance(self.counts(min(n_cells, CELLS_FOR_CHOOSING)), device="cpu")
        self._genes = np.argsort(-deviance)[: min(N_CHOSEN_GENES, n_genes // 2)]

    def given(self, n_cells):
        return Given(self._labels[:n_cells], self._factors[:n_cells], self._genes)

    def counts(self, n_cells, gpu=None):
        parts, sparse = (self._host.data, self._host.indices, self._host.indptr), scipy.sparse
        if gpu is not None:
            self._on_gpu = self._on_gpu or tuple(map(gpu.asarray, parts))
            parts, sparse = self._on_gpu, gpu.sparse
        (values, genes, offsets), end = parts, int(self._host.indptr[n_cells])
        arrays = values[:end], genes[:end], offsets[: n_cells + 1]
        return sparse.csr_matrix(arrays, shape=(n_cells, self._host.shape[1]))
