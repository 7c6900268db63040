"""On real cells, the embedding ignores depth and tells cell types apart."""

import numpy as np
import pytest

import gpunorm as gn
from tests.embeddings.measures import (
    at_two_depths,
    kappa,
    labelled_counts,
    mixing,
    neighbours,
)
from tests.matrices import real_counts

pytest.importorskip("sklearn")

#: After scanpy's `normalize_total`, `log1p`, 2,000 highly variable genes and 30 components.
KAPPA_OF_SCANPY = {
    "pbmc3k": 0.874,
    "zeisel_subset": 0.969,
    "mixology_rnamix_celseq2": 0.913,
    "osmfish_cortex": 0.654,
    "pbmc_facs": 0.811,
    "worm_neurons": 0.831,
}


def scores(X):
    return gn.embed(X, device="cpu").scores


@pytest.mark.parametrize("name", [*KAPPA_OF_SCANPY, "mixology_celseq2"])
def test_thinned_cells_mix_with_the_others(name):
    X, shallow = at_two_depths(labelled_counts(name)[0])
    assert mixing(scores(X), shallow) >= 0.85


def test_cell_types_are_told_apart_better_than_by_scanpy():
    gains = []
    for name, of_scanpy in KAPPA_OF_SCANPY.items():
        X, labels = labelled_counts(name)
        gains.append(kappa(scores(X), labels) - of_scanpy)
    assert min(gains) >= -0.015
    assert np.mean(gains) >= 0.05


def test_rare_types_stay_together():
    X, labels = labelled_counts("pbmc3k")
    nearest = labels[neighbours(scores(X))[:, :8]]
    for rare in "DC", "Platelet":
        assert (nearest[labels == rare] == rare).mean() > 0.75


def test_deep_reads_of_two_cell_lines():
    X, labels = real_counts("islam2011")
    assert kappa(scores(X), labels) > 0.9


def test_glm_pca_takes_no_more_components_than_a_panel_supports():
    X, labels = labelled_counts("osmfish_cortex")
    fit = gn.glm_pca(X, device="cpu")
    assert kappa(fit.scores, labels) >= KAPPA_OF_SCANPY["osmfish_cortex"] - 0.015
