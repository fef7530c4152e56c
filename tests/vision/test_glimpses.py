import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage, special

import bdh
from bdh.benchmark.glimpses import direct_glimpse
from tests.helpers import DATA

GOLDEN = dict(np.load(DATA / "glimpses.npz"))


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7))
def look(image, center, sigma, radius, size, levels, mode, warp):
    return bdh.glimpse(bdh.build_pyramid(image, levels, mode), center, sigma, radius, size=size, warp=warp)


@pytest.mark.thorough
@pytest.mark.parametrize("case", range(24))
def test_burn_dragons_glimpses(case):
    names = ("center", "sigma", "radius", "size", "levels", "pyramid", "warp")
    arguments = [GOLDEN[name][case] if name == "center" else GOLDEN[name][case].item() for name in names]
    tolerance = 1e-3 if arguments[-1] == "warped" else 1e-5
    np.testing.assert_allclose(look(GOLDEN["image"], *arguments), GOLDEN[f"glimpse_{case:02d}"], atol=tolerance)


def reference(image, center, sigma, radius, size, levels, mode, warp):
    """The formulas of docs/saccades.md, a pixel at a time in float64."""

    def sample(level, x, y):
        at = [[y * level.shape[0] - 0.5], [x * level.shape[1] - 0.5]]
        return np.array(
            [ndimage.map_coordinates(plane, at, order=1, mode="nearest")[0] for plane in level.transpose(2, 0, 1)]
        )

    stack = [np.asarray(image, float)]
    for _ in range(levels - 1):
        blurred = stack[-1]
        for axis in (0, 1):
            blurred = ndimage.correlate1d(blurred, np.array([1, 4, 6, 4, 1]) / 16, axis, mode="nearest")
        stack.append(blurred[::2, ::2][: max(1, len(blurred) // 2), : max(1, blurred.shape[1] // 2)])
    residuals = [
        fine
        - [
            [sample(coarse, (j + 0.5) / fine.shape[1], (i + 0.5) / len(fine)) for j in range(fine.shape[1])]
            for i in range(len(fine))
        ]
        for fine, coarse in zip(stack, stack[1:], strict=False)  # noqa: RUF007
    ]

    def value(level, x, y):
        parts = [stack[level]] if mode == "stacked" else [stack[-1], *residuals[level:]]
        return sum(sample(part, x, y) for part in parts)

    (x, y), r, (height, width, _) = np.clip(center, 0.001, 0.999), np.clip(radius, 0.001, 1), image.shape
    s, half = np.clip(sigma, 0.001, r), max(size / 2, 1)
    spread, mass = s * min(height, width), min(math.erf(r / s / 2**0.5), 0.999)

    def colour(i, j):
        e = special.erfinv(mass * (np.array([j, i]) + 0.5 - size / 2) / half)
        offset, stretch = spread * 2**0.5 * e, max(spread * 2**0.5 * mass * math.pi**0.5 / 2 * np.exp(e**2) / half)
        lod = min(levels - 1, math.log2(max(1, math.hypot(*offset) / spread, stretch / 1.25)))
        blend = 2 ** (-2 + 3 * np.clip((s - 0.03) / 0.47, 0, 1))
        near = [level for level in range(levels) if abs(level - math.floor(lod)) <= 3]
        values = [value(level, x + offset[0] / width, y + offset[1] / height) for level in near]
        return np.average(values, 0, np.exp(-((np.array(near) - lod) ** 2) / (2 * blend**2))), stretch

    def pixel(i, j):
        if warp == "patched":
            first, share = divmod(r * (levels - 1), 1)
            pair = [int(first), min(int(first) + 1, levels - 1)]
            own = [
                value(k, x + (j + 0.5 - size / 2) / stack[k].shape[1], y + (i + 0.5 - size / 2) / len(stack[k]))
                for k in pair
            ]
            return (1 - share) * own[0] + share * own[1]
        centre, stretch = colour(i, j)
        grid = (np.arange(4) + 0.5) / 4 - 0.5
        return centre if stretch <= 1.25 else np.mean([colour(i + a, j + b)[0] for a in grid for b in grid], 0)

    return np.array([[pixel(i, j) for j in range(size)] for i in range(size)])


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("shape", "size", "levels", "mode", "warp"),
    [
        ((1, 1, 1), 2, 3, "laplacian", "warped"),
        ((2, 7, 5), 1, 4, "stacked", "warped"),
        ((37, 23, 2), 3, 7, "stacked", "warped"),
        ((19, 27, 1), 4, 6, "laplacian", "warped"),
        ((9, 5, 4), 3, 1, "stacked", "patched"),
        ((21, 13, 2), 5, 5, "laplacian", "patched"),
    ],
)
def test_odd_images_and_gazes_follow_the_formulas(shape, size, levels, mode, warp):
    rng = np.random.default_rng(size)
    image = rng.random(shape, np.float32)
    gazes = [((-3, 1.7), 0.4, 0.9), ((0.3, 0.6), 0.8, 0.2), ((0.5, 0.5), -1.0, 0.0), ((0.9, 0.1), 0.5, 7.0)]
    for center, sigma, radius in [*gazes, (rng.random(2), *np.sort(rng.random(2)))]:
        arguments = (image, np.float32(center), np.float32(sigma), np.float32(radius), size, levels, mode, warp)
        np.testing.assert_allclose(look(*arguments), reference(*arguments), atol=2e-4)


def smooth_image():
    y, x = np.mgrid[:40, :56] / 9
    return np.stack([np.sin(x + y), np.cos(x - 2 * y)], -1).astype(np.float32)


@pytest.mark.thorough
@pytest.mark.parametrize(("mode", "warp"), [("stacked", "warped"), ("laplacian", "patched")])
def test_gradients_agree_with_finite_differences_and_are_finite_everywhere(mode, warp):
    image, weights = smooth_image(), np.random.default_rng(0).random((5, 5, 2))

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1))
    def brightness(gaze, image):
        return jnp.sum(weights * look(image, gaze[:2], gaze[2], gaze[3], 5, 3, mode, warp))

    for gaze in np.float32([[0.43, 0.52, 0.2, 0.37], [0.61, 0.33, 0.02, 0.03]]):  # all and no pixels subsampled
        value, (by_gaze, by_image) = brightness(gaze, image)
        differences = [
            (brightness(gaze + step, image)[0] - brightness(gaze - step, image)[0]) / 6e-4 for step in 3e-4 * np.eye(4)
        ]
        np.testing.assert_allclose(by_gaze, differences, atol=0.01 * np.abs(by_gaze).max())
        assert float(np.sum(by_image * image)) == pytest.approx(
            float(value), rel=1e-4
        )  # a glimpse is linear in the image
    for gaze in np.float32([[0.5, 0.5, 0.1, 0.3], [0, 1, 0, 0], [9, -9, 9, 9], [0.5, 0.5, 0.001, 1]]):
        assert all(np.isfinite(gradient).all() for gradient in brightness(gaze, image)[1])


@pytest.mark.thorough
def test_vmap_over_images_and_gazes_and_the_benchmarks_baseline_agree():
    rng = np.random.default_rng(0)
    images, centres = rng.random((2, 20, 24, 3), np.float32), rng.random((2, 3, 2), np.float32)
    pyramids = jax.jit(jax.vmap(bdh.build_pyramid))(images)
    for sampler in (bdh.glimpse, direct_glimpse):
        by_gaze = jax.vmap(lambda pyramid, centre: sampler(pyramid, centre, 0.15, 0.4, 6), (None, 0))  # noqa: B023
        batch = jax.jit(jax.vmap(by_gaze))(pyramids, centres)
        np.testing.assert_allclose(
            batch[1, 2], look(images[1], centres[1, 2], 0.15, 0.4, 6, 4, "stacked", "warped"), atol=1e-5
        )


def test_the_cost_of_a_glimpse_does_not_grow_with_the_image():
    def cost(side):
        pyramid = jax.eval_shape(bdh.build_pyramid, jax.ShapeDtypeStruct((side, side, 3), jnp.float32))
        gazes = jax.jit(jax.vmap(lambda pyramid, centre: bdh.glimpse(pyramid, centre, 0.1, 0.3), (None, 0)))
        compiled = gazes.lower(pyramid, np.zeros((8, 2), np.float32)).compile()
        return np.array([compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes])

    assert (cost(4000) <= 1.05 * cost(100)).all()


def test_bad_arguments_are_named():
    pyramid = bdh.build_pyramid(np.zeros((4, 4, 1)), 1)
    for call, message in [
        (lambda: bdh.build_pyramid(np.zeros((4, 4))), r"\(H, W, C\)"),
        (lambda: bdh.build_pyramid(np.zeros((4, 4, 1)), mode="gauss"), "stacked or laplacian"),
        (lambda: bdh.glimpse(pyramid, np.zeros((3, 2)), 0.1, 0.2), "vmap"),
        (lambda: bdh.glimpse(pyramid, (0, 0), 0.1, 0.2, warp="polar"), "warped or patched"),
    ]:
        with pytest.raises(bdh.Error, match=message):
            call()
