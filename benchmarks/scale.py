"""Measures time and memory by data and model size, and streaming and checkpoint overhead.

python -m benchmarks.scale --output=docs/results/scale.csv
"""

import pathlib
import tempfile
import time
from collections.abc import Callable, Iterator
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.parquet

import dae_jax
from benchmarks.harness import Row, load_mnist, run_cases
from benchmarks.timing import measure_command, run_interleaved_timers, time_call, time_steady_state
from dae_jax.training import batches, run_directory


def measure_case(description: str, *arguments: object) -> Row:
    """Returns a row named `description` with the seconds and peak memory of `dae arguments`."""
    seconds, peak_gb = measure_command(*arguments)
    return {"what": description, "seconds": seconds, "peak_gb": peak_gb}


def benchmark_members(*member_counts: int, labelled: bool) -> Iterator[Row]:
    """Yields the time and peak memory of a one-epoch sweep, for each size in `member_counts`.

    If `labelled` is set, the sweep trains on all of MNIST and fits linear probes. Otherwise, it
    trains on 1,280 unlabelled images.
    """
    with tempfile.TemporaryDirectory() as directory:
        np.save(f"{directory}/x.npy", load_mnist()[0][:1280].reshape(-1, 28, 28))
        data_flag = "--data=mnist" if labelled else f"--data={directory}/x.npy"
        for member_count in member_counts:
            flags = "--hidden=2048", "--lam=100", "--epochs=1", f"--seeds={member_count}"
            yield measure_case(
                f"{member_count} members",
                "train",
                data_flag,
                *flags,
                f"--workdir={directory}/{member_count}",
            )


def benchmark_scaling() -> Iterator[Row]:
    """Yields the time and peak memory of `dae train` at three problem sizes.

    The base size is 6,000 rows and 400 hidden units. The other sizes multiply either the row count
    or the unit count by ten.
    """
    x = load_mnist()[0]
    with tempfile.TemporaryDirectory() as directory:
        for row_count, hidden_size in ((6000, 400), (60_000, 400), (6000, 4000)):
            np.save(f"{directory}/x.npy", x[:row_count].reshape(-1, 28, 28))
            flags = (
                f"--data={directory}/x.npy",
                f"--hidden={hidden_size}",
                "--epochs=5",
                "--batch_size=256",
            )
            yield measure_case(
                f"{row_count} rows, {hidden_size} units",
                "train",
                *flags,
                f"--workdir={directory}/{row_count}-{hidden_size}",
            )


def benchmark_encoding() -> Iterator[Row]:
    """Yields the time and peak memory of `dae encode` on 100,000 and 1,000,000 rows per format."""
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(1_000_000, 100)).astype(np.float32))
    table = table.add_prefix("c")
    with tempfile.TemporaryDirectory() as name:
        directory = pathlib.Path(name)
        dae_jax.save_model(
            dae_jax.train(table[:2000], dae_jax.Config(epochs=1)).model, directory / "model"
        )
        lines = table[:10_000].to_csv(index=False, float_format="%.4f").splitlines(keepends=True)
        for row_count in (100_000, 1_000_000):
            np.save(directory / "x.npy", np.ascontiguousarray(table[:row_count]))
            table[:row_count].to_parquet(directory / "x.parquet")
            (directory / "x.csv").write_text(lines[0] + "".join(lines[1:]) * (row_count // 10_000))
            for suffix in ("npy", "parquet", "csv"):
                flags = (
                    f"--model={directory}",
                    f"--data={directory}/x.{suffix}",
                    f"--output={directory}/o.npy",
                )
                yield measure_case(f"{row_count} rows of .{suffix}", "encode", *flags)


def benchmark_streaming() -> Iterator[Row]:
    """Times an epoch with the data resident on the device, and streamed from a memory map."""
    config = dae_jax.Config(hidden=2048, lam=100, epochs=1, valid_size=0)
    with tempfile.TemporaryDirectory() as directory:
        np.save(f"{directory}/x.npy", load_mnist()[0].reshape(-1, 28, 28))
        x = np.load(f"{directory}/x.npy", mmap_mode="r")

        def time_streaming() -> float:
            with mock.patch.object(batches, "get_max_resident_bytes", lambda: 0):
                return time_steady_state(x, config)

        times = run_interleaved_timers(
            {"resident": lambda: time_steady_state(x, config), "streamed": time_streaming}
        )
    yield from (
        {"what": description, "seconds": seconds} for description, seconds in times.median().items()
    )


def benchmark_large_table(row_count: int = 10**7) -> Iterator[Row]:
    """Yields the time and memory of `dae train` with defaults on `row_count` rows.

    The table has 16 numeric columns, three categorical columns and a label.
    """
    rng, categories = np.random.default_rng(0), np.array(["red", "green", "blue", "grey"])
    loadings = rng.normal(0, 0.7, (4, 20))
    with tempfile.TemporaryDirectory() as directory:
        shard_directory = pathlib.Path(directory, "parts")
        shard_directory.mkdir()
        for start in range(0, row_count, 10**6):
            values = np.tanh(rng.normal(size=(10**6, 4)) @ loadings)
            values += rng.normal(0, 0.2, values.shape)
            shard = {f"x{i}": values[:, i].round(3) for i in range(16)}
            shard |= {
                f"x{i}": categories[np.digitize(values[:, i], [-0.5, 0, 0.5])]
                for i in range(16, 20)
            }
            pyarrow.parquet.write_table(pa.table(shard), shard_directory / f"{start:08d}.parquet")
        reader = pyarrow.dataset.dataset(shard_directory).scanner().to_reader()
        with pyarrow.csv.CSVWriter(f"{directory}/t.csv", reader.schema) as writer:
            for batch in reader:
                writer.write(batch)
        for description, data in (("Parquet", shard_directory), ("CSV", f"{directory}/t.csv")):
            flags = f"--data={data}", f"--workdir={directory}/{description}"
            label_flag = "--label=x19" if description == "CSV" else "--ignore=x19"
            yield measure_case(
                f"{row_count} rows of {description}, {label_flag}", "train", *flags, label_flag
            )


def benchmark_checkpoints() -> Iterator[Row]:
    """Times a training run, and the checkpoint saves within it."""
    config, save_seconds = dae_jax.Config(hidden=2048, lam=100, epochs=15), []
    original_save = run_directory.CheckpointStore.save
    time_checkpoint_save = lambda *arguments: save_seconds.append(  # noqa: E731
        time_call(original_save, *arguments)
    )
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(run_directory.CheckpointStore, "save", time_checkpoint_save),
    ):
        start_time = time.perf_counter()
        dae_jax.train(load_mnist()[0], config, workdir=directory)
        yield {"what": "the whole run", "seconds": time.perf_counter() - start_time}
    yield {"what": f"its {len(save_seconds)} saves", "seconds": sum(save_seconds)}


CASES: dict[str, Callable[[], Iterator[Row]]] = {
    "members-with-probes": lambda: benchmark_members(1, 4, labelled=True),
    "members": lambda: benchmark_members(30, 300, labelled=False),
    "growth": benchmark_scaling,
    "encoding": benchmark_encoding,
    "streaming": benchmark_streaming,
    "large-table": benchmark_large_table,
    "checkpoints": benchmark_checkpoints,
}

if __name__ == "__main__":
    run_cases(CASES, "runs/scale.csv")
