"""Times each feature end to end through the functional API, the estimator and the CLI.

    python -m benchmarks.interfaces --tables=DIR --output=docs/results/interfaces.csv

It needs the `benchmark` extra and MNIST, and takes about ten minutes on two cores. Training is
short, so that overhead dominates. The compilation cache is warm on disk and empty in memory.
"""

import functools
import pathlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import skimage.data
from sklearn.datasets import load_wine

from benchmarks.comparison import compute_time_ratios
from benchmarks.harness import Row, load_mnist, read_table, run_cases
from benchmarks.timing import format_flags, measure_command, time_first_call
from dae_jax import Config, Dataset, Split, estimators, fit_detector, load_dataset, train


class Feature(NamedTuple):
    """A task that is timed through the functional API, an estimator and the CLI.

    Attributes:
        command: The name of the `dae` subcommand.
        estimator: The equivalent estimator class.
        method: The name of the estimator method that corresponds to `command`.
        settings: The training settings.
        trains_implicitly: Whether `command` trains its own model. If false, `dae train` runs first.
    """

    command: str
    estimator: Callable[..., Any]
    method: str
    settings: dict[str, Any]
    trains_implicitly: bool = False


_SHORT_TRAINING = {"epochs": 2}
ENCODE = Feature("encode", estimators.DenoisingAutoencoder, "transform", _SHORT_TRAINING)
IMPUTE = Feature("impute", estimators.DenoisingImputer, "transform", _SHORT_TRAINING, True)
SCORE = Feature("score", estimators.DenoisingDetector, "explain", {}, True)
CLASSIFY = Feature(
    "predict", estimators.DenoisingClassifier, "predict", _SHORT_TRAINING | {"finetune_epochs": 2}
)
REGRESS = CLASSIFY._replace(estimator=estimators.DenoisingRegressor)
LADDER = CLASSIFY._replace(settings=_SHORT_TRAINING | {"method": "ladder"})
DENOISE = Feature("denoise", estimators.DenoisingAutoencoder, "transform", {"epochs": 1}, True)


def compare_interfaces(feature: Feature, x: Any, y: Any = None) -> Iterator[Row]:
    """Yields the seconds that `feature` takes on inputs `x` and labels `y` in each interface.

    The interfaces are the functional API, the estimator and the CLI. Each row also has the ratio of
    its time to the time of the functional API.
    """
    command, settings = feature.command, feature.settings
    # The CLI implies these settings, so the Python interfaces must pass them explicitly.
    settings_by_command: Any = {
        "denoise": {"task": command, "noisy": True},
        "impute": {"task": command},
    }
    implied_settings = settings_by_command.get(command, {})

    def run_functions() -> None:
        if command == "score":
            fit_detector(x).explain(x)
        else:
            data = x if y is None else Dataset(Split(x, y))
            getattr(train(data, Config(**settings, **implied_settings)).model, command)(x)

    def run_estimator() -> None:
        options = settings | implied_settings if command == "denoise" else settings
        estimator = feature.estimator(**options).fit(x, y)
        getattr(estimator, feature.method)(x)

    def time_commands() -> float:
        with tempfile.TemporaryDirectory() as directory:
            data, label_flags = _save_data(x, y, pathlib.Path(directory))
            inference_arguments = (
                command,
                f"--data={data}",
                f"--output={directory}/out{data.suffix}",
            )
            if feature.trains_implicitly:
                return measure_command(*inference_arguments, *format_flags(settings))[0]
            workdir = f"{directory}/run"
            flags = f"--data={data}", *label_flags, *format_flags(settings), f"--workdir={workdir}"
            train_seconds = measure_command("train", *flags)[0]
            return train_seconds + measure_command(*inference_arguments, f"--model={workdir}")[0]

    timers = {
        "functions": lambda: time_first_call(run_functions, use_disk_cache=True),
        "estimator": lambda: time_first_call(run_estimator, use_disk_cache=True),
        "command": time_commands,
    }
    # The first round populates the disk cache.
    list(compute_time_ratios(timers, round_count=1))
    yield from compute_time_ratios(timers, round_count=1)


def _save_data(x: Any, y: Any, directory: pathlib.Path) -> tuple[pathlib.Path, list[str]]:
    """Saves `x` and `y` in `directory`, and returns the data path and the label flags."""
    if isinstance(x, pd.DataFrame):
        (x if y is None else x.assign(label=y)).to_csv(path := directory / "x.csv", index=False)
        return path, ["--label=label"] * (y is not None)
    np.save(path := directory / "x.npy", x)
    np.save(directory / "y.npy", [] if y is None else y)
    return path, [f"--label_file={directory}/y.npy"] * (y is not None)


def load_table(is_large: bool) -> pd.DataFrame:
    """Returns the adult table if `is_large`, or else the wine table."""
    return read_table("adult") if is_large else load_wine(as_frame=True).frame


def load_incomplete_table(is_large: bool) -> tuple[Any, ...]:
    """Returns a 1-tuple of `load_table(is_large)` with 20% of its values masked."""
    table = load_table(is_large)
    return (table.mask(np.random.default_rng(0).random(table.shape) < 0.2),)


def load_labelled_table(label_index: int, is_large: bool) -> tuple[Any, ...]:
    """Returns the features of `load_table(is_large)`, and its column `label_index` as labels."""
    table = load_table(is_large)
    return table.drop(columns=table.columns[label_index]), table.iloc[:, label_index]


def load_partly_labelled_images(is_large: bool) -> tuple[Any, ...]:
    """Returns images and their labels, with 95% of the labels set to NaN.

    The images are 20,000 MNIST digits if `is_large` is set, and the `digits` dataset otherwise.
    """
    digits = load_dataset("digits").train
    x, y = (
        (load_mnist()[0][:20_000].reshape(-1, 28, 28), load_mnist()[1])
        if is_large
        else (digits.x, digits.y)
    )
    return x, np.where(np.arange(len(x)) % 20, np.nan, y[: len(x)])


def load_noisy_image(is_large: bool) -> tuple[Any, ...]:
    """Returns a 1-tuple of an image with Gaussian noise of standard deviation 25 added.

    The image is scikit-image's `retina` if `is_large` is set, and `coins` otherwise.
    """
    clean_image = skimage.data.retina() if is_large else skimage.data.coins()[None]
    return (clean_image + np.random.default_rng(0).normal(0, 25, clean_image.shape),)


JOBS: dict[str, tuple[Feature, Callable[[bool], tuple[Any, ...]]]] = {
    "encode": (ENCODE, lambda is_large: load_partly_labelled_images(is_large)[:1]),
    "impute": (IMPUTE, load_incomplete_table),
    "score": (SCORE, lambda is_large: (load_table(is_large),)),
    "classify": (CLASSIFY, functools.partial(load_labelled_table, -1)),
    "regress": (REGRESS, functools.partial(load_labelled_table, 0)),
    "ladder": (LADDER, load_partly_labelled_images),
    "denoise": (DENOISE, load_noisy_image),
}


def benchmark_feature(name: str, is_large: bool) -> Iterator[Row]:
    """Returns the rows of `compare_interfaces` for the feature `JOBS[name]`.

    `is_large` selects the feature's large dataset instead of its small dataset.
    """
    feature, load_data = JOBS[name]
    return compare_interfaces(feature, *load_data(is_large))


if __name__ == "__main__":
    cases = {
        f"{name}-{size}": functools.partial(benchmark_feature, name, size == "large")
        for name in JOBS
        for size in ("small", "large")
    }
    run_cases(cases, "runs/interfaces.csv")
