import pathlib
import shutil

import numpy as np
import pandas as pd
import pytest

from dae_jax import Config, DaeError, load_model, save_model, train

FORMATS_DIRECTORY = pathlib.Path(__file__).parents[1] / "formats"
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def list_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


def flip_bits(path, flip_count):
    """Yields `flip_count` times, each time with one random bit of the file at `path` flipped.

    The original content of the file is restored after the last iteration.
    """
    original_bytes, rng = path.read_bytes(), np.random.default_rng(0)
    for byte_index in rng.integers(len(original_bytes), size=flip_count):
        corrupted_bytes = bytearray(original_bytes)
        corrupted_bytes[byte_index] ^= 1 << rng.integers(8)
        path.write_bytes(corrupted_bytes)
        yield
    path.write_bytes(original_bytes)


@pytest.fixture(scope="module")
def model(table):
    return train(table, Config(architecture="dense", hidden=8, epochs=2)).model


@pytest.fixture
def model_directory(model, tmp_path):
    save_model(model, tmp_path / "model")
    return tmp_path / "model"


def test_stored_files_contain_no_absolute_path(model_directory, tmp_path):
    for path in list_files(model_directory):
        assert tmp_path.name.encode() not in path.read_bytes(), path
    for path in FORMATS_DIRECTORY.rglob("commit_success.txt"):
        assert path.read_bytes() == b""


def test_bit_flip_raises_one_line_error_or_preserves_scores(model, model_directory, table):
    expected_scores, error_count = model.score(table), 0
    for path in filter(lambda path: path.stat().st_size, list_files(model_directory)):
        for _ in flip_bits(path, 150 if path.suffix == ".json" else 3):
            try:
                np.testing.assert_array_equal(
                    load_model(model_directory).score(table), expected_scores
                )
            except DaeError as error:
                assert "damaged" in str(error) and "\n" not in str(error)
                error_count += 1
    assert error_count >= 150


@pytest.mark.parametrize("version", ["1", "2"])
def test_bit_flip_in_format_without_checksum_raises_only_dae_error(version, tmp_path):
    directory = shutil.copytree(FORMATS_DIRECTORY / version / "model", tmp_path / "model")
    rows, error_count = pd.read_csv(FORMATS_DIRECTORY / version / "table.csv"), 0
    for _ in flip_bits(directory / "description.json", 80):
        try:
            load_model(directory).predict(rows)
        except DaeError:
            error_count += 1
    assert error_count > 40


def test_resume_removes_partial_files(digits, tmp_path):
    train(digits.train.x, Config(hidden=16, epochs=2), workdir=tmp_path)
    (tmp_path / "checkpoints" / ".partial-new-9" / "arrays").mkdir(parents=True)
    (tmp_path / ".partial-1-results.csv").touch()
    train(digits.train.x, Config(hidden=16, epochs=2), workdir=tmp_path)
    assert not list(tmp_path.rglob(".partial*"))
