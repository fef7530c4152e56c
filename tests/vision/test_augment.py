import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from bdh.vision import augment
from bdh.vision.augment import AugmentConfig, Crop

IMAGE = np.random.default_rng(0).random((24, 24, 3), np.float32)
KEYS = jax.random.split(jax.random.key(0), 400)


@pytest.mark.parametrize("size", [5, 12, 30])
def test_a_crop_is_pillows_bilinear_resize(size):
    crop = Crop(jnp.array([0.25, 0.125]), jnp.array([0.5, 0.75]), jnp.array(True))
    expected = Image.fromarray(IMAGE[..., 0]).resize((size, size), Image.Resampling.BILINEAR, (3, 6, 21, 18))
    result = jax.jit(augment.resample, static_argnums=2)(IMAGE, crop, size)
    np.testing.assert_allclose(result[..., 0], np.asarray(expected)[:, ::-1], atol=1e-5)


@pytest.mark.parametrize("aspect", [1, 0.4, 3])
def test_crops_stay_inside_and_keep_their_shape_in_the_original_image(aspect):
    corner, size, flip = map(
        np.asarray, jax.jit(jax.vmap(lambda key: augment.random_crop(key, aspect, AugmentConfig())))(KEYS)
    )
    assert corner.min() >= 0
    assert (corner + size).max() <= 1 + 1e-6
    assert 0.08 - 1e-6 <= size.prod(1).min() < 0.1
    assert np.abs(np.log(size[:, 1] * aspect / size[:, 0])).max() == pytest.approx(np.log(4 / 3), abs=0.01)
    assert flip.mean() == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize(
    ("option", "holds"),
    [
        ("grayscale_prob", lambda view: np.allclose(view, (IMAGE @ [0.299, 0.587, 0.114])[..., None], atol=1e-5)),
        ("solarize_prob", lambda view: np.allclose(view, np.minimum(IMAGE, 1 - IMAGE))),
        ("color_jitter_prob", lambda view: 0 <= view.min() < view.max() <= 1),
    ],
)
def test_each_change_of_colour_happens_with_its_probability(option, holds):
    config = AugmentConfig(**{option: 0.3})
    views = np.asarray(jax.jit(jax.vmap(lambda key: augment.recolour(key, IMAGE, config)))(KEYS))
    changed = views[np.abs(views - IMAGE).max((1, 2, 3)) > 1e-4]
    assert len(changed) / len(views) == pytest.approx(0.3, abs=0.07)
    assert all(map(holds, changed))


def test_blur_smooths_and_keeps_the_mean():
    image = np.random.default_rng(0).random((224, 224, 1), np.float32)
    views = jax.jit(jax.vmap(lambda key: augment.recolour(key, image, AugmentConfig(blur_prob=1))))(KEYS[:8])
    np.testing.assert_allclose(views.mean((1, 2, 3)), image.mean(), atol=1e-3)
    assert views.std((1, 2, 3)).min() < image.std() / 3
