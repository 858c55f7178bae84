"""Tests that streamed tables load and train like in-memory tables."""

import numpy as np
import pandas as pd
import pytest

from dae_jax import Config, DaeError, load_dataset, train
from dae_jax.io import parquet, table_files
from dae_jax.preprocessing.splits import prepare_splits
from dae_jax.tables import streaming
from dae_jax.training import batches, run_directory

ROW_COUNT = 6000


@pytest.fixture(autouse=True)
def reduce_chunk_sizes(monkeypatch):
    """Reduces the chunk and sample sizes, so that a streamed table has several chunks.

    The sample then contains 1000 of the `ROW_COUNT` rows.
    """
    for name in ("_CHUNK_VALUE_COUNT", "_SAMPLE_VALUE_COUNT"):
        monkeypatch.setattr(streaming, name, 5000)
    monkeypatch.setattr(table_files, "_BLOCK_BYTES", 2**14)
    monkeypatch.setattr(parquet, "get_rows_per_chunk", lambda _: 250)


@pytest.fixture(scope="module")
def frame():
    """Returns a table of `ROW_COUNT` rows that is sorted by its label column, `species`.

    The columns `colour`, `flag` and `note` each contain a value that occurs in only one row.
    """
    rng = np.random.default_rng(0)
    labels = np.sort(rng.integers(3, size=ROW_COUNT))
    frame = pd.DataFrame(
        {
            "n": np.arange(ROW_COUNT),
            "mass": (1e9 + labels + rng.normal(0, 0.2, ROW_COUNT)).round(3),
            "colour": rng.choice(["red", "blue"], ROW_COUNT),
            "flag": rng.integers(2, size=ROW_COUNT).astype(float),
            "note": np.nan,
            "species": pd.Categorical(np.array(["ant", "bee", None])[labels]),
        }
    )
    frame.loc[4321, "colour"], frame.loc[2345, "flag"], frame.loc[3456, "note"] = "green", 0.5, 7
    return frame


def write_table(frame, path):
    (frame.to_csv if path.suffix == ".csv" else frame.to_parquet)(path, index=False)
    return path


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_streamed_table_matches_in_memory_table(frame, suffix, tmp_path):
    path = write_table(frame, tmp_path / f"t{suffix}")
    datasets = [
        load_dataset(path, path, label="species", unlabelled_data=path, stream=stream)
        for stream in (False, True)
    ]
    assert len(datasets[1].train.x.sample) == 1000
    memory_splits, streamed_splits = (
        prepare_splits(dataset, Config(valid_size=50)) for dataset in datasets
    )
    assert streamed_splits.preprocessor.columns == memory_splits.preprocessor.columns
    assert memory_splits.preprocessor.columns[0].exclusion_reason == "identifier"
    for name in ("train", "valid", "test"):
        actual, expected = getattr(streamed_splits, name), getattr(memory_splits, name)
        np.testing.assert_array_equal(actual.labels, expected.labels)
        np.testing.assert_array_equal(actual.rows.take(), expected.rows.take())
        np.testing.assert_array_equal(
            actual.rows.sample_rows().take(), expected.rows.sample_rows().take()
        )
    assert streamed_splits.compute_fingerprint() != memory_splits.compute_fingerprint()


def test_large_table_streams_and_reports_invalid_rows_outside_sample(frame, tmp_path, monkeypatch):
    path = write_table(frame, tmp_path / "t.csv")
    assert isinstance(load_dataset(path, stream=None).train.x, pd.DataFrame)
    monkeypatch.setattr(streaming, "MAX_VALUES_IN_MEMORY", 20_000)
    table = load_dataset(path, stream=None).train.x
    row_index = np.setdiff1d(np.arange(5000, ROW_COUNT), table.sample_indices)[0]
    invalid_frame = frame.astype(object)
    invalid_frame.loc[row_index, "mass"] = "heavy"
    with pytest.raises(DaeError, match=f"data row {row_index + 1} has 'heavy'"):
        prepare_splits(load_dataset(write_table(invalid_frame, path), stream=None), Config())
    invalid_frame.loc[ROW_COUNT - 1, "n"] = "Total"
    with pytest.raises(DaeError, match="is a total"):
        load_dataset(write_table(invalid_frame, path), stream=None)
    with pytest.raises(DaeError, match="stream applies to tables"):
        load_dataset("digits", stream=True)


def test_streamed_run_converges_and_resumes_exactly(frame, tmp_path, monkeypatch):
    data = load_dataset(write_table(frame, tmp_path / "t.parquet"), label="species", stream=True)
    config = Config(architecture="dense", hidden=8, epochs=3, finetune_epochs=0)
    monkeypatch.setattr(batches, "_STREAMED_BLOCK_BYTES", 2**15)
    uninterrupted_run = train(data, config)
    monkeypatch.setattr(run_directory, "CHECKPOINT_SECONDS", 0)

    def raise_interrupt(stage, fraction):
        if fraction > 0.4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(data, config, workdir=tmp_path / "run", progress=raise_interrupt)
    fractions = []
    resumed_run = train(
        data,
        config,
        workdir=tmp_path / "run",
        progress=lambda _, fraction: fractions.append(fraction),
    )
    assert fractions[0] > 0 and (resumed_run.rows, resumed_run.curves) == (
        uninterrupted_run.rows,
        uninterrupted_run.curves,
    )
    assert resumed_run.rows[0]["valid_error"] < 5
    with pytest.raises(DaeError, match="load it without stream"):
        resumed_run.model.encode(data.train.x)


def test_block_shuffle_visits_each_row_once_in_random_order():
    order = batches.BatchOrder(row_count=99_990, batch_size=500, stage=0, rows_per_read=16)
    first_epoch, second_epoch = order.get_batch_indices(np.array([3]), 0, 400, 400)[0].reshape(
        2, 200, 500
    )
    assert (
        sorted(first_epoch.ravel()[:99_990]) == list(range(99_990))
        and (first_epoch != second_epoch).mean() > 0.99
    )
    assert np.abs((first_epoch < 50_000).mean(1) - 0.5).max() < 0.15
    assert len(np.unique(first_epoch[:32] // 16)) <= batches._SHUFFLE_BUFFER_READS
