"""The same answer as scran."""

from pathlib import Path

import numpy as np
import pytest

import gpunorm as gn
from tests.matrices import real_counts, shared_path

FIXTURE = np.load(Path(__file__).parents[2] / "data" / "scran_parity.npz")
REAL = [
    "islam2011",
    "mixology_celseq2",
    "mixology_rnamix_celseq2",
    "osmfish_cortex",
    "pbmc3k",
    "pbmc_facs",
    "worm_neurons",
    "zeisel_subset",
]
EVERYWHERE = ["labels_raw", "no_clusters_raw"]
WITH_OPTIONS = [
    "labels_paper_sizes",
    "labels_min_mean_1",
    "labels_even_genes",
    "labels_scaling_detected",
]


def options_of(key, X, labels):
    return {"clusters": labels} | {
        "labels_raw": {},
        "no_clusters_raw": {"clusters": None},
        "labels_paper_sizes": {"pool_sizes": [20, 40, 60, 80, 100]},
        "labels_min_mean_1": {"min_mean": 1},
        "labels_max_size_60": {"max_cluster_size": 60},
        "labels_max_size_300": {"max_cluster_size": 300},
        "labels_reference_1": {"reference_cluster": 1},
        "labels_reference_4": {"reference_cluster": 4},
        "labels_even_genes": {"genes": np.arange(0, X.shape[1], 2)},
        "labels_scaling_detected": {"scaling": np.asarray((X > 0).sum(axis=1)).ravel()},
    }[key]


@pytest.mark.parametrize(
    "key", [*EVERYWHERE, *WITH_OPTIONS, "labels_max_size_60", "labels_reference_1"]
)
def test_simulated_counts(fast_device, key):
    options = options_of(key, FIXTURE["counts"], FIXTURE["labels"])
    factors = gn.size_factors(
        FIXTURE["counts"], method="pooled", positive=False, device=fast_device, **options
    )
    np.testing.assert_allclose(factors, FIXTURE[key], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "key"),
    [(name, key) for name in REAL for key in EVERYWHERE]
    + [("pbmc_facs", key) for key in [*WITH_OPTIONS, "labels_max_size_300", "labels_reference_4"]],
)
def test_real_counts(fast_device, name, key, record_property):
    X, labels = real_counts(name)
    expected = np.load(shared_path(f"reference/scran/{name}.npz"))[key]
    options = options_of(key, X, labels)
    result = gn.pooled_size_factors(X, positive=False, device=fast_device, **options)

    # scran inflates the one cluster that is smaller than every pool: 14 platelets.
    pooled = result.status == "pooled"
    assert (~pooled).sum() == (14 if (name, key) == ("pbmc3k", "labels_raw") else 0)
    ratios = result.size_factors[pooled] / expected[pooled]
    difference = np.abs(ratios / (1 if pooled.all() else ratios.mean()) - 1).max()
    record_property("difference", float(difference))
    assert difference <= 1e-6
