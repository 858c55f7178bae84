"""Tests of scaling, of the validation split and of array files."""

import numpy as np
import pytest
import scipy.sparse

from dae_jax import Config, DaeError, Dataset, Split, load_dataset
from dae_jax.io.dataset import draw_stratified_sample
from dae_jax.preprocessing.splits import prepare_splits

PIXELS = np.random.default_rng(0).integers(256, size=(50, 6, 6), dtype=np.uint8)


def prepare_array(x, **settings):
    return prepare_splits(Dataset(Split(x)), Config(valid_size=0, **settings))


@pytest.mark.parametrize("x", [PIXELS, PIXELS.reshape(50, 36), PIXELS / 255, PIXELS.astype(float)])
def test_pixels_scale_to_unit_range_for_any_dtype_and_shape(x):
    inputs = prepare_array(x)
    assert inputs.preprocessor.is_in_unit_range
    np.testing.assert_allclose(inputs.train.rows.take(), PIXELS.reshape(50, 36) / 255, rtol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_standardisation_round_trips_columns_of_any_scale(seed):
    rng = np.random.default_rng(seed)
    scales = 10.0 ** rng.integers(-9, 9, 6)
    x = (rng.normal(size=(300, 6)) + 10.0 ** rng.integers(0, 9, 6)) * scales
    inputs = prepare_array(x)
    scaled_values = inputs.train.rows.take()
    np.testing.assert_allclose([scaled_values.mean(0), scaled_values.std(0) - 1], 0, atol=1e-3)
    assert np.abs((inputs.preprocessor.unscale_and_clip(scaled_values) - x) / scales).max() < 1e-5


def test_wide_array_with_large_offset_is_scaled_by_column():
    x = np.random.default_rng(0).normal(290, 2, (50, 40))
    assert prepare_array(x).preprocessor.scaling == "columns"


def test_standardisation_is_robust_to_outlier_and_constant_column():
    x = np.random.default_rng(0).normal(size=(100, 2)) * [1, 0]
    x[0, 0] = 1e30
    scaled_values = prepare_array(x).train.rows.take()
    assert (
        scaled_values[1:, 0].std() > 0.7
        and scaled_values.max() <= 10
        and not scaled_values[:, 1].any()
    )


def test_preprocessor_is_fitted_on_training_rows_only():
    x = np.random.default_rng(0).normal(size=(100, 3))
    x[80:] += 1000
    inputs = prepare_splits(Dataset(Split(x), published_valid=20), Config())
    np.testing.assert_allclose(inputs.preprocessor.offset, x[:80].mean(0))


def test_stratified_sample_leaves_every_class_in_training():
    labels = np.repeat([0, 1, 2], [80, 20, 1])
    assert np.bincount(labels[draw_stratified_sample(labels, 10)], minlength=3).tolist() == [
        8,
        2,
        0,
    ]


def test_load_dataset_reads_array_files_and_rejects_truncated_ones(tmp_path):
    x, y = PIXELS.reshape(50, 36), np.arange(50) % 3
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", y)
    np.savez(tmp_path / "keras.npz", X_train=x, y_train=y[:, None], x_test=x[:5], y_test=y[:5])
    np.savetxt(tmp_path / "x.amat", np.column_stack([x, y]))
    scipy.sparse.save_npz(tmp_path / "sparse.npz", scipy.sparse.csc_matrix(x))
    for name, labels in [("x.npy", tmp_path / "y.npy"), ("keras.npz", None), ("x.amat", None)]:
        train_split = load_dataset(tmp_path / name, label_file=labels).train
        assert (train_split.x == x).all() and (train_split.y == y).all()
    assert (load_dataset(tmp_path / "sparse.npz").train.x.toarray() == x).all()
    for name in ("x.npy", "keras.npz"):
        (tmp_path / f"truncated-{name}").write_bytes((tmp_path / name).read_bytes()[:500])
        with pytest.raises(DaeError, match="Cannot read"):
            load_dataset(tmp_path / f"truncated-{name}")


@pytest.mark.parametrize(
    ("sizes", "width", "has_labels"), [("3 1 1", 3, True), ("5 0 0", 5, False)]
)
def test_amat_header_determines_input_and_label_columns(tmp_path, sizes, width, has_labels):
    values = np.arange(20).reshape(4, 5)
    np.savetxt(tmp_path / "x.amat", values, header=f"size: 4 5\nsizes: {sizes}", comments="#")
    train_split = load_dataset(tmp_path / "x.amat").train
    np.testing.assert_array_equal(train_split.x, values[:, :width])
    assert train_split.y.tolist() == [3, 8, 13, 18] if has_labels else train_split.y is None


@pytest.mark.parametrize("scale_factor", [1e-3, 1, 7])
def test_image_scaling_is_invariant_to_offset_and_scale_factor(digits, scale_factor):
    scaled_values = prepare_array(
        (digits.train.x * 10.0 + 1000) * scale_factor / 1200
    ).train.rows.take()
    np.testing.assert_allclose(scaled_values, digits.train.x.reshape(-1, 64) / 16, atol=1e-5)


@pytest.mark.parametrize(("row_index", "shape"), [(7, (8, 8)), (7, (64,)), (slice(None), (8, 8))])
def test_shared_scale_ignores_hot_pixel(digits, row_index, shape):
    x = digits.train.x.astype(np.uint16)
    x[row_index, 2, 3] = 1000
    preprocessor = prepare_array(x.reshape(-1, *shape)).preprocessor
    assert preprocessor.is_in_unit_range and set(preprocessor.scale) == {16}
