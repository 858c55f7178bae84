"""Runs named benchmark cases from the command line, and merges their rows into one CSV."""

import functools
import pathlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from absl import flags

import dae_jax
from dae_jax.cli.console import run_binary
from dae_jax.errors import lookup_option
from dae_jax.reporting import tables

Row = dict[str, Any]
_TABLE_DIRECTORY = flags.DEFINE_string("tables", "data/tables", "Directory of Parquet tables.")


def read_table(name: str) -> pd.DataFrame:
    """Reads the table `name`.parquet from the --tables directory."""
    return pd.read_parquet(pathlib.Path(_TABLE_DIRECTORY.value, f"{name}.parquet"))


@functools.cache
def load_mnist() -> tuple[np.ndarray, ...]:
    """Returns (x_train, y_train, x_test, y_test), with flattened pixels in [0, 1]."""
    data = dae_jax.load_dataset("mnist")
    assert data.test is not None
    x, x_test = (
        split.x.reshape(len(split), -1) / np.float32(255) for split in (data.train, data.test)
    )
    return x, data.train.y, x_test, data.test.y


def run_cases(cases: Mapping[str, Callable[[], Iterator[Row]]], default_output: str) -> None:
    """Runs the `cases` that --cases selects, and updates the CSV at --output after each.

    `default_output` is the default of --output. A case's rows replace its existing rows; the rows
    of other cases are kept.
    """
    selected_cases = flags.DEFINE_list("cases", list(cases), "The cases to run.")
    output_flag = flags.DEFINE_string("output", default_output, "The CSV to update.")

    def main() -> None:
        path = pathlib.Path(output_flag.value)
        for name, case in [
            (name, lookup_option("case", name, cases)) for name in selected_cases.value
        ]:
            rows = [
                {"case": name} | {column: _round_value(value) for column, value in row.items()}
                for row in case()
            ]
            print(tables.format_markdown(rows), flush=True)
            existing_rows = pd.read_csv(path).to_dict("records") if path.exists() else []
            rows += [row for row in existing_rows if row["case"] != name and row["case"] in cases]
            tables.write_csv(path, sorted(rows, key=lambda row: list(cases).index(row["case"])))

    run_binary(main)


def _round_value(value: Any) -> Any:
    """Rounds a numeric `value` to four significant digits; returns a string unchanged."""
    return value if isinstance(value, str) else float(f"{value:.4g}")
