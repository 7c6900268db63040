"""Against the posterior medians of BASiCS 2.15.5."""

import numpy as np
import pytest

from gpunorm.matrix import as_counts
from gpunorm.methods.basics.fit import basics
from tests.matrices import real_adata, shared_path

#: The median and the largest |log ratio|: three times those between two chains of the package.
TOLERANCES = {
    "spikein_sim": {
        "mu": (0.009, 0.06),
        "delta": (0.024, 0.21),
        "phi": (0.018, 0.09),
        "nu": (0.003, 0.009),
        "s": (0.081, 0.36),
        "theta": (0.05, 0.05),
    },
    "islam2011": {
        "mu": (0.036, 0.18),
        "delta": (0.021, 0.12),
        "phi": (0.084, 0.51),
        "nu": (0.003, 0.06),
        "s": (0.066, 0.3),
        "theta": (0.05, 0.05),
    },
}


def checked_fit(name, device, **options):
    adata, reference = real_adata(name), np.load(shared_path(f"reference/survey/basics_{name}.npz"))
    genes = reference["genes"]
    found = basics(
        as_counts(adata.X, device),
        spike_ins=adata.var["spike_in"],
        spike_concentration=adata.var.filter(like="spike_concentration").iloc[:, 0],
        genes=genes,
        log=False,
        **options,
    )
    np.testing.assert_allclose(found.prior_log_mu[genes], reference["prior_log_mu"], atol=1e-6)
    for parameter, (typical, largest) in TOLERANCES[name].items():
        values = getattr(found, parameter)[genes if parameter in ("mu", "delta") else slice(None)]
        errors = np.abs(np.log(values / reference[f"{parameter}_median"]))
        assert np.median(errors) <= typical, parameter
        assert errors.max() <= largest, parameter
    denoised = found.normalized.compute()[:, reference["gene_subset"]].toarray()
    np.testing.assert_allclose(denoised, reference["denoised"], rtol=TOLERANCES[name]["phi"][1])
    return adata, found


@pytest.mark.parametrize("name", TOLERANCES)
def test_the_mode(name, fast_device):
    assert checked_fit(name, fast_device, estimate="mode")[1].converged


@pytest.mark.parametrize("name", TOLERANCES)
def test_the_chain(name):
    adata, found = checked_fit(name, "cpu")
    assert found.converged
    assert np.median(found.phi_ess) > 400  # the package has 27 and 13, from 20,000 sweeps
    if name == "spikein_sim":
        for table, parameter in (adata.var, "mu"), (adata.var, "delta"), (adata.obs, "phi"):
            lower, upper = getattr(found, f"{parameter}_interval").T
            covered = table[f"true_{parameter}"].between(lower, upper)
            assert covered[np.isfinite(lower)].mean() >= 0.88
