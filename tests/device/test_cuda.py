import numpy as np
import pytest

from gpunorm.device.cuda import add_gram, product

LAYOUTS = {
    "by row": lambda device, matrix: device.asarray(matrix),
    "by column": lambda device, matrix: device.asarray(matrix.T).T,
    "with gaps": lambda device, matrix: device.asarray(matrix.repeat(2, axis=1))[:, ::2],
}


def factors(height, depth, width):
    rng = np.random.default_rng(0)
    return [
        rng.normal(size=shape).astype(np.float32) for shape in [(height, depth), (depth, width)]
    ]


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
def test_any_layout_and_shape(device, left, right):
    for shape in (3, 5, 7), (1, 5, 7), (3, 1, 7), (3, 5, 1), (3, 0, 7), (0, 5, 7):
        a, b = factors(*shape)
        result = product(device, LAYOUTS[left](device, a), LAYOUTS[right](device, b))
        np.testing.assert_allclose(device.to_host(result), a.astype(float) @ b, atol=1e-5)


def test_a_rough_product_leaves_the_next_one_exact(device):
    a, b = factors(128, 64, 128)
    for rough, error in (True, 3e-2), (False, 3e-5):
        out = device.xp.empty((128, 128), np.float32)
        product(device, device.asarray(a), device.asarray(b), out, rough=rough)
        np.testing.assert_allclose(device.to_host(out), a.astype(float) @ b, atol=error)


@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (7, 1), (9, 5), (3, 8)])
def test_gram_products_add_up_in_the_lower_triangle(gpu, shape):
    tile, total = factors(*shape, 1)[0], gpu.xp.zeros((shape[1],) * 2, np.float32)
    for laid_out in LAYOUTS.values():
        add_gram(gpu, laid_out(gpu, tile), total)
    np.testing.assert_allclose(total.get(), len(LAYOUTS) * np.tril(tile.T @ tile), atol=1e-4)


def test_cublas_is_given_nothing_that_it_would_misread(gpu):
    a, b = map(gpu.asarray, factors(3, 5, 7))
    for wrong in (a, b.astype(float)), (a, a), (a, b, gpu.xp.empty((7, 3), np.float32).T):
        with pytest.raises(TypeError, match="float32 matrices"):
            product(gpu, *wrong)
