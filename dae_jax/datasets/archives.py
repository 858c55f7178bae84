"""The official archives of MNIST, Fashion-MNIST and the Larochelle et al. (2007) benchmark."""

import dataclasses
import functools
import hashlib
import pathlib
import zipfile
from collections.abc import Callable, Mapping

import numpy as np

from dae_jax.errors import DaeError
from dae_jax.io.arrays import read_amat, read_idx

Arrays = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Archive:
    """The location, checksums and parser of a dataset's official files.

    Attributes:
        name: The name of the dataset.
        directory: The subdirectory of `data_dir` that contains the files.
        url: The base URL, to which a file name is appended.
        checksums: The SHA-1 or SHA-256 digest of each file, by file name.
        parse: Parses the files, in the order of `checksums`, into arrays.
        valid_row_count: The size of the published validation split, which consists of the last rows
            of the training data.
    """

    name: str
    directory: str
    url: str
    checksums: Mapping[str, str]
    parse: Callable[[list[pathlib.Path]], Arrays]
    valid_row_count: int

    def verify_checksums(self, paths: list[pathlib.Path]) -> None:
        """Verifies the files at `paths`, which are in the order of `checksums`.

        Raises:
            DaeError: If the digest of a file differs from its entry in `checksums`.
        """
        for path, expected_digest in zip(paths, self.checksums.values(), strict=True):
            algorithm = "sha1" if len(expected_digest) == 40 else "sha256"
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, algorithm)
            if digest.hexdigest() != expected_digest:
                raise DaeError(
                    f"{path} is truncated or corrupt: its checksum differs from {expected_digest}. "
                    f"Download it again from {self.url}"
                )


def _parse_idx(paths: list[pathlib.Path]) -> Arrays:
    return dict(zip(("x_train", "y_train", "x_test", "y_test"), map(read_idx, paths), strict=True))


def _parse_amat(members: tuple[str, str], is_transposed: bool, paths: list[pathlib.Path]) -> Arrays:
    """Parses the training and test .amat `members` of the ZIP file `paths[0]`."""
    arrays = {}
    with zipfile.ZipFile(paths[0]) as archive:
        for split, member in zip(("train", "test"), members, strict=True):
            with archive.open(f"{member}.amat") as file:
                values = read_amat(file)
            images = values[:, :-1].reshape(-1, 28, 28)
            arrays[f"x_{split}"] = images.swapaxes(1, 2) if is_transposed else images
            arrays[f"y_{split}"] = values[:, -1].astype(np.int64)
    return arrays


def make_idx_archive(name: str, url: str, *checksums: str) -> Archive:
    """Returns an `Archive` called `name` for four MNIST-style IDX files under `url`.

    `checksums` are the digests of the training images, the training labels, the test images and the
    test labels, in that order.
    """
    suffixes = ("images-idx3-ubyte.gz", "labels-idx1-ubyte.gz")
    file_names = [f"{split}-{suffix}" for split in ("train", "t10k") for suffix in suffixes]
    checksum_by_name = dict(zip(file_names, checksums, strict=True))
    return Archive(name, name, url, checksum_by_name, _parse_idx, 10_000)


def _make_benchmark_archive(
    name: str, zip_name: str, sha1: str, train_file: str, test_file: str, valid_count: int = 2000
) -> Archive:
    """Returns the archive of the Larochelle et al. (2007) dataset in the ZIP file `zip_name`."""
    url = "http://www.iro.umontreal.ca/~lisa/icml2007data/"
    is_transposed = name in ("bg-rand", "bg-img")
    parse_files = functools.partial(_parse_amat, (train_file, test_file), is_transposed)
    return Archive(name, "larochelle2007", url, {zip_name: sha1}, parse_files, valid_count)


_ARCHIVE_LIST = (
    make_idx_archive(
        "mnist",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
    make_idx_archive(
        "fashion_mnist",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    ),
    _make_benchmark_archive(
        "basic", "mnist.zip", "14ac2e9135705499b80bf7efac981377940150c8",
        "mnist_train", "mnist_test",
    ),
    _make_benchmark_archive(
        "rot", "mnist_rotation_new.zip", "e67f72fa42029f62fd8eb92b0638c1b9761c9a63",
        "mnist_all_rotation_normalized_float_train_valid",
        "mnist_all_rotation_normalized_float_test",
    ),
    _make_benchmark_archive(
        "bg-rand", "mnist_background_random.zip", "75e11ec966459c1162979e78ab4e21f9ab7fb5cd",
        "mnist_background_random_train", "mnist_background_random_test",
    ),
    _make_benchmark_archive(
        "bg-img", "mnist_background_images.zip", "fb6fce9ed6372e0068ff7cb3e7b9e78dbda7ceae",
        "mnist_background_images_train", "mnist_background_images_test",
    ),
    _make_benchmark_archive(
        "rot-bg-img", "mnist_rotation_back_image_new.zip",
        "902bb7e96136dd76e9f2924d7fdb9eb832f7bc33",
        "mnist_all_background_images_rotation_normalized_train_valid",
        "mnist_all_background_images_rotation_normalized_test",
    ),
    _make_benchmark_archive(
        "rect", "rectangles.zip", "b8d456b1f83bea5efebe76a47a9535adc4b72586",
        "rectangles_train", "rectangles_test", valid_count=200,
    ),
    _make_benchmark_archive(
        "rect-img", "rectangles_images.zip", "2700ba92129ae195e93070d8b27f830323573a57",
        "rectangles_im_train", "rectangles_im_test",
    ),
    _make_benchmark_archive(
        "convex", "convex.zip", "61eab3c60e0e1caeaa0b82abf827f1809cfd2ef9",
        "convex_train", "50k/convex_test",
    ),
)  # fmt: skip
ARCHIVES = {archive.name: archive for archive in _ARCHIVE_LIST}
