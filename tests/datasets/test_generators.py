import numpy as np
import pytest
import scipy.ndimage
from scipy.spatial import ConvexHull

from dae_jax import load_dataset
from dae_jax.datasets import generators


def make_rng():
    return np.random.default_rng(0)


def test_rectangles_match_published_specification():
    images, labels = generators.draw_outlines(make_rng(), 3000)
    height, width = images.any(2).sum(1), images.any(1).sum(1)
    assert (images.sum((1, 2)) == 2 * (height + width) - 4).all()
    assert (height.min(), height.max(), np.abs(height - width).min()) == (4, 28, 3)
    assert (labels == (height > width)).all()
    # The expected value is the mean intensity of the original test set.
    assert images.mean() == pytest.approx(0.0766, abs=0.002)


def test_convex_sets_have_correct_labels_and_original_statistics():
    images, labels = generators.draw_convex_sets(make_rng(), 6000)
    coordinates = np.indices((28, 28)).reshape(2, -1).T
    for image, label in zip(images[:200], labels, strict=False):
        faces = ConvexHull(np.argwhere(image), qhull_options="QJ").equations
        is_in_hull = (coordinates @ faces[:, :2].T + faces[:, 2] < 1e-6).all(1)
        assert (is_in_hull == image.ravel()).all() == label
    for label, quartiles in ((1, [74, 245, 504]), (0, [94, 252, 487])):
        areas = images[labels == label].sum((1, 2))
        np.testing.assert_allclose(np.percentile(areas, [25, 50, 75]), quartiles, atol=28)
    component_counts = [scipy.ndimage.label(x, np.ones((3, 3)))[1] for x in images[labels == 0]]
    assert np.mean(component_counts) == pytest.approx(1.78, abs=0.1)


def test_rotation_preserves_radius_and_has_uniform_angles():
    images = np.zeros((2000, 28, 28), np.float32)
    images[:, 13:15, 21:23] = 1
    rotated_images = generators.rotate_images(make_rng(), images)
    offsets = np.array([scipy.ndimage.center_of_mass(image) for image in rotated_images]) - 13.5
    np.testing.assert_allclose(np.hypot(*offsets.T), 8, atol=0.2)
    assert np.abs(offsets.mean(0)).max() < 0.4


@pytest.mark.parametrize("name", generators.TRAIN_ROW_COUNTS)
def test_generated_dataset_is_deterministic_and_in_unit_range(name, monkeypatch):
    monkeypatch.setattr(generators, "TEST_ROW_COUNT", 30)
    monkeypatch.setitem(generators.TRAIN_ROW_COUNTS, name, 20)
    x, y = make_rng().integers(256, size=(30, 28, 28), dtype=np.uint8), np.arange(30) % 10
    mnist = {"x_train": x, "y_train": y, "x_test": x, "y_test": y}
    dataset, same_seed_dataset, other_seed_dataset = (
        generators.generate_dataset(name, lambda: mnist, seed) for seed in (0, 0, 1)
    )
    assert (dataset["x_train"].shape, dataset["y_test"].shape) == ((20, 28, 28), (30,))
    assert 0 <= dataset["x_test"].min() < dataset["x_test"].max() <= 1
    assert (dataset["x_test"] == same_seed_dataset["x_test"]).all()
    assert (dataset["x_test"] != other_seed_dataset["x_test"]).any()


def test_generated_dataset_reports_source_and_published_split_sizes():
    dataset = load_dataset("rect-generated")
    sizes = len(dataset.train), dataset.published_valid, len(dataset.test)
    assert (dataset.source, sizes) == ("generated", (1200, 200, 50_000))
