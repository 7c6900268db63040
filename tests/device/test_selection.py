"""Choosing a device; data on a second GPU, a limited pool, and another library's allocator."""

import gc
import sys

import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.device import resolve_device, selection
from gpunorm.device.cuda import MOST_OVERSIZE
from gpunorm.pp.dropins.normalize import log1p
from tests.emulator import OutOfMemoryError
from tests.emulator.errors import CUDARuntimeError
from tests.matrices import GPU_FORMS, dense, small_counts

X = small_counts(n_cells=300, n_genes=120, depth=3)[0]
FUNCTIONS = {
    "size_factors": gn.size_factors,
    "pooled": lambda X, **device: gn.pooled_size_factors(X, **device).size_factors,
    "refined": lambda X, **device: gn.refined_size_factors(X, **device).size_factors,
    "log_normalize": lambda X, **device: gn.log_normalize(X, np.arange(1, 301), **device),
    "deviance": lambda X, **device: gn.gene_deviance(X=X, **device),
    "residuals": gn.null_residuals,
    "embed": lambda X, **device: gn.embed(X, 2, **device).transform(X, **device),
    "residual PCA": lambda X, **device: gn.residual_pca(X, 2, **device).scores,
    "GLM-PCA": lambda X, **device: gn.glm_pca(X, 2, tol=1, **device).transform(X, **device),
    "log1p": lambda X, **device: log1p(X, copy=True, **device),
}


@pytest.fixture
def card(small_gpu, monkeypatch):
    gpu = small_gpu(64 << 20)
    monkeypatch.setattr(selection, "find_gpu", lambda: gpu)
    return gpu


def assert_as_on_the_cpu(found, function):
    expected = dense(function(X, device="cpu"))
    np.testing.assert_allclose(dense(found), expected, atol=2e-3 * np.abs(expected).max())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_work_goes_to_the_gpu_that_holds_the_data(card, name):
    with card.xp.cuda.Device(1):
        matrix = GPU_FORMS["csr"](card, X)
    found = FUNCTIONS[name](matrix)
    assert card.current_number() == 0
    assert not card.holds(found) or card.number_of(found) == 1
    assert_as_on_the_cpu(found, FUNCTIONS[name])


@pytest.mark.parametrize("device", ["auto", "cuda", "cpu"])
def test_values_on_another_gpu_are_changed_in_place(card, device):
    with card.xp.cuda.Device(1):
        matrix = card.asarray(X, np.float32)
    log1p(matrix, device=device)
    np.testing.assert_allclose(matrix.get(), np.log1p(X), rtol=1e-6)


def test_every_public_function_of_counts_is_placed():
    functions = [getattr(module, name) for module in (gn, gn.pp) for name in module.__all__]
    with_device = [f for f in functions if "device\n" in (f.__doc__ or "") and callable(f)]
    assert {f.__name__ for f in with_device if not hasattr(f, "__wrapped__")} == {"simulate"}


def test_dasks_threads_use_the_gpu_of_the_blocks(card):
    from tests.matrix.dask.answers import from_blocks

    with card.xp.cuda.Device(1):
        blocks = [GPU_FORMS["csr"](card, half) for half in np.split(X, 2)]
        array = from_blocks(blocks)
    assert_as_on_the_cpu(gn.gene_deviance(array), gn.gene_deviance)
    lazy = gn.log_normalize(array, np.ones(300))
    import dask

    results = dask.compute(*lazy.to_delayed().ravel(), scheduler="threads")
    assert [card.number_of(block) for block in results] == [1, 1]
    np.testing.assert_allclose(np.vstack(list(map(dense, results))), np.log1p(X), rtol=1e-6)


def test_the_sample_that_shows_normalized_values_keeps_to_the_limit(card):
    card.xp.get_default_memory_pool().set_limit(size=3 << 20)
    deep = sp.csr_matrix(np.random.default_rng(0).poisson(2, (600, 600)).astype(np.float32))
    np.testing.assert_allclose(gn.gene_deviance(deep), gn.gene_deviance(deep, device="cpu"))


def test_a_limit_of_the_pool_is_kept(card):
    pool = card.xp.get_default_memory_pool()
    pool.set_limit(size=400_000)
    large = sp.csr_matrix(np.tile(X, (4, 1)))
    assert 8 * large.nnz > 400_000
    np.testing.assert_allclose(gn.gene_deviance(large), gn.gene_deviance(large, device="cpu"))
    pool.set_limit(size=1000)
    with pytest.raises(gn.InputError, match="limit of CuPy's pool"):
        gn.gene_deviance(large)


def test_an_allocator_without_a_pool_is_seldom_called_and_gets_everything_back(card):
    memory = card.xp.memory
    gn.glm_pca(X, 2)
    unpooled, memory.n_allocations = memory.n_allocations, 0  # the default pool keeps nothing
    card.xp.cuda.set_allocator(None)
    found = gn.glm_pca(X, 2).scores
    assert 10 * memory.n_allocations < unpooled
    np.testing.assert_allclose(found, gn.glm_pca(X, 2, device="cpu").scores, atol=0.05)
    gc.collect()
    assert memory.used_bytes == 0


def test_each_result_goes_back_to_another_allocator_when_it_is_dropped(card):
    memory, matrix = card.xp.memory, card.asarray(X)
    before = memory.used_bytes
    card.xp.cuda.set_allocator(None)
    gc.disable()  # nothing may wait for a collection
    try:
        results = [gn.log_normalize(matrix, np.ones(300)) for _ in range(2)]
        while results:
            held = sum(each.nbytes for each in results)
            assert held <= memory.used_bytes - before <= MOST_OVERSIZE * held
            results.pop()
        assert memory.used_bytes == before
    finally:
        gc.enable()


def test_a_freed_block_is_lent_again_only_on_its_own_gpu(card):
    card.xp.cuda.set_allocator(None)
    with card.in_use(None):
        for number in 0, 1, 0, 1:
            with card.in_use(number):
                card.xp.empty(1000)
    assert card.xp.memory.n_allocations == 2


def foreign_pool(card, size):
    """As RMM's: it takes its memory at once, and is a plain function that raises MemoryError."""
    inner = type(card.xp.memory)(size)
    taken = card.xp.memory.malloc(size)

    def allocate(n_bytes, _taken=taken):
        try:
            return inner.malloc(n_bytes)
        except CUDARuntimeError:
            raise MemoryError("std::bad_alloc") from None

    card.xp.cuda.set_allocator(allocate)
    return inner


def test_a_card_that_another_pool_fills_is_still_used_in_large_chunks(card):
    matrix = card.asarray(X)
    gn.null_residuals(matrix)
    launches = card.xp.work.launches
    foreign_pool(card, card.xp.memory.free_bytes - 1024)
    assert_as_on_the_cpu(gn.null_residuals(matrix), gn.null_residuals)
    assert card.xp.work.launches == 2 * launches


def test_the_budget_holds_with_another_allocator(card):
    inner, large = foreign_pool(card, 60 << 20), sp.csr_matrix(np.tile(X, (30, 1)))
    assert 8 * large.nnz > 4_000_000
    with gn.settings.override(gpu_memory="2MB"):
        np.testing.assert_allclose(gn.gene_deviance(large), gn.gene_deviance(large, device="cpu"))
    assert 200_000 < inner.peak_bytes <= 2_000_000


def test_free_blocks_go_back_before_another_allocator_fails(card):
    foreign_pool(card, 1 << 20)
    with card.in_use(None):
        card.xp.empty(300_000, np.uint8)
        held = card.xp.empty(900_000, np.uint8)
        with pytest.raises(OutOfMemoryError):
            card.xp.empty_like(held)


def test_without_a_gpu(monkeypatch):
    monkeypatch.setattr(selection, "find_gpu", lambda: "CuPy is not installed")
    assert resolve_device("auto").kind == "cpu"
    with pytest.raises(gn.DeviceError, match=r"CuPy is not installed.*pip install.*cuda12"):
        resolve_device("cuda")


def test_with_a_gpu(found_gpu):
    assert resolve_device("auto") is resolve_device("cuda") is found_gpu
    assert resolve_device("cpu").kind == "cpu"


def test_a_broken_gpu_is_reported(monkeypatch):
    cupy = pytest.importorskip("cupy")

    def fail(*_):
        raise RuntimeError("libcufft.so is missing")

    monkeypatch.setattr(cupy.cuda, "is_available", lambda: True)
    monkeypatch.setattr(cupy, "ones", fail)
    with pytest.warns(gn.GpunormWarning, match="GPU is not used.*libcufft"):
        assert "libcufft" in selection.find_gpu.__wrapped__()


def test_the_probe_passes_on_a_working_gpu(gpu, monkeypatch):
    pytest.importorskip("cupyx.scipy.sparse")
    monkeypatch.setitem(sys.modules, "cupy", gpu.xp)
    monkeypatch.setattr(gpu.xp.cuda, "is_available", lambda: True, raising=False)
    monkeypatch.setattr(selection, "find_spec", lambda _: True)
    assert selection.find_gpu.__wrapped__().xp is gpu.xp
