from types import SimpleNamespace

import numpy as np
import pandas as pd

import gpunorm as gn
from gpunorm.comparison.table import could_not_run, verdict

NO_CHOICES = SimpleNamespace(choices={})


def test_residual_pca_is_found_to_follow_depth():
    adata = gn.simulate("moderate", n_cells=300, n_genes=400)
    methods = ["none", "auto", "embed", "residual_pca"]
    table = gn.compare(adata, methods=methods, labels="label", n_comps=4, device="cpu")
    mixing = table["mixing"]
    assert mixing["none"] < mixing["residual_pca"] < 0.85 < mixing["embed"]
    first, *_, last = verdict(table, table.details)
    assert first.startswith("For clustering these cells, use embed:")
    assert "auto chose" in last


def test_noise_that_mixes_well_is_not_recommended():
    scores = {"mixing": [1, 0.9, 0.7, 0.2], "kappa": [0.1, 0.88, 0.9, 0.9]}
    assert verdict(pd.DataFrame(scores, ["noise", "good", "fair", "poor"]), NO_CHOICES) == [
        "For clustering these cells, use good: like cells stay neighbours whatever their depth "
        "(mixing 0.90), and the labels are told apart about as well as by any method (kappa 0.88).",
        "Free of depth, but with less of the cells' structure: noise (mixing 1.00).",
        "Components that partly follow depth: fair (mixing 0.70).",
        "Components whose clusters would follow depth: poor (mixing 0.20).",
    ]


def test_the_best_of_poor_methods_is_not_called_good():
    table = pd.DataFrame({"mixing": [0.5, 0.2, np.nan]}, ["a", "b", "failed"])
    assert verdict(table, NO_CHOICES)[0].startswith("No method both removes depth")
    assert verdict(table.iloc[2:], NO_CHOICES) == []


def test_methods_that_could_not_run_share_a_line():
    reasons = ["No spike-ins. Mark them.", "", "No spike-ins.", "Too few genes."]
    table = pd.DataFrame({"reason": reasons}, list("abcd"))
    assert could_not_run(table) == "Could not run: a and c (no spike-ins); d (too few genes)."
    assert could_not_run(table.loc[["b"]]) == ""
