"""Implements `dae score` in two passes, because the outlier threshold depends on all scores."""

import pathlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from absl import flags

from dae_jax.cli import common, options
from dae_jax.errors import DaeError, escape_control_characters
from dae_jax.io import outputs
from dae_jax.io.dataset import concatenate_rows
from dae_jax.io.rows import read_dense_rows
from dae_jax.tables.columns import match_columns
from dae_jax.tasks.outliers import conformal
from dae_jax.tasks.outliers import inference as outliers
from dae_jax.trained_model import Model

_TOP_ROW_COUNT = 10


def run_score_command(flag_values: flags.FlagValues) -> None:
    """Scores the rows of --data, and writes the outlier table to --output.

    Args:
        flag_values: The parsed flags of `dae score`.

    Raises:
        DaeError: If a flag, the model or the data is invalid.
    """
    common.require_flags("score", flag_values)
    input_name, map_name = flag_values.data, flag_values.map
    output_path = common.validate_output_path(flag_values.output, input_name)
    map_path = map_name and common.validate_output_path(map_name, input_name, (".npy", ".png"))
    is_array_output = output_path.suffix.lower() == ".npy"
    conformal.check_rate("fdr", flag_values.fdr)
    for name in ("keep", "cells"):
        if is_array_output and flag_values[name].value:
            raise DaeError(f"--{name} has no effect on .npy, which stores only scores: use .csv.")
    if map_path and map_path.resolve() == output_path.resolve():
        raise DaeError(f"--map and --output are both {output_path}: use different files.")
    is_stored = bool(flag_values.model)
    model = common.load_stored_model("score", flag_values) if is_stored else _fit_model(flag_values)
    if map_path and model.preprocessor.columns:
        raise DaeError("--map is for images and arrays: for a table, pass --cells.")
    if map_path and map_path.suffix.lower() == ".png" and not model.preprocessor.image_shape:
        raise DaeError(f"--map={map_path} is a .png, but the rows are not images: use .npy.")

    scorer = _StreamScorer(model, flag_values)
    scores = scorer.compute_scores()
    outlier_table = outliers.build_outlier_table(model, scores, flag_values.fdr)
    chunks = iter([scores]) if is_array_output else scorer.generate_tables(outlier_table)
    kept_names = [str(name) for name in scorer.select_kept_columns(scorer.top_rows)]
    common.write_output(output_path, chunks, scorer.stream.table, derived=True, copied=kept_names)
    print(f"Wrote {len(scores):,} rows to {output_path}")
    if map_path:
        scorer.write_map(map_path)
    common.report_blank_rows(scorer.stream)
    if model.calibration_scores is None:
        warnings.warn(outliers.NO_CALIBRATION_MESSAGE, stacklevel=1)
    else:
        count = outlier_table.outlier.sum()
        print(f"Outliers, at a false discovery rate of {100 * flag_values.fdr:g}%: {count:,}")
    if not is_stored:
        lines = scorer.format_top_rows(outlier_table)
        print("\nThe most unusual rows, counted from 1:", *lines, sep="\n")


def _fit_model(flag_values: flags.FlagValues) -> Model:
    """Returns a detector fitted on `flag_values.data`, and prints the inferred column types."""
    # Imported lazily, so that applying a stored model does not import the training code.
    from dae_jax.pipeline import fit_detector
    from dae_jax.reporting import row_report

    dataset = common.load_unlabelled_dataset(flag_values)
    model = fit_detector(dataset, options.build_config(flag_values))
    name, width = escape_control_characters(dataset.name), model.preprocessor.width
    heading = f"{name}: {len(dataset.train):,} rows; {width} columns"
    print(heading, *row_report.format_columns(model.preprocessor), sep="\n", flush=True)
    return model


class _StreamScorer:
    """Scores and explains the rows of --data with `model`, rereading the input for each pass.

    Attributes:
        top_rows: The highest-scoring rows in descending order of score, after `compute_scores`.
        top_indices: The indices of `top_rows` in the input.
    """

    def __init__(self, model: Model, flag_values: flags.FlagValues) -> None:
        self.model, self.flag_values = model, flag_values

    def _read_chunks(self, description: str) -> Iterator[tuple[slice, Any]]:
        self.stream = common.open_input_stream(self.model, self.flag_values)
        yield from common.track_row_progress(self.stream.chunks, self.stream.row_count, description)

    def compute_scores(self) -> np.ndarray:
        """Returns the score of every row, and records the `_TOP_ROW_COUNT` highest-scoring rows."""
        score_chunks, index_chunks, row_chunks = [], [], []
        for row_slice, chunk in self._read_chunks("score"):
            self.select_kept_columns(chunk)  # Rejects an invalid --keep before scoring.
            score_chunks.append(self.model.score(chunk))
            top_indices = _find_top_indices(score_chunks[-1])
            index_chunks.append(row_slice.start + top_indices)
            row_chunks.append(_take_rows(chunk, top_indices))
        scores, candidate_indices = np.concatenate(score_chunks), np.concatenate(index_chunks)
        top_indices = _find_top_indices(scores[candidate_indices])
        is_frame = isinstance(row_chunks[0], pd.DataFrame)
        candidate_rows = pd.concat(row_chunks) if is_frame else concatenate_rows(row_chunks)
        self.top_indices = candidate_indices[top_indices]
        self.top_rows = _take_rows(candidate_rows, top_indices)
        return scores

    def generate_tables(self, outlier_table: pd.DataFrame) -> Iterator[pd.DataFrame]:
        """Yields the rows of `outlier_table` for each input chunk, with additional columns.

        The additional columns are the input columns that --keep names, the `reason` column, which
        names the highest-contributing input column, and, if --cells is set, the contribution and
        expected value of each input column.

        Raises:
            DaeError: If a column in --keep has the same name as an output column.
        """
        for row_slice, chunk in self._read_chunks("explain"):
            scorer = outliers.create_scorer(self.model, chunk)
            table = outlier_table[row_slice].reset_index(drop=True)
            table = table.assign(reason=scorer.find_reasons())
            table = table.join(scorer.build_column_table()) if self.flag_values.cells else table
            kept_columns = self.select_kept_columns(chunk).reset_index(drop=True)
            if len(names := kept_columns.columns.intersection(table.columns)):
                raise DaeError(f"--keep has {names[0]!r}, also an output column: rename it.")
            yield pd.concat([kept_columns, table], axis=1)

    def write_map(self, path: pathlib.Path) -> None:
        """Writes the contribution of each pixel to the anomaly score to `path`.

        Args:
            path: A .npy file, which receives the contributions for every input row, or a .png file,
                which receives a figure of `top_rows`.
        """
        if path.suffix.lower() == ".npy":
            score_maps = (self.model.score_map(chunk) for _, chunk in self._read_chunks("map"))
            outputs.write_chunks(path, score_maps)
        else:
            from dae_jax import plots
            from dae_jax.reporting import outlier_plots

            scorer = outliers.create_scorer(self.model, self.top_rows)
            preprocessor = self.model.preprocessor
            expected_values = scorer.compute_expected_values().to_numpy()
            expected_rows = preprocessor.make_unclipped_rows(expected_values)
            arrays = scorer.rows.take(), expected_rows.take(), scorer.compute_contributions()
            images = (array.reshape(-1, *preprocessor.image_shape or ()) for array in arrays)
            figure = outlier_plots.plot_attribution_maps(self.top_indices + 1, *images)
            plots.save_figure(figure, path)
        print(f"Wrote the map to {path}")

    def format_top_rows(self, outlier_table: pd.DataFrame) -> Iterator[str]:
        """Formats the highest-scoring rows for printing.

        Args:
            outlier_table: The `p_value` and `outlier` columns of every input row.

        Yields:
            One line per row, with its highest-contributing value and its p-value.
        """
        scorer = outliers.create_scorer(self.model, self.top_rows)
        kept_columns = self.select_kept_columns(self.top_rows)
        expected_values, frame = scorer.compute_expected_values(), self.top_rows
        if not isinstance(frame, pd.DataFrame):
            frame = pd.DataFrame(read_dense_rows(frame, slice(None)), columns=scorer.column_names)
        columns = self.model.preprocessor.input_columns
        formatters = {column.name: column.format_numbers for column in columns if column.is_numeric}
        for i, name in enumerate(scorer.find_reasons()):
            row_index, explanation = self.top_indices[i], "every value is missing"
            keys = "".join(f", {key} {series.iloc[i]}" for key, series in kept_columns.items())
            if name is not None:
                actual = str(frame[match_columns(frame, [name])[0]].iloc[i])
                expected = expected_values[name][i]
                if name in formatters:
                    expected = formatters[name](np.array([expected]))[0]
                remark = f"where {expected!s} was expected"
                if actual == str(expected):
                    remark = "the likeliest value, yet adds most to the score"
                explanation = f"{name} is {actual}, {remark}"
            note = f"p = {outlier_table.p_value[row_index]:.2g}"
            note += ", an outlier" if outlier_table.outlier[row_index] else ""
            yield escape_control_characters(f"  Row {row_index + 1}{keys}: {explanation} ({note})")

    def select_kept_columns(self, chunk: Any) -> pd.DataFrame:
        """Returns the columns of `chunk` that --keep names, or an empty frame if --keep is unset.

        Raises:
            DaeError: If --keep is set and `chunk` is an array or lacks one of the named columns.
        """
        if not self.flag_values.keep:
            return pd.DataFrame()
        if not isinstance(chunk, pd.DataFrame):
            raise DaeError(
                "--keep has no effect on an array, which has no column names: remove it."
            )
        return chunk[list(dict.fromkeys(match_columns(chunk, self.flag_values.keep)))]


def _find_top_indices(scores: np.ndarray) -> np.ndarray:
    return np.argsort(-scores, kind="stable")[:_TOP_ROW_COUNT]


def _take_rows(rows: Any, indices: np.ndarray) -> Any:
    return rows.iloc[indices] if isinstance(rows, pd.DataFrame) else rows[indices]
