import tracemalloc

import numba
import numpy as np
import pytest

from gpunorm.device import CpuDevice
from gpunorm.embeddings import harmony as module
from gpunorm.embeddings.harmony import harmony, place
from gpunorm.stats.neighbours import LOW_MIXING, nearest
from tests.embeddings.measures import batch_mixing

CPU = CpuDevice()
TYPES = 4 * np.random.default_rng(0).normal(size=(5, 12))


def study(n_cells, n_batches, seed=0):
    """Each batch moves its cells, and each type a little differently. Last come the unmoved."""
    rng = np.random.default_rng(seed + 1)
    types, batches = rng.integers(5, size=n_cells), rng.integers(n_batches, size=n_cells)
    shifts = rng.normal(size=(n_batches, 1, 12)) + 0.5 * rng.normal(size=(n_batches, 5, 12))
    clean = TYPES[types] + rng.normal(size=(n_cells, 12))
    return clean + shifts[batches, types], batches, types, clean


def purity(scores, types):
    return (types[nearest(scores, None, 15).indices] == types[:, None]).mean()


def within_types(values, types):
    return values - np.array([values[types == each].mean(axis=0) for each in range(5)])[types]


def error(scores, clean, types):
    """The root mean square distance from the truth, but for where each type lies as a whole."""
    return np.sqrt((within_types(scores - clean, types) ** 2).mean())


def test_batches_are_joined_and_cells_keep_their_own_differences(device):
    scores, batches, types, clean = study(1500, 3)
    corrected = harmony(scores, batches, device).scores
    assert batch_mixing(scores, batches) < 0.1
    assert batch_mixing(corrected, batches) > 0.95
    assert error(corrected, clean, types) < 0.2 * error(scores, clean, types)
    np.testing.assert_allclose(corrected, harmony(scores, batches, CPU).scores, atol=1e-3)


def test_it_agrees_with_harmonypy():
    harmonypy = pytest.importorskip("harmonypy")
    import pandas as pd

    scores, batches, types, _ = study(1500, 3)
    table = pd.DataFrame({"batch": batches.astype(str)})
    theirs = harmonypy.run_harmony(scores, table, "batch", verbose=False).Z_corr
    ours = harmony(scores, batches, CPU).scores
    changes = [within_types(each - scores, types).ravel() for each in (ours, theirs)]
    assert np.corrcoef(changes)[0, 1] > 0.98
    assert batch_mixing(ours, batches) >= batch_mixing(theirs, batches) - 0.01


def test_cells_outside_the_sample_are_corrected_as_well(device, monkeypatch):
    monkeypatch.setattr(module, "SAMPLE_SIZE", 900)
    scores, batches, types, clean = study(5000, 3)
    corrected, clusters = harmony(scores, batches, device)
    assert error(corrected, clean, types) < 0.15 * error(scores, clean, types)
    assert clusters.sizes.sum() == pytest.approx(5000, rel=1e-4)
    np.testing.assert_allclose(clusters.sums.sum(axis=0), corrected.sum(axis=0), rtol=1e-3, atol=1)


def test_a_type_that_one_batch_alone_has_stays_apart():
    scores, batches, types, _ = study(3000, 3)
    kept = (types >= 3) | (types == batches)
    corrected = harmony(scores[kept], batches[kept], CPU).scores
    shared = types[kept] >= 3
    assert purity(corrected, types[kept]) > 0.99
    assert batch_mixing(corrected[shared], batches[kept][shared]) > 0.95


@pytest.mark.parametrize("n_comps", [1, 3])
def test_batches_with_nothing_in_common_are_not_moved(monkeypatch, n_comps):
    monkeypatch.setattr(module, "SAMPLE_SIZE", 600)
    batches = np.arange(2000) % 2
    scores = np.random.default_rng(0).normal(2 * batches - 1, 0.05, (n_comps, 2000)).T / 1e6
    np.testing.assert_allclose(harmony(scores, batches, CPU).scores, scores, rtol=1e-3)


def test_small_batches_lose_their_offsets():
    scores, batches, types, clean = study(4000, 100)
    assert error(harmony(scores, batches, CPU).scores, clean, types) < 0.5 * error(
        scores, clean, types
    )


@pytest.mark.parametrize("nested", [False, True])
def test_two_columns_are_both_removed(device, nested):
    scores, donors, types, clean = study(2000, 4)
    sites = donors // 2 if nested else np.random.default_rng(5).integers(2, size=2000)
    scores += 1.5 * np.random.default_rng(6).normal(size=(2, 12))[sites]
    corrected = harmony(scores, np.column_stack([donors, sites]), device).scores
    assert error(corrected, clean, types) < 0.2 * error(scores, clean, types)


def test_the_result_follows_from_the_seed_alone(monkeypatch):
    monkeypatch.setattr(module, "SAMPLE_SIZE", 900)
    scores, batches, *_ = study(3000, 3)
    found, small_tiles = [], CpuDevice(tile_bytes=1 << 18)
    for threads, seed in (1, 0), (3, 0), (1, 1):
        monkeypatch.setattr(numba, "get_num_threads", lambda threads=threads: threads)
        found.append(harmony(scores, batches, small_tiles, seed).scores)
    np.testing.assert_array_equal(found[0], found[1])
    assert not np.array_equal(found[0], found[2])


def test_empty_and_unlabelled_cells_keep_their_scores(device):
    scores, batches, *_ = study(300, 2)
    scores[:5], batches[5:10], batches[10] = 0, -1, 7  # and a batch of one cell
    corrected = harmony(scores, batches, device).scores
    np.testing.assert_array_equal(corrected[:10], scores[:10].astype(np.float32))
    assert np.isfinite(corrected).all()
    assert batch_mixing(corrected, batches) > 0.9


@pytest.mark.parametrize("n_cells", [0, 1, 2, 200])
def test_one_batch_is_left_as_it_is(n_cells):
    scores = study(n_cells, 1)[0]
    np.testing.assert_allclose(
        harmony(scores, np.zeros(n_cells, int), CPU).scores, scores, atol=1e-4
    )


def test_memory_does_not_grow_with_batches_times_cells(monkeypatch):
    monkeypatch.setattr(module, "LEAST_PER_GROUP", 20)
    scores, batches, *_ = study(50_000, 400)
    tracemalloc.start()
    harmony(scores, batches, CPU, n_rounds=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50_000 * 400 * 4 / 2


def test_new_batches_are_placed_among_the_reference(device):
    scores, batches, types, _ = study(2500, 5)
    old, new = batches < 3, batches >= 3
    reference, clusters = harmony(scores[old], batches[old], CPU)
    placed = place(scores[new], batches[new], clusters, device)
    is_new = np.repeat([0, 1], [old.sum(), new.sum()])
    assert batch_mixing(np.vstack([reference, scores[new]]), is_new) < LOW_MIXING
    assert batch_mixing(np.vstack([reference, placed]), is_new) > 0.9
    assert (types[old][nearest(reference, placed, 1).indices[:, 0]] == types[new]).mean() > 0.99
    alone = place(scores[batches == 3], batches[batches == 3], clusters, device)
    np.testing.assert_allclose(alone, placed[batches[new] == 3], atol=1e-3)
