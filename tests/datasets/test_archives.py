import dataclasses
import functools
import gzip
import hashlib
import http.server
import socket
import sys
import threading
import zipfile

import numpy as np
import pytest

from dae_jax import DaeError, load_dataset
from dae_jax.datasets.archives import ARCHIVES, make_idx_archive

IMAGES = np.random.default_rng(0).integers(256, size=(1200, 28, 28), dtype=np.uint8)
LABELS = (np.arange(1200) % 10).astype(np.uint8)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DAE_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def serve_directory():
    """Yields a function that serves a directory on the loopback address and returns its URL."""
    servers = []

    def start_server(directory):
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
        servers.append(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=servers[-1].serve_forever, daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}/"

    yield start_server
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def small_mnist(tmp_path, monkeypatch, serve_directory):
    """Registers small IDX files as the dataset `mnist`, and returns their directory."""
    directory, checksums = tmp_path / "data" / "mnist", []
    directory.mkdir(parents=True)
    for name, array in zip(
        ARCHIVES["mnist"].checksums, [IMAGES, LABELS, IMAGES[:7], LABELS[:7]], strict=True
    ):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        (directory / name).write_bytes(gzip.compress(header + array.tobytes()))
        checksums.append(hashlib.sha256((directory / name).read_bytes()).hexdigest())
    monkeypatch.setitem(
        ARCHIVES, "mnist", make_idx_archive("mnist", serve_directory(directory), *checksums)
    )
    return directory


def assert_is_small_mnist(dataset):
    np.testing.assert_array_equal(dataset.train.x, IMAGES)
    np.testing.assert_array_equal(dataset.train.y, LABELS)


def test_download_preserves_row_order_and_is_cached(small_mnist):
    assert_is_small_mnist(load_dataset("mnist"))
    for path in small_mnist.iterdir():
        path.unlink()
    assert_is_small_mnist(load_dataset("mnist"))
    assert "tensorflow" not in sys.modules


def test_archives_in_data_dir_load_without_tfds(small_mnist, monkeypatch):
    monkeypatch.setattr("dae_jax.datasets.named._download_archive", None)
    assert_is_small_mnist(load_dataset("mnist", data_dir=small_mnist.parent))
    assert_is_small_mnist(load_dataset(small_mnist / "train-images-idx3-ubyte.gz"))


def test_truncated_archive_is_rejected_from_every_source(small_mnist):
    path = small_mnist / "train-images-idx3-ubyte.gz"
    original_bytes = path.read_bytes()
    path.write_bytes(original_bytes[:5000])
    for data_dir in (small_mnist.parent, None):
        with pytest.raises(DaeError, match="truncated or corrupt"):
            load_dataset("mnist", data_dir=data_dir)
    with pytest.raises(DaeError, match=r"Cannot read .* complete"):
        load_dataset(path)
    path.write_bytes(original_bytes)
    assert_is_small_mnist(load_dataset("mnist"))


def test_download_error_names_file_directory_and_substitute(tmp_path, monkeypatch):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed_socket.getsockname()[1]}/"
        monkeypatch.setitem(ARCHIVES, "rect", dataclasses.replace(ARCHIVES["rect"], url=url))
        with pytest.raises(
            DaeError, match=r"Connection.*rectangles\.zip .*larochelle2007.*rect-generated"
        ):
            load_dataset("rect", data_dir=tmp_path)


def test_benchmark_archive_is_parsed_and_transposed(tmp_path, monkeypatch, serve_directory):
    rows = np.column_stack([IMAGES[:5].reshape(5, -1) / 255, LABELS[:5]])
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for split in ("train", "test"):
            with archive.open(f"mnist_background_random_{split}.amat", "w") as file:
                np.savetxt(file, rows, delimiter="   ")
    checksums = {"a.zip": hashlib.sha1((tmp_path / "a.zip").read_bytes()).hexdigest()}
    small_archive = dataclasses.replace(
        ARCHIVES["bg-rand"], url=serve_directory(tmp_path), checksums=checksums
    )
    monkeypatch.setitem(ARCHIVES, "bg-rand", small_archive)
    dataset = load_dataset("bg-rand")
    np.testing.assert_allclose(dataset.test.x, IMAGES[:5].swapaxes(1, 2) / 255, rtol=1e-6)
    assert (dataset.test.y.tolist(), dataset.source) == ([0, 1, 2, 3, 4], "original")


def test_registered_tfds_dataset_loads_by_name():
    import tensorflow_datasets as tfds

    class TinyImages(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            image = tfds.features.Tensor(shape=(28, 28), dtype=np.uint8, encoding="bytes")
            features = {"image": image, "label": tfds.features.ClassLabel(num_classes=10)}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return ((i, {"image": IMAGES[i], "label": i}) for i in range(10))

    train_split = load_dataset("tiny_images").train
    np.testing.assert_array_equal(train_split.x[np.argsort(train_split.y)], IMAGES[:10])
    with pytest.raises(DaeError, match="Unknown dataset 'mnsit'"):
        load_dataset("mnsit")


def test_tfds_config_loads_validation_split_and_missing_labels():
    import tensorflow_datasets as tfds

    class PartlyLabelled(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        BUILDER_CONFIGS = (tfds.core.BuilderConfig(name="v1.5-small"),)

        def _info(self):
            pixels = tfds.features.Tensor(shape=(28, 28), dtype=np.uint8, encoding="bytes")
            features = {"pixels": pixels, "kind": tfds.features.ClassLabel(num_classes=10)}
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=({"x": "pixels"}, {"y": "kind"}),
            )

        def _split_generators(self, dl_manager):
            labels = {"train": [0, 1, -1], "validation": [5, 5], "test": [-1]}
            return {split: self._generate_examples(y) for split, y in labels.items()}

        def _generate_examples(self, labels):
            return ((i, {"pixels": IMAGES[i], "kind": y}) for i, y in enumerate(labels))

    dataset = load_dataset("partly_labelled/v1.5-small")
    assert (dataset.published_valid, dataset.test.y) == (2, None)
    assert sorted(map(str, dataset.train.y[:3])) == ["0", "1", "nan"]
    assert dataset.train.y[3:].tolist() == [5, 5]


def test_corrupt_or_unwritable_cache_is_ignored(small_mnist, tmp_path, monkeypatch):
    load_dataset("mnist", data_dir=small_mnist.parent)
    (cache_path,) = (tmp_path / "cache").iterdir()
    original_bytes = cache_path.read_bytes()
    for corrupt_bytes in (
        original_bytes[:5000],
        original_bytes[:5000] + b"?" + original_bytes[5001:],
        b"",
    ):
        cache_path.write_bytes(corrupt_bytes)
        assert_is_small_mnist(load_dataset("mnist", data_dir=small_mnist.parent))
        assert cache_path.stat().st_size == len(original_bytes)
    monkeypatch.setenv("DAE_CACHE_DIR", str(cache_path / "under-a-file"))
    assert_is_small_mnist(load_dataset("mnist"))


def test_official_mnist_archives_load_from_local_mirror(real_data, monkeypatch, serve_directory):
    mirror_archive = dataclasses.replace(
        ARCHIVES["mnist"], url=serve_directory(real_data / "mnist")
    )
    monkeypatch.setitem(ARCHIVES, "mnist", mirror_archive)
    dataset = load_dataset("mnist")
    assert (dataset.train.x.shape, len(dataset.test)) == ((60_000, 28, 28), 10_000)
    assert dataset.train.y[:8].tolist() == [5, 0, 4, 1, 9, 2, 1, 3]
    assert dataset.train.x.mean() / 255 == pytest.approx(0.1307, abs=1e-4)
