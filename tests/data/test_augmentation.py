import numpy as np
import pytest
from scipy import ndimage

from kerasrecipes.images.augmentation import augment_images
from kerasrecipes.recipe.schema import Augment

ALL_TRANSFORMS = Augment(flip="both", rotation=30, zoom=0.2, shift=0.1, brightness=0.2, contrast=0.2)
NOISE = np.random.default_rng(0).integers(0, 256, (6, 24, 32, 3), dtype=np.uint8)


def create_views(image, count=200, **settings):
    batch = np.repeat(image[None], count, axis=0)
    return augment_images(batch, [str(index) for index in range(count)], Augment(**settings), 0, 0)


def compute_spot_positions(**settings):
    """Return the positions of a spot 20 pixels right of a 61 x 81 image's centre, as x + iy from the centre."""
    image = np.zeros((61, 81, 3), np.uint8)
    image[29:32, 59:62] = 255
    rows, columns = np.transpose([ndimage.center_of_mass(view[..., 0]) for view in create_views(image, **settings)])
    return (columns - 40) + 1j * (rows - 30)


def test_view_depends_on_seed_digest_and_index_but_not_on_the_batch():
    original = NOISE.copy()
    batch = augment_images(NOISE, "abcdef", ALL_TRANSFORMS, 1, 2)
    assert (original == NOISE).all()
    assert (augment_images(NOISE[::-2], "fdb", ALL_TRANSFORMS, 1, 2) == batch[::-2]).all()
    for digest, seed, view in [("x", 1, 2), ("a", 0, 2), ("a", 1, 3)]:
        assert (augment_images(NOISE[:1], digest, ALL_TRANSFORMS, seed, view) != batch[:1]).any()


@pytest.mark.parametrize(("flip", "axes"), [("horizontal", [1]), ("vertical", [0]), ("both", [0, 1, (0, 1)])])
def test_flips_are_exact_and_equally_likely(flip, axes):
    results = create_views(NOISE[0], flip=flip)
    counts = [(results == np.flip(NOISE[0], axis)).all(axis=(1, 2, 3)).sum() for axis in [(), *axes]]
    assert sum(counts) == 200
    assert counts == pytest.approx([200 / len(counts)] * len(counts), abs=20)


def test_rotation_is_in_degrees_about_the_centre():
    positions = compute_spot_positions(rotation=30)
    assert abs(positions) == pytest.approx(20, abs=0.2)
    assert np.percentile(np.angle(positions, deg=True), [0, 100]) == pytest.approx([-30, 30], abs=1.5)


def test_zoom_and_shift_are_fractions_of_the_image():
    assert np.percentile(compute_spot_positions(zoom=0.2).real, [0, 100]) == pytest.approx([16, 24], abs=0.3)
    offsets = compute_spot_positions(shift=0.1) - 20
    assert [abs(offsets.real).max(), abs(offsets.imag).max()] == pytest.approx([8.1, 6.1], abs=0.3)


def test_borders_are_reflected():
    image = np.full((20, 20, 3), 100, np.uint8)
    image[2:-2, 2:-2] = 200
    results = create_views(image, shift=0.4)
    assert results.min() == 100
    assert (results[:, 0, 0] == 200).any()


def test_brightness_scales_and_contrast_spreads_about_the_mean():
    image = np.array([[[50] * 3, [150] * 3]], np.uint8)
    dark, light = create_views(image, brightness=0.2)[:, 0, :, 0].T.astype(int)
    assert [dark.min(), dark.max(), light.min(), light.max()] == pytest.approx([40, 60, 120, 180], abs=1)
    dark, light = create_views(image, contrast=0.2)[:, 0, :, 0].T.astype(int)
    assert [dark.min(), dark.max()] == pytest.approx([40, 60], abs=1)
    assert dark + light == pytest.approx(200, abs=1)


def test_values_saturate_instead_of_wrapping():
    assert create_views(np.full((4, 4, 3), 250, np.uint8), brightness=0.2).min() >= 200
