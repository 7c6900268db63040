import pytest

for needed in "anndata", "dask", "distributed":
    pytest.importorskip(needed)
