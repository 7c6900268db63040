"""A damaged fit is refused, whether or not it has a checksum."""

from copy import deepcopy
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import gpunorm as gn
from gpunorm.embeddings.store import read_arrays, write_arrays

anndata = pytest.importorskip("anndata")

DATA = Path(__file__).parents[1] / "data"
KINDS = ["embed", "log_pca", "residual_pca", "glm_pca", "sctransform"]
STORED = [(1, kind) for kind in KINDS] + [(2, kind) for kind in [*KINDS, "integrate"]]


@cache
def reference_in(number):
    return anndata.read_h5ad(DATA / f"stored-format-{number}.h5ad")


def placed(reference, kind):
    gn.pp.project(query := reference_in(2)[::3].copy(), reference, key=kind, device="cpu")
    return np.column_stack([query.obsm[kind], query.obs["novelty"].fillna(0)])


def arrays_in(group):
    for name, value in list(group.items()):
        if isinstance(value, dict):
            yield from arrays_in(value)
        else:
            yield group, name, np.asarray(value)


def with_entry(array, value, rng):
    changed = array.astype(np.result_type(array, np.asarray(value)))
    changed.flat[rng.integers(array.size)] = value
    return changed


def impossible_forms(array, rng):
    """Changes that show without a checksum."""
    if array.ndim and array.size:
        axis = rng.integers(array.ndim)
        yield from (np.delete(array, 0, axis), np.concatenate([array, array], axis), array[None])
    if array.size and array.dtype.kind in "iuf":
        yield with_entry(array, np.nan, rng)
    if array.ndim and array.size and array.dtype.kind == "i":
        yield from (with_entry(array, 10**9, rng), with_entry(array, -2, rng))


@pytest.mark.parametrize(("number", "kind"), STORED)
def test_a_fit_without_a_checksum_is_refused_or_gives_the_same(number, kind):
    reference, rng, n_refused = reference_in(number).copy(), np.random.default_rng(0), 0
    expected, stored = placed(reference, kind), reference.uns["gpunorm"]["models"][kind]
    for group, name, array in arrays_in(stored):
        original = group[name]
        for group[name] in impossible_forms(array, rng):
            try:
                found = placed(reference, kind)
            except gn.InputError:
                n_refused += 1
            else:  # the part is not used
                np.testing.assert_allclose(found, expected, atol=1e-2, err_msg=name)
        group[name] = original
    assert n_refused > 40


@pytest.mark.parametrize("kind", [*KINDS, "integrate"])
def test_any_change_to_a_saved_fit_is_refused(kind, tmp_path):
    reference, rng, path = reference_in(2), np.random.default_rng(0), tmp_path / "fit.npz"
    gn.load_fit(reference, key=kind).save(path)
    np.testing.assert_array_equal(placed(gn.load_fit(path), kind), placed(reference, kind))
    for group, name, array in arrays_in(stored := read_arrays(path)):
        del group[name]
        if array.size and array.dtype.kind in "iuf" and rng.random() < 0.7:
            group[name] = with_entry(array, 2.0 * array[np.isfinite(array)].max(initial=0) + 1, rng)
        write_arrays(stored, path)
        with pytest.raises(gn.InputError):
            gn.load_fit(path)
        group[name] = array


@pytest.fixture(scope="module")
def embedded():
    adata = gn.simulate(n_cells=90, n_genes=60, depth=5)
    adata.var_names = [f"β{n}" for n in range(60)]
    gn.pp.log_pca(adata, 3, regress_out="label", device="cpu")
    return adata


def test_a_checksum_lasts_through_files_and_subsets(embedded, tmp_path):
    embedded.copy().write_h5ad(tmp_path / "a.h5ad")
    anndata.read_h5ad(tmp_path / "a.h5ad")[::-2, :9].copy().write_zarr(tmp_path / "a.zarr")
    fit = gn.load_fit(anndata.read_zarr(tmp_path / "a.zarr"))
    np.testing.assert_array_equal(fit.scores, embedded.obsm["X_pca"][::-2])


def test_any_lost_part_of_an_anndatas_fit_is_refused(embedded):
    adata = embedded.copy()
    adata.uns = deepcopy(embedded.uns)
    for group, name, _ in arrays_in(adata.uns["gpunorm"]["models"]):
        original = group.pop(name)
        with pytest.raises(gn.InputError):
            gn.load_fit(adata)
        group[name] = original
    adata.obsm["X_pca"][:10, 1] = 0
    with pytest.raises(gn.InputError, match="in 10 cells"):
        gn.load_fit(adata)
