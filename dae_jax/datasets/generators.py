"""Seeded synthetic substitutes for the eight benchmark datasets of Larochelle et al. (2007).

Each generator follows the published procedure. It maps a NumPy `Generator` and an image count to
images of shape [image_count, 28, 28] and their labels.
"""

import functools
from collections.abc import Callable

import numpy as np
import scipy  # SciPy imports `fft` and `ndimage` lazily.
from numpy.random import Generator

from dae_jax.datasets.archives import Arrays
from dae_jax.errors import require_package

LabelledImages = tuple[np.ndarray, np.ndarray]

IMAGE_SIZE = 28
TEST_ROW_COUNT = 50_000
TRAIN_ROW_COUNTS = {
    "basic": 12_000, "rot": 12_000, "bg-rand": 12_000, "bg-img": 12_000, "rot-bg-img": 12_000,
    "rect": 1200, "rect-img": 12_000, "convex": 8000,
}  # fmt: skip

# The original photographs and the variance threshold for patches are unpublished. The substitutes
# below were chosen using only the original pixel statistics and the published SVM errors
# (docs/benchmark.md).
_PHOTOGRAPHS = ("astronaut", "camera", "coffee", "coins", "immunohistochemistry", "page")
_MIN_PATCH_STD = 0.1


def generate_dataset(name: str, load_mnist: Callable[[], Arrays], seed: int = 0) -> Arrays:
    """Generates a dataset with the published split sizes.

    Args:
        name: A key of `TRAIN_ROW_COUNTS`.
        load_mnist: A function that returns the MNIST arrays. It is called only for digit datasets.
        seed: The random seed.

    Returns:
        The arrays `x_train`, `y_train`, `x_test` and `y_test`. Intensities are float32 in [0, 1].
    """
    rng, train_count = np.random.default_rng(seed), TRAIN_ROW_COUNTS[name]
    image_count = train_count + TEST_ROW_COUNT
    if name in _GENERATORS:
        x, y = _GENERATORS[name](rng, image_count)
    else:
        mnist = load_mnist()
        x, y = (np.concatenate([mnist[f"{key}_train"], mnist[f"{key}_test"]]) for key in "xy")
        indices = rng.permutation(len(x))[:image_count]
        x, y = x[indices] / np.float32(255), y[indices].astype(np.int64)
        x = rotate_images(rng, x) if name.startswith("rot") else x
        if name == "bg-rand":
            x = np.maximum(x, rng.random(x.shape, np.float32))
        elif name.endswith("bg-img"):
            x = np.maximum(x, sample_patches(rng, image_count))
    x_train, x_test = np.split(x.astype(np.float32, copy=False), [train_count])
    y_train, y_test = np.split(y, [train_count])
    return {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test}


def rotate_images(rng: Generator, images: np.ndarray) -> np.ndarray:
    """Returns `images` rotated by uniform angles from `rng`, with cubic interpolation."""
    angles = rng.uniform(0, 2 * np.pi, len(images))
    cos, sin, centre = np.cos(angles), np.sin(angles), np.full(2, (IMAGE_SIZE - 1) / 2)
    matrices = np.stack([cos, sin, -sin, cos], axis=1).reshape(-1, 2, 2)
    rotated_images = np.empty_like(images)
    offsets = centre - matrices @ centre
    for i, image in enumerate(images):
        scipy.ndimage.affine_transform(image, matrices[i], offsets[i], output=rotated_images[i])
    return rotated_images.clip(0, 1)


def _sample_by_rejection(sample_count: int, draw_batch: Callable[[int], np.ndarray]) -> np.ndarray:
    """Returns `sample_count` samples, collected by calling `draw_batch` repeatedly.

    `draw_batch` takes a number of candidates to draw, and returns the accepted candidates.
    """
    accepted_batches: list[np.ndarray] = []
    while sum(map(len, accepted_batches)) < sample_count:
        accepted_batches.append(draw_batch(min(sample_count, 5000)))
    return np.concatenate(accepted_batches)[:sample_count]


@functools.cache
def _load_photographs() -> list[np.ndarray]:
    import sklearn.datasets

    with require_package("scikit-image", "A generated dataset with photographic backgrounds"):
        import skimage.color
        import skimage.data

    photos = [getattr(skimage.data, name)() for name in _PHOTOGRAPHS]
    photos += sklearn.datasets.load_sample_images().images
    return [
        (skimage.color.rgb2gray(photo) if photo.ndim == 3 else photo / 255).astype(np.float32)
        for photo in photos
    ]


def sample_patches(rng: Generator, patch_count: int) -> np.ndarray:
    """Returns `patch_count` greyscale 28 × 28 patches that `rng` crops from photographs.

    Only patches whose standard deviation exceeds `_MIN_PATCH_STD` are accepted.
    """

    def propose_samples(candidate_count: int) -> np.ndarray:
        crops, crop_count = [], candidate_count // 10 + 1
        for photo in _load_photographs():
            windows = np.lib.stride_tricks.sliding_window_view(photo, (IMAGE_SIZE, IMAGE_SIZE))
            top, left = (rng.integers(length, size=crop_count) for length in windows.shape[:2])
            crops.append(windows[top, left])
        candidates = rng.permutation(np.concatenate(crops))
        return candidates[candidates.std((1, 2)) > _MIN_PATCH_STD]

    return _sample_by_rejection(patch_count, propose_samples)


def _sample_boxes(
    rng: Generator, box_count: int, min_side: int, min_difference: int, areas: tuple[float, float]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Samples filled rectangles.

    Args:
        rng: The random number generator.
        box_count: The number of rectangles.
        min_side: The minimum height and width, in pixels.
        min_difference: The minimum absolute difference between height and width, in pixels.
        areas: The minimum and maximum area, as fractions of the image.

    Returns:
        The masks, the masks without their one-pixel outlines, and labels (1 if height > width).
    """

    def propose_samples(candidate_count: int) -> np.ndarray:
        side_lengths = rng.integers(min_side, IMAGE_SIZE + 1, (candidate_count, 2))
        area_fractions = side_lengths.prod(1) / IMAGE_SIZE**2
        is_in_range = (areas[0] <= area_fractions) & (area_fractions <= areas[1])
        return side_lengths[(np.ptp(side_lengths, axis=1) >= min_difference) & is_in_range]

    side_lengths = _sample_by_rejection(box_count, propose_samples)
    start = rng.integers(IMAGE_SIZE - side_lengths + 1)
    offsets = np.arange(IMAGE_SIZE) - start[..., None]

    def draw_mask(margin: int) -> np.ndarray:
        is_inside = (offsets >= margin) & (offsets < side_lengths[..., None] - margin)
        return is_inside[:, 0, :, None] & is_inside[:, 1, None, :]

    return draw_mask(0), draw_mask(1), (side_lengths[:, 0] > side_lengths[:, 1]).astype(np.int64)


def draw_outlines(rng: Generator, image_count: int) -> LabelledImages:
    """Returns `image_count` images of rectangle outlines, sampled with `rng`, and their labels.

    The label is 1 if the rectangle's height exceeds its width, and 0 otherwise.
    """
    boxes, interiors, y = _sample_boxes(
        rng, image_count, min_side=4, min_difference=3, areas=(0, 1)
    )
    return boxes & ~interiors, y


def draw_textured_boxes(rng: Generator, image_count: int) -> LabelledImages:
    """Returns `image_count` images of textured rectangles, sampled with `rng`, and their labels.

    The rectangle and the background are different photograph patches. The label is 1 if the
    rectangle's height exceeds its width, and 0 otherwise.
    """
    boxes, _, y = _sample_boxes(rng, image_count, min_side=10, min_difference=5, areas=(0.25, 0.75))
    return np.where(boxes, sample_patches(rng, image_count), sample_patches(rng, image_count)), y


def is_nonconvex(images: np.ndarray) -> np.ndarray:
    """Returns whether each of `images` has a black pixel at the midpoint of two white pixels."""
    fft_shape = (2 * IMAGE_SIZE, 2 * IMAGE_SIZE)
    spectra = scipy.fft.rfft2(images.astype(np.float32), fft_shape)
    pair_counts = scipy.fft.irfft2(spectra**2, fft_shape)
    return ((pair_counts[:, ::2, ::2] > 0.5) & ~images).any((1, 2))


def _sample_intersections(
    rng: Generator, mask_count: int, stop_probability: float, min_area: int
) -> np.ndarray:
    """Samples intersections of the image square with random half-planes.

    The paper does not specify the distribution of the cuts. Cutting across the remaining region,
    and keeping the larger half with higher probability, reproduces the areas, perimeters and
    connected component counts of the original dataset.

    Args:
        rng: The random number generator.
        mask_count: The number of masks.
        stop_probability: The parameter of the geometric distribution of the number of cuts.
        min_area: Cutting stops before a cut that would leave fewer pixels than this.

    Returns:
        Boolean masks of shape [mask_count, 28, 28].
    """
    coordinates = np.indices((IMAGE_SIZE, IMAGE_SIZE), np.float32).reshape(2, -1)
    masks = np.ones((mask_count, IMAGE_SIZE**2), bool)
    cut_counts = rng.geometric(stop_probability, mask_count)
    while len(active_indices := np.flatnonzero(cut_counts)):
        for indices in np.array_split(active_indices, -(-len(active_indices) // 500)):
            angles = rng.uniform(0, 2 * np.pi, len(indices)).astype(np.float32)
            projections = np.column_stack([np.cos(angles), np.sin(angles)]) @ coordinates
            projections = np.where(masks[indices], projections, np.nan)
            low, high = np.fmin.reduce(projections, 1), np.fmax.reduce(projections, 1)
            thresholds = rng.uniform(low, high, len(indices))
            is_above = projections > thresholds[:, None].astype(np.float32)
            half_masks = np.stack([masks[indices] & ~is_above, is_above])
            areas = np.bitwise_count(np.packbits(half_masks, axis=2)).sum(2)
            half_indices = rng.random(len(indices)) * (areas**2).sum(0) < areas[1] ** 2
            selection = half_indices.astype(int), np.arange(len(indices))
            is_valid = areas[selection] >= min_area
            masks[indices[is_valid]] = half_masks[selection][is_valid]
            cut_counts[indices] = np.where(is_valid, cut_counts[indices] - 1, 0)
    return masks.reshape(-1, IMAGE_SIZE, IMAGE_SIZE)


def draw_convex_sets(rng: Generator, image_count: int) -> LabelledImages:
    """Returns `image_count` binary images, sampled with `rng`, and their labels.

    Half of the images show a convex region and have label 1. The others show a non-convex union of
    convex regions and have label 0.
    """

    def propose_unions(candidate_count: int) -> np.ndarray:
        set_counts = rng.integers(2, 5, candidate_count)
        masks = _sample_intersections(rng, int(set_counts.sum()), 0.07, 10)
        images = np.logical_or.reduceat(masks, set_counts.cumsum() - set_counts)
        return images[is_nonconvex(images)]

    convex_images = _sample_intersections(rng, image_count // 2, 0.195, 19)
    order = rng.permutation(image_count)
    nonconvex_images = _sample_by_rejection(image_count - len(convex_images), propose_unions)
    labels = (order < len(convex_images)).astype(np.int64)
    return np.concatenate([convex_images, nonconvex_images])[order], labels


_GENERATORS = {"rect": draw_outlines, "rect-img": draw_textured_boxes, "convex": draw_convex_sets}
